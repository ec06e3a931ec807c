"""Which form a class has, and which forms a name in a file may mean."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from dataflow.errors import UsageError
from dataflow.streams.codec.classes import Classes, classes_named
from dataflow.streams.codec.form import (
    SCALARS,
    Form,
    PartsKind,
    Split,
    Unfit,
    Unstorable,
    short_name,
)
from dataflow.streams.codec.records import user_form
from dataflow.streams.codec.standard import BY_NAME, standard_form

CODECS: dict[type, Form] = {}
_CODEC = "codec:"


def register_codec(
    cls: type,
    encode: Callable[[Any], Any],
    decode: Callable[[Any], Any],
    *,
    name: str | None = None,
) -> None:
    """Let recordings and snapshots hold instances of `cls`, which files know by `name`.

    `encode` gives any value that can be stored for one, and `decode` makes one from that.
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise UsageError(f"register_codec takes a class and two functions, got {cls!r} first")
    CODECS[cls] = Form(
        _CODEC + (name or cls.__qualname__),
        PartsKind.SEQUENCE,
        functools.partial(_split_by, encode),
        functools.partial(_join_by, decode),
    )


def _split_by(encode: Callable[[Any], Any], value: Any) -> Split:
    return None, [encode(value)]


def _join_by(decode: Callable[[Any], Any], label: None, parts: list[Any]) -> Any:
    return decode(*parts)


def form_of(cls: type) -> Form | None:
    return CODECS.get(cls) or _own_form(cls)


@functools.lru_cache(1024)
def _own_form(cls: type) -> Form | None:
    return standard_form(cls) or (CLASS if issubclass(cls, type) else user_form(cls))


def take_apart(value: Any, *, essence: bool = False) -> tuple[Form, Any, list[Any]]:
    """The value's form, label and parts. Raises `Unstorable`, whatever a user's codec raises."""
    try:
        if (form := form_of(type(value))) is None:
            raise Unstorable(value)
        return form, *((essence and form.essence) or form.split)(value)
    except (Unstorable, RecursionError):
        raise
    except Exception as error:
        why = f"encoding a {type(value).__name__} raised {type(error).__name__}; mend its codec"
        raise Unstorable(value, why) from error


def forms_named(name: str, classes: Classes) -> list[Form]:
    """Likeliest first. Raises `Unfit` if there is none."""
    if name in BY_NAME:
        return [BY_NAME[name]]
    if name == CLASS.name:
        return [Form(name, PartsKind.ATOM, _split_class, functools.partial(_class, classes))]
    if name.startswith(_CODEC):
        if forms := [form for form in reversed(CODECS.values()) if form.name == name]:
            return forms[:1]
        raise Unfit(f"there is no codec for {short_name(name)}; call df.register_codec first")
    module, qualname = name.split(":", 1)
    found = map(_own_form, classes_named(object, module, qualname, classes))
    if forms := [form for form in found if form is not None and ":" in form.name]:
        return forms
    raise Unfit(f"the class {qualname} is not defined; import {module}, which defines it, first")


def _split_class(cls: type) -> Split:
    """A class that can be stored is a value too, as a defaultdict's factory must be."""
    if not (cls in SCALARS or _own_form(cls)):
        raise Unstorable(cls, f"the class {cls.__qualname__} is no dataclass or built-in container")
    return f"{cls.__module__}:{cls.__qualname__}", []


def _class(classes: Classes, name: str, parts: list[Any]) -> type:
    module, qualname = name.split(":", 1)
    for cls in classes_named(object, module, qualname, classes):
        if cls in SCALARS or (_own_form(cls) and not issubclass(cls, type)):
            return cls
    raise Unfit(f"the class {qualname} is not defined; import {module}, which defines it, first")


CLASS = Form(
    "class",
    PartsKind.ATOM,
    _split_class,
    lambda name, parts: _class({}, name, parts),
    lambda cls: (short_name(_split_class(cls)[0]), []),
)
