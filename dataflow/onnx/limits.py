"""Bounds on what a file may ask for. They lie well above any streaming model."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dataflow.errors import GraphError
from dataflow.graph.array_limit import TENSOR_BYTES
from dataflow.kernels.ir.sizes import Dim, is_fixed

FILE_BYTES = 2**31 - 1
"""Protocol Buffers' own limit."""
WEIGHT_BYTES = 2**33
NODES = 200_000
"""With functions expanded and loops unrolled."""
NESTING = 24
"""Of bodies and functions together."""
RANK = 32


class Unsupported(GraphError):
    """Import declines the model, which may be sound. Any other error says that it cannot run."""


def check_tensor(what: str, shape: Iterable[Dim | None], itemsize: int = 8) -> None:
    """Call it before making an array whose size the file chose."""
    sizes = [None if size is None or not is_fixed(size) else int(size) for size in shape]
    if len(sizes) > RANK:
        raise Unsupported(f"{what} has {len(sizes):,} axes, past the limit of {RANK}; {_REMEDY}")
    # An empty tensor counts as its other axes, since tables of positions are made for those.
    needed = math.prod(abs(size or 1) for size in sizes) * itemsize
    if needed > TENSOR_BYTES:
        raise Unsupported(
            f"{what} of shape {tuple(sizes)} takes {needed:,} bytes, past the limit of "
            f"{TENSOR_BYTES:,} for one tensor; {_REMEDY}"
        )


def check_weights(total: int) -> None:
    if total > WEIGHT_BYTES:
        raise Unsupported(
            f"its weights take {total:,} bytes, past the limit of {WEIGHT_BYTES:,}; {_REMEDY}"
        )


def check_nodes(count: int) -> None:
    if count > NODES:
        raise Unsupported(f"it expands to more than the limit of {NODES:,} nodes; {_REMEDY}")


def check_nesting(depth: int) -> None:
    if depth > NESTING:
        raise Unsupported(
            f"its bodies and functions nest deeper than the limit of {NESTING}, or a function "
            f"calls itself; {_REMEDY}"
        )


_REMEDY = "check that the file is sound, or export a smaller model"
