"""A model trains as it does under eager."""

import peft
import pytest
import torch
from torch.utils._pytree import tree_map_only
from transformers import DataCollatorWithFlattening, Trainer

import hf_attn_scores as hfa

from ..support.memory import GIB, in_a_fresh_process, needs_proc, peak
from ..support.models import batch, pair, small
from ..support.oracle import assert_close
from ..support.sizes import LargestTensor
from ..support.training import AttentionTrainer, collate, logged, loss_with_attentions, sequences, trainer_for


def gradients(model, loss):
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same_gradients(ours, eager, tolerance=1e-5):
    assert any(gradient.any() for gradient in eager.values())
    torch.testing.assert_close(ours, eager, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("trainer_class", [Trainer, AttentionTrainer])
def test_twenty_steps_follow_eager_s_loss_and_move_the_sinks_alike(tmp_path, trainer_class):
    losses, moves = [], []
    for model in pair("gpt_oss"):
        sinks = [layer.self_attn.sinks for layer in model.model.layers]
        before = torch.stack(sinks).detach()
        trainer = trainer_for(model, tmp_path, trainer_class=trainer_class, max_steps=20, learning_rate=2e-3)
        trainer.train()
        losses.append(torch.tensor([figures["loss"] for figures in logged(trainer, "loss").values()]))
        moves.append(torch.stack(sinks).detach() - before)
    assert len(losses[0]) == 20 and moves[1].abs().max() > 1e-2
    print(f"loss {(losses[0] - losses[1]).abs().max():.1e}, sinks {(moves[0] - moves[1]).abs().max():.1e}")
    torch.testing.assert_close(*losses, atol=1e-4, rtol=0)
    torch.testing.assert_close(*moves, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["gemma2", "bert", "t5"])
def test_gradients_of_softcap_encoders_and_a_learned_bias(kind):
    inputs = collate(sequences(4))
    assert_same_gradients(*(gradients(model, model(**inputs).loss) for model in pair(kind)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout_and_record(reentrant):
    results, inputs = [], collate(sequences(4))
    for checkpointed in (False, True):
        model = small("gpt_oss", attention_dropout=0.3).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with hfa.record(model, lambda a: hfa.entropy(a).exp().mean()) as entropies:
            loss = model(**inputs).loss if reentrant else loss_with_attentions(model, inputs) + entropies[1][0]
            results.append(gradients(model, loss))
        assert len(entropies[0]) == 1
    assert_same_gradients(*results)


def test_under_reentrant_checkpointing_maps_are_detached_as_eager_s_are():
    for model in pair():
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
        assert not model(**batch(), output_attentions=True).attentions[0].requires_grad


class Detaching(torch.autograd.Function):
    """DeepSpeed's ZeRO-3 puts such a function on each output of each module, to learn when backward reaches it."""

    @staticmethod
    def forward(ctx, output):
        return output.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_loss_on_maps_when_every_module_s_outputs_pass_through_a_function(checkpointed):
    results, inputs = [], collate(sequences(4))
    for model in pair("gpt_oss"):
        for module in model.train().modules():
            module.register_forward_hook(lambda _, __, output: tree_map_only(torch.Tensor, Detaching.apply, output))
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        results.append(gradients(model, loss_with_attentions(model, inputs)))
    assert_same_gradients(*results)


@pytest.mark.parametrize("reads_maps", [False, True])
def test_full_backward_hooks_on_attention_make_nothing_dense(reads_maps):
    results, inputs, seen = [], {"input_ids": batch(600)["input_ids"][1:]}, []
    for model in reversed(pair()):
        for layer in model.model.layers:
            layer.self_attn.register_full_backward_pre_hook(lambda _, grads: seen.append(grads[0]))
        output = model(**inputs, labels=inputs["input_ids"], output_attentions=True)
        with LargestTensor() as largest:
            results.append(
                gradients(model, output.loss + (hfa.entropy(output.attentions[1]).mean() if reads_maps else 0))
            )
    assert_same_gradients(*results)
    torch.testing.assert_close(seen[2:], seen[:2])
    assert largest.cells < 600 * 600


def test_a_backward_hook_that_changes_a_map_s_gradient_raises():
    layer = small().model.layers[1].self_attn
    layer.register_full_backward_pre_hook(lambda _, grads: tuple(None if grad is None else -grad for grad in grads))
    hidden, rotation = torch.randn(1, 5, 32, requires_grad=True), (torch.ones(1, 5, 8), torch.zeros(1, 5, 8))
    _, a = layer(hidden, rotation, torch.zeros(1, 1, 5, 5))
    with pytest.raises(RuntimeError, match=r"BackwardHookFunctionBackward.*a\.dense\(\)"):
        hfa.entropy(a).sum().backward()


def test_autocast_errs_at_most_twice_as_much_as_under_eager():
    inputs, results = collate(sequences(16)), []
    for implementation, enabled in (("flash_scores", True), ("eager", True), ("eager", False)):
        model = small("llama", implementation)
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = loss_with_attentions(model, inputs)
        results.append(torch.cat([gradient.flatten() for gradient in gradients(model, loss).values()]))
    ours, eager, exact = results
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()


@pytest.mark.parametrize("keywords", [False, True])
def test_packed_sequences_train_as_padded_ones_do(keywords):
    (model, eager), rows = pair("mistral"), sequences(4)
    packed = DataCollatorWithFlattening(return_flash_attn_kwargs=keywords)(rows)
    ours = gradients(model, model(**packed, use_cache=keywords).loss)
    assert_same_gradients(ours, gradients(eager, eager(**collate(rows)).loss))


def test_lora():
    results, inputs = [], collate(sequences(4))
    for model in pair():
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False)
        )
        results.append(gradients(model, loss_with_attentions(model, inputs)))
    assert_same_gradients(*results)


def test_a_training_step_compiles_as_one_graph():
    (model, eager), inputs = pair("gpt_oss"), collate(sequences(4))
    model.set_experts_implementation("batched_mm")  # the default does not compile on every release
    torch.compiler.reset()
    ours = gradients(model, torch.compile(model.train(), fullgraph=True, backend="aot_eager")(**inputs).loss)
    assert_same_gradients(ours, gradients(eager, eager.train()(**inputs).loss))


def test_predict_on_batches_of_5_and_7_tokens(tmp_path, monkeypatch):
    rows = [{"input_ids": list(range(2, 2 + length))} for length in (5, 7)]
    model, eager = pair(output_attentions=True, use_cache=False)
    trainer = trainer_for(model, tmp_path, per_device_eval_batch_size=1)
    attentions = torch.tensor(trainer.predict(rows).predictions[1][1])
    assert attentions.shape == (2, 4, 7, 7) and (attentions[0, :, 5:] == -100).all()
    for ours, row in zip((attentions[0, :, :5, :5], attentions[1]), rows):
        assert_close(ours, eager(torch.tensor([row["input_ids"]])).attentions[1][0])
    monkeypatch.setattr("hf_attn_scores.maps.reading.limits.QUIET_BYTES", 100)
    assert trainer.evaluate(rows)["eval_loss"] > 0
    with pytest.warns(hfa.PerformanceWarning, match="makes this attention map dense"):
        trainer.predict(rows)


def _peak_of_training(folder):
    rows = [{"input_ids": batch(32768)["input_ids"][1].tolist()}]
    trainer = trainer_for(small("gpt_oss"), folder, [hfa.AttentionStatsCallback()], rows=rows, max_steps=1)
    trainer.train()
    return peak(), logged(trainer, "grad_norm")[1]["grad_norm"]


@needs_proc
def test_gpt_oss_trains_at_32768_tokens_in_3_gib(tmp_path):
    used, gradient_norm = in_a_fresh_process(_peak_of_training, tmp_path)
    print(f"peak {used / GIB:.2f} GiB")
    assert used < 3 * GIB and 0 < gradient_norm < 100
