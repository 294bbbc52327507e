"""Which layers, heads and rows to capture, and what to reduce them to."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ..maps import readouts

READOUTS: dict[str, Callable[[Any], Tensor]] = {
    "entropy": readouts.entropy,
    "varentropy": readouts.varentropy,
    "sink_mass": readouts.sink_mass,
    "max_logit": readouts.max_logit,
    "column_sum": lambda attention: attention.float().sum(-2),
    "column_max": lambda attention: attention.float().amax(-2),
}
_FARTHEST_ROW = 2**62

Heads = Iterable[int] | Iterable[tuple[int, int]] | None
Layers = Iterable[int] | int | None
Rows = slice | Literal["generated"] | None
Readout = str | Iterable[str] | None


class Selection(NamedTuple):
    heads: dict[int, list[int]]  # of each layer, in the order asked for
    rows: slice | None  # None is the rows that produced a token
    readout: str | list[str] | None

    @staticmethod
    def of(
        available: Mapping[int, int], layers: Any = None, heads: Any = None, rows: Any = None, readout: Any = None
    ) -> Selection:
        """Checks a user's options. `available` has the number of heads in each layer that has attention."""
        return Selection(_heads(available, layers, heads), _rows(rows), _readout(readout))

    def row_range(self, prompt_length: int, length: int) -> range:
        return range(length)[slice(prompt_length - 1, None) if self.rows is None else self.rows]

    def reduce(self, attention: Tensor) -> Any:
        if isinstance(self.readout, list):
            return {name: READOUTS[name](attention) for name in self.readout}
        return attention if self.readout is None else READOUTS[self.readout](attention)


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` takes whole numbers, not {value!r:.60}.")
    return operator.index(value)


def _listed(name: str, value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not items:
        raise ValueError(f"`{name}` is empty. Name at least one, or leave it out.")
    return items


def layer_number(available: Iterable[int], layer: Any, option: str = "layers") -> int:
    numbers, number = list(available), _integer(option, layer)
    if -len(numbers) <= number < 0:
        return numbers[number]
    if number not in numbers:
        raise ValueError(f"`{option}`: this model has no attention in layer {number!r:.20}, only in {numbers}.")
    return number


def _heads(available: Mapping[int, int], layers: Any, heads: Any) -> dict[int, list[int]]:
    asked = None if heads is None else _listed("heads", heads)
    by_layer: dict[int, list[Any]] = {}
    if asked and any(isinstance(each, tuple | list) for each in asked):
        if layers is not None or not all(isinstance(each, tuple | list) and len(each) == 2 for each in asked):
            raise TypeError("`heads` is either numbers, for each of `layers`, or (layer, head) pairs with no `layers`.")
        for layer, head in asked:
            by_layer.setdefault(layer_number(available, layer, "heads"), []).append(head)
    else:
        for layer in available if layers is None else _listed("layers", layers):
            number = layer_number(available, layer)
            by_layer[number] = asked or list(range(available[number]))
    chosen = {layer: [_integer("heads", head) for head in own] for layer, own in by_layer.items()}
    for layer, own in chosen.items():
        if outside := [head for head in own if not 0 <= head < available[layer]]:
            raise ValueError(f"`heads` names head {outside[0]!r:.20} of a layer that has {available[layer]}.")
        if len(set(own)) < len(own):
            raise ValueError(f"`heads` names a head of layer {layer} twice.")
    return chosen


def _rows(rows: Any) -> slice | None:
    if rows is None:
        return slice(None)
    if isinstance(rows, str) and rows == "generated":
        return None
    if not isinstance(rows, slice) or rows.step not in (None, 1):
        raise TypeError(f'`rows` must be "generated", or a slice of positions with no step, not {rows!r:.60}.')
    bounds = (None if each is None else _integer("rows", each) for each in (rows.start, rows.stop))
    return slice(*(each and max(-_FARTHEST_ROW, min(each, _FARTHEST_ROW)) for each in bounds))


def _readout(readout: Any) -> str | list[str] | None:
    if readout is None:
        return None
    names = _listed("readout", readout)
    for name in names:
        if not isinstance(name, str) or name not in READOUTS:
            raise ValueError(f"`readout` is {name!r:.60}; the choices are {', '.join(map(repr, READOUTS))}.")
    return readout if isinstance(readout, str) else list(dict.fromkeys(names))
