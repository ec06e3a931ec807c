"""Find where a difference began, by the digests of the tokens that pass between nodes.

These decide nothing. A node may give other tokens and alter no live run, as when work moves from it
to the next. And which values have digests depends on what was fused.
"""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Claim
from dataflow.recording.events import RecordedEvent
from dataflow.recording.header import Header
from dataflow.recording.signatures import Digest
from dataflow.replaying.findings import Finding
from dataflow.replaying.firings import ReplayedFiring
from dataflow.replaying.tokens import floats_in
from dataflow.streams import codec


class _Mark(NamedTuple):
    firing: int
    digest: int
    token: Any = None


@attrs.define
class _Side:
    """One value's tokens that the other side has not caught up with."""

    marks: deque[_Mark] = attrs.Factory(deque)
    firings: int = 0

    def add(self, first: int, fired: int, digests: Sequence[int], tokens: Sequence[Any]) -> None:
        # A commit is of one firing, or else of several that give one token each.
        firings = range(first, first + fired) if fired > 1 else itertools.repeat(first)
        self.marks += map(_Mark, firings, digests, tokens or itertools.repeat(None))
        self.firings = first + fired


@attrs.define
class _Comparison:
    path: str
    node: str
    actor: Actor
    expected: _Side = attrs.Factory(_Side)
    actual: _Side = attrs.Factory(_Side)
    recent: dict[int, ReplayedFiring] = attrs.Factory(dict)
    """Its firings by number, since both sides were last level."""


class Locator:
    def __init__(
        self,
        header: Header,
        actors: Sequence[Actor],
        digest: Digest,
        is_loose: bool,
        found: Callable[[Finding], None],
    ) -> None:
        """`found` hears of each value's first difference. If `is_loose`, floats may differ."""
        self._header, self._digest, self._is_loose, self._found = header, digest, is_loose, found
        known = {value for track in header.tracks for value in track.values}
        self._values = {
            value.path: _Comparison(value.path, value.node.path, actor)
            for actor in actors
            for value in actor.spec.values
            if value.path in known
        }
        self._results: dict[int, RecordedEvent] = {}
        self.unchecked: dict[str, None] = {}
        """The values with a token of which its digest tells nothing."""

    def expect_result(self, event: RecordedEvent) -> None:
        """Its tokens are stored whole, so the `fire` that follows has no digests of them."""
        self._results[event.fields[0]] = event

    def expect(self, event: RecordedEvent) -> None:
        number, first, fired, _, counts = event.fields
        digests, paths = iter(event.digests), self._header.tracks[number].values
        if (result := self._results.pop(number, None)) is not None and not counts:
            counts, digests = result.fields[3], map(self._digest, result.tokens)
        for path, count in itertools.zip_longest(paths, counts, fillvalue=0):
            mine = list(itertools.islice(digests, count))
            if (value := self._values.get(path)) is not None:
                value.expected.add(first, fired, mine, ())
                self._weigh(value)

    def see(self, actor: Actor, claim: Claim, firings: Sequence[ReplayedFiring]) -> None:
        if claim.released:
            return
        for port, tokens in itertools.zip_longest(actor.spec.values, claim.outputs, fillvalue=()):
            if (value := self._values.get(getattr(port, "path", ""))) is not None:
                value.recent |= {firing.number: firing for firing in firings}
                digests = list(map(self._digest, tokens))
                value.actual.add(actor.firings, claim.fired, digests, tokens)
                self._weigh(value)

    def forget(self, actor: Actor) -> None:
        """An interrupt has cut its firing short, at a point that only its consumers can tell."""
        for value in self._values.values():
            if value.actor is actor:
                value.expected, value.actual = _Side(), _Side()

    def conclude(self) -> None:
        """Both runs are over, so a token that one side lacks will not come."""
        for value in list(self._values.values()):
            if value.actor.input_driven:  # how far the others run ahead is up to the schedule
                value.expected.firings = value.actual.firings = sys.maxsize
                self._weigh(value)

    def _weigh(self, value: _Comparison) -> None:
        expected, actual = value.expected, value.actual
        while expected.marks and actual.marks and expected.marks[0][0] == actual.marks[0][0]:
            wanted, got = expected.marks.popleft(), actual.marks.popleft()
            if codec.NO_DIGEST in (wanted.digest, got.digest):
                self.unchecked[value.path] = None
            elif wanted.digest != got.digest:
                if not (self._is_loose and floats_in(got.token)):
                    return self._differs(value, got.firing, "it gives another token")
                self.unchecked[value.path] = None
        sides = (expected, actual, "fewer"), (actual, expected, "more")
        for ahead, other, amount in sides:
            passed = other.marks[0].firing if other.marks else other.firings
            if ahead.marks and ahead.marks[0].firing < passed:
                number, reason = ahead.marks[0].firing, f"it gives {amount} tokens"
                return self._differs(value, number, reason, is_extra=ahead is actual)
        if not actual.marks:
            value.recent.clear()

    def _differs(
        self, value: _Comparison, number: int, reason: str, *, is_extra: bool = False
    ) -> None:
        del self._values[value.path]
        firing = value.recent.get(number)
        self._found(Finding(value.node, number, reason, value.actor, firing, is_extra=is_extra))
