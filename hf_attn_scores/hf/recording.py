"""hf_attn_scores.record: readouts that run inside each layer, so that no map outlives it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from ..migrations import set_results_state
from .enabling import enabled_for
from .layer_state import Listener, listening
from .layers import AttentionLayers, checked_numbers, layer_path


class Results(Mapping[str, list[Any]]):
    """For each recorded module's path, a list with one result a forward pass. A layer's number works as a key too."""

    __setstate__ = set_results_state

    def __init__(self, layers: AttentionLayers, paths: list[str]) -> None:
        _, self._numbered, self._why_unnumbered = layers.structure
        self._lists: dict[str, list[Any]] = {path: [] for path in paths if layers.is_in_use(path)}

    def __getitem__(self, layer: str | int) -> list[Any]:
        is_path = isinstance(layer, str)
        path = str(layer) if is_path else layer_path(checked_numbers(self._numbered, self._why_unnumbered), layer)
        if path not in self._lists:
            raise KeyError(f"{layer!r} was not recorded. These were: {', '.join(self._lists)}.")
        return self._lists[path]

    def of_one_pass(self) -> dict[int, Any]:
        """Each layer's only result, by its number. If none that was recorded has a number, they are counted."""
        filled = {path: each for path, each in self._lists.items() if each}
        numbered = {number: filled[path] for number, path in self._numbered.items() if path in filled}
        lists = numbered or dict(enumerate(filled.values()))
        if (most := max(map(len, lists.values()), default=0)) != 1:
            raise ValueError(f"A layer has {most} results here. Pick one pass: [each[0] for each in maps.values()].")
        return {number: each[0] for number, each in lists.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._lists)

    def __len__(self) -> int:
        return len(self._lists)

    def __repr__(self) -> str:
        return f"Results({len(self)} layers, {max(map(len, self._lists.values()), default=0)} forward passes)"


@contextlib.contextmanager
def record(
    model: nn.Module,
    fn: Callable[..., Any] | None = None,
    layers: Iterable[int | str] | int | str | None = None,
    *,
    values: bool = False,
) -> Iterator[Results]:
    """Keep each layer's attention map while the model runs, or only what `fn` makes of it.

    Entropy, varentropy, sink mass and max logit come out of the forward pass itself, or share one more pass where a
    GPU vendor's kernel ran. Calls from every thread are recorded.

    Args:
        model: Any ``nn.Module``. It is enabled for the block.
        fn: Takes an AttentionMap [B, H, Q, K]. By default the map itself is kept.
        layers: Paths of the innermost modules that attend, or numbers of the decoder's self-attention layers (or of
            the only stack). By default every attention module.
        values: Give `fn` the values [B, KV heads, K, size] too. With no `fn`, keep pairs of a map and its values.

    Yields:
        A mapping that fills as the model runs: ``results[12]``, or the module's path, is a list with one entry for
        each time that it attended.

    Raises:
        KeyError: The model has no attention at one of `layers`, or a number could mean several of its stacks.
        TypeError: `model` is not a model, `fn` is not a function, or a layer is neither a number nor a path.
        ValueError: No attention was seen, or one of `layers` matched nothing.

    Example:
        >>> with hfa.record(model, hfa.entropy, layers=[0, -1]) as results:
        ...     _ = model(**tokenizer("The cat sat on the mat", return_tensors="pt"))
        >>> results[-1][0].shape
        torch.Size([1, 9, 6])
    """
    if fn is not None and not callable(fn):
        raise TypeError(f"`fn` must be a function of an attention map, such as hf_attn_scores.entropy, not {fn!r}.")
    found = AttentionLayers(model)
    paths = found.chosen(layers)
    results, read = Results(found, paths), fn or (lambda *given: given if values else given[0])

    def listener(path: str) -> Listener:
        return lambda *given: results._lists.setdefault(path, []).append(read(*given))

    listeners = {found.module_at(path): listener(path) for path in paths}
    with enabled_for(found, paths, [] if layers is None else paths, "record"), listening(listeners, True, values):
        yield results
