"""A graph as a pickle, for another process that has the same release. A saved graph is what lasts.

Python nodes travel by cloudpickle. The rules are mixins, since a cluster needs Ray's own copy of
that library: each copy recognises only the classes that it has sent itself.
"""

from __future__ import annotations

import importlib
import io
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import cloudpickle
import numpy as np

from dataflow.graph.generic import KERNELS, GenericRecord, expansion_of
from dataflow.graph.node import Node, OperatorRecord, nested_nodes
from dataflow.graph.operator import Operator
from dataflow.graph.ports import Ports
from dataflow.graph.registry import OPERATORS
from dataflow.graph.types import NUMERIC_KINDS

_OPERATOR_HOMES = ("ops", "flow", "signal", "onnx.translate")
"""Importing these registers every built-in operator. The slowest comes last."""


class ValueRules(pickle.Pickler):
    """Keeps the identity of what is compared with `is`, and keeps read-only arrays so."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and _would_turn_writable(value):
            return np.ndarray, (value.shape, value.dtype, value.tobytes())
        if isinstance(value, np.dtype) and value.kind in NUMERIC_KINDS:
            return np.dtype, (value.str,)
        if isinstance(value, Operator) and OPERATORS.get(value.name) is value:
            return _built_in, (value.name,)
        return super().reducer_override(value)


class GraphRules(ValueRules):
    """Leaves out each node's inputs, since following them would recurse as deep as the graph."""

    unwired: list[Node]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Ports):  # a graph's own way would start another pickle
            return object.__reduce_ex__(value, pickle.HIGHEST_PROTOCOL)
        if not isinstance(value, Node):
            return super().reducer_override(value)
        self.unwired.append(value)
        fields = attrs.asdict(value, recurse=False) | {"inputs": ()}
        return object.__new__, (Node,), fields, None, None, _fill


class _Pickler(GraphRules, cloudpickle.Pickler):  # type: ignore[misc]
    pass


def dumps(graph: Ports, kind: type[GraphRules] = _Pickler) -> bytes:
    """The graph, with the kernels that are registered for it."""
    types = set(_generic_types(graph.nodes))
    kernels = {key: kernel for key, kernel in KERNELS.items() if key[1] in types}
    file = io.BytesIO()
    pickler = kind(file, pickle.HIGHEST_PROTOCOL)
    pickler.unwired = []
    pickler.dump((graph, kernels))
    while pickler.unwired:
        nodes, pickler.unwired = pickler.unwired, []
        pickler.dump([(node, node.inputs) for node in nodes])
    pickler.dump([])
    return file.getvalue()


def loads(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    graph, kernels = unpickler.load()
    while wiring := unpickler.load():
        for node, inputs in wiring:
            node.inputs = inputs
    KERNELS.update(kernels)
    return graph


def _would_turn_writable(array: Any) -> bool:
    """NumPy's own pickle keeps the flag only for an array that it can hand over as one buffer."""
    is_buffer = array.dtype.kind in NUMERIC_KINDS and array.flags.forc
    return not (array.flags.writeable or array.dtype.hasobject or is_buffer)


def _fill(node: Node, fields: dict[str, Any]) -> None:
    for name, field in fields.items():
        object.__setattr__(node, name, field)


def _built_in(name: str) -> OperatorRecord:
    for home in _OPERATOR_HOMES:
        if name not in OPERATORS:
            importlib.import_module(f"dataflow.{home}")
    return OPERATORS[name]


def _generic_types(nodes: Iterable[Node]) -> Iterator[str]:
    for node in nested_nodes(nodes):
        if isinstance(node.operator, GenericRecord):
            yield node.operator.declared.type_name
        if (expansion := expansion_of(node)) is not None:
            yield from _generic_types(expansion.nodes)
