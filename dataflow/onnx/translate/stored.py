"""Products and look-ups that read their weights as the file stores them.

A file says that a weight is narrow by converting it: with a Cast, or a DequantizeLinear. Folded,
that would be a wide constant. So the operators that read weights look back through the conversion,
and take the codes themselves. The conversion is then dead, unless something else needs it.

    x @ dequantize(codes, scale)                  is  (x @ codes) * scale
    dequantize(a, s) @ dequantize(codes, scale)   is  matmul_integer(a, codes) * (s * scale)
    take(dequantize(codes, scale), ids)           is  dequantize(take(codes, ids), take(scale, ids))

`load_onnx(weights=)` narrows a wide weight at the same place, where its output axis is known.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow import blobs, cache, ops
from dataflow.graph.folding import fold
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import CONSTANT, constant
from dataflow.graph.types import Array
from dataflow.kernels.ir.instructions import FLOAT16, FLOAT32, NARROW
from dataflow.kernels.numpy.quantized import pack
from dataflow.onnx.model import OnnxNode, PackedTensor
from dataflow.onnx.translate.registry import along_axis, axis_of, cast, unsupported
from dataflow.ops.indexing import numpy_key, one_entry_per_axis
from dataflow.ops.quantised import (
    BYTES,
    CONV_INTEGER,
    DEQUANTIZE,
    MATMUL_BLOCKS,
    MATMUL_INTEGER,
    UNPACK,
)
from dataflow.ops.rules import axes_in
from dataflow.reach import reachable

_RESHAPES = ("reshape", "squeeze", "expand_dims")
_READ_PACKED = ("Cast", "DequantizeLinear", "GatherBlockQuantized", "QuantizeLinear", "Identity")
_LEAST_NARROWED = 1024
"""`weights=` leaves a smaller tensor alone."""
_LEAST_PER_SCALE = 16
_WHOLE_BLOCK = 128
"""Packed codes with one scale for a column are multiplied as blocks of this length."""


@attrs.frozen(eq=False)
class Stored:
    """The operands of `DEQUANTIZE`. With no scale, the codes are the numbers themselves."""

    codes: Value
    scale: Value | None = None
    zero: Value | None = None
    blocks: tuple[int, ...] = attrs.Factory(lambda self: (1,) * self.codes.ndim, takes_self=True)
    bits: int = attrs.Factory(lambda self: bits_of(self.codes), takes_self=True)

    def widened(self) -> Value:
        if self.scale is None:
            return cast(self.codes, FLOAT32)
        return DEQUANTIZE(self.codes, self.scale, self.zero_or_0(), blocks=self.blocks)

    def zero_or_0(self) -> Value:
        nothing = np.zeros((1,) * self.codes.ndim, self.codes.dtype)
        return constant(nothing) if self.zero is None else self.zero

    def varies_along(self) -> set[int]:
        """The axes along which its scale or its zero point does."""
        parameters = [each for each in (self.scale, self.zero) if each is not None]
        return {axis for each in parameters for axis, size in enumerate(each.shape) if size != 1}

    def transposed(self, order: Sequence[int]) -> Stored:
        blocks = tuple(self.blocks[axis] for axis in order)
        return self._moved(lambda x: ops.transpose(x, order), blocks)

    def reshaped(self, shape: tuple[int, ...]) -> Stored:
        """For one scale and zero point."""
        ones = (1,) * len(shape)
        return self._moved(lambda x: x.reshape(shape if x is self.codes else ones), ones)

    def __getitem__(self, key: tuple[int | slice, ...]) -> Stored:
        """With an entry for each axis. One that is in blocks must be left whole."""

        def cut(x: Value) -> Value:
            axes = zip(key, x.shape, self.codes.shape, strict=True)
            return x[tuple(k if n == whole else _all_for(k) for k, n, whole in axes)]

        kept = zip(self.blocks, key, strict=True)
        return self._moved(cut, tuple(length for length, k in kept if isinstance(k, slice)))

    def _moved(self, move: Callable[[Value], Value], blocks: tuple[int, ...]) -> Stored:
        scale, zero = (None if x is None else move(x) for x in (self.scale, self.zero))
        return Stored(move(self.codes), scale, zero, blocks, self.bits)

    @property
    def is_bytes(self) -> bool:
        """Whether an integer product can take it as it is."""
        is_plain = self.bits == 8 and max(self.blocks, default=1) == 1
        return is_plain and self.scale is not None and self.codes.dtype in BYTES


def _all_for(entry: int | slice) -> int | slice:
    return slice(None) if isinstance(entry, slice) else 0


def bits_of(codes: Value) -> int:
    is_packed = codes.node.operator is UNPACK
    return int(codes.node.attributes["bits"] if is_packed else 8 * codes.dtype.itemsize)


def unpacked(tensor: PackedTensor) -> Value:
    """As a byte for each code, of a constant that stays packed. It has rows if they are whole."""
    shape, bits = tensor.shape, tensor.bits
    has_rows = (
        shape and shape[-1] * bits % 8 == 0 and tensor.data.size * 8 == math.prod(shape) * bits
    )
    data = tensor.data.reshape(*shape[:-1], shape[-1] * bits // 8) if has_rows else tensor.data
    return UNPACK(data, bits=bits, signed=tensor.signed, shape=shape[-1:] if has_rows else shape)


def check_packed(node: OnnxNode, inputs: Sequence[object]) -> None:
    """Any other operator would take packed codes for int8 or uint8, as would a deferred one."""
    values = [x for x in inputs if isinstance(x, Value)]
    if any(x.node.operator is UNPACK for x in values) and (
        node.proto.op_type not in _READ_PACKED or any(x.type.shape is None for x in values)
    ):
        raise unsupported("an input of 2 or 4 bits that is not dequantised first")


def as_stored(x: Value) -> Stored | None:
    """What a float32 value was converted from, if that is narrower."""
    name, stated = x.node.operator.name, x.node.attributes
    if x.dtype != FLOAT32 or name not in (
        "astype",
        "dequantize",
        "transpose",
        "getitem",
        *_RESHAPES,
    ):
        return None
    source = x.node.inputs[0]
    if name == "dequantize":
        _, scale, zero = x.node.inputs
        is_nothing = zero.known is not None and not zero.known.any()
        found = Stored(source, scale, None if is_nothing else zero, stated["blocks"])
        return found if source.dtype in NARROW else None
    if name == "astype":
        return Stored(source) if source.dtype in NARROW and source.node.is_static else None
    if (whole := as_stored(source)) is None or len(x.node.inputs) > 1:
        return None
    if name in _RESHAPES:
        return (
            whole.reshaped(x.type.sizes) if x.type.is_fixed and not whole.varies_along() else None
        )
    if name == "transpose":
        order = axes_in(x.ndim, stated["axes"])
        return whole.transposed(order[::-1] if stated["axes"] is None else order)
    key = numpy_key(one_entry_per_axis(stated["index"], source.ndim), None)
    if None in key or any(
        n > 1 and k != slice(None) for n, k in zip(whole.blocks, key, strict=True)
    ):
        return None
    return whole[key]


def weights_in(node: OnnxNode, x: Value, axis: int) -> Stored | None:
    """A weight in its narrow form, if it has or is to get one. `axis` is that of its outputs."""
    if not (x.node.is_static and x.type.is_fixed and x.size):
        return None
    stored, wanted = as_stored(x), node.context.weights
    is_narrow = stored is not None and (stored.codes.dtype != FLOAT16 or wanted != "int8")
    if is_narrow or not wanted or x.dtype != FLOAT32 or x.ndim < 2 or x.size < _LEAST_NARROWED:
        return stored
    array = fold(x)
    if array is None:  # it is trainable
        return stored
    found = _in_int8(array, axis % x.ndim) if wanted == "int8" else _in_float16(array)
    blobs.page_out(array)
    return found or stored


def _in_int8(array: Array, axis: int) -> Stored | None:
    """Symmetric, with a scale for each output."""
    others = tuple(each for each in range(array.ndim) if each != axis)
    peaks = np.maximum(array.max(others, keepdims=True), -array.min(others, keepdims=True))
    if array.size < _LEAST_PER_SCALE * peaks.size or not np.isfinite(peaks).all():
        return None
    scale = np.maximum(peaks / np.float32(127), np.finfo(FLOAT32).tiny)
    codes = _derived(("int8", axis), array, lambda: np.rint(array / scale).astype(np.int8))
    return Stored(codes, constant(scale))


def _in_float16(array: Array) -> Stored | None:
    """Unless that would overflow, or leave even the largest weight with few bits."""
    limits = np.finfo(FLOAT16)
    if not limits.tiny <= max(array.max(), -array.min()) <= limits.max:
        return None
    return Stored(_derived("float16", array, lambda: array.astype(FLOAT16)))


def drop_replaced(weights: Iterable[Value], results: Iterable[object]) -> None:
    """Remove the wide weights that narrowing has left unread, so that no saved graph has them.

    Only a body holds such nodes. Elsewhere a constant joins its graph when it is first read.
    """
    kept = {each.node for each in results if isinstance(each, Value)}

    def readers(node: Node) -> list[Node]:
        outputs = node.outputs if node.is_static else ()
        return [each for value in outputs for each in node.owner.readers(value)]

    for weight in weights:
        if weight.node.owner.is_body and weight.node.operator is CONSTANT:
            derived = list(reachable([weight.node], readers))
            if all(node.is_static and node not in kept for node in derived):
                for node in derived:
                    node.owner.discard(node)


def _derived(how: object, source: Array, build: Callable[[], Array]) -> Value:
    """A large one is kept in the cache, as the file's own weights are."""
    if source.nbytes < blobs.LARGE_BYTES:
        return constant(build())
    key = cache.key_of("narrowed", how, blobs.digest_of(source), source.dtype.str, source.shape)
    return constant(cache.mapped(key, build))


