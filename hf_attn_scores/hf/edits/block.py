"""hf_attn_scores.edit: a block within which a model's attention is changed."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .. import compat
from ..layer_state import attached, state_of
from .layer_edits import Edit, LayerEdit
from .positions import Bias, Positions
from .targets import targets_of


@contextlib.contextmanager
def edit(
    model: nn.Module,
    keys: slice | Sequence[int] | Tensor | None = None,
    queries: slice | Sequence[int] | Tensor | None = None,
    layers: Iterable[int | str] | int | str | None = None,
    heads: Iterable[int] | Iterable[tuple[int | str, int]] | int | None = None,
    bias: float | Tensor = -math.inf,
) -> Iterator[None]:
    """Hide keys from queries, or steer attention towards them, inside the kernels and in linear memory.

    `bias` is added to the logits of those queries on those keys, after scale and softcap. Blocks nest, and add up. A
    head with every key hidden outputs zero. Calls from every thread are edited.

    Positions are those of `input_ids`, padding included, and stay absolute through `generate`. Negative ones count
    back from the end of the prompt, and a slice with no end takes in the tokens that are generated.

    Args:
        model: A model that was loaded with ``attn_implementation="flash_scores"``.
        keys: A slice, a list of positions, or booleans [N] or [B, N]. By default all.
        queries: The same, for the tokens that look.
        layers: Module paths, or numbers of the decoder's self-attention layers (or of the only stack). By default all
            in which the positions are the input's.
        heads: Numbers, for each of `layers`, or (layer, head) pairs in place of `layers`. By default all.
        bias: A number, or a tensor with a value for each key position, [N] or [B, N]. Positions past N are not edited.
            A tensor may require a gradient.

    Yields:
        Nothing. The model is as it was once the block ends, by an exception too.

    Raises:
        KeyError: The model has no attention at one of `layers`.
        TypeError: `model` is not a model, or an option is of the wrong kind.
        ValueError: The model runs another attention than flash_scores, or a head, a position or a shape does not fit.
            What depends on the input is raised by the model's call.

    Example:
        >>> inputs = tokenizer("The capital of France is", return_tensors="pt")
        >>> with hfa.edit(model, keys=[3], queries=[-1]):  # the last token may not look at "France"
        ...     attentions = model(**inputs, output_attentions=True).attentions
        >>> float(torch.stack(attentions)[..., -1, 3].detach().max())
        0.0
    """
    asked = Edit(Positions("keys", keys), Positions("queries", queries), Bias(bias))
    names_keys = not asked.keys.is_all or asked.bias.is_for_each_key
    targets = targets_of(model, layers, heads, names_keys, not asked.queries.is_all)
    edits = {module: LayerEdit(asked, *target) for module, target in targets.items()}
    with attached("edits", edits), _kept_by_checkpoints(model, edits):
        yield


@contextlib.contextmanager
def _kept_by_checkpoints(model: nn.Module, edits: Mapping[nn.Module, LayerEdit]) -> Iterator[None]:
    """Has a checkpointed layer repeat its edits when it is recomputed, which may be after the block has ended."""

    def edited(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ended = {module: each for module, each in edits.items() if each not in state_of(module).edits}
        with attached("edits", ended):
            return function(*args, **kwargs)

    def checkpoint(original: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(functools.partial(edited, function) if is_open else function, *args, **kwargs)

    name, is_open = compat.CHECKPOINT_FUNCTION, True
    wrappers = {
        module: functools.partial(checkpoint, vars(module)[name]) for module in model.modules() if name in vars(module)
    }
    for module, wrapper in wrappers.items():
        setattr(module, name, wrapper)
    try:
        yield
    finally:
        is_open = False
        for module, wrapper in wrappers.items():
            if getattr(module, name) is wrapper:  # otherwise another thread's block has wrapped it in turn
                setattr(module, name, wrapper.args[0])
