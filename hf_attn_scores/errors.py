"""Warnings, raised at the user's own line."""

import importlib.util
import os
import sys
import warnings

# `kernels`, where it is installed, wraps the `forward` of Transformers' layers.
_SPECS = map(importlib.util.find_spec, (__package__, "torch", "transformers", "kernels"))
LIBRARY_FOLDERS = tuple(os.path.dirname(spec.origin) + os.sep for spec in _SPECS if spec and spec.origin)
_already_said: set[str] = set()


class PerformanceWarning(UserWarning):
    """Warns that a result is right, but takes a slow path or memory that is quadratic in length.

    It is given when an operation makes a large map dense, when a layer's attention cannot be seen, and when attention
    falls back to plain torch. The message says how to avoid it.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", hfa.PerformanceWarning)  # fail instead of going slowly
        ...     output = model(**tokenizer("Hello", return_tensors="pt"), output_attentions=True)
    """


def warn(message: str, category: type[Warning] = PerformanceWarning) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_once(message: str, category: type[Warning] = PerformanceWarning) -> None:
    if message not in _already_said:
        _already_said.add(message)
        warn(message, category)
