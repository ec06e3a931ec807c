"""How a window sweeps the spatial axes of `x[batch, channels, *space]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.sizes import Dim, is_fixed, maximum
from dataflow.onnx import limits
from dataflow.onnx.translate.registry import counted, number, unsupported
from dataflow.ops.joining import VARYING_PAD
from dataflow.ops.varying import check_size

SAME = ("SAME_UPPER", "SAME_LOWER")


@attrs.frozen
class Sweep:
    """The window along one axis, and the padding before and after the input."""

    taps: int
    stride: int
    dilation: int
    before: Any = 0
    after: Any = 0
    """Automatic padding with a stride depends on the input's size, and so may vary with it."""

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: int) -> int:
        return int(self.before + size + self.after - self.span) // self.stride + 1

    def places(self, count: Dim) -> Any:
        """Where each tap falls in the unpadded input, as [position, tap]."""
        limits.check_tensor("its windows", (count, self.taps))
        starts = counted(count)[:, None] * self.stride - number(self.before)
        return starts + np.arange(self.taps) * self.dilation

    def padded_by(self, total: Dim, auto_pad: str) -> Sweep:
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return attrs.evolve(self, before=before, after=total - before)


def stated_sweeps(
    kernel: Sequence[int],
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> list[Sweep]:
    """As the attributes state them, before any automatic padding."""
    auto_pad = auto_pad or "NOTSET"
    if auto_pad not in ("NOTSET", "VALID", *SAME):
        raise unsupported(f"auto_pad={auto_pad!r}")
    rank, ones = len(kernel), [1] * len(kernel)
    edges = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    columns = kernel, strides or ones, dilations or ones, edges[:rank], edges[rank:]
    if (
        any(len(column) != rank for column in columns)
        or min([1, *kernel, *strides, *dilations]) < 1
    ):
        raise GraphError(
            f"expected positive sizes for {rank} spatial axes, got the window {list(kernel)}, "
            f"strides={strides}, dilations={dilations} and pads={pads}; export the model again"
        )
    sweeps = [Sweep(*row) for row in zip(*columns, strict=True)]
    reach = [sweep.span + sweep.stride + sweep.before + sweep.after for sweep in sweeps]
    limits.check_tensor("its window", reach)
    return sweeps


def sweeps_over(
    x: Value, kernel: Sequence[int], auto_pad: str, **stated: Sequence[int]
) -> list[Sweep]:
    """With the padding that gives ceil(size / stride) positions, if `auto_pad` asks for that."""
    if x.ndim != len(kernel) + 2:
        raise GraphError(
            f"expected [batch, channels] and {len(kernel)} spatial axes, got {x.type}; "
            "check the shapes given to the model"
        )
    sweeps = stated_sweeps(kernel, auto_pad, **stated)
    if auto_pad not in SAME:
        return sweeps
    padded = []
    for axis, sweep in enumerate(sweeps, start=2):
        last_step = (dims_of(x)[axis] - 1) % sweep.stride + 1
        padded.append(sweep.padded_by(maximum(sweep.span - last_step, 0), auto_pad))
    return padded


def swept(x: Value, sweeps: Sequence[Sweep], fill: float, add: Callable[..., Value]) -> Value:
    """`add(x, strides=, dilations=, pads=)`. Automatic padding that varies is done beforehand."""
    pads = tuple((sweep.before, sweep.after) for sweep in sweeps)
    strides, dilations = zip(*((sweep.stride, sweep.dilation) for sweep in sweeps), strict=True)
    if all(is_fixed(*edges) for edges in pads):
        return add(x, strides=strides, dilations=dilations, pads=pads)
    padded = VARYING_PAD.add(x, pad_width=((0, 0), (0, 0), *pads), mode="constant", fill=fill)
    y = add(padded, strides=strides, dilations=dilations, pads=((0, 0),) * len(pads))
    for axis, stride in enumerate(strides, start=2):  # the plain quotient, for what follows
        count = (dims_of(x)[axis] + stride - 1) // stride
        y = check_size(y, axis, count, f"axis {axis} of its result", "as its padding intends")
    return y
