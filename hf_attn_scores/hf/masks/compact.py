"""The tensor that carries a mask's description from the mask function to the layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import warn_once
from ...maps.reading.lazy import Lazy
from ...maps.reading.limits import QUIET_BYTES
from ...maps.tensor import wrap
from ...spec import ALL, Band, Mask, Rule
from ...torch_compat import disabled_torch_function, make_wrapper_subclass, schema_of, to_copy, tree_map_only

aten = torch.ops.aten
_PARTS = tuple(Mask().tensors())


class Offsets(NamedTuple):
    """Where the queries and keys of a call begin in their sequence. A position that is not known is None."""

    first_row: int | Tensor | None  # a static cache keeps its length on the device
    first_key: int | None
    queries: int
    keys: int
    is_one_sequence: bool = True

    def token_columns(self) -> int:
        """How many keys are tokens. Any after the last query's own are unused slots, or were added by the model."""
        if self.first_row is None or self.first_key is None or not self.is_one_sequence:
            return self.keys
        return min(self.keys, int(self.first_row) + self.queries - self.first_key)


def carrying(mask: Mask, shape: Any, dtype: torch.dtype) -> CompactMask:
    band = None if mask.band is None else (mask.band.behind, mask.band.ahead)  # a graph takes only plain tuples
    return CompactMask((mask.start, mask.end, mask.key_valid, mask.allowed), (mask.rule, band), shape, dtype)


