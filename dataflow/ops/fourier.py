"""Discrete Fourier transforms. A complex number is a last axis of two floats: real, imaginary.

Native code follows Cooley and Tukey. For n = n1 * n2, sample j1 * n2 + j2 and bin k1 + n1 * k2,

    X[k1 + n1 * k2] = sum over j2 of w(j2 k2 / n2) w(j2 k1 / n) (sum over j1 of w(j1 k1 / n1) x)

where w(t) = exp(-2 pi i t). Both sums are small matrix products, which vectorise well.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.array_methods import plain
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import Array, TokenType
from dataflow.kernels.ir.builder import Builder, Tensor, supports
from dataflow.kernels.ir.sizes import maximum
from dataflow.ops.indexing import placed_along
from dataflow.ops.rules import Operand, integers, sizes_agree

_DIRECT_POINTS = 64
"""Up to here, one product beats two and the rotations between them."""
_LARGEST_PRIME = 1024
"""A prime factor is one product, whose weights grow with its square."""


def _rotations(n: int, rows: int, columns: int, sign: int) -> tuple[Array, Array]:
    """The cosine and the sine of sign * 2 pi * row * column / n, with exact zeros."""
    angles = [sign * 2 * math.pi * step / n for step in range(n)]
    # NumPy's own cosine depends on the processor's features.
    circle = np.array([[math.cos(angle), math.sin(angle)] for angle in angles]).T
    circle[abs(circle) < 1e-14] = 0
    cosine, sine = circle[:, np.outer(range(rows), range(columns)) % n]
    return cosine, sine


def _factors(n: int) -> tuple[int, int]:
    """The most even pair whose product is n. The first is 1 if n is done in one product."""
    first = max(each for each in range(1, math.isqrt(n) + 1) if n % each == 0)
    return (1, n) if n <= _DIRECT_POINTS else (first, n // first)


def _is_smooth(n: int) -> bool:
    first, second = _factors(n)
    return n <= _LARGEST_PRIME if first == 1 else _is_smooth(first) and _is_smooth(second)


def _transform(builder: Builder, x: Tensor, sign: int, bins: int, parts: int = 2) -> Tensor:
    """From [..., 1 or 2, n] to [..., parts, bins]. One part is the real one alone."""
    lead, (given, n) = x.shape[:-2], map(int, x.shape[-2:])
    first, second = _factors(n)
    if first == 1:
        cosine, sine = _rotations(n, n, bins, sign)
        matrix = np.array([[cosine, sine], [-sine, cosine]])[:given, :parts].swapaxes(1, 2)
        return builder.contract(x, builder.constant(matrix, x.dtype), depth=2)
    columns = builder.reshape(x, (*lead, given, first, second)).moveaxis(-1, -3)
    inner = _transform(builder, columns, sign, first)  # [..., j2, part, k1]
    cosine, sine = _rotations(n, second, first, sign)
    crossed = builder.map(
        "multiply", inner[..., ::-1, :], builder.constant(np.stack([-sine, sine], 1), x.dtype)
    )
    turned = builder.map("multiply_add", inner, builder.constant(cosine[:, None], x.dtype), crossed)
    rows = -(-bins // first)
    outer = _transform(builder, turned.moveaxis(-1, -3).moveaxis(-1, -2), sign, rows, parts)
    return builder.reshape(outer.moveaxis(-3, -1), (*lead, parts, rows * first))[..., :bins]


def _fitted(builder: Builder, x: Tensor, n: int) -> Tensor:
    """Cut or padded with zeros to n along the last axis."""
    widths = [(0, 0)] * (x.ndim - 1) + [(0, maximum(n - x.shape[-1], 0))]
    return builder.conform(builder.pad(x[..., :n], widths), (*x.shape[:-1], n))


def _lower_rfft(builder: Builder, x: Tensor, n: int) -> Tensor:
    real = _fitted(builder, x, n)[..., None, :]
    return _transform(builder, real, -1, n // 2 + 1).moveaxis(-2, -1)


def mirror_counts(n: int, bins: int) -> Array:
    """How often each bin of a real transform is in the whole one, with its mirror image."""
    return np.where(2 * np.arange(bins) % n, 2, 1) * (np.arange(bins) <= n // 2)


def _lower_irfft(builder: Builder, x: Tensor, n: int) -> Tensor:
    """The real part of an inverse, in which a bin also counts for its mirror image."""
    half = x.moveaxis(-1, -2)[..., : n // 2 + 1]
    counts = mirror_counts(n, int(half.shape[-1]))
    scaled = builder.map("multiply", half, builder.constant(counts / n, x.dtype))
    return _transform(builder, _fitted(builder, scaled, n), 1, n, parts=1)[..., 0, :]


def _lower_fft(builder: Builder, x: Tensor, n: int, sign: int = -1) -> Tensor:
    return _transform(builder, _fitted(builder, x.moveaxis(-1, -2), n), sign, n).moveaxis(-2, -1)


def _lower_ifft(builder: Builder, x: Tensor, n: int) -> Tensor:
    return builder.map("multiply", _lower_fft(builder, x, n, sign=1), 1 / n)


def _rfft_gradient(g: Value, n: int) -> Value:
    return ifft(g, n)[..., 0] * n


def _irfft_gradient(g: Value, n: int) -> Value:
    return rfft(g) * (mirror_counts(n, n // 2 + 1)[:, None] / n).astype(g.dtype)


@attrs.frozen
class _Rules:
    """For one of NumPy's transforms. The lowering and the adjoint get the number of points."""

    function: Callable[..., Any]
    lowering: Callable[[Builder, Tensor, int], Tensor]
    adjoint: Callable[[Value, int], Value]
    real_input: bool = False
    real_output: bool = False

    @property
    def axis(self) -> int:
        return -1 if self.real_input else -2

    def points(self, size: int, n: int | None) -> int:
        if n is not None:
            return n
        return 2 * (size - 1) if self.real_output else size

    def infer(self, x: TokenType, *, n: Any) -> TokenType:
        has_axes = len(x.dims) >= -self.axis and (self.real_input or sizes_agree(x.dims[-1], 2))
        if x.dtype.kind != "f" or not has_axes:
            layout = "[..., samples]" if self.real_input else "[..., bins, 2], real then imaginary"
            raise GraphError(f"expected floats of shape {layout}, got {x}; reshape or convert it")
        size = x.dims[self.axis]
        count = n if size is None else self.points(size, n)
        if isinstance(count, int) or n is not None:
            integers("the number of points", (count,), least=1)
        bins = count // 2 + 1 if self.real_input and count else count
        last = (count,) if self.real_output else (bins, 2)
        return TokenType((*x.dims[: self.axis], *last), x.dtype)

    def kernel(self, x: Any, *, n: int | None) -> Any:
        dtype = np.asarray(x).dtype
        wide = np.ascontiguousarray(x, np.promote_types(dtype, np.float32))
        given = wide if self.real_input else wide.view(np.result_type(wide, 1j)).squeeze(-1)
        y = self.function(given, n)
        return (y if self.real_output else np.stack([y.real, y.imag], -1)).astype(dtype)

    def lower(self, builder: Builder, x: Tensor, *, n: int | None) -> Tensor:
        x = x if self.real_input else builder.conform(x, (*x.shape[:-1], 2))
        return self.lowering(builder, x, n or self.points(int(x.shape[self.axis]), n))

    def lowerable(self, node: Node) -> bool:
        (x,) = node.inputs
        if x.shape[self.axis] is None and (self.real_output or node.attributes["n"] is None):
            return False
        count = self.points(x.type.sizes[self.axis], node.attributes["n"])
        return 0 not in x.shape and supports("matmul", x.dtype) and _is_smooth(count)

    def gradient(self, g: Value, y: Value, x: Value, *, n: int | None) -> tuple[Value]:
        """The input was cut or padded to fit the transform, and so this is padded or cut."""
        size, last = x.type.sizes[self.axis], [slice(None)] * (-1 - self.axis)
        cut = self.adjoint(g, self.points(size, n))[(..., slice(size), *last)]
        return (placed_along(cut, self.axis, slice(cut.shape[self.axis]), x.shape),)


