"""Compare two tokens, bit for bit or within a tolerance."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from dataflow.errors import UsageError
from dataflow.streams import codec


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

    def covers(self, expected: Any, actual: Any) -> bool:
        """It loosens floats of one type and shape, and nothing else."""
        if not (_are_numbers(expected, actual, "fc") and type(expected) is type(actual)):
            return False
        with np.errstate(all="ignore"):
            is_close = np.allclose(actual, expected, self.rtol, self.atol, equal_nan=True)
        return is_close and np.asarray(expected).dtype == np.asarray(actual).dtype


def differences(expected: Any, actual: Any, tolerance: Tolerance | None = None) -> Iterator[Any]:
    """The smallest parts in which they differ. One that cannot be stored always does."""
    for part in codec.differences(expected, actual):
        if tolerance is None or not tolerance.covers(part.expected, part.actual):
            yield part


def largest_difference(expected: Any, actual: Any) -> float | None:
    """None unless they differ in their numbers alone."""
    gaps = []
    for part in codec.differences(expected, actual):
        if not _are_numbers(part.expected, part.actual, "biufc"):
            return None
        a, b = np.asarray(part.expected), np.asarray(part.actual)
        with np.errstate(all="ignore"):
            same = (a == b) | ((a != a) & (b != b))
            gaps.append(np.where(same, 0, abs(a.astype(complex) - b)).max(initial=0))
    return float(np.max(gaps)) if gaps else None


def floats_in(token: Any) -> list[Any]:
    """Its floats, and its arrays of them."""
    found = []

    def note(part: Any) -> Any:
        if _are_numbers(part, part, "fc"):
            found.append(part)
        return part

    codec.transform(token, note)
    return found


def _are_numbers(first: Any, second: Any, kinds: str) -> bool:
    if not all(
        isinstance(x, np.ndarray | np.generic | int | float | complex) for x in (first, second)
    ):
        return False
    a, b = np.asarray(first), np.asarray(second)
    return a.shape == b.shape and a.dtype.kind in kinds and b.dtype.kind in kinds
