"""The torch operations that are built from simpler ones on the maps themselves. Importing a module registers them."""

from . import contractions, creation, losses, merged, ranks, reshapes, rows, synonyms

__all__ = ["contractions", "creation", "losses", "merged", "ranks", "reshapes", "rows", "synonyms"]
