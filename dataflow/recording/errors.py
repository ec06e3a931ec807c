"""A node's exception as data, and back. That imports nothing, and calls no `__init__`."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

from dataflow.streams import codec

_MOST_DEPTH = 8
"""Of an error's causes and members."""
_LOST = "__lost__"
"""On an error that has come back, the names of the attributes that have not."""


def summary(error: BaseException) -> list[Any]:
    """Its module, class, message and notes."""
    kind = type(error)
    try:
        message = str(error)
    except Exception:  # a user's `__str__` must not reach the scheduler
        message = ""
    notes = [note for note in getattr(error, "__notes__", ()) if isinstance(note, str)]
    return [kind.__module__, kind.__qualname__, message, notes]


def details(error: BaseException, depth: int = _MOST_DEPTH) -> dict[str, Any]:
    """What else a fallback may read of it. Any part that cannot be stored is left out."""
    found = {"args": error.args, **vars(error)}
    for name in _slots(type(error)):
        with contextlib.suppress(AttributeError):
            found[name] = getattr(error, name)
    found.pop("__notes__", None)
    lost = found.pop(_LOST, [])
    kept = {name: part for name, part in found.items() if codec.digest(part) != codec.NO_DIGEST}
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()

    def whole(inner: BaseException) -> list[Any]:
        return [*summary(inner), details(inner, depth - 1)]

    return {
        "attributes": kept,
        "lost": [*lost, *(name for name in found if name not in kept)],
        "cause": whole(error.__cause__) if error.__cause__ and depth else None,
        "members": list(map(whole, members)) if depth else [],
    }


def recorded_error(
    module: str, name: str, message: str, notes: list[str], more: Mapping[str, Any] | None = None
) -> Exception:
    """The error of a `summary` and its `details`. It has the real class, if that is defined."""
    more = more or {}
    members = [recorded_error(*each) for each in more.get("members", ())]
    attributes = {"args": (message,), **more.get("attributes", {})}
    for kind in _classes(module, name, message):
        try:
            error = kind.__new__(kind, message, members) if members else kind.__new__(kind)
        except Exception:
            continue
        lost = list(map(str, more.get("lost", ())))
        for key, part in attributes.items():
            if codec.find_opaque(part) is not None:
                lost.append(key)
            elif part is not None or not hasattr(error, key):
                with contextlib.suppress(AttributeError, TypeError):
                    object.__setattr__(error, key, part)
        if summary(error)[2] == message:
            error.__notes__ = [str(note) for note in notes]
            error.__cause__ = recorded_error(*more["cause"]) if more.get("cause") else None
            if lost:
                vars(error)[_LOST] = lost
            return error
    raise ValueError(f"{name!r} is not the name of an error")


class _LostPart:
    """Notes any use of it, and refuses that."""

    def __init__(self, uses: list[bool]) -> None:
        self._uses = uses

    def _refuse(self, *arguments: Any) -> Any:
        object.__getattribute__(self, "_uses").append(True)
        raise LookupError("this part of the error is not in the recording")

    __getattribute__ = __eq__ = __hash__ = __bool__ = __repr__ = __iter__ = _refuse
    __getitem__ = __call__ = __len__ = __float__ = __index__ = _refuse


@contextlib.contextmanager
def watching_lost_parts(error: BaseException) -> Iterator[list[bool]]:
    """Within the block, the list grows whenever code uses a part that was not stored."""
    uses: list[bool] = []
    frontier = [error]
    with contextlib.ExitStack() as undo:
        while frontier:
            each = frontier.pop()
            frontier += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            frontier += [each.__cause__] if each.__cause__ else []
            for name in vars(each).get(_LOST, ()):
                with contextlib.suppress(AttributeError, TypeError):
                    if name == "args":
                        undo.callback(object.__setattr__, each, name, each.args)
                        object.__setattr__(each, name, (_LostPart(uses),))
                    else:
                        object.__setattr__(each, name, _LostPart(uses))
                        undo.callback(object.__delattr__, each, name)
        yield uses


def _classes(module: str, name: str, message: str) -> Iterator[type[Exception]]:
    """The real class; else, as its text may need what was not stored, one of the same name."""
    real = codec.classes_named(Exception, module, name)
    yield from real
    members = {"__str__": lambda _: message, "__module__": module, "__qualname__": name}
    for base in (*real, Exception):
        try:
            kind = type(name.rpartition(".")[2], (base,), members)
        except Exception:
            continue
        yield kind


def _slots(kind: type) -> list[str]:
    """The attributes that are not in `__dict__`, such as an OSError's `errno`."""
    if issubclass(kind, BaseExceptionGroup):
        return []
    return [
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    ]
