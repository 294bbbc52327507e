"""Any map times values. Whatever part of it is a layer's map, of this pass or another, goes through the kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from ..backends.reference import without_autocast
from ..maps.expression import nodes
from ..maps.expression.cells import COLUMNS, PLANES, ROWS, Cells, Index, as_array, is_sorted, simplify, take
from ..maps.expression.evaluation import evaluate
from ..maps.expression.factors import Factors, Place, join_planes
from ..maps.expression.nodes import Cast, Child, Concat, Constant, Dense, Elementwise, Node, View
from ..maps.expression.operators import ELEMENTWISE, operation_of
from ..maps.expression.patches import Patched
from ..maps.reading import formulas, streaming
from ..maps.reading.scaling import as_scaling
from ..spec import ALL, Dropout, Logits, compute_dtype
from .autograd import attend
from .softmax import Softmax

_DEEPEST = 24  # the search recurses


def before_dropout(node: Node) -> tuple[Node, Dropout | None]:
    """The node under any casts and one dropout, and that dropout, with seeds [1,planes,Q,2]."""
    node = uncast(node)
    if not (isinstance(node, Elementwise) and node.function is ELEMENTWISE["dropped_out"]):
        return node, None
    seeds = torch.cat([part.tensors()[0] for part in node.children[1:3]], -1)
    return uncast(node.children[0]), Dropout(node.args[-1], seeds[None])


def uncast(node: Node) -> Node:
    while isinstance(node, Cast) and node.dtype.is_floating_point and node.children[0].dtype.is_floating_point:
        node = node.children[0]
    return node


def times_values(node: Node, v: Tensor, heads: int, with_moments: bool = False, is_read: bool = True) -> Tensor:
    """Multiplies a map's node by `v` [B,Hkv,K,Dv], and returns [B,H,Q,Dv].

    Unless the map `is_read`, autograd sees the result as the layer's own output, not as something read from its map.
    """
    source, dropout = before_dropout(node)
    with without_autocast(v.device):
        if _suits_kernels(source) and isinstance(source, Softmax) and source.logits.shape[:2] == (len(v), heads):
            dropout = dropout and dropout._replace(seeds=dropout.seeds.view(len(v), heads, -1, 2))
            out = source.attend(*_matched(source.logits, v), dropout, with_moments).out
            return (source.dependent(out) if is_read else out).to(v.dtype)
        if _suits_kernels(source) and dropout is None and source.logits.shape[:2] == (len(v), heads):
            return _attended(source, (ALL, ALL, ALL), source.logits, v, True).to(v.dtype)
        values = _repeated(v, heads).flatten(0, 1)
        return _product(node, Cells.all(node.shape), values).unflatten(0, (len(v), heads)).to(v.dtype)


def _repeated(per_key: Tensor, heads: int) -> Tensor:
    return per_key if per_key.shape[1] == heads else per_key.repeat_interleave(heads // per_key.shape[1], 1)


def _matched(logits: Logits, v: Tensor) -> tuple[Logits, Tensor]:
    """Gives keys and values the same heads and dtype, as a kernel needs."""
    heads, dtype = math.lcm(logits.k.shape[1], v.shape[1]), torch.promote_types(logits.k.dtype, v.dtype)
    return logits._replace(q=logits.q.to(dtype), k=_repeated(logits.k, heads).to(dtype)), _repeated(v, heads).to(dtype)


def _product(node: Node, cells: Cells, values: Tensor) -> Tensor:
    """Some cells of a node times `values` [planes, columns, Dv]."""
    node = uncast(node)
    product = _by_parts(node, cells, values) if node.depth <= _DEEPEST and cells.size else None
    if product is None:
        wide = values.to(compute_dtype(values.dtype))
        (product,) = streaming.read(nodes.view(node, cells), formulas.PRODUCT, wide)
    return product


def _by_parts(node: Node, cells: Cells, values: Tensor) -> Tensor | None:
    if isinstance(node, View):
        return _product(node.children[0], cells.within(node.cells), values)
    if isinstance(node, Constant) and node.is_zero:
        return values.new_zeros(*cells.shape[:2], values.shape[2])
    if _suits_kernels(node) and is_sorted(cells.columns):
        return _in_kernels(node, cells, values)
    if isinstance(node, Concat) and node.axis == PLANES:
        return _joined(node.split(cells)[0], values)
    if isinstance(node, Patched) and node.cells.shape[1:] == node.shape[1:]:
        inside, places = node.overlap(cells)
        rest = np.setdiff1d(np.arange(len(values)), as_array(places.planes))
        patch = node.children[1], cells.along(PLANES, inside.planes), places.planes
        return _joined([_of_planes(node.children[0], cells, rest), patch], values)
    return _of_maths(node, cells, values) if isinstance(node, Elementwise) else None


def _of_maths(node: Elementwise, cells: Cells, values: Tensor) -> Tensor | None:
    """A choice between maps for each head, a sum of two maps, or a map times a number for each row or column."""
    name, arguments = operation_of(node.function, node.args, node.kwargs)
    operands = [node.children[each] for each in arguments if isinstance(each, Child)]
    if name == "masked_fill" and arguments[2] == 0 and not operands[1].varying(cells, COLUMNS):
        return _product(operands[0], cells, values).masked_fill(
            evaluate(operands[1], cells.along(COLUMNS, range(1))), 0
        )
    if (kept := _without_nans(name, operands)) is not None and (
        product := _product(kept, cells, values)
    ).isfinite().all():
        return product
    if name == "where" and len(operands) == 3 and not any(operands[0].varying(cells, axis) for axis in (ROWS, COLUMNS)):
        is_first = evaluate(operands[0], Cells(cells.planes, range(1), range(1))).flatten().numpy(force=True)
        places = np.flatnonzero(is_first), np.flatnonzero(~is_first)
        return _joined([_of_planes(each, cells, own) for each, own in zip(operands[1:], places)], values)
    if name in ("add", "sub") and len(operands) == 2 and not any(isinstance(each, Dense) for each in operands):
        return getattr(torch, name)(*(_product(each, cells, values) for each in operands))
    if (scaling := as_scaling(node, cells, False)) is None:
        return None
    if scaling.is_per_result:
        return _product(scaling.source, cells, values) * scaling.factor
    return _product(scaling.source, cells, values * scaling.factor)


def _without_nans(name: str, operands: list[Node]) -> Node | None:
    """The map of which this replaces only the NaNs, as a model does for rows that are wholly masked."""
    if name == "where" and isinstance(test := operands[0], Elementwise) and test.function.__name__ == "isnan":
        return operands[-1] if test.children[0] is operands[-1] else None
    return operands[0] if name == "nan_to_num" else None


def _of_planes(node: Node, cells: Cells, places: np.ndarray) -> tuple[Node, Cells, Index]:
    return node, cells.along(PLANES, simplify(as_array(cells.planes)[places])), simplify(places)


def _joined(parts: Iterable[tuple[Node, Cells, Index]], values: Tensor) -> Tensor:
    """Multiplies each node's cells by the values at its places, and puts the results in those places."""
    parts = [part for part in parts if len(part[2])]
    products = [_product(node, cells, take(values, 0, places)) for node, cells, places in parts]
    order = np.argsort(np.concatenate([as_array(places) for _, _, places in parts]))
    return take(torch.cat(products), 0, simplify(order))


def _suits_kernels(node: Node) -> TypeGuard[Factors]:
    """Whether a node is a layer's map, and holds queries and keys in place of dense rows."""
    return isinstance(node, Factors) and not node.gives_logits and node.logits.q.shape[3] > 0


def _in_kernels(node: Factors, cells: Cells, values: Tensor) -> Tensor:
    products, done = [], 0
    for place, logits in node.parts(cells):
        batch, heads = logits.shape[:2]
        v, done = values[done : done + batch * heads].unflatten(0, (batch, heads)), done + batch * heads
        products.append(_attended(node, place, logits, v, node.has_every_key(cells)))
    return join_planes(products)


def _attended(node: Factors, place: Place, logits: Logits, v: Tensor, has_every_key: bool) -> Tensor:
    """Attends again with a part of a map's queries and keys, which costs one forward pass."""
    attended = attend(*_matched(logits, v), None, 0, None)
    if isinstance(node, Softmax) and node.sinks is None and has_every_key:
        return node.dependent(attended.out)
    # Sinks, or keys that were left out, have a share of each row.
    lse, residual = attended.normalizer
    return attended.out * (node.normalizer.select(*place).log_probability(lse) + residual).exp()
