"""`export_onnx`: one step of a graph of array nodes as a plain model, with its state as ports."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import helper

from dataflow.errors import GraphError
from dataflow.flow.memory import CURRENT, FED, INITIAL, MEMORIZE, PREVIOUS
from dataflow.graph.bodies import live_nodes
from dataflow.graph.folding import fold
from dataflow.graph.graph import INPUT, PARAMETER, Graph
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import CONSTANT
from dataflow.graph.types import Array, TokenType
from dataflow.onnx.export.builder import LAST, OPSET, GraphBuilder, Wire
from dataflow.onnx.export.quantised import finish_blocks
from dataflow.onnx.export.rules import RULES
from dataflow.onnx.model import type_proto
from dataflow.onnx.naming import PRODUCER, STATE_IN, STATE_OUT
from dataflow.onnx.storing import store, writing
from dataflow.ops.decomposition import DECOMPOSITIONS, decomposition_of
from dataflow.ops.philox import UNIFORM
from dataflow.reach import reachable

_IR_VERSION = 9
_FLAG, _COUNT = TokenType((), np.dtype(bool)), TokenType((), np.dtype(np.int64))


def export_onnx(graph: Graph, path: str | os.PathLike[str]) -> dict[str, str]:
    """Write a standard model that takes one token for each input, and gives one for each output.

    Each Memorize becomes an input and an output. The result pairs them as `load_onnx` takes them.
    A parameter becomes an input with a default, as does a state that does not start as zeros.
    """
    with writing("export_onnx", graph, path):
        step = _MainGraph()
        model = helper.make_model(
            step.write(graph),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name=PRODUCER,
        )
        finish_blocks(model)
        try:
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise GraphError(f"standard ONNX cannot express it ({error}); use df.save") from None
        store(model, path)
    return step.state


def _info(name: str, type_: TokenType) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_proto(type_))


@attrs.define
class _Exporter:
    """Writes the nodes of a graph or of a body."""

    builder: GraphBuilder = attrs.Factory(GraphBuilder)
    wires: dict[Value, Wire] = attrs.Factory(dict)
    constants: set[Value] = attrs.Factory(set)
    """What constants alone decide. It is folded if something else reads it."""

    def read(self, value: Value) -> Wire:
        if value not in self.wires:
            self.wires[value] = self.builder.constant(_folded(value))
        return self.wires[value]

    def add(self, node: Node) -> None:
        _check_exportable(node)
        is_steady = self.constants.issuperset(node.inputs)
        if is_steady or all(value.known is not None for value in node.outputs):
            self.constants.update(node.outputs)
            return
        self.builder.path = node.path
        operands = [self.read(value) for value in _operands(node)]
        try:
            if node.operator.name in DECOMPOSITIONS:
                results = _inlined(self.builder, decomposition_of(node), operands)
            elif node.bodies:
                results = _CONTROL[node.operator.name](self.builder, node, operands)
            else:
                results = [
                    RULES[node.operator.name](self.builder, node, *operands, **node.attributes)
                ]
        except GraphError as error:
            raise GraphError(f"{node}: {error}") from None
        for value, wire in zip(node.outputs, results, strict=True):
            self.wires[value] = self.builder.cast(wire, value.dtype)


def _operands(node: Node) -> Sequence[Value]:
    """A runtime has its own random generator, so a draw needs neither the seed nor its count."""
    return node.inputs[2:] if node.operator is UNIFORM else node.inputs


def _without_generators(graph: Graph) -> list[Node]:
    nodes = live_nodes(graph)
    ends = [value.node for value in graph.outputs.values()]
    ends += (node for node in nodes if node.operator.runs_user_code)
    used = set(reachable(ends, lambda node: [value.node for value in _operands(node)]))
    return [node for node in nodes if node in used]


def _folded(value: Value) -> Array:
    array = fold(value)
    if array is None:
        raise GraphError(f"expected a constant array from {value.node}; give it one")
    return array


def _check_exportable(node: Node) -> None:
    is_maths = not node.operator.binds_late and node.operator.kernel is not None
    has_rule = node.bodies or node.operator.name in RULES or node.operator.name in DECOMPOSITIONS
    if not (node.operator is CONSTANT or (is_maths and has_rule)):
        raise GraphError(
            f"{node} is {node.operator.name}, which is not array maths on one token at a time; "
            "export the part of the graph without it, or keep all of it with df.save"
        )
    for value in node.outputs:
        if not value.type.is_array or value.dtype.kind == "c":
            raise GraphError(f"expected an array of real numbers from {node}, got {value.type}")


@attrs.define
class _MainGraph:
    """The main graph, and its ports."""

    writer: _Exporter = attrs.Factory(_Exporter)
    state: dict[str, str] = attrs.Factory(dict)
    _inputs: dict[str, TokenType] = attrs.Factory(dict)
    _outputs: dict[str, TokenType] = attrs.Factory(dict)

    def write(self, graph: Graph) -> onnx.GraphProto:
        if not graph.outputs:
            raise GraphError("it has no output; add one with graph.output(name, value)")
        writer, nodes = self.writer, _without_generators(graph)
        for name, value in (*graph.inputs.items(), *graph.parameters.items()):
            writer.wires[value] = self._input(
                name, value.type, value.node.attributes.get("default")
            )
        memories = {node: self._open(node) for node in nodes if node.operator is MEMORIZE}
        for node in nodes:
            if node.operator is MEMORIZE:
                fed, now = node.inputs[FED], node.outputs[CURRENT]
                writer.wires[now] = _conformed(writer.builder, writer.read(fed), fed, now.type)
            elif node.operator not in (INPUT, PARAMETER):
                writer.add(node)
        for name, value in graph.outputs.items():
            self._output(name, value.type, writer.read(value))
        for node, held in memories.items():
            self._close(node, held)
        ports = ([_info(*port) for port in side.items()] for side in (self._inputs, self._outputs))
        title, builder = str(graph.name) or "graph", writer.builder
        return helper.make_graph(builder.nodes, title, next(ports), next(ports), builder.weights)

    def _check_port(self, name: str, type_: TokenType) -> None:
        if type_.shape is None:
            raise GraphError(f"port {name!r} is {type_}; declare it as an array with a shape")
        if name in self._inputs or name in self._outputs:
            raise GraphError(f"two ports are named {name!r}, which ONNX forbids; rename one")

    def _input(self, name: str, type_: TokenType, default: Array | None) -> Wire:
        self._check_port(name, type_)
        self._inputs[name] = type_
        if default is not None:
            self.writer.builder.weights.append(onnx.numpy_helper.from_array(default, name))
        return Wire(name, type_.dtype)

    def _output(self, name: str, type_: TokenType, wire: Wire) -> None:
        self._check_port(name, type_)
        self._outputs[name] = type_
        self.writer.builder.add("Identity", [wire], [Wire(name, wire.dtype)])

    def _open(self, memory: Node) -> Wire:
        """With a delay of k, the state is the last k tokens, oldest first."""
        type_, delay = memory.attributes["type"], memory.attributes["delay"]
        start, builder = _start_of(memory), self.writer.builder
        if delay > 1:
            start = np.stack([start] * delay)
            type_ = TokenType(start.shape, start.dtype)
        name = memory.path.replace("/", ".")
        default = start if start.any() or not type_.is_fixed else None
        held = self._input(name + STATE_IN, type_, default)
        self.state[name + STATE_OUT] = held.name
        oldest = held if delay == 1 else builder("Gather", held, builder.constant(0, np.int64))
        self.writer.wires[memory.outputs[PREVIOUS]] = oldest
        return held

    def _close(self, memory: Node, held: Wire) -> None:
        builder, fed = self.writer.builder, self.writer.read(memory.outputs[CURRENT])
        if memory.attributes["delay"] > 1:
            kept = builder.sliced(held, 0, None, slice(1, None))
            fed = builder("Concat", kept, builder("Unsqueeze", fed, [0]), axis=0)
        self._output(held.name.removesuffix(STATE_IN) + STATE_OUT, self._inputs[held.name], fed)


def _start_of(memory: Node) -> Array:
    """The initial token of a Memorize whose state can be a pair of ports."""
    start, stated = fold(memory.inputs[INITIAL]), memory.attributes
    if len(memory.inputs) <= FED:
        problem = "is never fed"
    elif stated["steps"] is not None:
        problem = "must have no steps="
    elif stated["delay"] > 1 and not stated["type"].is_fixed:
        problem = "must have a fixed shape, since it has delay="
    elif start is None:
        problem = "must start from a constant array, and not from a parameter or a token"
    else:
        return start
    raise GraphError(f"{memory} {problem}; change it, or keep the graph with df.save")


def _inlined(builder: GraphBuilder, body: Graph, operands: Sequence[Wire]) -> list[Wire]:
    writer = _Exporter(builder, dict(zip(body.inputs.values(), operands, strict=True)))
    for node in live_nodes(body):
        if node.operator is not INPUT:
            writer.add(node)
    return [writer.read(value) for value in body.outputs.values()]


def _subgraph(
    outer: GraphBuilder,
    types: Iterable[TokenType],
    build: Callable[[GraphBuilder, list[Wire]], list[Wire]],
) -> onnx.GraphProto:
    """A graph with inputs of these types. It reads the outer graph's wires by name."""
    builder = GraphBuilder(counter=outer.counter, path=outer.path)
    inputs = {builder.fresh(type_.dtype): type_ for type_ in types}
    results = [builder("Identity", wire) for wire in build(builder, list(inputs))]
    return helper.make_graph(
        builder.nodes,
        outer.path,
        [_info(wire.name, type_) for wire, type_ in inputs.items()],
        [_info(wire.name, TokenType(None, wire.dtype)) for wire in results],
        builder.weights,
    )


