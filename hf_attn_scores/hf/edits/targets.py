"""Which of a model's layers and heads an edit changes, and what its positions count in each."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...engines.selection import check_heads, chosen_heads
from ..layers import AttentionLayers, transformers_model
from .places import Role

_HEAD_COUNTS = ("num_heads", "n_heads", "num_attention_heads")


def targets_of(
    model: nn.Module, layers: Any, heads: Any, names_keys: bool, names_queries: bool
) -> dict[nn.Module, tuple[Role, tuple[int, ...] | None]]:
    """Each module to edit, with its role and its heads (None for all)."""
    found = AttentionLayers(model)
    if heads is not None and found.head_shards > 1:
        raise ValueError("`heads` cannot be edited while they are divided among processes. Load without tp_plan.")
    inner = transformers_model(model)
    roles = roles_of(found, inner)

    def by_default() -> list[str]:
        return _default_paths(roles, inner, names_keys, names_queries)

    chosen = chosen_heads(layers, heads, lambda layer, _: found.path_of(layer), by_default)
    found.running_flash_scores(list(chosen))
    for path, own in chosen.items():
        if own is not None and (count := head_count(found.modules[path])) is not None:
            check_heads(own, count)
    return {found.modules[path]: (roles[path], None if own is None else tuple(own)) for path, own in chosen.items()}


def head_count(module: nn.Module) -> int | None:
    """A layer's heads, if it or its config tells. The call itself checks them again."""
    owners = (module, getattr(module, "config", None)) if _has_heads(module) else ()
    counts = (getattr(owner, name, None) for owner in owners for name in _HEAD_COUNTS)
    return next((count for count in counts if isinstance(count, int)), None)


def _has_heads(module: nn.Module) -> bool:
    """A module with no word of heads uses attention for something other than tokens, such as mixing layers."""
    return any("head" in name for name in vars(module))


def roles_of(found: AttentionLayers, model: Any) -> dict[str, Role]:
    has_encoder = model is not None and model.config.is_encoder_decoder
    in_decoder = set(model.get_decoder().modules()) if has_encoder else set()
    text_config = None if model is None else type(model.config.get_text_config())

    def role(path: str, module: nn.Module) -> Role:
        if path in found.numbered.values() and has_encoder:
            return "text"
        if has_encoder:
            return "cross" if module in in_decoder else "whole"
        if "cross" in path.lower() or getattr(module, "is_cross_attention", False):
            return "cross"
        return "text" if module in of_text else "whole"

    # A model's other towers have configs of their own.
    of_text = {module for module in found.modules.values() if type(getattr(module, "config", None)) is text_config}
    of_text = set(filter(_has_heads, of_text)) or {found.modules[path] for path in found.numbered.values()}
    return {path: role(path, module) for path, module in found.modules.items()}


def _default_paths(roles: dict[str, Role], model: Any, names_keys: bool, names_queries: bool) -> list[str]:
    """The layers in which the positions that were named are those of the model's input."""
    if not (names_keys or names_queries):
        return list(roles)
    if model is None or not model.config.is_encoder_decoder:
        return [path for path, role in roles.items() if role == "text"]
    if names_queries or "cross" not in roles.values():
        examples = ", ".join(repr(next(p for p in roles if roles[p] == role)) for role in dict.fromkeys(roles.values()))
        raise ValueError(
            "This model has an encoder's positions and a decoder's, so say which `layers` to edit: numbers for the "
            f"decoder's self-attention, or paths such as {examples}."
        )
    return [path for path, role in roles.items() if role != "text"]
