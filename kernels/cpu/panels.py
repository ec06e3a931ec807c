"""How each kind of weight is packed into panels, and how a tile takes its terms from them.

A panel is a few vectors of columns, all along the depth. It is a run of *groups*, each of which
holds those columns for one or more terms. Weights stay as narrow as they came, and are widened in
registers. Each format gives the same sums on every processor.

Many float32 models were trained in 16 bits, and their files hold nothing in the other 16. Where
reading the weights is what takes the time, they are packed without those, which changes no result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import attrs
import numpy as np

from dataflow import blobs
from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.llvm_text import Function, Integer, Vector
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    Array,
    Blocks,
    Buffer,
    DType,
    Product,
    Tensor,
)

_WORD_BITS = 32
_ONE_IN_THE_LAST_PLACE = 2.0**23
"""In this float32's last bits, a small integer is added to it."""


@attrs.frozen
class Tile:
    """One round of a tile's loop. It adds a group's terms to `sums`, which go row by row."""

    code: Function
    maths: Maths
    sums: list[Vector]
    lefts: Sequence[str]
    groups: Sequence[tuple[str, int]]
    """For each vector of columns, its panel's group and its first column in that."""
    widths: Sequence[int]
    mask: Vector | None

    def after(self, terms: Integer, dtype: DType, offset: Integer) -> Self:
        """For so many terms on, which lie so many bytes on in each group."""
        lefts = [self.code.advance(left, terms, self._term_bytes(dtype)) for left in self.lefts]
        groups = [(self.code.advance(group, offset), column) for group, column in self.groups]
        return attrs.evolve(self, lefts=lefts, groups=groups)

    def _term_bytes(self, dtype: DType) -> int:
        return int(dtype.itemsize)

    def each(
        self, factor: Callable[[int, int], Vector], weight: Callable[[int], Vector]
    ) -> Iterator[tuple[int, Vector, Vector]]:
        """Each sum's place, with its row's factor and its weights. Those are loaded only once."""
        factors: dict[tuple[int, int], Vector] = {}
        weights: dict[int, Vector] = {}
        rows, vectors = len(self.lefts), len(self.widths)
        cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
        # The shorter side is held in registers while the longer one passes through.
        for row, vector in cells if rows >= vectors else sorted(cells, key=lambda cell: cell[1]):
            if (key := (row, self.widths[vector])) not in factors:
                factors[key] = factor(*key)
            if vector not in weights:
                weights[vector] = weight(vector)
            yield row * vectors + vector, factors[key], weights[vector]

    def multiply_add(self, dtype: DType, term: int, weight: Callable[[int], Vector]) -> None:
        def factor(row: int, width: int) -> Vector:
            pointer = self.code.advance(self.lefts[row], term * dtype.itemsize)
            return self.code.load(pointer, dtype, width, stride=0)

        for at, left, right in self.each(factor, weight):
            self.sums[at] = self.maths("multiply_add", left, right, self.sums[at])

    def load(self, vector: int, dtype: DType, offset: int = 0) -> Vector:
        """From a row of the group that starts so many bytes into it."""
        group, column = self.groups[vector]
        pointer = self.code.advance(group, offset + column * dtype.itemsize)
        if self.mask is not None:
            return self.code.load_masked(pointer, dtype, self.mask)
        return self.code.load(pointer, dtype, self.widths[vector])


@attrs.frozen
class Widening(Tile):
    """In place of a tile: it writes the group's terms as a plain panel, at its one left pointer."""

    span: int

    def multiply_add(self, dtype: DType, term: int, weight: Callable[[int], Vector]) -> None:
        start = self.code.advance(self.lefts[0], term, self._term_bytes(dtype))
        for vector, (_, column) in enumerate(self.groups):
            self.code.store(self.code.advance(start, column, dtype.itemsize), weight(vector))

    def _term_bytes(self, dtype: DType) -> int:
        return self.span * int(dtype.itemsize)


@attrs.frozen
class Plain:
    """A group is one term, in the dtype of the sums or a narrower one."""

    dtype: DType
    stored: DType
    terms: int = 1

    @property
    def column_bytes(self) -> int:
        """In one group."""
        return int(self.stored.itemsize)

    @property
    def is_widened(self) -> bool:
        return self.stored != self.dtype

    def tallest(self, panel: int, registers: int) -> int:
        return (registers - panel - 1) // panel

    def rows_of(self, right: Tensor) -> list[Array]:
        """What each group holds in turn, as arrays of [*batch, *groups, rows, columns]."""
        assert right.known is not None
        return [right.known[..., None, :].astype(self.stored, copy=False)]

    def add_terms(self, tile: Tile, span: int) -> None:
        tile.multiply_add(
            self.dtype,
            0,
            lambda vector: tile.maths.cast(tile.load(vector, self.stored), self.dtype),
        )


