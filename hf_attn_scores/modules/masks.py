"""Turns the masks and biases that a model applies to its scores, in its own order, into what the kernels take."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..maps.expression.cells import COLUMNS, ROWS, Cells, as_array, simplify, take
from ..maps.expression.nodes import Node, View
from ..maps.expression.padding import LOW_BIAS
from ..maps.reading.limits import is_small
from ..spec import BLOCK_CELLS, Edits, Logits, Mask, Rule, compute_dtype
from .plain import plain_values
from .runs import Runs, merged_starts, runs_of

_UNDERFLOW = 104  # a logit this far under its row's largest has no weight in fp32
ABSORBING = -1e30  # any logit that is added to this is lost in rounding
_MOST_LEVELS = 4


class UnusualError(Exception):
    """Says that the kernels cannot give these logits exactly."""


class Step(NamedTuple):
    """One thing that is done to the scores: "add" a node, "fill" where a node is true, "scale", or "raise to"."""

    kind: str
    operand: Node | None = None
    number: float = 1.0  # the factor of what is added, the filling, the scale, or the least value
    where: bool = True  # the value of `operand` at which to fill


def with_masks(logits: Logits, steps: Iterable[Step]) -> Logits:
    """Applies `steps`. A mask hides just those keys that it leaves no weight, so a wholly masked row is not zero."""
    masking = _Masking(logits)
    for step in steps:
        masking.apply(step)
    return masking.finished()


class _Masking:
    """Logits as ``where(is_filled, 0, scores + bias) + level``, where `level` and `is_filled` have the same runs."""

    def __init__(self, logits: Logits) -> None:
        self.logits = logits
        self.starts = torch.zeros((1, 1, 1, 1), dtype=torch.int64, device=logits.q.device)
        self.level, self.is_filled = self.starts.to(compute_dtype(logits.q.dtype)), self.starts.bool()
        self.is_raised = False
        self.dense_filling = -math.inf  # the highest that a mask with too many runs has filled in

    def apply(self, step: Step) -> None:
        logits, number = self.logits, step.number
        if step.operand is not None:
            (self._add if step.kind == "add" else self._fill)(step.operand, step)
        elif step.kind == "scale" and 0 < number < math.inf:
            softcap, bias = logits.softcap and logits.softcap * number, logits.bias
            self.logits = logits._replace(scale=logits.scale * number, softcap=softcap, bias=_times(bias, number))
            self.level, self.dense_filling = self.level * number, self.dense_filling * number
        elif step.kind == "raise to" and number <= torch.finfo(logits.q.dtype).min and logits.mask.allowed is None:
            number = torch.finfo(self.level.dtype).min
            self.level, self.is_raised = self.level.clamp(min=number), True
            self.logits = (
                logits
                if logits.bias is None
                else logits._replace(bias=logits.bias.clamp(min=torch.finfo(logits.bias.dtype).min))
            )
        else:
            raise UnusualError

    def _add(self, operand: Node, step: Step) -> None:
        runs = self._runs(operand)
        if runs and ((values := runs.values * step.number) <= LOW_BIAS).logical_or_(values == 0).all():
            if operand.dtype == torch.float16:  # its lowest number swallows a logit, as fp32's does
                values = values.masked_fill(
                    (values <= torch.finfo(torch.float16).min) & values.isfinite(), torch.finfo(values.dtype).min
                )
            added = self._aligned(runs._replace(values=values))
            self.level = self.level + added
            return
        bias, earlier = _times(self._dense(operand), step.number), self.logits.bias
        assert bias is not None
        if bias.shape[3] == 1 and bias.isfinite().all():  # the same for a whole row, as its maximum is
            return
        bias = bias.to(self.level.dtype) if bias.dtype != self.logits.q.dtype or earlier is not None else bias
        self.logits = self.logits._replace(bias=bias if earlier is None else _combined(torch.add, earlier, bias))

    def _fill(self, operand: Node, step: Step) -> None:
        if runs := self._runs(operand):
            is_filled = self._aligned(runs) == step.where
            self.level, self.is_filled = torch.where(is_filled, step.number, self.level), self.is_filled | is_filled
            return
        allowed, mask = self._dense(operand), self.logits.mask
        allowed = ~allowed if step.where else allowed
        allowed = allowed if mask.allowed is None else _combined(torch.logical_and, mask.allowed, allowed)
        self.logits = self.logits._replace(mask=mask._replace(allowed=allowed))
        self.dense_filling = max(self.dense_filling, step.number)

    def _aligned(self, runs: Runs) -> Tensor:
        """Cuts the runs wherever `runs` begin, and returns their values."""
        starts = merged_starts([self.starts, runs.starts])
        self.level, self.is_filled = (Runs(self.starts, each).at(starts) for each in (self.level, self.is_filled))
        self.starts = starts
        return runs.at(starts)

    def _source(self, node: Node) -> tuple[Node, np.ndarray]:
        """The node that was broadcast to give this one, and its plane for each batch item and head, [B|1, H|1]."""
        planes = np.arange(node.shape[0])
        if isinstance(node, View):
            whole = Cells.all(node.children[0].shape)
            if all(isinstance(own, range) and own == every for own, every in zip(node.cells[1:], whole[1:])):
                planes, node = as_array(node.cells.planes), node.children[0]
        planes = planes.reshape(self.logits.shape[:2])
        planes = planes[:, :1] if (planes == planes[:, :1]).all() else planes
        return node, planes[:1] if (planes == planes[:1]).all() else planes

    def _runs(self, node: Node) -> Runs | None:
        node, planes = self._source(node)
        runs = runs_of(node)
        return runs and Runs(*(_for_all_heads(_by_head(each, planes)) for each in runs))

    def _dense(self, node: Node) -> Tensor:
        """A node's values, which broadcast to [B,H,Q,K], if the model has built them or they are few."""
        node, planes = self._source(node)
        if node.has_product and not is_small(node.shape):
            raise UnusualError
        cells = Cells.all(node.shape)
        for axis in (ROWS, COLUMNS):
            cells = cells if node.varying(cells, axis) else cells.along(axis, range(1))
        if node.children and not is_small(cells.shape) and 1 not in cells.shape[1:]:
            raise UnusualError
        return _by_head(plain_values(node, cells), planes)

    def finished(self) -> Logits:
        logits, keys = self.logits, self.logits.shape[3]
        starts, level, is_filled = torch.broadcast_tensors(self.starts, self.level, self.is_filled)
        ends = F.pad(starts[..., 1:], (0, 1), value=keys).clamp(max=keys)
        level = level.masked_fill(ends <= starts, -math.inf)
        top = level.amax(-1, keepdim=True)
        is_visible = (level == top) & (top > -math.inf)
        gaps = (level - top).masked_fill(is_visible | (level == -math.inf), -math.inf)
        nearest = max(gaps.max().item(), self.dense_filling)
        if not nearest <= ABSORBING and not nearest <= -2 * _reach(logits) - _UNDERFLOW:
            raise UnusualError
        logits = logits._replace(mask=_showing(Runs(starts, is_visible), ends, logits))
        is_shifted = (is_visible & (is_filled | (top != 0))).any(-1, keepdim=True)
        may_hide_rows = self.dense_filling > -math.inf or _hides_finitely(logits.bias)
        if is_shifted.any():
            # Where the lowest number meets a floor, each gets half of the gradient.
            if may_hide_rows or logits.mask.allowed is not None or (self.is_raised and logits.q.requires_grad):
                raise UnusualError
            return _with_shifted_rows(logits, is_shifted, top, is_visible, is_filled)
        if may_hide_rows and _has_hidden_rows(logits):
            raise UnusualError
        if (allowed := logits.mask.allowed) is not None and allowed.shape[1] == allowed.shape[2] == 1:
            return logits._replace(mask=logits.mask._replace(key_valid=allowed, allowed=None))
        return logits


