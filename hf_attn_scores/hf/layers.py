"""Finds a model's attention modules, by path or by layer number."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..engines.selection import LayerError, layer_number
from . import compat

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@functools.cache
def _is_attention(module_class: type) -> bool:
    methods = (value for base in module_class.__mro__ for value in vars(base).values() if inspect.isfunction(value))
    return not issubclass(module_class, PreTrainedModel) and any(map(compat.routes_attention, methods))


def transformers_model(model: nn.Module) -> PreTrainedModel | None:
    """Returns `model` itself, or the model that PEFT, DDP or torch.compile has wrapped."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts `model` in eval mode, and afterwards gives each module its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


class AttentionLayers:
    """Lists a model's attention modules: `modules` by path, and in `numbered` the main stack's paths by layer."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a model, not {type(model).__name__}. For a pipeline, pass its .model.")
        self._model_name = type(model).__name__
        self.modules = {path: module for path, module in model.named_modules() if _is_attention(type(module))}  # type: ignore[arg-type]
        if not self.modules:
            raise ValueError(
                f"{self._model_name} has no layer that goes through Transformers' AttentionInterface, so flash_scores "
                "cannot see its attention. Use output_attentions=True, which gives eager's dense maps."
            )
        stack = self._main_stack(model)
        self.numbered = _number(stack)
        self.head_shards = _head_shards(model, stack[0])

    def _main_stack(self, model: nn.Module) -> list[str]:
        """Finds the decoder's self-attention, or the only stack. A layer creates it before its cross-attention."""
        inner = transformers_model(model)
        in_decoder = set(inner.get_decoder().modules()) if inner is not None and inner.get_decoder() else set()
        paths = [path for path, module in self.modules.items() if module in in_decoder] or list(self.modules)
        return [path for path in paths if _NUMBER.sub("#", path) == _NUMBER.sub("#", paths[0])]

    def path_of(self, layer: Any) -> str:
        """Returns the path of a layer that a user has named by its number or by its path."""
        if isinstance(layer, str):
            if layer not in self.modules:
                raise LayerError(
                    f"{self._model_name} has no attention at {layer!r}. One path is {next(iter(self.modules))!r}."
                )
            return layer
        return layer_path(self.numbered, layer)

    def running_flash_scores(self, paths: list[str] | None) -> list[str]:
        """Returns `paths`, or by default all that run flash_scores. Raises if a named one does not, or none does."""
        others = {
            path: name
            for path in paths or self.modules
            if (name := compat.implementation_of(self.modules[path])) not in (compat.NAME, None)
        }
        running = [path for path in (self.modules if paths is None else paths) if path not in others]
        if others and (paths or not running):
            path, name = next(iter(others.items()))
            raise ValueError(
                f"{path} runs {name!r} attention. Load the model with attn_implementation={compat.NAME!r}, or call "
                f"model.set_attn_implementation({compat.NAME!r})."
            )
        return running


def layer_path(numbered: dict[int, str], layer: Any) -> str:
    """Returns the path that `numbered` has for a layer number, which may count from the end."""
    try:
        number = operator.index(layer)
    except TypeError:
        raise TypeError(f"A layer is a number or a module's path, not {layer!r}.") from None
    return numbered[layer_number(numbered, number)]


def _head_shards(model: nn.Module, path: str) -> int:
    """Counts the processes that divide this module's heads. Some tensor-parallel plans leave attention whole."""
    inner, name = transformers_model(model), path.rpartition(".")[2]
    if inner is None or not inner.tp_size:
        return 1
    is_divided = any(f".{name}." in key and style == "colwise" for key, style in inner.tp_plan.items())
    return inner.tp_size if is_divided else 1


def _number(paths: list[str]) -> dict[int, str]:
    """Numbers layers as their paths do, since a hybrid model has attention in only some. Stages are counted through."""
    for numbers in zip(*(map(int, _NUMBER.findall(path)) for path in paths)):
        if len(set(numbers)) == len(paths):
            return dict(zip(numbers, paths))
    return dict(enumerate(paths))
