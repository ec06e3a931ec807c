"""A model file as plain, checked records."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import onnx

from dataflow.errors import GraphError
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType


@attrs.frozen
class Port:
    """A model's input or output, and the symbolic name of each axis that has one."""

    type: TokenType
    symbols: Mapping[int, str]


@attrs.frozen(eq=False)
class OnnxNode:
    """One node of the file. An optional input or output that is left out has the name ''."""

    name: str
    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    """Numbers, text, arrays and bodies, with the schema's defaults filled in."""

    @property
    def reads(self) -> list[str]:
        """Its inputs, and whatever its bodies take from around them."""
        bodies = [each for each in self.attributes.values() if isinstance(each, Body)]
        return [*filter(None, self.inputs), *(name for body in bodies for name in body.captures)]

    def __str__(self) -> str:
        return f"{self.schema.name} node {known_as(self.name, self.outputs)!r}"


@attrs.frozen(eq=False)
class Body:
    """The model's graph, or a branch of it: the nodes that its outputs need, producers first."""

    nodes: tuple[OnnxNode, ...]
    weights: Mapping[str, Array]
    outputs: tuple[str, ...]
    captures: tuple[str, ...]
    """The names that it reads and does not define."""


@attrs.frozen(eq=False)
class Model:
    """An input that is also among the body's weights has that weight as its default."""

    path: str
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    body: Body


def known_as(name: str, outputs: Iterable[str]) -> str:
    """What messages call a node: many have no name of their own."""
    return name or next(filter(None, outputs), "")


def numpy_dtype(element_type: int) -> np.dtype[Any]:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise GraphError(f"{element_type} is not an ONNX element type; export the model again")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if dtype.kind not in NUMERIC_KINDS or dtype.isbuiltin != 1:
        raise GraphError(
            f"{onnx.TensorProto.DataType.Name(element_type)} tensors are not supported; "
            "export the model with floats of 16 to 64 bits, integers and booleans"
        )
    return dtype
