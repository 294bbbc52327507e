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

from ..torch_compat import tree_map_only
from ..whole_files import replacing
from .reading.lazy import Lazy
from .saving import encoding
from .tensor import AttentionMap, unwrap, wrap

_METADATA_KEY = "hf_attn_scores"


def _unwrapped(value: Any) -> Any:
    """`value` as the encoder takes it: in plain lists, tuples and dicts, with a `Lazy` for each map."""

    def opened(leaf: Any) -> Any:
        if isinstance(leaf, AttentionMap):
            return unwrap(leaf)
        plain = dict if isinstance(leaf, Mapping) else list if isinstance(leaf, list) else tuple
        return _unwrapped(plain(leaf))

    # torch would not look inside a BatchEncoding, and would hand a ModelOutput's constructor what is no tensor.
    kinds = (AttentionMap, Mapping, list, tuple)
    return tree_map_only(kinds, opened, value, is_leaf=lambda each: type(each) not in (dict, list, tuple))


def _separate(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Makes the tensors contiguous and unshared, on the CPU, since safetensors takes no others."""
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
    """Writes maps to one safetensors file, which `load` opens without the model.

    The file holds queries and keys rather than probabilities, so its size is linear in length. Of those it holds
    only the batch items, heads, rows and keys that the maps show, or dense values where they are smaller. It appears
    whole or not at all: a failed save leaves an earlier file as it was, and the next save in that folder clears up
    after a process that was killed.

    Args:
        attentions: A map, or any lists, tuples and dicts of maps, plain tensors, numbers, strings and None.
        path: The file to write or replace, in a folder that exists.

    Raises:
        TypeError: `attentions` holds something else, such as a cache.
        ValueError: `attentions` is None, or `path` is a pipe, socket or device.
        OSError: `path` is a folder, its folder is missing, or it cannot be written.

    Example:
        >>> inputs = tokenizer("The capital of France is", return_tensors="pt")
        >>> attentions = model(**inputs, output_attentions=True).attentions
        >>> hfa.save({"layers": attentions, "ids": inputs.input_ids}, "attentions.safetensors")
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
    description, tensors = encoding.encode(_unwrapped(attentions))
    with replacing(target) as draft:
        safetensors.torch.save_file(_separate(tensors), draft, metadata={_METADATA_KEY: description})


def load(path: str | os.PathLike[str]) -> Any:
    """Opens a file that `save` wrote. It needs no model, and nothing in the file is executed.

    Args:
        path: The file, from this release or an earlier one.

    Returns:
        What was saved, on the CPU, with its maps still lazy. Containers come back as plain lists, tuples and dicts, so
        a named tuple is a tuple and a model's output is a dict.

    Raises:
        ValueError: The file is truncated, damaged, from a newer release or not from `save`, or is a pipe, socket or
            device.
        OSError: It is missing or cannot be read.

    Example:
        >>> q = torch.randn(1, 2, 100, 8)
        >>> hfa.save({"layer": hfa.attention(q, q, q)[1]}, "attentions.safetensors")
        >>> hfa.load("attentions.safetensors")
        {'layer': AttentionMap(shape=[1, 2, 100, 100], dtype=torch.float32, device='cpu')}
    """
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
        return tree_map_only(Lazy, wrap, encoding.decode(description, tensors))
    except encoding.NewerFormatError as error:
        raise ValueError(f"Cannot load {path}: {error}. Upgrade hf_attn_scores.") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"Cannot load {path}: it is damaged ({error!r}). Copy or save it again.") from error


def to_bytes(attentions: Any) -> bytes:
    """The content of the file that `save` would write, for sending to another process."""
    description, tensors = encoding.encode(_unwrapped(attentions))
    return safetensors.torch.save(_separate(tensors), metadata={_METADATA_KEY: description})


def from_bytes(content: bytes) -> Any:
    """Opens what `to_bytes` made."""
    tensors = safetensors.torch.load(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return tree_map_only(Lazy, wrap, encoding.decode(header["__metadata__"][_METADATA_KEY], tensors))
