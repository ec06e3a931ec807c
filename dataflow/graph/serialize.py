"""Some nodes as bytes, from which they are added again without inferring or folding anything.

An outline is a JSON header and then the bytes of its arrays. Values are numbered in the order
that they are made, after those that were given. It is trusted, and is only for the code that wrote
it: a file that must last is a saved graph.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from dataflow import envelope
from dataflow.errors import GraphError
from dataflow.graph import attribute_json
from dataflow.graph.graph import Graph
from dataflow.graph.names import CURRENT_SCOPE, Label, NameScope, user_line
from dataflow.graph.node import Node, NodeSet
from dataflow.graph.registry import OPERATORS, is_built_in
from dataflow.graph.types import NUMERIC_KINDS, Array
from dataflow.graph.value import Value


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

    None, with nothing added, if one of its operators has yet to be imported.
    """
    tables, payload = envelope.unpack(outline)
    if not OPERATORS.keys() >= set(tables["operators"]):
        return None
    reader = _Deserializer(tables, payload, given)
    return reader.level(owner, CURRENT_SCOPE.get(), **tables["level"])


class _Serializer:
    def __init__(self, given: Sequence[Value]) -> None:
        self._values = {value: number for number, value in enumerate(given)}
        self._operators: set[str] = set()
        self._texts: dict[str, int] = {}
        self._arrays: dict[int, tuple[int, Array]] = {}

    def write(self, nodes: Iterable[Node], results: Sequence[Value]) -> list[envelope.Bytes]:
        level = self._level(CURRENT_SCOPE.get(), nodes, results)
        arrays = [array for _, array in self._arrays.values()]
        tables = {
            "level": level,
            "operators": sorted(self._operators),
            "texts": list(self._texts),
            "arrays": [(array.dtype.str, array.shape) for array in arrays],
        }
        return [envelope.pack(tables), *(array.ravel().data for array in arrays)]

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
        apart = {n: self._array(a) for n, a in node.attributes.items() if type(a) is np.ndarray}
        rest = {n: None if n in apart or n == "bodies" else a for n, a in node.attributes.items()}
        attributes = self._text(rest), apart, [self._body(body) for body in node.bodies]
        inputs = self._numbers(node.inputs)
        self._values.update(zip(node.outputs, itertools.count(len(self._values))))
        outputs = [
            (self._text(value.type), None if value.known is None else self._array(value.known))
            for value in node.outputs
        ]
        return node.operator.name, attributes, inputs, outputs, node.is_static

    def _body(self, body: Graph) -> tuple[Any, ...]:
        level = self._level(None, body.nodes, body.outputs.values())
        inputs = dict(zip(body.inputs, self._numbers(body.inputs.values()), strict=True))
        return body.name, level, inputs, list(body.outputs)

    def _numbers(self, values: Iterable[Value]) -> list[int]:
        try:
            return [self._values[value] for value in values]
        except KeyError as error:
            raise GraphError(f"{error} is neither given nor made") from None

    def _text(self, data: Any) -> int:
        return self._texts.setdefault(attribute_json.to_text(data), len(self._texts))

    def _array(self, array: Array) -> int:
        if type(array) is not np.ndarray or array.dtype.kind not in NUMERIC_KINDS:
            raise GraphError(f"a {type(array).__name__} is no array of numbers")
        return self._arrays.setdefault(id(array), (len(self._arrays), array))[0]


class _Deserializer:
    def __init__(self, tables: Mapping[str, Any], data: memoryview, given: Sequence[Value]) -> None:
        self._values, self._origin = list(given), user_line()
        self._texts = [attribute_json.from_text(text) for text in tables["texts"]]
        self._arrays, start = [], 0
        for dtype, shape in tables["arrays"]:
            array = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape).copy()
            array.setflags(write=False)
            self._arrays.append(array)
            start += array.nbytes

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
