import math

import pytest
import torch
from torch.autograd import forward_ad

import hf_attn_scores as hfa
from hf_attn_scores.maps.tensor import in_fp32

from .support import oracle
from .support.oracle import Problem, assert_close, converted


@pytest.mark.parametrize("tokens", [4, 129])
def test_shape_is_exact_and_rows_sum_to_one(backend, tokens):
    _, a = hfa.attention(**Problem(queries=tokens, keys=tokens).inputs(), backend=backend)
    assert isinstance(a, torch.Tensor) and a.shape == (2, 4, tokens, tokens)
    assert_close(a.dense().sum(-1), torch.ones(2, 4, tokens))


def test_fp16_logits_that_overflow_in_eager_stay_finite_and_causal(backend):
    q = torch.full((1, 1, 4, 64), 40.0, dtype=torch.float16)
    assert (q @ q.mT).isinf().all()
    out, a = hfa.attention(q, q, q, causal=True, backend=backend)
    assert_close(in_fp32(a)[0, 0], torch.ones(4, 4).tril() / torch.arange(1, 5)[:, None])
    assert torch.equal(out, q)


@pytest.mark.parametrize("additive", [False, True])
def test_fully_masked_rows_are_zero_and_add_nothing_to_columns(backend, additive):
    mask = torch.tensor([[1, 1, 1], [0, 0, 1], [0, 0, 0]], dtype=torch.bool)[:, None, None]
    mask = torch.where(mask, 0, torch.finfo(torch.float32).min) if additive else mask
    q = torch.zeros(3, 1, 3, 8, requires_grad=True)
    out, a = hfa.attention(q, q, q + 1, causal=True, mask=mask, backend=backend)
    assert_close(a.sum(-2)[:, 0], torch.tensor([[11 / 6, 5 / 6, 1 / 3], [0, 0, 1], [0, 0, 0]]))
    assert_close(out[:, 0, :, 0], torch.tensor([[1, 1, 1], [0, 0, 1], [0, 0, 0]]))
    assert torch.autograd.grad(out.sum() + hfa.entropy(a).sum(), q)[0].isfinite().all()


def test_a_row_of_huge_equal_logits_is_uniform(backend):
    q = torch.zeros(1, 1, 20, 8)
    _, a = hfa.attention(q, q, q, mask=torch.full((20, 20), -1e9), backend=backend)
    assert_close(a, torch.full((1, 1, 20, 20), 0.05))
    assert_close(hfa.entropy(a), torch.full((1, 1, 20), math.log(20)))


def test_one_key_shares_its_row_with_the_sink(backend):
    q = torch.zeros(1, 3, 1, 8)
    out, a = hfa.attention(q, q, q + 1, sinks=torch.tensor([0.0, 100.0, -100.0]), backend=backend)
    for share in (a.dense().flatten(), out[0, :, 0, 0], 1 - hfa.sink_mass(a).flatten()):
        assert_close(share, torch.tensor([0.5, 0, 1]))


@pytest.mark.parametrize("queries", [1, 40])
def test_zero_queries_over_eight_keys_have_entropy_ln_8(backend, queries):
    k = torch.randn(1, 1, 8, 16)
    _, a = hfa.attention(torch.zeros(1, 1, queries, 16), k, k, backend=backend)
    assert_close(hfa.entropy(a), torch.full((1, 1, queries), math.log(8)))
    assert_close(a._held.node.normalizer.lse, torch.full((1, 1, queries, 1), math.log(8)))


def test_gradients_with_sinks_and_a_window_pass_gradcheck():
    inputs = Problem(batch=1, queries=3, keys=3, size=4, value_size=4, sinks=True).inputs(torch.float64)

    def both(q, k, v, sinks):
        out, a = hfa.attention(q, k, v, sinks=sinks, causal=True, window=2, backend="reference")
        return out, a.dense()

    assert torch.autograd.gradcheck(both, [inputs[name].requires_grad_() for name in ("q", "k", "v", "sinks")])


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "value_size"])
def test_empty_inputs(backend, empty):
    inputs = converted(Problem(**{empty: 0}).inputs(), requires_grad=True)
    out, a = hfa.attention(**inputs, backend=backend)
    expected_out, p = oracle.attention(**inputs)
    assert_close(out, expected_out)
    assert_close(a, p)
    assert_close(hfa.entropy(a), oracle.entropy(p))
    assert_close(a.sum(-2), p.sum(-2))
    assert not torch.autograd.grad(out.sum(), inputs["q"])[0].any()


