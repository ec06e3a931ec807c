"""What an operator's `lower` rule writes its instructions with.

A rule sees one token's tensors, in their logical shapes. Indexing, `transpose`, `moveaxis`,
`broadcast_to` and `windows` are methods of `Tensor`, and are free. Results are laid out in memory
like their operands, and neighbouring maps and copies run as one loop, so a rule need not think
about either. A convolution of x[n, c, t] with weight[o, c, k] is:

    windows = builder.pad(x, [(0, 0), (0, 0), (1, 1)]).windows(2, size=3)   # [n, c, t, k]
    rows = windows.moveaxis(1, 2)                                           # [n, t, c, k]
    builder.contract(rows, weight.moveaxis(0, -1), depth=2).moveaxis(-1, 1) # [n, o, t]

Groups are a batch axis of `contract`. Ask `supports(function, dtype)` in `lowerable`. Misuse is a
fault in the rule, and raises `ValueError`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dataflow.kernels.ir import products
from dataflow.kernels.ir.instructions import (
    BOOL,
    DTYPES,
    INT64,
    PREDICATES,
    Array,
    Buffer,
    Check,
    DType,
    Gather,
    Instruction,
    Map,
    Reduce,
    Routine,
    State,
    Tensor,
    Work,
    dense_strides,
    merge_axes,
    supports,
)
from dataflow.kernels.ir.scanning import Scan
from dataflow.kernels.ir.views import (
    as_slices,
    laid_out_like,
    memory_order,
    reshaped_strides,
    rotated,
)

__all__ = ["Builder", "Tensor", "supports"]

Body: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""From the carried values and this round's slices, to the next carried values and the results."""

_FOLDS = {"sum": "add", "max": "maximum", "min": "minimum"}
# It fixes the order of sums, so it must never depend on the processor.
_PARTIAL_SUMS = 16


