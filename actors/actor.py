"""An actor's states and moves: the one way to fire, which every scheduler shares. Nothing waits.

A firing has three parts. The actor *claims* tokens, which stay in their channels. Its behavior
*executes* the claim, and touches no channel. The actor *commits* the result: only then do tokens
leave its inputs and reach its outputs. So until its commit, a claim can be dropped with no loss.

Where an actor stands with its scheduler is its `turn`:

    from     move                      to
    IDLE     wake                      QUEUED    a token, room or an end has come
    QUEUED   claim                     IDLE      with a claim to commit, or having found no work
    IDLE     suspend, detach           AWAY      its execution ends later, in a task or on a thread
    AWAY     claim_next                AWAY      that task has ended a firing, and takes the next
    AWAY     claim_result              IDLE      or has none to take, and commits its result alone
    AWAY     resume, complete, recall  IDLE      and it is woken, to look at what came meanwhile
    any      finish                    DONE

A wake moves only an IDLE actor, so it has one place in a queue however many tokens come. A claim
moves only a QUEUED one, so anyone may give an actor its turn early, and the place that it still has
in a queue is harmless. `Ledger.pending` counts those from their wake to their commit, and
`Ledger.working` lists those with an execution under way. With neither, the stream is at rest.

How far its stream has got is told by two flags, which are only ever set:

    taking input  --a needed input has ended-->  `flushed`  --all is given-->  `finished`

It finishes at once if it fails, is `done`, or is no longer needed. A failure closes its outputs as
*broken*, and an actor that runs into a broken end does not flush. To keep that independent of the
schedule, an actor that meets a clean end first waits until every other input it lacks has either
the token or an end of its own.

The other flags only spare work. Each says that something besides a token may give it work to do:

    awaits_room            wake it when a consumer takes a token: it is blocked, or lazy
    poll_after_commit      wake it after every commit: it can fire with no input, or on demand
    needs_liveness_check   it has finished, or has lost a consumer and may no longer be needed
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import attrs

from dataflow.actors.behavior import MOST_PER_CLAIM, Behavior, Claim, Tally
from dataflow.actors.channel import ALL, Channel, Party
from dataflow.actors.failures import as_error
from dataflow.actors.threads import stream_context
from dataflow.actors.wiring import ActorSpec, Environment
from dataflow.reach import reachable


class Turn(enum.Enum):
    IDLE = enum.auto()
    QUEUED = enum.auto()
    AWAY = enum.auto()
    DONE = enum.auto()


IDLE, QUEUED, AWAY, DONE = Turn


@attrs.define
class Allowance:
    """How far an actor may go. Replay raises it as it reads."""

    moves: int = 0
    may_flush: bool = False


class Ledger:
    """All that an actor knows of its network: the counters that it keeps, and whom it tells."""

    # With these in its dict too, a network would have more than Python can look up quickly.
    __slots__ = (
        "blocked", "context", "deferred", "ending", "environment", "executing", "holder", "holding",
        "notify", "observers", "paused", "pending", "queue_for", "stopping", "tasks", "working",
    )  # fmt: skip

    observers: tuple[Any, ...]
    """Each is an `Observer`."""
    free_task: Any = None
    """The `JobQueue` of a task that is reporting its last firing, and can take another."""

    def __init__(
        self,
        environment: Environment,
        queue_for: Callable[[Behavior], Callable[[Actor], None]],
        notify: Callable[[], None],
    ) -> None:
        self.environment, self.context = environment, stream_context()
        if environment.spans is not None:
            self.context.run(environment.spans.make_current)
        self.queue_for = queue_for
        """From a behavior to the function that gives its actor a place in the scheduler's queue."""
        self.notify = notify
        """Tells the stream's owner to look again."""
        self.observers = ()
        self.pending = 0
        """Actors that are waiting for a turn or taking one."""
        self.working: dict[Actor, None] = {}
        """Actors with an execution that is under way outside the scheduler."""
        self.tasks = 0
        self.blocked: dict[Party, None] = {}
        """Those that wait for room."""
        self.ending: dict[Actor, None] = {}
        """Actors that have met an end, and wait to learn whether another input is broken."""
        self.stopping: dict[Actor, bool] = {}
        """Sources that go on only for the sake of accepted tokens, and whether they end broken."""
        self.holding = 0
        """How many snapshots wait for rest. Meanwhile no firing starts in a task."""
        self.paused: Collection[Actor] = ()
        """Those that may begin no firing for now."""
        self.executing: Actor | None = None
        self.holder: Actor | None = None
        """The actor that runs it, if it is nested in another network."""
        self.deferred: list[Any] = []
        """Control events that wait for a commit."""

    def review(self) -> None:
        """Called when nothing is pending, to release what would otherwise wait forever."""
        raise NotImplementedError

    def after_turn(self) -> None:
        """Called if there are observers or deferred events, when nothing is half done."""
        raise NotImplementedError

    def fail(
        self, actor: Actor, cause: Exception, when: str | None = None, node: str | None = None
    ) -> None:
        raise NotImplementedError

    def retire(self, actor: Actor) -> None:
        raise NotImplementedError


