"""Vendors' forward kernels that return the logsumexp: flash-attn, and the ones behind torch's SDPA.

They take plain, causal or windowed attention, and on a CPU padding too. Our own kernels do the backward pass and read
the maps.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend

from .. import torch_compat
from ..spec import Band, Dropout, Logits, Normalizer
from .interface import Forward, band_of, empty_output

CAUSAL = Band(None, 0)


def _declines(logits: Logits, value_size: int) -> str | None:
    mask, (_, _, queries, keys) = logits.mask, logits.shape
    if any(part is not None for part in (logits.bias, mask.allowed, mask.rule)):
        return "it takes no mask or bias."
    if mask.key_valid is not None and not logits.q.is_cpu:
        return "it takes no padding."
    if logits.edits is not None:
        return "it takes no edits."
    if mask.start is not None and (mask.band is None or queries > keys):
        return "it takes only causal and sliding-window masks under which every query sees a key."
    if value_size != logits.q.shape[3] or value_size % 8 or not 0 < value_size <= 256:
        return "it takes equal key and value sizes that are a multiple of 8, up to 256."
    return None if logits.scale > 0 else "it takes only a positive scale."


def with_sinks(backend: str, logits: Logits, out: Tensor, lse: Tensor, sinks: Tensor | None) -> Forward:
    """Adds sinks to a vendor's results: ``L' = logaddexp(L, sink)`` and ``out' = out * exp(L - L')``."""
    lse = lse.reshape(*logits.shape[:3], 1).contiguous()
    result = empty_output(logits.q, out.shape[3], out.dtype)
    if sinks is not None:
        share = torch.sigmoid(lse - sinks.clamp(min=torch.finfo(lse.dtype).min))  # both may be -inf
        out, lse = torch.mul(out, share, out=result), torch.logaddexp(lse, sinks)
    elif out.stride() != result.stride():  # a compiled graph relies on the layout
        out = result.copy_(out)
    return Forward(out, Normalizer(lse, torch.zeros_like(lse)), None, backend)


def _adjacent(*tensors: Tensor) -> list[Tensor]:
    return [each.detach() if each.stride(3) == 1 else each.detach().contiguous() for each in tensors]


class TorchBackend:
    name = "torch"
    is_faster_than_sdpa = False

    def declines(self, logits: Logits, value_size: int) -> str | None:
        q = logits.q
        if not (q.is_cpu or q.is_cuda) or q.dtype == torch.float64 or (q.is_cuda and q.dtype == torch.float32):
            return f"it has no fused kernel for {q.dtype} on {q.device.type}."
        if reason := _declines(logits, value_size):
            return reason
        if logits.softcap is not None or band_of(logits) not in (Band(None, None), CAUSAL):
            return "it takes no softcap or window."
        if q.is_cpu:
            return "on a CPU it is causal only with as many queries as keys." if _follows_a_cache(logits) else None
        return "SDPA could use neither its flash nor its cuDNN kernel here." if _cuda_kernel(logits) is None else None

    def forward(
        self, logits: Logits, v: Tensor, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
    ) -> Forward:
        q, k, v = _adjacent(logits.q, logits.k, v)
        options: dict[str, Any] = {"is_causal": band_of(logits) == CAUSAL, "scale": logits.scale}
        if logits.mask.key_valid is not None:
            results = _padded_on_cpu(q, k, v, logits.mask.key_valid, **options)
        elif q.is_cpu:
            results = torch_compat.flash_attention_for_cpu(q, k, v, **options)
        elif _cuda_kernel(logits) == SDPBackend.CUDNN_ATTENTION:
            results = torch_compat.cudnn_attention(q, k, v, None, True, **options)
        else:
            results = torch_compat.flash_attention(q, k, v, **options)
        return with_sinks(self.name, logits, results[0], results[1], sinks)


def _padded_on_cpu(
    q: Tensor, k: Tensor, v: Tensor, key_valid: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Gives torch's kernel the padding as a bias for each key, which takes linear memory."""
    is_padding = ~key_valid.expand(-1, 1, 1, k.shape[2])
    k, v = (each.masked_fill(is_padding.mT, 0) for each in (k, v))  # padding may hold NaN
    bias = q.new_zeros(is_padding.shape).masked_fill_(is_padding, -torch.inf)
    out, lse = torch_compat.flash_attention_for_cpu(q, k, v, is_causal=is_causal, attn_mask=bias, scale=scale)
    is_blind = is_padding.cummin(3).values if is_causal else is_padding.all(3, keepdim=True)
    return out, lse.masked_fill_(is_blind[:, 0], -torch.inf)  # torch gives such a row 0


