"""`jax.attention` against float64: outputs, maps and gradients, on one device and on four."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hf_attn_scores as hfa
from hf_attn_scores.jax import attention, blockwise, to_map
from hf_attn_scores.jax.factors import to_torch

BACKENDS = ("blockwise", "splash_interpreted")


def arrays(queries, keys, heads=4, kv_heads=2, batch=1, size=32, value_size=32, dtype=np.float32):
    """q, k, v and the sinks."""
    shapes = (batch, heads, queries, size), (batch, kv_heads, keys, size), (batch, kv_heads, keys, value_size), (heads,)
    generator = np.random.default_rng(queries + keys)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def dense(q, k, v, sinks, causal=False, window=None, softcap=None, scale=None, mask=None):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    logits = q @ k.mT * (scale or q.shape[3] ** -0.5)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    behind = torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - torch.arange(k.shape[2])
    is_seen = (behind >= (0 if causal else -(2**40))) & (behind.abs() < (window or 2**40))
    logits = logits.masked_fill(~(is_seen if mask is None else is_seen & torch.tensor(mask)), -torch.inf)
    sinks = torch.tensor(-1e300, dtype=q.dtype) if sinks is None else sinks[:, None, None]
    weights = torch.cat([logits, sinks.expand(*q.shape[:3], 1)], 3).softmax(3)[..., :-1]
    return weights @ v, weights


def assert_near(actual, expected, tolerance):
    scale = max(1, float(expected.detach().abs().max())) if expected.numel() else 1
    torch.testing.assert_close(actual.double(), expected.detach(), rtol=0, atol=tolerance * scale)


def check(inputs, backend="blockwise", place=lambda each: each, wrap=lambda run: run, tolerance=1e-5, **options):
    exact = [None if each is None else to_torch(each).double().requires_grad_() for each in inputs]
    expected, weights = dense(*exact, **options)
    grad_out = np.random.default_rng(0).standard_normal(expected.shape).astype(inputs[0].dtype)
    expected.backward(to_torch(grad_out).double())
    run = wrap(lambda q, k, v, sinks: attention(q, k, v, sinks=sinks, backend=backend, **options))

    def loss(inputs):
        out, factors = run(*inputs)
        return jnp.sum(out * grad_out), (out, factors)

    gradients, (out, factors) = jax.jit(jax.grad(loss, has_aux=True))(jax.tree.map(place, inputs))
    assert_near(to_torch(out), expected, tolerance)
    assert_near(to_map(factors).dense(), weights, tolerance)
    for ours, theirs in zip(gradients, exact):
        if theirs is not None:
            assert_near(to_torch(ours), theirs.grad, tolerance)
    return out


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("queries", "keys", "has_sinks", "options"),
    [
        (700, 700, True, {"causal": True, "window": 130}),
        (70, 601, False, {"softcap": 3.0, "scale": 0.4}),
        (1, 333, True, {"causal": True}),
        (300, 45, False, {"causal": True}),
        (300, 150, True, {"window": 20}),
    ],
)
def test_it_equals_float64(backend, queries, keys, has_sinks, options):
    q, k, v, sinks = arrays(queries, keys, batch=2, value_size=48)
    check([q, k, v, sinks if has_sinks else None], backend, **options)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    lengths=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    heads=st.sampled_from([(1, 1), (6, 2), (3, 3), (20, 1)]),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 70) | st.just(2**40),
    softcap=st.none() | st.just(2.0),
    mask_axes=st.none() | st.tuples(*[st.booleans()] * 4),
    has_sinks=st.booleans(),
)
def test_any_shape_and_mask(lengths, heads, mask_axes, has_sinks, **options):
    q, k, v, sinks = arrays(*lengths, *heads, batch=2, size=8)
    shape = mask_axes and np.where(mask_axes, (2, heads[0], *lengths), 1)
    mask = mask_axes and np.random.default_rng(0).random(shape) < 0.7
    check([q, k, v, sinks if has_sinks else None], mask=mask, **options)


@pytest.mark.parametrize(
    ("backend", "kind", "shape", "kv_heads"),
    [
        *((backend, kind, (1, 4), 4) for backend in BACKENDS for kind in (AxisType.Auto, AxisType.Explicit)),
        ("splash_interpreted", AxisType.Auto, (1, 4), 2),
        ("blockwise", AxisType.Explicit, (1, 4), 2),
        ("blockwise", AxisType.Auto, (2, 2), 1),
        ("blockwise", AxisType.Explicit, (2, 2), 2),
    ],
)
def test_four_devices_each_take_their_own_heads(backend, kind, shape, kv_heads):
    mesh = jax.make_mesh(shape, ("data", "model"), (kind, kind))

    def place(array):
        splits = array.shape[array.ndim > 1] % shape[1] == 0
        return jax.device_put(array, NamedSharding(mesh, P(*["data"] * (array.ndim > 1), "model" if splits else None)))

    out = check(arrays(203, 203, 8, kv_heads, batch=2), backend, place, causal=True, window=50)
    assert {each.data.shape for each in out.addressable_shards} == {(2 // shape[0], 8 // shape[1], 203, 32)}


def test_sharded_heads_need_no_communication():
    sharding = NamedSharding(jax.make_mesh((4,), ("model",), (AxisType.Auto,)), P(None, "model"))
    q, k, v = jax.device_put(arrays(100, 100, 8, 4)[:3], sharding)
    program = jax.jit(functools.partial(attention, causal=True)).lower(q, k, v).compile().as_text()
    assert "f32[1,2,100,32]" in program and not re.search("all-gather|all-to-all|all-reduce|collective", program)


def test_inside_the_callers_own_shard_map():
    mesh, heads = jax.make_mesh((4,), ("model",), (AxisType.Auto,)), P(None, "model")
    wrap = functools.partial(jax.shard_map, mesh=mesh, in_specs=(heads, heads, heads, P("model")), out_specs=heads)
    check(arrays(90, 90, 8, 4), wrap=wrap, causal=True)


@pytest.mark.parametrize("window", [128, None])
def test_splash_exports_for_a_tpu_at_gpt_oss_20b_over_four_shards(window):
    mesh = AbstractMesh((4,), ("model",), (AxisType.Auto,))

    def shaped(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*[None] * (len(shape) > 1), "model")))

    def loss(q, k, v, sinks):
        out, factors = attention(q, k, v, causal=True, window=window, sinks=sinks, backend="splash")
        return out.sum(dtype=jnp.float32), factors

    step = jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))
    inputs = shaped(1, 64, 8000, 64), shaped(1, 8, 8000, 64), shaped(1, 8, 8000, 64), shaped(64, dtype=jnp.float32)
    exported = jax.export.export(step, platforms=["tpu"])(*inputs)
    kernels = [line for line in exported.mlir_module().splitlines() if "@tpu_custom_call" in line]
    assert exported.nr_devices == 4 and len(kernels) == 4  # the forward pass twice, and two for its gradients
    assert all("16x8192x64xbf16" in line and "2x8192x64xbf16" in line for line in kernels)


@pytest.mark.parametrize("backend", BACKENDS)
def test_bfloat16(backend):
    inputs = arrays(150, 150, dtype=jnp.bfloat16)
    check(inputs, backend, tolerance=3e-2, causal=True)
    a = to_map(attention(*inputs[:3], causal=True, backend=backend)[1])
    assert a.dtype == torch.bfloat16
    assert_near(a.float().sum(-1), torch.ones(1, 4, 150).double(), 5e-3)


def test_float64():
    with jax.enable_x64(), pytest.warns(hfa.PerformanceWarning, match="plain torch"):  # our kernels lack it
        check(arrays(70, 70, dtype=np.float64), tolerance=1e-12, causal=True)


def test_huge_logits_keep_their_rows_summing_to_one():
    q, k = np.full((1, 1, 3, 1), 3e4, np.float32), np.full((1, 1, 8, 1), -3e4, np.float32)
    assert_near(to_map(attention(q, k, k)[1]).dense(), torch.full((1, 1, 3, 8), 1 / 8).double(), 1e-6)


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 5, 1), (5, 0, 1), (5, 5, 0)])
def test_nothing_to_attend_to(queries, keys, batch):
    out, factors = attention(*arrays(queries, keys, batch=batch)[:3])
    assert out.shape == (batch, 4, queries, 32) and not out.any()
    assert to_map(factors).shape == (batch, 4, queries, keys)


def test_memory_is_linear_forward_and_backward():
    def held(length):
        q = jax.ShapeDtypeStruct((1, 2, length, 64), jnp.float32)
        step = jax.jit(jax.grad(lambda *inputs: attention(*inputs, causal=True)[0].sum(), (0, 1, 2)))
        return step.lower(q, q, q).compile().memory_analysis().temp_size_in_bytes

    assert held(2**17) < 2.1 * held(2**16) < 2**30


def test_tiles_outside_the_window_are_never_read():
    q, k, v, _ = arrays(10, 4 * blockwise.TILE_KEYS)
    v[:, :, : -blockwise.TILE_KEYS] = np.nan
    assert np.isfinite(attention(q, k, v, causal=True, window=100)[0]).all()


def test_the_map_is_an_ordinary_one(tmp_path):
    q, k, v, sinks = arrays(50, 50)
    a = to_map(attention(q, k, v, True, None, 9, sinks)[1])
    _, same = hfa.attention(*map(torch.tensor, (q, k, v)), causal=True, window=9, sinks=torch.tensor(sinks))
    hfa.save(a, tmp_path / "a.safetensors")
    for readout in (hfa.entropy, hfa.sink_mass, hfa.max_logit, lambda each: each.sum(-2)):
        torch.testing.assert_close(readout(hfa.load(tmp_path / "a.safetensors")), readout(same))
    assert "word49" in hfa.show(a, [f"word{each}" for each in range(50)]).to_html()


def test_factors_that_vmap_stacks_are_read_one_at_a_time():
    q, k, v, _ = arrays(20, 20)
    _, stack = jax.vmap(lambda q: attention(q, k, v))(np.stack([q, 2 * q]))
    with pytest.raises(ValueError, match=r"\[2, 1, 4, 20, 20\].* is a stack"):
        to_map(stack)
    second, alone = to_map(jax.tree.map(lambda each: each[1], stack)), to_map(attention(2 * q, k, v)[1])
    torch.testing.assert_close(second.dense(), alone.dense())


Q, K, V, SINKS = arrays(5, 6)


@pytest.mark.parametrize(
    "change",
    [
        {"q": Q[0]},
        {"q": Q[:, :3]},
        {"q": Q.astype(np.int32)},
        {"k": K.astype(np.float16)},
        {"k": K[..., :8]},
        {"v": V[:, :, :3]},
        {"sinks": SINKS[:3]},
        {"mask": np.ones((6, 5), bool)},
        {"window": 0},
        {"softcap": -1.0},
        {"scale": float("nan")},
        {"causal": 1},
    ],
)
def test_errors_are_those_of_the_torch_function(change):
    arguments = {"q": Q, "k": K, "v": V} | change
    with pytest.raises((TypeError, ValueError)) as theirs:
        hfa.attention(
            **{n: torch.tensor(each) if isinstance(each, np.ndarray) else each for n, each in arguments.items()}
        )
    with pytest.raises(theirs.type, match=f"^{re.escape(str(theirs.value))}$"):
        attention(**arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention(torch.tensor(Q), K, V), "must be a JAX or numpy array, not Tensor"),
        (lambda: attention(Q, K, V, mask=np.zeros((5, 6))), "must be boolean"),
        (lambda: attention(Q, K, V, backend="triton"), "the choices are"),
        (lambda: attention(Q, K, V, mask=np.ones(6, bool), backend="splash"), "no `mask`"),
        (lambda: to_map(attention(Q, K, V)), "second result"),
        (lambda: jax.jit(lambda q: to_map(attention(q, K, V)[1]))(Q), "call it outside"),
    ],
)
def test_errors_of_its_own(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_tpu_gets_splash_or_a_warning(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert "pallas_call" in str(jax.make_jaxpr(attention)(Q, K, V))
    with pytest.warns(hfa.PerformanceWarning, match="runs blockwise"):
        attention(Q, K, V, mask=np.ones(6, bool))
