import gc
import weakref

import pytest
import torch
from transformers import AttentionInterface, StaticCache

import hf_attn_scores as hfa
from hf_attn_scores.attention import results as attention_results
from hf_attn_scores.backends.cpu import CpuBackend
from hf_attn_scores.hf.layer_state import listening

from ..support.models import assert_same_maps, batch, generate, is_listened_to, pair, small
from ..support.oracle import assert_close


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "bert"])
def test_results_are_those_of_eager_s_maps(kind):
    (model, eager), inputs = pair(kind), batch(20, side="right")
    with hfa.record(model, lambda a: (hfa.entropy(a), hfa.varentropy(a), a.sum(-2))) as results, torch.no_grad():
        assert model(**inputs).attentions is None
    assert len(results) == 2
    for layer, p in enumerate(eager(**inputs, output_attentions=True).attentions):
        ((entropy, varentropy, columns),) = results[layer]
        assert_close(entropy, hfa.entropy(p))
        assert_close(varentropy, hfa.varentropy(p))
        assert_close(columns, p.sum(-2))


def test_row_statistics_come_out_of_the_forward_pass(monkeypatch):
    calls, forward = [], CpuBackend.forward
    monkeypatch.setattr(CpuBackend, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    monkeypatch.delattr(CpuBackend, "block")
    model, readouts = small(), (hfa.entropy, hfa.varentropy, hfa.sink_mass, hfa.max_logit)
    with hfa.record(model, lambda a: [readout(a) for readout in readouts]), torch.no_grad():
        generate(model, batch(20), 3, output_attentions=False)
    assert len(calls) == 2 * 3


def test_generate_gives_one_result_a_step_for_the_chosen_layers():
    (model, eager), inputs = pair(), batch(padding=0)
    with hfa.record(model, hfa.entropy, layers=[-1]) as results:
        generate(model, inputs, output_attentions=False)
    assert list(results) == ["model.layers.1.self_attn"] and results[1] is results[-1] and 0 not in results
    for entropy, step in zip(results[1], generate(eager, inputs).attentions, strict=True):
        assert_close(entropy, hfa.entropy(step[1]))


def test_in_an_encoder_decoder_a_number_means_the_decoder_s_self_attention():
    (model, eager), inputs = pair("t5"), {**batch(side="right"), "decoder_input_ids": batch(5)["input_ids"]}
    with hfa.record(model, hfa.entropy) as results:
        model(**inputs)
    expected = eager(**inputs, output_attentions=True)
    assert len(results) == 6
    assert_close(results[1][0], hfa.entropy(expected.decoder_attentions[1]))
    assert_close(results["encoder.block.0.layer.0.SelfAttention"][0], hfa.entropy(expected.encoder_attentions[0]))
    assert_close(results["decoder.block.1.layer.1.EncDecAttention"][0], hfa.entropy(expected.cross_attentions[1]))


def test_the_map_is_freed_and_nothing_is_copied(monkeypatch):
    monkeypatch.delattr(attention_results, "keeper_for")
    model = small()
    gc.disable()
    try:
        with hfa.record(model, lambda a: (weakref.ref(a._held.node), a[0].mean(0).sum(-2))) as results, torch.no_grad():
            model(**batch(20))
    finally:
        gc.enable()
    assert results[0][0][0]() is None


def test_a_map_that_fn_keeps_is_safe_from_the_cache():
    (model, eager), ids = pair(), torch.tensor([[5, 6, 7]])
    with hfa.record(model, lambda a: a[:, :, 1:, :3]) as results, torch.inference_mode():
        cache = StaticCache(config=model.config, max_cache_len=16)
        model(ids, past_key_values=cache)
        cache.reset()
    assert_same_maps(results[1], [eager(ids, output_attentions=True).attentions[1][:, :, 1:]])


def test_an_exception_leaves_no_trace_and_blocks_nest():
    model = small()
    with hfa.record(model, hfa.entropy) as outer:
        with pytest.raises(ZeroDivisionError), hfa.record(model, lambda a: 1 / 0, layers=1):
            model(**batch())
        model(**batch())
        small()(**batch())
    model(**batch())
    assert [len(results) for results in outer.values()] == [2, 2] and not is_listened_to()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (small("llama", "flex_attention"),), ValueError, "runs 'flex_attention'.*set_attn_implementation"),
        (lambda: (small("bloom", "eager"), hfa.entropy), ValueError, "No attention was seen.*Call the model there"),
        (lambda: ("gpt2", hfa.entropy), TypeError, "`model`"),
        (lambda: (small(), "entropy"), TypeError, "`fn`"),
        (lambda: (small(), hfa.entropy, [2]), KeyError, r"layer 2, only in \[0, 1\]"),
        (lambda: (small(), hfa.entropy, ["attn"]), KeyError, "model.layers.0.self_attn"),
        (lambda: (small(), hfa.entropy, [0.5]), TypeError, "a number or a module's path"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message), hfa.record(*arguments()):
        pass


def test_a_kept_map_of_learned_queries_outlasts_their_update(monkeypatch):
    monkeypatch.setattr("hf_attn_scores.hf.forward.may_be_read", lambda *_: False)  # so only the listener has the map
    layer, q = torch.nn.Module(), torch.nn.Parameter(torch.randn(1, 2, 5, 8))
    k, kept = torch.randn(1, 2, 7, 8), []
    expected = (q.double() @ k.double().mT * 8**-0.5).softmax(-1).detach()
    with listening({layer: kept.append}), torch.no_grad():
        AttentionInterface()["flash_scores"](layer, q, k, k, None, is_causal=False)
        q.mul_(2), k.mul_(2)
    assert_close(kept[0].dense(), expected)
