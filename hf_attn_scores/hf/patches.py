"""All that importing the package changes in Transformers, so that it accepts "flash_scores", and in DataParallel."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..maps.tensor import AttentionMap
from . import compat, data_parallel, growing_cache, model_files, origins, whisper
from .forward import flash_scores_attention
from .masks import intervals
from .masks.builder import build_mask


@functools.cache
def register() -> None:
    intervals.check_known_closures()
    compat.accept_our_name()
    compat.label_compiled_masks()
    compat.intercept_choice(implementation_for)
    compat.intercept_joining_of_batches(_join_batches)
    growing_cache.register()
    data_parallel.register()
    AttentionInterface.register(compat.NAME, flash_scores_attention)
    AttentionMaskInterface.register(compat.NAME, build_mask)


def implementation_for(model: PreTrainedModel, requested: str) -> str:
    """What `model` runs when it is given our name. This also readies what that kind of model needs."""
    chosen = model_files.implementation_for(model, requested)
    origins.note_model(model)
    if chosen == compat.NAME and model.config.model_type == "whisper":
        whisper.keep_flash_scores_for_timestamps()
    return chosen


def _join_batches(original: compat.Function, tensor1: Tensor, tensor2: Tensor, padding_index: float = -100) -> Tensor:
    """Joins the maps of two batches for Trainer, which pads only along dimension 1, where a map has its heads."""
    maps = tensor1, tensor2
    if not all(isinstance(each, AttentionMap) and each.dim() == 4 for each in maps):
        return original(tensor1, tensor2, padding_index)
    queries, keys = map(max, tensor1.shape[2:], tensor2.shape[2:])
    return torch.cat([F.pad(a, (0, keys - a.shape[3], 0, queries - a.shape[2]), value=padding_index) for a in maps])
