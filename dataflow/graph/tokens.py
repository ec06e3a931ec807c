"""Turn what a user's code hands over into a token: checked against its type, and immutable."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dataflow.actors.values import ATOMS, seal
from dataflow.errors import InputError
from dataflow.graph.conversion import MASK_REMEDY, converted
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType, has_masked, loose_array, type_of

_MOST_COPIED_AS_BYTES = 16_384
"""That is quicker for a small array, but it holds the GIL."""
_MOST_SHARED = 256
"""The bytes of a token that may share its memory with others, and so keep them alive."""


def conform(where: str, expected: TokenType, token: Any) -> Any:
    """The token as `expected` says, sharing no memory with what its sender can change."""
    if type(token) is np.ndarray and token.dtype is expected.dtype:
        if (shape := token.shape) != expected.shape and not expected.admits_shape(shape):
            raise _refusal(where, expected, token, _shape_remedy(expected, token))
        if token.nbytes <= _MOST_COPIED_AS_BYTES:
            return np.ndarray(shape, expected.dtype, token.tobytes())  # read-only, and sealed
        array = token.copy()
        array.setflags(write=False)
        return array
    if type(token) in ATOMS and (expected.dtype is object or expected.dtype is type(token)):
        return token
    if expected.dtype is object:
        try:
            return seal(token)
        except ValueError as error:
            raise InputError(f"{where} cannot take this {type(token).__name__}: {error}") from None
    if expected.dtype is bytes:
        if not isinstance(token, bytes | bytearray | memoryview):
            raise _refusal(
                where, expected, token, "use .encode() for text, .tobytes() for an array"
            )
        return bytes(token)
    array = _converted(where, expected, token)
    if array.shape != expected.shape and not expected.admits_shape(array.shape):
        raise _refusal(where, expected, array, _shape_remedy(expected, array))
    array.setflags(False)  # type: ignore[call-arg]  # twice as quick as `write=`
    return array


def conform_each(
    where: Callable[[int], str], expected: TokenType, tokens: Iterable[Any]
) -> list[Any]:
    """`conform` for a run of tokens, each copied before the next is drawn. `where` gets its place.

    Small arrays of one shape become the rows of one sealed array, which takes a third of the time.
    """
    shape, dtype, made = expected.shape, expected.dtype, list[Any]()
    if (
        shape
        and expected.is_fixed
        and 0 < math.prod(expected.sizes) * dtype.itemsize <= _MOST_SHARED
    ):
        for token in tokens:
            if type(token) is not np.ndarray or token.dtype is not dtype or token.shape != shape:
                token = conform(where(len(made)), expected, token)
            made.append(token.tobytes())
        return list(np.ndarray((len(made), *expected.sizes), dtype, b"".join(made)))
    for token in tokens:
        if dtype is object:
            try:
                made.append(token if type(token) in ATOMS else seal(token))
                continue
            except ValueError:
                pass  # it is refused below, by its place
        made.append(conform(where(len(made)), expected, token))
    return made


def _converted(where: str, expected: TokenType, token: Any) -> Array:
    if isinstance(token, bytes | bytearray | memoryview):
        raise _refusal(where, expected, token, "decode it first, as with np.frombuffer")
    array = loose_array(token)
    if array.dtype.kind not in NUMERIC_KINDS:
        if has_masked(token):
            raise InputError(f"{where} takes {expected}, got masked elements; {MASK_REMEDY}")
        raise _refusal(where, expected, token, "give an array or regular lists of numbers")
    has_dtype = not isinstance(token, int | float | list | tuple)
    if not _may_cast(array, expected.dtype, has_dtype):
        remedies = [_dtype_remedy(expected, array)]
        if not expected.admits_shape(array.shape):
            remedies.insert(0, _shape_remedy(expected, array))
        raise _refusal(where, expected, array, " and ".join(remedies))
    if expected.dtype.kind not in "fc":
        return array.astype(expected.dtype, order="C")
    try:
        return converted(array, expected.dtype)
    except ValueError as error:
        raise InputError(
            f"{where} takes {expected}, and {error}; scale or clip it, or declare a wider dtype"
        ) from None


def _may_cast(array: Array, dtype: np.dtype[Any], has_dtype: bool) -> bool:
    """Precision may change, but not the kind: integer samples in a float port are off in scale."""
    kind = array.dtype.kind
    if not (has_dtype or array.size):
        return True
    if kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return not array.size or (limits.min <= int(array.min()) and int(array.max()) <= limits.max)
    if dtype.kind in "fc":
        return kind in ("f", dtype.kind) or (kind in "iu" and not has_dtype)
    return kind == dtype.kind


def _dtype_remedy(expected: TokenType, array: Array) -> str:
    if expected.dtype.kind == "f" and array.dtype in (np.int16, np.int32):
        return f"divide by {-np.iinfo(array.dtype).min} if it is PCM, or else use .astype"
    if expected.dtype.kind in "iu" and array.dtype.kind in "iu":
        return f"keep its values within the range of {expected.dtype}"
    return f"convert it with .astype('{expected.dtype}')"


def _shape_remedy(expected: TokenType, array: Array) -> str:
    if expected.size == array.size:
        return f"reshape it to {expected.shape}"
    if expected.shape == (None,) and array.ndim == 2:
        return "flatten it" if 1 in array.shape else "mix to mono"
    return "give one token of that shape at a time"


def _refusal(where: str, expected: TokenType, token: Any, remedy: str) -> InputError:
    actual = type_of(token) if type_of(token).is_array else type(token).__name__
    return InputError(f"{where} takes {expected}, got {actual}; {remedy}")
