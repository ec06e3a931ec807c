"""Programs and tokens as bytes, between a driver and its own workers, which trust each other."""

from __future__ import annotations

import contextlib
import io
import pickle
import traceback
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from ray import cloudpickle

from dataflow.compiler.pipeline import make_plan
from dataflow.compiler.plan import Plan
from dataflow.errors import GraphError, InputError
from dataflow.flow.definition import PythonOperator
from dataflow.graph import pickling
from dataflow.graph.node import nested_nodes
from dataflow.recording.errors import recorded_error
from dataflow.streams import codec

PackedToken: TypeAlias = tuple[str, tuple[int, ...], bytes] | bytes
"""One token. NumPy's own pickling of a small array costs several times as much."""

_CloudPickler: Any = cloudpickle.Pickler


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _ShippingPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def pack(token: Any) -> PackedToken:
    if type(token) is np.ndarray and token.dtype.kind in "biufc":
        return token.dtype.str, token.shape, token.tobytes()
    return dumps(token)


def unpack(packed_token: PackedToken) -> Any:
    if isinstance(packed_token, bytes):
        return pickle.loads(packed_token)
    dtype, shape, data = packed_token
    return np.ndarray(shape, dtype, data)


def pack_all(kind: str, tokens: Mapping[str, Any]) -> dict[str, PackedToken]:
    packed = {}
    for name, token in tokens.items():
        try:
            packed[name] = pack(token)
        except Exception as error:
            raise InputError(
                f"{kind} {name!r} cannot be sent to a worker: {error}; give plain data"
            ) from None
    return packed


def unpack_all(packed: Mapping[str, PackedToken]) -> dict[str, Any]:
    return {name: unpack(packed_token) for name, packed_token in packed.items()}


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
    """The graph, with the codecs that are registered, but no machine code."""
    settings = plan.backend, plan.wiring.bounds
    try:
        return dumps((pickling.dumps(plan.graph, _GraphPickler), settings, codec.CODECS))
    except Exception as error:
        raise GraphError(
            f"cannot send {_culprit(plan)} to the workers: {error}; make locks, files and "
            "connections in a class node's `open`, so that they need not travel"
        ) from error


def unpack_program(data: bytes) -> Plan:
    """Compile for this processor."""
    graph, settings, codecs = pickle.loads(data)
    codec.CODECS.update(codecs)
    return make_plan(pickling.loads(graph), *settings)


class _ShippingPickler(pickling.ValueRules, _CloudPickler):  # type: ignore[misc]
    pass


class _GraphPickler(pickling.GraphRules, _CloudPickler):  # type: ignore[misc]
    pass


def _culprit(plan: Plan) -> str:
    for node in nested_nodes(plan.graph.nodes):
        code = node.operator.definition if isinstance(node.operator, PythonOperator) else None
        try:
            dumps((code, None if node.bodies else node.attributes))
        except Exception:
            return str(node)
    return f"graph {plan.graph.name!r}"
