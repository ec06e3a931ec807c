"""Operators that join arrays, cut them apart, or extend their edges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.array_methods import plain
from dataflow.graph.conversion import converted
from dataflow.graph.names import user_line
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import Shape, TokenType
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.kernels.ir.sizes import Dim, is_fixed, maximum, minimum
from dataflow.ops.formulas import REMAINDER
from dataflow.ops.indexing import placed_along
from dataflow.ops.rules import (
    Operand,
    axis_in,
    common_size,
    cut_length,
    is_integer,
    listed,
    promoted,
    resized,
    sizes_agree,
    sizes_in,
)
from dataflow.ops.shape import reshape
from dataflow.ops.varying import varying

PAD_MODES = ("constant", "reflect", "edge", "wrap")


def _shared_shape(parts: Sequence[TokenType], but: int | None = None) -> Shape:
    """The shape that all parts have, on all axes `but` one."""
    shapes = [part.dims for part in parts]
    columns = list(zip(*shapes, strict=False))
    if len(set(map(len, shapes))) > 1 or not all(
        sizes_agree(*sizes) for axis, sizes in enumerate(columns) if axis != but
    ):
        exception = "" if but is None else f" except on axis {but}"
        raise GraphError(
            f"expected shapes that are equal{exception}, got {listed(shapes)}; "
            "reshape, slice or pad them to agree"
        )
    return tuple(common_size(*sizes) for sizes in columns)


def _infer_concatenate(*parts: TokenType, axis: Any) -> TokenType:
    axis = axis_in(len(parts[0].dims), axis)
    shape = _shared_shape(parts, but=axis)
    sizes = [part.dims[axis] for part in parts]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    return TokenType(resized(shape, axis, total), np.result_type(*(p.dtype for p in parts)))


def _infer_stack(*parts: TokenType, axis: Any) -> TokenType:
    shape = list(_shared_shape(parts))
    shape.insert(axis_in(len(shape) + 1, axis), len(parts))
    return TokenType(tuple(shape), np.result_type(*(part.dtype for part in parts)))


def _lower_concatenate(builder: Builder, *parts: Tensor, axis: int) -> Tensor:
    return builder.concatenate(promoted(builder, *parts), axis)


def _lower_stack(builder: Builder, *parts: Tensor, axis: int) -> Tensor:
    return _lower_concatenate(builder, *(part[None].moveaxis(0, axis) for part in parts), axis=axis)


def _concatenate_gradient(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    ends = np.cumsum([part.type.sizes[axis] for part in parts]).tolist()
    before = (slice(None),) * (axis % g.ndim)
    return [g[(*before, span)] for span in map(slice, [0, *ends], ends)]


def _stack_gradient(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    return [g[(*[slice(None)] * (axis % g.ndim), number)] for number in range(len(parts))]


CONCATENATE = register(
    Operator(
        "concatenate",
        ("*values",),
        _infer_concatenate,
        kernel=lambda *parts, axis: np.concatenate(parts, axis),
        lower=_lower_concatenate,
        gradient=_concatenate_gradient,
    )
)
STACK = register(
    Operator(
        "stack",
        ("*values",),
        _infer_stack,
        kernel=lambda *parts, axis: np.stack(parts, axis),
        lower=_lower_stack,
        gradient=_stack_gradient,
    )
)


def concatenate(
    values: Sequence[Operand], axis: int | None = 0, *, name: str | None = None
) -> Value:
    """Join one token of each value along an existing axis. With None, flatten them first."""
    parts = _parts("concatenate", values)
    if axis is None:
        return CONCATENATE(*(reshape(part, -1) for part in parts), name=name, axis=0)
    return CONCATENATE(*parts, name=name, axis=plain(axis))


def stack(values: Sequence[Operand], axis: int = 0, *, name: str | None = None) -> Value:
    """Join one token of each value along a new axis. `flow.stack` joins successive tokens."""
    return STACK(*_parts("stack", values), name=name, axis=plain(axis))


def _parts(function: str, values: Any) -> Sequence[Operand]:
    if not isinstance(values, Sequence) or not values:
        raise GraphError(
            f"ops.{function} ({user_line()}): expected a list of one or more values, got "
            f"{values!r}; write ops.{function}([a, b]), or join successive tokens with flow.stack"
        )
    return values


def piece(size: Dim, cuts: int | tuple[int, ...], part: int) -> slice:
    if isinstance(cuts, int):
        return slice(part * size // cuts, (part + 1) * size // cuts)
    return slice(*(0, *cuts, size)[part : part + 2])


def _infer_split(x: TokenType, *, cuts: Any, axis: Any, part: int) -> TokenType:
    axis = axis_in(len(x.dims), axis)
    size = x.dims[axis]
    if size is None:
        return x
    if is_integer(cuts) and not is_integer(size):
        return TokenType(resized(x.dims, axis, size // cuts), x.dtype)
    if is_integer(cuts) and size % cuts:
        raise GraphError(
            f"expected a multiple of {cuts} on axis {axis}, got {x}; "
            "for unequal parts, list the places to cut"
        )
    return TokenType(resized(x.dims, axis, cut_length(size, piece(size, cuts, part))), x.dtype)


def _lower_split(builder: Builder, x: Tensor, *, cuts: Any, axis: int, part: int) -> Tensor:
    size = x.shape[axis]
    if not is_integer(cuts):
        return x.along(axis, piece(size, cuts, part))
    builder.expect(size % cuts, 0, f"an axis of size {{}} has no {cuts} equal parts", size)
    return x.part(axis, part * (size // cuts), size // cuts)


def _split_gradient(g: Value, y: Value, x: Value, *, cuts: Any, axis: int, part: int) -> Any:
    return (placed_along(g, axis, piece(x.type.sizes[axis], cuts, part), x.shape),)


SPLIT = register(
    Operator(
        "split",
        ("x",),
        _infer_split,
        kernel=lambda x, cuts, axis, part: np.split(np.asarray(x), cuts, axis)[part],
        lower=_lower_split,
        gradient=_split_gradient,
    )
)
"""One part of a split. With a node for each, the operator's ports do not depend on its use."""


