"""Recognises a softmax of scores, and follows its weights to the product with their values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention.weighting import times_values
from ..maps.expression.operators import QUOTIENTS
from ..maps.expression.row_nodes import Rowwise
from ..maps.memory.layouts import new_layout
from ..maps.operations.operands import sample
from ..maps.operations.rows import along_rows
from ..maps.reading.lazy import Lazy
from ..maps.tensor import AttentionMap, unwrap, wrap
from ..spec import FLOAT_DTYPES
from .calls import Call
from .candidates import Candidates, candidates_under, is_exponential, is_tentative
from .products import Multiplication
from .source import is_helper
from .unbuilt import built
from .weights import Weights, with_dropout

Function = Callable[..., Any]

BY_HAND = QUOTIENTS | {
    F.log_softmax,
    *(getattr(x, name) for x in (torch, Tensor) for name in ("sum", "exp", "log_softmax")),
}


class Softmaxes:
    """The softmaxes of one watch. A method returns None for a call that should run as it is."""

    def __init__(self, candidates: Candidates, on_laziness: Callable[[Call], None]) -> None:
        self._candidates, self._on_laziness = candidates, on_laziness
        self._waiting: list[tuple[Weights, Call]] = []  # for their values
        self._row_sum: tuple[Any, Any, int] = None, None, 0  # the latest of an exponential, its node and its dimension

    def softmax(self, call: Call, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        given = dict(zip(("input", "dim", "dtype"), args)) | kwargs
        scores, dim = given.get("input"), given.get("dim", given.get("axis"))
        if type(dim) is not int or not isinstance(scores, Tensor) or not -scores.dim() <= dim < scores.dim():
            return None
        if scores.dtype not in FLOAT_DTYPES or "out" in given:
            return None
        dim, dtype = dim % scores.dim(), torch.softmax(sample(scores), 0, given.get("dtype")).dtype  # autocast's
        if type(scores) is AttentionMap:
            if (weights := self._weights(unwrap(scores), dim, dtype)) is not None or not is_tentative(scores):
                return weights
            (scores,) = self._candidates.made_plain([scores])
        call = call.parent if call.parent and not call.sizes and is_helper(call.module) else call
        if type(scores) is not Tensor or dim != scores.dim() - 1 or not call.has_made(scores.shape):
            return torch.softmax(scores, dim, given.get("dtype"))
        return self._weights(Lazy.of_tensor(scores, (dim - 1, dim), copy=False), dim, dtype, call)

    def by_hand(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Recognises ``e / e.sum(-1, keepdim=True)`` of an exponential, and the exponential of a `log_softmax`."""
        lazy, name = unwrap(args[0]), function.__name__
        node, (total, exponential, summed) = lazy.node, self._row_sum
        if name == "sum":
            total = function(*args, **kwargs)
            dims = [dim for dim in lazy.axes if total.shape == (*lazy.shape[:dim], 1, *lazy.shape[dim + 1 :])]
            self._row_sum = (total, node, dims[-1]) if dims and is_exponential(node) else (None, None, 0)
            return total
        if name == "log_softmax":  # the map's own rule would make a small result plain
            given = dict(zip(("input", "dim", "dtype"), args)) | kwargs
            dim = given.get("dim")
            if type(dim) is not int or given.get("dtype") or lazy.merged or lazy.dim(dim) not in lazy.axes:
                return None
            return along_rows("log_softmax", args[:1], dim, new_layout(lazy.shape, function(sample(lazy), 0).dtype))
        if name == "exp" and isinstance(node, Rowwise) and node.options["operator"] == "log_softmax":
            return self._weights(lazy.with_node(node.children[0]), lazy.axes[1], node.dtype)
        if name != "exp" and len(args) == 2 and not kwargs and args[1] is total and node is exponential:
            return self._weights(lazy.with_node(node.children[0]), summed, node.dtype)
        return None

    def _weights(self, lazy: Lazy, dim: int, dtype: torch.dtype, call: Call | None = None) -> AttentionMap | None:
        """The softmax of lazy scores, or of plain ones that `call` has made."""
        candidates = candidates_under(lazy.node)
        if lazy.merged is not None or dim not in lazy.axes or not (candidates or call) or 0 in lazy.shape:
            return None
        call, lazy = call or candidates[0].owner, lazy.with_columns_along(dim)
        for each in candidates:
            each.has_met_softmax = True
        self._on_laziness(call)
        weights = Weights.of_scores(
            call.layer, (*call.batch_and_heads(lazy.leading), *lazy.node.shape[1:]), lazy.node, dtype
        )
        call.has_attended = True
        self._waiting.append((weights, call))
        return weights.for_model(lazy)

    def follow(self, attention: AttentionMap) -> None:
        """Hears of each map that the model makes, which may be some weights in another form."""
        for weights, _ in self._waiting if torch.is_grad_enabled() else ():
            weights.follow(attention)

    def weighted(self, call: Call, attention: Any, values: Tensor) -> Tensor | None:
        """A map times a plain tensor."""
        lazy, dtype, values = unwrap(attention), _product_dtype(attention, values), built(values)
        leading = lazy.shape[:-2]
        if lazy.merged is not None or set(lazy.axes) != {lazy.ndim - 2, lazy.ndim - 1} or dtype is None:
            return None
        if type(values) not in (Tensor, nn.Parameter) or Multiplication(attention, values).shape[:-2] != leading:
            return None
        node = lazy.with_columns_along(lazy.ndim - 1).node
        found = [weights for weights, _ in self._waiting if weights.is_part_of(node)]
        self._waiting = [each for each in self._waiting if each[0] not in found]
        batch, heads = found[0].shape[:2] if found else call.batch_and_heads(leading)
        v = values.to(dtype).expand(*leading, -1, -1).reshape(batch, heads, *values.shape[-2:])
        out = found[0].times(node, v, len(found) == 1) if found else times_values(node, v, heads)
        for weights in found[1:]:
            weights.show(v)
        out = out.reshape(*leading, *out.shape[2:])
        # The backward pass needs the kernel's output, and a model may write to a product's.
        return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()

    def end(self, call: Call) -> None:
        """Shows the weights that a call has made and not used, unless their values are wanted and may yet come."""
        for weights, owner in self._waiting:
            if owner is call and not weights.layer.wants_values:
                weights.show(None)
            elif call.parent is None and weights.layer.wants_values:
                raise ValueError(
                    f"The weights of {type(owner.module).__name__} met no values in a matrix product, so `record` has "
                    "none to hand over. Leave out values=True, or name other `layers`."
                )


def dropout(
    attention: AttentionMap, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Tensor | None:
    """Dropout of a map, by seeds that a kernel can take."""
    if not 0 <= p <= 1:
        return None
    if not (p and training and train):
        return attention
    lazy = unwrap(attention)
    dropped = wrap(lazy.with_node(with_dropout(lazy.node, float(p))))
    return attention.copy_(dropped) if inplace else dropped


def _product_dtype(attention: Tensor, values: Tensor) -> torch.dtype | None:
    device = values.device.type
    if attention.dtype not in FLOAT_DTYPES or values.dtype not in FLOAT_DTYPES or values.is_meta:
        return None
    if torch.is_autocast_enabled(device) and torch.float64 not in (attention.dtype, values.dtype):
        return torch.get_autocast_dtype(device)
    return values.dtype if values.dtype == attention.dtype else None
