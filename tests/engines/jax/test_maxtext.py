"""Capture from MaxText's real layers: our maps, times its values, are its attention output."""

import contextlib
import copy
import functools
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.extend
import numpy as np
import pytest
import torch
from jax.interpreters import mlir

import hf_attn_scores as hfa
from hf_attn_scores.jax.factors import to_torch
from hf_attn_scores.jax.maxtext import Worker, capture, seam, tap
from hf_attn_scores.vllm import protocol
from hf_attn_scores.vllm.sequence import CapturedSequence

from ..docstrings import assert_example_runs
from . import serving
from .serving import HEADS, WINDOW, Server, configured

PROMPTS = {"long": 27, "short": 6}
# The long prompt comes in two chunks, the order of the batch changes, and one request ends before the other.
STEPS = [{"long": 21, "short": 6}, {"short": 1, "long": 6}, {"long": 1, "short": 1}, {"long": 1}]
LENGTHS = {"long": 29, "short": 8}


@functools.cache
def layer_server(kind="LOCAL_SLIDING", **settings):
    return Server(serving.attention_layer(configured(**settings), kind), serving.through_attention)


@pytest.fixture(scope="module")
def server():
    return Server(serving.transformer(configured()), serving.through_transformer, layers=3)


def serve(server, requests=None):
    """Runs STEPS, and returns each request's outputs, joined."""
    server.reset()
    steps = []
    for batch in STEPS:
        with contextlib.nullcontext() if requests is None else requests.step({name: PROMPTS[name] for name in batch}):
            steps.append(server.run(batch))
    return {
        name: jax.tree.map(lambda *parts: np.concatenate(parts), *(step[name] for step in steps if name in step))
        for name in PROMPTS
    }


@pytest.fixture(scope="module")
def whole(server):
    """Every map of the model, dense, and its outputs."""
    outputs = serve(server, requests := capture(server.model))
    return {name: {layer: a.dense() for layer, a in maps.items()} for name, maps in requests.items()}, outputs


