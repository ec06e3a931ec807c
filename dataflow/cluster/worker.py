"""A worker of live streams: a Ray actor with one dispatcher, on an event loop of its own."""

from __future__ import annotations

import asyncio
import functools
import os
import pickle
import socket
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter

import trio

from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.actors.dispatcher import Dispatcher
from dataflow.actors.loop import Loop, Spawn, TrioLoop
from dataflow.cluster.errors import WorkerError
from dataflow.cluster.hosted import Hosted
from dataflow.cluster.messages import Opening, Order, Rejection, StreamUpdate
from dataflow.cluster.shipping import pack_error, unpack_program
from dataflow.compiler.plan import Plan
from dataflow.errors import DataflowError

WORK_SECONDS = 0.02
"""How long a call goes on working before it answers with what is done so far."""


class StreamHost:
    """The streams of one worker. Other threads use only `news` and `exchange_from_thread`."""

    def __init__(self, plan: Plan, loop: Loop, spawn: Spawn) -> None:
        self._plan, self._loop, self._spawn = plan, loop, spawn
        self._dispatcher = Dispatcher(loop, plan.graph.loop)
        self._dispatcher.start(spawn)
        self._streams: dict[int, Hosted] = {}
        self._changed: dict[int, None] = {}
        self._is_answering = False
        self.news = threading.Event()

    def exchange_from_thread(self, orders: bytes) -> bytes:
        reports: Future[bytes] = Future()

        async def answer() -> None:
            reports.set_result(await self.exchange(orders))

        self._loop.from_thread(lambda: self._spawn(answer))
        return reports.result()

    async def exchange(self, data: bytes) -> bytes:
        self._is_answering = True
        answers: list[StreamUpdate | Rejection] = []
        for order in pickle.loads(data):
            try:
                self._obey(order)
            except Exception as error:
                answers.append(self._refuse(order.stream, error))
        await self._work()
        changed, self._changed = self._changed, {}
        answers += [self._report(number) for number in changed if number in self._streams]
        self._is_answering = False
        self.news.clear()
        if any(number in self._streams for number in self._changed):
            self.news.set()
        self._dispatcher.kick()
        return pickle.dumps(answers, pickle.HIGHEST_PROTOCOL)

    def _obey(self, order: Order) -> None:
        if order.opening is not None:
            self._open(order.stream, order.opening)
        self._changed[order.stream] = None
        self._streams[order.stream].obey(order)

    def _open(self, number: int, opening: Opening) -> None:
        notify = functools.partial(self._note_change, number)
        self._streams[number] = Hosted(self._plan, self._dispatcher, opening, notify)
        self._streams[number].start(opening)

    async def _work(self) -> None:
        deadline = perf_counter() + WORK_SECONDS
        networks = [self._streams[n].network for n in self._changed if n in self._streams]
        while networks and perf_counter() < deadline:
            self._dispatcher.work()
            while networks and not networks[-1].pending:
                networks.pop()
            if networks:
                await self._loop.checkpoint()

    def _report(self, number: int) -> StreamUpdate | Rejection:
        stream = self._streams[number]
        try:
            report = stream.report(number)
        except Exception as error:
            return self._refuse(number, error)
        if stream.is_gone:
            self._streams.pop(number).core.close()
        return report

    def _refuse(self, number: int, error: Exception) -> Rejection:
        if (stream := self._streams.pop(number, None)) is not None:
            stream.core.close()
        if not isinstance(error, DataflowError):
            cause, error = error, WorkerError(f"its worker cannot run the stream: {error!r}")
            error.__cause__ = cause
        return Rejection(number, pack_error(error))

    def _note_change(self, number: int) -> None:
        self._changed[number] = None
        if not self._is_answering:
            self.news.set()


class Worker:
    """The Ray actor. It has no `async def`, which would make Ray run all calls in one thread."""

    def identify(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()

    def load(self, program: bytes, loop: str) -> None:
        """Async nodes run on the graph's kind of `loop`, or else on the driver's."""
        plan = unpack_program(program)
        started: Future[StreamHost] = Future()
        arguments = plan, plan.graph.loop or loop, started
        threading.Thread(target=_run, args=arguments, name="dataflow", daemon=True).start()
        self._host = started.result()

    def exchange(self, orders: bytes) -> bytes:
        return self._host.exchange_from_thread(orders)

    def wait_for_news(self) -> None:
        """Until a stream has moved on by itself. The driver also hears of a death this way."""
        self._host.news.wait()


def _run(plan: Plan, kind: str, started: Future[StreamHost]) -> None:
    try:
        if kind == "asyncio":
            asyncio.run(_serve(plan, AsyncioLoop, started))
        else:
            trio.run(_serve, plan, TrioLoop, started)
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # a worker without its loop must be seen to be dead


async def _serve(plan: Plan, new_loop: Callable[[], Loop], started: Future[StreamHost]) -> None:
    loop = new_loop()
    async with loop.open_tasks() as spawn:
        started.set_result(StreamHost(plan, loop, spawn))
        await loop.event().wait()
