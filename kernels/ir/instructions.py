"""The instruction set of native regions. A routine describes the work for one token.

Data lives in flat buffers, and a tensor is a strided view of one. Each element of a buffer is
written once, before any of the buffer is read, so instructions may run in any order that respects
their operands. Only a `Repeat` writes an element again, over the first value of what it carries.
That must come after the first write, read or not, so such a buffer counts among its operands too.
Nothing here knows of lanes, steps or processors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Index: TypeAlias = int | slice | EllipsisType | None

BOOL, INT32, INT64, FLOAT32, FLOAT64 = DTYPES = tuple(
    map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
)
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
    **dict.fromkeys(("exp", "log", "tanh", "sigmoid"), (FLOAT32,)),
    "wrap_angle": (FLOAT64,),
    "fmod": _FLOATS,
    **dict.fromkeys(("left_shift", "right_shift"), (INT32, INT64)),  # by less than the width
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "invert"), (BOOL, INT32, INT64)),
    **dict.fromkeys((*PREDICATES, "maximum", "minimum", "max", "min", "select", "cast"), DTYPES),
}


def supports(function: str, dtype: DTypeLike) -> bool:
    """Whether a map's function, a reduction's, or "matmul" takes operands of `dtype`."""
    return np.dtype(dtype) in _OPERAND_DTYPES.get(function, ())


@functools.lru_cache(1024)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@attrs.frozen(eq=False)
class Buffer:
    """A run of `size` elements. A constant has `data`; any other buffer is private to a token."""

    dtype: DType
    size: int
    data: Array | None = attrs.field(default=None, repr=False)


@attrs.frozen
class Tensor:
    """A view of a buffer. `offset` and `strides` count elements. Its methods never copy."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, buffer: Buffer, shape: Sequence[int]) -> Tensor:
        sizes = tuple(map(int, shape))
        return cls(buffer, 0, sizes, dense_strides(sizes))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer.data is not None

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return self.size == 0 or all(size == 1 or mine == dense for size, mine, dense in axes)

    @property
    def known(self) -> Array | None:
        """The elements, if this is a view of a constant."""
        return None if self.buffer.data is None else self.view_of(self.buffer.data)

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

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        """As `numpy.broadcast_to`."""
        added = len(shape) - self.ndim
        axes = list(
            zip((1,) * added + self.shape, (0,) * added + self.strides, shape, strict=False)
        )
        if added < 0 or any(old not in (1, new) for old, _, new in axes):
            raise ValueError(f"shape {self.shape} does not broadcast to {tuple(shape)}")
        return self._with_axes([(new, stride if old == new else 0) for old, stride, new in axes])

    def windows(self, axis: int, size: int, step: int = 1, dilation: int = 1) -> Tensor:
        """Sliding windows: `axis` counts the windows, and a new last axis runs within each."""
        if min(size, step, dilation) < 1:
            raise ValueError(f"expected windows of positive measures, got {size, step, dilation}")
        axes = list(zip(self.shape, self.strides, strict=True))
        length, stride = axes[axis]
        axes[axis] = len(range(0, length - (size - 1) * dilation, step)), stride * step
        return self._with_axes([*axes, (size, stride * dilation)])

    def along(self, axis: int, index: int | slice) -> Tensor:
        """Index one axis."""
        return self[(*[slice(None)] * range(self.ndim)[axis], index)]

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        """NumPy's basic indexing: integers, slices of any step, None and `...`."""
        items = key if isinstance(key, tuple) else (key,)
        skipped = self.ndim - sum(item is not None and item is not ... for item in items)
        if skipped < 0:
            raise IndexError(f"{key} has too many indices for shape {self.shape}")
        remaining = zip(self.shape, self.strides, strict=True)
        offset, axes = self.offset, []
        for item in items:
            if item is None:
                axes.append((1, 0))
            elif isinstance(item, EllipsisType):
                axes += [next(remaining) for _ in range(skipped)]
            else:
                size, stride = next(remaining)
                picked = range(size)[item]
                offset += stride * (picked.start if isinstance(picked, range) else picked)
                if isinstance(picked, range):
                    axes.append((len(picked), stride * picked.step))
        return self._with_axes([*axes, *remaining], offset)

    def _with_axes(self, axes: Sequence[tuple[int, int]], offset: int | None = None) -> Tensor:
        shape = tuple([int(size) for size, _ in axes])
        strides = tuple([0 if size == 1 else int(stride) for size, stride in axes])
        return Tensor(self.buffer, self.offset if offset is None else offset, shape, strides)


def merge_axes(
    shape: Sequence[int], *strides: Sequence[int]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The fewest axes that visit the same elements of several views in the same order."""
    merged: list[tuple[int, tuple[int, ...]]] = []
    for axis, size in enumerate(shape):
        steps = tuple(each[axis] for each in strides)
        if merged and merged[-1][1] == tuple(step * size for step in steps):
            merged[-1] = merged[-1][0] * size, steps
        elif size != 1:
            merged.append((size, steps))
    sizes = tuple(size for size, _ in merged)
    return sizes, [tuple(steps[view] for _, steps in merged) for view in range(len(strides))]


@attrs.frozen(eq=False)
class Instruction:
    """Writes every element of `result`, for the node at `path`. No tensor in it is empty."""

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
class Reduce(Instruction):
    """result[i] = operand[i, k] folded by a map's `function`, over k in row-major order."""

    function: str


@attrs.frozen(eq=False)
class Product(Instruction):
    """result[b, r, c] = the sum of left[b, r, k] * right[b, k, c], over k in row-major order.

    b stands for `batch` axes, k for `depth` axes, r for any number and c for one, along which the
    result is contiguous. The sum starts at zero, and takes each term with one rounding.
    """

    batch: int
    depth: int


@attrs.frozen
class Cursor:
    """In round i, a buffer stands for `home` from element step * ((i + ahead) % period) on."""

    home: Buffer
    step: int
    period: int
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
    count: int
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


@attrs.frozen
class Check:
    """What a failed run-time check says. The offending number takes the place of `{}`."""

    path: str
    message: str


@attrs.frozen(eq=False)
class State:
    """`previous` holds what `fed` held `delay` steps before."""

    previous: Tensor
    fed: Tensor
    delay: int


@attrs.frozen(eq=False)
class Routine:
    """One step of a region. Its inputs, parameters, states and outputs are contiguous."""

    inputs: tuple[Tensor, ...]
    parameters: tuple[Tensor, ...]
    states: tuple[State, ...]
    outputs: tuple[Tensor, ...]
    instructions: tuple[Work, ...]
    checks: tuple[Check, ...] = ()
    """If there are any, an extra last output holds the first that failed, counted from 1, or 0,
    and then the offending number."""
