"""Tokens and state as bytes, without pickle: a JSON tree, and the raw data that it points into.

Reading runs no code from the data. It imports nothing, and it fills in the fields of a class that
is already defined without calling its `__init__`. docs/formats.md gives the layout.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import re
import struct
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import attrs
import numpy as np

from dataflow.errors import UsageError

_LENGTH = struct.Struct("<Q")
_DTYPE = re.compile(r"[<>|][biufcSU][1-9]\d{0,7}")
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MALFORMED = (TypeError, LookupError, ArithmeticError, AttributeError, RecursionError, struct.error)
NO_DIGEST = 0
Classes: TypeAlias = dict[tuple[str, str], list[type]]


class Unstorable(TypeError):
    def __init__(self, value: object) -> None:
        name = type(value).__qualname__
        super().__init__(
            f"there is no way to store a {name}; make it a dataclass, or give it a codec with "
            f"df.register_codec({name}, encode, decode)"
        )


@attrs.frozen
class Opaque:
    """Stands for a token that had no codec when it was recorded."""

    type_name: str


class Record(types.SimpleNamespace):
    """Stands for an instance of a class that this process has not defined. It has its fields."""

    __slots__ = ("_class_name",)
    _class_name: tuple[str, str]


@attrs.frozen
class Plain:
    """Data that is known to be JSON already, and is stored without a look."""

    data: Any


@attrs.frozen
class Packed:
    """A value that was encoded earlier, before anyone could change it."""

    data: bytes


@attrs.frozen
class _Codec:
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


CODECS: dict[type, _Codec] = {}


def register_codec(
    cls: type,
    encode: Callable[[Any], Any],
    decode: Callable[[Any], Any],
    *,
    name: str | None = None,
) -> None:
    """Let recordings and snapshots hold instances of `cls`, which files know by `name`.

    `encode` gives arrays, bytes or JSON values for one, and `decode` makes one from those.
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise UsageError(f"register_codec takes a class and two functions, got {cls!r} first")
    CODECS[cls] = _Codec(name or cls.__qualname__, encode, decode)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of an attrs class, a dataclass or a named tuple."""
    names = vars(value) if type(value) is Record else _field_names(type(value))
    return None if names is None else {name: getattr(value, name) for name in names}


def stored_form(value: Any) -> Any:
    """What a codec makes of the value, or else the value."""
    return CODECS[type(value)].encode(value) if type(value) in CODECS else value


def encode(value: Any, *, on_opaque: Callable[[Unstorable], None] | None = None) -> bytes:
    """With `on_opaque`, what cannot be stored becomes `Opaque`; without it, that raises."""
    return _Encoder(on_opaque, canonical=False).pack(value)


def digest(token: Any) -> int:
    """32 bits that are equal for equal tokens in any process, or `NO_DIGEST`."""
    if type(token) is np.ndarray and token.dtype.kind != "O":
        return zlib.crc32(token.tobytes(), _seed(token.dtype, token.shape)) or 1
    try:
        return zlib.crc32(_Encoder(None, canonical=True).pack(token)) or 1
    except Unstorable:
        return NO_DIGEST


def decode(data: bytes | memoryview, classes: Classes | None = None) -> Any:
    """Raises `ValueError` for anything that `encode` did not make.

    Finding a class is slow, so the calls for one file should share `classes`.
    """
    try:
        return _Decoder(memoryview(data), {} if classes is None else classes).value
    except _MALFORMED as error:
        raise ValueError(f"malformed data ({type(error).__name__}: {error})") from None


@functools.lru_cache(1024)
def _seed(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    return zlib.crc32(f"{dtype.str}{shape}".encode())


def _is_only_its_elements(array: Any) -> bool:
    """A subclass may hold more that matters, such as a mask, unless it says otherwise."""
    is_plain = type(array) in (np.ndarray, np.memmap) or isinstance(array, np.generic)
    return (is_plain or hasattr(array, "stored_as_plain")) and array.dtype.kind in "biufcSU"


def _field_names(cls: type) -> tuple[str, ...] | None:
    if attrs.has(cls):
        return tuple(field.name for field in attrs.fields(cls))
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


class _Encoder:
    def __init__(self, on_opaque: Callable[[Unstorable], None] | None, *, canonical: bool) -> None:
        self._on_opaque, self._canonical = on_opaque, canonical
        self._blobs: list[bytes] = []
        self._size = 0

    def pack(self, value: Any) -> bytes:
        try:
            tree = self._tree(value)
        except RecursionError:
            tree = self._opaque(value)
        text = json.dumps(tree, separators=(",", ":")).encode()
        return b"".join([_LENGTH.pack(len(text)), text, *self._blobs])

    def _blob(self, data: bytes) -> list[int]:
        self._blobs.append(data)
        self._size += len(data)
        return [self._size - len(data), len(data)]

    def _tree(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind in CODECS:
            return {"codec": [CODECS[kind].name, self._tree(stored_form(value))]}
        if isinstance(value, np.ndarray | np.generic) and _is_only_its_elements(value):
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            array = np.asarray(value)  # an empty string's own dtype has no width
            return {tag: [array.dtype.str, array.shape, *self._blob(array.tobytes())]}
        if kind in (bytes, bytearray):
            return {kind.__name__: self._blob(bytes(value))}
        if kind is list:
            return self._list(value)
        if kind is dict:
            pairs = self._ordered(value.items(), lambda pair: pair[0])
            return {"dict": [[self._tree(key), self._tree(item)] for key, item in pairs]}
        if kind in (tuple, set, frozenset):
            items = value if kind is tuple else self._ordered(value, lambda item: item)
            return {kind.__name__: [self._tree(item) for item in items]}
        return self._rarer(value)

    def _rarer(self, value: Any) -> Any:
        match value:
            case Plain():
                return {"json": value.data}
            case Packed():
                return {"packed": self._blob(value.data)}
            case Opaque() if not self._canonical:
                return {"opaque": value.type_name}
            case Opaque():
                return self._opaque(value)
            case complex():
                return {"complex": [self._tree(value.real), self._tree(value.imag)]}
            case deque():
                return {"deque": [self._list(list(value)), value.maxlen]}
            case enum.Enum() if value.name in type(value).__members__:
                return {"enum": [*self._class_name(value), value.name]}
        if (fields := fields_of(value)) is None:
            return self._opaque(value)
        trees = {name: self._tree(item) for name, item in fields.items()}
        return {"record": [*self._class_name(value), trees]}

    def _list(self, items: list[Any]) -> Any:
        first = items[0] if len(items) > 1 and not self._canonical else None
        if type(first) is np.ndarray and first.dtype.kind in "biufc" and first.size:
            shape, dtype = first.shape, first.dtype
            if all(type(x) is np.ndarray and x.shape == shape and x.dtype == dtype for x in items):
                data = b"".join([item.tobytes() for item in items])
                return {"arrays": [dtype.str, (len(items), *shape), *self._blob(data)]}
        return [self._tree(item) for item in items]

    def _ordered(self, items: Any, key: Callable[[Any], Any]) -> Any:
        """A digest must not depend on the order of a set, which varies with the hash seed."""
        return sorted(items, key=lambda item: digest(key(item))) if self._canonical else items

    def _class_name(self, value: Any) -> tuple[str, str]:
        kind = type(value)
        module, name = value._class_name if kind is Record else (kind.__module__, kind.__qualname__)
        return ("", name.rpartition(".")[2]) if self._canonical else (module, name)

    def _opaque(self, value: Any) -> Any:
        if self._on_opaque is None:
            raise Unstorable(value)
        self._on_opaque(Unstorable(value))
        return {"opaque": type(value).__qualname__}


class _Decoder:
    def __init__(self, data: memoryview, classes: Classes) -> None:
        (length,) = _LENGTH.unpack_from(data)
        end = _LENGTH.size + length
        self._blobs = data[end:]
        self._unread = len(self._blobs)
        self._classes = classes
        self.value = self._build(json.loads(bytes(data[_LENGTH.size : end])))

    def _blob(self, start: int, length: int) -> memoryview:
        self._unread -= length  # so that no blob can be read many times over
        if min(start, length, self._unread) < 0 or start + length > len(self._blobs):
            raise ValueError(f"it points at {length} bytes from {start}, past its own end")
        return self._blobs[start : start + length]

    def _array(self, dtype: str, shape: list[int], start: int, length: int) -> Any:
        if not _DTYPE.fullmatch(dtype):
            raise ValueError(f"{dtype!r} is not a dtype that can be stored")
        array = np.frombuffer(self._blob(start, length), dtype).reshape(shape).copy()
        array.setflags(write=False)
        return array

    def _build(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self._build(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        ((tag, body),) = tree.items()
        match tag:
            case "json":
                return body
            case "float":
                return float(body)
            case "complex":
                return complex(*self._build(body))
            case "array":
                return self._array(*body)
            case "scalar":
                return self._array(*body)[()]
            case "arrays" if body[3]:
                stacked = self._array(*body)
                return [stacked[row, ...] for row in range(len(stacked))]
            case "bytes" | "bytearray":
                return (bytes if tag == "bytes" else bytearray)(self._blob(*body))
            case "packed":
                return _Decoder(self._blob(*body), self._classes).value
            case "dict":
                return {self._build(key): self._build(item) for key, item in body}
            case "deque":
                return deque(self._build(body[0]), body[1])
            case "opaque":
                return Opaque(str(body))
            case "codec":
                return _through_codec(body[0], self._build(body[1]))
            case "enum":
                return self._member(*body)
            case "record":
                return self._record(
                    body[0], body[1], {k: self._build(v) for k, v in body[2].items()}
                )
        return _COLLECTIONS[tag](self._build(body))

    def _member(self, module: str, name: str, member: str) -> Any:
        for cls in self._defined(module, name):
            if issubclass(cls, enum.Enum) and member in cls.__members__:
                return cls[member]
        raise ValueError(f"it holds {name}.{member}; import {module}, which defines that, first")

    def _record(self, module: str, name: str, fields: dict[str, Any]) -> Any:
        for cls in self._defined(module, name):
            if (names := _field_names(cls)) is not None and set(names) == set(fields):
                if issubclass(cls, tuple):
                    return tuple.__new__(cls, [fields[each] for each in names])
                instance: Any = object.__new__(cls)
                for each in names:
                    object.__setattr__(instance, each, fields[each])
                return instance
        record = Record(**fields)
        record._class_name = module, name
        return record

    def _defined(self, module: str, name: str) -> list[type]:
        if (module, name) not in self._classes:
            self._classes[module, name] = classes_named(object, module, name)
        return self._classes[module, name]


def classes_named(base: type, module: str, name: str) -> list[type]:
    """The classes of that name that exist now, likeliest first: a script's module is `__main__`."""
    found = [
        cls
        for cls in _subclasses(base)
        if cls.__qualname__ == name
        and (cls.__module__ in (module, "__main__") or module == "__main__")
    ]
    found.reverse()
    return sorted(found, key=lambda cls: cls.__module__ != module)


def _subclasses(base: type) -> Iterator[type]:
    frontier, seen = [base], {id(base)}
    for cls in frontier:
        yield cls
        children: list[type] = type.__subclasses__(cls)
        fresh = [each for each in children if id(each) not in seen]
        seen.update(map(id, fresh))
        frontier += fresh


def _through_codec(name: str, stored: Any) -> Any:
    for codec in reversed(CODECS.values()):
        if codec.name == name:
            return codec.decode(stored)
    raise ValueError(f"it holds a {name}; call df.register_codec for that first")
