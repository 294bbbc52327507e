import contextlib

import pytest

from .browser import chromium, serving, settled


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page's HTML, or serves an explorer. The test fails if the page logs anything or asks another address."""
    faults = []

    def opened(content, address="", **options):
        if isinstance(content, str):
            (tmp_path / "page.html").write_text(content, encoding="utf-8")
            url = (tmp_path / "page.html").as_uri()
        else:
            url = stack.enter_context(serving(content)).url
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 1000}, **options})
        stack.callback(page.close)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda request: request.url.startswith((url, "blob:", "data:")) or faults.append(request.url)
        )
        page.goto(url + address)
        return page if "<iframe" in str(content)[:9] else settled(page)

    with contextlib.ExitStack() as stack:
        yield opened
    assert faults == []
