"""How one class is taken apart and put together, and what stands for a value that cannot be."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

MAX_DEPTH = 200
"""The most levels that a value may have. No walk takes over four Python frames for a level."""
SCALARS = frozenset({type(None), bool, int, float, str, bytes})

Split: TypeAlias = tuple[Any, list[Any]]
"""A *label*, which is JSON, and *parts*, which are values: a deque's `maxlen`, and its items."""


class PartsKind(enum.Enum):
    """What a form's parts are to it."""

    ATOM = enum.auto()
    """Its own business: it is compared and redacted whole. It never changes."""
    MUTABLE_ATOM = enum.auto()
    SEQUENCE = enum.auto()
    SET = enum.auto()
    MAPPING = enum.auto()
    """Keys and values in turn. Their order is stored, and is not compared."""
    ORDERED_MAPPING = enum.auto()
    RECORD = enum.auto()
    """Attributes, whose names are the first list in the label."""


ATOMS = PartsKind.ATOM, PartsKind.MUTABLE_ATOM
MAPPINGS = PartsKind.MAPPING, PartsKind.ORDERED_MAPPING


@attrs.frozen
class Form:
    name: str
    """What files call the class: `module:qualname` for a user's, and `codec:name` for a codec's."""
    layout: PartsKind
    split: Callable[[Any], Split]
    join: Callable[[Any, list[Any]], Any]
    essence: Callable[[Any], Split] | None = None
    """In place of `split` for digests and comparison, if not all that is stored counts."""

    def hashed(self, parts: list[Any]) -> list[Any]:
        """The parts that `join` hashes: a set's members, or a mapping's keys."""
        return (
            parts if self.layout is PartsKind.SET else parts[::2] if self.layout in MAPPINGS else []
        )


def short_name(name: str) -> str:
    """A class is the same one wherever it was defined, as a script's module may be `__main__`."""
    return name.rpartition(":")[2].rpartition("<locals>.")[2]


@attrs.frozen
class Opaque:
    """Stands where a value was not stored, or cannot come back whole in this process."""

    type_name: str
    reason: str
    """It names the class, and the remedy."""


class Unstorable(TypeError):
    """A value cannot be stored whole."""

    def __init__(self, value: object, why: str | None = None) -> None:
        self.type_name = value.type_name if type(value) is Opaque else type(value).__qualname__
        super().__init__(value.reason if type(value) is Opaque else refusal(self.type_name, why))


def refusal(type_name: str, why: str | None = None) -> str:
    if why is not None:
        return f"there is no way to store this {type_name}: {why}"
    return (
        f"there is no way to store a {type_name}; make it a dataclass, or give it a codec with "
        f"df.register_codec({type_name}, encode, decode)"
    )


class Unfit(Exception):
    """What was stored is sound, and this process cannot make it whole. The text has the remedy."""
