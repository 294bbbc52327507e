"""Finds a model's attention modules, by path or by layer number."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..engines.selection import LayerError, layer_number
from . import compat
from .stacks import structure_of


@functools.cache
def _is_attention(module_class: type) -> bool:
    methods = (value for base in module_class.__mro__ for value in vars(base).values() if inspect.isfunction(value))
    return not issubclass(module_class, PreTrainedModel) and any(map(compat.routes_attention, methods))


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that go through AttentionInterface, by path."""
    return {path: module for path, module in model.named_modules() if _is_attention(type(module))}  # type: ignore[arg-type]


def transformers_model(model: nn.Module) -> PreTrainedModel | None:
    """Returns `model` itself, or the model that PEFT, DDP or torch.compile has wrapped."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def virtual_tokens(model: Any) -> int:
    """How many positions a PEFT model puts before the prompt, by prompt tuning, prefix tuning or their like."""
    config = getattr(model, "active_peft_config", None)
    # `disable_adapter` leaves the config as it is.
    is_on = getattr(config, "is_prompt_learning", False) and model.forward != model.base_model.forward
    return config.num_virtual_tokens if config is not None and is_on else 0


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
    """Lists a model's attention modules: `modules` and `roles` by path, and in `numbered` the main stack's paths."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a model, not {type(model).__name__}. For a pipeline, pass its .model.")
        self._model_name = type(model).__name__
        self.modules = attention_modules(model)
        if not self.modules:
            raise ValueError(
                f"{self._model_name} has no layer that goes through Transformers' AttentionInterface, so flash_scores "
                "cannot see its attention. Use output_attentions=True, which gives eager's dense maps."
            )
        self.structure = structure_of(model, transformers_model(model), self.modules)
        self.roles = self.structure.roles
        self.head_shards = _head_shards(model, next(iter(self.structure.numbered.values() or self.modules)))

    @property
    def numbered(self) -> dict[int, str]:
        """Raises if this model's layers have no numbers."""
        return checked_numbers(self.structure.numbered, self.structure.why_unnumbered)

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


def checked_numbers(numbered: dict[int, str], why_unnumbered: str) -> dict[int, str]:
    if not numbered:
        raise LayerError(f"This model's layers have no numbers: {why_unnumbered}.")
    return numbered


def layer_path(numbered: dict[int, str], layer: Any) -> str:
    """Returns the path that `numbered` has for a layer number, which may count from the end."""
    if not hasattr(layer, "__index__"):
        raise TypeError(f"A layer is a number or a module's path, not {layer!r}.")
    return numbered[layer_number(numbered, layer)]


def _head_shards(model: nn.Module, path: str) -> int:
    """Counts the processes that divide this module's heads. Some tensor-parallel plans leave attention whole."""
    inner, name = transformers_model(model), path.rpartition(".")[2]
    if inner is None or not inner.tp_size:
        return 1
    is_divided = any(f".{name}." in key and style == "colwise" for key, style in inner.tp_plan.items())
    return inner.tp_size if is_divided else 1
