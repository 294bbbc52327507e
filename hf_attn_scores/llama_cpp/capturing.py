"""hf_attn_scores.llama_cpp.capture: the attention of whatever a Llama reads and writes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..engines.selection import Heads, Layers, Readout, Rows, Selection
from .recording import Recording
from .tap import tap_of


class Attentions(Mapping[int, Any]):
    """For each captured layer's number, its map or its readout."""

    def __init__(self, llama: Any, recording: Recording, selection: Selection) -> None:
        self._llama, self._recording, self._selection = llama, recording, selection
        self._final_length: int | None = None
        self._final: dict[int, Any] = {}

    def _length(self) -> int:
        held = len(self._recording.tokens)
        return min(held, self._llama.n_tokens or held)  # `embed` leaves none in the context

    def _close(self) -> None:
        self._final_length, self._llama = self._length(), None

    def __getitem__(self, layer: int) -> Any:
        numbers = list(self)
        layer = numbers[layer] if isinstance(layer, int) and -len(numbers) <= layer < 0 else layer
        if layer in self._final:
            return self._final[layer]
        if layer not in numbers:
            raise KeyError(f"Layer {layer!r} was not captured. These were: {numbers}.")
        length = self._length() if self._final_length is None else self._final_length
        if not length:
            raise RuntimeError("The Llama has read nothing under `capture`. Call it inside the `with` block.")
        rows = self._selection.row_range(min(self._recording.prompt_length or length, length), length)
        result = self._selection.reduce(self._recording.attention(layer, rows, length))
        if self._final_length is not None:
            self._final[layer] = result
            self._recording.release(layer)
        return result

    def __iter__(self) -> Iterator[int]:
        return iter(self._selection.heads)

    def __len__(self) -> int:
        return len(self._selection.heads)

    def __repr__(self) -> str:
        return f"Attentions(layers {list(self)})"


@contextlib.contextmanager
def capture(
    llama: Any, *, layers: Layers = None, heads: Heads = None, rows: Rows = None, readout: Readout = None
) -> Iterator[Attentions]:
    """Capture attention while a ``llama_cpp.Llama`` runs, through any of its methods.

    Yields the results: ``attentions[layer]`` is an AttentionMap [1, heads, rows, tokens] over the tokens in the
    context. Inside the block that is as they stand; afterwards, as they stood at its end.

    Args:
        llama: The model. On first use its context is made anew, and keeps its state.
        layers: Layer numbers. By default all.
        heads: Head numbers, for each of `layers`, or ``(layer, head)`` pairs. By default all.
        rows: A slice of positions, or "generated" for the rows that produced a token. By default all.
        readout: What to reduce each map to: "entropy", "varentropy", "sink_mass", "max_logit", "column_sum" or
            "column_max". With a list of these, each layer gives a dict.
    """
    with capturing(llama, Selection.of(tap_of(llama).heads, layers, heads, rows, readout)) as attentions:
        yield attentions


@contextlib.contextmanager
def capturing(llama: Any, selection: Selection) -> Iterator[Attentions]:
    recording = Recording(selection.heads)
    attentions = Attentions(llama, recording, selection)
    try:
        with tap_of(llama).recording(llama, recording):
            yield attentions
    finally:
        attentions._close()
