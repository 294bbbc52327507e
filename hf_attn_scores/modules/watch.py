"""The torch function mode that follows a model's calls, and hands each to the code that knows what to do with it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import transforms
from ..maps.expression.operators import MATHS
from ..maps.operations import dispatch
from ..maps.tensor import AttentionMap
from . import fused_calls, products, softmaxes, unbuilt
from .calls import Call
from .candidates import Candidates, is_tentative, may_be_scores
from .products import Multiplication
from .softmaxes import Softmaxes
from .source import signs_in

Function = Callable[..., Any]

_PACKAGE = __name__.partition(".")[0] + "."
# The frames of these lie between a call and a mode.
_PASSING_ON = ("torch.overrides", "torch.functional", "torch.nn.functional", "torch._tensor")
_MULTI_HEAD_CODE = F.multi_head_attention_forward.__code__
_MAKING_WEIGHTS = tuple(
    f"torch.nn.{name}"
    for name in ("parameter", "init", "modules.linear", "modules.sparse", "modules.conv", "modules.rnn")
)
_FEW_CELLS = 1 << 20  # scores that nobody has asked for are quicker plain, up to so many


class Watch(TorchFunctionMode):
    """Follows one thread from an outermost call of a watched module until that returns.

    A handler returns None for a call that should run as it is.
    """

    call: Call

    def __init__(self, on_laziness: Callable[[Call], None]) -> None:
        self._on_laziness = on_laziness  # told of each call that does not run as it would unwatched
        self._candidates = Candidates()
        self._softmaxes = Softmaxes(self._candidates, on_laziness)
        self.has_unbuilt = False

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if AttentionMap in types or (args and type(args[0]) is AttentionMap):  # a property comes with no types
            self._softmaxes.follow_backward_hooks(args)
            if not dispatch.is_metadata(function) and _is_the_models():
                return self._on_maps(function, args, kwargs)
        handler = _HANDLERS.get(function)
        if handler is not None and (result := handler(self, function, args, kwargs)) is not None:
            return result
        return function(*args, **kwargs)

    def end(self, call: Call) -> None:
        """Makes the call's other products plain, and shows the weights that it has not used."""
        if call.candidates:
            self._candidates.end(call)
        self._softmaxes.end(call)

    def _on_maps(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        function, args = _without_mask_as_index(function, args)
        args, kwargs = self._candidates.prepared(self.call, function, args, kwargs)
        result = None
        if args and function in softmaxes.BY_HAND and is_tentative(args[0]):
            result = self._softmaxes.by_hand(function, args, kwargs)
        elif (handler := _HANDLERS.get(function)) is not None:
            result = handler(self, function, args, kwargs)
        result = function(*args, **kwargs) if result is None else result
        for each in result if isinstance(result, tuple | list) else (result,):
            if is_tentative(each):
                self._candidates.follow(each)
            elif type(each) is AttentionMap:
                self._softmaxes.follow(each)
        return result

    def _product(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if (len(args) == 2 and isinstance(args[1], nn.Parameter)) or not _is_the_models():
            return None
        if (product := products.as_multiplication(function, args, kwargs)) is None:
            return None
        left, right = product[:2]
        if function is Tensor.baddbmm_:  # it writes to memory that the model has built
            self.call.sizes.add(product.shape)
            return None
        if (type(left) is AttentionMap) == (type(right) is AttentionMap):
            return self._scores(product)
        if type(left) is AttentionMap:
            out = self._softmaxes.weighted(self.call, left, right)
        elif (out := self._softmaxes.weighted(self.call, right.mT, left.mT)) is not None:
            out = out.mT.contiguous()
        return None if out is None else product.finished(out)

    def _scores(self, product: Multiplication) -> Tensor | None:
        call, shape = self.call, product.shape
        if products.is_weight(product.right) or (product.right.dim() == 2 and not _may_share_keys(call, shape)):
            return None
        is_small = shape[-2] == 1 or (math.prod(shape) <= _FEW_CELLS and not call.wants_maps)
        if is_small and not (torch.is_grad_enabled() or call.module.training or _is_observed(call)):
            call.has_attended = True  # for all that anyone will ask
            return None
        call.sizes.add(shape)
        if not may_be_scores(product):
            return None
        self._on_laziness(call)
        return self._candidates.start(call, product)

    def _reshape(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if args and not result.is_nested:
            self.call.note_reshape(args[0].shape, result)
        return result

    def _softmax(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._softmaxes.softmax(self.call, function, args, kwargs) if _is_the_models() else None

    def _dropout(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        is_of_a_map = bool(args) and type(args[0]) is AttentionMap
        return softmaxes.dropout(*args, **kwargs) if is_of_a_map and _is_the_models() else None

    def _dot_product_attention(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _is_the_models():
            return None
        call = self.call
        self._on_laziness(call)
        args = [*map(unbuilt.built, args[:3]), *args[3:]]
        is_folded = bool(args) and args[0] is call.folded
        out = (fused_calls.with_heads_unfolded if is_folded else fused_calls.dot_product_attention)(
            call, *args, **kwargs
        )
        call.has_attended |= out is not None or not call.layer.is_observed
        return out

    def _multi_head_attention(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            return fused_calls.multi_head_attention_body()(*args, **kwargs)

    def _factory(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return unbuilt.filled(function, args, kwargs, self._leaves_unbuilt)

    def _cellwise(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) != 2 or kwargs or type(args[0]) is not Tensor or type(args[1]) is not Tensor:
            return None
        if args[0].is_nested or args[1].is_nested or args[0].shape == args[1].shape:
            return None
        return unbuilt.outer(function, args[0], args[1], self._leaves_unbuilt)

    def _set_data(self, function: Function, args: Any, kwargs: dict[str, Any]) -> None:
        """A tensor that is to take over another's memory needs that to have some."""
        self._candidates.made_plain([args[1]]) if is_tentative(args[1]) else unbuilt.built(args[1])

    def _leaves_unbuilt(self) -> bool:
        self.has_unbuilt = True
        return _is_the_models(besides=_MAKING_WEIGHTS)


def _may_share_keys(call: Call, shape: tuple[int, ...]) -> bool:
    """Whether a product with one matrix for the whole batch may be attention. More often it classifies or routes."""
    return (len(shape) == 2 or shape[-1] == shape[-2]) and signs_in(call.module).attends


def _is_observed(call: Call) -> bool:
    """Whether the call's layer is, or that of the module that it may be making a product for."""
    return call.layer.is_observed or (call.parent is not None and call.parent.layer.is_observed)


def _without_mask_as_index(function: Function, args: Any) -> tuple[Function, Any]:
    """Reads ``scores[:, :, mask] = number`` as a `masked_fill_`."""
    if function is not Tensor.__setitem__ or not isinstance(args[2], int | float):
        return function, args
    *others, mask = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == args[0].shape[-mask.dim() :]):
        return function, args
    are_whole = all(isinstance(each, slice) and each == slice(None) for each in others)
    is_last = (are_whole and len(others) + mask.dim() == args[0].dim()) or (len(others) == 1 and others[0] is ...)
    return (Tensor.masked_fill_, (args[0], mask, args[2])) if is_last else (function, args)


def _is_the_models(besides: tuple[str, ...] = ()) -> bool:
    """Whether the torch call that is being handled comes from the model, and not from this package or a transform."""
    frame: Any = sys._getframe()
    while frame.f_code is not Watch.__torch_function__.__code__:
        frame = frame.f_back
    frame = frame.f_back
    while (name := frame.f_globals.get("__name__", "")) in _PASSING_ON and frame.f_code is not _MULTI_HEAD_CODE:
        frame = frame.f_back
    return not (name.startswith((_PACKAGE, *besides)) or transforms.rules_out_lazy_maps())


_HANDLED: list[tuple[Any, Function]] = [
    (MATHS.values(), Watch._cellwise),
    (unbuilt.FACTORIES, Watch._factory),
    (products.PRODUCTS, Watch._product),
    ((Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten), Watch._reshape),
    ((F.softmax, F.softmin, torch.softmax, Tensor.softmax, torch.special.softmax), Watch._softmax),
    ((Tensor.data.__set__,), Watch._set_data),  # type: ignore[attr-defined]
    ((F.dropout, torch.dropout), Watch._dropout),
    ((F.scaled_dot_product_attention,), Watch._dot_product_attention),
    ((F.multi_head_attention_forward,), Watch._multi_head_attention),
]
_HANDLERS = {function: handler for functions, handler in _HANDLED for function in functions}
