"""How a window sweeps the spatial axes of `x[batch, channels, *space]`."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.types import Array
from dataflow.onnx import limits
from dataflow.onnx.translate.registry import size_of, unsupported

SAME = ("SAME_UPPER", "SAME_LOWER")


@attrs.frozen
class Sweep:
    """The window along one axis, and the padding before and after the input."""

    taps: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: int) -> int:
        return (self.before + size + self.after - self.span) // self.stride + 1

    def places(self, count: int) -> Array:
        """Where each tap falls in the unpadded input, as [position, tap]."""
        limits.check_tensor("its windows", (count, self.taps))
        starts = np.arange(count)[:, None] * self.stride - self.before
        return starts + np.arange(self.taps) * self.dilation

    def padded_by(self, total: int, auto_pad: str) -> Sweep:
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
        last_step = 1 if sweep.stride == 1 else (size_of(x, axis) - 1) % sweep.stride + 1
        padded.append(sweep.padded_by(max(sweep.span - last_step, 0), auto_pad))
    return padded
