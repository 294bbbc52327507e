"""Matrix products that may turn out to be attention scores. Each stays lazy until it meets a softmax, or cannot."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..attention.inputs import follow_autocast
from ..backends.interface import MAX_HEAD_SIZE
from ..lasting_copies import compact_copy, copy_once
from ..maps.custom_functions import is_inside_forward
from ..maps.expression import nodes, trees
from ..maps.expression.cells import PLANES, Cells, simplify
from ..maps.expression.nodes import Dense, Elementwise, Node
from ..maps.expression.operators import operation_of
from ..maps.memory.sharing import keeping_history
from ..maps.reading.lazy import Lazy
from ..maps.reading.limits import is_small
from ..maps.reading.products import Product
from ..maps.tensor import AttentionMap, account_for_history, as_held, history_of, memory_of, unwrap, up_to_date, wrap
from ..spec import FLOAT_DTYPES, is_capturing, unexpand
from ..torch_compat import DisableTorchFunctionSubclass, tree_leaves, tree_map_only
from . import unbuilt
from .calls import Call
from .checkpoints import enclosing_checkpoints
from .plain import as_plain, become_plain, memory_behind, view_in
from .products import PRODUCTS, Multiplication, is_weight
from .source import is_helper

Function = Callable[..., Any]

_ON_THE_WAY_TO_WEIGHTS = re.compile(r"(log_|special_)?softm(ax|in)|logsumexp|a?max|new_\w+|\w+_like")
# These are streamed if the product is not cheap.
_STREAMED = frozenset({"min", "amin", "sum", "mean", "any", "all", "std", "var", "norm", "argmax", "topk", "pad"})
_CHOOSING = frozenset({"argmax", "argmin", "topk", "sort", "argsort", "kthvalue"})


def may_be_scores(product: Multiplication) -> bool:
    """Whether both factors are ordinary activations, of a width that heads have."""
    left, right = product[:2]
    if not type(left) is type(right) is Tensor or is_weight(left) or is_weight(right) or left.is_meta:
        return False
    is_alike = left.dtype == right.dtype or torch.is_autocast_enabled(left.device.type)
    is_narrow = 1 < left.shape[-1] <= max(MAX_HEAD_SIZE, min(left.shape[-2], right.shape[-1]) - 1)
    return (
        is_alike and is_narrow and left.dtype in FLOAT_DTYPES and right.dtype in FLOAT_DTYPES and not is_capturing(left)
    )


def _custom_function() -> Any:
    """The context of the innermost autograd.Function whose `forward` is running, if any is."""
    if not is_inside_forward():
        return None
    return next((each.owner for each in enclosing_checkpoints() if isinstance(each.owner, FunctionCtx)), Ellipsis)


class Candidate:
    """A product that may be scores, and the call of a module that it belongs to."""

    __slots__ = ("custom_function", "has_met_softmax", "is_cheap", "owner", "shape")

    def __init__(self, owner: Call, product: Multiplication) -> None:
        self.owner, self.shape, self.has_met_softmax = owner, product.shape, False
        self.custom_function = _custom_function()
        # Whether, as a plain tensor, it is small or hardly larger than its factors.
        self.is_cheap = is_small(self.shape) or math.prod(self.shape) <= product.left.numel() + product.right.numel()


class _Factor(Dense):
    """A copy of one factor of a `Candidate`."""

    candidate: Candidate | None = None

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        node = _Factor(convert(self.values), self.shape)
        node.candidate = self.candidate
        return node


def _lazy_product(product: Multiplication, candidate: Candidate) -> AttentionMap:
    """``left @ right`` as a map."""
    leading, factors = candidate.shape[:-2], []
    for tensor in follow_autocast(product.left, product.right.mT, product.left[:0])[:2]:
        own = unexpand(tensor)
        own = compact_copy(own.expand(*own.shape[:-2], *tensor.shape[-2:]))
        planes = math.prod(own.shape[:-2])
        shape = planes, own.shape[-2], own.shape[-1]
        factor = _Factor(own.view(shape), shape)
        factor.candidate = candidate
        order = np.broadcast_to(np.arange(planes).reshape(own.shape[:-2]), leading).ravel()
        factors.append(nodes.view(factor, Cells.all(factor.shape).along(PLANES, simplify(order))))
    return wrap(Lazy.of_planes(Product([factors[0], factors[1].transposed()]), leading))


_under: weakref.WeakKeyDictionary[Node, list[Candidate]] = weakref.WeakKeyDictionary()


def candidates_under(root: Node) -> list[Candidate]:
    """The products that a node is made from."""
    if not root.has_product:
        return []
    if (found := _under.get(root)) is None:
        factors = (node for node in trees.walk(root) if isinstance(node, _Factor))
        found = _under[root] = list(dict.fromkeys(filter(None, (each.candidate for each in factors))))
    return found


def _candidates_in(maps: Iterable[AttentionMap]) -> list[Candidate]:
    return [candidate for each in maps for candidate in candidates_under(up_to_date(each, is_read=False).node)]


def is_tentative(value: Any) -> bool:
    """Whether this is a map that is made from products, none of which has met a softmax."""
    found = _candidates_in([value]) if type(value) is AttentionMap else []
    return bool(found) and not any(each.has_met_softmax for each in found)


def is_exponential(node: Node) -> bool:
    return isinstance(node, Elementwise) and operation_of(node.function, node.args, node.kwargs)[0] == "exp"


class Candidates:
    """The products of one watch, and the maps that the model has made of them."""

    def __init__(self) -> None:
        self._maps: list[weakref.ref[Any]] = []
        self._operands: dict[int, tuple[Tensor, AttentionMap]] = {}  # the latest large masks and biases

    def start(self, call: Call, product: Multiplication) -> Tensor:
        """The lazy result of a product."""
        call.candidates.append(candidate := Candidate(call, product))
        scores = _lazy_product(product, candidate)
        self.follow(result := product._replace(added=self._as_operand(product.added, scores)).finished(scores))
        return result

    def follow(self, attention: Any) -> None:
        self._maps.append(weakref.ref(attention))
        _pass_gradients_on(attention)

    def prepared(self, call: Call, function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments of a call on maps: masks made lazy, and products made plain if it is no step of attention."""
        given, name = [*args, *kwargs.values()], function.__name__
        leaves = tree_leaves(given) if any(isinstance(each, list | tuple) for each in given) else given
        maps = [each for each in leaves if type(each) is AttentionMap]
        tentative = list(filter(is_tentative, maps))
        if any(each.custom_function is not _custom_function() for each in _candidates_in(tentative)):
            call.sizes.clear()  # its own backward pass is written for plain tensors, so nothing in it is attention
            return tree_map_only(AttentionMap, lambda each: as_plain(unwrap(each)).detach(), (args, kwargs))
        call.has_chosen_keys |= bool(tentative) and name in _CHOOSING
        if tentative and not _stays_lazy(function, tentative, args, kwargs):
            plain = dict(zip(map(id, tentative), self.made_plain(tentative)))
            return tree_map_only(AttentionMap, lambda each: plain.get(id(each), each), (args, kwargs))
        if not maps or name not in unbuilt.KEEPING_LAZY:
            return args, kwargs
        operands = [self._as_operand(each, maps[0]) for each in given]
        return operands[: len(args)], dict(zip(kwargs, operands[len(args) :]))

    def _as_operand(self, operand: Any, beside: AttentionMap) -> Any:
        """A lazy mask as its map, and a large plain one as a map that all layers share."""
        if not isinstance(operand, Tensor) or type(operand) is AttentionMap or operand.shape[-2:] != beside.shape[-2:]:
            return operand
        if (lazy := unbuilt.map_behind(operand)) is not None:
            return lazy
        if type(operand) is not Tensor or operand.requires_grad or not unbuilt.is_large(unexpand(operand).shape):
            return operand
        if as_held(beside).axes != (beside.dim() - 2, beside.dim() - 1) or not is_tentative(beside):
            return operand
        copy = copy_once(unexpand(operand))
        if id(copy) not in self._operands:
            lazy = wrap(Lazy.of_tensor(copy, (copy.dim() - 2, copy.dim() - 1), copy=False))
            self._operands = dict([*self._operands.items()][-1:]) | {id(copy): (copy, lazy)}
        return self._operands[id(copy)][1].expand(operand.shape)

    def _alive(self) -> list[AttentionMap]:
        return list({id(a): a for a in (each() for each in self._maps) if type(a) is AttentionMap}.values())

    def made_plain(self, wanted: Sequence[AttentionMap]) -> list[Tensor]:
        """Turns maps, and the views that share their memory, into plain tensors."""
        alive = list({id(each): each for each in (*wanted, *self._alive())}.values())
        self._maps = []  # a tensor that is weakly referred to cannot be swapped
        plain: dict[int, Tensor] = {}
        for key, history in {id(each): history_of(each) for each in wanted}.items():
            if key in plain:
                continue
            family = [a for a in alive if type(a) is AttentionMap and memory_of(a) and history_of(a) == history]
            memory = memory_behind(family[0])
            # A plain view of a few cells may have been handed out, and only a map passes its writes on.
            is_viewed = any(each.is_in_use() for each in history.memory.copies)
            for each in family:
                plain[id(each)] = view_in(memory, each) if is_viewed else become_plain(each, view_in(memory, each))
        self._maps = [weakref.ref(each) for each in alive if type(each) is AttentionMap]
        return [plain[id(each)] for each in wanted]

    def end(self, call: Call) -> None:
        """Makes a call's products plain if they have met no softmax. A helper's become its caller's."""
        if call.parent is not None and is_helper(call.module):
            for each in call.candidates:
                each.owner = each.owner if each.has_met_softmax else call.parent
            call.parent.candidates += call.candidates
            call.parent.sizes |= call.sizes
        else:
            own = (a for a in filter(is_tentative, self._alive()) if call in (c.owner for c in _candidates_in([a])))
            self.made_plain(list(own))
        call.candidates = []


