"""The WebSocket protocol: one stream for each connection."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from dataflow.actors.actor import Actor
from dataflow.actors.observer import Observer
from dataflow.errors import DataflowError, StreamFailure
from dataflow.server import messages
from dataflow.server.decoding import Decoders
from dataflow.server.guard import Guard
from dataflow.server.intake import Intake
from dataflow.server.lead import check_lead
from dataflow.server.refusal import (
    GOING_AWAY,
    LONGEST_NAME,
    Refusal,
    check_fields,
    expect,
    known,
    optional,
    parse_object,
    seed_in,
    too_large,
)
from dataflow.server.service import LAST_WORDS_SECONDS, Service, Session
from dataflow.server.tensors import read_json
from dataflow.streams.local import LocalEndpoint, local_endpoint_of
from dataflow.streams.node_scopes import interrupted_outputs

_START_SECONDS = 10.0
_FORMAT = ("encoding", "rate", "channels", "shape")
_START = ("type", "token", "input", "parameters", "seed", "outputs", "interrupts", *_FORMAT)
_FIELDS = {
    "select": ("type", "input", *_FORMAT),
    "send": ("type", "inputs"),
    "set": ("type", "parameters"),
    "reset": ("type", "node"),
    "interrupt": ("type", "node"),
    "end": ("type", "input"),
}


class _Gone(Exception):
    """The client has disconnected."""


class StreamSocket:
    """An ASGI application for one route."""

    def __init__(self, service: Service, guard: Guard) -> None:
        self._service, self._guard = service, guard
        self._decoders = Decoders(service.limits.message_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        # An ASGI server raises OSError on a send to a client that has gone.
        with contextlib.suppress(_Gone, OSError):
            await send({"type": "websocket.accept"})
            try:
                await self._serve(scope, receive, send)
            except (Refusal, DataflowError) as error:
                self._service.note_refusal(Refusal.of(error), scope)
                for message in messages.farewell(Refusal.of(error)):
                    await send(message)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, name = self._service, scope["path_params"]["model"]
        start = await self._start_message(receive)
        self._guard.check_token(Headers(scope=scope), optional(start, "token", str))
        service.find(name)
        service.check_room()
        parameters = service.check_parameters(name, optional(start, "parameters", dict) or {})
        seed = seed_in(start)
        conversation = _Conversation(
            service, name, self._decoders, start, parameters, receive, send
        )
        with contextlib.closing(conversation.intake):
            await conversation.intake.start(start)  # a bad format is not to cost a stream
            opening = service.open_session(
                name, "websocket", scope, parameters, seed, conversation.stop
            )
            async with opening as session:
                await conversation.run(session)
            await conversation.take_leave()

    async def _start_message(self, receive: Receive) -> dict[str, Any]:
        limits = self._service.limits
        seconds = min(_START_SECONDS, limits.idle_seconds)
        example = '{"type": "start", "encoding": "s16le", "rate": 16000}'
        try:
            async with asyncio.timeout(seconds):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, f"no message came in {seconds:g} s; begin with {example}") from None
        start = _parse(message, limits.message_bytes) if message.get("bytes") is None else {}
        if start.get("type") != "start":
            raise Refusal(400, f"the first message must be text such as {example}")
        check_fields(start, _START, "'start' field")
        return start


class _Interrupts(Observer):
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        if kind == "interrupt":
            self._tell(argument)


class _Conversation:
    """A reader and a writer. Whichever ends first, or `stop`, ends both."""

    _session: Session
    _endpoint: LocalEndpoint

    def __init__(
        self,
        service: Service,
        name: str,
        decoders: Decoders,
        start: dict[str, Any],
        parameters: Mapping[str, Any],
        receive: Receive,
        send: Send,
    ) -> None:
        self._service, self._name, self._model = service, name, service.models[name]
        self._receive, self._send = receive, send
        self._inputs = self._model.program.inputs
        chosen = known(start.get("outputs", "json"), messages.OUTPUT_FORMATS, "output format")
        self._encode = messages.OUTPUT_FORMATS[chosen]
        self.intake = Intake(self._model, parameters, decoders, self._feed)
        self._outbox: deque[Message] = deque()
        self._tells_interrupts = optional(start, "interrupts", bool)
        self._has_notice = asyncio.Event()
        self._just_interrupted: set[str] = set()
        """Their notices wait at the outbox's end. More would pile up if the client never reads."""
        self._ended: set[str] = set()
        self._sending = asyncio.Lock()
        self._verdict: asyncio.Future[BaseException | None] = asyncio.Future()

    async def run(self, session: Session) -> None:
        self._session = session
        self._endpoint = local_endpoint_of(session.stream)
        ports = messages.describe_ports(self._model, self.intake.rates)
        self._outbox.append(messages.notice("ready", stream=session.client.stream, **ports))
        reader, writer = (asyncio.create_task(self._guarded(w)) for w in (self._read, self._write))
        tasks = [reader, writer]
        if self._tells_interrupts:
            self._endpoint.network.observers += (_Interrupts(self._post_interrupt),)
            tasks.append(asyncio.create_task(self._guarded(self._write_notices)))
        try:
            verdict = await self._verdict
            reader.cancel()
            if isinstance(verdict, Refusal) and verdict.close_code == GOING_AWAY:
                await self._flush_tail(writer)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        self._conclude(verdict)

    async def take_leave(self) -> None:
        """The stream's place is free by now, so a client may reconnect as soon as it hears."""
        limits, is_whole = self._service.limits, self._session.outcome == "ended"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limits.idle_seconds if is_whole else LAST_WORDS_SECONDS):
                await self._flush()

    def stop(self, verdict: BaseException | None) -> None:
        if not self._verdict.done():
            self._verdict.set_result(verdict)

    def _conclude(self, verdict: BaseException | None) -> None:
        session = self._session
        if isinstance(verdict, _Gone | OSError):
            self._outbox.clear()
            return
        if verdict is not None and not isinstance(verdict, Refusal | DataflowError):
            raise verdict
        self._collect()
        error = self.intake.torn if verdict is None else verdict
        if error is None:
            session.outcome = "ended"
            self._outbox.append(messages.notice("end", leftovers=session.stream.leftovers))
        self._outbox += messages.farewell(None if error is None else session.conclude(error))

    async def _flush_tail(self, writer: asyncio.Task[None]) -> None:
        with contextlib.suppress(TimeoutError, Refusal, DataflowError):
            async with asyncio.timeout(LAST_WORDS_SECONDS):
                await self._end(self._inputs)
                await asyncio.wait([writer])

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self.stop(error)
        else:
            self.stop(None)

    async def _write(self) -> None:
        await self._flush()
        async for name, token in self._session.stream:
            # Outputs take turns to be read, which would shuffle tokens that are ready together.
            ready = self._endpoint.receive_all()
            self._post(ready | {name: [token, *ready[name]]})
            self._endpoint.kick()
            await self._flush()
        await self._endpoint.until(lambda: self._endpoint.is_over)  # its outputs may end early
        self._endpoint.conclude()

    def _post_interrupt(self, node: str) -> None:
        """It is posted as it takes effect, so every output that follows it is a new one."""
        if node not in self._just_interrupted:
            self._just_interrupted.add(node)
            outputs = interrupted_outputs(self._endpoint.plan, node)
            self._outbox.append(messages.notice("interrupted", node=node, outputs=outputs))
            self._has_notice.set()

    async def _write_notices(self) -> None:
        """The writer would hold a notice until the next output."""
        while await self._has_notice.wait():
            self._has_notice.clear()
            await self._flush()
            self._just_interrupted.clear()

    def _collect(self) -> None:
        self._post(self._endpoint.receive_all())
        self._endpoint.kick()

    def _post(self, outputs: Mapping[str, Iterable[Any]]) -> None:
        self._just_interrupted.clear()
        for name, tokens in outputs.items():
            self._outbox += (self._encode(name, token) for token in tokens)

    async def _settle(self) -> None:
        await self._endpoint.until(self._endpoint.is_settled)

    async def _flush(self) -> None:
        async with self._sending:
            outbox = self._outbox
            while outbox:
                await self._send(outbox[0])  # if this is cancelled, the message is not lost
                outbox.popleft()
                self._session.active = True

    async def _read(self) -> None:
        session, limit = self._session, self._service.limits.message_bytes
        try:
            while True:
                message = await self._receive()
                session.active = True
                if (data := message.get("bytes")) is None:
                    await self._obey(_parse(message, limit))
                elif len(data) > limit:
                    raise too_large("a message", limit)
                else:
                    await self.intake.take(data)
        except (Refusal, DataflowError):
            await self._settle()  # what came before the bad message is still answered
            raise

    async def _feed(self, name: str, tokens: Iterable[Any]) -> None:
        session = self._session
        for token in tokens:
            if self._endpoint.failure is not None:
                return  # the writer reports it, after the outputs
            if name in self._ended:
                raise Refusal(400, f"input {name!r} has ended; send everything before 'end'")
            check_lead(session.stream, name, token, self._service.limits.message_bytes)
            try:
                await session.stream.send({name: token})
            except StreamFailure as failure:
                self._post(failure.outputs)
            session.active = True

    async def _obey(self, order: dict[str, Any]) -> None:
        kind = known(order.get("type"), _FIELDS, "message type")
        check_fields(order, _FIELDS[kind], f"{kind!r} field")
        if kind == "select":
            await self.intake.select(order)
        elif kind == "send":
            for name, value in expect(order.get("inputs"), dict, "'inputs'").items():
                port = self._inputs[known(name, self._inputs, "input")]
                await self._feed(name, [read_json(f"input {name!r}", port, value)])
        elif kind == "end":
            name = order.get("input")
            await self._end(self._inputs if name is None else [known(name, self._inputs, "input")])
        else:
            await self._control(kind, order)
        await asyncio.sleep(0)  # a burst of these must not hold up other clients

    async def _end(self, names: Iterable[str]) -> None:
        for name in names:
            await self.intake.end(name)
            self._ended.add(name)
            await self._session.stream.end(name)

    async def _control(self, kind: str, order: dict[str, Any]) -> None:
        """The answer parts the outputs from before the event from those after it."""
        stream, node = self._session.stream, optional(order, "node", str)
        node = node and node[:LONGEST_NAME]
        if kind == "interrupt":
            stream.interrupt(expect(node, str, "'node'"))
        elif kind == "set":
            given = expect(order.get("parameters"), dict, "'parameters'")
            await self._settle()
            parameters = self._service.check_parameters(self._name, given)
            self.intake.check_change(parameters)
            stream.set(**parameters)
        else:
            await self._settle()
            stream.reset(node)
        self._collect()
        self._outbox.append(messages.notice(kind))
        if kind == "reset" and node is None:
            await self.intake.restart()
        await self._flush()


def _parse(message: Message, limit: int) -> dict[str, Any]:
    if message["type"] == "websocket.disconnect":
        raise _Gone
    if len(message["text"]) > limit:
        raise too_large("a message", limit)
    return parse_object(message["text"], "a text message")
