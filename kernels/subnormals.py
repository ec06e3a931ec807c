"""NumPy's arithmetic, on a thread that another library has told to flush subnormals to zero."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LEAST_NORMAL = sys.float_info.min
_A_LITTLE_MORE = 1.5 * _LEAST_NORMAL


def keeps_subnormals(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Run a function in the default floating-point mode. That is mostly one subtraction's work."""

    @functools.wraps(function)
    def wrapper(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        if _A_LITTLE_MORE - _LEAST_NORMAL:
            return function(*arguments, **keywords)
        # Not at the top, since it loads LLVM.
        from dataflow.kernels.cpu.float_mode import in_default_mode  # noqa: PLC0415

        with in_default_mode():
            return function(*arguments, **keywords)

    return wrapper
