"""Each readout's textbook formula, beside the kernel that computes the same from the factors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import reference
from ...backends.cpu import CpuBackend
from ...backends.interface import ALL_MOMENTS, FREE_MOMENTS, MAX_HEAD_SIZE, Backend
from ...spec import Logits, Normalizer, select_optional
from ..expression import kernel_gradients as gradients
from ..expression.cells import Cells
from ..expression.factors import FEW_ROWS, Factors, Piece, join_planes
from ..expression.kernel_gradients import WholeRows, attended, depends_only_on_factors, side_by_side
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


def _whole_rows(factors: Factors, cells: Cells, piece: Piece) -> WholeRows | None:
    if factors.whole_rows is None or not factors.has_every_key(cells):
        return None
    return WholeRows(select_optional(factors.whole_rows.learned_sinks, *piece.place))


def _takes_fp32_values(logits: Logits) -> bool:
    # A GPU's kernels take values only in the dtype of the keys, which would round them.
    return (logits.q.is_cpu or logits.q.dtype == torch.float32) and logits.q.shape[3] > 0


def _with_gradient(call: Callable[[Backend, Piece], Results], slopes: Callable[[Piece, Tensor], Any]) -> Kernel:
    """A differentiable kernel for the sums that `call` takes. `slopes` gives their `Slopes`."""

    def kernel(factors: Factors, cells: Cells, _: Tensor | None) -> Results | None:
        logits = factors.logits
        if len(cells.rows) <= FEW_ROWS or not (_takes_fp32_values(logits) and depends_only_on_factors(logits)):
            return None
        results = []
        for piece in factors.pieces(cells):
            with torch.no_grad():
                (values,) = call(piece.backend, piece)
            read = _whole_rows(factors, cells, piece), values, functools.partial(slopes, piece)
            results.append(gradients.differentiable_sums(piece.backend, piece.logits, piece.normalizer, *read))
        return (join_planes(results),)

    return kernel


class _Rows(NamedTuple):
    """Each row's sum, entropy and varentropy, [B,H,Q,1]."""

    mass: Tensor
    entropy: Tensor
    varentropy: Tensor

    @staticmethod
    def of(moments: Tensor, normalizer: Normalizer) -> _Rows:
        """The first two moments give only the sum, whose slope needs nothing else. The others are then left at 0."""
        peak, total, *higher = moments.split(1, dim=-1)
        log_peak = normalizer.log_probability(peak).clamp(min=-1e4)
        mass = total * log_peak.exp()
        if not higher:
            return _Rows(mass, zero := torch.zeros_like(mass), zero)
        mean, variance = higher[0] + log_peak, higher[1]  # of ln p, with p as weights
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
    count = FREE_MOMENTS if name == "mass" else ALL_MOMENTS

    def values(factors: Factors, cells: Cells, _: Tensor | None) -> Results:
        return (join_planes([getattr(_Rows.of(*each), name) for each in factors.row_moments(cells, count)]),)

    def with_gradient(factors: Factors, cells: Cells, _: Tensor | None) -> Results | None:
        pieces = list(factors.pieces(cells))
        kernel = getattr(pieces[0].backend, "statistic_gradients", None)
        if kernel is None or not depends_only_on_factors(factors.logits):
            return None
        with torch.no_grad():
            figures = [_Rows.of(*each) for each in factors.row_moments(cells, count)]
        results = []
        for piece, rows in zip(pieces, figures):
            a, b, c = (torch.zeros_like(rows.mass) + term for term in rows.slope(name))
            lse_slope = -(a * rows.mass + b * rows.drift + c * rows.varentropy)
            whole = _whole_rows(factors, cells, piece)
            parts = getattr(rows, name), torch.cat([a, rows.entropy, b, c], dim=-1), lse_slope
            results.append(gradients.differentiable_statistic(kernel, piece.logits, piece.normalizer, whole, *parts))
        return (join_planes(results),)

    return {"row_kernel": values, "differentiable_row_kernel": with_gradient}


def _log(p: Tensor) -> Tensor:
    return p.masked_fill(p == 0, 1).log()  # 0 ln 0 is 0, and so is its gradient


def _entropy(p: Tensor) -> Tensor:
    return 0 - (p * _log(p)).sum(-1, keepdim=True)


def _varentropy(p: Tensor) -> Tensor:
    return (p * (_log(p) + _entropy(p)) ** 2).sum(-1, keepdim=True)


def _peak_logit(factors: Factors, cells: Cells, _: Tensor | None) -> Results:
    return (join_planes([peak.clone() for peak, _ in factors.row_moments(cells, 1)]),)


