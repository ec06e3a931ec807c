"""A rule, traced once into a small graph of array nodes, and then run for many firings."""

from __future__ import annotations

import contextvars
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dataflow import ops
from dataflow.autodiff.backward import LazyProduct
from dataflow.autodiff.moves import SparseGradient
from dataflow.autodiff.records import Layout
from dataflow.errors import GraphError
from dataflow.graph.bodies import BodySet
from dataflow.graph.evaluator import Evaluator, EvaluatorStep, kernel_step
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import CONSTANT
from dataflow.graph.order import needed_nodes
from dataflow.graph.types import TokenType
from dataflow.ops.indexing import PLACE, numpy_key
from dataflow.ops.linear import MATMUL

_THIN = 32
"""A product no deeper than this is left for the pass to join with others."""


def fitted(gradient: Value, like: Value) -> Value:
    """Summed over the axes along which `like` was broadcast, and in its dtype."""
    extra = gradient.ndim - like.ndim
    pairs = zip(gradient.shape, (1,) * extra + like.shape, strict=True)
    if axes := tuple(axis for axis, (have, want) in enumerate(pairs) if have != want):
        gradient = gradient.sum(axes, keepdims=not extra)
    if gradient.shape != like.shape:
        gradient = gradient.reshape(like.shape)
    return gradient if gradient.dtype == like.dtype else ops.astype(gradient, like.dtype)


class GradientFormula:
    """What `build` makes of values of these layouts. An absent operand or result is None."""

    def __init__(
        self, layouts: Sequence[Layout | None], build: Callable[[list[Any]], Iterable[Any]]
    ) -> None:
        self.operands: list[Value | None] = []
        self.results: list[Value | None] = []

        def trace(present: list[Value]) -> list[Value]:
            given = iter(present)
            self.operands = [layout and next(given) for layout in layouts]
            self.results = list(build(self.operands))
            return [value for value in self.results if value is not None]

        bodies = BodySet([TokenType(*layout) for layout in layouts if layout is not None])
        # An empty context, since the caller may be in the middle of building a graph.
        body = contextvars.Context().run(bodies.trace, "gradient", trace)
        if captured := bodies.close()[1]:
            raise GraphError(f"it reads {captured[0].node}, which is not one of its arguments")
        self._nodes = body.nodes

    def part(self, results: Mapping[int, Value]) -> FormulaPart:
        needed = needed_nodes(self._nodes, results.values())
        return FormulaPart([node for node in self._nodes if node in needed], self.operands, results)


class FormulaPart:
    """The work for some results. It `reads` some operands, which a call gives in that order."""

    def __init__(
        self, nodes: Sequence[Node], operands: Sequence[Value | None], results: Mapping[int, Value]
    ) -> None:
        self.results = results
        self.nodes = [node for node in nodes if node.inputs]
        self.constants = {
            node.outputs[0]: node.attributes["token"] for node in nodes if node.operator is CONSTANT
        }
        used = {*results.values(), *(value for node in self.nodes for value in node.inputs)}
        self.reads = {n: v for n, v in enumerate(operands) if v is not None and v in used}
        for node in self.nodes:
            if node.operator.kernel is None or node.operator.binds_late:
                raise GraphError(f"it uses {node}, which is not array maths from `ops`")

    def evaluator(self, inputs: Sequence[Hashable], steps: Iterable[EvaluatorStep]) -> Evaluator:
        """It gives the results in their order, by a step for each of the nodes."""
        return Evaluator(inputs, steps, self.constants, self.results.values())

    def bare_steps(self) -> Iterator[EvaluatorStep]:
        read = Counter(value for node in self.nodes for value in node.inputs)
        given = Counter(self.results.values())
        for node in self.nodes:
            is_final = given[node.outputs[0]] and not read[node.outputs[0]]
            yield kernel_step(node, _sparse(node) if is_final else None)


def _sparse(node: Node) -> Callable[..., Any] | None:
    """In place of a kernel, what gives a result that the pass can add without filling it out."""
    return _piece if node.operator is PLACE else LazyProduct if _is_thin(node) else None


def _piece(part: Any, indices: Any = None, *, index: Any, shape: Any) -> SparseGradient:
    return SparseGradient((shape, part.dtype), numpy_key(index, indices), part)


def _is_thin(node: Node) -> bool:
    if node.operator is not MATMUL or any(value.ndim != 2 for value in node.inputs):
        return False
    (rows, depth), (_, columns) = (value.type.sizes for value in node.inputs)
    return depth <= _THIN and depth < min(rows, columns)
