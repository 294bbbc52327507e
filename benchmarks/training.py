"""What AttentionStatsCallback adds to a training step."""

import statistics
import tempfile
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import hf_attn_scores as hfa

from .model import NAME, text
from .timing import table

TOKENS, STEPS = 1024, 25


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.starts.append(time.perf_counter())


def callback() -> None:
    """Times one run in which every second step is logged. On the others the callback watches nothing."""
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="flash_scores", dtype=torch.float32)
    ids, timer = text(TOKENS)[0], StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        settings = TrainingArguments(folder, max_steps=STEPS + 2, logging_steps=2, **options)
        rows = [{"input_ids": ids, "labels": ids}] * (STEPS + 2)
        trainer = Trainer(model, settings, train_dataset=rows, callbacks=[timer, hfa.AttentionStatsCallback()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    seconds = torch.tensor(timer.starts, dtype=torch.float64).diff()[2:].tolist()  # the first two warm up
    ratio = statistics.median(logged / plain for plain, logged in zip(seconds[::2], seconds[1::2]))
    table(
        "callback",
        ["time of a logged step / that of another"],
        [[f"{ratio:.3f}"]],
    )
