import functools

import peft
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import DataCollatorWithFlattening, TrainerCallback

import hf_attn_scores as hfa

from ..support.models import is_listened_to, pair, small
from ..support.training import collate, logged, sequences, trainer_for

EVERY_ROW_ONCE = {"max_steps": 1, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}


@torch.no_grad()
def from_eager(eager, rows, prefix="attention/", per_head=False):
    """The figures, from eager's dense maps of each sequence alone."""
    layers = {}
    eager.double().set_experts_implementation("eager")
    for row in rows:
        ids = torch.tensor([row["input_ids"]])
        output = eager(ids, labels=ids, output_attentions=True)
        for layer, p in enumerate(output.get("decoder_attentions") or output.attentions):
            figures = {"entropy": -torch.xlogy(p, p).sum(-1), "sink_mass": 1 - p.sum(-1), "first_token_mass": p[..., 0]}
            if eager.config.model_type == "gpt_oss":  # the sink's known logit and share give every other logit
                sinks = eager.model.layers[layer].self_attn.sinks[:, None]
                figures["max_logit"] = sinks + (p.amax(-1) / figures["sink_mass"]).log()
            for name, values in figures.items():
                layers.setdefault(f"{prefix}{name}/layer_{layer}", []).append(values[0])
    expected = {}
    for key, values in layers.items():
        reduce = torch.amax if "max" in key else torch.mean
        heads = reduce(torch.cat(values, dim=1), 1)
        expected[key] = reduce(heads, 0).item()
        expected |= {f"{key}/head_{head}": value for head, value in enumerate(heads.tolist()) if per_head}
    return pytest.approx(expected, abs=1e-4)


def without_max_logit(figures):
    return {key: value for key, value in figures.items() if "max_logit" not in key}


def test_figures_read_back_from_tensorboard_equal_those_from_eager(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "events"))
    model, eager = pair("gpt_oss")
    trainer = trainer_for(model, tmp_path, [hfa.AttentionStatsCallback], report_to="tensorboard", **EVERY_ROW_ONCE)
    trainer.train()
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if "attention/" in tag]
    expected = from_eager(eager, sequences())
    assert {tag.removeprefix("train/"): events.Scalars(tag)[0].value for tag in tags} == expected
    assert logged(trainer)[1] == expected
    console = capsys.readouterr().out
    assert "'loss'" in console and "attention/" not in console


@pytest.mark.parametrize(
    "options",
    [
        {"collator": functools.partial(collate, side="left")},
        {"collator": DataCollatorWithFlattening(return_flash_attn_kwargs=True)},
        {"gradient_checkpointing": True},
    ],
)
def test_each_head_s_figures_leave_out_padding_and_follow_packing(tmp_path, options):
    model, eager = pair("gpt_oss")
    trainer = trainer_for(model, tmp_path, [hfa.AttentionStatsCallback(per_head=True)], **EVERY_ROW_ONCE, **options)
    trainer.train()
    assert logged(trainer)[1] == from_eager(eager, sequences(), per_head=True)


@pytest.mark.parametrize("kind", ["t5", "bert", "lora"])
def test_other_kinds_of_model(tmp_path, kind):
    no_dropout = {"dropout_rate": 0.0, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model, eager = pair(kind.replace("lora", "llama"), **no_dropout)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if kind == "lora" else model
    trainer = trainer_for(model, tmp_path, [hfa.AttentionStatsCallback()], **EVERY_ROW_ONCE)
    trainer.train()
    assert without_max_logit(logged(trainer)[1]) == from_eager(eager, sequences())


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"logging_steps": 3}, [3, 6]),
        ({"logging_steps": 0.5, "logging_first_step": True}, [1, 3, 6]),
        ({"logging_strategy": "epoch"}, [4, 6]),
        ({"logging_strategy": "no"}, []),
    ],
)
def test_only_logged_steps_are_watched_and_training_is_unchanged(tmp_path, options, steps):
    watched = []

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            watched.extend([state.global_step + 1] * is_listened_to())

    trainers, losses = [], []
    for callbacks in ([hfa.AttentionStatsCallback(probe=collate(sequences(2))), Spy()], []):
        trainers.append(trainer_for(small(attention_dropout=0.1), tmp_path, callbacks, max_steps=6, **options))
        losses.append(trainers[-1].train().training_loss)
    assert list(logged(trainers[0])) == watched == steps
    assert losses[0] == losses[1] and not is_listened_to()
    assert trainers[0].evaluate(sequences(4))["eval_loss"] == trainers[1].evaluate(sequences(4))["eval_loss"]


def test_a_probe_gives_figures_and_heat_maps(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "events"))
    model, eager = pair("gpt_oss")
    callback = hfa.AttentionStatsCallback(probe=collate(sequences(3), side="left"))
    trainer = trainer_for(model, tmp_path, [callback], report_to="tensorboard")
    trainer.train()
    eager.load_state_dict(model.state_dict())
    assert logged(trainer, "attention/probe/")[2] == from_eager(eager, sequences(3), "attention/probe/")
    assert (tmp_path / "attention/step-2.png").read_bytes().startswith(b"\x89PNG")
    assert [image.step for image in EventAccumulator(str(tmp_path / "events")).Reload().Images("attention/probe")] == [
        1,
        2,
    ]


def test_a_collapsed_head_is_warned_of_once(tmp_path):
    model = small()
    with torch.no_grad():
        model.model.layers[1].self_attn.q_proj.weight[16:24] *= 1000
    with pytest.warns(UserWarning, match="At step") as caught:
        trainer_for(model, tmp_path, [hfa.AttentionStatsCallback(min_entropy=0.1, max_logit=100)]).train()
    messages = [str(warning.message).split(" (")[0] for warning in caught if "At step" in str(warning.message)]
    assert messages == [
        "At step 1, attention entropy in layer 1 is below 0.1: head 2",
        "At step 1, attention max logit in layer 1 is above 100: head 2",
    ]


def test_mistakes_are_caught_before_the_first_step(tmp_path):
    with pytest.raises(ValueError, match=r"runs 'flex_attention'.*flash_scores"):
        trainer_for(small("llama", "flex_attention"), tmp_path, [hfa.AttentionStatsCallback()]).train()
    with pytest.raises(TypeError, match="`probe`"):
        hfa.AttentionStatsCallback(probe="some text")
    with pytest.raises(TypeError, match="`max_logit`"):
        hfa.AttentionStatsCallback(max_logit=True)
