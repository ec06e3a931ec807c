"""What identifies the nodes whose work a replay takes from the recording.

Such a node's recorded results hold only for what it was asked then. Its tokens are compared call by
call. The rest of the question is in its signature: a class's settings, and its constant arguments.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from dataflow.actors.policy import Policy
from dataflow.actors.values import is_atom
from dataflow.compiler.plan import Plan
from dataflow.flow import inspection
from dataflow.flow.definition import Definition, PythonOperator, is_recorded
from dataflow.flow.sinks import COMMIT_GATE
from dataflow.flow.timing import DROP_OLDEST, INTERRUPT, LATEST, MERGE
from dataflow.graph.graph import Graph
from dataflow.graph.node import Node, nested_nodes
from dataflow.streams import codec

Digest: TypeAlias = Callable[[Any], int]

_SCALARS = (str, bytes, int, float, complex, type(None))


@attrs.frozen
class Signature:
    reads: list[str]
    """The value at each input port."""
    arguments: dict[str, int]
    """Digests of its settings by name, and of its constant inputs by port number. What is shared
    on purpose, such as a client or a list to be filled, has `NO_DIGEST`."""
    code: int
    """A digest of its bytecode, which means something only under the same Python."""
    pure_parts: int = codec.NO_DIGEST
    """The same, for the rest of its bodies, if it is a branch, a loop or `keyed`."""
    fallback: int = codec.NO_DIGEST
    """The same, for its fallback."""
    timeout: float | None = None
    only_supervised: bool = False
    """It would be pure, but for its retries, timeout, limit, batches or concurrency."""
    retries: int = 0
    retry_if: int = codec.NO_DIGEST
    """A digest of that function's bytecode."""


def signatures(plan: Plan) -> dict[str, Signature]:
    """By path, for the nodes that are recorded, that depend on timing, or that interrupt."""
    return plan.derive(_signatures)


def _signatures(plan: Plan) -> dict[str, Signature]:
    return {
        node.path: _signature(node, plan.statics.constants)
        for node in single_nodes(plan).values()
        if is_recorded(node)
        or node.operator in (MERGE, LATEST, DROP_OLDEST, INTERRUPT, COMMIT_GATE)
    }


def single_nodes(plan: Plan) -> dict[str, Node]:
    """By path, the nodes that are actors of their own."""
    return {unit.name: unit.node for unit in plan.units if unit.node is not None}


def definition_of(node: Node) -> Definition | None:
    return node.operator.definition if isinstance(node.operator, PythonOperator) else None


def _signature(node: Node, constants: Mapping[Any, Any]) -> Signature:
    definition, reads = definition_of(node), [value.path for value in node.inputs]
    given = {**node.attributes} if definition is None else _settings(definition)
    if is_recorded(node):
        given |= {str(port): constants[v] for port, v in enumerate(node.inputs) if v in constants}
    arguments = {name: _setting_digest(each) for name, each in given.items()}
    if definition is None:
        if not node.bodies:
            return Signature(reads, arguments, codec.digest(node.operator.name))
        return Signature(reads, arguments, *_body_digests(node, constants))
    policy = definition.policy
    bare = attrs.evolve(definition, policy=Policy(blocking=policy.blocking))
    is_source = all(value.node.is_static for value in node.inputs)
    return Signature(
        reads,
        arguments,
        _bytecode(definition.code),
        fallback=codec.NO_DIGEST if policy.fallback is None else _bytecode(policy.fallback),
        timeout=policy.timeout,
        retries=policy.retries,
        retry_if=codec.NO_DIGEST if policy.retry_if is None else _bytecode(policy.retry_if),
        only_supervised=bool(node.outputs) and bare.is_pure(as_source=is_source),
    )


def _body_digests(node: Node, constants: Mapping[Any, Any]) -> tuple[int, int]:
    """Of the code of the impure nodes that it holds, and of all else in its bodies.

    None of that is run, so what a replay would see for itself outside a body has to be here: where
    each node's inputs come from, what the bodies return, and how a failure is dealt with.
    """
    code: list[object] = [node.operator.name]
    parts: list[object] = [output_paths(body) for body in node.bodies]
    for inner in (each for body in node.bodies for each in nested_nodes(body.nodes)):
        if not is_recorded(inner):
            parts.append(describe(inner, _setting_digest, _bytecode))
            continue
        signature, definition = _signature(inner, constants), definition_of(inner)
        code.append(signature.code)
        parts += inner.path, attrs.evolve(signature, code=0), [str(v.type) for v in inner.outputs]
        parts.append(definition and definition.policy.restarts)
    return codec.digest(code), codec.digest(repr(parts))


def _settings(definition: Definition) -> dict[str, Any]:
    if not definition.is_class:
        return {}
    args, kwargs = definition.settings
    bound = inspection.without_context(definition.code).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _setting_digest(setting: Any) -> int:
    try:
        return codec.digest(setting) if _is_fixed(setting) else codec.NO_DIGEST
    except RecursionError:
        return codec.NO_DIGEST


def _is_fixed(setting: Any) -> bool:
    """Whether it only says something. An empty container or an object is there to be changed."""
    if isinstance(setting, dict | list | set | frozenset | tuple):
        parts = setting.values() if isinstance(setting, dict) else setting
        return (isinstance(setting, tuple) or bool(setting)) and all(map(_is_fixed, parts))
    if dataclasses.is_dataclass(setting) or attrs.has(type(setting)):
        return type(setting).__hash__ is not None  # it is frozen
    return isinstance(setting, np.ndarray) or is_atom(setting)


def _bytecode(code: Any) -> int:
    """Blind to comments, layout and the names of locals, and not to the scalars of a closure."""
    return codec.digest(list(_code_parts(code)))


def _code_parts(code: Any) -> Iterator[Any]:
    if isinstance(code, types.CodeType):
        yield code.co_code, code.co_names
        for constant in code.co_consts:
            yield from _code_parts(constant)
    elif isinstance(code, functools.partial):
        for part in (code.func, *code.args, *code.keywords.values()):
            yield from _code_parts(part)
    elif inspect.isclass(code):
        for method in filter(inspect.isfunction, vars(code).values()):
            yield from _code_parts(method)
    elif inspect.isfunction(function := inspect.unwrap(getattr(code, "__func__", code))):
        yield from _code_parts(function.__code__)
        with contextlib.suppress(ValueError):  # a cell is empty
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            yield [each for each in (*cells, *(function.__defaults__ or ())) if _is_scalar(each)]
    else:
        yield code if _is_scalar(code) or isinstance(code, tuple | frozenset) else name_of(code)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS)


def describe(node: Node, digest: Digest, code_of: Callable[[Any], object]) -> str:
    """Its path, operator, attributes, wiring, types and code, as text for a hash."""
    attributes = {key: digest(each) for key, each in sorted(node.attributes.items())}
    parts: list[object] = [node.path, node.operator.name, attributes]
    parts += [value.path for value in node.inputs], [str(value.type) for value in node.outputs]
    parts += map(output_paths, node.bodies)
    if (definition := definition_of(node)) is not None:
        parts += code_of(definition.code), digest(definition.settings)
    return repr(parts)


def output_paths(graph: Graph) -> list[tuple[str, str]]:
    return sorted((name, value.path) for name, value in graph.outputs.items())


def name_of(code: Any) -> str:
    return str(getattr(code, "__qualname__", type(code).__qualname__))
