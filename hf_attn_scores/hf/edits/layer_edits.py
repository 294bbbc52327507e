"""Turns the edits that are attached to a layer into the tensors for its present call."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...attention.inputs import joined_edits
from ...engines.selection import check_heads
from ...modules.checkpoints import Scope, enclosing_checkpoints
from ...modules.hosts import Shape
from ...small_caches import remember
from ...spec import Edits
from ..layer_state import Share, state_of
from ..placement import offsets_of
from ..stacks import Role
from .places import CallLocation, CallLocator
from .positions import Bias, Positions

_is_unedited = contextvars.ContextVar("is_unedited", default=False)


@contextlib.contextmanager
def unedited() -> Iterator[None]:
    """Leaves this thread's calls out of every edit, for a pass that measures the model on a text of its own."""
    token = _is_unedited.set(True)
    try:
        yield
    finally:
        _is_unedited.reset(token)


def is_unedited() -> bool:
    return _is_unedited.get()


class Edit:
    """What one block of `edit` asks of all its layers."""

    def __init__(self, keys: Positions, queries: Positions, bias: Bias, thread: int | None = None) -> None:
        self.keys, self.queries, self.bias = keys, queries, bias
        self.thread = thread  # the thread whose calls are edited, or None for all
        self.names_keys = not keys.is_all or bias.is_for_each_key
        self.locator = CallLocator(not queries.is_all, self.names_keys, keys.counts_back or queries.counts_back)
        self.remembered: dict[Hashable, Edits | None] = {}  # so that the layers of a pass share tensors, and a plan


class LayerEdit(NamedTuple):
    edit: Edit
    role: Role
    heads: tuple[int, ...] | None
    scope: Scope


@torch.compiler.disable(reason="hf_attn_scores.edit needs a break in the graph. Compile without fullgraph=True.")
def edits_of(module: nn.Module, shape: Shape, device: torch.device, mask: Tensor | None) -> Edits | None:
    """All the edits of this call, or None if none reaches its queries and keys."""
    batch, heads, queries, keys = shape
    if is_unedited():
        return None
    checkpoints, here = enclosing_checkpoints(), (None, threading.get_ident())
    own: list[LayerEdit] = [each for each in state_of(module).edits if each.edit.thread in here]
    if not (attached := [each for each in own if each.scope.covers(checkpoints, each.edit.bias.version)]):
        return None
    offsets = offsets_of(module, attached[0].role == "cross", mask, queries, keys)
    located = tuple((each, each.edit.locator.locate(module, each.role, offsets)) for each in attached)
    if not all(each.edit.bias.is_constant for each in attached):
        return _joined(located, batch, heads, device)
    remembered, key = attached[-1].edit.remembered, (located, batch, heads, device, torch.is_inference_mode_enabled())
    try:
        return remembered[key]
    except KeyError:
        return remember(remembered, key, _joined(located, batch, heads, device))


def _joined(
    located: Iterable[tuple[LayerEdit, CallLocation]], batch: int, heads: int, device: torch.device
) -> Edits | None:
    parts = [part for each in located if (part := _tensors_of(*each, batch, heads, device)) is not None]
    return joined_edits(parts) if parts else None


def _tensors_of(layer: LayerEdit, location: CallLocation, batch: int, heads: int, device: torch.device) -> Edits | None:
    edit = layer.edit

    def for_batch(name: str, values: Tensor) -> Tensor:
        if location.share is not None and len(values) > 1:
            values = _for_replica(name, values, location.share, location.prompts or batch)
        if len(values) in (1, batch):
            return values
        if len(values) != location.prompts or batch % len(values):
            raise ValueError(f"`{name}` is for {len(values)} sequences, but the input has {location.prompts or batch}.")
        return values.repeat_interleave(batch // len(values), 0)

    rows = for_batch("queries", edit.queries.within(location.queries))[:, None, :, None]
    keys = for_batch("keys", edit.keys.within(location.keys))
    bias = for_batch("bias", edit.bias.within(location.keys, device))
    if layer.heads is not None:
        check_heads(layer.heads, heads)
        rows = rows & torch.tensor([head in layer.heads for head in range(heads)], device="cpu").view(-1, 1, 1)
    if not (bias.requires_grad or (rows.any() and keys.any())):
        return None
    return Edits(rows.to(device), torch.where(keys.to(device), bias, 0)[:, None, None])


def _for_replica(name: str, values: Tensor, share: Share, sequences: int) -> Tensor:
    """Cuts `values` as DataParallel cut the batch. Raises unless this replica's part has its batch size."""
    parts = values.chunk(share.devices)
    if len(parts) != share.replicas or len(parts[share.number]) != sequences:
        raise ValueError(
            f"`{name}` is for {len(values)} sequences, which is not the batch that nn.DataParallel divided among "
            f"{share.replicas} replicas. Give a row for each sequence of the whole batch."
        )
    return parts[share.number]
