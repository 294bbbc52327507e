"""The torch functions that nodes may apply. Nodes and files refer to them by these names, and to no others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.reference import dropout_factor

Function = Callable[..., Any]

_COMPARISON_NAMES = """
    eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose __eq__ __ne__ __lt__ __le__ __gt__ __ge__
"""
_OTHER_NAMES = """
    acosh arccos arcsin arctan arctan2 asinh atanh celu deg2rad digamma elu expit fix hardshrink hardsigmoid hardswish
    hardtanh i0 isreal ldexp leaky_relu lgamma logaddexp2 logsigmoid mish ndtr ndtri rad2deg relu6 selu sinc softshrink
    abs absolute acos add addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp
    clamp_max clamp_min clip copysign cos cosh div divide entr erf erfc erfinv exp exp2 expm1 float_power floor
    floor_divide fmax fmin fmod frac gelu heaviside hypot isfinite isinf isnan isneginf isposinf lerp log log10
    log1p log2 logaddexp logical_and logical_not logical_or logical_xor logit masked_fill maximum minimum mul multiply
    nan_to_num neg negative positive pow reciprocal relu remainder round rsqrt rsub sgn sigmoid sign signbit silu sin
    sinh softplus sqrt square sub subtract tan tanh threshold true_divide trunc where xlog1py xlogy
    __abs__ __add__ __and__ __floordiv__ __invert__ __mod__ __mul__ __neg__ __or__ __pos__ __pow__ __radd__ __rand__
    __rfloordiv__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rtruediv__ __rxor__ __sub__ __truediv__ __xor__
"""
_LOSS_NAMES = """
    binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
"""
_NAMESPACES = {"Tensor": Tensor, "torch": torch, "special": torch.special, "functional": F}


def _spellings(names: str) -> dict[str, Function]:
    return {
        f"{prefix}.{name}": getattr(namespace, name)
        for prefix, namespace in _NAMESPACES.items()
        for name in names.split()
        if hasattr(namespace, name) and (namespace is Tensor or not name.startswith("__"))
    }


def _part_of(function: Function, part: str, values: Tensor, **options: Any) -> Tensor:
    return getattr(function(values, **options), part)


class _WithValuesOf(torch.autograd.Function):
    """Takes its values from one tensor, and passes its gradient to another."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def with_values_of(history: Tensor, values: Tensor) -> Tensor:
    """Returns `values`, with their gradient sent to `history`."""
    return _WithValuesOf.apply(history, values)


def _dropped_out(values: Tensor, offset: Tensor, step: Tensor, key: Tensor, probability: float) -> Tensor:
    return values * dropout_factor(offset, step, key, probability, values.dtype)


COMPARISONS = frozenset(_spellings(_COMPARISON_NAMES).values())
PRODUCTS = frozenset(_spellings("mul multiply __mul__ __rmul__").values())
QUOTIENTS = frozenset(_spellings("div divide true_divide __truediv__").values())  # the first argument over the second
# These tell on which side of another value a cell lies, as a comparison does: ``a - a.amax()`` is never above 0.
AGAINST_TENSORS = QUOTIENTS | frozenset(_spellings("sub subtract rsub __sub__ __rsub__ __rtruediv__").values())
THRESHOLDS = frozenset(_spellings("threshold hardshrink softshrink").values())
MATHS = _spellings(_COMPARISON_NAMES + _OTHER_NAMES)
LOSSES = {f"functional.{name}": getattr(F, name) for name in _LOSS_NAMES.split()}  # with reduction="none"
ELEMENTWISE: dict[str, Function] = MATHS | LOSSES | {"with_values_of": with_values_of, "dropped_out": _dropped_out}

_SYNONYMS = {
    **{"radd": "add", "subtract": "sub", "rmul": "mul", "multiply": "mul", "negative": "neg", "absolute": "abs"},
    **{"truediv": "div", "divide": "div", "true_divide": "div", "clip": "clamp", "clamp_min": "clamp"},
}
_KEYWORDS = ("condition", "input", "mask", "value", "other", "min")  # in the order in which torch takes them


def operation_of(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, Sequence[Any]]:
    """One name for all spellings of an elementwise call, and its arguments in order. With options, it has no name."""
    name = function.__name__.strip("_")
    if not kwargs.keys() <= set(_KEYWORDS):
        return "", args
    args = (*args, *(kwargs[key] for key in _KEYWORDS if key in kwargs))
    return _SYNONYMS.get(name, name), (args[1], args[0], *args[2:]) if function is Tensor.where else args


# Each takes `dim`. Only stored maps hold "diff".
ALONG_ROWS: dict[str, Function] = {
    **{name: getattr(torch, name) for name in ("softmax", "log_softmax", "cumsum", "cumprod", "logcumsumexp", "diff")},
    **{
        f"{name}.{part}": functools.partial(_part_of, getattr(torch, name), part)
        for name in ("sort", "cummax", "cummin")
        for part in ("values", "indices")
    },
    "gather": lambda values, index, dim: values.gather(dim, index),
    "scatter": lambda values, index, source, dim: values.scatter(dim, index, source),
    "scatter_add": lambda values, index, source, dim: values.scatter_add(dim, index, source),
}

# name: (reduces over a dimension, merges two partial results if that is possible)
PLANE_REDUCTIONS: dict[str, tuple[Function, Function | None]] = {
    "sum": (torch.sum, torch.add),
    "mean": (torch.sum, torch.add),
    "nansum": (torch.nansum, torch.add),
    "prod": (torch.prod, torch.mul),
    "any": (torch.any, torch.logical_or),
    "all": (torch.all, torch.logical_and),
    "logsumexp": (torch.logsumexp, torch.logaddexp),
    "amax": (torch.amax, torch.maximum),
    "amin": (torch.amin, torch.minimum),
    "argmax": (torch.argmax, None),
    "argmin": (torch.argmin, None),
    "var": (torch.var, None),
    "std": (torch.std, None),
    "median": (lambda values, dim: values.median(dim).values, None),
    "argmedian": (lambda values, dim: values.median(dim).indices, None),
}
