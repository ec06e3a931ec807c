"""Linear systems, determinants, Cholesky factors and norms, over the last two axes.

As in NumPy, a matrix is factorised in float64 whatever its dtype. Machine code does so by Gaussian
elimination with partial pivoting, unrolled, in which rows are exchanged by selection and never by
a branch. So every lane of a call takes the same steps, and a singular matrix fails only its own.

LAPACK calls a matrix singular only if a pivot comes out as exactly 0, which for [[1, 2, 3],
[4, 5, 6], [7, 8, 9]] depends on the processor. Here a pivot also counts as 0 if it is within the
rounding error of the terms that were subtracted to make it, since no digit of the solution would
then be right. The test does not depend on the scale of rows or columns. The elimination is written
with NumPy's functions, so the NumPy back end runs the very same test on arrays.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.linalg import LinAlgError

from dataflow.errors import GraphError
from dataflow.graph.array_methods import plain
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.types import Array, TokenType
from dataflow.ops.checks import requiring
from dataflow.ops.decomposition import decomposed
from dataflow.ops.elementwise import identity, sqrt, where, zeros_like
from dataflow.ops.joining import concatenate, pad
from dataflow.ops.rules import Axes, Operand, axes_in, broadcast, common_size, sizes_agree
from dataflow.ops.shape import broadcast_to, squeeze

LARGEST_ORDER = 16
"""Of a matrix that machine code factorises. The code grows with it, and LAPACK catches up."""

_ROUNDING = 4 * float(np.finfo(np.float64).eps)
_SINGULAR = (
    "expected an invertible matrix, got a singular one; "
    "add a small multiple of the identity to it, or guard the node with flow.cond"
)
_INDEFINITE = (
    "expected a positive definite matrix, got one that is not; "
    "add a small multiple of the identity to it, or guard the node with flow.cond"
)


_REQUIRE = requiring("require_matrix", LinAlgError)


@attrs.define
class _Elimination:
    """An LU factorisation under way, of arrays or of values. Each list has an item for a step."""

    rows: list[Any] = attrs.Factory(list)
    """The pivot's row, from the pivot on: [..., 1, columns]."""
    in_place: list[Any] = attrs.Factory(list)
    """Whether that row was already on top: [..., 1, 1]."""
    is_zero: list[Any] = attrs.Factory(list)
    """Whether the pivot is lost in rounding: [..., 1, 1]."""

    @classmethod
    def of(cls, matrix: Any) -> _Elimination:
        """`matrix` has the right-hand sides, if any, as further columns."""
        self, order = cls(), matrix.shape[-2]
        subtracted = np.zeros((order, order))
        for left in range(order, 0, -1):
            best = np.argmax(abs(matrix[..., :1]), axis=-2, keepdims=True)
            chosen = best == np.arange(left)[:, None]
            row, others = _on_top(matrix, chosen)
            row_subtracted, others_subtracted = _on_top(subtracted, chosen)
            pivot = row[..., :1]
            self.rows.append(row)
            self.in_place.append(chosen[..., :1, :])
            self.is_zero.append(abs(pivot) <= row_subtracted[..., :1] * (order * _ROUNDING))
            terms = others[..., :1] / np.where(pivot == 0, 1, pivot) * row[..., 1:]
            matrix = others[..., 1:] - terms
            subtracted = np.minimum(
                others_subtracted[..., 1:] + abs(terms[..., : left - 1]), np.finfo(np.float64).max
            )
        return self

    @property
    def is_regular(self) -> Any:
        return ~functools.reduce(operator.or_, self.is_zero)

    @property
    def signed_pivots(self) -> Any:
        """[..., order]. Their product is the determinant."""
        pivots = np.concatenate([row[..., 0, :1] for row in self.rows], -1)
        return np.where(np.concatenate(self.in_place, -1)[..., 0, :], pivots, -pivots)

    def solution(self) -> Any:
        """Back substitution."""
        solved = self.rows[-1][..., 1:] / self.rows[-1][..., :1]
        for count, row in enumerate(reversed(self.rows[:-1]), start=1):
            known = (row[..., 1 : count + 1].mT * solved).sum(-2, keepdims=True)
            solved = np.concatenate([(row[..., count + 1 :] - known) / row[..., :1], solved], -2)
        return solved


def _on_top(matrix: Any, chosen: Any) -> tuple[Any, Any]:
    """The chosen row, and the others once it has changed places with the first."""
    if matrix.shape[-2] == 1:
        return matrix, matrix[..., 1:, :]
    row = np.where(chosen, matrix, 0).sum(-2, keepdims=True)
    return row, np.where(chosen[..., 1:, :], matrix[..., :1, :], matrix[..., 1:, :])


