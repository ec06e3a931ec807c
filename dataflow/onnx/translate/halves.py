"""float16 is for storage. Arithmetic on it is done in float32, as onnxruntime does on a CPU.

Each name of the file keeps its declared type, so ports, bodies and checks see float16. But a node
is translated for wide inputs, and its wide result is remembered beside the rounded one:

    a = Mul(x, y)       wide_a = float32(x) * float32(y)       a = float16(wide_a)
    b = Tanh(a)         wide_b = tanh(wide_a)                  b = float16(wide_b)

Nothing reads `a`, so it is dead. A weight's conversion is seen through by `stored.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from dataflow import ops
from dataflow.graph.node import Value
from dataflow.kernels.ir.instructions import FLOAT16, FLOAT32
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.random import RANDOM_OPERATORS

_CASTS = ("Cast", "CastLike")
_MOVES = {"Concat", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
_MOVES |= {"Unsqueeze"}
"""These leave a weight of float16 as it is, and a state too, which is then appended to in place."""
_BY_DTYPE = {"BitCast", "EyeLike", "QuantizeLinear", "com.microsoft.QuantizeLinear"}
_BY_DTYPE |= RANDOM_OPERATORS
"""What these give depends on their input's dtype."""
_DEQUANTISERS = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
_PASS_THROUGH = ("along", "check_size")


def _is_half(x: object) -> bool:
    return isinstance(x, Value) and x.type.is_array and x.dtype == FLOAT16


@attrs.define
class Halves:
    _wide: dict[Value, Value] = attrs.Factory(dict)
    """For a float16 value, the float32 one that arithmetic reads in its place."""

    def translated(
        self, node: OnnxNode, inputs: Sequence[Any], translate: Callable[[Any], Sequence[Any]]
    ) -> Sequence[Any]:
        """`translate(inputs)`, for a node with no body and no sequence."""
        if node.operator in _CASTS:
            return [self._cast(inputs[0], *translate(inputs))]
        if node.operator in _DEQUANTISERS:
            (y,) = translate(inputs)
            if _is_half(y) and y.node.operator.name == "astype":
                self._wide[y] = y.node.inputs[0]
            return [y]
        halves = list(filter(_is_half, inputs))
        stored = [x for x in halves if x not in self._wide]
        is_moved = node.operator in _MOVES and (
            len(stored) == len(halves) or not all(x.node.is_static for x in stored)
        )
        if not halves or is_moved or node.operator in _BY_DTYPE:
            return translate(inputs)
        results = translate([self._widened(x) if _is_half(x) else x for x in inputs])
        pairs = zip(results, _follow_halves(node, inputs, len(results)), strict=True)
        return [self._narrowed(y) if follows else y for y, follows in pairs]

    def _widened(self, x: Value) -> Value:
        return self._wide[x] if x in self._wide else ops.astype(x, FLOAT32)

    def _narrowed(self, y: Any) -> Any:
        if not isinstance(y, Value) or y.dtype != FLOAT32:
            return y
        self._wide[half := ops.astype(y, FLOAT16)] = y
        return half

    def _cast(self, x: Value, y: Value) -> Value:
        """A Cast to float16 does round, except that a state is kept as the model left it."""
        if y is not x and _is_half(y):
            self._wide[y] = x if x.dtype == FLOAT32 and _is_state(x) else ops.astype(y, FLOAT32)
        return self._wide[x] if x in self._wide and y.dtype == FLOAT32 else y


def _is_state(x: Value) -> bool:
    while x.node.operator.name in _PASS_THROUGH:
        x = x.node.inputs[0]
    return x.is_delayed


def _follow_halves(node: OnnxNode, inputs: Sequence[Any], count: int) -> list[bool]:
    """Whether each result is to be float16, if it is a float."""
    if node.standard is None:
        return [True] * count

    def types(ports: Sequence[Any], count: int) -> list[str]:
        return [ports[min(place, len(ports) - 1)].type_str for place in range(count)]

    given = zip(types(node.standard.inputs, len(inputs)), inputs, strict=True)
    narrow = {name: _is_half(x) for name, x in given if x is not None}
    otherwise = "stash_type" not in node.attributes  # which states the type of statistics
    return [narrow.get(name, otherwise) for name in types(node.standard.outputs, count)]