def _results(
    builder: GraphBuilder, node: Node, operator: str, *inputs: Wire, **stated: Any
) -> list[Wire]:
    results = [builder.fresh(value.dtype) for value in node.outputs]
    builder.add(operator, inputs, results, **stated)
    return results


def _case(builder: GraphBuilder, node: Node, given: list[Wire]) -> list[Wire]:
    index = builder.reshaped(builder.cast(given[0], np.int64), [])
    is_outside = builder.differs(builder("Clip", index, 0, len(node.bodies) - 1), index)
    results = _branches(builder, node, [builder.unless(is_outside, index), *given[1:]])
    # With one branch, nothing reads the index.
    return results if node.bodies[1:] else [builder.unless(is_outside, each) for each in results]


def _branches(builder: GraphBuilder, node: Node, given: list[Wire], first: int = 0) -> list[Wire]:
    """A chain of Ifs from body `first` on."""
    selector, *operands = given
    if first == len(node.bodies) - 1:
        return _inlined(builder, node.bodies[first], operands)
    if node.operator.name == "case":
        selector = builder.test("Equal", selector, first)
    taken = _subgraph(builder, (), lambda inner, _: _inlined(inner, node.bodies[first], operands))
    others = _subgraph(builder, (), lambda inner, _: _branches(inner, node, given, first + 1))
    return _results(builder, node, "If", selector, then_branch=taken, else_branch=others)