def test_dropout_follows_the_seed_and_leaves_the_map_whole(backend):
    q, v = torch.zeros(1, 2, 256, 8), torch.eye(256).expand(1, 2, 256, 256)
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        out, a = hfa.attention(q, q, v, dropout=0.3, backend=backend)
        runs.append(out)
        assert_close(a, torch.full_like(out, 1 / 256))
    assert torch.equal(runs[0], runs[1])
    kept = (runs[0] > 0).float()
    assert kept.mean() == pytest.approx(0.7, abs=0.01)
    for other in (kept.roll(1, 1), kept.roll(1, 2), kept.roll(1, 3), runs[2] > 0):  # independent along every axis
        assert (kept * other).mean() == pytest.approx(0.49, abs=0.01)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [[1.0]]}, TypeError, "`q` must be a torch.Tensor"),
        ({"v": None}, TypeError, "`v` must be a torch.Tensor"),
        ({"q": torch.zeros(4, 37, 16)}, ValueError, r"`q` must be \[batch, heads"),
        ({"q": torch.zeros(2, 3, 37, 16)}, ValueError, "`q` has 3 heads"),
        ({"q": torch.zeros(2, 4, 37, 16, dtype=torch.int64)}, TypeError, "`q` must be float32"),
        ({"k": torch.zeros(2, 2, 37, 8)}, ValueError, "`k` is .* head sizes"),
        ({"k": torch.zeros(2, 2, 37, 16).half()}, TypeError, "`k` is torch.float16"),
        ({"k": torch.zeros(2, 2, 37, 16, device="meta")}, ValueError, "`k` is on meta"),
        ({"v": torch.zeros(2, 2, 36, 16)}, ValueError, "`v` is"),
        ({"sinks": torch.zeros(2)}, ValueError, "`sinks` .* 4 heads"),
        ({"mask": torch.ones(2, 37, dtype=torch.bool)}, ValueError, "`mask` .* does not broadcast"),
        ({"mask": torch.ones(37, 37, dtype=torch.int64)}, TypeError, r"`mask` .*\.bool\(\)"),
        ({"window": 0}, ValueError, "`window`"),
        ({"window": 2.5}, ValueError, "`window`"),
        ({"softcap": -1}, ValueError, "`softcap`"),
        ({"scale": math.nan}, ValueError, "`scale`"),
        ({"dropout": 1.5}, ValueError, "`dropout`"),
        ({"causal": "yes"}, TypeError, "`causal`"),
        ({"backend": "gpu"}, ValueError, "`backend` .* 'cpu'"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        hfa.attention(**{**Problem().inputs(), **change})


@pytest.mark.parametrize(
    ("inputs", "reason"), [(Problem().inputs(torch.float64), "float64"), (Problem(size=513).inputs(), "up to 512")]
)
def test_what_the_kernel_declines_runs_on_the_reference_with_a_warning(inputs, reason):
    with pytest.warns(hfa.PerformanceWarning, match=reason):
        _, a = hfa.attention(**inputs)
    assert a.backend == "reference"
    assert_close(a, oracle.attention(**converted(inputs, torch.float64))[1])


@pytest.mark.parametrize("name", ["q", "k", "mask"])
def test_reading_after_an_input_was_changed_raises(name):
    inputs = Problem(mask="bias").inputs()
    row = hfa.attention(**inputs)[1][0]
    inputs[name].add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        row.sum()


@torch.no_grad()
def test_a_change_to_a_parameter_is_caught_under_no_grad_too():
    inputs = converted(Problem().inputs(), requires_grad=True)
    attention = hfa.attention(**inputs)[1]
    inputs["k"].add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        attention.dense()


def test_inference_tensors_are_copied_because_changes_to_them_cannot_be_seen():
    with torch.inference_mode():
        inputs = Problem().inputs()
        p, a = oracle.attention(**inputs)[1], hfa.attention(**inputs)[1]
        inputs["k"].zero_()
    assert_close(a, p)


def test_autocast_applies_to_the_forward_pass_and_not_to_later_reads():
    inputs = Problem().inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out, a = hfa.attention(**inputs)
        inside = (a * 2).float().sum(-2)
    assert out.dtype == torch.bfloat16
    assert torch.equal(inside, (a * 2).float().sum(-2))


def test_a_second_derivative_is_refused():
    inputs = converted(Problem().inputs(), requires_grad=True)
    for result in hfa.attention(**inputs):
        with pytest.raises(NotImplementedError, match="second derivative"):
            torch.autograd.grad(result.sum(), inputs["q"], create_graph=True)


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "mask"])
def test_forward_mode_derivatives_match_float64(small_blocks, name):
    problem = Problem(sinks=True, mask="bias", softcap=1.5, window=7)
    inputs, tangent = problem.inputs(), torch.randn_like(problem.inputs()[name])
    wide = converted(inputs, torch.float64)
    expected = torch.func.jvp(lambda x: oracle.attention(**wide | {name: x}), (wide[name],), (tangent.double(),))[1]
    by_jvp = torch.func.jvp(lambda x: hfa.attention(**inputs | {name: x}), (inputs[name],), (tangent,))[1]
    with forward_ad.dual_level():
        results = hfa.attention(**inputs | {name: forward_ad.make_dual(inputs[name], tangent)})
        by_duals = [forward_ad.unpack_dual(each).tangent for each in results]
    for ours, theirs in zip((*by_jvp, *by_duals), expected * 2):
        assert_close(torch.zeros_like(theirs) if ours is None else ours, theirs)


