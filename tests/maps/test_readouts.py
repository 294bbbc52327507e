import functools

import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa
from hf_attn_scores.backends.cpu import CpuBackend

from ..support import oracle
from ..support.twins import assert_same, twins

FORMULAS = [
    (hfa.entropy, oracle.entropy),
    (hfa.varentropy, oracle.varentropy),
    (hfa.sink_mass, lambda p: 1 - p.sum(-1)),
    (
        lambda a: hfa.span_mass(a, [(2, 9), (0, 4)]),
        lambda p: torch.stack([p[..., 2:9].sum(-1), p[..., :4].sum(-1)], -1),
    ),
    (lambda a: hfa.pool(a, (4, 6)), lambda p: F.adaptive_avg_pool2d(p, (4, 6))),
    (lambda a: hfa.pool(a, 50, reduce="max"), lambda p: F.adaptive_max_pool2d(p, 50)),
]
VIEWS = ["a", "a[1, 1:3]", "a[..., 4:, 3:-2]", "a[..., -3:, :]", "a.mean(1)", "a.flip(-1)", "a.mT", "torch.cat([a, a])"]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("readout", "formula"), FORMULAS)
def test_a_readout_is_its_formula_on_a_map_and_on_a_plain_tensor(small_blocks, readout, formula, view):
    lazy, dense = (eval(view, {"a": a, "torch": torch}) for a in twins(sinks=True, mask="left padding")[:2])
    assert_same(readout(lazy), formula(dense))
    assert_same(readout(dense), formula(dense))


def test_a_single_row_is_enough():
    lazy, dense, _ = twins()
    assert_same(hfa.entropy(lazy[0, 0, -1]), oracle.entropy(dense[0, 0, -1]))


def test_max_logit_follows_slices_and_stacks():
    lazy, _, inputs = twins(softcap=3.0, mask="bias")
    logits = oracle.logits_of(**{name: value for name, value in inputs.items() if name != "v"})
    hfa.max_logit(lazy)  # the moments that this keeps are of whole rows
    assert_same(hfa.max_logit(torch.stack([lazy, lazy])[1, :, 1:, 3:, 5:]), logits[:, 1:, 3:, 5:].amax(-1))


@pytest.mark.parametrize("query", [-1, 5])
def test_rollout_is_a_row_of_the_product_of_the_layers(query):
    lazy, dense = zip(*(twins(seed=seed)[:2] for seed in range(3)))
    product = functools.reduce(lambda below, a: (a.mean(1) + torch.eye(37)) / 2 @ below, dense, torch.eye(37))
    assert_same(hfa.rollout(lazy, query), product[:, query])
    assert_same(hfa.rollout(dense, query), product[:, query])


@pytest.mark.parametrize(
    "expression",
    [
        *("hfa.entropy(a)", "hfa.varentropy(a[:, 1:])", "hfa.sink_mass(a)", "hfa.max_logit(a)", "a.sum(-2)", "a.max()"),
        *(
            "a.amax(-2)",
            "a.topk(8)",
            "a.argmax(-1)",
            "hfa.span_mass(a, [(1, 5)])",
            "hfa.pool(a, 4)",
            "hfa.rollout([a])",
        ),
        *("torch.ones(37) @ a", "torch.stack([a, a]).mean((0, 2)).sum(-2)", "a[..., -16:, :-16].float().mean(-2)"),
    ],
)
def test_common_readouts_never_build_a_block_of_probabilities(monkeypatch, expression):
    lazy, _, _ = twins(torch.bfloat16 if "ones" not in expression else torch.float32)
    monkeypatch.delattr(CpuBackend, "block")
    eval(expression, {"a": lazy, "hfa": hfa, "torch": torch})
    with pytest.raises(AttributeError):
        lazy.dense()


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("hfa.entropy(None)", TypeError, "output_attentions=True"),
        ("hfa.entropy((a, a))", TypeError, "Pass one layer"),
        ("hfa.entropy(a > 0)", ValueError, "probabilities"),
        ("hfa.max_logit(a.dense())", TypeError, "needs an AttentionMap"),
        ("hfa.max_logit(a * 2)", TypeError, "loses its logits"),
        ("hfa.span_mass(a, (1, 5))", TypeError, "`spans` must be pairs"),
        ("hfa.span_mass(a, [(5, 38)])", ValueError, r"\(5, 38\)"),
        ("hfa.pool(a, (0, 4))", ValueError, "`size`"),
        ("hfa.pool(a, 4, reduce='sum')", ValueError, "`reduce`"),
        ("hfa.rollout([a, a[:, :, -1:]])", ValueError, "stitch"),
        ("hfa.rollout([a], query=37)", IndexError, "`query`"),
        ("hfa.rollout(None)", ValueError, "output_attentions=True"),
    ],
)
def test_bad_input_is_named(expression, error, message):
    with pytest.raises(error, match=message):
        eval(expression, {"a": twins()[0], "hfa": hfa})
