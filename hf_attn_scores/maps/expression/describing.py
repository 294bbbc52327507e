"""Carries the record of what a map is through slices, stacks, means and products, and says unknown where it cannot."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import nodes, patches, row_nodes, trees
from .cells import COLUMNS, PLANES, ROWS
from .factors import Factors
from .nodes import Node
from .origins import UNKNOWN, Origin, Padding
from .padding import common_padding, padding_in

_KEEPING_COLUMNS = frozenset({"softmax", "log_softmax", "cumsum", "cumprod", "logcumsumexp", "scatter", "scatter_add"})
_AXIS_OF_FIELD = (PLANES, PLANES, PLANES, ROWS, COLUMNS)


def origin_of(root: Node, with_padding: bool = False) -> Origin | None:
    """The record of any node, or None if nothing is known of it. Padding is read from masks, which waits for a GPU."""
    known: dict[Node, Origin | None] = {}
    pending = [root]
    while pending:
        node = pending[-1]
        if node.origin is None and (missing := [child for child in node.children if child not in known]):
            pending.extend(missing)
            continue
        if pending.pop() not in known:
            own = node.origin() if node.origin else _derived(node, [known[child] for child in node.children])
            is_unread = with_padding and own is not None and own.padding is None and node.origin is not None
            known[node] = own._replace(padding=_padding_under(node, own)) if own and is_unread else own
    return known[root]


def _padding_under(node: Node, origin: Origin) -> tuple[Padding | None, ...] | None:
    """The padding of a node whose own record lacks it, from the mask of the factors that it is or only wraps."""
    # Beams keep the prompt's keys apart from their own, and only the prompt has padding.
    while isinstance(node, nodes.Cast | nodes.Elementwise) or (isinstance(node, nodes.Concat) and node.axis == COLUMNS):
        node = node.children[0]
    own = origin._replace(columns=origin.columns[: node.shape[COLUMNS]])
    return padding_in(node.logits, own) if isinstance(node, Factors) else None


def _derived(node: Node, children: Sequence[Origin | None]) -> Origin | None:
    recorded = [each for each in children if each is not None]
    if not recorded:
        return None
    first = children[0] or _unknown(node.children[0])
    if isinstance(node, nodes.View):
        return first.picked(node.cells)
    if isinstance(node, nodes.Cast):
        return first._replace(is_shares=first.is_shares and node.dtype.is_floating_point)
    if isinstance(node, nodes.Transposed):
        uncut = first.uncut and (first.uncut[1], first.uncut[0])
        padding = None if first.is_cross else first.padding
        swapped = first._replace(rows=first.columns, columns=first.rows, is_transposed=not first.is_transposed)
        return swapped._replace(is_shares=False, uncut=uncut, padding=padding)
    if isinstance(node, nodes.Concat):
        return _joined(node, children)
    if isinstance(node, nodes.Elementwise):  # a plain operand has no say in what the cells are
        fields = [_agreed(np.stack(field)) for field in zip(*map(_as_arrays, recorded))]
        return _of_arrays(fields, False, recorded)._replace(padding=_padding_of_all(recorded))
    if isinstance(node, nodes.Reduced):
        planes = [_agreed(field.reshape(node.shape[PLANES], node.group).T) for field in _as_arrays(first)[:3]]
        reduced = _of_arrays([*planes, first.rows, first.columns], first.is_shares and node.operator == "mean", [first])
        groups = zip(*[iter(first.padding or ())] * node.group)
        return reduced._replace(padding=tuple(map(common_padding, groups)) or None)
    if isinstance(node, row_nodes.Rowwise):
        columns = first.columns if node.options["operator"] in _KEEPING_COLUMNS else _unknown(node).columns
        return first._replace(columns=columns, is_shares=False)
    if len(node.as_product()) > 1:
        factors = [each or _unknown(child) for each, child in zip(children, node.children)]
        planes = [_agreed(np.stack(field)) for field in zip(*(_as_arrays(each)[:3] for each in factors))]
        product = _of_arrays([*planes, first.rows, factors[-1].columns], False, factors)
        return product._replace(padding=_padding_of_all(factors) if not product.is_cross else None)
    return first._replace(is_shares=False) if isinstance(node, patches.Patched | patches.Scattered) else None


def _joined(node: nodes.Concat, children: Sequence[Origin | None]) -> Origin:
    parts = [each or _unknown(child) for each, child in zip(children, node.children)]
    # One number throughout is padding, and has no say in what the other axes are.
    has_a_say = [
        each is not None or any(tensor.numel() > 1 for tensor in trees.tensors_of(child))
        for each, child in zip(children, node.children)
    ]
    fields = [
        np.concatenate(field) if axis == node.axis else _agreed(np.stack(list(itertools.compress(field, has_a_say))))
        for axis, field in zip(_AXIS_OF_FIELD, zip(*map(_as_arrays, parts)))
    ]
    joined = _of_arrays(fields, all(each.is_shares for each in parts), list(itertools.compress(parts, has_a_say)))
    if node.axis == PLANES:
        by_plane = [plane for each in parts for plane in each.padding or [None] * len(each.items)]
        return joined._replace(padding=tuple(by_plane) if any(each.padding for each in parts) else None)
    return joined._replace(uncut=joined.uncut if node.axis == ROWS else None, padding=_padding_of_all(parts))


def _padding_of_all(origins: Sequence[Origin]) -> tuple[Padding | None, ...] | None:
    return tuple(map(common_padding, zip(*(each.padding for each in origins if each.padding)))) or None


def _unknown(node: Node) -> Origin:
    planes, rows, columns = (np.full(size, UNKNOWN) for size in node.shape)
    return Origin((None,) * len(planes), planes, planes, rows, columns, False, None)


def _agreed(stacked: np.ndarray) -> np.ndarray:
    """Each value on which all along the first axis agree, and unknown for the rest."""
    unknown: Any = None if stacked.dtype == object else UNKNOWN
    if len(stacked) == 0:
        return np.full(stacked.shape[1:], unknown)
    return np.where((stacked == stacked[:1]).all(0), stacked[0], unknown)


def _as_arrays(origin: Origin) -> list[np.ndarray]:
    layers = np.fromiter(origin.layers, dtype=object, count=len(origin.layers))
    return [layers, origin.items, origin.heads, origin.rows, origin.columns]


def _of_arrays(fields: Sequence[np.ndarray], is_shares: bool, sources: Sequence[Origin]) -> Origin:
    def agreed(name: str) -> Any:
        values = {getattr(each, name) for each in sources}
        return values.pop() if len(values) == 1 else None

    (layers, items, heads, rows, columns), is_transposed = fields, all(each.is_transposed for each in sources)
    return Origin(
        tuple(layers),
        items,
        heads,
        rows,
        columns,
        is_shares,
        agreed("uncut"),
        agreed("is_cross"),
        None,
        is_transposed,
        agreed("batch"),
    )
