"""The networks that run a keyed function, each for one key at a time.

A key's network is an ordinary one under its stream's scheduler, so its nodes are supervised,
batched and moved to threads just as those of many streams are. But it weighs kilobytes, so a key
only borrows it. At rest the key is *parked*: it takes away the behaviors that have state, the
tokens that wait on channels, and the context variables of its user's code. The actors, the channels
and the other behaviors stay for the next.

A key keeps its network if that holds more than those: an actor that has ended or waits for room,
a firing that lasts, or an instance with a task of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import Context
from operator import attrgetter
from typing import Any, TypeAlias

from dataflow.actors import control, deadlock
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Choosing
from dataflow.actors.calling import Calling
from dataflow.actors.channel import Channel
from dataflow.actors.network import Network
from dataflow.actors.statistics import counted_actors
from dataflow.actors.wiring import Environment, Wiring

Parked: TypeAlias = tuple[
    tuple[Behavior, ...], tuple[tuple[int, list[Any] | None], ...], tuple[Context, ...]
]
"""A key's behaviors, its tokens by their channel's place, and its nodes' contexts.

None in place of tokens is an abandoned channel."""

_BEHAVIOR, _TOKENS, _CONTEXT = map(attrgetter, ("behavior", "tokens", "context"))


class Prototype(Network):
    """A network that never fires. It tells what the others are like, and sums up their counts."""

    def __init__(
        self, wiring: Wiring, environment: Environment, user_code: Collection[str]
    ) -> None:
        """`user_code` names the actors that run some."""
        super().__init__(
            wiring,
            environment,
            lambda behavior: lambda actor: None,
            lambda: None,
            lambda spec, environment: spec.make(environment),
            lambda network: None,
        )
        states = [actor.behavior.export_state() for actor in self.actors]
        self.paths = [path for each in states for path in each]
        """The nodes that have state."""
        self.stateful = [rank for rank, each in enumerate(states) if each]
        self.users = [actor.rank for actor in self.actors if actor.name in user_code]
        self.can_park = not any(map(_is_tied_to_network, self.actors, map(bool, states)))
        self.has_lazy_actors = any(channel.lazy for channel in self.channels)
        self.ends_silently = not any(_works_at_its_end(actor.behavior) for actor in self.actors)

    def show(self, parked: Parked) -> Network:
        """Take on a parked key's state, to be read. The key stays parked."""
        behaviors, queues, _ = parked
        for channel in self.channels:
            if channel.spec.producer is None:
                channel.tokens, channel.abandoned = [], False
        for rank, behavior in zip(self.stateful, behaviors, strict=True):
            self.actors[rank].behavior = behavior
        for place, tokens in queues:
            self.channels[place].tokens = tokens or []
            self.channels[place].abandoned = tokens is None
        return self

    def needs_ending(self, parked: Parked) -> bool:
        """Whether the end of its input would give or close anything, or show leftovers."""
        behaviors, queues, _ = parked
        return (
            not self.ends_silently
            or any(behavior.unused for behavior in behaviors)
            or any(tokens and not self.channels[n].spec.reserve for n, tokens in queues)
        )


def _is_tied_to_network(actor: Actor, has_state: bool) -> bool:
    behavior = actor.behavior
    if isinstance(behavior, Choosing) or behavior.traits.merging or behavior.nested_actors:
        return True
    runs_ahead = not (actor.spec.driven or actor.spec.lazy)
    return runs_ahead or (has_state and behavior.traits.asynchronous)


def _works_at_its_end(behavior: Behavior) -> bool:
    if isinstance(behavior, Calling):
        return behavior.code.flushes or behavior.code.closes
    return type(behavior).flush is not Behavior.flush or type(behavior).close is not Behavior.close


