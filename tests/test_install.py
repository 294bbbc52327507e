"""Each way of installing gives a package that runs the demo on the native kernel, away from the checkout."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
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
    """A repository of the project's files, and their distributions, which `make test-slow` has built already."""
    folder = tmp_path_factory.mktemp("repository")
    ignored = shutil.ignore_patterns(".git", *(line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()))
    shutil.copytree(ROOT, folder, ignore=ignored, dirs_exist_ok=True)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *command, cwd=folder)
    if not (built := os.environ.get("HF_ATTN_SCORES_TEST_DIST")):
        run(sys.executable, "-m", "build", "--outdir", built := folder / "dist", cwd=folder)
    (wheel,), (sdist,) = (Path(built).glob(f"*{suffix}") for suffix in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{folder}"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs_the_demo_on_the_native_kernel(sources, source, tmp_path):
    log = run(sys.executable, "-m", "pip", "install", "-v", "--no-deps", "--target", tmp_path / "site", sources[source])
    assert "Collecting torch" not in log and (source == "wheel" or "Collecting setuptools" in log)
    script = "import runpy, hf_attn_scores; print(hf_attn_scores.__file__); runpy.run_path('demo.py')"
    shutil.copy(ROOT / "examples/demo.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = run(sys.executable, "-c", script, "--tokens", "500", cwd=tmp_path, env=environment)
    assert (tmp_path / "site/bin/hf-attn-scores").exists()
    assets = "hf_attn_scores/viewer/assets"
    assert sorted(os.listdir(tmp_path / "site" / assets)) == sorted(os.listdir(ROOT / assets))
    assert str(tmp_path / "site/hf_attn_scores/__init__.py") in output and "on the cpu kernel" in output


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="auditwheel is for Linux")
class TestRelease:
    """The steps that cibuildwheel takes after the build."""

    @staticmethod
    def auditwheel(*arguments):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for patchelf
        return " ".join(run(sys.executable, "-m", "auditwheel", *arguments, env=os.environ | {"PATH": path}).split())

    @staticmethod
    def check(site):
        command, environment = [sys.executable, ROOT / ".ci/check_wheel.py"], os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True)

    def test_the_wheel_is_manylinux_with_nothing_to_bundle_and_runs_once_repaired(self, sources, tmp_path):
        assert 'consistent with the following platform tag: "manylinux_' in self.auditwheel("show", sources["wheel"])
        self.auditwheel("repair", "-w", tmp_path, sources["wheel"])
        (repaired,) = tmp_path.glob("*-py3-none-*manylinux_*.whl")
        with zipfile.ZipFile(repaired) as archive:
            assert not [name for name in archive.namelist() if ".libs/" in name and not name.endswith("/")]
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", repaired)
        result = self.check(tmp_path / "site")
        assert result.returncode == 0, result.stderr
        assert result.stdout.startswith(str(tmp_path / "site")) and "on the cpu kernel" in result.stdout

    def test_a_wheel_that_lacks_any_one_library_is_refused(self, sources, tmp_path):
        shutil.unpack_archive(sources["wheel"], tmp_path, "zip")
        libraries = list(tmp_path.rglob("*.so"))
        assert libraries
        for library in libraries:
            aside = library.rename(library.with_suffix(".aside"))
            result = self.check(tmp_path)
            assert result.returncode == 1 and f"lacks {library.relative_to(tmp_path)}." in result.stderr
            aside.rename(library)
