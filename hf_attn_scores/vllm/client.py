"""hf_attn_scores.vllm.fetch: a served request's attention, through the openai client."""

from __future__ import annotations

from typing import Any

from ..maps import storage


def fetch(client: Any, response: Any, *, choice: int = 0) -> dict[int, Any]:
    """The attention of a request that set ``output_attentions`` in ``vllm_xargs``: a map or a readout for each layer.

    Args:
        client: The ``openai.OpenAI`` that made the request.
        response: What ``with_raw_response.create`` returned, a stream that has ended, or the handle itself.
        choice: The `index` of one of the response's choices.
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
    return storage.from_bytes(
        client.get(f"/attentions/{handle}", cast_to=bytes, options={"params": {"choice": choice}})
    )
