"""The ways of asking for flash_scores and for attentions, and that a map never changes afterwards."""

import concurrent.futures
import copy
import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, StaticCache

import hf_attn_scores as hfa
from hf_attn_scores.hf import layer_state

from ..support.models import assert_same_maps, batch, build, config_of, generate, pair, small
from ..support.oracle import assert_close


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2", "gpt2", "bert"])
def test_outputs_and_attentions_match_eager(kind, side, padding):
    inputs = batch(padding=padding, side=side)
    ours, eager = (model(**inputs, output_attentions=True) for model in pair(kind))
    real = inputs["attention_mask"].bool()
    assert_close(ours.logits[real], eager.logits[real])
    assert_same_maps(ours.attentions, eager.attentions, real if side == "left" else None)


def test_a_fully_masked_row_is_zero():
    assert not small()(**batch(), output_attentions=True).attentions[1][0, :, :3].any()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_four_tokens_without_a_mask_are_causal_and_the_flag_changes_no_logit(kind):
    model, ids = small(kind), torch.tensor([[5, 6, 7, 8]])
    asked, unasked = model(ids, output_attentions=True), model(ids)
    assert torch.equal(asked.logits, unasked.logits) and unasked.attentions is None
    assert asked.attentions[0].shape == (1, 4, 4, 4) and not asked.attentions[0].triu(1).any()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("way", ["call", "from_pretrained", "config", "from_config", "set_attn_implementation"])
def test_every_way_of_asking_gives_attentions(tmp_path, kind, way):
    eager, inputs = small(kind, "eager"), batch(padding=0)
    eager.save_pretrained(tmp_path)
    options = {"output_attentions": True} if way == "from_pretrained" else {}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="flash_scores", **options)
    if way == "config":
        model.config.output_attentions = True
        model.config.validate()
    if way == "from_config":
        model = build(config_of(kind, output_attentions=True))
    if way == "set_attn_implementation":
        model = small(kind, "eager", output_attentions=True)
        model.set_attn_implementation("flash_scores")
    assert model.config._attn_implementation == "flash_scores"
    ours = model(**inputs, **({"output_attentions": True} if way == "call" else {}))
    assert_same_maps(ours.attentions, eager(**inputs, output_attentions=True).attentions)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_map_survives_static_cache_reset(mode):
    maps = []
    for model in pair():
        with mode():
            cache = StaticCache(config=model.config, max_cache_len=16)
            maps.append(model(torch.tensor([[5, 6, 7]]), past_key_values=cache, output_attentions=True).attentions)
            cache.reset()
            model(torch.tensor([[9, 8, 7, 6]]), past_key_values=cache, output_attentions=True)
    assert_same_maps(*maps)
    assert maps[0][0].shape == (1, 4, 3, 16) and not maps[0][0][..., 3:].any()


@pytest.mark.parametrize("dense", [False, True])
def test_map_survives_a_change_to_the_mask(dense):
    (model, eager), ids = pair(), batch()["input_ids"]
    mask = torch.randn(2, 1, 12, 12) if dense else batch(side="right")["attention_mask"].bool()
    with torch.inference_mode():
        mask = mask.clone()
        ours, expected = (each(ids, attention_mask=mask, output_attentions=True).attentions for each in (model, eager))
        mask.fill_(1)
        again, changed = (each(ids, attention_mask=mask, output_attentions=True).attentions for each in (model, eager))
    assert_same_maps(ours, expected)
    assert_same_maps(again, changed)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_layers_share_one_copy_of_a_dense_bias(mode):
    with mode():
        output = small("t5")(**batch(), decoder_input_ids=batch()["input_ids"], output_attentions=True)
    first, second = (a._held.node.logits.bias for a in output.encoder_attentions)
    assert first is second


def test_a_map_does_not_pin_the_projection_that_its_queries_are_a_view_of():
    with torch.no_grad():
        q = small("gpt2")(**batch(), output_attentions=True).attentions[0]._held.node.logits.q
    assert q.untyped_storage().nbytes() == q.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_gives_eager_s_dtypes(dtype, autocast):
    with torch.autocast("cpu", dtype, enabled=autocast):
        ours, eager = ((m if autocast else m.to(dtype))(**batch(padding=0), output_attentions=True) for m in pair())
    assert ours.logits.dtype == eager.logits.dtype
    assert_same_maps(ours.attentions, eager.attentions, tolerance=0.03)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "bert"])
