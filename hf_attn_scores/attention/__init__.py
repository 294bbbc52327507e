"""Attention as one differentiable operation, above the backends, and the public function that offers it."""

from .function import attention

__all__ = ["attention"]
