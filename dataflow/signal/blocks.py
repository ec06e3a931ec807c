"""The actors on either side of a region: from chunks to tokens of a fixed shape, and back.

    chunks -> windows ---> arithmetic, fused ---> cut_blocks -> chunks
                   `------ count of samples -------^

They only copy samples. The count goes around the arithmetic, so that the padding of the last
window can be cut from its result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np

from dataflow.actors.behavior import Claim, Expanding, Mapping, Traits
from dataflow.actors.wiring import Environment
from dataflow.graph.gradient import Movement
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.sample_rates import RULES, SignalRate
from dataflow.graph.types import Array, TokenType
from dataflow.signal.chunks import CUTS, Stateful, chunk_of, framed_signal, frozen, silence
from dataflow.signal.cutting import cut_windows, last_windows


def _window_types(x: TokenType, *, size: int, **_: Any) -> tuple[TokenType, TokenType]:
    return TokenType((size, *chunk_of(x).dims[1:]), x.dtype), TokenType((), np.dtype(np.int64))


class _Windows(Stateful, Expanding):
    """`held` ends with the newest sample, and the next window starts at `start` within it.

    Samples before `start` are held only to be mirrored at the end.
    """

    traits = CUTS

    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(node, environment)
        self._size, self._hop, self._lead, self._extra, self._reflect = (
            node.attributes[key] for key in ("size", "hop", "lead", "extra", "reflect")
        )
        self._whole_hop = _count(self._hop)
        held = silence(node.outputs[0].type, 0 if self._reflect else self._lead)
        self.state = {"held": held, "start": 0, "seen": 0, "given": 0}

    def execute(self, claim: Claim) -> None:
        try:
            super().execute(claim)
        finally:
            claim.outputs = list(zip(*claim.outputs[0], strict=True))

    def expand(self, token: Array) -> Iterable[tuple[Array, Array]]:
        state = self.state
        state["seen"] += len(token)
        if self._reflect:
            return zip(self._cut_mirrored(token), repeat(self._whole_hop))
        held = state["held"]
        made, state["held"] = cut_windows(held, token, self._size, self._hop)
        state["given"] += len(held) + len(token) - len(state["held"])
        rows = zip(made, repeat(self._whole_hop))
        return list(rows) if type(made) is list else rows

    def _cut_mirrored(self, token: Array) -> Iterable[Array]:
        state, lead = self.state, self._lead
        held, pending = state["held"], state["held"][state["start"] :]
        if state["seen"] - len(token) <= lead:  # the start is not yet mirrored
            token = np.concatenate((held, token))
            if state["seen"] <= lead:
                state["held"] = token
                return ()
            token = frozen(_reflected(token, lead, 0))
            held = pending = held[:0]
        made, rest = cut_windows(pending, token, self._size, self._hop)
        state["given"] += len(pending) + len(token) - len(rest)
        if len(rest) <= lead:
            state["held"] = np.concatenate((held, token[-lead - 1 :]))[-lead - 1 :]
        else:
            state["held"] = rest
        state["start"] = len(state["held"]) - len(rest)
        return made

    def flush(self) -> None:
        held, seen, first = self.state["held"], self.state["seen"], self.state["start"]
        if not seen:
            return
        if self._reflect:
            held = _reflected(held, self._lead if seen <= self._lead else 0, self._lead)
        owed = seen + self._extra - self.state["given"]
        counts = (_count(min(self._hop, left)) for left in range(owed, 0, -self._hop))
        made = last_windows(held[first:], self._size, self._hop, owed)
        self.give_at_end(list(zip(made, counts, strict=True)))


def _count(samples: int) -> Array:
    return frozen(np.array(samples, np.int64))


def _reflected(samples: Array, before: int, after: int) -> Array:
    return np.pad(samples, [(before, after), *[(0, 0)] * (samples.ndim - 1)], "reflect")


WINDOWS = register(
    Operator(
        "windows",
        ("x",),
        _window_types,
        outputs=("window", "count"),
        behavior=_Windows,
        gradient=Movement.COPIES,
        rates=lambda node: Rates((1,), (None, None)),
    )
)


def windows(
    x: Value, size: int, hop: int, *, lead: int = 0, extra: int = 0, reflect: bool = False
) -> tuple[Value, Value]:
    """Windows of `lead` zeros and then the stream, until their hops cover `extra` more samples.

    The second value counts the samples that each hop covers. `reflect` mirrors `lead` samples at
    both ends of the stream in place of zeros.
    """
    attributes = {"size": size, "hop": hop, "lead": lead, "extra": extra, "reflect": reflect}
    window, count = WINDOWS.apply([x], attributes).outputs
    return window, count


class _BlockCutter(Mapping):
    traits = Traits(regular=True, only_copies=True)

    def __init__(self, node: Node, environment: Environment) -> None:
        hop = node.attributes["hop"]

        def cut(block: Array, count: Array) -> Array:
            return block if int(count) == hop else block[: -(-len(block) * int(count) // hop)]

        super().__init__(cut, 2, 1)


CUT_BLOCKS = register(
    Operator(
        "cut_blocks",
        ("block", "count"),
        lambda x, count, hop: chunk_of(x),
        behavior=_BlockCutter,
        gradient=Movement.COPIES,
    )
)


class _Hops(Stateful, Expanding):
    """Gives the first `hop` samples of each frame, and at the end the rest of the last frame."""

    traits = CUTS

    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(node, environment)
        self._hop: int = node.attributes["hop"]
        self._tail: int = node.attributes["tail"]
        self.state = {"rest": silence(node.outputs[0].type, 0), "skip": node.attributes["skip"]}

    def expand(self, token: Array) -> Iterator[Array]:
        self.state["rest"] = token[self._hop : self._hop + self._tail]
        return iter(self._after_skip(token[: self._hop]))

    def flush(self) -> None:
        self.give_at_end(self._after_skip(self.state["rest"]))

    def _after_skip(self, samples: Array) -> tuple[Array, ...]:
        if skip := self.state["skip"]:
            self.state["skip"], samples = max(0, skip - len(samples)), samples[skip:]
        return (samples,) if len(samples) else ()


HOPS = register(
    Operator(
        "hops",
        ("x",),
        lambda x, **_: chunk_of(x),
        behavior=_Hops,
        gradient=Movement.COPIES,
        rates=lambda node: Rates((1,), (None,)),
    )
)


def _cut_signal(node: Node, signal: SignalRate) -> SignalRate | None:
    """A block lasts as long as its hop."""
    return signal.at(signal.rate * node.inputs[0].type.sizes[0] / node.attributes["hop"])


def _hops_signal(node: Node, signal: SignalRate) -> SignalRate | None:
    """Frames of the size that was cut keep their rate: another hop stretches them in time."""
    if node.inputs[0].shape[0] == signal.size:
        return signal.at(signal.rate)
    return signal.at(signal.hop and signal.rate * node.attributes["hop"] / signal.hop)


RULES.update({WINDOWS: framed_signal, CUT_BLOCKS: _cut_signal, HOPS: _hops_signal})
