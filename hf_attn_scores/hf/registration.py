"""Makes "flash_scores" a name that Transformers accepts, and tells the models that cannot use it."""

from __future__ import annotations

import functools
import sys
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..errors import warn, warn_once
from ..maps.tensor import AttentionMap
from . import compat, intervals, whisper
from .forward import flash_scores_attention
from .mask import build_mask


@functools.cache
def register() -> None:
    intervals.check_known_closures()
    compat.accept_our_name()
    compat.label_compiled_masks()
    compat.intercept_choice(_implementation_for)
    compat.intercept_joining_of_batches(_join_batches)
    AttentionInterface.register(compat.NAME, flash_scores_attention)
    AttentionMaskInterface.register(compat.NAME, build_mask)


def _implementation_for(model: PreTrainedModel) -> str:
    name = type(model).__name__
    classes = [
        base for base in type(model).__mro__ if issubclass(base, PreTrainedModel) and base is not PreTrainedModel
    ]
    files = [sys.modules[base.__module__] for base in classes if base.__module__ in sys.modules]
    if not any(map(compat.file_routes_attention, files)) and any(map(_defines_attention, files)):
        warn(
            f"{name} computes attention in its own code, not through Transformers' AttentionInterface, so it gains "
            "nothing from flash_scores. It runs as eager: its attentions are exact, and take N x N memory."
        )
        return "eager"
    for table in (table for file in files for table in compat.attention_class_tables(file)):
        warn_once(
            f"{table.setdefault(compat.NAME, table['eager']).__name__} computes attention in its own code, not through "
            "AttentionInterface. Those layers gain nothing from flash_scores: they run as eager, in N x N memory."
        )
    if model.config.model_type == "whisper":
        whisper.keep_flash_scores_for_timestamps()
    return compat.NAME


def _join_batches(original: compat.Function, tensor1: Tensor, tensor2: Tensor, padding_index: float = -100) -> Tensor:
    """Trainer pads batches of different lengths along dimension 1 alone, where a map has its heads."""
    if not all(isinstance(each, AttentionMap) and each.dim() == 4 for each in (tensor1, tensor2)):
        return original(tensor1, tensor2, padding_index)
    queries, keys = map(max, tensor1.shape[2:], tensor2.shape[2:])
    padded = (
        F.pad(a, (0, keys - a.shape[3], 0, queries - a.shape[2]), value=padding_index) for a in (tensor1, tensor2)
    )
    return torch.cat(tuple(padded))


def _defines_attention(file: ModuleType) -> bool:
    return any(
        isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__ == file.__name__
        and not issubclass(value, PreTrainedModel)
        and ("Attention" in name or "Attn" in name)
        for name, value in list(vars(file).items())
    )
