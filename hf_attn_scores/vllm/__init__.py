"""Captures attention from vLLM, offline and served. Importing this does not import vLLM, so a client needs none."""

from .client import fetch
from .offline import generate
from .worker import Worker

__all__ = ["Worker", "fetch", "generate"]
