"""`flax_attention` in Flax's own modules, against their own attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from hf_attn_scores.jax import flax_attention, to_map

assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def inputs(*leading):
    return np.random.default_rng(0).standard_normal((*leading, 37, 16), np.float32)


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_linen_gives_the_same_outputs_weights_and_gradients(leading):
    x = inputs(*leading)
    mask = linen.make_causal_mask(x[..., 0])
    theirs, ours = linen.MultiHeadAttention(4), linen.MultiHeadAttention(4, attention_fn=flax_attention)
    params = jax.jit(theirs.init)(jax.random.key(0), x)

    def run(module):
        def loss(params):
            y, sown = module.apply(params, x, mask=mask, sow_weights=True, mutable="intermediates")
            return jnp.mean(y**2), (y, sown["intermediates"]["attention_weights"][0])

        return jax.jit(jax.grad(loss, has_aux=True))(params)

    (gradients, (y, factors)), (expected_gradients, (expected, weights)) = run(ours), run(theirs)
    jax.tree.map(assert_close, (gradients, y), (expected_gradients, expected))
    assert_close(to_map(factors).dense().numpy(), weights.reshape(-1, 4, 37, 37))


def test_nnx_captures_the_same_weights_under_jit():
    @nnx.jit
    @nnx.capture(nnx.Intermediate)
    def run(module, x):
        return module(x, is_causal=True, decode=False, sow_weights=True)

    weights, factors = (
        run(nnx.MultiHeadAttention(4, 16, rngs=nnx.Rngs(0), **options), inputs(2))[1]["attention_weights"][0]
        for options in ({}, {"attention_fn": flax_attention})
    )
    assert_close(to_map(factors).dense().numpy(), weights)


def test_nnx_decodes_from_its_cache_as_it_reads_at_once():
    x = inputs(2)[:, :4]
    theirs, ours = (
        nnx.MultiHeadAttention(4, 16, num_kv_heads=2, rngs=nnx.Rngs(0), **options)
        for options in ({}, {"attention_fn": flax_attention})
    )
    expected = theirs(x, is_causal=True, decode=False)
    assert_close(ours(x, is_causal=True, decode=False), expected)
    ours.init_cache(x.shape)
    assert_close(jnp.concatenate([ours(x[:, [each]], decode=True) for each in range(4)], 1), expected)


def test_options_are_bound_with_partial():
    x = inputs(1)
    windowed = functools.partial(flax_attention, is_causal=True, window=5)
    params = linen.MultiHeadAttention(4).init(jax.random.key(0), x)
    mask = np.tri(37) - np.tri(37, k=-5)
    expected = linen.MultiHeadAttention(4).apply(params, x, mask=mask)
    assert_close(linen.MultiHeadAttention(4, attention_fn=windowed).apply(params, x), expected)


def test_what_it_cannot_do_is_refused():
    q = inputs(1).reshape(1, 37, 4, 4)
    with pytest.raises(ValueError, match="has no dropout"):
        flax_attention(q, q, q, dropout_rate=0.1)
    with pytest.raises(ValueError, match="unequal lengths"):
        flax_attention(q[:, :3], q, q, is_causal=True)
    with pytest.raises(TypeError, match="bias"):
        flax_attention(q, q, q, bias=q)
