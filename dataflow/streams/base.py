"""The methods that live and static streams share. None of them waits."""

from __future__ import annotations

from typing import Any

from dataflow.actors import statistics
from dataflow.streams.core import StreamCore


class BaseStream:
    _core: StreamCore

    @property
    def accepted(self) -> dict[str, int]:
        """How many tokens each input has taken, so that a cancelled caller knows what to resend."""
        return self._core.accepted

    @property
    def leftovers(self) -> dict[str, int]:
        """How many tokens that derive from input were discarded, by channel."""
        return self._core.network.leftovers()

    def set(self, /, **parameters: Any) -> None:
        """Change parameters for the firings that follow. Work that can be done now comes first."""
        self._core.set(parameters)
        self._touched()

    def reset(self, node: str | None = None) -> None:
        """Return the state of one node or meta-operator, or of all, to the start."""
        self._core.reset(node)
        self._touched()

    def interrupt(self, node: str) -> None:
        """Cancel the work in flight from this node down, with its queued and unread tokens."""
        self._core.interrupt(node)
        self._touched()

    def statistics(self) -> statistics.StreamStatistics:
        """Firings, time, queue depth, drops and errors for each node."""
        return statistics.of_network(self._core.network)

    def _touched(self) -> None:
        """Actors may have been woken."""
