"""Recognises a softmax of scores, and follows its weights to the product with their values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention.weighting import times_values
from ..maps.expression.nodes import Node
from ..maps.expression.operators import QUOTIENTS
from ..maps.expression.row_nodes import Rowwise
from ..maps.memory.layouts import new_layout
from ..maps.operations.operands import sample
from ..maps.operations.rows import along_rows
from ..maps.reading.lazy import Lazy
from ..maps.tensor import AttentionMap, unwrap, wrap
from ..spec import FLOAT_DTYPES
from ..torch_compat import BackwardHookNode, DisableTorchFunctionSubclass, has_legacy_backward_hooks
from .calls import Call
from .candidates import Candidates, candidates_under, is_exponential, is_tentative
from .products import Multiplication
from .source import is_helper
from .unbuilt import built
from .weights import Weights, with_dropout

Function = Callable[..., Any]

_STEPS_BY_HAND = ("sum", "logsumexp", "sub", "subtract", "exp", "log_softmax")
BY_HAND = QUOTIENTS | {F.log_softmax, *(getattr(owner, name) for owner in (torch, Tensor) for name in _STEPS_BY_HAND)}


class _RowTotal(NamedTuple):
    """A reduction of some scores that may be on its way into a softmax."""

    kind: str = ""  # "logsumexp", or "sum" of an exponential
    values: Tensor | None = None
    source: Node | None = None
    dim: int = 0


class Softmaxes:
    """The softmaxes of one watch. A method returns None for a call that should run as it is."""

    def __init__(self, candidates: Candidates, on_laziness: Callable[[Call], None]) -> None:
        self._candidates, self._on_laziness = candidates, on_laziness
        self._waiting: list[tuple[Weights, Call]] = []  # for their values
        self._row_total = _RowTotal()  # the latest

    def softmax(self, call: Call, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        given = dict(zip(("input", "dim", "dtype"), args)) | kwargs
        scores, dim = given.get("input"), given.get("dim", given.get("axis"))
        if type(dim) is not int or not isinstance(scores, Tensor) or not -scores.dim() <= dim < scores.dim():
            return None
        if scores.dtype not in FLOAT_DTYPES or "out" in given:
            return None
        dim, dtype = dim % scores.dim(), torch.softmax(sample(scores), 0, given.get("dtype")).dtype  # autocast's
        if function is F.softmin:
            if not is_tentative(scores):
                return None
            scores = -scores
        if type(scores) is AttentionMap:
            lazy = unwrap(scores)
            is_flat = lazy.merged is not None and dim == scores.dim() - 1 and scores.shape[-1] == lazy.shape[-1]
            weights = (
                self._weights(lazy.unmerged(), lazy.ndim - 1, dtype) if is_flat else self._weights(lazy, dim, dtype)
            )
            if weights is not None:
                return weights.view(scores.shape) if is_flat else weights
            scores = self._candidates.made_plain([scores])[0] if is_tentative(scores) else scores
        call = call.parent if call.parent and not call.sizes and is_helper(call.module) else call
        shape = call.shape_as_scores(scores.shape) if type(scores) is Tensor and dim == scores.dim() - 1 else None
        if shape is None:
            return torch.softmax(scores, dim, given.get("dtype"))
        lazy = Lazy.of_tensor(scores.reshape(shape), (len(shape) - 2, len(shape) - 1), copy=False)
        weights = self._weights(lazy, len(shape) - 1, dtype, call)
        return weights if weights is None or shape == scores.shape else weights.view(scores.shape)

    def by_hand(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Recognises an exponential over its rows' sums, and the exponential of any spelling of `log_softmax`."""
        lazy, name = unwrap(args[0]), function.__name__
        node, (kind, total, source, summed) = lazy.node, self._row_total
        if name in ("sum", "logsumexp"):
            total = function(*args, **kwargs)
            dims = [dim for dim in lazy.axes if total.shape == (*lazy.shape[:dim], 1, *lazy.shape[dim + 1 :])]
            is_noted = dims and (name == "logsumexp" or is_exponential(node))
            self._row_total = _RowTotal(name, total, node, dims[-1]) if is_noted else _RowTotal()
            return total
        takes_total = len(args) == 2 and not kwargs and args[1] is total and node is source
        if name == "log_softmax" or (name in ("sub", "subtract") and takes_total and kind == "logsumexp"):
            given = dict(zip(("input", "dim", "dtype"), args)) | kwargs
            dim = summed if takes_total else given.get("dim")
            if type(dim) is not int or given.get("dtype") or lazy.merged or lazy.dim(dim) not in lazy.axes:
                return None
            # The map's own rule would make a small result plain.
            return along_rows("log_softmax", args[:1], dim, new_layout(lazy.shape, sample(lazy).log_softmax(0).dtype))
        if name == "exp" and isinstance(node, Rowwise) and node.options["operator"] == "log_softmax":
            return self._weights(lazy.with_node(node.children[0]), lazy.axes[1], node.dtype)
        if function in QUOTIENTS and takes_total and kind == "sum":
            return self._weights(lazy.with_node(node.children[0]), summed, node.dtype)
        return None

    def _weights(self, lazy: Lazy, dim: int, dtype: torch.dtype, call: Call | None = None) -> AttentionMap | None:
        """The softmax of lazy scores, or of plain ones that `call` has made."""
        candidates = candidates_under(lazy.node)
        if lazy.merged is not None or dim not in lazy.axes or not (candidates or call) or 0 in lazy.shape:
            return None
        # Scores may include those of earlier layers.
        call, lazy = call or min(candidates, key=lambda each: each.has_met_softmax).owner, lazy.with_columns_along(dim)
        for each in candidates:
            each.has_met_softmax = True
        self._on_laziness(call)
        _check_that_weights_may_be_lazy(call)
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

    def follow_backward_hooks(self, args: Sequence[Any]) -> None:
        """Hears of a call's arguments, which may be some weights that a module's backward hooks are waiting for."""
        for weights, _ in self._waiting if torch.is_grad_enabled() else ():
            for each in filter(_awaits_backward_hooks, args):
                weights.follow_hooked(each)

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
            if call.parent is None and not weights.layer.wants_values:
                owner.host.report(owner.module, "met no values")
            elif call.parent is None:
                raise ValueError(
                    f"The weights of {type(owner.module).__name__} met no values in a matrix product, so `record` has "
                    "none to hand over. Leave out values=True, or name other `layers`."
                )


def _awaits_backward_hooks(value: Any) -> bool:
    with DisableTorchFunctionSubclass():  # the map's own getter would first make its expression depend on the hooks
        return type(value) is AttentionMap and isinstance(value.grad_fn, BackwardHookNode)


def _check_that_weights_may_be_lazy(call: Call) -> None:
    name = type(call.module).__name__
    if call.has_chosen_keys and call.layer.is_edited:
        raise ValueError(
            f"{name} chooses keys by their scores before its softmax, which is where an edit applies, so it could "
            "still choose a key that is hidden. Change its weights with `patch`, or give it a mask."
        )
    if torch.is_grad_enabled() and any(
        is_helper(each) for each in filter(has_legacy_backward_hooks, call.module.children())
    ):
        raise RuntimeError(
            f"A module in {name} has a hook from register_backward_hook, which lazy weights cannot serve. Use "
            "register_full_backward_hook, or weights.register_hook in a forward hook."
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
