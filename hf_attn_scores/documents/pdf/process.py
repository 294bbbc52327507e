"""Runs PDFium in a child process, as it has no limits of its own: a small file can make it fill the memory or spin."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

from ..document import Document
from ..kinds import PictureError
from .pages import RefusalError, read_pages
from .rendering import Rendering, render_pages

Result = TypeVar("Result")

MOST_MEMORY, MOST_SECONDS_A_PAGE = 1 << 30, 30
_REMEDY = "Print the pages that you need to a new PDF."
# The child's stand-in for the top package skips its __init__, which takes seconds to import torch.
_CHILD = """
import sys
folder, package, module, *sys.path = sys.argv[1:]
sys.modules[package] = type(sys)(package)
sys.modules[package].__path__ = [folder]
__import__(module, fromlist=["serve"]).serve()
"""


def read_pdf(data: bytes) -> Document:
    """Reads a PDF. The message of a `ValueError` continues a sentence that starts with the file's name."""
    document = _in_a_child(read_pages, data)
    document._pdf = data
    return document


def render_pdf(data: bytes, numbers: list[int] | None, longest_side: int) -> list[Rendering]:
    """Draws some pages, or all. It raises as `read_pdf` does."""
    return _in_a_child(render_pages, data, numbers, longest_side)


def _in_a_child(work: Callable[..., Result], *given: Any) -> Result:
    arguments = [str(Path(__file__).parents[2]), __name__.partition(".")[0], __name__, *map(str, sys.path)]
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        pickle.dump((work, given), source)
        source.seek(0)
        command = [sys.executable, "-c", _CHILD, *arguments]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # numpy reserves memory for each thread
        with subprocess.Popen(command, stdin=source, stdout=result, stderr=log, env=environment) as child:
            try:
                _watch(child, lambda: os.fstat(result.fileno()).st_size)
            finally:
                child.kill()
        if child.returncode:
            log.seek(0)
            cause = log.read().decode(errors="replace").strip().rpartition("\n")[2] or f"status {child.returncode}"
            raise ValueError(
                f"could not be read as a PDF: it is damaged, or needs more memory than there is ({cause}). {_REMEDY}"
            )
        result.seek(0)
        outcome: Result | ValueError = pickle.loads(result.read().lstrip(b"."))
    if isinstance(outcome, ValueError):
        raise outcome
    return outcome


def _watch(child: subprocess.Popen[bytes], progress: Callable[[], int]) -> None:
    """Waits for the child, and raises once it is past a limit."""
    done, since = 0, time.monotonic()
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):  # it has just ended
            if psutil.Process(child.pid).memory_info().rss > MOST_MEMORY:
                raise ValueError(f"takes more than {MOST_MEMORY >> 20:,} MiB to unpack, which is the limit. {_REMEDY}")
        if progress() > done:
            done, since = progress(), time.monotonic()
        if time.monotonic() - since > MOST_SECONDS_A_PAGE:
            raise ValueError(
                f"has a page that takes more than {MOST_SECONDS_A_PAGE} seconds to read, which is the limit. {_REMEDY}"
            )
        time.sleep(0.01)


def serve() -> None:
    """The child's side: reads its task from standard input, and writes a dot for each page and then the outcome."""
    work, given = pickle.load(sys.stdin.buffer)
    try:
        outcome = work(*given, on_page=lambda: os.write(sys.stdout.fileno(), b"."))
    except (RefusalError, PictureError) as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
