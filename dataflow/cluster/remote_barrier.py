"""The driver's way to the `Barrier` of a stream on a worker. The checkpoint is the driver's file.

A cut comes in the same report as the log up to it. So if the worker dies, the next one has the
very tokens that the checkpoint has, and may give them to the sinks once it is confirmed.
"""

from __future__ import annotations

from collections.abc import Mapping

from dataflow.cluster.errors import WorkerError
from dataflow.cluster.messages import Goal
from dataflow.cluster.remote_state import RemoteStreamState
from dataflow.cluster.shipping import pack_error
from dataflow.errors import StreamFailure
from dataflow.streams.barrier import Cut


class RemoteBarrier:
    def __init__(self, state: RemoteStreamState) -> None:
        self._state = state
        self._tickets: dict[Goal, int] = {}

    def is_wanted(self) -> bool:
        return self._state.status.wants_checkpoint

    def hold(self, holding: bool) -> None:
        if holding:
            self._pursue(Goal.CUT)
            self._state.wake(self._state)  # a worker that is never at rest looks only when asked
        else:
            self._give_up(Goal.CUT)

    def cut(self, *, may_postpone: bool = False) -> Cut | None:
        """The worker encodes it."""
        answer: Cut | Exception | None = self._state.answers.get(self._tickets.get(Goal.CUT, -1))
        if isinstance(answer, Exception):
            raise answer
        if answer is None and self._state.is_done:
            raise WorkerError("the stream has left its worker")
        return answer

    def confirm(self, counts: Mapping[str, int]) -> None:
        state = self._state
        self._give_up(Goal.QUIET)
        state.confirmed, state.status = counts, state.status._replace(wants_checkpoint=False)
        state.wake(state)

    def pause_sources(self) -> None:
        self._pursue(Goal.PAUSE)

    def is_quiet(self) -> bool:
        """Whether it has been so, since the last checkpoint was confirmed."""
        return self._pursue(Goal.QUIET) in self._state.answers or self._state.is_done

    def halt(self, failure: StreamFailure) -> None:
        self._state.failure = self._state.failure or failure
        self._state.command("halt", pack_error(failure))

    def _pursue(self, goal: Goal) -> int:
        if goal not in self._tickets:
            self._tickets[goal] = self._state.pursue(goal)
        return self._tickets[goal]

    def _give_up(self, goal: Goal) -> None:
        if goal in self._tickets:
            self._state.give_up(self._tickets.pop(goal))
