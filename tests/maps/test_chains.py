"""Random chains of operations give what the dense twin gives, and so do their gradients."""

import io
import random

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hf_attn_scores as hfa

from ..support.programs import random_index
from ..support.shares import examples
from ..support.twins import assert_same, twins


def random_step(rng, shape):
    """Source code for a function of `a`, which may also use `x` (a tensor that broadcasts to it) and `index`."""
    dim, other = (rng.randrange(-len(shape), len(shape)) for _ in range(2))
    dims = tuple(rng.sample(range(len(shape)), rng.randint(1, min(2, len(shape)))))
    keep, size = rng.random() < 0.6, shape[dim]
    return rng.choice(
        [
            *["a[index]"] * 5,
            f"a.permute({rng.sample(range(len(shape)), len(shape))})",
            f"a.transpose({dim}, {other})",
            f"a.unsqueeze({dim})",
            f"a.squeeze({dim})",
            f"a.flatten(0, {min(1, len(shape) - 1)})",
            f"a.flip({dim})",
            f"a.roll(2, {dim})",
            f"a.index_select({dim}, torch.tensor({[rng.randrange(size) for _ in range(rng.choice([3, 15]))]}))",
            f"a.chunk(2, {dim})[-1]",
            "a.expand(2, *a.shape)",
            f"torch.stack([a, a * x], {dim})",
            f"torch.cat([a, a.flip({other})], {dim})",
            f"torch.cat([x.expand(a.shape), a], {dim})",
            "F.pad(a, (1, 2))",
            "a * x + 1",
            "x - a",
            "a.tanh() * a",
            "(a.abs() + 0.5).log()",
            "torch.where(x > 0, a, a**2)",
            "a.masked_fill(x > 0.5, 2)",
            "a.double()",
            "a.clone()",
            f"a - a.mean({dim}, keepdim=True)",
            f"a.sum({dims}, keepdim={keep})",
            f"a.mean({dims}, keepdim={keep})",
            f"a.logsumexp({dim}, keepdim={keep})",
            f"(a + 9 * x.abs()).amax({dims}, keepdim={keep})",
            f"a.var({dims}, correction=0, keepdim={keep})",
            f"a.topk({min(2, size)}, {dim}).values",
            f"a.diagonal(0, {dim}, {other})" if (dim - other) % len(shape) else "a.contiguous()",
            "a @ torch.ones(a.shape[-1], 2, dtype=a.dtype).cumsum(0).sin()",
            "torch.ones(a.shape[-2:][0], dtype=a.dtype).cumsum(0).cos() @ a",
        ]
    )


def run_chain(seed, lazy, dense, avoid=()):
    rng, steps = random.Random(seed), []
    torch.manual_seed(seed)
    while len(steps) < 6 and isinstance(lazy, hfa.AttentionMap) and 0 < dense.numel() < 20_000 and dense.dim() < 7:
        step, index = random_step(rng, dense.shape), random_index(rng, dense.shape)
        if any(name in step for name in avoid):
            continue
        x = torch.randn([rng.choice([1, size]) for size in dense.shape], dtype=dense.dtype)
        steps.append(f"{step} with {index}" if "[index]" in step else step)
        lazy, dense = (eval(step, {"torch": torch, "F": F, "a": a, "x": x, "index": index}) for a in (lazy, dense))
        assert (lazy.shape, lazy.dtype) == (dense.shape, dense.dtype), steps
    print(*steps, sep="\n")
    return lazy, dense


seeds = st.integers(0, 2**32)


@examples(600)
@given(seed=seeds)
def test_values(small_blocks, seed):
    lazy, dense, _ = twins(queries=15, keys=18, sinks=True, mask="left padding", seed=seed)
    assert_same(*run_chain(seed, lazy, dense), 1e-4)


@examples(200)
@given(seed=seeds)
def test_gradients(small_blocks, seed):
    lazy, dense, inputs = twins(torch.float64, requires_grad=True, queries=7, keys=9, sinks=True, seed=seed)
    results = run_chain(seed, lazy, dense, avoid=("amax", "topk", "abs"))  # ties have no one gradient
    weights, leaves = torch.randn_like(results[1]), [inputs[name] for name in ("q", "k", "sinks")]
    assert_same(*(torch.autograd.grad((result * weights).sum(), leaves) for result in results), 1e-9)


@examples(100)
@given(seed=seeds)
def test_saving(tmp_path, seed):
    lazy, dense = run_chain(seed, *twins(queries=15, keys=18, mask="holes", seed=seed)[:2])
    hfa.save(lazy, tmp_path / "chain.safetensors")
    pickled = io.BytesIO()
    torch.save(lazy, pickled)
    for loaded in (hfa.load(tmp_path / "chain.safetensors"), torch.load(io.BytesIO(pickled.getvalue()))):
        assert type(loaded) is type(lazy)
        assert_same(loaded, dense, 1e-4)
