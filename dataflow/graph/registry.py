"""Built-in operators by name, for saved graphs and for the layers below their definitions."""

from __future__ import annotations

from typing import TypeVar

from dataflow.graph.array_methods import OPERATOR_CALLS
from dataflow.graph.node import OperatorRecord

OPERATORS: dict[str, OperatorRecord] = {}
_Operator = TypeVar("_Operator", bound=OperatorRecord)


def is_built_in(operator: OperatorRecord) -> bool:
    """Whether its name and a node's attributes say all that there is to it."""
    registered = OPERATORS.get(operator.name)
    return operator is registered or (operator.has_bodies and type(operator) is type(registered))


def register(operator: _Operator) -> _Operator:
    if operator.name in OPERATORS:
        raise ValueError(f"two built-in operators are named {operator.name!r}")
    OPERATORS[operator.name] = OPERATOR_CALLS[operator.name] = operator
    return operator
