"""The type of one token."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

import attrs
import numpy as np
from numpy.typing import NDArray

from dataflow.errors import GraphError
from dataflow.kernels.ir.sizes import Dim, Size

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int | None, ...]
Dims: TypeAlias = tuple[Dim, ...]
"""A shape with an expression for each size that varies. `symbols.py` tells of those."""

NUMERIC_KINDS = "biufc"
_MOST_AXES = 64


@attrs.frozen
class TokenType:
    """An array's shape and dtype, or else `bytes` or `object` with no shape.

    A dimension of None varies from token to token. An array's shape is None if its rank does.
    """

    shape: Shape | None
    """None for a size that varies, or for the whole if the rank does."""
    dtype: Any
    """A NumPy dtype, `bytes` or `object`."""

    @property
    def is_array(self) -> bool:
        return isinstance(self.dtype, np.dtype)

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def dims(self) -> Shape:
        """The shape, for code that needs the rank to be known."""
        if self.shape is None:
            raise GraphError(
                f"expected an array of known rank, got {self}; "
                "declare shape= and dtype= on the input or the operator that makes it"
            )
        return self.shape

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, for code that has made sure that it is fixed."""
        return tuple(n or 0 for n in self.dims)

    @property
    def size(self) -> int | None:
        return math.prod(self.sizes) if self.is_fixed else None

    def without_sizes(self) -> TokenType:
        """As a value has it. Only on its way through a type rule does a shape hold expressions."""
        if self.shape is None or Size not in map(type, self.shape):
            return self
        return TokenType(tuple(n if type(n) is int else None for n in self.shape), self.dtype)

    def admits_shape(self, shape: Shape) -> bool:
        """Whether every array of `shape` has this type's shape."""
        if self.shape is None or self.shape == shape:
            return True
        return len(shape) == len(self.shape) and all(
            mine is None or mine == theirs for mine, theirs in zip(self.shape, shape, strict=True)
        )

    def admits(self, other: TokenType) -> bool:
        """Whether every token of type `other` has this type."""
        if self.dtype is object:
            return True
        if self.is_array != other.is_array or self.dtype != other.dtype:
            return False
        return self.shape is None or (other.shape is not None and self.admits_shape(other.shape))

    def widened(self, other: TokenType) -> TokenType:
        """The narrowest type that admits both."""
        if self.is_array != other.is_array or self.dtype != other.dtype:
            return ANY
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return TokenType(None, self.dtype)
        pairs = zip(self.shape, other.shape, strict=True)
        return TokenType(tuple(a if a == b else None for a, b in pairs), self.dtype)

    def overlaps(self, other: TokenType) -> bool:
        """Whether some token has both types."""
        if self.dtype is object or other.dtype is object:
            return True
        if self.is_array != other.is_array or self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None:
            return True
        return len(self.shape) == len(other.shape) and all(
            None in pair or pair[0] == pair[1] for pair in zip(self.shape, other.shape, strict=True)
        )

    @property
    def brief(self) -> str:
        """For tables and drawings, as in `float32[1, ?]`."""
        if not self.is_array:
            return "bytes" if self.dtype is bytes else "object"
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.dtype}[{', '.join(map(str, sizes))}]"

    def __str__(self) -> str:
        if not self.is_array:
            return "bytes" if self.dtype is bytes else "any object"
        shape = "any shape" if self.shape is None else f"shape {self.shape}"
        return f"{self.dtype} of {shape}"


ANY = TokenType(None, object)
BYTES = TokenType(None, bytes)


def sized_type(dims: Sequence[Dim | None], dtype: Any) -> TokenType:
    """One that is on its way into a type rule or out of it, and so may hold expressions."""
    return TokenType(cast(Shape, tuple(dims)), dtype)


def type_of(token: object) -> TokenType:
    if isinstance(token, np.ndarray | np.generic) and token.dtype.kind in NUMERIC_KINDS:
        return TokenType(token.shape, token.dtype)
    return BYTES if isinstance(token, bytes) else ANY


def has_masked(data: Any, depth: int = _MOST_AXES) -> bool:
    """Whether a mask hides any element, in an array or in lists of them."""
    masks = sys.modules.get("numpy.ma")  # NumPy loads it on first use, and slowly
    if masks is None:
        return False
    if isinstance(data, list | tuple):
        is_flat = not depth or {float, int}.issuperset(map(type, data))
        return not is_flat and any(has_masked(item, depth - 1) for item in data)
    return isinstance(data, masks.MaskedArray) and bool(masks.is_masked(data))


def loose_array(data: Any) -> Array:
    """For a check of its dtype to follow: what is ragged or masked makes an array of objects."""
    try:
        return np.asarray(None if has_masked(data) else data)
    except (TypeError, ValueError):
        return np.asarray(None)


def declare_type(where: str, shape: Iterable[int | None] | int | None, dtype: Any) -> TokenType:
    """Check a user's `shape=` and `dtype=`."""
    if dtype is bytes or dtype is object:
        if shape is not None:
            raise GraphError(
                f"{where}: {dtype.__name__} tokens have no shape, got {shape!r}; leave shape= out"
            )
        return TokenType(None, dtype)
    try:
        numeric = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        numeric = np.dtype(object)
    if dtype is None or numeric.kind not in NUMERIC_KINDS:
        raise GraphError(
            f"{where}: expected a numeric dtype, bytes or object, got {dtype!r}; "
            "write it like dtype='float32'"
        )
    return TokenType(
        None if shape is None else _declare_shape(where, shape), np.dtype(numeric.name)
    )


def _declare_shape(where: str, shape: Iterable[int | None] | int) -> Shape:
    dims = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if not all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in dims):
        raise GraphError(
            f"{where}: expected a shape of sizes from 0 up, got {shape!r}; "
            "write None for a dimension that varies"
        )
    return tuple(None if n is None else int(n) for n in dims)


def declare_names(shape: Any) -> tuple[Any, tuple[str | None, ...]]:
    """An input's `shape=` with None for each name, and the name of each axis."""
    if not isinstance(shape, Iterable) or isinstance(shape, str):
        return shape, ()
    given = tuple(shape)
    names = tuple(n if isinstance(n, str) and n.isidentifier() else None for n in given)
    plain = tuple(None if name else n for n, name in zip(given, names, strict=True))
    return plain, names


def declare_count(where: str, count: object, least: int = 1) -> int:
    """Check a user's whole-number argument."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < least:
        raise GraphError(f"{where} must be a whole number from {least} up, got {count!r}")
    return int(count)
