"""The weights of a layer that has not met its values yet, as when a model or a user's function handles them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .. import backends
from ..maps.expression.factors import Factors
from ..maps.expression.kernel_gradients import WholeRows
from ..maps.expression.nodes import Node
from ..spec import Dropout, Logits, Normalizer
from .autograd import Attended, attend


class Softmax(Factors):
    """`Factors` with no forward pass yet. The product with the values is that pass, unless a read comes first."""

    def __init__(self, logits: Logits, sinks: Tensor | None, dtype: torch.dtype) -> None:
        self.sinks, self._dependencies = sinks, list[Tensor]()
        super().__init__(logits, cast(Normalizer, None), dtype, backends.choose_unless_empty(logits).name)
        self.whole_rows = WholeRows(sinks if sinks is not None and sinks.requires_grad else None)

    @property
    def has_run(self) -> bool:
        return self._normalizer is not None

    @property
    def normalizer(self) -> Normalizer:
        if self._normalizer is None:
            # Whatever the first reader's mode, a later one may need gradients.
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                k = self.logits.k
                self.attend(self.logits, k.new_zeros(*k.shape[:3], 1), None, False)
        return cast(Normalizer, self._normalizer)

    @normalizer.setter
    def normalizer(self, known: Normalizer | None) -> None:
        self._normalizer = known

    def attend(self, logits: Logits, v: Tensor, dropout: Dropout | None, with_moments: bool) -> Attended:
        """Runs the pass, and keeps its totals. `logits` are this node's, perhaps with heads repeated to suit `v`."""
        probability, seeds = dropout or (0.0, None)
        attended = attend(logits, v, self.sinks, probability, None, with_moments, seeds)
        if not self.has_run and attended.normalizer.lse.requires_grad >= self.requires_grad:
            lse, residual = attended.normalizer
            self.backend = self.reader = cast(str, attended.backend)
            self.moments = attended.moments
            self.normalizer = Normalizer(self.dependent(lse) if self.requires_grad else lse.detach(), residual)
        return attended

    def depend_on(self, zero: Tensor) -> None:
        """Makes all that is read from now on depend on `zero`, for autograd."""
        self._dependencies.append(zero)
        if self.has_run:
            self.normalizer = self.normalizer._replace(lse=self.normalizer.lse + zero)

    def dependent(self, tensor: Tensor) -> Tensor:
        """`tensor`, made to depend on all that reads depend on."""
        return sum(self._dependencies, tensor)

    def tensors_at_hand(self) -> Sequence[Tensor]:
        sinks = [] if self.sinks is None else [self.sinks]
        return self.tensors() if self.has_run else [*self._tensors_of_logits(), *sinks]

    def gradient_source(self) -> Any:
        return next(tensor for tensor in self.tensors_at_hand()[::-1] if tensor.requires_grad)

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Factors:
        if self.has_run:
            return super().rebuilt(children, convert)
        return Softmax(
            self.logits.map_tensors(convert), self.sinks if self.sinks is None else convert(self.sinks), self.dtype
        )
