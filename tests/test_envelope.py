import pytest

from dataflow import envelope

STORED = b'\x15\0\0\0\0\0\0\0{"a":[1,"\\u00e9",[]]}raw\n'


def test_the_stored_layout():
    assert envelope.pack({"a": (1, "é", [])}, [b"ra", memoryview(b"w\n")]) == STORED
    assert envelope.unpack(STORED) == ({"a": [1, "é", []]}, b"raw\n")


def test_a_header_that_is_cut_short_is_refused():
    for length in range(len(STORED) - len(b"raw\n")):
        with pytest.raises(ValueError, match=f"there are only {length}"):
            envelope.unpack(STORED[:length])
