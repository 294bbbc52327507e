"""Eager attention, watched and masked from outside. Nothing here comes from hf_attn_scores.

A cache may drop, reorder or append columns, so a column's token is found by the value of its key.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from transformers import AttentionInterface

from .written_out import WrittenOut

NO_TOKEN = -1


class Call(NamedTuple):
    path: str
    keys: torch.Tensor  # [K, everything else]
    positions: torch.Tensor  # [K], of each column's token
    mask: torch.Tensor | None
    weights: torch.Tensor

    @property
    def rows(self):
        return self.weights.shape[-2]

    @property
    def columns(self):
        return len(self.keys)


class Hiding(NamedTuple):
    """Which tokens the modules at `paths` may not see, from which row on."""

    paths: list
    positions: list
    first_row: int = 0


def _positions(keys, rows, earlier, is_cross):
    if rows > 1 or not earlier:  # a whole sequence, whose tokens come before any other keys
        positions = torch.arange(len(keys))
        return positions if is_cross else positions.where(positions < rows, NO_TOKEN)
    known = torch.cat([call.keys for call in earlier])
    distances, nearest = torch.cdist(keys, known, p=torch.inf).min(1)
    is_old = distances <= 1e-4 * keys.abs().max()
    positions = torch.cat([call.positions for call in earlier])[nearest].where(is_old, NO_TOKEN)
    if not is_old.all():
        positions[is_old.int().argmin()] = positions.max() + 1
    return positions


def _hidden(mask, hiding, positions, rows):
    row_positions = torch.arange(rows) if rows > 1 else positions.max()[None]
    cells = (row_positions >= hiding.first_row)[:, None] & torch.isin(positions, torch.tensor(hiding.positions))
    return (torch.zeros(1, 1, 1, 1) if mask is None else mask.float()).where(~cells, torch.finfo().min)


def empty_rows(mask):
    """[B, 1 or H, Q], where an additive mask leaves no key."""
    return mask.amax(-1) < torch.finfo().min / 2


def _mask_as_sdpa_reads_it(mask, module, rows, columns, options):
    is_causal = options.get("is_causal", getattr(module, "is_causal", False))
    if mask is None and is_causal and rows > 1:
        mask = torch.ones(1, 1, rows, columns, dtype=torch.bool).tril()
    return torch.where(mask, 0, torch.finfo().min) if mask is not None and mask.dtype == torch.bool else mask


@contextlib.contextmanager
def watching(model, as_sdpa=False, hiding=None, cross=()):
    """Yields a list that fills with the attention calls of `model`, which runs eager.

    `as_sdpa` obeys boolean masks and `is_causal`, and zeroes fully masked rows. The modules at the paths `cross` take
    their keys from another sequence.
    """
    paths, calls = {module: path for path, module in model.named_modules()}, []

    def located(path, keys, rows):
        keys = keys.detach().reshape(len(keys), -1)
        earlier = [call for call in calls if call.path == path and call.keys.shape[1] == keys.shape[1]]
        return keys, _positions(keys, rows, earlier, path in cross)

    def attend_in_own_code(module, keys, logits, softmax):
        path, rows = next(path for path, each in model.named_modules() if each is module), logits.shape[-2]
        keys, positions = located(path, keys, rows)
        if hiding and path in hiding.paths:
            logits = logits.masked_fill(_hidden(None, hiding, positions, rows)[0, 0] < 0, -torch.inf)
        calls.append(Call(path, keys, positions, None, (weights := softmax(logits))))
        return weights

    own_code = WrittenOut(attend_in_own_code)

    def get_interface(_, name, eager):
        assert name == "eager"

        def attend(module, query, key, value, attention_mask=None, *args, **options):
            path, rows, mask = paths[module], query.shape[-2], attention_mask
            keys, positions = located(path, key.movedim(-2, 0), rows)
            if as_sdpa:
                mask = _mask_as_sdpa_reads_it(mask, module, rows, len(keys), options)
            if is_hiding := hiding and path in hiding.paths:
                mask = _hidden(mask, hiding, positions, rows)
            with mock.patch.object(own_code, "is_paused", True):
                output, weights = eager(module, query, key, value, mask, *args, **options)
            if is_hiding or (as_sdpa and mask is not None):  # the first token of a chunk sees only itself
                is_live = ~empty_rows(mask)[..., None]
                output, weights = output * is_live.transpose(1, 2), weights * is_live
            calls.append(Call(path, keys, positions, mask, weights))
            return output, weights

        return attend

    with mock.patch.object(AttentionInterface, "get_interface", get_interface), own_code:
        yield calls


def call_behind(entry, calls):
    """The call that made an entry of a model's attentions, or None if a layer's own code did."""
    memory = entry.untyped_storage().data_ptr()
    return next((call for call in calls if call.weights.untyped_storage().data_ptr() == memory), None)
