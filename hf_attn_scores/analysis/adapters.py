"""Picks the adapter for a user's model. This is the one place that lists the engines."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..engines.interface import Engine, Figures, Watcher, is_instance
from ..hf.engine import DecoderEngine, EncoderDecoderEngine
from ..hf.image_engine import ImageEngine
from ..hf.layers import AttentionLayers, transformers_model
from ..hf.pixel_owners import merges_images_into_text
from ..hf.watcher import TransformersWatcher
from ..llama_cpp.engine import LlamaEngine
from ..llama_cpp.watcher import LlamaWatcher
from ..vllm.engine import VllmEngine

_turns: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def lock_for(model: Any) -> contextlib.AbstractContextManager[Any]:
    """A lock for one analysis at a time on `model`, since an analysis changes its mode, cache or context."""
    owner = transformers_model(model) or model if isinstance(model, nn.Module) else model
    is_engine = is_instance(model, "vllm", "LLM") or is_instance(model, "llama_cpp", "Llama")
    is_model = is_engine or isinstance(model, nn.Module)  # the caller raises for anything else
    return _turns.setdefault(owner, threading.RLock()) if is_model else contextlib.nullcontext()


def engine_for(model: Any, tokenizer: Any, rereads: bool = False) -> Engine:
    """Wraps a Transformers model, a ``vllm.LLM`` or a ``llama_cpp.Llama``. The last two need no `tokenizer`.

    `rereads` says that several sequences will begin alike.
    """
    if is_instance(model, "vllm", "LLM"):
        return VllmEngine(model, tokenizer)
    if is_instance(model, "llama_cpp", "Llama"):
        return LlamaEngine(model, tokenizer)
    layers = AttentionLayers(model)
    if model.config.is_encoder_decoder:
        return EncoderDecoderEngine(model, tokenizer, layers)
    return (ImageEngine if merges_images_into_text(model) else DecoderEngine)(model, tokenizer, layers, rereads)


def watcher_for(model: Any, layers: Iterable[Any], figures: Figures, stack: contextlib.ExitStack) -> Watcher:
    """Watches `layers` of a Transformers model or a ``llama_cpp.Llama`` until `stack` is closed."""
    if is_instance(model, "llama_cpp", "Llama"):
        return LlamaWatcher(model, layers, figures, stack)
    return TransformersWatcher(model, layers, figures, stack)
