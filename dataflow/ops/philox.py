"""Uniform random numbers as a pure function, by Philox4x64-10 (Salmon and others, SC 2011).

Philox enciphers a counter, so a number needs none of those before it:

    key       (the stream's seed, a hash of the node's path)
    counter   (1 + the number of the block, the node's count of draws, 0, 0)

A block is four 64-bit words, which give four float64 or eight float32 in row-major order. That is
`numpy.random.Philox` with this key and counter, which is the NumPy kernel. Machine code gets the
same bits from integer instructions.
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.gradient import flat
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import Array, TokenType
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.kernels.ir.sizes import Dim
from dataflow.ops.expressions import Expression

WORD = TokenType((), np.dtype(np.int64))
"""The type of a seed and of a count."""

_ROUNDS = 10
_MULTIPLIERS = 0xD2E7470EE14C6C93, 0xCA5A826395121157
_KEY_STEPS = 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B
_LOW_HALF = 2**32 - 1


def _infer(
    seed: TokenType, count: TokenType, like: TokenType, *, dtype: Any, path: Any
) -> TokenType:
    if (seed, count) != (WORD, WORD) or dtype not in (np.float32, np.float64):
        raise GraphError(f"expected a seed, a count and a float dtype, got {seed, count, dtype}")
    return TokenType(like.dims, np.dtype(dtype))


def _hashed(path: str) -> int:
    return int.from_bytes(hashlib.sha256(path.encode()).digest()[:8], "little")


def _words(*numbers: Any) -> Array:
    """As unsigned 64-bit integers, which wrap."""
    return np.array([int(number) % 2**64 for number in numbers], np.uint64)


def _draw(seed: Array, count: Array, like: Array, *, dtype: Any, path: str) -> Any:
    bits = np.random.Philox(key=_words(seed, _hashed(path)), counter=_words(0, count, 0, 0))
    return np.random.Generator(bits).random(np.shape(like), dtype)


def _field(word: Expression, lowest: int, width: int) -> Expression:
    """So many bits, from that one up. The mask undoes the sign that the shift brings in."""
    return word.map("right_shift", lowest).map("bitwise_and", 2**width - 1)


def _high_product(a: Expression, b: Expression) -> Expression:
    """The upper word of an unsigned product, from those of halves. No sum here overflows."""
    (a_low, a_high), (b_low, b_high) = (
        (x.map("bitwise_and", _LOW_HALF), _field(x, 32, 32)) for x in (a, b)
    )
    first = a_high * b_low + _field(a_low * b_low, 32, 32)
    second = a_low * b_high + first.map("bitwise_and", _LOW_HALF)
    return a_high * b_high + _field(first, 32, 32) + _field(second, 32, 32)


def _blocks(builder: Builder, seed: Tensor, count: Tensor, path: str, number: Dim) -> Tensor:
    """[number, 4]. A round treats words 0 and 2 alike, and words 1 and 3, so each pair is one."""

    def words(*numbers: int) -> Tensor:
        return builder.constant(_words(*numbers).view(np.int64))

    def round_(held: list[Tensor], key: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        even = Expression(builder, held[0][::-1])
        factor = Expression(builder, words(*_MULTIPLIERS)[::-1, None])
        mixed = builder.map("bitwise_xor", _high_product(even, factor).tensor, held[1])
        return [builder.map("bitwise_xor", mixed, key[0][:, None]), (even * factor).tensor], []

    steps = words(*(n * step for n in range(_ROUNDS) for step in _KEY_STEPS))
    first_key = builder.concatenate([seed[None], words(_hashed(path))])
    keys = builder.map("add", first_key, builder.reshape(steps, (_ROUNDS, 2)))
    places, zeros = (
        builder.map("add", builder.arange(number), 1),
        words(0).broadcast_to((1, number)),
    )
    counter = [builder.concatenate([x.broadcast_to((1, number)), zeros]) for x in (places, count)]
    (even, odd), _ = builder.scan(round_, counter, [keys])
    return builder.concatenate([x[:, None] for x in (even[0], odd[0], even[1], odd[1])], 1)


def _lower(
    builder: Builder, seed: Tensor, count: Tensor, like: Tensor, *, dtype: Any, path: str
) -> Tensor:
    """A number takes as many leading bits of its word, or half of a word, as its dtype holds."""
    width, digits = 8 * np.dtype(dtype).itemsize, np.finfo(dtype).nmant + 1
    each = 4 * 64 // width
    number = (like.size + each - 1) // each
    words = Expression(builder, _blocks(builder, seed, count, path, number)[..., None])
    fields = (_field(words, top - digits, digits) for top in range(width, 65, width))
    # From int32, a processor converts a whole vector at once.
    parts = [x.astype(f"i{width // 8}").astype(dtype) * 2.0**-digits for x in fields]
    numbers = builder.reshape(builder.concatenate([x.tensor for x in parts], 2), (number * each,))
    return builder.reshape(numbers.part(0, 0, like.size), like.shape)


UNIFORM = register(
    Operator(
        "philox_uniform",
        ("seed", "count", "like"),
        _infer,
        kernel=_draw,
        lower=_lower,
        gradient=flat,
    )
)
"""Numbers from 0 up to 1, in the shape of `like`. `compile` fills in its attribute `path`."""
