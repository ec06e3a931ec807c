"""Inline the bodies that wait: their nodes become units of the stream, beside those that steer.

The graph stays as its user wrote it. The work is done on a copy of each body, whose nodes keep
their paths. Inside one actor, a body's nodes run once each, together. Three changes keep that so:

    pace    a node that reads no operand would run ahead, so it also reads a tick for each run
    await   the steering waits for every node, even one that no result depends on
    check   a result whose type does not vouch for it passes a node that conforms it
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from dataflow.actors import behavior
from dataflow.compiler.plan import Unit
from dataflow.compiler.units import node_unit
from dataflow.flow.control import inlined
from dataflow.flow.control.operators import ControlOperator, needs_actors, varying_inputs
from dataflow.flow.control.runs import CaseRun, WhileRun
from dataflow.flow.definition import PythonOperator
from dataflow.graph.bodies import fixed_tokens, working_nodes
from dataflow.graph.gradient import Movement
from dataflow.graph.graph import Graph
from dataflow.graph.names import Label, NameScope
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator
from dataflow.graph.tokens import conform
from dataflow.graph.types import ANY, TokenType

Partition: TypeAlias = Callable[[Sequence[Node], Sequence[Value], Mapping[Value, Any]], list[Unit]]
"""From sorted nodes, the values that leave them, and the constants, to their units."""


def inline_waiting_bodies(
    units: Sequence[Unit], constants: Mapping[Value, Any], partition: Partition
) -> tuple[list[Unit], Mapping[Value, Any]]:
    """The units and the constants, with those of the bodies that wait."""
    inliner = _Inliner(dict(constants), partition)
    return list(inliner.expand(units)), inliner.constants


@attrs.frozen
class _InlinedBody:
    """A copy of a body, made ready to run as actors."""

    name: str
    entries: Mapping[Value, int | None]
    """The inputs that are read, each with its operand's place. The tick has None."""
    results: Sequence[Value]
    awaited: Sequence[Value]
    units: Sequence[Unit]


