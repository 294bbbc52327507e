"""nn.TransformerEncoder drops padding in inference, by nesting its input, but only where it finds no mode."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_length: contextvars.ContextVar[int] = contextvars.ContextVar("length", default=0)  # of the input, with its padding


def may_nest(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    if not isinstance(module, nn.TransformerEncoder) or type(module).forward is not nn.TransformerEncoder.forward:
        return False
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args)) | kwargs
    return not module.training and given.get("mask") is None and given.get("src_key_padding_mask") is not None


def run_encoder(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    source = args[0] if args else kwargs["src"]
    token = _length.set(0 if source.is_nested else source.shape[-2])
    try:
        return function(*args, **kwargs)
    finally:
        _length.reset(token)


def is_nested_layer(module: nn.Module, args: Any) -> bool:
    return isinstance(module, nn.TransformerEncoderLayer) and bool(args) and args[0].is_nested


def run_layer(function: Callable[..., Tensor], source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs an encoder's layer on the padded form of a nested input, so that its map has the input's positions."""
    lengths = [len(each) for each in source.unbind()]
    padded = source.to_padded_tensor(0.0, (len(lengths), max(_length.get(), *lengths), source.size(2)))
    is_padding = (
        torch.arange(padded.shape[1], device=padded.device) >= torch.tensor(lengths, device=padded.device)[:, None]
    )
    out = function(padded, *args, **(kwargs | {"src_key_padding_mask": is_padding}))
    return torch.nested.as_nested_tensor([each[:length] for each, length in zip(out, lengths)])
