"""Runs a backend on each device's own share of the batch and the heads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .problem import Inputs, Outputs


def _names(entry: Any) -> tuple[str, ...]:
    """Lists the mesh's axes in one entry of a PartitionSpec."""
    return (entry,) if isinstance(entry, str) else entry or ()


def _axes(mesh: Any, q: Array) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Names the mesh's axes that split the batch, and those that split the heads.

    Explicit axes are in the type of `q`. How it lies on the automatic ones is not known until after tracing, so the
    usual order is assumed: the last splits the heads, and the others the batch.
    """
    axes = [list(_names(each)) for each in jax.typeof(q).sharding.spec[:2]]
    for name in mesh.auto_axes:
        for place in (1, 0) if name == mesh.axis_names[-1] else (0, 1):
            if q.shape[place] % math.prod(mesh.shape[each] for each in (*axes[place], name)) == 0:
                axes[place].append(name)
                break
    return tuple(axes[0]), tuple(axes[1])


def on_each_device(attend: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    """Applies `attend` under `shard_map`, unless there is no mesh or the caller's own `shard_map` has taken it."""
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(each).sharding.mesh for each in inputs[:3]))
    mesh = next((each for each in meshes if not each.empty), meshes[0])
    if not (free := {name for name, kind in zip(mesh.axis_names, mesh.axis_types) if kind != AxisType.Manual}):
        return attend(inputs)
    batch_axes, head_axes = _axes(mesh, inputs.q)

    def spec_of(array: Array, head_axes: tuple[str, ...] = head_axes) -> PartitionSpec:
        return PartitionSpec(*(axes if size > 1 else None for axes, size in zip((batch_axes, head_axes), array.shape)))

    def placed(array: Array, spec: PartitionSpec) -> Array:
        explicit = PartitionSpec(*(tuple(name for name in _names(axes) if name in mesh.explicit_axes) for axes in spec))
        return jax.sharding.reshard(array, NamedSharding(mesh, explicit)) if mesh.explicit_axes else array

    kv_heads, shards = inputs.k.shape[1], math.prod(mesh.shape[name] for name in head_axes)
    if (copies := shards // math.gcd(shards, kv_heads)) > 1:  # each device needs whole KV heads
        k, v = (placed(each, spec_of(each, ()))[:, jnp.arange(kv_heads * copies) // copies] for each in inputs[1:3])
        inputs = inputs._replace(k=k, v=v)
    specs = jax.tree.map(spec_of, inputs)
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=(specs,), out_specs=specs.q, axis_names=free, check_vma=False)
    return sharded(jax.tree.map(placed, inputs, specs))
