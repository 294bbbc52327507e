"""What people compute from attention, where torch has no name for it.

Each takes an AttentionMap or eager's plain tensor, works in bounded memory, and returns fp32 (fp64 for fp64).
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..spec import block_cells, compute_dtype, describe
from .expression import nodes
from .expression.cells import PLANES, Cells, even_parts
from .expression.factors import Factors
from .operations.products import multiply, swap_last_two
from .reading import formulas, streaming
from .reading.lazy import Lazy
from .reading.limits import check_fits
from .tensor import AttentionMap, unwrap, wrap


def as_lazy(attention: Any, name: str = "attention") -> Lazy:
    """Checks a user's map or tensor, and holds it with rows and columns last. A plain tensor is borrowed."""
    if not isinstance(attention, Tensor):
        hint = "Call the model with output_attentions=True." if attention is None else "Pass one layer: attentions[i]."
        raise TypeError(f"`{name}` must be an attention map or a tensor, not {type(attention).__name__}. {hint}")
    if not attention.is_floating_point() or attention.dim() < 2:
        raise ValueError(f"`{name}` must hold probabilities [..., queries, keys], but it is {describe(attention)}.")
    last_two = (attention.dim() - 2, attention.dim() - 1)
    if not isinstance(attention, AttentionMap):
        return Lazy.of_tensor(attention, last_two, copy=False)
    lazy = unwrap(attention)
    if lazy.merged is None and set(lazy.axes) == set(last_two):
        return lazy.with_axes(last_two)
    return Lazy.of_tensor(lazy.dense(f"a readout of axes {last_two}, which are not queries and keys,"), last_two, False)


def _of_each_row(attention: Tensor, readout: streaming.Readout) -> Tensor:
    if isinstance(attention, Tensor) and attention.dim() == 1:
        return _of_each_row(attention[None], readout)[0]
    if isinstance(attention, AttentionMap) and attention.is_floating_point():
        lazy = unwrap(attention)
        if lazy.ndim - 1 in lazy.axes and lazy.shape[-1] == lazy.outer_shape[-1]:
            (result,) = lazy.unmerged().read(lazy.ndim - 1, readout)
            return result.view(*lazy.outer_shape[:-1], result.shape[-1])
    lazy = as_lazy(attention)
    return lazy.read(lazy.ndim - 1, readout)[0]


@torch.compiler.disable
def entropy(attention: Tensor) -> Tensor:
    """Measures how widely each query spreads its attention: ``-sum(p ln p)`` over the keys, in nats.

    It is 0 for a row that looks at one key, and ``ln n`` for one that looks evenly at n. A sink's share is left out.

    Args:
        attention: A map or a plain tensor of weights, [B, H, Q, K]. Any axes may come before the keys.

    Returns:
        A plain tensor [B, H, Q], in fp32 (fp64 for fp64).

    Raises:
        TypeError: `attention` is not a tensor, such as a whole tuple of layers.
        ValueError: It is not floating point, or has no axes.

    Example:
        >>> q = torch.zeros(1, 1, 4, 8)  # equal logits, so each row is spread evenly
        >>> _, a = hfa.attention(q, q, q, causal=True)
        >>> hfa.entropy(a)  # ln 1, ln 2, ln 3, ln 4
        tensor([[[0.0000, 0.6931, 1.0986, 1.3863]]])
    """
    return _of_each_row(attention, formulas.ENTROPY).squeeze(-1)


@torch.compiler.disable
def varentropy(attention: Tensor) -> Tensor:
    """Measures how uneven each query's weights are: ``sum(p (ln p + entropy)^2)`` over the keys.

    This is the variance of ``-ln p``. It is 0 for a row that looks evenly at some keys, however many.

    Args:
        attention: A map or a plain tensor of weights, [B, H, Q, K]. Any axes may come before the keys.

    Returns:
        A plain tensor [B, H, Q], in fp32 (fp64 for fp64).

    Raises:
        TypeError: `attention` is not a tensor, such as a whole tuple of layers.
        ValueError: It is not floating point, or has no axes.

    Example:
        >>> hfa.varentropy(torch.tensor([[0.5, 0.5], [0.9, 0.1]]))
        tensor([0.0000, 0.4345])
    """
    return _of_each_row(attention, formulas.VARENTROPY).squeeze(-1)


@torch.compiler.disable
def sink_mass(attention: Tensor) -> Tensor:
    """Gives the share of each row that went to the sink, and so to no key: ``1 - sum(p)``.

    Without sinks it is 0, up to rounding. A fully masked row gives 1.

    Args:
        attention: A map or a plain tensor of weights, [B, H, Q, K]. Any axes may come before the keys.

    Returns:
        A plain tensor [B, H, Q], in fp32 (fp64 for fp64).

    Raises:
        TypeError: `attention` is not a tensor, such as a whole tuple of layers.
        ValueError: It is not floating point, or has no axes.

    Example:
        >>> q = torch.zeros(1, 1, 4, 8)  # the sink and every key have the logit 0
        >>> _, a = hfa.attention(q, q, q, causal=True, sinks=torch.zeros(1))
        >>> hfa.sink_mass(a)
        tensor([[[0.5000, 0.3333, 0.2500, 0.2000]]])
    """
    return 1 - _of_each_row(attention, formulas.SUM).squeeze(-1)


