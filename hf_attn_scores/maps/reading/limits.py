"""The guard against dense results that cannot fit."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from ...errors import warn
from ...settings import size_setting

QUIET_BYTES = 64 << 20
_LARGEST_PLAIN_RESULT = 1 << 24  # cells
SETTING = "HF_ATTN_SCORES_DENSE_LIMIT"
_ADVICE = "Slice it first (a[0, head, -64:]) or shrink it (hf_attn_scores.pool(a, (512, 512)))."
_CGROUP_FILES = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def format_bytes(count: float) -> str:
    power = min(4, int(math.log(max(count, 1), 1024)))
    value = count / 1024**power
    return f"{value:.{1 if power and value < 100 else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _free_in_container() -> float:
    root = Path("/sys/fs/cgroup")
    for limit_file, usage_file in _CGROUP_FILES:
        try:
            limit, used = int((root / limit_file).read_text()), int((root / usage_file).read_text())
            # Usage counts the page cache, which the kernel gives back on demand.
            cache = re.findall(
                r"^(?:in)?active_file (\d+)", (root / limit_file).with_name("memory.stat").read_text(), re.M
            )
        except (OSError, ValueError):  # no such hierarchy, or a limit of "max"
            continue
        return limit - used + sum(map(int, cache))
    return math.inf


def _free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil  # here, so that the GPU check runs in a tree that was never installed

    return min(psutil.virtual_memory().available, _free_in_container())


def is_small(shape: Sequence[int]) -> bool:
    """Whether a result of this shape is so small that it may as well be a plain tensor."""
    return math.prod(shape) <= _LARGEST_PLAIN_RESULT


def limit_for(size: int, device: torch.device) -> float:
    """The most bytes that a dense result may take. Free memory is not looked up for a small `size`."""
    if (limit := size_setting(SETTING)) is not None:
        return limit
    return QUIET_BYTES if size <= QUIET_BYTES else _free_memory(device) / 2


def check_fits(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, cause: str | None = None, extra_bytes: int = 0
) -> None:
    """Raises if a dense tensor is over the limit. A large one warns if `cause`, not the user, asked for it."""
    size = math.prod(shape) * dtype.itemsize + extra_bytes
    limit = limit_for(size, device)
    if size <= min(QUIET_BYTES, limit):
        return
    what = f"{format_bytes(size)} ({list(shape)} {str(dtype).removeprefix('torch.')})"
    if size > limit:
        because = f"`{cause}` needs dense values. " if cause else ""
        raise MemoryError(
            f"{because}Making this attention map dense needs {what}; the limit is {format_bytes(limit)}.\n"
            f"{_ADVICE} {SETTING} sets the limit."
        )
    if cause:
        warn(f"`{cause}` makes this attention map dense, which takes {what}. {_ADVICE} If you mean it, call a.dense().")
