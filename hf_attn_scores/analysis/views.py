"""Pages for a text with no question, and for maps that were saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..hf.layers import evaluating
from ..maps import nodes
from ..maps.readouts import as_lazy
from ..viewer.page import Page, text_pieces
from . import copying, prompts
from .overview import summarise, summarising
from .reading import decoder_layers, progress_bar, room_after

_KEYS_A_TOKEN = 8


def page_of_text(model: Any, tokenizer: Any, text: str, title: str) -> Page:
    layers = decoder_layers(model)
    ids, offsets = prompts.encode(tokenizer, text)
    if tokenizer.bos_token_id is not None:
        ids, offsets = [tokenizer.bos_token_id, *ids], [(-1, -1), *offsets]
    room_after(copying.context_length(model), len(ids) - 1)
    with torch.no_grad(), evaluating(model):
        heads = copying.copying_heads(model, layers, len(tokenizer))
        with (
            copying.keeping(layers, heads, slice(None)) as kept,
            summarising(layers) as summaries,
            progress_bar(layers, len(ids), True),
        ):
            model.base_model(
                input_ids=torch.tensor([ids], device=model.device), use_cache=False, output_attentions=False
            )
        values, keys = torch.cat([passes[0].cpu() for passes in kept]).mean(0).topk(min(_KEYS_A_TOKEN, len(ids)))
    texts, owners = text_pieces(text, offsets)
    # Where several tokens make one character, the last of them has read it all.
    rows = torch.zeros(len(texts) + 1, dtype=torch.int64).scatter_reduce(0, owners, torch.arange(len(ids)), "amax")[:-1]
    return Page(title, model.name_or_path, texts, None, (values[rows], owners[keys[rows]]), heads, [], summaries)


def _moved(attention: Tensor, device: torch.device | None) -> Tensor:
    """What holds any float64 stays where it is: MPS has none, and no GPU kernel takes it."""
    is_wide = any(node.dtype == torch.float64 for node in nodes.walk(as_lazy(attention).node))
    return attention if device is None or is_wide else attention.to(device)


def page_of_saved(saved: Any, title: str, device: torch.device | None = None) -> Page:
    """`saved` is one layer, a sequence of layers, or a dict with such a sequence under "attentions".

    Each layer is read on `device`, one at a time.
    """
    layers = saved.get("attentions") if isinstance(saved, Mapping) else [saved] if isinstance(saved, Tensor) else saved
    if not layers or not all(isinstance(each, Tensor) and each.dim() == 4 and each.numel() for each in layers):
        raise ValueError(
            f"{title} does not hold layers of [batch, heads, queries, keys]. Save a model's `attentions`, or for the "
            "output of generate, hf_attn_scores.stitch(output)."
        )
    summaries = {number: summarise(_moved(layer[0], device), len(layers)) for number, layer in enumerate(layers)}
    return Page(title, f"the first of {len(layers[0])} batch items", [], None, None, [], [], summaries)
