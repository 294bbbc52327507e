"""Fine-tune SmolLM2 on Python's manual, and plot each layer's attention as it trains."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hf_attn_scores as hfa

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--out", type=Path, default=Path("training.png"))
arguments = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(NAME)("\n".join(topics.values()), verbose=False).input_ids
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 128, 128)]
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="flash_scores", dtype=torch.float32)
settings = TrainingArguments(
    str(arguments.out.parent),
    max_steps=arguments.steps,
    per_device_train_batch_size=2,
    learning_rate=5e-4,
    logging_steps=1,
    save_strategy="no",
    dataloader_pin_memory=False,
)
trainer = Trainer(model, settings, train_dataset=rows, callbacks=[hfa.AttentionStatsCallback()])
trainer.train()

history = [entry for entry in trainer.state.log_history if "loss" in entry]
steps, layers = [entry["step"] for entry in history], model.config.num_hidden_layers
colours = ScalarMappable(Normalize(0, layers - 1), colormaps["viridis"])
figure = Figure(figsize=(12, 3.5), layout="constrained")
for plot, name in zip(figure.subplots(1, 3), ("entropy", "max_logit", "first_token_mass")):
    for layer in range(layers):
        plot.plot(steps, [entry[f"attention/{name}/layer_{layer}"] for entry in history], color=colours.to_rgba(layer))
    plot.set(title=name.replace("_", " "), xlabel="step")
figure.colorbar(colours, ax=figure.axes, label="layer")
figure.savefig(arguments.out)
print(f"{len(steps)} steps of {layers} layers, written to {arguments.out}")
