"""A trace in Chrome's JSON format, for Perfetto: a track for each actor, and queue depths."""

from __future__ import annotations

import contextlib
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Claim
from dataflow.actors.channel import Channel
from dataflow.actors.observer import Observer
from dataflow.errors import InputError, RecordingWarning
from dataflow.streams.core import StreamCore

_MOST_BUFFERED = 100


class TraceFile:
    """If it cannot be written, it stops with a warning.

    It keeps its own buffer, which a forked child must not write out a second time.
    """

    def __init__(self, path: str | os.PathLike[str], warn: Callable[[Warning], None]) -> None:
        self._path, self._warn, self._process = path, warn, os.getpid()
        try:
            self._file = Path(path).open("xb")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; trace to a new file") from None
        self._pieces = ["["]
        self._separator = ""

    def add(self, event: str) -> None:
        self._pieces.append(f"{self._separator}\n{event}")
        self._separator = ","
        if len(self._pieces) > _MOST_BUFFERED:
            self._write()

    def close(self) -> None:
        self._pieces.append("\n]\n")
        self._write()
        self._file.close()

    def _write(self) -> None:
        text, self._pieces = "".join(self._pieces), []
        try:
            if not self._file.closed and os.getpid() == self._process:
                self._file.write(text.encode())
                self._file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.close()
            self._warn(RecordingWarning(f"the trace {str(self._path)!r} has stopped: {error}"))


class Tracing(Observer):
    """Gives each event to `add`, as JSON. Its clock starts at `seconds`."""

    def __init__(self, core: StreamCore, add: Callable[[str], None], seconds: float = 0.0) -> None:
        self._core, self._add, self._start = core, add, perf_counter() - seconds
        self._claimed: dict[Actor, float] = {}
        self._begun: dict[Actor, deque[float]] = {}
        self._depths: dict[Channel, int] = {}
        self._changed: list[Channel] = []
        self._write(ph="M", name="process_name", args={"name": str(core.plan.graph.name)})
        for actor in core.network.actors:
            self._write(ph="M", name="thread_name", tid=actor.rank + 1, args={"name": actor.name})

    def on_input(self, name: str, tokens: Sequence[Any]) -> None:
        self._count(self._core.network.inlets[name].channels, len(tokens))

    def on_output(self, name: str, tokens: Sequence[Any]) -> None:
        self._count([self._core.network.outlets[name].channel], -len(tokens))

    def on_claim(self, actor: Actor) -> None:
        self._claimed[actor] = self._now()

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        start, now = self._claimed.pop(actor, self._now()), self._now()
        self._changed = [*actor.inputs, *actor.outgoing]
        args = {
            "firing": actor.firings,
            "firings": claim.fired,
            "tokens": sum(map(len, claim.outputs)),
        }
        if not claim.behavior.traits.asynchronous:
            self._write(
                ph="X", name=actor.name, tid=actor.rank + 1, ts=start, dur=now - start, args=args
            )
            return
        # Such firings may overlap, which only Chrome's async events can show.
        begun = self._begun.setdefault(actor, deque())
        if claim.taken and not (claim.behavior.traits.merging and begun):
            begun.append(start)
        if begun and (claim.fired or claim.error):
            span = {"name": actor.name, "cat": "firing", "id": f"{actor.rank}.{actor.firings}"}
            self._write(ph="b", tid=actor.rank + 1, ts=begun.popleft(), args=args, **span)
            self._write(ph="e", tid=actor.rank + 1, ts=now, **span)

    def on_settled(self) -> None:
        self._count(self._changed)

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        self._write(ph="i", s="p", name=kind, ts=self._now())
        for actor in actors if kind == "interrupt" else ():
            self._begun.pop(actor, None)

    def _now(self) -> float:
        return round((perf_counter() - self._start) * 1e6, 3)

    def _count(self, channels: Iterable[Channel], change: int = 0) -> None:
        for channel in channels:
            depth = len(channel.tokens) + change
            if channel.spec.producer is None and self._depths.get(channel) != depth:
                self._depths[channel] = depth
                self._write(ph="C", name=channel.spec.name, ts=self._now(), args={"tokens": depth})

    def _write(self, **event: Any) -> None:
        self._add(json.dumps({"pid": 1, **event}))


class TraceWriter(Tracing):
    def __init__(self, path: str | os.PathLike[str], core: StreamCore) -> None:
        self._file = TraceFile(path, core.warn)
        super().__init__(core, self._file.add)

    def on_close(self) -> None:
        self._file.close()
