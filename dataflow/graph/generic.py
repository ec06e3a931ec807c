"""Generic operators: declared by a type name, with kernels that are registered apart."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

import attrs

from dataflow.errors import GraphError, choices
from dataflow.graph.gradient import declare_gradient
from dataflow.graph.names import user_line
from dataflow.graph.node import AnyGraph, Node, Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.shape_rules import FixedTypes, SameAsInput, SameAsInputs, ShapeRule, TypeRule
from dataflow.graph.types import TokenType
from dataflow.kernels.backend import backend_named

KERNELS: dict[tuple[str, str], Callable[..., Any]] = {}
"""By back end and type name."""


def register_kernel(backend: str, type_name: str, kernel: Callable[..., Any] | None = None) -> Any:
    """Say how generic nodes of a type run, in programs compiled from now on. It can decorate.

    A kernel takes the inputs by position and the attributes by keyword. A `"numpy"` one works on
    tokens, and serves both back ends. A `"native"` one works on values, with `ops`.
    """
    backend_named(backend, f"register_kernel ({user_line()})")
    _check_type_name("register_kernel", type_name)
    if kernel is None:
        return functools.partial(register_kernel, backend, type_name)
    if not callable(kernel):
        raise GraphError(f"register_kernel ({user_line()}): expected a function, got {kernel!r}")
    KERNELS[backend, type_name] = kernel
    return kernel


class GenericOperator:
    """An operator that is known by its type name, its ports and its attributes alone.

    Its input ports are `inputs`, `parameters` and `optional`, in that order. A parameter port
    takes a constant or a parameter. A port in `optional`, which may also be in one of the other
    two, is None when it is absent.

    `shape_rule(*input_shapes, **attributes)` returns a list with a shape for each output. These
    have the first input's dtype, unless `dtype` gives one for all or a list with one for each.

    `gradient` is as for `df.operator`, and its functions may also name attributes.
    """

    same_as_inputs: TypeRule = SameAsInputs()
    """The shape rule that gives output i the type of input i."""

    @staticmethod
    def same_as_input(port: int | str) -> TypeRule:
        """The shape rule that gives every output the type of one input."""
        return SameAsInput(port)

    def __init__(
        self,
        type_name: str,
        inputs: Iterable[str] = (),
        parameters: Iterable[str] = (),
        optional: Iterable[str] = (),
        outputs: Iterable[str] | int = ("output",),
        attributes: Mapping[str, Any] | None = None,
        shape_rule: Callable[..., Any] | TypeRule | None = None,
        dtype: Any = None,
        gradient: Any = None,
    ) -> None:
        _check_type_name("GenericOperator", type_name)
        where = f"generic operator {type_name!r} ({user_line()})"
        if isinstance(outputs, int) and outputs >= 0:
            outputs = ("output",) if outputs == 1 else [f"output{n}" for n in range(outputs)]
        self.type_name = type_name
        """The name that its kernels are registered under."""
        self.inputs = _declare_ports(where, "inputs", inputs)
        """The ports that take any value."""
        self.parameters = _declare_ports(where, "parameters", parameters)
        """The ports that take a constant or a parameter."""
        self.optional = _declare_ports(where, "optional", optional)
        """The ports that may be left out."""
        self.outputs = _declare_ports(where, "outputs", outputs)
        """The names of its output ports."""
        _declare_ports(where, "inputs and parameters", (*self.inputs, *self.parameters))
        self.attributes = _declare_attributes(where, attributes or {})
        """The settings that each of its nodes gets a copy of."""
        self._rule = ShapeRule.declare(where, shape_rule, dtype, len(self.outputs))
        self._gradient = declare_gradient(
            where, gradient, self.ports, self.outputs, tuple(self.attributes)
        )

    @classmethod
    def from_node(cls, node: Node | Value) -> GenericOperator:
        """With the type name, ports and attributes of a node, and its types for like inputs."""
        if not isinstance(node, Node | Value):
            raise GraphError(f"from_node ({user_line()}): expected a node, got {node!r}")
        node = node.node if isinstance(node, Value) else node
        if isinstance(node.operator, GenericRecord):
            generic = node.operator.declared.copy()
            generic.attributes = _private(node.attributes)
        else:
            ports = node.operator.outputs
            generic = cls(node.operator.name, node.input_ports, (), (), ports, node.attributes)
        generic._rule = FixedTypes(
            dict(zip(node.input_ports, (value.type for value in node.inputs), strict=True)),
            tuple(value.type for value in node.outputs),
        )
        return generic

    @property
    def ports(self) -> tuple[str, ...]:
        """Every input port, in order."""
        return tuple(dict.fromkeys((*self.inputs, *self.parameters, *self.optional)))

    def copy(self) -> GenericOperator:
        """The same operator, with attributes of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), attributes=_private(self.attributes))
        return twin

    __copy__ = copy

    def __call__(self, /, *operands: Any, name: str | None = None, **by_port: Any) -> Any:
        """Add a node, and return its output, or a tuple of them in port order."""
        outputs = self._add(self._bind(operands, by_port), name).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def _bind(self, operands: Sequence[Any], by_port: Mapping[str, Any]) -> dict[str, Any]:
        where, ports = f"{self.type_name} ({user_line()})", self.ports
        if len(operands) > len(ports):
            raise GraphError(f"{where}: its ports are {list(ports)}, got {len(operands)} inputs")
        given = dict(zip(ports, operands, strict=False))
        for port, operand in by_port.items():
            if port not in ports:
                raise GraphError(f"{where}: it has no port {port!r}; {choices(port, ports)}")
            if port in given:
                raise GraphError(f"{where}: port {port!r} is given twice; give it once")
            given[port] = operand
        for port in ports:
            if given.get(port) is None and port not in self.optional:
                raise GraphError(f"{where}: port {port!r} is not optional; give it a value")
        return {port: given[port] for port in ports if given.get(port) is not None}

    def _add(self, given: Mapping[str, Any], name: str | None) -> Node:
        record = GenericRecord(
            self.type_name.replace("/", "_"),
            tuple(given),
            infer=_unbound,
            outputs=self.outputs,
            kernel=_unbound,
            gradient=self._gradient,
            runs_user_code=not self.outputs,
            pure=bool(self.outputs),
            binds_late=True,
            declared=self.copy(),
        )
        return record.apply(list(given.values()), _private(self.attributes), name)

    def __repr__(self) -> str:
        return f"<GenericOperator {self.type_name}: {list(self.ports)} -> {list(self.outputs)}>"


