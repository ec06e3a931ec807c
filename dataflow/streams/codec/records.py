"""The forms of a user's own classes: enums, named tuples, dataclasses, attrs and pydantic.

An instance is stored as all its attributes, be they fields or not, and comes back by having them
set, so no validator or `__post_init__` runs twice. The class may have changed meanwhile. A new
field takes its default. One with no default, or a stored field that the class has lost, is `Unfit`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import types
from typing import Any

import attrs

from dataflow.streams.codec.form import Form, PartsKind, Split, Unfit

_HEAP_TYPE = 1 << 9
_HASH_CACHE = "_attrs_cached_hash"
_NOT_STATE = {_HASH_CACHE, "__orig_class__"}
"""A hash holds in one process alone, and `Box[int](1)` notes its alias for introspection."""
_FIELDS_SET, _EXTRA, _PRIVATE = (f"__pydantic_{x}__" for x in ("fields_set", "extra", "private"))
_NO_DEFAULT = object()


def user_form(cls: type[Any]) -> Form | None:
    name = f"{cls.__module__}:{cls.__qualname__}"
    bases = {(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__}
    if issubclass(cls, enum.Enum):
        return Form(name, PartsKind.ATOM, _split_member, functools.partial(_member, cls))
    if bases & {("pydantic", "_BaseUrl"), ("pydantic_core", "Url")}:
        return Form(name, PartsKind.ATOM, lambda url: (str(url), []), lambda text, _: cls(text))
    if ("pydantic_core", "TzInfo") in bases:  # of each datetime that pydantic parses
        return Form(name, PartsKind.ATOM, _split_offset, lambda seconds, _: cls(seconds))
    record: _RecordForm | None
    if issubclass(cls, tuple):
        record = _NamedTuple(cls) if hasattr(cls, "_fields") else None
    elif not all(base.__flags__ & _HEAP_TYPE for base in cls.__mro__[:-1]):
        record = None  # a built-in base, such as dict, holds more than attributes
    elif ("pydantic", "BaseModel") in bases and hasattr(cls, "model_fields"):
        record = _PydanticRecord(cls)
    elif attrs.has(cls):
        record = _Attrs(cls)
    else:
        record = _Dataclass(cls) if dataclasses.is_dataclass(cls) else None
    if record is None:
        return None
    return Form(name, PartsKind.RECORD, record.split, record.join, record.essence)


def _split_member(member: enum.Enum) -> Split:
    """A combination of flags is its members' names, and any bits that have none."""
    members = type(member).__members__
    if member.name in members:
        return member.name, []
    if not isinstance(member, enum.Flag):
        return None, [member.value]  # made by `_missing_`
    unnamed = member.value - sum(each.value for each in member)
    return sorted(str(each.name) for each in member), [unnamed]


def _member(cls: Any, label: Any, parts: list[Any]) -> Any:
    names = [label] if isinstance(label, str) else label or []
    if lost := [name for name in names if name not in cls.__members__]:
        raise Unfit(f"{cls.__qualname__} has no member {lost[0]} now; keep that name as an alias")
    if isinstance(label, str):
        return cls[label]
    return cls(parts[0] + sum(cls[name].value for name in names) if names else parts[0])


def _split_offset(zone: Any) -> Split:
    return zone.utcoffset(None).total_seconds(), []


