"""Runs a Transformers model as an Engine. Each map is observed inside its layer, so that none has to outlive it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import DynamicCache

from ..engines.interface import Observation, Observer, Request, common_length, without
from ..engines.selection import heads_by_layer
from ..maps.limits import limit_for
from ..maps.tensor import AttentionMap
from .edits.block import edit
from .edits.targets import roles_of
from .growing_cache import growing_cache
from .layers import AttentionLayers, evaluating, transformers_model
from .listeners import listening
from .statistics import is_windowed

_ONE_ROW_A_STEP = {"do_sample": False, "num_beams": 1, "use_cache": True, "output_attentions": False}
_PLAIN_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_LOGITS_AT_ONCE = 256


def context_length_of(model: Any) -> int:
    """The most tokens that a model reads. Where it states none, a dense position bias such as T5's must fit."""
    config = model.config.get_text_config()
    if stated := getattr(config, "max_position_embeddings", None):
        return stated
    if not hasattr(config, "relative_attention_num_buckets"):
        return 2**31
    return math.isqrt(int(limit_for(2**62, model.device)) // (16 * config.num_attention_heads))


class _ModelEngine:
    """What running a decoder alone and an encoder-decoder have in common."""

    has_encoder = reuses_prefixes = False

    def __init__(self, model: Any, tokenizer: Any, layers: AttentionLayers, paths: dict[int, str]) -> None:
        layers.running_flash_scores(list(paths.values()))
        if not model.can_generate() or model.main_input_name != "input_ids" or layers.head_shards > 1 or not paths:
            raise TypeError(
                "`model` must be a causal language model (AutoModelForCausalLM) or an encoder-decoder for text "
                "(AutoModelForSeq2SeqLM), with all its heads in one process."
            )
        if tokenizer is None:
            raise TypeError("`tokenizer` is None, and a Transformers model has none of its own. Pass it.")
        self._model, self._modules = model, {number: layers.modules[path] for number, path in paths.items()}
        self.name, self.tokenizer = model.name_or_path or type(model).__name__, tokenizer
        self.context_length = self.longest_input = context_length_of(model)
        self.heads: dict[int, int | None] = dict.fromkeys(self._modules)  # a config does not tell for every model

    def _batch(self, ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=self._model.device)

    @contextlib.contextmanager
    def _observed(self, request: Request, observe: Observer) -> Iterator[None]:
        layers = self._modules if request.heads is None else heads_by_layer(request.heads)
        listeners = {
            self._modules[layer]: functools.partial(self._show, observe, layer, itertools.count(len(request.ids)))
            for layer in layers
        }
        bar = _progress_bar(list(self._modules.values()), len(request.ids))
        shown = bar if request.progress else contextlib.nullcontext()
        with torch.no_grad(), evaluating(self._model), listening(listeners), shown:
            yield

    def _show(self, observe: Observer, layer: int, lengths: Iterator[int], attention: AttentionMap) -> None:
        """Shows one forward pass of a layer. `lengths` gives the tokens read so far, of which each pass adds one."""
        (_, heads, rows, keys), length = attention.shape, next(lengths)
        seen = Observation(layer, attention, range(heads), range(length - rows, length), is_windowed(attention))
        observe(seen if self.has_encoder else seen._replace(first_key=max(0, length - keys)))

    def _generate(self, ids: list[int], most: int, **options: Any) -> list[int]:
        batch = self._batch(ids)
        options |= {"pad_token_id": self.tokenizer.pad_token_id or 0, "return_dict_in_generate": True}
        output = self._model.generate(
            batch, attention_mask=torch.ones_like(batch), max_new_tokens=most, **_ONE_ROW_A_STEP, **options
        )
        return output.sequences[0].tolist()

    def _scores_of(self, reply: list[int], hidden: Sequence[range], **inputs: Any) -> Tensor:
        """Runs the model with some keys hidden, and reads the reply's log-probabilities from its last rows."""
        keys = [position for stretch in hidden for position in stretch]
        with torch.no_grad(), evaluating(self._model), edit(self._model, keys) if keys else contextlib.nullcontext():
            logits = self._model(**inputs, output_attentions=False).logits[0, -len(reply) :]
        parts = zip(logits.split(_LOGITS_AT_ONCE), self._batch(reply)[0].to(logits.device).split(_LOGITS_AT_ONCE))
        return torch.cat([rows.float().log_softmax(1).gather(1, own[:, None])[:, 0] for rows, own in parts]).cpu()


class DecoderEngine(_ModelEngine):
    """Implements `Engine` for a causal language model that runs flash_scores.

    With `rereads`, it keeps the last sequence's keys and values, all of them even behind a sliding window.
    """

    def __init__(self, model: Any, tokenizer: Any, layers: AttentionLayers, rereads: bool) -> None:
        super().__init__(model, tokenizer, layers, layers.numbered)
        self._parameters = inspect.signature(transformers_model(model).forward).parameters  # type: ignore[union-attr]
        self._cache_keyword = "cache" if "cache" in self._parameters else "past_key_values"
        # A recurrent or a convolutional layer can neither go back nor have a token hidden from it. Its cache tells,
        # or in older releases of Transformers, a flag.
        kinds = {"stateful"} if getattr(model, "_is_stateful", False) else _cache_layers_of(model)
        self.reuses_prefixes = rereads and kinds <= _PLAIN_CACHE_LAYERS
        # Otherwise the model's own cache is the better one where it forgets, or where the user has chosen it.
        self._has_default_cache = kinds == {"DynamicLayer"} and model.generation_config.cache_implementation is None
        self._kept_ids: list[int] = []
        self._kept: Any = None

    def _resumed(self, ids: list[int], most: int) -> tuple[int, dict[str, Any]]:
        """How many of `ids`, up to `most`, need not be read again, and the keyword with a cache that holds them."""
        if not self.reuses_prefixes:
            return 0, {}
        known = min(most, common_length(ids, self._kept_ids))
        return known, {self._cache_keyword: growing_cache(self._kept, known)}

    def run(self, request: Request, observe: Observer) -> list[int]:
        ids, reply = request.ids, []
        known, cache = self._resumed(ids, request.first_row)
        self._kept_ids, self._kept = [], cache.get(self._cache_keyword)
        with self._observed(request._replace(progress=request.progress and not known), observe):
            if request.new_tokens is None:
                options = {"use_cache": bool(cache), "output_attentions": False, **cache}
                self._model.base_model(input_ids=self._batch(ids[known:]), **options)
            else:
                cache = cache or ({self._cache_keyword: growing_cache()} if self._has_default_cache else {})
                own_cache = {**cache, "cache_implementation": None} if cache else {}
                reply = self._generate(ids, request.new_tokens, **own_cache)[len(ids) :]
        self._kept_ids = ids + reply[:-1]
        return reply

    def log_probabilities(self, prompt: list[int], reply: list[int], hidden: Sequence[range] = ()) -> Tensor:
        if not self.reuses_prefixes:
            prompt, hidden = without(prompt, hidden), ()
        ids = prompt + reply[:-1]
        # The first hidden stretch need not be read again either, since nothing looks at it.
        known, inputs = self._resumed(ids, min([len(prompt) - 1, *(stretch.stop for stretch in hidden)]))
        inputs["use_cache"] = bool(inputs)
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = len(reply)
        return self._scores_of(reply, hidden, input_ids=self._batch(ids[known:]), **inputs)


class EncoderDecoderEngine(_ModelEngine):
    """Implements `Engine` for an encoder-decoder that runs flash_scores. Its layers are the cross-attention's."""

    has_encoder = True

    def __init__(self, model: Any, tokenizer: Any, layers: AttentionLayers) -> None:
        paths = [path for path, role in roles_of(layers, transformers_model(model)).items() if role == "cross"]
        super().__init__(model, tokenizer, layers, dict(enumerate(paths)))
        starts = (model.generation_config.decoder_start_token_id, model.generation_config.bos_token_id, 0)
        self._start = next(each for each in starts if each is not None)

    def _inputs(self, prompt: list[int], read: list[int]) -> dict[str, Any]:
        decoded = self._batch([self._start, *read])
        return {"input_ids": self._batch(prompt), "decoder_input_ids": decoded, "use_cache": False}

    def run(self, request: Request, observe: Observer) -> list[int]:
        ids, length = request.ids, request.prompt_length or len(request.ids)
        with self._observed(request, observe):
            if request.new_tokens is not None:
                return self._generate(ids, request.new_tokens)[1:]
            self._model(**self._inputs(ids[:length], ids[length:]), output_attentions=False)
        return []

    def log_probabilities(self, prompt: list[int], reply: list[int], hidden: Sequence[range] = ()) -> Tensor:
        return self._scores_of(reply, hidden, **self._inputs(prompt, reply[:-1]))


def transformers_engine(model: Any, tokenizer: Any, rereads: bool) -> DecoderEngine | EncoderDecoderEngine:
    layers = AttentionLayers(model)
    if model.config.is_encoder_decoder:
        return EncoderDecoderEngine(model, tokenizer, layers)
    return DecoderEngine(model, tokenizer, layers, rereads)


def _cache_layers_of(model: Any) -> set[str]:
    return {type(layer).__name__ for layer in DynamicCache(config=model.config).layers}


@contextlib.contextmanager
def _progress_bar(modules: list[nn.Module], tokens: int) -> Iterator[None]:
    """Counts layers while the prompt is read, which is where the time goes."""
    bar = tqdm(total=len(modules), desc=f"Reading {tokens:,} tokens", unit="layer", leave=False)

    def advance(*_: Any) -> None:
        bar.update(int(bar.n < len(modules)))

    with bar, contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(advance))
        yield
