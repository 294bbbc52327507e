"""A Trainer on random sequences of different lengths, and one whose loss reads the attentions."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments

import hf_attn_scores as hfa

from .models import VOCABULARY


def sequences(count=16):
    generator = torch.Generator().manual_seed(2)
    return [
        {"input_ids": torch.randint(2, VOCABULARY, (6 + i % 7,), generator=generator).tolist()} for i in range(count)
    ]


def collate(rows, side="right"):
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def trainer_for(model, folder, callbacks=(), collator=collate, trainer_class=Trainer, rows=None, **arguments):
    defaults = {
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(str(folder), **{**defaults, **arguments})
    return trainer_class(model, arguments, collator, rows or sequences(), callbacks=list(callbacks))


def logged(trainer, prefix="attention/"):
    """For each step that has any, its figures."""
    entries = (
        (each["step"], {k: v for k, v in each.items() if k.startswith(prefix)}) for each in trainer.state.log_history
    )
    return {step: figures for step, figures in entries if figures}


def loss_with_attentions(model, inputs):
    """An entropy penalty, supervision of a slice, and distillation between layers."""
    output = model(**inputs, output_attentions=True)
    first, second = output.attentions
    penalty = (hfa.entropy(first) * inputs["attention_mask"][:, None]).mean()
    return output.loss + penalty - second[:, 0, 3, 1].log().mean() + (first - second).square().sum(-1).mean()


class AttentionTrainer(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return loss_with_attentions(model, inputs)
