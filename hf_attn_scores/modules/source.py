"""What a module's code says of its attention. That numbers the layers before any has run, and explains a miss."""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "mm", "einsum"})
_FUSED = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_PACKAGES = {
    "flash-attn": r"flash_attn\w*_func",
    "xformers": "memory_efficient_attention",
    "SageAttention": r"sageattn\w*",
    "FlexAttention": "flex_attention",
}
_NOT_FOLLOWED = re.compile(r"(torch|numpy|einops|hf_attn_scores|transformers\.(utils|integrations|cache_utils))\b")
_DEEPEST = 4


class Signs(NamedTuple):
    """Signs of attention in some code."""

    products: int = 0
    has_softmax: bool = False
    is_fused: bool = False
    package: str = ""  # one whose kernels cannot be seen

    @property
    def attends(self) -> bool:
        return self.is_fused or bool(self.package) or (self.has_softmax and self.products >= 2)

    def joined(self, other: Signs) -> Signs:
        return Signs(self.products + other.products, *(own or its for own, its in zip(self[1:], other[1:])))  # type: ignore[arg-type]


def is_helper(module: nn.Module) -> bool:
    """Whether a module has no parameters, as one that only wraps a product or a softmax has none."""
    return next(module.parameters(), None) is None


def signs_in(module: nn.Module) -> Signs:
    """The signs in all that the module's `forward` refers to, short of other modules that attend or have parameters."""
    if type(module).__module__.startswith("torch."):
        return Signs(0, isinstance(module, nn.Softmax), isinstance(module, nn.MultiheadAttention))
    held = ((name, _function_behind(value)) for name, value in vars(module).items() if callable(value))
    signs = _signs_of_class(type(module), frozenset(each for each in held if each[1] is not None))  # type: ignore[arg-type]
    for child in filter(is_helper, module.children()):
        signs = signs if (inner := signs_in(child)).attends else signs.joined(inner)
    return signs


def _function_behind(value: Any) -> FunctionType | None:
    while isinstance(value, functools.partial | staticmethod | classmethod) or inspect.ismethod(value):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if not isinstance(value, FunctionType | type | nn.Module) and callable(value):
        value = type(value).__call__
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if not isinstance(value, FunctionType):
        return None
    return None if _NOT_FOLLOWED.match(value.__globals__.get("__name__", "")) else value


@functools.lru_cache(maxsize=4096)
def _signs_of_class(kind: type, held: frozenset[tuple[str, FunctionType]]) -> Signs:
    spaces = [dict(held), *map(vars, kind.__mro__)]
    functions = _reached_from(next(space["forward"] for space in spaces if "forward" in space), spaces)
    return (
        _signs_of(functions)._replace(is_fused=True)
        if issubclass(kind, nn.MultiheadAttention)
        else _signs_of(functions)
    )


def attends_by_itself(module: nn.Module, leaves_it_to_another: Callable[[FunctionType], bool]) -> bool:
    """Whether a module's `forward` and the functions that it names attend, and none `leaves_it_to_another`."""
    functions = _reached_from(module.forward, list(map(vars, type(module).__mro__)))
    return not any(map(leaves_it_to_another, functions)) and _signs_of(functions).attends


def _signs_of(functions: Iterable[FunctionType]) -> Signs:
    return functools.reduce(Signs.joined, (_read(each.__code__)[0] for each in functions), Signs())


def _reached_from(first: Any, spaces: list[Any]) -> set[FunctionType]:
    """A function, and those that it may call by a name in `spaces`, in its globals, or in a module among them."""
    seen, reached = set[FunctionType](), [first]
    for _ in range(_DEEPEST):
        functions, reached = set(filter(None, map(_function_behind, reached))) - seen, []
        seen |= functions
        for function in functions:
            names = _read(function.__code__)[1]
            imported = [vars(each) for name in names if type(each := function.__globals__.get(name)) is ModuleType]
            reached += [
                space[name] for space in (*spaces, function.__globals__, *imported) for name in names if name in space
            ]
    return seen


@functools.cache
def _read(code: CodeType) -> tuple[Signs, frozenset[str]]:
    """The signs in one function, and the names that it uses."""
    names = frozenset(code.co_names)
    products = sum(
        each.argrepr == "@" or "MATRIX" in each.opname or (each.opcode in dis.hasname and each.argval in _PRODUCTS)
        for each in dis.get_instructions(code)
    )
    packages = (package for package, pattern in _PACKAGES.items() if any(re.fullmatch(pattern, n) for n in names))
    signs = Signs(
        products, any(name.lower().endswith("softmax") for name in names), bool(names & _FUSED), next(packages, "")
    )
    for inner, inner_names in map(_read, filter(inspect.iscode, code.co_consts)):
        signs, names = signs.joined(inner), names | inner_names
    return signs, names
