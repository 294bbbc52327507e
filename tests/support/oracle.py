"""Attention written out in full, and random problems to compare it on."""

import dataclasses
import random

import torch
from hypothesis import strategies as st


def logits_of(q, k, *, causal=False, scale=None, window=None, softcap=None, mask=None, sinks=None):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    logits = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    distance = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    hidden = (distance < 0) & causal
    if window is not None:
        hidden = hidden | (distance.abs() >= window)
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask
    elif mask is not None:
        logits, hidden = logits + mask.to(logits.dtype), hidden | (mask < -3e4)
    return logits.masked_fill(hidden, -torch.inf)


def attention(q, k, v, **options):
    """The output and the probabilities, in the dtype of the inputs. A row that sees nothing is zero."""
    logits, sinks = logits_of(q, k, **options), options.get("sinks")
    nothing = torch.where(logits.isneginf().all(-1, keepdim=True), 0.0, -torch.inf).to(q.dtype)
    extra = nothing if sinks is None else sinks.to(q.dtype).view(1, -1, 1, 1).expand_as(nothing)
    p = torch.cat([logits, extra], dim=-1).softmax(-1)[..., :-1]
    return p @ v.repeat_interleave(q.shape[1] // k.shape[1], dim=1), p


def entropy(p):
    return -(p * p.masked_fill(p == 0, 1).log()).sum(-1)


def varentropy(p):
    return (p * (p.masked_fill(p == 0, 1).log() + entropy(p)[..., None]) ** 2).sum(-1)


@dataclasses.dataclass
class Problem:
    batch: int = 2
    kv_heads: int = 2
    group: int = 2
    queries: int = 37
    keys: int = 37
    size: int = 16
    value_size: int = 16
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    scale: float | None = None
    sinks: bool = False
    mask: str | None = None
    layout: str = "contiguous"
    seed: int = 0

    def inputs(self, dtype=torch.float32):
        """Keyword arguments for `attention`."""
        generator, heads = torch.Generator().manual_seed(self.seed), self.kv_heads * self.group

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(dtype)

        def factor(heads, length, size):
            if self.layout == "tokens first":
                return normal(self.batch, length, heads, size).transpose(1, 2)
            if self.layout == "strided":
                return normal(self.batch, heads, length + 1, 2 * size)[:, :, 1:, ::2]
            return normal(self.batch, heads, length, size)

        full = (self.batch, heads, self.queries, self.keys)
        masks = {
            None: lambda: None,
            "left padding": lambda: torch.arange(self.keys) >= normal(self.batch, 1, 1, 1).abs() * self.keys / 2,
            "holes": lambda: normal(self.batch, 1, 1, self.keys) > -0.5,
            "dense": lambda: normal(*full) > -0.5,
            "rows": lambda: normal(self.queries, 1) > -1,
            "bias": lambda: normal(1, *full[1:]),
            "key bias": lambda: normal(heads, 1, self.keys),
            "additive": lambda: normal(self.batch, 1, self.keys, self.queries).mT.masked_fill(
                normal(self.batch, 1, self.queries, self.keys) > 0, torch.finfo(dtype).min
            ),
        }
        return {
            "q": factor(heads, self.queries, self.size),
            "k": factor(self.kv_heads, self.keys, self.size),
            "v": factor(self.kv_heads, self.keys, self.value_size),
            "sinks": normal(heads) if self.sinks else None,
            "mask": masks[self.mask](),
            **{name: getattr(self, name) for name in ("causal", "window", "softcap", "scale")},
        }


def converted(inputs, dtype=None, requires_grad=False):
    def convert(value):
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        return value.detach().to(dtype or value.dtype).requires_grad_(requires_grad)

    return {name: convert(value) for name, value in inputs.items()}


# Sizes lie on both sides of each vector width, register tile, key tile and sweep.
_LENGTHS = [1, 2, 3, 5, 8, 13, 17, 31, 63, 64, 65, 95, 97, 111, 129, 193, 400]
_SIZES = [1, 3, 8, 12, 16, 33, 64, 100, 128, 512]
_CHOICES = {
    "batch": [1, 2],
    "kv_heads": [1, 2],
    "group": [1, 2, 3, 8],
    "queries": [1, 1, 1, 2, *_LENGTHS],  # decoding has a kernel of its own
    "keys": _LENGTHS,
    "size": _SIZES,
    "value_size": _SIZES,
    "causal": [False, True],
    "window": [None, None, None, 1, 2, 7, 100],
    "softcap": [None, None, 1.5, 50.0],
    "scale": [None, 0.04],
    "sinks": [False, True],
    "mask": [None, "left padding", "holes", "dense", "rows", "bias", "key bias", "additive"],
    "layout": ["contiguous", "tokens first", "strided"],
}


def _drawn_evenly(seed):
    # Hypothesis's own draws favour the first of each list, where the kernels' edges are not.
    generator = random.Random(seed)
    return Problem(**{name: generator.choice(choices) for name, choices in _CHOICES.items()}, seed=seed)


problems = st.integers(0, 2**32).map(_drawn_evenly)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` absolutely, or relatively where the expected value is above 1."""
    actual, expected = (t.dense() if hasattr(t, "dense") else t for t in (actual, expected))
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)
