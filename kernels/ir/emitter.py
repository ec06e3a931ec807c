"""The builder's first half: constants, views that need a bound, maps, reductions and copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import (
    BOOL,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    NARROW,
    PARTIAL_SUMS,
    POSITIONS,
    PREDICATES,
    Array,
    Bound,
    Buffer,
    Check,
    DType,
    Gather,
    Index,
    Instruction,
    Map,
    Reduce,
    Scatter,
    Shape,
    Tensor,
    Unsupported,
    Work,
    dense_strides,
    supports,
)
from dataflow.kernels.ir.sizes import Dim, Size, SizeError, at_most, is_fixed
from dataflow.kernels.ir.views import as_slices, laid_out_like, reshaped_strides

_FOLDS = {"sum": "add", "max": "maximum", "min": "minimum"}
_MOST_KNOWN_ZEROS = 1 << 20
_MOST_WIDENED = 4096
"""A narrow constant of more elements is widened as it is read."""


class Emitter:
    """Collects instructions. Each takes the `path` that is set at the time."""

    def __init__(self) -> None:
        self.path = ""
        self.known_zeros: dict[Buffer, Array] = {}
        self.maps: dict[Buffer, Map] = {}
        """The buffers that one map writes all of."""
        self._instructions: list[Work] = []
        self._bounds: dict[tuple[Dim, bool], Bound] = {}
        self._checks: list[Check] = []
        self._evidence: list[Tensor] = []
        """For each check, whether each element passed, and each element's number."""

    def add(self, instruction: Instruction) -> Tensor:
        result = instruction.result
        if result.size:
            self._instructions.append(instruction)
            if isinstance(instruction, Map) and result.size == result.buffer.size:
                self.maps[result.buffer] = instruction
        return result

    def copy(self, destination: Tensor, source: Tensor) -> Tensor:
        return self.add(Map(self.path, destination, (source,), "cast"))

    def placeholder(self, shape: Sequence[Dim], dtype: DTypeLike) -> Tensor:
        """A tensor to name in `finish` as an input, a parameter or a state's previous value."""
        return Tensor.new(shape, held(dtype))

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor of `data`, which must not change until the routine is compiled."""
        array = np.asarray(data, dtype)
        if not array.flags.c_contiguous:
            order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            if (stored := array.transpose(order)).flags.c_contiguous:  # and so needs no copy
                return self.constant(stored).transpose(np.argsort(order).tolist())
        flat = np.asarray(array, order="C").reshape(-1)
        return Tensor.whole(Buffer(held(array.dtype), array.size, flat), array.shape)

    def arange(self, count: Dim, dtype: DTypeLike = INT64) -> Tensor:
        """0, 1, and so on up to `count`."""
        if is_fixed(count):
            return self.constant(np.arange(int(count)), dtype)
        return self.cast(self.map("add", Tensor.whole(POSITIONS, [count]), 0), dtype)

    def sizes(self, dims: Any) -> Tensor:
        """An int64 tensor of one size, or of sizes in lists."""
        array = np.array(dims, object)
        if is_fixed(*array.flat):
            return self.constant(array, INT64)
        each = [self.map("add", Tensor(POSITIONS, dim, (1,), (0,)), 0) for dim in array.flat]
        return self.reshape(self.concatenate(each), array.shape)

    def expect(
        self,
        low: Dim,
        high: Dim,
        message: str,
        *shown: Dim | Shape,
        error: type[Exception] = SizeError,
    ) -> None:
        """Refuse a token unless low <= high, before anything runs. `shown` goes in for `{}`."""
        if not at_most(low, high):
            bound = Bound(self.path, high - low, message, shown, error.__name__)
            self._bounds.setdefault((bound.slack, False), bound)

    def expect_equal(self, first: Dim, second: Dim, message: str, *shown: Dim | Shape) -> None:
        if first != second:
            bound = Bound(self.path, first - second, message, shown, is_exact=True)
            self._bounds.setdefault((bound.slack, True), bound)

    def conform(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """`x` under another expression of its shape. A token for which they differ is refused."""
        if (wanted := tuple(shape)) == x.shape:
            return x
        for have, want in zip(x.shape, wanted, strict=True):
            if have != want and is_fixed(have, want):
                raise ValueError(f"expected shape {wanted}, got {x.shape}")
            message = "expected shape {}, got {}; give inputs whose sizes agree"
            self.expect_equal(have, want, message, wanted, x.shape)
        return attrs.evolve(x, shape=wanted)

    def broadcast(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """`x.broadcast_to(shape)`, for sizes that may or may not turn out to be 1."""
        wanted, dims, strides = tuple(shape), list(x.shape), list(x.strides)
        for axis in range(-min(x.ndim, len(wanted)), 0):
            have, want = x.shape[axis], wanted[axis]
            if have not in (1, want) and not is_fixed(have, want):
                moves = sizes.minimum(abs(have - 1), 1)
                message = "shape {} does not broadcast to {}; give inputs whose sizes agree"
                self.expect(moves * abs(have - want), 0, message, x.shape, wanted)
                dims[axis], strides[axis] = want, strides[axis] * moves
        return Tensor(x.buffer, x.offset, tuple(dims), tuple(strides)).broadcast_to(wanted)

    def index(self, x: Tensor, key: Sequence[Index]) -> Tensor:
        """`x[key]`, for integers that may or may not turn out to be in range."""
        skipped = x.ndim - sum(item is not None and item is not ... for item in key)
        axis, rest = 0, list(key)
        for place, item in enumerate(key):
            if isinstance(item, int | Size) and not is_fixed(item, size := x.shape[axis]):
                message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
                self.expect(-size, item, message, item, size, error=IndexError)
                self.expect(item, size - 1, message, item, size, error=IndexError)
                is_negative = sizes.minimum(sizes.maximum(-item, 0), 1)
                x, rest[place] = x.part(axis, item + is_negative * size, 1), 0
            axis += skipped if item is ... else item is not None
        return x[tuple(rest)]

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """As `numpy.reshape`. It copies only if no view has that shape."""
        rest = sizes.product(size for size in shape if size != -1) or 1
        dims = tuple(x.size // rest if size == -1 else sizes.as_dim(size) for size in shape)
        if (size := sizes.product(dims)) != x.size:
            if is_fixed(size, x.size):
                raise ValueError(f"shape {x.shape} does not reshape to {tuple(shape)}")
            message = "shape {} does not reshape to {}; check the sizes of the inputs"
            self.expect_equal(size, x.size, message, x.shape, tuple(shape))
            x = self.contiguous(x)
        for each in dims:
            self.expect(0, each, "expected sizes from 0 up, got shape {}", dims)
        strides = reshaped_strides(x, dims)
        if strides is None:
            x, strides = self.contiguous(x), dense_strides(dims)
        return Tensor(x.buffer, x.offset, dims, strides)

    def contiguous(self, x: Tensor) -> Tensor:
        """`x` in row-major order."""
        if x.is_contiguous:
            return x
        if x.known is not None:
            return self.constant(np.asarray(x.known, order="C"))
        return self.copy(Tensor.new(x.shape, x.dtype), x)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """As `astype`. NaN, or a float out of an integer type's range, gives its least value."""
        if x.dtype == dtype:
            return x
        if x.dtype == FLOAT64 and dtype == FLOAT16:
            raise Unsupported("native code would round float64 to float16 twice")
        stays_narrow = x.dtype in NARROW and not at_most(x.buffer.size, _MOST_WIDENED)
        if x.known is not None and np.can_cast(x.dtype, dtype) and not stays_narrow:
            return self.constant(x.known, dtype)
        return self.copy(laid_out_like([x], x.shape, held(dtype)), x)

    def map(self, function: str, *operands: Tensor | float | Size) -> Tensor:
        """Apply the NumPy ufunc of that name, with broadcasting.

        There is no promotion: `cast` the tensors to one dtype, which numbers and sizes then take.
        Beside NumPy's names there are "sigmoid", "multiply_add" (a * b + c, rounded once),
        "select" (`numpy.where`, whose first operand is bool) and "wrap_angle" (a float32's value,
        in float64, less whole turns if it is over 2^44).
        """
        conditions = 1 if function == "select" else 0
        dtype = shared_dtype(function, operands[conditions:])
        tensors = [self._as_tensor(x, dtype) for x in operands]
        if dtype in NARROW and not conditions:
            wide = self.map(function, *(self.cast(x, widened(dtype)) for x in tensors))
            return wide if function in PREDICATES else self.cast(wide, dtype)
        tensors[:conditions] = [self.cast(x, BOOL) for x in tensors[:conditions]]
        shape = broadcast_shapes(*(x.shape for x in tensors))
        spread = tuple(self.broadcast(x, shape) for x in tensors)
        result = laid_out_like(spread, shape, BOOL if function in PREDICATES else dtype)
        return self.add(Map(self.path, result, spread, function))

    def reduce(
        self,
        function: str,
        x: Tensor,
        axes: Sequence[int],
        keepdims: bool = False,
        *,
        may_be_empty: bool = False,
    ) -> Tensor:
        """The "sum", "max" or "min" over `axes`, in the dtype of `x`.

        With `may_be_empty`, the "max" or "min" of nothing is the dtype's least or greatest value.
        """
        if (dtype := shared_dtype(function, [x])) in NARROW:
            wide = self.cast(x, widened(dtype))
            return self.cast(
                self.reduce(function, wide, axes, keepdims, may_be_empty=may_be_empty), dtype
            )
        folded = sorted({range(x.ndim)[axis] for axis in axes})
        kept = [axis for axis in range(x.ndim) if axis not in folded]
        ordered = x.transpose([*kept, *folded])
        count = sizes.product(ordered.shape[len(kept) :])
        if function != "sum" and not may_be_empty:
            message = f"{function} over an empty axis of shape {{}} has no value"
            if count == 0:
                raise ValueError(message.format(x.shape))
            self.expect(1, count, message, x.shape)
        if count == 0:
            nothing = identity(_FOLDS[function], x.dtype)
            result = self.constant(nothing, x.dtype).broadcast_to(ordered.shape[: len(kept)])
        else:
            result = self._fold(_FOLDS[function], ordered, len(kept))
        restored = tuple(None if axis in folded else slice(None) for axis in range(x.ndim))
        return result[restored] if keepdims else result

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        """As `numpy.concatenate`, for one dtype."""
        dtype, parts = shared_dtype("cast", parts), self._agreeing(parts, axis)
        filled = [part for part in parts if part.size]
        if len(filled) == 1:
            return filled[0]
        shape = list(parts[0].shape)
        shape[axis] = sizes.total(part.shape[axis] for part in parts)
        return self._fill(laid_out_like(parts, shape, dtype), parts, axis, 0)

    def pad(
        self, x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: Tensor | float = 0
    ) -> Tensor:
        """Put (before, after) copies of `value` around each axis. For other modes use `take`."""
        for width in (width for pair in widths for width in pair):
            if is_fixed(width) and width < 0:
                raise ValueError(f"expected pad widths from 0 up, got {widths}")
            self.expect(0, width, "expected pad widths from 0 up, got {}", width)
        shape = tuple(size + a + b for size, (a, b) in zip(x.shape, widths, strict=True))
        if shape == x.shape:
            return x
        result = inside = laid_out_like([x], shape, x.dtype)
        filling = self._as_tensor(value, x.dtype)
        for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
            for edge in inside.part(axis, 0, before), inside.part(axis, before + size, after):
                self.copy(edge, filling.broadcast_to(edge.shape))
            inside = inside.part(axis, before, size)
        self.copy(inside, x)
        if value == 0 and inside.is_fixed and at_most(result.size, _MOST_KNOWN_ZEROS):
            self.known_zeros[result.buffer] = np.ones(result.size, bool)
            inside.view_of(self.known_zeros[result.buffer])[...] = False
        return result

    def take(self, x: Tensor, indices: Tensor | ArrayLike, axis: int = 0) -> Tensor:
        """As `numpy.take`. Negative indices count from the end. Those in a tensor are checked."""
        axis = range(x.ndim)[axis]
        if not isinstance(indices, Tensor) and not is_fixed(x.shape[axis], x.strides[axis]):
            if np.ndim(indices) == 0:
                return self.index(x, (*[slice(None)] * axis, np.asarray(indices).item()))
            indices = self.constant(indices, INT64)
        if isinstance(indices, Tensor):
            after = x.ndim - axis - 1
            spread = x.moveaxis(axis, -1)[(*[slice(None)] * axis, *[None] * indices.ndim)]
            return self._look_up(spread, indices[(..., *[None] * after)], axis)
        table = np.arange(int(x.shape[axis]))[np.asarray(indices, INT64).reshape(-1)]
        runs = as_slices(table)
        if runs:
            taken = self.concatenate([x.along(axis, run) for run in runs], axis)
        else:
            shape = (*x.shape[:axis], table.size, *x.shape[axis + 1 :])
            offsets = self.constant(table * int(x.strides[axis]), INT64)
            spread = offsets[(slice(None), *[None] * (x.ndim - axis - 1))].broadcast_to(shape)
            source = x.along(axis, slice(1)).broadcast_to(shape) if table.size else spread
            result = laid_out_like([x], shape, x.dtype)
            taken = self.add(Gather(self.path, result, (source, spread)))
        return self.reshape(taken, (*x.shape[:axis], *np.shape(indices), *x.shape[axis + 1 :]))

    def take_along_axis(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """As `numpy.take_along_axis`. An index out of range fails the token."""
        axis = range(x.ndim)[axis]
        return self._look_up(x.moveaxis(axis, -1)[(*[slice(None)] * axis, None)], indices, axis)

    def scatter(
        self, x: Tensor, rows: Tensor, updates: Tensor, function: str | None = None
    ) -> Tensor:
        """A copy of `x` after `x[rows] = updates`, or after "add" or another map's `ufunc.at`.

        The last of equal rows wins. Rows are checked, and may count from the end.
        """
        if shared_dtype(function or "cast", [x, updates]) in NARROW and function:
            raise Unsupported(f"native code cannot fold {x.dtype} into a scatter")
        shape, inner = (*rows.shape, *x.shape[1:]), sizes.product(x.shape[1:])
        starts = self._offsets(rows, x.shape[0], inner, 0, shape)
        if x.size == 0 or sizes.product(shape) == 0:
            return x
        offsets = self.map("add", starts[..., None], self.arange(inner))
        operands = self.contiguous(x), self.reshape(offsets, shape), self.broadcast(updates, shape)
        return self.add(Scatter(self.path, Tensor.new(x.shape, x.dtype), operands, function))

    def require(
        self,
        passed: Tensor,
        message: str,
        actual: Tensor,
        *shown: Dim,
        error: type[Exception] = IndexError,
    ) -> None:
        """Fail the token unless all have `passed`. An integer of `actual` goes in for `{}`.

        The routine runs on regardless, so what follows must be safe for any value.
        """
        if passed.size:
            self._checks.append(Check(self.path, message, shown, error.__name__))
            self._evidence += passed, self.broadcast(actual, passed.shape)

    def _as_tensor(self, x: Tensor | float | Size, dtype: DType) -> Tensor:
        if isinstance(x, Tensor):
            return x
        return self.cast(self.sizes(x), dtype) if isinstance(x, Size) else self.constant(x, dtype)

    def _agreeing(self, parts: Sequence[Tensor], axis: int) -> list[Tensor]:
        """The parts, with the same expressions for their sizes on all other axes."""
        shape = [common_size(*dims) for dims in zip(*(part.shape for part in parts), strict=True)]
        agreeing = []
        for part in parts:
            shape[axis] = part.shape[axis]
            agreeing.append(self.conform(part, shape))
        return agreeing

    def _fill(self, result: Tensor, parts: Sequence[Tensor], axis: int, start: Dim) -> Tensor:
        for part in parts:
            self.copy(result.part(axis, start, part.shape[axis]), part)
            start += part.shape[axis]
        return result

    def _look_up(self, rows: Tensor, indices: Tensor, axis: int) -> Tensor:
        """rows[..., index], broadcasting."""
        shape = broadcast_shapes(rows.shape[:-1], indices.shape)
        offsets = self._offsets(indices, rows.shape[-1], rows.strides[-1], axis, shape)
        if rows.size == 0:
            return self.constant(0, rows.dtype).broadcast_to(shape)
        operands = self.broadcast(rows.at(-1, 0), shape), self.broadcast(offsets, shape)
        return self.add(Gather(self.path, Tensor.new(shape, rows.dtype), operands))

    def _offsets(self, indices: Tensor, size: Dim, stride: Dim, axis: int, shape: Shape) -> Tensor:
        """For accesses of `shape` along an axis. A bad index is taken as 0, and fails the token."""
        indices = self.cast(indices, INT64)
        valid = self.map(
            "logical_and",
            self.map("greater_equal", indices, -size),
            self.map("less", indices, size),
        )
        message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
        self.require(valid, message, indices, size)
        if size:
            message = f"every index is out of bounds for axis {axis} with size 0"
            self.expect(sizes.minimum(sizes.product(shape), 1), size, message, error=IndexError)
        wrapped = self.map(
            "select", self.map("less", indices, 0), self.map("add", indices, size), indices
        )
        return self.map("multiply", self.map("select", valid, wrapped, 0), stride)

    def _fold(self, function: str, x: Tensor, kept: int) -> Tensor:
        """The order of the terms follows from the shape alone, and never from the strides."""
        x = x[(*[slice(None)] * kept, *(0 if n == 1 else slice(None) for n in x.shape[kept:]))]
        if x.ndim == kept:
            return x
        least = 2 * PARTIAL_SUMS
        is_long = not at_most(sizes.product(x.shape[kept:]), least - 1)
        while is_long and x.ndim > kept + 1 and at_most(x.shape[-1], least - 1):
            x = self.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
        first = Tensor(x.buffer, x.offset, x.shape[:kept], x.strides[:kept])
        result = laid_out_like([first], first.shape, x.dtype)
        return self.add(Reduce(self.path, result, (x,), function, is_long))


def broadcast_shapes(*shapes: Shape) -> Shape:
    distinct = [shape for shape in dict.fromkeys(shapes) if shape]
    if len(distinct) <= 1:
        return distinct[0] if distinct else ()
    rank = max(map(len, distinct))
    aligned = ((1,) * (rank - len(shape)) + shape for shape in distinct)
    return tuple(sizes.broadcast(*dims) for dims in zip(*aligned, strict=True))


def common_size(*dims: Dim) -> Dim:
    """The simplest expression of sizes that must be equal."""
    return min(dims, key=lambda dim: len(str(dim)) if isinstance(dim, Size) else 0)


def identity(function: str, dtype: DType) -> float:
    """What a fold by "add", "maximum" or "minimum" starts from."""
    if function == "add":
        return 0
    if dtype.kind == "i":
        return int(np.iinfo(dtype).min if function == "maximum" else np.iinfo(dtype).max)
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    return lowest if function == "maximum" else highest


def widened(dtype: DType) -> DType:
    return FLOAT32 if dtype.kind == "f" else INT32


def held(dtype: DTypeLike) -> DType:
    if np.dtype(dtype) not in DTYPES:
        raise Unsupported(f"native code cannot hold {np.dtype(dtype)}")
    return np.dtype(dtype)


def shared_dtype(function: str, operands: Sequence[object]) -> DType:
    dtypes = list({x.dtype for x in operands if isinstance(x, Tensor)})
    if len(dtypes) != 1 or not supports(function, dtypes[0]):
        raise Unsupported(f"{function!r} takes tensors of one dtype that it supports, got {dtypes}")
    return dtypes[0]