def _as_logits(node: nodes.Node) -> nodes.Node:
    """The same expression, giving logits where it gave weights."""
    if isinstance(node, Factors):
        return node.as_logits()
    if isinstance(node, nodes.Constant):
        return nodes.Constant(torch.full((), -torch.inf, dtype=torch.float32, device=node.device), node.shape)
    if isinstance(node, nodes.Cast) and node.dtype.is_floating_point:
        return _as_logits(node.children[0])
    if isinstance(node, nodes.View | nodes.Concat | nodes.Transposed):
        return node.rebuilt([_as_logits(child) for child in node.children], lambda tensor: tensor)
    raise TypeError("max_logit needs a model's own map, sliced or stacked at most: maths on a map loses its logits.")


def logits_of(attention: Tensor) -> Tensor | None:
    """The map of logits behind a model's own map, or None for a plain tensor and for maths on a map."""
    try:
        lazy = as_lazy(attention) if isinstance(attention, AttentionMap) else None
        return None if lazy is None else wrap(lazy.with_node(_as_logits(lazy.node)))
    except TypeError:
        return None


@torch.compiler.disable
def max_logit(attention: AttentionMap) -> Tensor:
    """Gives each row's largest logit, whose growth is an early sign of unstable training.

    Logits are taken after scale, softcap and bias, and without the sink.

    Args:
        attention: A map [B, H, Q, K] from a model or from `attention`. It may be sliced, stacked or cast.

    Returns:
        A plain tensor [B, H, Q], in fp32 (fp64 for fp64). A row that sees no key gives -inf.

    Raises:
        TypeError: `attention` is a plain tensor, or the result of maths on a map. Neither has logits.

    Example:
        >>> q = torch.tensor([1.0, 2.0, 3.0]).view(1, 1, 3, 1)
        >>> _, a = hfa.attention(q, q, q, causal=True)
        >>> hfa.max_logit(a)
        tensor([[[1., 4., 9.]]])
    """
    if not isinstance(attention, AttentionMap):
        raise TypeError(
            f"max_logit needs an AttentionMap, not a {type(attention).__name__}: probabilities alone do not give "
            "the logits. Keep the query axis when slicing (a[:, :, -1:], not a[:, :, -1])."
        )
    lazy = as_lazy(attention)
    if lazy.shape[-1] == 0:
        return torch.full(lazy.shape[:-1], -torch.inf, dtype=compute_dtype(attention.dtype), device=attention.device)
    return lazy.with_node(_as_logits(lazy.node)).read(lazy.ndim - 1, formulas.MAX_LOGIT)[0].squeeze(-1)


@torch.compiler.disable
def span_mass(attention: Tensor, spans: Iterable[Sequence[int]]) -> Tensor:
    """Sums each row over spans of keys, to show how much a query looked at each sentence, document or image.

    Args:
        attention: A map or a plain tensor of weights, [B, H, Q, K]. Any axes may come before the keys.
        spans: S pairs ``(start, end)`` of key positions, end excluded. They may overlap, and come in any order.

    Returns:
        A plain tensor [B, H, Q, S], in fp32 (fp64 for fp64).

    Raises:
        TypeError: `attention` is not a tensor, or `spans` is not pairs of integers.
        ValueError: `attention` is not floating point, or a span is reversed or reaches outside the keys.
        MemoryError: The result is over the dense limit.

    Example:
        >>> q = torch.zeros(1, 1, 4, 8)  # equal logits, so each row is spread evenly
        >>> _, a = hfa.attention(q, q, q, causal=True)
        >>> hfa.span_mass(a, [(0, 1), (1, 4)])[0, 0, -1]
        tensor([0.2500, 0.7500])
    """
    try:
        bounds = [(operator.index(start), operator.index(end)) for start, end in spans]
    except (TypeError, ValueError):
        raise TypeError(f"`spans` must be pairs of integers, [(start, end), ...], not {spans!r}.") from None
    if isinstance(attention, Tensor) and attention.dim():
        for start, end in bounds:
            if not 0 <= start <= end <= attention.shape[-1]:
                raise ValueError(f"`spans` has ({start}, {end}); it needs 0 <= start <= end <= {attention.shape[-1]}.")
        check_fits((*attention.shape[:-1], len(bounds)), torch.float32, attention.device)
    return _of_each_row(attention, formulas.over_spans(bounds, take_max=False))


def _bins(length: int, count: int) -> list[tuple[int, int]]:
    return [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]


