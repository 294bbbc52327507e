"""Writes are seen wherever eager's would be, and nowhere else."""

import concurrent.futures
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa

from ..support.models import batch, small
from ..support.operations import PROGRAMS
from ..support.sizes import huge
from ..support.twins import assert_same, twins


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("program", PROGRAMS.strip().splitlines())
def test_a_program_leaves_what_it_leaves_under_eager(request, program, is_large):
    if is_large:
        request.getfixturevalue("nothing_is_small")
    names = {"torch": torch, "F": F, "idx": torch.tensor([29, 3, 17]), "r": None}
    scopes = [{**names, "a": a} for a in twins(queries=20, keys=30)[:2]]
    for scope in scopes:
        exec(program, scope)
    assert_same(*([scope["a"], scope["r"]] for scope in scopes))


def test_writes_stay_lazy_at_any_length():
    a = huge(200_000)
    before = a[0, 2, -1, -4:].clone()
    a[..., 0] = 0.5
    a[:, :, -3:] *= 2
    a[a < 0.3] = 0
    a[0, 2].fill_diagonal_(7)
    a.view(-1)[5] = 9
    a.unsqueeze_(0).masked_fill_(torch.arange(200_000) == 1, 3)
    assert_same(a[0, 0, 2, -1, -4:-1], (2 * before * (before >= 0.15))[:3])
    assert a[0, 0, 2, -1, [0, 1, -1]].tolist() == [1, 3, 7] and a[0, 0, 0, 0, 5] == 9


def test_a_loop_of_writes_leaves_few_nodes():
    a = huge(600)
    for row in a[0, 0]:
        row /= row.max()
    assert_same(a[0, 0].amax(-1), torch.ones(600))
    assert a._held.node.depth < 15


@pytest.mark.parametrize("tokens", [1, 40])
@torch.no_grad()
def test_a_write_changes_no_output_cache_or_other_map(tokens):
    def run(writes):
        model, ids = small(), batch(60, padding=0)["input_ids"]
        model.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: (writes(out[1]), None)[1])
        first = model(ids[:, :20], output_attentions=True)
        second = model(ids[:, 20 : 20 + tokens], None, None, first.to_tuple()[1], output_attentions=True)
        return [second.logits, first.attentions[1].dense(), second.attentions[1].dense()], second.attentions[0]

    (expected, _), (actual, written) = run(lambda a: None), run(torch.Tensor.zero_)
    assert_same(actual, expected, 0)
    assert not written.any()


@pytest.mark.parametrize(
    "program",
    [
        "c[..., 0] *= w",
        "c[0, :, 3].mul_(w)",
        "with torch.no_grad(): c[:, 1] *= 3",
        "with torch.no_grad(): c[0, 0, 5] *= 3",
        "c.detach()[..., 2:] += 1",
        "c.data[..., 2] = 1",
        "v = c[0]; c = c.detach().clone(); u = c[1]; c *= w; c = u * v",
        "c.detach_(); c += w",
    ],
)
def test_gradients_follow_what_autograd_saw(program):
    lazy, dense, inputs = twins(torch.float64, requires_grad=True, queries=9, keys=9)
    w, results = torch.tensor(1.5, dtype=torch.float64, requires_grad=True), []
    for a in (lazy, dense):
        exec(program, scope := {"torch": torch, "c": a.clone(), "w": w})
        results.append(torch.autograd.grad(scope["c"].square().sum(), [inputs["q"], w], materialize_grads=True))
    assert_same(*results, 1e-9)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("r, c = map(np.from_dlpack, (a[0, :, 5:6], a[0, ..., 2:3])); r += 1; c *= 2; a.sum()", "both changed"),
        ("a[0, 0, 5].view(torch.int32).zero_(); a.resize_(3)", r"`resize_`.*a\.dense\(\)"),
        ("a.view(torch.int32).zero_(); a.sum()", "another dtype"),
        ("a += torch.ones(3, 2, 4, 37, 37)", "does not fit"),
        ("(a > 0).add_(0.5)", "can't be cast"),
        ("a.fill_diagonal_(0)", "needs a matrix"),
        ("a.data = a[0]", "keeps its shape"),
        ("torch._foreach_add_([a], 1)", "cannot change"),
        ("torch.ops.aten.add_.Tensor(a, 1)", "cannot change"),
    ],
)
def test_a_write_that_cannot_be_carried_out_raises(program, message):
    with pytest.raises(RuntimeError, match=message):
        exec(program, {"torch": torch, "np": np, "a": twins()[0]})


def test_a_map_lets_go_of_plain_views_that_were_dropped():
    maps = [huge(500) for _ in range(4)]
    copies = [weakref.ref(a.flatten()[1:]._base) for a in maps]
    assert [each() is None for each in copies] == [True, True, True, False]
    gc.disable()
    try:
        del maps
        assert copies[-1]() is None
    finally:
        gc.enable()


def test_threads_that_write_to_different_rows_lose_none():
    a = hfa.attention(*torch.randn(3, 1, 4, 40, 8))[1].clone()

    def zero_rows(head):
        for row in range(39):
            a[0, head, row] = 0

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(zero_rows, range(4)))
    assert not a[:, :, :39].dense().any() and a[:, :, 39].all()
