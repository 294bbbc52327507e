"""torch's own fused attention, with all of its arguments and shapes, in our kernels."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from ..attention import planned
from ..attention.autograd import attend
from ..attention.inputs import follow_autocast, with_dense_mask
from ..attention.results import Destination, hand_out
from ..backends.interface import kernel_declines
from ..maps.expression.nodes import Node
from ..maps.reading.lazy import Lazy
from ..maps.reading.limits import is_small
from ..maps.reading.products import Product
from ..maps.tensor import AttentionMap, unwrap, wrap
from ..spec import FLOAT_DTYPES, Logits, Mask, compute_dtype, is_capturing
from .calls import Call
from .hosts import Layer
from .masks import ABSORBING, Step, UnusualError, with_masks
from .unbuilt import map_behind
from .weights import Weights, attend_patched, streamed, with_edits


def dot_product_attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Does `F.scaled_dot_product_attention`. Returns None for inputs that only torch takes, or that it refuses."""
    if not all(type(each) in (Tensor, torch.nn.Parameter) and not each.is_nested for each in (query, key, value)):
        return None
    layer, (q, k, v) = call.layer, follow_autocast(query, key, value)
    is_plain = attn_mask is None and not (dropout_p or layer.is_observed)
    plan_key = planned.key_if_repeatable(q, k, v, "sdpa", is_causal, scale, enable_gqa) if is_plain else None
    if plan_key is not None and (known := planned.calls.get(plan_key)) and known.plan:
        return _laid_out_as(known.plan.forward(q, k, v)[0].transpose(1, 2), query)
    if (leading := _leading_shape(q, k, v, enable_gqa)) is None or not 0 <= dropout_p <= 1:
        return None
    batch, heads = call.batch_and_heads(leading)
    is_as_given = q.shape[:-2] == (batch, heads) and k.shape[:-2] == v.shape[:-2] and k.shape[:-3] == (batch,)
    if not is_as_given:
        q, k, v = (_in_four_dimensions(each, leading, batch) for each in (q, k, v))
    logits = Logits(q, k, q.shape[3] ** -0.5 if scale is None else float(scale))
    if not layer.is_observed and kernel_declines(logits, v.shape[3]):
        return None
    try:
        masked = _masked(logits, leading, attn_mask, is_causal)
    except _LazyBiasError as error:
        return _streamed(layer, logits, v, error.args[0], float(dropout_p)).reshape(*leading, -1, v.shape[3])
    if masked is None:
        return None
    if plan_key is not None and is_as_given:
        planned.plan_call(plan_key, masked, v)
    out = _attend(layer, masked, v, float(dropout_p))
    return _laid_out_as(out.reshape(*leading, *out.shape[2:]), query)


def with_heads_unfolded(
    call: Call, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
) -> Tensor | None:
    """The same, for a decoding step that has passed its grouped heads as rows to spare a copy of the keys."""
    (batch, groups, rows, _), mask = query.shape, attn_mask
    if args[1:2] == (True,) or options.get("is_causal") or key.shape[:2] != (batch, groups):
        return dot_product_attention(call, query, key, value, mask, *args, **options)
    if mask is not None and math.prod(mask.shape[-3:-1]) > 1:
        mask = mask.expand(batch, groups, rows, -1).reshape(batch, groups * rows, 1, -1)
    heads = query.reshape(batch, groups * rows, 1, -1)
    out = dot_product_attention(call, heads, key, value, mask, *args, **(options | {"enable_gqa": True}))
    return None if out is None else out.reshape(batch, groups, rows, -1)


def _attend(layer: Layer, logits: Logits, v: Tensor, dropout: float) -> Tensor:
    if layer.is_observed:
        logits = with_edits(logits, layer.edits(logits.shape, v.device))
    if layer.is_patched:
        return attend_patched(layer, logits, v, None, dropout, v.dtype)[0]
    attended = attend(logits, v, None, dropout, None, layer.is_listened_to and v.is_cpu)
    if not layer.is_listened_to:
        return attended.out
    destination = Destination(layer.keys, layer.origin(logits.shape), lambda weights: layer.show(weights, v), False)
    return hand_out(attended, v.dtype, False, destination)[0]


class _LazyBiasError(Exception):
    """Carries the node of a large mask or bias that was made on the spot, and that the kernels cannot take."""


