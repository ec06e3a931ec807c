"""What a graph holds: its ports, its parameters and its nodes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Self

import attrs

from dataflow.actors.values import unshare
from dataflow.errors import GraphError, InputError, choices
from dataflow.graph.names import Label, NameScope, user_line
from dataflow.graph.node import Node, NodeSet, Value, nested_nodes, unite
from dataflow.graph.operator import Operator, as_token, as_value, constant, unrounded
from dataflow.graph.registry import OPERATORS, register
from dataflow.graph.sample_rates import RULES, SignalRate, audio_rate, infer_signals, input_signal
from dataflow.graph.symbols import input_dims, set_names
from dataflow.graph.tokens import conform
from dataflow.graph.tracing import traced_by
from dataflow.graph.types import (
    Array,
    TokenType,
    declare_count,
    declare_names,
    declare_type,
    type_of,
)

INPUT = register(Operator("input", (), infer=lambda port, type, names=(): type, dims=input_dims))
PARAMETER = register(Operator("parameter", (), infer=lambda port, type, default: type))
SEED_PARAMETER = "<seed>"
"""`compile` adds it to a graph that draws random numbers, and a stream's `seed=` sets it."""
LOOPS = ("trio", "asyncio")


@attrs.define(eq=False)
class GraphContents:
    """A graph's tables, for the passes and edits that change them. Users get read-only views."""

    members: NodeSet
    inputs: dict[str, Value] = attrs.Factory(dict)
    parameters: dict[str, Value] = attrs.Factory(dict)
    outputs: dict[str, Value] = attrs.Factory(dict)
    merge_points: dict[str, Value] = attrs.Factory(dict)
    input_rates: dict[str, int] = attrs.Factory(dict)
    output_rates: dict[str, int] = attrs.Factory(dict)

    def add_port(self, operator: Operator, name: str, type_: TokenType, **more: Any) -> Value:
        label = Label(f"{operator.name}:{name}", True, user_line(), None)
        attributes = MappingProxyType({"port": name, "type": type_, **more})
        node = Node(operator, (), attributes, label, NodeSet())
        node.outputs = (Value(node, 0, type_),)
        node.is_static = operator is PARAMETER
        self.members.add(node)
        return node.outputs[0]