@torch.compiler.disable
def pool(attention: Tensor, size: int | tuple[int, int], reduce: Literal["mean", "max"] = "mean") -> Tensor:
    """Shrinks a map of any length to a size that can be plotted.

    The bins are those of `torch.nn.functional.adaptive_avg_pool2d`.

    Args:
        attention: A map or a plain tensor of weights, [B, H, Q, K]. Any axes may come before the queries.
        size: ``(rows, columns)``, or one number for both.
        reduce: Whether a bin gives its mean or its largest weight. "max" keeps thin lines visible.

    Returns:
        A plain tensor [B, H, rows, columns], in fp32 (fp64 for fp64).

    Raises:
        TypeError: `attention` is not a tensor, or `size` is not one or two integers.
        ValueError: `attention` is empty or not [..., Q, K] in floating point, `size` is below 1, or `reduce` is
            unknown.
        MemoryError: The result is over the dense limit.

    Example:
        >>> q = torch.zeros(1, 1, 4, 8)  # equal logits, so each row is spread evenly
        >>> _, a = hfa.attention(q, q, q, causal=True)
        >>> hfa.pool(a, (2, 2), reduce="max")[0, 0]
        tensor([[1.0000, 0.0000],
                [0.3333, 0.3333]])
    """
    lazy = as_lazy(attention)
    try:
        rows, columns = map(operator.index, size if isinstance(size, Iterable) else (size, size))
    except (TypeError, ValueError):
        raise TypeError(f"`size` must be (rows, columns), not {size!r}.") from None
    if reduce not in ("mean", "max"):
        raise ValueError(f"`reduce` must be 'mean' or 'max', not {reduce!r}.")
    planes, queries, keys = lazy.node.shape
    if min(rows, columns, queries, keys) < 1:
        raise ValueError(f"Cannot pool {queries} x {keys} to `size` {rows} x {columns}: each must be at least 1.")
    check_fits((*lazy.leading, rows, columns), torch.float32, lazy.node.device)
    device, row_bins, key_bins = lazy.node.device, _bins(queries, rows), _bins(keys, columns)
    widths = torch.tensor([end - start for start, end in key_bins], device=device)
    readout, parts = formulas.over_spans(key_bins, take_max=reduce == "max"), []
    # Not torch's adaptive pooling, which on MPS raises or is wrong unless the sizes divide. Each bin's rows are
    # gathered instead, and a short bin repeats its last one.
    starts, ends = torch.tensor(row_bins, device=device).split(1, dim=1)
    members = starts + torch.arange(max(end - start for start, end in row_bins), device=device)
    is_repeat, members = (members >= ends)[..., None], members.minimum(ends - 1)
    for some in even_parts(planes, block_cells(device) // (members.numel() * columns)):
        (binned,) = streaming.read(nodes.view(lazy.node, Cells.all(lazy.node.shape).along(PLANES, some)), readout)
        gathered = binned.index_select(1, members.flatten()).unflatten(1, members.shape)
        if reduce == "max":
            parts.append(gathered.amax(2))
        else:
            parts.append(gathered.masked_fill_(is_repeat, 0).sum(2) / (ends - starts) / widths)
    return torch.cat(parts).reshape(*lazy.leading, rows, columns)


@torch.compiler.disable
def rollout(attentions: Sequence[Tensor], query: int = -1) -> Tensor:
    """Estimates how much of one position in the last layer comes from each input token.

    This is attention rollout (Abnar and Zuidema, 2020): one row of the product of ``(mean over heads + I) / 2`` over
    the layers. The row is carried down through them, so no matrix is formed. What goes to sinks is not given back.

    Args:
        attentions: Each layer's self-attention [B, H, T, T], first layer first, as maps or plain tensors.
        query: The position to explain. A negative one counts from the end.

    Returns:
        A plain tensor [B, T], in fp32 (fp64 for fp64). Without sinks, each row sums to 1.

    Raises:
        TypeError: A layer is not a tensor. The steps of `generate` need `stitch` first.
        ValueError: There are no layers, or they are not all square and of one length.
        IndexError: `query` is out of range.

    Example:
        >>> inputs = tokenizer("The capital of France is", return_tensors="pt")
        >>> hfa.rollout(model(**inputs, output_attentions=True).attentions).shape
        torch.Size([1, 5])
    """
    if attentions is None or len(attentions) == 0:
        raise ValueError("`attentions` is empty. Call the model with output_attentions=True.")
    layers = [as_lazy(layer, f"attentions[{number}]") for number, layer in enumerate(attentions)]
    batch, length = layers[-1].shape[0], layers[-1].shape[-1]
    for number, layer in enumerate(layers):
        if layer.ndim != 4 or (layer.shape[0], *layer.shape[2:]) != (batch, length, length):
            raise ValueError(
                f"`attentions` must be layers of self-attention, each [batch, heads, {length}, {length}], but layer "
                f"{number} is {list(layer.shape)}. For the output of generate, call hf_attn_scores.stitch first."
            )
    if not -length <= operator.index(query) < length:
        raise IndexError(f"`query` is {query}, but there are {length} tokens.")
    row = torch.zeros(batch, length, dtype=compute_dtype(layers[-1].node.dtype), device=layers[-1].node.device)
    row[:, query] = 1
    for layer in reversed(layers):
        row = row.to(layer.node.device)
        row = (row + multiply(swap_last_two(layer), row[:, None, :, None]).mean(1).squeeze(-1)) / 2
    return row
