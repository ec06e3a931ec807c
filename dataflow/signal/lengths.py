"""Pad and trim, which change how long a stream of samples is, and none of the samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dataflow.actors.behavior import Claim, Expanding
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment
from dataflow.graph.gradient import Movement
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.sample_rates import RULES
from dataflow.graph.types import Array, TokenType, declare_count
from dataflow.signal.chunks import Stateful, chunk_of, same_signal, silence

_DATA, _LIKE = 0, 1


class _Pad(Stateful, Expanding):
    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(node, environment)
        self._type = node.outputs[0].type
        self._after: int = node.attributes["after"]
        self.state = {"before": node.attributes["before"]}

    def expand(self, token: Array) -> Iterator[Array]:
        before, self.state["before"] = self.state["before"], 0
        return iter((silence(self._type, before), token) if before else (token,))

    def flush(self) -> None:
        if length := self.state["before"] + self._after:
            self.give_at_end([silence(self._type, length)])


class _Trim(Stateful):
    """It reads `like` only while it holds samples that the count so far does not allow.

    So which input it waits for depends on the tokens alone, and not on when they come.
    """

    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(node, environment)
        self._limited = len(node.inputs) > _LIKE
        nothing = silence(node.outputs[0].type, 0)
        self.state = {"held": nothing, "skip": node.attributes["skip"], "allowed": 0}

    def ready(self, inputs: Sequence[Channel]) -> int:
        port = self._awaited(inputs)
        self.needs = tuple(int(each == port) for each in range(len(inputs)))
        return min(1, len(inputs[port].tokens))

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        return [inputs[self._awaited(inputs)]]

    def _awaited(self, inputs: Sequence[Channel]) -> int:
        """Once one input has ended, the other is read to its end, so that nothing is left over."""
        if not self._limited:
            return _DATA
        port, other = (_LIKE, _DATA) if len(self.state["held"]) else (_DATA, _LIKE)
        return other if inputs[port].closed and not inputs[port].tokens else port

    def execute(self, claim: Claim) -> None:
        state = self.state
        if not self.needs[_DATA]:
            state["allowed"] += len(claim.tokens[_LIKE][0])
        elif not len(state["held"]):
            chunk, skip = claim.tokens[_DATA][0], state["skip"]
            state["held"], state["skip"] = chunk[skip:], max(0, skip - len(chunk))
        claim.taken = claim.fired = 1
        count = min(len(state["held"]), state["allowed"]) if self._limited else len(state["held"])
        if count:
            claim.outputs = ([state["held"][:count]],)
            state["held"], state["allowed"] = state["held"][count:], state["allowed"] - count


def _trimmed_type(x: TokenType, *like: TokenType, skip: int) -> TokenType:
    for each in like:
        chunk_of(each)
    return chunk_of(x)


def _trim_rates(node: Node) -> Rates:
    return Rates((None,) * len(node.inputs), (None,), merging=True)


PAD = register(
    Operator(
        "pad_samples",
        ("x",),
        lambda x, **_: chunk_of(x),
        behavior=_Pad,
        gradient=Movement.COPIES,
        rates=lambda node: Rates((1,), (None,)),
    )
)
TRIM = register(
    Operator(
        "trim_samples",
        ("x", "*like"),
        _trimmed_type,
        behavior=_Trim,
        gradient=Movement.COPIES,
        rates=_trim_rates,
    )
)
RULES.update({PAD: same_signal, TRIM: same_signal})


def pad(x: Any, *, before: int = 0, after: int = 0, name: str | None = None) -> Value:
    """Add zeros at the start and the end of the stream, for instance to flush a model's delay."""
    before = declare_count("pad: before=", before, least=0)
    return PAD(x, name=name, before=before, after=declare_count("pad: after=", after, least=0))


def trim(x: Any, *, skip: int = 0, like: Any = None, name: str | None = None) -> Value:
    """Drop the first `skip` samples, and then give no more samples than `like` has had."""
    operands = (x,) if like is None else (x, like)
    return TRIM(*operands, name=name, skip=declare_count("trim: skip=", skip, least=0))