@attrs.frozen
class HighHalves(Plain):
    """bfloat16: the first 16 bits of each float32."""

    def rows_of(self, right: Tensor) -> list[Array]:
        assert right.known is not None
        return [(right.known[..., None, :].view(INT32) >> 16).astype(INT16)]

    def add_terms(self, tile: Tile, span: int) -> None:
        def weight(vector: int) -> Vector:
            wide = tile.maths.cast(tile.load(vector, INT16), INT32)
            return tile.code.bitcast(tile.maths("left_shift", wide, 16), FLOAT32)

        tile.multiply_add(FLOAT32, 0, weight)


@attrs.frozen
class Bytes(Plain):
    """uint8 times int8, into int32. A group is four terms, side by side in each column's word.

    Where no instruction sums four such products, the even and the odd bytes are widened to 16 bits
    and summed in pairs. Neither way can saturate.
    """

    has_dot_product: bool = False

    @property
    def column_bytes(self) -> int:
        return self.terms

    @property
    def is_widened(self) -> bool:
        return False

    def tallest(self, panel: int, registers: int) -> int:
        if self.has_dot_product:
            return super().tallest(panel, registers)
        return max(1, (registers - 2 * panel - 4) // panel)

    def rows_of(self, right: Tensor) -> list[Array]:
        assert right.known is not None
        *outer, depth, columns = right.known.shape
        quads = right.known.reshape(*outer, depth // self.terms, self.terms, columns)
        return [np.ascontiguousarray(quads.swapaxes(-1, -2)).view(INT32).swapaxes(-1, -2)]

    def add_terms(self, tile: Tile, span: int) -> None:
        code = tile.code
        for at, left, right in tile.each(
            lambda row, width: code.load(tile.lefts[row], INT32, width, stride=0),
            lambda vector: tile.load(vector, INT32),
        ):
            if self.has_dot_product:
                bytes_ = ", ".join(str(code.bitcast(x, INT8)) for x in (left, right))
                function = f"@llvm.x86.avx512.vpdpbusd.{_WORD_BITS * left.width}"
                total = code.let(f"call {left.type} {function}({tile.sums[at]}, {bytes_})")
                tile.sums[at] = attrs.evolve(left, name=total)
            else:
                for pair in zip(
                    _halves(code, left, "lshr"), _halves(code, right, "ashr"), strict=True
                ):
                    tile.sums[at] = tile.maths("add", tile.sums[at], _pair_sums(tile, *pair))


def _halves(code: Function, words: Vector, shift: str) -> list[Vector]:
    """The even bytes and the odd ones, as 16-bit numbers."""
    pairs = code.bitcast(words, INT16)
    raised = f"{pairs.type} {code.let(f'shl {pairs}, splat (i16 8)')}"
    return [
        attrs.evolve(pairs, name=code.let(f"{shift} {x}, splat (i16 8)")) for x in (raised, pairs)
    ]


def _pair_sums(tile: Tile, left: Vector, right: Vector) -> Vector:
    """LLVM makes one instruction of this, such as vpmaddwd."""
    products = tile.maths("multiply", tile.maths.cast(left, INT32), tile.maths.cast(right, INT32))
    return tile.maths("add", *(tile.code.pick(products, range(n, left.width, 2)) for n in (0, 1)))


@attrs.frozen
class Blocked(Plain):
    """A group is one block: its scales, any zero points, and words that each hold several codes."""

    blocks: Blocks = attrs.field(kw_only=True)

    @property
    def column_bytes(self) -> int:
        has_zeros = self.blocks.zeros is not None
        return int(self.blocks.scales.itemsize) + has_zeros + self.terms * self.blocks.bits // 8

    def tallest(self, panel: int, registers: int) -> int:
        return (registers - panel - 2) // panel

    def rows_of(self, right: Tensor) -> list[Array]:
        blocks, data = self.blocks, right.buffer.data
        assert data is not None
        words = data.reshape(*blocks.scales.shape, -1).view(INT32).transpose(1, 2, 0)
        measures = [each for each in (blocks.scales, blocks.zeros) if each is not None]
        return [*(each.T[:, None] for each in measures), words]

    def add_terms(self, tile: Tile, span: int) -> None:
        code, blocks = tile.code, self.blocks
        each, zeros = _WORD_BITS // blocks.bits, span * int(blocks.scales.itemsize)
        first = zeros + span * (blocks.zeros is not None)
        for word in code.loop(0, self.terms // each, carried=tile.sums):
            words = tile.after(code.times(word, each), FLOAT32, code.times(word, span * 4))
            for term in range(each):

                def weight(vector: int, words: Tile = words, term: int = term) -> Vector:
                    return self._decoded(
                        tile, vector, words.load(vector, INT32, first), term, zeros
                    )

                words.multiply_add(FLOAT32, term, weight)

    def _decoded(self, tile: Tile, vector: int, word: Vector, term: int, zeros: int) -> Vector:
        """(code - zero) * scale, in which only the product rounds."""
        maths, bits = tile.maths, self.blocks.bits
        code = maths("bitwise_and", maths("right_shift", word, term * bits), (1 << bits) - 1)
        zero: Vector | float = _ONE_IN_THE_LAST_PLACE + (1 << bits - 1)
        if self.blocks.zeros is not None:
            zero = _raised(tile, maths.cast(tile.load(vector, UINT8, zeros), INT32))
        scale = maths.cast(tile.load(vector, self.blocks.scales.dtype), FLOAT32)
        return maths("multiply", maths("subtract", _raised(tile, code), zero), scale)


def _raised(tile: Tile, small: Vector) -> Vector:
    high = int(np.float32(_ONE_IN_THE_LAST_PLACE).view(np.int32))
    return tile.code.bitcast(tile.maths("bitwise_or", small, high), FLOAT32)


def format_of(product: Product, target: Target, is_bound_by_memory: bool) -> Plain:
    (left, right), dtype = product.operands, product.result.dtype
    if (blocks := right.buffer.blocks) is not None:
        return Blocked(dtype, UINT8, blocks.size, blocks=blocks)
    if left.dtype == UINT8:
        return Bytes(dtype, INT8, 4, target.has_byte_dot_product)
    if is_bound_by_memory and right.dtype == FLOAT32 and (weights := right.known) is not None:
        if _holds(weights, lambda part: not (part.view(INT32) & 0xFFFF).any()):
            return HighHalves(dtype, INT16)
        if target.converts_halves and _holds(weights, _are_halves):
            return Plain(dtype, FLOAT16)
    return Plain(dtype, right.dtype)


def _holds(weights: Array, test: Callable[[Array], bool]) -> bool:
    """Piece by piece, so that other weights are told at once."""
    pieces = np.nditer(weights, ["external_loop", "buffered"], buffersize=1 << 16)
    return all(map(test, pieces))  # type: ignore[arg-type]


@np.errstate(all="ignore")
def _are_halves(weights: Array) -> bool:
    return np.array_equal(weights.astype(FLOAT16).astype(FLOAT32), weights)


def packed(product: Product, format_: Plain, span: int) -> Tensor:
    """The bytes at which each group starts, as [*batch, *groups, panel]."""
    right, batch = product.operands[1], product.batch
    rows = format_.rows_of(right)
    *outer, _, columns = rows[0].shape
    count, group_bytes = math.ceil(columns / span), span * format_.column_bytes
    shape = (*outer[:batch], count, *outer[batch:], group_bytes)
    data, start = np.zeros(shape, UINT8), 0
    for row in rows:
        stop = start + row.shape[-2] * span * row.itemsize
        places = data[..., start:stop].view(row.dtype).reshape(*shape[:-1], row.shape[-2], span)
        for panel, place in enumerate(np.moveaxis(places, batch, 0)):
            part = row[..., panel * span : (panel + 1) * span]
            place[..., : part.shape[-1]] = part
        start = stop
    blobs.page_out(right.buffer.data)
    whole = Tensor.whole(Buffer(UINT8, data.size, data.reshape(-1)), shape)
    panels = whole.moveaxis(batch, -2)[..., 0]
    stride = math.prod(outer[batch:]) * group_bytes  # which a lone panel has too
    return attrs.evolve(panels, strides=(*panels.strides[:-1], stride))


def in_place(product: Product, span: int) -> Tensor:
    """The same, in elements, for a right side that only the tokens have."""
    right = product.operands[1]
    shape = (*right.shape[:-1], (right.shape[-1] + span - 1) // span)
    return Tensor(right.buffer, right.offset, shape, (*right.strides[:-1], span))
