"""Makes the record of what a map is, at the moment that its layer hands it out."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from ..attention.keys.holding import LateCall
from ..maps.expression.origins import NO_TOKEN, UNKNOWN, LateOrigin, LayerName, Origin, origin_of_pass
from ..modules.checkpoints import callers
from ..torch_compat import is_replica, submodule_at
from . import compat
from .layer_state import LayerState, Naming, state_of
from .layers import AttentionLayers, transformers_model
from .masks.compact import Offsets
from .placement import offsets_of

# A layer's path starts at the outermost model that has chosen flash_scores, even when only a part of it is called.
_models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by id
# The frames in which to look for a running model.
# To read any other frame's variables would keep them alive after the user's `del`.
_ENTRIES = (nn.Module.__call__.__code__, compat.GENERATE)


def note_model(model: nn.Module) -> None:
    """Notes a model that has chosen flash_scores, so that its layers can be given their names."""
    _models[id(model)] = model


def origin_of_call(
    module: nn.Module, layer: LayerState, mask: Any, shape: tuple[int, int, int, int], root: nn.Module | None = None
) -> LateOrigin:
    """The record of the map [B,H,Q,K] of the running call. Outside a Transformers model, paths start at `root`."""
    stated, name = getattr(mask, "offsets", None), layer.naming and layer.naming.name
    # A decoding step and a call with no mask cannot afford `offsets_of`. The step also trusts its prompt's name.
    if name and stated and shape[2] == 1 < shape[3] == stated.keys and stated.queries == 1 and not name.is_cross:
        return LateCall((_origin, name, stated, shape))
    name = _name_of(module, layer, root)
    if name is None or (stated is None and shape[2] == shape[3] and not name.is_cross):  # both count from 0
        return LateCall((_origin, name, None, shape))
    return LateCall((_origin, name, offsets_of(module, bool(name.is_cross), mask, shape[2], shape[3]), shape))


def _origin(name: LayerName | None, offsets: Offsets | None, shape: tuple[int, int, int, int]) -> Origin:
    if offsets is None:
        origin = origin_of_pass(shape, name)
        # A layer with no name may be a replica, with a part of the batch.
        return origin if name else origin._replace(items=np.full_like(origin.items, UNKNOWN))
    first_row = 0 if offsets.first_row is None else int(offsets.first_row)
    origin = origin_of_pass(shape, name, first_row, offsets.first_key or 0)
    origin.columns[offsets.token_columns() :] = NO_TOKEN
    for positions, first in ((origin.rows, offsets.first_row), (origin.columns, offsets.first_key)):
        if first is None:
            positions[:] = UNKNOWN
    return origin


def _name_of(module: nn.Module, layer: LayerState, root: nn.Module | None) -> LayerName | None:
    # Blocks may have been moved or removed since the layer was named.
    if (naming := layer.naming) is not None and submodule_at(model := naming.model(), naming.steps) is module:
        is_of_another_root = root is not None and root is not model and not isinstance(model, PreTrainedModel)
        if not is_of_another_root:
            return naming.name
    if not isinstance(module, nn.Module) or is_replica(module):
        return None
    # A copy of a model never chose its attention, so it is found only among the callers.
    running = (frame.f_locals["self"] for frame in callers() if frame.f_code in _ENTRIES)
    noted = (reference() for reference in _models.valuerefs())
    candidates = {each for each in (*noted, *running) if isinstance(each, PreTrainedModel)}
    owners = [(len(parts), model) for model in candidates if module in (parts := _parts_of(model))]
    layer.naming = Naming(None, weakref.ref(module), ())
    if (model := max(owners, key=lambda each: each[0])[1] if owners else root) is not None:
        _name_layers(model, module)
    return layer.naming.name


def _parts_of(model: nn.Module) -> set[nn.Module]:
    try:
        return set(model.modules())
    except RuntimeError:  # another thread is still building it
        return set()


def _name_layers(model: nn.Module, attending: nn.Module) -> None:
    """Names all of a model's attention modules, and one that is `attending` although its code did not show that."""
    layers = AttentionLayers(model)
    numbers = {path: number for number, path in layers.structure.numbered.items()}
    otherwise = False if transformers_model(model) is not None else None  # a plain module may attend to anything
    for path, module in model.named_modules():
        if path in layers.modules or module is attending:
            name = LayerName(path, numbers.get(path), layers.roles.get(path) == "cross" or otherwise)
            state_of(module).naming = Naming(name, weakref.ref(model), tuple(path.split(".")) if path else ())
