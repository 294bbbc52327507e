"""Finds a model's attention modules, by path or by layer number."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..engines.selection import LayerError, layer_number, listed
from ..modules.entries import is_watched
from ..modules.source import attends_by_itself, signs_in
from . import compat
from .stacks import has_heads, has_taken_the_place_of, paths_around, structure_of


def check_is_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`model` must be a model, not {type(model).__name__}. For a pipeline, pass the module in it: its .model, "
            ".unet or .transformer."
        )


def is_routed(module: nn.Module) -> bool:
    """Whether a module goes through AttentionInterface, and has not been given a `forward` that attends by itself."""
    if not compat.class_routes_attention(type(module)):
        return False
    forward = inspect.unwrap(getattr(module.forward, "__func__", module.forward))
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    return compat.is_stock(home) or not attends_by_itself(module, compat.routes_attention)


def runs_our_function(module: nn.Module) -> bool:
    return is_routed(module) and compat.implementation_of(module) in (compat.NAME, None)


def is_attention(module: nn.Module) -> bool:
    """Whether a module seems to attend, before it has run: by its code, or by its name and some other sign."""
    if compat.class_routes_attention(type(module)):
        return True
    name = type(module).__name__.lower()
    if compat.is_stock(type(module).__module__):  # its other products, such as an indexer's, are not named so
        return "att" in name and signs_in(module).attends
    if (signs := signs_in(module)).attends:
        return True
    is_named = ("attention" in name or "attn" in name) and (has_heads(module) or signs.products > 0)
    return is_named and not any(is_attention(each) for each in module.modules() if each is not module)


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that seem to attend, by path."""
    return {path: module for path, module in model.named_modules() if is_attention(module)}


def transformers_model(model: nn.Module) -> PreTrainedModel | None:
    """Returns `model` itself, or the model that PEFT, DDP or torch.compile has wrapped."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def virtual_tokens(model: Any) -> int:
    """How many positions a PEFT model puts before the prompt, by prompt tuning, prefix tuning or their like."""
    config = getattr(model, "active_peft_config", None)
    # `disable_adapter` leaves the config as it is.
    is_on = getattr(config, "is_prompt_learning", False) and model.forward != model.base_model.forward
    return config.num_virtual_tokens if config is not None and is_on else 0


def input_device(model: Any) -> torch.device:
    """Where a model's inputs go. Weights that are offloaded have no device, and hooks then move the inputs."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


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
        check_is_model(model)
        self.model, self._model_name = model, type(model).__name__
        self.modules = attention_modules(model)
        self.has_our_function = any(map(runs_our_function, self.modules.values()))
        self.structure = structure_of(model, transformers_model(model), self.modules)
        self.roles = self.structure.roles
        self.head_shards = _head_shards(model, next(iter(self.structure.numbered.values() or self.modules), ""))

    @functools.cached_property
    def _every_module(self) -> dict[str, nn.Module]:
        return dict(self.model.named_modules())

    def is_in_use(self, path: str) -> bool:
        """Whether a module seems to attend, and no other has taken its place."""
        around = (self.modules[outer] for outer in paths_around(path) if outer in self.modules)
        return path in self.modules and not any(has_taken_the_place_of(each, self.modules[path]) for each in around)

    def module_at(self, path: str) -> nn.Module:
        return self.modules[path] if path in self.modules else self._every_module[path]

    @property
    def numbered(self) -> dict[int, str]:
        """Raises if this model's layers have no numbers."""
        return checked_numbers(self.structure.numbered, self.structure.why_unnumbered)

    def path_of(self, layer: Any) -> str:
        """Returns the path of a layer that a user has named by its number or by its path."""
        if isinstance(layer, str):
            # A module's code may hide that it attends, so what a call of it does has the last word.
            if layer not in (self.modules if self.has_our_function else self._every_module):
                example = f" One path is {next(iter(self.modules))!r}." if self.modules else ""
                raise LayerError(f"{self._model_name} has no attention at {layer!r}.{example}")
            return layer
        return layer_path(self.numbered, layer)

    def chosen(self, layers: Any, every_tower: bool = False) -> list[str]:
        """The paths of an option `layers`. By default, of all modules that may attend.

        Beside towers that run flash_scores, one that was given another attention counts only with `every_tower`.
        """
        if layers is not None:
            return self.visible(list(dict.fromkeys(map(self.path_of, listed("layers", layers)))))
        if not self.has_our_function:
            return self.visible([*self.modules, *(path for path in self._every_module if path not in self.modules)])
        return self.visible([path for path in self.modules if every_tower or self._runs_flash_scores(path)])

    def visible(self, paths: list[str]) -> list[str]:
        """Returns `paths`. Raises if one of them has been told to use a kernel that cannot be seen."""
        for path in paths:
            name = compat.implementation_of(self.modules.get(path))
            if name not in (None, compat.NAME, "eager", "sdpa"):
                raise _runs_another(path, name)
        return paths

    def _runs_flash_scores(self, path: str) -> bool:
        return runs_our_function(module := self.module_at(path)) or is_watched(module)

    def running_flash_scores(self, paths: list[str]) -> list[str]:
        """Returns `paths`. Raises unless each runs flash_scores, or is enabled."""
        for path in (path for path in paths if not self._runs_flash_scores(path)):
            if not is_routed(module := self.module_at(path)):
                raise ValueError(
                    f"{path} attends in its own code, which is not being watched. Load the model with "
                    f"attn_implementation={compat.NAME!r}, or call hf_attn_scores.enable(model)."
                )
            raise _runs_another(path, str(compat.implementation_of(module)))
        return paths


def _runs_another(path: str, name: str) -> ValueError:
    return ValueError(
        f"{path} runs {name!r} attention. Load the model with attn_implementation={compat.NAME!r}, or call "
        f"model.set_attn_implementation({compat.NAME!r})."
    )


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
