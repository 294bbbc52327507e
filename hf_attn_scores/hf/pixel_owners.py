"""Measures which token of a model each of its `pixel_values` goes into, with no knowledge of the model's family.

With its attention blocks skipped, a vision tower makes each token from that token's own pixels. The gradient of all the
tokens at once then reaches each pixel from one token alone. Scaling each token's gradient by a signed power of two is
exact in floating point, so a few backward passes spell out the token's number at every one of its pixels.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..engines.overrides import replaced_in_this_thread
from .compat import keeping_positions_after_images
from .layers import AttentionLayers, check_is_model, evaluating, input_device, transformers_model, virtual_tokens

PIXELS = "pixel_values"
_GROUP_COUNTS = (1, 5, 7, 9, 11)  # tokens that share pixels are taken in groups, such that neighbours fall apart
_POWERS, _TOLERANCE, _RANK = 32, 1e-3, 8
_one_at_a_time = threading.Lock()


class Owners(NamedTuple):
    """Says which token each element of `pixel_values` goes into."""

    groups: list[Tensor]  # each flat, with ``row * length + column`` or -1. Several if tokens share pixels
    batch: int
    length: int
    offset: int  # columns that come before the model's own


class _StructureError(Exception):
    """Says how a model differs from those that can be measured."""


class _ReachedTextError(Exception):
    """Ends a forward pass where the language model begins."""


def merges_images_into_text(model: nn.Module) -> bool:
    inner = transformers_model(model)
    return inner is not None and getattr(inner.config, "image_token_id", None) is not None


def refusal(model: nn.Module, cause: str) -> ValueError:
    name = type(transformers_model(model) or model).__name__
    return ValueError(f"The tokens of {name} cannot be placed in a picture: {cause}.")


def owners_of_pixels(model: nn.Module, inputs: Mapping[str, Any]) -> Owners:
    """Runs the model on `inputs` with none of its attention, and almost none of its arithmetic."""
    check_is_model(model)
    inner = transformers_model(model)
    if inner is None:
        raise refusal(model, "it is not a Transformers model")
    with _one_at_a_time, torch.inference_mode(False), torch.enable_grad(), evaluating(model):
        given = {name: on_model(inner, value) for name, value in inputs.items()}
        pixels = given[PIXELS].requires_grad_()
        try:
            tokens = (_text_tokens if merges_images_into_text(model) else _tower_tokens)(inner, given)
            found = (_grouped_owners(tokens.flatten(0, 1), pixels, count) for count in _GROUP_COUNTS)
            groups = next(filter(None, found), None)
        except _StructureError as error:
            raise refusal(model, str(error)) from None
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
            raise refusal(model, f"it does not run on these inputs with its blocks skipped ({error})") from error
    if groups is None or all(bool((each < 0).all()) for each in groups):
        raise refusal(
            model,
            "their gradients do not each reach one part of it, as behind a resampler, cross-attention or layers that "
            "pass no gradient",
        )
    return Owners(groups, len(tokens), tokens.shape[1], virtual_tokens(model))


def on_model(model: Any, value: Any) -> Any:
    """An input as the model takes it. A tensor is copied, so that autograd can use even one from inference mode."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(input_device(model), model.dtype if value.is_floating_point() else None, copy=True)


def _text_tokens(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """What the language model's first block reads: [batch, columns, width]."""
    layers = AttentionLayers(model)
    if "input_ids" not in inputs or model.config.is_encoder_decoder:  # type: ignore[union-attr]
        raise _StructureError("it must be a decoder, and `inputs` must have its `input_ids`")
    # A recurrent or a convolutional block may come before the first that attends.
    attending = set(_blocks_around(model, list(layers.numbered.values())))
    stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList) and not attending.isdisjoint(each))
    text_blocks = [block for stack in stacks for block in stack]
    blocks = list(dict.fromkeys([*_blocks_around(model, list(layers.modules)), *text_blocks]))
    with _skipping(model, blocks, stop_at=text_blocks) as seen, keeping_positions_after_images(model):
        try:
            model(**inputs)
        except _ReachedTextError:
            return seen[-1]
    raise _StructureError("its language model has no list of blocks")


