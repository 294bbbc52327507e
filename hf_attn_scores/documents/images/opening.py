"""Turns what users call a picture into a PIL image: a file, an array or an image that is turned or transparent."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ..kinds import is_pdf
from ..limits import FILE_PICTURES, FILE_PIXELS, PICTURE_PIXELS

_ORIENTATION = 0x0112
# For each value of that EXIF tag, what takes an upright picture back: whether its axes swap, and which then flip.
_TURNS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF")


def pillow() -> Any:
    """The module `PIL.Image`."""
    try:
        from PIL import Image
    except ImportError:
        raise ImportError('Pictures need Pillow: pip install "hf-attn-scores[documents]".') from None
    return Image


def as_image(image: Any) -> Any:
    """Takes a PIL image as it is, a file as `images_in` does, and an array in any range with its channels anywhere."""
    if isinstance(image, str | os.PathLike):
        with Path(image).open("rb") as file:
            return one_image_in(file, os.fspath(image))
    if isinstance(image, pillow().Image):
        return image
    if not isinstance(image, Tensor | np.ndarray) or image.ndim not in (2, 3):
        raise TypeError(f"A picture must be a PIL image, its path, an array or `pixel_values`, not {image!r:.60}.")
    pixels = image.detach().cpu() if isinstance(image, Tensor) else torch.tensor(image.copy(), device="cpu")
    has_channels_last = pixels.shape[-1] <= 4 and (len(pixels) > 4 or isinstance(image, np.ndarray))
    pixels = pixels.movedim(0, 2) if pixels.ndim == 3 and len(pixels) <= 4 and not has_channels_last else pixels
    if pixels.dtype != torch.uint8:
        is_in_parts = (pixels.is_floating_point() or pixels.dtype == torch.bool) and bool(pixels.max() <= 1)
        least, most = (float(each) for each in pixels.float().aminmax())
        is_normalised = least < 0 or most > 255
        black, white = (least, max(most, least + 1e-12)) if is_normalised else (0, 1 if is_in_parts else 255)
        pixels = ((pixels.float() - black) * (255 / (white - black))).round().byte()
    return pillow().fromarray((pixels.squeeze(2) if pixels.ndim == 3 else pixels).numpy())


def one_image_in(file: IO[bytes], name: str) -> Any:
    if is_pdf(file.read(1024)):
        raise ValueError(f"{name} is a PDF. Pass hf_attn_scores.read_images(path), or one of its pages.")
    file.seek(0)
    try:
        first, *others = images_in(file)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    if others:
        raise ValueError(f"{name} has {1 + len(others)} pages. Pass hf_attn_scores.read_images(path), or one of them.")
    return first


def images_in(file: IO[bytes]) -> list[Any]:
    """Each page of a TIFF, or the one picture of another file, upright. Errors continue the file's name."""
    with _decoding():
        opened = pillow().open(file, formats=_FORMATS)
        count = opened.n_frames if opened.format == "TIFF" else 1
    FILE_PICTURES.check(count)
    pages, pixels = [], 0
    for number in range(count):
        with _decoding():
            opened.seek(number)
        PICTURE_PIXELS.check(opened.width * opened.height)
        FILE_PIXELS.check(pixels := pixels + opened.width * opened.height)
        with _decoding():
            pages.append(_with_square_pixels(on_paper(turned_upright(opened)), opened))
    return pages


def _with_square_pixels(page: Any, opened: Any) -> Any:
    """A fax has about half as many dots to the inch down as across."""
    across, down = map(float, opened.info.get("dpi", (0, 0)))
    is_fax = opened.format == "TIFF" and page.size == opened.size and 1.5 * down < across < 2.5 * down
    return page.resize((page.width, round(page.height * across / down))) if is_fax else page


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow().DecompressionBombWarning)  # our own limit is lower
            yield
    except pillow().DecompressionBombError:
        raise PICTURE_PIXELS.refusal() from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, KeyError) as error:
        is_unknown = isinstance(error, pillow().UnidentifiedImageError)
        cause = "is damaged, or is not a picture of a kind that is read" if is_unknown else f"is damaged ({error})"
        raise ValueError(f"{cause}. Save it again, as PNG, JPEG or TIFF.") from None


def decoded(image: Any) -> Any:
    """A PIL image as a person sees it, and as `images_in` gives it. Its file may not have been read yet."""
    try:
        PICTURE_PIXELS.check(image.width * image.height)
        if 0 in image.size:
            raise ValueError("has no pixels.")
        with _decoding():
            return on_paper(turned_upright(image))
    except ValueError as error:
        raise ValueError(f"{getattr(image, 'filename', '') or 'A picture'} {error}") from None


def turned_upright(image: Any) -> Any:
    """A copy that is turned as its EXIF says."""
    from PIL import ImageOps

    return ImageOps.exif_transpose(image)


def on_paper(image: Any) -> Any:
    """An RGB copy with no metadata, and with white behind what was transparent."""
    if image.mode.startswith(("I", "F")):  # converting would clip it at 255
        values = np.asarray(image, np.float32)
        white = next((each for each in (1, 255, 4095, 65535) if values.max() <= each), values.max())
        image = pillow().fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    paper, coloured = (
        pillow().new("RGB", image.size, "white"),
        image.convert("RGBA" if image.has_transparency_data else "RGB"),
    )
    paper.paste(coloured, mask=coloured if image.has_transparency_data else None)
    return paper


def in_own_pixels(boxes: Tensor, image: Any) -> Tensor:
    """Takes boxes [T, 4] in ``turned_upright(image)`` to the pixels of `image` itself."""
    swaps, *flips = _TURNS.get(image.getexif().get(_ORIENTATION), (0, 0, 0))
    boxes = boxes[:, [1, 0, 3, 2]] if swaps else boxes.clone()
    for axis, side in enumerate(image.size):
        if flips[axis]:
            boxes[:, [axis, axis + 2]] = side - boxes[:, [axis + 2, axis]]
    return boxes


def as_jpeg(image: Any, longest_side: int) -> bytes:
    small = on_paper(image)
    small.thumbnail((longest_side, longest_side))
    small.save(content := io.BytesIO(), "JPEG", quality=82)
    return content.getvalue()