@attrs.frozen(eq=False)
class GenericRecord(Operator):
    """One generic node's operator. `inputs` are the ports that the node was given."""

    declared: GenericOperator = attrs.field(kw_only=True)
    expansion: AnyGraph | None = attrs.field(default=None, kw_only=True)
    """In a program, what the native kernel made of the node."""

    def spread(self, given: Sequence[Any]) -> list[Any]:
        """One item for each declared port, with None for those that are absent."""
        by_port = dict(zip(self.inputs, given, strict=True))
        return [by_port.get(port) for port in self.declared.ports]

    def evaluate(self, tokens: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
        assert self.kernel is not None
        return tuple(self.kernel(*tokens, **attributes))

    def copy_attributes(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        return MappingProxyType(_private(attributes))

    def _as_inputs(self, operands: Sequence[Any]) -> tuple[Value, ...]:
        return tuple(map(as_value, operands))

    def _infer(self, node: Node) -> tuple[TokenType, ...]:
        for port, value in zip(self.inputs, node.inputs, strict=True):
            if port in self.declared.parameters and not value.node.is_static:
                raise GraphError(
                    f"port {port!r} takes a constant or a parameter, got the stream "
                    f"{value.path!r}; declare the port in inputs= if it carries data"
                )
        types = self.spread([value.type for value in node.inputs])
        by_port = dict(zip(self.declared.ports, types, strict=True))
        inferred = self.declared._rule.infer(by_port, node.attributes, len(self.outputs))
        if len(inferred) != len(self.outputs):
            raise GraphError(
                f"its shape rule returned {len(inferred)} shape(s) for the outputs "
                f"{list(self.outputs)}; return a list with one shape for each"
            )
        return inferred


def expansion_of(node: Node) -> AnyGraph | None:
    return node.operator.expansion if isinstance(node.operator, GenericRecord) else None


def declaration_of(node: Node) -> dict[str, Any] | None:
    """What `restore` needs to make a generic node again: names, types and its attributes."""
    if not isinstance(node.operator, GenericRecord):
        return None
    declared = node.operator.declared
    return {
        "type_name": declared.type_name,
        **{kind: getattr(declared, kind) for kind in _PORT_KINDS},
        "attributes": dict(node.attributes),
        "given": node.operator.inputs,
        "types": tuple(value.type for value in node.outputs),
    }


def restore(declaration: Mapping[str, Any], inputs: Sequence[Value], name: str | None) -> Node:
    """Add the node that `declaration_of` described. It knows its types for these inputs only."""
    given = dict(zip(declaration["given"], inputs, strict=True))
    ports = {kind: declaration[kind] for kind in _PORT_KINDS}
    generic = GenericOperator(
        declaration["type_name"], attributes=declaration["attributes"], **ports
    )
    if not all(given[port].node.is_static for port in generic.parameters if port in given):
        # A body that is being rebuilt cannot tell which of its inputs are captured parameters.
        generic.inputs, generic.parameters = (*generic.inputs, *generic.parameters), ()
    types = {port: value.type for port, value in given.items()}
    generic._rule = FixedTypes(types, tuple(declaration["types"]))
    return generic._add(given, name)


_PORT_KINDS = ("inputs", "parameters", "optional", "outputs")


def _unbound(*_: Any, **__: Any) -> NoReturn:
    raise GraphError("a generic node has no kernel until its graph is compiled")


def _check_type_name(caller: str, type_name: object) -> None:
    if not isinstance(type_name, str) or not type_name:
        raise GraphError(
            f"{caller} ({user_line()}): expected a type name such as 'Swish', got {type_name!r}"
        )


def _declare_ports(where: str, kind: str, names: Any) -> tuple[str, ...]:
    ports = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    named = all(isinstance(port, str) and port and port[0] != "*" for port in ports)
    if not named or len(set(ports)) < len(ports):
        raise GraphError(f"{where}: expected distinct port names for {kind}, got {names!r}")
    return ports


def _declare_attributes(where: str, attributes: Any) -> dict[str, Any]:
    if not (isinstance(attributes, Mapping) and all(isinstance(key, str) for key in attributes)):
        raise GraphError(f"{where}: expected attributes as a dict by name, got {attributes!r}")
    return _private(attributes)


def _private(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _copied(attribute) for name, attribute in attributes.items()}


def _copied(attribute: Any) -> Any:
    try:
        return copy.deepcopy(attribute)
    except TypeError:  # a lock, a module or an open file has no copy
        return attribute
