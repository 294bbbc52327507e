"""Drives the explorer in real Chromium, as a person would."""

import contextlib
import os
import shutil
import threading
from xml.etree import ElementTree

import torch

import hf_attn_scores as hfa
from hf_attn_scores.viewer.server import PageServer

PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
HOSTILE = '</script><script>document.title = "ran"</script><img src=x onerror="alert(1)"> <!-- {{js}} \x1b[31m 🙂'


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@contextlib.contextmanager
def serving(explorer):
    with PageServer(explorer._live_page("server"), explorer._answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def settled(page):
    page.wait_for_selector("body[aria-busy=false]", timeout=120_000)
    return page


def lit(page, pane="#keys"):
    """The weight of each token that is lit, by its place."""
    script = "(all) => all.map((each) => [each.index, +each.dataset.weight])"
    return dict(settled(page).eval_on_selector_all(f"{pane} [data-weight]", script))


def token(page, index, pane="#keys"):
    return page.locator(f"{pane} span").nth(index)


def pixel_of(page, row, key):
    place = "([row, key]) => ({x: matrix.geometry.pixel(1, key + 0.5), y: matrix.geometry.pixel(0, row + 0.5)})"
    return page.evaluate(place, [row, key])


def point_at(page, row, key):
    """Returns the value under the pointer, with its stretches of rows and of keys."""
    settled(page).hover("#plot", position=pixel_of(page, row, key))
    return under_the_cursor(page)


def under_the_cursor(page):
    shown = settled(page).wait_for_selector("#cell[data-value]").evaluate("(each) => ({...each.dataset})")
    return float(shown["value"]), *(slice(*map(int, shown[name].split(","))) for name in ("rows", "keys"))


def zoom_to(page, row, key):
    while page.evaluate("matrix.geometry.span") > 40:
        page.dblclick("#plot", position=pixel_of(page, row, key))


def assert_lit_as(page, weights, pane="#keys"):
    shown = lit(page, pane)
    dense = torch.zeros(len(weights)).index_put(
        (torch.tensor(list(shown)),), torch.tensor(list(shown.values())).float()
    )
    assert (dense - weights).abs().max() < 1e-3


def saved_figure(page, part):
    with page.expect_download() as download:
        settled(page).click(f"#export-{part}")
    return ElementTree.parse(download.value.path()).getroot()


def gesture(page, *moments):
    """Touches the screen. Each moment has the place of every finger."""
    screen = page.context.new_cdp_session(page)
    kinds = ["touchStart", *["touchMove"] * (len(moments) - 1), "touchEnd"]
    for kind, fingers in zip(kinds, [*moments, []]):
        points = [{"x": x, "y": y, "id": n} for n, (x, y) in enumerate(fingers)]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.evaluate("new Promise(requestAnimationFrame)")


def looking_at(targets, **options):
    """A map in which head h of token i looks at key targets[h, i], nearly alone."""
    k = torch.eye(targets.shape[1]).expand(1, len(targets), -1, -1)
    return hfa.attention(k[0, 0, targets][None] * 12, k, k, causal=True, scale=1.0, **options)[1]
