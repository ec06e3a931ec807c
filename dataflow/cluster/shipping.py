"""Programs and tokens as bytes, between a driver and its own workers, which trust each other."""

from __future__ import annotations

import contextlib
import importlib
import io
import pickle
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np
from ray import cloudpickle

from dataflow.compiler.plan import Plan, make_plan
from dataflow.errors import GraphError, InputError
from dataflow.flow.definition import PythonOperator
from dataflow.graph.generic import KERNELS, GenericRecord, expansion_of
from dataflow.graph.graph import Graph
from dataflow.graph.node import Node, nested_nodes
from dataflow.graph.operator import Operator
from dataflow.graph.registry import OPERATORS
from dataflow.program import Program
from dataflow.replaying.script import recorded_error
from dataflow.streams import codec

Parcel: TypeAlias = tuple[str, tuple[int, ...], bytes] | bytes
"""One token. NumPy's own pickling of a small array costs several times as much."""

_CloudPickler: Any = cloudpickle.Pickler
_OPERATOR_HOMES = ("ops", "flow", "signal", "onnx.translate")
"""Importing these registers every built-in operator. The slowest comes last."""


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def pack(token: Any) -> Parcel:
    if type(token) is np.ndarray and token.dtype.kind in "biufc":
        return token.dtype.str, token.shape, token.tobytes()
    return dumps(token)


def unpack(parcel: Parcel) -> Any:
    if isinstance(parcel, bytes):
        return pickle.loads(parcel)
    dtype, shape, data = parcel
    return np.ndarray(shape, dtype, data)


def pack_all(kind: str, tokens: Mapping[str, Any]) -> dict[str, Parcel]:
    parcels = {}
    for name, token in tokens.items():
        try:
            parcels[name] = pack(token)
        except Exception as error:
            raise InputError(
                f"{kind} {name!r} cannot be sent to a worker: {error}; give plain data"
            ) from None
    return parcels


def unpack_all(parcels: Mapping[str, Parcel]) -> dict[str, Any]:
    return {name: unpack(parcel) for name, parcel in parcels.items()}


def pack_error(error: BaseException) -> bytes:
    """With its cause, whose traceback becomes a note."""
    cause, pickled, described = error.__cause__, None, None
    if cause is not None:
        with contextlib.suppress(Exception):
            pickled = dumps(cause)
        where = "".join(traceback.format_tb(cause.__traceback__))
        notes = [*getattr(cause, "__notes__", ()), f"On the worker:\n{where}".rstrip()]
        described = type(cause).__module__, type(cause).__qualname__, str(cause), notes
    return dumps((error, pickled, described))


def unpack_error(data: bytes) -> Any:
    error, pickled, described = pickle.loads(data)
    if described is not None:
        try:
            error.__cause__ = pickle.loads(pickled)
            error.__cause__.__notes__ = described[-1]
        except Exception:  # many an error's class does not survive pickling
            error.__cause__ = recorded_error(*described)
    return error


def pack_program(plan: Plan) -> bytes:
    """The graph, with the kernels and codecs that are registered for it, but no machine code."""
    types = set(_generic_types(plan.graph.nodes))
    kernels = {key: kernel for key, kernel in KERNELS.items() if key[1] in types}
    settings = plan.backend, plan.wiring.capacity, plan.wiring.max_capacity
    file = io.BytesIO()
    pickler = _GraphPickler(file)
    try:
        pickler.dump((plan.graph, settings, kernels, codec.CODECS))
        while pickler.unwired:
            nodes, pickler.unwired = pickler.unwired, []
            pickler.dump([(node, node.inputs) for node in nodes])
        pickler.dump([])
    except Exception as error:
        raise GraphError(
            f"cannot send {_culprit(plan)} to the workers: {error}; make locks, files and "
            "connections in a class node's `open`, so that they need not travel"
        ) from error
    return file.getvalue()


def unpack_program(data: bytes) -> Plan:
    """Compile for this processor."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    graph, settings, kernels, codecs = unpickler.load()
    while wiring := unpickler.load():
        for node, inputs in wiring:
            node.inputs = inputs
    KERNELS.update(kernels)
    codec.CODECS.update(codecs)
    return make_plan(graph, *settings)


class _Pickler(_CloudPickler):  # type: ignore[misc]
    """Keeps the identity of what is compared with `is`, and keeps read-only arrays so."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and _would_turn_writable(value):
            return np.ndarray, (value.shape, value.dtype, value.tobytes())
        if isinstance(value, np.dtype) and value.kind in "biufc":
            return np.dtype, (value.str,)
        if isinstance(value, Operator) and OPERATORS.get(value.name) is value:
            return _built_in, (value.name,)
        if isinstance(value, Graph | Program):  # they refuse any other pickler
            return object.__reduce_ex__(value, pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


class _GraphPickler(_Pickler):
    """Leaves out each node's inputs, since following them would recurse as deep as the graph."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.unwired: list[Node] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return super().reducer_override(value)
        self.unwired.append(value)
        fields = attrs.asdict(value, recurse=False) | {"inputs": ()}
        return object.__new__, (Node,), fields, None, None, _fill


def _would_turn_writable(array: Any) -> bool:
    """NumPy's own pickle keeps the flag only for an array that it can hand over as one buffer."""
    is_buffer = array.dtype.kind in "biufc" and array.flags.forc
    return not (array.flags.writeable or array.dtype.hasobject or is_buffer)


def _fill(node: Node, fields: dict[str, Any]) -> None:
    for name, field in fields.items():
        object.__setattr__(node, name, field)


def _built_in(name: str) -> Operator:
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


def _culprit(plan: Plan) -> str:
    for node in nested_nodes(plan.graph.nodes):
        code = node.operator.definition if isinstance(node.operator, PythonOperator) else None
        try:
            dumps((code, None if node.bodies else node.attributes))
        except Exception:
            return str(node)
    return f"graph {plan.graph.name!r}"
