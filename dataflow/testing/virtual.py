"""Run a whole stream in virtual time, in an order that depends on nothing but a seed."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import math
import random
import selectors
import threading
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import trio
import trio.testing

from dataflow.actors.actor import Actor
from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.hosts import Callback, Host
from dataflow.actors.loop import Loop, Signal, TrioLoop, Work
from dataflow.actors.observer import Observer
from dataflow.actors.wiring import ActorSpec, Environment
from dataflow.compiler.plan import Plan
from dataflow.errors import LOG, DeadlockError, LeftoverWarning, StreamFailure
from dataflow.flow.definition import is_recorded
from dataflow.graph.node import Node
from dataflow.recording.signatures import definition_of, single_nodes
from dataflow.streams.core import StreamCore
from dataflow.streams.endpoint import Options, Outputs
from dataflow.testing.chance import Chance


@attrs.frozen
class Outcome:
    outputs: Outputs
    failure: StreamFailure | None = None
    fired: Sequence[str] = ()
    """The nodes, in the order in which their firings ended."""


@attrs.frozen
class Trial:
    plan: Plan
    options: Options
    feeds: Mapping[str, Sequence[tuple[int, Any]]]
    """Each token with its number."""
    chance: Chance
    order: int | None
    """A seed for the order of firings and the channels' sizes. With none, both are as usual."""
    patience: float | None
    """The seconds in which something must happen."""

    def run(self) -> Outcome:
        if not _is_in_a_loop():
            return self._run_here()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self._run_here).result()

    def _run_here(self) -> Outcome:
        with warnings.catch_warnings(), _unlogged():
            warnings.simplefilter("ignore", LeftoverWarning)
            if self.plan.graph.loop == "asyncio":
                with asyncio.Runner(loop_factory=VirtualAsyncioLoop) as runner:
                    return runner.run(self._drive(AsyncioLoop, lambda: asyncio.sleep(0)))
            clock = trio.testing.MockClock(autojump_threshold=0)
            return trio.run(self._drive, TrioLoop, trio.testing.wait_all_tasks_blocked, clock=clock)

    async def _drive(
        self, new_loop: Callable[[], Loop], let_tasks_run: Callable[[], Awaitable[None]]
    ) -> Outcome:
        loop = new_loop()
        scheduler = _SeededScheduler(loop, self.order)
        async with loop.open_tasks() as spawn:
            scheduler.host.bind(loop, spawn)
            stream = _SimulatedStream(self, scheduler, loop)
            try:
                return await stream.run(let_tasks_run)
            finally:
                stream.close()
                while stream.network.tasks:
                    await scheduler.changed.wait()
                stream.release()


class _VirtualHost(Host):
    are_woken = False

    def to_tasks(self, callback: Callback) -> None:
        self.are_woken = True
        super().to_tasks(callback)

    def spawn(self, work: Work, stop: Callback, context: contextvars.Context) -> None:
        self.are_woken = True
        super().spawn(work, stop, context)


class _SeededScheduler(Observer):
    """With a seed, it fires whichever actor chance picks, often for one token only."""

    def __init__(self, loop: Loop, seed: int | None) -> None:
        self.tasks = _VirtualHost(self._post)
        self.host: Host = self.tasks
        self.changed = Signal(loop)
        self.random = None if seed is None else random.Random(seed)
        self.ready: list[Actor] = []
        self.fired: list[str] = []

    def queue_for(self, behavior: Behavior) -> Callable[[Actor], None]:
        return self.ready.append

    def fire_next(self) -> None:
        if self.random is None:
            actor, deadline = self.ready.pop(0), math.inf
        else:
            self.ready.sort(key=lambda each: each.rank)
            actor = self.ready.pop(self.random.randrange(len(self.ready)))
            deadline = self.random.choice((-math.inf, math.inf))
        actor.fire(deadline)

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        """Watched claims are smaller, so every run is watched, as the one that is recorded is."""
        self.fired += [actor.name] * claim.fired

    def _post(self, actor: Actor, callback: Callback) -> None:
        callback()
        self.changed.notify()


def _nodes_at_any_depth(plan: Plan) -> dict[str, Node]:
    """Those that are actors, also in the networks of keys."""
    nodes = single_nodes(plan)
    for unit in plan.units:
        nodes |= {} if unit.plan is None else _nodes_at_any_depth(unit.plan)
    return nodes


