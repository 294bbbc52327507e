"""Tells the user what a file holds that its text lacks."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from ..terminal import printable


def report_unread(path: Path, notes: Sequence[str]) -> None:
    if notes:
        print(printable(f"Not read in {path}: {'; '.join(notes)}."), file=sys.stderr)
