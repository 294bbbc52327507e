"""The torch operations that a map does without going dense. Importing a module registers its handlers."""

from . import conversions, elementwise, indexing, joining, products, reductions, shapes

__all__ = ["conversions", "elementwise", "indexing", "joining", "products", "reductions", "shapes"]
