"""Takes the pictures that a user gives `trace`, among the documents or in a message."""

from __future__ import annotations

import base64
import dataclasses
import io
import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from ...documents.document import Box
from ...documents.images.opening import as_image, decoded, in_own_pixels, one_image_in
from ...documents.images.pages import Pages
from ...engines.interface import is_instance

DocumentName = int | str | None
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]{256,}")  # too long a name for a file with no dot in it


@dataclasses.dataclass(frozen=True, eq=False)
class ImagePart:
    """Holds one picture of a chat."""

    name: DocumentName
    given: Any
    image: Any  # as the model is shown it: upright, and in RGB
    page: int | None = None
    points: tuple[float, float] | None = None  # the size of a PDF's page
    place: str | None = None  # which of a message's pictures it is

    @property
    def unread(self) -> list[str]:
        """PIL shows one page of a TIFF at a time."""
        has_pages = self.given.format == "TIFF" and self.given.is_animated
        return ["Not read: all pages of a TIFF but one. `read_images` gives them all."] * has_pages

    def own_box(self, box: Box) -> Box:
        """Takes a box in `image` to the pixels that were given, or to a PDF's points."""
        corners = in_own_pixels(torch.tensor([box], dtype=torch.float64, device="cpu"), self.given)[0].tolist()
        scales = [own / pixels for own, pixels in zip(self.points or self.given.size, self.given.size)] * 2
        left, top, right, bottom = (round(corner * scale, 1) for corner, scale in zip(corners, scales))
        return left, top, right, bottom


def is_image(value: Any) -> bool:
    return isinstance(value, Pages) or is_instance(value, "PIL.Image", "Image")


def parts_of(name: DocumentName, value: Any) -> list[ImagePart]:
    """One for a PIL image, or one for each of a file's `Pages`."""
    if not isinstance(value, Pages):
        return [ImagePart(name, value, decoded(value))]
    if not value:
        raise ValueError("This slice of a file's pages is empty, so there is nothing to trace to.")
    pages = itertools.zip_longest(value, value.numbers, value.points)
    return [ImagePart(name, image, decoded(image), number, points) for image, number, points in pages]


def image_in(part: Mapping[str, Any]) -> Any:
    """The picture in one part of a message, in Transformers' form or OpenAI's."""
    value = next((part[key] for key in ("image", "path", "url", "image_url", "base64") if key in part), None)
    value = value.get("url") if isinstance(value, Mapping) else value
    if value is None:
        raise ValueError('A picture in `messages` must be in its part: {"type": "image", "image": picture}.')
    if isinstance(value, str) and (value.startswith("data:") or "base64" in part or _BASE64.fullmatch(value)):
        try:
            content = base64.b64decode(value.rpartition(",")[2])
        except ValueError as error:
            raise ValueError(f"A picture in `messages` is cut off or is not in base64 ({error}).") from None
        return one_image_in(io.BytesIO(content), "A picture in `messages`")
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        raise ValueError(f"`trace` fetches nothing. Pass transformers.image_utils.load_image({value[:80]!r}) for it.")
    if isinstance(value, str | os.PathLike):
        return as_image(os.fspath(value).removeprefix("file://"))
    return value if is_image(value) else as_image(value)
