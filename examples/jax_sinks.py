"""Attention with sinks and a window in JAX, with the heads spread over all devices, and what each sink takes.

    python examples/jax_sinks.py

It needs the `jax` extra. JAX_NUM_CPU_DEVICES=4 makes four devices of one CPU.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

import hf_attn_scores as hfa
from hf_attn_scores.jax import Factors, attention, to_map

HEADS, TOKENS = 8, 5000


@jax.jit
def layer(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array) -> tuple[jax.Array, Factors]:
    return attention(q, k, v, causal=True, window=128, sinks=sinks)


def main() -> None:
    mesh = jax.make_mesh((math.gcd(HEADS, jax.device_count()),), ("heads",))
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, HEADS, TOKENS, 64))
    q, k, v = jax.device_put((q, k, v), NamedSharding(mesh, PartitionSpec(None, "heads")))
    sinks = jnp.arange(HEADS, dtype=jnp.float32)

    out, factors = layer(q, k, v, sinks)
    a = to_map(factors)  # lazy: it holds the queries and keys, not 200 million weights
    print(f"{a}, from {len(out.devices())} devices")
    for head, mass in enumerate(hfa.sink_mass(a)[0].mean(-1)):
        print(f"head {head}, whose sink is {sinks[head]:.0f}, gives it {mass:.3f}")


if __name__ == "__main__":
    main()
