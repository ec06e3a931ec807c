"""The way to watch a network without changing what it does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Claim


class Observer:
    """Each method is called on the scheduler's thread, just before the event takes effect."""

    def on_input(self, name: str, tokens: Sequence[Any]) -> None:
        """The stream accepts tokens."""

    def on_input_end(self, name: str) -> None:
        """An input ends."""

    def on_claim(self, actor: Actor) -> None:
        """An actor is about to execute."""

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        """An actor commits an executed claim."""

    def on_output(self, name: str, tokens: Sequence[Any]) -> None:
        """The stream hands tokens to its owner."""

    def on_flush(self, actor: Actor) -> None:
        """An actor has met the clean end of its input."""

    def on_finish(self, actor: Actor, broken: bool) -> None:
        """An actor closes its outputs."""

    def on_fault(self, actor: Actor, cause: Exception, when: str) -> None:
        """A node fails outside a firing."""

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        """The owner or the graph sets parameters, resets or interrupts."""

    def on_supplied(self) -> None:
        """New parameters have taken effect."""

    def on_settled(self) -> None:
        """A commit has taken effect, and nothing is half done."""

    def on_failure(self) -> None:
        """The owner is about to hear that the stream has failed."""

    def on_halt(self) -> None:
        """The stream is being closed, wherever its actors stand. No event follows but the next."""

    def on_close(self) -> None:
        """The stream is closed, and its nodes too."""
