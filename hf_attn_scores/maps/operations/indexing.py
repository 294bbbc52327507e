"""Indexing. It stays lazy as long as rows and columns are each picked on their own."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...spec import ALL
from ..expression.cells import Cells, Index, simplify
from ..expression.evaluation import evaluate
from ..memory.layouts import new_layout
from ..reading.lazy import Lazy, NeedsDenseError, as_index, pick_cells
from ..reading.limits import check_fits
from ..tensor import AttentionMap
from .merged import alike, unmerged
from .operands import is_merged, lazy_of, sample, stand_in
from .rows import along_rows
from .rules import Function, composes, handles
from .shapes import permute, squeeze
from .views import each_of


def _parse(entry: Any) -> Any:
    """Reads one entry of an index as None, Ellipsis, a slice, an int, or an array of integers or booleans."""
    if entry is None or entry is Ellipsis or type(entry) is int or isinstance(entry, slice):
        return entry
    if isinstance(entry, Lazy):
        raise NeedsDenseError
    if isinstance(entry, list | tuple) and any(isinstance(item, Tensor) for item in entry):
        entry = [item.tolist() if isinstance(item, Tensor) else item for item in entry]
    array = entry.numpy(force=True) if isinstance(entry, Tensor) else np.asarray(entry)
    if array.size == 0 and isinstance(entry, list | tuple | range):
        return array.astype(np.int64)
    if array.dtype == np.uint8 or (array.dtype == bool and array.ndim == 0):  # torch has rules of its own for these
        raise NeedsDenseError
    if array.dtype.kind not in "iub":
        raise IndexError(f"An attention map takes integers, slices, None, ... and masks as indices, not {entry!r}.")
    return int(array) if array.ndim == 0 else array


def _in_range(index: Any, size: int, dim: int) -> Any:
    low, high = (index, index) if isinstance(index, int) else (index.min(initial=0), index.max(initial=-1))
    if low < -size or high >= size:
        raise IndexError(f"index {high if high >= size else low} is out of bounds for dimension {dim} with size {size}")
    return (index if isinstance(index, int) else index.astype(np.int64)) % max(size, 1)


def one_per_dimension(shape: tuple[int, ...], index: Any) -> list[Any]:
    """Spells an index out for every dimension, as None, slices, and integers and arrays that are not negative."""
    if isinstance(index, list) and len(index) < 32 and any(_is_more_than_a_number(item) for item in index):
        index = tuple(index)  # as torch reads such a list
    entries = [_parse(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    widths = [
        0 if entry is None or entry is Ellipsis else entry.ndim if getattr(entry, "dtype", None) == np.bool_ else 1
        for entry in entries
    ]
    if sum(widths) > len(shape):
        raise IndexError(f"too many indices for an attention map of shape {list(shape)}")
    expanded: list[Any] = []
    dim, spare = 0, len(shape) - sum(widths)
    for entry, width in zip([*entries, Ellipsis], [*widths, 0]):
        if entry is Ellipsis:
            expanded += [ALL] * spare
            dim, spare = dim + spare, 0
        elif entry is None or isinstance(entry, slice):
            expanded.append(entry)
        elif isinstance(entry, int) or entry.dtype != bool:
            expanded.append(_in_range(entry, shape[dim], dim))
        elif entry.shape == shape[dim : dim + width]:
            expanded += entry.nonzero()
        else:
            raise IndexError(f"A mask of shape {list(entry.shape)} does not fit {list(shape)} at dimension {dim}.")
        dim += width
    return expanded


def _is_more_than_a_number(item: Any) -> bool:
    return not isinstance(item, int | np.integer | np.bool_)


def _index_merged(function: Function, a: AttentionMap, index: Any) -> Tensor:
    """Indexes a merged map, by unravelling each position into the dimensions that were merged."""
    if not is_merged(a):
        raise NeedsDenseError
    if isinstance(index, AttentionMap) and index.shape == a.shape:
        values, mask = alike([a, index])[0]
        return values[mask]
    (inner, groups), entries = unmerged(a), one_per_dimension(tuple(a.shape), index)
    layout_index = tuple(torch.from_numpy(np.array(e)) if isinstance(e, np.ndarray) else e for e in entries)
    shape, remaining = stand_in(a)[layout_index].shape, iter(groups)
    translated: list[Any] = []
    for entry in entries:
        sizes = [1] if entry is None else [inner.shape[dim] for dim in next(remaining)]
        positions = range(math.prod(sizes))
        if len(sizes) == 1 or (isinstance(entry, slice) and positions[entry] == positions):
            translated += [entry if len(sizes) == 1 else ALL] * len(sizes)
            continue
        if isinstance(entry, slice):
            if any(isinstance(each, np.ndarray) for each in (*entries, *translated)):
                raise NeedsDenseError
            check_fits((len(positions[entry]), len(sizes)), torch.int64, torch.device("cpu"), "slicing a flat map")
            entry = np.asarray(positions[entry], dtype=np.int64)
        translated += np.unravel_index(entry, sizes)
    return inner[tuple(translated)].reshape(shape)


@handles(Tensor.__getitem__, merged=_index_merged)
def _getitem(function: Function, a: Lazy | Tensor, index: Any) -> Lazy | Tensor:
    """Does ``a[index]``. An integer on the query axis or the key axis gives a plain tensor."""
    if not isinstance(a, Lazy):
        raise NeedsDenseError
    if isinstance(index, Lazy):
        return _masked_select(function, a, index)
    entries = one_per_dimension(a.shape, index)

    # As in torch, integers and slices go first, and arrays then index what is left.
    plane_index: list[Any] = []
    picked: dict[int, Index] = {}
    moved: dict[int, int] = {}
    arrays: dict[int, np.ndarray] = {}
    dropped: list[int] = []
    dim = kept = 0
    for entry in entries:
        if isinstance(entry, np.ndarray):
            arrays[kept - len(dropped)], entry = entry, ALL
        if isinstance(entry, slice) and entry.step is not None and operator.index(entry.step) <= 0:
            raise ValueError("step must be greater than zero")
        if entry is not None and dim in a.axes:
            if isinstance(entry, int):
                dropped.append(kept)
                entry = slice(entry, entry + 1)
            picked[dim], moved[dim], entry = simplify(range(a.shape[dim])[entry]), kept, ALL
        plane_index.append(entry)
        dim, kept = dim + (entry is not None), kept + (not isinstance(entry, int))
    rows, columns = a.axes
    a = a.rearranged(a.plane_ids()[tuple(plane_index)], (moved[rows], moved[columns]), picked[rows], picked[columns])
    if dropped:
        plain = a.dense().squeeze(dropped)
        return plain[as_index(arrays, plain.dim())] if arrays else plain
    return index_with_arrays(a, arrays) if arrays else a


def index_with_arrays(a: Lazy, arrays: dict[int, np.ndarray]) -> Lazy | Tensor:
    """Indexes with an array on some dimensions. It stays lazy if rows and columns are each picked on their own."""
    try:
        joint = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(str(list(array.shape)) for array in arrays.values())
        raise IndexError(f"indexing tensors could not be broadcast together with shapes {shapes}") from None
    arrays = {dim: array.reshape((1,) * (len(joint) - array.ndim) + array.shape) for dim, array in arrays.items()}
    untouched = [dim for dim in range(a.ndim) if dim not in arrays]
    place = min(arrays) if max(arrays) - min(arrays) + 1 == len(arrays) else 0  # where the joint dimensions go

    axes: list[int] = []
    picked: list[Index | None] = []
    for axis in a.axes:
        if axis not in arrays:
            position = untouched.index(axis)
            axes.append(position + len(joint) * (position >= place))
            picked.append(None)
            continue
        # The axis survives if its index runs along one joint dimension, and no other index does.
        array, others = arrays[axis], [other for dim, other in arrays.items() if dim != axis]
        own = [
            dim
            for dim in range(len(joint))
            if array.shape[dim] == array.size and all(o.shape[dim] == 1 for o in others) and place + dim not in axes
        ]
        if not own or (array.size == 1 and any(other.shape == array.shape for other in others)):
            return pick_cells(a, arrays, joint, place)
        axes.append(place + own[-1])
        picked.append(simplify(array.flatten()))
    single = np.zeros((1,) * len(joint), dtype=np.int64)
    ids = a.plane_ids()[tuple(ALL if d not in arrays else single if d in a.axes else arrays[d] for d in range(a.ndim))]
    return a.rearranged(ids, (axes[0], axes[1]), *picked)


@handles("diagonal", "diag", "trace")
def _diagonal(function: Function, a: Lazy, offset: int = 0, dim1: int = 0, dim2: int = 1, diagonal: int = 0) -> Any:
    if function.__name__ in ("diag", "trace") and a.ndim != 2:
        function(sample(a))
    offset += diagonal
    length = stand_in(a).diagonal(offset, dim1, dim2).shape[-1]
    first, second = a.dim(dim1), a.dim(dim2)
    a = permute(a, [*(dim for dim in range(a.ndim) if dim not in (first, second)), first, second])
    steps = np.arange(length)
    result = index_with_arrays(a, {a.ndim - 2: steps + max(-offset, 0), a.ndim - 1: steps + max(offset, 0)})
    return result.sum() if function.__name__ == "trace" and isinstance(result, Tensor) else result


@composes("gather")
def _gather(function: Function, source: Tensor, dim: int, index: Tensor) -> Tensor:
    if isinstance(index, AttentionMap):
        function(stand_in(source), dim, stand_in(index))  # for its errors
        return along_rows("gather", [source, index], dim, new_layout(index.shape, source.dtype))
    a = lazy_of(source)
    if not isinstance(index, Tensor) or index.dim() != a.ndim or 0 in index.shape:
        raise NeedsDenseError
    arrays = dict(enumerate(np.ogrid[tuple(map(slice, index.shape))]))
    arrays[a.dim(dim)] = index.numpy(force=True)
    if arrays[a.dim(dim)].dtype.kind != "i" or (index < 0).any():
        raise IndexError("gather needs an index of integers that are not negative.")
    return pick_cells(a, {d: _in_range(array, a.shape[d], d) for d, array in arrays.items()}, tuple(index.shape), 0)


def _nonzero_cells(mask: Lazy) -> Tensor:
    if mask.axes != (mask.ndim - 2, mask.ndim - 1):
        raise NeedsDenseError
    found, count = [], 0
    with torch.no_grad():
        for (planes, rows), block in Cells.all(mask.node.shape).row_blocks(mask.node.device):
            cells = evaluate(mask.node, block).nonzero()
            plane, row, column = cells.unbind(1)
            found.append(((plane + planes.start) * mask.shape[-2] + row + rows.start) * mask.shape[-1] + column)
            count += len(cells)
            check_fits((count, mask.ndim), torch.int64, cells.device)
    return torch.cat(found).sort().values


@handles("nonzero", "argwhere")
def nonzero(function: Function | None, a: Lazy, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    flat = _nonzero_cells(a)
    indices = tuple(torch.from_numpy(i).to(flat.device) for i in np.unravel_index(flat.numpy(force=True), a.shape))
    return indices if as_tuple else torch.stack(indices, dim=1)


@handles("masked_select")
def _masked_select(function: Function, a: Lazy, mask: Lazy) -> Tensor:
    if not isinstance(a, Lazy) or not isinstance(mask, Lazy) or (mask.shape, mask.node.dtype) != (a.shape, torch.bool):
        raise NeedsDenseError
    flat = _nonzero_cells(mask).numpy(force=True)
    if len(flat) > math.prod(a.shape) // 16:  # most of the map: one dense pass is much quicker
        raise NeedsDenseError
    return pick_cells(a, dict(enumerate(np.unravel_index(flat, a.shape))), (len(flat),), 0)


def _along(a: Lazy, dim: Any, pick: Callable[[Tensor], Any]) -> Any:
    """Takes the positions along `dim` that `pick` takes of them, or each of several parts."""
    dim = a.dim(dim)
    return each_of(pick(torch.arange(a.shape[dim], device="cpu")), lambda positions: a.take(dim, positions.numpy()))


@handles("select")
def _select(function: Function, a: Lazy, dim: int, index: int) -> Lazy | Tensor:
    return squeeze(_along(a, dim, lambda positions: positions.select(0, index)[None]), [a.dim(dim)])


@handles("narrow")
def _narrow(function: Function, a: Lazy, dim: int, start: int, length: int) -> Lazy:
    return _along(a, dim, lambda positions: positions.narrow(0, start, length))


@handles("index_select")
def _index_select(function: Function, a: Lazy, dim: int, index: Tensor) -> Lazy:
    return _along(a, dim, lambda positions: positions.index_select(0, index.cpu()))


@handles("repeat_interleave")
def _repeat_interleave(function: Function, a: Lazy, repeats: int | Tensor, dim: Any = None) -> Lazy:
    return _along(a, dim, lambda positions: positions.repeat_interleave(torch.as_tensor(repeats, device="cpu")))


@handles("split", "split_with_sizes", "chunk", "tensor_split")
def _split(function: Function, a: Lazy, *args: Any, dim: int = 0, **kwargs: Any) -> tuple[Lazy, ...]:
    return _along(a, args[1] if len(args) > 1 else dim, lambda positions: function(positions, *args[:1], **kwargs))


@handles("unbind")
def _unbind(function: Function, a: Lazy, dim: int = 0) -> tuple[Lazy | Tensor, ...]:
    if a.dim(dim) in a.axes:
        raise NeedsDenseError
    return tuple(_select(function, a, dim, index) for index in range(a.shape[dim]))
