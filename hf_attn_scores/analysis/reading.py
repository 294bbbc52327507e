"""Having a Transformers model read a prompt, and keeping the rows that `trace` needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..hf.layers import AttentionLayers, evaluating
from . import copying
from .overview import LayerSummary, summarising


class Task(NamedTuple):
    ids: list[int]
    given: list[int]  # an answer to trace, of which all but the last token ends `ids`
    most_new_tokens: int
    heads: list[copying.Head] | None
    overview: bool
    progress: bool


class Reading(NamedTuple):
    reply: list[int]
    heads: list[copying.Head]
    rows: Tensor  # [reply, ids]: the mean over `heads`
    summaries: dict[int, LayerSummary]


class ModelReader:
    def __init__(self, model: Any) -> None:
        self._model, self._layers = model, decoder_layers(model)
        self.name, self.context_length = model.name_or_path or type(model).__name__, copying.context_length(model)

    def own_tokenizer(self) -> Any:
        raise TypeError("`tokenizer` is None, and a Transformers model has none of its own. Pass it.")

    def read(self, task: Task, tokenizer: Any) -> Reading:
        model, layers = self._model, self._layers
        with torch.no_grad(), evaluating(model), contextlib.ExitStack() as stack:
            heads = task.heads or copying.copying_heads(model, layers, len(tokenizer))
            kept = stack.enter_context(copying.keeping(layers, heads, slice(-max(1, len(task.given)), None)))
            summaries: dict[int, LayerSummary] = stack.enter_context(summarising(layers)) if task.overview else {}
            stack.enter_context(progress_bar(layers, len(task.ids), task.progress))
            ids = torch.tensor([task.ids], device=model.device)
            reply = task.given or _generate(model, tokenizer, ids, task.most_new_tokens)
            if task.given:
                model.base_model(input_ids=ids, use_cache=False, output_attentions=False)
        return Reading(reply, heads, copying.mean_rows(kept, len(task.ids)), summaries)


def decoder_layers(model: Any) -> AttentionLayers:
    layers = AttentionLayers(model)
    layers.running_flash_scores(list(layers.numbered.values()))
    if model.config.is_encoder_decoder or not model.can_generate() or layers.head_shards > 1:
        raise TypeError(
            "`model` must be a causal language model (AutoModelForCausalLM) with all its heads in one process."
        )
    return layers


def room_after(limit: int, tokens: int) -> int:
    if tokens >= limit:
        raise ValueError(
            f"The text comes to {tokens:,} tokens, and this model reads {limit:,}. Shorten it, or use another model."
        )
    return limit - tokens


@contextlib.contextmanager
def progress_bar(layers: AttentionLayers, tokens: int, shown: bool) -> Iterator[None]:
    """Counts layers while the prompt is read, which is where the time goes."""
    modules = [layers.modules[path] for path in layers.numbered.values()] if shown else []
    bar = tqdm(total=len(modules), desc=f"Reading {tokens:,} tokens", unit="layer", disable=not shown, leave=False)

    def advance(*_: Any) -> None:
        bar.update(int(bar.n < len(modules)))

    with bar, contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(advance))
        yield


def _generate(model: Any, tokenizer: Any, ids: Tensor, most: int) -> list[int]:
    one_row_a_step = {"do_sample": False, "num_beams": 1, "use_cache": True, "output_attentions": False}
    options = {"pad_token_id": tokenizer.pad_token_id or 0, "return_dict_in_generate": True, **one_row_a_step}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, **options)
    return output.sequences[0, ids.shape[1] :].tolist()
