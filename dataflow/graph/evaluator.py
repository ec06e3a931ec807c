"""The one evaluator of subgraphs: a straight line of calls over numbered slots.

Its users differ only in what they call for each step: a node's NumPy kernel, a region of machine
code, or either of these under a tape. For small arrays, finding a node's operands would cost more
than its arithmetic, so that is settled once, and a step is one read of slots, a call and a store.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from dataflow.graph.bodies import fixed_tokens, working_nodes
from dataflow.graph.graph import Graph
from dataflow.graph.node import Node

Pausing: TypeAlias = Generator[None, None, list[Any]]
"""Work that yields wherever it may be paused, and returns its results."""


class Convention(enum.Enum):
    """How a step is called."""

    LISTS = enum.auto()
    """From a sequence of operands to a sequence of results."""
    KERNEL = enum.auto()
    """As an operator's `kernel` is: with each operand apart, and a lone result in no tuple."""
    PAUSING = enum.auto()
    """From a sequence of operands to a `Pausing`."""


class EvaluatorStep(NamedTuple):
    node: Node
    """The one to blame."""
    call: Callable[..., Any]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    convention: Convention = Convention.LISTS


def node_step(node: Node) -> EvaluatorStep:
    """An array node, evaluated as it is in a stream."""
    call = functools.partial(node.operator.evaluate, attributes=node.attributes)
    return EvaluatorStep(node, call, node.inputs, node.outputs)


def kernel_step(node: Node, stand_in: Callable[..., Any] | None = None) -> EvaluatorStep:
    """Its bare kernel, which is much quicker. The caller sets NumPy's modes and seals results."""
    kernel = stand_in or node.operator.kernel
    assert kernel is not None
    call = functools.partial(kernel, **node.attributes) if node.attributes else kernel
    return EvaluatorStep(node, call, node.inputs, node.outputs, Convention.KERNEL)


_Read: TypeAlias = Callable[[list[Any]], Sequence[Any]]
_Instruction: TypeAlias = tuple[Callable[..., Any], _Read, Any, bool, Node]


class Evaluator:
    """From a token for each of `inputs` to one for each of `outputs`. The steps are sorted."""

    def __init__(
        self,
        inputs: Sequence[Hashable],
        steps: Iterable[EvaluatorStep],
        fixed: Mapping[Any, Any],
        outputs: Iterable[Hashable],
    ) -> None:
        slots = {key: number for number, key in enumerate([*inputs, *fixed])}
        self._rest = list(fixed.values())
        self._stages: list[tuple[list[_Instruction], _Instruction]] = []
        """Each step that may pause, after the plain ones that come before it."""
        self._last: list[_Instruction] = []
        for node, call, operands, results, convention in steps:
            read, first = _reader([slots[key] for key in operands]), len(inputs) + len(self._rest)
            slots.update((key, number) for number, key in enumerate(results, first))
            self._rest += [None] * len(results)
            is_kernel = convention is Convention.KERNEL
            store = first if is_kernel and len(results) == 1 else slice(first, first + len(results))
            if convention is Convention.PAUSING:
                self._stages.append((self._last, (call, read, store, False, node)))
                self._last = []
            else:
                self._last.append((call, read, store, is_kernel, node))
        self._results = _reader([slots[key] for key in outputs])

    def __call__(self, tokens: Sequence[Any]) -> Sequence[Any]:
        assert not self._stages
        self._execute(self._last, slots := [*tokens, *self._rest])
        return self._results(slots)

    def run(self, tokens: Sequence[Any]) -> Pausing:
        """The same, where steps may pause."""
        slots = [*tokens, *self._rest]
        for plain, (call, read, store, _, node) in self._stages:
            self._execute(plain, slots)
            try:
                slots[store] = yield from call(read(slots))
            except Exception as error:
                self._blame(node, error)
                raise
        self._execute(self._last, slots)
        return list(self._results(slots))

    def _execute(self, instructions: list[_Instruction], slots: list[Any]) -> None:
        for call, read, store, is_kernel, node in instructions:
            try:
                slots[store] = call(*read(slots)) if is_kernel else call(read(slots))
            except Exception as error:
                self._blame(node, error)
                raise

    def _blame(self, node: Node, error: Exception) -> None:
        """Hears of a step's error, and may raise another in its place."""


class BodyEvaluator(Evaluator):
    """Of a body of array nodes, on NumPy."""

    def __init__(self, body: Graph) -> None:
        inputs, steps = list(body.inputs.values()), map(node_step, working_nodes(body))
        super().__init__(inputs, steps, fixed_tokens(body), body.outputs.values())

    def enter(self, carried: Sequence[Any]) -> None:
        """It keeps no carried value to itself."""

    def leave(self, carried: list[Any]) -> list[Any]:
        return carried


def _reader(numbers: Sequence[int]) -> _Read:
    """With one number, `itemgetter` would give a bare item."""
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))