def unwidened(x: Value) -> Value:
    """A weight from before its Cast, for an operator that widens it by itself."""
    stored = as_stored(x)
    return stored.codes if stored and stored.scale is None else x


def product(node: OnnxNode, a: Value, b: Value) -> Value:
    """`a @ b`."""
    if a.ndim and b.ndim >= 2 and (right := weights_in(node, b, -1)):
        return times(a, right)
    if a.ndim == 2 and b.ndim >= 2 and (left := weights_in(node, a, 0)):
        swapped = ops.transpose(b, [*range(b.ndim - 2), -1, -2])
        return ops.swapaxes(times(swapped, left.transposed((1, 0))), -1, -2)
    return a @ b


def times(x: Value, weights: Stored) -> Value:
    codes, scale, zero = weights.codes, weights.scale, weights.zero
    if weights.bits < 8 or max(weights.blocks) > 1:
        return _times_blocks(x, weights)
    if scale is None:
        return x @ codes
    if x.ndim == 1:
        return times(x[None], weights)[..., 0, :]
    if codes.ndim - 2 in weights.varies_along():
        if codes.ndim > 2 or 1 in weights.varies_along():
            return x @ weights.widened()
        x, scale = x * scale[:, 0], None
        return x @ codes if zero is None else x @ codes - x @ cast(zero, FLOAT32)
    if (left := _in_bytes(x)) and weights.is_bytes:
        return integer_product(left, weights)
    if zero is None:
        return (x @ codes) * scale
    return (x @ codes - x.sum(-1, keepdims=True) * zero) * scale