def _result_dtype(*operands: TokenType | Value) -> np.dtype[Any]:
    dtypes = [x.dtype if x.dtype.kind in "fc" else np.dtype(np.float64) for x in operands]
    if any(dtype.char not in "fdFD" for dtype in dtypes):
        raise GraphError(f"expected float32 or float64, got {dtypes[0]}; convert with .astype")
    return np.result_type(*dtypes)


def _infer_square(a: TokenType) -> TokenType:
    if len(a.dims) < 2 or not sizes_agree(*a.dims[-2:]):
        raise GraphError(
            f"expected a square matrix in the last two axes, got {a}; "
            "for one number, divide by it or write x.reshape(1, 1)"
        )
    order = common_size(*a.dims[-2:])
    return TokenType((*a.dims[:-2], order, order), _result_dtype(a))


def _infer_solve(a: TokenType, b: TokenType) -> TokenType:
    *batch, order, _ = _infer_square(a).dims
    if not b.dims or not sizes_agree(order, rows := b.dims[-2:][0]):
        raise GraphError(
            f"expected a vector or a matrix of {order} rows beside {a}, got {b}; "
            "transpose it, or write b[..., None] for a stack of vectors"
        )
    columns = b.dims[-1:] if len(b.dims) > 1 else ()
    shape = (*broadcast(tuple(batch), b.dims[:-2]), common_size(order, rows), *columns)
    return TokenType(shape, _result_dtype(a, b))


def _infer_determinant(a: TokenType, part: int = 0) -> TokenType:
    square = _infer_square(a)
    return TokenType(square.dims[:-2], np.finfo(square.dtype).dtype if part else square.dtype)


def _is_small(node: Node) -> bool:
    is_fixed = all(value.type.is_fixed and value.size for value in node.inputs)
    return is_fixed and node.inputs[0].type.sizes[-1] <= LARGEST_ORDER


def _fixed(x: Value) -> Value:
    """In float64."""
    if not (x.type.is_fixed and x.size):
        raise GraphError(f"expected a fixed shape with no size 0, got {x.type}; declare one")
    return x.astype(np.float64)


