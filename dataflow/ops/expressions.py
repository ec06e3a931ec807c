"""Native tensors that take Python's operators, so that a lowering reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
from numpy.typing import DTypeLike

from dataflow.kernels.ir.builder import Builder, Tensor


def _binary(function: str) -> Callable[[Expression, Expression | float], Expression]:
    return lambda term, other: term.map(function, other)


def _reflected(function: str) -> Callable[[Expression, float], Expression]:
    return lambda term, number: term.filled(number).map(function, term)


@attrs.frozen(eq=False)
class Expression:
    """A tensor, and the builder to which each operation on it adds an instruction."""

    builder: Builder
    tensor: Tensor

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __lt__, __gt__ = _binary("less"), _binary("greater")
    __and__, __or__ = _binary("logical_and"), _binary("logical_or")
    equals = _binary("equal")

    def map(self, function: str, *others: Expression | float) -> Expression:
        operands = (other.tensor if isinstance(other, Expression) else other for other in others)
        return Expression(self.builder, self.builder.map(function, self.tensor, *operands))

    def choose(self, if_true: Expression | float, if_false: Expression | float) -> Expression:
        return self.map("select", if_true, if_false)

    def filled(self, number: float) -> Expression:
        """A scalar of this term's dtype."""
        return Expression(self.builder, self.builder.constant(number, self.tensor.dtype))

    def astype(self, dtype: DTypeLike) -> Expression:
        return Expression(self.builder, self.builder.cast(self.tensor, dtype))

    def polynomial(self, coefficients: Sequence[float]) -> Expression:
        """The sum of `coefficients[k] * self ** k`."""
        total = self.filled(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.map("multiply_add", self, coefficient)
        return total

    def __neg__(self) -> Expression:
        return self.map("negative")

    def __abs__(self) -> Expression:
        return self.map("absolute")
