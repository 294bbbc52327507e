"""The `run` command: runs a user's script as Python would, with flash_scores in the place of eager attention.

It lies outside the package, which it imports only once the script has imported Transformers. So what the script first
puts in the environment, such as HF_HOME or CUDA_VISIBLE_DEVICES, still counts.
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TRIGGERS = ("transformers", "hf_attn_scores")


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
    importlib.import_module("hf_attn_scores.hf.eager_requests").serve_with_flash_scores()


def run(target: str, arguments: Sequence[str], is_module: bool) -> int:
    """Returns the exit code, unless the script raises SystemExit with its own."""
    if "transformers" in sys.modules:
        _switch_on()
    else:
        sys.meta_path.insert(0, _AfterImport())
    sys.argv[:] = [target, *arguments]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)  # as Python would, without the frames of this command
        return 1
    return 0
