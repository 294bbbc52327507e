"""Lay the attention of DINOv2's class token over an image."""

import argparse

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from PIL import Image
from transformers import AutoModel

import hf_attn_scores as hfa

SIZE = 672

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", default=get_sample_data("grace_hopper.jpg", asfileobj=False))
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--out", default="overlay.png")
arguments = parser.parse_args()

image = np.asarray(Image.open(arguments.image).convert("RGB").resize((SIZE, SIZE))) / 255
pixels = torch.tensor((image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(2, 0, 1)[None]
model = AutoModel.from_pretrained(arguments.model, attn_implementation="flash_scores")
side = SIZE // model.config.patch_size
# The patches come last, after the class token and any register tokens.
with hfa.record(model, lambda a: a[0, :, 0, -side * side :].mean(0), layers=-1) as results, torch.no_grad():
    model(pixels)

heat = results[-1][0].reshape(side, side)
figure = Figure(figsize=(6, 6))
plot = figure.add_axes((0, 0, 1, 1))
plot.imshow(image)
plot.imshow(
    heat, extent=(0, SIZE, SIZE, 0), alpha=0.6, cmap="inferno", vmax=heat.quantile(0.99), interpolation="bicubic"
)
figure.savefig(arguments.out)
print(f"{heat.numel():,} patches, written to {arguments.out}")
