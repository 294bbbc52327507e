"""Runs a Transformers model as an Engine. Each map is observed inside its layer, so that none has to outlive it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import DynamicCache

from ..engines.interface import EngineTask, Observation, Observer, by_deleting, common_length
from ..engines.selection import heads_by_layer
from ..maps.expression.describing import origin_of
from ..maps.reading.limits import limit_for
from ..maps.tensor import AttentionMap, unwrap
from . import compat
from .editing import editing
from .edits.layer_edits import Edit, unedited
from .edits.positions import Bias, Positions
from .growing_cache import cache_with_prefix, growing
from .layer_state import listening
from .layers import AttentionLayers, evaluating, input_device, transformers_model, virtual_tokens
from .statistics import is_windowed

_ONE_ROW_A_STEP = {"use_cache": True, "output_attentions": False, "return_dict_in_generate": False}
# The options that say where a reply starts and ends, and in which language. All others choose a way to decode.
_PART_OF_THE_MODEL = ("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id")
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
        self._virtual_tokens = virtual_tokens(model)
        self.heads: dict[int, int | None] = dict.fromkeys(self._modules)  # a config does not tell for every model

    def _batch(self, ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=input_device(self._model))

    @contextlib.contextmanager
    def _observed(self, request: EngineTask, observe: Observer) -> Iterator[None]:
        request = request._replace(prompt_length=request.prompt_length or len(request.ids))
        layers = self._modules if request.heads is None else heads_by_layer(request.heads)
        show, first = functools.partial(self._show, observe, request), len(request.ids)
        listeners = {self._modules[layer]: functools.partial(show, layer, itertools.count(first)) for layer in layers}
        bar = _progress_bar(list(self._modules.values()), len(request.ids))
        shown = bar if request.progress else contextlib.nullcontext()
        with torch.no_grad(), evaluating(self._model), listening(listeners), shown:
            yield

    def _show(
        self, observe: Observer, request: EngineTask, layer: int, lengths: Iterator[int], attention: AttentionMap
    ) -> None:
        """Shows one forward pass of a layer. `lengths` gives the tokens read so far, of which each pass adds one."""
        (_, heads, rows, keys), length, origin = attention.shape, next(lengths), origin_of(unwrap(attention).node)
        if origin is None or origin.layers[0] is None or origin.columns[0] < 0:
            raise ValueError(f"Layer {layer}'s keys fit neither its mask nor its cache, so their tokens are unknown.")
        added = 0 if self.has_encoder else self._virtual_tokens
        read, tokens = (keys, request.prompt_length or 0) if self.has_encoder else (origin.rows[-1] + 1, length)
        if read != tokens + added:
            raise ValueError(
                f"Layer {layer} has read {read} positions for {tokens} tokens, so the two cannot be matched. The model "
                "prunes its cache, runs a layer more than once, or adds positions, as an encoder's virtual tokens do."
            )
        seen = Observation(layer, attention, range(heads), range(length - rows, length), is_windowed(attention))
        observe(seen._replace(first_key=int(origin.columns[0]) - added))

    def _generate(self, ids: list[int], most: int, **options: Any) -> list[int]:
        batch = self._batch(ids)
        options = _greedy_options(self._model.generation_config) | options
        options |= {"max_new_tokens": most, "pad_token_id": self.tokenizer.pad_token_id or 0}
        return self._model.generate(input_ids=batch, attention_mask=torch.ones_like(batch), **options)[0].tolist()

    def _scores_of(self, reply: list[int], hidden: Sequence[range], **inputs: Any) -> Tensor:
        """Runs the model with some keys hidden, and reads the reply's log-probabilities from its last rows."""
        keys = [position for stretch in hidden for position in stretch]
        asked = Edit(Positions("keys", keys), Positions("queries", None), Bias(-math.inf), get_ident())
        hiding = editing(self._model, asked) if keys else contextlib.nullcontext()
        with torch.no_grad(), evaluating(self._model), hiding:
            logits = self._model(**inputs, output_attentions=False).logits[0, -len(reply) :]
        parts = zip(logits.split(_LOGITS_AT_ONCE), self._batch(reply)[0].to(logits.device).split(_LOGITS_AT_ONCE))
        return torch.cat([rows.float().log_softmax(1).gather(1, own[:, None])[:, 0] for rows, own in parts]).cpu()


