"""`hf-attn-scores run` runs other people's scripts as Python does, but for their attention."""

import os
import py_compile
import subprocess
import sys
import zipapp

import pytest

from .support.models import small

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
    assert result.stdout.split() == ["AttentionMap"] * 6, result.stderr
    assert result.stderr.count("hf-attn-scores: eager attention was asked for") == 1


ABOUT_ITSELF = """
import sys
print(sorted({"argparse", "runpy", "tempfile", "typing"} & set(sys.modules)))
import inspect, os
print(sys.argv, sys.path, dict(os.environ), len(inspect.stack()), sys.modules["__main__"].__dict__ is globals())
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__), type(__builtins__), dir())
sys.exit(3)
"""
SCRIPTS = {
    "atexit, a thread and excepthook": """
import atexit, pickle, sys, threading, time
class Result: pass
atexit.register(lambda: print(pickle.dumps(Result())))
threading.Thread(target=lambda: (time.sleep(0.05), print(pickle.dumps(Result())))).start()
sys.excepthook = lambda *error: print("hook", error[1], file=sys.stderr)
raise ValueError("mine")
""",
    "an unclosed file": "out = open(1, 'w', closefd=False)\ndef log(x): print(x, file=out)\nlog('kept')",
    "an error": "def f(): raise ValueError('mine')\nf()",
    "a syntax error": "x = (1,\n",
    "a message as the exit code": "raise SystemExit('why')",
    "Ctrl-C": "raise KeyboardInterrupt",
    "spawn": """
import multiprocessing
def double(x): return 2 * x
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [1, 2]))
""",
}


@pytest.fixture
def assert_as_python(run, tmp_path):
    def check(*words):
        python = subprocess.run([sys.executable, *words], capture_output=True, text=True, cwd=tmp_path)
        ours = run(*words)
        assert (ours.returncode, ours.stdout, ours.stderr) == (python.returncode, python.stdout, python.stderr)
        return ours

    return check


@pytest.mark.parametrize("target", ["tools/__main__.py", "-m tools", "tools", "tools.zip", "compiled.pyc"])
def test_the_script_has_the_name_arguments_path_and_stack_that_python_gives(assert_as_python, tmp_path, target):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__main__.py").write_text(ABOUT_ITSELF)
    zipapp.create_archive(tmp_path / "tools", tmp_path / "tools.zip")
    py_compile.compile(tmp_path / "tools/__main__.py", tmp_path / "compiled.pyc")
    assert assert_as_python(*target.split(), "--help", "-m", "--", "two words").returncode == 3


@pytest.mark.parametrize("case", SCRIPTS)
def test_a_script_ends_as_under_python(assert_as_python, tmp_path, case):
    (tmp_path / "script.py").write_text(SCRIPTS[case])
    assert_as_python("script.py")


def test_the_user_s_sitecustomize_runs_and_no_file_is_left(assert_as_python, tmp_path, monkeypatch):
    for name in ("site", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mark = 'mine'")
    (tmp_path / "script.py").write_text("import sys\nprint(sys.modules['sitecustomize'].mark)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    assert assert_as_python("script.py").stdout == "mine\n" and not os.listdir(tmp_path / "temporary")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [([], 2, "needs a script"), (["absent.py"], 2, "no file 'absent.py'"), (["-m", "absent"], 1, "No module named")],
)
def test_nothing_to_run(run, words, code, message):
    result = run(*words)
    assert result.returncode == code and message in result.stderr
