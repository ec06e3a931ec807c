"""The models and their open streams, whichever protocol a stream came by."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import attrs

from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.actors.workers import Workers
from dataflow.errors import DataflowError
from dataflow.graph.ports import check_parameters
from dataflow.program import plan_of, supervise_on
from dataflow.server.logs import log
from dataflow.server.recordings import Folder, ServedRecording
from dataflow.server.refusal import GOING_AWAY, Refusal, known
from dataflow.server.settings import Limits, Model
from dataflow.server.tensors import read_json
from dataflow.streams.endpoint import derive
from dataflow.streams.live import Stream, endpoint_of
from dataflow.streams.supervisor import StreamLimits, Supervisor

LAST_WORDS_SECONDS = 2.0
"""How long a stream that is being stopped has to send its tail, or its reason."""
PROTOCOLS = ("websocket", "http")
_SWEEP_SECONDS = 0.25
_OUTCOMES = {408: "expired", 500: "failed", 503: "drained", 504: "expired"}
_ALL_OUTCOMES = ("ended", "abandoned", "refused", *_OUTCOMES.values())
_STATUSES = (400, 401, 403, 404, 405, 408, 413, 415, 429, 500, 503, 504)


@attrs.frozen(kw_only=True)
class Client:
    """What a served graph's Python nodes get as their `context`."""

    stream: str
    """The stream's id, as in the logs."""
    address: str | None
    """The client's address as the ASGI server gives it, if it does."""
    headers: Mapping[str, str] = attrs.field(repr=False)
    """Of the request that opened the stream, by lower-case name, less `authorization`."""


@attrs.define(eq=False)
class Session:
    """One open stream."""

    model: str
    protocol: str
    client: Client
    stream: Stream
    stop: Callable[[Refusal], None]
    """Asks the stream's owner to end it, and to give the client this reason."""
    sequence: int | str | None = None
    opened: float = attrs.Factory(time.monotonic)
    active: bool = True
    """Whether a message has passed since the last sweep."""
    last_active: float = attrs.Factory(time.monotonic)
    outcome: str = "abandoned"
    reason: str | None = None

    def identity(self) -> dict[str, Any]:
        """For the log alone: whoever knows a sequence's id can feed and read it."""
        return {
            "stream": self.client.stream,
            "model": self.model,
            "protocol": self.protocol,
            "client": self.client.address,
            "sequence": self.sequence,
        }

    def conclude(self, error: Refusal | DataflowError) -> Refusal:
        """Note why the stream ends, and return what its client may be told."""
        refusal = Refusal.of(error, self.client.stream)
        self.outcome, self.reason = _OUTCOMES.get(refusal.status, "refused"), refusal.reason
        return refusal


