"""Einstein summation. Machine code takes diagonals as views, and multiplies from left to right."""

from __future__ import annotations

import functools
import re
import string
from collections import Counter
from collections.abc import Collection
from typing import Any

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.kernels.ir.sizes import Dim
from dataflow.ops.rules import Operand, broadcast, computes_with, listed, promoted, sizes_agree

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_LEAST_PLANNED_SIZE = 4096
"""From here on it pays NumPy to plan matrix products, in place of one loop over all labels."""


@attrs.frozen
class Equation:
    """A letter for each axis of each operand, and of the result."""

    inputs: tuple[str, ...]
    output: str

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"


def _unused_letters(text: str) -> str:
    return "".join(letter for letter in string.ascii_letters if letter not in text)


@functools.lru_cache(256)
def parse(equation: str, ranks: tuple[int, ...]) -> Equation:
    """With the axes under an ellipsis, and an implied result, written out."""
    before, arrow, after = equation.replace(" ", "").partition("->")
    terms, spare = before.split(","), _unused_letters(equation)
    hidden = [rank - len(t.replace("...", "")) for t, rank in zip(terms, ranks, strict=False)]
    inputs = [t.replace("...", spare[:n][::-1]) for t, n in zip(terms, hidden, strict=False)]
    if not arrow:
        counts = Counter(filter(str.isalpha, before))
        after = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    output = after.replace("...", spare[: max(hidden, default=0)][::-1])
    if (
        not all(map(_TERM.fullmatch, [*terms, after]))
        or len(terms) != len(ranks)
        or tuple(map(len, inputs)) != ranks
        or len(set(output) & set("".join(inputs))) != len(output)
    ):
        raise GraphError(
            f"the equation {equation!r} does not fit operands of ranks {list(ranks)}; give each "
            "a letter for each axis, and the result some of those letters, once each"
        )
    return Equation(tuple(inputs), output)


def _infer(*operands: TokenType, equation: Any) -> TokenType:
    if not isinstance(equation, str):
        raise GraphError(f"expected an equation such as 'ij,jk->ik', got {equation!r}")
    parsed, sizes = parse(equation, tuple(len(x.dims) for x in operands)), {}
    for label in dict.fromkeys("".join(parsed.inputs)):
        uses = [
            [size for each, size in zip(labels, x.dims, strict=True) if each == label]
            for labels, x in zip(parsed.inputs, operands, strict=True)
        ]
        stretched = [size for use in uses for size in use if size != 1]
        if not (sizes_agree(*stretched) and all(sizes_agree(*use) for use in uses)):
            raise GraphError(
                f"expected one size for each letter of {equation!r}, got shapes "
                f"{listed([x.shape for x in operands])}; transpose or reshape one of them"
            )
        (sizes[label],) = broadcast(*((size,) for use in uses for size in use))
    dtype = np.result_type(*(x.dtype for x in operands))
    return TokenType(tuple(sizes[label] for label in parsed.output), dtype)


def _einsum(*operands: Any, equation: str) -> Any:
    dtype = np.result_type(*map(np.asarray, operands))
    arrays = [np.asarray(x, dtype) for x in operands]
    is_large = dtype.kind == "f" and sum(x.size for x in arrays) >= _LEAST_PLANNED_SIZE
    parsed = parse(equation, tuple(x.ndim for x in arrays))
    return np.einsum(str(parsed), *arrays, optimize=is_large)


