"""Any token as a value that strict JSON can hold, for files and for the server."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np


@attrs.frozen
class JsonEncoding:
    """JSON has no form for NaN, infinity or bytes, so each format chooses its own."""

    non_finite: Callable[[float], Any]
    binary: Callable[[bytes], str]

    def __call__(self, token: Any) -> Any:
        """Records become objects, and what has no other form becomes its text."""
        match token:
            case float() if not math.isfinite(token):
                return self.non_finite(float(token))
            case None | bool() | int() | float() | str():
                return token
            case complex():
                return self([token.real, token.imag])
            case np.ndarray() | np.generic():
                is_plain = token.dtype.kind in "biuf" and np.isfinite(token).all()
                return token.tolist() if is_plain else self(token.tolist())
            case bytes() | bytearray():
                return self.binary(bytes(token))
            case Mapping():
                return {str(key): self(each) for key, each in token.items()}
            case list() | tuple() | deque() | set() | frozenset():
                return [self(each) for each in token]
        if dataclasses.is_dataclass(token) and not isinstance(token, type):
            return self({f.name: getattr(token, f.name) for f in dataclasses.fields(token)})
        return self(attrs.asdict(token, recurse=False)) if attrs.has(type(token)) else str(token)
