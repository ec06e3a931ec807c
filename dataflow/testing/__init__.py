"""Checks for a user's own graph. They load on first use, since pytest imports the plugin."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dataflow.testing.gradients import check_gradients
    from dataflow.testing.invariance import assert_chunk_invariant, assert_schedule_invariant

__all__ = ["assert_chunk_invariant", "assert_schedule_invariant", "check_gradients"]

_HOMES = {
    "assert_chunk_invariant": "invariance",
    "assert_schedule_invariant": "invariance",
    "check_gradients": "gradients",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'dataflow.testing' has no attribute {name!r}")
        return getattr(importlib.import_module(f"dataflow.testing.{_HOMES[name]}"), name)
