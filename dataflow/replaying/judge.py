"""Hold what a replay does against what was recorded.

The verdict rests on what the world outside can see of a stream: the tokens of its outputs, the
calls of its impure nodes and sinks, its interrupts, and how it ends. Those are stored whole, and
all of them are compared.
"""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import NOTHING, Claim
from dataflow.actors.channel import Channel
from dataflow.actors.observer import Observer
from dataflow.actors.values import unshare
from dataflow.errors import DeadlockError
from dataflow.recording import errors
from dataflow.recording.events import RecordedEvent
from dataflow.recording.journal import begun, interrupters, taken_tokens, trips
from dataflow.recording.signatures import Digest, definition_of, single_nodes
from dataflow.replaying.findings import Finding, below
from dataflow.replaying.firings import OpenFirings, ReplayedFiring
from dataflow.replaying.follower import Follower
from dataflow.replaying.locator import Locator
from dataflow.replaying.stand_in import LIVE_OR_ANEW
from dataflow.replaying.tokens import Tolerance, differences, floats_in
from dataflow.streams import codec

Watch: TypeAlias = Callable[[str, int, list[Any], list[Any]], object]

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


@attrs.frozen
class Standard:
    """How tokens are compared."""

    digest: Digest
    tolerance: Tolerance | None
    may_round_otherwise: bool
    """Floats may differ though the graph's own sums do not."""
    ignores_content: bool = False
    """Only the numbers of tokens count, and the classes of errors."""


class _Digested(NamedTuple):
    """In place of a token of which the recording has no more."""

    digest: int


class _NodeFailure(NamedTuple):
    node: str
    firing: int
    error: list[Any] | None


