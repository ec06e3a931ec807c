"""`keyed` for any function: each token is a job, which runs its key's network until that rests.

One key's jobs run one after another, and those of different keys side by side. The results leave in
the order of the tokens, so the node looks ahead. It begins a job for each token that is queued on
its inputs, and takes that token only as it gives the results. So a firing is a token and all that
it caused, however the work was interleaved, and the inputs' capacity bounds the jobs under way.

Flushing a key, resetting it and forgetting it are jobs too, and so fall between its tokens.

If the function waits, jobs begin as tokens come. Otherwise the node works in *rounds*: it begins
more jobs only once it has given the results of the last. Between rounds its state is just that of
the tokens which it has taken. Control events wait for such a moment, so that replay, which knows
only the count of firings, applies them to the same state.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import attrs

from dataflow.actors import control
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import MOST_PER_CLAIM, Claim, Traits
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment, Wiring
from dataflow.errors import NodeError
from dataflow.flow.event_time import as_key
from dataflow.flow.keys.behavior import Keyed, KeyedFunction, note_key
from dataflow.flow.keys.building import KEY, TIME
from dataflow.flow.keys.networks import KeyNetwork, Parked, Prototype
from dataflow.flow.keys.storage import StoredKey, join_keys, split_keys
from dataflow.flow.keys.table import KeyTable
from dataflow.graph.tokens import conform

_MOST_ENDING = 64
"""Networks at work for jobs that have no token, of which there may be one for every key."""


@attrs.frozen(eq=False)
class KeyedNetwork:
    """The function as a network."""

    plan: Any
    """For `Environment.storage`."""
    wiring: Wiring
    static_wiring: Wiring
    waits: bool
    user_code: Collection[str]
    """The actors that run some."""


@attrs.define(eq=False)
class _KeyPlace:
    """Where a key's state is. None until its first job."""

    state: Parked | KeyNetwork | None = None


@attrs.define(eq=False)
class _KeyJob:
    key: Hashable
    place: _KeyPlace
    variables: dict[Any, Any]
    tokens: Sequence[Any] | None = None
    """The firing's, for each of the node's inputs."""
    action: Callable[[KeyNetwork], None] | None = None
    """What it does if it has no tokens."""
    is_last: bool = False
    """It ends the key's network."""
    results: list[Sequence[list[Any]]] = attrs.Factory(list)
    """Runs of them, by output, that are still to be given."""
    is_taken: bool = False
    is_done: bool = False
    error: Exception | None = None
    culprit: str | None = None


