"""Each readout's textbook formula, beside the kernel that computes the same from the factors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import reference
from ..backends.interface import Backend
from ..spec import Normalizer
from .cells import COLUMNS, Cells
from .factors import FEW_ROWS, Factors, Piece, join_planes
from .kernel_gradients import depends_only_on_factors, differentiable_statistic, differentiable_sums
from .streaming import Kernel, Readout, Results, multiplied

_MAX_FUSED_TOP_K = 32  # an insertion costs k steps, so torch's partial sort wins beyond this
_MAX_FUSED_SPANS = 8192  # bounds each thread's scratch memory to 12 MiB
_MAX_DIFFERENTIATED_SPANS = 128  # each is a column of the values
_MAX_FUSED_WEIGHTS = 2  # each costs a column pass


def of_rows(function: Callable[[Tensor], Any], **kernels: Any) -> Readout:
    def formula(block: Tensor, _: None) -> Results:
        result = function(block)
        return tuple(result) if isinstance(result, tuple) else (result,)

    return Readout(formula, **kernels)


def _fused(call: Callable[[Backend, Piece], Results]) -> Kernel:
    def kernel(factors: Factors, cells: Cells, _: Tensor | None) -> Results | None:
        if len(cells.rows) <= FEW_ROWS:
            return None
        return tuple(map(join_planes, zip(*(call(piece.backend, piece) for piece in factors.pieces(cells)))))

    return kernel


def _is_whole_softmax(factors: Factors, cells: Cells) -> bool:
    return (
        factors.is_whole_softmax and isinstance(cells.columns, range) and len(cells.columns) == factors.shape[COLUMNS]
    )


def _with_gradient(call: Callable[[Backend, Piece], Results], slopes: Callable[[Piece, Tensor], Any]) -> Kernel:
    """A differentiable kernel for the sums that `call` takes. `slopes` gives their `Slopes`."""

    def kernel(factors: Factors, cells: Cells, _: Tensor | None) -> Results | None:
        logits = factors.logits
        # A GPU's kernels take values only in the dtype of the keys, which would round the gradient.
        if not (logits.q.is_cpu or logits.q.dtype == torch.float32) or not depends_only_on_factors(logits):
            return None
        if len(cells.rows) <= FEW_ROWS or logits.q.shape[3] == 0:
            return None
        results = []
        for piece in factors.pieces(cells):
            with torch.no_grad():
                (values,) = call(piece.backend, piece)
            how = functools.partial(slopes, piece), _is_whole_softmax(factors, cells)
            results.append(differentiable_sums(piece.backend, piece.logits, piece.normalizer, values, *how))
        return (join_planes(results),)

    return kernel


class _Rows(NamedTuple):
    """Each row's sum, entropy and varentropy, [B,H,Q,1]."""

    mass: Tensor
    entropy: Tensor
    varentropy: Tensor

    @staticmethod
    def of(moments: Tensor, normalizer: Normalizer) -> _Rows:
        peak, total, mean, variance = moments.split(1, dim=-1)
        log_peak = normalizer.log_probability(peak).clamp(min=-1e4)
        mass, mean = total * log_peak.exp(), mean + log_peak  # the mean of ln p, with p as weights
        return _Rows(mass, 0 - mass * mean, mass * (variance.clamp(min=0) + (mean * (1 - mass)) ** 2))

    @property
    def drift(self) -> Tensor:
        """The sum of p t, where t = ln p + entropy. It is 0 in a row that sums to 1."""
        return self.entropy * (self.mass - 1)

    def slope(self, name: str) -> tuple[Any, Any, Any]:
        """a, b and c, where a statistic's derivative with respect to p is ``a + b t + c t^2``."""
        if name == "varentropy":
            return 2 * self.drift * (self.entropy - 1), 2 - 2 * self.drift, 1
        return (self.entropy - 1, -1, 0) if name == "entropy" else (1, 0, 0)