class Judge(Observer):
    def __init__(
        self, run: Follower, standard: Standard, *, keep: bool, watch: Watch | None
    ) -> None:
        self._run, self._standard, self._keep, self.__watch_stream__ = run, standard, keep, watch
        header, network = run.header, run.network
        self._network, self._nodes = network, single_nodes(run.plan)
        self.findings: list[Finding] = []
        self.inner: list[Finding] = []
        """Differences between nodes, which count only by what they lead to."""
        self._found: set[tuple[Any, ...]] = set()
        self._locator = Locator(
            header, network.actors, standard.digest, bool(standard.tolerance), self.inner.append
        )
        units, whole = {unit.name: unit for unit in run.plan.units}, watch is not None
        self._firings = {a: OpenFirings(a, units[a.name], whole=whole) for a in network.actors}
        self._callers = {
            number: actor
            for actor, numbers in run.tracks.items()
            for number in numbers[:1]
            if header.tracks[number].recorded
        }
        self._asked = {a: [deque[Any]() for _ in a.inputs] for a in self._callers.values()}
        self._awaited = {name: deque[tuple[Any, bool]]() for name in header.outputs}
        """Each token, and whether the owner had read it."""
        self._unknown = dict.fromkeys(header.outputs, 0)
        """How many more tokens were left unread, and not stored."""
        self._makers: dict[Channel, list[ReplayedFiring | None]] = {
            outlet.channel: [] for outlet in network.outlets.values()
        }
        """The firings that gave an output's latest tokens."""
        self._indices = dict(header.delivered)
        self._interrupters = interrupters(run)
        self._trips: tuple[list[tuple[str, int]], list[Finding]] = [], []
        self._recorded_failures: list[_NodeFailure] = []
        self._failures: list[tuple[_NodeFailure, Finding]] = []
        self._got_past: dict[tuple[str, int], ReplayedFiring] = {}
        """The firings that failed when they were recorded."""
        self._is_complete = False
        self.counts_extras = True
        """Not once the replay has gone past where the recorded stream stood."""
        self._has_content = self._has_input = False
        self.outputs: dict[str, list[Any]] = {name: [] for name in network.outlets}
        self.compared = self.requests = 0
        self.unchecked = self._locator.unchecked
        self.mended = False

    def find(self, finding: Finding) -> None:
        """Only the first of a kind is kept, so that memory stays flat."""
        kind = finding.node, finding.output, finding.is_stale, finding.is_extra
        if kind not in self._found and (self.counts_extras or not finding.is_extra):
            self._found.add(kind)
            self.findings.append(finding)

    def expect(self, event: RecordedEvent) -> None:
        self._has_input |= event.kind == "input"
        self._has_content |= event.kind in ("output", "request", "result", "fail")
        if event.kind == "result":
            self._locator.expect_result(event)
        match event.kind, event.fields:
            case "fire", _ if not self._standard.ignores_content:
                self._locator.expect(event)
            case "output" | "unread", [name, count]:
                if name in self.outputs or not self._awaited[name]:
                    self._awaited[name] += ((t, event.kind == "output") for t in event.tokens)
                self._unknown[name] += count - len(event.tokens)
            case "request", [number, counts] if number in self._callers:
                tokens = iter(event.tokens or map(_Digested, event.digests))
                for port, count in zip(self._asked[self._callers[number]], counts, strict=False):
                    port += itertools.islice(tokens, count)
            case "result", [number, *_] if number not in self._callers:
                track = self._run.header.tracks[number]
                self.find(Finding(track.nodes[0], track.firings, "it was called, and is gone now"))
            case "trip", [target, firing]:
                self._trips[0].append((self._run.matching.present_path(target), firing))
            case "fail", [node, firing, error]:
                path = self._run.matching.present_path(node)
                self._recorded_failures.append(_NodeFailure(path, firing, error))

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        touched, ended = self._firings[actor].advance(claim)
        for finding in self.findings:  # a stand-in tells of its firing before it commits
            if finding.actor is actor and finding.firing is None and touched:
                finding.firing = touched[0] if touched[0].number == finding.number else None
        if begun(claim) and any(claim.needs) and self._is_called(actor):
            self._check_request(actor, claim, touched[-1])
        if not self._standard.ignores_content:
            self._locator.see(actor, claim, touched)
        self._note_makers(actor, claim, touched)
        if actor in self._interrupters and trips(claim) and self.counts_extras:
            reason = "it interrupts, and did not when it was recorded"
            trip = Finding(actor.name, actor.firings, reason, actor, touched[0], is_extra=True)
            self._trips[1].append(trip)
        if claim.error is not None:
            node, number = claim.culprit or actor.name, actor.firings + claim.fired
            self._fails(actor, _NodeFailure(node, number, errors.summary(claim.error)), ended)
        for firing in ended:
            if any(each[:2] == (firing.node, firing.number) for each in self._recorded_failures):
                self._got_past[firing.node, firing.number] = firing
            self._show(firing)

    def on_fault(self, actor: Actor, cause: Exception, when: str) -> None:
        self._fails(actor, _NodeFailure(actor.name, actor.firings, errors.summary(cause)), [])

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        if kind == "leave":  # the outputs are about to be abandoned
            self.look_for_extras(is_complete=False)

    def resume(self, actor: Actor, begun: list[list[list[Any]]]) -> None:
        for ports in begun:
            self._firings[actor].begin().taken = ports

    def forget(self, actor: Actor) -> None:
        """An interrupt has cut its firings short."""
        self._locator.forget(actor)
        unfinished = self._firings[actor].unfinished
        while unfinished:
            self._show(unfinished.popleft())

    def deliver(self) -> None:
        """Take the tokens that the recorded owner had taken by now."""
        for name, awaited in self._awaited.items():
            for token, maker in self._take(name, len(awaited)):
                expected, was_read = awaited.popleft()
                if (reason := self._unlike(expected, token, "its output differs")) is not None:
                    self._find_output(name, reason, (expected, token), maker)
                self.compared += was_read and not (maker and maker.is_copy)
                self._indices[name] += 1
        for name in self.outputs.keys() - self._awaited.keys():
            self._take(name, None)

    def look_for_extras(self, *, is_complete: bool) -> None:
        """The replay has come as far as the recorded stream had."""
        self._is_complete = is_complete
        for name in self._awaited:
            rest = self._take(name, None)[self._unknown[name] :]
            if rest:
                self._indices[name] += self._unknown[name]
                token, maker = rest[0]
                self._find_output(name, "its output differs", (NOTHING, token), maker, extra=True)

    @property
    def has_failed_as_recorded(self) -> bool:
        return len(self._failures) >= len(self._recorded_failures)

    @property
    def is_waiting(self) -> bool:
        """Whether something that was recorded has yet to happen."""
        asked = (port for ports in self._asked.values() for port in ports)
        return any(self._awaited.values()) or any(asked) or not self.has_failed_as_recorded

    def conclude(self, *, was_deadlocked: bool) -> None:
        if self._is_complete:
            self._locator.conclude()
        for name in self.outputs:
            self._take(name, None)
        for actor in self._network.actors:
            self.forget(actor)
        gone = self._match_failures(was_deadlocked)
        self._find_missing(gone)
        self._match_trips()
        self._find_unseen_effects()
        if gone:
            self._judge_mend(gone)
        elif not (self.findings or self._has_content or (self._has_input and self._is_complete)):
            reason = "the recording has nothing to compare; record a stream that gets further"
            self.find(Finding(self._run.header.graph, 0, reason, is_stale=True))

    def _is_called(self, actor: Actor) -> bool:
        return actor in self._asked or actor.name in self._run.matching.scripted

    def _show(self, firing: ReplayedFiring) -> None:
        if self.__watch_stream__ is not None:
            self.__watch_stream__(
                firing.node, firing.number, unshare(firing.inputs), unshare(firing.outputs)
            )

    def _unlike(self, expected: Any, actual: Any, reason: str) -> str | None:
        """The reason, or a better one, unless the tokens agree."""
        if self._standard.ignores_content:
            return None
        if (part := next(differences(expected, actual, self._standard.tolerance), None)) is None:
            return None
        lost = codec.find_opaque(part.expected)
        return reason if lost is None else f"a token cannot be compared: {lost.reason}"

    def _check_request(self, actor: Actor, claim: Claim, firing: ReplayedFiring) -> None:
        def find(reason: str, **more: Any) -> None:
            is_stale = bool(actor.outputs or claim.error)  # its response is to the old request
            self.find(Finding(actor.name, firing.number, reason, actor, firing, is_stale, **more))

        if actor not in self._asked:
            find(
                f"it is impure and the recording has no results for it; {LIVE_OR_ANEW}",
                is_extra=True,
            )
            return
        matching = self._run.matching
        then, now = matching.then.get(actor.name), matching.now.get(actor.name)
        for port, tokens in enumerate(taken_tokens(claim)):
            asked, key = self._asked[actor][port], str(port)
            was, has = (each and each.arguments.get(key) for each in (then, now))
            for token in tokens if was is None or (was and has is None) else ():
                if was is None and not asked:
                    find("it gets more input than was recorded", is_extra=True)
                    return
                expected = _Digested(was) if was else asked.popleft()
                if isinstance(expected, _Digested):
                    if has != codec.NO_DIGEST and (
                        why := self._unlike_digest(actor, expected, token)
                    ):
                        find(why)
                elif why := self._unlike(expected, token, "its input is not the recorded one"):
                    find(why, tokens=(expected, token))
        self.requests += begun(claim)

    def _unlike_digest(self, actor: Actor, expected: _Digested, token: Any) -> str | None:
        standard = self._standard
        if standard.ignores_content or expected.digest == standard.digest(token) != codec.NO_DIGEST:
            return None
        if expected.digest == codec.NO_DIGEST:
            return "its input was not stored; give its class a codec, and record anew"
        floats = floats_in(token)
        has_nan = any(np.isnan(each).any() for each in floats)  # whose bits are in an old digest
        if standard.may_round_otherwise and (has_nan or (floats and standard.tolerance)):
            self.unchecked[f"the input of {actor.name}"] = None
            return None
        if floats and standard.tolerance:
            return "its input differs, by an amount that a digest cannot tell; record anew"
        return "its input is not the recorded one"

    def _note_makers(self, actor: Actor, claim: Claim, touched: list[ReplayedFiring]) -> None:
        for channels, tokens in zip(actor.outputs, claim.outputs, strict=False):
            for channel in channels:
                if (makers := self._makers.get(channel)) is not None:
                    each = touched if begun(claim) > 1 else itertools.cycle(touched[:1] or [None])
                    makers += itertools.islice(each, len(tokens))

    def _take(self, name: str, count: int | None) -> list[tuple[Any, ReplayedFiring | None]]:
        """An output's next tokens, each with the firing that gave it."""
        if (outlet := self._network.outlets.get(name)) is None:
            return []
        makers, queued = self._makers[outlet.channel], len(outlet.channel.tokens)
        makers[:] = [None] * (queued - len(makers)) + makers[max(0, len(makers) - queued) :]
        tokens = self._network.deliver(outlet, queued if count is None else count)
        if self._keep:
            self.outputs[name] += tokens
        return list(zip(tokens, makers, strict=False))

    def _find_output(
        self,
        name: str,
        reason: str,
        tokens: tuple[Any, Any] | None,
        maker: ReplayedFiring | None = None,
        *,
        extra: bool = False,
    ) -> None:
        outlet, index = self._network.outlets.get(name), self._indices.get(name, 0)
        node = f"output:{name}" if outlet is None else outlet.channel.spec.value.node.path
        producer = outlet and outlet.channel.producer
        actor = producer if isinstance(producer, Actor) else None
        number = index if maker is None else maker.number
        self.find(Finding(node, number, reason, actor, maker, False, extra, name, index, tokens))

    def _fails(self, actor: Actor, failure: _NodeFailure, firings: list[ReplayedFiring]) -> None:
        reason = "it fails, and did not when it was recorded"
        firing = firings[-1] if firings else None
        finding = Finding(failure.node, failure.firing, reason, actor, firing, is_stale=True)
        self._failures.append((failure, finding))

    def _match_failures(self, was_deadlocked: bool) -> list[_NodeFailure]:
        """Find the new failures, and return the recorded ones that have not happened."""
        gone, graph = list(self._recorded_failures), self._run.header.graph
        for failure, finding in self._failures:
            places = [f for f in gone if f[:2] == failure[:2] or self._actor_of(f.node) is None]
            if places:
                gone.remove(old := min(places, key=lambda f: not self._is_same_error(f, failure)))
                if self._is_same_error(old, failure):
                    continue
                assert old.error is not None
                finding.reason = f"it fails, but not with {old.error[1]}: {old.error[2]}"
            self.find(finding)
        if isinstance(self._network.failure, DeadlockError) and not was_deadlocked:
            self.find(Finding(graph, 0, "it is in a deadlock", is_stale=True))
        elif was_deadlocked and not isinstance(self._network.failure, DeadlockError):
            gone.append(_NodeFailure(graph, 0, None))
        return gone

    def _is_same_error(self, old: _NodeFailure, new: _NodeFailure) -> bool:
        """Only a Python node's message counts, since the back ends word theirs differently."""
        if old.error is None or new.error is None:
            return True
        node = self._nodes.get(new.node)
        is_worded = node and definition_of(node) and not self._standard.ignores_content
        names, messages = zip(old.error[1:3], new.error[1:3], strict=True)
        if len({name.rpartition(".")[2] for name in names}) > 1:
            return False
        return not is_worded or len({_ADDRESS.sub("", message) for message in messages}) == 1

    def _actor_of(self, path: str) -> Actor | None:
        return next((actor for actor in self._network.actors if path in actor.spec.nodes), None)

    def _find_missing(self, gone: list[_NodeFailure]) -> None:
        for actor, ports in self._asked.items():
            is_spared = any(f.node == actor.name and f.firing <= actor.firings for f in gone)
            if any(ports) and not is_spared:
                reason, is_stale = "it gets less input than was recorded", bool(actor.outputs)
                self.find(Finding(actor.name, actor.firings, reason, actor, is_stale=is_stale))
        for name, awaited in self._awaited.items():
            if name not in self.outputs:
                self._find_output(name, "the program has no such output", None)
            elif awaited:
                self._find_output(name, "its output differs", (awaited[0][0], NOTHING))
        for name in sorted(self.outputs.keys() - self._awaited.keys()):
            self._find_output(name, "the recording has no such output", None)

    def _match_trips(self) -> None:
        missing, made = self._trips
        for trip in made if self._run.header.signatures is not None else ():
            assert trip.actor is not None
            if (key := (self._interrupters[trip.actor], trip.number)) in missing:
                missing.remove(key)
            else:
                self.findings.append(trip)
        for target, number in missing[:1]:
            actor = next((a for a, named in self._interrupters.items() if named == target), None)
            reason = f"{target!r} was interrupted here when it was recorded, and is not now"
            self.find(Finding(target if actor is None else actor.name, number, reason, actor))

    def _find_unseen_effects(self) -> None:
        """A pure Python node whose output nobody reads is there for an effect after all."""
        for actor in self._network.actors:
            node = self._nodes.get(actor.name)
            if node and definition_of(node) and not (actor.outgoing or self._is_called(actor)):
                for cause in self.inner:
                    if cause.actor is not None and actor in below(cause.actor):
                        self.find(cause)

    def _judge_mend(self, gone: list[_NodeFailure]) -> None:
        """Past the failure nothing was recorded, so whatever lies below it may do more."""
        actors = [self._actor_of(failure.node) for failure in gone]
        past = {each for actor in actors if actor for each in below(actor)}
        excused = set(self._network.actors) if None in actors else past
        self.findings = [f for f in self.findings if not (f.is_extra and f.actor in excused)]
        self.inner[:] = [f for f in self.inner if not (f.is_extra and f.actor in excused)]
        self.findings = self.findings or [f for f in self.inner if f.actor in past]
        if not self.findings:
            self.mended, (node, number, _) = self._network.failure is None, gone[0]
            reason = "it failed when it was recorded, and does not now"
            self.inner.clear()
            self.findings.append(
                Finding(node, number, reason, firing=self._got_past.get(gone[0][:2]))
            )