class CompactMask(Tensor):
    """To Transformers this is eager's additive mask [B,1,Q,K]. It holds a `Mask`, and no values until they are used.

    Once the model takes a view of the values or writes to them, they are kept and are the mask from then on.
    """

    start: Tensor
    end: Tensor
    key_valid: Tensor | None
    allowed: Tensor | None
    rule: Rule | None
    band: tuple[int | None, int | None] | None
    values: Tensor | None  # type: ignore[assignment]
    slice_of: tuple[CompactMask, tuple[Any, ...]] | None
    offsets: Offsets | None = None  # outside compiled code, for a mask of self-attention that may follow a cache
    _map: Tensor | None = None
    step: Any = None  # the latest layer's `RepeatedStep`, which the next layer may run too

    __torch_function__ = disabled_torch_function

    def __new__(cls, tensors: Any, others: Any, shape: Any, dtype: torch.dtype) -> Any:
        return make_wrapper_subclass(cls, shape, dtype=dtype, device=tensors[0].device)

    def __init__(self, tensors: Any, others: Any, shape: Any, dtype: torch.dtype) -> None:
        self.start, self.end, self.key_valid, self.allowed = tensors
        self.rule, self.band = others
        self.values, self.slice_of = None, None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask(shape={list(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [name for name in _PARTS if getattr(self, name) is not None], ((self.rule, self.band), self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], options: Any, shape: Any, strides: Any) -> CompactMask:
        return CompactMask(tuple(map(parts.get, _PARTS)), options[0], shape, options[1])

    def _kept_values(self) -> Tensor | None:
        if self.slice_of is None:
            return self.values
        whole = self.slice_of[0]._kept_values()
        return None if whole is None else whole[self.slice_of[1]]

    def _dense(self, keep: bool) -> Tensor:
        if (values := self._kept_values()) is not None:
            return values
        if keep and self.slice_of is not None:
            return self.slice_of[0]._dense(keep)[self.slice_of[1]]
        if type(self.start) is Tensor and math.prod(self.shape) * self.dtype.itemsize > QUIET_BYTES:
            warn_once("This model computes with its attention mask, so the mask takes N x N memory, as under eager.")
        visible = _description(self).visible(self.shape[3], self.device)
        assert visible is not None
        hidden = torch.finfo(self.dtype).min
        values = torch.zeros(self.shape, dtype=self.dtype, device=self.device).masked_fill(~visible, hidden)
        self.values = values if keep else None
        return values

    def as_map(self) -> Tensor | None:
        """The values as a lazy map, for a layer that does its own maths with them. None if they have been built."""
        if self._kept_values() is not None or self.rule is not None or self.allowed is not None:
            return None
        if self._map is None:
            columns = torch.arange(self.shape[3], device=self.device).expand(self.shape)
            key = wrap(Lazy.of_tensor(columns, (2, 3), copy=False))
            visible = (key >= self.start) & (key < self.end)
            visible = visible if self.key_valid is None else visible & self.key_valid
            self._map = torch.where(
                visible, torch.zeros((), dtype=self.dtype, device=self.device), torch.finfo(self.dtype).min
            )
        return self._map

    def _of_tokens(self, indices: Sequence[Tensor | None]) -> Any:
        """Some rows, and some columns in their order, as when a model drops tokens between its layers."""
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if not given or not given.keys() <= {2, 3} or type(self.start) is not Tensor:
            return None
        if len(given) == 2 and given[2].shape[1:] == (1,) and given[3].shape[:-1] in ((), (1,)):
            given = {axis: index.flatten() for axis, index in given.items()}
        elif len(given) == 2:
            return None
        chosen: list[Any] = [ALL] * 4
        for axis, index in given.items():
            if index.dim() != 1 or index.dtype == torch.uint8:
                return None
            chosen[axis] = torch.arange(self.shape[axis], device=self.device)[index]
        if 3 in given and (chosen[3].diff() < 0).any():
            return None
        shape = [size if each is ALL else len(each) for each, size in zip(chosen, self.shape)]
        return carrying(_description(self).select(*chosen), shape, self.dtype)

    def _sliced(self, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
        kept = range(self.shape[dim])[start:end:step]
        if step != 1 or len(kept) == 0:
            return None
        index = [slice(kept.start, kept.stop) if axis == dim % 4 else ALL for axis in range(4)]
        shape = [len(kept) if axis == dim % 4 else size for axis, size in enumerate(self.shape)]
        part = carrying(_description(self).select(*index), shape, self.dtype)
        part.slice_of = self, tuple(index)
        return part

    def _converted(self, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any) -> Any:
        if dtype is not None and not dtype.is_floating_point:
            return None
        mask = _description(self).map_tensors(lambda part: part.to(device or self.device, copy=True))
        return carrying(mask, self.shape, dtype or self.dtype)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if (result := function.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode skips this step
            return result
        if isinstance(first, CompactMask) and first._kept_values() is None:
            result = None
            if function in (aten.slice.Tensor, aten.alias.default, aten.detach.default):
                result = first._sliced(*args[1:], **kwargs)
            elif function in (to_copy, aten.clone.default):
                result = first._converted(**kwargs)
            elif function in (aten.index.Tensor, aten.index_select.default):
                indices = args[1] if function is aten.index.Tensor else [None] * (args[1] % 4) + [args[2]]
                if (picked := first._of_tokens(indices)) is not None:
                    return picked
            if result is not None:
                if first.offsets is not None and result.shape[2:] == first.shape[2:]:
                    result.offsets = first.offsets
                return result
        aliases = schema_of(function).arguments[0].alias_info
        is_traced = isinstance(first, CompactMask) and type(first.start) is not Tensor
        if is_traced and aliases is not None and aliases.is_write:
            raise NotImplementedError(
                "This model writes to its mask, which flash_scores allows only without compiling."
            )

        def dense(mask: CompactMask) -> Tensor:
            return mask._dense(keep=aliases is not None and mask is first and not is_traced)

        plain_args, plain_kwargs = tree_map_only(CompactMask, dense, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if isinstance(start := _extended_mask(function, args), CompactMask) and start.offsets is not None:
            is_wider = result.shape[:3] == start.shape[:3] and result.shape[3] >= start.shape[3]
            result.offsets = start.offsets._replace(keys=result.shape[3]) if is_wider else None
        return result


def _extended_mask(function: Any, args: Any) -> Any:
    """The mask that this call may give more columns at its end, as a model does for keys that follow the tokens."""
    if function is aten.cat.default:
        return args[0][0]
    return args[0] if function is aten.constant_pad_nd.default and args[1][0] == 0 else None


def _description(mask: CompactMask) -> Mask:
    band = None if mask.band is None else Band(*mask.band)
    return Mask(mask.start, mask.end, mask.key_valid, mask.allowed, mask.rule, band)


def unpack(mask: CompactMask) -> Mask | Tensor:
    """The `Mask` that is carried, or the dense values if the model may have changed them."""
    values = None if torch.compiler.is_compiling() else mask._kept_values()
    return _description(mask) if values is None else values
