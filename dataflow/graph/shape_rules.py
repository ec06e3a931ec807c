"""How a generic operator finds the types of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs

from dataflow.errors import GraphError, choices
from dataflow.graph.types import ANY, TokenType, declare_type

Ports: TypeAlias = Mapping[str, TokenType | None]
"""The type on each input port, or None if it is absent."""
Types: TypeAlias = tuple[TokenType, ...]


class TypeRule:
    def infer(self, ports: Ports, attributes: Mapping[str, Any], outputs: int) -> Types:
        raise NotImplementedError


@attrs.frozen
class SameAsInputs(TypeRule):
    def infer(self, ports: Ports, attributes: Mapping[str, Any], outputs: int) -> Types:
        return tuple(type_ for type_ in ports.values() if type_ is not None)


@attrs.frozen
class SameAsInput(TypeRule):
    port: int | str

    def infer(self, ports: Ports, attributes: Mapping[str, Any], outputs: int) -> Types:
        name = dict(enumerate(ports)).get(self.port) if isinstance(self.port, int) else self.port
        type_ = None if name is None else ports.get(name)
        if type_ is None:
            given = [port for port, each in ports.items() if each is not None]
            raise GraphError(
                f"its shape rule copies input {self.port!r}, which it was not given; "
                + choices(self.port, given)
            )
        return (type_,) * outputs


@attrs.frozen
class FixedTypes(TypeRule):
    """The types that one node had. For other input shapes, only the dtypes are known."""

    inputs: Mapping[str, TokenType]
    outputs: Types

    def infer(self, ports: Ports, attributes: Mapping[str, Any], outputs: int) -> Types:
        given = {port: type_ for port, type_ in ports.items() if type_ is not None}
        if given == self.inputs:
            return self.outputs
        if _dtypes(given) == _dtypes(self.inputs):
            return tuple(TokenType(None, type_.dtype) for type_ in self.outputs)
        return (ANY,) * outputs


def _dtypes(ports: Mapping[str, TokenType]) -> dict[str, str]:
    return {port: str(type_.dtype) for port, type_ in ports.items()}


@attrs.frozen
class ShapeRule(TypeRule):
    """A user's `shape_rule=` and `dtype=`."""

    shapes: Callable[..., Any] | TypeRule | None
    dtypes: tuple[Any, ...] | None

    @classmethod
    def declare(cls, where: str, shapes: Any, dtype: Any, outputs: int) -> TypeRule:
        if not (shapes is None or callable(shapes) or isinstance(shapes, TypeRule)):
            raise GraphError(f"{where}: expected a function as shape_rule=, got {shapes!r}")
        if dtype is None:
            return cls(shapes, None)
        dtypes = dtype if isinstance(dtype, list | tuple) else [dtype] * outputs
        if len(dtypes) != outputs:
            raise GraphError(f"{where}: expected one dtype or {outputs}, got {dtype!r}")
        return cls(shapes, tuple(declare_type(where, None, each).dtype for each in dtypes))

    def infer(self, ports: Ports, attributes: Mapping[str, Any], outputs: int) -> Types:
        if isinstance(self.shapes, TypeRule):
            types = self.shapes.infer(ports, attributes, outputs)
        elif self.shapes is None or any(t is not None and t.shape is None for t in ports.values()):
            types = (ANY,) * outputs
        else:
            types = _called(self.shapes, ports, attributes)
        if self.dtypes is None or len(types) != outputs:
            return types
        return tuple(
            TokenType(None if dtype is bytes or dtype is object else type_.shape, dtype)
            for type_, dtype in zip(types, self.dtypes, strict=True)
        )


def _called(rule: Callable[..., Any], ports: Ports, attributes: Mapping[str, Any]) -> Types:
    given = [None if type_ is None else type_.shape for type_ in ports.values()]
    try:
        shapes = rule(*given, **attributes)
    except Exception as error:
        raise GraphError(
            f"its shape rule refused the shapes {given}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(shapes, list | tuple) or any(isinstance(each, int) for each in shapes):
        raise GraphError(
            f"expected a list with one shape for each output from its shape rule, got {shapes!r}; "
            "write [shape] for one output"
        )
    dtype = next((type_.dtype for type_ in ports.values() if type_ is not None), "float32")
    return tuple(declare_type("its shape rule", shape, dtype) for shape in shapes)
