"""Checks at start-up for the modes of vLLM in which the queries and keys that it uses would not reach us."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..engines.overrides import replaced
from ..engines.scoring import Scoring

_PLAIN_CACHES = ("auto", "float32", "float16", "bfloat16")
_ROPE_FUSIONS = ("fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache")  # they write rotated keys to the cache alone
_KNOWN_LAYERS = ("Attention", "ChunkedLocalAttention")
_NO_KEYS_WAY_OUT = (
    'Some models pass their keys under attention_backend="TRITON_ATTN". For the rest, use Transformers, with '
    '"flash_scores"'
)
NO_KEYS = f"the model calls it with no keys, so it reads them from the KV cache. {_NO_KEYS_WAY_OUT}"

logger = logging.getLogger("vllm.hf_attn_scores")


def refuse(mode: str, way_out: str) -> None:
    raise ValueError(f"hf_attn_scores cannot capture attention with {mode}. {way_out}")


def _check_cache(dtype: str) -> None:
    if dtype not in _PLAIN_CACHES:
        refuse(f"a KV cache in {dtype}", 'Set kv_cache_dtype to "auto", or to "bfloat16" if the checkpoint picks it.')


def check_modes(config: Any) -> None:
    """Refuses the modes that no worker can capture."""
    model, parallel = config.model_config, config.parallel_config
    _check_cache(config.cache_config.cache_dtype)
    if model.use_mla:
        refuse("latent attention", "Set VLLM_MLA_DISABLE=1, which runs it as ordinary attention.")
    if model.is_encoder_decoder or model.is_mm_prefix_lm or model.runner_type != "generate":
        refuse("a model whose attention is not causal throughout", 'Use Transformers, with "flash_scores".')
    settings = {
        "speculative_config": config.speculative_config is not None,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "data_parallel_size": parallel.data_parallel_size > 1,
        "decode_context_parallel_size": parallel.decode_context_parallel_size > 1,
        "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
        "enable_dbo or ubatch_size": parallel.use_ubatching,
    }
    for setting in (name for name, is_set in settings.items() if is_set):
        refuse(f"`{setting}` set", "Leave it out. Tensor parallelism does work.")


def adapt(config: Any) -> None:
    """Turns off full CUDA graphs and RoPE fusions, which hide queries and keys, and refuses other such modes."""
    from vllm.config import CUDAGraphMode

    check_modes(config)
    compilation = config.compilation_config
    if (graphs := compilation.cudagraph_mode) is not None and graphs.has_full_cudagraphs():
        compilation.cudagraph_mode = (
            CUDAGraphMode.PIECEWISE if graphs.has_piecewise_cudagraphs() else CUDAGraphMode.NONE
        )
        logger.warning("A full CUDA graph hides attention, so cudagraph_mode is now %s.", compilation.cudagraph_mode)
    for fusion in _ROPE_FUSIONS:
        if getattr(compilation.pass_config, fusion, False):
            setattr(compilation.pass_config, fusion, False)


class VllmLayer:
    """Describes this rank's share of one attention layer."""

    def __init__(self, module: Any, dtype: torch.dtype, rank: int, ranks: int) -> None:
        _check_cache(module.kv_cache_dtype)
        self.module, self.group = module, module.num_heads // module.num_kv_heads
        self.dtype, self.head_size, self.vector_bytes = dtype, module.head_size, module.head_size * dtype.itemsize
        self.own_heads = range(rank * module.num_heads, (rank + 1) * module.num_heads)
        self.all_heads = ranks * module.num_heads
        self.window: int | None = module.sliding_window if (module.sliding_window or 0) > 0 else None
        self.chunk: int | None = getattr(module, "attention_chunk_size", None)
        self.refusal = _refusal(module)

    def scoring(self) -> Scoring:
        impl = self.module.impl
        found = (getattr(impl, name, None) for name in ("sinks", "alibi_slopes"))
        sinks, slopes = (None if each is None else each.detach().float() for each in found)
        return Scoring(float(impl.scale), getattr(impl, "logits_soft_cap", None) or None, sinks, slopes)


def _refusal(module: Any) -> str | None:
    if type(module).__name__ not in _KNOWN_LAYERS:
        return f"it is a {type(module).__name__}, whose mask is not known"
    if module.kv_sharing_target_layer_name:
        return f"it reads the keys of {module.kv_sharing_target_layer_name}"
    if module.use_alibi_sqrt or getattr(module.impl, "chunk_lookback", -1) > -1:
        return "its bias or its mask is not known"
    if getattr(module.impl, "dual_chunk_attention_config", None):
        return "it uses dual-chunk attention"
    if module.has_sink and getattr(module.impl, "sinks", None) is None:
        return f"{type(module.impl).__name__} does not show its sinks"
    return None


def check_keys_during(layers: Mapping[int, VllmLayer], warm_up: Callable[[], Any]) -> Any:
    """Runs `warm_up`, and refuses the layers that get no keys in it, or the model if that leaves none.

    No attribute tells: some models call ``attn(q, None, None)`` only once their KV cache exists.
    """

    def note(layer: VllmLayer, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > 2 and args[2] is None:
            layer.refusal = NO_KEYS
        return forward(*args, **kwargs)

    watched = [layer for layer in layers.values() if not layer.refusal]
    with contextlib.ExitStack() as hooks:
        for layer in watched:
            hooks.enter_context(replaced(layer.module.impl, "forward", functools.partial(note, layer)))
        result = warm_up()
    if watched and all(layer.refusal for layer in watched):
        refuse("a model that writes its keys to the KV cache itself, and passes attention none", f"{_NO_KEYS_WAY_OUT}.")
    return result


def decoder_layers(config: Any) -> dict[int, VllmLayer]:
    from vllm.distributed import get_tensor_model_parallel_rank
    from vllm.model_executor.layers.attention import Attention

    layers: dict[int, VllmLayer] = {}
    rank, ranks = get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size
    for name, module in config.compilation_config.static_forward_context.items():
        found = re.search(r"(?<![^.])\d+(?![^.])", name)
        if found and isinstance(module, Attention) and module.attn_type == "decoder":
            layer = VllmLayer(module, config.model_config.dtype, rank, ranks)
            if layers.setdefault(int(found[0]), layer) is not layer:
                layers[int(found[0])].refusal = "it has more than one attention module"
    return layers
