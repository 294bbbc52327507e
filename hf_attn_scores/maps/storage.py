"""Saving maps to a safetensors file, and opening them without the model."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from . import encoding
from .lazy import Lazy
from .tensor import AttentionMap, unwrap, wrap
from .whole_files import replacing

_METADATA_KEY = "hf_attn_scores"


def _convert(value: Any, kind: type, convert: Any) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _convert(item, kind, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_convert(item, kind, convert) for item in value)
    return value


def _separate(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors takes only contiguous tensors that share no memory."""
    storages, separate = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if address in storages else tensor
        storages.add(address)
    return separate


def _is_special(path: str | os.PathLike[str]) -> bool:
    file = Path(path).expanduser()
    return file.exists() and not (file.is_file() or file.is_dir())


def save(attentions: Any, path: str | os.PathLike[str]) -> None:
    """Write a map, or any lists, tuples and dicts of maps and plain tensors, to one file.

    The file holds queries and keys rather than probabilities, so its size is linear in length. It appears whole or
    not at all: a failed save leaves an earlier file as it was, and the next save in that folder clears up after a
    process that was killed.
    """
    if attentions is None:
        raise ValueError("`attentions` is None. Call the model with output_attentions=True.")
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file name, such as attentions.safetensors.")
    if _is_special(path):
        raise ValueError(f"Cannot save to {path}: it is a pipe, socket or device. Save to a file, and copy that.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {target.parent}.")
    description, tensors = encoding.encode(_convert(attentions, AttentionMap, unwrap))
    with replacing(target) as draft:
        safetensors.torch.save_file(_separate(tensors), draft, metadata={_METADATA_KEY: description})


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, in the same structure, on the CPU. Nothing in the file is executed."""
    source = Path(path).expanduser()
    if _is_special(path):  # opening a pipe would wait for a writer
        raise ValueError(f"Cannot load {path}: it is a pipe, socket or device. Copy it to a file, and load that.")
    source.open("rb").close()  # for Python's own errors about a missing file, a folder or permissions
    try:
        with safetensors.safe_open(source, framework="pt") as file:
            description = (file.metadata() or {}).get(_METADATA_KEY)
            # Copied, since a mapped file that is later overwritten would change the maps.
            tensors = {name: file.get_tensor(name).clone() for name in (file.keys() if description else ())}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"Cannot load {path}: it is truncated, or not a safetensors file ({error}). "
            "Copy it again, or write it with hf_attn_scores.save."
        ) from error
    if description is None:
        raise ValueError(f"Cannot load {path}: it is a safetensors file, but hf_attn_scores.save did not write it.")
    try:
        return _convert(encoding.decode(description, tensors), Lazy, wrap)
    except encoding.NewerFormatError as error:
        raise ValueError(f"Cannot load {path}: {error}. Upgrade hf_attn_scores.") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"Cannot load {path}: it is damaged ({error!r}). Copy or save it again.") from error


def to_bytes(attentions: Any) -> bytes:
    """What `save` would write."""
    description, tensors = encoding.encode(_convert(attentions, AttentionMap, unwrap))
    return safetensors.torch.save(_separate(tensors), metadata={_METADATA_KEY: description})


def from_bytes(content: bytes) -> Any:
    tensors = safetensors.torch.load(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return _convert(encoding.decode(header["__metadata__"][_METADATA_KEY], tensors), Lazy, wrap)
