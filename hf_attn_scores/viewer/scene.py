"""Reads what a user gives `show`: for each item of a batch, its layers without padding, and their tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..hf.recording import Results
from ..maps import readouts
from ..maps.expression import nodes
from ..maps.expression.cells import as_array, selector, simplify
from ..maps.expression.describing import origin_of
from ..maps.tensor import AttentionMap
from ..spec import describe
from .images import Picture, pictures_by_item
from .tokens import Axis, is_list, tokens_by_item


class Item(NamedTuple):
    """Holds one sequence of a batch."""

    layers: dict[int, Tensor]  # each [H, Q, K]
    rows: Axis
    keys: Axis
    is_one_sequence: bool  # the rows and the keys are known to be of the same text
    has_every_key: bool
    padding: int  # keys that were left out
    picture: Picture | None

    @property
    def has_one_axis(self) -> bool:
        return self.is_one_sequence and np.array_equal(self.rows.positions, self.keys.positions)


def items_of(attentions: Any, tokens: Any, attention_mask: Any, image: Any) -> list[Item]:
    attentions = attentions.of_one_pass() if isinstance(attentions, Results) else attentions
    if isinstance(attentions, Mapping) and "attentions" in attentions:
        tokens = attentions.get("tokens") if tokens is None else tokens
        attention_mask = attentions.get("attention_mask") if attention_mask is None else attention_mask
        attentions = attentions["attentions"]
    layers = _layers_of(attentions)
    first = next(iter(layers.values()))
    batch, _, queries, keys = first.shape
    if isinstance(tokens, Mapping) and not set(tokens) <= {"queries", "keys"}:
        raise TypeError(f'`tokens` as a dict takes "queries" and "keys", not {list(tokens)}. Pass lists of strings.')
    is_cross = isinstance(tokens, Mapping)
    asking, asked = (tokens.get("queries"), tokens.get("keys")) if is_cross else (tokens, tokens)
    pictures, masks = pictures_by_item(image, batch, keys), _masks_of(attention_mask, batch)
    items = []
    labels = tokens_by_item(asking, batch), tokens_by_item(asked, batch)
    for number, (picture, row_tokens, key_tokens) in enumerate(zip(pictures, *labels)):
        own = {layer: attention[number] for layer, attention in layers.items()}
        rows, columns, (whole_rows, whole_keys) = _origin(next(iter(own.values())))
        if picture is not None and key_tokens is None:
            key_tokens = picture.labels(keys)
            row_tokens = row_tokens or (key_tokens if whole_rows == keys and not is_cross else None)
        is_one_sequence = not is_cross and whole_rows == whole_keys
        key_axis = _axis(key_tokens, columns, whole_keys, "keys")
        is_labelled = is_cross or is_one_sequence
        row_tokens = row_tokens if is_cross or len(row_tokens or ()) >= whole_rows or queries == keys else None
        row_axis = _axis(row_tokens if is_labelled else None, rows, whole_rows, "queries")
        item = Item(own, row_axis, key_axis, is_one_sequence, keys == whole_keys, 0, picture)
        items.append(_without_padding(item, masks[number], whole_keys))
    return items


def _layers_of(attentions: Any) -> dict[int, Tensor]:
    """Gives each layer the shape [B, H, Q, K]."""
    if isinstance(attentions, np.ndarray):
        attentions = torch.tensor(attentions, device="cpu")
    if isinstance(attentions, Tensor):
        attentions = list(attentions) if attentions.dim() == 5 else [attentions]
    if isinstance(attentions, Mapping) and not all(isinstance(key, int) for key in attentions):
        raise ValueError(
            f'There is no "attentions" among {list(attentions)!r:.200}. Pass one of those, or save the maps as '
            '{"attentions": ..., "tokens": ...}. A model gives them with output_attentions=True.'
        )
    listed = enumerate(attentions if is_list(attentions) else ())
    numbered = attentions.items() if isinstance(attentions, Mapping) else listed
    layers = {number: layer for number, layer in numbered if layer is not None}
    if any(map(is_list, layers.values())):
        raise ValueError("These are the steps of generate. Join them first, with hf_attn_scores.stitch(output).")
    if not layers:
        raise TypeError(
            f"`attentions` must be a map or a model's layers of them, not {attentions!r:.60}. "
            "Call the model with output_attentions=True."
        )
    shaped = {number: _as_layer(number, layer) for number, layer in layers.items()}
    if len(shapes := {(len(each), *each.shape[2:]) for each in shaped.values()}) > 1:
        raise ValueError(
            f"The layers differ in their (batch, queries, keys): {sorted(shapes)}. Show those of one size."
        )
    return shaped


def _as_layer(number: int, layer: Any) -> Tensor:
    layer = torch.tensor(layer, device="cpu") if isinstance(layer, np.ndarray) else layer
    if not isinstance(layer, Tensor) or not 1 <= layer.dim() <= 4 or not layer.numel() or layer.is_complex():
        found = describe(layer) if isinstance(layer, Tensor) else type(layer).__name__
        raise ValueError(f"Layer {number} must be [batch, heads, queries, keys] or the last of those, not {found}.")
    layer = layer.detach()[(None,) * (4 - layer.dim())]
    return layer if layer.is_floating_point() else layer.float()


def _origin(attention: Tensor) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Finds a slice's rows and keys in the map that it was cut from, and that map's size."""
    if isinstance(attention, AttentionMap):
        node = readouts.as_lazy(attention).node
        origin = origin_of(node)
        if origin is not None and origin.uncut and min(origin.rows.min(), origin.columns.min()) >= 0:
            rows, columns = origin.uncut
            return origin.rows - rows.start, origin.columns - columns.start, (len(rows), len(columns))
        while not isinstance(node, nodes.View) and node.children and node.children[0].shape[1:] == node.shape[1:]:
            if isinstance(node, nodes.Transposed):
                break
            node = node.children[0]
        if isinstance(node, nodes.View):
            return as_array(node.cells.rows), as_array(node.cells.columns), node.children[0].shape[1:]
    return np.arange(attention.shape[1]), np.arange(attention.shape[2]), tuple(attention.shape[1:])


