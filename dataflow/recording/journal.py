"""Turn what a stream does into batches of events. docs/formats.md lists the events.

Arrays are immutable, so they are turned into bytes only when their batch is sealed, many at a time.
Any other token is encoded at once.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Choosing, Claim
from dataflow.actors.observer import Observer
from dataflow.errors import RecordingWarning
from dataflow.recording.header import header_of, recorded_actors
from dataflow.streams import codec
from dataflow.streams.core import StreamCore

_EVENT_BYTES = 32


def input_key(name: str) -> str:
    return f"input:{name}"


def output_key(name: str) -> str:
    return f"output:{name}"


RESULTS = "results"


class Journal(Observer):
    batch_bytes: float = 256 << 10

    def __init__(self, core: StreamCore) -> None:
        self.core = core
        self.recorded = recorded_actors(core)
        self._lock = threading.RLock()
        self._events: list[list[Any]] = []
        self._tokens: dict[str, list[Any]] = {}
        self._digested: list[Any] = []
        self._bytes = 0
        self._opaque: set[str] = set()

    def on_full(self) -> None:
        """A batch is ready to be sealed."""
        raise NotImplementedError

    def header(self, snapshot: bytes | None) -> bytes:
        return header_of(self.core, snapshot).encode(self.note_opaque)

    def seal(self) -> bytes | None:
        """The events since the last batch. Any thread may call this."""
        with self._lock:
            events, tokens, digested = self._events, self._tokens, self._digested
            self._events, self._tokens, self._digested, self._bytes = [], {}, [], 0
        return self._encode(events, tokens, digested) if events else None

    def closing_batch(self) -> bytes:
        """How the stream stands, for the end of a recording."""
        network, failure = self.core.network, self.core.network.failure
        error = None if failure is None else [type(failure).__name__, str(failure)]
        unread = {name: len(outlet.channel.tokens) for name, outlet in network.outlets.items()}
        ended = not (network.unfinished or network.open_inlets)
        return self._encode([["close", ended, error, unread]], {}, [])

    def note_opaque(self, error: codec.Unstorable) -> None:
        if str(error) not in self._opaque:
            self._opaque.add(str(error))
            self.core.warn(RecordingWarning(f"the recording lacks a token: {error}"))

    def on_input(self, name: str, tokens: Sequence[Any]) -> None:
        self.on_settled()
        self._add(["input", name, len(tokens)], input_key(name), tokens)

    def on_input_end(self, name: str) -> None:
        self._add(["end", name])

    def on_output(self, name: str, tokens: Sequence[Any]) -> None:
        self._add(["output", name, len(tokens)], output_key(name), tokens)

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        outputs, moves = claim.outputs, claim.moves
        if claim.released or not (moves or claim.fired or any(outputs)):
            return
        with self._lock:  # so that no batch ends between the events of one commit
            self._add_commit(actor, claim, moves)

    def on_settled(self) -> None:
        if self._bytes > self.batch_bytes:
            self.on_full()

    def _add_commit(self, actor: Actor, claim: Claim, moves: int) -> None:
        outputs = claim.outputs
        if isinstance(claim.behavior, Choosing):
            self._add(["choice", actor.rank, claim.behavior.choice])
        elif actor in self.recorded:
            self._add_result(actor, claim)
        event = ["fire", actor.rank, actor.firings, claim.fired, moves, list(map(len, outputs))]
        self._add(event, digested=outputs)
        if claim.error is not None:
            self._add(["fail", claim.culprit or actor.name, actor.firings + claim.fired])

    def on_flush(self, actor: Actor) -> None:
        self._add(["flush", actor.rank])

    def on_finish(self, actor: Actor, broken: bool) -> None:
        if actor in self.recorded:
            self._add(["finish", actor.rank, broken])

    def on_fault(self, actor: Actor, cause: Exception, when: str) -> None:
        with self._lock:
            self._add(["fail", actor.name, actor.firings])
            if actor in self.recorded:
                self._add(["fault", actor.rank, when, _describe(cause)])

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        if kind == "set":
            self._add(["set", list(argument)], RESULTS, list(argument.values()))
        else:
            self._add([kind, argument, {actor.name: actor.firings for actor in actors}])

    def _add_result(self, actor: Actor, claim: Claim) -> None:
        error = None if claim.error is None else _describe(claim.error)
        read = zip(claim.tokens, claim.needs, strict=True)
        counts = [claim.taken, claim.fired, claim.advances]
        self._add(
            ["result", actor.rank, list(claim.needs), counts, list(map(len, claim.outputs)), error],
            RESULTS,
            [token for tokens in claim.outputs for token in tokens],
            [tokens[: claim.taken * need] for tokens, need in read],
        )

    def _add(
        self,
        event: list[Any],
        key: str = "",
        stored: Sequence[Any] = (),
        digested: Sequence[Sequence[Any]] = (),
    ) -> None:
        size, kept, marks = _EVENT_BYTES, [], []
        for token in stored:
            if type(token) is np.ndarray and not token.dtype.hasobject:
                size += token.nbytes
            else:
                token = codec.Packed(codec.encode(token, on_opaque=self.note_opaque))
                size += len(token.data)
            kept.append(token)
        for tokens in digested:
            for token in tokens:
                marks.append(codec.digest(token))
        with self._lock:
            self._events.append(event)
            if kept:
                self._tokens.setdefault(key, []).extend(kept)
            self._digested += marks
            self._bytes += size

    def _encode(self, events: list[Any], tokens: dict[str, Any], digests: list[int]) -> bytes:
        batch = {
            "events": codec.Plain(events),
            "tokens": tokens,
            "digests": np.array(digests, "<u4"),
        }
        return codec.encode(batch, on_opaque=self.note_opaque)


def _describe(error: Exception) -> list[Any]:
    kind = getattr(error, "recorded_class", None) or (
        type(error).__module__,
        type(error).__qualname__,
    )
    return [*kind, str(error), list(getattr(error, "__notes__", ()))]
