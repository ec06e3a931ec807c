"""The differences that a replay finds, and the one account that is given of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import attrs

from dataflow.actors.actor import Actor
from dataflow.reach import reachable
from dataflow.replaying.firings import ReplayedFiring
from dataflow.replaying.report import Divergence
from dataflow.replaying.tokens import largest_difference
from dataflow.streams.codec import brief

_ORDER = itertools.count()


@attrs.define(eq=False)
class Finding:
    node: str
    number: int
    """Of the node's firing."""
    reason: str
    actor: Actor | None = None
    firing: ReplayedFiring | None = None
    is_stale: bool = False
    """The recording cannot be rewritten to fit."""
    is_extra: bool = False
    """The replay does more than was recorded, which is as it should be past a mended failure."""
    output: str | None = None
    index: int | None = None
    tokens: tuple[Any, Any] | None = None
    """As expected, and as they are."""
    order: int = attrs.field(factory=_ORDER.__next__)

    def __str__(self) -> str:
        return f"node {self.node!r} differs at firing {self.number}: {self.reason}"


def below(actor: Actor) -> set[Actor]:
    """It, and the actors that its tokens may reach."""

    def consumers(each: Actor) -> list[Actor]:
        return [c.consumer for c in each.outgoing if isinstance(c.consumer, Actor)]

    return set(reachable([actor], consumers))


def divergence(effects: list[Finding], inner: Iterable[Finding]) -> Divergence | None:
    """Trace the first of the `effects` back to the first `inner` difference that leads to it."""
    if not effects:
        return None
    in_order = sorted(effects, key=lambda each: each.order)
    at_node = next((each for each in in_order if each.output is None), None)
    at_output = next((each for each in in_order if each.output is not None), None)
    shown = [each for each in (at_node, at_output) if each is not None]
    affected = {each.actor for each in shown}
    causes = [each for each in inner if each.actor and not affected.isdisjoint(below(each.actor))]
    cause = min([*causes, *filter(None, [at_node])], key=lambda each: each.order, default=shown[0])
    lines = [line for each in shown for line in _effect(each, is_cause=each is cause)]
    tokens = next((each.tokens for each in reversed(shown) if each.tokens), None)
    return Divergence(
        cause.node,
        cause.number,
        cause.reason,
        inputs=None if cause.firing is None else cause.firing.inputs,
        outputs=None if cause.firing is None else cause.firing.outputs,
        effects=tuple(lines),
        output=None if at_output is None else at_output.output,
        index=None if at_output is None else at_output.index,
        expected=tokens and tokens[0],
        actual=tokens and tokens[1],
        difference=tokens and largest_difference(*tokens),
    )


def _effect(finding: Finding, *, is_cause: bool) -> list[str]:
    lines = [] if is_cause else [f"so {finding}"]
    if finding.output is not None:
        gap = finding.tokens and largest_difference(*finding.tokens)
        by = "" if gap is None else f", by up to {gap:.3g}"
        lines = [f"output {finding.output!r} first differs at token {finding.index}{by}"]
    if finding.tokens is not None:
        expected, actual = map(brief, finding.tokens)
        lines += f"  expected {expected}", f"  actual   {actual}"
    return lines
