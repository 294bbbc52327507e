"""Splits what a user gives `show` into the items of its batch, each with its tokens and without its padding."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engines.head_scores import induction_targets
from ..hf.recording import Results
from ..maps.expression.cells import selector, simplify
from ..maps.expression.origins import NO_TOKEN, UNKNOWN, Origin
from ..maps.expression.padding import common_padding
from ..spec import describe
from .given import layers_of
from .pictures import Keys, Picture, check_tokens, labelled, names_of_a_tower_s_tokens, pictures_by_item
from .planes import record_of
from .tokens import BROKEN, Axis, is_list, pieces_from_names

_BOTH_AXES = 'pass {"queries": ..., "keys": ...}'


class Item(NamedTuple):
    """Holds one sequence of a batch. Explorers pickle this class."""

    layers: dict[int, Tensor]  # each [H, Q, K]
    rows: Axis
    keys: Axis
    is_one_sequence: bool  # the rows and the keys are of the same text
    has_every_key: bool
    padding: int  # keys that were left out
    pictures: tuple[Picture, ...]
    targets: dict[str, np.ndarray]  # for each figure that is a weight on one key, each row's key or -1

    @property
    def has_one_axis(self) -> bool:
        return self.is_one_sequence and np.array_equal(self.rows.positions, self.keys.positions)


class _Line(NamedTuple):
    """Says where a map's rows, or its keys, lie in their sequence."""

    positions: np.ndarray
    length: int | None  # of the sequence, if that is known


class _Given(NamedTuple):
    """Holds what a user gave for one item, beside its maps."""

    row_tokens: Sequence[Any] | None
    key_tokens: Sequence[Any] | None
    are_two_texts: bool
    mask: np.ndarray | None
    pictures: tuple[Picture, ...]


def items_of(attentions: Any, tokens: Any, attention_mask: Any, image: Any) -> list[Item]:
    attentions = attentions.of_one_pass() if isinstance(attentions, Results) else attentions
    if isinstance(attentions, Mapping) and "attentions" in attentions:
        tokens = attentions.get("tokens") if tokens is None else tokens
        attention_mask = attentions.get("attention_mask") if attention_mask is None else attention_mask
        attentions = attentions["attentions"]
    layers = layers_of(attentions)
    if (are_two_texts := isinstance(tokens, Mapping)) and not set(tokens) <= {"queries", "keys"}:
        raise TypeError(f'`tokens` as a dict takes "queries" and "keys", not {list(tokens)}. Pass lists of strings.')
    if not are_two_texts and (whole := record_of(*layers.values())) and whole.is_transposed:
        layers = {key: each.mT for key, each in layers.items()}  # the page calls its rows queries
    batch = len(next(iter(layers.values())))
    by_item = [{key: attention[number] for key, attention in layers.items()} for number in range(batch)]
    records = [record_of(*each.values(), with_padding=True) for each in by_item]
    texts = (tokens.get("queries"), tokens.get("keys")) if are_two_texts else (tokens, tokens)
    asking, asked = (_for_each_item("tokens", _token_lists(each), records) for each in texts)
    masks = _for_each_item("attention_mask", _mask_rows(attention_mask), records)
    pictures = [()] * batch if image is None else pictures_by_item(image, [*map(_keys_of, by_item, records)])
    given = zip(asking, asked, [are_two_texts] * batch, masks, pictures)
    return [_item(own, record, _Given(*each)) for own, record, each in zip(by_item, records, given)]


def _keys_of(layers: dict[int, Tensor], record: Origin | None) -> Keys:
    attention = next(iter(layers.values()))
    rows, keys = _lines(record, *attention.shape[1:])
    looks_back_only = False
    if record is not None and record.is_shares and 0 <= rows.positions.min() < keys.positions.max():
        ahead = np.flatnonzero(keys.positions > rows.positions.min()).tolist()
        looks_back_only = not attention[:, int(rows.positions.argmin()), ahead].any()
    return Keys(batch_index_of(record), keys.length or attention.shape[2], record, looks_back_only)


def batch_index_of(record: Origin | None) -> int | None:
    """The place in the model's batch that all of a record's planes share."""
    places = set() if record is None else set(record.items.tolist())
    return places.pop() if len(places) == 1 and UNKNOWN not in places else None


