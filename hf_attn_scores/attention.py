"""hf_attn_scores.attention: flash attention that also returns its probabilities."""

from __future__ import annotations

import math
import numbers
from typing import Any, cast

import torch
from torch import Tensor

from . import backends, transforms
from .autograd import Attended, attend
from .backends.interface import has_few_rows
from .maps.factors import Factors
from .maps.lazy import Lazy
from .maps.tensor import AttentionMap, wrap
from .spec import FLOAT_DTYPES, Logits, Mask, Normalizer, Rule, check_broadcasts, check_factors, describe, unexpand


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    backend: str | None = None,
) -> tuple[Tensor, AttentionMap]:
    """Attention in linear memory. Returns the output [B, H, Q, Dv] and the probabilities [B, H, Q, K].

    The map borrows `q`, `k` and `mask`, as autograd does: reading it after they were changed in place raises.
    Under torch.func, forward-mode differentiation, export and ``fullgraph=True`` it is a plain tensor.

    Args:
        q: Queries [B, H, Q, D].
        k: Keys [B, Hkv, K, D]. Each KV head serves H / Hkv consecutive query heads.
        v: Values [B, Hkv, K, Dv].
        causal: Hide later keys. The last query is aligned with the last key.
        scale: Multiplies the dot products. By default ``1 / sqrt(D)``.
        window: How many keys a query sees, its own included. Without `causal` it sees as far ahead as behind.
        sinks: One more logit for each head [H], which takes its share of every row and has no column.
        softcap: Scaled dot products become ``softcap * tanh(x / softcap)``, before the mask.
        mask: Broadcasts to [B, H, Q, K]. Boolean, where True attends, or floats to add to the logits.
        dropout: Probability of dropping a weight. The map holds the weights before dropout.
        backend: "cpu", "triton", "flash_attn", "torch", "torch_efficient" or "reference". By default the fastest
            that takes these inputs.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v), ("sinks", sinks), ("mask", mask)):
        if not isinstance(tensor, Tensor) and (tensor is not None or name in "qkv"):
            raise TypeError(f"`{name}` must be a torch.Tensor, not {type(tensor).__name__}.")
    q, k, v = follow_autocast(q, k, v)
    check_factors(q, k, v)
    _check_options(causal, scale, window, softcap, dropout)
    _, heads, queries, size = q.shape
    if sinks is not None:
        if sinks.shape != (heads,) or not sinks.is_floating_point():
            raise ValueError(f"`sinks` must be floats, one for each of the {heads} heads, not {describe(sinks)}.")
        check_broadcasts("sinks", sinks, (heads,), q.device)
        sinks = sinks.reshape(1, heads, 1, 1)
    scale = max(size, 1) ** -0.5 if scale is None else float(scale)
    band = Mask.banded(queries, k.shape[2], causal, None if window is None else int(window), q.device)
    logits = Logits(q, k, scale, None if softcap is None else float(softcap), band)
    if mask is not None:
        logits = with_dense_mask(logits, "mask", mask)
    attended = attend(logits, v, sinks, float(dropout), backend)
    if transforms.rules_out_lazy_maps():
        return attended.out, cast(AttentionMap, transforms.plain_map(logits, attended.normalizer, q.dtype))
    return attended.out, _borrowing_map(logits, attended, backend, torch.compiler.is_compiling())


def follow_autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As SDPA does."""
    device = q.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    q, k, v = (t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in (q, k, v))
    return q, k, v


def with_dense_mask(logits: Logits, name: str, mask: Tensor) -> Logits:
    """`logits` has no boolean mask yet. An additive one is added to any bias that it has."""
    if mask.dtype != torch.bool and mask.dtype not in FLOAT_DTYPES:
        raise TypeError(f"`{name}` must be boolean (True attends) or additive floats, not {mask.dtype}. Try .bool().")
    if type(mask) is AttentionMap:
        mask = mask.dense()
    check_broadcasts(name, mask, logits.shape, logits.q.device)
    mask = mask[(None,) * (4 - mask.dim())] if mask.dim() < 4 else mask
    if not mask.requires_grad:
        mask = unexpand(mask)
    if mask.dtype == torch.bool:
        is_padding = mask.shape[1] == mask.shape[2] == 1
        masked = logits.mask._replace(key_valid=mask) if is_padding else logits.mask._replace(allowed=mask)
        return logits._replace(mask=masked)
    if mask.dtype == torch.float64 != logits.q.dtype:
        mask = mask.float()
    if logits.bias is not None:
        # Each must hide its keys outright: in fp16, the lowest number plus a large bias is an ordinary one.
        mask = mask.masked_fill(mask <= torch.finfo(mask.dtype).min / 2, -math.inf) + logits.bias
    return logits._replace(bias=mask)


def factors_of(logits: Logits, attended: Attended, dtype: torch.dtype, backend: str | None) -> Factors:
    name = backends.choose_forward(logits, attended.out.shape[3], backend, attended.is_plain).name
    return Factors(logits, attended.normalizer, dtype, name, attended.moments)


def map_of(factors: Factors) -> AttentionMap:
    return wrap(Lazy.of_planes(factors, factors.normalizer.lse.shape[:2]))


def copied_out_of_graph(logits: Logits, attended: Attended) -> tuple[Logits, Attended]:
    """Copies what a map keeps for each row. Compiled code may run as a CUDA graph, whose next run overwrites it."""
    if logits.q.is_cpu:
        return logits, attended
    mask = (logits.without_rule() if has_few_rows(logits) else logits).mask
    start, end, moments = (None if t is None else t.clone() for t in (mask.start, mask.end, attended.moments))
    rule = mask.rule and Rule(mask.rule.function, *(positions.clone() for positions in mask.rule[1:]))
    normalizer = Normalizer(*(part.clone() for part in attended.normalizer))
    logits = logits._replace(mask=mask._replace(start=start, end=end, rule=rule))
    return logits, attended._replace(normalizer=normalizer, moments=moments)


@torch.compiler.disable
def _borrowing_map(logits: Logits, attended: Attended, backend: str | None, is_from_graph: bool) -> AttentionMap:
    def checkable(tensor: Tensor) -> Tensor:
        """Nothing records a change to an inference tensor, or one that a CUDA graph makes."""
        return tensor.clone() if tensor.is_inference() or (is_from_graph and not tensor.is_cpu) else tensor

    if is_from_graph:
        logits, attended = copied_out_of_graph(logits, attended)
    q, k, scale, softcap, mask, bias = logits
    bias = None if bias is None else checkable(bias)
    logits = Logits(checkable(q), checkable(k), scale, softcap, mask.map_tensors(checkable), bias)
    return map_of(factors_of(logits, attended, q.dtype, backend).borrow())


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and -math.inf < float(value) < math.inf


def _check_options(causal: Any, scale: Any, window: Any, softcap: Any, dropout: Any) -> None:
    if not isinstance(causal, bool):
        raise TypeError(f"`causal` must be True or False, not {causal!r}.")
    if scale is not None and not _is_number(scale):
        raise ValueError(f"`scale` must be a finite number or None, not {scale!r}.")
    if window is not None and not (_is_number(window) and isinstance(window, numbers.Integral) and int(window) >= 1):
        raise ValueError(f"`window` counts the keys seen, so it must be an integer of 1 or more, not {window!r}.")
    if softcap is not None and not (_is_number(softcap) and softcap > 0):
        raise ValueError(f"`softcap` must be a positive number or None, not {softcap!r}.")
    if not (_is_number(dropout) and 0 <= dropout <= 1):
        raise ValueError(f"`dropout` must be a probability from 0 to 1, not {dropout!r}.")