class Ports:
    """The part of `Graph` that declares and copies. Queries, edits and drawings build on it."""

    def __init__(self, name: str = "graph", *, loop: str | None = None) -> None:
        if loop not in (None, *LOOPS):
            raise GraphError(f"graph {name!r}: there is no loop {loop!r}; {choices(loop, LOOPS)}")
        self.name = name
        """What messages, drawings and recordings call it."""
        self.loop = loop
        """The event loop that its async nodes need, or None for any."""
        self.contents = GraphContents(NodeSet(str(name), graph=self))

    @property
    def inputs(self) -> Mapping[str, Value]:
        """The value of each input, by name."""
        return MappingProxyType(self.contents.inputs)

    @property
    def parameters(self) -> Mapping[str, Value]:
        """The value of each parameter, by name."""
        return MappingProxyType(self.contents.parameters)

    @property
    def defaults(self) -> dict[str, Any]:
        """The value that each parameter has unless a stream sets it."""
        parameters = self.contents.parameters.items()
        return {name: unshare(value.node.attributes["default"]) for name, value in parameters}

    @property
    def outputs(self) -> Mapping[str, Value]:
        """The value that each output delivers, by name."""
        return MappingProxyType(self.contents.outputs)

    @property
    def input_rates(self) -> Mapping[str, int]:
        """The `sample_rate` of each input that declares one."""
        return MappingProxyType(self.contents.input_rates)

    @property
    def output_rates(self) -> Mapping[str, int]:
        """The `sample_rate` of each output that declares one."""
        return MappingProxyType(self.contents.output_rates)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Its nodes, oldest first, without those inside bodies."""
        return tuple(self.contents.members.nodes)

    def input(
        self,
        name: str,
        shape: Iterable[int | str | None] | int | None = None,
        dtype: Any = "float32",
        *,
        sample_rate: int | None = None,
    ) -> Value:
        """Declare an input by the type of one token. A dimension of None varies.

        A name such as "n" varies too, and says that all axes of that name have one size.
        `sample_rate` says that it takes audio at that many samples a second.
        """
        check_unused(self, "input", name, self.contents.inputs, self.contents.parameters)
        sizes, names = declare_names(shape)
        declared = declare_type(f"input {name!r}", sizes, dtype)
        self.contents.input_rates.update(_declare_rate("input", name, sample_rate))
        self.contents.inputs[name] = self.contents.add_port(INPUT, name, declared)
        set_names(self.contents.inputs[name], names)
        return self.contents.inputs[name]

    def parameter(self, name: str, default: Any, dtype: Any = None) -> Value:
        """Declare a static value that each stream may set. It has the type of `default`."""
        check_unused(self, "parameter", name, self.contents.inputs, self.contents.parameters)
        if dtype is None and isinstance(default, list | tuple) and not default:
            dtype = object  # an array of no elements could never be set to anything else
        token = as_token(default, dtype)
        declared = TokenType(None, object) if dtype is object else type_of(token)
        value = self.contents.parameters[name] = self.contents.add_port(
            PARAMETER, name, declared, default=token
        )
        if dtype is None and (exact := unrounded(default, value)) is not None:
            value.widen = functools.partial(_widen_parameter, exact)
        return value

    def set_defaults(self, parameters: Mapping[str, Any]) -> None:
        """Change parameters' defaults, for whatever is compiled, saved or exported from now on."""
        for name, token in check_parameters(self, parameters).items():
            value = self.contents.parameters[name]
            value.node.attributes = MappingProxyType({**value.node.attributes, "default": token})
            if value.widen is not None:
                value.widen = functools.partial(_widen_parameter, as_token(parameters[name], float))

    def constant(self, data: Any, dtype: Any = None, *, name: str | None = None) -> Value:
        """A static value: a private copy of `data`. Python's floats become float32."""
        with traced_by(None):
            return self.include(constant(data, dtype, name=name))

    def output(self, name: str, value: Value, *, sample_rate: int | None = None) -> None:
        """Deliver the tokens of `value` under `name`. `sample_rate` says that they are audio."""
        check_unused(self, "output", name, self.contents.outputs)
        if value is None or isinstance(value, tuple):
            raise GraphError(
                f"output {name!r} ({user_line()}): expected one value, got {value!r}; "
                "give each of an operator's results its own output"
            )
        rate = _declare_rate("output", name, sample_rate)
        with traced_by(None):
            self.contents.outputs[name] = self.include(as_value(value))
        self.contents.output_rates.update(rate)

    def include(self, value: Value) -> Value:
        """Make `value` part of this graph, though it touches no input, parameter or output."""
        unite([self.contents.members, value.node.owner], f"{value.path!r} ({user_line()})")
        return value

    def copy(self) -> Self:
        """A graph with the same ports and node paths, which shares no node with this one."""
        twin = type(self)(self.name, loop=self.loop)
        scopes: dict[NameScope, NameScope] = {}
        values: dict[Value, Value] = {}
        for node in self.nodes:
            copied = _copy_node(node, _copy_label(node.label, scopes))
            values.update(zip(node.outputs, copied.outputs, strict=True))
            twin.contents.members.add(copied)
        for node in twin.nodes:
            node.inputs = tuple(values[value] for value in node.inputs)
        twin.contents.inputs = {name: values[value] for name, value in self.contents.inputs.items()}
        twin.contents.parameters = {
            name: values[value] for name, value in self.contents.parameters.items()
        }
        twin.contents.outputs = {
            name: values[value] for name, value in self.contents.outputs.items()
        }
        twin.contents.merge_points = {
            name: values[value] for name, value in self.contents.merge_points.items()
        }
        twin.contents.input_rates, twin.contents.output_rates = (
            dict(self.contents.input_rates),
            dict(self.contents.output_rates),
        )
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def __repr__(self) -> str:
        return (
            f"<Graph {self.name!r}: {list(self.contents.inputs)} -> {list(self.contents.outputs)}>"
        )


