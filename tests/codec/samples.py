"""One value or more of each kind that can be stored."""

import array
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import ipaddress
import pathlib
import random
import types
import typing
import uuid
import zoneinfo

import attrs
import numpy as np
import pydantic

T = typing.TypeVar("T")


class Mood(enum.Enum):
    GLAD = 1


class Alarm(enum.Flag):
    HOT = 1
    WET = 2
    LOUD = 4


class Mode(enum.IntFlag):
    READ = 4


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Reply:
    text: str

    def __post_init__(self):
        self.words = self.text.split()

    @functools.cached_property
    def length(self):
        return len(self.words)


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float = 0.0


@dataclasses.dataclass
class Box(typing.Generic[T]):
    item: T


@attrs.frozen(cache_hash=True)
class Key:
    _name: str


class Item(pydantic.BaseModel):
    price: decimal.Decimal
    count: int = 1


class Order(pydantic.BaseModel, extra="allow"):
    at: dt.datetime
    link: pydantic.HttpUrl
    items: list[Item]
    _tries: int = 0


class Page(pydantic.BaseModel, typing.Generic[T]):
    rows: list[T]


class Tags(pydantic.RootModel[list[str]]):
    pass


def order():
    made = Order(
        at="2026-03-01T09:30+01:00", link="http://a.test/b", items=[{"price": "1.50"}], z=1
    )
    made._tries = 2
    return made


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
TABLE = np.array([(1, [0.5, 2], "a")], np.dtype([("n", "u1"), ("v", "f8", 2), ("s", "U2")], True))

SAMPLES = {
    "scalars": [None, True, 2**80, -0.0, float("-inf"), float("nan"), "ünï\ud800", b"\0", 1 + 2j],
    "containers": {"a": (1, [2]), 3: {4}, (5,): frozenset([Mood.GLAD]), None: range(1, 9, 2)},
    "buffers": [bytearray(b"a"), array.array("h", [1, -2])],
    "deque": collections.deque([Pair(1, Point(0.5))], maxlen=3),
    "Counter": collections.Counter("hello"),
    "OrderedDict": collections.OrderedDict(b=1, a=2),
    "defaultdict": [collections.defaultdict(f, {None: 1}) for f in (list, int, None, Point, set)],
    "namespace": types.SimpleNamespace(a=1),
    "dates": [dt.date(2026, 1, 2), dt.timedelta(-1, 5, 7), dt.time(1, 2, 3, 4), dt.datetime.max],
    "zones": [
        dt.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=1),
        dt.datetime(2026, 1, 1, tzinfo=dt.UTC),
        dt.time(9, tzinfo=dt.timezone(dt.timedelta(hours=-5), "EST")),
    ],
    "numbers": [*map(decimal.Decimal, ["1.10", "-0", "1E+3", "NaN"]), fractions.Fraction(1, 3)],
    "names": [uuid.UUID(int=7), pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/d")],
    "addresses": [ipaddress.ip_address("10.0.0.1"), ipaddress.ip_network("fd00::/8")],
    "flags": [Alarm.HOT | Alarm.LOUD, Alarm(0), Alarm.WET, Mode(5), Mode(8)],
    "records": [Reply("good day"), Box[int](1), {Key("a"): Point(1)}],
    "pydantic": [order(), Page[Item](rows=[Item(price=2)]), Tags(["a"])],
    "arrays": [np.float32(1.5), np.zeros((0, 2), ">i2"), np.array("text"), np.str_(""), TABLE],
    "like arrays": [np.ones((), bool), np.zeros((), bool)],
    "unlike arrays": [np.ones(2), np.ones(3), np.ones(2, "f4")],
    "datetime64": [np.datetime64("2026-01-02"), np.array([1, "NaT"], "m8[25ms]"), np.datetime64()],
    "object arrays": [np.array([[{}, (1, 2)]], object).T, np.array(["a", "bc"], "T")],
    "masked": [np.ma.array([1.0, 2.0], mask=[True, False], fill_value=7), np.ma.array([1])],
    "many": [
        {"n": n, "at": (n, dt.date(2026, 1, 1)), 3: [b"", {}], "e": Mood.GLAD} for n in range(17)
    ],
    "many unlike": [*range(16), {"a": bytearray(1)}, {"a": 2**64}, "\ud800", np.float64(1)],
}

GENERATORS = {
    "Random": (lambda: random.Random(1), lambda rng: rng.gauss()),
    "RandomState": (lambda: np.random.RandomState(1), lambda rng: rng.normal()),
    **{
        name: (
            lambda name=name: np.random.Generator(getattr(np.random, name)(1)),
            lambda rng: (rng.random(dtype="f4"), rng.spawn(1)[0].random()),
        )
        for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
    },
}
