"""What only a real GPU can show: vendor kernels, CUDA graphs, TF32, and a host that runs ahead of the device."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.backends.checked import Checked
from hf_attn_scores.backends.triton import TritonBackend
from hf_attn_scores.maps.tensor import in_fp32

from ..support import oracle
from ..support.models import assert_same_maps, batch, generate, held_bytes, pair, small
from ..support.oracle import Problem, assert_close, converted
from ..support.training import logged, trainer_for
from .device import LACKS_THE_CPU_KERNEL, needs_a_gpu, on_device

pytestmark = [pytest.mark.gpu, needs_a_gpu]
WIDE = {"size": 64, "value_size": 64}


def assert_exact(problem, dtype, expected_backends):
    inputs = problem.inputs(dtype)
    out, a = hfa.attention(**on_device(inputs))
    expected_out, p = oracle.attention(**converted(inputs, torch.float64))
    assert a.backend in expected_backends
    assert_close(out.cpu(), expected_out, 1e-5 if dtype == torch.float32 else 2e-2)
    assert_close(in_fp32(a).cpu(), p)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("queries", "window"), [(300, None), (300, 4096), (90, None)])
def test_a_vendor_takes_a_prompt_even_under_a_long_window_or_after_a_cache(dtype, queries, window):
    vendors = ("torch", "flash_attn") if torch.cuda.get_device_capability() >= (8, 0) else ("torch_efficient",)
    assert_exact(Problem(queries=queries, keys=300, window=window, sinks=True, **WIDE), dtype, vendors)


@pytest.mark.parametrize("queries", [300, 90])
def test_float32_takes_the_efficient_kernel(queries):
    assert_exact(Problem(queries=queries, keys=300, sinks=True, **WIDE), torch.float32, ["torch_efficient"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 70, 210])
@pytest.mark.parametrize("options", [{"mask": "left padding"}, {"window": 50, "sinks": True}, {"mask": "dense"}])
def test_without_triton_masks_take_the_efficient_kernel(monkeypatch, small_blocks, dtype, queries, options):
    monkeypatch.setattr(TritonBackend, "_missing_build_tool", "there is no C compiler.")
    monkeypatch.setitem(backends.BACKENDS, "triton", TritonBackend())
    with pytest.warns(hfa.PerformanceWarning, match="C compiler|Ampere"):  # when the map is read
        problem = Problem(queries=queries, keys=203, **options, **WIDE)
        assert_exact(problem, dtype, ["torch_efficient", "flash_attn"])


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [("EFFICIENT_ATTENTION", "triton"), ("MATH", "triton"), ("FLASH_ATTENTION", "torch")],
)
def test_sdpa_s_switches_choose_among_its_kernels_and_break_nothing(allowed, expected):
    with sdpa_kernel(getattr(SDPBackend, allowed)):
        assert_exact(Problem(queries=300, keys=300, **WIDE), torch.float16, [expected, "flash_attn", "torch_efficient"])


def test_record_runs_on_a_vendor_s_kernel():
    model, ids = small(head_dim=64).to("cuda", torch.float16), batch(200, padding=0)["input_ids"].cuda()
    with torch.no_grad(), hfa.record(model, lambda a: (a.backend, hfa.entropy(a), in_fp32(a).dense())) as results:
        model(ids)
    ((backend, entropy, p),) = results[1]
    assert backend != "triton"
    assert_close(entropy, oracle.entropy(p.double()))


def test_tf32_neither_drops_triton_nor_lowers_its_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setitem(backends.BACKENDS, "triton", Checked(TritonBackend(), backends.choose))
    assert_exact(Problem(queries=100, keys=100, mask="holes", **WIDE), torch.float32, ["triton"])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_whole_generate_matches_eager_on_the_gpu_and_on_the_host(tmp_path, kind, options):
    models, inputs = [model.cuda() for model in pair(kind, head_dim=32)], on_device(batch(30, padding=0))
    ours, eager = (generate(model, inputs, 40, **options) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    hfa.save(ours.attentions[-2], tmp_path / "step")
    assert_same_maps(hfa.load(tmp_path / "step"), [p.cpu() for p in eager.attentions[-2]], tolerance=1e-4)
    for step, eager_step in zip(ours.attentions, eager.attentions, strict=True):
        assert_same_maps(step, eager_step, tolerance=1e-4)
        assert_same_maps([a.cpu() for a in step], [p.cpu() for p in eager_step], tolerance=1e-4)


def test_steps_share_their_keys():
    model, inputs = small(head_dim=64).cuda(), on_device(batch(4096, padding=0))
    prompt_alone = held_bytes(generate(model, inputs, 1).attentions[0])
    steps = generate(model, inputs, 81).attentions
    kept = held_bytes(a for step in steps for a in step) - prompt_alone
    assert 0 < kept <= sum(a.numel() * 4 for step in steps[1:] for a in step) / 10


@contextlib.contextmanager
def refusing_to_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@torch.no_grad()
def test_the_host_may_run_many_steps_ahead_even_if_the_cache_is_edited():
    runs, ids = [], batch(60, padding=0)["input_ids"].cuda()
    for model, mode in zip(pair(head_dim=32), (refusing_to_wait, contextlib.nullcontext)):
        cache, model = DynamicCache(config=model.config), model.cuda()
        steps = [
            model(part, past_key_values=cache, output_attentions=True) for part in ids[:, :42].split([40, 1, 1], 1)
        ]
        torch.cuda._sleep(1 << 30)
        with mode():
            for position in range(42, 60):
                if position == 50:
                    cache.layers[1].keys[:, :, 7] *= 2
                steps.append(model(ids[:, position, None], past_key_values=cache, output_attentions=True))
        torch.cuda.synchronize()
        steps.append(model(ids[:, :1], past_key_values=cache, output_attentions=True))
        runs.append([a for step in steps for a in step.attentions])
    assert_same_maps(*runs, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the compiler's advice
def test_maps_outlive_the_cuda_graphs_of_a_static_cache():
    (model, eager), inputs = [model.cuda() for model in pair(head_dim=32)], on_device(batch(20, padding=0))
    ours, expected = generate(model, inputs, 8, cache_implementation="static"), generate(eager, inputs, 8)
    assert hasattr(model, "_compiled_call") and torch.equal(ours.sequences, expected.sequences)
    for step, eager_step in zip(ours.attentions, expected.attentions, strict=True):
        assert_same_maps([a[..., : p.shape[3]] for a, p in zip(step, eager_step)], eager_step, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_a_map_of_compiled_attention_outlives_the_graph_s_next_run():
    compiled = torch.compile(lambda q, k, v: hfa.attention(q * 2, k * 2, v, causal=True), mode="reduce-overhead")
    inputs = [[Problem(seed=seed).inputs()[name] for name in "qkv"] for seed in range(4)]
    maps = [compiled(*(tensor.cuda() for tensor in each))[1] for each in inputs]
    for a, (q, k, v) in zip(maps, inputs):
        assert_close(a.cpu(), oracle.attention(q * 2, k * 2, v, causal=True)[1])


@pytest.mark.parametrize(("precision", "tolerance"), [({"tf32": True}, 1e-2), ({"bf16": True}, 5e-2), ({}, 1e-4)])
def test_trainer_steps_match_eager_s(tmp_path, monkeypatch, precision, tolerance):
    pytest.importorskip("accelerate")
    if precision and torch.cuda.get_device_capability() < (8, 0):
        precision = {"fp16": True}
    monkeypatch.setattr(torch.backends, "fp32_precision", torch.backends.fp32_precision)  # `tf32` sets it for good
    trainers = [trainer_for(model, tmp_path, use_cpu=False, **precision) for model in pair(head_dim=32)]
    trainers[0].add_callback(hfa.AttentionStatsCallback())
    for trainer in trainers:
        trainer.train()
    for name in ("loss", "grad_norm"):
        ours, eager = (torch.tensor([each[name] for each in logged(t, name).values()]) for t in trainers)
        assert_close(ours, eager, tolerance)
    assert logged(trainers[0])


@pytest.mark.skipif(LACKS_THE_CPU_KERNEL, reason="`pip install -e .` builds the CPU kernel")
def test_a_map_that_leaves_the_gpu_is_read_by_the_cpu_kernel(monkeypatch):
    inputs = Problem(sinks=True, mask="holes").inputs()
    moved = hfa.attention(**on_device(inputs))[1].cpu()
    monkeypatch.delattr(TritonBackend, "__getattr__")
    assert isinstance(moved, hfa.AttentionMap)
    assert_close(moved, oracle.attention(**inputs)[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 100])
def test_whichever_forward_kernel_is_chosen_agrees_with_triton(dtype, window):
    inputs = on_device(Problem(queries=300, keys=300, size=64, value_size=64, sinks=True, window=window).inputs(dtype))
    (out, a), (expected_out, p) = (hfa.attention(**inputs, backend=name) for name in (None, "triton"))
    assert_close(out, expected_out, 2e-2)
    assert_close(in_fp32(a), p.float(), 1e-4)


def test_a_layer_never_waits_for_the_gpu_and_runs_in_a_cuda_graph():
    inputs = on_device(Problem(queries=200, keys=200, sinks=True, mask="left padding").inputs(torch.float16))
    hfa.attention(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = hfa.attention(**inputs)[0]
    inputs["q"].normal_()
    graph.replay()
    assert torch.equal(out, hfa.attention(**inputs)[0])


def test_a_model_split_by_device_map():
    dispatch_model = pytest.importorskip("accelerate").dispatch_model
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
