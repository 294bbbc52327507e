"""Defines what passes between the caller and the workers, as lists, numbers and bytes, which vLLM can carry."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..engines.selection import Selection
from ..maps import storage

if TYPE_CHECKING:
    from .sequence import CapturableLayer

KEY = "hf_attn_scores"  # in SamplingParams.extra_args
WORKER = "hf_attn_scores.vllm.Worker"


class Order(NamedTuple):
    """Tells the workers what to capture of a request."""

    ticket: str  # shared by the requests of one call
    selection: Selection

    def attach_to(self, sampling_params: Any) -> Any:
        heads, rows, readout = self.selection
        order = {"ticket": self.ticket, "heads": list(heads.items()), "readout": readout}
        params = sampling_params.clone()
        params.extra_args = {**(params.extra_args or {}), KEY: {**order, "rows": rows and [rows.start, rows.stop]}}
        params.skip_reading_prefix_cache = True  # tokens that come from the cache have no queries
        return params

    @staticmethod
    def read(fields: dict[str, Any]) -> Order:
        heads = {int(layer): [int(head) for head in own] for layer, own in fields["heads"]}
        rows = fields["rows"] and slice(*fields["rows"])
        return Order(str(fields["ticket"]), Selection(heads, rows, fields["readout"]))


def sequence_pattern(request_id: str, choice: int, choices: int) -> str:
    """Matches a worker's name for a sequence: vLLM adds a random suffix, and with n > 1 the choice's number first."""
    return f"{f'{choice}_' * (choices > 1)}{re.escape(request_id)}(-[0-9a-f]{{8}})?"


def require_worker(config: Any) -> None:
    from vllm.utils.import_utils import resolve_obj_by_qualname

    name = config.parallel_config.worker_extension_cls
    if not name or not hasattr(resolve_obj_by_qualname(name), "hfa_collect"):
        raise ValueError(
            f'vLLM was started without the worker that captures attention. Pass worker_extension_cls="{WORKER}" to '
            f"LLM, or --worker-extension-cls {WORKER} to vllm serve. An extension of your own can inherit from it."
        )


def describe(layers: Mapping[int, CapturableLayer]) -> list[list[Any]]:
    """Says what `Model` needs to know of one rank's layers."""
    return [[number, each.all_heads, [each.window, each.chunk], each.refusal] for number, each in layers.items()]


class Model:
    """Describes the attention layers of all ranks."""

    def __init__(self, descriptions: list[list[Any]]) -> None:
        layers = sorted((layer for rank in descriptions for layer in rank), key=lambda layer: layer[0])
        self.heads: dict[int, int] = {number: heads for number, heads, _, _ in layers}
        self.mask_kinds: dict[int, Hashable] = {number: tuple(reach) for number, _, reach, _ in layers}
        self.refusals: dict[int, str] = {number: refusal for number, _, _, refusal in layers if refusal}
        if not layers:
            raise ValueError("This model has no attention layer that hf_attn_scores can capture.")

    def select(self, **options: Any) -> Selection:
        selection = Selection.of(self.heads, **options)
        for layer in sorted(selection.heads.keys() & self.refusals.keys()):
            others = [number for number in self.heads if number not in self.refusals]
            raise ValueError(
                f"Layer {layer} cannot be captured: {self.refusals[layer]}. These layers can be captured: {others}."
            )
        return selection


def merge(replies: list[bytes | str], selection: Selection) -> dict[int, Any]:
    """Joins the ranks' replies. Each has its own heads of its own layers, or says why it has none."""
    for failure in (reply for reply in replies if isinstance(reply, str)):
        raise RuntimeError(failure)
    ranks = [storage.from_bytes(reply) for reply in replies if not isinstance(reply, str)]

    def joined(parts: list[Any], order: list[int]) -> Any:
        if isinstance(parts[0], dict):
            return {name: joined([part[name] for part in parts], order) for name in parts[0]}
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)[:, order]

    merged = {}
    for layer, heads in selection.heads.items():
        held, parts = zip(*(rank[layer] for rank in ranks if layer in rank))
        arrived = [head for own in held for head in own]
        merged[layer] = joined(list(parts), [arrived.index(head) for head in heads])
    return merged
