"""Turn what a stream does into batches of events. docs/formats.md lists the events.

Arrays are immutable, so the observer's calls only note those of fixed size. They become bytes and
digests when their batch is sealed, many at a time. Any other token is encoded at once.
"""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.actors.actor import QUEUED, Actor
from dataflow.actors.behavior import Choosing, Claim
from dataflow.actors.network import Network
from dataflow.actors.observer import Observer
from dataflow.actors.policy import Attempt, OutputError
from dataflow.errors import RecordingWarning
from dataflow.flow.timing import INTERRUPT
from dataflow.graph.types import TokenType
from dataflow.recording import errors, events
from dataflow.recording.events import Entry
from dataflow.recording.header import header_of, recorded_actors
from dataflow.recording.signatures import single_nodes
from dataflow.streams import codec, node_scopes
from dataflow.streams.core import StreamCore

_EVENT_BYTES = 32
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_RECENT_TOKENS, _LARGEST_RECENT_BYTES = 4, 64 << 10


def begun(claim: Claim) -> int:
    """How many firings a commit begins. One that fails at once may not have taken its tokens."""
    ports = zip(claim.tokens, claim.needs, strict=True)
    has_failed = claim.error is not None and claim.taken == claim.fired
    return claim.taken + (has_failed and any(len(t) > claim.taken * need for t, need in ports))


def taken_tokens(claim: Claim) -> list[list[Any]]:
    """By input port, the tokens of the firings that a commit begins."""
    count = begun(claim)
    return [tokens[: count * need] for tokens, need in zip(claim.tokens, claim.needs, strict=True)]


def interrupters(core: StreamCore) -> dict[Actor, str]:
    """The graph's interrupt nodes, and the path that each one names."""
    nodes = single_nodes(core.plan)
    return {
        actor: node_scopes.target_of(core.plan, actor.name)
        for actor in core.network.actors
        if actor.name in nodes and nodes[actor.name].operator is INTERRUPT
    }


def trips(claim: Claim) -> bool:
    """Whether an interrupt node has met a true token."""
    return claim.error is None and any(map(bool, claim.tokens[0][: claim.taken]))


class Witness(Observer):
    """Puts a stream's events into words. A subclass notes its inputs, commits and outputs."""

    def __init__(self, core: StreamCore) -> None:
        self.core = core
        self.recorded = recorded_actors(core)
        self._entries: deque[Any] = deque()
        """Lists of entries that no batch may part, or tuples of a function that makes one and its
        arguments. A deque needs no lock between its two ends."""
        self._bytes = 0

    def on_input_end(self, name: str) -> None:
        self._note(["end", name])

    def on_flush(self, actor: Actor) -> None:
        self._note(["flush", actor.rank])

    def on_finish(self, actor: Actor, broken: bool) -> None:
        if actor in self.recorded:
            has_run_out = any(channel.closed and not channel.tokens for channel in actor.inputs)
            self._note(["finish", actor.rank, broken, has_run_out])

    def on_fault(self, actor: Actor, cause: Exception, when: str) -> None:
        error = errors.summary(cause)
        told = [["fault", actor.rank, when, error]] if actor in self.recorded else []
        self._note(["fail", actor.name, actor.firings, error], *told)

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        busy = _busy(self.core.network)
        if kind == "set":
            values = self._keep(list(argument.values()))
            self._entries.append([(["set", list(argument), busy], values, ())])
        elif kind == "reset":
            self._note([kind, *argument, busy])
        elif kind == "leave":
            self._entries.append([*self._unread(), ([kind, busy], (), ())])
        else:
            self._note([kind, argument, {actor.name: actor.firings for actor in actors}, busy])

    def _note(self, *events: list[Any]) -> None:
        self._bytes += _EVENT_BYTES
        self._entries.append([(event, (), ()) for event in events])

    def _commit(self, actor: Actor, firing: int, claim: Claim) -> list[Entry]:
        outputs, moves = claim.outputs, claim.moves
        if claim.released or not (moves or claim.fired or any(outputs)):
            return []
        event, group = ["fire", actor.rank, firing, claim.fired, moves, ()], []
        digests: Sequence[int] = ()
        if actor in self.recorded:
            group = self._call(actor, claim)
        elif not claim.behavior.traits.forwards:
            event[-1], digests = list(map(len, outputs)), self._digests(outputs)
            if isinstance(claim.behavior, Choosing):
                group.append((["choice", actor.rank, claim.behavior.choice], (), ()))
        group.append((event, (), digests))
        if claim.error is not None:
            node, error = claim.culprit or actor.name, errors.summary(claim.error)
            group.append((["fail", node, firing + claim.fired, error], (), ()))
        return group

    def _call(self, actor: Actor, claim: Claim) -> list[Entry]:
        """What lets another behavior make this commit in the node's place."""
        error = None if claim.error is None else errors.summary(claim.error)
        counts, sizes = [begun(claim), claim.fired, claim.advances], list(map(len, claim.outputs))
        tokens = self._keep([token for tokens in claim.outputs for token in tokens])
        return [(["result", actor.rank, list(claim.needs), counts, sizes, error], tokens, ())]

    def _keep(self, tokens: Sequence[Any]) -> list[Any]:
        """Tokens that replay needs, in a form that nobody can change."""
        raise NotImplementedError

    def _unread(self) -> list[Entry]:
        """The output that its owner will never take."""
        return []

    def _digests(self, ports: Sequence[Sequence[Any]]) -> Sequence[int]:
        """What replay is to check tokens against."""
        return ()