def _define(rules: _Rules) -> Operator:
    return register(
        Operator(
            rules.function.__name__,
            ("x",),
            rules.infer,
            kernel=rules.kernel,
            lower=rules.lower,
            lowerable=rules.lowerable,
            gradient=rules.gradient,
        )
    )


RFFT = _define(_Rules(np.fft.rfft, _lower_rfft, _rfft_gradient, real_input=True))
IRFFT = _define(_Rules(np.fft.irfft, _lower_irfft, _irfft_gradient, real_output=True))
FFT = _define(_Rules(np.fft.fft, _lower_fft, lambda g, n: ifft(g) * n))
IFFT = _define(_Rules(np.fft.ifft, _lower_ifft, lambda g, n: fft(g) / n))


def rfft(x: Operand, n: int | None = None, *, name: str | None = None) -> Value:
    """`numpy.fft.rfft` of `x[..., samples]`, as `[..., n // 2 + 1, 2]`: real, then imaginary."""
    return RFFT(x, name=name, n=plain(n))


def irfft(x: Operand, n: int | None = None, *, name: str | None = None) -> Value:
    """`numpy.fft.irfft` of `x[..., bins, 2]`, as `[..., n]`. By default n is 2 * (bins - 1)."""
    return IRFFT(x, name=name, n=plain(n))


def fft(x: Operand, n: int | None = None, *, name: str | None = None) -> Value:
    """`numpy.fft.fft` of `x[..., samples, 2]`, whose last axis is real, then imaginary."""
    return FFT(x, name=name, n=plain(n))


def ifft(x: Operand, n: int | None = None, *, name: str | None = None) -> Value:
    """`numpy.fft.ifft` of `x[..., bins, 2]`, whose last axis is real, then imaginary."""
    return IFFT(x, name=name, n=plain(n))
