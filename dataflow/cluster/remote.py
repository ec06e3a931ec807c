"""The endpoint of a stream that runs on a worker.

The driver accepts a token, and then sees to it that it reaches a worker. All that it answers comes
from the worker's last report, and from the commands that it has sent since.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from threading import get_ident
from typing import Any

from dataflow.actors.draining import Drain, DrainStatus
from dataflow.actors.loop import Loop
from dataflow.actors.network import Network
from dataflow.actors.policy import CLOSE_SECONDS
from dataflow.actors.statistics import Counts, NodeStatistics, StreamStatistics
from dataflow.cluster.archive import Archive
from dataflow.cluster.counts import StreamCounts
from dataflow.cluster.fleet import Fleet
from dataflow.cluster.messages import Goal, Opening
from dataflow.cluster.remote_barrier import RemoteBarrier
from dataflow.cluster.remote_state import RemoteStreamState
from dataflow.cluster.shipping import dumps, pack_all
from dataflow.compiler.plan import Plan
from dataflow.errors import DataflowError, StreamFailure, UsageError
from dataflow.streams import node_scopes, usage_errors
from dataflow.streams.endpoint import Offer, Options, Outputs, derive
from dataflow.streams.live import Stream as LiveStream
from dataflow.streams.waiting import LiveEndpoint


class Stream(LiveStream):
    """One stream, from a cluster's `open_stream`. Its statistics are as last reported."""

    _endpoint: RemoteEndpoint

    @property
    def worker(self) -> int | None:
        """The number of the worker that has it, or None between two."""
        return self._endpoint.state.worker


