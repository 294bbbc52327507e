import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
NEED_AN_ENGINE = ("docs/vllm.md", "docs/llama-cpp.md")  # tests/engines runs these


def run_code_of(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)), {"__name__": "__main__"})


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page] and page not in NEED_AN_ENGINE])
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_code_of(page)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_make_targets_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", PAGES[page]):
        assert ((ROOT / page).parent / target).exists(), target
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", PAGES[page], re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target
