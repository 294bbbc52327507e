"""The `keys`, `queries` and `bias` of an edit. Each gives its values for any stretch of a sequence."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, float64

from ...engines.selection import refuse_flags
from ...spec import describe
from ...torch_compat import version_of

_FORMS = "None, a slice, a list of positions, or booleans [N] or [B, N]"


class Stretch(NamedTuple):
    """The queries or the keys of one call, as positions in the whole sequence."""

    first: int
    size: int
    prompt_length: int  # where negative positions count back from
    tokens: int  # how many have a position. The rest are compressed keys, or unused slots


class Positions:
    """Some positions of a sequence, as a user named them."""

    def __init__(self, name: str, given: Any) -> None:
        self.name, self.is_all = name, given is None
        self._chosen = _checked_slice(name, given) if isinstance(given, slice | None) else _as_tensor(name, given)

    @property
    def counts_back(self) -> bool:
        """Whether a position is negative."""
        chosen = self._chosen
        return min(chosen.start, chosen.stop) < 0 if isinstance(chosen, slice) else bool((chosen < 0).any())

    def within(self, stretch: Stretch) -> Tensor:
        """Whether each position of the stretch is chosen: [B or 1, count], on the CPU."""
        chosen, (first, count, prompt_length, tokens) = self._chosen, stretch
        if isinstance(chosen, Tensor) and chosen.dtype == torch.bool:
            return _part_of(chosen, stretch)
        flags = np.zeros((1, count), dtype=bool)
        if isinstance(chosen, slice):
            start, stop = (max(0, each + prompt_length) if each < 0 else each for each in (chosen.start, chosen.stop))
            start += max(0, -((start - first) // chosen.step)) * chosen.step
            flags[:, start - first : max(0, stop - first) : chosen.step] = True
        else:
            listed = chosen.numpy()
            if len(listed) and listed.min() < -prompt_length:
                raise ValueError(f"`{self.name}` has position {listed.min()}, but the input has only {prompt_length}.")
            places = np.where(listed < 0, listed + prompt_length, listed) - first
            flags[:, places[(places >= 0) & (places < count)]] = True
        flags[:, tokens:] = False
        return torch.from_numpy(flags)


class Bias:
    """What an edit adds for each key. A tensor is read anew in each call, since it may be learning."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, np.ndarray | list | tuple):
            given = torch.tensor(given, device="cpu")
        if isinstance(given, bool) or not isinstance(given, Tensor | numbers.Real):
            raise TypeError(f"`bias` must be a number, or a tensor [N] or [B, N], not {given!r:.60}.")
        self.is_constant = not isinstance(given, Tensor)
        self._values = given if isinstance(given, Tensor) else torch.tensor(float(given), dtype=float64, device="cpu")
        if self._values.dim() > 2 or self._values.dtype == torch.bool or self._values.is_complex():
            raise ValueError(
                f"`bias` must be a number, or a number for each key, [N] or [B, N], not {describe(self._values)}. "
                "To choose keys with booleans, pass them as `keys`."
            )
        if not (self._values.float() < math.inf).all():
            raise ValueError("`bias` must be finite or -inf. To force attention onto some keys, hide the others.")

    @property
    def is_for_each_key(self) -> bool:
        return self._values.dim() > 0

    @property
    def version(self) -> int:
        """The tensor's version counter, which rises when it is changed in place."""
        return 0 if self._values.is_inference() else version_of(self._values)

    def within(self, stretch: Stretch, device: torch.device) -> Tensor:
        """The fp32 values of the stretch, [B or 1, count or 1]."""
        values = _part_of(torch.atleast_2d(self._values), stretch) if self.is_for_each_key else self._values.view(1, 1)
        # As in a mask, a dtype's lowest number stands for -inf.
        lowest = torch.finfo(values.dtype).min / 2 if values.is_floating_point() else -math.inf
        is_hidden = values <= max(lowest, torch.finfo(torch.float32).min / 2)
        return values.float().masked_fill(is_hidden, -math.inf).to(device)


def _part_of(values: Tensor, stretch: Stretch) -> Tensor:
    part = values[:, stretch.first : stretch.first + stretch.tokens]
    return F.pad(part, (0, stretch.size - part.shape[1]))


def _checked_slice(name: str, given: slice | None) -> slice:
    given = given or slice(None)
    try:
        parts = zip((given.start, given.stop, given.step), (0, 2**62, 1))
        start, stop, step = (default if part is None else operator.index(part) for part, default in parts)
    except TypeError:
        raise TypeError(f"`{name}` is {given!r}, but a slice of positions takes whole numbers.") from None
    if step < 1:
        raise ValueError(f"`{name}` is {given!r}, but its step must be positive.")
    return slice(start, stop, step)


def _as_tensor(name: str, given: Any) -> Tensor:
    """A copy on the CPU: positions [n], or booleans [B or 1, N]."""
    try:
        chosen = torch.as_tensor(sorted(given) if isinstance(given, set | frozenset) else given, device="cpu").clone()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"`{name}` must be {_FORMS}, not {given!r:.60}.") from None
    if chosen.dtype == torch.bool and chosen.dim() in (1, 2):
        return torch.atleast_2d(chosen)
    if chosen.dim() > 1 or chosen.dtype == torch.bool:
        hint = " If it marks positions with 0 and 1, call .bool()." if chosen.dim() == 2 else ""
        raise ValueError(f"`{name}` must be {_FORMS}, not {describe(chosen)}.{hint}")
    if chosen.numel() and (chosen.is_floating_point() or chosen.is_complex()):
        raise TypeError(f"`{name}` must be {_FORMS}, not {describe(chosen)}. Call .long() or .bool().")
    refuse_flags(name, chosen.flatten().tolist(), "If it marks positions with 0 and 1, call .bool()")
    return chosen.long().flatten()
