"""Serves a live page to this machine's own browser."""

from __future__ import annotations

import contextlib
import hmac
import json
import secrets
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote

from .tiles import TooLargeError

_ADDRESS = "127.0.0.1"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class PageServer(ThreadingHTTPServer):
    """Listens on loopback alone. A token keeps other users out, and the Host header other sites."""

    def __init__(self, page: str, answer: Callable[[Any], bytes], port: int = 0) -> None:
        try:
            super().__init__((_ADDRESS, port), _Handler)
        except (OSError, OverflowError) as error:
            raise OSError(f"Cannot listen on port {port} ({error}). Leave out --port to get a free one.") from None
        self.page, self.answer, self.token = page.encode(), answer, secrets.token_urlsafe(24)
        self.computing = threading.Lock()  # one at a time, which bounds the memory
        self.url = f"http://{_ADDRESS}:{self.server_address[1]}/{self.token}/"


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    protocol_version, disable_nagle_algorithm, timeout = "HTTP/1.1", True, 60

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        token, _, route = path.removeprefix("/").partition("/")
        # Any port will do, since ssh may forward another.
        if self.headers.get("Host", "").rsplit(":", 1)[0] not in (_ADDRESS, "localhost", "[::1]"):
            self._refuse(HTTPStatus.FORBIDDEN, f"Open this page at {_ADDRESS} or localhost.")
        elif not hmac.compare_digest(token.encode(), self.server.token.encode()):
            self._refuse(HTTPStatus.FORBIDDEN, "Open the whole address that the command printed, with its token.")
        elif route == "":
            self._send(HTTPStatus.OK, "text/html; charset=utf-8", self.server.page)
        elif route == "ask":
            self._ask(unquote(query))
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _ask(self, request: str) -> None:
        try:
            with self.server.computing:
                content = self.server.answer(json.loads(request))
        except TooLargeError as error:
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error))
        except (ValueError, RecursionError) as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except (RuntimeError, MemoryError) as error:
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        else:
            self._send(HTTPStatus.OK, "application/octet-stream", content)

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(status, "text/plain; charset=utf-8", reason.encode(errors="replace"))

    def _send(self, status: HTTPStatus, kind: str, content: bytes) -> None:
        self.send_response(status)
        for name, value in {**_HEADERS, "Content-Type": kind, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the tab was closed
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Prints nothing: there are thousands of requests, and each has the token in it."""
