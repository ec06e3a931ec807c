"""How a loop holds its constants."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping

import attrs
import numpy as np

from dataflow.kernels.ir.instructions import FLOAT32, Buffer, Tensor
from dataflow.kernels.ir.views import laid_out_like
from dataflow.kernels.passes.steps import Loop, Term

_ARITHMETIC = ("add", "subtract", "multiply", "multiply_add")


def number_of(view: Tensor) -> float:
    assert view.buffer.data is not None
    number: float = view.buffer.data[view.offset]
    return number


def with_dense_constants(loop: Loop) -> Loop:
    """Lay out afresh the constants that are scattered along the axis where most views are not."""
    if loop.fold or loop.gathers:
        return loop
    varying = [view for view in (loop.result, *loop.operands) if not view.is_constant]
    votes = Counter(view.strides.index(1) for view in varying if 1 in view.strides)
    dense = {}
    for view, (axis, _) in itertools.product(loop.operands, votes.most_common(1)):
        if view.is_constant and view.strides[axis] not in (0, 1):
            counts = (
                n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)
            )
            if (distinct := attrs.evolve(view, shape=tuple(counts))).known is None:
                continue
            like = next(each for each in varying if each.strides[axis] == 1)
            fresh = laid_out_like([like], distinct.shape, view.dtype)
            data = np.empty(fresh.size, view.dtype)
            fresh.view_of(data)[...] = distinct.known
            filled = attrs.evolve(fresh, buffer=Buffer(view.dtype, data.size, data))
            dense[view] = filled.broadcast_to(view.shape)
    return _replacing(loop, dense)


def with_tabled_numbers(loop: Loop) -> tuple[Loop, Buffer]:
    """Move plain factors and addends to a table, so that loops which differ in them share code."""
    numbers = dict.fromkeys(
        view
        for term in loop.terms.values()
        if term.function in _ARITHMETIC
        for view in term.operands
        if view.dtype == FLOAT32 and view.is_number
    )
    data = np.array(list(map(number_of, numbers)), FLOAT32)
    table = Buffer(FLOAT32, data.size, data)
    places = {
        view: Tensor(table, place, view.shape, (0,) * view.ndim)
        for place, view in enumerate(numbers)
    }
    return _replacing(loop, places), table


def _replacing(loop: Loop, views: Mapping[Tensor, Tensor]) -> Loop:
    if not views:
        return loop
    terms = {
        view: Term(term.function, tuple(views.get(each, each) for each in term.operands))
        for view, term in loop.terms.items()
    }
    return attrs.evolve(loop, terms=terms)
