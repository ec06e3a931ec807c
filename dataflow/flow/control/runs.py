"""One firing of a branch or a loop, however its bodies are evaluated.

A firing is a generator that yields between iterations, so that its actor can pause it there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from dataflow.flow.regroup import stacked
from dataflow.graph.evaluator import Pausing
from dataflow.graph.graph import Graph
from dataflow.graph.tokens import conform
from dataflow.graph.types import TokenType


def finish(firing: Pausing) -> list[Any]:
    """Its results, with no pause."""
    try:
        while True:
            next(firing)
    except StopIteration as stop:
        results: list[Any] = stop.value
        return results


class BodyRunner(Protocol):
    """Evaluates one body. Between `enter` and `leave` it may keep carried values to itself."""

    def enter(self, carried: Sequence[Any]) -> None: ...

    def run(self, tokens: Sequence[Any]) -> Pausing: ...

    def leave(self, carried: list[Any]) -> list[Any]: ...


class Run:
    def __init__(self, attributes: Mapping[str, Any], runners: Sequence[BodyRunner]) -> None:
        self._attributes, self._runners = attributes, runners
        self._bodies: Sequence[Graph] = attributes["bodies"]

    def fire(self, tokens: Sequence[Any]) -> Pausing:
        raise NotImplementedError


class _Checks:
    """Checks the results of a body whose types do not vouch for them, such as a Python node's."""

    def __init__(self, body: Graph, expected: Sequence[TokenType], noun: str) -> None:
        pairs = enumerate(zip(expected, body.outputs.values(), strict=False))
        self._doubted = [
            (place, f"{noun} {place}", type_)
            for place, (type_, value) in pairs
            if not type_.admits(value.type)
        ]

    def __call__(self, results: list[Any]) -> list[Any]:
        for place, where, type_ in self._doubted:
            results[place] = conform(where, type_, results[place])
        return results


def truth(token: Any) -> bool:
    if type(token) is bool:
        return token
    return bool(_only_element(token, "b", "one bool as the condition"))


def _only_element(token: Any, kinds: str, expected: str) -> Any:
    array = np.asarray(token)
    if array.size != 1 or array.dtype.kind not in kinds:
        raise TypeError(f"expected {expected}, got {array.dtype} of shape {array.shape}")
    return array.item()


class CaseRun(Run):
    def __init__(self, attributes: Mapping[str, Any], runners: Sequence[BodyRunner]) -> None:
        super().__init__(attributes, runners)
        self._checks = [_Checks(body, attributes["types"], "result") for body in self._bodies]

    @staticmethod
    def choose(selector: Any, branches: int) -> int:
        index: int = _only_element(selector, "iu", "one integer as the index")
        if not 0 <= index < branches:
            raise IndexError(
                f"index {index} is out of range: expected 0 to {branches - 1}; "
                "clip it with ops.clip, or add a branch"
            )
        return index

    def fire(self, tokens: Sequence[Any]) -> Pausing:
        chosen = self.choose(tokens[0], len(self._runners))
        return self._checks[chosen]((yield from self._runners[chosen].run(tokens[1:])))


class CondRun(CaseRun):
    @staticmethod
    def choose(selector: Any, branches: int) -> int:
        return 0 if truth(selector) else 1


class _LoopRun(Run):
    def __init__(self, attributes: Mapping[str, Any], runners: Sequence[BodyRunner]) -> None:
        super().__init__(attributes, runners)
        self._carried: int = attributes["carried"]
        types = [value.type for value in self._bodies[-1].inputs.values()]
        self._check = _Checks(self._bodies[-1], types[: self._carried], "carried value")


class WhileRun(_LoopRun):
    def fire(self, tokens: Sequence[Any]) -> Pausing:
        (condition, body), limit = self._runners, self._attributes["max_iterations"]
        carried, captured = list(tokens[: self._carried]), list(tokens[self._carried :])
        body.enter(carried)
        iterations = 0
        while truth((yield from condition.run(carried + captured))[0]):
            if iterations == limit:
                raise past_limit(limit)
            carried = self._check((yield from body.run(carried + captured)))
            iterations += 1
            yield
        return body.leave(carried)


def past_limit(limit: int) -> RuntimeError:
    return RuntimeError(
        f"the loop's condition still holds after {limit:,} iterations, its limit; "
        "raise max_iterations= if it needs more"
    )


class ScanRun(_LoopRun):
    def fire(self, tokens: Sequence[Any]) -> Pausing:
        (body,), count = self._runners, self._carried
        end = count + self._attributes["scanned"]
        carried, sequences, captured = list(tokens[:count]), tokens[count:end], tokens[end:]
        direction = -1 if self._attributes["reverse"] else 1
        rows = []
        body.enter(carried)
        for step in range(scan_length(sequences, self._attributes["length"]))[::direction]:
            slices = [sequence[step, ...] for sequence in sequences]
            results = self._check((yield from body.run([*carried, *slices, *captured])))
            carried = results[:count]
            rows.append(results[count:])
            yield
        return body.leave(carried) + stacked_ys(self._bodies[0], count, rows[::direction])


def scan_length(sequences: Sequence[Any], stated: int | None) -> int:
    lengths = {*map(len, sequences), *([] if stated is None else [stated])}
    if len(lengths) != 1:
        raise ValueError(f"expected sequences of one length, got lengths {sorted(lengths)}")
    return lengths.pop()


def stacked_ys(body: Graph, carried: int, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """A scan's results after the carried ones, from the ys of each step."""
    return [
        stacked([row[place] for row in rows]) if rows else _empty(value.type)
        for place, value in enumerate(list(body.outputs.values())[carried:])
    ]


def _empty(row: TokenType) -> Any:
    if not row.is_array:
        return ()
    empty = np.empty((0, *(() if row.shape is None else row.sizes)), row.dtype)
    empty.setflags(write=False)
    return empty
