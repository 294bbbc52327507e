"""Finds where MaxText hands queries and keys to its kernel, and refuses models whose attention goes elsewhere."""

from __future__ import annotations

import importlib
import importlib.metadata
import inspect
import re
from collections.abc import Iterator
from typing import Any

import jax
import torch

from ...engines.scoring import Scoring
from ...vllm.startup import refuse
from ..factors import torch_dtype

METHOD = "forward_serve_vllm"
KERNEL = "sharded_ragged_paged_attention"
_KERNEL_MODULE = "tpu_inference.layers.common.attention_interface"
_KERNEL_TAKES = {"q", "k", "kv_lens", "cu_q_lens", "distribution", "attention_sink", "sm_scale", "attention_chunk_size"}
_TESTED = {"maxtext": "0.2.7", "tpu-inference": "0.32.0"}
_SPLITS = {
    **dict.fromkeys(("dcp", "pcp"), "context parallelism"),
    **dict.fromkeys(("data", "attn_dp", "attn_dp_expert"), "data parallelism"),
}


def moved(what: str) -> RuntimeError:
    """Makes the error for a release of MaxText or tpu-inference whose layout we do not know."""
    found = {name: next((one.version for one in importlib.metadata.distributions(name=name)), "?") for name in _TESTED}
    here, tested = (" and ".join(map(" ".join, each.items())) for each in (found, _TESTED))
    return RuntimeError(f"With {here}, {what}. hf_attn_scores knows {tested}: install those, or upgrade it.")


def attention_class() -> Any:
    attention = getattr(importlib.import_module("maxtext.layers.attentions"), "Attention", None)
    if not hasattr(attention, METHOD):
        raise moved(f"there is no Attention.{METHOD}")
    return attention


def kernel_module() -> Any:
    module = importlib.import_module(_KERNEL_MODULE)
    if not hasattr(module, KERNEL) or not inspect.signature(getattr(module, KERNEL)).parameters.keys() >= _KERNEL_TAKES:
        raise moved(f"there is no {KERNEL} that takes {', '.join(sorted(_KERNEL_TAKES))}")
    return module


def numbered_modules(model: Any) -> Iterator[tuple[int, Any]]:
    """Yields each attention module with its layer's number, which only its place in the model tells."""
    from flax import nnx

    kind = attention_class()
    for path, module in nnx.iter_modules(model):
        if isinstance(module, kind) and not module.is_vision:
            numbers = re.findall(r"(?<![^/_])\d+(?![^/])", "/".join(map(str, path)))
            yield int(numbers[0]) if numbers else 0, module


class MaxTextLayer:
    """Describes one attention layer, with the heads of all shards. Each step updates its window and scoring."""

    chunk: int | None = None

    def __init__(self, module: Any) -> None:
        self.all_heads, self.own_heads = module.num_query_heads, range(module.num_query_heads)
        self.group, self.head_size = module.num_query_heads // module.num_kv_heads, module.head_dim
        self.dtype: torch.dtype = torch_dtype(module.dtype)
        is_local = module.attention_type.name == "LOCAL_SLIDING"
        self.window: int | None = (module.config.sliding_window_size or None) if is_local else None
        self.refusal = "it reads another layer's keys" if module.share_kv_layer else None
        self.last_scoring = Scoring(1.0)

    def scoring(self) -> Scoring:
        return self.last_scoring


def layers_of(model: Any) -> dict[int, MaxTextLayer]:
    """Describes a model's layers, and refuses the ways of running it in which we would not see whole sequences."""
    from flax import nnx

    if not isinstance(model, nnx.Module) or not (modules := sorted(numbered_modules(model), key=lambda each: each[0])):
        raise TypeError(f"`model` must be a MaxText model with Attention layers, not {type(model).__name__}.")
    config, mesh = modules[0][1].config, modules[0][1].mesh
    if not config.attention.startswith("vllm_"):
        refuse(f"attention={config.attention!r}", 'Set attention="vllm_rpa", as MaxText\'s vllm.yml does.')
    if config.scan_layers:
        refuse("scanned layers, which have no numbers", "Set scan_layers=False.")
    for axis in (axis for axis in _SPLITS if mesh.shape.get(axis, 1) > 1):
        refuse(f"{_SPLITS[axis]} (the mesh's {axis!r} axis)", "Tensor and expert parallelism do work.")
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:  # a host callback would fail for want of it, in the middle of a step
        refuse("JAX's CPU backend turned off", "Add it to JAX_PLATFORMS, as in JAX_PLATFORMS=tpu,cpu.")
    if jax.process_count() > 1:
        refuse("several hosts", "Serve the model from the chips of one.")
    kernel_module()
    layers = {number: MaxTextLayer(module) for number, module in modules}
    if len(layers) < len(modules):
        refuse("a model that has several stacks of layers", 'Use Transformers, with "flash_scores".')
    return layers
