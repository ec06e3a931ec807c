"""Plain data is a value: the one rule for what is copied as tokens change hands.

Plain data is arrays, the built-in containers, random generators, and records of them. A token
crosses two borders with code that could change it:

    given    `seal` copies it, so that the giver may go on using what it gave
    taken    `unshare` copies it, unless the taker is the only one who holds the sealed token

Both copy as little as they can. What cannot change is shared: numbers, text, dates, and tuples of
them. A sealed array lies in a `bytes` object, which nobody can make writable, so it is copied once
however far it travels. Any other object, such as a client, a lock or a record that holds one,
passes as it is, even inside a container that is copied.

Within one token, what was one object stays one object, and a cycle stays a cycle.
"""

from __future__ import annotations

import array
import contextlib
import copy
import dataclasses
import datetime
import enum
import functools
import gc
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

ATOMS = frozenset(
    (type(None), bool, int, float, complex, str, bytes, datetime.datetime, np.float32, np.float64)
)
"""The commonest types that cannot change. Hot paths test for them before they call anything."""

WEIGHTLESS = ATOMS - {str, bytes}

_Memo: TypeAlias = dict[int, Any]
"""The copies so far by their originals' ids, and two entries that no id can clash with."""
_SEALS, _OTHERS = -1, -2
_ITEM_BYTES = 32
_FEW = 8
_DICT = frozenset((dict,))
_Copier: TypeAlias = Callable[[Any, _Memo], Any]


def seal(token: Any) -> Any:
    """The token, in a form that its giver cannot change."""
    if type(token) is dict and (made := _copy_message(token)) is not None:
        return made
    return token if type(token) in ATOMS else _copy_token(token, {_SEALS: True, _OTHERS: 0})


def unshare(token: Any) -> Any:
    """A sealed token, in a form that its taker may change. Its arrays stay read-only."""
    if type(token) is dict and (made := _copy_message(token)) is not None:
        return made
    return token if type(token) in ATOMS else _copy_token(token, {_SEALS: False, _OTHERS: 0})


def _copy_message(token: dict[Any, Any]) -> dict[Any, Any] | None:
    """A quick copy of the commonest token: a dict of atoms, and of a few flat dicts and lists."""
    made = token.copy()
    for item in token.values():
        if type(item) not in ATOMS:
            break
    else:
        return made
    seen: tuple[int, ...] = ()
    for key, item in token.items():
        if (kind := type(item)) not in ATOMS:
            if (kind is not list and kind is not dict) or id(item) in seen or len(seen) > _FEW:
                return None
            for inner in item.values() if kind is dict else item:
                if type(inner) not in ATOMS:
                    return None
            made[key], seen = item.copy(), (*seen, id(item))
    return made


def weigh(token: Any) -> int:
    """Roughly the bytes that a sealed token holds. Any other object counts for its `nbytes`."""
    if type(token) is np.ndarray:
        return token.nbytes
    if type(token) is dict:  # a flat one is the commonest, and needs no search
        total = _ITEM_BYTES * len(token)
        for item in token.values():
            if type(item) is str:
                total += len(item)
            elif type(item) not in WEIGHTLESS:
                break
        else:
            return total
    total, seen, frontier = 0, set(), [token]
    while frontier:
        part = frontier.pop()
        kind = type(part)
        if kind is str or kind is bytes or kind is bytearray:
            total += len(part)
        elif kind is np.ndarray:
            total += part.nbytes
        elif kind not in WEIGHTLESS and id(part) not in seen:
            seen.add(id(part))
            if kind is dict or _copier_of(kind) in _WITH_ITEMS:
                items = part.values() if kind is dict else gc.get_referents(part)
                total += _ITEM_BYTES * len(items)
                frontier += items
            elif hasattr(kind, "nbytes"):
                with contextlib.suppress(Exception):  # a user's code must not reach the scheduler
                    total += int(part.nbytes)
    return total


def is_other(value: Any) -> bool:
    """Whether the rule does not look inside this kind of object."""
    return _copier_of(type(value)) is _other


def is_atom(value: Any) -> bool:
    return type(value) in ATOMS or _copier_of(type(value)) is _atom


def _copy_token(token: Any, memo: _Memo) -> Any:
    try:
        return _copier_of(type(token))(token, memo)
    except RecursionError:
        raise ValueError(
            f"a {type(token).__name__} is nested too deeply to be copied, past Python's recursion "
            "limit; flatten it, or keep it in an object of a class of your own"
        ) from None


def _copy(value: Any, memo: _Memo) -> Any:
    made = memo.get(id(value))
    return _copier_of(type(value))(value, memo) if made is None else made


def _atom(value: Any, memo: _Memo) -> Any:
    return value


def _other(value: Any, memo: _Memo) -> Any:
    memo[_OTHERS] += 1
    return value


def _dict(value: dict[Any, Any], memo: _Memo) -> Any:
    made = memo[id(value)] = value.copy()
    for key, item in value.items():
        if type(item) not in ATOMS:
            made[key] = _copy(item, memo)
    return made


def _list(value: list[Any], memo: _Memo) -> Any:
    made = memo[id(value)] = value.copy()
    if ATOMS.issuperset(map(type, value)):
        return made
    if _DICT.issuperset(map(type, value)) and ATOMS.issuperset(map(type, gc.get_referents(*value))):
        # Flat records, as in a table or a chat's history, need no line of Python for each.
        made[:] = map(memo.setdefault, map(id, value), map(dict.copy, value))
    else:
        made[:] = [item if type(item) in ATOMS else _copy(item, memo) for item in value]
    return made


