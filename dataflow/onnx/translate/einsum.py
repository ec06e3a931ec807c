"""Einsum as diagonals, sums, transposes and matrix products, from left to right."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence

import attrs
import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.value import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import cast, regrouped, size_of, sizes_of, translates

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_FIRST_UNNAMED = 0x100
"""The axes under an ellipsis take characters from here on, counted from the last."""


@attrs.frozen
class _Factor:
    value: Value
    labels: str

    def size(self, label: str) -> int:
        return size_of(self.value, self.labels.index(label))

    def ordered(self, labels: str) -> Value:
        return ops.transpose(self.value, [self.labels.index(label) for label in labels])

    def without_repeats(self) -> _Factor:
        label = next((each for each in self.labels if self.labels.count(each) > 1), None)
        if label is None:
            return self
        first, last = self.labels.index(label), self.labels.rindex(label)
        others = [axis for axis in range(len(self.labels)) if axis not in (first, last)]
        size = self.size(label)
        square = regrouped(ops.transpose(self.value, [first, last, *others]), 0, 2, size * size)
        diagonal = ops.take(square, np.arange(size) * (size + 1), 0)
        return _Factor(diagonal, label + "".join(self.labels[a] for a in others)).without_repeats()

    def keeping(self, wanted: Collection[str]) -> _Factor:
        """Summed over its other labels."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        total = cast(ops.sum(self.value, axes), self.value.dtype) if axes else self.value
        return _Factor(total, "".join(label for label in self.labels if label in wanted))


def _product(left: _Factor, right: _Factor, wanted: str) -> _Factor:
    left, right = left.keeping(wanted + right.labels), right.keeping(wanted + left.labels)
    shared = [label for label in left.labels if label in right.labels]
    if spread := [n for n in shared if n not in wanted and 1 in (left.size(n), right.size(n))]:
        left, right = (each.keeping(set(each.labels) - set(spread)) for each in (left, right))
        return _product(left, right, wanted)
    batch = "".join(label for label in shared if label in wanted)
    depth = "".join(label for label in shared if label not in wanted)
    rows, columns = ("".join(n for n in each.labels if n not in shared) for each in (left, right))
    product = _matrices(left, batch, rows, depth) @ _matrices(right, batch, depth, columns)
    shape = [*sizes_of(product)[:-2], *map(left.size, rows), *map(right.size, columns)]
    return _Factor(ops.reshape(product, shape), batch + rows + columns)


def _matrices(factor: _Factor, batch: str, rows: str, columns: str) -> Value:
    merged = [math.prod(map(factor.size, labels)) for labels in (rows, columns)]
    return ops.reshape(factor.ordered(batch + rows + columns), [*map(factor.size, batch), *merged])


def _unnamed(count: int) -> str:
    return "".join(chr(_FIRST_UNNAMED + axis) for axis in reversed(range(count)))


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """A label for each axis of each operand, and of the result."""
    before, arrow, after = equation.replace(" ", "").partition("->")
    terms = before.split(",")
    spare = [
        x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=False)
    ]
    inputs = [term.replace("...", _unnamed(n)) for term, n in zip(terms, spare, strict=False)]
    if not arrow:
        counts = Counter(filter(str.isalpha, before))
        after = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    output = after.replace("...", _unnamed(max(spare)))
    if (
        not all(map(_TERM.fullmatch, [*terms, after]))
        or [len(labels) for labels in inputs] != [x.ndim for x in operands]
        or len(terms) != len(operands)
        or len(set(output) & set("".join(inputs))) != len(output)
    ):
        shapes = [x.shape for x in operands]
        raise GraphError(f"the equation {equation!r} does not fit shapes {shapes}; check them")
    return inputs, output


@translates("Einsum")
def _einsum(node: OnnxNode, *operands: Value, equation: str) -> Value:
    inputs, output = _parse(equation, operands)
    total, *others = (
        _Factor(*pair).without_repeats() for pair in zip(operands, inputs, strict=True)
    )
    for done, factor in enumerate(others, start=2):
        total = _product(total, factor, output + "".join(inputs[done:]))
    return total.keeping(output).ordered(output)
