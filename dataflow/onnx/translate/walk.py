"""Translate a body, node by node.

A node goes to its translator, or else to its function's body, or else becomes a generic node. If
a translator needs what only the tokens have, such as a shape that varies, the node is *deferred*:
it is translated at each firing instead, with that firing's tokens as constants.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import onnx

from dataflow.errors import GraphError
from dataflow.graph.folding import known_elements
from dataflow.graph.gradient import Expansion
from dataflow.graph.meta import open_scope
from dataflow.graph.operator import as_value, constant
from dataflow.graph.registry import register
from dataflow.graph.types import Array, TokenType, type_of
from dataflow.graph.value import Value
from dataflow.onnx import limits
from dataflow.onnx.functions import function_body, has_function, present_only
from dataflow.onnx.model import DAMAGED, Context, ModelBody, OnnxNode, numpy_dtype
from dataflow.onnx.naming import node_name
from dataflow.onnx.read import read_node
from dataflow.onnx.translate.opaque import generic_node, inferred_types
from dataflow.onnx.translate.registry import (
    TRANSLATORS,
    Operand,
    Progress,
    Stated,
    Subgraph,
    Tensors,
    Translator,
    Undecided,
    known,
    unsupported,
)

Names: TypeAlias = MutableMapping[str, Operand | Array | None]
"""What a body can read. A weight stays an array until a node first uses it."""
Operands: TypeAlias = Sequence[Operand | None]


def translate_model(
    body: ModelBody, given: Mapping[str, Value | Array], lift: Callable[[Array], Value] = constant
) -> list[Value]:
    """Add the nodes of a model's graph to the current scope, and return its outputs."""
    results = _Walk(lift).body(body, {**body.weights, **given})
    if not all(isinstance(result, Value) for result in results):
        raise unsupported("an output that is a sequence")
    return [as_value(result) for result in results]


@attrs.define
class _Walk:
    """One translation, and how much of the limits it has used."""

    lift: Callable[[Array], Value] = constant
    """Makes a value of a weight."""
    progress: Progress = attrs.Factory(Progress)
    depth: int = 0
    folded_bytes: int = 0
    located: GraphError | None = None
    """The error that names its ONNX node, so that the nodes around that one do not add theirs."""

    def body(self, body: ModelBody, names: Names) -> list[Any]:
        self.depth += 1
        try:
            limits.check_nesting(self.depth - 1)
            for node in body.nodes:
                names.update(self._located(node, names))
        finally:
            self.depth -= 1
        return [self._look_up(names, name) for name in body.outputs]

    def _look_up(self, names: Names, name: str) -> Operand | None:
        found = names[name] if name else None
        if isinstance(found, np.ndarray):
            found = names[name] = self.lift(found)
        return found

    def _located(self, node: OnnxNode, names: Names) -> dict[str, Operand]:
        try:
            with open_scope(node_name(node.proto.name or node.proto.op_type), None, ()):
                results = self.node(
                    node, [self._look_up(names, name) for name in node.inputs], names
                )
                checked = {name: _checked(result) for name, result in results.items()}
                self.folded_bytes += sum(map(_folded_bytes, checked.values()))
                limits.check_weights(self.folded_bytes)
                return checked
        except GraphError as error:
            if error is self.located:
                raise
            self.located = type(error)(f"{node}: {error}")
            raise self.located from error.__cause__
        except _MISFITS as error:
            self.located = GraphError(
                f"{node}: its inputs and attributes do not fit together ({error}); "
                "check the shapes given to the model"
            )
            raise self.located from error

    def node(self, node: OnnxNode, inputs: Operands, names: Names) -> dict[str, Operand]:
        self.progress.nodes += 1
        limits.check_nodes(self.progress.nodes)
        if node.standard is not None:
            _check_inputs(node.standard, inputs)
        for attribute in node.attributes.values():
            if isinstance(attribute, onnx.TensorProto):
                numpy_dtype(attribute.data_type)  # it was left unread, and is refused by name
        results: Sequence[Any]
        if node.operator == "Constant" and isinstance(node.attributes.get("value"), np.ndarray):
            results = [self.lift(node.attributes["value"])]
        elif node.operator in node.context.functions:
            results = self._expanded(node, inputs)
        elif node.standard is not None and is_supported(node.standard):
            results = self._standard(node, inputs, names)
        else:
            results = generic_node(node, _tensors(inputs))
        if extra := list(filter(None, node.outputs[len(results) :])):
            raise unsupported(f"its output {extra[0]!r}")
        return {name: result for name, result in zip(node.outputs, results, strict=False) if name}

    def _standard(self, node: OnnxNode, inputs: Operands, names: Names) -> Sequence[Any]:
        can_wait = not (node.bodies or _has_sequences(node, inputs))
        if can_wait and _needs_tokens([x.type for x in inputs if isinstance(x, Value)]):
            return _deferred(node, _tensors(inputs), None)
        try:
            if node.operator not in TRANSLATORS:
                return self._expanded(node, inputs)
            return self._translated(node, inputs, names)
        except Undecided as error:
            if not can_wait:
                raise
            return _deferred(node, _tensors(inputs), error.shape)

    def _translated(self, node: OnnxNode, inputs: Operands, names: Names) -> Sequence[Operand]:
        translator = TRANSLATORS[node.operator]
        attributes = {
            name: Subgraph(each, functools.partial(self._call, each, names), self.progress)
            if isinstance(each, ModelBody)
            else each
            for name, each in _covered_attributes(node, translator).items()
        }
        made = translator(node, *inputs, **attributes)
        return [made] if isinstance(made, Value | Tensors) else made

    def _expanded(self, node: OnnxNode, inputs: Operands) -> list[Any]:
        body = function_body(node, [x.type if isinstance(x, Value) else None for x in inputs])
        if body is None:
            is_fixed = all(x.type.is_fixed for x in inputs if isinstance(x, Value))
            raise (GraphError if is_fixed else Undecided)(
                "ONNX does not define it for these inputs and attributes; check them"
            )
        absent = [None] * (len(body.inputs) - len(inputs))
        try:
            made = iter(self._call(body, {}, *inputs, *absent))
        except GraphError as error:
            raise type(error)(f"in its function, {error}") from error.__cause__
        return [next(made, None) if name else None for name in node.outputs]

    def _call(self, body: ModelBody, around: Names, *operands: Operand | None) -> list[Any]:
        if len(operands) != len(body.inputs):
            raise GraphError(f"its body takes {list(body.inputs)}, got {len(operands)}; {DAMAGED}")
        given = dict(zip(body.inputs, operands, strict=True))
        return self.body(body, ChainMap({**body.weights, **given}, around))


