"""The last resort for a torch call on maps: running it on their dense values, within the limit."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...torch_compat import tree_leaves, tree_map_only, version_of
from ..reading.limits import check_fits
from ..tensor import AttentionMap, unwrap
from . import views, writes
from .rules import Function

_PYTHON_FLOAT_BYTES = 32  # the object and the list's pointer to it


def call(function: Function, name: str, args: Any, kwargs: dict[str, Any], is_watched: bool = True) -> Any:
    """If `is_watched`, a result that is a view of the dense values passes its writes on to the map."""
    maps = {id(each): unwrap(each) for each in tree_leaves((args, kwargs)) if isinstance(each, AttentionMap)}
    if not maps:
        raise TypeError(f"`{name}` was given an attention map inside a container it does not know. Pass a.dense().")
    first, *others = maps.values()
    extra_bytes = sum(math.prod(other.shape) * other.node.dtype.itemsize for other in others)
    if name == "tolist":
        extra_bytes += math.prod(first.shape) * _PYTHON_FLOAT_BYTES
    check_fits(first.outer_shape, first.node.dtype, first.node.device, name, extra_bytes)
    is_recorded = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_recorded):  # an inference tensor has no version
        values = {key: lazy.dense() for key, lazy in maps.items()}
    versions = [version_of(each) for each in values.values()]
    plain_args, plain_kwargs = tree_map_only(AttentionMap, lambda each: values[id(each)], (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    if versions != [version_of(each) for each in values.values()]:
        raise writes.refusal(name)
    if is_watched and (name in views.NAMES or views.has_view_of(result, values.values())):
        return views.shared(result, function, name, args, kwargs)
    return result
