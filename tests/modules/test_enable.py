"""Enabling changes a model's attention and nothing else, says what it cannot see, and can be undone."""

import copy
import gc
import io
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, TrainingArguments

import hf_attn_scores as hfa
from hf_attn_scores.maps.expression.describing import origin_of
from hf_attn_scores.torch_compat import function_modes

from ..support import models
from ..support.networks import GPT, Function, tokens
from ..support.oracle import assert_close
from ..support.spellings import Spelling, WrittenOut

both_kinds = pytest.mark.parametrize("is_fused", [False, True])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_removing_the_handle_or_an_exception_leaves_the_model_and_torch_as_they_were(error):
    model = GPT()
    before, saved = [set(vars(each)) for each in model.modules()], pickle.dumps(model)

    def fail(*_):
        raise error

    first, second = hfa.enable(model), hfa.enable(model)
    assert len(pickle.dumps(model)) == len(saved)
    with model.blocks[1].attn.drop.register_forward_hook(fail), pytest.raises(error):
        model(tokens())
    assert not function_modes()
    kinds = []
    model.blocks[0].attn.drop.register_forward_hook(lambda _, args, out: kinds.append(type(out)))
    copy.deepcopy(model)(tokens())
    for handle in (first, first, second):
        handle.remove()
        model(tokens())
    assert kinds == [torch.Tensor, hfa.AttentionMap, hfa.AttentionMap, torch.Tensor]
    assert [set(vars(each)) for each in model.modules()] == before


def test_an_enabled_model_is_freed_when_it_is_dropped():
    model = GPT()
    handle, reference = hfa.enable(model), weakref.ref(model.blocks[0].attn)
    gc.disable()
    try:
        model(tokens())
        del model
        assert reference() is None
    finally:
        gc.enable()
    handle.remove()


@both_kinds
def test_a_map_knows_its_layer_and_can_be_shown_and_saved(is_fused):
    model = GPT(is_fused)
    with hfa.record(model.blocks[1]):  # here its path is another
        model(tokens(batch=1))
    with hfa.record(model) as maps:
        model(tokens(batch=1))
    assert list(maps) == ["blocks.0.attn", "blocks.1.attn"] and maps[-1] is maps["blocks.1.attn"]
    assert origin_of(maps[1][0]._held.node).layers[0] == ("blocks.1.attn", 1, None)
    assert "t19" in hfa.show(maps, [f"t{n}" for n in range(20)]).to_html()
    torch.save(maps[1][0].detach(), stream := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(stream.getvalue())).dense(), maps[1][0].dense())


