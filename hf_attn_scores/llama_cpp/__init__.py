"""Captures attention from a ``llama_cpp.Llama``. Importing this does not import llama-cpp-python."""

import sys

from . import attentions
from .attentions import capture

__all__ = ["capture"]

sys.modules[f"{__name__}.capturing"] = attentions  # the name in the pickles of version 0.1.0
