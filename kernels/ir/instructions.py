"""The instruction set of native regions. A routine describes the work for one token.

Data lives in flat buffers, and a tensor is a strided view of one. Each element of a buffer is
written once, before any of the buffer is read, so instructions may run in any order that respects
their operands. Only a `Repeat` writes an element again, over the first value of what it carries.
That must come after the first write, read or not, so such a buffer counts among its operands too.
Nothing here knows of lanes, steps or processors.

Sizes, offsets and strides may vary, as expressions over the sizes of a routine's inputs. A view is
within its buffer for all values of them that keep the routine's `Bound`s, which are checked before
any instruction runs. A tensor's own methods raise `Varies` where they would need a bound, and the
builder has forms of them that add one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.sizes import Dim, Size, SizeError, Varies

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Dim, ...]
Index: TypeAlias = "Dim | slice | EllipsisType | None"

BOOL, INT32, INT64, FLOAT32, FLOAT64 = _WIDE = tuple(
    map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
)
INT8, UINT8, INT16, FLOAT16 = NARROW = tuple(map(np.dtype, ("int8", "uint8", "int16", "float16")))
"""These are stored, moved, compared and converted. Arithmetic needs a wider dtype."""
DTYPES = (*_WIDE, *NARROW)
_FLOATS = (FLOAT32, FLOAT64)
_NUMBERS = (INT32, INT64, *_FLOATS)

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
LOGIC = ("logical_and", "logical_or", "logical_xor", "logical_not")
PREDICATES = (*COMPARISONS, *LOGIC, "isnan")
"""The functions that give bool."""

_OPERAND_DTYPES = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "absolute"), _NUMBERS),
    **dict.fromkeys(("multiply_add", "sum", "matmul"), _NUMBERS),
    **dict.fromkeys(("divide", "sqrt", "floor", "ceil", "rint", "trunc"), _FLOATS),
    **dict.fromkeys(("exp", "log", "tanh", "sigmoid"), _FLOATS),
    "wrap_angle": (FLOAT64,),
    "wrap_double_angle": (FLOAT64,),  # for any float64, and not only a float32's value
    "fmod": _FLOATS,
    **dict.fromkeys(("left_shift", "right_shift"), (INT32, INT64)),  # by less than the width
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "invert"), (BOOL, INT32, INT64)),
    **dict.fromkeys((*PREDICATES, "maximum", "minimum", "max", "min", "select", "cast"), DTYPES),
}


class Unsupported(ValueError):
    """Native code has no such function for these dtypes."""


def supports(function: str, dtype: DTypeLike) -> bool:
    """Whether a map's function, a reduction's, or "matmul" takes operands of `dtype`."""
    return np.dtype(dtype) in _OPERAND_DTYPES.get(function, ())


@functools.lru_cache(1024)
def dense_strides(shape: Shape) -> Shape:
    return tuple(sizes.product(shape[axis + 1 :]) for axis in range(len(shape)))


@attrs.frozen(eq=False)
class Blocks:
    """How to decode a matrix of weights [columns, depth], whose codes of `bits` lie low bits first.

    Each run of `size` along the depth is (code - zero) * scale. `scales` and `zeros` are [columns,
    blocks], and with no `zeros` each is the middle code.
    """

    bits: int
    size: int
    scales: Array
    zeros: Array | None


@attrs.frozen(eq=False)
class Buffer:
    """A run of `size` elements. A constant has `data`; any other buffer is private to a token."""

    dtype: DType
    size: Dim
    data: Array | None = attrs.field(default=None, repr=False)
    blocks: Blocks | None = attrs.field(default=None, repr=False)
    """If `data` is only codes. Then it is the whole right side of a product, and nothing else."""


POSITIONS = Buffer(INT64, 1 << 60, np.empty(0, INT64))
"""A constant whose element i is i. It is in no memory, so only a map may read it."""


@attrs.frozen
class Tensor:
    """A view of a buffer. `offset` and `strides` count elements. Its methods never copy."""

    buffer: Buffer
    offset: Dim
    shape: Shape
    strides: Shape

    @classmethod
    def whole(cls, buffer: Buffer, shape: Sequence[Dim]) -> Tensor:
        dims = tuple(map(sizes.as_dim, shape))
        return cls(buffer, 0, dims, dense_strides(dims))

    @classmethod
    def new(cls, shape: Sequence[Dim], dtype: DType) -> Tensor:
        return cls.whole(Buffer(dtype, sizes.as_dim(sizes.product(shape))), shape)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return sizes.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same elements of its buffer for every token."""
        return sizes.is_fixed(self.offset, *self.shape, *self.strides)

    @property
    def fixed_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the strides, for code that has made sure that they are fixed."""
        return tuple(map(int, self.shape)), tuple(map(int, self.strides))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.offset == 0 and self.size == self.buffer.size and self.is_contiguous

    @property
    def is_constant(self) -> bool:
        return self.buffer.data is not None

    @property
    def is_number(self) -> bool:
        """Whether all its elements are one number that is known now."""
        if not self.is_constant or self.buffer is POSITIONS or not sizes.is_fixed(self.offset):
            return False
        return not any(step and n != 1 for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return self.size == 0 or all(size == 1 or mine == dense for size, mine, dense in axes)

    @property
    def known(self) -> Array | None:
        """The elements, if this is a fixed view of a constant."""
        data = self.buffer.data
        is_known = self.is_weights and self.buffer.blocks is None
        return self.view_of(data) if is_known and data is not None else None

    @property
    def is_weights(self) -> bool:
        """Whether it can be packed as the routine is compiled."""
        return self.is_constant and self.buffer is not POSITIONS and self.is_fixed

    def view_of(self, flat: Array) -> Array:
        """The same view of an array that stands for the buffer."""
        if self.size == 0:
            return np.empty(self.shape, flat.dtype)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, self.offset * flat.itemsize, strides)

    def transpose(self, axes: Sequence[int] | None = None) -> Tensor:
        """As `numpy.transpose`."""
        order = range(self.ndim)[::-1] if axes is None else [range(self.ndim)[a] for a in axes]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"expected an order of {self.ndim} axes, got {axes}")
        return self._with_axes([(self.shape[axis], self.strides[axis]) for axis in order])

    def moveaxis(self, source: int, destination: int) -> Tensor:
        """As `numpy.moveaxis`, for one axis."""
        order = list(range(self.ndim))
        order.insert(range(self.ndim)[destination], order.pop(source))
        return self.transpose(order)

    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        """As `numpy.broadcast_to`."""
        added = len(shape) - self.ndim
        axes = list(
            zip((1,) * added + self.shape, (0,) * added + self.strides, shape, strict=False)
        )
        if added < 0 or any(old not in (1, new) for old, _, new in axes):
            error = ValueError if sizes.is_fixed(*self.shape, *shape) else Varies
            raise error(f"shape {self.shape} does not broadcast to {tuple(shape)}")
        return self._with_axes([(new, stride if old == new else 0) for old, stride, new in axes])

    def windows(self, axis: int, size: int, step: int = 1, dilation: int = 1) -> Tensor:
        """Sliding windows: `axis` counts the windows, and a new last axis runs within each."""
        if min(size, step, dilation) < 1:
            raise ValueError(f"expected windows of positive measures, got {size, step, dilation}")
        axes = list(zip(self.shape, self.strides, strict=True))
        length, stride = axes[axis]
        axes[axis] = sizes.window_count(length, (size - 1) * dilation + 1, step), stride * step
        return self._with_axes([*axes, (size, stride * dilation)])

    def part(self, axis: int, start: Dim, count: Dim) -> Tensor:
        """A slice that the caller knows to lie within the axis, and so is not clamped."""
        axes = list(zip(self.shape, self.strides, strict=True))
        axes[axis] = count, self.strides[axis]
        return self._with_axes(axes, self.offset + start * self.strides[axis])

    def at(self, axis: int, position: Dim) -> Tensor:
        """An index that the caller knows to lie within the axis."""
        return self.part(axis, position, 1).along(axis, 0)

    def along(self, axis: int, index: Dim | slice) -> Tensor:
        """Index one axis."""
        return self[(*[slice(None)] * range(self.ndim)[axis], index)]

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        """NumPy's basic indexing: integers, slices of any step, None and `...`."""
        items = key if isinstance(key, tuple) else (key,)
        skipped = self.ndim - sum(item is not None and item is not ... for item in items)
        if skipped < 0:
            raise IndexError(f"{key} has too many indices for shape {self.shape}")
        remaining = zip(self.shape, self.strides, strict=True)
        offset = self.offset
        axes: list[tuple[Dim, Dim]] = []
        for item in items:
            if item is None:
                axes.append((1, 0))
            elif isinstance(item, EllipsisType):
                axes += [next(remaining) for _ in range(skipped)]
            elif isinstance(item, slice):
                size, stride = next(remaining)
                start, count, step = sizes.slice_of(size, item)
                offset += stride * start
                axes.append((count, stride * step))
            else:
                size, stride = next(remaining)
                if not -size <= item < size:
                    raise IndexError(f"index {item} is out of bounds for size {size}")
                offset += stride * (item + size if item < 0 else item)
        return self._with_axes([*axes, *remaining], offset)

    def _with_axes(self, axes: Sequence[tuple[Dim, Dim]], offset: Dim | None = None) -> Tensor:
        as_dim = sizes.as_dim
        shape = tuple([as_dim(size) for size, _ in axes])
        strides = tuple([0 if size == 1 else as_dim(stride) for size, stride in axes])
        start = self.offset if offset is None else as_dim(offset)
        return Tensor(self.buffer, start, shape, strides)