class _RecordForm:
    """The label has the attributes' names, those of them that are no field, and unset fields'."""

    def __init__(self, cls: type, fields: dict[str, Any]) -> None:
        self._cls: Any = cls
        self._fields = fields
        """The class's own description of each field."""
        members = {name: x for base in cls.__mro__[::-1] for name, x in vars(base).items()}
        self._slots = {
            name: x for name, x in members.items() if type(x) is types.MemberDescriptorType
        }
        self._caches = {
            name for name, x in members.items() if isinstance(x, functools.cached_property)
        }

    def split(self, instance: Any) -> Split:
        held = self._attributes(instance)
        others = [name for name in held if name not in self._fields]
        return [list(held), others, [x for x in self._fields if x not in held]], [*held.values()]

    def essence(self, instance: Any) -> Split:
        """Whether a cached property has been read depends on who has seen the token."""
        held = self._attributes(instance)
        names = [name for name in held if name not in self._caches]
        return [names], [held[name] for name in names]

    def join(self, label: Any, parts: list[Any]) -> Any:
        names, others, unset = label[0], set(label[1]), label[2]
        held = dict(zip(names, parts, strict=True))
        if lost := [name for name in names if not (name in self._fields or name in others)]:
            raise self._unfit(f"has no field {lost[0]!r} now; put that back")
        instance = self._new(held)
        for name, field in self._fields.items():
            if not (name in held or name in unset):
                held[name] = self._gained(name, self._default(field, instance, held))
                self._set(instance, name, held[name])
        return instance

    def _attributes(self, instance: Any) -> dict[str, Any]:
        held = dict(vars(instance)) if self._cls.__dictoffset__ else {}
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):  # it has not been set
                held[name] = slot.__get__(instance)
        if not held.keys() >= self._fields.keys():  # an unset field reads as the class's default
            unset = (x for x in self._fields if x not in held and hasattr(instance, x))
            held |= {name: getattr(instance, name) for name in unset}
        for name in _NOT_STATE:
            held.pop(name, None)
        return held

    def _new(self, held: dict[str, Any]) -> Any:
        instance = object.__new__(self._cls)
        for name, value in held.items():
            self._set(instance, name, value)
        return instance

    def _set(self, instance: Any, name: str, value: Any) -> None:
        if name in self._slots:
            self._slots[name].__set__(instance, value)
        elif self._cls.__dictoffset__:
            vars(instance)[name] = value
        else:
            raise self._unfit(f"has no slot for its attribute {name!r} now; add one")

    def _default(self, field: Any, instance: Any, held: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _gained(self, name: str, default: Any) -> Any:
        if default is _NO_DEFAULT:
            raise self._unfit(f"has gained the field {name!r}; give that a default")
        return default

    def _unfit(self, change: str) -> Unfit:
        return Unfit(f"{self._cls.__qualname__} {change}")


class _Dataclass(_RecordForm):
    def __init__(self, cls: type) -> None:
        super().__init__(cls, {field.name: field for field in dataclasses.fields(cls)})

    def _default(self, field: Any, instance: Any, held: dict[str, Any]) -> Any:
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        return _NO_DEFAULT if field.default is dataclasses.MISSING else field.default


class _Attrs(_RecordForm):
    def __init__(self, cls: type) -> None:
        super().__init__(cls, attrs.fields_dict(cls))
        hashing = getattr(cls.__hash__, "__code__", None)
        self._caches_hash = hashing is not None and _HASH_CACHE in hashing.co_names

    def _new(self, held: dict[str, Any]) -> Any:
        return super()._new(held | {_HASH_CACHE: None} if self._caches_hash else held)

    def _default(self, field: Any, instance: Any, held: dict[str, Any]) -> Any:
        default = field.default
        if default is attrs.NOTHING:
            return _NO_DEFAULT
        if type(default) is attrs.Factory:
            default = default.factory(instance) if default.takes_self else default.factory()
        if isinstance(convert := field.converter, attrs.Converter):
            wrapped: Any = convert
            extras = [instance] * wrapped.takes_self + [field] * wrapped.takes_field
            return wrapped.converter(default, *extras)
        return default if convert is None else convert(default)


class _NamedTuple(_RecordForm):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, {name: name for name in cls._fields})

    def _attributes(self, instance: Any) -> dict[str, Any]:
        return dict(zip(self._fields, instance, strict=True)) | getattr(instance, "__dict__", {})

    def _new(self, held: dict[str, Any]) -> Any:
        defaults = getattr(self._cls, "_field_defaults", {})
        for name in self._fields:
            if name not in held:
                held[name] = self._gained(name, defaults.get(name, _NO_DEFAULT))
        instance = tuple.__new__(self._cls, [held[name] for name in self._fields])
        for name in held.keys() - self._fields.keys():
            self._set(instance, name, held[name])
        return instance


class _PydanticRecord(_RecordForm):
    """pydantic's own slots are unpacked, so that extras and private attributes read as others do.

    The label ends with the names of the extras, of the private ones, and of those that were given.
    """

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, dict(cls.model_fields))

    def split(self, instance: Any) -> Split:
        label, parts = super().split(instance)
        groups = [getattr(instance, slot) or () for slot in (_EXTRA, _PRIVATE, _FIELDS_SET)]
        return [*label, *map(sorted, groups)], parts

    def essence(self, instance: Any) -> Split:
        label, parts = super().essence(instance)
        return [*label, sorted(instance.model_fields_set)], parts  # `exclude_unset` shows them

    def join(self, label: Any, parts: list[Any]) -> Any:
        instance = super().join(label[:3], parts)
        held, allows_extras = vars(instance), self._cls.model_config.get("extra") == "allow"
        extras, private, given = map(set, label[3:])
        extras -= self._fields.keys()
        if extras and not allows_extras:
            raise self._unfit(f"allows no extra field {min(extras)!r} now; set extra='allow'")
        extra = {name: held.pop(name) for name in label[0] if name in extras}
        hidden = {name: held.pop(name) for name in label[0] if name in private}
        for name, attribute in self._cls.__private_attributes__.items():
            if name not in hidden and attribute.default_factory is not None:
                hidden[name] = attribute.default_factory()
            elif name not in hidden and repr(attribute.default) != "PydanticUndefined":
                hidden[name] = attribute.get_default()
        slots = {
            _FIELDS_SET: given,
            _EXTRA: extra if allows_extras else None,
            _PRIVATE: hidden if hidden or self._cls.__private_attributes__ else None,
        }
        for name in slots.keys() & self._slots.keys():  # a RootModel does without some
            self._set(instance, name, slots[name])
        if slots[_PRIVATE] is not None and _PRIVATE not in self._slots:
            held[_PRIVATE] = hidden
        for name in [x for x in self._fields if x in held]:  # a dump follows this order
            held[name] = held.pop(name)
        return instance

    def _attributes(self, instance: Any) -> dict[str, Any]:
        extra, private = (getattr(instance, slot) or {} for slot in (_EXTRA, _PRIVATE))
        held = vars(instance) | extra | private
        return {name: x for name, x in held.items() if name not in (_FIELDS_SET, _EXTRA, _PRIVATE)}

    def _default(self, field: Any, instance: Any, held: dict[str, Any]) -> Any:
        if field.is_required():
            return _NO_DEFAULT
        return field.get_default(call_default_factory=True, validated_data=held)
