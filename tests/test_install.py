"""Each way of installing gives a package that runs the demo on the native kernel, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, **options):
    result = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert result.returncode == 0, result.stdout[-5000:]
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the project's files, and the distributions built from it."""
    folder = tmp_path_factory.mktemp("repository")
    ignored = shutil.ignore_patterns(".git", *(line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()))
    shutil.copytree(ROOT, folder, ignore=ignored, dirs_exist_ok=True)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *command, cwd=folder)
    run(sys.executable, "-m", "build", cwd=folder)
    (wheel,), (sdist,) = (folder.glob(f"dist/*{suffix}") for suffix in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{folder}"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs_the_demo_on_the_native_kernel(sources, source, tmp_path):
    log = run(sys.executable, "-m", "pip", "install", "-v", "--no-deps", "--target", tmp_path / "site", sources[source])
    assert "Collecting torch" not in log and (source == "wheel" or "Collecting setuptools" in log)
    script = "import runpy, hf_attn_scores; print(hf_attn_scores.__file__); runpy.run_path('demo.py')"
    shutil.copy(ROOT / "examples/demo.py", tmp_path)
    length = "8000" if source == "wheel" else "1000"
    output = run(
        sys.executable,
        "-c",
        script,
        "--tokens",
        length,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
    )
    assert (tmp_path / "site/bin/hf-attn-scores").exists() and (
        tmp_path / "site/hf_attn_scores/viewer/page.js"
    ).exists()
    assert str(tmp_path / "site/hf_attn_scores/__init__.py") in output and "on the cpu kernel" in output
