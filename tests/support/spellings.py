"""The many ways in which people write attention out, as one layer that is built from a choice for each step."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

LOWEST = torch.finfo(torch.float32).min


def _flat(x):
    return x.reshape(-1, *x.shape[2:])


def _by_baddbmm(q, k):
    nothing = torch.empty(q.shape[0] * q.shape[1], q.shape[2], k.shape[2])
    return torch.baddbmm(nothing, _flat(q), _flat(k).mT, beta=0, alpha=1).view(*q.shape[:3], -1)


PRODUCTS = {
    "@": lambda q, k: q @ k.transpose(-2, -1),
    "matmul": lambda q, k: torch.matmul(q, k.mT),
    "bmm": lambda q, k: torch.bmm(_flat(q), _flat(k).transpose(1, 2)).view(*q.shape[:3], -1),
    "baddbmm": _by_baddbmm,
    "einsum": lambda q, k: torch.einsum("b h i d, b h j d -> b h i j", q, k),
    "einsum by tokens": lambda q, k: torch.einsum("bihd,bjhd->bhij", [q.transpose(1, 2), k.transpose(1, 2)]),
    "keys first": lambda q, k: (k @ q.mT).mT,
    "one key head": lambda q, k: torch.einsum("bhid,bjd->bhij", q, k[:, 0]),
}
SCALES = {
    "none": lambda s, layer: s,
    "times": lambda s, layer: s * 0.3,
    "from the left": lambda s, layer: 0.3 * s,
    "over": lambda s, layer: s / math.sqrt(8),
    "over a tensor": lambda s, layer: s / torch.full([], 3.0),
    "in place": lambda s, layer: s.mul_(0.3),
    "learned": lambda s, layer: s * layer.temperature,
    "capped": lambda s, layer: torch.tanh(s / 4) * 2,
}
BIASES = {
    "none": lambda s, layer: s,
    "for each key": lambda s, layer: s + layer.temperature.detach() * torch.arange(s.shape[-1]) / s.shape[-1],
    "learned": lambda s, layer: s + layer.temperature * torch.linspace(0, 3, s.shape[-1]).sin(),
}


def _ones(n):
    return torch.ones(n, n, dtype=torch.bool)


def _distance(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def _filled_in_steps(n):
    mask = torch.empty(n, n)
    mask.fill_(-math.inf)
    mask.triu_(1)
    return mask


def _padding(n, start, stop):
    real = torch.ones(2, 1, 1, n, dtype=torch.bool)
    real[0, ..., start:stop] = False
    return real


def _added_in_place(s, n):
    s += torch.zeros(n, n).masked_fill_(~_ones(n).tril(), LOWEST)
    return s


def _with_a_prefix(n):
    seen = _ones(n).tril()
    seen[:, :4] = True
    seen[n // 2 :, 1:2] = False
    return seen


def _by_index(s, n):
    s[:, :, _distance(n) < 0] = -math.inf
    return s


MASKS = {
    "with a prefix": lambda s, n: s.masked_fill(~_with_a_prefix(n), -math.inf),
    "by index": _by_index,
    "not itself": lambda s, n: s.masked_fill(torch.eye(n, dtype=torch.bool), -math.inf),
    "by size": lambda s, n: s + torch.full(size=(n, n), fill_value=-1e9).triu(1),
    "none": lambda s, n: s,
    "tril == 0": lambda s, n: s.masked_fill(torch.tril(torch.ones(n, n)).view(1, 1, n, n) == 0, -math.inf),
    "triu, in place": lambda s, n: s.masked_fill_(_ones(n).triu(1), -1e9),
    "full": lambda s, n: s + torch.full((n, n), -math.inf).triu(diagonal=1),
    "in steps": lambda s, n: s + _filled_in_steps(n),
    "added in place": _added_in_place,
    "where": lambda s, n: torch.where(torch.arange(n)[:, None] >= torch.arange(n), s, torch.tensor(LOWEST)),
    "window": lambda s, n: s.masked_fill(_distance(n).abs() > n // 4, -math.inf),
    "causal window": lambda s, n: s.where((_distance(n) >= 0) & (_distance(n) < 5), -1e4),
    "with a first token": lambda s, n: s.where((_distance(n).abs() < 3) | (torch.arange(n) == 0), -math.inf),
    "right padding": lambda s, n: s + (1.0 - _padding(n, n - 3, n).float()) * -10000.0,
    "a hole": lambda s, n: (s + ~_padding(n, 2, 4) * LOWEST).masked_fill(_distance(n) < 0, -math.inf),
    "left padding, filled": lambda s, n: s.masked_fill(~(_ones(n).tril() & _padding(n, 0, 3)), LOWEST),
    "left padding, added": lambda s, n: s + torch.where(_ones(n).tril() & _padding(n, 0, 3), 0.0, LOWEST),
    "scaled after": lambda s, n: s.masked_fill(~_ones(n).tril(), -1e20) / 2,
    "raised": lambda s, n: torch.max(s + _ones(n).triu(1) * LOWEST, torch.tensor(LOWEST)),
}


def _by_hand(s):
    e = (s - s.amax(-1, keepdim=True).detach()).exp()
    return e / e.sum(-1, keepdim=True)


def _boosted(s):
    s[:, :, -1, 2:6] += 0.5 * s[:, :, -1, 2:6].detach().clamp(min=-9).abs()
    return s.softmax(-1)


def _with_sink(s):
    return torch.cat([s, s.new_zeros(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]


SOFTMAXES = {
    "method": lambda s: s.softmax(dim=-1),
    "functional": lambda s: F.softmax(s, -1, dtype=torch.float32).to(s.dtype),
    "module": lambda s: nn.Softmax(dim=3)(s.float()).type_as(s),
    "less the maximum": lambda s: torch.softmax(s - s.max(-1, keepdim=True).values.detach(), -1),
}
# The kernels cannot take these, or take them only after a streamed pass.
UNUSUAL_SOFTMAXES = {
    "by hand": _by_hand,
    "by logarithm": lambda s: s.log_softmax(-1).exp(),
    "by logsumexp": lambda s: (s - s.logsumexp(-1, True)).exp(),
    "by softmin": lambda s: F.softmin(-s, -1),
    "checked": lambda s: None if s.isnan().any() else s.softmax(-1),
    "by distance": lambda s: (s - 0.1 * _distance(s.shape[-1]).abs()).softmax(-1),
    "boosted": _boosted,
    "with a sink": _with_sink,
    "of the top keys": lambda s: s.masked_fill(s < s.topk(3).values[..., -1:] - 1e-3, -math.inf).softmax(-1),
}
USES = {
    "@": lambda p, v: p @ v,
    "bmm": lambda p, v: torch.bmm(_flat(p), _flat(v)).view(v.shape),
    "einsum": lambda p, v: torch.einsum("bhij,bjhd->bihd", p, v.transpose(1, 2)).transpose(1, 2),
    "written to": lambda p, v: (p @ v).add_(1),
    "values first": lambda p, v: (v.mT @ p.mT).mT,
    "after idle dropout": lambda p, v: F.dropout(p, 0.5, training=False).matmul(v),
}


class Spelling(NamedTuple):
    product: str = "@"
    scale: str = "times"
    bias: str = "none"
    mask: str = "none"
    softmax: str = "method"
    use: str = "@"

    @staticmethod
    def drawn(seed):
        choose = random.Random(seed).choice
        tables = PRODUCTS, SCALES, BIASES, MASKS, [*SOFTMAXES, *SOFTMAXES, *UNUSUAL_SOFTMAXES], USES
        drawn = Spelling(*(choose(list(table)) for table in tables))
        # There the logsumexp of a wholly masked row is lost in rounding, and the plain run gives weights of 1.
        return drawn._replace(mask="none") if drawn.softmax == "by logsumexp" and "left" in drawn.mask else drawn


class WrittenOut(nn.Module):
    """Returns its output [2, N, width] and its weights."""

    def __init__(self, spelling=Spelling(), heads=2, size=8, dropout=0.0):  # noqa: B008
        super().__init__()
        self.spelling, self.heads = spelling, heads
        self.project, self.dropout = nn.Linear(heads * size, 3 * heads * size), nn.Dropout(dropout)
        self.temperature = nn.Parameter(torch.linspace(0.5, 1.5, heads).view(-1, 1, 1))

    def forward(self, x):
        how, (batch, tokens, _) = self.spelling, x.shape
        q, k, v = self.project(x).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = BIASES[how.bias](SCALES[how.scale](PRODUCTS[how.product](q, k), self), self)
        weights = (SOFTMAXES | UNUSUAL_SOFTMAXES)[how.softmax](MASKS[how.mask](scores, tokens))
        return USES[how.use](self.dropout(weights), v).transpose(1, 2).reshape(x.shape), weights
