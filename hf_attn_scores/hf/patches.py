"""All that importing the package changes in Transformers, so that it accepts "flash_scores", and in DataParallel."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..maps.tensor import AttentionMap
from ..transforms import is_building_a_graph
from . import compat, data_parallel, growing_cache, model_files, origins, own_code, whisper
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
    own_code.register()
    AttentionInterface.register(compat.NAME, flash_scores_attention)
    AttentionMaskInterface.register(compat.NAME, _start_pass)


def _start_pass(**arguments: Any) -> Tensor | None:
    """Builds a pass's mask. That is also the moment to notice layers that have been replaced since the last pass."""
    if not is_building_a_graph() and arguments["q_length"] > 1:
        own_code.survey_if_changed(arguments.get("config"))
    return build_mask(**arguments)


def implementation_for(model: PreTrainedModel, requested: str) -> str:
    """What `model` runs when it is given our name. This also readies what that kind of model needs."""
    chosen = model_files.implementation_for(model, requested)
    origins.note_model(model)
    own_code.survey(model, chosen)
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
