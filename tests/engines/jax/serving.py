"""Runs MaxText's own layers as vLLM would, on four CPU devices.

Importing tpu_inference can ask a cloud metadata server which chip it has, so the package is never imported. Its
metadata class, its sharding of the kernel and its reference function are loaded from their files, and the reference
takes the place of the TPU kernel.
"""

import ast
import functools
import importlib.metadata
import importlib.util
import math
import socket
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.core.spmd import logical_axis_rules
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "run `make test-jax`"

HEADS, SIZE, WINDOW, WIDTH = 8, 64, 8, 32
PAGE, PAGES, REQUESTS, TOKENS = 16, 4, 4, 32  # a step is padded to so many requests and tokens
_ROOT = Path(importlib.metadata.distribution("tpu-inference").locate_file("tpu_inference"))
_KERNELS = "kernels.ragged_paged_attention.v3"
INTERFACE = "tpu_inference.layers.common.attention_interface"


def _load(name):
    spec = importlib.util.spec_from_file_location(f"tpu_inference.{name}", _ROOT / f"{name.replace('.', '/')}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


sys.modules["tpu_inference"] = types.ModuleType("tpu_inference")  # with no path, so nothing else of it can be found
sys.modules[f"tpu_inference.{_KERNELS}.tuned_block_sizes_hd64"] = mock.Mock()
_load(f"{_KERNELS}.util")
_kernel = _load(f"{_KERNELS}.kernel_hd64")
AttentionMetadata = _load("layers.common.attention_metadata").AttentionMetadata


def _reference(q, k, v, cache, *others, **options):
    """The reference loops over values, so a compiled step calls back to it."""

    def on_host(*arrays):
        out, cache = _kernel.ref_ragged_paged_attention_hd64(*map(jnp.asarray, arrays), **options)
        return np.pad(np.asarray(out)[..., :SIZE], ((0, len(q) - len(out)), (0, 0), (0, 0))), np.asarray(cache)

    shapes = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (q, cache))
    return jax.pure_callback(on_host, shapes, q, k, v, cache, *others)


def _interface():
    path, module = _ROOT / "layers/common/attention_interface.py", types.ModuleType(INTERFACE)
    wanted = [n for n in ast.parse(path.read_text()).body if getattr(n, "name", "") == "sharded_ragged_paged_attention"]
    vars(module).update(jax=jax, jnp=jnp, Mesh=Mesh, P=P, ragged_paged_attention_hd64=_reference)
    module.ShardingAxisName = types.SimpleNamespace(ATTN_DATA="data", ATTN_HEAD="model")
    module.get_mesh_shape_product = lambda mesh, axis: mesh.shape[axis]
    exec(compile(ast.Module(wanted, []), path, "exec"), vars(module))
    return module


sys.modules[INTERFACE] = _interface()


@functools.cache
def configured(kv_heads=4, dtype="float32", **changes):
    """MaxText's own GPT-OSS and vLLM settings, made small."""
    from maxtext.configs import pyconfig
    from maxtext.utils.globals import MAXTEXT_CONFIGS_DIR

    sizes = {"emb_dim": WIDTH, "num_query_heads": HEADS, "num_kv_heads": kv_heads, "num_decoder_layers": 3}
    settings = {f"base_{name}": size for name, size in (sizes | {"mlp_dim": 32, "moe_mlp_dim": 32}).items()}
    settings |= {"vocab_size": 64, "num_experts": 2, "num_experts_per_tok": 1, "sliding_window_size": WINDOW}
    settings |= {"dtype": dtype, "weight_dtype": "float32", "sparse_matmul": False, "log_config": False}
    settings |= {"model_name": "gpt-oss-20b", "max_target_length": PAGE * PAGES, "max_prefill_predict_length": PAGE}
    settings |= {"base_output_directory": tempfile.gettempdir()}
    return pyconfig.initialize(["", f"{MAXTEXT_CONFIGS_DIR}/inference/vllm.yml"], **settings | changes)


def mesh_for(config, axis="model"):
    return Mesh(np.reshape(jax.devices(), [4 if name == axis else 1 for name in config.mesh_axes]), config.mesh_axes)


def with_random_weights(make, config, mesh):
    """Builds a module with weights that give sharp attention and a different sink for each head, sharded as it asks."""
    generator = np.random.default_rng(0)
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        graph, state = nnx.split(nnx.eval_shape(make))

    def filled(shape):
        if jnp.issubdtype(shape.dtype, jnp.floating):
            values = generator.normal(0, 2 if shape.shape == (HEADS,) else 0.3, shape.shape).astype(shape.dtype)
        else:
            values = (
                jax.random.key(0)
                if jnp.issubdtype(shape.dtype, jax.dtypes.prng_key)
                else np.zeros(shape.shape, shape.dtype)
            )
        return jax.device_put(values, NamedSharding(mesh, getattr(shape.sharding, "spec", P())))

    return nnx.merge(graph, jax.tree.map(filled, state))