def _follows_a_cache(logits: Logits) -> bool:
    return band_of(logits) == CAUSAL and logits.shape[2] != logits.shape[3]


def _cuda_kernel(logits: Logits) -> SDPBackend | None:
    q, k = _adjacent(logits.q, logits.k)
    is_causal = band_of(logits) == CAUSAL and not _follows_a_cache(logits)
    call = SDPAParams(q, k, k, None, 0.0, is_causal, True)
    can_use_flash = torch.backends.cuda.can_use_flash_attention(call)
    if _follows_a_cache(logits):  # only the flash kernel puts the last query on the last key
        return SDPBackend.FLASH_ATTENTION if can_use_flash else None
    if not (can_use_flash or torch.backends.cuda.can_use_cudnn_attention(call)):
        return None  # with the user's other kernels turned off, asking SDPA for its choice would raise
    choice = SDPBackend(torch_compat.fused_sdp_choice(q, k, k, is_causal=is_causal, enable_gqa=True))
    return choice if choice in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION) else None


class FlashAttnBackend:
    name = "flash_attn"

    @functools.cached_property
    def _installed(self) -> tuple[str | None, int, Any]:
        """(why no flash-attn is usable or None, the newest usable generation, its attention function)."""
        reasons = []
        for generation, module, option in (
            (4, "flash_attn.cute", "return_lse"),
            (2, "flash_attn", "return_attn_probs"),
        ):
            try:
                function = importlib.import_module(module).flash_attn_func
            except Exception as error:  # its compiler and its binaries raise all kinds
                reasons.append(str(error))
                continue
            if option in inspect.signature(function).parameters:  # 2.8.3 has a preview of `cute` that lacks it
                return None, generation, function
            reasons.append(f"{module} gives no logsumexp")
        return f"no usable flash-attn imports ({'; '.join(dict.fromkeys(reasons))}).", 0, None

    @property
    def is_faster_than_sdpa(self) -> bool:
        """torch has the second generation built in, and takes cuDNN where that is faster."""
        return self._installed[1] == 4

    def declines(self, logits: Logits, value_size: int) -> str | None:
        if not logits.q.is_cuda or logits.q.dtype not in (torch.float16, torch.bfloat16):
            return f"it takes half precision on CUDA, not {logits.q.dtype} on {logits.q.device.type}."
        return self._installed[0] or _declines(logits, value_size)

    def forward(
        self, logits: Logits, v: Tensor, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
    ) -> Forward:
        _, generation, function = self._installed
        inputs = (each.transpose(1, 2) for each in _adjacent(logits.q, logits.k, v))
        band = band_of(logits) or Band(None, None)
        options: dict[str, Any] = {
            "softmax_scale": logits.scale,
            "causal": band.ahead == 0,
            "softcap": logits.softcap or 0.0,
        }
        if generation == 2:
            window = tuple(-1 if reach is None else reach for reach in band)
            out, lse, _ = function(*inputs, **options, window_size=window, return_attn_probs=True)
        else:
            if sinks is not None and sinks.shape == (1, logits.shape[1], 1, 1):  # its logsumexp then includes them
                options["learnable_sink"], sinks = sinks.detach().flatten(), None
            reaches = (None, None) if band == CAUSAL else tuple(band)
            out, lse = function(*inputs, **options, window_size=reaches, return_lse=True)
        return with_sinks(self.name, logits, out.transpose(1, 2), lse, sinks)
