"""Many states of one region in one stream, for a node that gives each key its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from dataflow.actors.behavior import Claim


class Lanes(Protocol):
    """A table with a lane for each state. A lane is a number, and costs no object."""

    most_firings: int
    """In one claim."""

    def add(self) -> int:
        """A lane in the initial state, as the parameters now have it."""

    def remove(self, lane: int) -> None: ...

    def export_state(self, lane: int) -> dict[str, Any]:
        """As `NodeState.export_state`."""

    def load_state(self, lane: int, states: dict[str, Any]) -> None: ...

    def execute(self, lanes: Sequence[int], claim: Claim) -> None:
        """Execute a claim of the region, with each firing on its own entry of `lanes`.

        The firings of a lane that comes more than once run in order.
        """
