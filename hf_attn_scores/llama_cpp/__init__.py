"""Captures attention from a ``llama_cpp.Llama``. Importing this does not import llama-cpp-python."""

from .attentions import capture

__all__ = ["capture"]