def test_a_padded_batch_compiles_as_one_graph(kind):
    model, eager = pair(kind)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if kind != "llama" else "inductor")
    for tokens in (12, 17):  # the second length makes the shapes dynamic
        inputs = batch(tokens)
        real = inputs["attention_mask"].bool()
        with torch.no_grad():
            assert_close(compiled(**inputs).logits[real], eager(**inputs).logits[real])


# By default, torch 2.10 reuses a graph whatever hooks a module has.
@torch._dynamo.config.patch({"skip_nnmodule_hook_guards": False} if torch.__version__ < "2.13" else {})
def test_a_compiled_model_gives_maps_to_a_hook_to_record_and_to_its_caller():
    (model, eager), inputs = pair(), batch(padding=0)
    torch.compiler.reset()
    compiled, expected = torch.compile(model, backend="aot_eager"), eager(**inputs, output_attentions=True).attentions
    with torch.no_grad():
        compiled(**inputs)
        seen, last = [], model.model.layers[1].self_attn  # the layer before it has no hook, and so another graph
        with last.register_forward_hook(lambda module, args, output: seen.append(output[1])):
            compiled(**inputs)
        assert_same_maps(seen, expected[1:])
        with hfa.record(compiled, hfa.entropy) as results:
            compiled(**inputs)
        assert_same_maps(compiled(**inputs, output_attentions=True).attentions, expected)
    assert_close(results[1][0], hfa.entropy(expected[1]))


def test_two_threads_run_one_model_at_once():
    model, eager = pair()

    def compare(tokens):
        with torch.no_grad():
            outputs = [m(**batch(tokens, padding=0), output_attentions=True).attentions for m in (model, eager)]
        assert_same_maps(*outputs)
        return tokens

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compare, range(100, 130))) == list(range(100, 130))


def test_a_forked_data_loader_worker_runs_the_model_and_sends_maps_back():
    (model, eager), inputs = pair(), batch(200, padding=0)
    model(**inputs)  # starts the threads that a fork leaves behind

    def attentions(_):
        with torch.no_grad():
            return model(**inputs, output_attentions=True).attentions

    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=attentions, multiprocessing_context="fork", timeout=60
    )
    assert_same_maps(next(iter(loader)), eager(**inputs, output_attentions=True).attentions)


def test_a_copied_model_keeps_flash_scores():
    assert copy.deepcopy(small())(**batch(), output_attentions=True).attentions[0].backend == "cpu"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_in_pages_of_their_own_hold_the_same_values(monkeypatch, mode, dtype):
    model = small().to(dtype)
    with mode():
        usual = hfa.stitch(generate(model, batch()))
        monkeypatch.setattr("hf_attn_scores.lasting_copies._OWN_PAGES_BYTES", 1)
        paged = hfa.stitch(generate(model, batch()))
    assert all(torch.equal(copy.deepcopy(a), b) for a, b in zip(paged, usual, strict=True))


@pytest.mark.parametrize(("setting", "trims"), [("", True), ("1", True), ("0", False)])
def test_trimming_the_heap_can_be_turned_off(monkeypatch, setting, trims):
    calls = []
    monkeypatch.setenv("HF_ATTN_SCORES_MALLOC_TRIM", setting)
    for name, value in {"_OWN_PAGES_BYTES": 1, "_BYTES_BETWEEN_TRIMS": 1, "_malloc_trim": calls.append}.items():
        monkeypatch.setattr(f"hf_attn_scores.lasting_copies.{name}", value)
    with torch.no_grad():
        small()(**batch(), output_attentions=True)
        assert bool(calls) == trims
        monkeypatch.setenv("HF_ATTN_SCORES_MALLOC_TRIM", "never")
        with pytest.raises(ValueError, match="Write 0 to turn it off"):
            small()(**batch(), output_attentions=True)


def test_a_layer_s_state_goes_with_its_model():
    model = small()
    model(**batch(), output_attentions=True)
    layer = id(model.model.layers[0].self_attn)
    assert layer in layer_state._states
    del model
    gc.collect()
    assert layer not in layer_state._states
