"""Random programs of views, writes and reads leave every variable as they leave the dense twin's."""

import contextlib
import io
import random

import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa
from hf_attn_scores.maps.memory import snapshots

from ..support.shares import share_of
from ..support.twins import assert_same, twins
from .test_chains import random_index


def basic_index(rng, shape):
    def entry(size):
        some = slice(rng.randrange(size), rng.choice([None, None, size]), rng.choice([1, 1, 2]))
        return rng.choice([slice(None), slice(None), some, rng.randrange(-size, size)])

    return tuple(map(entry, shape))


def random_value(rng, shape):
    """Source code for a view or a copy of `a`."""
    dim, other = (rng.randrange(len(shape)) for _ in range(2))
    size = shape[dim]
    part = rng.choice([each for each in range(1, size + 1) if size % each == 0])
    return rng.choice(
        [
            *["a[basic]"] * 6,
            "a[index]",
            f"a.permute({rng.sample(range(len(shape)), len(shape))})",
            f"a.transpose({dim}, {other})",
            f"a.select({dim}, {rng.randrange(size)})",
            f"a.narrow({dim}, {size // 3}, {size - size // 3})",
            f"a.chunk(2, {dim})[-1]",
            f"a.unbind({dim})[0]",
            f"a.unsqueeze({dim})",
            f"a.squeeze({dim})",
            f"a.flatten({min(dim, other)}, {max(dim, other)})",
            f"a.unflatten({dim}, ({part}, -1))",
            f"a.reshape(-1, {shape[-1]})",
            "a.reshape(-1)",
            f"a.diagonal(0, {dim}, {other})" if dim != other else "a.contiguous()",
            f"a.unfold({dim}, {part}, {part})",
            "a.contiguous()",
            "a.double()",
            "a.clone()",
            "a * 2 + x",
            "torch.zeros_like(a)",
            f"a.mean({dim}, keepdim=True)",
            f"a.softmax({dim})",
            f"a.cumsum({dim})",
            f"torch.stack([a, a + 1], {dim})",
        ]
    )


def random_write(rng, shape):
    dim = rng.randrange(len(shape))
    picks = f"torch.tensor({rng.sample(range(shape[dim]), min(2, shape[dim]))})"
    return rng.choice(
        [
            "a += x",
            "a *= 0.5",
            "a -= a.mean()",
            f"a /= a.square().sum({dim}, keepdim=True) + 1",
            "a.tanh_()",
            "a.addcmul_(x, x, value=0.5)",
            "a.masked_fill_(x > 0, 2)",
            "a.zero_()",
            "a.fill_(3)",
            "a.copy_(x)",
            f"a.copy_(a.flip({dim}))",
            f"a.cumsum_({dim})",
            f"a.index_fill_({dim}, {picks}, 4)",
            f"a.index_add_({dim}, {picks}, a.index_select({dim}, {picks}) * 1)",
            "a.fill_diagonal_(5)" if len(shape) == 2 else "a.neg_()",
            "a.tril_()" if len(shape) > 1 else "a.sin_()",
            "a[basic] = 6",
            "a[basic] *= 2",
            "a[basic] = x.expand(a.shape)[basic]",
            "a[index] = 7",
            "a[index] = a[index] * 3",
            "a[a > 0.123] = -1",
            "a[a < 0.0456] += 1",
            "a[(x > 0).expand(a.shape)] = 8",
            "F.elu(a, inplace=True)",
            f"a.unsqueeze_({dim})",
            f"a.transpose_({dim}, 0)",
            "a.squeeze_()",
            "for row in a[:2]: row += 1",
            "a.data.mul_(2)",
            "a.numpy(force=True)[basic] += 1",
        ]
    )


