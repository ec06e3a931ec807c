"""If and Scan. What constants decide is resolved here, and the rest when it runs.

A body is translated for the types at hand, though it may be meant for others: Silero's branch for
8 kHz does not fit a frame of 16 kHz. Such a body becomes a node that fails if it ever runs.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from dataflow import flow, ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.gradient import flat
from dataflow.graph.node import Value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.onnx.limits import Unsupported
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Operand,
    Stated,
    Subgraph,
    Tensors,
    moved,
    translates,
    unsupported,
)


def _fail(condition: Any, *, reason: str, type: TokenType) -> NoReturn:
    raise ValueError(f"the model has chosen a body that does not fit its inputs: {reason}")


FAILURE = register(
    Stated(
        "onnx_failure",
        ("condition",),
        lambda condition, reason, type: type,
        kernel=_fail,
        gradient=flat,
    )
)
"""A result of a body that cannot run. It reads the condition, so that it is never folded."""


def failures(condition: Value, misfit: GraphError, like: Sequence[Value]) -> tuple[Value, ...]:
    reason = re.sub(r"node '[^']*' \(.*?\): ", "", str(misfit))  # one that was never added
    return tuple(FAILURE(condition, reason=reason, type=value.type) for value in like)


def tensors_only(operands: Sequence[Operand]) -> tuple[Value, ...]:
    if any(isinstance(each, Tensors) for each in operands):
        raise unsupported("a sequence whose length depends on the tokens")
    return tuple(each for each in operands if isinstance(each, Value))


@translates("If")
def _if(node: OnnxNode, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    if (decided := fold(condition)) is not None:
        return then_branch() if decided.item() else else_branch()
    made: list[tuple[Value, ...]] = []

    def fitting(branch: Subgraph) -> tuple[Value, ...]:
        """The second branch takes its types from the first, if it does not fit."""
        try:
            made.append(tensors_only(branch()))
        except GraphError as misfit:
            if isinstance(misfit, Unsupported) or not made:
                raise
            return failures(condition, misfit, made[0])
        return made[-1]

    try:
        return flow.cond(
            condition,
            lambda: fitting(then_branch),
            lambda: fitting(else_branch),
            varying_shapes=True,
        )
    except GraphError as error:
        if isinstance(error, Unsupported) or made:
            raise
        misfit = error
    return flow.cond(
        ops.logical_not(condition),
        lambda: fitting(else_branch),
        lambda: failures(condition, misfit, made[0]),
    )


@translates("Scan")
def _scan(
    node: OnnxNode,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Sequence[Value]:
    def step(state: tuple[Value, ...], rows: tuple[Value, ...]) -> Any:
        results = tensors_only(body(*state, *rows))
        return results[: len(state)], results[len(state) :]

    layouts: Any = functools.partial(itertools.zip_longest, fillvalue=0)
    carried = len(operands) - num_scan_inputs
    inputs = layouts(operands[carried:], scan_input_axes, scan_input_directions)
    xs = tuple(_directed(moved(x, axis, 0), backwards) for x, axis, backwards in inputs)
    last, ys = flow.scan(step, operands[:carried], xs, varying_shapes=True)
    outputs = layouts(ys, scan_output_axes, scan_output_directions)
    return [*last, *(moved(_directed(y, backwards), 0, axis) for y, axis, backwards in outputs)]


def _directed(x: Value, backwards: int) -> Value:
    return x[::-1] if backwards else x
