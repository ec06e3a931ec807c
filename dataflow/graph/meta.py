"""Meta-operators: a function that builds a subgraph, used as one node.

Its nodes go straight into the caller's graph, under the call's name. No scheduler ever sees the
nesting, so it cannot change a result.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.names import CURRENT_SCOPE, NameScope, new_label, user_line
from dataflow.graph.node import Value
from dataflow.graph.operator import as_value
from dataflow.graph.signatures import signature_of
from dataflow.graph.tracing import TRACER


@contextlib.contextmanager
def open_scope(default: str, name: str | None, operands: Iterable[Any]) -> Iterator[None]:
    """Name the nodes made in the block as parts of one. If it raises, they are taken out again."""
    label = new_label(default, name)
    entered = CURRENT_SCOPE.set(NameScope(label))
    try:
        yield
    except BaseException:
        owners = {each.node.owner for each in operands if isinstance(each, Value)}
        for owner in {tracer.members} if (tracer := TRACER.get()) else owners:
            owner.remove_scope(label)
            if label.scope is None:
                owner.names.give_back_number(default, label)
        if label.scope is not None:
            label.scope.names.taken.remove(label.name)
            label.scope.names.give_back_number(default, label)
        raise
    finally:
        CURRENT_SCOPE.reset(entered)


def bind_ports(
    operator: str, signature: inspect.Signature, args: Iterable[Any], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise GraphError(
            f"{operator} ({user_line()}): {error}; its ports are {list(signature.parameters)}, "
            "given by position or by name"
        ) from None


def meta_operator(build: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of values usable as one node, which takes an optional `name=`.

    A NumPy array among the arguments becomes a constant. Other arguments arrive as they are.
    """
    signature = signature_of(build)
    default = getattr(build, "__name__", type(build).__name__).strip("<>")

    @functools.wraps(build)
    def call(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
        bind_ports(default, signature, args, kwargs)
        with open_scope(default, name, [*args, *kwargs.values()]):
            return build(*map(_lifted, args), **{k: _lifted(v) for k, v in kwargs.items()})

    return call


def _lifted(argument: Any) -> Any:
    return as_value(argument) if isinstance(argument, np.ndarray) else argument
