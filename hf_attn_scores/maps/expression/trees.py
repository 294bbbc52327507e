"""Visits every node of a lazy expression, or rebuilds the expression with other tensors or nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from .nodes import Node, in_place_of

_ALL_TENSORS, _TENSORS_AT_HAND = operator.methodcaller("tensors"), operator.methodcaller("tensors_at_hand")


def walk(root: Node) -> Iterator[Node]:
    """Yields every node of an expression once, children before their parents."""
    seen: set[int] = set()
    pending = [(root, False)]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            pending.append((node, True))
            pending.extend((child, False) for child in reversed(node.children))


def tensors_of(root: Node) -> list[Tensor]:
    return list({id(tensor): tensor for node in walk(root) for tensor in node.tensors()}.values())


def map_tensors(
    root: Node, function: Callable[[Tensor], Tensor], listed: Callable[[Node], Sequence[Tensor]] = _ALL_TENSORS
) -> Node:
    """Rebuilds an expression with `function` applied to each tensor, as to move or detach it.

    What is shared stays shared, and a node whose tensors come back as they were is kept.
    """
    converted = {key: (t, function(t)) for key, t in {id(t): t for node in walk(root) for t in listed(node)}.items()}

    def convert(tensor: Tensor) -> Tensor:
        return converted[id(tensor)][1] if id(tensor) in converted else function(tensor)

    rebuilt: dict[int, Node] = {}
    for node in walk(root):
        children = tuple(rebuilt[id(child)] for child in node.children)
        unchanged = children == node.children and all(convert(tensor) is tensor for tensor in listed(node))
        rebuilt[id(node)] = node if unchanged else in_place_of(node, node.rebuilt(children, convert))
    return rebuilt[id(root)]


def replaced(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """Rebuilds an expression with some nodes swapped for others of the same shape."""
    rebuilt = {old: in_place_of(old, new) for old, new in replacements.items()}
    for node in walk(root):
        if any(child in rebuilt for child in node.children):
            children = [rebuilt.get(child, child) for child in node.children]
            rebuilt[node] = in_place_of(node, node.rebuilt(children, lambda tensor: tensor))
    return rebuilt.get(root, root)


def detached(node: Node) -> Node:
    return map_tensors(node, lambda tensor: tensor.detach() if tensor.requires_grad else tensor, _TENSORS_AT_HAND)
