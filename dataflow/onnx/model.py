"""A model file as plain, checked records."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import onnx

from dataflow.errors import GraphError
from dataflow.graph.types import ANY, NUMERIC_KINDS, Array, TokenType
from dataflow.onnx.limits import Unsupported
from dataflow.onnx.naming import PRODUCER, STATE_IN, STATE_OUT
from dataflow.onnx.ports import Interface, ModelPort

DAMAGED = "export or download the model again"
STANDARD_DOMAINS = ("", "ai.onnx")
SAVED_DOMAIN = "dataflow"
"""The domain of the nodes in a saved graph. Its version is that of the format."""
PACKED: Mapping[int, tuple[int, bool]] = {
    onnx.TensorProto.INT4: (4, True),
    onnx.TensorProto.UINT4: (4, False),
    onnx.TensorProto.INT2: (2, True),
    onnx.TensorProto.UINT2: (2, False),
}
"""The integers that share their bytes: their bits, and whether they have a sign."""


@attrs.frozen(eq=False)
class PackedTensor:
    """A stored tensor of those."""

    data: Array
    shape: tuple[int, ...]
    bits: int
    signed: bool


@attrs.frozen(eq=False)
class Context:
    """What gives a node its meaning: the standard opset, the file's functions and its types."""

    opset: int
    functions: Mapping[str, onnx.FunctionProto] = {}
    declared: Mapping[str, onnx.TypeProto] = {}
    large: Mapping[bytes, Array] = {}
    """The bytes of the large tensors, by the placeholders that the protobuf has for them."""
    weights: str | None = None
    """The type that `load_onnx` is to narrow weights to."""


@attrs.frozen(eq=False)
class OnnxNode:
    """One node of the file. An optional input or output that is left out has the name ''."""

    proto: onnx.NodeProto
    context: Context
    standard: onnx.defs.OpSchema | None
    attributes: Mapping[str, Any]
    """Numbers, text, arrays and bodies, with the schema's defaults filled in."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def operator(self) -> str:
        return operator_name(self.proto.domain, self.proto.op_type, self.proto.overload)

    @property
    def schema(self) -> onnx.defs.OpSchema:
        """For translators, which only ever see standard operators."""
        assert self.standard is not None
        return self.standard

    @property
    def bodies(self) -> list[ModelBody]:
        return [each for each in self.attributes.values() if isinstance(each, ModelBody)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and whatever its bodies take from around them."""
        return [*filter(None, self.inputs), *(n for body in self.bodies for n in body.captures)]

    def __str__(self) -> str:
        return f"{self.operator} node {known_as(self.proto.name, self.outputs)!r}"


@attrs.frozen(eq=False)
class ModelBody:
    """A graph or a function: the nodes that its outputs need, sorted."""

    nodes: tuple[OnnxNode, ...]
    weights: Mapping[str, Array]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...]
    """The names that it reads and does not define."""
    declared: Mapping[str, onnx.TypeProto]
    """What the file says of its ports' types."""
    packed: Mapping[str, PackedTensor] = {}
    """The weights that NumPy has no dtype for."""


@attrs.frozen(eq=False)
class ModelFile:
    """An input that is also among the body's weights has that weight as its default."""

    path: str
    inputs: Mapping[str, ModelPort]
    outputs: Mapping[str, ModelPort]
    body: ModelBody
    proto: onnx.ModelProto
    large: Mapping[bytes, Array]
    """As in `Context`."""

    @property
    def interface(self) -> Interface:
        defaults = {name: each for name, each in self.body.weights.items() if name in self.inputs}
        return Interface(self.inputs, self.outputs, defaults, self._exported_state)

    @property
    def _exported_state(self) -> dict[str, str] | None:
        if self.proto.producer_name != PRODUCER:
            return None
        stems = (name.removesuffix(STATE_OUT) for name in self.outputs if name.endswith(STATE_OUT))
        return {s + STATE_OUT: s + STATE_IN for s in stems if s + STATE_IN in self.inputs}


@contextlib.contextmanager
def blaming(subject: str, kind: type[GraphError] = GraphError) -> Iterator[None]:
    """Name the file in errors, and report what protobuf and NumPy choke on as damage."""
    try:
        yield
    except GraphError as error:
        raise kind(f"{subject}: {error}") from error.__cause__
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        MemoryError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise kind(f"{subject}: it is damaged ({error!r:.200}); {DAMAGED}") from error


def operator_name(domain: str, op_type: str, overload: str = "") -> str:
    name = str(op_type) if domain in STANDARD_DOMAINS else f"{domain}.{op_type}"
    return f"{name}:{overload}" if overload else name


def known_as(name: str, outputs: Iterable[str]) -> str:
    """What messages call a node: many have no name of their own."""
    return name or next(filter(None, outputs), "")


def is_numeric(element_type: int) -> bool:
    """Whether NumPy itself has the type, and it is one of numbers."""
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise GraphError(f"{element_type} is not an ONNX element type; export the model again")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    return dtype.kind in NUMERIC_KINDS and dtype.isbuiltin == 1


def numpy_dtype(element_type: int) -> np.dtype[Any]:
    if not is_numeric(element_type):
        raise Unsupported(
            f"{onnx.TensorProto.DataType.Name(element_type)} tensors are not supported; "
            "export the model with floats of 16 to 64 bits, integers and booleans"
        )
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def token_type(declared: onnx.TypeProto) -> TokenType:
    """`ANY` if the file says nothing."""
    if (kind := declared.WhichOneof("value")) not in (None, "tensor_type"):
        raise Unsupported(f"a value of {kind} is not supported here; export it as tensors")
    tensor = declared.tensor_type
    if not tensor.elem_type:
        return ANY
    # Some exporters write -1 for a dimension that varies.
    dims = tensor.shape.dim
    shape = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims)
    return TokenType(
        tuple(shape) if tensor.HasField("shape") else None, numpy_dtype(tensor.elem_type)
    )


def type_proto(type_: TokenType) -> onnx.TypeProto:
    if not type_.is_array:
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(type_.dtype)
    return onnx.helper.make_tensor_type_proto(element, type_.shape)