class Builder:
    """Collects the instructions of one routine. Each takes the `path` that is set at the time."""

    def __init__(self) -> None:
        self.path = ""
        self._instructions: list[Work] = []
        self._checks: list[Check] = []
        self._evidence: list[Tensor] = []
        """For each check, whether each element passed, and each element's number."""
        self._known_zeros: dict[Buffer, Array] = {}

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor of `data`, which must not change until the routine is compiled."""
        array = np.asarray(data, dtype, order="C")
        return Tensor.whole(Buffer(_held(array.dtype), array.size, array.reshape(-1)), array.shape)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """As `numpy.reshape`. It copies only if no view has that shape."""
        rest = math.prod(size for size in shape if size != -1)
        sizes = tuple(x.size // max(rest, 1) if size == -1 else int(size) for size in shape)
        if math.prod(sizes) != x.size:
            raise ValueError(f"shape {x.shape} does not reshape to {tuple(shape)}")
        strides = reshaped_strides(x, sizes)
        if strides is None:
            x, strides = self.contiguous(x), dense_strides(sizes)
        return Tensor(x.buffer, x.offset, sizes, strides)

    def contiguous(self, x: Tensor) -> Tensor:
        """`x` in row-major order."""
        if x.is_contiguous:
            return x
        if x.known is not None:
            return self.constant(x.known)
        return self._variable(x)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """As `astype`. NaN, or a float out of an integer type's range, gives its least value."""
        if x.dtype == dtype:
            return x
        if x.known is not None and np.can_cast(x.dtype, dtype):
            return self.constant(x.known, dtype)
        return self.copy(laid_out_like([x], x.shape, _held(dtype)), x)

    def map(self, function: str, *operands: Tensor | float) -> Tensor:
        """Apply the NumPy ufunc of that name, with broadcasting.

        There is no promotion: `cast` the tensors to one dtype, which Python's numbers then take.
        Beside NumPy's names there are "sigmoid", "multiply_add" (a * b + c, rounded once),
        "select" (`numpy.where`, whose first operand is bool) and "wrap_angle" (a float32's value,
        in float64, less whole turns if it is over 2^44).
        """
        conditions = 1 if function == "select" else 0
        dtype = _shared_dtype(function, operands[conditions:])
        tensors = [x if isinstance(x, Tensor) else self.constant(x, dtype) for x in operands]
        tensors[:conditions] = [self.cast(x, BOOL) for x in tensors[:conditions]]
        shapes = {x.shape for x in tensors if x.shape}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        spread = tuple(x.broadcast_to(shape) for x in tensors)
        result = laid_out_like(spread, shape, BOOL if function in PREDICATES else dtype)
        return self.add(Map(self.path, result, spread, function))

    def reduce(
        self, function: str, x: Tensor, axes: Sequence[int], keepdims: bool = False
    ) -> Tensor:
        """The "sum", "max" or "min" over `axes`, in the dtype of `x`."""
        _shared_dtype(function, [x])
        folded = {range(x.ndim)[axis] for axis in axes}
        kept = [axis for axis in range(x.ndim) if axis not in folded]
        ordered = x.transpose([*kept, *(axis for axis in memory_order(x) if axis in folded)])
        if 0 not in ordered.shape[len(kept) :]:
            result = self._fold_in_parts(_FOLDS[function], ordered, len(kept))
        elif function == "sum":
            result = self.constant(0, x.dtype).broadcast_to(ordered.shape[: len(kept)])
        else:
            raise ValueError(f"{function} over an empty axis of shape {x.shape} has no value")
        restored = tuple(None if axis in folded else slice(None) for axis in range(x.ndim))
        return result[restored] if keepdims else result

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """As `numpy.matmul`, for one dtype. A constant on either side is packed once."""
        if right.ndim == 1 or right.ndim == 2:
            return self.contract(left, right)
        if left.ndim == 1:
            return self.contract(left, right.moveaxis(-2, 0))
        if left.ndim == 2:
            return self.contract(left, right.moveaxis(-2, 0)).moveaxis(0, -2)
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (x.broadcast_to((*batch, *x.shape[-2:])) for x in (left, right))
        return self.contract(left, right, batch=len(batch))

    def contract(self, left: Tensor, right: Tensor, *, batch: int = 0, depth: int = 1) -> Tensor:
        """left[*batch, *rows, *depth] times right[*batch, *depth, *columns], summed over depth.

        It gives [*batch, *rows, *columns]. `batch` and `depth` count axes; rows and columns are
        the axes left over, if any. Operands may have any strides, so windows are never copied.
        """
        dtype = _shared_dtype("matmul", [left, right])
        outer, inner = left.shape[: left.ndim - depth], left.shape[left.ndim - depth :]
        if len(outer) < batch or right.shape[: batch + depth] != (*outer[:batch], *inner):
            raise ValueError(f"{left.shape} and {right.shape} differ in their batch or depth axes")
        columns = right.shape[batch + depth :]
        if left.size == 0 or right.size == 0:
            return self.constant(0, dtype).broadcast_to((*outer, *columns))
        if left.is_constant and not right.is_constant:
            left, right = rotated(right, batch, depth), rotated(left, batch, len(outer) - batch)
            swapped = self.contract(left, right, batch=batch, depth=depth)
            return rotated(swapped, batch, len(columns))
        right = self.reshape(right, (*right.shape[: batch + depth], -1))
        if (zeros := self._known_zeros.get(left.buffer)) is not None:
            left, right = products.without_zero_terms(left, right, zeros, batch, depth)
        return self.reshape(products.multiply(self, left, right, batch, depth), (*outer, *columns))

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        """As `numpy.concatenate`, for one dtype."""
        dtype = _shared_dtype("cast", parts)
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        filled = [part for part in parts if part.size]
        if len(filled) == 1:
            return filled[0]
        result, start = laid_out_like(parts, shape, dtype), 0
        for part in parts:
            place = result.along(axis, slice(start, start + part.shape[axis]))
            if place.shape != part.shape:
                raise ValueError(f"{parts[0].shape} and {part.shape} differ off axis {axis}")
            self.copy(place, part)
            start += part.shape[axis]
        return result

    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
        """Put (before, after) copies of `value` around each axis. For other modes use `take`."""
        if min((min(pair) for pair in widths), default=0) < 0:
            raise ValueError(f"expected pad widths from 0 up, got {widths}")
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
        if shape == x.shape:
            return x
        result = inside = laid_out_like([x], shape, x.dtype)
        filling = self.constant(value, x.dtype)
        for axis, (before, after) in enumerate(widths):
            end = shape[axis] - after
            for edge in inside.along(axis, slice(before)), inside.along(axis, slice(end, None)):
                self.copy(edge, filling.broadcast_to(edge.shape))
            inside = inside.along(axis, slice(before, end))
        self.copy(inside, x)
        if value == 0:
            self._known_zeros[result.buffer] = np.ones(result.size, bool)
            inside.view_of(self._known_zeros[result.buffer])[...] = False
        return result

    def take(self, x: Tensor, indices: Tensor | ArrayLike, axis: int = 0) -> Tensor:
        """As `numpy.take`. Negative indices count from the end. Those in a tensor are checked."""
        axis = range(x.ndim)[axis]
        if isinstance(indices, Tensor):
            after = x.ndim - axis - 1
            spread = x.moveaxis(axis, -1)[(*[slice(None)] * axis, *[None] * indices.ndim)]
            return self._look_up(spread, indices[(..., *[None] * after)], axis)
        table = np.arange(x.shape[axis])[np.asarray(indices, INT64).reshape(-1)]
        runs = as_slices(table)
        if runs:
            taken = self.concatenate([x.along(axis, run) for run in runs], axis)
        else:
            shape = (*x.shape[:axis], table.size, *x.shape[axis + 1 :])
            offsets = self.constant(table * x.strides[axis], INT64)
            spread = offsets[(slice(None), *[None] * (x.ndim - axis - 1))].broadcast_to(shape)
            source = x.along(axis, slice(1)).broadcast_to(shape) if table.size else spread
            result = laid_out_like([x], shape, x.dtype)
            taken = self.add(Gather(self.path, result, (source, spread)))
        return self.reshape(taken, (*x.shape[:axis], *np.shape(indices), *x.shape[axis + 1 :]))

    def take_along_axis(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """As `numpy.take_along_axis`. An index out of range fails the token."""
        axis = range(x.ndim)[axis]
        return self._look_up(x.moveaxis(axis, -1)[(*[slice(None)] * axis, None)], indices, axis)

    def require(self, passed: Tensor, message: str, actual: Tensor) -> None:
        """Fail the token unless all have `passed`. An integer of `actual` goes in for `{}`.

        The routine runs on regardless, so what follows must be safe for any value.
        """
        if passed.size:
            self._checks.append(Check(self.path, message))
            self._evidence += passed, actual.broadcast_to(passed.shape)

    def scan(
        self,
        body: Body,
        carried: Sequence[Tensor],
        sliced: Sequence[Tensor] = (),
        count: int | None = None,
        reverse: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Loop over axis 0 of `sliced`. Give the last carried values, and each result's stack.

        `body` is called once, writes with this builder, and may read any tensor from outside. With
        `reverse` the last slice comes first, and each result stays at its slice's position.
        """
        counts = {x.shape[0] for x in sliced} | ({count} if count is not None else set())
        if len(counts) != 1:
            raise ValueError(f"expected one number of rounds, got {sorted(counts)}")
        (rounds,), order = counts, slice(None, None, -1 if reverse else 1)
        if rounds == 1:
            fed, results = _checked(body, list(carried), [x[0] for x in sliced])
            return fed, [x[None] for x in results]
        loop, evidence = Scan(self.path, rounds), self._evidence
        # A body cannot tell a constant's slices from any other data, so they are copied.
        sources = [self._variable(x) if x.is_constant else x for x in sliced]
        first, self._evidence = len(self._instructions), []
        fed, results = _checked(
            body, [loop.carry(x) for x in carried], [loop.slice(x[order]) for x in sources]
        )
        inside, kept = self._instructions[first:], [*results, *self._evidence]
        del self._instructions[first:]
        if rounds:
            instructions, finals, stacks = loop.close(inside, fed, kept)
            self._instructions += instructions
            self._evidence = evidence + stacks[len(results) :]
            return finals, [x[order] for x in stacks[: len(results)]]
        self._evidence = evidence
        del self._checks[len(evidence) // 2 :]
        return list(carried), [self.constant(np.empty((0, *x.shape), x.dtype)) for x in results]

    def placeholder(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor to name in `finish` as an input, a parameter or a state's previous value."""
        return Tensor.whole(Buffer(_held(dtype), math.prod(shape)), shape)

    def add(self, instruction: Instruction) -> Tensor:
        if instruction.result.size:
            self._instructions.append(instruction)
        return instruction.result

    def copy(self, destination: Tensor, source: Tensor) -> Tensor:
        return self.add(Map(self.path, destination, (source,), "cast"))

    def finish(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        parameters: Sequence[Tensor] = (),
        states: Sequence[State] = (),
    ) -> Routine:
        for state in states:
            if (state.fed.shape, state.fed.dtype) != (state.previous.shape, state.previous.dtype):
                raise ValueError(f"a state that holds {state.previous} is fed {state.fed}")
        states = tuple(State(s.previous, self.contiguous(s.fed), s.delay) for s in states)
        outputs = tuple(map(self.contiguous, [*outputs, *self._verdict()]))
        instructions, checks = tuple(self._instructions), tuple(self._checks)
        return Routine(tuple(inputs), tuple(parameters), states, outputs, instructions, checks)

    def _verdict(self) -> list[Tensor]:
        verdict = self.constant([0, 0], INT64)
        for number in reversed(range(len(self._checks))):
            passed, actual = self._evidence[2 * number : 2 * number + 2]
            axes = range(passed.ndim)
            offenders = self.map("select", passed, np.iinfo(INT64).min, self.cast(actual, INT64))
            worst = self.reduce("max", offenders, axes)[None]
            failure = self.concatenate([self.constant([number + 1], INT64), worst])
            verdict = self.map("select", self.reduce("min", passed, axes), verdict, failure)
        return [verdict] if self._checks else []

    def _look_up(self, rows: Tensor, indices: Tensor, axis: int) -> Tensor:
        """rows[..., index], broadcasting. A bad index reads element 0, and fails the token."""
        size, indices = rows.shape[-1], self.cast(indices, INT64)
        shape = np.broadcast_shapes(rows.shape[:-1], indices.shape)
        valid = self.map(
            "logical_and",
            self.map("greater_equal", indices, -size),
            self.map("less", indices, size),
        )
        self.require(
            valid, f"index {{}} is out of bounds for axis {axis} with size {size}", indices
        )
        if rows.size == 0:
            return self.constant(0, rows.dtype).broadcast_to(shape)
        wrapped = self.map(
            "select", self.map("less", indices, 0), self.map("add", indices, size), indices
        )
        offsets = self.map("multiply", self.map("select", valid, wrapped, 0), rows.strides[-1])
        operands = rows[..., 0].broadcast_to(shape), offsets.broadcast_to(shape)
        return self.add(Gather(self.path, self.placeholder(shape, rows.dtype), operands))

    def _variable(self, x: Tensor) -> Tensor:
        return self.copy(self.placeholder(x.shape, x.dtype), x)

    def _fold_in_parts(self, function: str, x: Tensor, kept: int) -> Tensor:
        """Fold a long contiguous axis as interleaved parts, which are independent and so fast."""
        sizes, (strides,) = merge_axes(x.shape[kept:], x.strides[kept:])
        x = Tensor(x.buffer, x.offset, (*x.shape[:kept], *sizes), (*x.strides[:kept], *strides))
        if not sizes or strides[-1] != 1 or sizes[-1] < 2 * _PARTIAL_SUMS:
            return self._fold(function, x, kept)
        parts = x.windows(-1, _PARTIAL_SUMS, _PARTIAL_SUMS).moveaxis(-1, kept)
        total = self._fold(function, self._fold(function, parts, kept + 1), kept)
        if rest := sizes[-1] % _PARTIAL_SUMS:
            return self.map(function, total, self._fold(function, x[..., -rest:], kept))
        return total

    def _fold(self, function: str, x: Tensor, kept: int) -> Tensor:
        first = x[(..., *[0] * (x.ndim - kept))]
        if first.size == x.size:
            return first
        result = laid_out_like([first], first.shape, x.dtype)
        return self.add(Reduce(self.path, result, (x,), function))


def _checked(
    body: Body, carried: list[Tensor], slices: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    fed, results = body(list(carried), slices)
    for old, new in zip(carried, fed, strict=True):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise ValueError(f"a loop that carries {old} is fed {new}")
    return list(fed), list(results)


def _held(dtype: DTypeLike) -> DType:
    if np.dtype(dtype) not in DTYPES:
        raise ValueError(f"native code cannot hold {np.dtype(dtype)}")
    return np.dtype(dtype)


def _shared_dtype(function: str, operands: Sequence[Tensor | float]) -> DType:
    dtypes = list({x.dtype for x in operands if isinstance(x, Tensor)})
    if len(dtypes) != 1 or not supports(function, dtypes[0]):
        raise ValueError(f"{function!r} takes tensors of one dtype that it supports, got {dtypes}")
    return dtypes[0]
