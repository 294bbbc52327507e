"""Cuts a layer's queries, keys and masks down to what some cells need. Decoding steps go on sharing their keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...spec import ALL, Logits, Normalizer, Rule
from ..expression import nodes
from ..expression.cells import COLUMNS, PLANES, Cells, Index, as_array, places_in, selector, simplify, take, take_each
from ..expression.factors import FEW_ROWS, Factors, KeyBuffer, Sharers, with_tensors
from ..expression.nodes import Node
from .duplicates import made_once


class _NeededKeys(NamedTuple):
    """The part of a key buffer that any of the maps which share it needs. Each map reads a prefix of `columns`."""

    buffer: KeyBuffer
    items: np.ndarray  # [B]
    kv_heads: np.ndarray  # [B, Hkv], since items may need different heads
    columns: Index


def trimmed_factors(keys: KeyBuffer, sharers: Sharers, kept: Mapping[Node, Cells]) -> list[Node]:
    """For each of the factors that share `keys`, a node of only its `kept` cells."""
    seen = {node: _seen_columns(node, kept[node]) for node in sharers}
    blocks = {
        node: kept[node].along(COLUMNS, simplify(kept[node].columns[places.start : places.stop]))
        for node, places in seen.items()
        if places
    }
    fewer = _needed_keys(keys, blocks) if blocks else None
    results = []
    for node, logits in sharers.items():
        if fewer and node in blocks:
            widths = seen[node].start, len(kept[node].columns) - seen[node].stop
            results.append(nodes.with_zero_columns(_trimmed(node, logits, blocks[node], fewer), *widths))
        else:
            results.append(nodes.zeros(kept[node].shape, node))
    return results


def _seen_columns(node: Factors, cells: Cells) -> range:
    """The stretch of the columns of `cells` to keep. The mask hides all others, so zeros can stand for them."""
    stretch, every = node.varying(cells, COLUMNS), range(len(cells.columns))
    if len(stretch) == node.shape[COLUMNS] or node.gives_logits:
        return every
    places = range(*np.searchsorted(as_array(cells.columns), (stretch.start, stretch.start + len(stretch))))
    # A map that is padded with zeros is slower to read, which is worth it for many keys, or for a decoding step.
    return places if 2 * len(places) <= len(every) or len(cells.rows) <= FEW_ROWS else every


def _needed_keys(keys: KeyBuffer, blocks: Mapping[Factors, Cells]) -> _NeededKeys:
    is_used = np.zeros(keys.tensor.shape[:2], dtype=bool)
    for node, block in blocks.items():
        is_used.flat[as_array(block.planes) // (node.shape[PLANES] // is_used.size)] = True
    items = np.flatnonzero(is_used.any(1))
    kv_heads = _as_many_for_each(is_used[items])
    columns = Cells.enclosing(list(blocks.values())).columns
    k = _of_heads(take(keys.tensor, 2, columns), items, kv_heads)
    return _NeededKeys(keys if k is keys.tensor else KeyBuffer(k), items, kv_heads, columns)


def _trimmed(node: Factors, logits: Logits, block: Cells, keys: _NeededKeys) -> Node:
    (batch, all_heads, _, _), items = logits.shape, keys.items
    group = all_heads // logits.k.shape[1]
    is_shown = np.zeros((batch, all_heads // group, group), dtype=bool)
    is_shown.flat[as_array(block.planes)] = True
    members = _as_many_for_each(is_shown[items[:, None], keys.kv_heads])
    heads = (keys.kv_heads[..., None] * group + members).reshape(len(items), -1)
    own_columns = places_in(keys.columns, block.columns)
    planes = simplify((items[:, None] * all_heads + heads).ravel())
    held = Cells(planes, block.rows, simplify(keys.columns[: own_columns[-1] + 1]))
    k = keys.buffer.tensor[:, :, : len(held.columns)]
    if held.shape == node.shape:
        smaller = node if keys.buffer is node.held()[1] else node.holding(logits._replace(k=k), keys.buffer)
    else:
        rows, columns = (ALL if len(index) == n else selector(index) for index, n in zip(held[1:], node.shape[1:]))
        cut = logits._replace(k=logits.k[..., :0]).select(rows=rows, columns=columns)  # the keys are cut already
        tensors = {
            name: made_once(source, _of_heads(tensor, items, heads))
            for (name, source), tensor in zip(logits.tensors().items(), cut.tensors().values())
            if source is not None and name != "k"
        }
        cut = with_tensors(cut, tensors | {"k": k})
        if (rule := cut.mask.rule) is not None:
            rule = Rule(rule.function, *(_of_heads(each, items, heads) for each in rule.positions))
            cut = cut._replace(mask=cut.mask._replace(rule=rule))
        normalizer = Normalizer(*(_of_heads(each, items, heads) for each in node.normalizer.select(rows=rows)))
        smaller = node.holding(cut, keys.buffer, normalizer)
    return nodes.view(smaller, Cells(places_in(planes, block.planes), range(len(block.rows)), own_columns))


def _as_many_for_each(marks: np.ndarray) -> np.ndarray:
    """The sorted positions of the marks along the last axis, with unmarked ones added where there are fewer."""
    return np.sort(np.argsort(~marks, kind="stable")[..., : marks.sum(-1).max()])


def _of_heads(tensor: Tensor, items: np.ndarray, heads: np.ndarray) -> Tensor:
    """Takes some batch items of [B,H,...], and for each its own row of `heads`."""
    if tensor.shape[1] == 1 or (heads == heads[0]).all():
        return take_each(tensor, (simplify(items), simplify(heads[0])))
    index = items[:, None] % len(tensor), heads
    return tensor[tuple(torch.from_numpy(each).to(tensor.device) for each in index)]
