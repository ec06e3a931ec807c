"""Values come back whole, or are refused by name."""

import collections
import dataclasses
import datetime as dt
import enum
import functools
import random
import sys
import threading
import typing

import attrs
import ml_dtypes
import numpy as np
import pydantic
import pytest

import dataflow as df
from dataflow.streams import codec
from tests.codec.samples import GENERATORS, SAMPLES, Key, Point, Reply, order


def again(value):
    return codec.decode(codec.encode(value), on_opaque=pytest.fail)


@pytest.mark.parametrize("name", SAMPLES)
def test_values_come_back_with_their_types(name):
    value = SAMPLES[name]
    restored = again(value)
    assert repr(restored) == repr(value)
    assert codec.digest(restored) == codec.digest(value) != codec.NO_DIGEST
    assert not list(codec.differences(value, restored))
    assert repr(codec.transform(value, lambda part: part)) == repr(value)


@pytest.mark.parametrize("name", GENERATORS)
def test_a_random_generator_goes_on_where_it_was(name):
    make, draw = GENERATORS[name]
    generator = make()
    draw(generator)
    restored = again(generator)
    assert codec.digest(restored) == codec.digest(generator) != codec.digest(make())
    assert [draw(restored) for _ in range(3)] == [draw(generator) for _ in range(3)]


def test_what_repr_does_not_show_comes_back():
    reply, model, key, huge = again([Reply("a b"), order(), Key("a"), 7**9000])
    assert (reply.words, huge) == (["a", "b"], 7**9000)
    assert (model, model._tries, model.z) == (order(), 2, 1)
    assert model.model_dump_json(exclude_unset=True) == order().model_dump_json(exclude_unset=True)
    assert hash(key) == hash(Key("a"))


def random_value(rng, made, depth=0):
    """Containers, long and short, that often hold an earlier one."""
    if depth > 3 or rng.random() < 0.1 + 0.3 * depth:
        leaves = [1, 2.5, "a", None, b"b", (1, "x"), dt.date(2026, 1, 1)]
        return rng.choice(made if made and rng.random() < 0.01 else leaves)
    items = [random_value(rng, made, depth + 1) for _ in range(rng.choice([0, 2, 3, 20]))]
    kinds = [list, lambda x: dict(enumerate(x))] * 20 + [collections.deque, lambda x: np.ones(2)]
    made.append(rng.choice(kinds)(items))
    return made[-1]


def identities(value, seen):
    """The value, with each container named by when it was first met."""
    if not isinstance(value, list | dict | collections.deque | np.ndarray):
        return value
    if id(value) in seen:
        return "again", seen[id(value)]
    seen[id(value)] = len(seen)
    items = value.values() if isinstance(value, dict) else value
    return type(value), [identities(item, seen) for item in items]


@pytest.mark.parametrize("seed", range(40))
def test_shared_references_survive(seed):
    rng, made = random.Random(seed), []
    value = [random_value(rng, made), random_value(rng, made), *rng.choices(made or [1], k=3)]
    assert identities(again(value), {}) == identities(value, {})


def test_an_array_of_a_stack_is_shared_too():
    history = [np.zeros(2), np.ones(2)]
    for value in ([history, history[1]], [history[1], history]):
        restored, last = sorted(again(value), key=lambda each: type(each) is not list)
        assert restored[1] is last


BLOCK = np.random.default_rng(0).normal(size=(9, 40, 30)).astype("f4")


@pytest.mark.parametrize(
    "array", [BLOCK, BLOCK.T, BLOCK.transpose(1, 2, 0), BLOCK.T[::2, 1:], BLOCK[0].T]
)
@pytest.mark.parametrize("writeable", [True, False])
def test_memory_order_survives(array, writeable):
    dense = [array.copy("K"), array.copy("K")]
    for each in dense:
        each.setflags(write=writeable)
    for restored in again(dense):
        assert (restored.strides, restored.flags.writeable) == (dense[0].strides, writeable)
        assert restored.sum(1).tobytes() == dense[0].sum(1).tobytes()
    assert again(array).strides == dense[0].strides


def test_views_of_one_buffer_stay_views():
    buffer = np.arange(12.0).reshape(3, 4).copy()
    windows = np.lib.stride_tricks.sliding_window_view(buffer[0], 2)
    value = [[buffer, buffer.copy()], buffer[::-1, 1], windows]
    (whole, apart), column, slid = again(value)
    assert repr([[whole, apart], column, slid]) == repr(value)
    whole[0, 1] = -1
    assert (column[2], slid[0, 1], slid[1, 0], apart[0, 1]) == (-1, -1, -1, 1)
    assert not slid.flags.writeable


def test_a_view_does_not_store_what_it_does_not_show():
    text = np.frombuffer(bytearray(b"aSbEcCdReEfT" + b"HIDDEN"), "u1")
    assert not any(secret in codec.encode([text[:6:2], text[2:12:2]]) for secret in (b"S", b"HID"))


def dataclass_of(**fields):
    specs = [
        (k, typing.Any, *[dataclasses.field(default=v)] * (v is not ...)) for k, v in fields.items()
    ]
    return dataclasses.make_dataclass("Basket", specs)


def attrs_of(**fields):
    specs = {k: attrs.field() if v is ... else attrs.field(default=v) for k, v in fields.items()}
    return attrs.make_class("Basket", specs, slots=True)


