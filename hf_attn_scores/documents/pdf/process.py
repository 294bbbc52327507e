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

import psutil

from ..document import Document
from .pages import RefusalError, read_pages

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
    arguments = [str(Path(__file__).parents[2]), __name__.partition(".")[0], __name__, *map(str, sys.path)]
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        source.write(data)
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
        outcome: Document | str = pickle.loads(result.read().lstrip(b"."))
    if not isinstance(outcome, Document):
        raise ValueError(outcome)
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
    """The child's side: reads standard input, and writes a dot for each page and then the document or the refusal."""
    outcome: str
    try:
        outcome = read_pages(sys.stdin.buffer.read(), on_page=lambda: os.write(sys.stdout.fileno(), b"."))
    except RefusalError as error:
        outcome = str(error)
    pickle.dump(outcome, sys.stdout.buffer)