class DecoderEngine(_ModelEngine):
    """Implements `Engine` for a causal language model that runs flash_scores.

    With `rereads`, it keeps the last sequence's keys and values, even those that a sliding window has passed.
    """

    def __init__(self, model: Any, tokenizer: Any, layers: AttentionLayers, rereads: bool) -> None:
        super().__init__(model, tokenizer, layers, layers.numbered)
        self._parameters = inspect.signature(transformers_model(model).forward).parameters  # type: ignore[union-attr]
        self._cache_keyword = "cache" if "cache" in self._parameters else "past_key_values"
        # A recurrent or a convolutional layer can neither go back nor have a token hidden from it. Its cache tells,
        # or in older releases of Transformers, a flag.
        kinds = ["stateful"] if getattr(model, "_is_stateful", False) else _cache_layers_of(model)
        is_plain = set(kinds) <= _PLAIN_CACHE_LAYERS and not self._virtual_tokens
        slides = "DynamicSlidingWindowLayer" in kinds
        self.reuses_prefixes = rereads and is_plain and (not slides or self._masks_its_windows())
        self._cache_layers, self._rereads = len(kinds), rereads
        self._kept_ids: list[int] = []
        self._kept: Any = None

    def _masks_its_windows(self) -> bool:
        """Whether a window holds with a cache that keeps every key. Only Moshi's cache, not its mask, applies one."""
        found: list[bool] = []
        listeners = dict.fromkeys(self._modules.values(), lambda attention: found.append(is_windowed(attention)))
        with torch.no_grad(), evaluating(self._model), listening(listeners), unedited():
            self._read([0, 0], use_cache=False)
        return any(found) or bool(getattr(self._model.config.get_text_config(), "attention_chunk_size", None))

    def _read(self, ids: list[int], **options: Any) -> None:
        """Runs the layers, with as few logits as it can. PEFT's virtual tokens are added outside the base model."""
        model = self._model if self._virtual_tokens else self._model.base_model
        if self._virtual_tokens and "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = 1
        model(**self._inputs(ids), output_attentions=False, **options)

    def _inputs(self, ids: list[int]) -> dict[str, Tensor]:
        batch = self._batch(ids)
        return {"input_ids": batch} | ({"attention_mask": torch.ones_like(batch)} if self._virtual_tokens else {})

    def _resumed(self, ids: list[int], most: int) -> tuple[int, dict[str, Any]]:
        """How many of `ids`, up to `most`, need not be read again, and the keyword with a cache that holds them."""
        known = min(most, self._known_of(ids))
        if not known:
            compat.forget_positions_after_images(transformers_model(self._model))
        if not self.reuses_prefixes:
            return 0, {}
        return known, {self._cache_keyword: cache_with_prefix(self._cache_layers, self._kept, known)}

    def _known_of(self, ids: list[int]) -> int:
        return common_length(ids, self._kept_ids) if self.reuses_prefixes else 0

    def run(self, request: EngineTask, observe: Observer) -> list[int]:
        ids, reply = request.ids, []
        known, cache = self._resumed(ids, request.first_row)
        self._kept_ids, self._kept = [], cache.get(self._cache_keyword)
        with self._observed(request._replace(progress=request.progress and not known), observe):
            if request.new_tokens is None:
                self._read(ids[known:], use_cache=bool(cache), **cache)
            else:
                own_cache = {**cache, "cache_implementation": None} if cache else {}
                with growing(self._kept):
                    reply = self._generate(ids, request.new_tokens, **own_cache)[len(ids) :]
        self._kept_ids = ids + reply[:-1]
        return reply

    def log_probabilities(self, prompt: list[int], reply: list[int], hidden: Sequence[range] = ()) -> Tensor:
        if hidden and not self.reuses_prefixes:
            return by_deleting(self.log_probabilities, prompt, reply, hidden)
        ids = prompt + reply[:-1]
        # The first hidden stretch need not be read again either, since nothing looks at it.
        known, inputs = self._resumed(ids, min([len(prompt) - 1, *(stretch.stop for stretch in hidden)]))
        inputs["use_cache"] = bool(inputs)
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = len(reply)
        return self._scores_of(reply, hidden, **self._inputs(ids[known:]), **inputs)


class EncoderDecoderEngine(_ModelEngine):
    """Implements `Engine` for an encoder-decoder that runs flash_scores. Its layers are the cross-attention's."""

    has_encoder = True

    def __init__(self, model: Any, tokenizer: Any, layers: AttentionLayers) -> None:
        paths = [path for path, role in layers.roles.items() if role == "cross"]
        super().__init__(model, tokenizer, layers, dict(enumerate(paths)))
        starts = (model.generation_config.decoder_start_token_id, model.generation_config.bos_token_id, 0)
        self._start = next(each for each in starts if each is not None)

    def _inputs(self, prompt: list[int], read: list[int]) -> dict[str, Any]:
        decoded = self._batch([self._start, *read])
        return {"input_ids": self._batch(prompt), "decoder_input_ids": decoded, "use_cache": False}

    def run(self, request: EngineTask, observe: Observer) -> list[int]:
        ids, length = request.ids, request.prompt_length or len(request.ids)
        with self._observed(request, observe):
            if request.new_tokens is not None:
                return self._generate(ids, request.new_tokens)[1:]
            self._model(**self._inputs(ids[:length], ids[length:]), output_attentions=False)
        return []

    def log_probabilities(self, prompt: list[int], reply: list[int], hidden: Sequence[range] = ()) -> Tensor:
        return self._scores_of(reply, hidden, **self._inputs(prompt, reply[:-1]))


def _greedy_options(generation_config: Any) -> dict[str, Any]:
    """Arguments for `generate` that put every way of decoding in this config back to its default."""
    kept = {*_PART_OF_THE_MODEL, "transformers_version"}
    kept |= {"cache_implementation"} if generation_config.cache_implementation == "offloaded" else set()
    names = [name for name in generation_config.to_diff_dict() if name not in kept and not name.startswith("_")]
    defaults = {name: compat.DEFAULT_GENERATION_OPTIONS.get(name) for name in names}
    return defaults | _ONE_ROW_A_STEP | {"max_length": None}


def _cache_layers_of(model: Any) -> list[str]:
    return [type(layer).__name__ for layer in DynamicCache(config=model.config).layers]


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
