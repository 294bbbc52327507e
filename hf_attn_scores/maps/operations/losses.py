"""torch's losses and distances."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..expression.operators import LOSSES
from ..reading.lazy import NeedsDenseError
from ..tensor import AttentionMap, unwrap, wrap
from . import elementwise
from .merged import alike
from .operands import widened
from .rules import Function, composes

_signature = functools.cache(inspect.signature)


def _options(function: Function, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Names every argument of a loss, and leaves out the deprecated ones."""
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    options = dict(bound.arguments)
    deprecated = [options.pop(name, None) for name in ("size_average", "reduce")]
    if deprecated != [None, None] or options["reduction"] not in ("none", "sum", "mean", "batchmean"):
        raise NeedsDenseError
    return options


def _reduced(cells: Tensor, reduction: str, count: Any) -> Tensor:
    if reduction == "none":
        return cells
    total = widened(cells, cells.dtype).sum()  # the sum of so many cells may not fit half precision
    return (total if reduction == "sum" else total / count).to(cells.dtype)


@composes(*LOSSES.values())
def _of_each_cell(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    options = _options(function, args, kwargs)
    reduction, batch = options.pop("reduction"), options.get("input", torch.empty(0)).shape[:1]
    is_weighted_mean = function in (F.mse_loss, F.l1_loss, F.huber_loss) and options.get("weight") is not None
    shapes = {each.shape for name, each in options.items() if isinstance(each, Tensor) and "weight" not in name}
    if is_weighted_mean or (reduction == "batchmean" and function is not F.kl_div):
        raise NeedsDenseError
    if len(shapes) > 1 and function.__name__.startswith(("binary", "soft_margin", "margin")):  # these do not broadcast
        raise NeedsDenseError
    values, shape = alike(list(options.values()))
    operands = {name: unwrap(each) if isinstance(each, AttentionMap) else each for name, each in zip(options, values)}
    if not any(isinstance(each, AttentionMap) for each in values):
        raise NeedsDenseError
    cells = wrap(elementwise.apply(function, **operands, reduction="none"))
    if reduction == "none" and shape is not None:
        return cells.reshape(shape)
    return _reduced(cells, reduction, (batch[0] if batch else 1) if reduction == "batchmean" else cells.numel())


@composes(F.cross_entropy, F.nll_loss)
def _over_classes(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    options = _options(function, args, kwargs)
    scores, target, reduction = options["input"], options["target"], options["reduction"]
    if options["weight"] is not None or options.get("label_smoothing") or reduction == "batchmean" or scores.dim() < 2:
        raise NeedsDenseError
    rest = (scores.shape[0], *scores.shape[2:])
    is_soft = function is F.cross_entropy and target.shape == scores.shape and target.is_floating_point()
    if not is_soft and (target.shape, target.dtype) != (rest, torch.int64):
        raise NeedsDenseError
    if is_soft:
        return _reduced(-(scores.log_softmax(1) * target).sum(1), reduction, scores.numel() // scores.shape[1])
    is_ignored = target == options["ignore_index"]
    if isinstance(target, AttentionMap) or (target.masked_fill(is_ignored, 0) < 0).any():
        raise NeedsDenseError
    index = list(torch.meshgrid(*(torch.arange(size, device=target.device) for size in rest), indexing="ij"))
    index.insert(1, target.masked_fill(is_ignored, 0))
    losses = (scores.logsumexp(1) if function is F.cross_entropy else 0) - scores[tuple(index)]
    return _reduced(losses.masked_fill(is_ignored, 0), reduction, (~is_ignored).sum())


@composes(torch.cosine_similarity)
def _cosine_similarity(function: Function, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    if x1.dim() != x2.dim() or x1.shape[dim] != x2.shape[dim]:
        raise NeedsDenseError
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    x1, x2 = (widened(each, dtype) for each in (x1, x2))
    first, second = (each / each.norm(2, dim, keepdim=True).clamp_min(eps) for each in (x1, x2))
    return (first * second).sum(dim).to(dtype)


@composes("dist")
def _distance(function: Function, a: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return (a - other).norm(p)
