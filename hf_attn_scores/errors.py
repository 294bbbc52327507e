"""Warnings, raised at the user's own line."""

import os
import sys
import warnings

import torch
import transformers

_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__, transformers.__file__))
_already_said: set[str] = set()


class PerformanceWarning(UserWarning):
    """The result is right, but it takes a slow path or memory that is quadratic in length."""


def warn(message: str, category: type[Warning] = PerformanceWarning) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_once(message: str, category: type[Warning] = PerformanceWarning) -> None:
    if message not in _already_said:
        _already_said.add(message)
        warn(message, category)