def _times(tensor: Tensor | None, number: float) -> Tensor | None:
    return tensor if tensor is None or number == 1 else tensor * number


def _combined(function: Any, first: Tensor, second: Tensor) -> Tensor:
    shape = np.broadcast_shapes(first.shape, second.shape)
    if math.prod(shape) > max(first.numel(), second.numel()) and not is_small(shape):
        raise UnusualError  # larger than anything that the model has built
    return function(first, second)


def _by_head(values: Tensor, planes: np.ndarray) -> Tensor:
    return values[None] if len(values) == 1 else take(values, 0, simplify(planes.ravel())).unflatten(0, planes.shape)


def _for_all_heads(values: Tensor) -> Tensor:
    return values[:, :1] if values.shape[1] > 1 and (values == values[:, :1]).all() else values


def _reach(logits: Logits) -> float:
    """A bound on the size of any logit."""
    lengths = (torch.linalg.vector_norm(each.detach(), dim=-1).max().item() for each in (logits.q, logits.k))
    bias = 0 if logits.bias is None else logits.bias.detach().abs().max().item()
    return (logits.softcap or abs(logits.scale) * math.prod(lengths)) + bias


def _showing(visible: Runs, ends: Tensor, logits: Logits) -> Mask:
    """The mask of `logits`, with only those runs shown whose values are true."""
    (batch, _, queries, keys), mask, device = logits.shape, logits.mask, ends.device
    start = visible.starts.masked_fill(~visible.values, keys).amin(-1, keepdim=True)
    end = ends.masked_fill(~visible.values, 0).amax(-1, keepdim=True)
    count = ((ends - visible.starts) * visible.values).sum(-1, keepdim=True)
    if start.shape[1] > 1 or (count < end - start).any():
        columns = torch.arange(keys, device=device).view(1, 1, 1, keys)
        if start.numel() * keys <= BLOCK_CELLS:
            allowed = visible.at(columns).expand(-1, -1, -1, keys)
            return mask._replace(allowed=allowed if mask.allowed is None else allowed & mask.allowed)
        if start.shape[1] > 1:
            raise UnusualError
        mask = mask._replace(rule=_rule_of(visible, batch, queries, columns))
    elif (count == keys).all():
        return mask
    elif not start.any() and (end == torch.arange(keys - queries + 1, keys + 1, device=device)[:, None]).all():
        return Mask.banded(queries, keys, True, None, device)._replace(allowed=mask.allowed)
    return mask._replace(start=start.int().expand(-1, -1, queries, -1), end=end.int().expand(-1, -1, queries, -1))


