"""A writer of LLVM's text: vectors, memory access and counted loops.

Text is several times quicker to make than llvmlite's objects, and lets equal functions be shared.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import attrs

from dataflow.kernels.ir.instructions import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    DType,
)

Integer: TypeAlias = int | str
"""An i64: a number, or the name of a register."""

_ELEMENTS = {BOOL: "i1", INT32: "i32", INT64: "i64", FLOAT32: "float", FLOAT64: "double"}
_ELEMENTS |= {INT8: "i8", UINT8: "i8", INT16: "i16", FLOAT16: "i16"}
_MOST_UNROLLED = 5
_UNLIKELY = '!prof !{!"branch_weights", i32 1, i32 2000}'


@attrs.frozen
class Vector:
    name: str
    dtype: DType
    width: int

    @property
    def type(self) -> str:
        return vector_type(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@attrs.frozen
class Axis:
    """One loop. Each pointer moves by its stride, in bytes, and `width` elements go at a time."""

    size: Integer
    strides: Sequence[Integer]
    width: int = 1


def vector_type(dtype: DType, width: int) -> str:
    return f"<{width} x {_ELEMENTS[dtype]}>"


def splat(number: float, dtype: DType, width: int) -> Vector:
    if dtype == FLOAT16:
        literal = str(dtype.type(number).view(INT16))
    elif dtype.kind == "f":
        literal = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    else:
        literal = str(int(number))
    return Vector(f"splat ({_ELEMENTS[dtype]} {literal})", dtype, width)


def _suffix(dtype: DType, width: int) -> str:
    return f"v{width}{dtype.kind}{8 * dtype.itemsize}"


def _mask(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


class Function:
    """The body of one function, written from top to bottom."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._allocas: list[str] = []
        self._block = "entry"
        self._count = 0

    @property
    def body(self) -> str:
        return "\n".join(["entry:", *self._allocas, *self._lines])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%{self._fresh()}"
        self.do(f"{name} = {instruction}")
        return name

    def alloca(self, size: int) -> str:
        """Stack memory. It is taken at the function's start, so a loop does not take it again."""
        name = f"%{self._fresh()}"
        self._allocas.append(f"{name} = alloca i8, i64 {size}, align 64")
        return name

    def read(self, type_: str, pointer: str, word: int = 0) -> str:
        """The "i64" or "ptr" that lies so many words on."""
        return self.let(f"load {type_}, ptr {self.advance(pointer, word, 8)}")

    def write(self, type_: str, value: Integer, pointer: str, word: int = 0) -> None:
        self.do(f"store {type_} {value}, ptr {self.advance(pointer, word, 8)}")

    def test(self, relation: str, left: Integer, right: Integer) -> str:
        return self.let(f"icmp {relation} i64 {left}, {right}")

    def choose(self, condition: str, if_true: Integer, if_false: Integer) -> str:
        return self.let(f"select i1 {condition}, i64 {if_true}, i64 {if_false}")

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        inside, after = self._fresh(), self._fresh()
        self.do(f"br i1 {condition}, label %{inside}, label %{after}")
        self._begin(inside)
        yield
        self.do(f"br label %{after}")
        self._begin(after)

    def integer(self, operation: str, left: Integer, right: Integer) -> str:
        """An instruction on two i64s, or their "smin" or "smax"."""
        if operation in ("smin", "smax"):
            return self.let(f"call i64 @llvm.{operation}.i64(i64 {left}, i64 {right})")
        return self.let(f"{operation} i64 {left}, {right}")

    def advance(self, pointer: str, count: Integer, stride: Integer = 1) -> str:
        if (offset := self.times(count, stride)) == 0:
            return pointer
        return self.let(f"getelementptr i8, ptr {pointer}, i64 {offset}")

    def times(self, left: Integer, right: Integer) -> Integer:
        if isinstance(left, int) and isinstance(right, int):
            return left * right
        if 0 in (left, right):
            return 0
        return left if right == 1 else right if left == 1 else self.integer("mul", left, right)

    def prefetch(self, pointer: str) -> None:
        """Into the second-level cache. The address need not be valid."""
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")

    def copy(self, destination: str, source: str, size: Integer) -> None:
        self.do(
            f"call void @llvm.memcpy.p0.p0.i64(ptr {destination}, ptr {source}, i64 {size}, i1 0)"
        )

    def loop(
        self, start: Integer, stop: Integer, step: Integer = 1, carried: list[Vector] | None = None
    ) -> Iterator[str]:
        """Yield the index once; what is written meanwhile is the loop's body.

        The body replaces the entries of `carried`, which then pass from round to round.
        """
        before, head, after = self._block, self._fresh(), self._fresh()
        always_runs = isinstance(start, int) and isinstance(stop, int) and start < stop
        if always_runs:
            self.do(f"br label %{head}")
        else:
            self.do(f"br i1 {self.test('slt', start, stop)}, label %{head}, label %{after}")
        self._begin(head)
        phis, index, initial = len(self._lines), f"%{self._fresh()}", list(carried or ())
        inside = [attrs.evolve(vector, name=f"%{self._fresh()}") for vector in initial]
        if carried:
            carried[:] = inside
        yield index
        following = self.integer("add nsw", index, step)
        again = self.let(f"icmp slt i64 {following}, {stop}")
        self.do(f"br i1 {again}, label %{head}, label %{after}")
        merges = [(index, "i64", start, following)]
        for phi, first, last in zip(inside, initial, carried or (), strict=True):
            merges.append((phi.name, phi.type, first.name, last.name))
        self._lines[phis:phis] = [
            f"{name} = phi {type_} [{first}, %{before}], [{last}, %{self._block}]"
            for name, type_, first, last in merges
        ]
        end = self._block
        self._begin(after)
        if carried and not always_runs:
            for number, (first, last) in enumerate(zip(initial, carried, strict=True)):
                either = f"phi {last.type} [{first.name}, %{before}], [{last.name}, %{end}]"
                carried[number] = attrs.evolve(last, name=self.let(either))

    def any(self, mask: Vector) -> str:
        """An i1 that says whether any element of a vector of bools is true."""
        bits = f"i{mask.width}"
        return self.let(f"icmp ne {bits} {self.let(f'bitcast {mask} to {bits}')}, 0")

    def except_where(self, rare: Vector, usual: Vector, write: Callable[[], Vector]) -> Vector:
        """`usual`, with the elements of `write()` where `rare` holds. Only then does that run."""
        taken, detour, after = self.any(rare), self._fresh(), self._fresh()
        self.do(f"br i1 {taken}, label %{detour}, label %{after}, {_UNLIKELY}")
        skipped = f"[{usual.name}, %{self._block}]"
        self._begin(detour)
        mended = f"[{self.let(f'select {rare}, {write()}, {usual}')}, %{self._block}]"
        self.do(f"br label %{after}")
        self._begin(after)
        return attrs.evolve(usual, name=self.let(f"phi {usual.type} {skipped}, {mended}"))

    def walk(
        self,
        pointers: Sequence[str],
        axes: Sequence[Axis],
        carried: list[Vector] | None = None,
        *,
        unroll: bool = False,
    ) -> Iterator[Sequence[str]]:
        """Nested loops, which yield the moved pointers. `unroll` writes out a short innermost one.

        Where a width does not divide its axis, the last round overlaps the one before. So the axis
        must be no shorter than its width.
        """
        if not axes:
            yield pointers
            return
        axis, *inner = axes
        size, width = axis.size, axis.width
        most = _MOST_UNROLLED if unroll and not inner else 1
        indices: Iterator[Integer]
        if isinstance(size, int) and size <= most * width:
            indices = (min(index, size - width) for index in range(0, size, width))
        elif width == 1 or (isinstance(size, int) and size % width == 0):
            indices = self.loop(0, size, width, carried)
        else:
            last = size - width if isinstance(size, int) else self.integer("sub", size, width)
            indices = (self.integer("smin", i, last) for i in self.loop(0, size, width, carried))
        for index in indices:
            moved = [self.advance(p, index, s) for p, s in zip(pointers, axis.strides, strict=True)]
            yield from self.walk(moved, inner, carried, unroll=unroll)

    def load(self, pointer: str, dtype: DType, width: int, stride: Integer = 1) -> Vector:
        """`width` elements that lie `stride` elements apart. It reads nothing past the last."""
        if width == 1 or stride == 1:
            return self._load_dense(pointer, dtype, width)
        if isinstance(stride, str) or abs(stride) > 2:
            places = (self.advance(pointer, i * dtype.itemsize, stride) for i in range(width))
            return self._from_singles([self._load_dense(place, dtype, 1) for place in places])
        lowest = min(0, (width - 1) * stride)
        span = (width - 1) * abs(stride) + 1
        dense = self._load_dense(self.advance(pointer, lowest * dtype.itemsize), dtype, span)
        return self.pick(dense, [lane * stride - lowest for lane in range(width)])

    def store(self, pointer: str, vector: Vector, stride: Integer = 1) -> None:
        if vector.width > 1 and stride != 1:
            for lane in range(vector.width):
                place = self.advance(pointer, lane * vector.dtype.itemsize, stride)
                self.store(place, self.pick(vector, [lane]))
        elif vector.dtype == BOOL:
            bytes_ = f"<{vector.width} x i8>"
            self.do(
                f"store {bytes_} {self.let(f'zext {vector} to {bytes_}')}, ptr {pointer}, align 1"
            )
        else:
            self.do(f"store {vector}, ptr {pointer}, align 1")

    def first_lanes(self, count: Integer, width: int) -> Vector:
        """A mask that is true in the first `count` lanes."""
        limit = self.spread(self.let(f"trunc i64 {count} to i32"), INT32, width)
        lanes = _mask(range(width))
        return Vector(self.let(f"icmp slt {lanes}, {limit.name}"), BOOL, width)

    def load_masked(self, pointer: str, dtype: DType, mask: Vector) -> Vector:
        type_ = vector_type(dtype, mask.width)
        function = f"@llvm.masked.load.{_suffix(dtype, mask.width)}.p0"
        call = f"call {type_} {function}(ptr {pointer}, i32 1, {mask}, {type_} zeroinitializer)"
        return Vector(self.let(call), dtype, mask.width)

    def store_masked(self, pointer: str, vector: Vector, mask: Vector) -> None:
        function = f"@llvm.masked.store.{_suffix(vector.dtype, mask.width)}.p0"
        self.do(f"call void {function}({vector}, ptr {pointer}, i32 1, {mask})")

    def spread(self, scalar: Integer, dtype: DType, width: int) -> Vector:
        element = f"{_ELEMENTS[dtype]} {scalar}"
        single = self.let(f"insertelement {vector_type(dtype, 1)} poison, {element}, i32 0")
        return self.pick(Vector(single, dtype, 1), [0] * width)

    def bitcast(self, vector: Vector, dtype: DType) -> Vector:
        width = vector.width * vector.dtype.itemsize // dtype.itemsize
        return Vector(self.let(f"bitcast {vector} to {vector_type(dtype, width)}"), dtype, width)

    def pick(self, vector: Vector, lanes: Sequence[int]) -> Vector:
        if list(lanes) == list(range(vector.width)):
            return vector
        name = self.let(f"shufflevector {vector}, {vector.type} poison, {_mask(lanes)}")
        return Vector(name, vector.dtype, len(lanes))

    def element(self, vector: Vector, lane: int) -> str:
        return self.let(f"extractelement {vector}, i32 {lane}")

    def join(self, parts: Sequence[Vector]) -> Vector:
        """End to end. The parts are of one width, and a power of two in number."""
        if len(parts) == 1:
            return parts[0]
        if parts[0].width == 1:
            return self._from_singles(parts)
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        name = self.let(f"shufflevector {low}, {high}, {_mask(range(2 * low.width))}")
        return Vector(name, low.dtype, 2 * low.width)

    def load_transposed(self, pointer: str, dtype: DType, width: int, stride: Integer) -> Vector:
        """Four strided loads that start at neighbouring elements, end to end, by 4 x 4 blocks."""
        size = self.times(stride, dtype.itemsize)
        runs = [self._load_dense(self.advance(pointer, n, size), dtype, 4) for n in range(width)]
        return self.join(self._transposed([self.join(runs[first::4]) for first in range(4)]))

    def store_transposed(self, pointer: str, parts: Sequence[Vector], stride: Integer) -> None:
        """Put back what `load_transposed` reads."""
        blocks = self._transposed(parts)
        for lane in range(parts[0].width):
            start = lane - lane % 4
            run = self.pick(blocks[lane % 4], range(start, start + 4))
            self.store(self.advance(pointer, lane * run.dtype.itemsize, stride), run)

    def _transposed(self, rows: Sequence[Vector]) -> list[Vector]:
        """Four vectors, with each 4 x 4 block of them transposed."""
        a, b, c, d = rows
        width = a.width

        def mixed(x: Vector, y: Vector, lanes: Sequence[int]) -> Vector:
            picks = [block + lane for block in range(0, width, 4) for lane in lanes]
            return attrs.evolve(x, name=self.let(f"shufflevector {x}, {y}, {_mask(picks)}"))

        columns: list[Vector] = []
        for half in 0, 2:
            low, high = (
                mixed(x, y, [half, width + half, half + 1, width + half + 1])
                for x, y in ((a, b), (c, d))
            )
            columns += (mixed(low, high, [n, n + 1, width + n, width + n + 1]) for n in (0, 2))
        return columns

    def _from_singles(self, singles: Sequence[Vector]) -> Vector:
        joined = Vector("poison", singles[0].dtype, len(singles))
        for lane, single in enumerate(singles):
            element = f"{_ELEMENTS[single.dtype]} {self.element(single, 0)}"
            name = self.let(f"insertelement {joined}, {element}, i32 {lane}")
            joined = attrs.evolve(joined, name=name)
        return joined

    def _load_dense(self, pointer: str, dtype: DType, width: int) -> Vector:
        if dtype != BOOL:
            name = self.let(f"load {vector_type(dtype, width)}, ptr {pointer}, align 1")
            return Vector(name, dtype, width)
        bytes_ = self.let(f"load <{width} x i8>, ptr {pointer}, align 1")
        return Vector(self.let(f"icmp ne <{width} x i8> {bytes_}, zeroinitializer"), dtype, width)

    def _begin(self, block: str) -> None:
        self.do(f"{block}:")
        self._block = block

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"
