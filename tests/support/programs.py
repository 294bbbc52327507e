"""Random indices, and random programs of views and writes that run on a map and on its dense twin."""

import random

import torch
import torch.nn.functional as F

import hf_attn_scores as hfa

from .twins import assert_same


def random_index(rng, shape):
    def entry(size):
        picks = [rng.randrange(-size, size) for _ in range(2)]
        some = slice(rng.randrange(size), None, rng.choice([1, 1, 2, 3]))
        return rng.choice([slice(None), slice(None), some, some, picks[0], picks, torch.tensor(picks)[:, None]])

    entries = [entry(size) for size in shape]
    cut = sorted(rng.randint(0, len(shape)) for _ in range(2))
    return (*entries[: cut[0]], *rng.choice([[...], [..., None], [None, ...]]), *entries[cut[1] :])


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