def attention_layer(config, kind="LOCAL_SLIDING", axis="model"):
    """The Attention of one of GPT-OSS's decoder layers."""
    from maxtext.models import gpt_oss

    mesh = mesh_for(config, axis)

    def make():
        layer = gpt_oss.GptOssDecoderLayer(
            config, mesh, "autoregressive", gpt_oss.AttentionType[kind], rngs=nnx.Rngs(0)
        )
        return layer.GptOssAttention

    return with_random_weights(make, config, mesh)


def transformer(config):
    from maxtext.models import models

    mesh = mesh_for(config)
    return with_random_weights(
        lambda: models.Transformer(config, mesh, None, model_mode="autoregressive", rngs=nnx.Rngs(0)), config, mesh
    )


class Server:
    """Keeps the paged cache, and runs each step as one jitted call on a copy of the model, as tpu-inference does.

    The call takes over the cache's memory, so a step that fails while it runs cannot be run again.
    """

    def __init__(self, model, forward, layers=1):
        self.model, config, mesh = model, model.config, model.mesh
        graph, self._state = nnx.split(model)
        self.model_fn = jax.jit(lambda state, *inputs: forward(nnx.merge(graph, state), *inputs), donate_argnums=2)
        shape = _kernel.get_kv_cache_shape(REQUESTS * PAGES, PAGE, max(config.num_kv_heads // 4, 1), SIZE, config.dtype)
        empty = np.zeros((*shape[:2], 4 * shape[2], *shape[3:]), config.dtype)
        sharding = NamedSharding(mesh, P("data", None, "model"))
        self._new_caches = lambda: [jax.device_put(empty.copy(), sharding) for _ in range(layers)]
        self.reset()

    def reset(self):
        self._caches, self.lengths = self._new_caches(), {}

    def run(self, batch):
        """Reads so many more tokens of each request, and returns the outputs by request."""
        positions = [self.lengths.setdefault(name, 0) + np.arange(count) for name, count in batch.items()]
        self.lengths |= {name: self.lengths[name] + count for name, count in batch.items()}
        slots, edges = [list(self.lengths).index(name) for name in batch], np.cumsum([0, *batch.values()])

        def padded(values, size, mode="constant"):
            return np.pad(np.asarray(values, np.int32), (0, size - len(values)), mode)

        metadata = AttentionMetadata(
            input_positions=padded(np.concatenate(positions), TOKENS),
            block_tables=padded([slot * PAGES + page for slot in slots for page in range(PAGES)], REQUESTS * PAGES),
            seq_lens=padded([self.lengths[name] for name in batch], REQUESTS),
            query_start_loc=padded(edges, REQUESTS + 1, "edge"),
            request_distribution=np.array([0, 0, len(batch)], np.int32),
        )
        ids = padded(np.concatenate([token_ids(name)[own] for name, own in zip(batch, positions)]), TOKENS)
        with self.model.mesh, logical_axis_rules(self.model.config.logical_axis_rules):
            outputs, self._caches = self.model_fn(self._state, ids[:, None], self._caches, metadata)
        return {
            name: jax.tree.map(lambda each, own=slice(start, stop): np.asarray(each)[own, 0], outputs)
            for name, start, stop in zip(batch, edges, edges[1:])
        }


def token_ids(name):
    return np.random.default_rng(math.prod(name.encode())).integers(64, size=PAGE * PAGES)


def through_transformer(model, ids, caches, metadata):
    """The experts need another of tpu-inference's TPU kernels, so they add nothing here."""
    from maxtext.layers.moe import RoutedMoE

    positions, caches = metadata.input_positions[:, None], list(caches)
    with mock.patch.object(RoutedMoE, "fused_moe_matmul", lambda self, x, *_, **__: (0 * x, None, None)):
        return model(ids, positions, model_mode="autoregressive", kv_caches=caches, attention_metadata=metadata)[:2]


def through_attention(layer, ids, caches, metadata):
    """Gives the layer's output, and beside it the values and the attention's own output, before its projection."""
    x, seen = jnp.asarray(np.random.default_rng(0).normal(size=(64, WIDTH)), layer.dtype)[ids], {}
    serve = type(layer).forward_serve_vllm

    def watched(self, query, key, value, **options):
        attended, cache = serve(self, query, key, value, **options)
        seen.update(values=value, attended=attended[:, None])
        return attended, cache

    with mock.patch.object(type(layer), "forward_serve_vllm", watched):
        positions = metadata.input_positions[:, None]
        out, cache = layer(
            x, x, positions, model_mode="autoregressive", kv_cache=caches[0], attention_metadata=metadata
        )
    return {"out": out, **seen}, [cache]
