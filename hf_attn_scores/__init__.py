"""Gives exact attention weights in linear memory. An import registers ``attn_implementation="flash_scores"``."""

import importlib
from types import ModuleType

from .analysis.heads import profile_heads
from .analysis.sampling import EntropySampler
from .analysis.tracing import trace
from .attention import attention
from .documents.files import read_document
from .documents.images.pages import read_images
from .documents.images.tokens import image_tokens
from .errors import PerformanceWarning
from .hf.callback import AttentionStatsCallback
from .hf.editing import edit
from .hf.enabling import enable
from .hf.patches import register as _register
from .hf.patching import patch
from .hf.recording import record
from .hf.stitching import stitch
from .maps.readouts import entropy, max_logit, pool, rollout, sink_mass, span_mass, varentropy
from .maps.storage import load, save
from .maps.tensor import AttentionMap
from .viewer.explorer import show

__version__ = "0.1.0"
__all__ = [
    "AttentionMap",
    "AttentionStatsCallback",
    "EntropySampler",
    "PerformanceWarning",
    "attention",
    "edit",
    "enable",
    "entropy",
    "image_tokens",
    "load",
    "max_logit",
    "patch",
    "pool",
    "profile_heads",
    "read_document",
    "read_images",
    "record",
    "rollout",
    "save",
    "show",
    "sink_mass",
    "span_mass",
    "stitch",
    "trace",
    "varentropy",
]

_register()


def __getattr__(name: str) -> ModuleType:
    if name not in ("vllm", "llama_cpp", "jax"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)
