"""Checks and writes the files that a command makes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from ..terminal import printable
from ..whole_files import replacing


def check_writable(path: Path | None, *sources: Path) -> None:
    """Refuses a bad output path before the model runs, so that its work is not lost."""
    if path is None:
        return
    needed = [path] * path.exists() + [path.resolve().parent] * (path.is_file() or not path.exists())
    if path.is_dir() or not path.parent.is_dir() or not all(os.access(each, os.W_OK) for each in needed):
        raise ValueError(f"Cannot write to {path}. Give a file's name in a folder that exists and is writable.")
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise ValueError(f"{path} is the input. Give another name for the output.")


def write_page(path: Path, html: str) -> None:
    write_whole(path, lambda draft: draft.write_text(html, encoding="utf-8"))


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Has `write` make the file, which appears whole or not at all. A pipe or a device is written as it is."""
    try:
        if path.exists() and not path.is_file():
            write(path)
        else:
            with replacing(path.resolve()) as draft:
                write(draft)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror or error}. Any earlier file is as it was.") from None
    print(f"Wrote {printable(str(path))}", file=sys.stderr)