def _stays_lazy(function: Function, maps: list[AttentionMap], args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call on products that have met no softmax should leave them lazy."""
    name, is_cheap = function.__name__, all(each.is_cheap for each in _candidates_in(maps))
    if name == "dropout":  # of scores, it draws as it would have
        return not is_cheap or not kwargs.get("training", True) or kwargs.get("p") == 0
    if unbuilt.is_for_a_parameter(name):
        return False
    if _ON_THE_WAY_TO_WEIGHTS.fullmatch(name) or (name == "sum" and is_exponential(as_held(maps[0]).node)):
        return True
    if name not in unbuilt.KEEPING_LAZY:
        return not is_cheap and (name in _STREAMED or function in PRODUCTS)
    if name in unbuilt.WRITES and type(args[0]) is not AttentionMap:
        return False
    return not is_cheap or len({(name in unbuilt.JOINS or each.shape, as_held(each).axes) for each in maps}) == 1


class _Differentiable(torch.autograd.Function):
    """The history of a map of products. Only a call that no mode sees, such as a custom function, sends a gradient."""

    @staticmethod
    def forward(ctx: Any, shell: AttentionMap, lazy: Lazy, *tensors: Tensor) -> AttentionMap:
        ctx.lazy, ctx.tensors = lazy, tensors
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(shell)
        return shell

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (2 + len(ctx.tensors))
        with keeping_history():
            own = {id(tensor): tensor.view_as(tensor) for tensor in ctx.tensors}  # one may descend from another
            node = trees.map_tensors(ctx.lazy.node, lambda tensor: own.get(id(tensor), tensor))
            values = as_plain(ctx.lazy.with_node(node))
        wanted, is_recorded = list(own.values()), torch.is_grad_enabled()
        return None, None, *torch.autograd.grad(values, wanted, grad + 0, create_graph=is_recorded, allow_unused=True)


def _pass_gradients_on(attention: AttentionMap) -> None:
    """Lets a gradient that reaches a map of products go on to their factors."""
    if torch.is_grad_enabled() and attention.requires_grad:
        lazy = up_to_date(attention, is_read=False)
        with DisableTorchFunctionSubclass():
            _Differentiable.apply(
                attention, lazy, *(each for each in trees.tensors_of(lazy.node) if each.requires_grad)
            )
            account_for_history(attention)
