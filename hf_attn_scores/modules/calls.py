"""What a watch knows of one running call of a module."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .hosts import Host, Layer


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    module: nn.Module
    host: Host
    parent: Call | None
    wants_maps: bool
    frame: int  # the id of the frame that runs it
    has_attended: bool = False
    has_attended_within: bool = False
    has_chosen_keys: bool = False  # by their scores, as with argmax or topk
    candidates: list[Any] = dataclasses.field(default_factory=list)  # each a `Candidate`
    sizes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)  # of each product that might be scores
    merges: dict[int, int] = dataclasses.field(default_factory=dict)  # the batch size in each merged dimension
    folded: Tensor | None = None  # one token's heads [B,H,1,D], reshaped to [B,KV heads,group,D]

    @property
    def layer(self) -> Layer:
        return self.host.layer(self.module)

    def shape_as_scores(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The shape in which a plain tensor is scores, if it fits one of the call's products.

        That is its own, unless its rows run through all heads. A product's rows may have held several heads too.
        """
        alike = [each for each in self.sizes if len(shape) > 1 and 0 not in shape and each[-1] == shape[-1]]
        if any(each[-2] % shape[-2] == 0 for each in alike):
            return tuple(shape)
        return next((each for each in alike if math.prod(each) == math.prod(shape)), None)

    def note_reshape(self, before: Sequence[int], result: Tensor) -> None:
        """Notes a merging of heads with the batch or with the tokens, so that a map can be given its heads again."""
        after = result.shape
        if len(before) == 4 == len(after) and before[2] == 1 < after[2] and before[::3] == after[::3]:
            self.folded = result
        elif len(before) == 4 and after[1:] in (before[2:], before[3:]):
            self.merges[before[0] * before[1]] = before[0]
        elif len(after) == 3 == len(before) and after[0] == before[0] and before[1] > 0 and after[1] % before[1] == 0:
            self.merges |= {after[1]: before[1]} if after[1] > before[1] else {}  # from [tokens, batch, width]

    def batch_and_heads(self, leading: Sequence[int]) -> tuple[int, int]:
        """Reads the dimensions before a map's rows. The first is the batch, unless a reshape has merged heads in."""
        batch = self.merges.get(leading[0], leading[0]) if len(leading) == 1 else math.prod(leading[:1])
        return batch, math.prod(leading) // batch
