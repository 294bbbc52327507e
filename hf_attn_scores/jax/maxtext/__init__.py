"""Captures attention from MaxText on its vLLM path. Importing this imports neither."""

from .requests import capture
from .worker import Worker

__all__ = ["Worker", "capture"]
