"""Safety on hardware that we have not seen: each kernel is compared with the reference before it is trusted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import warn
from ..spec import Dropout, Logits, Mask, is_capturing
from .interface import PRIMITIVES
from .reference import ReferenceBackend

_REFERENCE = ReferenceBackend()
_KEYS = 150
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}  # a fault, not rounding


class Checked:
    """Wraps a backend. A kernel that fails or disagrees drops it for that device, and `successor` picks the next."""

    def __init__(self, backend: Any, successor: Callable[[Logits, int], Any]) -> None:
        self.name, self._backend, self._successor = backend.name, backend, successor
        self._trusted: set[Hashable] = set()
        self._dropped: dict[torch.device, str] = {}

    def declines(self, logits: Logits, value_size: int) -> str | None:
        return self._dropped.get(logits.q.device) or self._backend.declines(logits, value_size)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._run, name) if name in PRIMITIVES else getattr(self._backend, name)

    def _run(self, primitive: str, logits: Logits, *arguments: Any) -> Any:
        v = arguments[0] if primitive == "forward" else arguments[1] if primitive == "backward" else None
        variant = _variant(primitive, logits, v, arguments)
        if variant not in self._trusted and is_capturing(logits.q):
            raise RuntimeError(
                f"The {self.name} kernel is checked on first use, which cannot happen while a CUDA graph is being "
                "captured. Run the model once on the same shapes before capturing it."
            )
        try:
            if variant not in self._trusted:
                self._compare(primitive, logits, arguments)
                self._trusted.add(variant)
            return getattr(self._backend, primitive)(logits, *arguments)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # compilers and drivers raise all kinds
            reason = f"its {primitive} kernel failed ({type(error).__name__}: {str(error).strip()[-300:]})."
        if logits.q.device not in self._dropped:
            self._dropped[logits.q.device] = reason
            warn(f"The {self.name} backend is no longer used on {logits.q.device}: {reason} The next one serves.")
        return getattr(self._successor(logits, 0 if v is None else v.shape[3]), primitive)(logits, *arguments)

    def _compare(self, primitive: str, logits: Logits, arguments: tuple[Any, ...]) -> None:
        small, small_arguments = _small_like(primitive, logits, arguments)
        results = (getattr(backend, primitive)(small, *small_arguments) for backend in (self._backend, _REFERENCE))
        ours, expected = ([each for each in tree_leaves(result) if each is not None] for result in results)
        for actual, wanted in zip(ours, expected, strict=True):
            if wanted.is_floating_point():  # hidden keys tie, so top-k may name different ones
                limit = _TOLERANCES[logits.q.dtype] * max(1.0, float(wanted.nan_to_num(0, 0, 0).abs().max()))
                if not torch.allclose(actual.float(), wanted, rtol=0, atol=limit):
                    raise ArithmeticError("it disagrees with the reference on a small input")


def _has_few_rows(logits: Logits) -> bool:
    return logits.q.shape[1] * logits.q.shape[2] <= 16 * logits.k.shape[1]


def _variant(primitive: str, logits: Logits, v: Tensor | None, arguments: tuple[Any, ...]) -> Hashable:
    """What may select different machine code."""
    q, k, _, softcap, mask, bias = logits
    present = (each if isinstance(each, bool) else each is None for each in (softcap, bias, *mask[:4], *arguments))
    sizes = q.shape[1] // k.shape[1], q.shape[3], v is None or v.shape[3], _has_few_rows(logits)
    return primitive, q.device, q.dtype, sizes, mask.band and (mask.band.behind is None, mask.band.ahead == 0), *present


def _small_like(primitive: str, logits: Logits, arguments: tuple[Any, ...]) -> tuple[Logits, tuple[Any, ...]]:
    """Random inputs with the same features. They leave torch's own generator alone."""
    generator, q, mask = torch.Generator().manual_seed(0), logits.q, logits.mask
    heads, queries = 2 * q.shape[1] // logits.k.shape[1], q.shape[2] if _has_few_rows(logits) else _KEYS
    keys = queries if mask.band and q.shape[2] == logits.shape[3] else _KEYS

    def normal(*shape: int, dtype: torch.dtype = q.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(q.device, dtype)

    def like(given: Tensor | None, *shape: int) -> Any:
        if given is None:
            return None
        return normal(*shape) > -1 if given.dtype == torch.bool else normal(*shape, dtype=given.dtype)

    def small_dropout(given: Dropout | None) -> Dropout | None:
        return given and Dropout(0.3, (normal(1, heads, queries, 2, dtype=torch.float32) * 1e8).int())

    small_mask = Mask()
    if mask.start is not None:
        causal, windowed = (True, True) if mask.band is None else (mask.band.ahead == 0, mask.band.behind is not None)
        small_mask = Mask.banded(queries, keys, causal, 90 if windowed else None, q.device)
    small_mask = small_mask._replace(
        key_valid=like(mask.key_valid, 1, 1, 1, keys), allowed=like(mask.allowed, 1, 1, queries, keys)
    )
    size, bias = q.shape[3], like(logits.bias, 1, heads, queries, keys)
    factors = normal(1, heads, queries, size), normal(1, 2, keys, size)
    small = Logits(*factors, max(size, 1) ** -0.5, logits.softcap and 2.0, small_mask, bias)
    if primitive == "forward":
        v, sinks, dropout, with_moments = arguments
        v = like(v, 1, 2, keys, 0 if v is None else v.shape[3])
        return small, (v, like(sinks, 1, heads, 1, 1), small_dropout(dropout), with_moments)
    normalizer = arguments[0] and _REFERENCE.forward(small, None, None, None, False).normalizer
    rest: tuple[Any, ...] = ()
    if primitive == "backward":
        _, v, dropout, grad_out, delta, with_logits = arguments
        gradients = like(grad_out, 1, heads, queries, v.shape[3]), like(delta, 1, heads, queries, 1)
        rest = like(v, 1, 2, keys, v.shape[3]), small_dropout(dropout), *gradients, with_logits
    elif primitive == "top_k":
        rest = (min(arguments[1], keys),)
    elif primitive == "spans":
        rest = torch.tensor([[0, keys], [keys // 3, keys // 2 + 1]], dtype=torch.int32, device=q.device), arguments[2]
    elif primitive == "columns":
        rest = like(arguments[1], 1, heads, queries, 1), arguments[2]
    return small, (normalizer, *rest)
