"""`make gpu-check` on a bare machine, and its report when things go wrong."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_report import Report

ROOT = Path(__file__).parents[2]


def test_a_report_goes_on_after_a_step_that_crashes_and_one_that_hangs(tmp_path):
    report = Report("gpu-check", tmp_path / "report")
    report.step("First", ["-c", "import os; print('last words'); os._exit(3)"], 600)
    report.step("Second", ["-c", "import time; time.sleep(3600)"], 0.1)
    report.step("Third", ["-c", "print('still here')"], 600)
    assert report.finish() == 1
    for words in ("last words", "status 3", "Second: OUT OF TIME", "still here", "Failed: First; Second."):
        assert words in report.path.read_text()


def test_a_report_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(SystemExit, match=r"Is a directory.*Name another file"):
        Report("gpu-check", tmp_path)


@pytest.mark.parametrize(("workers", "how"), [("0", signal.SIGKILL), ("1", signal.SIGKILL), ("0", signal.SIGTERM)])
def test_a_killed_run_has_already_named_each_failure_and_the_test_that_hung(tmp_path, workers, how):
    (tmp_path / "test_broken.py").write_text("import no_such_package")
    (tmp_path / "test_faults.py").write_text(
        "import time\ndef test_fails(): assert 1 + 1 == 3\ndef test_hangs(): time.sleep(3600)"
    )
    script = (
        "import sys; from benchmarks import gpu_check as check; "
        "check.STEPS['models'] = check.Step('', 600, check.pytest_arguments(sys.argv.pop(), workers=1)); check.main()"
    )
    command = [sys.executable, "-c", script, "--small", "models", "--report", tmp_path / "report", tmp_path]
    environment = os.environ | {"PYTEST_XDIST_AUTO_NUM_WORKERS": workers}
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as run:
        has_hung = any("test_hangs" in line for line in run.stdout)
        (os.killpg if how == signal.SIGKILL else os.kill)(run.pid, how)
        run.communicate()
    report = (tmp_path / "report").read_text()
    assert has_hung and "test_faults.py::test_hangs\n" in report
    assert ("INTERRUPTED" in report) == (how == signal.SIGTERM)
    assert all(words in report for words in ("FAILED to import", "no_such_package", "assert (1 + 1) == 3"))


def test_it_needs_no_build_no_compiler_and_no_optional_package(tmp_path):
    tree, site = tmp_path / "tree", tmp_path / "site"
    for folder in ("benchmarks", "hf_attn_scores", "tests"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", tree)
    site.mkdir()
    absent = ["accelerate", "chardet", "datasets", "peft", "psutil", "setuptools", "xdist"]
    (site / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    environment = os.environ | {
        "PATH": "",
        "PYTHONPATH": os.pathsep.join([str(site), *sys.path[1:]]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-k 'split_among_programs and 5'",
    }
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--small", "device"]
    run = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "passed tests/gpu/test_kernels.py" in (tree / "gpu-report.txt").read_text()
