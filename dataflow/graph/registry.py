"""Built-in operators by name, so that a value can use operators defined in the layers above it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dataflow.graph.operator import Operator

OPERATORS: dict[str, Operator] = {}
FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What builds the nodes for a NumPy function, such as "numpy.linalg.solve", or for an index."""


def is_built_in(operator: Operator) -> bool:
    """Whether its name and a node's attributes say all that there is to it."""
    registered = OPERATORS.get(operator.name)
    return operator is registered or (operator.has_bodies and type(operator) is type(registered))


def register(operator: Operator) -> Operator:
    if operator.name in OPERATORS:
        raise ValueError(f"two built-in operators are named {operator.name!r}")
    OPERATORS[operator.name] = operator
    return operator
