"""The torch calls on a map, in a file for each subject. Importing a file enters its rules in the table."""

from . import (  # noqa: F401
    autograd,
    contractions,
    conversions,
    creation,
    elementwise,
    exports,
    indexing,
    joining,
    losses,
    pooling,
    products,
    ranks,
    reductions,
    reshapes,
    rows,
    shapes,
)
