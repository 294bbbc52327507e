"""Turns the arguments that a layer passes to its attention function into the logits that they define."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention.inputs import with_dense_mask
from ..errors import warn_once
from ..spec import ALL, Logits, Mask, Rule, check_broadcasts, shape_of
from .masks.compact import CompactMask, unpack
from .masks.intervals import with_rule

KEYWORDS_WITH_TENSORS = frozenset({"block_indices", "position_bias", "cu_seq_lens_q", "indices", "s_aux", "sinks"})


def logits_of(
    module: nn.Module, q: Tensor, k: Tensor, mask: Tensor | None, scaling: float | None, keywords: dict[str, Any]
) -> Logits:
    if keywords.get("block_indices") is not None:
        raise NotImplementedError(
            f"{type(module).__name__} passes `block_indices`, a block-sparse pattern that flash_scores cannot apply "
            'exactly. Load this model with attn_implementation="eager" or "sdpa".'
        )
    scale = q.shape[3] ** -0.5 if scaling is None else float(scaling)
    logits = Logits(q, k, scale, keywords.get("softcap") or None)
    if keywords.get("position_bias") is not None:
        logits = with_dense_mask(logits, "position_bias", keywords["position_bias"])
    logits = _masked(logits, mask, is_causal(module, keywords))
    if not torch.compiler.is_compiling():
        _warn_if_eager_differs(module, mask, logits)
    if keywords.get("cu_seq_lens_q") is not None and q.shape[0] == 1 and q.shape[2] == k.shape[2]:
        logits = logits._replace(mask=_within_sequences(logits.mask, keywords["cu_seq_lens_q"], q))
    # A model that has built a dense mask has put its indices into it.
    if keywords.get("indices") is not None and (mask is None or isinstance(mask, CompactMask)):
        logits = logits._replace(mask=with_rule(logits.mask, _only_chosen_keys(keywords["indices"], logits)))
    return logits


def is_causal(module: nn.Module, keywords: dict[str, Any]) -> bool:
    stated = keywords.get("is_causal")
    # Kosmos-2 gives its causal layers a mask. Older releases mark its image projection causal too, by mistake.
    is_marked = getattr(module, "is_causal", False) and _model_type(module) != "kosmos_2_text_model"
    return bool(is_marked if stated is None else stated)


def _warn_if_eager_differs(module: nn.Module, mask: Tensor | None, logits: Logits) -> None:
    """Warns where eager lets a token see the future, since flash_scores does as SDPA does there."""
    if mask is None and logits.mask.start is not None:
        cause = "is causal but was given no mask, so eager lets it see the future. Pass attention_mask to compare"
    elif logits.mask.key_valid is not None and _model_type(module) == "recurrent_gemma":
        cause = "follows a convolution that carries left padding, which under eager sees the future, into real tokens"
    else:
        return
    warn_once(f"flash_scores agrees with SDPA here, not with eager: {type(module).__name__} {cause}.", UserWarning)


def _model_type(module: nn.Module) -> str:
    return getattr(getattr(module, "config", None), "model_type", "")


def _masked(logits: Logits, mask: Tensor | None, causal: bool) -> Logits:
    shape, device = shape_of(logits), logits.q.device
    if mask is None:
        return logits._replace(mask=Mask.banded(shape[2], shape[3], causal, None, device))
    if mask.dim() == 4 and mask.shape[3] > shape[3]:
        mask = mask[:, :, :, : shape[3]]
    if isinstance(mask, CompactMask):
        mask = mask if mask.device == device else mask.to(device)
        check_broadcasts("attention_mask", mask, shape, device)
        unpacked = unpack(mask) if mask.shape[3] == shape[3] else mask + 0  # type: ignore[arg-type]
        if isinstance(unpacked, Mask):
            return logits._replace(mask=unpacked)
        mask = unpacked
    if mask.dtype != torch.bool and not mask.is_floating_point():
        mask = mask.float()  # eager adds whatever it is given
    return with_dense_mask(logits, "attention_mask", mask)


def _within_sequences(mask: Mask, boundaries: Tensor, q: Tensor) -> Mask:
    """Keeps each query within its packed sequence. `boundaries` holds where each starts, then where the last ends."""
    length = q.shape[2]
    edges = F.pad(boundaries.flatten().to(q.device, torch.int32), (0, 1), value=length)
    position = torch.arange(length, dtype=torch.int32, device=q.device).view(1, 1, length, 1)
    sequence = torch.searchsorted(edges, position, right=True)
    return mask.narrowed(edges[sequence - 1], edges[sequence])


def _only_chosen_keys(indices: Tensor, logits: Logits) -> Rule:
    """The rule that each query sees only the keys in `indices` [B,Q,n]. One that is out of range stands for none."""
    batch, _, queries, keys = shape_of(logits)
    if indices.shape[:-1] != (batch, queries):
        raise NotImplementedError(
            f"This model passes `indices` of shape {list(indices.shape)}, and flash_scores can apply only "
            f'[{batch}, {queries}, n]. Load it with attn_implementation="eager" or "sdpa".'
        )
    chosen = indices.masked_fill((indices < 0) | (indices >= keys), keys)

    def is_chosen(batches: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        own = chosen[batches[..., 0], rows[..., 0]].long()
        seen = own.new_zeros((*own.shape[:3], keys + 1), dtype=torch.bool).scatter_(3, own, True)
        return seen[ALL, ALL, ALL, columns.flatten()]

    batches, rows, columns = (torch.arange(size, device=indices.device) for size in (batch, queries, keys))
    return Rule(is_chosen, batches.view(-1, 1, 1, 1), rows.view(1, 1, -1, 1), columns.view(1, 1, 1, -1))


def sinks_of(logits: Logits, keywords: dict[str, Any]) -> Tensor | None:
    """One logit for each head (`s_aux`) or for each head and token (`sinks`), in a shape that fits [B,H,Q,1]."""
    name = "sinks" if keywords.get("s_aux") is None else "s_aux"
    sinks = keywords.get(name)
    if sinks is None:
        return None
    if hasattr(sinks, "to_local"):  # under tensor parallelism: this process's own heads
        sinks = sinks.to_local()
    sinks = sinks.reshape(1, -1, 1, 1) if name == "s_aux" or sinks.dim() == 1 else sinks
    check_broadcasts(name, sinks, (*shape_of(logits)[:3], 1), logits.q.device)
    return sinks


def weights_leave_out_sinks(module: nn.Module) -> bool:
    """Whether the sinks shrink the output while the weights that the layer returns still sum to 1, as in Granite."""
    return _model_type(module).startswith("granite")