def _columns(take_max: bool) -> Callable[[Backend, Piece], Results]:
    return lambda backend, piece: (backend.columns(piece.logits, piece.normalizer, None, take_max).mT,)


def _weighted(call: Callable[[Piece, Tensor], Tensor]) -> Kernel:
    """A kernel for a map's product with a few vectors. `call` is given each piece's own, [B,H,n,vectors]."""

    def kernel(factors: Factors, cells: Cells, weights: Tensor | None) -> Results | None:
        assert weights is not None
        if not 0 < weights.shape[2] <= _MAX_FUSED_WEIGHTS or len(cells.rows) <= FEW_ROWS:
            return None
        results, done = [], 0
        for piece in factors.pieces(cells):
            batch, heads, _, _ = piece.logits.shape
            own = weights[done : done + batch * heads].unflatten(0, (batch, heads))
            results.append(call(piece, own.to(piece.normalizer.lse.dtype)))
            done += batch * heads
        return (join_planes(results),)

    return kernel


def _weighted_columns(piece: Piece, weights: Tensor) -> Tensor:
    sums = [piece.backend.columns(piece.logits, piece.normalizer, each, False) for each in weights.split(1, dim=-1)]
    return torch.cat(sums, dim=2).mT


def _weighted_rows(piece: Piece, weights: Tensor) -> Tensor:
    """Attends with the weights as values. Heads that share keys have theirs side by side, and each picks its own."""
    kv_heads, count = piece.logits.k.shape[1], weights.shape[3]
    out, mass = attended(piece.backend, piece.logits, piece.normalizer, side_by_side(weights, kv_heads))
    own = out.unflatten(3, (-1, count)).unflatten(1, (kv_heads, -1)).diagonal(0, 2, 4)
    return own.movedim(-1, 2).flatten(1, 2) * mass


def _row_products(factors: Factors, cells: Cells, weights: Tensor | None) -> Results | None:
    logits = factors.logits
    fits = _takes_fp32_values(logits) and logits.q.shape[1] <= MAX_HEAD_SIZE * logits.k.shape[1]
    return _weighted(_weighted_rows)(factors, cells, weights) if fits else None


def _row_max(factors: Factors, cells: Cells, _: Tensor | None) -> Results | None:
    """Each row's largest weight, from its peak where that gives the cell's very bits: `a == a.amax()` must hold."""
    peaks = factors.known_moments(cells, 1)
    # Another device rounds logits in its own way, and so may the kernel that reads a few rows of a long pass.
    is_rounded_alike = factors.reader is not None and (len(cells.rows) > FEW_ROWS or factors.rows_of_pass <= FEW_ROWS)
    if peaks is not None and is_rounded_alike:
        pieces = list(factors.pieces(cells))
        if isinstance(backend := pieces[0].backend, CpuBackend):
            return (backend.exp(join_planes([each.normalizer.log_probability(peaks[each.place]) for each in pieces])),)
    return _fused(_max_of_all_keys)(factors, cells, None)


def _max_of_all_keys(backend: Backend, piece: Piece) -> Results:
    whole_row = torch.arange(2, dtype=torch.int32, device=piece.logits.q.device)[None] * piece.logits.shape[3]
    return (backend.spans(piece.logits, piece.normalizer, whole_row, True),)


def _rescaled_entropy(factor: Tensor, read: Callable[[Readout], Tensor]) -> Tensor:
    # A row with an infinite cell has an entropy of -inf, which an infinite sum would turn to NaN.
    return factor * (read(ENTROPY) - factor.log() * read(SUM).nan_to_num(posinf=0))


PRODUCT = Readout(multiplied, column_kernel=_weighted(_weighted_columns), linear=True, merge=torch.add)
# The forward kernel skips hidden keys, so it suits only weights that are known to be finite, as a scaling's are.
_WEIGHTED_SUM = dataclasses.replace(PRODUCT, row_kernel=_row_products)
ENTROPY = of_rows(_entropy, **_from_moments("entropy"), merge=torch.add, rescaled=_rescaled_entropy)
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
    weighted=_WEIGHTED_SUM,
)
MAX = of_rows(
    lambda p: p.amax(-1, keepdim=True),
    row_kernel=_row_max,
    column_kernel=_fused(_columns(take_max=True)),
    merge=torch.maximum,
    picks_cells=True,
)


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
    tracked = _with_gradient(call, slopes) if not take_max and 0 < len(spans) <= _MAX_DIFFERENTIATED_SPANS else None
    return of_rows(formula, row_kernel=kernel, differentiable_row_kernel=tracked, linear=not take_max, fewest_columns=1)
