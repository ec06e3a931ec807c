"""A behavior in place of a node that must not be called. It makes the node's recorded commits."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim, Traits
from dataflow.actors.channel import Channel
from dataflow.recording.errors import recorded_error
from dataflow.recording.events import RecordedEvent


class Script(Behavior):
    ignores_room = True
    in_flight = 1
    """It ends when the recording says so, and never by the rules for closed inputs."""

    def __init__(self, real: Behavior, inputs: int) -> None:
        like = real.traits
        self.traits = Traits(merging=like.merging, stepwise=like.stepwise, regular=like.regular)
        self.needs = (0,) * inputs
        self.events: deque[RecordedEvent] = deque()
        self.culprit: str | None = None
        """The node that its recorded error came from, if that is in one of its bodies."""

    def attach(self, actor: Actor) -> None:
        self.actor = actor

    def ready(self, inputs: Sequence[Channel]) -> int:
        self.needs = (0,) * len(inputs)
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
        return int(not self.lacking(inputs))

    def execute(self, claim: Claim) -> None:
        actor, event = self.actor, self.events.popleft()
        match event.kind, event.fields[1:]:
            case "result", [needs, [taken, fired, advances], counts, error]:
                claim.fired, claim.advances = fired, advances
                claim.needs, claim.taken, tokens = needs, taken, iter(event.tokens)
                claim.outputs = [list(itertools.islice(tokens, count)) for count in counts]
                claim.outputs = claim.outputs[: len(actor.outputs)]
                claim.error = None if error is None else recorded_error(*error)
                claim.culprit = self.culprit
            case "flush", _:
                for observer in actor.network.observers:
                    observer.on_flush(actor)
                actor.flushed = True
            case "finish", [broken, _]:
                actor.finish(broken=broken)
