"""The way to watch a network without changing what it does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dataflow.actors.actor import Actor
    from dataflow.actors.behavior import Claim


class Observer:
    """Each method is called on the scheduler's thread, just before the event takes effect."""

    def on_input(self, name: str, tokens: Sequence[Any]) -> None:
        """The stream accepts tokens."""

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        """An actor commits an executed claim."""

    def on_output(self, name: str, tokens: Sequence[Any]) -> None:
        """The stream hands tokens to its owner."""
