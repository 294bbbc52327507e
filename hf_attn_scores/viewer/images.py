"""Prepares the picture under a vision model's attention, and finds which tokens are its patches."""

from __future__ import annotations

import base64
import io
import math
import os
from typing import Any, NamedTuple

import numpy as np
import torch

from .tokens import is_list

_LONGEST_SIDE, _MOST_OTHER_TOKENS = 672, 8
_PATCH_SIZES = (16, 14, 32, 8)


class Picture(NamedTuple):
    url: str
    rows: int  # of patches, which are the last tokens
    columns: int

    def labels(self, tokens: int) -> list[str]:
        others = tokens - self.rows * self.columns
        first = ["[CLS]", *(f" [REG{number}]" for number in range(1, others))][:others]
        return first + [f"{row},{column}" for row in range(self.rows) for column in range(self.columns)]


def pictures_by_item(image: Any, items: int, keys: int) -> list[Picture | None]:
    if image is None:
        return [None] * items
    images = list(image) if is_list(image) or getattr(image, "ndim", 0) == 4 else [image]
    if len(images) not in (1, items):
        raise ValueError(f"`image` has {len(images)} pictures, and the batch has {items} items.")
    return [*(_picture(_opened(each), keys) for each in images)] * (items // len(images))


def _opened(image: Any) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ImportError('`image` needs Pillow: pip install "hf-attn-scores[plot]".') from None
    if isinstance(image, str | os.PathLike):
        with Image.open(image) as opened:
            return ImageOps.exif_transpose(opened).convert("RGB")
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    if not isinstance(image, torch.Tensor | np.ndarray) or image.ndim not in (2, 3):
        raise TypeError(f"`image` must be a picture, its path, an array or `pixel_values`, not {image!r:.60}.")
    pixels = image.detach().cpu() if isinstance(image, torch.Tensor) else torch.tensor(image.copy(), device="cpu")
    pixels = pixels.movedim(0, 2) if pixels.ndim == 3 and len(pixels) <= 4 else pixels
    if pixels.dtype != torch.uint8:  # normalised in some way
        pixels = pixels.float() - pixels.min()
        pixels = (pixels * (255 / pixels.max().clamp(min=1e-12))).byte()
    return Image.fromarray(pixels.squeeze(-1).numpy()).convert("RGB")


def _picture(image: Any, keys: int) -> Picture:
    width, height = image.size
    grids = [*((height // size, width // size) for size in _PATCH_SIZES), (math.isqrt(keys),) * 2]
    fitting = (each for each in grids if 0 <= keys - math.prod(each) <= _MOST_OTHER_TOKENS and all(each))
    # Patches that tile the picture exactly are no chance fit: 15 x 17 and a class token are as many as 16 x 16.
    tiling = [(height / size, width / size) for size in _PATCH_SIZES]
    grid = max(fitting, key=lambda each: (each in tiling, math.prod(each)), default=None)
    if grid is None:
        raise ValueError(
            f"{keys:,} keys are not the patches of a square or of a {width} x {height} picture, after a few other "
            "tokens. Pass the model's own `pixel_values` as `image`, and a map whose last keys are all its patches."
        )
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(content := io.BytesIO(), "JPEG", quality=88)
    return Picture(f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}", *grid)
