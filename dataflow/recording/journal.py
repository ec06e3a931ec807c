"""Turn what a stream does into batches of events. docs/formats.md lists the events.

Arrays are immutable, so the observer's calls only note those of fixed size. They become bytes and
digests when their batch is sealed, many at a time. Any other token is encoded at once.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Choosing, Claim
from dataflow.actors.observer import Observer
from dataflow.errors import RecordingWarning
from dataflow.graph.types import TokenType
from dataflow.recording.header import header_of, recorded_actors
from dataflow.streams import codec
from dataflow.streams.core import StreamCore

RESULTS = "results"
_EVENT_BYTES = 32

_Entry: TypeAlias = tuple[list[Any], str, Sequence[Any], Sequence[int]]
"""An event, the list that its tokens go to, those tokens, and its digests."""


def input_key(name: str) -> str:
    return f"input:{name}"


def output_key(name: str) -> str:
    return f"output:{name}"


def digest(token: Any) -> int:
    """A token whose codec raises has none, as one with no codec."""
    try:
        return codec.digest(token)
    except Exception:
        return codec.NO_DIGEST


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
            self._note(["finish", actor.rank, broken])

    def on_fault(self, actor: Actor, cause: Exception, when: str) -> None:
        told = [["fault", actor.rank, when, _describe(cause)]] if actor in self.recorded else []
        self._note(["fail", actor.name, actor.firings], *told)

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        if kind == "set":
            values = self._keep(list(argument.values()))
            self._entries.append([(["set", list(argument)], RESULTS, values, ())])
        else:
            self._note([kind, argument, {actor.name: actor.firings for actor in actors}])

    def _note(self, *events: list[Any]) -> None:
        self._bytes += _EVENT_BYTES
        self._entries.append([(event, "", (), ()) for event in events])

    def _result(self, actor: Actor, claim: Claim) -> _Entry:
        error = None if claim.error is None else _describe(claim.error)
        read = zip(claim.tokens, claim.needs, strict=True)
        counts = [claim.taken, claim.fired, claim.advances]
        return (
            ["result", actor.rank, list(claim.needs), counts, list(map(len, claim.outputs)), error],
            RESULTS,
            self._keep([token for tokens in claim.outputs for token in tokens]),
            self._digests([tokens[: claim.taken * need] for tokens, need in read]),
        )

    def _commit(self, actor: Actor, firing: int, claim: Claim) -> list[_Entry]:
        outputs, moves = claim.outputs, claim.moves
        if claim.released or not (moves or claim.fired or any(outputs)):
            return []
        event = ["fire", actor.rank, firing, claim.fired, moves, list(map(len, outputs))]
        group: list[_Entry] = [(event, "", (), self._digests(outputs))]
        if isinstance(claim.behavior, Choosing):
            group.insert(0, (["choice", actor.rank, claim.behavior.choice], "", (), ()))
        elif actor in self.recorded:
            group.insert(0, self._result(actor, claim))
        if claim.error is not None:
            group.append((["fail", claim.culprit or actor.name, firing + claim.fired], "", (), ()))
        return group

    def _keep(self, tokens: Sequence[Any]) -> list[Any]:
        """Tokens that replay needs, in a form that nobody can change."""
        raise NotImplementedError

    def _digests(self, ports: Sequence[Sequence[Any]]) -> Sequence[int]:
        """What replay is to check tokens against."""
        return ()


class Journal(Witness):
    """Seals the events into the batches of a recording. A subclass stores them."""

    batch_bytes: float = 512 << 10

    def __init__(self, core: StreamCore) -> None:
        super().__init__(core)
        self._claim_bytes = {
            a: _claim_bytes(a) for a in core.network.actors if a not in self.recorded
        }
        self._input_bytes = {name: _size(type_) for name, type_ in core.plan.inputs.items()}
        self._output_bytes = {name: _size(v.type) for name, v in core.plan.graph.outputs.items()}
        self._opaque: set[str] = set()

    def flush(self) -> None:
        """Seal a batch, and store it."""
        raise NotImplementedError

    def first_header(self) -> bytes:
        restored = self.core.options.restore
        return self.header(None if restored is None else bytes(restored))

    def header(self, snapshot: bytes | None) -> bytes:
        return header_of(self.core, snapshot, self.recorded).encode(self.note_opaque)

    def seal(self) -> bytes | None:
        """The events since the last batch. Any thread may call this, but only one at a time."""
        self._bytes = 0
        groups = [self._entries.popleft() for _ in range(len(self._entries))]
        made = (group[0](*group[1:]) if type(group) is tuple else group for group in groups)
        return self._encode([entry for group in made for entry in group]) if groups else None

    def closing_batch(self) -> bytes:
        """How the stream stands, for the end of a recording."""
        network, failure = self.core.network, self.core.network.failure
        error = None if failure is None else [type(failure).__name__, str(failure)]
        unread = {name: len(outlet.channel.tokens) for name, outlet in network.outlets.items()}
        ended = not (network.unfinished or network.open_inlets)
        return self._encode([(["close", ended, error, unread], "", (), ())])

    def note_opaque(self, error: Exception) -> None:
        if str(error) not in self._opaque:
            self._opaque.add(str(error))
            self.core.warn(RecordingWarning(f"the recording lacks a token: {error}"))

    def on_input(self, name: str, tokens: Sequence[Any]) -> None:
        self.on_settled()
        if size := self._input_bytes[name]:
            self._bytes += size * len(tokens)
        self._entries.append((_input, name, tokens if size else self._keep(tokens)))

    def on_output(self, name: str, tokens: Sequence[Any]) -> None:
        if size := self._output_bytes[name]:
            self._bytes += size * len(tokens)
        self._entries.append((_output, name, tuple(tokens) if size else self._keep(tokens)))

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        if size := self._claim_bytes.get(actor):
            self._bytes += size * (claim.count + claim.advances or 1)
            self._entries.append((self._commit, actor, actor.firings, claim))
        else:
            self._bytes += _EVENT_BYTES * (1 + sum(map(len, claim.outputs)))
            self._entries.append(self._commit(actor, actor.firings, claim))

    def on_settled(self) -> None:
        if self._bytes > self.batch_bytes:
            self.flush()

    def _keep(self, tokens: Sequence[Any]) -> list[Any]:
        size, kept = _EVENT_BYTES, []
        for token in tokens:
            if type(token) is np.ndarray and not token.dtype.hasobject:
                size += token.nbytes
            else:
                token = codec.Packed(self._encode_token(token))
                size += len(token.data)
            kept.append(token)
        self._bytes += size
        return kept

    def _digests(self, ports: Sequence[Sequence[Any]]) -> Sequence[int]:
        return [digest(token) for tokens in ports for token in tokens]

    def _encode_token(self, token: Any) -> bytes:
        try:
            return codec.encode(token, on_opaque=self.note_opaque)
        except Exception as error:  # a user's codec must not reach the scheduler
            name = type(token).__qualname__
            self.note_opaque(ValueError(f"encoding a {name} raised {type(error).__name__}"))
            return codec.encode(codec.Opaque(name))

    def _encode(self, entries: Sequence[_Entry]) -> bytes:
        tokens: dict[str, list[Any]] = {}
        for _, key, kept, _ in entries:
            if kept:
                tokens.setdefault(key, []).extend(kept)
        digests = [each for entry in entries for each in entry[3]]
        events = codec.Plain([entry[0] for entry in entries])
        batch = {"events": events, "tokens": tokens, "digests": np.array(digests, "<u4")}
        return codec.encode(batch, on_opaque=self.note_opaque)


def _input(name: str, tokens: Sequence[Any]) -> list[_Entry]:
    return [(["input", name, len(tokens)], input_key(name), tokens, ())]


def _output(name: str, tokens: Sequence[Any]) -> list[_Entry]:
    return [(["output", name, len(tokens)], output_key(name), tokens, ())]


def _size(type_: TokenType) -> int:
    """The memory that one token holds, or 0 if its type does not tell."""
    return _EVENT_BYTES + (type_.size or 0) * type_.dtype.itemsize if type_.is_fixed else 0


def _claim_bytes(actor: Actor) -> int:
    """The size of a firing's tokens, or 0 if its commits must be written up at once."""
    read = (channel.spec.value for channel in actor.inputs if channel.spec.producer is None)
    sizes = [_size(value.type) for value in (*read, *actor.spec.values)]
    return sum(sizes) if all(sizes) and not isinstance(actor.behavior, Choosing) else 0


def _describe(error: Exception) -> list[Any]:
    kind = getattr(error, "recorded_class", (type(error).__module__, type(error).__qualname__))
    return [*kind, str(error), list(getattr(error, "__notes__", ()))]
