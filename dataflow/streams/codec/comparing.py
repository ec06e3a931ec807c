"""When two values are the same: they have the same classes and the same bits.

NaNs are all one, since their bits depend on the processor. What `==` cannot see does not count
either: sharing, an array's memory order, and the order of a set or a dict.
"""

from __future__ import annotations

import functools
import hashlib
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from dataflow.graph.types import Array
from dataflow.streams.codec import arrays
from dataflow.streams.codec.form import (
    ATOMS,
    MAPPINGS,
    SCALARS,
    Opaque,
    PartsKind,
    Unstorable,
    short_name,
)
from dataflow.streams.codec.registry import take_apart

NO_DIGEST = 0
_LONGEST_TEXT = 100
_SMALL_ARRAY = 4096


@attrs.frozen(eq=False)
class Difference:
    where: str
    """The way to it from the whole value, such as `['items'][0].price`."""
    expected: Any
    actual: Any


def digest(token: Any) -> int:
    """32 bits that are equal for tokens that are the same, in any process, or `NO_DIGEST`."""
    if type(token) is np.ndarray and (quick := _array_digest(token.dtype, token.shape)):
        return quick(token)
    if isinstance(token, np.ndarray) and type(token) is not np.ndarray and arrays.is_raw(token):
        return digest(np.asarray(token))
    try:
        text = _Canon().text(token)
    except (Unstorable, RuntimeError):  # a cycle runs the stack out
        return NO_DIGEST
    return zlib.crc32(text.encode()) or 1


def differences(expected: Any, actual: Any) -> Iterator[Difference]:
    """The smallest parts that are not the same. A part that cannot be stored is one of them."""
    canon = _Canon()
    seen: dict[tuple[int, int], Any] = {}
    waiting = [Difference("", expected, actual)]
    while waiting:
        pair = waiting.pop()
        both = pair.expected, pair.actual
        if type(both[0]) not in SCALARS:
            if (id(both[0]), id(both[1])) in seen:
                continue
            seen[id(both[0]), id(both[1])] = both
        try:
            (heading, wanted), (other, got) = map(canon.outline, both)
        except (Unstorable, RuntimeError):
            yield pair
            continue
        if heading != other or [step for step, _ in wanted] != [step for step, _ in got]:
            yield pair
            continue
        for (step, part), (_, counterpart) in zip(wanted[::-1], got[::-1], strict=True):
            waiting.append(Difference(pair.where + step, part, counterpart))


@functools.lru_cache(1024)
def _array_digest(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Callable[[Array], int] | None:
    """The digest for arrays of one type, if their bytes decide it. Recording calls it each step."""
    if not isinstance(arrays.describe(dtype), str) or dtype.char in "gG":
        return None
    seed = zlib.crc32(f"{dtype.str}{shape}".encode())
    if dtype.str not in ("<f4", "<f8") or math.prod(shape) > _SMALL_ARRAY:
        return lambda array: zlib.crc32(_bits(array), seed) or 1
    top_bytes = slice(dtype.itemsize - 1, None, dtype.itemsize)

    def digest_of_floats(array: Array) -> int:
        # A NaN's top byte is a sign and seven ones. Looking there is far cheaper than a ufunc call.
        data = array.tobytes()
        top = data[top_bytes]
        return zlib.crc32(_bits(array) if 0x7F in top or 0xFF in top else data, seed) or 1

    return digest_of_floats


def _bits(array: Array) -> bytes:
    """The elements in C order, with one NaN for all."""
    if array.dtype.kind == "c":
        return _bits(np.stack([array.real, array.imag], -1))
    if array.dtype.kind == "f" and (is_nan := np.isnan(array)).any():
        return np.where(is_nan, np.nan, array).astype(array.dtype).tobytes()
    return array.tobytes()


def _hashed(data: bytes) -> str:
    """No CRC, which is linear: that of the rows' CRCs would not tell a table from its transpose."""
    return "#" + hashlib.blake2b(data, digest_size=16).hexdigest()


class _Canon:
    """Gives each value a short text that is equal for those that are the same."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}

    def text(self, value: Any) -> str:
        kind = type(value)
        if kind is bytes:
            return ascii(value) if len(value) <= _LONGEST_TEXT else _hashed(value)
        if kind in SCALARS:
            return hex(value) if kind is int and value.bit_length() > 2000 else ascii(value)
        if (known := self._known.get(id(value))) is not None:
            return known[1]
        if kind is list or kind is tuple:
            text = f"{kind.__name__}({','.join(map(self.text, value))})"
        else:
            text, members = self.outline(value)
            text += f"({','.join([f'{step}={self.text(part)}' for step, part in members])})"
        text = text if len(text) <= _LONGEST_TEXT else "#" + _hashed(text.encode())
        self._known[id(value)] = value, text
        return text

    def outline(self, value: Any) -> tuple[str, list[tuple[str, Any]]]:
        """A text for all but its members, and each member with the step that leads to it."""
        if type(value) in SCALARS:
            return self.text(value), []
        if type(value) is Opaque:
            raise Unstorable(value)
        if arrays.is_raw(value):
            return self._array(np.asarray(value), is_scalar=not isinstance(value, np.ndarray))
        form, label, parts = take_apart(value, essence=True)
        name, layout = short_name(form.name), form.layout
        if layout in ATOMS or layout is PartsKind.SET:
            texts = list(map(self.text, parts))
            return f"{name}{label!a}{sorted(texts) if layout is PartsKind.SET else texts}", []
        if layout is PartsKind.SEQUENCE:
            return f"{name}{label!a}", [(f"[{n}]", part) for n, part in enumerate(parts)]
        if layout in MAPPINGS:
            steps, parts = [f"[{key}]" for key in map(self.text, parts[::2])], parts[1::2]
        else:
            steps, label = [f".{each}" for each in label[0]], label[1:]
        members = list(zip(steps, parts, strict=True))
        if layout is not PartsKind.ORDERED_MAPPING:
            members.sort(key=lambda member: member[0])
        return f"{name}{label!a}", members

    def _array(self, array: Array, *, is_scalar: bool) -> tuple[str, list[tuple[str, Any]]]:
        heading = f"{'scalar' if is_scalar else 'array'}{array.dtype.str}{array.shape}"
        if array.dtype.names is not None:  # the bytes between its fields mean nothing
            return heading, [(f"[{name!a}]", array[name]) for name in array.dtype.names]
        if array.dtype.char in "gG":  # nor does a long double's padding
            return heading + _hashed(array.astype(str).tobytes()), []
        return heading + _hashed(_bits(array)), []
