"""What the families' shape rules and lowerings share.

A public function only makes its arguments `plain`. Its shape rule checks them, because an error
raised there is given the node's path and the user's line.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Node
from dataflow.graph.types import NUMERIC_KINDS
from dataflow.kernels.ir import sizes as symbolic
from dataflow.kernels.ir.builder import Builder, Tensor, supports
from dataflow.kernels.ir.sizes import Size

Operand: TypeAlias = Any
"""A value, an array, or Python numbers."""

Axes: TypeAlias = int | Sequence[int]


def is_integer(argument: Any) -> bool:
    return type(argument) is int


def integers(what: str, argument: Any, least: int | None = None) -> tuple[int, ...]:
    """Check an attribute that is one integer or several."""
    numbers = argument if isinstance(argument, tuple) else (argument,)
    if not all(is_integer(n) and (least is None or n >= least) for n in numbers):
        bound = "" if least is None else f" from {least} up"
        raise GraphError(
            f"expected whole numbers{bound} for {what}, got {argument!r}; "
            "give numbers that are known when the graph is built"
        )
    return numbers


def sizes_in(what: str, argument: Any, least: int | None = None) -> tuple[Any, ...]:
    """As `integers`, for an attribute that may hold sizes that vary."""
    given = argument if isinstance(argument, tuple) else (argument,)
    if Size not in map(type, given):
        return integers(what, argument, least)
    integers(what, tuple(n for n in given if type(n) is not Size), least)
    return given


def axis_in(rank: int, axis: Any) -> int:
    """Check one axis, and count it from the front."""
    if not is_integer(axis) or not -rank <= axis < rank:
        if rank == 0:
            raise GraphError(f"a scalar has no axes, got axis {axis!r}; add one with x[None]")
        raise GraphError(
            f"expected an axis from {-rank} to {rank - 1}, got {axis!r}; "
            f"choose one of the {rank} that there are"
        )
    return int(axis % rank)


def axes_in(rank: int, axes: Any) -> tuple[int, ...]:
    """Check one axis or several, and count them from the front. None is all of them."""
    if axes is None:
        return tuple(range(rank))
    chosen = tuple(axis_in(rank, axis) for axis in (axes if isinstance(axes, tuple) else (axes,)))
    if len(set(chosen)) < len(chosen):
        raise GraphError(f"expected distinct axes, got {axes}; name each one once")
    return chosen


def sizes_agree(*sizes: Any) -> bool:
    """Whether they may be equal."""
    return len({size for size in sizes if type(size) is int}) <= 1


def common_size(*sizes: Any) -> Any:
    """The size of dimensions that must be equal."""
    known = [size for size in sizes if size is not None]
    return next((size for size in known if type(size) is int), known[0] if known else None)


def broadcast(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    rank = max(map(len, shapes))
    aligned = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    stretched = [[size for size in sizes if size != 1] for sizes in zip(*aligned, strict=True)]
    if not all(sizes_agree(*sizes) for sizes in stretched):
        raise GraphError(
            f"expected shapes that broadcast together, got {listed(shapes)}; "
            "from the last axis back, make their sizes equal or 1"
        )
    return tuple(map(_stretched, stretched))


def _stretched(sizes: list[Any]) -> Any:
    common = common_size(*sizes) if sizes else 1
    if type(common) is not Size:
        return common
    return None if None in sizes else symbolic.broadcast(*sizes)


def cut_length(size: Any, cut: slice) -> Any:
    """The length of a slice of an axis."""
    return None if size is None else symbolic.slice_of(size, cut)[1]


def resized(shape: Sequence[Any], axis: int, *sizes: Any) -> tuple[Any, ...]:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def result_dtype(kernel: Callable[..., Any], *dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """What NumPy makes of these dtypes, found by trying one element of each."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(kernel(*(np.ones(1, dtype) for dtype in dtypes))).dtype
    except TypeError:
        raise GraphError(
            f"expected dtypes for which NumPy defines it, got {listed(dtypes)}; "
            "convert with ops.astype"
        ) from None


def computes_with(function: str) -> Callable[[Node], bool]:
    """A `lowerable` rule: native code has `function` for the dtype of the node's result."""
    return lambda node: supports(function, node.outputs[0].dtype)


def promoted(builder: Builder, *tensors: Tensor) -> list[Tensor]:
    """The tensors in the one dtype that NumPy would give them."""
    dtype = np.result_type(*(tensor.dtype for tensor in tensors))
    return [builder.cast(tensor, dtype) for tensor in tensors]


def checked_dtype(dtype: Any) -> np.dtype[Any]:
    if not isinstance(dtype, np.dtype) or dtype.kind not in NUMERIC_KINDS:
        raise GraphError(f"expected a numeric dtype, got {dtype!r}; write it like 'float32'")
    return dtype


def listed(items: Sequence[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last
