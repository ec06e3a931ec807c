"""The flight recorder: a stream's last seconds in memory, written out only if they are wanted."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Claim
from dataflow.errors import LOG, DataflowError, InputError, RecordingWarning, UsageError
from dataflow.recording import container
from dataflow.recording.header import Header, header_of, recorded_actors
from dataflow.recording.journal import Journal
from dataflow.streams import codec, snapshot
from dataflow.streams.core import StreamCore
from dataflow.streams.endpoint import Endpoint

_SEGMENTS = 4
"""The window is renewed in this many parts, so it is at most a quarter longer than asked."""
_MOST_BYTES_ON_THE_LOOP = 1 << 20


class Extent(NamedTuple):
    """How much of a stream's past is kept."""

    seconds: float = math.inf
    max_bytes: float = math.inf


class FlightRecorder:
    """Pass one as `record=` to keep a stream's last `seconds`, in at most about `max_bytes`.

    Two snapshots of the stream's state come on top of that. If the stream fails, they are written
    to `path`, as a recording that starts from a snapshot.
    """

    def __init__(
        self, path: str | os.PathLike[str], seconds: float = 30.0, *, max_bytes: int = 64 << 20
    ) -> None:
        if not all(isinstance(each, int | float) and each > 0 for each in (seconds, max_bytes)):
            raise UsageError(
                f"a flight recorder's seconds and max_bytes must be positive, got {seconds!r} "
                f"and {max_bytes!r}"
            )
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"a flight recorder takes the path of a new file first, got {path!r}")
        self._path, self._extent = Path(path), Extent(seconds, max_bytes)
        self._window: FlightWindow | None = None
        self.saved: list[Path] = []
        """The files that it has written."""

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write what it holds now, during the stream or after. A taken name gets a number."""
        if self._window is None:
            raise UsageError("this flight recorder has no stream yet; pass it as record= first")
        return self._write(self._window.messages(), path)

    def _write(self, messages: Sequence[bytes | Start], path: Any = None) -> Path:
        free = container.free_name(self._path if path is None else Path(path))
        writer = container.create(free)
        try:
            for message in messages:
                writer.write(bytes(message))
            writer.finish()
        except OSError as error:
            raise InputError(f"{free}: {error.strerror}; save it elsewhere") from None
        finally:
            writer.close()
        self.saved.append(free)
        return free

    def __watch_stream__(self, core: StreamCore) -> Journal:
        return _LocalFlight(core, self)


@attrs.frozen
class Start:
    """A header with a snapshot. Few are ever written, so it becomes bytes only if it is.

    Until then it shares the stream's arrays, which cannot change, and costs the loop no copy.
    """

    _header: Header
    _state: snapshot.Snapshot
    _size: int
    _on_opaque: Callable[[codec.Unstorable], None]

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        state = snapshot.dump(self._state, self._on_opaque)
        return attrs.evolve(self._header, snapshot=state).encode(self._on_opaque)


@attrs.define
class _Segment:
    since: float
    start: bytes | Start
    batches: list[bytes] = attrs.Factory(list)
    size: int = 0


class FlightWindow:
    """What a flight recorder holds of its stream."""

    def __init__(
        self, owner: FlightRecorder, now: Callable[[], float], conclude: Callable[[], bytes | None]
    ) -> None:
        """`conclude` adds what is still to be added, and returns the closing batch."""
        if owner._window is not None:
            raise UsageError("this flight recorder has a stream already; make one for each stream")
        if not owner._path.parent.is_dir():  # once the stream has failed, it is too late to say
            raise InputError(f"{owner._path}: its folder does not exist; make it, or name another")
        owner._window = self
        self.extent = owner._extent
        self._owner, self._now, self._conclude = owner, now, conclude
        self._segments: deque[_Segment] = deque()
        self._has_failed = False

    def begin(self, header: bytes | Start) -> None:
        segments, now = self._segments, self._now()
        segments.append(_Segment(now, header))
        while len(segments) > 1 and segments[1].since <= now - self.extent.seconds:
            segments.popleft()
        self._trim()

    def add(self, batch: bytes) -> None:
        segments = self._segments
        if segments:
            segments[-1].batches.append(batch)
            segments[-1].size += len(batch)
        self._trim()

    def _trim(self) -> None:
        """Two snapshots are not counted, or a large state would leave no room for events."""
        segments = self._segments
        while self.extent.max_bytes < sum(
            each.size + (len(each.start) if place >= 2 else 0)
            for place, each in enumerate(segments)
        ):
            segments.popleft()

    def messages(self) -> list[bytes | Start]:
        closing = self._conclude()
        if not self._segments:
            raise UsageError(
                "the flight recorder holds nothing: more than its max_bytes has passed since the "
                "last moment between firings; raise max_bytes="
            )
        batches = [batch for segment in self._segments for batch in segment.batches]
        return [self._segments[0].start, *batches, *filter(None, [closing])]

    def save_failure(self, stream: Endpoint) -> None:
        """Only the first call writes. Other streams go on meanwhile, if that takes long."""
        if self._has_failed:
            return
        self._has_failed = True

        def write() -> Warning | None:
            try:
                LOG.info("the failed stream is recorded in %s", self._owner._write(messages))
            except DataflowError as error:
                return _not_written(error)
            return None

        try:
            messages = self.messages()
        except DataflowError as error:
            stream.warn(_not_written(error))
            return
        if sum(map(len, messages)) > _MOST_BYTES_ON_THE_LOOP:
            stream.write_aside(write)
        elif warning := write():
            stream.warn(warning)


def _not_written(error: Exception) -> Warning:
    return RecordingWarning(f"the flight recording was not written: {error}")


class FlightStore(Protocol):
    def begin(self, header: bytes | Start) -> None:
        """A recording can start here."""

    def add(self, batch: bytes) -> None: ...


class Flight(Journal):
    """A journal that takes a snapshot now and then, so that its store can drop what came before."""

    def __init__(self, core: StreamCore, store: FlightStore, extent: Extent) -> None:
        super().__init__(core)
        self._store = store
        self._segment = Extent(extent.seconds / _SEGMENTS, extent.max_bytes / _SEGMENTS)
        self.batch_bytes = min(self.batch_bytes, self._segment.max_bytes / 2)
        self._closing: bytes | None = None
        self._begun: dict[Actor, deque[list[list[Any]]]] = {a: deque() for a in self.recorded}
        """The tokens of firings that are under way, which a fallback will need in a replay."""
        self._yielding: set[Actor] = set()
        self._due = self._room = 0.0
        """The time of the next snapshot, and the bytes that may come before it."""
        self._begin_segment()

    def begin(self, header: bytes | Start) -> None:
        self._store.begin(header)
        self._begin_segment()

    def flush(self) -> None:
        if (batch := self.seal()) is not None:
            self._store.add(batch)
            self._room -= len(batch)
            if self._room < 0:
                self._due = -math.inf

    def conclude(self) -> bytes:
        """Store all events so far, and return the batch that would close them."""
        self.flush()
        return self._closing or self.closing_batch()

    def on_halt(self) -> None:
        self._closing = self.closing_batch()

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        if (begun := self._begun.get(actor)) is not None:
            if claim.taken and not actor.behavior.traits.merging:
                begun.append(self._request(actor, claim))
            if claim.fired:
                self._yielding.discard(actor)
                if begun:
                    begun.popleft()
            elif claim.advances:
                self._yielding.add(actor)
        super().on_commit(actor, self._new_part(claim))

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        super().on_control(kind, argument, actors)
        for actor in self._begun.keys() & actors if kind == "interrupt" else ():
            self._begun[actor].clear()
            self._yielding.discard(actor)

    def _new_part(self, claim: Claim) -> Claim:
        """The part of a commit that no earlier event has told."""
        return claim

    def on_settled(self) -> None:
        super().on_settled()
        if self.core.now() >= self._due and self._can_renew():
            self._renew()

    def _can_renew(self) -> bool:
        network = self.core.network
        return not (network.failure or snapshot.mid_firing(network, self.recorded))

    def _renew(self) -> None:
        core = self.core
        self.flush()
        try:
            state = snapshot.capture(core.plan, core.network, {}, self.recorded)
            state = snapshot.map_tokens(state, self._encoded)
        except Exception as error:  # a node's state must not fail its stream
            self._begin_segment()
            core.warn(RecordingWarning(f"the flight recorder cannot renew its window: {error}"))
        else:
            size, self._bytes = self._bytes, 0
            header = attrs.evolve(
                header_of(core, None, self.recorded),
                begun={a.name: list(each) for a, each in self._begun.items() if each},
                yielding=sorted(actor.name for actor in self._yielding),
            )
            self.begin(Start(header, state, size, self.note_opaque))

    def _begin_segment(self) -> None:
        self._due = self.core.now() + self._segment.seconds
        self._room = self._segment.max_bytes


class _LocalFlight(Flight):
    def __init__(self, core: StreamCore, owner: FlightRecorder) -> None:
        snapshot.check_declared(core.network, recorded_actors(core))
        self._window = FlightWindow(owner, core.now, self.conclude)
        super().__init__(core, self._window, self._window.extent)
        self.begin(self.first_header())

    def on_failure(self) -> None:
        self._window.save_failure(self.core)

    def on_halt(self) -> None:
        super().on_halt()
        if self.core.network.failure is not None:
            self.on_failure()