class KeyedQueues(Keyed[_KeyPlace]):
    _actor: Actor

    def __init__(
        self, function: KeyedFunction, network: KeyedNetwork, environment: Environment
    ) -> None:
        super().__init__(function, environment)
        self.traits = Traits(asynchronous=network.waits)
        self._plan, self._overlaps, self._is_atomic = network.plan, network.waits, False
        is_static = environment.host is not None and environment.host.is_static
        wiring = network.static_wiring if is_static else network.wiring
        self._new_prototype = functools.partial(
            Prototype, wiring, self._environment, network.user_code
        )
        self._prototype = self._new_prototype()
        self.leftovers = self._left = Counter[str]()
        self._jobs: deque[_KeyJob] = deque()
        """In the order of their results."""
        self._by_key: dict[Hashable, list[_KeyJob]] = {}
        """Those that are not done."""
        self._startable: deque[_KeyJob] = deque()
        self._running: dict[KeyNetwork, _KeyJob] = {}
        self._news: dict[KeyNetwork, None] = {}
        """The networks that have come to a stop since its last turn."""
        self._spare: list[KeyNetwork] = []
        self._cancelled: list[KeyNetwork] = []
        self._ahead = 0
        """How many of the tokens on each input have a job."""
        self._has_failed = False

    def attach(self, actor: Actor) -> None:
        self._actor = actor
        self._counted = [c for c in actor.inputs if c.spec.producer is None]

    @property
    def nested_actors(self) -> Sequence[Actor]:  # type: ignore[override]
        for network in *self._running, *self._spare:
            network.hand_in_counts()
        return self._prototype.actors

    @property
    def idle_entries(self) -> int:
        """None, if its keys may have tasks of their own."""
        return self.keys if self._prototype.can_park else 0

    def commit_whole_rounds(self) -> None:
        """From now on its state is that of its last commit, or else a round ahead of that."""
        self._overlaps, self._is_atomic = False, True

    # Its turns.

    def ready(self, inputs: Sequence[Channel]) -> int:
        self.ignores_room = bool(
            self._news or self._cancelled or self._may_start() or self._has_due_results()
        )
        if self.ignores_room:
            return max(1, self._ahead)
        return int(self._admissible() > self._ahead)

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        return [channel for channel in self._counted if len(channel.tokens) <= self._ahead]

    def execute(self, claim: Claim) -> None:
        while self._cancelled:
            self._cancelled.pop().halt()
        if not any(channel.is_full for channel in self._actor.outgoing):
            self._admit(self._admissible())
        while self._news or self._may_start():
            news, self._news = self._news, {}
            for network in news:
                self._hear_from(network)
            while self._may_start():
                self._start(self._startable.popleft())
        self._give(claim)
        self._update()

    def computing_actors(self) -> Sequence[Actor]:
        networks = self._running if self.computing else ()
        return [actor for each in networks if not each.executing for actor in each.actors]

    def queue_progress(self) -> int:
        return sum(a.behavior.queue_progress() for each in self._running for a in each.working)

    def flush(self) -> None:
        for key in self._table.keys:
            self._add_last(key, self._table.states[key], _flush)
        self._table = KeyTable(self._function.node)
        self._update()

    def abort(self) -> None:
        """The next turn halts the networks, since one of their own nodes may have asked for it."""
        self._cancelled += self._running
        for network in self._running:
            network.hand_in_counts()
        dropped = {job.place: job.key for job in self._jobs if job.is_last and not job.is_done}
        for job in self._running.values():
            job.place.state = None
        for held in (self._jobs, self._by_key, self._startable, self._running):
            held.clear()
        self._ahead, self._has_failed = 0, False
        for place, key in dropped.items():
            self._add_last(key, place, KeyNetwork.halt)
        self._update()

    def close(self) -> None:
        self.abort()
        self._forget_all()
        for network in self._cancelled:
            network.halt()
        for job in self._jobs:
            if self._needs_network(job):
                self._borrow(job).halt()
        for network in self._spare:
            network.hand_in_counts()
            network.halt()
        for held in (self._jobs, self._by_key, self._startable, self._cancelled, self._spare):
            held.clear()

    def _update(self) -> None:
        actor = self._actor
        self.in_flight = len(self._jobs)
        self.computing = bool(self._jobs) and not self.traits.asynchronous
        if self._running and not actor.finished:
            actor.network.working[actor] = None
        else:
            actor.network.working.pop(actor, None)

    # From tokens to jobs.

    def _admissible(self) -> int:
        """How many of the tokens on each input may have a job."""
        actor = self._actor
        is_held = actor.network.holding and self.traits.asynchronous  # for a snapshot
        is_in_a_round = self._jobs and not self._overlaps
        if is_held or is_in_a_round or self._has_failed or actor.flushed:
            return 0
        count = min([len(channel.tokens) for channel in self._counted])
        count = count if self._overlaps else min(count, MOST_PER_CLAIM)
        return count if actor.allowance is None else min(count, actor.allowance.moves)

    def _admit(self, count: int) -> None:
        if count <= self._ahead:
            return
        table, columns = self._table, self._columns(self._ahead, count)
        try:
            variables = self._variables_for(columns)
            for tokens in zip(*columns, strict=True):
                key = as_key(tokens[KEY])
                if table.idle is not None:
                    for quiet, place in table.pass_time(key, tokens[TIME]):
                        self._add_last(quiet, place, _flush)
                place = table.states.get(key) or table.add(key, _KeyPlace)
                self._add(_KeyJob(key, place, variables, tokens))
                self._ahead += 1
        except Exception as error:
            self._jobs.append(_KeyJob(None, _KeyPlace(), {}, (), is_done=True, error=error))
            self._ahead, self._has_failed = self._ahead + 1, True

    def _columns(self, start: int, stop: int) -> list[list[Any]]:
        return [
            c.tokens[start:stop] if c.spec.producer is None else c.tokens[:1] * (stop - start)
            for c in self._actor.inputs
        ]

    def _add(self, job: _KeyJob) -> None:
        self._jobs.append(job)
        if job.key in self._by_key:
            self._by_key[job.key].append(job)
        else:
            self._by_key[job.key] = [job]
            self._startable.append(job)

    def _add_last(
        self, key: Hashable, place: _KeyPlace, action: Callable[[KeyNetwork], None]
    ) -> None:
        job = _KeyJob(key, place, self._variables, action=action, is_last=True)
        if key in self._by_key or self._needs_network(job):
            self._add(job)

    def _needs_network(self, job: _KeyJob) -> bool:
        state = job.place.state
        if isinstance(state, KeyNetwork):
            return True
        return state is not None and (not job.is_last or self._prototype.needs_ending(state))

    # Jobs on networks.

    def _may_start(self) -> bool:
        return bool(self._startable) and len(self._running) < self._ahead + _MOST_ENDING

    def _start(self, job: _KeyJob) -> None:
        if job.tokens is None and not self._needs_network(job):
            self._conclude(job)
            return
        network = self._borrow(job)
        self._running[network] = job
        if job.action is not None:
            job.action(network)
        elif job.tokens is not None and network.failure is None:
            for name, port in self._function.inputs.items():
                network.accept(network.inlets[name], (job.tokens[port],))
        if not network.pending:
            network.review()

    def _borrow(self, job: _KeyJob) -> KeyNetwork:
        state = job.place.state
        if job.variables:
            self._environment.variables.update(job.variables)
        if isinstance(state, KeyNetwork):
            state.supply(job.variables)
            return state
        if self._spare:
            (network := self._spare.pop()).supply(job.variables)
        else:
            network = KeyNetwork(self._prototype, self._actor, job.variables, self._note_news)
        job.place.state = network
        network.enter(state)
        return network

    def _give_back(self, network: KeyNetwork, place: _KeyPlace) -> None:
        if (parked := network.park()) is not None:
            place.state = parked
            self._spare.append(network)
        else:
            network.hand_in_counts()

    def _note_news(self, network: KeyNetwork) -> None:
        actor = self._actor
        if not actor.finished:
            if network in self._running or network.failure is not None:
                self._news[network] = None
                actor.wake()
        elif isinstance(failure := network.failure, NodeError) and not network.has_reported:
            network.has_reported = True  # a node has failed as it was closed
            actor.network.fail(actor, _cause(failure), "close", failure.node)

    def _hear_from(self, network: KeyNetwork) -> None:
        job = self._running.get(network)
        if job is None:
            if network.failure is not None and not network.has_reported:  # in a background task
                self._jobs.append(job := _KeyJob(None, _KeyPlace(), {}, is_done=True))
                self._fail(job, network)
            return
        if results := network.take_results():
            job.results.append(results)
        if not network.is_at_rest or (job.is_last and not (network.is_over or network.failure)):
            return
        del self._running[network]
        try:
            if network.failure is None and not job.is_last:
                self._give_back(network, job.place)
            else:
                network.hand_in_counts()
        except OverflowError as error:
            job.error = error
        if job.error is not None or network.failure is not None:
            self._fail(job, network)
            return
        if job.is_last:
            job.place.state = None
            self._left.update(network.leftovers() if job.action is _flush else {})
        self._conclude(job)

    def _fail(self, job: _KeyJob, network: KeyNetwork) -> None:
        """The key's later jobs never start."""
        if (failure := network.failure) is not None:
            job.error = _cause(failure)
            job.culprit = failure.node if isinstance(failure, NodeError) else None
        assert job.error is not None
        job.is_done = self._has_failed = network.has_reported = True
        if job.place.state is network:
            note_key(job.error, job.key)
        network.halt()

    def _conclude(self, job: _KeyJob) -> None:
        job.is_done = True
        waiting = self._by_key[job.key]
        del waiting[0]
        if waiting:
            self._startable.append(waiting[0])
        else:
            del self._by_key[job.key]

    # From jobs to results.

    def _has_due_results(self) -> bool:
        if not self._jobs or (self._is_atomic and (self._running or self._startable)):
            return False
        first = self._jobs[0]
        return first.is_done or (self._overlaps and bool(first.results))

    def _give(self, claim: Claim) -> None:
        outputs: list[list[Any]] = [[] for _ in self._function.node.outputs]
        claim.outputs, jobs = outputs, self._jobs
        if self._is_atomic:
            claim.count, claim.tokens = self._ahead, self._columns(0, self._ahead)
        while self._has_due_results():
            job = jobs[0]
            takes = job.tokens is not None and not job.is_taken
            if takes and claim.taken >= min(claim.count, len(claim.tokens[KEY])):
                return
            if job.results:
                self._append_results(job, outputs)
            if job.error is not None:
                claim.error, claim.culprit = job.error, job.culprit
                return
            if takes:
                job.is_taken, claim.taken, self._ahead = True, claim.taken + 1, self._ahead - 1
            if not job.is_done:
                return
            jobs.popleft()
            if job.tokens is not None:
                claim.fired += 1
                if self._actor.network.observers and not self._is_atomic:
                    return  # they tell firings apart by their commits

    def _append_results(self, job: _KeyJob, outputs: list[list[Any]]) -> None:
        if job.tokens is None:
            key = conform("its key", self._function.node.inputs[KEY].type, job.key)
        else:
            key = job.tokens[KEY]
        for run in job.results:
            outputs[KEY] += [key] * len(run[0])
            for port, tokens in enumerate(run, KEY + 1):
                outputs[port] += tokens
        job.results = []

    # Snapshots and control events.

    def _export_keys(self, states: Sequence[_KeyPlace]) -> dict[str, Any]:
        viewer = self._new_prototype()  # a checkpoint's thread and a snapshot may read at once
        return join_keys(self._path, viewer.paths, [self._export_key(x, viewer) for x in states])

    def _load_keys(self, states: dict[str, Any], count: int) -> Iterable[_KeyPlace]:
        return map(self._load_key, split_keys(self._path, states, count))

    def _export_key(self, state: _KeyPlace, viewer: Prototype) -> StoredKey:
        held = state.state
        if self._jobs or held is None:
            raise ValueError("some of its keys are at work")
        network = held if isinstance(held, KeyNetwork) else viewer.show(held)
        stored: StoredKey = self._environment.storage.capture(self._plan, network)
        return stored

    def _load_key(self, stored: StoredKey) -> _KeyPlace:
        network = self._borrow(_KeyJob(None, place := _KeyPlace(), self._variables))
        behaviors = [actor.behavior for actor in network.actors]
        try:
            self._environment.storage.restore(self._plan, network, stored)
        except BaseException:
            network.halt()
            raise
        if behaviors != [actor.behavior for actor in network.actors]:
            network.can_park = False  # one stands in for a region, and knows its actor
        network.start(is_restored=True)
        self._give_back(network, place)
        return place

    def _forget_all(self) -> None:
        table, self._table = self._table, KeyTable(self._function.node)
        for key, place in table.states.items():
            self._add_last(key, place, KeyNetwork.halt)
        self._update()

    def _reset_nodes(self, paths: Collection[str]) -> None:
        variables = self._variables_for([channel.tokens for channel in self._actor.inputs])
        action = functools.partial(_reset, paths)
        for key, place in self._table.states.items():
            self._add(_KeyJob(key, place, variables, action=action))
        self._update()


def _flush(network: KeyNetwork) -> None:
    for inlet in network.inlets.values():
        network.close_inlet(inlet)


def _reset(paths: Collection[str], network: KeyNetwork) -> None:
    actors = [actor for actor in network.actors if not set(actor.spec.nodes).isdisjoint(paths)]
    control.reset(actors, paths, unpaired=False)


def _cause(failure: Exception) -> Exception:
    cause = failure.__cause__
    return cause if isinstance(failure, NodeError) and isinstance(cause, Exception) else failure
