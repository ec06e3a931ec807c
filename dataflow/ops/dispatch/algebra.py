"""Products of vectors and matrices, and `numpy.linalg`."""

from __future__ import annotations

import functools
import operator
import string
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dataflow.graph.node import Value
from dataflow.ops import linalg
from dataflow.ops.dispatch.implementing import NoImplementation, array, implements, length, sizes
from dataflow.ops.dispatch.layout import moveaxis
from dataflow.ops.einsum import einsum
from dataflow.ops.joining import stack
from dataflow.ops.shape import along, broadcast_to


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


implements(np.linalg.solve)(lambda a, b: linalg.solve(array(a), array(b)))
implements(np.linalg.inv)(lambda a: linalg.inv(a))
implements(np.linalg.det)(lambda a: linalg.DET(a))
implements(np.linalg.slogdet)(lambda a: SlogdetResult(*(linalg.SLOGDET(a, part=n) for n in (0, 1))))
implements(np.linalg.matmul)(lambda x1, x2: array(x1) @ array(x2))
implements(np.vdot)(lambda a, b: array(a).conj().ravel() @ array(b).ravel())
implements(np.outer, np.linalg.outer)(lambda a, b: array(a).ravel()[:, None] * array(b).ravel())


@implements(np.linalg.cholesky)
def _cholesky(a: Value, *, upper: bool = False) -> Value:
    return linalg.cholesky(a.mT).mT if upper else linalg.cholesky(a)


@implements(np.linalg.norm)
def _norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    return linalg.norm(x, ord, axis, keepdims)


@implements(np.linalg.vector_norm)
def _vector_norm(
    x: Value, *, axis: int | None = None, keepdims: bool = False, ord: Any = 2
) -> Value:
    if axis is None:
        total = linalg.norm(x.ravel(), ord)
        return total[(None,) * x.ndim] if keepdims else total
    return linalg.norm(x, ord, operator.index(axis), keepdims)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Value, *, keepdims: bool = False, ord: Any = "fro") -> Value:
    return linalg.norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Value, n: int) -> Value:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"expected a square matrix, got {a.type}")
    if operator.index(n) < 0:
        return _matrix_power(linalg.inv(a), -n)
    if n < 2:
        return a if n else along(broadcast_to(np.eye(length(a, -1), dtype=a.dtype), sizes(a)), a)
    root = _matrix_power(a, n // 2)
    return root @ root @ a if n % 2 else root @ root


@implements(np.einsum)
def _einsum(equation: Any, *operands: Any, optimize: Any = False, dtype: Any = None) -> Value:
    if not isinstance(equation, str):
        raise NoImplementation("an equation given as lists")
    return einsum(equation, *(array(x, dtype) for x in operands))


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    x, y = array(a), array(b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    mine, theirs = normalize_axis_tuple(pair[0], x.ndim), normalize_axis_tuple(pair[1], y.ndim)
    left, right = string.ascii_lowercase[: x.ndim], list(string.ascii_uppercase[: y.ndim])
    for own, other in zip(mine, theirs, strict=True):
        if len({x.shape[own], y.shape[other]} - {None}) > 1:
            raise ValueError(f"expected equal sizes to sum over, got {x.shape} and {y.shape}")
        right[other] = left[own]
    kept = [label for label in (*left, *right) if (label in left) != (label in right)]
    return einsum(f"{left},{''.join(right)}->{''.join(kept)}", x, y)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Value:
    x, y = array(a), array(b)
    if not (x.ndim and y.ndim):
        return x * y
    return x @ y if y.ndim <= 2 else _tensordot(x, y, (-1, -2))


@implements(np.inner)
def _inner(a: Any, b: Any) -> Value:
    x, y = array(a), array(b)
    return _tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Value:
    left, right = (moveaxis(array(x), axis, -1) for x in (x1, x2))
    return (left.conj()[..., None, :] @ right[..., None])[..., 0, 0]


@implements(np.kron)
def _kron(a: Any, b: Any) -> Value:
    rank = max(array(a).ndim, array(b).ndim)
    x, y = (each[(None,) * (rank - each.ndim)] for each in (array(a), array(b)))
    product = x[(slice(None), None) * rank] * y[(None, slice(None)) * rank]
    return product.reshape([m * n for m, n in zip(sizes(x), sizes(y), strict=True)])


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Value:
    u, v = (moveaxis(array(x), axis, -1) for x in (a, b))
    if (u.shape[-1], v.shape[-1]) != (3, 3):
        raise ValueError(f"expected vectors of 3 elements, got shapes {u.shape} and {v.shape}")
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axis)


@implements(np.trace)
def _trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return a.diagonal(offset, axis1, axis2).sum(-1)


implements(np.linalg.multi_dot)(lambda arrays: functools.reduce(_dot, arrays))
implements(np.linalg.trace)(lambda x, *, offset=0: _trace(x, offset, -2, -1))
implements(np.matvec)(lambda x1, x2: _einsum("...ij,...j", x1, x2))
implements(np.vecmat)(lambda x1, x2: _einsum("...i,...ij", array(x1).conj(), x2))
