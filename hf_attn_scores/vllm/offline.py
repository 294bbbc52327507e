"""Implements `generate`, which is ``LLM.generate`` with attentions."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from ..engines.interface import is_instance
from ..engines.overrides import replaced
from ..engines.selection import Heads, Layers, Readout, Rows, Selection
from ..errors import warn
from . import protocol


def generate(
    llm: Any,
    prompts: Any,
    sampling_params: Any = None,
    *,
    layers: Layers = None,
    heads: Heads = None,
    rows: Rows = None,
    readout: Readout = None,
    **options: Any,
) -> list[Any]:
    """Run ``llm.generate(prompts, sampling_params, **options)``, and give each completion its `attentions`.

    Args:
        llm: A ``vllm.LLM`` that was made with ``worker_extension_cls="hf_attn_scores.vllm.Worker"``.
        prompts: As for `LLM.generate`.
        sampling_params: As for `LLM.generate`.
        layers: Layer numbers. By default all.
        heads: Head numbers, for each of `layers`, or ``(layer, head)`` pairs. By default all.
        rows: A slice of positions, or "generated" for the rows that produced a token. By default all.
        readout: What the workers reduce each map to: "entropy", "varentropy", "sink_mass", "max_logit", "column_sum"
            or "column_max". With a list of these, each layer gives a dict.
        **options: As for `LLM.generate`.

    Returns:
        vLLM's outputs, where ``outputs[i].outputs[j].attentions[layer]`` is an AttentionMap [1, heads, rows, tokens]
        over the prompt and the reply, less its last token, or its readout. If a request's capture fails, it keeps its
        text, there is a warning, and reading its `attentions` raises RuntimeError.

    Raises:
        TypeError: `llm` is not a ``vllm.LLM``, or an option has the wrong form.
        ValueError: `llm` lacks our worker, an option names a layer, a head or a readout that is not there, or a chosen
            layer cannot be captured.

    Example:
        >>> # Given `hfa`, and an `llm` that runs SmolLM2-135M-Instruct with our worker.
        >>> from vllm import SamplingParams
        >>> (output,) = hfa.vllm.generate(llm, "The capital of France is", SamplingParams(max_tokens=1), layers=[18])
        >>> output.outputs[0].attentions[18].shape
        torch.Size([1, 9, 5, 5])
    """
    selection = model_of(llm).select(layers=layers, heads=heads, rows=rows, readout=readout)
    return generate_selection(llm, prompts, sampling_params, selection, options)


def model_of(llm: Any) -> protocol.Model:
    """Asks the workers which attention layers the model has."""
    if not is_instance(llm, "vllm", "LLM"):
        raise TypeError(f"`llm` must be a vllm.LLM, not {type(llm).__name__}. For a server, see vllm.fetch.")
    protocol.require_worker(llm.llm_engine.vllm_config)
    return protocol.Model(llm.collective_rpc("hfa_describe"))


def generate_selection(llm: Any, prompts: Any, params: Any, selection: Selection, options: dict[str, Any]) -> list[Any]:
    """Does the work of `generate`, for a selection that has been checked."""
    order = protocol.Order(uuid.uuid4().hex, selection)
    params = llm.get_default_sampling_params() if params is None else params
    params = [order.attach_to(each) for each in params] if isinstance(params, Sequence) else order.attach_to(params)

    ours: set[str] = set()  # `llm.enqueue` may have left others
    failures: list[str] = []

    def add_request(original: Callable[..., Any], request_id: str, *args: Any, **kwargs: Any) -> Any:
        ours.add(request_id)
        return original(request_id, *args, **kwargs)

    def step(original: Callable[[], list[Any]]) -> list[Any]:
        # Each request is collected as it ends, so the workers hold the running ones alone.
        outputs = original()
        for output in (each for each in outputs if each.finished and each.request_id in ours):
            for choice in output.outputs:
                pattern = protocol.sequence_pattern(output.request_id, choice.index, len(output.outputs))
                replies = llm.collective_rpc("hfa_collect", args=(order.ticket, pattern, len(choice.token_ids)))
                try:
                    choice.attentions = protocol.merge(replies, selection)
                except RuntimeError as error:
                    choice.attentions = _Failed(str(error))
                    failures.append(str(error))
        return outputs

    try:
        with replaced(llm.llm_engine, "add_request", add_request), replaced(llm.llm_engine, "step", step):
            outputs = llm.generate(prompts, params, **options)
    finally:
        llm.collective_rpc("hfa_discard", args=(order.ticket,))
    if failures:
        warn(f"{len(failures)} of the completions have no attentions. {failures[0]}", UserWarning)
    return outputs


class _Failed(Mapping[int, Any]):
    """Stands in for attentions that were not captured, and raises the reason when it is read."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _raise(self, *_: Any) -> NoReturn:
        raise RuntimeError(self._reason)

    __getitem__ = __iter__ = __len__ = _raise

    def __repr__(self) -> str:
        return f"<{self._reason}>"