def run_program(seed, lazy, dense, avoid=()):
    """Returns each variable beside its twin."""
    rng, pairs = random.Random(seed), [(lazy, dense)]
    torch.manual_seed(seed)
    writes = 0
    while len(pairs) + writes < 9 or not writes:
        number = rng.choice([i for i, (_, twin) in enumerate(pairs) if twin.dim() and 0 < twin.numel() < 3000])
        shape, is_write = pairs[number][1].shape, rng.random() < 0.45
        line = random_write(rng, shape) if is_write else f"result = {random_value(rng, shape)}"
        if any(words in line for words in avoid) or (len(shape) > 5 and not is_write):
            continue
        names = {"torch": torch, "F": F, "basic": basic_index(rng, shape), "index": random_index(rng, shape)}
        names["x"] = torch.randn([rng.choice([1, size]) for size in shape], dtype=dense.dtype)
        print(f"{len(pairs)}: on {number} {list(shape)}: {line}", *(names[n] for n in ("basic", "index") if n in line))
        scopes = [{**names, "a": a} for a in pairs[number]]
        for scope in scopes:
            exec(line, scope)
        writes += is_write
        if not is_write:
            pairs.append(tuple(scope["result"] for scope in scopes))
        for ours, twin in pairs if is_write else ():  # before any map is used again
            if not isinstance(ours, hfa.AttentionMap):
                assert_same(ours, twin, 1e-9)
    return pairs


def small_twins(seed, **options):
    queries = random.Random(seed).choice([1, 4, 6, 6])
    return twins(torch.float64, queries=queries, keys=8, group=1, size=4, sinks=True, seed=seed, **options)


@pytest.fixture(params=["small maps", "large maps"])
def either_size(request, monkeypatch):
    if request.param == "large maps":
        request.getfixturevalue("nothing_is_small")
        for module in ("memory.snapshots", "memory.sharing", "operations.elements"):
            monkeypatch.setattr(f"hf_attn_scores.maps.{module}.SMALL_BYTES", 100)
        monkeypatch.setattr(snapshots, "_CHUNK_WORDS", 16)
        monkeypatch.setattr(snapshots, "_WEIGHTS", snapshots._WEIGHTS[:16])
    return 10_000 * request.param_index


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_values(either_size, mode, capsys):
    first = either_size + 1000 * (mode is torch.inference_mode)
    for seed in range(first, first + share_of(500)):
        capsys.readouterr()
        with mode():
            for ours, twin in run_program(seed, *small_twins(seed)[:2]):
                assert_same(ours, twin, 1e-9)


def test_gradients(either_size, capsys):
    for seed in range(either_size, either_size + share_of(100)):
        capsys.readouterr()
        lazy, dense, inputs = small_twins(seed, requires_grad=True)
        # These write to what they also save, or give a cell twice, and so have no gradient under eager.
        unfit = ("a /=", "tanh", "elu", "softmax", "a[index] = a", "for row", "chunk", "unbind")
        unfit += ("a.data", "a.numpy")
        pairs = run_program(seed, lazy.clone(), dense.clone(), avoid=unfit)
        weights, leaves = [torch.randn_like(twin) for _, twin in pairs], [inputs[name] for name in ("q", "k", "sinks")]
        assert [ours.requires_grad for ours, _ in pairs] == [twin.requires_grad for _, twin in pairs]
        losses = (sum((a * weight).sum() for a, weight in zip(side, weights)) for side in zip(*pairs))
        assert_same(*(torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses), 1e-9)


@pytest.mark.filterwarnings("ignore:A map that was sorted", "ignore:Attention is running in plain torch")
def test_saving(tmp_path, either_size, small_blocks, capsys):
    for seed in range(either_size, either_size + share_of(50)):
        capsys.readouterr()
        ours, expected = zip(*run_program(seed, *small_twins(seed)[:2]))
        hfa.save(ours, tmp_path / "variables")
        torch.save(ours, pickled := io.BytesIO())
        for loaded in (hfa.load(tmp_path / "variables"), torch.load(io.BytesIO(pickled.getvalue()))):
            assert_same(loaded, expected, 1e-9)