class Actor:
    __slots__ = (
        "_claim", "_enqueue", "_execute", "_has_unseen_end", "_sole", "_sole_output", "allowance",
        "awaits_room", "behavior", "context", "detached", "finished", "firings", "flushed",
        "input_driven", "inputs", "name", "needs_liveness_check", "network", "outgoing", "outputs",
        "poll_after_commit", "rank", "seconds", "spec", "tally", "turn",
    )  # fmt: skip

    def __init__(
        self,
        network: Ledger,
        channels: Sequence[Channel],
        rank: int,
        spec: ActorSpec,
        behavior: Behavior,
    ) -> None:
        self.network, self.rank, self.spec = network, rank, spec
        self.name = spec.name
        self.context = network.context.copy()
        """The stream's context variables. What one node sets, no other sees."""
        self.inputs: list[Channel] = []
        for number in spec.inputs:
            self.inputs.append(channel := channels[number])
            channel.consumer = self
        self.outputs: list[list[Channel]] = []
        outgoing: list[Channel] | None = None
        traits = behavior.traits
        for numbers in spec.outputs:
            port: list[Channel] = []
            for number in numbers:
                port.append(channel := channels[number])
                channel.producer, channel.lazy = self, spec.lazy or traits.on_demand
                channel.is_private = traits.gives_own_tokens and len(numbers) == 1
            self.outputs.append(port)
            outgoing = outgoing + port if outgoing else port
        self.outgoing = outgoing = outgoing or []
        # Most actors take one token from one channel, and give to one. They need no loops.
        self._sole_output = outgoing[0] if len(spec.outputs) == 1 and len(outgoing) == 1 else None
        self.input_driven = spec.driven and not spec.lazy
        """It fires whenever it can, and is sure to end when the graph's inputs have."""
        self.turn = IDLE
        self.flushed = self.finished = self.needs_liveness_check = self._has_unseen_end = False
        self.awaits_room, self.poll_after_commit = spec.lazy, not self.input_driven
        self.firings, self.seconds, self.tally = 0, 0.0, Tally()
        self.allowance: Allowance | None = None
        self.detached: Claim | None = None
        """The claim that a thread is executing."""
        self.adopt(behavior)

    def adopt(self, behavior: Behavior) -> None:
        """Go on with another behavior of the same node."""
        self.behavior, self._claim = behavior, Claim(behavior, 0, behavior.needs)
        self._execute, self._enqueue = behavior.execute, self.network.queue_for(behavior)
        takes_one = behavior.needs == (1,) and type(behavior).ready is Behavior.ready
        self._sole = self.inputs[0] if takes_one and len(self.inputs) == 1 else None
        # Python finds an instance's attributes much sooner than its class's.
        behavior.busy, behavior.done = behavior.busy, behavior.done
        behavior.in_flight = behavior.in_flight

    def fresh_behavior(self) -> Behavior:
        return self.spec.make(self.network.environment)

    def wake(self) -> None:
        """Something has changed: have the scheduler look at this actor."""
        if self.turn is IDLE:
            self.turn = QUEUED
            self.network.pending += 1
            enqueue = self._enqueue  # not as a method call, which Python would look up slowly
            enqueue(self)

    def lose_producer(self) -> None:
        self._has_unseen_end = True
        if self.turn is IDLE:
            self.wake()

    def lose_consumer(self) -> None:
        self.needs_liveness_check |= not self.input_driven
        self.wake()

    def fire(self, deadline: float) -> None:
        """Take a whole turn on the spot."""
        claim = self.claim()
        if claim is not None:
            network = self.network
            claim.deadline = deadline
            network.executing = self
            try:
                self.context.run(self._execute, claim)
            except BaseException as raised:
                network.executing = None
                claim.error = as_error(raised)
            network.executing = None
            self.commit(claim)

    def claim(self) -> Claim | None:
        """Reserve as many firings as the channels allow. With none, the turn is over."""
        if self.turn is not QUEUED:
            return None
        self.turn = IDLE
        sole = self._sole
        if sole is None or self.awaits_room or self.needs_liveness_check or self.behavior.busy:
            count = self._count_firings()
        else:
            count = len(sole.tokens) or self._count_firings()
        if count is None:
            self._pass()
            return None
        if (output := self._sole_output) is None:
            room = self._least_room()
        elif (room := output.limit - len(output.tokens)) > MOST_PER_CLAIM:
            room = MOST_PER_CLAIM
        if count > 1 or room < 1:
            if room < 1 and not self.behavior.ignores_room:
                self.network.blocked[self], self.awaits_room = None, True
                self._pass()
                return None
            if count > room:
                for channel in self.outgoing:
                    channel.allow_for(self.firings)
            room = max(room, 1)
            count = min(count, room, self.behavior.most_firings)
        claim = self._claim
        if self.network.observers:
            claim = Claim(self.behavior, needs=claim.needs)  # they may keep it
            if (count := self._hold_for_observers(claim, count)) is None:
                self._pass()
                return None
        claim.count = count
        claim.room = room
        if sole is not None:
            claim.tokens = (sole.tokens[:count],)
        else:
            self._gather(claim)
        return claim

    def claim_next(self, tokens: list[Any]) -> Claim | None:
        """From the task that has just ended a firing: reserve the next, if nothing is in its way.

        It puts one of each input in `tokens`. There must be room for the results of both firings,
        since one commit ends the one and starts the other. So this is not for a network that
        anyone watches, or is waiting to change.
        """
        for channel in self.inputs:
            if not channel.tokens:
                return None
            tokens.append(channel.tokens[0])
        network = self.network
        if self.turn is not AWAY or network.observers or network.holding or network.deferred:
            return None
        for channel in self.outgoing:
            if len(channel.tokens) + 1 >= channel.limit:
                return None
        network.pending += 1
        return self._claim

    def claim_result(self) -> Claim | None:
        """Likewise, a claim of no tokens. The result had its room when the firing began."""
        network = self.network
        is_due_a_look = self.awaits_room or self.needs_liveness_check
        if self.turn is not AWAY or is_due_a_look or network.observers or network.deferred:
            return None
        self.turn = IDLE
        network.pending += 1
        return self._claim

    def commit(self, claim: Claim, reviews: bool = True) -> None:
        """Remove the tokens that execution took, deliver those that it made, and end the turn.

        Without `reviews`, its firing goes on, so the network need not look for a deadlock yet.
        """
        network = self.network
        if network.observers:
            self._show(claim)
        self.firings += claim.fired
        # Any other claim may be of a behavior that has just handed over, and had other needs.
        if (sole := self._sole) is not None and claim is self._claim:
            sole.consume(claim.taken)
            again: object = sole.tokens or sole.closed
        elif len(self.inputs) == 1:
            (channel,) = self.inputs
            channel.consume(claim.taken * claim.needs[0])
            again = channel.tokens or channel.closed
        else:
            again = self._consume(claim)
        if self._sole_output is None:
            self._deliver(claim.outputs)
        else:
            for tokens in claim.outputs:
                if tokens:
                    self._sole_output.put(tokens)
        behavior = self.behavior
        if claim.error is not None:
            network.fail(self, claim.error, node=claim.culprit)
        elif behavior.in_flight or behavior.busy:
            if self.turn is IDLE and (again or not behavior.is_waiting):
                self.wake()
        elif behavior.done or self.flushed:
            self.finish()
        elif again or self.poll_after_commit:
            self._go_on()
        if claim is self._claim:  # it is used again, which is much quicker than making one
            claim.tokens = claim.outputs = ()
            claim.taken = claim.fired = claim.advances = 0
        if network.observers or network.deferred:
            network.after_turn()
        network.pending -= 1
        if not network.pending and reviews:
            network.review()

    def suspend(self) -> None:
        """From within an execution that goes on in a task: no token can give it work till then."""
        if self.turn is IDLE:
            self.turn = AWAY

    def resume(self) -> None:
        if self.turn is AWAY:
            self.turn = IDLE
        self.wake()

    def detach(self, claim: Claim) -> None:
        """End the turn, and leave its claim to be executed elsewhere, by a copy of the behavior."""
        self.detached, self._claim = claim, Claim(self.behavior, needs=claim.needs)
        self.turn, self.network.working[self] = AWAY, None
        self._pass()

    def complete(self, claim: Claim) -> None:
        """Commit the claim that is detached, and go on with the copy's state."""
        self.detached, self.turn = None, IDLE
        del self.network.working[self]
        self.network.pending += 1
        self.adopt(claim.behavior)
        self.wake()
        self.commit(claim)

    def recall(self) -> None:
        """Drop the detached claim, if there is one. Its tokens and its state are still here."""
        if self.detached is not None:
            self.detached.deadline, self.detached = 0.0, None
            del self.network.working[self]
            self.resume()

    def end(self) -> None:
        """The input has ended cleanly."""
        network, behavior = self.network, self.behavior
        if network.ending:
            network.ending.pop(self, None)
        if self.allowance is not None and not self.allowance.may_flush:
            return
        for observer in network.observers:
            observer.on_flush(self)
        self.flushed = True
        if type(behavior).flush is not Behavior.flush:
            self.in_context(behavior.flush)
        if self.behavior.busy or self.behavior.in_flight:
            self.wake()
        else:
            self.finish()

    def finish(self, broken: bool = False) -> None:
        if self.finished:
            return
        for observer in self.network.observers:
            observer.on_finish(self, broken)
        self.stop()
        for channel in self.inputs:
            channel.abandon()
        for channel in self.outgoing:
            channel.close(broken)
        self.network.retire(self)

    def stop(self) -> None:
        """Never fire again. One that is queued still takes its turn, so that the count is right."""
        self.finished = self.needs_liveness_check = True
        if self.detached is not None:
            self.detached.deadline, self.detached = 0.0, None
        if self.turn is not QUEUED:
            self.turn = DONE

    def in_context(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call what may run the node's code, whichever task has the turn."""
        if self.network.executing is self:
            function(*arguments)
            return
        outer, self.network.executing = self.network.executing, self
        try:
            self.context.run(function, *arguments)
        finally:
            self.network.executing = outer

    def shared_among(self, ports: Sequence[int]) -> tuple[int, ...]:
        """Which of these inputs bring tokens that somebody else holds too."""
        shared: tuple[int, ...] = ()
        for port in ports:
            if self.network.observers or not self.inputs[port].is_private:
                shared += (port,)
        return shared

    def needs_only_time(self) -> bool:
        """Whether it has work that waits for nothing but the processor."""
        return self.turn is QUEUED or self.detached is not None or self.behavior.computing

    def is_mid_firing(self) -> bool:
        """Whether its state is not to be had until a firing ends."""
        behavior = self.behavior
        is_busy = (behavior.busy or behavior.in_flight) and not self.finished
        return bool(is_busy) and behavior.export_firing() is None

    def has_moves_due(self) -> bool:
        return self.allowance is not None and self.allowance.moves > 0

    def is_wanted(self) -> bool:
        return any(
            c.wanted or (len(c.tokens) < c.spec.reserve and not c.abandoned) or c.capacity == ALL
            for c in self.outgoing
        )

    def consumers_are_moving(self) -> bool:
        """Whether a consumer, or whatever holds one up, is about to take a turn."""

        def awaited(actor: Actor) -> list[Actor]:
            if actor is self:
                return consumers_of(self.outgoing)
            is_blocked = actor in self.network.blocked
            return consumers_of(c for c in actor.outgoing if is_blocked and c.is_full)

        return any(a.turn is QUEUED and a is not self for a in reachable([self], awaited))

    def _pass(self) -> None:
        """End a turn that has no commit."""
        network = self.network
        if network.deferred:
            network.after_turn()
        network.pending -= 1
        if not network.pending:
            network.review()

    def _go_on(self) -> None:
        """Ask for another turn, unless all that it would find is the end of its one input."""
        sole, network = self._sole, self.network
        needs_turn = self.poll_after_commit or network.observers or network.deferred
        if sole is None or sole.tokens or needs_turn or self.turn is not IDLE:
            self.wake()
        elif sole.broken:
            self.finish(broken=True)
        else:
            self.end()

    def _least_room(self) -> int:
        room = MOST_PER_CLAIM
        for channel in self.outgoing:
            if (free := channel.limit - len(channel.tokens)) < room:
                room = free
        return room

    def _count_firings(self) -> int | None:
        """As many as its inputs allow, which is 0 if it is busy. None if it has nothing to do."""
        behavior = self.behavior
        if self.needs_liveness_check and self._ends_unneeded():
            return None
        if self.awaits_room:
            self.network.blocked.pop(self, None)
            self.awaits_room = self.spec.lazy
        if self in self.network.paused:
            self.awaits_room = True  # so that its next turn comes here too
            if not self.is_mid_firing():
                return None
            self.awaits_room = self.spec.lazy
        count = 0 if behavior.busy else behavior.ready(self.inputs)
        if not (count or behavior.busy):
            self._starve()
            return None
        if self.awaits_room and count and not behavior.in_flight:
            return 1 if self.is_wanted() or self.has_moves_due() else None
        return count

    def _deliver(self, outputs: Sequence[Sequence[Any]]) -> None:
        for port, tokens in enumerate(outputs):
            if tokens:
                for channel in self.outputs[port]:
                    channel.put(tokens)

    def _hold_for_observers(self, claim: Claim, count: int) -> int | None:
        """They must be able to tell which firing gave each token. None for no claim."""
        behavior = self.behavior
        if self.allowance is not None and not behavior.starting:
            claim.budget = self.allowance.moves
            if claim.budget <= 0 and (
                behavior.traits.stepwise or (count and not behavior.in_flight)
            ):
                return None
        for observer in self.network.observers:
            observer.on_claim(self)
        return max(0, min(count, claim.budget, count if behavior.traits.regular else 1))

    def _gather(self, claim: Claim) -> None:
        count, claim.needs = claim.count, self.behavior.needs
        if len(self.inputs) == 1:
            claim.tokens = (self.inputs[0].tokens[: count * claim.needs[0]],)
        elif (port := self.behavior.only_port) is None:
            claim.tokens = tokens = []
            inputs = self.inputs
            for port, need in enumerate(claim.needs):  # `zip` with a keyword costs twice as much
                tokens.append(inputs[port].tokens[: count * need] if need else [])
        else:
            claim.tokens = [self.inputs[port].tokens[:count]]

    def _consume(self, claim: Claim) -> bool:
        """Whether it may be able to fire again, or to end."""
        behavior, taken, again = self.behavior, claim.taken, False
        if behavior.only_port is not None:
            channel = self.inputs[behavior.only_port]
            channel.consume(taken)
            return channel.closed or self._has_unseen_end or behavior.ready(self.inputs) > 0
        needs = claim.needs
        for port, channel in enumerate(self.inputs):
            if channel.spec.producer is None:
                if need := needs[port]:
                    channel.consume(taken * need)
                if channel.tokens or channel.closed:
                    again = True
        for port in claim.released:
            self.inputs[port].abandon()
        if claim is self._claim:
            claim.released = ()
        return again

    def _show(self, claim: Claim) -> None:
        for observer in self.network.observers:
            observer.on_commit(self, claim)
        if self.allowance is not None:
            self.allowance.moves -= claim.moves

    def _starve(self) -> None:
        behavior = self.behavior
        if (behavior.done or self.flushed) and not behavior.in_flight:
            self.finish()
            return
        lacking, self._has_unseen_end = behavior.lacking(self.inputs), False
        pulling = not self.spec.lazy or self.is_wanted()
        for channel in lacking:
            if channel.closed:
                if not behavior.in_flight:
                    self._meet_end(lacking)
                return
            pulling = pulling and channel.lazy
        if pulling or behavior.traits.merging:
            for channel in lacking:
                if channel.lazy:
                    channel.want()
        may_end = behavior.traits.merging and self.spec.may_starve and not behavior.in_flight
        if may_end and 0 < len(lacking) < len(self.inputs):
            # If the inputs that are left come round from its own output, it has met its end.
            self.network.ending[self] = None

    def _meet_end(self, lacking: list[Channel]) -> None:
        is_broken = is_open = False
        for channel in lacking:
            if channel.broken:
                is_broken = True
            elif not channel.closed and channel.spec.driven:
                is_open = True
        if is_broken:
            self.finish(broken=True)
        elif is_open:
            self.network.ending[self] = None
            for channel in lacking:
                if (
                    isinstance(channel.producer, Actor)
                    and channel.producer.behavior.traits.on_demand
                ):
                    channel.want()  # unasked, it would give neither a token nor its end
        else:
            self.end()

    def _ends_unneeded(self) -> bool:
        if self.finished:
            self.turn = DONE
        elif not (self.has_moves_due() or self.behavior.has_results() or self._is_needed()):
            self.finish(broken=self.network.stopping.get(self, False))
        return self.finished

    def _is_needed(self) -> bool:
        """Whether an output, a sink or an actor that will end by itself still depends on this."""
        self.needs_liveness_check = False
        outputs_count = self not in self.network.stopping  # nothing else ends an endless source
        for actor in reachable([self], _readers):
            if actor.input_driven or (outputs_count and _is_an_end(actor)):
                return True
        return False


def consumers_of(channels: Iterable[Channel]) -> list[Actor]:
    """Not the stream's outputs."""
    return [channel.consumer for channel in channels if isinstance(channel.consumer, Actor)]


def _readers(actor: Actor) -> list[Actor]:
    return consumers_of(channel for channel in actor.outgoing if not channel.abandoned)


def _is_an_end(actor: Actor) -> bool:
    """Whether it is a sink, or gives to an output that is still read."""
    gives = any(not (c.abandoned or isinstance(c.consumer, Actor)) for c in actor.outgoing)
    return gives or actor.spec.is_sink or not actor.outgoing
