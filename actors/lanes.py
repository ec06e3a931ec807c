"""Many states of one region in one stream, for a node that gives each key its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from dataflow.actors.behavior import Claim


class Lanes(Protocol):
    """A table with a lane for each state. A lane is a number, and costs no object."""

    most_firings: int
    """In one claim."""

    def add(self) -> int:
        """A lane in the initial state, as the parameters now have it."""

    def remove(self, lane: int) -> None: ...

    def export_states(self, lanes: Sequence[int]) -> dict[str, Any]:
        """By a Memorize's path, one array of what it holds: lane by lane, and oldest first."""

    def load_states(self, lanes: Sequence[int], states: Mapping[str, Any]) -> None:
        """Nodes that are not named keep their states."""

    def execute(self, lanes: Sequence[int], claim: Claim) -> None:
        """Execute a claim of the region, with each firing on its own entry of `lanes`.

        The firings of a lane that comes more than once run in order.
        """
