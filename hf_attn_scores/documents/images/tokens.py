"""Implements `image_tokens`, which joins what a processor did with a picture to what the model did with the result."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.image_utils import load_image

from ...hf.pixel_owners import PIXELS, Owners, merges_images_into_text, owners_of_pixels, refusal
from .opening import as_image, in_own_pixels, turned_upright
from .processing import Coordinates, Size, coordinates_from, processed

_ELEMENTS_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ImageTokens:
    """Says which columns of a model's maps are one picture's tokens, and what part of the picture each one covers.

    Attributes:
        item: The picture's row in the batch.
        positions: [T] ascending columns of the maps. Tokens with none of the picture, such as [CLS], are left out.
        boxes: [T, 4] floats, each ``(left, top, right, bottom)`` in the picture's own pixels. A thumbnail's boxes lie
            over those of the tiles.
        image: The picture, as a PIL image.

    Example:
        >>> from PIL import Image
        >>> from transformers import ViTConfig, ViTImageProcessorPil, ViTModel
        >>> vit, processor = ViTModel(ViTConfig(num_hidden_layers=1)), ViTImageProcessorPil()
        >>> image = Image.new("RGB", (280, 140))
        >>> (found,) = hfa.image_tokens(vit, processor, processor(image, return_tensors="pt"), image)
        >>> int(found.positions[15]), found.boxes[15].round().tolist()
        (16, [20.0, 10.0, 40.0, 20.0])
    """

    item: int
    positions: Tensor
    boxes: Tensor
    image: Any
    _batch: int
    _length: int  # of the input
    _is_in_text: bool  # so a reply may follow

    def __repr__(self) -> str:
        width, height = self.image.size
        return f"ImageTokens(item {self.item}, {len(self.positions):,} tokens of a {width} x {height} picture)"


def image_tokens(
    model: Any, processor: Any, inputs: Mapping[str, Any], images: Any, **options: Any
) -> list[ImageTokens]:
    """Find each image token's column in a model's maps, and its box in your own picture.

    The boxes are measured on this model and processor, through any resizing, cropping, padding, tiles and merging.

    Args:
        model: A Transformers vision model, such as ViT or CLIP, or a vision-language model. For the second kind, the
            columns are those of its language model.
        processor: The processor or image processor that made `inputs`.
        inputs: What it returned, as PyTorch tensors.
        images: The pictures that it was given: one, a list, or a list for each row of the batch. Each is a PIL image,
            a path or an array.
        **options: Any options for pictures that it was called with, such as ``size``.

    Returns:
        An `ImageTokens` for each picture, in order. `show` takes the list as its `image`.

    Raises:
        TypeError: `model`, `processor`, `inputs` or a picture is of the wrong kind.
        ValueError: `inputs` did not come from these pictures and options, a file is damaged, or this model's tokens do
            not each cover one box.

    Example:
        >>> from PIL import Image
        >>> from transformers import ViTConfig, ViTImageProcessorPil, ViTModel
        >>> vit, processor = ViTModel(ViTConfig(num_hidden_layers=1)), ViTImageProcessorPil()
        >>> image = Image.new("RGB", (512, 384))
        >>> hfa.image_tokens(vit, processor, processor(image, return_tensors="pt"), image)
        [ImageTokens(item 0, 196 tokens of a 512 x 384 picture)]
    """
    if not isinstance(inputs, Mapping) or not isinstance(inputs.get(PIXELS), Tensor):
        raise TypeError(f'`inputs` must have a tensor of `{PIXELS}`: pass processor(..., return_tensors="pt").')
    if not hasattr(getattr(processor, "image_processor", processor), "preprocess"):
        raise TypeError(f"`processor` must be the processor that made `inputs`, not {type(processor).__name__}.")
    owners = owners_of_pixels(model, inputs)
    rows = _rows_of(images, owners.batch)
    own = _each(as_image, rows)
    if _make_the_pixels(processor, _each(_as_given, rows), options, inputs[PIXELS]):
        return located(model, processor, owners, own, options)
    # A chat template turns a photograph as its EXIF says, and a call of the processor does not.
    if not _make_the_pixels(processor, turned := _each(turned_upright, own), options, inputs[PIXELS]):
        raise ValueError(
            f"`inputs` has other `{PIXELS}` than this processor makes of `images`. Pass the same pictures in the same "
            "order, in a list for each row if rows have several, and the same options, such as size=..."
        )
    found = zip(located(model, processor, owners, turned, options), itertools.chain.from_iterable(own))
    return [dataclasses.replace(each, boxes=in_own_pixels(each.boxes, image), image=image) for each, image in found]


def _each(change: Callable[[Any], Any], rows: list[list[Any]]) -> list[list[Any]]:
    return [[change(image) for image in row] for row in rows]


def _as_given(image: Any) -> Any:
    """A path has been opened once, so it is a file. Transformers opens it, as it did for the user."""
    return load_image(str(Path(image).resolve())) if isinstance(image, str | os.PathLike) else image


def _rows_of(images: Any, batch: int) -> list[list[Any]]:
    if not isinstance(images, list | tuple):
        images = list(images) if getattr(images, "ndim", 0) == 4 else [images]
    if not images:
        raise ValueError("`images` is empty. Pass the pictures that the processor was given.")
    if all(isinstance(row, list | tuple) for row in images):
        return [list(row) for row in images]
    return [[image] for image in images] if len(images) == batch else [list(images)]


def _make_the_pixels(processor: Any, rows: list[list[Any]], options: Mapping[str, Any], given: Tensor) -> bool:
    """The `given` values may have been rounded to half precision."""
    made = processed(processor, rows, options)[PIXELS]
    return made.shape == given.shape and torch.allclose(made.float().cpu(), given.detach().float().cpu(), 2**-7, 1e-4)


def located(
    model: Any, processor: Any, owners: Owners, rows: Sequence[Sequence[Any]], options: Mapping[str, Any]
) -> list[ImageTokens]:
    """Does the work of `image_tokens`, for PIL images that are known to have made the inputs."""
    images = list(itertools.chain.from_iterable(rows))
    try:
        coordinates = coordinates_from(processor, [[image.size for image in row] for row in rows], options)
    except (TypeError, RuntimeError) as error:
        raise refusal(model, f"its processor cannot leave colours as they are ({error})") from error
    if coordinates is None or len(coordinates.marks) != len(owners.groups[0]):
        raise refusal(model, "its processor does not treat an RGB picture of the same size alike, whatever is in it")
    across, down, numbers = (_Spread(owners, coordinates, channel) for channel in range(3))
    is_seen = (across.count > 0) & (down.count > 0) & (numbers.count > 0)
    found = []
    for number, image in enumerate(images):
        (tokens,) = (is_seen & (numbers.least == number)).nonzero(as_tuple=True)
        items = (tokens // owners.length).unique()
        if len(items) != 1 or bool((numbers.most[tokens] != number).any()):
            raise refusal(model, f"picture {number + 1} is not in tokens of its own, in one row of the batch")
        if (boxes := _boxes(across, down, tokens, image.size)) is None:
            raise refusal(model, "a token is made from parts of it that lie apart")
        positions, length = tokens % owners.length + owners.offset, owners.length + owners.offset
        found.append(
            ImageTokens(int(items), positions, boxes, image, owners.batch, length, merges_images_into_text(model))
        )
    return found


class _Spread:
    """Sums up, for each token, what its elements of one channel tell."""

    def __init__(self, owners: Owners, coordinates: Coordinates, channel: int) -> None:
        zeros = torch.zeros(owners.batch * owners.length + 1, dtype=torch.float64, device="cpu")
        count, total, squares, least, most = (zeros + start for start in (0, 0, 0, torch.inf, -torch.inf))
        for start in range(0, len(coordinates.marks), _ELEMENTS_AT_ONCE):
            chosen, values = coordinates.along(channel, part := slice(start, start + _ELEMENTS_AT_ONCE))
            values = values.double()
            for group in owners.groups:
                places = group[part][chosen].long() + 1  # the first place takes what is in no token
                for sums, weights in ((count, None), (total, values), (squares, values.square())):
                    sums += places.bincount(weights, len(zeros))
                least.scatter_reduce_(0, places, values, "amin")
                most.scatter_reduce_(0, places, values, "amax")
        self.count, self.least, self.most = count[1:], least[1:], most[1:]
        self.middle = (total / count)[1:]
        # Evenly spread values tell their width by their variance, in which the rounding to 8 bits averages out.
        self.width = (12 * ((squares / count)[1:] - self.middle.square()).clamp(min=0)).sqrt()


def _boxes(across: _Spread, down: _Spread, tokens: Tensor, size: Size) -> Tensor | None:
    """None unless each token's values fill their range evenly."""
    edges = []
    for spread, side in zip((across, down), size):
        middle, width = spread.middle[tokens], spread.width[tokens]
        if bool(((spread.most[tokens] - spread.least[tokens] - width).abs() > width / 4 + 1 / side + 0.004).any()):
            return None
        half = (width * side).clamp(min=1) / 2
        edges.append([(middle * side + sign * half).clamp(0, side) for sign in (-1, 1)])
    (left, right), (top, bottom) = edges
    return torch.stack([left, top, right, bottom], 1).float()