_MISFITS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


def is_supported(schema: onnx.defs.OpSchema) -> bool:
    return schema.name in TRANSLATORS or has_function(schema)


def _needs_tokens(types: Sequence[TokenType]) -> bool:
    """Translators need ranks, and beside an empty axis a -1 cannot stand for one that varies."""
    return any(t.shape is None or (0 in t.shape and None in t.shape) for t in types)


def _has_sequences(node: OnnxNode, inputs: Operands) -> bool:
    gives_one = all(each.startswith("seq") for each in node.schema.outputs[0].types)
    return gives_one or any(isinstance(each, Tensors) for each in inputs)


def _tensors(inputs: Operands) -> list[Value | None]:
    if any(isinstance(each, Tensors) for each in inputs):
        raise unsupported("a sequence as its input")
    return [each if isinstance(each, Value) else None for each in inputs]


def _checked(result: Operand | None) -> Operand:
    """Within the limits, and a constant if it holds only the fixed sizes of a varying shape."""
    if result is None:
        raise GraphError(f"one of its outputs is never made; {DAMAGED}")
    if not isinstance(result, Value) or result.type.shape is None:
        return result
    limits.check_tensor("its output", result.shape, result.dtype.itemsize)
    elements = known_elements(result) if result.known is None else None
    return (
        result
        if elements is None or None in elements
        else constant(elements.tolist(), result.dtype).reshape(elements.shape)
    )


def _folded_bytes(result: Operand) -> int:
    """What compiling will allocate for it, if constants alone decide it."""
    if not isinstance(result, Value) or not result.node.is_static:
        return 0
    return int((result.size or 0) * result.dtype.itemsize)


def _deferred(node: OnnxNode, inputs: Sequence[Value | None], shape: Any) -> list[Value | None]:
    proto = present_only(node, inputs)
    types = inferred_types(node, inputs)
    if shape is not None:
        types[0] = TokenType(shape, types[0].dtype)
    given = [each for each in inputs if each is not None]
    text, opset = proto.SerializeToString(), node.context.opset
    return [
        DEFERRED(*given, node=text, opset=opset, part=part, type=type_) if name else None
        for part, (name, type_) in enumerate(zip(node.outputs, types, strict=True))
    ]


@functools.lru_cache(maxsize=4096)
def _parsed(text: bytes, opset: int) -> OnnxNode:
    return read_node(onnx.NodeProto.FromString(text), Context(opset))


def _expand_deferred(*given: Value, node: bytes, opset: int, part: int, **_: Any) -> Operand:
    parsed, values = _parsed(node, opset), iter(given)
    inputs = [next(values) if name else None for name in parsed.inputs]
    return _checked(_Walk().node(parsed, inputs, {})[parsed.outputs[part]])


def _run_deferred(*tokens: Any, node: bytes, opset: int, part: int, type: TokenType) -> Array:
    parsed = _parsed(node, opset)

    def translate() -> Array:
        made = _expand_deferred(*map(constant, tokens), node=node, opset=opset, part=part)
        return known("output", made)

    try:
        result = contextvars.Context().run(translate)  # outside any scope or body being built
    except GraphError as error:
        raise ValueError(f"{parsed.operator}: {error}") from None
    if not type.overlaps(type_of(result)):
        raise ValueError(f"{parsed.operator} should give {type}, but gave {type_of(result)}")
    return result


DEFERRED = register(
    Stated(
        "onnx_node",
        ("*inputs",),
        lambda *_, type, **__: type,
        kernel=_run_deferred,
        gradient=Expansion(_expand_deferred),
    )
)
"""One output of a standard ONNX node, whose inputs are named by their places."""


def _covered_attributes(node: OnnxNode, translator: Translator) -> dict[str, Any]:
    covered = _parameters(translator)
    if any(each.kind is each.VAR_KEYWORD for each in covered.values()):
        return dict(node.attributes)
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


def _check_inputs(schema: onnx.defs.OpSchema, inputs: Operands) -> None:
    """NumPy would promote a mixture that ONNX forbids, and so hide a wrong dtype."""
    ports = schema.inputs
    settled: dict[str, np.dtype[Any]] = {}
    for index, value in enumerate(inputs):
        port = ports[min(index, len(ports) - 1)]
        if isinstance(value, Tensors) and not any("seq" in each for each in port.types):
            raise GraphError(f"its input {port.name} cannot be a sequence; {DAMAGED}")
        if not isinstance(value, Value):
            continue
        expected = settled.setdefault(port.type_str, value.dtype)
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        if f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" not in port.types:
            raise GraphError(f"its input {port.name} cannot be {value.dtype}; cast it in the model")
        if value.dtype != expected and port.is_homogeneous:
            raise GraphError(
                f"its input {port.name} must be {expected} like those before it, "
                f"got {value.dtype}; cast it in the model"
            )
