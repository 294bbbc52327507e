"""Random programs of views, writes and reads leave every variable as they leave the dense twin's."""

import contextlib
import io
import random

import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores.maps.memory import snapshots

from ..support.programs import run_program
from ..support.shares import share_of
from ..support.twins import assert_same, twins


def small_twins(seed, **options):
    queries = random.Random(seed).choice([1, 4, 6, 6])
    return twins(torch.float64, queries=queries, keys=8, group=1, size=4, sinks=True, seed=seed, **options)


@pytest.fixture(params=["small maps", "large maps"])
def either_size(request, monkeypatch):
    if request.param == "large maps":
        request.getfixturevalue("nothing_is_small")
        for module in ("memory.snapshots", "memory.sharing", "memory.elements"):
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
