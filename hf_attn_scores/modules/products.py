"""Reads every spelling of a matrix product as one: `@`, `mm`, `bmm`, `baddbmm` and `einsum`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..maps.operations.contractions import Labelled, spelled_out
from ..torch_compat import base_of

Function = Callable[..., Any]
MATMULS = frozenset({torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__})
_DIMENSIONS = {
    torch.mm: 2,
    Tensor.mm: 2,
    torch.bmm: 3,
    Tensor.bmm: 3,
    torch.baddbmm: 3,
    Tensor.baddbmm: 3,
    Tensor.baddbmm_: 3,
}
PRODUCTS = frozenset({*MATMULS, *_DIMENSIONS, torch.einsum})


class Multiplication(NamedTuple):
    """Any spelling of a matrix product, as ``arrange(alpha * left @ right + beta * added)``."""

    left: Tensor
    right: Tensor
    arrange: Callable[[Tensor], Tensor] | None = None
    added: Tensor | None = None
    alpha: Any = 1
    beta: Any = 1

    def finished(self, product: Tensor) -> Tensor:
        """The call's result, given ``left @ right``."""
        product = product if self.alpha == 1 else product * self.alpha
        if self.added is not None and self.beta != 0:
            product = product + (self.added if self.beta == 1 else self.added * self.beta).to(product.dtype)
        return product if self.arrange is None else self.arrange(product)

    @property
    def shape(self) -> tuple[int, ...]:
        left, right = self.left.shape, self.right.shape
        return (
            *(left[:-2] if left[:-2] == right[:-2] else np.broadcast_shapes(left[:-2], right[:-2])),
            left[-2],
            right[-1],
        )


def as_multiplication(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Multiplication | None:
    """Reads a call of one of `PRODUCTS`. None for a form that attention never takes, or that torch would refuse."""
    given = {**kwargs}
    alpha, beta = given.pop("alpha", 1), given.pop("beta", 1)
    names = [name for name in ("input", "other", "mat2", "batch1", "batch2") if name in given]
    if len(names) < len(given):
        return None
    operands = [*args, *(given[name] for name in names)]
    if function is torch.einsum:
        equation, *operands = operands
        operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    added = operands.pop(0) if function.__name__.startswith("baddbmm") and operands else None
    if len(operands) != 2 or not all(isinstance(each, Tensor) and each.dim() >= 2 for each in operands):
        return None
    if any(each.is_nested or each.layout != torch.strided for each in operands):
        return None
    found = _of_einsum(equation, *operands) if function is torch.einsum else Multiplication(*operands)
    if found is None or not _fits(found, _DIMENSIONS.get(function)):
        return None
    return found._replace(added=added, alpha=alpha, beta=beta)


def _fits(product: Multiplication, dimensions: int | None) -> bool:
    left, right = product.left.shape, product.right.shape
    if left[-1] != right[-2] or 0 in left or 0 in right or product.left.device != product.right.device:
        return False
    if dimensions is not None:
        return len(left) == len(right) == dimensions and left[:-2] == right[:-2]
    return all(n == m or 1 in (n, m) for n, m in zip(left[-3::-1], right[-3::-1]))


def _of_einsum(equation: str, first: Tensor, second: Tensor) -> Multiplication | None:
    terms, output = spelled_out(equation, (first, second))
    if list(map(len, terms)) != [first.dim(), second.dim()] or any(
        len(set(each)) < len(each) for each in (*terms, output)
    ):
        return None
    left, right = map(Labelled, (first, second), terms)
    inner = {*left.letters, *right.letters} - set(output)
    if len(inner) != 1 or not inner <= set(left.letters) & set(right.letters) or not set(output) <= set("".join(terms)):
        return None
    own = [[each for each in output if each not in other.letters] for other in (right, left)]
    if not all(own):
        return None
    # Of several, such as grouped heads and their tokens, the tokens come last, or are the axis of a map.
    row, column = (min(each.axes - inner, default=letters[-1]) for each, letters in zip((left, right), own))
    if row not in own[0] or column not in own[1]:
        return None
    batch = "".join(each for each in output if each not in (row, column))
    return Multiplication(
        _arranged(left, batch + row + min(inner)),
        _arranged(right, batch + min(inner) + column),
        lambda product: _arranged(Labelled(product, batch + row + column), output),
    )


def _arranged(operand: Labelled, letters: str) -> Tensor:
    return operand.tensor if letters == operand.letters else operand.arranged(letters)


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter)