def merge_axes(shape: Sequence[Dim], *strides: Sequence[Dim]) -> tuple[Shape, list[Shape]]:
    """The fewest axes that visit the same elements of several views in the same order."""
    merged: list[tuple[Dim, Shape]] = []
    for axis, size in enumerate(shape):
        steps = tuple(each[axis] for each in strides)
        if merged and merged[-1][1] == tuple(step * size for step in steps):
            merged[-1] = merged[-1][0] * size, steps
        elif size != 1:
            merged.append((size, steps))
    fewer = tuple(size for size, _ in merged)
    return fewer, [tuple(steps[view] for _, steps in merged) for view in range(len(strides))]


@attrs.frozen(eq=False)
class Instruction:
    """Writes every element of `result`, for the node at `path`. No fixed size in it is 0."""

    path: str
    result: Tensor
    operands: tuple[Tensor, ...]

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.result,)


@attrs.frozen(eq=False)
class Map(Instruction):
    """result[i] = function(operand[i], ...), all of one shape. A copy is a "cast"."""

    function: str

    @property
    def is_copy(self) -> bool:
        return self.function == "cast" and self.result.dtype == self.operands[0].dtype


@attrs.frozen(eq=False)
class Gather(Instruction):
    """result[i] = the element offsets[i] past source[i], for operands (source, offsets)."""