@both_kinds
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "block", [hfa.enable, hfa.record, lambda m: hfa.edit(m, keys=[2]), lambda m: hfa.patch(m, torch.sqrt)]
)
def test_a_checkpoint_repeats_its_forward_pass_after_the_block_has_ended(is_fused, reentrant, block):
    gradients = []
    for model in (GPT(is_fused, dropout=0.3), GPT(is_fused, dropout=0.3, reentrant=reentrant)):
        torch.manual_seed(2)
        with block(model):
            loss = model(tokens(), labels=tokens())["loss"]
        loss.backward()
        gradients.append(model.blocks[0].attn.qkv.weight.grad)
    assert_close(*gradients, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_within_the_attention_and_one_from_before_enabling_are_repeated_as_they_ran(reentrant):
    def attend(x):
        return F.dropout((x @ x.mT).softmax(-1), 0.3) @ x

    x, layers = torch.randn(1, 2, 20, 4, requires_grad=True), [Function(attend)]
    layers.append(Function(lambda x: checkpoint(attend, x, use_reentrant=reentrant)))
    layers.append(Function(lambda x, inner=layers[0]: checkpoint(inner, x, use_reentrant=reentrant)))

    def gradient(layer, during_forward):
        torch.manual_seed(2)
        handle, x.grad = hfa.enable(layer) if during_forward else None, None
        loss = layer(x).sin().sum()
        handle.remove() if handle else None
        with hfa.enable(nn.Identity() if handle else layers[0]):
            loss.backward()
        return x.grad

    assert_close(gradient(layers[0], True), gradient(layers[1], True), 1e-5)
    assert_close(gradient(layers[0], False), gradient(layers[2], False), 1e-5)


def test_threads_share_an_enabled_model():
    model, found = GPT(), {}
    with hfa.record(model, lambda a: a.shape[-1]) as lengths:
        threads = [threading.Thread(target=lambda n=n: found.update({n: model(tokens(n))})) for n in range(10, 18)]
        [each.start() for each in threads]
        [each.join() for each in threads]
    assert sorted(lengths[1]) == list(range(10, 18))
    for length, logits in found.items():
        assert_close(logits, model(tokens(length)), 1e-4)


def test_a_hook_may_read_maps_and_a_compiled_model_is_seen():
    model, entropies = GPT(), []
    model.blocks[0].attn.drop.register_forward_hook(lambda _, args, a: entropies.append(hfa.entropy(a @ a)))
    expected, compiled = model(tokens()), torch.compile(model, backend="eager")
    for enabled in (model, compiled):
        with hfa.record(enabled) as maps:
            assert_close(compiled(tokens()), expected, 1e-4)
        assert [len(each) for each in maps.values()] == [1, 1]
        assert_close(entropies[-1], entropies[0], 1e-4)


@both_kinds
def test_the_trainer_callback_watches_any_module(is_fused, tmp_path):
    model, ids = GPT(is_fused), tokens(batch=1)
    with hfa.record(model, hfa.entropy) as expected:
        model(ids)
    arguments = TrainingArguments(
        tmp_path, max_steps=1, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": ids[0], "labels": ids[0]}],
        callbacks=[hfa.AttentionStatsCallback()],
    )
    trainer.train()
    assert trainer.state.log_history[0]["attention/entropy/layer_1"] == pytest.approx(
        expected[1][0].mean().item(), 1e-4
    )


def flash_attn_func(q, k, v):
    return v


class ThroughFlashAttn(nn.Module):
    def forward(self, x):
        return flash_attn_func(x, x, x)


def test_a_model_with_no_attention_says_so():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    with hfa.enable(model), pytest.warns(UserWarning, match=r"No attention was seen in Sequential.*switch the model"):
        model(x)
    for block in (hfa.record(model), hfa.edit(model), hfa.patch(model, torch.detach)):
        with pytest.raises(ValueError, match="No attention was seen in Sequential"), block:
            model(x)
    with pytest.raises(TypeError, match="must be a model"):
        hfa.enable(model.forward)


def test_attention_through_a_package_that_cannot_be_seen_is_named():
    model, x = nn.Sequential(GPT().blocks[0], ThroughFlashAttn()), torch.randn(1, 5, 32)
    with hfa.enable(model), pytest.warns(hfa.PerformanceWarning, match=r"whose code can call flash-attn.*SDPA"):
        model(x)
    with pytest.raises(ValueError, match=r"`patch` cannot reach '1'.*flash-attn"), hfa.patch(model, torch.detach):
        model(x)


def test_a_layer_that_matches_nothing_raises():
    model = GPT()
    for layer, error, words in [
        (5, KeyError, "no attention in layer 5"),
        ("blocks.0.atn", KeyError, "One path is 'blocks.0.attn'"),
        ("blocks.0", ValueError, "innermost module that does, such as 'blocks.0.attn'"),
        ("blocks.0.mlp", ValueError, "No attention was seen in Sequential"),
        ("embed", ValueError, "matched nothing"),
    ]:
        with pytest.raises(error, match=words), hfa.record(model, layers=[0, layer]):
            model(tokens())


def test_enabling_a_model_that_runs_flash_scores_changes_nothing():
    model, inputs = models.small(), models.batch()
    expected = models.generate(model, inputs, output_logits=True)
    with hfa.enable(model):
        output = models.generate(model, inputs, output_logits=True)
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
    assert torch.equal(hfa.stitch(output)[1].dense(), hfa.stitch(expected)[1].dense())


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_backward_hook_on_the_dropout_of_the_weights_gets_their_gradient(dropout):
    layer, x, seen = WrittenOut(Spelling(use="bmm"), dropout=dropout), torch.randn(2, 20, 16), []
    layer.dropout.register_full_backward_hook(lambda _, inputs, outputs: seen.append((*inputs, *outputs)))
    layer(x)[0].sum().backward()
    with hfa.enable(layer):
        layer(x)[0].sum().backward()
    (_, expected), (before, after) = seen
    assert_close(after.dense(), expected, 1e-5)
    assert_close(before.dense(), expected * (before.dense() != 0) / (1 - dropout), 1e-5)
    assert (before.dense() == 0).float().mean() == pytest.approx(dropout, abs=0.05)

    (layer := WrittenOut()).dropout.register_backward_hook(print)
    with hfa.enable(layer), pytest.raises(RuntimeError, match="Use register_full_backward_hook"):
        layer(x)