def targets_in(rows: np.ndarray, keys: np.ndarray, tokens: Mapping[int, Hashable]) -> dict[str, np.ndarray]:
    """For each row, the key that a previous-token head looks at, and the one that an induction head does, or -1.

    `tokens` has the whole text by position, or nothing.
    """
    place_of, positions = {key: place for place, key in enumerate(keys.tolist()) if key >= 0}, list(tokens)
    # Parts of different characters look alike once they are decoded.
    names = [] if any(each == "" or BROKEN in str(each) for each in tokens.values()) else list(tokens.values())
    copied = {row: positions[target] for row, target in zip(positions, induction_targets(names)) if target}
    return {
        "previous": np.array([place_of.get(row - 1, -1) for row in rows.tolist()]),
        "induction": np.array([place_of.get(copied.get(row, -1), -1) for row in rows.tolist()]),
    }


def _token_lists(tokens: Any) -> list[Any] | None:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if tokens is not None and not (is_list(tokens) and tokens):
        raise TypeError(
            f"`tokens` must be a list with a string for each token, not {tokens!r:.60}. "
            "Pass tokenizer.convert_ids_to_tokens(input_ids[0])."
        )
    return tokens and (list(tokens) if all(map(is_list, tokens)) else [tokens])


def _mask_rows(attention_mask: Any) -> list[np.ndarray] | None:
    if attention_mask is None:
        return None
    mask = torch.atleast_2d(torch.as_tensor(attention_mask).cpu())
    if mask.dim() != 2 or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"`attention_mask` must be [batch, keys] with 0 for padding, not {describe(mask)}.")
    return [*mask.bool().numpy()]


def _for_each_item(name: str, given: list[Any] | None, records: list[Origin | None]) -> list[Any]:
    """Shares out what was given for each item shown, or for each item of the batch that they were cut from."""
    if given is None:
        return [None] * len(records)
    if any(record is not None and len(set(record.items.tolist()) - {UNKNOWN}) > 1 for record in records):
        raise ValueError(f"These maps mix the items of a batch, so no `{name}` fits them. Show one item's at a time.")
    places = [place for place in map(batch_index_of, records) if place is not None]
    fits_the_batch = len(places) == len(records) and max(places) < len(given)
    if len(given) == len(records):
        if fits_the_batch and sorted(set(places)) == list(range(len(places))) != places:
            raise ValueError(
                f"The batch's items were reordered, so `{name}` could be in either order. Show each alone."
            )
        return given
    if fits_the_batch:
        return [given[place] for place in places]
    if len(given) == 1 and len(places) == len(records) and len(set(places)) == 1:
        return given * len(records)
    one_each = "one for each" + ": [inputs.tokens(n) for n in range(len(inputs.input_ids))]" * (name == "tokens")
    fewer = "one item's, or reduce with keepdim=True: fewer than four axes are the last of [B, H, Q, K]"
    if_cross = f" For cross-attention, {_BOTH_AXES}." if name == "tokens" else ""
    raise ValueError(
        f"`{name}` is for {len(given)} {'item' if len(given) == 1 else 'items'}, and the batch has {len(records)}. "
        f"Pass {one_each if len(given) < len(records) else fewer}.{if_cross}"
    )


def _item(layers: dict[int, Tensor], record: Origin | None, given: _Given) -> Item:
    _, queries, width = next(iter(layers.values())).shape
    row_tokens, key_tokens, are_two_texts, mask, pictures = given
    rows, keys = _lines(record, queries, width)
    is_cross = record and record.is_cross
    is_one_sequence = not are_two_texts and (rows.length == keys.length if is_cross is None else not is_cross)
    if pictures and pictures[0].is_alone and key_tokens is None:
        row_tokens = key_tokens = names_of_a_tower_s_tokens(pictures[0], keys.length or width)
    if not are_two_texts and key_tokens is not None and UNKNOWN in (*rows.positions, *keys.positions):
        raise ValueError(
            "This map does not know which token each row and key is, as after a sort or a sum of different slices. "
            f"To label them by their places, {_BOTH_AXES} with one string for each."
        )
    if pictures and key_tokens is not None and keys.length and _is_whole(key_tokens, keys):
        check_tokens(pictures, key_tokens)
    pictures = tuple(each for each in pictures if np.isin(each.positions, keys.positions).any())
    key_axis = labelled(_axis(key_tokens, keys, "keys"), pictures)
    fits_the_rows = is_one_sequence and (_is_whole(key_tokens or (), rows) or queries == width)
    row_axis = key_axis if is_one_sequence and np.array_equal(rows.positions, keys.positions) else None
    row_axis = row_axis or _axis(row_tokens if are_two_texts or fits_the_rows else None, rows, "queries")
    hidden = common_padding((record and record.padding) or ()) or frozenset()
    padding = hidden or _masked(mask, keys)  # a user's mask knows nothing of virtual tokens
    # Unless the record says so, rows are of the keys' text only by the word of whoever gave one text for both.
    are_placed = is_one_sequence and (is_cross is False or key_tokens is not None)
    is_one_sequence &= are_placed or mask is not None or not padding
    text = dict(enumerate(key_tokens)) if key_tokens is not None and _is_whole(key_tokens, keys) else {}
    real_keys = np.sort(keys.positions[~np.isin(keys.positions, [*padding])])
    item = Item(layers, row_axis, key_axis, is_one_sequence, _has_every_key(record, real_keys, hidden), 0, pictures, {})
    item = _without(item, padding)
    text = {position: token for position, token in text.items() if position not in padding}
    return item._replace(targets=targets_in(item.rows.positions, item.keys.positions, text) if are_placed else {})