@attrs.frozen
class _Inliner:
    constants: dict[Value, Any]
    partition: Partition
    _given_ports: set[Node] = attrs.Factory(set)
    """The nodes that have got a tick or an output. A branch or loop among them is inlined too."""

    def expand(self, units: Sequence[Unit]) -> Iterator[Unit]:
        for unit in units:
            node = unit.node
            if node is None or not (
                node.bodies and (node in self._given_ports or needs_actors(node))
            ):
                yield unit
                continue
            twin = attrs.evolve(node, attributes=node.operator.copy_attributes(node.attributes))
            twin.hold_bodies()
            bodies = [self._prepare(twin, body) for body in twin.bodies]
            first, *last = (_loop if _is_loop(node) else _branch)(node, bodies)
            yield first
            yield from self.expand([member for body in bodies for member in body.units])
            yield from last

    def _prepare(self, holder: Node, body: Graph) -> _InlinedBody:
        nodes = working_nodes(body)
        sources = {node for node in nodes if all(v.node.is_static for v in node.inputs)}
        self._mark_constants(holder, body, nodes)
        tick = Value(holder, 0, ANY)
        nodes = [*self._paced(nodes, tick)]
        for node in nodes:
            if isinstance(node.operator, PythonOperator):
                _bind_to_body(node, is_paced=node in self._given_ports, was_source=node in sources)
        results = list(body.outputs.values())
        for place, (where, type_) in enumerate(_expected(holder, body)):
            if not type_.admits(results[place].type):
                nodes.append(_check(holder, f"{body.name}_{place}", where, type_, results[place]))
                (results[place],) = nodes[-1].outputs
        joined = {*results, *(node.inputs[port] for node in nodes for port in _pacing(node))}
        awaited = [end for node in nodes if (end := self._loose_end(node, joined)) is not None]
        if _is_loop(holder) and not awaited and all(v.node.is_static for v in results):
            awaited.append(tick)  # something must come back, to give the loop its next turn
        read = {*results, *awaited, *(value for node in nodes for value in node.inputs)}
        places = {tick: None} | {value: n for n, value in enumerate(body.inputs.values())}
        entries = {v: place for v, place in places.items() if v in read and not v.node.is_static}
        units = self.partition(nodes, [*results, *awaited], self.constants)
        return _InlinedBody(body.name, entries, results, awaited, units)

    def _mark_constants(self, holder: Node, body: Graph, working: Sequence[Node]) -> None:
        """A parameter is none: it is read as the firing starts, like any other operand."""
        fixed, computed = fixed_tokens(body), set(working)
        pairs = zip(body.inputs.values(), holder.inputs[not _is_loop(holder) :], strict=False)
        for inner, outer in list(pairs)[varying_inputs(holder) :]:
            if outer in self.constants:
                fixed[inner] = self.constants[outer]
        for node in body.nodes:
            node.is_static = node not in computed and all(v in fixed for v in node.outputs)
            if node.is_static:
                self.constants.update((value, fixed[value]) for value in node.outputs)

    def _paced(self, nodes: Sequence[Node], tick: Value) -> Iterator[Node]:
        for node in nodes:
            ports = _pacing(node)
            counted = [port for port in ports if node.inputs[port] not in self.constants]
            if any(not node.inputs[port].is_delayed for port in counted):
                pass  # what it reads comes from an operand, or has been paced already
            elif not ports or (isinstance(node.operator, PythonOperator) and not counted):
                node.inputs += (tick,)
                self._given_ports.add(node)
            else:
                inputs, port = list(node.inputs), (counted or ports)[0]
                yield (
                    pace := _part_of(node, "pace", _PACE, [inputs[port], tick], inputs[port].type)
                )
                inputs[port] = pace.outputs[0]
                node.inputs = tuple(inputs)
            yield node

    def _loose_end(self, node: Node, joined: set[Value]) -> Value | None:
        """An output that tells when the node has fired, unless a reader will wait for that."""
        if not node.outputs:
            node.operator = attrs.evolve(node.operator, outputs=("done",))
            node.outputs = (Value(node, 0, ANY),)
            self._given_ports.add(node)
        given = [value for value in node.outputs if not value.is_delayed]
        return given[0] if joined.isdisjoint(given) else None


def _pacing(node: Node) -> list[int]:
    """The input ports that it reads in every firing, which a Memorize's first is not."""
    sampled = node.operator.rates(node).sampled
    return [port for port in range(len(node.inputs)) if port not in sampled]


def _is_loop(node: Node) -> bool:
    return "carried" in node.attributes


def _expected(holder: Node, body: Graph) -> list[tuple[str, TokenType]]:
    """What the first results of a body must be, and what an error calls each."""
    if not _is_loop(holder):
        return [(f"result {n}", type_) for n, type_ in enumerate(holder.attributes["types"])]
    carried = list(body.inputs.values())[: holder.attributes["carried"]]
    is_condition = body is not holder.bodies[-1]
    return [] if is_condition else [(f"carried value {n}", v.type) for n, v in enumerate(carried)]


def _bind_to_body(node: Node, *, is_paced: bool, was_source: bool) -> None:
    """Its purity is settled first, since its ports no longer tell of a source or a sink."""
    record = node.operator
    assert isinstance(record, PythonOperator)
    definition = record.definition
    if not node.outputs or (was_source and definition.pure is None):
        definition = attrs.evolve(definition, pure=False)
    definition = attrs.evolve(definition, is_inlined=True, is_paced=is_paced)
    node.operator = attrs.evolve(
        record, definition=definition, behavior=definition.behavior, rates=_one_each
    )


def _one_each(node: Node) -> Rates:
    return Rates((1,) * len(node.inputs), (1,) * len(node.outputs))


def _operator(name: str, make: Callable[[Node], behavior.Behavior], **more: Any) -> Operator:
    """For a node that only the compiler makes, with its types as given."""
    more = {"gradient": Movement.PASSES} | more
    return Operator(name, ("*operand",), lambda: (), behavior=lambda node, _: make(node), **more)


