import re

import pytest

import hf_attn_scores as hfa
import hf_attn_scores_cli

from .support.docstrings import RESULTS
from .support.pages import PAGES, ROOT, run_code_of

NEED_AN_ENGINE = ("docs/vllm.md", "docs/llama-cpp.md", "docs/jax.md")  # tests/engines runs these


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


@pytest.mark.parametrize("index", ["README.md", "docs/zensical.toml"])
def test_every_page_is_listed(index):
    assert [page for page in PAGES if page != index and page not in (ROOT / index).read_text()] == []


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_a_marked_table_has_a_benchmark_and_names_its_processor(page):
    benchmarks = "".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))
    names = re.findall(r"<!-- (\w+) -->\n\n\|", PAGES[page])
    assert names
    for name in names:
        assert re.search(rf'table\(\s*"{name}"', benchmarks), name
        assert len(re.findall(rf"\(`{name}`, [^)]+\)", PAGES[page])) == 1, name


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: (?!hf_attn_scores\.jax).*\.(\w+)$", PAGES["docs/api.md"], re.MULTILINE)
    assert sorted(listed) == sorted([*hfa.__all__, *hfa.vllm.__all__, *hfa.llama_cpp.__all__, *RESULTS])


def test_the_reference_has_every_option_of_the_command(capsys):
    for command in ("trace", "view", "heads", "run", "doctor"):
        with pytest.raises(SystemExit):
            hf_attn_scores_cli.main([command, "--help"])
    options = set(re.findall(r"\s(--[a-z-]+)", capsys.readouterr().out)) - {"--help"}
    assert options == set(re.findall(r"`(--[a-z-]+)", PAGES["docs/command.md"]))


def test_the_reference_has_every_environment_variable():
    source = "".join(path.read_text() for path in ROOT.glob("hf_attn_scores/**/*.py"))
    assert {
        name for name in re.findall(r"HF_ATTN_SCORES_\w+", source) if name not in PAGES["docs/environment.md"]
    } == set()