def check_unused(graph: Ports, kind: str, name: str, *taken: Mapping[str, Value]) -> None:
    where = f"{kind} {name!r} of graph {graph.name!r} ({user_line()})"
    if not isinstance(name, str) or not name:
        raise GraphError(f"{where}: the first argument is its name, a non-empty string")
    if any(name in names for names in taken):
        raise GraphError(f"{where}: that name is taken; choose another")


def _widen_parameter(exact: Array, value: Value) -> Value:
    """Make a weak parameter float64. `value`, which nodes may read already, becomes its cast."""
    node, owner = value.node, value.node.owner
    if owner.graph is None or owner.journal is not None:
        raise GraphError(f"{node} is float32, and meets float64; declare it with dtype='float64'")
    wide = owner.graph.contents.parameters[node.attributes["port"]] = Value(node, 0, type_of(exact))
    node.attributes = MappingProxyType({**node.attributes, "type": wide.type, "default": exact})
    node.outputs = (wide,)
    label, stated = Label("astype", False, node.label.origin, None), {"dtype": value.dtype}
    value.node = Node(OPERATORS["astype"], (wide,), stated, label, owner, (value,), True)
    value.widen = _before_cast
    owner.add(value.node)
    return wide


def _before_cast(value: Value) -> Value:
    return value.node.inputs[0]


def find_signals(
    graph: Ports, given: Mapping[Value, SignalRate] = {}, defaults: Mapping[Value, int] = {}
) -> dict[Value, SignalRate]:
    """The graph's signals whose rates are known, once some inputs are `given` theirs."""
    inputs = {graph.inputs[port]: rate for port, rate in graph.input_rates.items()}
    outputs = {port: (graph.outputs[port], rate) for port, rate in graph.output_rates.items()}
    stated = any(node.sample_rate or node.operator in RULES for node in nested_nodes(graph.nodes))
    if not (inputs or outputs or given or defaults or stated):
        return {}
    declared = {value: input_signal(value, rate) for value, rate in inputs.items()}
    return infer_signals(graph.nodes, {**declared, **given}, outputs, defaults)


def declare_inferred_rates(graph: Ports) -> None:
    """Refuse rates that disagree, and give each port the rate that follows from the others."""
    signals = find_signals(graph)
    for port, value in graph.inputs.items():
        if rate := audio_rate(value, signals.get(value)):
            graph.contents.input_rates.setdefault(port, rate)
    for port, value in graph.outputs.items():
        # Tokens of a fixed shape may be features, so only a declaration makes them audio.
        if not value.type.is_fixed and (rate := audio_rate(value, signals.get(value))):
            graph.contents.output_rates.setdefault(port, rate)


def check_parameters(graph: Ports, given: Mapping[str, Any]) -> dict[str, Any]:
    """Private, checked copies of values for a graph's parameters."""
    declared = graph.parameters
    if not isinstance(given, Mapping):
        raise InputError(f"expected parameters in a dict by name, got {type(given).__name__}")
    for name in given:
        if name not in declared:
            known = [each for each in declared if each != SEED_PARAMETER]
            raise InputError(
                f"graph {graph.name!r} has no parameter {name!r}; {choices(name, known)}"
            )
    return {n: conform(f"parameter {n!r}", declared[n].type, v) for n, v in given.items()}


def _declare_rate(kind: str, name: str, sample_rate: int | None) -> dict[str, int]:
    if sample_rate is None:
        return {}
    return {name: declare_count(f"{kind} {name!r} ({user_line()}): sample_rate=", sample_rate)}


def _copy_node(node: Node, label: Label) -> Node:
    attributes = node.operator.copy_attributes(node.attributes)
    copied = Node(node.operator, node.inputs, attributes, label, node.owner, (), node.is_static)
    copied.outputs = tuple(attrs.evolve(value, node=copied) for value in node.outputs)
    copied.sample_rate = node.sample_rate
    copied.hold_bodies()
    return copied


def _copy_label(label: Label, scopes: dict[NameScope, NameScope]) -> Label:
    def twin(of: Label) -> Label:
        return Label(of.name, of.chosen, of.origin, of.scope and scopes[of.scope])

    if label.scope is not None and label.scope not in scopes:
        for scope in (outer.scope for outer in label.lineage):
            if scope is not None and scope not in scopes:
                scopes[scope] = NameScope(twin(scope.label))
    return twin(label)