class Journal(Witness):
    """Seals the events into the batches of a recording. A subclass stores them."""

    batch_bytes: float = 512 << 10

    def __init__(self, core: StreamCore) -> None:
        super().__init__(core)
        self._interrupters = interrupters(core)
        self._claim_bytes = {
            a: _claim_bytes(a) for a in core.network.actors if a not in self.recorded
        }
        self._input_bytes = {name: _size(type_) for name, type_ in core.plan.inputs.items()}
        self._output_bytes = {name: _size(v.type) for name, v in core.plan.graph.outputs.items()}
        self._opaque: set[str] = set()
        self._recent: deque[tuple[Any, codec.PlainTree]] = deque(maxlen=_RECENT_TOKENS)

    def flush(self) -> None:
        """Seal a batch, and store it."""
        raise NotImplementedError

    def first_header(self) -> bytes:
        restored = self.core.options.restore
        header = header_of(self.core, None if restored is None else bytes(restored), self.recorded)
        return header.encode(self.note_opaque)

    def seal(self) -> bytes | None:
        """The events since the last batch. Any thread may call this, but only one at a time."""
        self._bytes = 0
        groups = [self._entries.popleft() for _ in range(len(self._entries))]
        made = (group[0](*group[1:]) if type(group) is tuple else group for group in groups)
        entries = [entry for group in made for entry in group]
        return events.pack(entries, self.note_opaque) if groups else None

    def closing_batch(self) -> bytes:
        """How the stream stands, for the end of a recording."""
        network, failure = self.core.network, self.core.network.failure
        error = None if failure is None else [type(failure).__name__, str(failure)]
        ended = not (network.unfinished or network.open_inlets)
        closing: Entry = ["close", ended, error, _busy(network)], (), ()
        return events.pack([*self._unread(), closing], self.note_opaque)

    def note_opaque(self, error: Exception) -> None:
        if str(error) not in self._opaque:
            self._opaque.add(str(error))
            self.core.warn(RecordingWarning(f"the recording lacks a token: {error}"))

    def on_input(self, name: str, tokens: Sequence[Any]) -> None:
        self.on_settled()
        if size := self._input_bytes[name]:
            self._bytes += size * len(tokens)
        self._entries.append((_passing, "input", name, tokens if size else self._keep(tokens)))

    def on_output(self, name: str, tokens: Sequence[Any]) -> None:
        if size := self._output_bytes[name]:
            self._bytes += size * len(tokens)
        kept = tuple(tokens) if size else self._keep(tokens)
        self._entries.append((_passing, "output", name, kept))

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        if size := self._claim_bytes.get(actor):
            self._bytes += size * (claim.count + claim.advances or 1)
            self._entries.append((self._commit, actor, actor.firings, claim))
        else:
            self._bytes += _EVENT_BYTES * (1 + sum(map(len, claim.outputs)))
            self._entries.append(self._commit(actor, actor.firings, claim))
        if actor in self._interrupters and trips(claim):
            self._note(["trip", self._interrupters[actor], actor.firings])

    def on_settled(self) -> None:
        if self._bytes > self.batch_bytes:
            self.flush()

    def _call(self, actor: Actor, claim: Claim) -> list[Entry]:
        count, entries = begun(claim), list[Entry]()
        if count and any(claim.needs):
            ports = self._request(actor, claim)
            tokens = self._keep([token for port in ports for token in port])
            entries.append((["request", actor.rank, list(map(len, ports))], tokens, ()))
        attempts = getattr(claim.behavior, "attempts", ())
        if count > claim.taken and claim.error and not isinstance(claim.error, OutputError):
            attempts = [Attempt(0.0, claim.error)]  # no policy stood between it and its node
        entries += (self._attempt(actor, attempt) for attempt in attempts)
        return entries + super()._call(actor, claim)

    def _request(self, actor: Actor, claim: Claim) -> list[list[Any]]:
        """Constants are left out, since the header tells of them."""
        constants = self.core.plan.statics.constants
        taken = zip(actor.inputs, taken_tokens(claim), strict=True)
        return [[] if channel.spec.value in constants else each for channel, each in taken]

    def _attempt(self, actor: Actor, attempt: Attempt) -> Entry:
        seconds = None if attempt.seconds == math.inf else round(attempt.seconds, 6)
        error = attempt.error
        event = ["attempt", actor.rank, seconds, attempt.remedy, attempt.restarts]
        if error is None:
            return [*event, None], (), ()
        return [*event, errors.summary(error)], self._keep([errors.details(error)]), ()

    def _keep(self, tokens: Sequence[Any]) -> list[Any]:
        self._bytes += _EVENT_BYTES
        return [self._tree(token) or self._encoded(token) for token in tokens]

    def _tree(self, token: Any) -> codec.PlainTree | None:
        """A token is often one node's result and then others' requests, and is packed only once.

        Nobody can have changed it meanwhile: in a stream that is watched, every reader gets a copy.
        """
        if type(token) is not list and type(token) is not dict:
            return None
        for earlier, tree in self._recent:
            if earlier is token:
                self._bytes += len(tree.data)
                return tree
        if (packed := codec.pack_tree(token)) is not None:
            self._bytes += len(packed.data)
            if len(packed.data) <= _LARGEST_RECENT_BYTES:
                self._recent.appendleft((token, packed))
        return packed

    def _encoded(self, token: Any) -> Any:
        """The token itself if it cannot change, and otherwise its bytes."""
        if type(token) is np.ndarray and not (token.dtype.hasobject or token.flags.writeable):
            self._bytes += token.nbytes
        elif type(token) in _SCALARS:
            self._bytes += sys.getsizeof(token)
        else:
            token = codec.Packed(codec.encode(token, on_opaque=self.note_opaque))
            self._bytes += len(token.data)
        return token

    def _unread(self) -> list[Entry]:
        outlets = self.core.network.outlets.items()
        queued = ((name, outlet.channel.tokens) for name, outlet in outlets)
        return [(["unread", n, len(each)], self._keep(each), ()) for n, each in queued if each]

    def _digests(self, ports: Sequence[Sequence[Any]]) -> Sequence[int]:
        return [codec.digest(token) for tokens in ports for token in tokens]


def _busy(network: Network) -> list[int] | None:
    """The tracks that may have work in hand, or None for all. Each other waits for tokens."""
    if network.executing or network.holding:
        return None
    held = {*network.blocked, *network.working}
    return [
        actor.rank
        for actor in network.actors
        if not actor.finished
        and (actor.turn is QUEUED or actor in held or actor.allowance is not None)
    ]


def _passing(kind: str, name: str, tokens: Sequence[Any]) -> list[Entry]:
    return [([kind, name, len(tokens)], tokens, ())]


def _size(type_: TokenType) -> int:
    """The memory that one token holds, or 0 if its type does not tell."""
    return _EVENT_BYTES + (type_.size or 0) * type_.dtype.itemsize if type_.is_fixed else 0


def _claim_bytes(actor: Actor) -> int:
    """The size of a firing's tokens, or 0 if its commits must be written up at once."""
    read = (channel.spec.value for channel in actor.inputs if channel.spec.producer is None)
    sizes = [_size(value.type) for value in (*read, *actor.spec.values)]
    return sum(sizes) if all(sizes) and not isinstance(actor.behavior, Choosing) else 0