def _refusing_singular(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def checked(a: Any, *others: Any) -> Any:
        a = np.asarray(a)
        if a.ndim >= 2 and 0 < a.shape[-1] == a.shape[-2]:
            is_tested = a.shape[-1] <= LARGEST_ORDER and a.dtype.kind != "c"
            if is_tested and not _Elimination.of(a.astype(np.float64)).is_regular.all():
                raise LinAlgError(_SINGULAR)
            return _explained(kernel, _SINGULAR, a, *others)
        return kernel(a, *others)

    return checked


def _explained(kernel: Callable[..., Any], message: str, a: Array, *others: Any) -> Any:
    try:
        return kernel(a, *others)
    except LinAlgError:
        if np.ndim(a) < 2 or np.shape(a)[-1] != np.shape(a)[-2]:
            raise
        raise LinAlgError(message) from None


def _solve(a: Value, b: Value) -> Value:
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    sides = _fixed(a), _fixed(b)
    batch = np.broadcast_shapes(*(x.type.sizes[:-2] for x in sides))
    steps = _Elimination.of(
        concatenate([broadcast_to(x, (*batch, *x.type.sizes[-2:])) for x in sides], -1)
    )
    solved = _REQUIRE(steps.solution(), steps.is_regular, message=_SINGULAR)
    return solved.astype(_result_dtype(a, b))


def _inv(a: Value) -> Value:
    return _solve(a, as_value(np.eye(_fixed(a).type.sizes[-1], dtype=_result_dtype(a))))


def _det(a: Value) -> Value:
    pivots: Value = _Elimination.of(_fixed(a)).signed_pivots
    return (pivots.prod(-1) + 0).astype(_result_dtype(a))  # the sum turns -0.0 into 0.0


def _slogdet(a: Value, *, part: int) -> Value:
    pivots = _Elimination.of(_fixed(a)).signed_pivots.astype(_result_dtype(a))
    result: Value = np.log(abs(pivots)).sum(-1) if part else np.sign(pivots).prod(-1) + 0
    return result


def _cholesky(a: Value) -> Value:
    """Column by column. Nothing above the diagonal reaches the result."""
    rest, columns, failures = _fixed(a), [], []
    for done in range(a.type.sizes[-1]):
        failures.append(rest[..., :1, :1] <= 0)
        root = sqrt(rest[..., :1, :1])
        below = rest[..., 1:, :1] / root
        widths = [(0, 0)] * (a.ndim - 2) + [(done, 0), (0, 0)]
        columns.append(pad(concatenate([root, below], -2), widths))
        rest = rest[..., 1:, 1:] - below * below.mT
    passed = ~functools.reduce(operator.or_, failures)
    return _REQUIRE(concatenate(columns, -1), passed, message=_INDEFINITE).astype(_result_dtype(a))


def _solve_gradient(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    if b.ndim == 1:
        for_a, for_b = _solve_gradient(g[..., None], y[..., None], a, b[:, None])
        return for_a, for_b[..., 0]
    for_b = solve(a.mT, g)
    return -(for_b @ y.mT), for_b


def _cholesky_gradient(g: Value, y: Value, a: Value) -> tuple[Value]:
    """Murray's formula, folded onto the lower triangle, which is all that is read."""
    order = y.type.sizes[-1]
    lower = (np.tri(order) - np.eye(order) / 2).astype(y.dtype)
    whole = solve(y.mT, solve(y.mT, (y.mT @ g) * lower).mT)
    return ((whole + whole.mT) * lower,)


def _factorising(name: str, inputs: tuple[str, ...], infer: Any, **rules: Any) -> Operator:
    return decomposed(name, inputs, infer, is_small=_is_small, **rules)


SOLVE = _factorising(
    "solve",
    ("a", "b"),
    _infer_solve,
    kernel=_refusing_singular(np.linalg.solve),
    decomposition=_solve,
    gradient=_solve_gradient,
)
INV = _factorising(
    "inv",
    ("a",),
    _infer_square,
    kernel=_refusing_singular(np.linalg.inv),
    decomposition=_inv,
    gradient=lambda g, y, a: (-(y.mT @ g @ y.mT),),
)
CHOLESKY = _factorising(
    "cholesky",
    ("a",),
    _infer_square,
    kernel=lambda a: _explained(np.linalg.cholesky, _INDEFINITE, a),
    decomposition=_cholesky,
    gradient=_cholesky_gradient,
)
DET = _factorising(
    "det",
    ("a",),
    _infer_determinant,
    kernel=np.linalg.det,
    decomposition=_det,
    gradient=lambda g, y, a: ((g * y)[..., None, None] * inv(a).mT,),
)
SLOGDET = _factorising(
    "slogdet",
    ("a",),
    _infer_determinant,
    kernel=lambda a, part: np.linalg.slogdet(a)[part],
    decomposition=_slogdet,
    gradient=lambda g, y, a, part: (g[..., None, None] * inv(a).mT if part else None,),
)
"""Part 0 is the determinant's sign, and part 1 the logarithm of its size."""


def solve(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    """`x` such that `a @ x == b`. A singular matrix fails the stream."""
    return SOLVE(a, b, name=name)


def inv(a: Operand, *, name: str | None = None) -> Value:
    """The inverse of each matrix. A singular one fails the stream."""
    return INV(a, name=name)


def cholesky(a: Operand, *, name: str | None = None) -> Value:
    """The lower triangular `l` with `l @ l.T == a`. It fails unless `a` is positive definite."""
    return CHOLESKY(a, name=name)


def norm(
    x: Operand,
    ord: float | str | None = None,
    axis: Axes | None = None,
    keepdims: bool = False,
    *,
    name: str | None = None,
) -> Value:
    """`numpy.linalg.norm`, except for the norms of a matrix that need its singular values."""
    x, ord = as_value(x), plain(ord)
    try:
        axes = axes_in(x.ndim, plain(axis))
        size = abs(x if x.dtype.kind in "fc" else x.astype(np.float64))
        if ord is None and (axis is None or len(axes) <= 2):
            result = _vector_norm(size, 2, axes)
        elif len(axes) == 1 and isinstance(ord, int | float):
            result = _vector_norm(size, ord, axes)
        elif len(axes) == 2 and ord in ("fro", "f", 1, -1, math.inf, -math.inf):
            result = _matrix_norm(size, ord, *axes)
        else:
            raise GraphError(
                f"expected a number as ord= for one axis, or 'fro', 1, -1, inf or -inf for two, "
                f"got {ord!r} for {len(axes)}; compute other norms in a @df.operator function"
            )
    except GraphError as error:
        raise GraphError(f"norm ({user_line()}): {error}") from None
    return identity(result, name=name) if keepdims else squeeze(result, axes, name=name)


def _vector_norm(size: Value, ord: float, axes: tuple[int, ...]) -> Value:
    if ord == math.inf:
        return size.max(axes, keepdims=True)
    if ord == -math.inf:
        return size.min(axes, keepdims=True)
    if ord == 0:
        return where(size == 0, zeros_like(size), 1).sum(axes, keepdims=True)
    if ord == 1:
        return size.sum(axes, keepdims=True)
    if ord == 2:
        return sqrt((size * size).sum(axes, keepdims=True))
    return (size**ord).sum(axes, keepdims=True) ** (1 / ord)


def _matrix_norm(size: Value, ord: Any, rows: int, columns: int) -> Value:
    if isinstance(ord, str):
        return _vector_norm(size, 2, (rows, columns))
    summed, compared = (rows, columns) if abs(ord) == 1 else (columns, rows)
    return _vector_norm(size.sum(summed, keepdims=True), ord * math.inf, (compared,))
