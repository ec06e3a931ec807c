"""A user's numbers in another dtype. They may be rounded, but no value is lost in silence."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow.graph.types import Array
from dataflow.kernels.subnormals import keeps_subnormals

MASK_REMEDY = "fill them, as with .filled(np.nan), or pass the mask as an array of its own"


@keeps_subnormals
@np.errstate(all="ignore", over="raise")
def converted(data: Any, dtype: np.dtype[Any]) -> Array:
    """A new array. It is a ValueError if a finite number would become infinite, or if one would
    lose its fraction, its imaginary part or its high bits."""
    source = np.asarray(data)
    if source.dtype.kind == "c" and dtype.kind != "c":
        if source.imag.any():
            raise ValueError(f"{_first(source, source.imag != 0)} is not a real number")
        data = source = source.real
    try:
        # Python's integers must not go by way of the float64 that a mixture of them may be given.
        array = np.array(source if dtype.kind in "fc" else data, dtype, order="C")
    except FloatingPointError:
        with np.errstate(over="ignore"):
            is_lost = np.isinf(source.astype(dtype)) & ~np.isinf(source.astype(np.clongdouble))
        raise ValueError(f"{_first(source, is_lost)} would be infinite in {dtype}") from None
    except OverflowError as error:
        raise ValueError(str(error)) from None
    if dtype.kind in "biu" and source.dtype != dtype and (is_lost := array != source).any():
        raise ValueError(f"{_first(source, is_lost)} would be {_first(array, is_lost)} in {dtype}")
    return array


def _first(array: Array, chosen: Any) -> str:
    return str(array[chosen].flat[0]) if np.any(chosen) else "a number"
