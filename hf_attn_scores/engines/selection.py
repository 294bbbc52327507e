"""Turns a user's choice of layers, heads, rows and readout into numbers, in the same way for every engine."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor

from ..maps import readouts
from ..maps.tensor import in_fp32

READOUTS: dict[str, Callable[[Any], Tensor]] = {
    "entropy": readouts.entropy,
    "varentropy": readouts.varentropy,
    "sink_mass": readouts.sink_mass,
    "max_logit": readouts.max_logit,
    "column_sum": lambda attention: attention.float().sum(-2),
    "column_max": lambda attention: in_fp32(attention).amax(-2),
}
_FARTHEST_ROW = 2**62

Layer = TypeVar("Layer")
Head = tuple[int, int]  # a layer's number, and a head's within it
Heads = Iterable[int] | Iterable[Head] | None
Layers = Iterable[int] | int | None
Rows = slice | Literal["generated"] | None
Readout = str | Iterable[str] | None


class LayerError(KeyError, ValueError):
    """The layer that was named is not there. A mapping must raise KeyError for that, and an option ValueError."""

    __str__ = ValueError.__str__  # KeyError's would put the message in quotes


class Selection(NamedTuple):
    """Says what to capture of a sequence, and what to reduce it to."""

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
        """Returns the chosen positions in a sequence of `length` tokens."""
        return range(length)[slice(prompt_length - 1, None) if self.rows is None else self.rows]

    def reduce(self, attention: Tensor) -> Any:
        """Returns the map's readout, a dict of several, or the map itself if none was asked for."""
        if isinstance(self.readout, list):
            return {name: READOUTS[name](attention) for name in self.readout}
        return attention if self.readout is None else READOUTS[self.readout](attention)


def _integer(name: str, value: Any) -> int:
    if isinstance(value.tolist() if hasattr(value, "tolist") else value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` takes whole numbers, not {value!r:.60}.")
    return operator.index(value)


def refuse_flags(name: str, items: list[Any], way_out: str) -> None:
    """Raises for a mask of 0 and 1 that was given in place of numbers, since it would be read as numbers 0 and 1."""
    if len(items) > 2 and all(type(item) is int and item in (0, 1) for item in items):
        raise ValueError(
            f"`{name}` has {len(items)} entries, each 0 or 1, so it looks like a mask. {way_out}. "
            "If it does mean those numbers, give each once."
        )


def listed(name: str, value: Any) -> list[Any]:
    """Reads an option that takes one item or several."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not items:
        raise ValueError(f"`{name}` is empty. Name at least one, or leave it out.")
    refuse_flags(name, items, "Give the numbers that it marks")
    return items


def layer_number(available: Iterable[int], layer: Any, option: str = "layers") -> int:
    """Returns the one of `available` that `layer` names. A negative number counts from the last of them."""
    numbers, number = list(available), _integer(option, layer)
    if -len(numbers) <= number < 0:
        return numbers[number]
    if number not in numbers:
        raise LayerError(f"`{option}`: this model has no attention in layer {number!r:.20}, only in {numbers}.")
    return number


def check_heads(heads: Iterable[int], count: int) -> None:
    """Raises unless each of `heads` is in a layer that has `count` of them."""
    for head in (head for head in heads if not 0 <= head < count):
        raise ValueError(f"`heads` names head {head!r:.20} of a layer that has {count}.")


def head_pairs(heads: Any) -> list[Head]:
    """Reads an option that takes nothing but (layer, head) pairs."""
    try:
        pairs = [(_integer("heads", layer), _integer("heads", head)) for layer, head in heads]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise TypeError(f"`heads` must be pairs of numbers, [(layer, head), ...], not {heads!r}.")
    return pairs


def numbered_heads(available: Mapping[int, int | None], heads: Iterable[Head]) -> list[Head]:
    """Resolves negative layer numbers, and checks each head against its layer's count, where that is known."""
    pairs = [(layer_number(available, layer, "heads"), head) for layer, head in heads]
    for layer, head in pairs:
        if (count := available[layer]) is not None:
            check_heads([head], count)
    return pairs


def heads_by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    """Lists the heads of each layer, each once, in the order in which they come."""
    by_layer: dict[int, list[int]] = {}
    for layer, head in dict.fromkeys(heads):
        by_layer.setdefault(layer, []).append(head)
    return by_layer


def chosen_heads(
    layers: Any, heads: Any, find: Callable[[Any, str], Layer], by_default: Callable[[], Iterable[Layer]]
) -> dict[Layer, list[int] | None]:
    """Reads `layers` and `heads` together. None is every head. ``find(layer, option)`` resolves a layer's name."""
    asked = None if heads is None else listed("heads", heads)
    if not asked or not any(isinstance(each, tuple | list) for each in asked):
        named = by_default() if layers is None else [find(layer, "layers") for layer in listed("layers", layers)]
        return {layer: asked and [_integer("heads", head) for head in asked] for layer in named}
    if layers is not None or not all(isinstance(each, tuple | list) and len(each) == 2 for each in asked):
        raise TypeError("`heads` is either numbers, for each of `layers`, or (layer, head) pairs with no `layers`.")
    by_layer: dict[Layer, Any] = {}
    for layer, head in asked:
        by_layer.setdefault(find(layer, "heads"), []).append(_integer("heads", head))
    return by_layer


def _heads(available: Mapping[int, int], layers: Any, heads: Any) -> dict[int, list[int]]:
    by_layer = chosen_heads(layers, heads, functools.partial(layer_number, available), available.keys)
    chosen = {layer: own or list(range(available[layer])) for layer, own in by_layer.items()}
    for layer, own in chosen.items():
        check_heads(own, available[layer])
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
    names = listed("readout", readout)
    for name in names:
        if not isinstance(name, str) or name not in READOUTS:
            raise ValueError(f"`readout` is {name!r:.60}; the choices are {', '.join(map(repr, READOUTS))}.")
    return readout if isinstance(readout, str) else list(dict.fromkeys(names))
