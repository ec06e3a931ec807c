"""Records of array nodes. The traced rule tells which tokens a record has to keep."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.autodiff.formulas import FormulaPart, GradientFormula, fitted
from dataflow.autodiff.moves import Mover
from dataflow.autodiff.records import (
    Barrier,
    Entries,
    History,
    Layout,
    Manner,
    Record,
    layout_of,
)
from dataflow.autodiff.zeros import evaluate_guarded
from dataflow.graph.evaluator import Evaluator, EvaluatorStep
from dataflow.graph.node import Node, Value

MOST_LAYOUTS = 256
"""How many combinations of shapes a node's rule stays traced for."""

NO_RULE = (
    "which has no gradient rule; give a Python node or a generic operator one with gradient=, "
    "or cut the path with ops.stop_gradient"
)
_NOT_REAL = "which works on complex numbers or other objects; gradients need real floats"


class ArrayRule:
    """Records the firings of one array node. `blamed` is the user's node that it works for."""

    def __init__(self, node: Node, blamed: Node) -> None:
        self.node, self.blamed = node, blamed
        self._is_fixed = all(value.type.is_fixed for value in (*node.inputs, *node.outputs))
        self._by_tracked: dict[int, _Traced | Barrier | None] = {}
        self._by_layouts = functools.lru_cache(MOST_LAYOUTS)(self._entries)

    def note(self, history: History, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        sources = list(map(history.find, inputs))
        tracked, bit = 0, 1
        for link in sources:
            if link is not None:
                tracked |= bit
            bit <<= 1
        if not tracked:
            return
        tokens = (*inputs, *outputs)
        if tracked in self._by_tracked:
            entries = self._by_tracked[tracked]
        else:
            entries = self._by_layouts(tracked, tuple(map(layout_of, tokens)))
            if self._is_fixed:
                self._by_tracked[tracked] = entries
        if isinstance(entries, _Traced):
            for port in entries.flat:
                sources[port] = None
            record = Record(entries, sources, [tokens[number] for number in entries.keeps])
            for port in entries.real:
                if not (entries.may_pass and outputs[port] is inputs[0]):
                    history.add(outputs[port], (record, port))
        elif entries is not None:
            history.block(entries, outputs, history.reach(inputs))

    def _entries(self, tracked: int, layouts: tuple[Layout, ...]) -> _Traced | Barrier | None:
        count = len(self.node.inputs)
        if all(dtype.kind in "biu" for _, dtype in layouts[count:]):
            return None
        if self.node.operator.gradient is None:
            return Barrier(self.blamed, NO_RULE)
        if any(dtype.kind not in "biuf" for _, dtype in layouts):
            return Barrier(self.blamed, _NOT_REAL)
        entries = _Traced(self, tracked, layouts)
        return entries if entries.has_effect else None


class _Traced(Entries):
    """The operands of its formulas are the inputs, the outputs, and the outputs' gradients."""

    def __init__(self, rule: ArrayRule, tracked: int, layouts: tuple[Layout, ...]) -> None:
        self.node, self._source, self._token_layouts = rule.blamed, rule.node, layouts
        self._count = len(rule.node.inputs)
        self.layouts = layouts[self._count :]
        self.real = [n for n, (_, dtype) in enumerate(self.layouts) if dtype.kind == "f"]
        self._formula = functools.cache(self._trace)
        self._way_back = functools.cache(self._prepare)
        whole = self._part(tracked, tuple(n in self.real for n in range(len(self.layouts))))
        self.keeps = [number for number in whole.reads if number < len(layouts)]
        self.flat = [n for n in range(self._count) if tracked >> n & 1 and n not in whole.results]
        self.has_effect = bool(whole.results)
        self.may_pass = layouts[0] in self.layouts
        """The kernel may return its first input itself, which then keeps its link."""

    def run(self, record: Record, gradients: list[Any], wanted: int, how: Manner) -> Any:
        way = self._way_back(wanted, tuple([each is not None for each in gradients]))
        return way(how, [*record.kept, *gradients])

    def _prepare(self, wanted: int, present: tuple[bool, ...]) -> Runnable:
        first = len(self._token_layouts)
        gradients = range(first, first + len(present))
        return Runnable(
            self._part(wanted, present), [*self.keeps, *gradients], gradients, self.node
        )

    def _part(self, wanted: int, present: tuple[bool, ...]) -> FormulaPart:
        formula = self._formula(present)
        results = enumerate(formula.results)
        return formula.part({n: g for n, g in results if g is not None and wanted >> n & 1})

    def _trace(self, present: tuple[bool, ...]) -> GradientFormula:
        node, count, width = self._source, self._count, len(present)

        def build(values: list[Any]) -> list[Value | None]:
            outputs, gradients = values[count : count + width], values[count + width :]
            return input_gradients(node, values[:count], outputs, gradients)

        given = [layout if has else None for layout, has in zip(self.layouts, present, strict=True)]
        return GradientFormula([*self._token_layouts, *given], build)


def input_gradients(
    node: Node, inputs: Sequence[Value], outputs: Sequence[Value], gradients: Sequence[Any]
) -> list[Value | None]:
    """Apply a node's rule to values. With several outputs, it gets tuples as `g` and `y`."""
    g, y = (gradients[0], outputs[0]) if len(outputs) == 1 else (gradients, outputs)
    results = node.operator.gradient(g, y, *inputs, **node.attributes)
    return [
        None if gradient is None or x.dtype.kind != "f" else fitted(gradient, x)
        for x, gradient in zip(inputs, results, strict=True)
    ]


class Runnable:
    """Runs a part on tokens for the operands in `order`, of which some are `gradients`."""

    def __init__(
        self, part: FormulaPart, order: Sequence[int], gradients: Sequence[int], blamed: Node
    ) -> None:
        self._part, self._blamed = part, blamed
        self._arguments = [part.reads.get(number) for number in order]
        self._gradients = {part.reads[number] for number in gradients if number in part.reads}

    def __call__(self, how: Manner, tokens: Sequence[Any]) -> Any:
        if how.outer or how.is_guarded:
            mover = Mover(self._blamed, how.outer)
            pairs = zip(self._arguments, tokens, strict=True)
            arrays = [None if v is None else mover.same(np.asarray(t), t) for v, t in pairs]
            results = self._watched([how, *arrays])
        else:
            results = self._bare(tokens)
        return list(zip(self._part.results, results))  # noqa: B905 - a keyword doubles its cost

    @functools.cached_property
    def _bare(self) -> Evaluator:
        return self._part.evaluator(self._arguments, self._part.bare_steps())

    @functools.cached_property
    def _watched(self) -> Evaluator:
        """Each step is also given the pass's manner."""
        steps, gradients = [], set(self._gradients)
        for node in self._part.nodes:
            place = next((n for n, value in enumerate(node.inputs) if value in gradients), None)
            gradients.update(() if place is None else node.outputs)
            call = functools.partial(self._evaluate, ArrayRule(node, self._blamed), place)
            steps.append(EvaluatorStep(node, call, [Manner, *node.inputs], node.outputs))
        return self._part.evaluator([Manner, *self._arguments], steps)

    def _evaluate(self, rule: ArrayRule, place: int | None, given: Sequence[Any]) -> Sequence[Any]:
        """`place` is that of the node's first input which is a gradient."""
        node, (how, *inputs) = rule.node, given
        if how.is_guarded and place is not None:
            outputs = evaluate_guarded(node, inputs, place, Mover(self._blamed, how.outer))
        else:
            outputs = node.operator.evaluate(inputs, node.attributes)
        for history in how.outer:
            rule.note(history, inputs, outputs)
        return outputs
