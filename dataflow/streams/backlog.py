"""Restore tokens that wait between two nodes which this program has fused.

A region runs all its nodes once for each firing, and has no place for a token between two of them.
But a snapshot comes from any compiler. In `add(-x, y)`, with x three tokens ahead of y, it may hold
three results of the negation, and no longer the x that they came from.

Every node of a region takes one token from each port and gives one, so the lengths of the queues
tell how many firings each is ahead of the hindmost: its *lead*. Here that is 3 for the negation,
and 0 for the sum. A `Backlog` stands in for the region, and at each firing runs, on NumPy, only the
nodes whose lead has run out. The others wait, and their inputs gather on the channels. After three
firings all are level and the queues are empty, and the machine code takes over for good.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.channel import Channel
from dataflow.compiler.plan import Unit
from dataflow.flow.memory import MEMORIZE, PREVIOUS
from dataflow.graph.node import Node, Value
from dataflow.graph.tokens import conform
from dataflow.reach import reachable

_Source: TypeAlias = Node | Value
"""A node of the region, or a value that enters it."""


def ports_of(unit: Unit) -> dict[str, tuple[Node, Value]]:
    """Each port of its nodes at which tokens can wait, with its node and what it reads."""
    return {
        f"{node.path}[{number}]": (node, value)
        for node in unit.nodes
        for number, value in enumerate(node.inputs)
        if not value.node.is_static
    }


class Backlog(Behavior):
    def __init__(
        self,
        actor: Actor,
        unit: Unit,
        queues: Mapping[str, list[Any]],
        states: Mapping[str, Any],
        finished: Collection[str],
    ) -> None:
        """`queues` has, for the ports that read a channel, what precedes the channel's tokens."""
        self._actor, self._unit = actor, unit
        self._region = actor.behavior
        self._token = actor.network.environment.token
        self._ended = {node for node in unit.nodes if node.path in finished}
        self.finished = {node.path for node in self._ended}
        """Nodes that had met the end of their input. The region ends when it needs one."""
        self._memories = {node.path: node for node in unit.nodes if node.operator is MEMORIZE}
        self._states = self._region.export_state()
        for path, node in self._memories.items():
            stored, where = states.get(path, {}), f"Memorize {path!r}"
            self._states[path] = {
                key: [conform(where, node.attributes["type"], token) for token in tokens]
                for key in ("held", "owed")
                for tokens in [stored.get(key) or self._states[path].get(key, [])]
            }
        self._needed = self._find_needed()
        self._ports = {port: x for port, x in ports_of(unit).items() if x[0] in self._needed}
        self.queues: dict[str, deque[Any]] = {}
        self._readers: dict[Value, list[deque[Any]]] = {}
        for port, (_, value) in self._ports.items():
            is_held = self._delay(value) and value.node.path not in self.finished
            usual = self._states[value.node.path]["held"] if is_held else ()
            self.queues[port] = deque(queues.get(port, usual))
            self._readers.setdefault(value, []).append(self.queues[port])
        self._leads = self._find_leads()

    def begin(self) -> None:
        """Take the region's place. Its actor must not have been woken yet."""
        self._actor.adopt(self)
        for value, channel in zip(self._unit.inputs, self._actor.inputs, strict=True):
            if value not in self._readers:
                channel.abandon()
        self._prepare()

    def execute(self, claim: Claim) -> None:
        given: dict[Value, Any] = {}
        for value, tokens in zip(self._unit.inputs, claim.tokens, strict=True):
            if tokens:
                self._give(value, tokens[0])
        for node in filter(self._is_due, self._unit.nodes):
            claim.culprit = node.path
            for value, token in zip(node.outputs, self._fire(node), strict=True):
                given[value] = token
                self._give(value, token)
        claim.outputs = [[given[value]] if value in given else [] for value in self._unit.outputs]
        claim.taken, claim.fired, claim.culprit = 1, 1, None
        self._leads = {source: max(0, lead - 1) for source, lead in self._leads.items()}
        self._prepare()

    def ready(self, inputs: Sequence[Channel]) -> int:
        return 0 if self.done else min(1, super().ready(inputs))

    def export_state(self) -> dict[str, Any]:
        return {
            path: {key: list(tokens) for key, tokens in state.items() if tokens}
            for path, state in self._states.items()
        }

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        """As for a lone Memorize, a token that has been read is replaced when it comes round."""
        for path, state in fresh().export_state().items():
            if path in paths:
                held, queues = state["held"], self._previous(self._memories[path])
                unread = min([len(held), *map(len, queues)])
                self._states[path] = {"held": held, "owed": held[unread:]}
                for queue in queues:
                    for place in range(unread):
                        queue[place - unread] = held[place]

    def refill(self) -> None:
        """The channels have been emptied, and these queues go the same way."""
        if not self.finished:
            self._hand_over()

    def _fire(self, node: Node) -> Any:
        tokens = [
            self._token(value)
            if value.node.is_static
            else self.queues[f"{node.path}[{number}]"].popleft()
            for number, value in enumerate(node.inputs)
        ]
        if node.operator is not MEMORIZE:
            return node.operator.evaluate(tokens, node.attributes)
        state, fed = self._states[node.path], tokens[-1]
        previous = state["owed"].pop(0) if state["owed"] else fed
        state["held"] = [*state["held"][1:], previous]
        return fed, previous

    def _give(self, value: Value, token: Any) -> None:
        for queue in self._readers.get(value, ()):
            queue.append(token)

    def _prepare(self) -> None:
        """Say what the next firing needs, unless that is the region's to make."""
        self.unused = max(self._leads.values(), default=0)
        if not (self.unused or self.finished or any(x["owed"] for x in self._states.values())):
            self._hand_over()
        else:
            self.needs = [int(self._leads.get(value) == 0) for value in self._unit.inputs]
            self.done = any(
                self._is_due(node) and value.node in self._ended and not self.queues[port]
                for port, (node, value) in self._ports.items()
            )
        self._actor.wake()  # the next firing may need no token from outside

    def _hand_over(self) -> None:
        self._region.load_state({path: {"held": x["held"]} for path, x in self._states.items()})
        self._actor.adopt(self._region)

    def _is_due(self, node: Node) -> bool:
        return node in self._needed and not self._leads.get(node)

    def _delay(self, value: Value) -> int:
        is_inside = value.is_delayed and value.node.path in self._memories
        return int(value.node.attributes["delay"]) if is_inside else 0

    def _previous(self, memory: Node) -> list[deque[Any]]:
        return self._readers.get(memory.outputs[PREVIOUS], [])

    def _find_needed(self) -> set[Node]:
        """A node that feeds only ended ones must not hold up the others for want of a token."""
        left = set(self._unit.nodes) - self._ended
        ends = (value.node for value in self._unit.outputs)
        return left.intersection(
            reachable(ends, lambda node: [v.node for v in node.inputs] if node in left else ())
        )

    def _find_leads(self) -> dict[_Source, int]:
        """A writer is ahead of its reader by the tokens between them, less any initial ones."""
        inside = set(self._unit.nodes)
        steps: dict[_Source, list[tuple[_Source, int, str]]] = {}
        for port, (reader, value) in self._ports.items():
            writer = value.node if value.node in inside else value
            gap = len(self.queues[port]) - self._delay(value)
            steps.setdefault(reader, []).append((writer, gap, port))
            steps.setdefault(writer, []).append((reader, -gap, port))
        leads: dict[_Source, int] = {}
        for first in steps:
            if first in leads:
                continue
            found, frontier = {first: 0}, [first]
            for source in frontier:
                for other, gap, port in steps[source]:
                    if other not in found:
                        found[other] = found[source] + gap
                        frontier.append(other)
                    elif found[other] != found[source] + gap:
                        raise ValueError(f"the tokens at {port!r} are out of step with the others")
            least = min(found.values())
            leads |= {source: count - least for source, count in found.items()}
        return leads
