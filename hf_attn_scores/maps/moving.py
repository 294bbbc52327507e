"""Moving a map to another device, with no more of a shared key cache than the map needs."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

import torch

from ..spec import Logits
from . import nodes
from .cells import COLUMNS, ROWS, Cells
from .evaluation import evaluate
from .factors import Factors, KeyBuffer, logits_of_rows
from .nodes import Node


def moved(root: Node, device: torch.device) -> Node:
    """The same expression on `device`."""
    sharers: dict[KeyBuffer, list[Factors]] = collections.defaultdict(list)
    for node in nodes.walk(root):
        if isinstance(node, Factors):
            sharers[node.held()[1]].append(node)
    smaller = dict(pair for keys, factors in sharers.items() for pair in _in_fewer_bytes(keys, factors))
    return nodes.map_tensors(nodes.replaced(root, smaller), lambda tensor: tensor.to(device))


def _in_fewer_bytes(keys: KeyBuffer, sharers: Sequence[Factors]) -> Iterator[tuple[Node, Node]]:
    """Replacements for factors that share `keys`: their dense logits if those are smaller, or else the keys in use.

    Decoding steps share one buffer, but each step that moves by itself would get its own copy of that.
    """
    if any(each.requires_grad for each in sharers):
        return
    in_use = KeyBuffer(keys.tensor[:, :, : max(each.shape[COLUMNS] for each in sharers)])
    row_bytes = sum(math.prod(each.shape) * each.normalizer.lse.itemsize for each in sharers)
    if row_bytes < in_use.tensor.nbytes and all(0 < each.shape[ROWS] < each.shape[COLUMNS] for each in sharers):
        for each in sharers:
            rows = evaluate(each.as_logits(), Cells.all(each.shape)).view(each.logits.shape)
            yield each, _holding(each, logits_of_rows(rows), None)
    elif in_use.tensor.shape != keys.tensor.shape:
        yield from ((each, _holding(each, each.logits, in_use)) for each in sharers)


def _holding(like: Factors, logits: Logits, keys: KeyBuffer | None) -> Factors:
    return Factors(logits, like.normalizer, like.dtype, like.backend, like.moments, keys, like.gives_logits)
