"""Reads the expression under a softmax. A product that is scaled, capped, masked and biased is what kernels take."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ..maps.expression import nodes
from ..maps.expression.cells import COLUMNS, ROWS, Cells
from ..maps.expression.nodes import Cast, Child, Dense, Elementwise, Node, Transposed, View
from ..maps.expression.operators import operation_of
from ..maps.reading.products import Product
from ..spec import Logits
from .masks import Step, UnusualError, with_masks
from .plain import plain_values

_DEEPEST = 32


def logits_in(node: Node, batch: int, heads: int) -> Logits | None:
    """The `Logits` whose values are this node's, up to a constant in each row, or None if there are none."""
    try:
        product, steps = _steps_down(node)
        q, k = (plain_values(each).unflatten(0, (batch, heads)) for each in product.children)
        logits = Logits(q, k.mT, 1.0)
        while steps and steps[-1].kind in ("scale", "scale rows", "tanh"):
            logits = _before_masks(logits, steps.pop())
        if logits.softcap is not None and not logits.softcap > 0:
            return None
        return with_masks(logits, reversed(steps)) if steps else logits
    except UnusualError:
        return None


def keys_before_sinks(node: Node) -> int:
    """How many columns are keys. A model with sinks puts their logits after the product's, in one more column."""
    inner = node
    while isinstance(inner, Cast | Elementwise) and inner.has_product:
        inner = next(child for child in inner.children if child.has_product)
    has_sinks = isinstance(inner, nodes.Concat) and inner.axis == COLUMNS and not inner.children[-1].has_product
    return node.shape[COLUMNS] - (has_sinks and inner.children[-1].shape[COLUMNS] == 1)


def _before_masks(logits: Logits, step: Step) -> Logits:
    if step.kind == "scale" and math.isfinite(step.number):
        softcap = None if logits.softcap is None else logits.softcap * step.number
        return logits._replace(scale=logits.scale * step.number, softcap=softcap)
    if logits.softcap is not None or step.kind == "scale":
        raise UnusualError
    if step.operand is None:
        return logits._replace(softcap=1.0)
    factor = plain_values(step.operand, Cells.all(step.operand.shape).along(COLUMNS, range(1))) ** step.number
    q = logits.q.flatten(0, 1) * factor
    return logits._replace(q=q.to(logits.k.dtype).view(logits.q.shape))


def _steps_down(node: Node) -> tuple[Product, list[Step]]:
    """The product of queries and keys, and what was done to it, the last step first."""
    steps: list[Step] = []
    for _ in range(_DEEPEST):
        node = _rearranged_below(node)
        if isinstance(node, Product) and len(node.children) == 2 and all(map(_is_plain, node.children)):
            return node, steps
        if isinstance(node, Cast) and node.dtype.is_floating_point:
            node = node.children[0]
        elif isinstance(node, Elementwise) and node.dtype.is_floating_point:
            node = _step_down(node, steps)
        else:
            break
    raise UnusualError


def _is_plain(node: Node) -> bool:
    return isinstance(node, Dense) or (isinstance(node, View | Transposed) and _is_plain(node.children[0]))


def _rearranged_below(node: Node) -> Node:
    """Moves a slice or a transposition below the maths that it was applied to."""
    if not isinstance(node, View | Transposed):
        return node

    def rearranged(each: Node) -> Node:
        if isinstance(node, View):
            return nodes.view(each, node.cells)
        return Dense(each.values.mT, node.shape) if isinstance(each, Dense) else each.transposed()

    inner = _rearranged_below(node.children[0])
    if isinstance(inner, Elementwise | Cast):
        return inner.rebuilt(list(map(rearranged, inner.children)), lambda tensor: tensor)
    return rearranged(inner) if isinstance(inner, Product) else node


def _step_down(node: Elementwise, steps: list[Step]) -> Node:
    """Notes what `node` does to the scores, and returns them."""
    name, arguments = operation_of(node.function, node.args, node.kwargs)
    operands = [node.children[each] if isinstance(each, Child) else each for each in arguments]
    places = [n for n, each in enumerate(operands) if _has_scores(each) and each.dtype.is_floating_point]
    if not places:
        raise UnusualError
    scores, place = operands.pop(places[0]), places[0]
    number = _as_number(operands[-1]) if operands else None
    if name in ("tanh", "neg"):
        steps.append(Step("tanh") if name == "tanh" else Step("scale", number=-1))
    elif name == "mul" or (name == "div" and place == 0):
        steps.append(_scaling(operands[0], number, 1 if name == "mul" else -1))
    elif name == "add" or (name == "sub" and place == 0):
        steps += [] if number == 0 else [Step("add", _as_node(operands[0], node), 1 if name == "add" else -1)]
    elif name in ("masked_fill", "where") and number is not None and isinstance(operands[0], Node):
        steps.append(Step("fill", operands[0], number, where=name == "masked_fill" or place == 2))
    elif name in ("maximum", "clamp") and number is not None and len(operands) == 1:
        steps.append(Step("raise to", number=number))
    else:
        raise UnusualError
    return scores


def _has_scores(operand: Any) -> bool:
    return isinstance(operand, Node) and operand.has_product


def _scaling(operand: Any, number: float | None, power: int) -> Step:
    if number:
        return Step("scale", number=number**power)
    if not isinstance(operand, Node) or operand.varying(Cells.all(operand.shape), COLUMNS):
        raise UnusualError
    return Step("scale rows", operand, power)


def _as_node(operand: Any, like: Node) -> Node:
    if isinstance(operand, Node):
        return operand
    return Dense(nodes.zeros(like.shape, like).tensors()[0] + operand, like.shape)


def _as_number(operand: Any) -> float | None:
    """An operand that is one number throughout, and needs no gradient."""
    if not isinstance(operand, Node):
        return float(operand) if isinstance(operand, int | float) else None
    cells = Cells.all(operand.shape)
    if operand.requires_grad or operand.varying(cells, ROWS) or operand.varying(cells, COLUMNS):
        return None
    values: Tensor = plain_values(operand, Cells(cells.planes, range(1), range(1)))
    least, most = values.aminmax()
    return float(least) if least == most else None
