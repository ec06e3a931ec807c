"""Compare two tokens, bit for bit or within a tolerance."""

from __future__ import annotations

import numbers
from collections import deque
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from dataflow.errors import UsageError
from dataflow.streams import codec


class _Unlike(Exception):
    """The tokens differ in more than their floats."""


@attrs.frozen
class Tolerance:
    rtol: float
    atol: float

    @classmethod
    def of(cls, rtol: float | None, atol: float | None) -> Tolerance | None:
        """None, for bit for bit, unless either is given."""
        for name, given in (("rtol", rtol), ("atol", atol)):
            if given is not None and not (isinstance(given, numbers.Real) and given >= 0):
                raise UsageError(f"{name}= must be a number from 0 up, got {given!r}")
        return None if rtol is None and atol is None else cls(rtol or 0.0, atol or 0.0)


def agree(expected: Any, actual: Any, tolerance: Tolerance | None = None) -> bool:
    """What was recorded with no codec agrees with anything."""
    try:
        for wanted, got in _floats(expected, actual):
            if wanted.dtype == got.dtype and wanted.tobytes() == got.tobytes():
                continue
            if tolerance is not None:
                if not np.allclose(got, wanted, tolerance.rtol, tolerance.atol, equal_nan=True):
                    return False
            elif wanted.dtype != got.dtype or _bits(wanted) != _bits(got):
                return False
    except _Unlike:
        return False
    return True


def largest_difference(expected: Any, actual: Any) -> float | None:
    try:
        pairs = list(_floats(expected, actual, kinds="biufc"))
    except _Unlike:
        return None
    with np.errstate(all="ignore"):
        gaps = [
            np.where((a == b) | ((a != a) & (b != b)), 0, abs(a.astype(complex) - b)).max(initial=0)
            for a, b in pairs
        ]
    return float(np.max(gaps)) if gaps else None


def _bits(array: Any) -> bytes:
    """A NaN's payload depends on the processor, and means nothing."""
    return bytes(np.where(np.isnan(array), array.dtype.type(np.nan), array).tobytes())


def _floats(expected: Any, actual: Any, kinds: str = "fc") -> Iterator[tuple[Any, Any]]:
    """The numbers that stand in the same places in the two tokens."""
    if isinstance(expected, codec.Opaque):
        return
    expected, actual = codec.stored_form(expected), codec.stored_form(actual)
    if all(
        isinstance(x, np.ndarray | np.generic | int | float | complex) for x in (expected, actual)
    ):
        wanted, got = np.asarray(expected), np.asarray(actual)
        if wanted.shape == got.shape and wanted.dtype.kind in kinds and got.dtype.kind in kinds:
            yield wanted, got
            return
    parts = _parts(expected), _parts(actual)
    if parts[0] is None or parts[1] is None:
        if type(expected) is not type(actual) or not _equal(expected, actual):
            raise _Unlike
    elif parts[0].keys() != parts[1].keys() or _name(expected) != _name(actual):
        raise _Unlike
    else:
        for key, part in parts[0].items():
            yield from _floats(part, parts[1][key], kinds)


def _equal(expected: Any, actual: Any) -> bool:
    if isinstance(expected, np.ndarray):
        return expected.dtype == actual.dtype and np.array_equal(expected, actual)
    return bool(expected == actual)


def _parts(token: Any) -> dict[Any, Any] | None:
    if type(token) in (list, tuple, deque):
        return dict(enumerate(token))
    return token if type(token) is dict else codec.fields_of(token)


def _name(token: Any) -> str:
    name = token._class_name[1] if isinstance(token, codec.Record) else type(token).__qualname__
    return name.rpartition(".")[2]
