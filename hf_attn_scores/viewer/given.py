"""Checks the maps that a user gives `show`, and brings them to one shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..spec import describe
from .planes import record_of
from .tokens import is_list


def layers_of(attentions: Any) -> dict[int, Tensor]:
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
    layer = layer if layer.is_floating_point() else layer.float()
    # A mean over heads has the batch where the heads were.
    if (record := record_of(layer)) is not None:
        items = record.items.reshape(layer.shape[:2])
        if (items == items[:1]).all() and (items != items[:, :1]).any():
            return layer.transpose(0, 1)
    return layer
