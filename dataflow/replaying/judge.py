"""Hold what a replay gives against what was recorded, and keep the first difference."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import NOTHING, Claim
from dataflow.actors.network import Network
from dataflow.actors.observer import Observer
from dataflow.recording.header import Header
from dataflow.recording.journal import digest
from dataflow.recording.reader import Event
from dataflow.replaying.report import Divergence
from dataflow.replaying.script import is_same
from dataflow.replaying.tokens import Tolerance, agree, largest_difference

_NO_LONGER_FAILS = "it failed when it was recorded, and does not now"


@attrs.define
class _Side:
    """One value's tokens that the other side has not caught up with, as firings and digests."""

    marks: deque[tuple[int, int]] = attrs.Factory(deque)
    firings: int = 0

    def add(self, first: int, fired: int, digests: Sequence[int]) -> None:
        # A commit is of one firing, or else of several that give one token each.
        firings: Iterable[int] = (
            range(first, first + fired) if fired > 1 else itertools.repeat(first)
        )
        self.marks += zip(firings, digests, strict=False)
        self.firings = first + fired


@attrs.define
class _Track:
    node: str
    actor: Actor
    expected: _Side = attrs.Factory(_Side)
    actual: _Side = attrs.Factory(_Side)


class Judge(Observer):
    def __init__(
        self, header: Header, network: Network, tolerance: Tolerance | None, *, keep: bool
    ) -> None:
        self._header, self._network, self._tolerance, self._keep = header, network, tolerance, keep
        known = {value for actor in header.actors for value in actor.values}
        self._tracks = {
            value.path: _Track(value.node.path, actor)
            for actor in (network.actors if tolerance is None else ())
            for value in actor.spec.values
            if value.path in known
        }
        self._ports = {a: [self._tracks.get(v.path) for v in a.spec.values] for a in network.actors}
        self._awaited: dict[str, deque[Any]] = {name: deque() for name in header.outputs}
        self._indices = dict(header.delivered)
        self._node: Divergence | None = None
        self._output: Divergence | None = None
        self.outputs: dict[str, list[Any]] = {name: [] for name in network.outlets}
        self._foreseen: list[tuple[str, int]] = []
        self._failed: list[tuple[str, int]] = []
        self.compared = 0

    @property
    def divergence(self) -> Divergence | None:
        if self._node is None or self._output is None:
            return self._node or self._output
        node = self._node
        return attrs.evolve(self._output, node=node.node, firing=node.firing, reason=node.reason)

    def differs(self, node: str, firing: int, reason: str) -> None:
        if (node, firing) in self._foreseen and (node, firing) not in self._failed:
            reason = _NO_LONGER_FAILS
        self._node = self._node or Divergence(node, firing, reason)

    def expect_firing(self, event: Event) -> None:
        number, first, fired, _, counts = event.fields
        digests, values = iter(event.digests), self._header.actors[number].values
        for value, count in itertools.zip_longest(values, counts, fillvalue=0):
            mine = list(itertools.islice(digests, count))
            if self._node is None and (track := self._tracks.get(value)) is not None:
                track.expected.add(first, fired, mine)
                self._weigh(track)

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        if self._node is None and not claim.released:
            for track, tokens in itertools.zip_longest(self._ports[actor], claim.outputs):
                if track is not None:
                    digests = list(map(digest, tokens or ()))
                    track.actual.add(actor.firings, claim.fired, digests)
                    self._weigh(track)
        if claim.error is not None:
            self._fails(claim.culprit or actor.name, actor.firings + claim.fired)

    def on_fault(self, actor: Actor, cause: Exception, when: str) -> None:
        self._fails(actor.name, actor.firings)

    def expect_failure(self, node: str, firing: int) -> None:
        self._foreseen.append((node, firing))

    def _fails(self, node: str, firing: int) -> None:
        self._failed.append((node, firing))
        if (node, firing) not in self._foreseen:
            self.differs(node, firing, "it fails, and did not when it was recorded")

    def forget(self, actor: Actor) -> None:
        """An interrupt has cut its firing short, at a point that only its consumers can tell."""
        for track in filter(None, self._ports[actor]):
            track.expected, track.actual = _Side(), _Side()

    def expect_output(self, name: str, tokens: list[Any]) -> None:
        if self._output is None or name in self.outputs:
            self._awaited[name] += tokens

    def deliver(self) -> None:
        """Take the tokens that the recorded owner had taken by now."""
        for name, outlet in self._network.outlets.items():
            awaited = self._awaited.get(name)
            tokens = self._network.deliver(outlet, sys.maxsize if awaited is None else len(awaited))
            if awaited is not None:
                for token in tokens:
                    self._compare(name, awaited.popleft(), token)
            if self._keep:
                self.outputs[name] += tokens

    def conclude(self, unread: dict[str, int] | None) -> None:
        """`unread` is what the recorded stream left on each output, if it ran to its end."""
        self.deliver()
        for node, firing in self._foreseen:
            if (node, firing) not in self._failed:
                self.differs(node, firing, _NO_LONGER_FAILS)
        for track in self._tracks.values() if unread is not None else ():
            if track.actor.plain:  # how far the others run ahead is up to the schedule
                track.expected.firings = track.actual.firings = sys.maxsize
                self._weigh(track)
        for name, awaited in self._awaited.items():
            outlet = self._network.outlets.get(name)
            rest = [] if outlet is None else self._network.deliver(outlet)
            if self._keep and outlet is not None:
                self.outputs[name] += rest
            if awaited or (outlet is None and self._output is None):
                self._note_output(name, awaited[0] if awaited else NOTHING, NOTHING)
            elif unread is not None and len(rest) > unread[name]:
                self._indices[name] += unread[name]
                self._note_output(name, NOTHING, rest[unread[name]])

    def _weigh(self, track: _Track) -> None:
        expected, actual = track.expected, track.actual
        while expected.marks and actual.marks:
            (wanted_at, wanted), (got_at, got) = expected.marks[0], actual.marks[0]
            if wanted_at != got_at:
                break
            if not is_same(wanted, got):
                return self.differs(track.node, got_at, "it gives another token")
            expected.marks.popleft()
            actual.marks.popleft()
        late = [
            (expected, actual, "it gives fewer tokens"),
            (actual, expected, "it gives more tokens"),
        ]
        for ahead, other, reason in late:
            passed = other.marks[0][0] if other.marks else other.firings
            if ahead.marks and ahead.marks[0][0] < passed:
                return self.differs(track.node, ahead.marks[0][0], reason)

    def _compare(self, name: str, expected: Any, actual: Any) -> None:
        if self._output is None and not agree(expected, actual, self._tolerance):
            self._note_output(name, expected, actual)
        self.compared += 1
        self._indices[name] += 1

    def _note_output(self, name: str, expected: Any, actual: Any) -> None:
        outlet, index = self._network.outlets.get(name), self._indices[name]
        node = f"output:{name}" if outlet is None else outlet.channel.spec.value.node.path
        reason = "the program has no such output" if outlet is None else "its output differs"
        difference = largest_difference(expected, actual)
        found = Divergence(node, index, reason, name, index, expected, actual, difference)
        self._output = self._output or found
