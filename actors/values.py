"""Plain data is a value."""

from __future__ import annotations

from typing import Any

import numpy as np


def seal(token: Any) -> Any:
    """A read-only copy of an array that someone could still change; anything else as it is."""
    if isinstance(token, np.ndarray) and (token.flags.writeable or token.base is not None):
        token = token.copy()
        token.setflags(write=False)
    return token
