"""Watches the layers of a flash_scores model that attend in their own code, and not through AttentionInterface."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..engines.overrides import intercept
from ..modules import entries
from ..torch_compat import submodule_at
from . import compat
from .layer_state import has_open_blocks
from .layers import attention_modules, is_routed
from .readers import has_hooks
from .stacks import is_named_attention
from .watched import Watching, warn_of_unseen


@dataclasses.dataclass(eq=False)
class _OwnCode(Watching):
    """The `Host` of a model that has chosen flash_scores, for as long as it keeps to that."""

    config: Any = None

    def is_on(self) -> bool:
        return compat.has_chosen_us(self.config)

    def can_skip(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        """A decoding step has one row of weights for each head, which is smaller plain."""
        if not isinstance(module, PreTrainedModel) or has_open_blocks() or torch.is_grad_enabled() or module.training:
            return False
        ids, inputs = args[0] if args else kwargs.get("input_ids"), (*args, *kwargs.values())
        has_other_input = any(isinstance(each, Tensor) and each.is_floating_point() for each in inputs)
        return (
            isinstance(ids, Tensor)
            and ids.shape[1:] == (1,)
            and not (has_other_input or self.config.is_encoder_decoder)
        )

    def wants_maps(self, module: nn.Module, kwargs: dict[str, Any], is_outermost: bool) -> bool:
        if not isinstance(module, PreTrainedModel):
            return is_outermost or has_hooks(module)
        return bool(kwargs.get("output_attentions", getattr(module.config, "output_attentions", True))) or has_hooks(
            module
        )


class _Survey(NamedTuple):
    """What a model's attention modules were when they were last looked at."""

    model: weakref.ref[nn.Module]
    host: _OwnCode
    forwards: list[tuple[tuple[str, ...], int]]  # the steps to each, and the id of the function that it runs


_HAS_CHOSEN_US = "_has_chosen_flash_scores"
_surveys: dict[int, _Survey] = {}  # by the model's id


def register() -> None:
    intercept(PreTrainedModel, "post_init", _then_survey)
    intercept(PreTrainedModel, "__getstate__", _state_of_copy)
    intercept(PreTrainedModel, "__setstate__", _restore_copy)


def _state_of_copy(original: compat.Function, model: PreTrainedModel) -> dict[str, Any]:
    """A pickle would turn the stand-in for our name into an ordinary "eager"."""
    is_told_eager = compat.implementation_of(model) is compat.STAND_IN
    return original(model) | {_HAS_CHOSEN_US: True} if is_told_eager else original(model)


def _restore_copy(original: compat.Function, model: PreTrainedModel, state: dict[str, Any]) -> None:
    if state.pop(_HAS_CHOSEN_US, False):
        compat.give_stand_in(state["config"])
    _then_survey(original, model, state)


def _then_survey(original: compat.Function, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    if compat.has_chosen_us(vars(model).get("config")):
        survey(model, str(compat.implementation_of(model)))
        is_bare = compat.implementation_of(model) is compat.STAND_IN and not _surveys[id(model)].forwards
        if is_bare and (unseen := next(filter(is_named_attention, model.modules()), None)):
            warn_of_unseen(unseen)
    return result


def _forward_of(module: nn.Module | None) -> int:
    return id(module and vars(module).get("forward", type(module).forward))


def survey(model: PreTrainedModel, chosen: str) -> None:
    """Watches what has to be watched: only the layers that need it, if others call our attention function."""
    if (earlier := _surveys.get(id(model))) is None:
        weakref.finalize(model, _surveys.pop, id(model), None)
    else:
        entries.unwatch(model.modules(), earlier.host)
    host, found = _OwnCode(config=model.config), attention_modules(model)
    forwards = [(tuple(path.split(".")), _forward_of(module)) for path, module in found.items()]
    _surveys[id(model)] = _Survey(weakref.ref(model), host, forwards)
    towers = (each for each in model.modules() if isinstance(each, PreTrainedModel) and each.config is not model.config)
    others = {module for tower in towers if not compat.has_chosen_us(tower.config) for module in tower.modules()}
    own = [each for each in found.values() if each not in others and not _calls_us(each, model, chosen)]
    entries.watch([model] if own and len(own) == len(found) else own, host)


def _calls_us(module: nn.Module, model: PreTrainedModel, chosen: str) -> bool:
    name = chosen if getattr(module, "config", None) is model.config else compat.implementation_of(module)
    return is_routed(module) and name is not compat.STAND_IN


def survey_if_changed(config: Any) -> None:
    """Looks again at a model whose attention modules were replaced or patched after it was built."""
    for reference, host, forwards in list(_surveys.values()):
        model = reference() if host.config is config else None
        if model is not None and any(_forward_of(submodule_at(model, steps)) != known for steps, known in forwards):
            survey(model, compat.NAME)
