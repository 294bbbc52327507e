"""Writing a file so that it appears whole or not at all, and so that a writer that is killed leaves no litter."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX, _LOCK, _DRAFT = ".hf_attn_scores-saving-", "lock", "draft"
_SECONDS_TO_LOCK = 60
_LOCKING_ERRORS = (OSError, NotImplementedError)  # someone holds it, or the file system has no locks


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `target` if the block ends without an error."""
    for folder in target.parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(*_LOCKING_ERRORS):
            _remove_if_abandoned(folder)
    # A folder, since safetensors makes a temporary file of its own beside the one that it is given.
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=target.parent, ignore_cleanup_errors=True) as name:
        draft, lock = Path(name, _DRAFT), filelock.FileLock(Path(name, _LOCK), timeout=_SECONDS_TO_LOCK)
        with contextlib.ExitStack() as held:
            with contextlib.suppress(*_LOCKING_ERRORS):
                held.enter_context(lock)
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)


def _remove_if_abandoned(folder: Path) -> None:
    """Removes the draft of a writer that died, whose lock the system has released.

    A folder with no draft yet may be about to get its lock.
    """
    is_new = not (folder / _DRAFT).exists() and time.time() - folder.stat().st_mtime < _SECONDS_TO_LOCK
    if not (is_new or folder.is_symlink()):
        with filelock.FileLock(folder / _LOCK, timeout=0):
            pass
        shutil.rmtree(folder)
