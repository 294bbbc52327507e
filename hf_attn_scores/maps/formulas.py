"""Each readout's textbook formula, beside the kernel that computes the same from the factors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import reference
from ..backends.interface import Backend
from .cells import Cells
from .factors import Factors, Piece, join_planes
from .streaming import Kernel, Readout, Results, multiplied

_FEW_ROWS = 12  # with so few, a block is small and the kernels' lanes would be mostly empty
_MAX_FUSED_TOP_K = 32  # an insertion costs k steps, so torch's partial sort wins beyond this
_MAX_FUSED_SPANS = 8192  # bounds each thread's scratch memory to 12 MiB
_MAX_FUSED_WEIGHTS = 2  # each costs a column pass


def of_rows(function: Callable[[Tensor], Any], **kernels: Any) -> Readout:
    def formula(block: Tensor, _: None) -> Results:
        result = function(block)
        return tuple(result) if isinstance(result, tuple) else (result,)

    return Readout(formula, **kernels)


def _fused(call: Callable[[Backend, Piece], Results]) -> Kernel:
    def kernel(factors: Factors, cells: Cells, _: Tensor | None) -> Results | None:
        if len(cells.rows) <= _FEW_ROWS:
            return None
        return tuple(map(join_planes, zip(*(call(piece.backend, piece) for piece in factors.pieces(cells)))))

    return kernel


def _from_moments(statistic: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Kernel:
    """`statistic` gets each row's sum, and the mean and variance of ln p with p as weights."""

    def kernel(factors: Factors, cells: Cells, _: Tensor | None) -> Results:
        results = []
        for moments, normalizer in factors.row_moments(cells):
            peak, total, mean, variance = moments.split(1, dim=-1)
            log_peak = normalizer.log_probability(peak).clamp(min=-1e4)
            results.append(statistic(total * log_peak.exp(), mean + log_peak, variance.clamp(min=0)))
        return (join_planes(results),)

    return kernel


def _log(p: Tensor) -> Tensor:
    return p.masked_fill(p == 0, 1).log()  # 0 ln 0 is 0, and so is its gradient


def _entropy(p: Tensor) -> Tensor:
    return 0 - (p * _log(p)).sum(-1, keepdim=True)


def _varentropy(p: Tensor) -> Tensor:
    return (p * (_log(p) + _entropy(p)) ** 2).sum(-1, keepdim=True)


def _peak_logit(factors: Factors, cells: Cells, _: Tensor | None) -> Results:
    return (join_planes([moments[..., :1].clone() for moments, _ in factors.row_moments(cells)]),)


def _columns(take_max: bool) -> Kernel:
    return _fused(lambda backend, piece: (backend.columns(piece.logits, piece.normalizer, None, take_max).mT,))


def _weighted_columns(factors: Factors, cells: Cells, weights: Tensor | None) -> Results | None:
    assert weights is not None
    if not 0 < weights.shape[2] <= _MAX_FUSED_WEIGHTS or len(cells.rows) <= _FEW_ROWS:
        return None
    results, done = [], 0
    for piece in factors.pieces(cells):
        batch, heads, _, _ = piece.logits.shape
        own = weights[done : done + batch * heads].unflatten(0, (batch, heads)).to(piece.normalizer.lse.dtype)
        sums = [piece.backend.columns(piece.logits, piece.normalizer, each, False) for each in own.split(1, dim=-1)]
        results.append(torch.cat(sums, dim=2).mT)
        done += batch * heads
    return (join_planes(results),)


def _row_max(backend: Backend, piece: Piece) -> Results:
    # Not from the moments, whose rounding differs: `a == a.amax()` must hold somewhere.
    whole_row = torch.arange(2, dtype=torch.int32, device=piece.logits.q.device)[None] * piece.logits.shape[3]
    return (backend.spans(piece.logits, piece.normalizer, whole_row, True),)


ENTROPY = of_rows(_entropy, row_kernel=_from_moments(lambda mass, mean, _: 0 - mass * mean))
VARENTROPY = of_rows(
    _varentropy, row_kernel=_from_moments(lambda mass, mean, variance: mass * (variance + (mean * (1 - mass)) ** 2))
)
MAX_LOGIT = of_rows(lambda logits: logits.amax(-1, keepdim=True), row_kernel=_peak_logit)
SUM = of_rows(
    lambda p: p.sum(-1, keepdim=True),
    row_kernel=_from_moments(lambda mass, *_: mass),
    column_kernel=_columns(take_max=False),
    linear=True,
    merge=torch.add,
)
MAX = of_rows(
    lambda p: p.amax(-1, keepdim=True),
    row_kernel=_fused(_row_max),
    column_kernel=_columns(take_max=True),
    merge=torch.maximum,
)
PRODUCT = Readout(multiplied, column_kernel=_weighted_columns, linear=True, merge=torch.add)


def top_k(count: int) -> Readout:
    kernel = _fused(lambda backend, piece: backend.top_k(piece.logits, piece.normalizer, count))
    return of_rows(lambda p: p.topk(count), row_kernel=kernel if 0 < count <= _MAX_FUSED_TOP_K else None)


def over_spans(spans: list[tuple[int, int]], take_max: bool) -> Readout:
    formula = functools.partial(reference.over_spans, spans=spans, take_max=take_max)

    def call(backend: Backend, piece: Piece) -> Results:
        bounds = torch.tensor(spans, dtype=torch.int32, device=piece.logits.q.device)
        return (backend.spans(piece.logits, piece.normalizer, bounds, take_max),)

    return of_rows(
        formula, row_kernel=_fused(call) if 0 < len(spans) <= _MAX_FUSED_SPANS else None, linear=not take_max
    )