def _tower_tokens(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """What every block of a vision model reads: [images, columns, width]."""
    tower = getattr(model, "vision_model", model)
    own = {name: value for name, value in inputs.items() if name in inspect.signature(tower.forward).parameters}
    with _skipping(tower, _blocks_around(tower, list(AttentionLayers(tower).modules)), stop_at=[]) as seen:
        tower(**own)
        count = len(seen)
        tower(**own)
    if not seen or any(each.dim() != 3 or each.shape != seen[0].shape for each in seen):
        raise _StructureError("with each block passing its input on, they do not all read one sequence of patches")
    if not torch.equal(seen[0], seen[count]):
        raise _StructureError("it shuffles or drops its patches at random")
    return seen[0]


def _blocks_around(model: nn.Module, paths: list[str]) -> list[nn.Module]:
    """For each path, the innermost module around it that is one of a list."""
    blocks: dict[nn.Module, None] = {}
    for path in paths:
        names = path.split(".")
        last = max((place for place, name in enumerate(names) if name.isdecimal()), default=None)
        if last is not None:
            blocks[model.get_submodule(".".join(names[: last + 1]))] = None
    return list(blocks)


@contextlib.contextmanager
def _skipping(model: nn.Module, blocks: list[nn.Module], stop_at: list[nn.Module]) -> Iterator[list[Tensor]]:
    """In this thread alone, has each block pass its input on, and thins the other layers. Lists the blocks' inputs."""
    seen: list[Any] = []

    def skip(block: nn.Module, _original: Any, *args: Any, **kwargs: Any) -> Any:
        seen.append(args[0] if args else kwargs.get("hidden_states"))
        if block in stop_at:
            raise _ReachedTextError
        return seen[-1]

    inside = {module for block in blocks for module in block.modules()}
    dense = [module for module in model.modules() if _is_dense(module) and module not in inside]
    with contextlib.ExitStack() as stack:
        for modules, stand_in in ((blocks, skip), (dense, _thinned)):
            for module in modules:
                stack.enter_context(replaced_in_this_thread(module, "forward", functools.partial(stand_in, module)))
        yield seen


def _is_dense(module: Any) -> bool:
    is_convolution = type(module) in (nn.Conv2d, nn.Conv3d) and module.groups == 1 and module.padding_mode == "zeros"
    return is_convolution or type(module) is nn.Linear


def _thinned(layer: Any, _original: Any, input: Tensor) -> Tensor:
    """Stands in for a dense layer with one of low rank, in which each output depends on the very same inputs."""
    generator, (width, *fan_in) = torch.Generator().manual_seed(0), layer.weight.shape
    narrow, wide, bias = (
        torch.randn(shape, generator=generator, device="cpu").div(math.prod(shape[1:]) ** 0.5).to(input)
        for shape in ((_RANK, *fan_in), (width, _RANK), (width,))
    )
    if isinstance(layer, nn.Linear):
        return F.linear(F.linear(input, narrow), wide, bias)
    convolve = F.conv2d if isinstance(layer, nn.Conv2d) else F.conv3d
    thin = convolve(input, narrow, None, layer.stride, layer.padding, layer.dilation)
    return F.linear(thin.movedim(-len(fan_in), -1), wide, bias).movedim(-1, -len(fan_in)).contiguous()


def _grouped_owners(tokens: Tensor, pixels: Tensor, count: int) -> list[Tensor] | None:
    """The owners among every `count`-th token, for each start. None if two tokens of one group share pixels."""
    direction = torch.randn(tokens.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(tokens)
    numbers = torch.arange(len(tokens), device="cpu")
    kind = pixels.device.type
    dtypes = {pixels.dtype, tokens.dtype, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)}
    powers = 1 if torch.float16 in dtypes else _POWERS  # it has too small a range for more than signs

    def gradient(scales: Tensor) -> Tensor:
        cotangent = scales.to(tokens)[:, None] * direction
        (found,) = torch.autograd.grad(tokens, pixels, cotangent, retain_graph=True, materialize_grads=True)
        return found.flatten()

    groups = []
    for start in range(count):
        is_member = numbers % count == start
        unscaled = gradient(is_member)
        is_reached = unscaled.abs() > (torch.finfo(unscaled.dtype).tiny if powers > 1 else 0)
        owners, is_clear, place = torch.zeros_like(unscaled, dtype=torch.int32), is_reached.clone(), 1
        while place < len(tokens):
            digits = numbers // place % (2 * powers)
            ratios = gradient(is_member * (1 - 2 * (digits % 2)) * 2.0 ** (digits // 2)).float().div_(unscaled)
            is_negative = ratios < 0
            exponents = ratios.abs_().log2_().nan_to_num_(0.5, 0.5, 0.5)
            whole = exponents.round().clamp_(0, powers - 1)
            is_clear &= exponents.sub_(whole).abs_() < _TOLERANCE
            owners.add_(whole.mul_(2).add_(is_negative).int(), alpha=place)
            place *= 2 * powers
        is_clear &= owners < len(tokens)
        if is_clear.count_nonzero() < (1 - _TOLERANCE) * is_reached.count_nonzero():
            return None
        groups.append(owners.masked_fill_(~is_clear, -1).cpu())
    return groups
