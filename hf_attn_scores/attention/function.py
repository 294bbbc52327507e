"""hf_attn_scores.attention: flash attention that also returns its probabilities."""

from __future__ import annotations

import math
import numbers
from typing import Any, cast

import torch
from torch import Tensor

from .. import transforms
from ..backends.interface import has_few_rows
from ..maps.tensor import AttentionMap
from ..spec import Logits, Mask, check_broadcasts, check_factors, describe
from . import planned
from .autograd import attend
from .inputs import follow_autocast, with_dense_mask
from .results import hand_out

_hand_out_past_dynamo = torch.compiler.disable(hand_out)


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
    """Run attention in linear memory, and get its probabilities too.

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

    Returns:
        The output [B, H, Q, Dv], and the probabilities as an `AttentionMap` [B, H, Q, K]. Both are differentiable.

    Raises:
        TypeError: An input is not a tensor, or the dtypes differ or are not floats.
        ValueError: Shapes or devices do not fit, an option is out of range, or `backend` cannot run these inputs.

    Example:
        >>> q, k, v = torch.randn(3, 1, 8, 1000, 64)
        >>> out, a = hfa.attention(q, k, v, causal=True)
        >>> a
        AttentionMap(shape=[1, 8, 1000, 1000], dtype=torch.float32, device='cpu')
        >>> torch.allclose(a[0, 0, -1] @ v[0, 0], out[0, 0, -1], atol=1e-5)
        True
    """
    for name, tensor in (("q", q), ("k", k), ("v", v), ("sinks", sinks), ("mask", mask)):
        if not isinstance(tensor, Tensor) and (tensor is not None or name in "qkv"):
            raise TypeError(f"`{name}` must be a torch.Tensor, not {type(tensor).__name__}.")
    q, k, v = follow_autocast(q, k, v)
    check_options(causal, scale, window, softcap, dropout)
    is_plain = sinks is mask is backend is None and not dropout
    key = planned.key_if_repeatable(q, k, v, causal, scale, window, softcap) if is_plain else None
    if key is not None and (call := planned.calls.get(key)):
        return planned.decode(call, q, k, v)
    check_factors(q, k, v)
    _, heads, queries, size = q.shape
    if sinks is not None:
        check_sinks(sinks, q)
        sinks = sinks.reshape(1, heads, 1, 1)
    scale = max(size, 1) ** -0.5 if scale is None else float(scale)
    band = Mask.banded(queries, k.shape[2], causal, None if window is None else int(window), q.device)
    logits = Logits(q, k, scale, None if softcap is None else float(softcap), band)
    if mask is not None:
        logits = with_dense_mask(logits, "mask", mask)
    if key is not None and queries == 1 and has_few_rows(logits) and (call := planned.plan_call(key, logits, v)):
        return planned.decode(call, q, k, v)
    attended = attend(logits, v, sinks, float(dropout), backend)
    if transforms.rules_out_lazy_maps():
        return attended.out, cast(AttentionMap, transforms.map_by_torch(logits, attended.normalizer, q.dtype))
    return _hand_out_past_dynamo(attended, q.dtype, torch.compiler.is_compiling())


def _is_number(value: Any) -> bool:
    is_real = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    return is_real and -math.inf < float(value) < math.inf


def check_sinks(sinks: Tensor, q: Tensor) -> None:
    if sinks.shape != ((heads := q.shape[1]),) or not sinks.is_floating_point():
        raise ValueError(f"`sinks` must be floats, one for each of the {heads} heads, not {describe(sinks)}.")
    check_broadcasts("sinks", sinks, (heads,), q.device)


def check_options(causal: Any, scale: Any, window: Any, softcap: Any, dropout: Any) -> None:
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
