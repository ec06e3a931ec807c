"""Whatever the bytes, reading ends soon, in bounded memory, with a value or a `ValueError`."""

import contextlib
import functools
import random
import re
import tracemalloc

import pytest

from dataflow import envelope
from dataflow.streams import codec
from tests.codec.samples import GENERATORS, SAMPLES, TABLE

MOST_BYTES_PER_BYTE = 300
"""As docs/formats.md states."""

PIECES = [b"-1", b"0", b"1e99", b"9" * 12, b"null", b"true", b"[]", b"{}", b'"O"', b'{"ref":0}']


def damaged(data, rng):
    """A byte changed, an end cut, or a piece of the JSON swapped for another."""
    place, end = rng.randrange(len(data)), 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.4:
        return data[:place] + rng.choice([b"", rng.randbytes(1) + data[place + 1 :]])
    text = data[8:end]
    words = list(re.finditer(rb'"[^"]*"|[-\w.]+|\[[^][]*\]', text))
    old, new = rng.choice(words), rng.choice([rng.choice(PIECES), rng.choice(words)[0]])
    text = text[: old.start()] + new + text[old.end() :]
    return len(text).to_bytes(8, "little") + text + data[end:]


def fuzz(seed, rounds):
    """How many of the damaged files were refused. What is read must bear every walk."""
    rng, classes, refused = random.Random(seed), {}, 0
    values = [*SAMPLES.values(), *(make() for make, _ in GENERATORS.values()), [TABLE, TABLE["v"]]]
    files = list(map(codec.encode, values))
    for _ in range(rounds):
        try:
            value = codec.decode(damaged(rng.choice(files), rng), classes)
        except ValueError:
            refused += 1
            continue
        codec.find_opaque(value), codec.digest(value), codec.brief(value)
        list(codec.differences(value, value))
    return refused


def test_damaged_values_are_read_or_refused():
    assert 600 < fuzz(0, 1500) < 1400


def run(data):
    return envelope.pack({"runs": [{"msgpack": [0, len(data)]}]}, [data])


def text(json):
    return len(json).to_bytes(8, "little") + json


DOUBLED = functools.reduce(
    lambda tree, n: {"object": ["tuple", None, [tree, {"ref": n}]]}, range(60), {"tuple": []}
)
HOSTILE = {
    "a cycle": envelope.pack([{"ref": 0}]),
    "a reference from the end": envelope.pack([[], {"ref": -1}]),
    "deep lists": text(b"[" * 201 + b"]" * 201),
    "very deep lists": text(b"[" * 100_000 + b"]" * 100_000),
    "a deep run": run(b"\x91" * 300 + b"\0"),
    "a very deep run": run(b"\x91" * 100_000 + b"\0"),
    "a run of promises": run(b"\xdc\x27\x10" * 1000 + bytes(10_000)),
    "a key that doubles": envelope.pack({"object": ["set", None, [DOUBLED]]}),
    "one blob many times": envelope.pack([{"bytes": [0, 9999]}] * 999, [bytes(9999)]),
    "rows of nothing": envelope.pack({"arrays": ["<f4", [10**9, 0], 0, 0]}),
    "rows of many axes": envelope.pack({"arrays": ["|u1", [-1] + [1] * 60, 0, 999]}, [bytes(999)]),
    "an endless view": envelope.pack({"view": ["|u1", [10**12], [0], 0, 0, 1, 1]}, [b"a"]),
    "a view past its end": envelope.pack({"view": ["|u1", [2], [1], 0, 0, 1, 1]}, [b"a"]),
    "pointers": envelope.pack(
        {"array": [[[["a", "|O8", [], 0]], 8, False], [1], 0, 8]}, [bytes(8)]
    ),
    "no character": envelope.pack({"scalar": ["<U1", [], 0, 4]}, [b"abcd"]),
    "a long buffer": envelope.pack({"object": ["bytearray", None, [10**10]]}),
}
COSTLY = {
    "dicts": run(b"\xdc\x27\x10" + b"\x81\x00\x81\x00\x81\x00\x80" * 10_000),
    "rows": envelope.pack({"arrays": ["|u1", [9999] + [1] * 8, 0, 9999]}, [bytes(9999)]),
    "own rows": envelope.pack({"arrays": ["|u1", [9999] + [1] * 8, 0, 9999, 1]}, [bytes(9999)]),
}


@pytest.mark.parametrize("name", HOSTILE | COSTLY)
def test_memory_is_bounded_by_the_files_size(name):
    data = (HOSTILE | COSTLY)[name]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError) if name in HOSTILE else contextlib.nullcontext():  # noqa: PT011
            codec.decode(data)
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES_PER_BYTE * len(data) + (1 << 20)
    finally:
        tracemalloc.stop()