class _SimulatedStream(StreamCore):
    def __init__(self, trial: Trial, scheduler: _SeededScheduler, loop: Loop) -> None:
        self._trial, self._scheduler, self._loop = trial, scheduler, loop
        self._nodes = _nodes_at_any_depth(trial.plan)
        super().__init__(trial.plan, scheduler, scheduler.changed.notify, trial.options, loop.now)
        self._arrivals: dict[str, deque[tuple[float, Any]]] = {}
        """Each input's tokens to come, with their times."""
        for name, tokens in trial.feeds.items():
            waits = [trial.chance.arrival(name, index) for index, _ in tokens]
            times = list(itertools.accumulate(waits, initial=loop.now()))[1:]
            self._arrivals[name] = deque(zip(times, (token for _, token in tokens), strict=True))

    async def run(self, let_tasks_run: Callable[[], Awaitable[None]]) -> Outcome:
        network, scheduler = self.network, self._scheduler
        network.observers = (scheduler,)
        self.start()
        self._resize_channels()
        network.set_collecting(True)
        while not network.is_over:
            if scheduler.tasks.are_woken:  # one at a time, so that the loop has no say
                scheduler.tasks.are_woken = False
                await let_tasks_run()
            due = self._feed() if network.open_inlets else math.inf
            if scheduler.ready:
                scheduler.fire_next()
            elif not (network.is_over or scheduler.tasks.are_woken):
                await self._wait(due)
                await let_tasks_run()
        try:
            return Outcome(self.collect(), None, scheduler.fired)
        except StreamFailure as failure:
            return Outcome({}, failure, scheduler.fired)

    def _behavior(self, spec: ActorSpec, environment: Environment) -> Behavior:
        node = self._nodes.get(spec.name)
        definition = node and definition_of(node)
        if node and definition and (definition.waits or is_recorded(node)):
            return self._trial.chance.behavior(node, definition, environment, self._loop)
        return spec.make(environment)

    def _resize_channels(self) -> None:
        rng = self._scheduler.random
        for actor in self.network.actors if rng else ():
            for channel in actor.inputs:
                if rng and channel.spec.counted and rng.random() < 0.5:
                    channel.resize(max(*actor.behavior.needs, 1) + channel.spec.reserve)

    def _feed(self) -> float:
        """Send the tokens that are due and have room. Returns when the next is due."""
        network, due = self.network, math.inf
        for name, inlet in network.inlets.items():
            arrivals = self._arrivals[name]
            while arrivals and arrivals[0][0] <= self.now() and inlet.room > 0 and not inlet.closed:
                self.send_nowait(self.check({name: arrivals.popleft()[1]}))
            if not arrivals:
                network.close_inlet(inlet)
            elif not inlet.closed:
                is_held = arrivals[0][0] <= self.now()
                due = due if is_held else min(due, arrivals[0][0])
                if is_held != inlet.awaits_room:
                    network.set_waiting(inlet, is_held)
                    network.review()
        return due

    async def _wait(self, due: float) -> None:
        if any(inlet.awaits_room and inlet.room > 0 for inlet in self.network.inlets.values()):
            return  # a channel has just been enlarged
        patience = self._trial.patience
        with self._loop.scope() as scope:
            scope.set_timeout(patience if due == math.inf else due - self.now() + 1e-9)
            await self._scheduler.changed.wait()
            return
        if due == math.inf:
            stuck = tuple(actor.name for actor in self.network.working)
            self.network.halt(DeadlockError(f"the calls of {list(stuck)} never end", stuck))


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> Any:
        if ready := super().select(None if timeout is None else 0):
            return ready
        self.now += timeout or 0
        return []


class VirtualAsyncioLoop(asyncio.SelectorEventLoop):
    """Whenever every task waits, its clock jumps to the next deadline."""

    def __init__(self) -> None:
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


def _is_in_a_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return trio.lowlevel.in_trio_run()


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Hundreds of injected errors would bury the one that matters."""
    thread = threading.get_ident()

    def is_others(record: Any) -> bool:
        return threading.get_ident() != thread

    LOG.addFilter(is_others)
    try:
        yield
    finally:
        LOG.removeFilter(is_others)
