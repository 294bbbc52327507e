"""hf_attn_scores.record: readouts that run inside each layer, so that no map outlives it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from ..engines.selection import listed
from ..migrations import set_results_state
from .layer_state import Listener, listening
from .layers import AttentionLayers, checked_numbers, layer_path


class Results(Mapping[str, list[Any]]):
    """For each recorded module's path, a list with one result a forward pass. A layer's number works as a key too."""

    __setstate__ = set_results_state

    def __init__(self, layers: AttentionLayers, paths: list[str]) -> None:
        _, self._numbered, self._why_unnumbered = layers.structure
        self._lists: dict[str, list[Any]] = {path: [] for path in paths}

    def __getitem__(self, layer: str | int) -> list[Any]:
        is_path = isinstance(layer, str)
        path = str(layer) if is_path else layer_path(checked_numbers(self._numbered, self._why_unnumbered), layer)
        if path not in self._lists:
            raise KeyError(f"{layer!r} was not recorded. These were: {', '.join(self._lists)}.")
        return self._lists[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._lists)

    def __len__(self) -> int:
        return len(self._lists)

    def __repr__(self) -> str:
        return f"Results({len(self)} layers, {max(map(len, self._lists.values()), default=0)} forward passes)"


@contextlib.contextmanager
def record(
    model: nn.Module, fn: Callable[[Any], Any], layers: Iterable[int | str] | int | str | None = None
) -> Iterator[Results]:
    """Call `fn` on each layer's attention map while the model runs, and keep only what it returns.

    Entropy, varentropy, sink mass and max logit come out of the forward pass itself, or share one more pass where a
    GPU vendor's kernel ran. Calls from every thread are recorded.

    Args:
        model: A model that was loaded with ``attn_implementation="flash_scores"``.
        fn: Takes an AttentionMap [B, H, Q, K].
        layers: Module paths, or numbers of the decoder's self-attention layers (or of the only stack). By default
            every attention module.

    Yields:
        A mapping that fills as the model runs: ``results[12]``, or the module's path, is a list with one entry for
        each forward pass.

    Raises:
        KeyError: The model has no attention at one of `layers`, or a number could mean several of its stacks.
        TypeError: `model` is not a model, `fn` is not a function, or a layer is neither a number nor a path.
        ValueError: The model runs another attention than flash_scores.

    Example:
        >>> with hfa.record(model, hfa.entropy, layers=[0, -1]) as results:
        ...     _ = model(**tokenizer("The cat sat on the mat", return_tensors="pt"))
        >>> results[-1][0].shape
        torch.Size([1, 9, 6])
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function of an attention map, such as hf_attn_scores.entropy, not {fn!r}.")
    found = AttentionLayers(model)
    chosen = None if layers is None else listed("layers", layers)
    paths = found.running_flash_scores(None if chosen is None else list(dict.fromkeys(map(found.path_of, chosen))))
    results = Results(found, paths)

    def listener(path: str) -> Listener:
        return lambda attention: results[path].append(fn(attention))

    with listening({found.modules[path]: listener(path) for path in paths}, to_every_thread=True):
        yield results