def _in_bytes(x: Value) -> Stored | None:
    """An activation that was quantised as a whole."""
    stored = as_stored(x)
    return stored if stored and stored.is_bytes and not stored.varies_along() else None


def integer_product(a: Stored, b: Stored) -> Value:
    """Of matrices whose scales do not vary along the depth, in float32."""
    assert a.scale is not None
    assert b.scale is not None
    total = MATMUL_INTEGER(a.codes, a.zero_or_0(), b.codes, b.zero_or_0())
    return cast(total, FLOAT32) * (cast(a.scale, FLOAT32) * b.scale)


def _times_blocks(x: Value, weights: Stored) -> Value:
    """The codes are packed again, with each column's in a row."""
    bits, scale = weights.bits, weights.scale
    if scale is None or scale.ndim != 2 or bits > 8 or weights.blocks[1] > 1:
        return x @ weights.widened()
    codes, scales, zeros = map(fold, (weights.codes, scale, weights.zero_or_0()))
    length = weights.blocks[0] if 0 in weights.varies_along() else _WHOLE_BLOCK
    if codes is None or scales is None or zeros is None or length * bits % 32:
        return x @ weights.widened()
    (depth, columns), middle = codes.shape, 1 << bits - 1
    count, shift = -(-depth // length), np.uint8(middle * (codes.dtype.kind == "i"))

    def repacked() -> Array:
        rows = np.pad(codes.view(np.uint8).T + shift, [(0, 0), (0, count * length - depth)])
        return pack(rows, bits).reshape(columns, count, -1)

    if x.shape[-1] != depth:
        return x @ weights.widened()
    zeros = zeros.view(np.uint8) + shift
    parameters = [scales] if (zeros == middle).all() else [scales, zeros]
    by_block = (np.broadcast_to(each.T, (columns, count)) for each in parameters)
    return MATMUL_BLOCKS(x, _derived((bits, length), codes, repacked), *by_block, bits=bits)


def convolved(node: OnnxNode, x: Value, weight: Value, bias: Value | None, **how: Any) -> Value:
    """`ops.conv`."""
    weights = weights_in(node, weight, 0)
    if weights is None or weights.varies_along() - {0} or max(weights.blocks) > 1:
        return ops.conv(x, weight, bias, **how)
    codes, scale, zero = weights.codes, weights.scale, weights.zero
    if scale is None:
        return ops.conv(x, codes, bias, **how)
    if (left := _in_bytes(x)) and weights.is_bytes:
        zeros = left.zero_or_0().reshape(()), weights.zero_or_0().reshape(-1)
        y = cast(CONV_INTEGER(left.codes, zeros[0], codes, zeros[1], **how), FLOAT32)
        scale = cast(scale, FLOAT32) * left.scale
    else:
        y = ops.conv(x, codes, **how)
        if zero is not None:
            (filters, *window), groups = codes.type.sizes, how["groups"]
            sums = ops.conv(x, np.ones((groups, *window), FLOAT32), **how)
            if groups > 1:
                sums = ops.take(sums, np.arange(filters) // (filters // groups), 1)
            y = y - sums * along_axis(zero, 1, y.ndim)
    return _by_channel(y, scale, bias)


def spread_by(
    node: OnnxNode, x: Value, weight: Value, bias: Value | None, add: Callable[..., Value]
) -> Value:
    """`add(x, weight, bias)`, a transposed convolution."""
    groups, given = node.attributes["group"], [] if bias is None else [bias]
    weights = weights_in(node, weight, 1)
    if weights is None or weights.varies_along() - {1} or max(weights.blocks) > 1:
        return add(x, weight, *given)
    if weights.scale is None:
        return add(x, weights.codes, *given)

    def by_filter(parameter: Value) -> Value:
        return ops.concatenate([parameter.reshape(-1)] * (1 if parameter.size == 1 else groups))

    y = add(x, weights.codes)
    if weights.zero is not None:
        channels, each, *window = weight.type.sizes
        sums = add(x, np.ones((channels, 1, *window), FLOAT32))
        sums = ops.take(sums, np.arange(groups * each) // each, 1)
        y = y - sums * along_axis(by_filter(weights.zero), 1, y.ndim)
    return _by_channel(y, by_filter(weights.scale), bias)


def _by_channel(y: Value, scale: Value, bias: Value | None) -> Value:
    y = y * along_axis(scale, 1, y.ndim)
    return y if bias is None else y + along_axis(bias, 1, y.ndim)


def taken(node: OnnxNode, x: Value, indices: Value, axis: int) -> Value:
    """`ops.take`. What constants pick out is no look-up in a table, and keeps all its bits."""
    table = None if indices.node.is_static else weights_in(node, x, axis_of(x, axis))
    return ops.take(x, indices, axis) if table is None else rows_of(table, indices, axis % x.ndim)


def rows_of(table: Stored, indices: Value, axis: int) -> Value:
    codes, length = table.codes, table.blocks[axis]
    data = codes.node.inputs[0] if codes.node.operator is UNPACK else None
    if data is not None and axis < data.ndim - 1:
        picked = UNPACK(ops.take(data, indices, axis), **codes.node.attributes)
    else:
        picked = ops.take(codes, indices, axis)
    if length > 1:
        indices = indices % codes.shape[axis] // length

    def pick(x: Value | None) -> Value | None:
        if x is None or x.shape[axis] != 1:
            return None if x is None else ops.take(x, indices, axis)
        return x.reshape((*x.shape[:axis], *[1] * indices.ndim, *x.shape[axis + 1 :]))

    blocks = (*table.blocks[:axis], *[1] * indices.ndim, *table.blocks[axis + 1 :])
    return Stored(picked, pick(table.scale), pick(table.zero), blocks).widened()


def recurrence(node: OnnxNode, r: Value) -> Value | Callable[[Value, slice], Value]:
    """Recurrent weights r[gates, hidden], as `flow.cells` takes them."""
    weights = weights_in(node, r, 0)
    if weights is None or max(weights.blocks) > 1:
        return r
    return functools.partial(_times_columns, weights.transposed((1, 0)))


def _times_columns(weights: Stored, x: Value, columns: slice) -> Value:
    return times(x, weights if columns == slice(None) else weights[:, columns])
