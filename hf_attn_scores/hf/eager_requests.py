"""Gives flash_scores to code that asks for eager attention. Only the `run` command switches this on."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

from . import compat
from .patches import implementation_for

_models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the id of their config


@functools.cache
def serve_with_flash_scores() -> None:
    compat.intercept_requests(_requested, _assigned)


def _requested(model: Any, name: Any) -> Any:
    _models[id(model.config)] = model
    if name != "eager" or name is compat.STAND_IN:
        return name
    chosen = implementation_for(model, compat.NAME)
    if chosen == compat.NAME:
        _say_so()
    return chosen


def _assigned(config: Any, name: Any) -> Any:
    """Scripts also write the name into a loaded model's config. Before that, the model will ask for itself."""
    model = _models.get(id(config))
    return _requested(model, name) if model is not None and model.config is config else name


@functools.cache
def _say_so() -> None:
    print(f"hf-attn-scores: eager attention was asked for, and {compat.NAME} runs in its place.", file=sys.stderr)