@attrs.frozen(eq=False)
class Scatter(Instruction):
    """For operands (source, offsets, updates): a copy of source, in which each update in row-major
    order replaces the element at its offset, or is folded into it by a map's `function`."""

    function: str | None


PARTIAL_SUMS = 16
"""It fixes the order of sums, so it must never depend on the processor."""


@attrs.frozen(eq=False)
class Reduce(Instruction):
    """result[i] = operand[i, k] folded by a map's `function`, over k in row-major order.

    If it is `interleaved`, a term goes to one of `PARTIAL_SUMS` folds, by its position on the last
    axis modulo that number. Then the second half of them is folded onto the first, until one is
    left. Those are independent and so fast, and zeros at the end of the axis change no bit.
    """

    function: str
    interleaved: bool = False


@attrs.frozen(eq=False)
class Product(Instruction):
    """result[b, r, c] = the sum of left[b, r, k] * right[b, k, c], over k in row-major order.

    b stands for `batch` axes, k for `depth` axes, r for any number and c for one, along which the
    result is contiguous. The sum starts at zero, and takes each term with one rounding.

    Weights may be narrower than the rest. And uint8 times int8 weights gives int32, if the last
    depth axis is contiguous on the left, and a multiple of four.
    """

    batch: int
    depth: int


@attrs.frozen
class Cursor:
    """In round i, a buffer stands for `home` from element step * ((i + ahead) % period) on."""

    home: Buffer
    step: Dim
    period: Dim
    ahead: int = 0


