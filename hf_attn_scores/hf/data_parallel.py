"""Makes nn.DataParallel, which runs copies of a model on slices of the batch, give the results of one device.

Each replica's layers get their slice of the edits. Listeners are shown the whole batch's maps once all replicas have
finished. Maps are scattered and gathered without going dense.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.overrides import intercept
from ..maps.tensor import AttentionMap
from ..torch_compat import Gather, Scatter, identity_of
from .layer_state import Share, adopt, has_open_blocks, show_to_listeners, state_of

_Shown = list[tuple[nn.Module, Tensor, Tensor | None]]  # a replica's calls in order: the original layer, map and values


def register() -> None:
    intercept(nn.DataParallel, "parallel_apply", _run_replicas)
    intercept(Gather, "apply", _gather)
    intercept(Scatter, "apply", _scatter)


def _device(named: Any) -> torch.device:
    """DataParallel names an accelerator by its number, and the CPU by -1."""
    if not isinstance(named, int):
        return torch.device(named)
    accelerator = torch.accelerator.current_accelerator()
    return torch.device("cpu") if named < 0 or accelerator is None else torch.device(accelerator.type, named)


def _joined(parts: Sequence[Tensor], device: Any, dim: int) -> Tensor:
    return torch.cat([part.to(_device(device)) for part in parts], dim)


def _gather(original: Callable[..., Tensor], device: Any, dim: int, *parts: Tensor) -> Tensor:
    if any(isinstance(part, AttentionMap) for part in parts):
        return _joined(parts, device, dim)
    return original(device, dim, *parts)


def _scatter(original: Callable[..., Any], devices: Sequence[Any], sizes: Any, dim: int, whole: Tensor) -> Any:
    if not isinstance(whole, AttentionMap):
        return original(devices, sizes, dim, whole)
    parts = whole.chunk(len(devices), dim) if sizes is None else whole.split(list(sizes), dim)
    return tuple(part.to(_device(device)) for part, device in zip(parts, devices))


@torch.compiler.disable(recursive=False)
def _run_replicas(
    original: Callable[..., Any], wrapper: nn.DataParallel, replicas: Sequence[nn.Module], *args: Any, **kwargs: Any
) -> Any:
    if not has_open_blocks():
        return original(wrapper, replicas, *args, **kwargs)
    originals = {identity_of(module): module for module in wrapper.module.modules()}
    if wrapper.dim != 0 and any(state_of(each).edits or state_of(each).listeners for each in originals.values()):
        raise _refusal(f"divides its inputs along dimension {wrapper.dim}, and a map has its batch in dimension 0")
    shown: list[_Shown] = [[] for _ in replicas]
    for number, replica in enumerate(replicas):
        share = Share(number, len(replicas), len(wrapper.device_ids))
        for copy in replica.modules():
            if (module := originals.get(identity_of(copy))) is not None:
                adopt(copy, module, share, functools.partial(_keep, shown[number], module))
    try:
        outputs = original(wrapper, replicas, *args, **kwargs)
        _show_whole_maps(shown, wrapper.output_device)
    finally:
        for maps in shown:  # a checkpoint keeps its replica alive, and the maps keep the checkpoint
            maps.clear()
    return outputs


def _keep(shown: _Shown, module: nn.Module, attention: Tensor, values: Tensor | None = None) -> None:
    shown.append((module, attention, values))


def _show_whole_maps(shown: Sequence[_Shown], device: Any) -> None:
    if len({tuple((module, attention.shape[1:]) for module, attention, _ in maps) for maps in shown}) > 1:
        raise _refusal("has replicas that ran different layers or lengths, as with LayerDrop, so no map is whole")
    for calls in zip(*shown):
        modules, maps, values = zip(*calls)
        show_to_listeners(
            modules[0], _joined(maps, device, 0), None if values[0] is None else _joined(values, device, 0)
        )


def _refusal(problem: str) -> RuntimeError:
    return RuntimeError(f"This nn.DataParallel {problem}. Use DistributedDataParallel, or one device.")