def _lines(record: Origin | None, queries: int, keys: int) -> tuple[_Line, _Line]:
    if record is None:
        return _Line(np.arange(queries), queries), _Line(np.arange(keys), keys)
    lengths: list[int | None] = [None, None] if record.uncut is None else [each.stop for each in record.uncut]
    if record.uncut is not None and record.is_cross is False:  # keys beyond the last row are no tokens
        lengths = [min(each.stop for each in record.uncut)] * 2
    return _Line(record.rows, lengths[0]), _Line(record.columns, lengths[1])


def _is_whole(tokens: Sequence[Any], line: _Line) -> bool:
    if line.length is None:
        return len(tokens) > line.positions.max() >= 0
    return len(tokens) in (line.length, line.length + 1)  # the last token that is generated is never read


def _axis(tokens: Sequence[Any] | None, line: _Line, name: str) -> Axis:
    positions = line.positions
    if tokens is None:
        return Axis(positions, None)
    pieces = pieces_from_names(tokens)
    is_one_each = len(tokens) == len(positions) and (len(tokens) != line.length or UNKNOWN in positions)
    if _is_whole(tokens, line) and UNKNOWN not in positions and not (is_one_each and line.length):
        return Axis(positions, _pieces_at(pieces, positions.tolist()))
    if is_one_each:
        return Axis(positions, pieces)
    whole = f" of a sequence of {line.length:,}" if line.length not in (None, len(positions)) else ""
    raise ValueError(
        f"`tokens` has {len(tokens):,} for {len(positions):,} {name}{whole}. Give one for each, special tokens and "
        f"padding included, and first any virtual tokens of prompt tuning. For cross-attention, {_BOTH_AXES}."
    )


def _pieces_at(pieces: list[str], positions: list[int]) -> list[str]:
    """An empty piece stands for part of the next one's character, so it needs a mark of its own if that is cut off."""
    following = [*positions[1:], None]
    return [
        " <no token>" if own == NO_TOKEN else pieces[own] or ("" if after == own + 1 else BROKEN)
        for own, after in zip(positions, following)
    ]


def _has_every_key(record: Origin | None, real_keys: np.ndarray, padding: frozenset[int]) -> bool:
    """Whether a row here is the whole row that the layer made, so that what it lacks of 1 went to the sink."""
    if record is None or record.uncut is None or UNKNOWN in real_keys:
        return False
    whole, tokens = record.uncut[1], real_keys[real_keys >= 0]
    is_each_once = len(np.unique(tokens)) == len(tokens)
    return is_each_once and len(real_keys) == len(whole) - sum(each in whole for each in padding)


def _masked(mask: np.ndarray | None, keys: _Line) -> frozenset[int]:
    if mask is None:
        return frozenset()
    if keys.length is not None and len(mask) > keys.length + 1:  # a shorter one is a prompt's, before generated tokens
        raise ValueError(f"`attention_mask` covers {len(mask):,} tokens, and there are {keys.length:,} keys.")
    was_sliced_too = len(mask) == len(keys.positions) != keys.length
    return frozenset((keys.positions[~mask] if was_sliced_too else np.flatnonzero(~mask)).tolist()) - {UNKNOWN}


def _without(item: Item, padding: frozenset[int]) -> Item:
    rows, keys = (np.flatnonzero(~np.isin(axis.positions, [*padding])) for axis in (item.rows, item.keys))
    rows = rows if item.is_one_sequence else np.arange(len(item.rows.positions))
    left_out = len(item.keys.positions) - len(keys)
    if not left_out and len(rows) == len(item.rows.positions):
        return item
    if not len(rows) or not len(keys):
        raise ValueError("An item of this batch is all padding here. Leave it out.")
    some_rows, some_keys = (selector(simplify(each)) for each in (rows, keys))
    layers = {key: layer[:, some_rows][:, :, some_keys] for key, layer in item.layers.items()}
    return item._replace(layers=layers, rows=item.rows.taking(rows), keys=item.keys.taking(keys), padding=left_out)
