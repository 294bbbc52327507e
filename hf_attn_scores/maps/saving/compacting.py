"""Chooses how maps are saved: only what they show, as queries and keys or as values, whichever is smaller."""

from __future__ import annotations

import collections
import dataclasses
import math
import weakref
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ...backends.reference import without_autocast
from ...spec import compute_dtype
from ..expression import nodes, trees
from ..expression.cells import COLUMNS, ROWS, Cells
from ..expression.evaluation import evaluate
from ..expression.factors import Factors, KeyBuffer, by_keys
from ..expression.nodes import Node
from .duplicates import alone_in_storage
from .erasing import erased_factors, erased_values
from .shown import Roots, has_logits, shown_cells
from .trimming import trimmed


@dataclasses.dataclass(eq=False)
class _Written:
    """What the decoding steps of one layer have put in a pickle that is still being written.

    A pickler takes maps one by one, and a step may not hold the keys of later ones. But it writes a tensor only once,
    so a step can use an earlier step's keys for nothing, and add dense logits for the rest.
    """

    keys: Tensor | None = None
    row_bytes: int = 0  # since `keys` were written


_written: weakref.WeakValueDictionary[Hashable, _Written] = weakref.WeakValueDictionary()


@torch.no_grad()
def compacted(roots: Sequence[Node]) -> dict[Node, Node]:
    """For each map's node, one of the same values that holds nothing else."""
    readable = [root for root in dict.fromkeys(roots) if root.device.type != "meta"]
    results = _as_expressions(readable)
    if dense := _smaller_as_values(results):
        results.clear()  # or their keys would count as written
        results = _as_expressions([root for root in readable if root not in dense])
    return {root: root for root in roots} | results | {root: _as_values(root) for root in dense}


def _as_expressions(roots: Sequence[Node]) -> dict[Node, Node]:
    together = trimmed(Roots(roots))
    shown = shown_cells(together)
    leaves: dict[Node, Node] = {n: erased_values(n, shown[n]) for n in shown if isinstance(n, nodes.Dense)}
    for keys, sharers in by_keys(shown):
        leaves.update(zip(sharers, _in_fewest_bytes(erased_factors(keys, sharers, shown), keys.tensor)))
    unread = (node for node in trees.walk(together) if node not in shown and node.tensors())
    leaves.update({node: nodes.zeros(node.shape, node) for node in unread})
    changed = {old: new for old, new in leaves.items() if new is not old}
    return dict(zip(roots, trees.replaced(together, changed).children))


def _in_fewest_bytes(sharers: Sequence[Factors], source: Tensor) -> Sequence[Node]:
    """Factors that share keys, which came from `source`, or else their dense logits."""
    keys = sharers[0].held()[1].tensor
    factor_bytes = keys.nbytes + sum(each.logits.q.nbytes for each in sharers)
    if len(sharers) == 1 and keys.numel():
        return [_after_earlier_steps(sharers[0], source, factor_bytes)]
    return [each.as_rows() for each in sharers] if sum(each.row_bytes for each in sharers) < factor_bytes else sharers


def _after_earlier_steps(step: Factors, source: Tensor, factor_bytes: int) -> Node:
    """`step` with dense logits for the keys that are not yet written, until such logits outweigh its keys."""
    (logits, buffer), columns = step.held(), step.shape[COLUMNS]
    written = _written.setdefault((source.device, source.data_ptr(), source.shape[:2], source.dtype), _Written())
    # Only the pickler will hold this tensor, so the record lasts just as long as the pickle is being written.
    lse = alone_in_storage(step.normalizer.lse).detach()
    weakref.finalize(lse, id, written)
    step = step.holding(logits, buffer, step.normalizer._replace(lse=lse))

    earlier, column_bytes = written.keys, step.row_bytes // columns
    count = 0 if earlier is None else earlier.shape[2]
    if earlier is None or count * column_bytes <= logits.q.nbytes or not torch.equal(earlier, logits.k[:, :, :count]):
        count = 0
    row_bytes = (columns - count) * column_bytes
    if written.row_bytes + row_bytes + (logits.q.nbytes if count else 0) >= factor_bytes:
        buffer = KeyBuffer(alone_in_storage(buffer.tensor))
        written.keys, written.row_bytes = buffer.tensor, 0
        return step.holding(logits, buffer)
    written.row_bytes += row_bytes
    if earlier is None or not count:
        return step.as_rows()
    parts = [step.holding(logits.select(columns=slice(0, count)), KeyBuffer(earlier))]
    if count < columns:
        parts.append(step.holding(logits.select(columns=slice(count, columns))).as_rows())
    return nodes.concat(parts, COLUMNS)


def _value_bytes(root: Node) -> int:
    return math.prod(root.shape) * compute_dtype(root.dtype).itemsize


def _smaller_as_values(expressions: Mapping[Node, Node]) -> set[Node]:
    """The maps whose values take less than their share of the tensors that they would hold.

    A model's own map is never among them, since it has to keep its logits.
    """
    candidates = [root for root in expressions if _value_bytes(root) and not has_logits(root)]
    if not candidates:
        return set()
    tensors = {root: trees.tensors_of(expression) for root, expression in expressions.items()}
    demand: collections.Counter[int] = collections.Counter()
    for root, held in tensors.items():
        demand.update(dict.fromkeys(map(id, held), _value_bytes(root)))
    return {root for root in candidates if sum(each.nbytes / demand[id(each)] for each in tensors[root]) > 1}


def _as_values(root: Node) -> Node:
    node = root.transposed() if ROWS in root.whole_axes else root
    values = torch.empty(node.shape, dtype=compute_dtype(node.dtype), device=node.device)
    with without_autocast(node.device):
        for place, block in Cells.all(node.shape).row_blocks(node.device):
            values[place] = evaluate(node, block)
    values = values if node is root else values.mT.contiguous()
    # The values are rounded only as they leave the map, so it keeps its precision.
    return nodes.cast(nodes.Dense(values, root.shape), root.dtype)
