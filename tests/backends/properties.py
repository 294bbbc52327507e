"""The properties of a backend that are checked both on this machine's builds and on emulated processors."""

import torch
import torch.nn.functional as F

import hf_attn_scores as hfa
from hf_attn_scores.maps.tensor import in_fp32

from ..support import oracle
from ..support.oracle import Problem, assert_close, converted


def gradients(attention, inputs, with_map):
    out, a = attention(**inputs)
    generator = torch.Generator().manual_seed(1)
    loss = (out * torch.randn(out.shape, generator=generator).to(out.dtype)).sum()
    if with_map:
        entropy = hfa.entropy if isinstance(a, hfa.AttentionMap) else oracle.entropy
        loss = loss + entropy(a).sum() + (a.sum(-2) * torch.randn(a.shape[-1], generator=generator)).sum()
    leaves = [value for value in inputs.values() if getattr(value, "requires_grad", False)]
    return torch.autograd.grad(loss, leaves)


def assert_within_bf16_rounding(actual, expected, terms):
    """`terms` sums the sizes of all that `expected` adds up. Rounding each of them and the total errs by 2^-8 twice."""
    assert ((actual.double() - expected).abs() <= 2**-7 * terms + 1e-5).all()


def check_output_and_probabilities(backend, problem):
    inputs = problem.inputs()
    out, a = hfa.attention(**inputs, backend=backend)
    expected_out, p = oracle.attention(**converted(inputs, torch.float64))
    assert (a.backend, a.dtype, out.dtype) == (backend, torch.float32, torch.float32)
    assert_close(out, expected_out)
    assert_close(a, p)
    assert (a.dense()[p == 0] == 0).all()


def check_half_precision_errs_at_most_twice_as_much_as_torch(backend, dtype, problem):
    inputs = problem.inputs(dtype)
    out, a = hfa.attention(**inputs, backend=backend)
    exact, plain = oracle.attention(**converted(inputs, torch.float64)), oracle.attention(**inputs)
    for ours, theirs, truth in zip((out, a.dense()), plain, exact):
        assert ours.dtype == dtype
        assert (ours - truth).abs().max() <= 2 * (theirs - truth).abs().max() + 1e-6
    assert_close(in_fp32(a), exact[1])  # the map is rounded only when it leaves


