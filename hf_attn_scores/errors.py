"""Warnings, raised at the user's own line."""

import os
import sys
import warnings

import torch

_LIBRARY_FOLDERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)
_already_said: set[str] = set()


class PerformanceWarning(UserWarning):
    """The result is right, but it takes a slow path or memory that is quadratic in length."""


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PerformanceWarning, stacklevel=level)


def warn_once(message: str) -> None:
    if message not in _already_said:
        _already_said.add(message)
        warn(message)
