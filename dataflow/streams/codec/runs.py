"""A run of a container's items as MessagePack, which a C library writes twenty times as fast.

That library knows nothing of shared references, so a run is a plain tree: lists and dicts that each
appear once, and leaves that cannot change. Its lists and dicts are still numbered, so that later
values can refer to them. A leaf that is no scalar is an array that starts with a mark.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgpack

from dataflow.streams.codec.form import SCALARS, Opaque, PartsKind
from dataflow.streams.codec.registry import take_apart

_MARK = msgpack.ExtType(0, b"")
_READ_MARK = Opaque("value", "the file is damaged: a run has a stray mark")
_MISTAKEN = {bytearray, memoryview, msgpack.ExtType, msgpack.Timestamp}
"""The library would write these without asking."""
_LONGEST_TUPLE = 16


class NotPlain(ValueError):
    """The items must be written one by one."""


def levels(items: list[Any], most: int) -> Iterator[list[Any]]:
    """The dicts and then the lists of each level in turn, which is how they are numbered."""
    for _ in range(most):
        kinds = set(map(type, items))
        if not kinds.isdisjoint(_MISTAKEN):
            raise NotPlain
        dicts, lists = (
            [] if kind not in kinds else items if len(kinds) == 1 else _only(kind, items)
            for kind in (dict, list)
        )
        if not (dicts or lists):
            return
        yield dicts + lists
        items = [*chain.from_iterable(map(dict.values, dicts)), *chain.from_iterable(lists)]
    raise NotPlain("it is nested too deeply")


def _only(kind: type, items: list[Any]) -> list[Any]:
    return [item for item in items if type(item) is kind]


def pack(items: list[Any]) -> bytes:
    try:
        data: bytes = msgpack.packb(items, strict_types=True, default=_leaf)
    except (TypeError, ValueError, OverflowError):
        raise NotPlain from None
    return data


def _leaf(value: Any) -> list[Any]:
    """An atom, or a short tuple of scalars and atoms."""
    if type(value) is not tuple:
        form, label, parts = take_apart(value)
        if form.layout is not PartsKind.ATOM or not _are_simple(parts):
            raise NotPlain
        return [_MARK, form.name, label, *parts]
    if len(value) > _LONGEST_TUPLE or not _are_simple(value):
        raise NotPlain
    return [_MARK, "tuple", None, *value]


def _are_simple(parts: Sequence[Any]) -> bool:
    for part in parts:
        if type(part) not in SCALARS and take_apart(part)[0].layout is not PartsKind.ATOM:
            return False
    return True


def unpack(data: memoryview, join: Callable[[str, Any, list[Any]], Any]) -> list[Any]:
    def listed(items: list[Any]) -> Any:
        return join(items[1], items[2], items[3:]) if items and items[0] is _READ_MARK else items

    # The library makes room for as many items as a header promises, so first see that they exist.
    checker = msgpack.Unpacker(max_buffer_size=len(data))
    checker.feed(data)
    try:
        checker.skip()
    except msgpack.OutOfData:
        raise ValueError("a run is cut short") from None
    items = msgpack.unpackb(
        data, strict_map_key=False, list_hook=listed, ext_hook=lambda *_: _READ_MARK, max_ext_len=0
    )
    if type(items) is not list:
        raise ValueError("a run is no list")
    return items