def tuple_of(**fields):
    defaults = [default for default in fields.values() if default is not ...]
    return collections.namedtuple("Basket", fields, defaults=defaults)


def model_of(**fields):
    return pydantic.create_model("Basket", **{k: (typing.Any, v) for k, v in fields.items()})


@pytest.mark.parametrize("define", [dataclass_of, attrs_of, tuple_of, model_of])
def test_a_class_that_has_changed(define, monkeypatch):
    def redefine(**fields):
        cls = define(**fields)
        cls.__module__ = __name__
        monkeypatch.setitem(globals(), "Basket", cls)
        return cls

    data = codec.encode(redefine(total=..., old=1)(total=5, old=2))
    cls = redefine(total=..., note="new", old=1)
    assert repr(codec.decode(data)) == repr(cls(total=5, old=2))
    assert type(codec.decode(data)) is cls
    redefine(total=..., note=..., old=1)
    assert codec.decode(data).reason == "Basket has gained the field 'note'; give that a default"
    redefine(total=...)
    assert codec.decode(data).reason == "Basket has no field 'old' now; put that back"


def test_a_new_fields_factory_is_called_for_each_instance():
    def define(*more):
        return dataclasses.make_dataclass("Cart", ["total", *more])

    old = define()
    data = codec.encode([old(1), old(2)])
    new = define(("items", list, dataclasses.field(default_factory=list)))
    first, second = codec.decode(data)
    assert (first, second, first.items is second.items) == (new(1), new(2), False)


def test_flags_go_by_name_when_their_bits_change():
    data = codec.encode(enum.Flag("Bits", "A B C")(3))
    renumbered = enum.Flag("Bits", "C B A")
    assert codec.decode(data) is renumbered.A | renumbered.B


class Handle:
    pass


class Settings(dict):
    pass


@dataclasses.dataclass
class Failure(Exception):
    code: int


def cycle():
    rows = [[n] for n in range(20)]
    rows[3].append(rows)
    return rows


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [Point(Handle())]}, r"a Handle; .*df\.register_codec\(Handle, encode, decode\)"),
        ([threading.Lock()] * 20, "a lock"),
        (Settings(a=1), "a Settings"),
        (Failure(1), "a Failure"),
        (pydantic.SecretStr("hush"), "a SecretStr"),
        (np.ones(1, ml_dtypes.bfloat16), "dtype bfloat16"),
        ([np.ones(1, ml_dtypes.float8_e5m2)] * 2, "dtype float8_e5m2"),
        (np.ones(1).view(np.recarray), "a recarray"),
        (collections.defaultdict(lambda: 0), "defaultdict: its default_factory, <lambda>, is code"),
        (collections.defaultdict(Handle), "the class Handle is no dataclass"),
        (cycle(), "list: it contains itself"),
        (functools.reduce(lambda x, _: Point(x), range(201), 0), "over 200 levels"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_come_back_whole_is_refused_by_name(value, message):
    with pytest.raises(codec.Unstorable, match=message) as raised:
        codec.encode(value)
    told = []
    restored = codec.decode(codec.encode(value, on_opaque=told.append))
    assert codec.find_opaque(restored).reason == str(told[0]) == str(raised.value)
    assert next(codec.differences(restored, value))


@pytest.mark.parametrize(
    "wrap", [Point, lambda x: [x], lambda x: {"a": x}, lambda x: [x] + [0] * 16]
)
def test_the_deepest_value_can_be_read_and_walked(wrap):
    value = functools.reduce(lambda x, _: wrap(x), range(200), 0)
    restored = codec.transform(again(value), lambda part: part)
    assert codec.digest(restored) == codec.digest(value) != codec.NO_DIGEST
    assert not list(codec.differences(value, restored))


def test_a_codec_that_fails_on_either_side_gives_an_opaque(monkeypatch):
    monkeypatch.setitem(codec.CODECS, Handle, None)
    df.register_codec(Handle, lambda handle: 1 / 0, Handle)
    stored = codec.encode([1, Handle()], on_opaque=lambda error: None)
    assert "a Handle raised ZeroDivisionError" in codec.decode(stored)[1].reason
    assert codec.digest(Handle()) == codec.NO_DIGEST
    df.register_codec(Handle, lambda handle: 1, Handle)
    stored = codec.encode(Handle())
    assert "making a Handle raised TypeError" in codec.decode(stored).reason
    del codec.CODECS[Handle]
    assert "no codec for Handle; call df.register_codec" in codec.decode(stored).reason


def test_reading_imports_nothing_and_passes_nothing_off():
    data = codec.encode([Point(1.0)]).replace(b"tests.codec.samples", b"antigravity.so.very")
    told = []
    assert codec.decode(data, on_opaque=told.append) == told
    assert "Point is not defined; import antigravity.so.very" in told[0].reason
    assert "antigravity" not in sys.modules


def test_a_plain_tree_comes_back_whole_and_nothing_else_passes_for_one():
    message = {"at": dt.datetime(2026, 1, 2), 3: (1, b"x"), "parts": [{"n": -0.0}, None, True]}
    restored = codec.decode(codec.encode(codec.pack_tree([message, "text"])))
    assert repr(restored) == repr([message, "text"])
    cycle = []
    cycle.append(cycle)
    others = [[message, message], cycle, [bytearray(1)], {"x": np.zeros(1)}, [([],)], [{1}]]
    assert [codec.pack_tree(each) for each in others] == [None] * len(others)
