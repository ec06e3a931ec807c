"""Translate a body, node by node."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from dataflow.errors import GraphError
from dataflow.graph.meta import open_scope
from dataflow.graph.operator import as_value
from dataflow.graph.types import Array
from dataflow.graph.value import Value
from dataflow.onnx.model import Body, OnnxNode
from dataflow.onnx.translate.registry import TRANSLATORS, Tensors, Translator, unsupported

Names: TypeAlias = dict[str, Value | Array]
"""What a body can read. A weight stays an array until a node first uses it."""


class _Located(GraphError):
    """It names its ONNX node, so the nodes around that one need not add theirs."""


def node_name(onnx_name: str) -> str:
    """An ONNX name as one part of a node path: `/encoder/0/Conv` becomes `encoder.0.Conv`."""
    return ".".join(filter(None, onnx_name.split("/"))) or "node"


def translate_body(body: Body, names: Names) -> list[Value]:
    """Add the body's nodes to the current scope, and return its outputs."""
    for node in body.nodes:
        try:
            with open_scope(node_name(node.name or node.schema.name), None, ()):
                results = _translate(node, names)
        except _Located:
            raise
        except GraphError as error:
            raise _Located(f"{node}: {error}") from error.__cause__
        except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
            raise _Located(
                f"{node}: its inputs and attributes do not fit together ({error}); "
                "check the shapes given to the model"
            ) from error
        names.update(results)
    return [_value(names, name) for name in body.outputs]


def _value(names: Names, name: str) -> Value:
    if isinstance(names[name], np.ndarray):
        names[name] = as_value(names[name])
    return names[name]


def _translate(node: OnnxNode, names: Names) -> dict[str, Value]:
    inputs = [_value(names, name) if name else None for name in node.inputs]
    _check_dtypes(node.schema, inputs)
    translator = TRANSLATORS[node.schema.name]
    attributes = {
        name: _closure(attribute, names) if isinstance(attribute, Body) else attribute
        for name, attribute in _covered_attributes(node, translator).items()
    }
    made = translator(node, *inputs, **attributes)
    results = [made] if isinstance(made, Value | Tensors) else made
    if extra := list(filter(None, node.outputs[len(results) :])):
        raise unsupported(f"its output {extra[0]!r}")
    return {name: value for name, value in zip(node.outputs, results, strict=False) if name}


def _closure(body: Body, around: Names) -> functools.partial[list[Value]]:
    """A translator gets a body as a function that translates it."""
    return functools.partial(translate_body, body, {**around, **body.weights})


def _covered_attributes(node: OnnxNode, translator: Translator) -> dict[str, Any]:
    covered = _parameters(translator)
    for name, attribute in node.attributes.items():
        if name not in covered and not _is_default(node.schema, name, attribute):
            raise unsupported(f"{name}={attribute!r:.60}")
    return {name: attribute for name, attribute in node.attributes.items() if name in covered}


@functools.cache
def _parameters(translator: Translator) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(translator).parameters


def _is_default(schema: onnx.defs.OpSchema, name: str, attribute: Any) -> bool:
    default = schema.attributes[name].default_value
    plain = attribute.encode() if isinstance(attribute, str) else attribute
    return bool(default.type) and plain == onnx.helper.get_attribute_value(default)


def _check_dtypes(schema: onnx.defs.OpSchema, inputs: Sequence[Value | None]) -> None:
    """NumPy would promote a mixture that ONNX forbids, and so hide a wrong dtype."""
    ports = schema.inputs
    settled: dict[str, np.dtype[Any]] = {}
    for index, value in enumerate(inputs):
        if not isinstance(value, Value):
            continue
        port = ports[min(index, len(ports) - 1)]
        expected = settled.setdefault(port.type_str, value.dtype)
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        if f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" not in port.types:
            raise GraphError(f"its input {port.name} cannot be {value.dtype}; cast it in the model")
        if value.dtype != expected:
            raise GraphError(
                f"its input {port.name} must be {expected} like those before it, "
                f"got {value.dtype}; cast it in the model"
            )
