"""Shows a live page in a notebook, and answers its requests from the kernel."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from . import packing


class ExplorerWidget(anywidget.AnyWidget):
    _esm = packing.asset("widget.js")
    frame = traitlets.Dict().tag(sync=True)  # the attributes of the page's iframe
    still = traitlets.Unicode().tag(sync=True)  # the class of the picture that stands in for a dead widget

    def __init__(self, page: str, answer: Callable[[Any], bytes]) -> None:
        super().__init__(frame={**packing.FRAME, "srcdoc": page}, still=f"hfa-still-{uuid.uuid4().hex}")
        self._answer = answer
        self.on_msg(self._reply)

    def _reply(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        try:
            self.send({"id": message["id"]}, [self._answer(message["request"])])
        except (ValueError, RuntimeError, MemoryError) as error:  # a notebook shows no error of a callback's
            self.send({"id": message["id"], "error": str(error)})
