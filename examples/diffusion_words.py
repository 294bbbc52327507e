"""Show which words of its prompt the pixels of a Stable Diffusion picture attend to, as in DAAM (Tang et al., 2023)."""

import argparse
import math

import torch
import torch.nn.functional as F
from diffusers import StableDiffusionPipeline
from matplotlib.figure import Figure
from torch import Tensor

import hf_attn_scores as hfa

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="a red fox in the snow")
parser.add_argument("--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="words.png")
arguments = parser.parse_args()

pipeline = StableDiffusionPipeline.from_pretrained(arguments.model)
words = pipeline.tokenizer.tokenize(arguments.prompt)[: pipeline.tokenizer.model_max_length - 2]


def picture_of_each_word(attention: Tensor) -> Tensor:
    """[2, heads, pixels, tokens] -> [words, 32, 32]. Item 0 has the empty prompt, and token 0 starts the text."""
    weights, side = attention[-1, :, :, 1 : 1 + len(words)].mean(0), math.isqrt(attention.shape[2])
    return F.interpolate(weights.dense().T.reshape(1, -1, side, side), (32, 32), mode="bilinear")[0]


to_the_text = [path for path, _ in pipeline.unet.named_modules() if path.endswith("attn2")]
with hfa.record(pipeline.unet, picture_of_each_word, to_the_text) as results:
    (image,) = pipeline(arguments.prompt, num_inference_steps=arguments.steps).images

heat = torch.stack([picture for steps in results.values() for picture in steps]).mean(0)
figure = Figure(figsize=(2.5 * len(words), 2.8), layout="constrained")
for plot, word, own in zip(figure.subplots(1, len(words), squeeze=False)[0], words, heat):
    plot.imshow(image, extent=(0, 1, 0, 1))
    plot.imshow(own, extent=(0, 1, 0, 1), alpha=0.6, cmap="inferno", interpolation="bicubic")
    plot.set_title(word.removesuffix("</w>"), parse_math=False)
    plot.set_axis_off()
figure.savefig(arguments.out)
print(f"{len(words)} words in {len(results)} layers, written to {arguments.out}")
