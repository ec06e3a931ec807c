"""Nodes as rows of plain data: to add them again, or to hash them for the cache.

A row has a node's operator, its attributes, its inputs and its outputs' types. Values are numbered
in the order that they are made, after those that were given. Texts and arrays are in tables.

An *outline* is the rows with their names, as a JSON header and then the bytes of the small arrays.
The large ones are blobs of the cache. Its nodes are added without inferring or folding anything. It
is trusted, and is only for the code that wrote it: a file that must last is a saved graph.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from dataflow import blobs, cache, envelope
from dataflow.errors import GraphError
from dataflow.graph import attribute_json
from dataflow.graph.bodies import working_nodes
from dataflow.graph.generic import expansion_of
from dataflow.graph.graph import Graph
from dataflow.graph.names import CURRENT_SCOPE, Label, NameScope, user_line
from dataflow.graph.node import Node, NodeSet, Value
from dataflow.graph.registry import OPERATORS, is_built_in
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType


def outline_of(
    given: Sequence[Value], nodes: Iterable[Node], results: Sequence[Value]
) -> list[envelope.Bytes] | None:
    """Of nodes made in the current scope, in pieces that share the arrays' memory.

    None unless the nodes are built-in, and read only `given`.
    """
    try:
        return _Serializer(given).write(nodes, results)
    except GraphError:
        return None


def add_outline(
    outline: envelope.Bytes, given: Sequence[Value], owner: NodeSet
) -> list[Value] | None:
    """Add its nodes in the current scope, and return its results.

    None, with nothing added, if an operator has yet to be imported, or a blob has been evicted.
    """
    tables, payload = envelope.unpack(outline)
    if not OPERATORS.keys() >= set(tables["operators"]):
        return None
    if (arrays := _read_arrays(tables["arrays"], payload)) is None:
        return None
    reader = _Deserializer(tables["texts"], arrays, given)
    return reader.level(owner, CURRENT_SCOPE.get(), **tables["level"])


def hash_nodes(
    given: Sequence[Value],
    nodes: Iterable[Node],
    results: Sequence[Value],
    constants: Mapping[Value, Any],
) -> tuple[str, list[Node]] | None:
    """A digest of all that lowering reads, and the nodes that it covers, at any depth.

    Names are left out, so renamed nodes share their code. None if a rule is not built in.
    """
    try:
        return _Hasher(constants).hash(given, nodes, results)
    except GraphError:
        return None


class _NodeRows:
    def __init__(self) -> None:
        self._values: dict[Value, int] = {}
        self._count = itertools.count()
        self._texts: dict[str, int] = {}
        self._types: dict[TokenType, int] = {}
        self._arrays: dict[int, tuple[int, Array]] = {}

    def _row(
        self, node: Node, name: str, attributes: Mapping[str, Any], bodies: Iterable[Graph]
    ) -> tuple[Any, ...]:
        apart = {n: self._array(a) for n, a in attributes.items() if type(a) is np.ndarray}
        rest = {n: None if n in apart or n == "bodies" else a for n, a in attributes.items()}
        stated = self._text(rest), apart, [self._body(body) for body in bodies]
        inputs = self._numbers(node.inputs)
        return name, stated, inputs, [self._define(value, value.known) for value in node.outputs]

    def _body(self, body: Graph) -> tuple[Any, ...]:
        raise NotImplementedError

    def _meet(self, value: Value) -> int:
        """The number of a value that is neither given nor made."""
        raise GraphError(f"{value} is neither given nor made")

    def _numbers(self, values: Iterable[Value]) -> list[int]:
        return [self._values[v] if v in self._values else self._meet(v) for v in values]

    def _define(self, value: Value, known: Array | None) -> tuple[int, int | None]:
        self._values.setdefault(value, next(self._count))  # a `previous` may have been given
        if value.type not in self._types:
            self._types[value.type] = self._text(value.type)
        return self._types[value.type], None if known is None else self._array(known)

    def _text(self, data: Any) -> int:
        return self._texts.setdefault(attribute_json.to_text(data), len(self._texts))

    def _array(self, array: Array) -> int:
        if type(array) is not np.ndarray or array.dtype.kind not in NUMERIC_KINDS:
            raise GraphError(f"a {type(array).__name__} is no array of numbers")
        return self._arrays.setdefault(id(array), (len(self._arrays), array))[0]


class _Hasher(_NodeRows):
    def __init__(self, constants: Mapping[Value, Any]) -> None:
        super().__init__()
        self._constants = constants
        self._covered: list[Node] = []
        self._met: list[tuple[int | None, ...]] = []

    def hash(
        self, given: Sequence[Value], nodes: Iterable[Node], results: Sequence[Value]
    ) -> tuple[str, list[Node]]:
        rows = self._level(given, nodes, results)
        arrays = [(blobs.digest_of(a), a.dtype.str, a.shape) for _, a in self._arrays.values()]
        text = json.dumps([rows, self._met, list(self._texts), arrays])
        return hashlib.sha256(text.encode()).hexdigest(), self._covered

    def _level(
        self, given: Iterable[Value], nodes: Iterable[Node], results: Iterable[Value]
    ) -> tuple[Any, ...]:
        entries = self._numbers(given)
        rows = [(self._node(node), self._numbers(node.outputs)) for node in nodes]
        return entries, rows, self._numbers(results)

    def _node(self, node: Node) -> tuple[Any, ...]:
        self._covered.append(node)
        if (expansion := expansion_of(node)) is not None:
            return self._row(node, "expansion", {}, [expansion])
        if node.operator.lower is None:  # a Memorize, or a node in a branch that is never taken
            return self._row(node, "not lowered", {}, node.bodies)
        if not is_built_in(node.operator):
            raise GraphError(f"{node} has a rule of its own")
        return self._row(node, node.operator.name, node.attributes, node.bodies)

    def _body(self, body: Graph) -> tuple[Any, ...]:
        return self._level(body.inputs.values(), working_nodes(body), body.outputs.values())

    def _meet(self, value: Value) -> int:
        known = self._constants.get(value, value.known) if value.type.is_array else None
        self._met.append((*self._define(value, known), self._values[value]))
        return self._values[value]


class _Serializer(_NodeRows):
    def __init__(self, given: Sequence[Value]) -> None:
        super().__init__()
        self._values.update(zip(given, self._count, strict=False))
        self._operators: set[str] = set()

    def write(self, nodes: Iterable[Node], results: Sequence[Value]) -> list[envelope.Bytes]:
        level = self._level(CURRENT_SCOPE.get(), nodes, results)
        arrays = [array for _, array in self._arrays.values()]
        small = [array for array in arrays if array.nbytes < blobs.LARGE_BYTES]
        tables = {
            "level": level,
            "operators": sorted(self._operators),
            "texts": list(self._texts),
            "arrays": [
                ("", a.dtype.str, a.shape)
                if a.nbytes < blobs.LARGE_BYTES
                else cache.reference_to(a)
                for a in arrays
            ],
        }
        return [envelope.pack(tables), *(array.ravel().data for array in small)]

    def _level(
        self, root: NameScope | None, nodes: Iterable[Node], results: Iterable[Value]
    ) -> dict[str, Any]:
        numbers: dict[NameScope | None, int] = {root: 0}
        scopes = []

        def place(label: Label) -> tuple[str, bool, int]:
            if label.scope not in numbers:
                if label.scope is None:
                    raise GraphError(f"{label.name!r} is outside the scope")
                scopes.append(place(label.scope.label))
                numbers[label.scope] = len(scopes)
            return label.name, label.chosen, numbers[label.scope]

        rows = [(place(node.label), *self._node(node)) for node in nodes]
        return {"scopes": scopes, "nodes": rows, "results": self._numbers(results)}

    def _node(self, node: Node) -> tuple[Any, ...]:
        if not is_built_in(node.operator):
            raise GraphError(f"{node} is not built in")
        self._operators.add(node.operator.name)
        return *self._row(node, node.operator.name, node.attributes, node.bodies), node.is_static

    def _body(self, body: Graph) -> tuple[Any, ...]:
        level = self._level(None, body.nodes, body.outputs.values())
        inputs = dict(zip(body.inputs, self._numbers(body.inputs.values()), strict=True))
        return body.name, level, inputs, list(body.outputs)


def _read_arrays(table: Iterable[cache.Reference], data: memoryview) -> list[Array] | None:
    """One with no digest is the next in `data`."""
    arrays, start = [], 0
    for digest, dtype, shape in table:
        if not digest:
            array = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape).copy()
            array.setflags(write=False)
            arrays.append(array)
            start += array.nbytes
        elif (stored := cache.referred_to((digest, dtype, shape))) is not None:
            arrays.append(stored)
        else:
            return None
    return arrays


class _Deserializer:
    def __init__(self, texts: Iterable[str], arrays: list[Array], given: Sequence[Value]) -> None:
        self._values, self._origin, self._arrays = list(given), user_line(), arrays
        self._texts = list(map(attribute_json.from_text, texts))

    def level(
        self, owner: NodeSet, root: NameScope | None, scopes: Any, nodes: Any, results: Any
    ) -> list[Value]:
        made = [root]

        def label_at(name: str, chosen: bool, number: int) -> Label:
            if (scope := made[number]) is not None:
                scope.names.taken.add(name)
            return Label(name, chosen, self._origin, scope)

        for place in scopes:
            made.append(NameScope(label_at(*place)))
        for place, *row in nodes:
            owner.add(self._node(label_at(*place), owner, *row))
        return [self._values[number] for number in results]

    def _node(
        self,
        label: Label,
        owner: NodeSet,
        name: str,
        stated: Any,
        inputs: Sequence[int],
        outputs: Sequence[tuple[int, int | None]],
        is_static: bool,
    ) -> Node:
        attributes = self._attributes(*stated)
        operands = tuple([self._values[number] for number in inputs])
        node = Node(OPERATORS[name].variant(attributes), operands, attributes, label, owner)
        node.is_static = is_static
        node.outputs = tuple(
            Value(node, index, self._texts[type_], None if known is None else self._arrays[known])
            for index, (type_, known) in enumerate(outputs)
        )
        node.hold_bodies()
        self._values += node.outputs
        return node

    def _attributes(self, text: int, arrays: Mapping[str, int], bodies: Any) -> Mapping[str, Any]:
        attributes = self._texts[text] | {name: self._arrays[n] for name, n in arrays.items()}
        if bodies:
            attributes["bodies"] = tuple(self._body(*body) for body in bodies)
        return MappingProxyType(attributes)

    def _body(self, name: str, level: Any, inputs: Mapping[str, int], outputs: Any) -> Graph:
        body = Graph(name)
        body.contents.outputs = dict(
            zip(outputs, self.level(body.contents.members, None, **level), strict=True)
        )
        body.contents.inputs = {port: self._values[number] for port, number in inputs.items()}
        return body
