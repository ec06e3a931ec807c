import collections
import datetime as dt
import functools
import itertools
from decimal import Decimal

import numpy as np
import pytest

from dataflow.streams import codec
from tests.codec.samples import PARIS, SAMPLES, Item, Pair, Point, Reply, order


def is_same(one, other):
    """By both means, which must agree."""
    same = not list(codec.differences(one, other))
    assert same == (codec.digest(one) == codec.digest(other))
    return same


def test_values_that_differ_at_all_are_told_apart():
    long = ["a" * 200, "b" * 200, "c" * 200, "d" * 200]
    moment = dt.datetime(2026, 10, 25, 2, 30)
    noted = Reply("a")
    noted.words = []
    values = [
        *(1, 1.0, True, "1", b"1", np.int64(1), np.array(1), np.array([1]), np.array(1, "i4")),
        *(0.0, -0.0, Decimal("1.0"), Decimal("1.00"), [1, 2], (1, 2), Pair(1, 2), {1, 2}, {1: 2}),
        *(["a,b"], ["a", "b"], [[long[:1], long[1:2]], [long[2:3], long[3:]]]),
        [[long[:1], long[2:3]], [long[1:2], long[3:]]],
        *(moment, moment.replace(fold=1), moment.replace(tzinfo=PARIS), Reply("a"), noted),
        *(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
        *(Item(price=1), Item(price=1, count=1), np.array([complex("nan+1j")])),
        *(np.array([complex("nan+2j")]), *SAMPLES.values()),
    ]
    assert not any(is_same(*pair) for pair in itertools.combinations(values, 2))


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "g", "c8", [("x", "f4")]])
def test_nans_of_any_bits_are_equal(dtype):
    one, other = (np.array([[np.inf, nan, 0]]).astype(dtype) for nan in (np.nan, -np.nan))
    assert one.tobytes() != other.tobytes()
    assert is_same(one, other)
    assert is_same({"a": [one[0, 1], np.nan]}, {"a": [other[0, 1], -np.nan]})
    assert not is_same(one, other[:, ::-1])


def test_what_equality_cannot_see_does_not_count():
    shared, table, read = [1], np.arange(6).reshape(2, 3), Reply("a")
    assert read.length == 1
    assert is_same([shared, shared, table, read], [[1], [1], table.copy("F"), Reply("a")])
    assert is_same({"a": {0, 8}, "b": 2}, {"b": 2, "a": {8, 0}})


def test_a_difference_says_where_it_is():
    changed = order()
    changed.items[0].price = Decimal(2)
    found = codec.differences({"o": order(), "p": [Point(1.0)]}, {"o": changed, "p": [Point(1.5)]})
    assert [(each.where, each.expected, each.actual) for each in found] == [
        ("['o'].items[0].price", Decimal("1.50"), 2),
        ("['p'][0].x", 1.0, 1.5),
    ]


def test_a_transform_reaches_every_part_and_leaves_the_original():
    def scrub(part):
        return part.replace("ann", "x") if isinstance(part, str) else part

    names = ["ann"]
    value = {
        "ann": Reply("hi ann"),
        "to": (names, names),
        "by": collections.defaultdict(set, a={"ann"}),
    }
    clean = codec.transform(value, scrub)
    assert b"ann" not in codec.encode(clean)
    assert (clean["to"][0] is clean["to"][1], clean["x"].words, names) == (
        True,
        ["hi", "x"],
        ["ann"],
    )
    assert "ann" in codec.transform(value, scrub, keys=False)
    with pytest.raises(ValueError, match="two keys of a dict have become one"):
        codec.transform({"ann": 1, "x": 2}, scrub)


@pytest.mark.parametrize("double", [lambda x: [x, x], lambda x: (x,) * 16, lambda x: Point(x, x)])
def test_no_walk_is_exponential_in_shared_references(double):
    value = functools.reduce(lambda x, _: double(x), range(80), 1.0)
    restored = codec.decode(codec.encode(value))
    assert codec.find_opaque(restored) is None
    assert is_same(value, restored)
    assert not is_same(value, codec.transform(restored, lambda x: 2.0 if type(x) is float else x))
    assert codec.brief(restored).startswith("a large")
