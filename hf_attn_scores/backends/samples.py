"""Small random inputs, on the CPU, that run the same machine code as a real call."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..spec import Dropout, Edits, Logits, Mask, Normalizer
from ..torch_compat import tree_map_only
from .interface import KeptKeys, band_of, has_few_rows
from .reference import REFERENCE

_CPU = torch.device("cpu")
_WINDOW = 200


def value_size(primitive: str, arguments: tuple[Any, ...]) -> int:
    v = arguments[0] if primitive == "forward" else arguments[1] if primitive == "backward" else None
    return 0 if v is None else v.shape[3]


def input_kind(logits: Logits) -> Hashable:
    """The device, dtype, sizes and options of a call. A faulty backend is dropped for one such kind at a time."""
    q, absent = logits.q, (part is None for part in (logits.softcap, *logits.tensors().values()))
    sizes = q.shape[1] // logits.k.shape[1], q.shape[3], has_few_rows(logits), logits.edits and logits.edits.number
    return q.device, q.dtype, sizes, _is_positive(logits.scale), *absent


def variant(primitive: str, logits: Logits, arguments: tuple[Any, ...]) -> Hashable:
    """A key that differs between any two calls that may run different machine code."""
    present = (a if isinstance(a, bool) else a.dtype if isinstance(a, Tensor) else a is None for a in arguments)
    band = band_of(logits) if primitive == "forward" else None  # only vendors' kernels look at it
    reach = band and (band.behind is None, band.ahead is None, band.ahead == 0)
    cells = (t is None or (t.dtype, _has_adjacent_keys(t)) for t in (logits.mask.allowed, logits.bias))
    return primitive, input_kind(logits), value_size(primitive, arguments), reach, *cells, *present


def _has_adjacent_keys(cells: Tensor) -> bool:
    return cells.shape[3] > 1 and cells.stride(3) == 1


def _is_positive(scale: float) -> bool:
    return scale > 1e-30


def lengths_like(logits: Logits) -> list[tuple[int, int]]:
    """Two (queries, keys) sizes: one with tiles on and off the mask's edge, and one whose keys get split."""
    queries = logits.shape[2]
    return [(queries, 150), (queries, 1100)] if has_few_rows(logits) else [(300, 300), (40, 1100)]


def in_float64(inputs: Any) -> Any:
    """A copy for the reference. No global flag lowers the precision of float64, as TF32 does that of float32."""
    return tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t.clone(), inputs)


class Sample:
    """A small call of the same kind as a real one. It has two KV heads, and leaves torch's own generator alone."""

    def __init__(self, like: Logits, queries: int, keys: int) -> None:
        self._generator, self._dtype = torch.Generator().manual_seed(0), like.q.dtype
        self._rows, self._keys = (1, 2 * like.q.shape[1] // like.k.shape[1], queries), keys
        size, band, mask = like.q.shape[3], band_of(like), Mask()
        if like.mask.start is not None:
            causal, is_windowed = (True, True) if band is None else (band.ahead == 0, band.behind is not None)
            mask = Mask.banded(queries, keys, causal, _WINDOW if is_windowed else 2 * keys, _CPU)
        key_valid = self._like(like.mask.key_valid, 1, 1, 1, keys)
        mask = mask._replace(key_valid=key_valid, allowed=self._cells_like(like.mask.allowed))
        if like.mask.band is None:
            mask = mask._replace(band=None)
        q, k = self._normal(self._dtype, *self._rows, size), self._normal(self._dtype, 1, 2, keys, size)
        scale = max(size, 1) ** -0.5 * (1 if _is_positive(like.scale) else -1)
        softcap = like.softcap and 2.0
        self.logits = Logits(q, k, scale, softcap, mask, self._cells_like(like.bias), self._edits_like(like))

    def _normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=_CPU, dtype=torch.float32)
        return values > -1 if dtype == torch.bool else values.to(dtype)

    def _like(self, given: Tensor | None, *shape: int) -> Any:
        return None if given is None else self._normal(given.dtype, *shape)

    def _cells_like(self, given: Tensor | None) -> Tensor | None:
        if given is None or _has_adjacent_keys(given):
            return self._like(given, *self._rows, self._keys)
        return self._like(given, 1, self._rows[2], self._keys, self._rows[1]).permute(0, 3, 1, 2)

    def _edits_like(self, like: Logits) -> Edits | None:
        if like.edits is None:
            return None
        bias = self._normal(torch.float32, 1, 1, like.edits.number, self._keys)
        return Edits(self._normal(torch.bool, *self._rows, like.edits.number), bias.masked_fill(bias < -1, -torch.inf))

    def _values_like(self, v: Tensor | None) -> Tensor | None:
        return None if v is None else self._like(v, 1, 2, self._keys, v.shape[3])

    def _dropout_like(self, given: Dropout | None) -> Dropout | None:
        return given and Dropout(0.3, (self._normal(torch.float32, *self._rows, 2) * 1e8).int())

    def _normalizer(self) -> Normalizer:
        exact = REFERENCE.forward(in_float64(self.logits), None, None, None, False).normalizer
        return Normalizer(exact.lse.float(), exact.residual.float())

    def arguments(self, primitive: str, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """Stand-ins for the arguments that follow the logits."""
        rows, keys = self._rows, self._keys
        if primitive == "forward":
            v, sinks, dropout, with_moments = given
            return self._values_like(v), self._like(sinks, 1, rows[1], 1, 1), self._dropout_like(dropout), with_moments
        if primitive == "keep":
            kept = self.logits.k.clone()
            kept[:, :, -1] = 0
            is_written = (torch.arange(keys, device=_CPU) < keys - 1).repeat(1, 2, 1)
            if keys > 1000:  # one of the two samples differs from what is kept
                kept[:, 1, -20:-10, -1] += 1
            return KeptKeys(kept, is_written), torch.zeros(3, dtype=torch.bool, device=_CPU), 1, given[3]
        rest: tuple[Any, ...] = ()
        if primitive == "backward":
            _, v, dropout, grad_out, delta, *wanted = given
            gradients = self._like(grad_out, *rows, v.shape[3]), self._like(delta, *rows, 1)
            rest = self._values_like(v), self._dropout_like(dropout), *gradients, *wanted
        elif primitive == "top_k":
            rest = (min(given[1], keys),)
        elif primitive == "spans":
            rest = torch.tensor([[0, keys], [keys // 3, keys - 9]], dtype=given[1].dtype, device=_CPU), given[2]
        elif primitive == "columns":
            rest = self._like(given[1], *rows, 1), given[2]
        return given[0] and self._normalizer(), *rest
