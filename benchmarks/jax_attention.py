"""`hf_attn_scores.jax.attention` on the CPU, against `jax.nn.dot_product_attention`. `make bench-jax` runs it."""

import functools
import sys
from collections.abc import Iterator

import jax

from hf_attn_scores.jax import attention
from tests.support.memory import in_a_fresh_process, peak

from . import timing

HEADS, KV_HEADS, SIZE, LONG = 8, 2, 64, 32_768


def inputs(tokens: int) -> list[jax.Array]:
    heads = enumerate((HEADS, KV_HEADS, KV_HEADS))
    return [jax.random.normal(jax.random.key(seed), (1, count, tokens, SIZE)) for seed, count in heads]


def time_over_jax(causal: bool, window: int | None, with_gradients: bool) -> float:
    ours = functools.partial(attention, causal=causal, window=window)
    theirs = functools.partial(
        jax.nn.dot_product_attention, is_causal=causal, local_window_size=window and (window - 1, 0)
    )

    def contestant(attend: functools.partial, arrays: list[jax.Array]) -> timing.Contestant:
        loss = jax.grad(lambda *each: jax.tree.leaves(attend(*each))[0].sum(), (0, 1, 2))
        run = jax.jit(loss if with_gradients else attend)
        return lambda: jax.block_until_ready(run(*arrays))

    arrays = inputs(4096)
    ways = {"ours": contestant(ours, arrays), "jax": contestant(theirs, [each.swapaxes(1, 2) for each in arrays])}
    return timing.times_over("jax", ways, 2)["ours"]


def peak_at_length(with_gradients: bool) -> int:
    attend = functools.partial(attention, causal=True)
    run = jax.grad(lambda *each: attend(*each)[0].sum(), (0, 1, 2)) if with_gradients else attend
    jax.block_until_ready(run(*inputs(LONG)))
    return peak()


def rows() -> Iterator[list[str]]:
    for name, causal, window in (("no mask", False, None), ("causal", True, None), ("a window of 128", True, 128)):
        ratios = (f"{time_over_jax(causal, window, each):.2f}" for each in (False, True))
        yield [f"4,096 tokens, {name}: time / that of `jax.nn.dot_product_attention`", *ratios]
    peaks = (f"{in_a_fresh_process(peak_at_length, each) / 2**30:.2f} GiB" for each in (False, True))
    yield [f"{LONG:,} tokens, causal: peak memory of the whole process", *peaks]


if __name__ == "__main__":
    timing.writes_docs = "--write" in sys.argv
    timing.table("jax", ("case", "forward", "with gradients"), rows())
