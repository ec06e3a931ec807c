"""Translate a body, node by node.

A node goes to its translator, or else to its function's body, or else becomes a generic node. Sizes
that vary are expressions, which translators work with as they do with numbers. If one needs what no
expression covers, such as a rank or an axis that the data decides, the node is *deferred*: it is
translated at each firing instead, with that firing's tokens as constants.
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
from dataflow.graph.gradient import Expansion
from dataflow.graph.meta import open_scope
from dataflow.graph.node import Value
from dataflow.graph.operator import as_value, constant
from dataflow.graph.registry import register
from dataflow.graph.tracing import TRACER
from dataflow.graph.types import Array, TokenType, type_of
from dataflow.kernels.ir.sizes import Varies, is_fixed
from dataflow.onnx import limits
from dataflow.onnx.functions import function_body, has_function, present_only
from dataflow.onnx.model import DAMAGED, Context, ModelBody, OnnxNode, PackedTensor, numpy_dtype
from dataflow.onnx.naming import node_name
from dataflow.onnx.read import read_node
from dataflow.onnx.translate.contrib import call_contrib
from dataflow.onnx.translate.elements import sizes_in
from dataflow.onnx.translate.halves import Halves
from dataflow.onnx.translate.opaque import generic_node, inferred_types
from dataflow.onnx.translate.random import RANDOM_OPERATORS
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
from dataflow.onnx.translate.stored import check_packed, drop_replaced, unpacked

Names: TypeAlias = MutableMapping[str, Operand | Array | PackedTensor | Callable[[], Value] | None]
"""What a body can read. Until a node of it first does, a weight stays an array, and a port may be
a function that adds its checks. So those go into the branch that needs them."""
Operands: TypeAlias = Sequence[Operand | None]


def translate_model(
    body: ModelBody,
    given: Mapping[str, Value | Array | Callable[[], Value]],
    lift: Callable[[Array], Value] = constant,
    state: Mapping[str, Value] = {},
    watch: Callable[[Value], None] | None = None,
) -> list[Value]:
    """Add the nodes of a model's graph to the current scope, and return its outputs.

    `state` has what each state's output held before. `watch` is shown each result whose sizes vary.
    """
    results = _Walk(lift, state, watch).body(body, {**body.weights, **body.packed, **given})
    if not all(isinstance(result, Value) for result in results):
        raise unsupported("an output that is a sequence")
    return [as_value(result) for result in results]


@attrs.define
class _Walk:
    """One translation, and how much of the limits it has used."""

    lift: Callable[[Array], Value] = constant
    """Makes a value of a weight."""
    state: Mapping[str, Value] = {}
    watch: Callable[[Value], None] | None = None
    progress: Progress = attrs.Factory(Progress)
    found: dict[tuple[Any, ...], Sequence[Any]] = attrs.Factory(dict)
    """The results of the nodes that start a symbol, since only one such node makes sizes equal."""
    halves: Halves = attrs.Factory(Halves)
    lifted: list[Value] = attrs.Factory(list)
    """The weights that the unfinished bodies have read."""
    depth: int = 0
    folded_bytes: int = 0
    located: GraphError | None = None
    """The error that names its ONNX node, so that the nodes around that one do not add theirs."""

    def body(self, body: ModelBody, names: Names) -> list[Any]:
        first = len(self.lifted)
        self.depth += 1
        try:
            limits.check_nesting(self.depth - 1)
            for node in body.nodes:
                names.update(self._located(node, names))
        finally:
            self.depth -= 1
        results = [self._look_up(names, name) for name in body.outputs]
        if body.nodes and body.nodes[0].context.weights:
            drop_replaced(self.lifted[first:], results)
        del self.lifted[first:]
        return results

    def _lifted(self, array: Array) -> Value:
        self.lifted.append(self.lift(array))
        return self.lifted[-1]

    def _look_up(self, names: Names, name: str) -> Operand | None:
        found = names[name] if name else None
        if isinstance(found, np.ndarray):
            found = names[name] = self._lifted(found)
        elif isinstance(found, PackedTensor):
            found = names[name] = unpacked(found)
        elif callable(found):
            found = names[name] = found()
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
                for result in checked.values() if self.watch else ():
                    if isinstance(result, Value) and None in (result.type.shape or ()):
                        self.watch(result)  # type: ignore[misc]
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
        check_packed(node, inputs)
        for attribute in node.attributes.values():
            if isinstance(attribute, onnx.TensorProto):
                numpy_dtype(attribute.data_type)  # it was left unread, and is refused by name
        results: Sequence[Any]
        if node.operator == "Constant" and isinstance(node.attributes.get("value"), np.ndarray):
            results = [self._lifted(node.attributes["value"])]
        elif node.operator == "Constant" and isinstance(node.attributes.get("value"), PackedTensor):
            results = [unpacked(node.attributes["value"])]
        elif node.operator in node.context.functions:
            results = self._expanded(node, inputs)
        elif node.standard is None and node.operator in TRANSLATORS:
            add = functools.partial(call_contrib, node)
            results = self.halves.translated(node, _tensors(inputs), add)
        elif node.standard is None or not is_supported(node.standard):
            results = generic_node(node, _tensors(inputs))
        elif node.bodies or _has_sequences(node, inputs):
            results = self._standard(node, inputs, names)
        else:
            add = functools.partial(self._standard, node, names=names)
            results = self.halves.translated(node, inputs, add)
        if extra := list(filter(None, node.outputs[len(results) :])):
            raise unsupported(f"its output {extra[0]!r}")
        return {name: result for name, result in zip(node.outputs, results, strict=False) if name}

    def _standard(self, node: OnnxNode, inputs: Operands, names: Names) -> Sequence[Any]:
        is_random = node.operator in RANDOM_OPERATORS
        can_wait = not (node.bodies or is_random or _has_sequences(node, inputs))
        if can_wait and any(x.type.shape is None for x in inputs if isinstance(x, Value)):
            return _deferred(node, _tensors(inputs), "the rank of an input depends on the tokens")
        try:
            if node.operator not in TRANSLATORS:
                return self._expanded(node, inputs)
            if node.operator != "NonZero":
                return self._translated(node, inputs, names)
            if (key := (node.operator, TRACER.get(), id(inputs[0]))) not in self.found:
                self.found[key] = self._translated(node, inputs, names)
            return self.found[key]
        except (Undecided, Varies) as error:
            if not can_wait:
                raise
            return _deferred(node, _tensors(inputs), str(error).partition(";")[0])

    def _translated(self, node: OnnxNode, inputs: Operands, names: Names) -> Sequence[Operand]:
        translator = TRANSLATORS[node.operator]
        attributes = {
            name: Subgraph(each, self._body_of(node, each, names), self.progress)
            if isinstance(each, ModelBody)
            else each
            for name, each in _covered_attributes(node, translator).items()
        }
        made = translator(node, *inputs, **attributes)
        return [made] if isinstance(made, Value | Tensors) else made

    def _body_of(self, node: OnnxNode, body: ModelBody, names: Names) -> Callable[..., list[Any]]:
        """A branch that gives an empty constant for a state means to leave that state as it is.

        That is how a merged decoder's step marks the caches that only its prefill fills.
        """
        call = functools.partial(self._call, body, names)
        if node.operator != "If" or self.depth > 1:
            return call

        def kept(output: str, result: Any) -> Any:
            is_dummy = isinstance(result, Value) and result.node.is_static and result.size == 0
            return self.state.get(output, result) if is_dummy else result

        return lambda: [kept(*pair) for pair in zip(node.outputs, call(), strict=False)]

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
        return self.body(body, ChainMap({**body.weights, **body.packed, **given}, around))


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


def _has_sequences(node: OnnxNode, inputs: Operands) -> bool:
    gives_one = all(each.startswith("seq") for each in node.schema.outputs[0].types)
    return gives_one or any(isinstance(each, Tensors) for each in inputs)


def _tensors(inputs: Operands) -> list[Value | None]:
    if any(isinstance(each, Tensors) for each in inputs):
        raise unsupported("a sequence as its input")
    return [each if isinstance(each, Value) else None for each in inputs]


def _checked(result: Operand | None) -> Operand:
    """Within the limits, and a constant if it is the same for all the sizes that it reads."""
    if result is None:
        raise GraphError(f"one of its outputs is never made; {DAMAGED}")
    if not isinstance(result, Value) or result.type.shape is None:
        return result
    limits.check_tensor("its output", result.shape, result.dtype.itemsize)
    is_open = result.known is None and result.dtype.kind in "ib"
    found = sizes_in(result) if is_open else None
    if found is None or None in found or not is_fixed(*found):  # type: ignore[arg-type]
        return result
    return constant(np.array(found, result.dtype).reshape(result.type.sizes))


def _folded_bytes(result: Operand) -> int:
    """What compiling will allocate for it, if constants alone decide it."""
    if not isinstance(result, Value) or not result.node.is_static:
        return 0
    return int((result.size or 0) * result.dtype.itemsize)


def _deferred(node: OnnxNode, inputs: Sequence[Value | None], reason: str) -> list[Value | None]:
    proto = present_only(node, inputs)
    types = inferred_types(node, inputs)
    given = [each for each in inputs if each is not None]
    text, opset = proto.SerializeToString(), node.context.opset
    return [
        DEFERRED(*given, node=text, opset=opset, part=part, type=type_, reason=reason)
        if name
        else None
        for part, (name, type_) in enumerate(zip(node.outputs, types, strict=True))
    ]


@functools.lru_cache(maxsize=4096)
def _parsed(text: bytes, opset: int) -> OnnxNode:
    return read_node(onnx.NodeProto.FromString(text), Context(opset))


def _expand_deferred(*given: Value, node: bytes, opset: int, part: int, **_: Any) -> Operand:
    parsed, values = _parsed(node, opset), iter(given)
    inputs = [next(values) if name else None for name in parsed.inputs]
    return _checked(_Walk().node(parsed, inputs, {})[parsed.outputs[part]])


def _run_deferred(
    *tokens: Any, node: bytes, opset: int, part: int, type: TokenType, **_: Any
) -> Array:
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
"""One output of a standard ONNX node, whose inputs are named by their places.

Its `reason` is for reports. Graphs that an earlier release saved have none.
"""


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
