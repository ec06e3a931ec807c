"""A gradient of zero stays zero, whatever it is multiplied by.

`where(z > 20, z, log1p(exp(z)))` sends zeros back to the side that it did not choose. If `exp`
overflowed there, its rule makes 0 * inf of them, and that NaN spoils every sum that it enters. The
same goes for what `maximum`, `clip` or an index leaves out. Checking each product would slow every
pass, so a pass that ends in NaN is run again, *guarded*: with the products here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.autodiff.moves import Mover
from dataflow.graph.node import Node
from dataflow.graph.types import Array

_GUARDED: dict[tuple[str, int], np.ufunc] = {
    ("multiply", 0): np.logical_and,
    ("multiply", 1): np.logical_and,
    ("divide", 0): np.logical_and,
    ("matmul", 0): np.matmul,
    ("matmul", 1): np.matmul,
}
"""By operator and the gradient's place: from masks of the operands, the results where they meet."""


def has_nan(tokens: Sequence[Array]) -> bool:
    if len(tokens) > 1 and tokens[0].size < 1024:  # a call costs more than a copy
        tokens = [np.concatenate(tokens, axis=None)]
    return any(np.isnan(token).any() for token in tokens)


def evaluate_guarded(
    node: Node, operands: list[Any], place: int, mover: Mover
) -> tuple[Array, ...]:
    """A node's results, without the terms in which the gradient at input `place` is zero.

    Rules are linear in the gradient, so only a product or a quotient can make NaN of a zero. If the
    other operand's bad elements met nothing but zeros, it is replaced in `operands` by a harmless
    one, and an outer tape then records that.
    """
    name, results = node.operator.name, node.operator.evaluate(operands, node.attributes)
    if (name, place) not in _GUARDED or not np.isnan(results[0]).any():
        return results
    gradient, other, order = operands[place], operands[1 - place], -1 if place else 1
    is_bad = (other == 0) | np.isnan(other) if name == "divide" else ~np.isfinite(other)
    harmless = np.where(is_bad, np.ones_like(other), other)
    (mended,) = node.operator.evaluate([gradient, harmless][::order], node.attributes)
    is_spoilt = _GUARDED[name, place](*[gradient != 0, is_bad][::order])
    if is_spoilt.any():
        return (np.where(is_spoilt, results[0], mended),)
    operands[1 - place] = mover.same(harmless, other)
    return (mended,)
