"""How a step's code finds its views and its sizes.

A step is a function f(%rows, ...) over the rows of a block, one for each token. Its other
arguments say where things are in the first row: a buffer itself, or the word of the frame that has
a buffer's address or a symbol's value. So steps that differ only in those share their code, as the
layers of a model do.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import attrs

from dataflow.kernels.cpu.llvm_text import Axis, Function, Integer, Vector
from dataflow.kernels.ir.instructions import POSITIONS, Buffer, Shape, Tensor, merge_axes
from dataflow.kernels.ir.sizes import INDEX, Atom, Dim, Size

Argument: TypeAlias = tuple[Buffer, int] | str
"""A buffer and an offset in it, a symbol, or one of these."""
TEAM, FOLLOWING = "the team", "the next product's weights"


def type_of(argument: Argument) -> str:
    """A loop's index and a thread's number are the same in every row, and are passed as values."""
    return "i64" if isinstance(argument, str) and argument.startswith(INDEX) else "ptr"


@attrs.frozen
class Span:
    """One loop over some views. Strides are in bytes, and `width` elements go at a time."""

    size: Dim
    strides: Shape
    width: int = 1


def spans(shape: Shape, views: Sequence[Tensor], axes: Sequence[int]) -> list[Span]:
    """The fewest loops that move a pointer into each view along `axes`, in that order."""
    in_bytes = (
        [view.strides[axis] * view.dtype.itemsize if axis < view.ndim else 0 for axis in axes]
        for view in views
    )
    counts, strides = merge_axes([shape[axis] for axis in axes], *in_bytes)
    return [Span(n, tuple(each[axis] for each in strides)) for axis, n in enumerate(counts)]


@attrs.frozen
class Rows:
    """The rows of a block, as one function sees them."""

    code: Function
    row_bytes: int
    indirect: Collection[Buffer | str]
    argument: Callable[[Argument], str]

    def each(self, carried: list[Vector] | None = None) -> Iterator[Row]:
        return (Row(self, number) for number in self.code.loop(0, "%rows", carried=carried))

    @property
    def first(self) -> Row:
        return Row(self, 0)


@attrs.frozen
class Row:
    rows: Rows
    number: Integer

    def pointer(self, view: Tensor) -> str:
        code, buffer, offset = self.rows.code, view.buffer, view.offset
        if buffer is POSITIONS:  # so an element's address tells its value
            start = "null"
        elif buffer in self.rows.indirect:
            start = code.read("ptr", self._in_row((buffer, 0)))
        else:
            argument, offset = (
                ((buffer, offset), 0) if isinstance(offset, int) else ((buffer, 0), offset)
            )
            start = self.rows.argument(argument) if view.is_constant else self._in_row(argument)
        return code.advance(start, self.size(offset), view.dtype.itemsize)

    def axes(self, loops: Sequence[Span]) -> list[Axis]:
        return [Axis(self.size(s.size), list(map(self.size, s.strides)), s.width) for s in loops]

    def size(self, dim: Dim) -> Integer:
        if not isinstance(dim, Size):
            return dim
        code = self.rows.code
        total: Integer = 0
        for atoms, factor in dim.terms.items():
            term: Integer = factor
            for atom in atoms:
                term = code.times(term, self._atom(atom))
            total = term if total == 0 else code.integer("add", total, term)
        return total

    def _atom(self, atom: Atom) -> Integer:
        code = self.rows.code
        if not atom.function:
            if type_of(atom.text) == "i64":
                return self.rows.argument(atom.text)
            return code.read("i64", self._in_row(atom.text))
        result, *others = map(self.size, atom.operands)
        for other in others:
            if atom.function == "broadcast":
                result = code.choose(code.test("eq", result, 1), other, result)
            elif atom.function == "floordiv":
                result = _floor_divide(code, result, other)
            else:
                result = code.integer(f"s{atom.function}", result, other)
        return result

    def _in_row(self, argument: Argument) -> str:
        rows = self.rows
        return rows.code.advance(rows.argument(argument), self.number, rows.row_bytes)


def _floor_divide(code: Function, dividend: Integer, divisor: Integer) -> Integer:
    safe = divisor if isinstance(divisor, int) else code.integer("smax", divisor, 1)
    rounded_up = code.integer("ashr", code.integer("srem", dividend, safe), 63)
    quotient = code.integer("add", code.integer("sdiv", dividend, safe), rounded_up)
    return quotient if safe is divisor else code.choose(code.test("eq", divisor, 0), 0, quotient)
