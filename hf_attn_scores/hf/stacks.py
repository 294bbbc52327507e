"""Sorts a model's attention modules into stacks, and finds the one whose layers have numbers.

The rule: numbers count the self-attention of the decoder, or of the text tower, or of the only stack.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")

# "main" is the self-attention that reads the model's text or only input. "encoder" is what a decoder attends to.
Role = Literal["main", "encoder", "cross", "other"]


class Stack(NamedTuple):
    """A list of blocks with self-attention."""

    path: str
    layers: list[str]  # the paths that flash_scores can see, which may be none


class Structure(NamedTuple):
    roles: dict[str, Role]  # of every module that flash_scores can see
    numbered: dict[int, str]
    why_unnumbered: str


def is_named_attention(module: nn.Module) -> bool:
    return "Attention" in type(module).__name__ and has_heads(module)


def has_heads(module: nn.Module) -> bool:
    """Whether an attribute mentions heads. Attention without any is over something else, such as layers."""
    return any("head" in name for name in vars(module))


def structure_of(model: nn.Module, inner: PreTrainedModel | None, visible: Collection[str]) -> Structure:
    """`inner` is the Transformers model within `model`, and `visible` the paths whose attention can be seen."""
    modules = dict(model.named_modules())
    cross = {path for path in visible if _is_cross(path, modules[path])}
    stacks, second_in_block = _stacks_of(modules, visible, cross)
    main = _main_stacks(stacks, modules, inner)
    roles: dict[str, Role] = {path: "cross" if path in cross else "other" for path in visible}
    roles |= {path: "cross" for path in second_in_block if any(_is_within(path, stack.path) for stack in main)}
    # Stacks of a language model that take turns on the same tokens, as HRM's do, have no numbers but do have positions.
    is_language_model = inner is not None and inner.can_generate() and _is_alone(inner, modules)
    if len(main) == 1 or (is_language_model and all(_reads_text(stack, modules, inner) for stack in main)):
        roles |= {path: "main" for stack in main for path in stack.layers}
    if inner is not None and inner.config.is_encoder_decoder and len(main) == 1:
        encoders = _encoder_stacks([stack for stack in stacks if stack is not main[0]], main[0], modules, inner)
        roles |= dict.fromkeys(encoders[0].layers if len(encoders) == 1 else (), "encoder")
    if len(main) == 1 and main[0].layers:
        return Structure(roles, _numbered(main[0].layers), "")
    if not visible:
        return Structure(roles, {}, "no attention was found in its code. Name layers by their paths, if it has any")
    first_of_kind: dict[str, str] = {}
    for path in visible:
        first_of_kind.setdefault(_NUMBER.sub("#", path), path)
    examples = ", ".join(map(repr, first_of_kind.values()))
    if len(main) == 1:
        cause = f"the layers in {main[0].path!r} attend in a way that flash_scores cannot see"
    else:
        cause = f"it has {len(main)} stacks of self-attention, and none is plainly its decoder"
    return Structure(roles, {}, f"{cause}. Name layers by their paths, such as {examples}")


def _stacks_of(
    modules: Mapping[str, nn.Module], visible: Collection[str], cross: Collection[str]
) -> tuple[list[Stack], list[str]]:
    """The stacks, and the attention that follows another in its block. A block creates its self-attention first."""
    containers = {outer for path in visible for outer in paths_around(path)}
    stacks: dict[str, Stack] = {}
    first_in_block: dict[str, str] = {}
    second_in_block = []
    nested = [(outer, path) for path in visible for outer in paths_around(path) if outer in visible]
    aside = {inner if has_taken_the_place_of(modules[outer], modules[inner]) else outer for outer, inner in nested}
    candidates = [path for path in visible if path not in cross and path not in aside]
    for path in [path for path in candidates if has_heads(modules[path])] or candidates:
        owner, block = _stack_and_block(path)
        if first_in_block.setdefault(block, pattern := _NUMBER.sub("#", path)) != pattern:
            second_in_block.append(path)
        else:
            stacks.setdefault(owner, Stack(owner, [])).layers.append(path)
    for path, module in modules.items():
        is_own_code = path not in visible and path not in containers and path
        if is_own_code and is_named_attention(module) and not _is_cross(path, module):
            stacks.setdefault(owner := _stack_and_block(path)[0], Stack(owner, []))
    # A module that stands alone, such as a pooling head, counts only if there is nothing else.
    lists = [stack for stack in stacks.values() if _is_a_list(modules[stack.path])]
    return lists or [stack for stack in stacks.values() if stack.layers], second_in_block


def has_taken_the_place_of(outer: nn.Module, inner: nn.Module) -> bool:
    """Whether a module attends with the projections of one that it holds, and so does not merely add to that."""
    own = set(inner.parameters())
    others = (child for child in outer.children() if inner not in child.modules())
    return any(parameter in own for child in others for parameter in child.parameters())


def paths_around(path: str) -> list[str]:
    return [path.rsplit(".", depth)[0] for depth in range(1, path.count(".") + 1)]


def _is_cross(path: str, module: nn.Module) -> bool:
    """Whether its path or a flag marks cross-attention. Above the block, "cross" may name a cross-encoder."""
    is_named = "cross" in path.removeprefix(_stack_and_block(path)[1]).lower() or re.search("(?i)cross_?att", path)
    return bool(is_named or getattr(module, "is_cross_attention", False))


def _is_a_list(module: nn.Module) -> bool:
    return any(name.isdecimal() for name, _ in module.named_children())


def _stack_and_block(path: str) -> tuple[str, str]:
    number = _NUMBER.search(path)
    return (path, path) if number is None else (path[: number.start()].rstrip("."), path[: number.end()])


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _narrowed(stacks: list[Stack], tests: Iterable[Callable[[Stack], bool]]) -> list[Stack]:
    """Filters the stacks by each test in turn, skipping a test that no stack passes."""
    for test in tests:
        stacks = list(filter(test, stacks)) or stacks
    return stacks


def _is_alone(inner: nn.Module, modules: Mapping[str, nn.Module]) -> bool:
    """Whether no other model lies beside `inner`, as a teacher may beside its student."""
    return {module for module in modules.values() if isinstance(module, PreTrainedModel)} <= set(inner.modules())


def _main_stacks(stacks: list[Stack], modules: Mapping[str, nn.Module], inner: Any) -> list[Stack]:
    """The stacks that may be the decoder or the text tower. Layers have numbers if exactly one is left."""
    if len(stacks) <= 1 or inner is None or not _is_alone(inner, modules):
        return stacks
    paths = {module: path for path, module in modules.items()}
    decoders = [inner]
    while hasattr(decoders[-1], "get_decoder") and decoders[-1].get_decoder() in paths.keys() - decoders:
        decoders.append(decoders[-1].get_decoder())
    has_text = inner.can_generate() or inner.config.get_text_config() is not inner.config
    tests: list[Callable[[Stack], bool]] = [
        *(lambda stack, outer=paths[decoder]: _is_within(stack.path, outer) for decoder in decoders),
        lambda stack: inner.config.is_encoder_decoder and "decoder" in stack.path.split("."),
        lambda stack: has_text and _reads_text(stack, modules, inner),
        lambda stack: stack.path.rpartition(".")[0] in (paths[decoders[-1]], paths.get(inner.base_model)),
        lambda stack: "decoder" in stack.path.split("."),
    ]
    return _narrowed(stacks, tests)


def _encoder_stacks(stacks: list[Stack], decoder: Stack, modules: Mapping[str, nn.Module], inner: Any) -> list[Stack]:
    encoder = f"{decoder.path.rpartition('decoder')[0]}encoder"
    tests = (lambda stack: _is_within(stack.path, encoder), lambda stack: _reads_text(stack, modules, inner))
    return _narrowed(stacks, tests)


def _reads_text(stack: Stack, modules: Mapping[str, nn.Module], inner: Any) -> bool:
    """Whether the stack was built from the text's config. A model's other towers have configs of their own."""
    names = (stack.layers or [stack.path])[0].split(".")
    configs = (getattr(modules[".".join(names[:depth])], "config", None) for depth in range(len(names), -1, -1))
    config = next((each for each in configs if isinstance(each, PreTrainedConfig)), None)
    return type(config) is type(inner.config.get_text_config())


def _numbered(paths: list[str]) -> dict[int, str]:
    """Numbers layers as their paths do, since a hybrid model has attention in only some. Stages are counted through."""
    for numbers in zip(*(map(int, _NUMBER.findall(path)) for path in paths)):
        if len(set(numbers)) == len(paths):
            return dict(zip(numbers, paths))
    return dict(enumerate(paths))
