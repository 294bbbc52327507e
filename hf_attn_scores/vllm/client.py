"""Implements `fetch`, which gets a served request's attention through the openai client."""

from __future__ import annotations

from typing import Any

from ..maps import storage


def fetch(client: Any, response: Any, *, choice: int = 0) -> dict[int, Any]:
    """Download the attention of a served request that set ``output_attentions`` in ``vllm_xargs``.

    Args:
        client: The ``openai.OpenAI`` that made the request.
        response: What ``with_raw_response.create`` returned, a stream that has ended, or the handle itself.
        choice: The `index` of one of the response's choices.

    Returns:
        For each captured layer's number, an AttentionMap [1, heads, rows, tokens], or the readout that was asked for.

    Raises:
        TypeError: `response` has no headers, as a parsed completion has not.
        ValueError: The response has no handle: the request did not ask for attention, or the server lacks the plugin.
        openai.APIStatusError: The request's options were wrong, or it is still running, or its result failed, was too
            large or has expired. The message says which.

    Example:
        >>> # Given `hfa`, and an openai `client` of a server that runs SmolLM2-135M-Instruct with our plugin.
        >>> response = client.completions.with_raw_response.create(
        ...     model="HuggingFaceTB/SmolLM2-135M-Instruct",
        ...     prompt="The capital of France is",
        ...     max_tokens=1,
        ...     extra_body={"vllm_xargs": {"output_attentions": True, "attention_layers": [18]}},
        ... )
        >>> hfa.vllm.fetch(client, response)[18].shape
        torch.Size([1, 9, 5, 5])
    """
    headers = getattr(getattr(response, "response", response), "headers", None)
    if headers is None and not isinstance(response, str):
        raise TypeError(
            f"A {type(response).__name__} has no headers, and the handle is in one. Pass what "
            "client.chat.completions.with_raw_response.create returns; its .parse() is the completion."
        )
    handle = response if headers is None else headers.get("x-attention-handle")
    if not handle:
        raise ValueError(
            'This response has no handle. The request needs extra_body={"vllm_xargs": {"output_attentions": True}}, '
            "and the server needs VLLM_PLUGINS=hf_attn_scores."
        )
    reply = client.get(f"/attentions/{handle}", cast_to=bytes, options={"params": {"choice": choice}})
    return storage.from_bytes(reply)