def _rule_of(visible: Runs, batch: int, queries: int, columns: Tensor) -> Rule:
    starts, values = (each[:, 0].expand(batch, queries, -1) for each in visible)

    def is_visible(batches: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        own = batches[..., 0], rows[..., 0]
        return Runs(starts[own], values[own]).at(columns)

    batches, rows = (torch.arange(size, device=columns.device) for size in (batch, queries))
    return Rule(is_visible, batches.view(-1, 1, 1, 1), rows.view(1, 1, -1, 1), columns)


def _hides_finitely(bias: Tensor | None) -> bool:
    """Whether a bias has numbers that a kernel takes for -inf."""
    if bias is None or not bias.detach().amin() <= torch.finfo(bias.dtype).min / 2:
        return False
    return bool((bias.detach() <= torch.finfo(bias.dtype).min / 2).logical_and_(bias > -math.inf).any())


def _has_hidden_rows(logits: Logits) -> bool:
    for _, block in logits.row_blocks():
        seen = block.mask.visible(logits.shape[3], logits.q.device)
        if (bias := block.bias) is not None:
            is_open = bias > torch.finfo(bias.dtype).min / 2
            seen = is_open if seen is None else seen & is_open
        if seen is not None and not seen.any(-1).all():
            return True
    return False


def _with_shifted_rows(logits: Logits, rows: Tensor, top: Tensor, is_visible: Tensor, is_filled: Tensor) -> Logits:
    """Reproduces the rows in which a finite mask covers every key, such as those of left padding."""
    is_flat = rows & (is_filled | ~is_visible).all(-1, keepdim=True)
    is_mixed = (is_filled & is_visible).any(-1, keepdim=True) & (~is_flat if logits.bias is None else rows)
    if logits.bias is not None and logits.bias.requires_grad and (is_filled & is_visible).any():
        raise UnusualError  # a filled cell gives the bias no gradient
    top = top.clamp(min=ABSORBING)
    levels = top[rows].unique()
    if len(levels) > _MOST_LEVELS or (is_mixed & (top > ABSORBING)).any():
        raise UnusualError
    marked = (rows & (top == levels)).expand(-1, -1, logits.shape[2], -1)
    edits = Edits(marked, levels.float().view(1, 1, -1, 1).expand(-1, -1, -1, logits.shape[3]).contiguous())
    return logits._replace(q=logits.q.masked_fill(is_flat, 0), edits=edits)
