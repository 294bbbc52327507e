"""Packs one head as its queries and keys, from which the page computes any cell."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..maps.expression import nodes
from ..maps.expression.cells import PLANES, Cells, is_sorted
from ..maps.expression.factors import Factors
from ..maps.pooling import plain
from ..maps.readouts import as_lazy
from ..maps.saving.erasing import lines_in_use
from ..maps.tensor import AttentionMap, map_of
from ..spec import Logits, Normalizer
from . import packing

_TOLERANCE, _CHECKED_CELLS = 3e-4, 1 << 24
_LARGEST_INT16 = 32767


def logits_behind(head: Tensor) -> Logits | None:
    """The logits of a map [Q, K], if they are a product under a mask that the page knows."""
    if not isinstance(head, AttentionMap):
        return None
    node = as_lazy(head).node
    cells = Cells.all(node.shape)
    while not isinstance(node, Factors):
        if isinstance(node, nodes.Concat) and node.axis == PLANES:
            ((node, cells, _),), _ = node.split(cells)
        elif isinstance(node, nodes.View):
            cells, node = cells.within(node.cells), node.children[0]
        elif isinstance(node, nodes.Cast) and node.dtype.is_floating_point:
            node = node.children[0]
        else:
            return None
    if not is_sorted(cells.columns):
        return None
    logits = next(node.pieces(cells)).logits
    is_plain = all(each is None for each in (logits.bias, logits.edits, logits.mask.allowed, logits.mask.rule))
    return logits if is_plain else None


def size_of(logits: Logits, bits: int) -> int:
    _, _, rows, keys = logits.shape
    return bits // 8 * logits.q.shape[3] * (rows + keys) + 16 * rows


def packed(head: Tensor, logits: Logits) -> dict[str, Any]:
    """Takes 16 bits a number, or 32 if the weights would then be off."""
    form = logits.form.map_tensors(Tensor.cpu)
    q, k = (each[0, 0].cpu().float() for each in (logits.q, logits.k))
    rows, mass = len(q), head.float().sum(-1).float().cpu()
    # A hidden key, or a query that sees no key, must not leak into the page.
    is_seeing, is_seen = lines_in_use(form.of(q[None, None], k[None, None]))
    q, k = q.where(is_seeing[0, 0], 0), k.where(is_seen[0, 0].mT, 0)
    # Keys have a few large, steady components, which would otherwise use up the bits.
    centre = k.sum(0) / is_seen.sum().clamp(min=1)
    k = k.where(is_seen[0, 0].mT, centre)
    widths = (k - centre).abs().amax(0).clamp(min=1e-12) / _LARGEST_INT16
    heights = (q * widths).abs().amax(1, keepdim=True).clamp(min=1e-30) / _LARGEST_INT16
    scaled = q * widths / heights, (k - centre) / widths
    checked = slice(None, None, max(1, head.numel() // _CHECKED_CELLS))
    for small_q, small_k in ([each.round().short() for each in scaled], scaled):
        rebuilt = form.of((small_q * heights / widths)[None, None], (small_k * widths + centre)[None, None])
        backend = backends.choose(rebuilt)
        # With its own normalizer, each row keeps its sum, and so its sink's share.
        own = backend.forward(rebuilt, None, None, None, False).normalizer
        offsets = torch.where(mass > 0, (own.lse + own.residual).flatten() - mass.log(), 1e30)
        normalizer = Normalizer(offsets.view(1, 1, -1, 1), torch.zeros_like(own.residual))
        shown = map_of(Factors(rebuilt, normalizer, torch.float32, backend.name))[0, 0, checked]
        if (plain(shown) - plain(head[checked]).cpu()).abs().max() <= _TOLERANCE:
            break
    mask = rebuilt.mask
    arrays = {"q": small_q, "k": small_k, "centre": centre, "widths": widths, "heights": heights, "offsets": offsets}
    if mask.start is not None and mask.end is not None:
        arrays |= {"start": mask.start.flatten().expand(rows), "end": mask.end.flatten().expand(rows)}
    if mask.key_valid is not None:
        arrays["valid"] = mask.key_valid.flatten().expand(len(k)).byte()
    numbers = {"kind": "factors", "scale": logits.scale, "softcap": logits.softcap}
    return {**numbers, "arrays": {name: packing.array(values) for name, values in arrays.items()}}
