"""The forms of the standard library's everyday classes, and of NumPy's that are no plain array.

Each is for exactly its class. A subclass may hold more that matters, so it needs a codec.
"""

from __future__ import annotations

import array
import collections
import datetime
import itertools
import json
import os
import random
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dataflow.lazy import LazyModule
from dataflow.streams.codec import arrays
from dataflow.streams.codec.form import Form, PartsKind, Split, Unfit, Unstorable

# Most programs need none of these, and together they would add a tenth to the start of each.
_MODULES: dict[str, Any] = {
    name: LazyModule(name)
    for name in ("decimal", "fractions", "ipaddress", "pathlib", "uuid", "zoneinfo")
}
_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


def _collection(cls: type, layout: PartsKind) -> Form:
    return Form(cls.__name__, layout, lambda value: (None, list(value)), lambda _, x: cls(x))


def _flat(mapping: Any) -> list[Any]:
    return list(itertools.chain.from_iterable(mapping.items()))


def _paired(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _mapping(cls: type, layout: PartsKind = PartsKind.MAPPING) -> Form:
    return Form(cls.__name__, layout, lambda x: (None, _flat(x)), lambda _, x: cls(_paired(x)))


def _split_defaultdict(value: Any) -> Split:
    """The factory goes first, under the key None."""
    factory = value.default_factory
    if not (factory is None or isinstance(factory, type)):
        raise Unstorable(
            value,
            f"its default_factory, {getattr(factory, '__qualname__', factory)}, is code; give it "
            "a class such as list, int or a dataclass, or use a dict and setdefault",
        )
    return None, [None, factory, *_flat(value)]


def _atom(name: str, parts: Callable[[Any], Iterable[Any]], make: Callable[..., Any]) -> Form:
    return Form(name, PartsKind.ATOM, lambda x: (None, list(parts(x))), lambda _, x: make(*x))


def _textual(module: str, name: str) -> Form:
    """A class that is made from its own `str`."""

    def join(text: Any, _: list[Any]) -> Any:
        if name in ("PosixPath", "WindowsPath") and (name == "WindowsPath") != (os.name == "nt"):
            raise Unfit(f"a {name} cannot be made on this system; store a Pure{name}")
        return getattr(_MODULES[module], name)(str(text))

    return Form(name, PartsKind.ATOM, lambda value: (str(value), []), join)


def _moment(cls: type[datetime.datetime | datetime.time]) -> Form:
    def split(value: Any) -> Split:
        zone = value.tzinfo
        naive = value if zone is None else value.replace(tzinfo=None)
        return naive.isoformat(), [zone, value.fold]

    def join(text: str, parts: list[Any]) -> Any:
        return cls.fromisoformat(text).replace(tzinfo=parts[0], fold=parts[1])

    return Form(cls.__name__, PartsKind.ATOM, split, join)


def _timezone_parts(zone: datetime.timezone) -> list[Any]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return [offset] if name == datetime.timezone(offset).tzname(None) else [offset, name]


def _zone_key(zone: Any) -> list[str]:
    if zone.key is None:
        raise Unstorable(zone, "it was read from a file, and has no key; use ZoneInfo(key)")
    return [zone.key]


def _zone(key: str) -> Any:
    try:
        return _MODULES["zoneinfo"].ZoneInfo(key)
    except (KeyError, OSError):
        raise Unfit(f"this system has no time zone {key!r}; install tzdata") from None


def _join_random(state: Any, _: list[Any]) -> random.Random:
    generator = random.Random(0)
    generator.setstate((state[0], tuple(state[1]), state[2]))
    return generator


def _as_json(state: Any) -> Any:
    return json.loads(json.dumps(state, default=lambda numbers: numbers.tolist()))


def _join_seeds(state: Any, _: list[Any]) -> Any:
    if state["pool_size"] > 1024:
        raise ValueError(f"a SeedSequence has a pool of {state['pool_size']}")
    return np.random.SeedSequence(**state)


def _split_bits(bits: Any) -> Split:
    """`spawn` draws on the seed sequence, so that is state too."""
    return _as_json(bits.state), [bits.seed_seq]


def _bit_generator(name: str) -> Form:
    def join(state: Any, parts: list[Any]) -> Any:
        bits = getattr(np.random, name)(parts[0] or 0)
        bits.state = _checked_position(state)
        return bits

    return Form(name, PartsKind.MUTABLE_ATOM, _split_bits, join)


def _checked_position(state: Any) -> Any:
    """NumPy would read its buffer at whatever position it is given."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a random generator's position is outside its buffer")
    return state


def _join_random_state(state: Any, _: list[Any]) -> Any:
    bits = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])])
    generator = np.random.RandomState(bits(0))
    generator.set_state(_checked_position(state))
    return generator


def _split_masked(value: Any) -> Split:
    mask = None if value.mask is np.ma.nomask else value.mask
    return value.hardmask, [value.data, mask, value.fill_value]


def _join_masked(hard: bool, parts: list[Any]) -> Any:
    data, mask, fill = parts
    if type(data) is not np.ndarray or not (mask is None or type(mask) is np.ndarray):
        raise ValueError("a masked array has no arrays in it")
    mask = np.ma.nomask if mask is None else mask
    return np.ma.MaskedArray(data, mask, fill_value=fill, hard_mask=hard)


def _split_namespace(value: Any) -> Split:
    return [list(vars(value))], list(vars(value).values())


_BY_MODULE: dict[str, list[Form]] = {
    "builtins": [
        _collection(list, PartsKind.SEQUENCE),
        _collection(tuple, PartsKind.SEQUENCE),
        _collection(set, PartsKind.SET),
        _collection(frozenset, PartsKind.SET),
        Form("dict", PartsKind.MAPPING, lambda x: (None, _flat(x)), lambda _, x: _paired(x)),
        _atom("complex", lambda x: (x.real, x.imag), complex),
        _atom("range", lambda x: (x.start, x.stop, x.step), range),
        _atom("slice", lambda x: (x.start, x.stop, x.step), slice),
        Form(
            "bytearray",
            PartsKind.MUTABLE_ATOM,
            lambda value: (None, [bytes(value)]),
            lambda _, parts: bytearray(memoryview(parts[0])),
        ),
    ],
    "array": [
        Form(
            "array",
            PartsKind.MUTABLE_ATOM,
            lambda value: (value.typecode, [value.tobytes()]),
            lambda code, parts: array.array(code, bytes(memoryview(parts[0]))),
        )
    ],
    "collections": [
        Form(
            "deque",
            PartsKind.SEQUENCE,
            lambda value: (value.maxlen, list(value)),
            lambda most, parts: collections.deque(parts, most),
        ),
        _mapping(collections.Counter),
        _mapping(collections.OrderedDict, PartsKind.ORDERED_MAPPING),
        Form(
            "defaultdict",
            PartsKind.MAPPING,
            _split_defaultdict,
            lambda _, parts: collections.defaultdict(parts[1], _paired(parts[2:])),
        ),
    ],
    "types": [
        Form(
            "SimpleNamespace",
            PartsKind.RECORD,
            _split_namespace,
            lambda label, x: types.SimpleNamespace(**dict(zip(label[0], x, strict=True))),
        )
    ],
    "datetime": [
        _moment(datetime.datetime),
        _moment(datetime.time),
        _atom("date", lambda x: (x.year, x.month, x.day), datetime.date),
        _atom("timedelta", lambda x: (x.days, x.seconds, x.microseconds), datetime.timedelta),
        _atom("timezone", _timezone_parts, datetime.timezone),
    ],
    "zoneinfo": [_atom("ZoneInfo", _zone_key, _zone)],
    "decimal": [_textual("decimal", "Decimal")],
    "fractions": [
        _atom(
            "Fraction",
            lambda x: (x.numerator, x.denominator),
            lambda above, below: _MODULES["fractions"].Fraction(above, below or 0),
        )
    ],
    "uuid": [_textual("uuid", "UUID")],
    "pathlib": [
        _textual("pathlib", f"{pure}{system}Path")
        for pure in ("", "Pure")
        for system in ("Posix", "Windows")
    ],
    "ipaddress": [
        _textual("ipaddress", f"IPv{version}{kind}")
        for version in (4, 6)
        for kind in ("Address", "Network", "Interface")
    ],
    "random": [
        Form("Random", PartsKind.MUTABLE_ATOM, lambda x: (_as_json(x.getstate()), []), _join_random)
    ],
    "numpy": [
        Form(
            "ndarray", PartsKind.SEQUENCE, arrays.split_objects, arrays.join_objects, arrays.objects
        ),
        Form("MaskedArray", PartsKind.SEQUENCE, _split_masked, _join_masked),
        *map(_bit_generator, _BIT_GENERATORS),
        Form(
            "SeedSequence", PartsKind.MUTABLE_ATOM, lambda x: (_as_json(x.state), []), _join_seeds
        ),
        Form(
            "Generator",
            PartsKind.MUTABLE_ATOM,
            lambda value: (None, [value.bit_generator]),
            lambda _, parts: np.random.Generator(*parts),
        ),
        Form(
            "RandomState",
            PartsKind.MUTABLE_ATOM,
            lambda value: (_as_json(value.get_state(legacy=False)), []),
            _join_random_state,
        ),
    ],
}

BY_NAME = {form.name: form for forms in _BY_MODULE.values() for form in forms}


def standard_form(cls: type) -> Form | None:
    forms = _BY_MODULE.get(str(cls.__module__).partition(".")[0], ())
    return next((form for form in forms if form.name == cls.__qualname__), None)