def split(
    x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0, *, name: str | None = None
) -> tuple[Value, ...]:
    """Cut into so many equal parts, or at the given places. Part i is named `{name}_{i}`."""
    whole, cuts = as_value(x), plain(indices_or_sections)
    if isinstance(cuts, tuple) and all(map(is_integer, cuts)):
        count = len(cuts) + 1
    elif is_integer(cuts) and cuts > 0:
        count = cuts
    else:
        raise GraphError(
            f"ops.split ({user_line()}): expected a number of parts from 1 up, or a list of "
            f"places to cut, got {cuts!r}; write it like 4 or [16, 48]"
        )
    return tuple(
        SPLIT(whole, name=name and f"{name}_{part}", cuts=cuts, axis=plain(axis), part=part)
        for part in range(count)
    )


def pad_widths(rank: int, pad_width: Any) -> list[list[Any]]:
    """How many elements go before and after each axis."""
    for row in pad_width if isinstance(pad_width, tuple) else (pad_width,):
        sizes_in("pad_width", row, least=0)
    try:
        widths: list[list[Any]] = np.broadcast_to(pad_width, (rank, 2)).tolist()
    except ValueError:
        raise GraphError(
            f"expected (before, after) for each of {rank} axes, got {pad_width}; "
            "write (0, 0) for an axis that stays as it is"
        ) from None
    return widths


def _infer_pad(x: TokenType, *, pad_width: Any, mode: Any, fill: Any) -> TokenType:
    if mode not in PAD_MODES:
        raise GraphError(f"expected a known mode, got {mode!r}; choose from {listed(PAD_MODES)}")
    _check_fill(fill, x.dtype)
    pairs = list(zip(x.dims, map(sum, pad_widths(len(x.dims), pad_width)), strict=True))
    if mode != "constant" and any(
        size == 0 and is_integer(extra) and extra for size, extra in pairs
    ):
        raise GraphError(f"expected elements to repeat, got {x}; use mode='constant'")
    return TokenType(tuple(None if n is None else n + extra for n, extra in pairs), x.dtype)


def _check_fill(fill: Any, dtype: np.dtype[Any]) -> None:
    try:
        fits = isinstance(fill, int | float | complex) and converted(fill, dtype).ndim == 0
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise GraphError(
            f"expected one number that fits {dtype} for constant_values, got {fill!r}; "
            "for other edges, use ops.concatenate"
        )


def _pad(x: Any, *, pad_width: Any, mode: Any, fill: Any) -> Any:
    if np.ndim(x) == 0:
        return x
    options = {"constant_values": fill} if mode == "constant" else {}
    return np.pad(x, pad_width, mode, **options)


def _lower_pad(builder: Builder, x: Tensor, *, pad_width: Any, mode: Any, fill: Any) -> Tensor:
    widths = [(before, after) for before, after in pad_widths(x.ndim, pad_width)]
    if mode == "constant":
        return builder.pad(x, widths, fill)
    for axis, width in enumerate(widths):
        if any(width) and is_fixed(x.shape[axis], *width):
            x = builder.take(x, np.pad(np.arange(int(x.shape[axis])), width, mode), axis)
        elif any(width):
            size, (before, after) = x.shape[axis], width
            message = f"axis {axis} is empty, so mode {mode!r} has nothing to repeat"
            builder.expect(minimum(before + after, 1), size, message)
            edges = [
                builder.take(x, _edge_sources(builder, start, count, size, mode), axis)
                for start, count in ((-before, before), (size, after))
            ]
            x = builder.concatenate([edges[0], x, edges[1]], axis)
    return x


def _edge_sources(builder: Builder, start: Dim, count: Dim, size: Dim, mode: str) -> Tensor:
    """For each place from `start` on, which lies outside the axis, the one that it repeats."""
    builder.expect(0, count, "expected pad widths from 0 up, got {}", count)
    places = builder.map("add", builder.arange(count), start)
    if mode == "edge":
        return builder.map("minimum", builder.map("maximum", places, 0), size - 1)
    period = size if mode == "wrap" else maximum(2 * size - 2, 1)
    turned = REMAINDER.write(builder, places, builder.sizes(period))
    if mode == "wrap":
        return turned
    return builder.map("minimum", turned, builder.map("subtract", period, turned))


def _pad_gradient(g: Value, y: Value, x: Value, *, pad_width: Any, mode: Any, fill: Any) -> Any:
    edges = list(zip(x.type.sizes, pad_widths(x.ndim, pad_width), strict=True))
    if mode == "constant":
        return (g[tuple(slice(before, before + size) for size, (before, _) in edges)],)
    for axis, (size, (before, after)) in enumerate(edges):
        if before or after:
            sources = np.pad(np.arange(size), (before, after), mode)
            g = placed_along(g, axis, sources, resized(g.shape, axis, size))
    return (g,)


PAD = register(
    Operator("pad", ("x",), _infer_pad, kernel=_pad, lower=_lower_pad, gradient=_pad_gradient)
)
VARYING_PAD = varying(PAD)


def pad(
    x: Operand,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    constant_values: complex = 0,
    *,
    name: str | None = None,
) -> Value:
    """Extend each axis by `(before, after)` elements: "constant", "reflect", "edge" or "wrap"."""
    return PAD(x, name=name, pad_width=plain(pad_width), mode=mode, fill=plain(constant_values))
