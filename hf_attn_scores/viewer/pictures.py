"""Prepares the pictures of a page, each with the boxes of the keys that lie on it."""

from __future__ import annotations

import base64
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..documents.images.opening import as_image, as_jpeg
from ..documents.images.tokens import ImageTokens
from ..maps.expression.origins import UNKNOWN, Origin
from .tokens import Axis, is_list

LONGEST_SIDE = 1280
_MOST_OTHER_TOKENS, _USUAL_OTHER_TOKENS = 8, (0, 1, 2, 5)  # none, a class token, DeiT's two, and four registers more
_PATCH_SIZES, _USUAL_PATCH_SIZES = (*range(2, 17), 32), (8, 14, 16, 32)
_WAY_OUT = "Pass image=hf_attn_scores.image_tokens(model, processor, inputs, images)."


class Picture(NamedTuple):
    """Holds one picture of a page. Explorers and traces pickle this class."""

    url: str
    size: tuple[float, float]  # in the unit of `boxes`
    positions: np.ndarray  # of the keys that lie on it
    boxes: np.ndarray  # [keys, 4]
    name: str = ""
    is_printed: bool = False  # its keys are words of the text, and not its own patches
    is_alone: bool = False  # it is all that the model read

    def labels(self) -> dict[int, str]:
        """The row and column of each patch, among those of its size."""
        corners, sides = self.boxes[:, :2] - self.boxes[:, :2].min(0), self.boxes[:, 2:] - self.boxes[:, :2]
        alike = np.abs(np.log(sides[:, None, :] / sides[None, :: max(1, len(sides) // 64)])).max(2) < 0.2
        typical = alike @ sides[:: max(1, len(sides) // 64)] / alike.sum(1, keepdims=True).clip(min=1)
        places = np.rint(corners / np.where(typical > 0, typical, sides)).astype(int).tolist()
        return {position: f"{row},{column}" for position, (column, row) in zip(self.positions.tolist(), places)}

    def parts(self, boxes: Any) -> list[Any]:
        """A box, or several, in parts of the picture's sides."""
        return (np.asarray(boxes) / np.tile(self.size, 2)).round(5).tolist()

    def packed(self, keys: Axis) -> dict[str, Any]:
        own = dict(zip(self.positions.tolist(), self.parts(self.boxes)))
        shown = {place: own[position] for place, position in enumerate(keys.positions.tolist()) if position in own}
        figures = {"size": self.size, "keys": [*shown], "boxes": [*shown.values()]}
        return {"url": self.url, "name": self.name, "printed": self.is_printed, "alone": self.is_alone, **figures}


def url_of(image: Any) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(as_jpeg(image, LONGEST_SIDE)).decode()}"


def grid_of(url: str, size: tuple[int, int], rows: int, columns: int, side: int, length: int) -> Picture:
    """A picture whose square patches are the last keys of `length`."""
    corners = side * np.stack(np.divmod(np.arange(rows * columns), columns)[::-1], 1)
    positions, boxes = np.arange(length - rows * columns, length), np.hstack([corners, corners + side])
    return Picture(url, size, positions, boxes, is_alone=True)


def labelled(axis: Axis, pictures: Sequence[Picture]) -> Axis:
    """Names each patch by its place, where a tokenizer gives all of them one name."""
    labels = {key: label for each in pictures if not each.is_printed for key, label in each.labels().items()}
    tokens = axis.tokens and [labels.get(key, token) for key, token in zip(axis.positions.tolist(), axis.tokens)]
    return Axis(axis.positions, tokens)


def check_tokens(pictures: Sequence[Picture], tokens: Sequence[Any]) -> None:
    """A prompt has one placeholder for all of its pictures' tokens, so `tokens` of the whole input can tell another."""
    names = {str(tokens[at]) for each in pictures if not each.is_alone for at in each.positions.tolist()}
    if len(names) > 1:
        raise ValueError(f"`image` is of another input: it lies on tokens such as {sorted(names)[:3]}. {_WAY_OUT}")


def names_of_a_tower_s_tokens(picture: Picture, length: int) -> list[str]:
    first, labels = int(picture.positions[0]), picture.labels()
    others = ["[CLS]", *(f" [REG{number}]" for number in range(1, first))][:first]
    others = others if first <= _MOST_OTHER_TOKENS else [" [OTHER]"] * first  # as the padding above a picture is
    return others + [labels.get(position, " [OTHER]") for position in range(first, length)]


class Keys(NamedTuple):
    """Says what is known of one item's keys."""

    item: int | None  # its row in the model's batch
    length: int  # of their whole sequence
    record: Origin | None
    is_causal: bool


def pictures_by_item(image: Any, keys: Sequence[Keys]) -> list[tuple[Picture, ...]]:
    if any(each.record is not None and UNKNOWN in each.record.columns for each in keys):
        raise ValueError("This map does not know which token each key is, so `image` cannot be laid under it.")
    images = list(image) if is_list(image) or getattr(image, "ndim", 0) == 4 else [image]
    if images and all(isinstance(each, ImageTokens) for each in images):
        return [_measured(images, item, own) for item, own in zip(_items_of(images, keys), keys)]
    if len(images) not in (1, len(keys)):
        raise ValueError(f"`image` has {len(images)} pictures, and the batch has {len(keys)} items. {_WAY_OUT}")
    return [(_as_seen(each, own),) for each, own in zip(itertools.cycle(images), keys)]


def _items_of(found: list[ImageTokens], keys: Sequence[Keys]) -> list[int]:
    batch, given, known = found[0]._batch, {each.item for each in found}, [each.item for each in keys]
    if others := {each.record.batch for each in keys if each.record} - {batch, None}:
        raise ValueError(
            f"`image` is of a batch of {batch}, and the maps of a batch of {others.pop()}. For several sequences from "
            "each prompt, call image_tokens on inputs that repeat the prompts in the same way."
        )
    if None not in known:
        items = [item or 0 for item in known]
    elif all(each.record is None for each in keys) and (len(keys) == batch or len(keys) == len(given) == 1):
        items = list(range(batch) if len(keys) == batch else given)
    else:
        raise ValueError("These maps do not tell which rows of the batch they are. Show one, with its own `image`.")
    if max(items) >= batch or not given & set(items):
        raise ValueError(f"`image` is of rows {sorted(given)} of a batch of {batch}, and the maps of rows {items}.")
    return items


def _measured(found: list[ImageTokens], item: int, keys: Keys) -> tuple[Picture, ...]:
    own, layers = [each for each in found if each.item == item], keys.record.layers if keys.record else ()
    if found[0]._is_in_text:
        fits = keys.length >= found[0]._length and all(each is None or each.number is not None for each in layers)
    else:
        fits = keys.length == found[0]._length
    if not fits:
        stack = "language model" if found[0]._is_in_text else "vision model"
        raise ValueError(
            f"`image` is for the {stack}'s maps of an input of {found[0]._length:,} tokens. These have {keys.length:,} "
            "keys, and are of another input or tower, or are a slice of a plain tensor."
        )
    names = [f"Picture {number}" * (len(own) > 1) for number in range(1, len(own) + 1)]
    return tuple(
        Picture(
            url_of(each.image),
            each.image.size,
            each.positions.numpy(),
            each.boxes.numpy(),
            name,
            is_alone=not each._is_in_text,
        )
        for each, name in zip(own, names)
    )


def _as_seen(given: Any, keys: Keys) -> Picture:
    """Takes a bare picture as the model's very input, if one size of patch makes it as many tokens as the keys."""
    if getattr(given, "ndim", 0) > 3:
        raise ValueError(f"These `pixel_values` are tiles, which do not tell where they lie. {_WAY_OUT}")
    image = as_image(given)
    width, height = image.size
    is_input = given.is_floating_point() if isinstance(given, Tensor) else getattr(given, "dtype", "") == np.float32
    sides = [x for x in _PATCH_SIZES if width % x == height % x == 0]
    # A convolution drops what is left over, but only `pixel_values` are sure not to have been resized.
    for candidates in (sides, _USUAL_PATCH_SIZES if is_input else ()):
        others = {side: keys.length - (width // side) * (height // side) for side in candidates}
        if fitting := [side for side in others if 0 <= others[side] <= min(_MOST_OTHER_TOKENS, keys.length - 1)]:
            break
    beside_a_square = keys.length - math.isqrt(keys.length) ** 2
    may_be_resized = not is_input and width != height and beside_a_square in _USUAL_OTHER_TOKENS
    if len(fitting) != 1 or keys.is_causal or (may_be_resized and beside_a_square <= others[fitting[0]]):
        raise ValueError(
            f"{keys.length:,} keys do not tell which pixels of a {width} x {height} picture each token covers: a "
            f"processor may have resized, cropped or tiled it. {_WAY_OUT} A vision model's `pixel_values` do too."
        )
    return grid_of(url_of(image), image.size, height // fitting[0], width // fitting[0], fitting[0], keys.length)