class _Access(Protocol):
    @property
    def operands(self) -> tuple[Tensor, ...]: ...

    @property
    def results(self) -> tuple[Tensor, ...]: ...


_Inner = TypeVar("_Inner", bound=_Access, covariant=True)


@attrs.frozen(eq=False)
class Repeat(Generic[_Inner]):
    """Runs `body` `count` times. What it writes, but not through a cursor, lasts for one round."""

    path: str
    count: Dim
    body: tuple[_Inner, ...]
    cursors: Mapping[Buffer, Cursor]

    @functools.cached_property
    def results(self) -> tuple[Tensor, ...]:
        """The whole of each outer buffer that it writes."""
        written = (view.buffer for each in self.body for view in each.results)
        return self._outside(buffer for buffer in written if buffer in self.cursors)

    @functools.cached_property
    def operands(self) -> tuple[Tensor, ...]:
        """The whole of each outer buffer that it reads, or in which it carries a value."""
        written = {view.buffer for each in self.body for view in each.results}
        read = (view.buffer for each in self.body for view in each.operands)
        carried = (buffer for buffer, cursor in self.cursors.items() if cursor.ahead)
        return self._outside([*(buffer for buffer in read if buffer not in written), *carried])

    def _outside(self, buffers: Iterable[Buffer]) -> tuple[Tensor, ...]:
        homes = (self.cursors[each].home if each in self.cursors else each for each in buffers)
        return tuple(Tensor.whole(home, [home.size]) for home in dict.fromkeys(homes))


Work: TypeAlias = "Instruction | Repeat[Work]"


ERRORS: dict[str, type[Exception]] = {
    error.__name__: error for error in (IndexError, ValueError, SizeError, np.linalg.LinAlgError)
}
"""What a token that fails a check or a bound may raise."""


@attrs.frozen
class Check:
    """What a failed run-time check says. The offending number, then `shown`, go in for `{}`."""

    path: str
    message: str
    shown: Shape = ()
    error: str = "IndexError"
    """One of `ERRORS`."""


@attrs.frozen
class Bound:
    """A token's sizes must leave `slack` at 0 or more. `shown` goes in for each `{}`."""

    path: str
    slack: Dim
    message: str
    shown: tuple[Dim | Shape, ...]
    error: str = "SizeError"
    is_exact: bool = False
    """If so, `slack` must be 0."""


@attrs.frozen
class Growth:
    """A state's new value is its old one, in place, and then more along `axis`.

    There is room for `capacity` along it. The buffers of the two values are one piece of memory.
    """

    axis: int
    capacity: Size


@attrs.frozen(eq=False)
class State:
    """`previous` holds what `fed` held `delay` steps before."""

    previous: Tensor
    fed: Tensor
    delay: int
    growth: Growth | None = None


@attrs.frozen(eq=False)
class Routine:
    """One step of a region. Its inputs, parameters, states and outputs are contiguous.

    Each symbol is the size of some axis of an input, a parameter or a state's previous value.
    """

    inputs: tuple[Tensor, ...]
    parameters: tuple[Tensor, ...]
    states: tuple[State, ...]
    outputs: tuple[Tensor, ...]
    instructions: tuple[Work, ...]
    checks: tuple[Check, ...] = ()
    """If there are any, an extra last output holds the first that failed, counted from 1, or 0,
    and then the offending number."""
    bounds: tuple[Bound, ...] = ()
