"""einsum and tensordot, as sums, elementwise products and matrix products."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reading.lazy import NeedsDenseError
from ..tensor import AttentionMap
from .operands import lazy_of, stand_in, widened
from .rules import Function, composes


class Labelled(NamedTuple):
    """An operand of einsum: a tensor with a letter for each dimension."""

    tensor: Tensor
    letters: str

    @property
    def axes(self) -> set[str]:
        if not isinstance(self.tensor, AttentionMap):
            return set()
        return {self.letters[axis] for axis in lazy_of(self.tensor).axes}

    def size(self, letter: str) -> int:
        return self.tensor.shape[self.letters.index(letter)]

    def only(self, wanted: str) -> Labelled:
        dims = [dim for dim, letter in enumerate(self.letters) if letter not in wanted]
        return Labelled(self.tensor.sum(dims), _among(self.letters, wanted)) if dims else self

    def arranged(self, letters: str) -> Tensor:
        """The tensor with its dimensions in the order of `letters`, and size 1 for those that it lacks."""
        order = [self.letters.index(letter) for letter in letters if letter in self.letters]
        return self.tensor.permute(order)[tuple(slice(None) if each in self.letters else None for each in letters)]

    def without_repeats(self) -> Labelled:
        for letter in self.letters:
            if (first := self.letters.index(letter)) != (last := self.letters.rindex(letter)):
                rest = self.letters[:first] + self.letters[first + 1 : last] + self.letters[last + 1 :]
                return Labelled(self.tensor.diagonal(0, first, last), rest + letter).without_repeats()
        return self


def _among(letters: str, wanted: str) -> str:
    return "".join(letter for letter in dict.fromkeys(letters) if letter in wanted)


def _apart_from(letters: str, unwanted: str) -> str:
    return "".join(letter for letter in dict.fromkeys(letters) if letter not in unwanted)


def _contract(x: Labelled, y: Labelled, wanted: str) -> Labelled:
    """Multiplies two operands and sums over the letters not `wanted`, as a matrix product where it can."""
    x, y = x.only(wanted + y.letters), y.only(wanted + x.letters)
    x, y = (x, y) if x.axes else (y, x)
    every = _apart_from(x.letters + y.letters, "")
    if not x.axes:
        kept = _among(every, wanted)
        return Labelled(torch.einsum(f"{x.letters},{y.letters}->{kept}", x.tensor, y.tensor), kept)
    shared = x.axes & set(y.letters)
    if len(shared) == 1 and (inner := min(shared)) not in wanted and x.size(inner) == y.size(inner):
        (row,) = x.axes - shared
        columns = "".join(y.axes - shared) if y.axes else _apart_from(y.letters, x.letters)
        if not y.axes or (inner in y.axes and columns not in x.letters):
            batch = _apart_from(every, row + inner + columns)
            left, right = x.arranged(batch + row + inner), y.arranged(batch + inner + columns)
            product = left @ right.reshape(*right.shape[: len(batch) + 1], math.prod(map(y.size, columns)))
            product = product.reshape(*product.shape[:-1], *map(y.size, columns))
            return Labelled(product, batch + row + columns).only(wanted)
    if y.axes and y.axes != x.axes:
        raise NeedsDenseError
    return Labelled(x.arranged(every) * y.arranged(every), every).only(wanted)


def spelled_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with none left implicit."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    widths = [operand.dim() - len(term.replace("...", "")) for term, operand in zip(terms, operands)]
    spare = _apart_from(string.ascii_letters, equation)[: max(widths)]
    if not arrow:
        output = "..." + "".join(sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1))
    terms = [term.replace("...", spare[len(spare) - width :]) for term, width in zip(terms, widths)]
    return terms, output.replace("...", spare)


@composes(torch.einsum)
def _einsum(function: Function | None, equation: str, *operands: Any) -> Tensor:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    torch.einsum(equation, *map(stand_in, operands))  # for its errors
    dtype = operands[0].dtype
    if not dtype.is_floating_point or any(each.dtype != dtype or each.numel() == 0 for each in operands):
        raise NeedsDenseError
    terms, output = spelled_out(equation, operands)
    labelled = [Labelled(widened(each, dtype), term) for each, term in zip(operands, terms)]
    result, *rest = sorted((each.without_repeats() for each in labelled), key=lambda each: not each.axes)
    while rest:
        other = rest.pop(0)
        result = _contract(result, other, output + "".join(each.letters for each in rest))
    return result.only(output).arranged(output).to(dtype)


@composes(torch.tensordot)
def _tensordot(function: Function, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    function(*map(stand_in, (a, b)), dims)  # for its errors
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    dims = dims[0] if isinstance(dims, list) and len(dims) == 1 else dims
    pairs = zip(range(a.dim() - dims, a.dim()), range(dims)) if isinstance(dims, int) else zip(*dims)
    left, right = string.ascii_lowercase[: a.dim()], list(string.ascii_uppercase[: b.dim()])
    for own, other in pairs:
        right[other] = left[own]
    letters = "".join(right)
    return _einsum(None, f"{left},{letters}->{_apart_from(left, letters)}{_apart_from(letters, left)}", a, b)
