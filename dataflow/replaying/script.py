"""A stand-in for a node that replay must not call. It makes the commits that the node made."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.channel import Channel
from dataflow.recording.journal import digest
from dataflow.recording.reader import Event
from dataflow.streams import codec


class Script(Behavior):
    ignores_room = True
    in_flight = 1
    """It ends when the recording says so, and never by the rules for closed inputs."""

    def __init__(
        self, real: Behavior, inputs: int, differs: Callable[[Actor, str], None] | None
    ) -> None:
        """`differs` hears of an input that is not the recorded one."""
        self.merging, self.stepwise, self.regular = real.merging, real.stepwise, real.regular
        self.needs = self._none = (0,) * inputs
        self.events: deque[Event] = deque()
        self._differs = differs

    def attach(self, actor: Actor) -> None:
        self._actor = actor

    def ready(self, inputs: Sequence[Channel]) -> int:
        self.needs = self._none
        if not self.events:
            return 0
        event = self.events[0]
        if event.kind == "result":
            _, needs, (taken, _, _), _, _ = event.fields
            if len(needs) != len(inputs):
                return 0
            # One claim takes all that the recorded one did.
            self.needs = [need * taken for need in needs]
        elif event.kind == "flush" and inputs and not any(c.closed for c in inputs):
            return 0
        return int(not super().lacking(inputs))

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        return []

    def execute(self, claim: Claim) -> None:
        actor, event = self._actor, self.events.popleft()
        match event.kind, event.fields[1:]:
            case "result", [needs, [taken, fired, advances], counts, error]:
                self._check(claim, event.digests)
                claim.fired, claim.advances = fired, advances
                claim.needs, claim.taken, tokens = needs, taken, iter(event.tokens)
                claim.outputs = [list(itertools.islice(tokens, count)) for count in counts]
                claim.outputs = claim.outputs[: len(actor.outputs)]
                claim.error = None if error is None else recorded_error(*error)
            case "flush", _:
                for observer in actor.network.observers:
                    observer.on_flush(actor)
                actor.flushed = True
                if self._differs and actor.inputs and all(c.tokens for c in actor.inputs):
                    self._differs(actor, "it gets more input than was recorded")
            case "finish", [broken]:
                actor.finish(broken=broken)

    def _check(self, claim: Claim, digests: list[int]) -> None:
        actual = map(digest, itertools.chain.from_iterable(claim.tokens))
        if self._differs and not all(map(is_same, digests, actual)):
            self._differs(self._actor, "its input is not the recorded one")


def is_same(expected: int, actual: int) -> bool:
    return expected == actual or codec.NO_DIGEST in (expected, actual)


def recorded_error(module: str, name: str, message: str, notes: list[str]) -> Exception:
    """An error with the recorded name and text. It derives from the real class, if that is here."""
    members: dict[str, Any] = {"__str__": lambda _: message, "recorded_class": (module, name)}
    for base in (*codec.classes_named(Exception, module, name), Exception):
        try:
            kind: Any = type(name.rpartition(".")[2], (base,), members)
            error: Exception = kind.__new__(kind)
        except TypeError:
            continue
        error.args, error.__notes__ = (message,), [str(note) for note in notes]
        return error
    raise ValueError(f"{name!r} is not the name of an error")
