"""AttentionMap: the lazy tensor, its operations, its readouts and its file format."""

from . import dispatch  # noqa: F401  (it and `tensor` need each other, and it has to start)
