"""Safety on hardware that we have not seen: each kernel is compared with the reference before it is trusted."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import warn_once
from ..spec import Logits, is_capturing
from ..torch_compat import tree_leaves, tree_map_only
from . import samples
from .interface import DEVICE_PRIMITIVES
from .reference import REFERENCE

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}  # a fault, not rounding


class Checked:
    """Wraps a backend, and drops it for a kind of input once a kernel fails there. `successor` picks the next."""

    def __init__(self, backend: Any, successor: Callable[[Logits, int], Any]) -> None:
        self.name, self._backend, self._successor = backend.name, backend, successor
        self._trusted: set[Hashable] = set()
        self._dropped: dict[Hashable, str] = {}

    def declines(self, logits: Logits, value_size: int) -> str | None:
        dropped = self._dropped.get(samples.input_kind(logits)) if self._dropped else None
        return dropped or self._backend.declines(logits, value_size)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._run, name) if name in DEVICE_PRIMITIVES else getattr(self._backend, name)

    def passes(self, primitive: str, logits: Logits, *arguments: Any) -> bool:
        """Whether the kernel for such a call agrees with the reference. The first such call runs the check."""
        variant = samples.variant(primitive, logits, arguments)
        if variant in self._trusted:
            return True
        if samples.input_kind(logits) in self._dropped:
            return False
        if is_capturing(logits.q):
            raise RuntimeError(
                f"The {self.name} kernel is checked on first use, which cannot happen while a CUDA graph is being "
                "captured. Run the model once on the same shapes before capturing it."
            )
        with self._dropping_on_failure(primitive, logits):
            self._check(primitive, logits, arguments)
            self._trusted.add(variant)
        return variant in self._trusted

    def _run(self, primitive: str, logits: Logits, *arguments: Any) -> Any:
        if self.passes(primitive, logits, *arguments):
            with self._dropping_on_failure(primitive, logits):
                return getattr(self._backend, primitive)(logits, *arguments)
        return getattr(self._successor(logits, samples.value_size(primitive, arguments)), primitive)(logits, *arguments)

    @contextlib.contextmanager
    def _dropping_on_failure(self, primitive: str, logits: Logits) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # compilers and drivers raise all kinds
            reason = f"its {primitive} kernel failed ({type(error).__name__}: {str(error).strip()[-300:]})."
            self._dropped[samples.input_kind(logits)] = reason
            q = logits.q
            inputs = f"{str(q.dtype).removeprefix('torch.')} inputs like these (head size {q.shape[3]}) on {q.device}"
            warn_once(f"The {self.name} backend is no longer used for {inputs}: {reason} The next one serves.")

    @torch.no_grad()
    def _check(self, primitive: str, logits: Logits, arguments: tuple[Any, ...]) -> None:
        compared = 0
        for queries, keys in samples.lengths_like(logits):
            sample = samples.Sample(logits, queries, keys)
            inputs = sample.logits, *sample.arguments(primitive, arguments)
            exact, ours = samples.in_float64(inputs), tree_map_only(Tensor, lambda t: t.to(logits.q.device), inputs)
            if self._backend.declines(ours[0], samples.value_size(primitive, arguments)) is None:
                results = getattr(self._backend, primitive)(*ours), getattr(REFERENCE, primitive)(*exact)
                written = (ours[1:3], exact[1:3]) if primitive == "keep" else ((), ())
                _compare((results[0], written[0]), (results[1], written[1]), _TOLERANCES[logits.q.dtype])
                compared += 1
        if not compared:
            raise NotImplementedError("it takes no small input to be checked on")


def _compare(ours: Any, exact: Any, tolerance: float) -> None:
    leaves = ([leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor)] for results in (ours, exact))
    for actual, wanted in zip(*leaves, strict=True):
        if wanted.dtype == torch.int64:  # hidden keys tie, so top-k may name different ones
            continue
        limit = tolerance * max(1.0, float(wanted.double().nan_to_num(0, 0, 0).abs().max())) if wanted.numel() else 0
        if not torch.allclose(actual.cpu().double(), wanted.double(), rtol=0, atol=limit):
            raise ArithmeticError("it disagrees with the reference on a small input")
