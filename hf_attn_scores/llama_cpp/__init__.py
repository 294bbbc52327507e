"""Attention from a ``llama_cpp.Llama``."""

from .capturing import capture

__all__ = ["capture"]
