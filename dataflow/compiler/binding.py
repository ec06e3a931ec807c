"""Give each generic node the kernel that is registered for it now."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from dataflow.actors.values import unshare
from dataflow.errors import GraphError
from dataflow.graph.bodies import BodySet, live_nodes, working_nodes
from dataflow.graph.evaluator import BodyEvaluator
from dataflow.graph.generic import KERNELS, GenericRecord
from dataflow.graph.graph import Graph
from dataflow.graph.lowering import can_lower_body, lower_body
from dataflow.graph.node import Node, Value
from dataflow.graph.tokens import conform
from dataflow.graph.tracing import traced_by
from dataflow.kernels.backend import NATIVE, NUMPY, Backend


def bind_kernels(nodes: Sequence[Node], backend: Backend) -> None:
    """Bind `nodes`, which belong to a private copy, and the nodes in their bodies."""
    missing: dict[str, list[Node]] = {}
    with traced_by(None):
        _bind_all(nodes, backend, (), missing)
    if missing:
        lines = [_describe_missing(name, users) for name, users in missing.items()]
        raise GraphError(
            "\n  ".join([f"no kernel is registered for the {backend.name} back end for:", *lines])
            + '\nAdd each with df.register_kernel("numpy", type_name, function), '
            "which serves both back ends."
        )


def _describe_missing(type_name: str, users: list[Node]) -> str:
    more = f" and {len(users) - 1} more" if users[1:] else ""
    only = "; it has only a native kernel" if (NATIVE.name, type_name) in KERNELS else ""
    return f"{type_name!r}, used by {users[0]}{more}{only}"


def _bind_all(
    nodes: Sequence[Node],
    backend: Backend,
    expanding: tuple[str, ...],
    missing: dict[str, list[Node]],
) -> None:
    """A native kernel may use its own type, which then means the NumPy kernel."""
    for node in nodes:
        for body in node.bodies:
            _bind_all(live_nodes(body), backend, expanding, missing)
        if not isinstance(record := node.operator, GenericRecord) or _is_bound(record):
            continue
        name = record.declared.type_name
        if backend.expands_kernels and (backend.name, name) in KERNELS and name not in expanding:
            body = _expand(node, record, KERNELS[backend.name, name])
            _bind_all(live_nodes(body), backend, (*expanding, name), missing)
            _bind_expansion(node, record, body)
        elif (NUMPY.name, name) in KERNELS:
            _bind_function(node, record, KERNELS[NUMPY.name, name])
        else:
            missing.setdefault(name, []).append(node)


def _is_bound(record: GenericRecord) -> bool:
    """A program that is compiled again, as for `gradients`, keeps the kernels that it has."""
    return record.expansion is not None or getattr(record.kernel, "func", None) is _call


def _bind_function(node: Node, record: GenericRecord, function: Callable[..., Any]) -> None:
    node.operator = attrs.evolve(record, kernel=functools.partial(_call, node, record, function))


def _call(
    node: Node, record: GenericRecord, function: Callable[..., Any], /, *tokens: Any, **stated: Any
) -> list[Any]:
    own = list(map(unshare, tokens))
    return _conformed(node, _one_each(node, function(*record.spread(own), **stated)))


def _expand(node: Node, record: GenericRecord, function: Callable[..., Any]) -> Graph:
    def build(operands: list[Value]) -> Sequence[Any]:
        return _one_each(node, function(*record.spread(operands), **node.attributes))

    bodies = BodySet(node.inputs)
    try:
        bodies.trace("native", build)
    except Exception as error:
        raise GraphError(f"{node}: its native kernel failed: {error}") from error
    (body,), captures = bodies.close()
    others = [each for each in working_nodes(body) if each.operator.kernel is None]
    if culprits := [*(value.node for value in captures), *others]:
        raise GraphError(
            f"{node}: its native kernel uses {culprits[0]}; "
            "it may use only `ops`, on its own inputs and on arrays"
        )
    body.contents.members.holder = node
    return body


def _bind_expansion(node: Node, record: GenericRecord, body: Graph) -> None:
    for value, result in zip(node.outputs, body.outputs.values(), strict=True):
        if not value.type.overlaps(result.type):
            raise GraphError(
                f"{node}: its shape rule gives {value.type} for {value.path!r}, "
                f"but its native kernel gives {result.type}; make them agree"
            )
        if value.type.admits(result.type):
            value.type = result.type
    evaluate = BodyEvaluator(body)
    node.operator = attrs.evolve(
        record,
        expansion=body,
        kernel=lambda *tokens, **_: _conformed(node, evaluate(tokens)),
        lower=lambda builder, /, *tensors, **_: lower_body(builder, body, tensors),
        lowerable=lambda _: (
            bool(node.outputs) and can_lower_body(body, [value.type for value in node.outputs])
        ),
    )


def _one_each(node: Node, returned: Any) -> Sequence[Any]:
    ports = node.operator.outputs
    if len(ports) < 2:
        return [returned] * len(ports)
    if not isinstance(returned, tuple | list) or len(returned) != len(ports):
        got = len(returned) if isinstance(returned, tuple | list) else type(returned).__name__
        raise ValueError(f"expected a tuple with a result for each of {list(ports)}, got {got}")
    return returned


def _conformed(node: Node, results: Sequence[Any]) -> list[Any]:
    ports = zip(node.operator.outputs, node.outputs, results, strict=True)
    return [conform(f"its output {port!r}", value.type, token) for port, value, token in ports]