class KeyNetwork(Network):
    """`notify` hears of each moment at which it has no turn to take."""

    _tasks = 0
    has_reported = False
    """Its failure has been passed on to the stream."""

    def __init__(
        self,
        prototype: Prototype,
        holder: Actor,
        variables: dict[Any, Any],
        notify: Callable[[KeyNetwork], None],
    ) -> None:
        self._prototype, self._variables = prototype, variables
        self._outer = outer = holder.network
        assert isinstance(outer, Network)
        super().__init__(
            prototype.wiring,
            prototype.environment,
            outer.queue_for,
            lambda: None if self.pending and self.failure is None else notify(self),
            outer.make,
            deadlock.relieve,
        )
        self.holder = holder
        self.can_park, self._is_new = prototype.can_park, True
        self._stateful = [self.actors[rank] for rank in prototype.stateful]
        self._users = [self.actors[rank] for rank in prototype.users]
        self._queues = [(n, c) for n, c in enumerate(self.channels) if c.spec.producer is None]
        for actor, total in zip(self.actors, prototype.actors, strict=True):
            actor.tally = total.tally
        self.set_collecting(True)

    @property
    def tasks(self) -> int:
        return self._tasks

    @tasks.setter
    def tasks(self, count: int) -> None:
        """They are the stream's too, which must outlive them."""
        self._outer.tasks += count - self._tasks
        had_some, self._tasks = self._tasks, count
        if had_some and not self._outer.tasks:
            self._outer.notify()

    def supply(self, variables: dict[Any, Any]) -> None:
        if variables is not self._variables:
            self._variables = variables
            control.supply(self, variables)

    def enter(self, parked: Parked | None) -> None:
        """Take on a parked key, or else a new one."""
        is_new, self._is_new = self._is_new, False
        if parked is not None:
            self._unpark(*parked)
            if is_new:
                self.attach(moved=self._stateful)
        elif is_new:
            self.attach()
        else:
            for actor in self._users:
                actor.context = self.context.copy()
            for actor in self._stateful:
                actor.adopt(self.make(actor.spec, self.environment))
                actor.in_context(actor.behavior.attach, actor)
        if self._prototype.has_lazy_actors:  # what was asked of them was for another key
            for channel in self.channels:
                channel.wanted = False
        if parked is None or self._prototype.has_lazy_actors:
            self.start(is_restored=parked is not None)

    def _unpark(
        self,
        behaviors: Sequence[Behavior],
        queues: Sequence[tuple[int, list[Any] | None]],
        contexts: Sequence[Context],
    ) -> None:
        for number, context in enumerate(contexts):
            self._users[number].context = context
        for actor, behavior in zip(self._stateful, behaviors):  # noqa: B905 - half its cost
            actor.adopt(behavior)
            behavior.move_to(actor)
        for place, tokens in queues:
            channel = self.channels[place]
            if tokens is None:
                channel.abandon()
            else:
                channel.tokens, channel.produced = tokens, channel.produced + len(tokens)

    def park(self) -> Parked | None:
        """At rest, give up its key's state, unless the key must keep the network."""
        held = [each for each in self._queues if each[1].tokens or each[1].abandoned]
        for _, channel in held:
            self._check_length(channel)
        if not self.can_park or self.blocked or self.ending or self.unfinished < len(self.actors):
            return None
        queues: list[tuple[int, list[Any] | None]] = []
        for place, channel in held:
            queues.append((place, None if channel.abandoned else channel.tokens))
            channel.tokens, channel.abandoned = [], False
        behaviors = tuple(map(_BEHAVIOR, self._stateful))
        return behaviors, tuple(queues), tuple(map(_CONTEXT, self._users))

    def take_results(self) -> Sequence[list[Any]]:
        """By output, the tokens so far that have their fellows on every other."""
        count = min(map(len, map(_TOKENS, self._outgoing)), default=0)
        results = []
        for channel in self._outgoing if count else ():
            results.append(channel.tokens[:count])
            channel.consume(count)
        return results

    def _check_length(self, channel: Channel) -> None:
        """No key waits for room, since that would stop the others. So this is their bound."""
        if len(channel.tokens) > (most := self.wiring.bounds.max_capacity):
            raise OverflowError(
                f"expected at most {most:,} tokens to wait on {channel.spec.name}; keep the values "
                "that the function joins or returns in step, or raise max_capacity= in compile"
            )

    def hand_in_counts(self) -> None:
        for actor, total in zip(*map(counted_actors, (self, self._prototype)), strict=True):
            total.firings += actor.firings
            total.seconds += actor.seconds
            actor.firings, actor.seconds = 0, 0.0

    def leftovers(self) -> dict[str, int]:
        """Also the results that never got their fellows."""
        return super().leftovers() | {
            c.spec.name: len(c.tokens) for c in self._outgoing if c.tokens and c.spec.from_input
        }