_PACE = _operator("pace", lambda node: behavior.Mapping(lambda token, tick: token, 2, 1))


def _part_of(
    whole: Node, name: str, operator: Operator, inputs: Sequence[Value], type_: TokenType
) -> Node:
    """A node of one output, whose path lies under that of `whole`."""
    label = Label(name, False, whole.label.origin, NameScope(whole.label))
    node = Node(operator, tuple(inputs), {}, label, whole.owner)
    node.outputs = (Value(node, 0, type_),)
    return node


def _check(holder: Node, name: str, where: str, type_: TokenType, result: Value) -> Node:
    check = functools.partial(conform, where, type_)
    operator = _operator(
        "check", lambda _: behavior.Mapping(check, 1, 1), gradient=Movement.CONFORMS
    )
    return _part_of(holder, name, operator, [result], type_)


def _join(
    starter: Node, ender: Node, bodies: Sequence[_InlinedBody]
) -> tuple[list[inlined.BodyPorts], tuple[str, ...]]:
    """Add each body's entries to the outputs of one node, and its ends to the inputs of another.

    Returns where they went, and the names of the starter's outputs.
    """
    names, spans = ["step"], []
    for body in bodies:
        operands = []
        for value, place in body.entries.items():
            value.node, value.index = starter, len(starter.outputs)
            starter.outputs += (value,)
            names.append(f"{body.name}_{'tick' if place is None else place}")
            operands.append((value.index, place))
        first = len(ender.inputs)
        ender.inputs += (*body.results, *body.awaited)
        spans.append((operands, range(first, len(ender.inputs)), len(body.results)))
    ports = [
        inlined.BodyPorts(
            operands, ends[:count], tuple(int(n in ends) for n in range(len(ender.inputs)))
        )
        for operands, ends, count in spans
    ]
    return ports, tuple(names)


def _branch(whole: Node, bodies: Sequence[_InlinedBody]) -> list[Unit]:
    assert isinstance(whole.operator, ControlOperator)
    assert issubclass(whole.operator.run, CaseRun)
    choose = whole.operator.run.choose
    route = _part_of(whole, "route", _PACE, whole.inputs, ANY)
    select = attrs.evolve(whole, inputs=route.outputs, attributes={})
    ports, names = _join(route, select, bodies)
    ends = range(1, len(select.inputs))
    route_rates = Rates((1,) * len(route.inputs), (1,) + (None,) * len(names[1:]))
    select_rates = Rates((1,) + (None,) * len(ends), (1,) * len(whole.outputs), returns=ends)
    route.operator = _operator(
        "route",
        lambda node: inlined.Route(node, ports, choose),
        outputs=names,
        rates=lambda _: route_rates,
    )
    select.operator = _operator(
        whole.operator.name,
        lambda node: inlined.Select(node, ports),
        outputs=whole.operator.outputs,
        rates=lambda _: select_rates,
    )
    return [node_unit(route), attrs.evolve(node_unit(select), holder=whole)]


def _loop(whole: Node, bodies: Sequence[_InlinedBody]) -> list[Unit]:
    assert isinstance(whole.operator, ControlOperator)
    steering = inlined.While if whole.operator.run is WhileRun else inlined.Scan
    node = attrs.evolve(whole, attributes={})
    # A snapshot takes the type of a node's first output for that of its state, which may be any.
    node.outputs = (Value(node, 0, ANY),)
    ports, names = _join(node, node, bodies)
    node.outputs += whole.outputs
    ends = range(len(whole.inputs), len(node.inputs))
    rates = Rates(
        (1,) * len(whole.inputs) + (None,) * len(ends),
        (None,) * len(names) + (1,) * len(whole.outputs),
        returns=ends,
    )
    node.operator = _operator(
        whole.operator.name,
        lambda node: steering(node, ports, whole),
        outputs=names + whole.operator.outputs,
        rates=lambda _: rates,
        gradient=Movement.PASSES if steering is inlined.While else Movement.COPIES,
    )
    return [attrs.evolve(node_unit(node), holder=whole)]