@pytest.mark.parametrize("mask", ["left padding", "rows"])
def test_under_transforms_rows_that_see_nothing_have_finite_derivatives(mask):
    def derivatives(attention, dtype):
        inputs = converted(Problem(mask=mask).inputs(), dtype)
        q = inputs.pop("q")
        gradient = torch.func.grad(lambda q: sum(each.square().sum() for each in attention(q, **inputs)))
        return torch.func.jvp(gradient, (q,), (q.flip(2),))

    assert not hfa.attention(**Problem(mask=mask).inputs())[1].sum(-1).all()
    for ours, theirs in zip(derivatives(hfa.attention, torch.float32), derivatives(oracle.attention, torch.float64)):
        assert_close(ours, theirs)


def test_under_a_transform_dropout_applies_and_a_large_map_warns(monkeypatch):
    q, v = torch.zeros(1, 2, 256, 8), torch.eye(256).expand(1, 2, 256, 256)
    monkeypatch.setattr("hf_attn_scores.transforms._QUIET_CELLS", 100)
    with pytest.warns(hfa.PerformanceWarning, match="N x N"):
        (out, a), (tangent, _) = torch.func.jvp(lambda v: hfa.attention(q, q, v, dropout=0.3), (v.clone(),), (2 * v,))
    assert (out > 0).float().mean() == pytest.approx(0.7, abs=0.01) and torch.equal(tangent, 2 * out)
    assert_close(a, torch.full_like(out, 1 / 256))


def test_batched_or_dual_gradients_of_an_ordinary_forward_pass_are_refused():
    inputs = converted(Problem().inputs(), requires_grad=True)
    out = hfa.attention(**inputs)[0]
    ones = torch.ones_like(out)

    def backward(gradient, **options):
        return torch.autograd.grad(out, inputs["q"], gradient, retain_graph=True, **options)

    for call in (
        lambda: backward(ones[None], is_grads_batched=True),
        lambda: torch.vmap(backward)(ones[None]),
        lambda: torch.func.jvp(backward, (ones,), (ones,)),
    ):
        with pytest.raises(NotImplementedError, match=r"torch\.func\.jacrev"):
            call()


def test_the_operator_is_fit_to_compile():
    q, k, v, sinks, bias, *_ = converted(Problem(sinks=True, mask="bias").inputs(), requires_grad=True).values()
    arguments = (
        q,
        k,
        v,
        bias,
        sinks.detach().view(1, 4, 1, 1).requires_grad_(),
        *[None] * 6,
        0.25,
        None,
        0.0,
        None,
        True,
    )
    assert set(torch.library.opcheck(torch.ops.hf_attn_scores.attend.default, arguments).values()) == {"SUCCESS"}
