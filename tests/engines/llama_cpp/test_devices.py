"""Graphs that llama.cpp splits between devices, where a node's sources are copies of the tensors that it was given."""

from ctypes import CFUNCTYPE, c_bool, c_void_p

import llama_cpp
import pytest

from hf_attn_scores.llama_cpp import capture, ggml, graph_filter
from hf_attn_scores.llama_cpp.tap import tap_of

from ...support.texts import SMOLLM
from ..checkpoints import MINILM, assert_like_eager
from .devices import call, gpu, plug_in
from .runs import F32, assert_captures

TWO = [("GPU0",), ("GPU1",)]
# Each has the arguments of `gpu` for its devices, and those of Llama.
PLACEMENTS = {
    "no layers offloaded": ([("GPU0",)], {}),
    "some layers offloaded": ([("GPU0",)], {"n_gpu_layers": 1}),
    "all layers offloaded": ([("GPU0",)], {"n_gpu_layers": -1}),
    "cache on the host": ([("GPU0",)], {"n_gpu_layers": -1, "offload_kqv": False}),
    "two GPUs": (TWO, {"n_gpu_layers": -1, "tensor_split": [1, 2]}),
    "no flash kernel": ([("GPU0", "FLASH_ATTN_EXT")], {"n_gpu_layers": -1}),
    "no softmax kernel": ([("GPU0", "SOFT_MAX")], {"n_gpu_layers": -1}),
    "a long name with a number": ([("RPC0[gpu-1.cluster.example:50052]",)], {}),
}


@pytest.fixture
def load_on(load, monkeypatch):
    def load_llama(placement, name, **options):
        devices, placing = PLACEMENTS[placement]
        plug_in(monkeypatch, [gpu(*each) for each in devices])
        return load(name, **{"n_threads": 1, "n_threads_batch": 1, **placing, **options})

    return load_llama


@pytest.mark.parametrize("flash_attn", [False, True])
@pytest.mark.parametrize(("name", "tolerance"), [("gpt_oss", 1e-2), ("gemma2", 5e-3)])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_maps_are_eager_s_wherever_attention_runs(load_on, placement, name, tolerance, flash_attn):
    assert_captures(load_on(placement, name, n_batch=48, n_ubatch=32, flash_attn=flash_attn), name, tolerance)


@pytest.mark.parametrize("flash_attn", [False, True])
@pytest.mark.parametrize(
    ("name", "cache", "tolerance"),
    [("gpt_oss", {"type_k": llama_cpp.GGML_TYPE_Q8_0}, 3e-2), ("gemma2", F32, 1e-3), ("bloom", F32, 5e-3)],
)
@pytest.mark.parametrize("placement", ["no layers offloaded", "cache on the host"])
def test_other_caches_on_the_host(load_on, placement, name, cache, tolerance, flash_attn):
    assert_captures(load_on(placement, name, n_batch=48, n_ubatch=32, flash_attn=flash_attn, **cache), name, tolerance)


def test_a_pretrained_model_with_the_default_options(load_on):
    assert_captures(load_on("no layers offloaded", SMOLLM), SMOLLM, 5e-3)


@pytest.mark.parametrize("flash_attn", [False, True])
@pytest.mark.parametrize("placement", ["no layers offloaded", "no flash kernel"])
def test_an_encoder(load_on, placement, flash_attn):
    llama = load_on(placement, MINILM, embedding=True, flash_attn=flash_attn)
    text = "word " * 254  # with its two marks, a length at which every release uses flash attention
    with capture(llama) as attentions:
        llama.embed(text)
    assert_like_eager(attentions, MINILM, llama.tokenize(text.encode()), 5e-3)


@pytest.mark.parametrize("flash_attn", [False, True])
@pytest.mark.parametrize(("name", "masks"), [("gpt_oss", 2), ("bloom", 1)])
def test_copies_of_a_mask_count_as_one_mask(load_on, name, masks, flash_attn):
    """`trace` takes its heads mask by mask, so it would choose other heads on two GPUs than on one."""
    llama = load_on("two GPUs", name, flash_attn=flash_attn)
    assert len(set(tap_of(llama).mask_kinds.values())) == masks


@pytest.mark.parametrize("is_pipelined", [False, True])
def test_each_copy_finds_its_own_original_among_namesakes(is_pipelined):
    """Views that llama.cpp does not name, such as Gemma's queries, have one name and one shape in every layer."""
    cpu = call("ggml_backend_dev_by_type", c_void_p, 0)
    backends = [call("ggml_backend_dev_init", c_void_p, each, None) for each in (gpu("GPU0"), gpu("GPU1"), cpu)]
    scheduler = call("ggml_backend_sched_new", c_void_p, (c_void_p * 3)(*backends), None, 3, 64, is_pipelined, False)
    init = CFUNCTYPE(c_void_p, ggml._InitParams)(("ggml_init", llama_cpp.llama_cpp._lib))
    context = init(ggml._InitParams(1 << 20, None, True))
    graph, originals = call("ggml_new_graph_custom", c_void_p, context, 64, False), {}
    inputs = [call("ggml_new_tensor_2d", c_void_p, context, ggml.F32, 8, 8) for _ in range(3)]
    for each in inputs:
        call("ggml_set_input", None, each)
    views = [call("ggml_transpose", c_void_p, context, each) for each in inputs]
    for source, device in [(views[2], 0), (views[0], 1), (views[0], 0), (inputs[1], 1), (views[1], 1), (inputs[1], 0)]:
        originals[node := call("ggml_cont", c_void_p, context, source)] = source
        call("ggml_build_forward_expand", None, graph, node)
        call("ggml_backend_sched_set_tensor_backend", None, scheduler, node, backends[device])
    assert call("ggml_backend_sched_alloc_graph", c_bool, scheduler, graph)

    find_original = graph_filter.GraphFilter(print, ggml.load().operations).find_original
    copies = [ggml.Node.from_address(node).src[0] for node in originals]
    assert not set(copies) & set(originals.values())
    assert list(map(find_original, copies)) == list(originals.values())
    assert list(map(find_original, inputs + views)) == inputs + views
    ggml.Node.from_address(views[1]).name = b"renamed"
    assert find_original(copies[0]) is None
    call("ggml_backend_sched_free", None, scheduler)
    call("ggml_free", None, context)
    for backend in backends:
        call("ggml_backend_free", None, backend)


@pytest.mark.parametrize("flash_attn", [False, True])
def test_a_copy_of_unknown_origin_is_refused(load_on, monkeypatch, flash_attn):
    monkeypatch.setattr(graph_filter.GraphFilter, "find_original", lambda self, address: None)
    with (
        pytest.raises(RuntimeError, match="copy from another device"),
        capture(load_on("cache on the host", "gemma2", flash_attn=flash_attn)),
    ):
        pass


def test_tensors_split_between_gpus_are_refused(load):
    llama = load("gpt_oss")
    llama.model_params.split_mode = 3  # which older releases cannot load
    with pytest.raises(ValueError, match="LLAMA_SPLIT_MODE_LAYER"), capture(llama):
        pass
