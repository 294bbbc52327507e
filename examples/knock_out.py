"""Find the layers in which GPT-2's last token reads a fact's subject, by hiding it (Geva et al., 2023)."""

import argparse

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa

NAME, WINDOW = "openai-community/gpt2", 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--prompt", default="The Eiffel Tower is located in the city of")
parser.add_argument("--subject", default="Eiffel Tower")
parser.add_argument("--out", default="knock_out.png")
arguments = parser.parse_args()
if (start := arguments.prompt.find(arguments.subject)) < 0:
    parser.error("the subject must be part of the prompt")

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="flash_scores")
tokenizer = AutoTokenizer.from_pretrained(NAME)
encoded = tokenizer(arguments.prompt, return_tensors="pt", return_offsets_mapping=True)
starts, ends = encoded.offset_mapping[0].T
is_subject = (ends > start) & (starts < start + len(arguments.subject))
is_other = ~is_subject
is_other[[0, -1]] = False  # the first token is where idle heads rest, and the last is the one that looks
before, answer = model(encoded.input_ids).logits[0, -1].softmax(-1).max(0)


def share_left(keys: torch.Tensor, middle: int) -> float:
    layers = [layer for layer in range(model.config.n_layer) if abs(layer - middle) <= WINDOW // 2]
    with hfa.edit(model, keys=keys, queries=[-1], layers=layers):
        return float(model(encoded.input_ids).logits[0, -1].softmax(-1)[answer] / before)


hidden = {"the subject": is_subject, "the other words": is_other}
curves = {name: [share_left(keys, layer) for layer in range(model.config.n_layer)] for name, keys in hidden.items()}
figure = Figure(figsize=(7, 4), layout="constrained")
plot = figure.add_subplot(xlabel=f"the middle of {WINDOW} layers", ylabel="probability / that with nothing hidden")
for name, curve in curves.items():
    plot.plot(curve, marker="o", label=f"hiding {name}")
plot.set_title(f"{arguments.prompt} [{tokenizer.decode(answer).strip()}]", parse_math=False)
plot.legend()
figure.savefig(arguments.out)
layer = int(torch.tensor(curves["the subject"]).argmin())
print(f"{tokenizer.decode(answer)!r} needs the subject most around layer {layer}. Written to {arguments.out}")
