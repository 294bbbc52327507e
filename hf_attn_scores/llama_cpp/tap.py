"""Attaches to a Llama's context, through llama-cpp-python's private names."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from ..engines.interface import is_instance
from ..engines.overrides import replaced
from . import ggml
from .graph import GraphReader, LayerStep
from .graph_filter import GraphFilter
from .recording import Recording

_SPLIT_MODE_TENSOR = 3


def tap_of(llama: Any) -> Tap:
    """Returns the Llama's one tap, and attaches it on first use."""
    if not is_instance(llama, "llama_cpp", "Llama"):
        raise TypeError(f"`llama` must be a llama_cpp.Llama, not {type(llama).__name__}.")
    if llama.ctx is None:
        raise ValueError("This Llama has been closed. Load the model again.")
    if "_hf_attn_scores_tap" not in vars(llama):
        llama._hf_attn_scores_tap = Tap()  # the context calls into it, so they must live equally long
    return llama._hf_attn_scores_tap.attached_to(llama)


class Tap:
    """Feeds a Llama's graphs to recordings. With no recording, it runs no Python and holds no Llama."""

    def __init__(self) -> None:
        self._filter = GraphFilter(self._visit, ggml.load().operations)
        self._reader = GraphReader(ggml.load(), self._filter.find_original)
        self._recordings: list[Recording] = []
        self._patches = contextlib.ExitStack()
        self._is_attached = self.is_sampling = False
        self.pending_error: BaseException | None = None  # ctypes would only print a callback's exception
        self.heads: dict[int, int] = {}
        self.mask_kinds: dict[int, Hashable] = {}

    def attached_to(self, llama: Any) -> Tap:
        import llama_cpp

        if hasattr(llama.chat_handler, "clip_model_path") or (
            llama_cpp.llama_model_has_encoder(llama.model) and llama_cpp.llama_model_has_decoder(llama.model)
        ):
            raise ValueError("Attention from llama.cpp covers text alone, and no encoder-decoder. Use Transformers.")
        if llama.model_params.split_mode == _SPLIT_MODE_TENSOR:  # ggml would abort the process as we read the keys
            raise ValueError(
                "Attention from llama.cpp cannot be read with LLAMA_SPLIT_MODE_TENSOR, which spreads a layer's heads "
                "over the GPUs. Load the model with split_mode=LLAMA_SPLIT_MODE_LAYER, the default."
            )
        if not self._is_attached:
            state = llama.save_state() if llama.n_tokens else None
            self._rebuild_context(llama)
            try:
                self._survey(llama)
            finally:
                if llama._ctx.memory:
                    llama._ctx.kv_cache_clear()
                if state:
                    llama.load_state(state)
            self._is_attached = True
        return self

    def _rebuild_context(self, llama: Any) -> None:
        """Makes the context anew with our callback. llama.cpp takes one only at creation, and Llama passes none."""
        import llama_cpp

        params = type(llama.context_params).from_buffer_copy(llama.context_params)
        if params.cb_eval:
            raise ValueError("This Llama's context has a callback of its own, and there is room for one.")
        params.cb_eval = ctypes.cast(self._filter.callback, type(params.cb_eval))
        params.cb_eval_user_data = ctypes.addressof(self._filter)
        llama._ctx.close()  # first, since two KV caches may not fit
        context = type(llama._ctx)(model=llama._model, params=params, verbose=llama.verbose)
        llama._ctx = llama._stack.enter_context(contextlib.closing(context))
        if (adapter := llama._lora_adapter) is None:
            return
        if hasattr(llama_cpp, "llama_set_adapters_lora"):
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter)
            status = llama_cpp.llama_set_adapters_lora(context.ctx, adapters, 1, (ctypes.c_float * 1)(llama.lora_scale))
        else:
            status = llama_cpp.llama_set_adapter_lora(context.ctx, adapter, llama.lora_scale)
        if status:
            raise RuntimeError(f"llama.cpp could not apply {llama.lora_path} again. Load the model anew.")

    def _survey(self, llama: Any) -> None:
        """Runs one token, since only the graph says which layers have attention."""
        steps: list[LayerStep] = []
        self._reader = GraphReader(ggml.load(), self._filter.find_original)
        self._reader.begin(0, None, steps.append)
        llama._batch.set_batch(batch=[0], n_past=0, logits_all=False)
        self._run(functools.partial(llama._ctx.decode, llama._batch))
        if not steps or len(self._reader.tokens_read) < len(steps):
            raise ggml.unknown_graph("a layer attends twice" if steps else "no layer has a softmax over keys")
        self.heads = {step.layer: step.q.shape[1] for step in steps}
        self.mask_kinds = {step.layer: step.mask_address for step in steps}

    def _visit(self, address: int) -> None:
        try:
            if self.pending_error is None:
                self._reader.visit(ggml.Node.from_address(address))
        except BaseException as error:
            self.pending_error = error
        self._filter.unanswered -= 1

    def _run(self, decode: Callable[[], None]) -> None:
        self._filter.is_active, self._filter.unanswered = True, 0
        try:
            decode()
        finally:
            self._filter.is_active = False
            error, self.pending_error = self.pending_error, None
        if error is not None or self._filter.unanswered:
            raise error or KeyboardInterrupt  # only Ctrl-C can end a callback before `_visit` begins

    @contextlib.contextmanager
    def recording(self, llama: Any, recording: Recording) -> Iterator[None]:
        if not self._recordings:
            self._patches.enter_context(replaced(llama._ctx, "decode", self._decode))
            self._patches.enter_context(replaced(llama, "eval", functools.partial(self._eval, llama)))
            for name in ("generate", "sample", "load_state"):
                self._patches.enter_context(replaced(llama, name, getattr(self, f"_{name}")))
        self._recordings.append(recording)
        try:
            yield
        finally:
            self._recordings.remove(recording)
            if not self._recordings:
                self._patches.close()

    def _decode(self, decode: Callable[[Any], None], batch: Any) -> None:
        count, recordings = batch.batch.n_tokens, list(self._recordings)
        first = batch.batch.pos[0]
        if batch.batch.pos[:count] != list(range(first, first + count)):
            raise ValueError("Attention from llama.cpp is captured for one sequence at a time. Pass one text.")

        def deliver(step: LayerStep) -> None:
            for recording in recordings:
                recording.add(step)

        for recording in recordings:
            if len(recording.tokens) < first:
                raise RuntimeError(f"The {first} tokens before these were not captured. Call llama.reset() first.")
            del recording.tokens[first:]
        layers = {layer for recording in recordings for layer in recording.heads}
        self._reader.begin(first, layers, deliver)
        self._run(functools.partial(decode, batch))
        for layer in (layer for layer in layers if self._reader.tokens_read[layer] != count):
            raise ggml.unknown_graph(f"layer {layer} attended for {self._reader.tokens_read[layer]} of {count} tokens")
        for recording in recordings:
            recording.tokens += batch.batch.token[:count]

    def _eval(self, llama: Any, evaluate: Callable[[Sequence[int]], None], tokens: Sequence[int]) -> None:
        """Reads tokens that came from a cache again, since they have no queries."""
        cached = llama.input_ids[: llama.n_tokens].tolist()
        if any(recording.tokens[: len(cached)] != cached for recording in self._recordings):
            llama.reset()
            tokens = [*cached, *tokens]
        evaluate(tokens)

    def _generate(self, generate: Callable[..., Any], tokens: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        kept = 0 if kwargs.get("reset", True) else generate.__self__.n_tokens  # type: ignore[attr-defined]
        for recording in self._recordings:
            recording.prompt_length = kept + len(tokens)
        return generate(tokens, *args, **kwargs)

    def _sample(self, sample: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        self.is_sampling = True
        try:
            token = sample(*args, **kwargs)
        finally:
            self.is_sampling, error, self.pending_error = False, self.pending_error, None
        if error is not None:
            raise error
        return token

    def _load_state(self, load_state: Callable[[Any], None], state: Any) -> None:
        for recording in self._recordings:
            recording.tokens.clear()  # even the same tokens may now be in other cells
        load_state(state)
