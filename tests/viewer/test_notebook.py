"""In a real JupyterLab."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

from .browser import assert_lit_as, point_at, token, zoom_to

pytestmark = pytest.mark.slow
CELLS = [
    "import torch, hf_attn_scores as hfa\n"
    "q = torch.randn(1, 8, 6000, 64, generator=torch.Generator().manual_seed(0))\n"
    "a = hfa.attention(q, q, q, causal=True)[1]\n"
    "hfa.show(a)",
    "hfa.show(a[0, :, :3, :3], ['one', 'two', 'three'])",
    "a",
]


@pytest.fixture
def notebook_url(tmp_path):
    cells = [
        {"cell_type": "code", "source": each, "metadata": {}, "outputs": [], "execution_count": None} for each in CELLS
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    (tmp_path / "a.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4})
    )
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    offline = ["--LabApp.news_url=", "--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"]
    offline += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(
        command + offline, cwd=tmp_path, env=os.environ | dict.fromkeys(folders, str(tmp_path))
    ) as lab:
        while not (found := [each.read_text() for each in tmp_path.glob("jpserver-*.json") if each.stat().st_size]):
            assert lab.poll() is None
            time.sleep(0.2)
        server = json.loads(found[0])
        yield f"{server['url']}lab/tree/a.ipynb?token={server['token']}"
        lab.terminate()


def test_the_widget_the_page_and_a_bare_map(browser, notebook_url):
    page = browser.new_page(viewport={"width": 1500, "height": 2600})
    page.set_default_timeout(240_000)
    page.goto(notebook_url)
    page.get_by_text("| Idle").wait_for()
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
    page.locator(".jp-Cell:nth-of-type(3)").get_by_alt_text("Attention").wait_for()
    live, whole = (page.wait_for_selector(f".jp-Cell:nth-of-type({n}) iframe").content_frame() for n in (1, 2))
    assert whole.wait_for_selector("#keys span") and whole.text_content("#keys") == "one two three"

    q = torch.randn(1, 8, 6000, 64, generator=torch.Generator().manual_seed(0))[0, 7]
    weights = (q[:5001] @ q[5000] / 8).softmax(0)
    live.select_option("#head", "7")
    assert live.evaluate("data.live") == "widget"
    zoom_to(live, 5000, 5000)
    assert point_at(live, 5000, 5000)[0] == pytest.approx(weights[5000].item(), abs=1e-3)
    token(live, 5000).click()
    assert_lit_as(live, weights)
    still = page.locator(".jp-Cell:nth-of-type(1)").get_by_alt_text("Attention")
    assert live.is_hidden("#fault") and still.count() == 1 and still.is_hidden()

    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    token(live, 4000).click()
    assert "un this cell again" in live.wait_for_selector("#fault").text_content()
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.reload()
    still.wait_for()
    assert "needs a running kernel" in page.text_content(".jp-Cell:nth-of-type(1)")
