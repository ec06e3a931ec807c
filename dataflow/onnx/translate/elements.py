"""Shape arithmetic, folded: the elements of small tensors, as sizes.

An exporter spells `x.view(batch, length, -1, 64)` as Shape, Gather, Unsqueeze and Concat nodes.
They are translated like any others, and beside each result goes an array of objects. Each is a
number, a `Size`, or None where only the tokens can tell. A translator that wants a shape reads
those, and so nothing reads the nodes, and `compile` drops them.

Sizes are far below 2^24, so a float32 holds one exactly, and rounds a quotient by a whole number to
the right side of every other whole number.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of, symbolic_of
from dataflow.graph.types import Array
from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.sizes import Dim, Size, Varies
from dataflow.ops.varying import stated_sizes

_LONGEST_SHAPE = 64
_FARTHEST = 24
"""Nodes back from a value. Each node's integers are looked at as it is translated."""

_PICKING = frozenset(("getitem", "take", "along"))
_REARRANGING = frozenset(
    (
        *("concatenate", "stack", "split", "reshape", "squeeze", "expand_dims"),
        *("transpose", "flip", "broadcast_to", "identity"),
    )
)


@attrs.frozen
class _Ratio:
    """A float that is a size over a positive number, on its way to being rounded."""

    size: Size
    divisor: int


def elements_of(value: Value, depth: int = _FARTHEST) -> Array | None:
    """None unless the value is small, and of a dtype that holds sizes."""
    kind, is_small = value.dtype.kind, value.type.is_fixed and (value.size or 0) <= _LONGEST_SHAPE
    if not is_small or not (kind == "b" or (kind in "if" and value.dtype.itemsize >= 4)):
        return None
    if value.known is not None:
        return _each(_whole, value.known.astype(object))
    symbolic = symbolic_of(value)
    if symbolic.elements is None:
        found = _derived(value, lambda inner: elements_of(inner, depth - 1)) if depth else None
        symbolic.elements = np.full(value.type.sizes, None) if found is None else found
    return symbolic.elements


def sizes_in(value: Value) -> list[Dim | None] | None:
    """The elements in order, with None for each that is no size."""
    if (elements := elements_of(value)) is None:
        return None
    return [each if _is_dim(each) else None for each in elements.flat]


def _whole(number: Any) -> Any:
    """Bools and whole floats as ints."""
    return int(number) if float(number).is_integer() else number


def _is_dim(element: Any) -> bool:
    return type(element) in (int, Size)


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    result = np.empty(np.broadcast_shapes(*(array.shape for array in arrays)), object)
    for place, elements in enumerate(np.broadcast(*arrays)):
        result.flat[place] = function(*elements)
    return result


def _derived(value: Value, look: Callable[[Value], Array | None]) -> Array | None:
    node, name = value.node, value.node.operator.name
    if name in ("shape", "size") and node.inputs[0].type.shape is not None:
        dims = dims_of(node.inputs[0])
        return np.array(dims if name == "shape" else sizes.product(dims), object)
    if name == "sizes":
        return np.array(stated_sizes(value), object)
    if name in _PICKING:
        others = [] if name == "along" else [each.known for each in node.inputs[1:]]
        operands = [look(node.inputs[0]), *others]
    elif name in _REARRANGING or name in _ELEMENTWISE or name in _REDUCTIONS or name == "astype":
        operands = list(map(look, node.inputs))
    else:
        return None
    given = [each for each in operands if each is not None]
    if len(given) < len(operands) or not node.operator.has_plain_rule:
        return None
    if value.dtype.kind == "b" and name in ("add", "sum"):  # which are "or" for bools
        return None
    if name in _REDUCTIONS:
        fold = functools.partial(functools.reduce, _total(_REDUCTIONS[name]))
        is_whole = value.size == 1 and given[0].size
        return np.full(value.type.sizes, fold(given[0].flat), object) if is_whole else None
    if name == "astype":
        if np.can_cast(node.inputs[0].dtype, value.dtype) and value.dtype.kind != "f":
            return given[0]
        return _each(_total(_CASTS[value.dtype.kind]), *given)
    if name in _ELEMENTWISE:
        return _each(_total(_ELEMENTWISE[name]), *given)
    assert node.operator.kernel is not None
    result = np.empty(value.type.sizes, object)
    result[...] = node.operator.kernel(*given, **node.attributes)
    return result


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*elements: Any) -> Any:
        try:
            return function(*elements)
        except Varies:
            return None

    return guarded


