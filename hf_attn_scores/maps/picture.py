"""Draws the small picture that a notebook shows for a bare map."""

from __future__ import annotations

import base64
import html
import math
import struct
import zlib

import torch
from torch import Tensor

from .pooling import pooled, step_for

_BINS, _SIDE = 128, 192
_WHITE, _POSITIVE, _NEGATIVE = (255, 255, 255), (8, 48, 107), (178, 24, 43)


def picture_of(attention: Tensor) -> str | None:
    """HTML for the first matrix of a map."""
    if attention.numel() == 0:
        return None
    count = math.prod(attention.shape[:-2])
    notes = [f"The first of {count:,} matrices."] * (count > 1) + ["hf_attn_scores.show explores it."]
    summary = f"AttentionMap(shape={list(attention.shape)}, dtype={attention.dtype}, device='{attention.device}')"
    return captioned_picture(attention.detach()[(0,) * (attention.dim() - 2)], summary, notes, _SIDE)


def captioned_picture(matrix: Tensor, summary: str, notes: list[str], side: int) -> str:
    """HTML that needs no script. It reads one row for each row of pixels, so it is quick at any length."""
    steps = step_for(matrix.shape[0], _BINS), step_for(matrix.shape[1], _BINS)
    values = pooled(matrix.float(), *steps, is_sampled=True).nan_to_num(0, 0, 0)
    strength = (values.abs() / values.abs().max().clamp(min=1e-30))[..., None] ** 0.4
    white, positive, negative = (torch.tensor(each, device="cpu") for each in (_WHITE, _POSITIVE, _NEGATIVE))
    pixels = (white + strength * (torch.where(values[..., None] < 0, negative, positive) - white)).round().byte()
    caption = " ".join([*notes[:-1], *[f"One row in {steps[0]} is drawn."] * (steps[0] > 1), notes[-1]])
    return (
        f'<img alt="Attention" width="{side}" style="height:{side}px;image-rendering:pixelated;border:1px solid #888"'
        f' src="data:image/png;base64,{base64.b64encode(_png(pixels)).decode()}">'
        f"<div><code>{html.escape(summary)}</code><br><small>{html.escape(caption)}</small></div>"
    )


def _png(pixels: Tensor) -> bytes:
    """Encodes bytes [height, width, 3]. Pillow would do it, but is no dependency of ours."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.tobytes() for line in pixels.numpy()))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")