class Service:
    def __init__(self, models: Mapping[str, Model], limits: Limits, folder: Folder | None) -> None:
        self.models, self.limits, self.folder = models, limits, folder
        self.supervisors: dict[str, Supervisor] = {}
        self.sessions: dict[Session, None] = {}
        # Each count starts at 0, or Prometheus would miss its first rise.
        ends = itertools.product(models, PROTOCOLS, _ALL_OUTCOMES)
        self.closed = collections.Counter(dict.fromkeys(ends, 0))
        """By model, protocol and outcome."""
        self.refused = collections.Counter(dict.fromkeys(_STATUSES, 0))
        """Requests and connections, by status."""
        self.lag = 0.0
        """How late the last sweep woke, which tells how busy the event loop is."""
        self.draining = False
        self._emptied: asyncio.Event | None = None

    @property
    def is_ready(self) -> bool:
        return bool(self.supervisors) and not self.draining

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.supervisors.clear)
            limits, workers = StreamLimits(None, LAST_WORDS_SECONDS), Workers(self.limits.threads)
            for name, model in self.models.items():
                opening = supervise_on(AsyncioLoop(), model.program, limits, workers)
                self.supervisors[name] = await stack.enter_async_context(opening)
                self.supervisors[name].set(**model.parameters)
            self.draining, self._emptied = False, asyncio.Event()
            stack.callback(asyncio.create_task(self._sweep()).cancel)
            yield
            await self.drain()

    async def drain(self, seconds: float | None = None) -> None:
        """Admit no more streams, wait for the open ones, and then stop those that are left."""
        if not self.draining:
            self.draining = True
            log("draining", streams=len(self.sessions))
        await self._wait_until_empty(self.limits.drain_seconds if seconds is None else seconds)
        for session in list(self.sessions):
            session.stop(Refusal(503, "the server is shutting down", close_code=GOING_AWAY))
        await self._wait_until_empty(2 * LAST_WORDS_SECONDS)

    def find(self, name: str) -> Model:
        return self.models[known(name, self.models, "model", 404)]

    def check_room(self) -> None:
        if self.draining:
            raise Refusal(503, "the server is shutting down; try another")
        if not self.supervisors:
            raise Refusal(503, "the application has not started; enter its lifespan from yours")
        if len(self.sessions) >= self.limits.streams:
            raise Refusal(503, f"the limit of {self.limits.streams} streams is reached; try later")

    def check_parameters(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` holds JSON values, or tokens that came as tensors."""
        model = self.models[name]
        plan, ports = plan_of(model.program), model.program.parameters
        tokens = {
            key: read_json(f"parameter {key!r}", ports[known(key, ports, "parameter")], value)
            for key, value in given.items()
        }
        checked = check_parameters(plan.graph, tokens)
        if checked:
            derive(
                plan, {**plan.defaults, **check_parameters(plan.graph, model.parameters), **checked}
            )
        return checked

    @contextlib.asynccontextmanager
    async def open_session(
        self,
        name: str,
        protocol: str,
        scope: Mapping[str, Any],
        parameters: Mapping[str, Any],
        seed: int | None,
        stop: Callable[[Refusal], None],
    ) -> AsyncIterator[Session]:
        self.check_room()
        client, recording = _client(scope), None
        if self.folder is not None:
            started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            recording = ServedRecording(self.folder, f"{name}-{started}-{client.stream}")
        opening = self.supervisors[name].open_stream(
            parameters=parameters,
            seed=self.models[name].seed if seed is None else seed,
            context=client,
            record=recording,
        )
        session = None
        try:
            async with opening as stream:
                session = Session(name, protocol, client, stream, stop)
                self.sessions[session] = None
                log("stream opened", logging.DEBUG, **session.identity())
                yield session
        except DataflowError as error:
            if session is None:  # the client's part was checked before, so the fault is ours
                fields = {"stream": client.stream, "model": name, "reason": str(error)}
                log("stream not opened", logging.ERROR, **fields)
                raise Refusal.of_failure(error, client.stream) from error
            session.conclude(error)  # a failure that nobody is left to hear of
        finally:
            self._close(session, recording)

    def note_refusal(self, refusal: Refusal, scope: Mapping[str, Any]) -> None:
        self.refused[refusal.status] += 1
        fields = {"path": scope["path"][:200], "client": _address(scope)}
        log("refused", status=refusal.status, reason=refusal.reason, **fields)

    def _close(self, session: Session | None, recording: ServedRecording | None) -> None:
        failure = None if session is None else endpoint_of(session.stream).failure
        path = recording and recording.close(failed=failure is not None)
        if session is None:
            return
        if failure is not None:
            session.conclude(failure)
        del self.sessions[session]
        self.closed[session.model, session.protocol, session.outcome] += 1
        log(
            "stream closed",
            logging.INFO if failure is None else logging.ERROR,
            **session.identity(),
            outcome=session.outcome,
            reason=session.reason,
            seconds=round(time.monotonic() - session.opened, 3),
            accepted=session.stream.accepted,
            recording=path and str(path),
        )
        if not self.sessions and self._emptied is not None:
            self._emptied.set()

    async def _wait_until_empty(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.sessions and self._emptied is not None:
                    self._emptied.clear()
                    await self._emptied.wait()

    async def _sweep(self) -> None:
        """One timer for all streams, so that a message costs only a flag."""
        idle = self.limits.idle_seconds
        pause = min(_SWEEP_SECONDS, idle / 4)
        while True:
            due = time.monotonic() + pause
            await asyncio.sleep(pause)
            now = time.monotonic()
            self.lag = max(0.0, now - due)
            self._expire(now, idle)

    def _expire(self, now: float, idle: float) -> None:
        for session in list(self.sessions):
            if session.active:
                session.active, session.last_active = False, now
            elif now - session.last_active > idle:
                session.stop(Refusal(408, f"the stream expired after {idle:g} s idle"))


def _address(scope: Mapping[str, Any]) -> str | None:
    return str(scope["client"][0]) if scope.get("client") else None


def _client(scope: Mapping[str, Any]) -> Client:
    headers = {key.decode("latin-1"): value.decode("latin-1") for key, value in scope["headers"]}
    headers.pop("authorization", None)
    return Client(stream=secrets.token_hex(6), address=_address(scope), headers=headers)