def _from_moments(name: str) -> dict[str, Kernel]:
    """The kernels for one of the statistics in `_Rows`, without a gradient and with one."""

    def values(factors: Factors, cells: Cells, _: Tensor | None) -> Results:
        return (join_planes([getattr(_Rows.of(*each), name) for each in factors.row_moments(cells)]),)

    def with_gradient(factors: Factors, cells: Cells, _: Tensor | None) -> Results | None:
        pieces = list(factors.pieces(cells))
        kernel = getattr(pieces[0].backend, "statistic_gradients", None)
        if kernel is None or not depends_only_on_factors(factors.logits):
            return None
        with torch.no_grad():
            figures = [_Rows.of(*each) for each in factors.row_moments(cells)]
        results = []
        for piece, rows in zip(pieces, figures):
            a, b, c = (torch.zeros_like(rows.mass) + term for term in rows.slope(name))
            lse_slope = -(a * rows.mass + b * rows.drift + c * rows.varentropy)
            # The logsumexp's slope in each logit is p, so the same pass can carry its gradient, and spare another.
            if _is_whole_softmax(factors, cells):
                a, lse_slope = a + lse_slope, torch.zeros_like(a)
            parts = getattr(rows, name), torch.cat([a, rows.entropy, b, c], dim=-1), lse_slope
            results.append(differentiable_statistic(kernel, piece.logits, piece.normalizer, *parts))
        return (join_planes(results),)

    return {"row_kernel": values, "differentiable_row_kernel": with_gradient}


def _log(p: Tensor) -> Tensor:
    return p.masked_fill(p == 0, 1).log()  # 0 ln 0 is 0, and so is its gradient


def _entropy(p: Tensor) -> Tensor:
    return 0 - (p * _log(p)).sum(-1, keepdim=True)


def _varentropy(p: Tensor) -> Tensor:
    return (p * (_log(p) + _entropy(p)) ** 2).sum(-1, keepdim=True)


def _peak_logit(factors: Factors, cells: Cells, _: Tensor | None) -> Results:
    return (join_planes([moments[..., :1].clone() for moments, _ in factors.row_moments(cells)]),)


def _columns(take_max: bool) -> Callable[[Backend, Piece], Results]:
    return lambda backend, piece: (backend.columns(piece.logits, piece.normalizer, None, take_max).mT,)


def _weighted_columns(factors: Factors, cells: Cells, weights: Tensor | None) -> Results | None:
    assert weights is not None
    if not 0 < weights.shape[2] <= _MAX_FUSED_WEIGHTS or len(cells.rows) <= FEW_ROWS:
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


ENTROPY = of_rows(_entropy, **_from_moments("entropy"), merge=torch.add)
VARENTROPY = of_rows(_varentropy, **_from_moments("varentropy"), fewest_columns=1)
MAX_LOGIT = of_rows(lambda logits: logits.amax(-1, keepdim=True), row_kernel=_peak_logit, merge=torch.maximum)
SUM = of_rows(
    lambda p: p.sum(-1, keepdim=True),
    **_from_moments("mass"),
    column_kernel=_fused(_columns(take_max=False)),
    differentiable_column_kernel=_with_gradient(
        _columns(take_max=False), lambda piece, grad: (torch.ones_like(piece.normalizer.lse), grad)
    ),
    linear=True,
    merge=torch.add,
)
MAX = of_rows(
    lambda p: p.amax(-1, keepdim=True),
    row_kernel=_fused(_row_max),
    column_kernel=_fused(_columns(take_max=True)),
    merge=torch.maximum,
    picks_cells=True,
)
PRODUCT = Readout(multiplied, column_kernel=_weighted_columns, linear=True, merge=torch.add)


def top_k(count: int) -> Readout:
    kernel = _fused(lambda backend, piece: backend.top_k(piece.logits, piece.normalizer, count))
    fused = kernel if 0 < count <= _MAX_FUSED_TOP_K else None
    return of_rows(lambda p: p.topk(count), row_kernel=fused, fewest_columns=count, picks_cells=True)


def over_spans(spans: list[tuple[int, int]], take_max: bool) -> Readout:
    formula = functools.partial(reference.over_spans, spans=spans, take_max=take_max)

    def call(backend: Backend, piece: Piece) -> Results:
        bounds = torch.tensor(spans, dtype=torch.int32, device=piece.logits.q.device).clamp(max=piece.logits.shape[3])
        return (backend.spans(piece.logits, piece.normalizer, bounds, take_max),)

    def slopes(piece: Piece, grad: Tensor) -> tuple[Tensor, Tensor]:
        key = torch.arange(piece.logits.shape[3], device=grad.device).view(1, 1, -1, 1)
        starts, ends = torch.tensor(spans, device=grad.device).unbind(1)
        return grad, ((key >= starts) & (key < ends)).to(grad.dtype)

    kernel = _fused(call) if 0 < len(spans) <= _MAX_FUSED_SPANS else None
    with_gradient = (
        _with_gradient(call, slopes) if not take_max and 0 < len(spans) <= _MAX_DIFFERENTIATED_SPANS else None
    )
    return of_rows(
        formula, row_kernel=kernel, differentiable_row_kernel=with_gradient, linear=not take_max, fewest_columns=1
    )
