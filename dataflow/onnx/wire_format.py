"""Take the large tensors' bytes out of a serialised model, without parsing the rest.

Protocol Buffers would copy each weight several times on its way to an array. But a message is only
a run of numbered fields, and a nested one states its length. So this follows the few fields that
can lead to a tensor's `raw_data`, and copies all others as they are. What is left is a valid model,
and small. It judges nothing: a damaged file is for the real parser to explain.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

import attrs

from dataflow.blobs import LARGE_BYTES

_WAYS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
    "tensor": {9: "raw_data"},
}
"""What some fields of each message hold, by their numbers in onnx.proto."""
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_NESTED = 100
_MOST_FIELDS = 2_000_000
"""Python is slow at this. A model within the limits has far fewer outside its small messages."""


class _Unusual(Exception):
    pass


def without_weights(file: BinaryIO, size: int, replace: Callable[[int], bytes]) -> bytes:
    """The file, with what `replace` gives in the place of each large `raw_data`.

    That is called with the data's length, when the file is at its start.
    """
    try:
        return _FieldScan(file, replace).message("model", 0, size, 0)
    except _Unusual:
        file.seek(0)
        return file.read(size)


@attrs.define
class _FieldScan:
    _file: BinaryIO
    _replace: Callable[[int], bytes]
    _fields: int = 0

    def message(self, kind: str, start: int, stop: int, depth: int) -> bytes:
        pieces: list[bytes] = []
        copied = place = start
        while place < stop:
            self._fields += 1
            self._file.seek(place)
            tag, length = self._header()
            content = self._file.tell()
            if content + length > stop or self._fields > _MOST_FIELDS or depth > _MOST_NESTED:
                raise _Unusual
            if length >= LARGE_BYTES and (inner := _WAYS[kind].get(tag >> 3)):
                if inner == "raw_data":
                    new = self._replace(length)
                else:
                    new = self.message(inner, content, content + length, depth + 1)
                pieces += self._read(copied, place), _encoded(tag), _encoded(len(new)), new
                copied = content + length
            place = content + length
        return b"".join([*pieces, self._read(copied, stop)])

    def _header(self) -> tuple[int, int]:
        """A field's tag, and how many of its bytes are still to come."""
        number, form = divmod(tag := self._varint(), 8)
        if not number or form not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise _Unusual
        if form in _FIXED_BYTES:
            return tag, _FIXED_BYTES[form]
        following = self._varint()
        return tag, following if form == _DELIMITED else 0

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            number |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return number
        raise _Unusual

    def _read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)


def _encoded(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