def _while_loop(builder: GraphBuilder, node: Node, given: list[Wire]) -> list[Wire]:
    """A Loop just stops at its count, so an iteration past the limit is allowed, and fails."""
    (test, body), carried = node.bodies, node.attributes["carried"]
    limit = min(node.attributes["max_iterations"], LAST - 1)

    def goes_on(inner: GraphBuilder, state: Sequence[Wire]) -> Wire:
        return inner.reshaped(_inlined(inner, test, [*state, *given[carried:]])[0], [])

    def step(inner: GraphBuilder, wires: list[Wire]) -> list[Wire]:
        state = _next_state(
            inner, body, _inlined(inner, body, [*wires[2:], *given[carried:]]), carried
        )
        return [inner.unless(inner.test("Equal", wires[0], limit), goes_on(inner, state)), *state]

    graph = _subgraph(builder, [_COUNT, _FLAG, *(value.type for value in node.outputs)], step)
    count, first = builder.constant(limit + 1, np.int64), goes_on(builder, given[:carried])
    return _results(builder, node, "Loop", count, first, *given[:carried], body=graph)


def _next_state(
    builder: GraphBuilder, body: Graph, results: list[Wire], carried: int
) -> list[Wire]:
    """A loop body's results, of which those that are carried must keep their shapes."""
    ports = zip(results[:carried], body.outputs.values(), body.inputs.values(), strict=False)
    return [_conformed(builder, wire, new, old.type) for wire, new, old in ports] + results[
        carried:
    ]


def _conformed(builder: GraphBuilder, wire: Wire, value: Value, wanted: TokenType) -> Wire:
    if wanted.shape is None:
        return wire
    return builder.conformed(wire, value.type.shape or (None,) * len(wanted.shape), wanted.shape)


def _scan(builder: GraphBuilder, node: Node, given: list[Wire]) -> list[Wire]:
    (body,), stated = node.bodies, node.attributes
    varying = stated["carried"] + stated["scanned"]
    types, inputs = [value.type for value in body.inputs.values()][:varying], given[:varying]
    if not stated["scanned"]:  # Scan takes its length from a sequence
        types.append(_COUNT)
        inputs.append(builder.constant(np.arange(stated["length"])))
    elif stated["length"] is not None:
        shape = node.inputs[varying - 1].shape
        inputs[-1] = builder.conformed(inputs[-1], shape[:1], (stated["length"],))

    def step(inner: GraphBuilder, wires: list[Wire]) -> list[Wire]:
        results = _inlined(inner, body, wires[:varying] + given[varying:])
        return _next_state(inner, body, results, stated["carried"])

    sequences, stacks = len(inputs) - stated["carried"], len(node.outputs) - stated["carried"]
    return _results(
        builder,
        node,
        "Scan",
        *inputs,
        body=_subgraph(builder, types, step),
        num_scan_inputs=sequences,
        scan_input_directions=[int(stated["reverse"])] * sequences,
        scan_output_directions=[int(stated["reverse"])] * stacks or None,
    )


_CONTROL: dict[str, Callable[[GraphBuilder, Node, list[Wire]], list[Wire]]] = {
    "cond": _branches,
    "case": _case,
    "while_loop": _while_loop,
    "scan": _scan,
}
