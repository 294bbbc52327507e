"""Lay a timm ViT's attention rollout over an image. timm calls SDPA, so it has no weights of its own to show."""

import argparse

import timm
import torch
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from PIL import Image

import hf_attn_scores as hfa

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", default=get_sample_data("grace_hopper.jpg", asfileobj=False))
parser.add_argument("--model", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
parser.add_argument("--out", default="rollout.png")
arguments = parser.parse_args()

model = timm.create_model(arguments.model, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
pixels = transform(Image.open(arguments.image).convert("RGB"))
with hfa.record(model) as maps, torch.no_grad():
    model(pixels[None])

attentions = [maps[layer][0] for layer in range(len(model.blocks))]
heat = hfa.rollout(attentions, query=0)[0, model.num_prefix_tokens :].view(model.patch_embed.grid_size)
figure = Figure(figsize=(6, 6))
plot = figure.add_axes((0, 0, 1, 1))
plot.imshow(((pixels - pixels.min()) / (pixels.max() - pixels.min())).permute(1, 2, 0), extent=(0, 1, 0, 1))
plot.imshow(heat, extent=(0, 1, 0, 1), alpha=0.6, cmap="inferno", interpolation="bicubic")
figure.savefig(arguments.out)
print(f"{len(attentions)} layers of {heat.numel()} patches, written to {arguments.out}")
