"""Workers in this process, in place of Ray's: they run in virtual time, and die when told to."""

import contextlib
import functools
import types
from concurrent.futures import Future

from dataflow.cluster.connection import SILENCE_SECONDS
from dataflow.cluster.fleet import Fleet
from dataflow.cluster.shipping import pack_program, unpack_program
from dataflow.cluster.supervisor import model_stream, supervise
from dataflow.cluster.worker import StreamHost
from dataflow.program import plan_of
from dataflow.streams.supervisor import StreamLimits

LATENCY = 0.001
_unpacked = functools.lru_cache(4)(unpack_program)


class Crash(KeyboardInterrupt):
    """A node raises this to kill its worker. Any other error would fail only its stream."""


def crash():
    raise Crash


class _News:
    def __init__(self):
        self.is_set, self.waiting = False, []

    def set(self):
        self.is_set = True
        while self.waiting:
            self.waiting.pop()()

    def clear(self):
        self.is_set = False


class Actor:
    def __init__(self, cluster):
        self._cluster, self._loop = cluster, cluster.loop
        self._host, self._calls, self.is_dead = None, set(), False
        self.hangs = False
        for name in ("identify", "load", "exchange", "wait_for_news"):
            remote = functools.partial(self._call, getattr(self, f"_{name}"))
            setattr(self, name, types.SimpleNamespace(remote=remote))

    def kill(self):
        self.is_dead = True
        for stream in self._host._streams.values() if self._host else ():
            stream.core.close()
        self._host and self._host.news.set()
        while self._calls:
            self._calls.pop().set_exception(ConnectionError("it has died"))

    def _spawn(self, work, *, self_ending=False):
        async def guarded():
            try:
                await work()
            except Crash:
                self._cluster.crashes += not self.is_dead
                self.kill()

        self._cluster.spawn(guarded, self_ending=self_ending)

    def _call(self, method, *arguments):
        async def answer():
            await self._loop.sleep(LATENCY)
            result = None if self.is_dead else await method(*arguments)
            await self._loop.sleep(LATENCY)
            if self.is_dead:
                self.kill()
            elif not self.hangs:
                self._calls.remove(future)
                future.set_result(result)

        self._calls.add(future := Future())
        self._spawn(answer)
        return types.SimpleNamespace(future=lambda: future)

    async def _identify(self):
        await self._loop.sleep(0.1)
        return "here", self._cluster.actors.index(self) + 1

    async def _load(self, program, loop):
        if self._cluster.refuses_workers:
            self.kill()
        self._host = StreamHost(_unpacked(program), self._loop, self._spawn)
        self._host.news = _News()

    async def _exchange(self, orders):
        reports = await self._host.exchange(orders)
        if self._cluster.loses_answer and self._cluster.loses_answer():
            self.kill()
        return reports

    async def _wait_for_news(self):
        if not self._host.news.is_set:
            self._host.news.waiting.append((event := self._loop.event()).set)
            await event.wait()


class Cluster:
    def __init__(self, loop, spawn, loses_answer):
        self.loop, self.spawn, self.loses_answer = loop, spawn, loses_answer
        self.actors, self.crashes, self.refuses_workers = [], 0, False

    def share(self, data):
        return [data]

    def start_actor(self, kind, **options):
        self.actors.append(Actor(self))
        return self.actors[-1]

    def stop_actor(self, actor):
        actor.kill()

    def kill(self, number):
        self.actors[number].kill()


@contextlib.asynccontextmanager
async def simulated(loop, program, *, workers=2, grace=5.0, most=None, loses_answer=None):
    """A supervisor, with its `cluster`. A worker dies before it answers if `loses_answer()`.

    Those deaths come so thick that a busy stream would be taken for their cause, so none is blamed.
    """
    model, packed = model_stream(plan_of(program), loop), pack_program(plan_of(program))
    async with loop.open_tasks() as spawn:
        cluster, limits = Cluster(loop, spawn, loses_answer), StreamLimits(most, grace)
        fleet = Fleet(cluster, packed, loop, spawn, SILENCE_SECONDS)
        async with supervise(model, fleet, loop, limits, workers) as supervisor:
            supervisor.cluster = cluster
            if loses_answer:
                fleet._blame = lambda suspects: None
            yield supervisor


def at_random(rng, chance, *, spared=6):
    """A `loses_answer` that spares some calls after each death, so that streams get on."""
    calls = 0

    def loses_answer():
        nonlocal calls
        dies = calls >= spared and rng.random() < chance
        calls = 0 if dies else calls + 1
        return dies

    return loses_answer