@pytest.mark.parametrize(
    ("kind", "settings", "tolerance"),
    [("LOCAL_SLIDING", {}, 1e-4), ("GLOBAL", {"kv_heads": 8}, 1e-4), ("GLOBAL", {"dtype": "bfloat16"}, 0.15)],
)
def test_maps_times_values_are_the_layers_output(kind, settings, tolerance):
    server = layer_server(kind, **settings)
    plain = serve(server)  # so the step is compiled before there is any capture
    outputs = serve(server, requests := capture(server.model))
    jax.tree.map(np.testing.assert_array_equal, outputs, plain)
    assert len(server.model.query.kernel[...].addressable_shards[0].data[0]) == HEADS // 4
    for name, output in outputs.items():
        a = requests[name][0]
        assert isinstance(a, hfa.AttentionMap) and a.shape == (1, HEADS, LENGTHS[name], LENGTHS[name])
        values, attended = (to_torch(output[each]).float().transpose(0, 1) for each in ("values", "attended"))
        values = values.repeat_interleave(HEADS // len(values), 0)
        torch.testing.assert_close(a[0].float() @ values, attended, rtol=0, atol=tolerance)
        assert attended.abs().max() > 3 and hfa.sink_mass(a).max() > 0.5


def test_a_whole_model_keeps_its_outputs_and_each_layer_its_number(server, whole):
    maps, outputs = whole
    jax.tree.map(np.testing.assert_array_equal, outputs, serve(server))
    seen = {layer: int(a[0, :, -1].count_nonzero(-1).max()) for layer, a in maps["long"].items()}
    assert seen == {0: WINDOW, 1: LENGTHS["long"], 2: WINDOW}
    assert not torch.allclose(maps["long"][0], maps["long"][2], atol=0.1)


def test_chosen_heads_rows_and_readouts(server, whole):
    chosen = capture(server.model, heads=[(-1, 7), (-1, 0), (1, 3)], rows=slice(-3, None))
    generated = capture(server.model, layers=[1, 2], rows="generated", readout=["sink_mass", "column_sum"])
    serve(server, chosen), serve(server, generated)
    for name, maps in whole[0].items():
        assert list(chosen[name]) == [2, 1]
        torch.testing.assert_close(chosen[name][2].dense(), maps[2][:, [7, 0], -3:])
        rows, readouts = maps[1][:, :, PROMPTS[name] - 1 :], generated.pop(name)[1]
        torch.testing.assert_close(readouts, {"sink_mass": 1 - rows.sum(-1), "column_sum": rows.sum(-2)})
    assert len(generated) == 0


def test_a_step_outside_a_capture_has_no_callback_of_ours():
    server = layer_server()
    serve(server, capture(server.model))
    serve(server)
    jax.effects_barrier()
    assert tap._arrived == [] and "_hfa_layer" not in vars(server.model)


@pytest.mark.parametrize(
    ("named", "runs", "error", "message"),
    [
        ({"a": 4}, [{"a": 4, "b": 2}], ValueError, "names 1 requests, but its batch has 2"),
        ({"a": 4}, [{"a": 2}, {"a": 2}], ValueError, "more than once"),
        ({"a": 4}, [], RuntimeError, r"no plain causal call .* layers \[0\]"),
        ({"cached": 9}, [{"cached": 3}], RuntimeError, "from token 6, but only 0 .* prefix caching"),
        (["a"], [], TypeError, "its prompt's length"),
    ],
)
def test_a_step_that_cannot_be_followed(named, runs, error, message):
    server = layer_server()
    server.reset()
    server.run({"cached": 6})
    requests = capture(server.model)
    with pytest.raises(error, match=message), requests.step(named):
        for batch in runs:
            server.run(batch)
    assert not requests


@pytest.mark.parametrize(("axis", "message"), [("dcp", "context"), ("pcp", "context"), ("attn_dp", "data")])
def test_a_mesh_that_splits_the_tokens_is_refused(axis, message):
    with pytest.raises(ValueError, match=f"{message} parallelism"):
        capture(serving.attention_layer(configured(), axis=axis))


def test_wrong_models_and_options(server):
    with pytest.raises(TypeError, match="must be a MaxText model"):
        capture("gpt-oss-20b")
    with pytest.raises(ValueError, match="scan_layers=False"):
        capture(serving.attention_layer(configured(scan_layers=True)))
    with pytest.raises(ValueError, match=r"no attention in layer 3, only in \[0, 1, 2\]"):
        capture(server.model, layers=[3])
    with pytest.raises(ValueError, match="head 8 of a layer that has 8"):
        capture(server.model, heads=[8])


@pytest.mark.parametrize("gone", [seam.METHOD, seam.KERNEL])
def test_a_release_that_moves_the_seam_is_named(server, gone, monkeypatch):
    monkeypatch.delattr(seam.attention_class() if gone == seam.METHOD else sys.modules[serving.INTERFACE], gone)
    with pytest.raises(RuntimeError, match=rf"With maxtext 0\.2\.7 and tpu-inference 0\.32\.0, there is no \S*{gone}"):
        capture(server.model)


def test_the_example(server):
    server.reset()
    assert_example_runs(capture, model=server.model, run=server.run)


def test_the_code_in_the_docs(server):
    from ...support.pages import run_code_of

    server.reset()
    run_code_of("docs/jax.md", model=server.model, run=server.run)


class TpuWorker:
    """Has as much of tpu-inference's worker as our extension touches. vLLM's own cannot start without a TPU."""

    def __init__(self, server, vllm_config):
        self.model_runner = server

    def load_model(self):
        pass

    def execute_model(self, step):
        batch = step.num_scheduled_tokens
        self.model_runner.input_batch = SimpleNamespace(req_ids=[*batch, None], num_reqs=len(batch))
        return self.model_runner.run(batch)


def start(server, additional_config=(), **parallel):
    sizes = ("data_parallel", "pipeline_parallel", "decode_context_parallel", "prefill_context_parallel")
    config = mock.Mock(speculative_config=None, additional_config=dict(additional_config))
    config.parallel_config = mock.Mock(use_ubatching=False, **{f"{each}_size": 1 for each in sizes} | parallel)
    config.cache_config = mock.Mock(cache_dtype="auto", kv_sharing_fast_prefill=False)
    config.model_config = mock.Mock(
        use_mla=False, is_encoder_decoder=False, is_mm_prefix_lm=False, runner_type="generate"
    )
    worker = type("Extended", (TpuWorker, Worker), {})(server, vllm_config=config)
    worker.load_model()
    return worker


def run_orders(worker, server, **options):
    """Runs STEPS, with an order on the long request alone, as `vllm.generate` would. Returns its result and outputs."""
    server.reset()
    selection = protocol.Model([worker.hfa_describe()]).select(**options)
    plain = SimpleNamespace(extra_args=None)
    plain.clone = lambda: copy.copy(plain)
    params = {"long": protocol.Order("ticket", selection).attach_to(plain), "short": plain}
    assert params["long"].skip_reading_prefix_cache
    new = [SimpleNamespace(req_id=n, sampling_params=params[n], prompt_token_ids=[0] * PROMPTS[n]) for n in PROMPTS]
    outputs = []
    for batch in STEPS:
        step = SimpleNamespace(scheduled_new_reqs=new, finished_req_ids=set(), num_scheduled_tokens=batch)
        outputs.append(worker.execute_model(step)["long"])
        new = []
    return (lambda: protocol.merge([worker.hfa_collect("ticket", "long", 3)], selection)), np.concatenate(outputs)


def test_the_worker_answers_as_our_vllm_worker_does(server, whole):
    collect, outputs = run_orders(start(server), server, layers=[1, 2], heads=[6, 1], rows="generated")
    maps = collect()
    np.testing.assert_array_equal(outputs, whole[1]["long"])
    for layer in (1, 2):
        torch.testing.assert_close(maps[layer].dense(), whole[0]["long"][layer][:, [6, 1], -3:])


def test_a_failed_capture_leaves_the_worker_serving(server, whole, monkeypatch):
    monkeypatch.setenv("HF_ATTN_SCORES_CAPTURE_BYTES", "1000")
    collect, outputs = run_orders(start(server), server)
    np.testing.assert_array_equal(outputs, whole[1]["long"])
    with pytest.raises(RuntimeError, match="raise HF_ATTN_SCORES_CAPTURE_BYTES"):
        collect()


def out_of_memory(*_, **__):
    raise MemoryError("no room")


def uncompilable_callback(receive, *arrays, callback=jax.debug.callback):
    """Adds an operation that fails to compile for as long as this is JAX's callback, since JAX keeps the trace."""
    primitive = jax.extend.core.Primitive("extra")
    primitive.def_abstract_eval(lambda q: q)
    mlir.register_lowering(primitive, lambda _, q: [q] if jax.debug.callback is callback else out_of_memory())
    callback(receive, primitive.bind(arrays[0]), *arrays[1:])


# Each has what is replaced, its replacement, and what the request's caller is told.
FAULTS = {
    "tapping": (seam, "METHOD", "gone", "no Attention.gone"),
    "tracing": (seam, "kernel_module", out_of_memory, "no room"),
    "compiling": (jax.debug, "callback", uncompilable_callback, "no room"),
    "receiving": (tap, "to_torch", out_of_memory, "no room"),
    "keeping": (CapturedSequence, "add", out_of_memory, "no room"),
}


@pytest.fixture(scope="module")
def one_layer():
    """A model's attention, its outputs for the long request, and that request's map."""
    layer = serving.attention_layer(configured())

    def forward(*inputs):
        outputs, caches = serving.through_attention(*inputs)
        return outputs["out"], caches

    def new_server():  # with nothing compiled
        return Server(layer, forward)

    outputs = serve(new_server(), requests := capture(layer))
    return new_server, outputs["long"], requests["long"][0].dense()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_tapped_step_costs_only_the_capture(one_layer, fault, monkeypatch):
    (new_server, expected, attention), (*replacement, cause) = one_layer, FAULTS[fault]
    worker = start(server := new_server())
    with monkeypatch.context() as patch:
        patch.setattr(*replacement)
        collect, outputs = run_orders(worker, server)
    np.testing.assert_array_equal(outputs, expected)
    with pytest.raises(RuntimeError, match=f"not captured: .*{cause}"):
        collect()
    collect, _ = run_orders(worker, server)
    torch.testing.assert_close(collect()[0].dense(), attention)


def test_a_fault_of_the_model_itself_is_not_hidden(one_layer, monkeypatch):
    worker = start(server := one_layer[0]())
    monkeypatch.setattr(server, "model_fn", out_of_memory)
    with pytest.raises(MemoryError):
        run_orders(worker, server)


@pytest.mark.parametrize("fault", ["receiving", "keeping"])
def test_under_capture_a_fault_costs_only_the_requests_in_that_step(one_layer, fault, monkeypatch):
    (new_server, expected, attention), (*replacement, cause) = one_layer, FAULTS[fault]
    server = new_server()
    requests, outputs = capture(server.model), []
    with monkeypatch.context() as patch, requests.step({"early": 5}):
        patch.setattr(*replacement)
        server.run({"early": 5})
    for count in (21, 6, 1, 1):
        with requests.step({"early": 5, "long": PROMPTS["long"]}):
            outputs.append(server.run({"early": 1, "long": count})["long"])
    np.testing.assert_allclose(np.concatenate(outputs), expected, atol=1e-4)
    torch.testing.assert_close(requests["long"][0].dense(), attention)
    with pytest.raises(RuntimeError, match=f"not captured: .*{cause}"):
        requests.pop("early")
    assert list(requests) == ["long"]


def test_jax_without_its_cpu_backend_is_refused(server, monkeypatch):
    """JAX's own part of a callback would raise, in the middle of a step."""
    monkeypatch.setattr(jax, "local_devices", mock.Mock(side_effect=RuntimeError("Unknown backend cpu")))
    with pytest.raises(ValueError, match="JAX_PLATFORMS"):
        start(server)


def test_a_runner_that_calls_its_model_another_way_is_named(server, monkeypatch):
    monkeypatch.delattr(server, "model_fn")
    with pytest.raises(RuntimeError, match="runner has no model_fn"):
        start(server)


@pytest.mark.parametrize(
    "settings",
    [
        {"decode_context_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"additional_config": {"enable_continue_decode": True}},
    ],
)
def test_the_worker_refuses_what_it_cannot_follow(server, settings):
    with pytest.raises(ValueError, match=r"with `\w+` set"):
        start(server, **settings)
