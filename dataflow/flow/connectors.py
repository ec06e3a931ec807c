"""From a class with `read` or `commit` to its nodes, which `sources.py` and `sinks.py` explain."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.flow import inspection
from dataflow.flow.definition import Definition, PythonOperator
from dataflow.flow.sinks import batches_of
from dataflow.flow.sources import tokens_of
from dataflow.graph.meta import open_scope
from dataflow.graph.names import user_line
from dataflow.graph.node import Value
from dataflow.graph.tracing import TRACER
from dataflow.graph.types import ANY, TokenType

_PARAMETERS = {"read": ("position",), "commit": ("tokens", "count"), "committed": ()}


def recognised(where: str, definition: Definition) -> Definition:
    """As a source or a sink class, if that is what it is. Any other stays as it is."""
    code, policy = definition.code, definition.policy
    if not definition.is_class or inspection.has_call_method(code):
        return definition
    entries = [name for name in ("read", "commit") if hasattr(code, name)]
    if not entries:
        return definition
    entry = entries[0]
    for name in ("read",) if entry == "read" else ("commit", "committed"):
        _check_method(where, getattr(code, name, None), name)
    kept = "position" if entry == "read" else "count"
    problems = [
        (len(entries) > 1, "is a source, and one with `commit` is a sink; make two classes"),
        (definition.state, f"has no state but its {kept}; leave out state="),
        (hasattr(code, "flush"), "is never flushed; leave out `flush`"),
        (
            policy.fallback or policy.concurrency > 1 or definition.streaming or definition.pure,
            "takes no fallback=, concurrency=, streaming= or pure=; use retries=",
        ),
        (entry == "read" and not definition.outputs, "gives tokens; leave out outputs=()"),
        (
            entry == "commit" and definition.outputs not in ({}, {"output": ANY}),
            "gives no tokens; leave out outputs=, shape= and dtype=",
        ),
        (entry == "commit" and policy.restarts, "would lose a batch in a restart; use retries="),
    ]
    for is_wrong, problem in problems:
        if is_wrong:
            raise GraphError(f"{where}: a class with `{entry}` {problem}")
    outputs = definition.outputs if entry == "read" else {}
    return attrs.evolve(definition, entry=entry, state=(), outputs=outputs)


def output_types(definition: Definition) -> tuple[TokenType, ...]:
    """A source's own node gives lists of tokens."""
    return tuple(ANY if definition.entry == "read" else x for x in definition.outputs.values())


def add_nodes(
    record: PythonOperator, operands: Sequence[Any], attributes: Mapping[str, Any], name: str | None
) -> tuple[Value, ...]:
    definition = record.definition
    if definition.entry == "__call__":
        return record.apply(operands, attributes, name).outputs
    where = f"{definition.title} ({user_line()})"
    if TRACER.get() is not None:
        raise GraphError(
            f"{where}: a class with `{definition.entry}` belongs to the whole stream; "
            "use it outside the branch, loop or keyed function"
        )
    is_fed = any(isinstance(each, Value) and not each.node.is_static for each in operands)
    if definition.entry == "commit" and not is_fed:
        raise GraphError(f"{where}: expected a value whose tokens it is to commit, got none")
    with open_scope(definition.title, name, operands):
        if definition.entry == "commit":
            return record.apply([batches_of(operands)], {}, "commit").outputs
        return tokens_of(record.apply([], {}, "read").outputs, definition.outputs.values())


def _check_method(where: str, method: Any, name: str) -> None:
    parameters = ("self", *_PARAMETERS[name])
    is_plain = inspect.isfunction(method) and not inspection.is_generator(method)
    try:
        if is_plain:
            inspection.without_context(method).bind(*parameters)
    except TypeError:
        is_plain = False
    if not is_plain:
        raise GraphError(
            f"{where}: a class with no __call__ is a source or a sink, and this one needs a method "
            f"`{name}({', '.join(parameters)})` that does not yield"
        )
