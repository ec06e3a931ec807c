"""`@df.operator`: a Python function as a node."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from dataflow.actors.behavior import Behavior, Mapping
from dataflow.actors.wiring import Environment
from dataflow.graph.meta import bind_ports
from dataflow.graph.node import Node
from dataflow.graph.operator import Operator
from dataflow.graph.tokens import conform
from dataflow.graph.types import ANY, declare_type
from dataflow.graph.value import Value


def operator(
    function: Callable[..., Any] | None = None,
    /,
    *,
    shape: Iterable[int | None] | None = None,
    dtype: Any = None,
) -> Any:
    """Make a function of tokens usable as a node. `shape` and `dtype` declare what it returns."""
    if function is None:
        return functools.partial(operator, shape=shape, dtype=dtype)
    title = function.__name__.strip("<>")
    signature = inspect.signature(function)
    declared = ANY
    if shape is not None or dtype is not None:
        declared = declare_type(title, shape, "float32" if dtype is None else dtype)

    def behavior(node: Node, environment: Environment) -> Behavior:
        return Mapping(
            lambda *tokens: conform("its output", declared, function(*tokens)), len(node.inputs), 1
        )

    ports = tuple(signature.parameters)
    record = Operator(title, ports, lambda *_: declared, behavior=behavior, runs_user_code=True)

    @functools.wraps(function)
    def call(*args: Any, name: str | None = None, **kwargs: Any) -> Value:
        return record(*bind_ports(title, signature, args, kwargs).args, name=name)

    return call
