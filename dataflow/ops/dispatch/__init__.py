"""NumPy's own functions on values. Importing a family registers its implementations."""

from dataflow.ops.dispatch import (  # noqa: F401
    algebra,
    elementwise,
    indexing,
    layout,
    sequences,
    statistics,
)
