"""hf_attn_scores.show: an explorer for any maps, as a file, in a notebook, or behind a server."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..engines.selection import Head, head_pairs, layer_number
from ..maps.expression import trees
from ..maps.picture import captioned_picture
from ..maps.readouts import as_lazy
from ..migrations import set_explorer_state
from . import packing, summaries, tiles
from .heads import ROOM, Details, HeadData, details_of, exact_size, packed_item
from .items import Item, batch_index_of, items_of
from .planes import Plane, planes_of, record_of

_LIVE_BINS, _STILL_SIDE = 32, 384
_RANKINGS = (("induction", -1), ("previous", -1), ("entropy", 1))


def show(attentions: Any, tokens: Any = None, attention_mask: Any = None, image: Any = None) -> Explorer:
    """Explore attention: the text, the matrix down to single cells, and every head. End a notebook's cell with it.

    Args:
        attentions: One map, a model's layers or its whole output, what `record` kept of one pass, a slice, a stack
            [L, B, H, Q, K], a stitched map, or plain tensors. Fewer axes are the last of [B, H, Q, K]. Names, positions
            and percentages come from a map's own record, so plain tensors are shown as plain values, by their places.
        tokens: A string for each token, from ``convert_ids_to_tokens`` or as words. For a batch, a list for each item.
            For cross-attention, ``{"queries": ..., "keys": ...}``.
        attention_mask: [B, K], with 0 for padding, which is left out. A model's maps know their own.
        image: The pictures to lay a row over, from `image_tokens`. A vision model also takes its `pixel_values`, or
            a PIL image, an array or a path that it saw with no resizing or cropping.

    Returns:
        An `Explorer`. A notebook shows it, and ``to_html()`` gives the page.

    Raises:
        TypeError: `attentions`, `tokens` or `image` is of the wrong kind.
        ValueError: The layers differ in size or are the steps of `generate`, or `tokens`, `attention_mask` or `image`
            does not fit them.

    Example:
        >>> inputs = tokenizer("The cat sat on the mat", return_tensors="pt")
        >>> hfa.show(model(**inputs, output_attentions=True).attentions, inputs.tokens())
        Explorer(30 layers, 270 heads, 6 x 6 tokens)
    """
    return Explorer(items_of(attentions, tokens, attention_mask, image))


class Explorer:
    """Shows maps in a notebook, and makes the page for them. It comes from `show`.

    In a notebook, maps that are too long for a page to hold exactly are shown live, if anywidget is installed.

    Example:
        >>> q = torch.randn(1, 4, 1000, 16)
        >>> hfa.show(hfa.attention(q, q, q, causal=True)[1])
        Explorer(1 layer, 4 heads, 1,000 x 1,000 tokens)
    """

    def __init__(
        self, items: list[Item], title: str = "Attention", subtitle: str = "", device: torch.device | None = None
    ) -> None:
        self._items, self._title, self._subtitle, self._device = items, title, subtitle, device
        self._heads = [(number, head) for number, layer in items[0].layers.items() for head in range(len(layer))]
        self._last_layer: tuple[tuple[int, int], Tensor] | None = None

    __setstate__ = set_explorer_state

    def to_html(self, heads: Iterable[tuple[int, int]] | None = None) -> str:
        """Make the page, which is exact for every head of a short input, and for a few heads of a long one.

        Args:
            heads: The ``(layer, head)`` pairs to hold exactly, whatever room they take, by the numbers that the page
                shows. By default, as many of the most telling as fit in about 7 MB. The others are pooled.

        Returns:
            One self-contained HTML document, which needs no network.

        Raises:
            TypeError: `heads` is not pairs of numbers.
            ValueError: It names a head that is not there, or more than a browser could open.

        Example:
            >>> q = torch.randn(1, 4, 1000, 16)
            >>> page = hfa.show(hfa.attention(q, q, q, causal=True)[1]).to_html(heads=[(0, 3)])
            >>> "<html" in page
            True
        """
        asked = [] if heads is None else list(dict.fromkeys(self._places_of(head_pairs(heads))))
        bins = summaries.bins_for(len(self._heads) * len(self._items))
        by_item: list[dict[Head, HeadData]] = []
        with torch.no_grad():
            for number, item in enumerate(self._items):
                found = (summaries.summarise(item, self._layer(number, layer), bins, False) for layer in item.layers)
                by_item.append(self._heads_of(item, itertools.chain.from_iterable(found)))
            order = list(dict.fromkeys([*asked, *_by_interest(by_item[0]), *self._heads]))
            ranked = [own[head] for head in order for own in by_item]
            details = details_of(ranked, len(asked) * len(by_item), moved=self._moved)
        return self._page(by_item, details, first=self._heads.index(order[0]))

    def _places_of(self, addresses: list[Head]) -> Iterator[Head]:
        places = {plane.address: place for item in self._items for place, plane in planes_of(item.layers).items()}
        for number, head in addresses:
            layer = layer_number(dict.fromkeys(layer for layer, _ in places), number, "heads")
            if (layer, head) not in places:
                there = [each for own, each in places if own == layer]
                raise ValueError(f"`heads` names head {head} of layer {layer}, which has {there} here.")
            yield places[layer, head]

    def _heads_of(self, item: Item, found: Iterable[summaries.HeadSummary] = ()) -> dict[Head, HeadData]:
        rows = item.keys if item.has_one_axis else item.rows
        return {
            (layer, head): HeadData(layer, head, rows, item.keys, item.layers[layer][head], summary)
            for (layer, head), summary in itertools.zip_longest(self._heads, found)
        }

    def _page(self, by_item: Iterable[dict[Head, HeadData]], details: Details, **more: Any) -> str:
        items = [
            packed_item([*heads.values()], details, len(summaries.sampled_rows(item)), item.padding, item.pictures)
            for item, heads in zip(self._items, by_item)
        ]
        records = [record_of(*item.layers.values()) for item in self._items]
        places = list(map(batch_index_of, records))
        are_known = None not in places and len(set(places)) == len(places)
        for number, (item, packed) in enumerate(zip(self._items, items)):
            packed["name"] = str(places[number]) if are_known else f"[{number}]"
            for axis in packed["axes"] if records[number] is None else ():
                axis["by_place"] = axis["tokens"] is None
            for sheet, plane in zip(packed["sheets"], planes_of(item.layers).values()):
                sheet |= _packed_plane(plane)
        return packing.document(self._title, self._subtitle, items, **more)

    def _moved(self, attention: Tensor) -> Tensor:
        """Puts a map on the chosen device, unless it holds float64, which MPS lacks and no GPU kernel takes."""
        if self._device is None or any(each.dtype == torch.float64 for each in trees.walk(as_lazy(attention).node)):
            return attention
        return attention.to(self._device)

    def _layer(self, item: int, layer: int) -> Tensor:
        if self._last_layer is None or self._last_layer[0] != (item, layer):
            self._last_layer = (item, layer), self._moved(self._items[item].layers[layer])
        return self._last_layer[1]

    def _live_page(self, kind: str) -> str:
        limits = {"side": tiles.SIDE, "read": tiles.MOST_READ // 2, "held": tiles.MOST_HELD}
        return self._page(map(self._heads_of, self._items), {}, live=kind, limits=limits)

    @torch.no_grad()
    def _answer(self, request: Any) -> bytes:
        """Answers a live page: with a tile's sums, or if it names no head, with a layer's summaries as JSON."""
        if not isinstance(request, Mapping):
            raise ValueError("A request must be a JSON object.")
        number, layer = (tiles.whole_number(request, name) for name in ("item", "layer"))
        if number >= len(self._items) or layer not in (item := self._items[number]).layers:
            raise ValueError(f"There is no layer {layer} in item {number}.")
        if "head" not in request:
            found = summaries.summarise(item, self._layer(number, layer), _LIVE_BINS, True)
            return json.dumps([summary.packed() for summary in found]).encode()
        if (layer, head := tiles.whole_number(request, "head")) not in self._heads:
            raise ValueError(f"There is no head {head} in layer {layer}.")
        tile = tiles.Tile.of(request, *item.layers[layer].shape[1:])
        return tile.sums(self._layer(number, layer)[head]).numpy().tobytes()

    @functools.cached_property
    def _widget(self) -> Any:
        """The live widget, or None if an offline page holds every head exactly, since that page outlives the kernel."""
        sizes = (exact_size(head) for item in self._items for head in self._heads_of(item).values())
        fits = all(total <= ROOM for total in itertools.accumulate(sizes))
        if fits or importlib.util.find_spec("anywidget") is None:
            return None
        from .widget import ExplorerWidget

        return ExplorerWidget(self._live_page("widget"), self._answer)

    def _ipython_display_(self) -> None:
        """A widget dies with its kernel, so a picture goes before it, which the widget hides while it lives."""
        from IPython.display import display

        if self._widget is None:
            display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)
            return
        name = next(iter(planes_of(self._items[0].layers).values())).name or "The first matrix"
        notes = [f"{name}.", "Run this cell to explore every head: that needs a running kernel."]
        still = captioned_picture(self._layer(0, self._heads[0][0])[0], repr(self), notes, _STILL_SIDE)
        display({"text/plain": repr(self), "text/html": f'<div class="{self._widget.still}">{still}</div>'}, raw=True)
        display(self._widget)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return {} if self._widget is None else self._widget._repr_mimebundle_(**options)

    def _repr_html_(self) -> str | None:
        return packing.in_a_frame(self.to_html()) if self._widget is None else None

    def __repr__(self) -> str:
        item = self._items[0]
        counts = {"item": len(self._items), "layer": len(item.layers), "head": len(self._heads)}
        parts = [f"{n:,} {name}{'s' * (n != 1)}" for name, n in counts.items() if name != "item" or n > 1]
        return f"Explorer({', '.join(parts)}, {len(item.rows.positions):,} x {len(item.keys.positions):,} tokens)"


def _packed_plane(plane: Plane) -> dict[str, Any]:
    return {
        "address": "{}.{}".format(*plane.address),
        "name": plane.name,
        "label": plane.label,
        "shares": plane.is_shares,
    }


def _by_interest(heads: dict[Head, HeadData]) -> list[Head]:
    """Interleaves three rankings of the heads: by induction score, by previous-token score and by low entropy."""
    rankings = []
    for name, sign in _RANKINGS:
        scores = {head: data.summary.figure(name) for head, data in heads.items() if data.summary}
        if known := {head: sign * score for head, score in scores.items() if score is not None}:
            rankings.append(sorted(known, key=known.__getitem__))
    return [head for equals in zip(*rankings) for head in equals]
