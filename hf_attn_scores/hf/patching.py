"""hf_attn_scores.patch: a block within which a function of the user's changes a model's attention weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from .editing import changing
from .edits.patches import LayerPatch
from .layers import AttentionLayers


@contextlib.contextmanager
def patch(
    model: nn.Module, fn: Callable[[Any], Any], layers: Iterable[int | str] | int | str | None = None
) -> Iterator[None]:
    """Replace attention weights while the model runs: each layer's output becomes ``fn(weights) @ values``.

    It takes linear memory, has gradients, and holds in `generate`. Weights that are detached, or taken from another
    pass for all heads or some, stay in the kernel. Other maths is streamed. Nothing renormalises, dropout comes after
    `fn`, and `attentions` and `record` show what it returned. Blocks nest. Calls from every thread are patched.

    Args:
        model: Any ``nn.Module``. It is enabled for the block.
        fn: Takes an AttentionMap [B, H, Q, K]. It returns a map or a tensor of that shape, or None after writing in
            place. A gradient checkpoint calls it again in the backward pass.
        layers: Module paths, or numbers of the decoder's self-attention layers (or of the only stack). By default
            every attention module.

    Yields:
        Nothing. The model is as it was once the block ends, by an exception too.

    Raises:
        KeyError: The model has no attention at one of `layers`, or a number could mean several of its stacks.
        TypeError: `model` is not a module, `fn` is not a function, or `fn` returns something else than weights.
        ValueError: `fn` returns another shape, or a layer's attention was not seen.

    Example:
        >>> clean = tokenizer("The capital of France is", return_tensors="pt")
        >>> with hfa.record(model, layers=[12]) as maps:
        ...     _ = model(**clean)
        >>> def swap_one_head(weights):
        ...     weights[:, 3] = maps[12][0][:, 3]
        >>> with hfa.patch(model, swap_one_head, layers=[12]):
        ...     logits = model(**tokenizer("The capital of Spain is", return_tensors="pt")).logits
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function of an attention map, such as torch.detach, not {fn!r}.")
    found = AttentionLayers(model)
    paths = found.chosen(layers, every_tower=True)
    with changing(
        found, "patch", dict.fromkeys(paths, lambda scope: LayerPatch(fn, scope)), [] if layers is None else paths
    ):
        yield
