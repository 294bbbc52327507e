"""Plugs into `vllm serve`, so that a response carries a handle, and a route under /v1 has its attention."""

import asyncio
import contextlib
import contextvars
import dataclasses
import json
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from typing import Any, Literal, NamedTuple

import cachetools
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from torch import Tensor
from vllm.sampling_params import RequestOutputKind

from ..engines.overrides import intercept
from ..engines.selection import Selection
from ..maps import storage
from ..settings import seconds_setting, size_setting
from . import protocol, xargs

HEADER = b"x-attention-handle"
_BYTES, _SECONDS = "HF_ATTN_SCORES_RESULT_BYTES", "HF_ATTN_SCORES_RESULT_SECONDS"
_ENTRY_OVERHEAD = 1024


class _Result(NamedTuple):
    status: int
    content: bytes  # what hf_attn_scores.load reads, or else why there is none
    is_readout: bool = False


@dataclasses.dataclass
class _Exchange:
    """Tracks one HTTP request, which may hold several prompts."""

    handle: str | None = None
    choices: int = 0


_exchange: contextvars.ContextVar[_Exchange] = contextvars.ContextVar("exchange")


class _HandleHeader:
    """Adds the handle to a response's headers. A completion's id will not do, because a client can choose that."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        exchange = _Exchange()

        async def send_with_handle(message: dict[str, Any]) -> None:
            if exchange.handle and message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (HEADER, exchange.handle.encode())]}
            await send(message)

        token = _exchange.set(exchange)
        try:
            await self._app(scope, receive, send_with_handle)
        finally:
            _exchange.reset(token)


class Plugin:
    """Passes requests' options on to the workers, and keeps their results for the route."""

    name = "hf_attn_scores"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        app.add_middleware(_HandleHeader)
        app.get("/v1/attentions/{handle}")(self.attentions)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        protocol.require_worker(engine_client.vllm_config)
        if (getattr(args, "api_server_count", None) or 1) > 1:
            raise ValueError("hf_attn_scores keeps results in the API server, so it needs --api-server-count 1.")
        self._engine, self._model = engine_client, protocol.Model(await engine_client.collective_rpc("hfa_describe"))
        self._results: cachetools.TTLCache[tuple[str, int], _Result] = cachetools.TTLCache(
            max(int(size_setting(_BYTES) or 1 << 30), 4 * _ENTRY_OVERHEAD),
            seconds_setting(_SECONDS) or 600,
            getsizeof=lambda result: len(result.content) + _ENTRY_OVERHEAD,
        )
        self._generating: set[tuple[str, int]] = set()
        self._collecting: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._expiring = asyncio.create_task(self._expire())
        intercept(engine_client, "generate", self._generate)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(min(self._results.ttl, 10))
            self._results.expire()

    def _generate(
        self, generate: Callable[..., Any], prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Starts a request. It is no generator itself, so that the handle exists before a streamed response begins."""
        asked = getattr(sampling_params, "extra_args", None) or {}
        asked.pop(protocol.KEY, None)  # only this class writes orders for the workers
        if not xargs.is_opted_in(asked) or (exchange := _exchange.get(None)) is None:
            return generate(prompt, sampling_params, *args, **kwargs)
        exchange.handle = exchange.handle or secrets.token_urlsafe(24)
        keys = [(exchange.handle, exchange.choices + choice) for choice in range(sampling_params.n)]
        exchange.choices += len(keys)
        try:
            order = protocol.Order(secrets.token_hex(16), self._model.select(**xargs.options_of(asked)))
        except (ValueError, TypeError) as error:
            self._results.update(dict.fromkeys(keys, _failure(400, str(error))))
            return generate(prompt, sampling_params, *args, **kwargs)
        is_delta = sampling_params.output_kind == RequestOutputKind.DELTA
        return self._follow(generate(prompt, order.attach_to(sampling_params), *args, **kwargs), order, keys, is_delta)

    async def _follow(
        self, outputs: AsyncGenerator[Any, None], order: protocol.Order, keys: list[tuple[str, int]], is_delta: bool
    ) -> AsyncGenerator[Any, None]:
        counts: Counter[int] = Counter()

        def finish(request_id: str | None) -> None:
            if keys[0] in self._generating:
                self._generating.difference_update(keys)
                task = asyncio.create_task(self._collect(order, request_id, keys, counts))
                self._collecting.update(dict.fromkeys(keys, task))

        self._generating.update(keys)
        try:
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    for choice in output.outputs:
                        counts[choice.index] = counts[choice.index] * is_delta + len(choice.token_ids)
                    if output.finished:
                        finish(output.request_id)
                    yield output
        finally:
            finish(None)

    async def _collect(
        self, order: protocol.Order, request_id: str | None, keys: list[tuple[str, int]], counts: Counter[int]
    ) -> None:
        try:
            for choice, key in enumerate(keys):
                if request_id is None:
                    self._results[key] = _failure(410, "Attention was not captured: the request did not finish.")
                else:
                    pattern = protocol.sequence_pattern(request_id, choice, len(keys))
                    self._results[key] = await self._result(order, pattern, counts[choice])
            await self._engine.collective_rpc("hfa_discard", args=(order.ticket,))
        finally:
            for key in keys:
                del self._collecting[key]

    async def _result(self, order: protocol.Order, pattern: str, generated: int) -> _Result:
        try:
            replies = await self._engine.collective_rpc("hfa_collect", args=(order.ticket, pattern, generated))
            content = await asyncio.to_thread(_merged, replies, order.selection)
        except Exception as error:
            return _failure(500, str(error))
        if len(content) + _ENTRY_OVERHEAD > self._results.maxsize:
            return _failure(
                413,
                f"The result takes {len(content):,} bytes, and the server keeps {self._results.maxsize:,} in all. Ask "
                f"for a readout, or for fewer layers, heads or rows, or raise {_BYTES} on the server.",
            )
        return _Result(200, content, order.selection.readout is not None)

    async def attentions(
        self, handle: str, choice: int = 0, format: Literal["safetensors", "json"] = "safetensors"
    ) -> Response:
        """Returns the attention of a request that set `output_attentions` in `vllm_xargs`."""
        if (task := self._collecting.get((handle, choice))) is not None:
            await asyncio.wait([task])
        result = self._results.get((handle, choice))
        if (handle, choice) in self._generating:
            result = _failure(409, "The request is still generating. Fetch its attention once it has finished.")
        elif result is None:
            result = _failure(
                404,
                f"There is no result for this handle and choice. One is kept for {self._results.ttl} seconds, or "
                "until newer ones need the room.",
            )
        elif result.status == 200 and format == "json" and not result.is_readout:
            result = _failure(400, "Only a readout comes as JSON. Set `attention_readout`, or leave out `format`.")
        if result.status != 200:
            error = {"message": result.content.decode(), "type": "AttentionError", "code": result.status}
            return JSONResponse({"error": error}, result.status, headers={"x-should-retry": "false"})
        if format == "json":
            return Response(await asyncio.to_thread(_as_json, result.content), media_type="application/json")
        return Response(result.content, media_type="application/octet-stream")


def _failure(status: int, message: str) -> _Result:
    return _Result(status, message.encode("ascii", "backslashreplace")[: 2 * _ENTRY_OVERHEAD])


def _merged(replies: list[bytes | str], selection: Selection) -> bytes:
    return storage.to_bytes(protocol.merge(replies, selection))


def _as_json(content: bytes) -> str:
    def listed(readout: Tensor) -> Any:
        values = readout.numpy().astype(object)
        values[~readout.isfinite().numpy()] = None
        return values.tolist()

    return json.dumps(storage.from_bytes(content), default=listed)
