"""The torch functions that nodes may apply. Nodes and files refer to them by these names, and to no others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[..., Any]

_COMPARISON_NAMES = """
    eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose __eq__ __ne__ __lt__ __le__ __gt__ __ge__
"""
_OTHER_NAMES = """
    abs absolute acos add addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp
    clamp_max clamp_min clip copysign cos cosh div divide entr erf erfc erfinv exp exp2 expm1 float_power floor
    floor_divide fmax fmin fmod frac gelu heaviside hypot isfinite isinf isnan isneginf isposinf lerp log log10
    log1p log2 logaddexp logical_and logical_not logical_or logical_xor logit masked_fill maximum minimum mul multiply
    nan_to_num neg negative positive pow reciprocal relu remainder round rsqrt rsub sgn sigmoid sign signbit silu sin
    sinh softplus sqrt square sub subtract tan tanh threshold true_divide trunc where xlog1py xlogy
    __abs__ __add__ __and__ __floordiv__ __invert__ __mod__ __mul__ __neg__ __or__ __pos__ __pow__ __radd__ __rand__
    __rfloordiv__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rtruediv__ __rxor__ __sub__ __truediv__ __xor__
"""
_NAMESPACES = {"Tensor": Tensor, "torch": torch, "special": torch.special, "functional": F}


def _spellings(names: str) -> dict[str, Function]:
    return {
        f"{prefix}.{name}": getattr(namespace, name)
        for prefix, namespace in _NAMESPACES.items()
        for name in names.split()
        if hasattr(namespace, name) and (namespace is Tensor or not name.startswith("__"))
    }


COMPARISONS = frozenset(_spellings(_COMPARISON_NAMES).values())
ELEMENTWISE = _spellings(_COMPARISON_NAMES + _OTHER_NAMES)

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
