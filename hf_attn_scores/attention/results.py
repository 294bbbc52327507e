"""From what a forward pass leaves to the factors of its map."""

from __future__ import annotations

import torch

from .. import backends
from ..backends.interface import RowTotals, has_few_rows
from ..maps.expression.factors import Factors
from ..spec import Logits, Normalizer, Rule


def with_backend_named(logits: Logits, totals: RowTotals) -> RowTotals:
    """Names the backend behind a traced call. Its operator returns only tensors, so this repeats its choice."""
    if isinstance(totals.backend, str):
        return totals
    return totals._replace(backend=backends.choose_forward(logits, *totals.backend).name)


def factors_of(logits: Logits, totals: RowTotals, dtype: torch.dtype) -> Factors:
    """Factors that refer to the call's own tensors."""
    backend = with_backend_named(logits, totals).backend
    assert isinstance(backend, str)
    return Factors(logits, totals.normalizer, dtype, backend, totals.moments)


def copied_out_of_graph(logits: Logits, totals: RowTotals) -> tuple[Logits, RowTotals]:
    """Copies what a map keeps for each row. Compiled code may run as a CUDA graph, whose next run overwrites it."""
    if logits.q.is_cpu:
        return logits, totals
    mask = (logits.without_rule() if has_few_rows(logits) else logits).mask
    start, end, moments = (None if t is None else t.clone() for t in (mask.start, mask.end, totals.moments))
    rule = mask.rule and Rule(mask.rule.function, *(positions.clone() for positions in mask.rule.positions))
    normalizer = Normalizer(*(part.clone() for part in totals.normalizer))
    logits = logits._replace(mask=mask._replace(start=start, end=end, rule=rule))
    return logits, totals._replace(normalizer=normalizer, moments=moments)
