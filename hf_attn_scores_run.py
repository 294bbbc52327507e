"""The `run` command: runs a user's script in Python itself, with flash_scores in the place of eager attention.

The command turns into ``python script``, which finds a `sitecustomize` that calls `start`. This file lies outside the
package, which it imports only once the script has imported Transformers. So what the script first puts in the
environment, such as HF_HOME or CUDA_VISIBLE_DEVICES, still counts.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # a module that is imported before the script starts would hide the script's own of that name
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_TRIGGERS = ("transformers", "hf_attn_scores")
_SITECUSTOMIZE = """\
import sys
sys.path.insert(0, {home!a})
from hf_attn_scores_run import start
del sys.path[0]
start({folder!a}, {python_path!a})
"""
_SKIPPING_SITECUSTOMIZE = ("-E", "-I", "-S")


class _AfterImport:
    """A finder that switches flash_scores on when the first of `_TRIGGERS` has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _TRIGGERS:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_switch_on(module: ModuleType) -> None:
                del spec.loader.exec_module
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
                execute(module)
                _switch_on()

            spec.loader.exec_module = execute_then_switch_on
        return spec


def _switch_on() -> None:
    from hf_attn_scores.hf.eager_requests import serve_with_flash_scores

    serve_with_flash_scores()


def start(folder: str, python_path: str | None) -> None:
    """Runs as the script's Python starts. It waits for Transformers, and removes all that `run` set up."""
    for parent, _, files in os.walk(folder, topdown=False):
        for name in files:
            os.remove(os.path.join(parent, name))
        os.rmdir(parent)
    sys.path.remove(folder)
    sys.path_importer_cache.pop(folder, None)
    if python_path is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = python_path
    if "transformers" in sys.modules:
        _switch_on()
    else:
        sys.meta_path.insert(0, _AfterImport())
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")  # the one that ours hid. If there is none, Python ignores the error


def run(target: str, arguments: Sequence[str], is_module: bool) -> int:
    """Replaces this process with the script's. Windows cannot, so there it waits and returns the exit code."""
    import signal
    import subprocess
    import tempfile

    folder, python_path = os.path.abspath(tempfile.mkdtemp(prefix="hf-attn-scores-")), os.environ.get("PYTHONPATH")
    with open(os.path.join(folder, "sitecustomize.py"), "w", encoding="ascii") as file:
        file.write(_SITECUSTOMIZE.format(home=os.path.dirname(__file__), folder=folder, python_path=python_path))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, (folder, python_path)))}
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    options = [option for option in options if option not in _SKIPPING_SITECUSTOMIZE]
    options += [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]
    options += ["-u"] if getattr(sys.stdout, "write_through", False) else []
    command = [sys.executable, *options, *(["-m"] if is_module else []), target, *arguments]
    if os.name != "nt":
        os.execve(sys.executable, command, environment)
    with subprocess.Popen(command, env=environment) as script:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the script gets Ctrl-C too, and decides
        return script.wait()