def _tuple(value: tuple[Any, ...], memo: _Memo) -> Any:
    if ATOMS.issuperset(map(type, value)):
        return value
    items = [item if type(item) in ATOMS else _copy(item, memo) for item in value]
    is_same = all(new is old for new, old in zip(items, value, strict=True))
    return memo.setdefault(id(value), value if is_same else tuple.__new__(type(value), items))


def _shallow(value: Any, memo: _Memo) -> Any:
    """For a container whose items cannot change: they are hashable, or they are bytes."""
    return memo.setdefault(id(value), copy.copy(value))


def _deep(value: Any, memo: _Memo) -> Any:
    return memo.setdefault(id(value), copy.deepcopy(value))


def _memoryview(value: Any, memo: _Memo) -> Any:
    if type(value.obj) is bytes:
        return value
    data: Any = memoryview(value.tobytes())
    return data.cast(value.format, value.shape) if value.nbytes else data


def _array(value: Any, memo: _Memo) -> Any:
    dtype = value.dtype
    if dtype.hasobject or type(value) is not np.ndarray:
        made = memo[id(value)] = value.copy()
        if dtype.kind == "O":
            for index, item in np.ndenumerate(value):
                made[index] = _copy(item, memo)
        made.setflags(write=False)
        return made
    if not memo[_SEALS] or _is_sealed(value):
        return value
    data = (value if value.flags.c_contiguous else value.copy()).tobytes()  # else it is slow
    return memo.setdefault(id(value), np.ndarray(value.shape, dtype, data))


def _is_sealed(value: Any) -> bool:
    """Being read-only is not enough, since an array's owner can undo that."""
    while isinstance(value, np.ndarray) and not value.flags.writeable:
        value = value.base
    return type(value) is bytes


def _record(value: Any, memo: _Memo) -> Any:
    """A record, or an instance of a container's subclass. It is whole, or it is as it was."""
    others = memo[_OTHERS]
    if isinstance(value, tuple):
        made = _tuple(value, memo)
    else:
        made = memo[id(value)] = _blank(value, memo)
    if made is not value:
        if (fields := getattr(value, "__dict__", None)) is not None:
            vars(made).update({name: _copy(field, memo) for name, field in fields.items()})
        for slot, field in _slots(value):
            slot.__set__(made, _copy(field, memo))
    if memo[_OTHERS] == others:
        return made
    memo.pop(id(value), None)
    return value


def _blank(value: Any, memo: _Memo) -> Any:
    """A new instance with a copy of each item, if it has items, but not yet of each field."""
    if not isinstance(value, dict | list | set | deque):
        kind = type(value)
        base: Any = kind if isinstance(value, types.SimpleNamespace) else object
        return base.__new__(kind)
    others, made = memo[_OTHERS], _collection(value, memo)
    memo[_OTHERS] = others  # an item that is no plain data does not make its container a record
    return made


def _collection(value: Any, memo: _Memo) -> Any:
    made = memo[id(value)] = copy.copy(value)
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in ATOMS and (own := _copy(item, memo)) is not item:
                made[key] = own
    return made


def _slots(value: Any) -> Iterator[tuple[Any, Any]]:
    for slot in _slots_of(type(value)):
        try:
            yield slot, slot.__get__(value)
        except AttributeError:  # it was never set
            continue


def _find_slots(kind: type) -> list[Any]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


_EXACT: dict[type, _Copier] = {
    dict: _dict,
    list: _list,
    tuple: _tuple,
    set: _shallow,
    bytearray: _shallow,
    array.array: _shallow,
    deque: _collection,
    memoryview: _memoryview,
    np.void: _deep,  # a row of a structured array is a view of it
    random.Random: _deep,
}


def _classify(kind: type) -> _Copier:
    if kind in _EXACT:
        return _EXACT[kind]
    if issubclass(kind, np.ndarray):
        return _array
    if kind in ATOMS or issubclass(kind, enum.Enum | type | datetime.tzinfo | slice):
        return _atom
    if kind.__module__.startswith("numpy.random") and kind.__name__ in ("Generator", "RandomState"):
        return _deep  # by name, since importing numpy.random would slow every start
    if issubclass(kind, dict | list | tuple | set | deque | types.SimpleNamespace):
        return _record
    if _declares_fields(kind):
        return _record if _can_be_rebuilt(kind) else _other
    # Python's own convention: what is hashed by its value does not change.
    return _atom if kind.__hash__ not in (None, object.__hash__) else _other


def _declares_fields(kind: type) -> bool:
    marks = ("__attrs_attrs__", "__pydantic_fields__", "__pydantic_core_schema__")
    return dataclasses.is_dataclass(kind) or any(hasattr(kind, mark) for mark in marks)


def _can_be_rebuilt(kind: type) -> bool:
    """Not if it owns something that it must release, or keeps data outside its attributes."""
    if hasattr(kind, "__del__"):
        return False
    try:
        object.__new__(kind)
    except TypeError:
        return False
    return True


_WITH_ITEMS: tuple[_Copier, ...] = (_list, _tuple, _record, _collection)
# Bounded, since some libraries make a class for each object.
_copier_of: Callable[[type], _Copier] = functools.lru_cache(maxsize=1024)(_classify)
_slots_of: Callable[[type], list[Any]] = functools.lru_cache(maxsize=1024)(_find_slots)
