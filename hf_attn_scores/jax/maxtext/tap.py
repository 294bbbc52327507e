"""Gets queries and keys out of MaxText's compiled step, which has no output to spare for them.

A host callback carries them. JAX keeps a program for each set of tapped layers, so a step that captures nothing runs
the untapped program, even one that was compiled before the first capture.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...engines.overrides import replaced
from ...engines.scoring import Scoring
from ...vllm.sequence import CapturedSequence
from ..factors import to_torch
from . import seam

_NUMBER = "_hfa_layer"
_tapped_layers = jax.make_user_context(frozenset())
_one_step_at_a_time = threading.Lock()  # a compiled program outlives its capture, so all of them share `_arrived`


class Arrival(NamedTuple):
    """What one layer's kernel was given in one step, for all shards."""

    layer: int
    window: int | None
    scoring: Scoring
    q: np.ndarray  # [tokens, H, D], with the requests one after another, and then padding
    k: np.ndarray
    places: list[tuple[range, int]]  # each request's tokens, and its length once they are added


class LostStepError(RuntimeError):
    """Says that a step ran as usual, but that its queries and keys could not be received."""


_arrived: list[Arrival] = []
_faults: list[str] = []


def _receive(layer: int, window: int | None, scale: float, softcap: float | None, *arrays: Any) -> None:
    try:
        q, k, lengths, edges, distribution, sinks = jax.tree.map(np.array, arrays)
        tokens = itertools.starmap(range, itertools.pairwise(edges[: distribution[-1] + 1].tolist()))
        scoring = Scoring(scale, softcap, None if sinks is None else to_torch(sinks))
        _arrived.append(Arrival(layer, window, scoring, q, k, list(zip(tokens, lengths.tolist()))))
    except Exception as error:  # raised here, it would end the step, and the KV cache that was donated to it
        _faults.append(repr(error))


def _call_numbered(call: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a model's call, and marks each layer with its number. JAX traces a copy, so the marks go on that copy."""
    modules = list(seam.numbered_modules(model)) if _tapped_layers.value else []
    for number, module in modules:
        vars(module)[_NUMBER] = number
    try:
        return call(model, *args, **kwargs)
    finally:
        for _, module in modules:
            del vars(module)[_NUMBER]


def _serve_tapped(serve: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps MaxText's attention method, and intercepts its call of the kernel, where all options are final."""
    if (number := vars(module).get(_NUMBER)) not in _tapped_layers.value:
        return serve(module, *args, **kwargs)
    with replaced(seam.kernel_module(), seam.KERNEL, functools.partial(_send_and_attend, number)):
        return serve(module, *args, **kwargs)


def _send_and_attend(layer: int, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(kernel).bind(*args, **kwargs).arguments
    options = given.get("attention_chunk_size"), given["sm_scale"], given.get("attn_logits_soft_cap")
    arrays = (given[name] for name in ("q", "k", "kv_lens", "cu_q_lens", "distribution", "attention_sink"))
    if given.get("use_causal_mask", True) and given.get("k_scale") is given.get("q_scale") is None:
        jax.debug.callback(functools.partial(_receive, layer, *options), *arrays)
    return kernel(*args, **kwargs)


@contextlib.contextmanager
def tapped(model: Any, layers: Collection[int]) -> Iterator[list[Arrival]]:
    """Taps these layers in the one step that runs in the block. The list is filled when the block ends.

    Raises:
        LostStepError: The block ran to its end, but the host failed to receive a layer.
    """
    arrivals: list[Arrival] = []
    with (
        _one_step_at_a_time,
        _tapped_layers(frozenset(layers)),
        replaced(type(model), "__call__", _call_numbered),
        replaced(seam.attention_class(), seam.METHOD, _serve_tapped),
    ):
        try:
            yield arrivals
        finally:
            try:
                jax.effects_barrier()
            finally:  # nothing may be left for the next step
                arrivals[:], faults = _arrived, _faults.copy()
                del _arrived[:], _faults[:]
    if faults:
        raise LostStepError(faults[0])


def places_in(arrivals: Sequence[Arrival], layers: Collection[int], requests: int) -> list[tuple[range, int]]:
    """Checks that one step of so many requests went through each layer, and says where each request was in it."""
    heard = sorted(arrival.layer for arrival in arrivals)
    if missing := sorted(set(layers).difference(heard)):
        raise seam.moved(f"the step made no plain causal call of {seam.KERNEL} in layers {missing}")
    if len(heard) > len(layers):
        raise ValueError("The model ran more than once in one step. Give each run a step of its own.")
    if len(arrivals[0].places) != requests:
        raise ValueError(f"The step names {requests} requests, but its batch has {len(arrivals[0].places)}.")
    return arrivals[0].places


def deliver(
    arrivals: Sequence[Arrival], layers: Mapping[int, seam.MaxTextLayer], sequences: Sequence[CapturedSequence | None]
) -> None:
    """Gives each of a batch's sequences its own part of a step. None stands for one that is not captured.

    A sequence that cannot keep its part fails alone.
    """
    for number, window, scoring, q, k, places in arrivals:
        layers[number].window, layers[number].last_scoring = window, scoring
        for sequence, (tokens, length) in zip(sequences, places):
            if sequence and (part := sequence.parts.get(number)):
                first = length - len(tokens)
                chosen = (q, sequence.wanted_rows(first, tokens), part.choice.heads), (k, tokens, part.choice.kv_heads)
                values = (memoryview(each[rows.start : rows.stop, heads].tobytes()) for each, rows, heads in chosen)
                try:
                    sequence.add(number, first, *values)
                except Exception as error:
                    sequence.fail(repr(error))
