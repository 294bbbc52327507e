"""Whole models and long inputs on the GPU backends, as they are chosen and checked in use."""

import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.backends.triton import TritonBackend

from .. import oracle
from ..models import assert_same_maps, batch, generate, pair
from ..oracle import Problem, assert_close, converted
from .device import DEVICE, needs_a_gpu, on_device

pytestmark = pytest.mark.gpu


@pytest.fixture
def triton_first(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(backends.BACKENDS["cpu"], "load_failure", "it is switched off for this test.")


def test_gpt_oss_matches_eager_in_maps_gradients_and_tokens(triton_first):
    models, inputs = [model.to(DEVICE) for model in pair("gpt_oss")], on_device(batch(40))
    real = inputs["attention_mask"].bool()
    ours, eager = (model(**inputs, output_attentions=True) for model in models)
    assert ours.attentions[0].backend == "triton"
    assert_close(ours.logits[real], eager.logits[real], 1e-4)
    assert_same_maps(ours.attentions, eager.attentions, real, 1e-4)
    for output in (ours, eager):
        (output.logits[real].square().mean() + hfa.entropy(output.attentions[1])[1].mean()).backward()
    for parameter, eager_parameter in zip(*(model.parameters() for model in models)):
        assert_close(parameter.grad, eager_parameter.grad, 1e-4)
    ours, eager = (generate(model, inputs) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_same_maps(ours.attentions[-1], eager.attentions[-1], tolerance=1e-4)


@pytest.mark.parametrize("queries", [1, 5, 70])
def test_keys_that_are_split_among_programs(triton_first, queries):
    inputs = Problem(batch=1, kv_heads=1, queries=queries, keys=1500, window=900, sinks=True, mask="holes").inputs()
    out, a = hfa.attention(**on_device(inputs), backend="triton")
    expected_out, p = oracle.attention(**converted(inputs, torch.float64))
    assert_close(out.cpu(), expected_out)
    assert_close(hfa.varentropy(a).cpu(), oracle.varentropy(p))


def test_offsets_past_2_to_the_31_elements():
    memory = torch.empty(2**31 + 4096, dtype=torch.float16, device=DEVICE)
    k = memory.as_strided((1, 1, 33, 16), (0, 0, 2**26, 1)).normal_()
    assert_close(
        hfa.attention(k, k, k, backend="triton")[1].float().cpu(), oracle.attention(*[k.cpu().double()] * 3)[1]
    )


@needs_a_gpu
def test_a_map_that_leaves_the_gpu_is_read_by_the_cpu_kernel(monkeypatch):
    inputs = Problem(sinks=True, mask="holes").inputs()
    moved = hfa.attention(**on_device(inputs))[1].cpu()
    monkeypatch.delattr(TritonBackend, "__getattr__")
    assert isinstance(moved, hfa.AttentionMap)
    assert_close(moved, oracle.attention(**inputs)[1])


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 100])
def test_whichever_forward_kernel_is_chosen_agrees_with_triton(dtype, window):
    inputs = on_device(Problem(queries=300, keys=300, size=64, value_size=64, sinks=True, window=window).inputs(dtype))
    (out, a), (expected_out, p) = (hfa.attention(**inputs, backend=name) for name in (None, "triton"))
    assert_close(out, expected_out, 2e-2)
    assert_close(a.float(), p.float(), 1e-4)


@needs_a_gpu
def test_a_layer_never_waits_for_the_gpu_and_runs_in_a_cuda_graph():
    inputs = on_device(Problem(queries=200, keys=200, sinks=True, mask="left padding").inputs(torch.float16))
    hfa.attention(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = hfa.attention(**inputs)[0]
    inputs["q"].normal_()
    graph.replay()
    assert torch.equal(out, hfa.attention(**inputs)[0])


@needs_a_gpu
def test_a_model_split_by_device_map(tmp_path):
    from accelerate import dispatch_model

    (model, eager), inputs = pair(), batch(padding=0)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), 0)
    places |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), torch.cuda.device_count() - 1 or "cpu")
    with torch.no_grad():
        ours = dispatch_model(model, places, main_device="cpu" if "cpu" in places.values() else 0)(
            **inputs, output_attentions=True
        )
    assert_same_maps(
        [a.cpu() for a in ours.attentions], eager(**inputs, output_attentions=True).attentions, tolerance=1e-4
    )