class RemoteEndpoint(LiveEndpoint):
    close_seconds = 2 * CLOSE_SECONDS

    def __init__(
        self, plan: Plan, model: Network, loop: Loop, fleet: Fleet, number: int, options: Options
    ) -> None:
        """`model` is a network of the program that never starts, to tell its channels' kinds."""
        super().__init__(plan, options)
        derive(plan, self.parameters)
        parameters = pack_all("parameter", {**options.defaults, **self.chosen})
        restore = None if options.restore is None else bytes(options.restore)
        headers = None if self.spans is None else self.spans.headers()
        opening = Opening(
            _packed_context(options.context), parameters, restore, span_headers=headers
        )
        opening = opening._replace(checkpointed=options.checkpointed, seed=options.seed)
        self.state = RemoteStreamState(number, loop, opening, plan.inputs, plan.graph.outputs)
        self.loop, self.changed, self.thread = loop, self.state.changed, get_ident()
        self.warnings, self.barrier = self.state.warnings, RemoteBarrier(self.state)
        self._model, self._fleet = model, fleet
        self._accepted = dict.fromkeys(plan.inputs, 0)
        self._ended: set[str] = set()
        if (stored := self.restored) is not None:
            self._accepted = {name: stored.accepted.get(name, 0) for name in plan.inputs}
            self._ended, self.restored = plan.inputs.keys() & stored.ended, None
        self._goal: int | None = None
        """What the owner is collecting for."""
        self._draining: int | None = None
        self._is_halted = False

    def keep_in(self, record: Any, trace: Any) -> None:
        if record is not None or trace is not None:
            self.state.archive = Archive(record, trace, self.loop.now, self.state.warn)

    @property
    def accepted(self) -> dict[str, int]:
        return dict(getattr(self.state.failure, "accepted", None) or self._accepted)

    @property
    def leftovers(self) -> dict[str, int]:
        return self._counts().leftovers

    @property
    def failure(self) -> DataflowError | None:
        return self.state.failure

    @property
    def is_over(self) -> bool:
        return self.state.status.is_over

    def statistics(self) -> StreamStatistics:
        nodes, unread, _ = self._counts()
        return StreamStatistics(
            {name: NodeStatistics(*counts) for name, counts in nodes.items()},
            {name: unread[name] + len(self.state.buffers[name]) for name in unread},
        )

    def counts(self) -> Iterable[tuple[str, Counts]]:
        return self._counts().nodes.items()

    def open_nowait(self) -> bool:
        self._fleet.place(self.state)
        return False

    def is_open(self) -> bool:
        return self.state.counts is not None or self.state.is_done

    def check_started(self) -> None:
        if self.state.counts is None:
            self.raise_failure()

    def check(self, feeds: Mapping[str, Any]) -> Offer:
        return pack_all("input", super().check(feeds))

    def send_nowait(self, offer: Offer) -> bool:
        state = self.state
        if state.failure is None:
            for name in self._ended.intersection(offer):
                raise usage_errors.input_ended(name)
            if self.should_retry(offer):
                for name in offer:
                    self._accepted[name] += 1
                state.command("input", offer)
                return True
        state.waiting.update(offer.keys())
        state.wake(state)
        return False

    def should_retry(self, offer: Offer) -> bool:
        return self.is_over or all(self.state.room(n) > 0 or n in self._ended for n in offer)

    def withdraw(self, offer: Offer) -> None:
        self.state.waiting.subtract(offer.keys())
        self.state.wake(self.state)

    def end(self, names: Sequence[str] = ()) -> None:
        named = list(map(self.check_input, names)) or self._accepted
        if ending := [name for name in named if name not in self._ended]:
            self._ended.update(ending)
            self.state.command("end", ending)
            self.changed.notify()

    def set_collecting(self, collecting: bool) -> None:
        self._pursue(Goal.OVER if collecting else None)

    def should_yield(self) -> bool:
        """A step is about to wait for the worker in any case, and must not order twice."""
        return self._goal is None or self.state.is_done

    def run_nowait(self) -> bool:
        self._pursue(Goal.REST)
        return False

    def is_at_rest(self) -> bool:
        return self._goal in self.state.answers or self.state.is_done

    has_collected_all = is_at_rest

    def can_receive(self, names: Collection[str]) -> bool:
        """Tokens are asked for ahead of need, unless they are made on demand."""
        state = self.state
        has_token = any(state.buffers[name] for name in names)
        for name in names:
            channel, held = self._model.outlets[name].channel, len(state.buffers[name])
            ahead = state.read_ahead(name, channel.spec)
            promised = held + state.allowed.get(name, 0) - state.received[name]
            if channel.lazy and not has_token:
                state.allow(name, 1)
            elif not channel.lazy and promised <= ahead // 2:
                state.allow(name, ahead - held)
        return has_token

    def has_ended(self, names: Collection[str]) -> bool:
        return all(name in self.state.status.exhausted for name in names)

    def has_open_inputs(self) -> bool:
        return len(self._ended) < len(self._accepted)

    def receive_nowait(self, name: str, most: int = 1) -> list[Any]:
        buffer = self.state.buffers[name]
        return [buffer.popleft() for _ in range(min(most, len(buffer)))]

    def receive_all(self) -> Outputs:
        buffers = self.state.buffers
        return {name: self.receive_nowait(name, len(buffers[name])) for name in buffers}

    def prepare_change(self, checked: Mapping[str, Any]) -> Callable[[], None]:
        values = {**self.parameters, **checked}
        derive(self.plan, values)
        packed = pack_all("parameter", checked)

        def change() -> None:
            self.parameters = values
            self.state.command("set", packed)

        return change

    def reset(self, node: str | None) -> None:
        self.check_open("reset")
        node_scopes.controlled_paths(self.plan, node)
        self.state.command("reset", node)

    def interrupt(self, node: str) -> None:
        self.check_open("interrupt")
        paths, outlets = node_scopes.interrupted_paths(self.plan, node), self._model.outlets
        below = [name for name, outlet in outlets.items() if outlet.channel.producer.name in paths]
        self.state.command("interrupt", node, muting=below)

    def request_snapshot(self) -> int:
        self.check_open("take a snapshot")
        return self.state.pursue(Goal.SNAPSHOT)

    def has_snapshot(self, ticket: int) -> bool:
        return ticket in self.state.answers or self.state.is_done

    def take_snapshot(self, ticket: int) -> bytes:
        if self.failure is not None:
            self.raise_failure()
        if not isinstance(answer := self.state.answers.get(ticket), bytes):
            raise answer or UsageError("cannot take a snapshot: the stream has left its worker")
        self._snapshot_at = self.accepted
        return answer

    def end_snapshot(self, ticket: int) -> None:
        self.state.give_up(ticket)

    def begin_drain(self) -> None:
        """With no sinks, one that has ended is still asked once, to hear of any leftovers."""
        if not self.is_over and (Drain.of(self._model) or not self.has_open_inputs()):
            goal = Goal.FLUSH if self._flushes_on_leaving() else Goal.DRAIN
            self._draining = self.state.pursue(goal)

    def drain_status(self) -> DrainStatus | None:
        state, model = self.state, Drain.of(self._model)
        is_owed = model is not None or self._draining is not None
        if not is_owed or self.is_over or self._draining in state.answers:
            return None
        sinks = [] if model is None else [sink.name for sink in model.sinks]
        status = state.status.drain or DrainStatus(0, 0, sinks, True)
        return status._replace(
            undelivered=status.undelivered + (sum(state.unacknowledged.values()) if sinks else 0),
            is_busy=status.is_busy or state.needs_opening or not state.status.is_draining,
        )

    def fail(self, failure: StreamFailure) -> None:
        self.state.failure = self.state.failure or failure

    def close(self) -> None:
        self.closed = True
        if not self._is_halted:
            self._is_halted = True
            self.state.close()

    def is_released(self) -> bool:
        return self.state.is_done or self.state.needs_opening

    def release(self) -> None:
        self._end_span()
        if self.state.needs_opening:
            self._fleet.withdraw(self.state)
        if self.state.archive is not None:
            self._note_failure()
            self.state.archive.close()

    def _note_failure(self) -> None:
        """One that a worker refused to open has nothing to save."""
        state = self.state
        if state.archive is not None and state.failure is not None and state.counts is not None:
            state.archive.save_failure(self)

    def _has_run_to_its_end(self) -> bool:
        has_drained = self._draining in self.state.answers and Drain.of(self._model) is not None
        return self.is_over or has_drained

    def _pursue(self, goal: Goal | None) -> None:
        if self._goal is not None:
            self.state.give_up(self._goal)
        self._goal = None if goal is None else self.state.pursue(goal)

    def _counts(self) -> StreamCounts:
        return StreamCounts.unpack(self.state.counts or StreamCounts.pack(self._model))


def _packed_context(context: Any) -> bytes:
    try:
        return dumps(context)
    except Exception as error:
        raise UsageError(
            f"context= cannot be sent to a worker: {error}; pass plain data such as an address, "
            "and connect in a class node's `open`"
        ) from None
