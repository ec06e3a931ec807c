"""The nodes of an ONNX graph that is being written."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from dataflow.graph.types import Shape

OPSET = 19
LAST = np.iinfo(np.int64).max


@attrs.frozen
class Wire:
    name: str
    dtype: np.dtype[Any]


@attrs.define
class GraphBuilder:
    """The nodes of one ONNX graph. Its bodies share its counter, so that no name comes twice."""

    nodes: list[onnx.NodeProto] = attrs.Factory(list)
    weights: list[onnx.TensorProto] = attrs.Factory(list)
    counter: Iterator[int] = attrs.Factory(itertools.count)
    path: str = ""

    def fresh(self, dtype: DTypeLike) -> Wire:
        return Wire(f"{self.path}#{next(self.counter)}", np.dtype(dtype))

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> Wire:
        array = np.asarray(data, dtype)
        wire = self.fresh(array.dtype)
        self.weights.append(onnx.numpy_helper.from_array(array, wire.name))
        return wire

    def add(
        self, operator: str, inputs: Sequence[Wire], outputs: Sequence[Wire], **stated: Any
    ) -> None:
        names = [[wire.name for wire in wires] for wires in (inputs, outputs)]
        title = f"{self.path}#{next(self.counter)}"
        self.nodes.append(helper.make_node(operator, names[0], names[1], title, **stated))

    def __call__(self, operator: str, *inputs: Any, gives: Any = None, **stated: Any) -> Wire:
        """A number takes the dtype of the last wire before it, and a list or tuple is int64."""
        wires: list[Wire] = []
        for each in inputs:
            dtype = np.int64 if isinstance(each, list | tuple) else wires and wires[-1].dtype
            wires.append(each if isinstance(each, Wire) else self.constant(each, dtype))
        result = self.fresh(wires[0].dtype if gives is None else gives)
        self.add(operator, wires, [result], **stated)
        return result

    def cast(self, x: Wire, dtype: DTypeLike) -> Wire:
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return x if x.dtype == dtype else self("Cast", x, gives=dtype, to=code)

    def wide(self, x: Wire, dtype: DTypeLike | None = None) -> Wire:
        """As `dtype`, and then in one that runtimes compute with."""
        x = x if dtype is None else self.cast(x, dtype)
        if x.dtype.kind == "f":
            return self.cast(x, np.promote_types(x.dtype, np.float32))
        return x if x.dtype == np.uint64 else self.cast(x, np.promote_types(x.dtype, np.int32))

    def test(self, operator: str, *inputs: Any) -> Wire:
        return self(operator, *inputs, gives=bool)

    def choose(self, condition: Wire, x: Wire, y: Any) -> Wire:
        return self("Where", condition, x, y, gives=x.dtype)

    def unless(self, fails: Wire, x: Wire) -> Wire:
        """`x`, but the run fails if the flag is true.

        ONNX has no assertion. An index out of range is one that every runtime must make, and no
        optimiser can drop it, since `x` passes through the same node.
        """
        return self("Gather", self("Unsqueeze", x, [0]), self.cast(fails, np.int64))

    def anywhere(self, flags: Wire) -> Wire:
        count = self("ReduceSum", self.cast(flags, np.int64), keepdims=0)
        return self.test("Greater", count, 0)

    def size(self, x: Wire, axis: int) -> Wire:
        return self("Gather", self("Shape", x, gives=np.int64), self.constant(axis, np.int64))

    def conformed(self, x: Wire, given: Shape, wanted: Shape) -> Wire:
        """`x`, checked for each size that is wanted and that its `given` shape leaves open."""
        for axis, (size, stated) in enumerate(zip(given, wanted, strict=True)):
            if size is None and stated is not None:
                x = self.unless(self.differs(self.size(x, axis), stated), x)
        return x

    def differs(self, a: Wire, b: Any) -> Wire:
        return self.test("Not", self.test("Equal", a, b))

    def sliced(self, x: Wire, axis: int, size: int | None, part: slice) -> Wire:
        step = part.step or 1
        start = (0 if step > 0 else -1) if part.start is None else part.start
        stop = (LAST if step > 0 else -LAST) if part.stop is None else part.stop
        if size is not None and not range(size)[part]:
            start = stop = 0
        return self("Slice", x, [start], [stop], [axis], [step])

    def reshaped(self, x: Wire, shape: Sequence[int]) -> Wire:
        return self("Reshape", x, list(shape), allowzero=int(0 in shape))
