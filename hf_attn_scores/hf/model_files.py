"""What the source files of a model say about its attention: whether it can use ours, and whether it was patched."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from . import compat

_configs_kept_on_eager: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id


def implementation_for(model: PreTrainedModel, requested: str) -> str:
    """What `model` runs when it is given our name, or is passed `compat.STAND_IN` by an outer model."""
    classes = [cls for cls in type(model).__mro__ if issubclass(cls, PreTrainedModel) and cls is not PreTrainedModel]
    files = _files_of(classes)
    is_routed = any(map(compat.file_routes_attention, files))
    if requested is compat.STAND_IN and (not is_routed or id(model.config) in _configs_kept_on_eager):
        return requested
    if not is_routed and any(map(_defines_attention, files)) and any(map(_may_read_the_name, files)):
        _configs_kept_on_eager[id(model.config)] = model.config
        return compat.STAND_IN
    for table in (table for file in files for table in compat.attention_class_tables(file)):
        table.setdefault(compat.NAME, table["eager"])
    return compat.NAME


def _files_of(classes: Any) -> list[ModuleType]:
    return [sys.modules[each.__module__] for each in classes if each.__module__ in sys.modules]


def _defines_attention(file: ModuleType) -> bool:
    return any(
        isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__ == file.__name__
        and not issubclass(value, PreTrainedModel)
        and ("Attention" in name or "Attn" in name)
        for name, value in list(vars(file).items())
    )


def _may_read_the_name(file: ModuleType) -> bool:
    """Whether a file looks at the implementation's name. If not, its config can keep ours for any stock model."""
    try:
        return compat.is_stock(file.__name__) or bool(re.search(r"_attn_impl|create_\w+_mask", inspect.getsource(file)))
    except (OSError, TypeError):  # it was typed into a notebook
        return True


@torch.compiler.assume_constant_result
def has_replaced_eager(module_class: type) -> bool:
    """Whether the eager function that such a layer would call was patched, to read or change the weights."""
    return replaced_eager(module_class) is not None


def replaced_eager(module_class: type) -> compat.Function | None:
    for file, name in _eager_functions(module_class):
        home = getattr(file.get(name), "__globals__", {})
        is_imported = not compat.is_stock(file["__name__"]) and home.get("__name__", "").startswith("transformers")
        if home is not file and not is_imported:
            return file[name]
    return None


@functools.cache
def _eager_functions(module_class: type) -> list[tuple[dict[str, Any], str]]:
    """Where a layer's eager function is: in Transformers, or in remote code (`transformers_modules`)."""
    values = (value for base in module_class.__mro__ for value in vars(base).values())
    methods = [inspect.unwrap(each) for each in values if inspect.isfunction(each) and compat.routes_attention(each)]
    return [
        (method.__globals__, name)
        for method in methods
        for name in method.__code__.co_names
        if name.endswith("eager_attention_forward") and method.__globals__["__name__"].startswith("transformers")
    ]
