"""hf_attn_scores.edit: a block within which a model's attention is changed."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from ..modules.checkpoints import Lease, Scope
from . import compat
from .edits.layer_edits import Edit, LayerEdit
from .edits.positions import Bias, Positions
from .edits.targets import targets_of
from .enabling import enabled_for
from .layer_state import attached
from .layers import AttentionLayers, runs_our_function

_being_edited: dict[Scope, list[nn.Module]] = {}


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
    back from the end of the prompt, and a slice with no end takes in the tokens that are generated. Tokens in a cache
    that is passed in, and PEFT's virtual tokens, come first.

    Args:
        model: Any ``nn.Module``. It is enabled for the block. Outside Transformers, a position is a row or a column
            of the layer's own map.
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
        KeyError: The model has no attention at one of `layers`, or a number could mean several of its stacks.
        TypeError: `model` is not a model, or an option is of the wrong kind.
        ValueError: A layer's attention was not seen, or a head, a position or a shape does not fit.
            What depends on the input is raised by the model's call, as is a key whose token cannot be known.

    Example:
        >>> inputs = tokenizer("The capital of France is", return_tensors="pt")
        >>> with hfa.edit(model, keys=[3], queries=[-1]):  # the last token may not look at "France"
        ...     attentions = model(**inputs, output_attentions=True).attentions
        >>> float(torch.stack(attentions)[..., -1, 3].detach().max())
        0.0
    """
    with editing(model, Edit(Positions("keys", keys), Positions("queries", queries), Bias(bias)), layers, heads):
        yield


@contextlib.contextmanager
def editing(model: nn.Module, asked: Edit, layers: Any = None, heads: Any = None) -> Iterator[None]:
    """Does the work of `edit`, for options that have been read."""
    found = AttentionLayers(model)
    targets = targets_of(found, layers, heads, asked.names_keys, not asked.queries.is_all)
    makers = {path: functools.partial(LayerEdit, asked, role, own) for path, (role, own) in targets.items()}
    is_named = layers is not None or len({own for _, own in targets.values()}) > 1
    with changing(found, "edit", makers, list(targets) if is_named else []):
        yield


@contextlib.contextmanager
def changing(
    layers: AttentionLayers,
    verb: Literal["edit", "patch"],
    makers: Mapping[str, Callable[[Scope], Any]],
    named: list[str],
) -> Iterator[None]:
    """Attaches an edit or a patch to each path's module, for a block and for the recomputing of its checkpoints."""
    _guard_implementations()
    attachment = contextlib.ExitStack()
    lease = Lease(attachment.close)
    scope = Scope(lease)
    changes = {layers.module_at(path): make(scope) for path, make in makers.items()}
    attachment.enter_context(attached("edits" if verb == "edit" else "patches", changes))
    _being_edited[scope] = list(filter(runs_our_function, changes))
    attachment.callback(_being_edited.pop, scope)
    try:
        with enabled_for(layers, list(makers), named, verb):
            yield
    finally:
        scope.is_open = False
        del lease


@functools.cache
def _guard_implementations() -> None:
    compat.guard_changes_of_implementation(_refuse_to_lose_edits)


def _refuse_to_lose_edits() -> None:
    names = {compat.implementation_of(module) for modules in list(_being_edited.values()) for module in modules}
    if others := names - {compat.NAME, None}:
        raise ValueError(
            f"This model is inside an `edit` or `patch` block, or a checkpoint has yet to repeat one, and "
            f"{others.pop()!r} attention would ignore it. It stays on {compat.NAME!r}: change it after the block and "
            "backward()."
        )
