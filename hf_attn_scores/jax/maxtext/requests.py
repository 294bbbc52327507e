"""Implements `capture`, for a program that runs a MaxText model's steps itself."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from ...engines.selection import Heads, Layers, Readout, Rows, Selection
from ...vllm import protocol
from ...vllm.sequence import CapturedSequence
from . import seam, tap


class Requests(Mapping[Hashable, dict[int, Any]]):
    """Maps each request's name to its attentions so far: a dict from a layer's number to its map or its readout."""

    def __init__(self, model: Any, layers: dict[int, seam.MaxTextLayer], selection: Selection) -> None:
        self._model, self._layers, self._order = model, layers, protocol.Order("", selection)
        self._sequences: dict[Hashable, CapturedSequence] = {}
        self._lengths: dict[Hashable, int] = {}

    @contextlib.contextmanager
    def step(self, batch: Mapping[Hashable, int]) -> Iterator[None]:
        """Capture the one run of the model that the block makes.

        If the host fails to keep a request's queries and keys, the step goes on, and reading that request raises.

        Args:
            batch: The name of each request in it, in the batch's order, with the length of its whole prompt.

        Raises:
            TypeError: `batch` is not such a dict.
            ValueError: The batch has another number of requests, or the model ran twice.
            RuntimeError: The model did not run, or a request begins with tokens that we did not see.
        """
        if not isinstance(batch, Mapping) or not all(hasattr(n, "__index__") and n > 0 for n in batch.values()):
            raise TypeError(f"`batch` must map each request's name to its prompt's length, not be {batch!r:.60}.")
        numbers = self._order.selection.heads.keys()
        try:
            with tap.tapped(self._model, numbers) as arrivals:
                yield
        except tap.LostStepError as error:
            for sequence in self._sequences_of(batch):
                sequence.fail(str(error))
            return
        places = dict(zip(batch, tap.places_in(arrivals, numbers, len(batch))))
        for name, (tokens, length) in places.items():
            has_failed = name in self._sequences and self._sequences[name].failure
            if not has_failed and (seen := self._lengths.get(name, 0)) < length - len(tokens):
                raise RuntimeError(
                    f"Request {name!r} goes on from token {length - len(tokens)}, but only {seen} were captured. "
                    "Name the requests in the batch's order, capture every step, and turn prefix caching off."
                )
        self._lengths |= {name: length for name, (_, length) in places.items()}
        tap.deliver(arrivals, self._layers, self._sequences_of(batch))

    def _sequences_of(self, batch: Mapping[Hashable, int]) -> list[CapturedSequence]:
        for name in (name for name in batch if name not in self._sequences):
            self._sequences[name] = CapturedSequence(self._order, int(batch[name]), self._layers, torch.device("cpu"))
        return [self._sequences[name] for name in batch]

    def pop(self, name: Hashable) -> dict[int, Any]:
        """Give a request's attentions, and free what was kept of it, even if its capture failed."""
        try:
            return self[name]
        finally:
            self._sequences.pop(name, None)
            self._lengths.pop(name, None)

    def __getitem__(self, name: Hashable) -> dict[int, Any]:
        if failure := self._sequences[name].failure:
            raise RuntimeError(f"Attention was not captured: {failure}.")
        return {layer: result for layer, (_, result) in self._sequences[name].result(self._lengths[name]).items()}

    def __contains__(self, name: object) -> bool:
        return name in self._sequences

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._sequences)

    def __len__(self) -> int:
        return len(self._sequences)

    def __repr__(self) -> str:
        return f"Requests({list(self)})"


def capture(
    model: Any, *, layers: Layers = None, heads: Heads = None, rows: Rows = None, readout: Readout = None
) -> Requests:
    """Capture the attention of a MaxText model whose steps you run yourself. Under vLLM, use `Worker`.

    Run each step, jitted or not, in ``with requests.step({name: prompt_length, ...})``, naming the batch's requests
    in order. Steps outside such a block are untouched.

    Args:
        model: The NNX module that each step calls, such as a Transformer or one Attention, with
            ``attention="vllm_rpa"``.
        layers: Layer numbers. By default all.
        heads: Head numbers, for each of `layers`, or ``(layer, head)`` pairs. By default all.
        rows: A slice of positions, or "generated" for the rows that produced a token. By default all.
        readout: What to reduce each map to: "entropy", "varentropy", "sink_mass", "max_logit", "column_sum" or
            "column_max". With a list of these, each layer gives a dict.

    Returns:
        A mapping, where ``requests[name][layer]`` is an AttentionMap [1, heads, rows, tokens] over the request's
        tokens so far, or its readout. ``requests.pop(name)`` also frees the request.

    Raises:
        TypeError: `model` is not MaxText's, or an option has the wrong form.
        ValueError: An option names a layer, a head or a readout that is not there, or the model runs in a way that
            cannot be captured, such as with context or data parallelism.
        RuntimeError: This release of MaxText or tpu-inference is not laid out as we know it.

    Example:
        >>> # Given a MaxText `model`, and a function `run` that makes one step of it over so many new tokens.
        >>> requests = hfa.jax.maxtext.capture(model, layers=[1], heads=[0, 5])
        >>> with requests.step({"first": 20, "second": 7}):
        ...     hidden = run({"first": 20, "second": 7})
        >>> requests["second"][1].shape
        torch.Size([1, 2, 7, 7])
    """
    found = seam.layers_of(model)
    described = protocol.Model([protocol.describe(found)])
    return Requests(model, found, described.select(layers=layers, heads=heads, rows=rows, readout=readout))
