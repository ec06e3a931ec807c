"""The methods that live and static streams share. None of them waits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trio.lowlevel import enable_ki_protection

from dataflow.actors import statistics
from dataflow.streams.endpoint import Endpoint


class Controls:
    _endpoint: Endpoint

    @property
    def accepted(self) -> dict[str, int]:
        """How many tokens each input has taken, so that a cancelled caller knows what to resend."""
        return self._endpoint.accepted

    @property
    def leftovers(self) -> dict[str, int]:
        """How many tokens that derive from input were discarded, by channel."""
        return self._endpoint.leftovers

    @enable_ki_protection
    def set(self, /, **parameters: Any) -> None:
        """Change parameters for the firings that follow. Work that can be done now comes first."""
        self._control("set a parameter", self._endpoint.set, parameters)

    @enable_ki_protection
    def reset(self, node: str | None = None) -> None:
        """Return the state of one node or meta-operator, or of all, to the start."""
        self._control("reset", self._endpoint.reset, node)

    @enable_ki_protection
    def interrupt(self, node: str) -> None:
        """Cancel the work in flight from this node down, with its queued and unread tokens."""
        self._control("interrupt", self._endpoint.interrupt, node)

    def statistics(self) -> statistics.StreamStatistics:
        """Firings, time, queue depth, drops and errors for each node."""
        return self._endpoint.statistics()

    def _control(self, action: str, apply: Callable[[Any], None], argument: Any) -> None:
        raise NotImplementedError