def _axis(tokens: list[str] | None, positions: np.ndarray, whole: int, name: str) -> Axis:
    if tokens is None or len(tokens) == len(positions) != whole:
        return Axis(positions, tokens)
    if len(tokens) in (whole, whole + 1):  # the last token that is generated is never read
        return Axis(positions, [tokens[position] for position in positions])
    raise ValueError(
        f"`tokens` has {len(tokens):,} for {len(positions):,} {name}. Give one for each, special tokens and padding "
        'included. For cross-attention, pass {"queries": ..., "keys": ...}.'
    )


def _masks_of(attention_mask: Any, batch: int) -> list[np.ndarray | None]:
    if attention_mask is None:
        return [None] * batch
    mask = torch.atleast_2d(torch.as_tensor(attention_mask).cpu())
    if mask.dim() != 2 or len(mask) not in (1, batch) or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"`attention_mask` must be [{batch}, keys] with 0 for padding, not {describe(mask)}.")
    return [*mask.bool().expand(batch, -1).numpy()]


def _without_padding(item: Item, mask: np.ndarray | None, whole_keys: int) -> Item:
    if mask is not None:
        if len(mask) > whole_keys + 1:
            raise ValueError(f"`attention_mask` covers {len(mask):,} tokens, and there are {whole_keys:,} keys.")
        is_real = np.pad(mask, (0, whole_keys), constant_values=True)  # a prompt's mask, before generated tokens
        rows, keys = is_real[item.rows.positions] if item.is_one_sequence else None, is_real[item.keys.positions]
    elif item.has_one_axis and item.picture is None:
        rows = keys = _sees_itself(item)
    else:
        return item
    if keys.all() and (rows is None or rows.all()):
        return item
    row_places = np.arange(len(item.rows.positions)) if rows is None else np.flatnonzero(rows)
    key_places = np.flatnonzero(keys)
    if not len(row_places) or not len(key_places):
        raise ValueError("An item of this batch is all padding. Leave it out.")
    some_rows, some_keys = (selector(simplify(each)) for each in (row_places, key_places))
    return item._replace(
        layers={number: layer[:, some_rows][:, :, some_keys] for number, layer in item.layers.items()},
        rows=item.rows.taking(row_places),
        keys=item.keys.taking(key_places),
        padding=len(keys) - len(key_places),
    )


def _sees_itself(item: Item) -> np.ndarray:
    """Marks the real tokens when no mask was given. In a model's own map, padding is hidden from its own row."""
    is_real = np.zeros(len(item.keys.positions), dtype=bool)
    for layer in item.layers.values():
        logits = readouts.logits_of(layer)
        is_real |= True if logits is None else (logits.diagonal(0, 1, 2) > -torch.inf).any(0).cpu().numpy()
        if is_real.all():
            break
    return is_real if is_real.any() else ~is_real
