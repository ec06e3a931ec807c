"""Streams that outlive a request. Each has a task that owns it and takes its requests in order."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Mapping
from typing import Any, TypeAlias, cast

import attrs

from dataflow.errors import DataflowError
from dataflow.server.inference import Inference
from dataflow.server.lead import check_lead
from dataflow.server.refusal import Refusal, shown
from dataflow.server.service import Service, Session
from dataflow.streams.endpoint import Outputs

_Key: TypeAlias = tuple[str, int | str]
_Job: TypeAlias = tuple[Inference, "asyncio.Future[Outputs | Refusal]"]

_REMEMBERED = 10_000
"""How many past sequences can be told why they are gone. The rest are just unknown."""
_MOST_WAITING = 64


class Sequences:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._open: dict[_Key, _Sequence] = {}
        self._gone: collections.OrderedDict[_Key, str] = collections.OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()

    async def infer(self, name: str, request: Inference, scope: Mapping[str, Any]) -> Outputs:
        parameters = self._service.check_parameters(name, request.parameters)
        request = attrs.evolve(request, parameters=parameters)
        key = None if request.sequence is None else (name, request.sequence)
        if key is not None and not request.starts:
            return await self._find(key).submit(request)
        # As on Triton, starting a sequence that is open starts it again.
        while key in self._open and not self._service.draining:
            await self._open[key].make_way()
        self._service.check_room()
        sequence = _Sequence(self._service, name, scope)
        if key is not None:
            self._open[key] = sequence
            self._gone.pop(key, None)
        self._tasks.add(task := asyncio.create_task(self._own(key, sequence, request)))
        task.add_done_callback(self._tasks.discard)
        return await sequence.submit(request)

    def _find(self, key: _Key) -> _Sequence:
        if key not in self._open:
            raise _not_open(key[1], self._gone.get(key, "it is unknown"))
        return self._open[key]

    async def _own(self, key: _Key | None, sequence: _Sequence, first: Inference) -> None:
        try:
            await sequence.run(first)
        finally:
            if key is not None:
                del self._open[key]
                self._gone[key] = sequence.reason
                if len(self._gone) > _REMEMBERED:
                    self._gone.popitem(last=False)


class _Sequence:
    def __init__(self, service: Service, name: str, scope: Mapping[str, Any]) -> None:
        self._service, self._name, self._scope = service, name, scope
        self._jobs: asyncio.Queue[_Job | Refusal] = asyncio.Queue()
        self._current: asyncio.Future[Outputs | Refusal] | None = None
        self._closed = asyncio.Event()
        self._deadline: asyncio.Timeout | None = None
        self._stopped: Refusal | None = None
        self.reason = "it has ended"

    async def submit(self, request: Inference) -> Outputs:
        if self._jobs.qsize() >= _MOST_WAITING:
            raise Refusal(429, f"{_MOST_WAITING} requests wait on this sequence; await the replies")
        answer: asyncio.Future[Outputs | Refusal] = asyncio.Future()
        self._jobs.put_nowait((request, answer))
        if isinstance(result := await asyncio.shield(answer), Refusal):
            raise result
        return result

    async def make_way(self) -> None:
        self._jobs.put_nowait(Refusal(409, "it was started again"))
        await self._closed.wait()

    async def run(self, first: Inference) -> None:
        last: Outputs | Refusal = Refusal(500, "the server failed; its log has the cause")
        opening = self._service.open_session(
            self._name, "http", self._scope, first.parameters, first.seed, self._stop
        )
        try:
            async with opening as session:
                session.sequence = first.sequence
                last = await self._serve(session, first.seed)
        except Refusal as refusal:  # it did not open, so the first request is still waiting
            last, self.reason = refusal, str(refusal)
            _, self._current = cast(_Job, self._jobs.get_nowait())
        finally:
            # The last reply waits until the stream has closed: its place is free, and its
            # recording whole, by the time that the client hears.
            if self._current is not None:
                self._current.set_result(last)
            while not self._jobs.empty():
                if not isinstance(job := self._jobs.get_nowait(), Refusal):
                    job[1].set_result(_not_open(first.sequence, self.reason))
            self._closed.set()

    def _stop(self, refusal: Refusal) -> None:
        """A sequence that has a request in hand, or waiting, is not idle."""
        is_expiry = refusal.status == 408
        if self._deadline is None:
            if not is_expiry or self._jobs.empty():
                self._jobs.put_nowait(refusal)
        elif not is_expiry and not self._deadline.expired():
            self._stopped = refusal
            self._deadline.reschedule(0)

    async def _serve(self, session: Session, seed: int | None) -> Outputs | Refusal:
        while not isinstance(result := await self._jobs.get(), Refusal):
            request, self._current = result
            try:
                if request.seed not in (None, seed):
                    raise Refusal(
                        400, "a sequence keeps its first seed; give it with sequence_start"
                    )
                outputs = await self._step(session, request)
            except (Refusal, DataflowError) as error:
                result = Refusal.of(error, session.client.stream)
                if result.status >= 500 or request.opens:
                    break
                self._current.set_result(result)  # refused, and the stream is as it was
            else:
                if request.closes:
                    session.outcome = "ended"
                    return outputs
                self._current.set_result(outputs)
            self._current, session.active = None, True
        session.conclude(result)
        self.reason = str(result)
        return result

    async def _step(self, session: Session, request: Inference) -> Outputs:
        stream, limits = session.stream, self._service.limits
        seconds = limits.idle_seconds
        for name, token in request.feeds.items():
            check_lead(stream, name, token, limits.message_bytes)
        try:
            async with asyncio.timeout(seconds) as self._deadline:
                if request.parameters and not request.opens:
                    stream.set(**request.parameters)
                outputs = await stream.step(request.feeds)
                if request.closes:
                    for name, tail in (await stream.finish()).items():
                        outputs[name] += tail
                return outputs
        except TimeoutError:
            late = Refusal(504, f"a request took over {seconds:g} s, so its stream was closed")
            raise self._stopped or late from None
        finally:
            self._deadline = None


def _not_open(sequence: int | str | None, reason: str) -> Refusal:
    return Refusal(
        400,
        f"sequence {shown(sequence)} is not open: {reason}; begin one with 'sequence_start'",
    )
