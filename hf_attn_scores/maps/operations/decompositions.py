"""The general rule for a torch function that has no rule of its own: torch's definition of it in simpler operators.

The call first runs on meta tensors, and every operator without a rule is decomposed until only operators with one are
left. Those steps are then repeated on the maps. Nothing is changed on the way, so the call can still go dense.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_compat
from ...backends.reference import without_autocast
from ...spec import ALL, unexpand
from ...torch_compat import operator_name, share_memory, tree_leaves, tree_map_only
from ..reading import limits
from ..reading.lazy import NeedsDenseError
from ..tensor import AttentionMap, as_held
from . import rules
from .rules import RULES, Function

_MOST_STEPS = 256  # a decomposition that loops over rows would be slower than dense values
_MOST_FACTORS = 16  # a lazy power of a matrix is read factor by factor, where dense values are squared
_one_trace_at_a_time = threading.Lock()  # entering a dispatch mode sets flags that all threads share
# A composite operator is its steps. One with a kernel of its own is only imitated by its decomposition, which may lose
# an option, a shared memory or the kernel's derivative at a masked zero. These are known to match, as do the `*_copy`s.
_EXACT = frozenset(
    """
    _unsafe_view addmm addmv baddbmm block_diag channel_shuffle count_nonzero dot glu linalg_cross pixel_shuffle
    pixel_unshuffle rot90 slice_scatter take vdot
    """.split()  # noqa: SIM905
)
_EXACT_WITHOUT_GRADIENT = _EXACT | {"_prelu_kernel", "native_layer_norm", "renorm", "select_scatter"}

_GET = Tensor.__getitem__
# The operators that Python spells in another way, each giving a function and its arguments.
_RESPELLED: dict[str, Function] = {
    "alias": lambda a: (_GET, a, ...),
    "index": lambda a, indices: (_GET, a, tuple(ALL if each is None else each for each in indices)),
    "norm": lambda a, *options: (Tensor.norm, a, *options),
    "slice": lambda a, dim=0, i=None, j=None, step=1: (_GET, a, (*[ALL] * (dim % a.dim()), slice(i, j, step))),
}


class _Step(NamedTuple):
    """One operator's call, on meta tensors."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    results: Any
    follows_autocast: bool  # not if eager would have run it inside another operator's kernel


@functools.cache
def _bindings() -> dict[str, Function]:
    """The functions with a rule that torch generates from an operator, and that so take its arguments, by its name."""
    generated = [each for each in RULES if inspect.isbuiltin(each) or inspect.ismethoddescriptor(each)]
    return {each.__name__: each for each in sorted(generated, key=inspect.isbuiltin)}  # torch.where, not the method


