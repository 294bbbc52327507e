"""AttentionMap: the lazy tensor, its operations, its readouts and its file format."""

from .operations import dispatch  # noqa: F401, I001  (it and `tensor` need each other, and it has to start)
from .operations import contractions, creation, joining, losses, products, ranks, reductions, reshapes, rows, synonyms  # noqa: F401