def check_readouts(backend, problem, count):
    inputs = problem.inputs()
    _, a = hfa.attention(**inputs, backend=backend)
    exact = converted(inputs, torch.float64)
    p, keys = oracle.attention(**exact)[1], problem.keys
    del exact["v"]
    assert_close(hfa.entropy(a), oracle.entropy(p))
    assert_close(hfa.varentropy(a), oracle.varentropy(p))
    assert_close(hfa.sink_mass(a), 1 - p.sum(-1))
    assert_close(hfa.max_logit(a), oracle.logits_of(**exact).amax(-1))
    for dim in (-1, -2):
        assert_close(a.sum(dim), p.sum(dim))
        assert_close(a.amax(dim), p.amax(dim))
    weights = torch.rand(1, problem.queries)
    assert_close(weights @ a, weights.double() @ p)
    values, indices = a.topk(min(count, keys))
    assert_close(values, p.topk(min(count, keys)).values)
    assert_close(values, p.gather(-1, indices))
    assert (indices.sort(-1).values.diff(dim=-1) > 0).all()
    spans = [(0, keys), (keys // 3, keys // 2), (keys, keys), (0, 1)]
    assert_close(hfa.span_mass(a, spans), torch.stack([p[..., start:end].sum(-1) for start, end in spans], -1))
    assert_close(hfa.pool(a, (5, count)), F.adaptive_avg_pool2d(p, (5, count)))
    assert_close(hfa.pool(a, (count, 3), reduce="max"), F.adaptive_max_pool2d(p, (count, 3)))


def check_gradients(backend, problem, with_map):
    inputs = problem.inputs()
    ours = gradients(hfa.attention, {**converted(inputs, requires_grad=True), "backend": backend}, with_map)
    exact = gradients(oracle.attention, converted(inputs, torch.float64, requires_grad=True), with_map)
    # A gradient sums over every row and every value, so its rounding grows as the root of their number.
    scale = (problem.queries * problem.group * problem.value_size / 64) ** 0.5
    for actual, expected in zip(ours, exact, strict=True):
        assert_close(actual, expected, 1e-5 * max(1, scale))


def check_half_precision_gradients_err_at_most_twice_as_much_as_torch(backend, dtype):
    inputs = Problem(queries=111, keys=111, size=64, sinks=True, mask="holes").inputs(dtype)
    ours = gradients(hfa.attention, {**converted(inputs, requires_grad=True), "backend": backend}, False)
    plain = gradients(oracle.attention, converted(inputs, requires_grad=True), False)
    exact = gradients(oracle.attention, converted(inputs, torch.float64, requires_grad=True), False)
    for actual, theirs, truth in zip(ours, plain, exact, strict=True):
        assert actual.dtype == dtype
        assert (actual - truth).abs().max() <= 2 * (theirs - truth).abs().max()


def check_bf16_products_differ_from_fp32_ones_only_by_rounding_the_weights(backend, problem, dropout):
    """bf16 has products of its own, whose tiles have other edges. fp32 on the same numbers is held to float64 above."""
    inputs = problem.inputs(torch.bfloat16)
    grad_out = Problem(problem.batch, problem.kv_heads, problem.group, problem.queries, size=problem.value_size)
    grad_out = grad_out.inputs(torch.bfloat16)["q"]

    def results(inputs):
        inputs = converted(inputs, requires_grad=True)
        torch.manual_seed(problem.seed)
        out, a = hfa.attention(**inputs, dropout=dropout, backend=backend)
        leaves = [inputs[name] for name in "qkv"]
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(out.dtype)), in_fp32(a.detach())

    (*ours, a), (*wide, _) = results(inputs), results(converted(inputs, torch.float32))
    p = oracle.attention(**converted(inputs, torch.float64))[1]
    q, k, v, g = (each.double().abs() for each in (*(inputs[name] for name in "qkv"), grad_out))
    k, v = (each.repeat_interleave(problem.group, 1) for each in (k, v))
    kept, scale = p / (1 - dropout), problem.scale or problem.size**-0.5
    slopes = (kept * (g @ v.mT) + p * (g * (kept @ v)).sum(-1, keepdim=True)) * scale
    of_keys = (each.unflatten(1, (-1, problem.group)).sum(2) for each in (slopes.mT @ q, kept.mT @ g))
    for actual, expected, terms in zip(ours, wide, (kept @ v, slopes @ k, *of_keys), strict=True):
        assert_within_bf16_rounding(actual, expected, terms)
    assert_close(hfa.entropy(a), oracle.entropy(p))
    assert_close(a.topk(1).values, p.topk(1).values)
    for dim in (1, -1, -2):
        assert_close(a[..., problem.keys // 3 :].sum(dim), p[..., problem.keys // 3 :].sum(dim))
        assert_close(a[..., problem.keys // 3 :].amax(dim), p[..., problem.keys // 3 :].amax(dim))


def check_dropout_drops_the_same_cells_forwards_and_backwards(backend, problem):
    problem.value_size = problem.keys
    inputs = converted(problem.inputs(), requires_grad=True)

    def dropped(**inputs):
        torch.manual_seed(problem.seed)
        return hfa.attention(**inputs, dropout=0.25, backend=backend)

    # With the identity as values, the output is the weights after dropout.
    kept = dropped(**{**inputs, "v": torch.eye(problem.keys).expand_as(inputs["v"])})[0] != 0

    def written_out(v, **inputs):
        p = oracle.attention(v=v, **inputs)[1]
        return (p * kept / 0.75) @ v.repeat_interleave(problem.group, dim=1), p

    exact = converted(inputs, torch.float64, requires_grad=True)
    for actual, expected in zip(dropped(**inputs), written_out(**exact)):
        assert_close(actual.detach(), expected)
    for actual, expected in zip(gradients(dropped, inputs, False), gradients(written_out, exact, False)):
        assert_close(actual, expected, 1e-5 * max(1, (problem.queries * problem.group * problem.keys / 64) ** 0.5))


def check_a_bad_query_stays_in_its_own_row(backend, queries, poison):
    inputs = Problem(queries=queries, keys=200).inputs()
    expected_out, p = oracle.attention(**converted(inputs, torch.float64))
    inputs["q"][1, 2, queries // 2, 3] = poison
    out, a = hfa.attention(**inputs, backend=backend)
    clean = inputs["q"].isfinite().all(-1)
    assert out[~clean].isnan().all()
    assert_close(out[clean], expected_out[clean])
    assert_close(a.dense()[clean], p[clean])
    assert_close(hfa.entropy(a)[clean], oracle.entropy(p)[clean])
    assert_close(a.topk(3).values[clean], p.topk(3).values[clean])


def check_nan_under_padding_changes_no_gradient(backend, dtype):
    inputs = Problem(queries=70, keys=201, size=33, value_size=33, mask="holes").inputs(dtype)
    poisoned = inputs | {name: inputs[name].masked_fill(~inputs["mask"].mT, torch.nan) for name in "kv"}
    clean, ours = (
        gradients(hfa.attention, {**converted(each, requires_grad=True), "backend": backend}, False)
        for each in (inputs, poisoned)
    )
    assert all(map(torch.equal, ours, clean))


def check_nan_under_padding_is_never_read(backend, queries):
    inputs = Problem(queries=queries, keys=200, mask="holes").inputs()
    expected_out, p = oracle.attention(**converted(inputs, torch.float64))
    for name in "kv":
        inputs[name] = inputs[name].masked_fill(~inputs["mask"].mT, torch.nan)
    out, a = hfa.attention(**inputs, backend=backend)
    assert_close(out, expected_out)
    assert_close(a, p)