def _as_call(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[rules.Entry, Function, Any] | None:
    """The rule, the torch function and the arguments for an operator's call, if it has a rule."""
    name = operator_name(operator)
    if operator.namespace != "aten" or not (name in _RESPELLED or name in _bindings()):
        return None
    function, *args = _RESPELLED[name](*args) if name in _RESPELLED else (_bindings()[name], *args)
    rule = rules.rule_for(function, args, kwargs)
    return None if rule is None else (rule, function, args)


def _decomposes_exactly(name: str, args: Any, kwargs: dict[str, Any], needs_gradient: bool) -> bool:
    if name in ("addmm", "addmv", "baddbmm") and (0 in kwargs.values() or args[0].dim() > args[2].dim()):
        return False  # the kernel would skip a term, NaNs and all, or refuse to broadcast
    dtypes = {each.dtype for each in tree_leaves(args) if isinstance(each, Tensor)}
    if len(dtypes - {torch.int64} if name == "take" else dtypes) > 1:  # the steps would promote them
        return False
    return name in (_EXACT if needs_gradient else _EXACT_WITHOUT_GRADIENT) or name.endswith("_copy")


class _Tracer(torch_compat.TorchDispatchMode):
    """Records the steps of a call, and raises `NeedsDenseError` at the first that cannot be repeated on maps."""

    def __init__(self, maps: list[Tensor], device: torch.device, needs_gradient: bool) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self._from_maps, self._needs_gradient = set(map(id, maps)), needs_gradient
        self._autocast = f"Autocast{device.type.upper()}" if torch.is_autocast_enabled(device.type) else None
        self._kernels_entered = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        takes_a_map = any(id(each) in self._from_maps for each in tree_leaves((args, kwargs)))
        # A write could not be undone, and a part that torch hides from autograd would get a gradient.
        if torch_compat.schema_of(operator).is_mutable or not torch.is_grad_enabled() or len(self.steps) >= _MOST_STEPS:
            raise NeedsDenseError
        if takes_a_map and _as_call(operator, args, kwargs) is None:
            with self:
                return self._decomposed(operator, args, kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise NeedsDenseError
        results = operator(*args, **kwargs)
        self.steps.append(_Step(operator, args, kwargs, results, not self._kernels_entered))
        if takes_a_map and not operator_name(operator).startswith("new_"):
            self._from_maps.update(id(each) for each in tree_leaves(results) if isinstance(each, Tensor))
        return results

    def _decomposed(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_outermost, name = not self._kernels_entered, operator_name(operator)
        if self._autocast and is_outermost and torch_compat.has_kernel(operator.name(), self._autocast):
            raise NeedsDenseError  # autocast chooses its dtype, and does not see meta tensors
        if torch_compat.has_kernel(operator.name(), "CompositeImplicitAutograd"):  # eager runs these very steps
            return torch_compat.kernel_runner_of(operator)(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        is_exact = not is_outermost or _decomposes_exactly(name, args, kwargs, self._needs_gradient)
        if not is_exact or operator not in torch_compat.decomposition_table:
            raise NeedsDenseError
        self._kernels_entered += 1
        results = torch_compat.decomposition_table[operator](*args, **kwargs)
        self._kernels_entered -= 1
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and not operator.is_view]
        return tree_map_only(Tensor, lambda r: r.clone() if any(share_memory(r, t) for t in inputs) else r, results)


def run(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Does a call by the steps that torch defines it with, or raises `NeedsDenseError`."""
    arguments = tree_leaves((args, kwargs))
    tensors = {id(each): each for each in arguments if isinstance(each, Tensor)}
    maps = [each for each in tensors.values() if isinstance(each, AttentionMap)]
    if not _is_worth_tracing(function, maps) or any(each.layout != torch.strided for each in tensors.values()):
        raise NeedsDenseError
    if any(map(callable, arguments)):  # a callback needs values
        raise NeedsDenseError
    device = maps[0].device
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values())
    with _one_trace_at_a_time, torch.inference_mode(), torch.enable_grad():  # so composites arrive undecomposed
        metas = {
            key: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
            for key, each in tensors.items()
        }
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda each: metas[id(each)], (args, kwargs))
        try:
            with _Tracer([metas[id(each)] for each in maps], device, needs_gradient) as tracer:
                results = function(*meta_args, **meta_kwargs)
        except (RuntimeError, TypeError, ValueError, AssertionError):  # it needs values, or torch will refuse it again
            raise NeedsDenseError from None
    if not tree_leaves(results) or not all(isinstance(each, Tensor) for each in tree_leaves(results)):
        raise NeedsDenseError
    values = {id(metas[key]): each for key, each in tensors.items()}
    try:
        return _repeated(tracer.steps, results, values, device, max(each.numel() for each in maps))
    except (TypeError, MemoryError):  # Python takes an operator's argument in another way, or a step is too large
        raise NeedsDenseError from None


def _is_worth_tracing(function: Function, maps: list[AttentionMap]) -> bool:
    """Small maps are quicker dense, and another library's function may not bear being called twice."""
    if not maps or not (getattr(function, "__module__", None) or "torch").startswith("torch"):
        return False
    if re.match("native_|_[^_]|one_hot", getattr(function, "__name__", "")):  # they act otherwise on meta tensors
        return False
    cells, size = sum(each.numel() for each in maps), sum(each.numel() * each.itemsize for each in maps)
    return not limits.is_small([cells]) or size > min(limits.QUIET_BYTES, limits.limit_for(size, maps[0].device))


def _repeated(steps: list[_Step], results: Any, values: dict[int, Any], device: torch.device, cells: int) -> Any:
    """Runs the steps on real tensors. `values` has one for the id of each meta tensor, and `cells` is a map's size."""

    def real(meta: Any) -> Any:
        if isinstance(meta, torch.device):
            return device if meta.type == "meta" else meta
        if id(meta) not in values and meta.is_meta:
            raise NeedsDenseError
        return values.get(id(meta), meta)

    for step in steps:
        args, kwargs = tree_map_only((Tensor, torch.device), real, (step.args, step.kwargs))
        takes_a_map = any(isinstance(each, AttentionMap) for each in tree_leaves((args, kwargs)))
        if not takes_a_map or operator_name(step.operator).startswith("new_"):
            _check_is_cheap(step.results, cells)
        with contextlib.nullcontext() if step.follows_autocast else without_autocast(device):
            if takes_a_map and (call := _as_call(step.operator, args, kwargs)):
                rule, function, args = call
                made = rules.run(rule, function, function.__name__, args, kwargs)
            else:
                made = step.operator(*args, **kwargs)
        _check_is_cheap(made, cells)
        values.update(zip(map(id, tree_leaves(step.results)), tree_leaves(made), strict=True))
    return tree_map_only(Tensor, real, results)


def _check_is_cheap(results: Any, cells: int) -> None:
    """Refuses a plain result near the size of a map of so many `cells`, and a lazy one that would be slow to read."""
    for each in tree_leaves(results):
        if isinstance(each, AttentionMap):
            if len(as_held(each).node.as_product()) > _MOST_FACTORS:
                raise NeedsDenseError
        elif isinstance(each, Tensor) and unexpand(each).nbytes > max(limits.QUIET_BYTES, cells // 4):
            raise NeedsDenseError
