"""Which of a model's layers and heads an edit changes, and what its positions count in each."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...engines.selection import check_heads, chosen_heads
from ..layers import AttentionLayers, transformers_model
from ..stacks import Role, has_heads

_HEAD_COUNTS = ("num_heads", "n_heads", "num_attention_heads")


def targets_of(
    found: AttentionLayers, layers: Any, heads: Any, names_keys: bool, names_queries: bool
) -> dict[str, tuple[Role, tuple[int, ...] | None]]:
    """The path of each module to edit, with its role and its heads (None for all)."""
    if heads is not None and found.head_shards > 1:
        raise ValueError("`heads` cannot be edited while they are divided among processes. Load without tp_plan.")

    def by_default() -> list[str]:
        return _default_paths(found, transformers_model(found.model), names_keys, names_queries)

    chosen = chosen_heads(layers, heads, lambda layer, _: found.path_of(layer), by_default)
    found.visible(list(chosen))
    for path, own in chosen.items():
        if own is not None and (count := head_count(found.module_at(path))) is not None:
            check_heads(own, count)
    return {path: (found.roles.get(path, "other"), own and tuple(own)) for path, own in chosen.items()}  # type: ignore[misc]


def head_count(module: nn.Module) -> int | None:
    """A layer's number of heads, if the layer or its config states it. Each call checks the heads again."""
    owners = (module, getattr(module, "config", None)) if has_heads(module) else ()
    counts = (getattr(owner, name, None) for owner in owners for name in _HEAD_COUNTS)
    return next((count for count in counts if isinstance(count, int)), None)


def _default_paths(found: AttentionLayers, model: Any, names_keys: bool, names_queries: bool) -> list[str]:
    """The layers in which the positions that were named are those of the model's input."""
    roles = found.roles
    if not (roles and (names_keys or names_queries)):
        return found.chosen(None, every_tower=True)
    if model is None or not model.config.is_encoder_decoder:
        if "main" not in roles.values():
            raise ValueError(f"Say which `layers` of this model to edit: {found.structure.why_unnumbered}.")
        return [path for path, role in roles.items() if role == "main"]
    if names_queries or not {"encoder", "cross"} <= set(roles.values()):
        examples = ", ".join(repr(next(p for p in roles if roles[p] == role)) for role in dict.fromkeys(roles.values()))
        unseen = "" if names_queries else " Not every layer that reads the encoder's tokens can be seen or told apart."
        raise ValueError(
            "This model has an encoder's positions and a decoder's, so say which `layers` to edit: numbers for the "
            f"decoder's self-attention, or paths such as {examples}.{unseen}"
        )
    return [path for path, role in roles.items() if role in ("encoder", "cross")]
