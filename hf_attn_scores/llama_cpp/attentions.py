"""Implements `capture`, which gives the attention of whatever a Llama reads and writes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..engines.selection import Heads, LayerError, Layers, Readout, Rows, Selection, layer_number
from .recording import Recording
from .tap import tap_of


class Attentions(Mapping[int, Any]):
    """Maps each captured layer's number to its map or its readout, which is made when it is first read.

    A negative number counts from the last captured layer.

    Raises:
        KeyError: The layer that is looked up was not captured.
        RuntimeError: The Llama has read nothing under `capture`.

    Example:
        >>> # Given `hfa`, and a `llama` with SmolLM2-135M-Instruct in it.
        >>> with hfa.llama_cpp.capture(llama, layers=[3, 7], readout="entropy") as attentions:
        ...     _ = llama.create_completion("The capital of France is", max_tokens=1)
        >>> list(attentions), attentions[-1].shape
        ([3, 7], torch.Size([1, 9, 5]))
    """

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
        try:
            layer = layer_number(self, layer)
        except (LayerError, TypeError):
            raise LayerError(f"Layer {layer!r} was not captured. These were: {list(self)}.") from None
        if layer in self._final:
            return self._final[layer]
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

    Args:
        llama: The model. On first use its context is made anew, and keeps its state.
        layers: Layer numbers. By default all.
        heads: Head numbers, for each of `layers`, or ``(layer, head)`` pairs. By default all.
        rows: A slice of positions, or "generated" for the rows that produced a token. By default all.
        readout: What to reduce each map to: "entropy", "varentropy", "sink_mass", "max_logit", "column_sum" or
            "column_max". With a list of these, each layer gives a dict.

    Yields:
        `Attentions`, where ``attentions[layer]`` is an AttentionMap [1, heads, rows, tokens] over the tokens in the
        context, or its readout. Inside the block that is as they stand; afterwards, as they stood at its end.

    Raises:
        TypeError: `llama` is not a Llama, or an option has the wrong form.
        ValueError: An option names a layer, a head or a readout that is not there, or the Llama is closed, takes
            images, is an encoder-decoder, has a callback of its own or splits its tensors between GPUs.
        RuntimeError: This build of llama.cpp or this model's graph is not known, or our native library is missing.

    Example:
        >>> # Given `hfa`, and a `llama` with SmolLM2-135M-Instruct in it.
        >>> with hfa.llama_cpp.capture(llama, heads=[(18, 6)], rows="generated") as attentions:
        ...     _ = llama.create_completion("The capital of France is", max_tokens=1)
        >>> attentions[18].shape
        torch.Size([1, 1, 1, 5])
    """
    with capture_selection(llama, Selection.of(tap_of(llama).heads, layers, heads, rows, readout)) as attentions:
        yield attentions


@contextlib.contextmanager
def capture_selection(llama: Any, selection: Selection) -> Iterator[Attentions]:
    """Does the work of `capture`, for a selection that has been checked."""
    recording = Recording(selection.heads)
    attentions = Attentions(llama, recording, selection)
    try:
        with tap_of(llama).recording(llama, recording):
            yield attentions
    finally:
        attentions._close()