@attrs.frozen
class _Factor:
    builder: Builder
    tensor: Tensor
    labels: str

    def size(self, label: str) -> Dim:
        return self.tensor.shape[self.labels.index(label)]

    def ordered(self, labels: str) -> Tensor:
        return self.tensor.transpose([self.labels.index(label) for label in labels])

    def diagonal(self) -> _Factor:
        """A step along the diagonal of some axes is a step along each of them."""
        labels, strides = "".join(dict.fromkeys(self.labels)), self.tensor.strides
        steps = [[strides[a] for a, each in enumerate(self.labels) if each == n] for n in labels]
        square = self.builder.conform(self.tensor, list(map(self.size, self.labels)))
        view = attrs.evolve(
            square, shape=tuple(map(self.size, labels)), strides=tuple(map(sum, steps))
        )
        return _Factor(self.builder, view, labels)

    def keeping(self, wanted: Collection[str]) -> _Factor:
        """Summed over its other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        total = self.builder.reduce("sum", self.tensor, axes) if axes else self.tensor
        return _Factor(self.builder, total, "".join(n for n in self.labels if n in wanted))

    def stretched_to(self, other: _Factor) -> _Factor:
        shape = [
            broadcast((size,), (other.size(label),))[0] if label in other.labels else size
            for label, size in zip(self.labels, self.tensor.shape, strict=True)
        ]
        return _Factor(self.builder, self.builder.broadcast(self.tensor, shape), self.labels)

    def times(self, other: _Factor, wanted: str) -> _Factor:
        left = self.keeping(wanted + other.labels).stretched_to(other)
        right = other.keeping(wanted + self.labels).stretched_to(self)
        shared = [label for label in left.labels if label in right.labels]
        batch = "".join(label for label in shared if label in wanted)
        depth = "".join(label for label in shared if label not in wanted)
        rows, columns = ("".join(n for n in x.labels if n not in shared) for x in (left, right))
        first, second = left.ordered(batch + rows + depth), right.ordered(batch + depth + columns)
        if depth:
            product = self.builder.contract(first, second, batch=len(batch), depth=len(depth))
        else:
            spread = (*[slice(None)] * len(batch), *[None] * len(rows))
            product = self.builder.map(
                "multiply", first[(..., *[None] * len(columns))], second[spread]
            )
        return _Factor(self.builder, product, batch + rows + columns)


def _lower(builder: Builder, *operands: Tensor, equation: str) -> Tensor:
    parsed = parse(equation, tuple(x.ndim for x in operands))
    pairs = zip(promoted(builder, *operands), parsed.inputs, strict=True)
    total, *others = (_Factor(builder, *pair).diagonal() for pair in pairs)
    for done, factor in enumerate(others, start=2):
        total = total.times(factor, parsed.output + "".join(parsed.inputs[done:]))
    return total.keeping(parsed.output).ordered(parsed.output)


def _gradient(g: Value, y: Value, *operands: Value, equation: str) -> list[Value]:
    """The same sum, with the result and one operand changing places.

    An identity matrix puts a repeated label's gradient on the diagonal, and a vector of ones
    spreads it along a label that nothing else has at its full size.
    """
    parsed, gradients = parse(equation, tuple(x.ndim for x in operands)), []
    terms = list(zip(parsed.inputs, operands, strict=True))
    for place, (labels, x) in enumerate(terms):
        factors: list[tuple[str, Any]] = [(parsed.output, g), *terms[:place], *terms[place + 1 :]]
        present = {axis for names, each in factors for axis in zip(names, each.shape, strict=True)}
        spare, result = iter(_unused_letters(str(parsed))), ""
        for label, size in zip(labels, x.type.sizes, strict=True):
            if label in result:
                result += next(spare)
                factors.append((label + result[-1], np.eye(size, dtype=g.dtype)))
            else:
                result += label
                if (label, size) not in present:
                    factors.append((label, np.ones(size, g.dtype)))
        names, values = zip(*factors, strict=True)
        gradients.append(einsum(str(Equation(names, result)), *values))
    return gradients


EINSUM = register(
    Operator(
        "einsum",
        ("*operands",),
        _infer,
        kernel=_einsum,
        lower=_lower,
        lowerable=computes_with("matmul"),
        gradient=_gradient,
    )
)


def einsum(equation: str, *operands: Operand, name: str | None = None) -> Value:
    """`numpy.einsum`: products, summed over the letters that the result lacks, as in "ij,j->i"."""
    return EINSUM(*operands, name=name, equation=equation)