def _on_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    def strict(*elements: Any) -> Any:
        result = function(*elements) if all(map(_is_dim, elements)) else None
        if isinstance(result, int):  # NumPy wraps what int32 may not hold
            return int(result) if abs(result) < 2**24 or result in elements else None
        return result

    return strict


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a) else None


def _unequal(a: Dim, b: Dim) -> bool | None:
    return None if (same := _equal(a, b)) is None else not same


def _both(a: Any, b: Any) -> int | None:
    return 0 if 0 in (a, b) else 1 if a == b == 1 else None


def _either(a: Any, b: Any) -> int | None:
    return 0 if a == b == 0 else 1 if 1 in (a, b) else None


def _where(condition: Any, a: Any, b: Any) -> Any:
    return a if condition == 1 or a == b else b if condition == 0 else None


def _divide(a: Any, b: Any) -> Any:
    if not (isinstance(a, Size) and type(b) is int and b > 0):
        return a // b if type(a) is type(b) is int and b and not a % b else None
    quotient, rest = sizes.divided(a, b)
    return quotient if rest == 0 else _Ratio(a, b)


def _multiply(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(a, float) else (a, b)
    if _is_dim(a) and isinstance(b, float) and math.isfinite(b):
        above, below = b.as_integer_ratio()
        return _divide(a * above, below) if abs(above) <= 16 else None
    return _on_sizes(operator.mul)(a, b)


def _floor(x: Any) -> Any:
    return x.size // x.divisor if isinstance(x, _Ratio) else x if _is_dim(x) else None


def _ceil(x: Any) -> Any:
    return (x.size + x.divisor - 1) // x.divisor if isinstance(x, _Ratio) else _floor(x)


def _trunc(x: Any) -> Any:
    return _truncated(x.size, x.divisor) if isinstance(x, _Ratio) else _floor(x)


def _truncated(size: Dim, divisor: Dim) -> Dim:
    """The quotient by a divisor that is not negative, rounded towards zero."""
    return sizes.maximum(size, 0) // divisor - sizes.maximum(-size, 0) // divisor


def _by_natural(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Any]:
    return _on_sizes(lambda a, b: function(a, b) if b != 0 and sizes.at_most(0, b) else None)


_CASTS: dict[str, Callable[..., Any]] = {
    "b": _on_sizes(lambda x: _unequal(x, 0)),
    "i": lambda x: _trunc(x) if not isinstance(x, int) or abs(x) < 2**31 else None,
    "f": lambda x: x if isinstance(x, Size) or (type(x) is int and abs(x) < 2**24) else None,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _on_sizes(operator.add),
    "prod": _on_sizes(operator.mul),
    "max": _on_sizes(sizes.maximum),
    "min": _on_sizes(sizes.minimum),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": _on_sizes(operator.add),
    "subtract": _on_sizes(operator.sub),
    "negative": _on_sizes(operator.neg),
    "absolute": _on_sizes(abs),
    "maximum": _on_sizes(sizes.maximum),
    "minimum": _on_sizes(sizes.minimum),
    "clip": _on_sizes(lambda x, low, high: sizes.minimum(sizes.maximum(x, low), high)),
    "floor_divide": _by_natural(operator.floordiv),
    "remainder": _by_natural(operator.mod),
    "fmod": _by_natural(lambda a, b: a - b * _truncated(a, b)),
    "equal": _on_sizes(_equal),
    "not_equal": _on_sizes(_unequal),
    "less": _on_sizes(operator.lt),
    "less_equal": _on_sizes(operator.le),
    "greater": _on_sizes(operator.gt),
    "greater_equal": _on_sizes(operator.ge),
    "logical_not": lambda x: 1 - x if x in (0, 1) else None,
    "logical_and": _both,
    "logical_or": _either,
    "multiply": _multiply,
    "divide": _divide,
    "floor": _floor,
    "ceil": _ceil,
    "trunc": _trunc,
    "where": _where,
}
