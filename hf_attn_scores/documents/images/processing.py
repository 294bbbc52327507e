"""Calls an image processor, and measures where in a picture each value that it returns came from.

A processor resizes, crops, pads and tiles by the picture's size alone. So it is given pictures of the same size whose
colours spell their own coordinates, and the colours that come out say what it did.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...hf.pixel_owners import PIXELS
from .opening import pillow

Size = tuple[int, int]  # width and height
_CHANNEL_MARKS = (41, 151, 223)  # a flat colour, which tells the channels apart from each other and from padding
_TURN = 1.8 * math.pi  # a side is not quite a whole turn, so that its ends stay apart
_RADIUS = 127.5


class Coordinates(NamedTuple):
    """Holds, for each element of `pixel_values`, its colour in each of the pictures that were tried. All are flat."""

    marks: Tensor
    cosines: Tensor
    sines: Tensor

    def along(self, channel: int, part: slice) -> tuple[Tensor, Tensor]:
        """Which elements of `part` are of a channel, and what they tell.

        Channels 0 and 1 tell the place across and down, from 0 to 1. Channel 2 tells the picture's number.
        """
        (chosen,) = (self.marks[part] == _CHANNEL_MARKS[channel]).nonzero(as_tuple=True)
        cosines, sines = self.cosines[part][chosen].float(), self.sines[part][chosen].float()
        if channel == 2:
            return chosen, cosines + 256 * sines
        return chosen, torch.atan2(sines - _RADIUS, cosines - _RADIUS) / _TURN + 0.5


def placeholder_of(processor: Any) -> str | None:
    """What stands for a picture in a processor's text, if anything does."""
    token = getattr(processor, "image_token", None)
    return token and str(token)


def processed(processor: Any, rows: Sequence[Sequence[Any]], options: Mapping[str, Any]) -> Any:
    """What a processor makes of a batch that has these pictures in each row."""
    if (placeholder := placeholder_of(processor)) is None:
        return processor(images=[image for row in rows for image in row], **{**options, "return_tensors": "pt"})
    texts, fixed = [placeholder * len(row) for row in rows], {"return_tensors": "pt", "padding": len(rows) > 1}
    return processor(images=[list(row) for row in rows], text=texts, **{**options, **fixed})


def coordinates_from(processor: Any, rows: Sequence[Sequence[Size]], options: Mapping[str, Any]) -> Coordinates | None:
    """None if what the processor does depends on more than the sizes."""

    def colours(draw: Callable[[int, Size], Any]) -> Tensor:
        numbers = iter(range(sum(map(len, rows))))
        probes = [[draw(next(numbers), size) for size in row] for row in rows]
        values = processed(processor, probes, {**options, "do_rescale": False, "do_normalize": False})[PIXELS].flatten()
        return (values.round() if values.is_floating_point() else values).to("cpu", torch.uint8)

    found = Coordinates(
        colours(lambda _, size: pillow().new("RGB", size, _CHANNEL_MARKS)),
        colours(lambda number, size: _waves(np.cos, size, number % 256)),
        colours(lambda number, size: _waves(np.sin, size, number // 256)),
    )
    spotted = colours(lambda _, size: _spot_on_paper(size))
    if len({len(each) for each in (*found, spotted)}) > 1:
        return None
    is_dark = spotted < 64
    _, across = Coordinates(*(each[is_dark] for each in found)).along(0, slice(None))
    return found if bool(((across - 0.5).abs() < 0.3).all()) else None


def _spot_on_paper(size: Size) -> Any:
    """A processor that trims margins would move the spot from the middle."""
    image, (width, height) = pillow().new("RGB", size, "white"), size
    if min(size) >= 16:
        image.paste("black", (width * 3 // 8, height * 3 // 8, width * 5 // 8, height * 5 // 8))
    return image


def _waves(wave: Callable[[np.ndarray], np.ndarray], size: Size, blue: int) -> Any:
    """A picture whose red changes across it and whose green changes down it. Blurring keeps a wave's angle."""
    across, down = (np.rint(_RADIUS * (1 + wave(_TURN * ((np.arange(n) + 0.5) / n - 0.5)))) for n in size)
    pixels = np.full((size[1], size[0], 3), blue, np.uint8)
    pixels[..., 0], pixels[..., 1] = across, down[:, None]
    return pillow().fromarray(pixels)
