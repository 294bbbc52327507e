"""Whether torch's fused CPU attention would use a processor's matrix units, where our kernel has only vectors."""

from __future__ import annotations

import functools
import platform
import sys

import torch

from .. import torch_compat
from ..spec import Logits
from .cpu import library

# torch packs its operands for the units from 64 queries and keys, where the products repay it. Its blocks of queries
# reach 64 rows from this length.
_LEAST_TOKENS = 192


def runs_on_matrix_units(logits: Logits) -> bool:
    return logits.q.is_cpu and logits.q.dtype in _dtypes() and min(logits.shape[2:]) >= _LEAST_TOKENS


@functools.cache
def _dtypes() -> frozenset[torch.dtype]:
    """Intel's AMX takes half precision, through oneDNN. Apple's units take fp32, through Accelerate."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return frozenset([torch.float32] if "BLAS_INFO=accelerate" in torch.__config__.show() else [])
    # A virtual machine may show the units and yet refuse them.
    if not (torch.backends.mkldnn.is_available() and torch_compat.is_amx_tile_supported() and torch_compat.init_amx()):
        return frozenset()
    dtypes = frozenset([torch.bfloat16, *[torch.float16] * torch_compat.is_amx_fp16_supported()])
    return dtypes - {torch.bfloat16} if _is_our_kernel_on_amx() else dtypes


def _is_our_kernel_on_amx() -> bool:
    try:
        return library.load().instruction_set == "amx"
    except library.UnavailableError:
        return False
