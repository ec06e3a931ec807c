"""Tensors, in JSON or in Triton's binary form, to tokens and back.

KServe has no complex datatype, so such a number travels as two floats along a last axis.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.graph.types import Array, TokenType
from dataflow.server.json_encoding import array_bytes, array_from, to_json
from dataflow.server.refusal import Refusal, expect, known, read_shape, shown, whole

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
BYTES = "BYTES"
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    **{kind: {int} for kind in "iu"},
    **{kind: {int, float} for kind in "fc"},
}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def datatype_of(type_: TokenType) -> str:
    if not type_.is_array:
        return BYTES
    dtype = type_.dtype
    return f"FP{min(64, np.finfo(dtype).bits)}" if dtype.kind in "fc" else _DATATYPES[dtype]


def shape_of(type_: TokenType, *, stacked: bool = False) -> list[int] | None:
    """As metadata gives it, with -1 for a size that varies. None if the rank varies."""
    if not type_.is_array:
        return [-1 if stacked else 1]
    if type_.shape is None:
        return None
    sizes = [-1 if n is None else n for n in type_.shape]
    return [-1] * stacked + sizes + [2] * (type_.dtype.kind == "c")


def read_tensor(where: str, tensor: dict[str, Any], data: memoryview | None) -> Array | bytes:
    """`data` is its part of the body, if it is binary."""
    datatype = known(tensor.get("datatype"), [*_DTYPES, BYTES], "datatype")
    shape = read_shape(tensor.get("shape"), f"{where}: 'shape'")
    if data is not None and tensor.get("data") is not None:
        raise Refusal(400, f"{where} has both 'data' and 'binary_data_size'; give one")
    elements = None if data is not None else expect(tensor.get("data"), list, f"{where}: 'data'")
    if datatype == BYTES:
        return _read_bytes(where, shape, elements, data)
    dtype, count = _DTYPES[datatype], math.prod(shape)
    if data is None:
        array = _from_json(f"{where}: 'data'", _flattened(elements or []), dtype, datatype)
        if array.size != count:
            raise Refusal(
                400,
                f"{where}: shape {list(shape)} has {count} elements, but 'data' has {array.size}",
            )
    elif len(data) == count * dtype.itemsize:
        array = array_from(data, dtype)
    else:
        raise Refusal(
            400,
            f"{where}: {datatype} of shape {list(shape)} takes {count * dtype.itemsize} bytes, "
            f"but 'binary_data_size' is {len(data)}",
        )
    try:
        return array.reshape(shape)
    except ValueError:  # empty, with other sizes whose product overflows
        raise Refusal(400, f"{where}: shape {shown(list(shape))} is too large") from None


def read_raw(where: str, port: TokenType, data: bytes) -> Array | bytes:
    """A tensor that comes with no header, so its length must settle its shape."""
    if not port.is_array:
        return data
    dtype, shape = _DTYPES[datatype_of(port)], shape_of(port)
    if shape is None or shape.count(-1) > 1:
        raise Refusal(
            400, f"{where} takes {port}, so bytes alone do not tell its shape; put JSON before them"
        )
    try:
        return array_from(data, dtype).reshape(shape)
    except ValueError:
        raise Refusal(
            400, f"{where} takes {datatype_of(port)} of shape {shape}, got {len(data)} bytes"
        ) from None


def read_json(where: str, port: TokenType, value: Any) -> Any:
    """A token from a JSON value: a number, or lists of them, if the port takes an array."""
    if not port.is_array or isinstance(value, np.ndarray):
        return value
    shape, first = [], value
    while type(first) is list:
        shape.append(len(first))
        first = first[0] if first else None
    elements = [value]
    for size in shape:
        if not all(type(row) is list and len(row) == size for row in elements):
            raise Refusal(400, f"{where} takes {port}, got lists of different lengths")
        elements = [element for row in elements for element in row]
    array = _from_json(f"{where} takes {port}; its JSON", elements, port.dtype, port.dtype.name)
    return array.reshape(read_shape(shape, f"{where}: the shape"))


def as_token(where: str, port: TokenType, tensor: Array | bytes) -> Any:
    """The protocol states each datatype, so none is converted."""
    given = BYTES if isinstance(tensor, bytes) else _DATATYPES[tensor.dtype]
    if port.dtype is object and isinstance(tensor, bytes):
        try:
            return tensor.decode()
        except UnicodeDecodeError:
            raise Refusal(400, f"{where} takes BYTES as UTF-8 text, got other bytes") from None
    if port.dtype is not object and given != datatype_of(port):
        raise Refusal(400, f"{where} has the datatype {datatype_of(port)}, got {given}")
    if isinstance(tensor, bytes) or not port.is_array:
        return tensor
    array = tensor
    if port.dtype.kind == "c":
        if tensor.shape[-1:] != (2,):
            raise Refusal(
                400,
                f"{where} is complex, so its last axis holds the real and imaginary parts and has "
                f"size 2, got the shape {list(tensor.shape)}",
            )
        array = np.ascontiguousarray(tensor).view(np.result_type(tensor, np.complex64))[..., 0]
    if port.shape == () and array.shape == (1,):  # Triton has no scalars
        return array.reshape(())
    if not port.admits_shape(array.shape):
        raise Refusal(400, f"{where} has the shape {shape_of(port)}, got {list(tensor.shape)}")
    return array


def _flattened(elements: list[Any]) -> list[Any]:
    while elements and all(type(each) is list for each in elements):
        elements = [element for row in elements for element in row]
    return elements


def _from_json(where: str, elements: list[Any], dtype: np.dtype[Any], datatype: str) -> Array:
    allowed = _JSON_TYPES[dtype.kind]
    if not set(map(type, elements)) <= allowed:
        spelt = _NOT_FINITE if float in allowed else ()
        elements = [float(each) if each in spelt else whole(each) for each in elements]
        for each in elements:
            if type(each) not in allowed:
                raise Refusal(400, f"{where} holds {shown(each)}, which is not {datatype}")
    try:
        with np.errstate(over="raise"):
            return np.array(elements, dtype)
    except (OverflowError, FloatingPointError):
        raise Refusal(400, f"{where} holds a number outside {datatype}'s range") from None


def _read_bytes(
    where: str, shape: tuple[int, ...], elements: list[Any] | None, data: memoryview | None
) -> bytes:
    listed = _flattened(elements or [])
    if math.prod(shape) != 1 or (data is None and len(listed) != 1):
        raise Refusal(400, f"{where}: a BYTES tensor is one token, so it must hold one element")
    if data is None:
        return expect(listed[0], str, f"{where}: an element").encode(errors="replace")
    if len(data) < 4 or int.from_bytes(data[:4], "little") != len(data) - 4:
        raise Refusal(
            400, f"{where}: the element's length disagrees with a 'binary_data_size' of {len(data)}"
        )
    return bytes(data[4:])


@attrs.define
class ReplyTensor:
    """One tensor of a reply."""

    fields: dict[str, Any]
    data: bytes = b""

    def note(self, **parameters: Any) -> None:
        self.fields.setdefault("parameters", {}).update(parameters)


def write_tensor(
    name: str, type_: TokenType, tokens: Sequence[Any], *, stacked: bool, binary: bool
) -> ReplyTensor:
    output = ReplyTensor({"name": name, "datatype": datatype_of(type_)})
    if output.fields["datatype"] == BYTES:
        _write_elements(output, [_element(token) for token in tokens], binary)
    else:
        array = _stack(output, type_, tokens) if stacked else np.asarray(tokens[0])
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], axis=-1)
        array = array.astype(_DTYPES[output.fields["datatype"]], copy=False)
        output.fields["shape"] = array.shape
        if binary:
            output.data = array_bytes(array)
        else:
            output.fields["data"] = array.ravel().tolist()
    if binary:
        output.note(binary_data_size=len(output.data))
    return output


def _stack(output: ReplyTensor, type_: TokenType, tokens: Sequence[Array]) -> Array:
    if not tokens:
        return np.zeros((0, *((0,) if type_.shape is None else type_.sizes)), type_.dtype)
    shapes = [np.shape(token) for token in tokens]
    if len(set(shapes)) == 1:
        return np.stack(tokens)
    # Tokens that differ in shape cannot be stacked, so they are joined into one.
    output.note(token_shapes=to_json(shapes))
    if all(shapes) and len({shape[1:] for shape in shapes}) == 1:
        return np.concatenate(tokens)[None]
    return np.concatenate([np.ravel(token) for token in tokens])[None]


def _element(token: Any) -> bytes:
    if isinstance(token, bytes):
        return token
    return (token if isinstance(token, str) else to_json(token)).encode(errors="backslashreplace")


def _write_elements(output: ReplyTensor, elements: list[bytes], binary: bool) -> None:
    output.fields["shape"] = [len(elements)]
    if binary:
        output.data = b"".join(len(each).to_bytes(4, "little") + each for each in elements)
        return
    try:
        output.fields["data"] = [each.decode() for each in elements]
    except UnicodeDecodeError:
        output.fields["data"] = [base64.b64encode(each).decode() for each in elements]
        output.note(encoding="base64")
