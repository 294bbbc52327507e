"""`hf-attn-scores run` runs other people's scripts as Python does, but for their attention."""

import subprocess
import sys

import pytest

from .models import small

ASKS_FOR_EAGER = """
import os, sys, warnings
assert "torch" not in sys.modules
os.environ["HF_HOME"] = "/the/script/s/own"
import importlib.util
assert importlib.util.find_spec("transformers")
import torch
from transformers import AutoModel, AutoModelForCausalLM, BloomConfig
from huggingface_hub import constants
assert constants.HF_HOME == "/the/script/s/own"

def load(**options):
    return AutoModelForCausalLM.from_pretrained("model", **options)

def kind_of_maps(model):
    return type(model(torch.tensor([[1, 2, 3]]), output_attentions=True).attentions[0]).__name__

switched, written = load(), load()
assert switched.config._attn_implementation == "sdpa"
switched.set_attn_implementation("eager")
written.config._attn_implementation = "eager"
named = load(attn_implementation="eager"), load(attn_implementation="flash_scores"), load(output_attentions=True)
print(*map(kind_of_maps, (*named, switched, written)))
with warnings.catch_warnings(record=True):
    print(kind_of_maps(AutoModel.from_config(BloomConfig(vocab_size=8), attn_implementation="eager")))
"""


@pytest.fixture
def run(tmp_path):
    command = [sys.executable, "-m", "hf_attn_scores_cli", "run"]
    return lambda *words: subprocess.run([*command, *words], capture_output=True, text=True, cwd=tmp_path)


def test_a_request_for_eager_gets_lazy_maps_and_one_line(run, tmp_path):
    small().save_pretrained(tmp_path / "model")
    (tmp_path / "script.py").write_text(ASKS_FOR_EAGER)
    result = run("script.py")
    assert result.stdout.split() == [*["AttentionMap"] * 5, "Tensor"], result.stderr
    assert result.stderr.count("hf-attn-scores: eager attention was asked for") == 1


@pytest.mark.parametrize("target", [["tools/script.py"], ["-m", "tools.script"]])
def test_the_script_has_its_own_name_arguments_path_and_exit_code(run, tmp_path, target):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/script.py").write_text("import sys\nprint(__name__, sys.argv, sys.path[0])\nsys.exit(3)")
    words = [*target, "--help", "-m", "--", "two words"]
    ours, python = run(*words), subprocess.run([sys.executable, *words], capture_output=True, text=True, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, python.stdout, "")


def test_a_script_s_error_is_its_own(run, tmp_path):
    (tmp_path / "script.py").write_text("raise ValueError('mine')")
    result = run("script.py")
    assert result.returncode == 1 and result.stderr.count("File ") == 1 and result.stderr.endswith("ValueError: mine\n")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [([], 2, "needs a script"), (["absent.py"], 2, "no file 'absent.py'"), (["-m", "absent"], 1, "No module named")],
)
def test_nothing_to_run(run, words, code, message):
    result = run(*words)
    assert result.returncode == code and message in result.stderr
