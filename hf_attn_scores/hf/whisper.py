"""Whisper's `generate` switches the model to eager for word timestamps, for good. Under flash_scores it need not."""

from __future__ import annotations

import functools
import inspect
import threading
from contextvars import ContextVar
from typing import Any

from ..engines.overrides import intercept
from . import compat
from .layer_state import attached

_generating = ContextVar("generating", default=False)


@functools.cache
def keep_flash_scores_for_timestamps() -> None:
    intercept(compat.find("models.whisper.generation_whisper", "WhisperGenerationMixin"), "generate", _generate)
    config_class = compat.find("models.whisper.configuration_whisper", "WhisperConfig")
    compat.ignore_changes_of_implementation(config_class, when=_generating.get)


def _generate(original: compat.Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if compat.implementation_of(model) != compat.NAME or not arguments.get("return_token_timestamps"):
        return original(model, *args, **kwargs)
    config = arguments.get("generation_config") or model.generation_config
    asked = kwargs.get("output_attentions", config.output_attentions) or model.config.output_attentions
    # Timestamps read only cross-attention, and each encoder map would hold 1,500 queries and keys.
    muted = dict.fromkeys(() if asked else model.get_encoder().modules(), threading.get_ident())
    generating = _generating.set(True)
    try:
        with attached("muted_in", muted):
            return original(model, *args, **kwargs)
    finally:
        _generating.reset(generating)
