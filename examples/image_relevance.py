"""Show which patches made ViT choose a class, from gradient x attention (Chefer, Gur and Wolf, 2021)."""

import argparse

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from PIL import Image
from transformers import AutoModelForImageClassification

import hf_attn_scores  # noqa: F401  (registers "flash_scores")

NAME, SIZE, SIDE = "google/vit-base-patch16-224", 224, 14

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", default=get_sample_data("grace_hopper.jpg", asfileobj=False))
parser.add_argument("--out", default="relevance.png")
arguments = parser.parse_args()

image = np.asarray(Image.open(arguments.image).convert("RGB").resize((SIZE, SIZE))) / 255
pixels = torch.tensor(2 * image - 1).float().permute(2, 0, 1)[None]
model = AutoModelForImageClassification.from_pretrained(NAME, attn_implementation="flash_scores")
output = model(pixels, output_attentions=True)
score, label = output.logits[0].max(0)
gradients = torch.autograd.grad(score, output.attentions)

# Relevance is a product over layers of I + mean(positive gradient x attention). Only the class token's row is needed.
row = torch.eye(1, 1 + SIDE * SIDE)
for attention, gradient in zip(output.attentions[::-1], gradients[::-1]):
    row = row + row @ (attention.detach() * gradient)[0].clamp(min=0).mean(0)

heat = row[0, 1:].reshape(SIDE, SIDE)
figure = Figure(figsize=(6, 6))
plot = figure.add_axes((0, 0, 1, 1))
plot.imshow(image)
plot.imshow(heat, extent=(0, SIZE, SIZE, 0), alpha=0.6, cmap="inferno", interpolation="bicubic")
figure.savefig(arguments.out)
print(f"The relevance of each patch to {model.config.id2label[int(label)]!r}, written to {arguments.out}")