def _streamed(layer: Layer, logits: Logits, v: Tensor, mask: Node, dropout: float) -> Tensor:
    (batch, heads, *_), q = logits.shape, logits.q
    keys = logits.k.repeat_interleave(heads // logits.k.shape[1], 1)
    factors = [Lazy.of_tensor(each, (2, 3), copy=True).node for each in (q * logits.scale, keys.mT)]
    scores, added = (wrap(Lazy.of_planes(each, (batch, heads))) for each in (Product(factors), mask))
    masked = scores.masked_fill(~added, -math.inf) if mask.dtype == torch.bool else scores + added
    weights = Weights(layer, logits.shape, streamed(masked, layer.edits(logits.shape, q.device), q.dtype, True))
    return weights.attend(v, dropout)[0].contiguous()


def _laid_out_as(out: Tensor, query: Tensor) -> Tensor:
    """torch's output has its tokens outside its heads only where the queries have."""
    return out if out.dim() == query.dim() == 4 and query.stride(1) < query.stride(2) else out.contiguous()


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, is_grouped: bool) -> tuple[int, ...] | None:
    """The output's dimensions before its tokens, or None if the inputs do not fit each other."""
    if not (q.dtype == k.dtype == v.dtype and q.dtype in FLOAT_DTYPES and q.device == k.device == v.device):
        return None
    if q.is_meta or any(each.dim() < 2 + is_grouped or each.numel() == 0 for each in (q, k, v)):
        return None
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        return None
    if is_grouped and any(q.shape[-3] % each.shape[-3] for each in (k, v)):
        return None
    shapes = {(*each.shape[:-3], q.shape[-3]) if is_grouped else tuple(each.shape[:-2]) for each in (q, k, v)}
    try:
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _in_four_dimensions(tensor: Tensor, leading: tuple[int, ...], batch: int) -> Tensor:
    if tensor.dim() > 2 and 1 < tensor.shape[-3] < leading[-1]:
        tensor = tensor.repeat_interleave(leading[-1] // tensor.shape[-3], -3)
    return tensor.expand(*leading, -1, -1).reshape(batch, -1, *tensor.shape[-2:])


def _masked(logits: Logits, leading: tuple[int, ...], mask: Tensor | None, is_causal: bool) -> Logits | None:
    (batch, _, queries, keys), device = logits.shape, logits.q.device
    is_aligned_at_end = queries == keys
    if isinstance(mask, CausalBias) and not is_causal:
        is_aligned_at_end |= mask.variant == CausalVariant.LOWER_RIGHT
        mask, is_causal = None, True
    end = torch.arange(1, queries + 1, dtype=torch.int32, device=device).view(1, 1, -1, 1) if is_causal else None
    if mask is None and end is not None and is_aligned_at_end:
        return logits._replace(mask=Mask.banded(queries, keys, True, None, device))
    if mask is not None:
        shape = (*leading, queries, keys)
        fits = mask.dim() <= len(shape) and all(n in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1]))
        if not fits or mask.dtype not in (torch.bool, *FLOAT_DTYPES) or mask.device != device:
            return None
        logits = _with_mask(logits, mask, shape, batch, not is_causal)
    return logits if end is None else logits._replace(mask=logits.mask.narrowed(torch.zeros_like(end), end))


def _with_mask(logits: Logits, mask: Tensor, shape: tuple[int, ...], batch: int, may_stream: bool) -> Logits:
    """Reads the mask as intervals where it can, which lets the kernels skip hidden keys and the map keep no copy."""
    axes, lazy_mask = (len(shape) - 2, len(shape) - 1), mask if type(mask) is AttentionMap else map_behind(mask)
    lazy = None if lazy_mask is None else unwrap(lazy_mask)
    if lazy is None or lazy.merged is not None or lazy.axes != (lazy.ndim - 2, lazy.ndim - 1):
        mask = mask if type(mask) is Tensor else mask.dense() if type(mask) is AttentionMap else mask[...]
        lazy = Lazy.of_tensor(mask.expand(shape), axes, copy=False)
    node = lazy.broadcast_to(shape).node
    try:
        if not is_capturing(logits.q):
            return with_masks(
                logits, [Step("fill", node, -math.inf, False) if mask.dtype == torch.bool else Step("add", node)]
            )
    except UnusualError:
        if may_stream and lazy_mask is not None and not is_small(lazy.shape):
            raise _LazyBiasError(node) from None
    dense = mask[(None,) * (len(shape) - mask.dim())] if lazy_mask is None else unwrap(lazy_mask).dense("this mask")
    if len(shape) != 4:
        dense = dense.expand(*shape[:-2], -1, -1).reshape(batch, -1, *dense.shape[-2:])
    if dense.is_floating_point():  # under SDPA, a row that has only the lowest numbers is spread over them
        is_hidden = dense.detach().amax(-1, keepdim=True) <= torch.finfo(dense.dtype).min / 2
        wide = dense.to(compute_dtype(dense.dtype))
        dense = wide.where(~is_hidden | wide.isneginf(), wide.clamp(min=ABSORBING))
    return with_dense_mask(logits, "attn_mask", dense)


@functools.cache
def multi_head_attention_body() -> Callable[..., Any]:
    """`F.multi_head_attention_forward`, but that it does not hand itself to a mode, which so sees the calls inside."""
    function: Any = F.multi_head_attention_forward
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)
