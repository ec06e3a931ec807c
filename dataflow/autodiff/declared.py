"""Records of Python nodes and generic operators that declare their own rules.

A rule gets tokens. Under an outer tape, in a guarded pass, or if it uses `ops`, it gets values.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.actors.behavior import NOTHING
from dataflow.autodiff.arrays import MOST_LAYOUTS, Runnable
from dataflow.autodiff.formulas import GradientFormula
from dataflow.autodiff.records import (
    Barrier,
    Entries,
    History,
    Layout,
    Link,
    Manner,
    Record,
    is_real,
    layout_of,
)
from dataflow.errors import GraphError
from dataflow.flow.definition import PythonOperator
from dataflow.graph.gradient import Declared, DeclaredEntry
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import as_value
from dataflow.graph.signatures import signature_of
from dataflow.graph.types import TokenType, type_of


class DeclaredRule:
    """Records the firings of one node. Its tokens are numbered: the inputs, then the outputs."""

    def __init__(self, node: Node) -> None:
        declared: Declared = node.operator.gradient
        self.node, self._inputs = node, _input_numbers(node)
        count = len(node.inputs)
        self._places = {port: count + n for n, port in enumerate(node.operator.outputs)}
        self._places |= self._inputs
        self.entries = [_RuleEntry(self, entry) for entry in declared.entries]
        self._covered = {n for entry in self.entries for n in entry.inputs}
        self._not_real = Barrier(node, "which takes or gives a token that is not floats")

    def numbers(self, port: str) -> Any:
        """The number of a port's token, a tuple of them for `*args`, or None if it has none."""
        return self._places.get(port)

    def note(self, history: History, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        sources = [self._source(history, number, token) for number, token in enumerate(inputs)]
        if not any(sources):
            return
        tokens = (*inputs, *outputs)
        due = [e for e in self.entries if any(n is not None and sources[n] for n in e.inputs)]
        kept = {number: tokens[number] for entry in due for number in entry.keeps}
        layouts = [layout_of(token) if is_real(token) else None for token in tokens]
        record = Record(_DeclaredEntries(self, layouts), sources, kept)
        for port, token in enumerate(outputs):
            if is_real(token):
                history.add(token, (record, port))
            elif token is not NOTHING:
                history.block(self._not_real, [token], record.reach)

    def _source(self, history: History, number: int, token: Any) -> Link | None:
        link = history.find(token)
        if link is None or (number in self._covered and is_real(token)):
            return link
        history.has_barriers = True
        if number in self._covered:
            return self._not_real.link(link[0].reach)
        (port,) = (name for name, held in self._inputs.items() if number in _flat([held]))
        problem = f"which has no rule for its input {port!r}; add one to its gradient="
        return Barrier(self.node, problem).link(link[0].reach)


def _input_numbers(node: Node) -> dict[str, Any]:
    if not isinstance(node.operator, PythonOperator):
        return {port: number for number, port in enumerate(node.operator.inputs)}
    numbers, keywords = range(len(node.inputs)), node.attributes.get("keywords", ())
    positional = len(numbers) - len(keywords)
    by_keyword = dict(zip(keywords, numbers[positional:], strict=True))
    return dict(node.operator.definition.ports.bind(*numbers[:positional], **by_keyword).arguments)


def _flat(items: Sequence[Any]) -> list[Any]:
    spread = (item.values() if isinstance(item, dict) else item for item in items)
    return [n for each in spread for n in (each if hasattr(each, "__iter__") else [each])]


class _DeclaredEntries(Entries):
    def __init__(self, rule: DeclaredRule, layouts: Sequence[Layout | None]) -> None:
        self.node, self._rule, count = rule.node, rule, len(rule.node.inputs)
        self._given, self.layouts = tuple(layouts[:count]), layouts[count:]

    def run(self, record: Record, gradients: list[Any], wanted: int, how: Manner) -> Any:
        filled = [
            np.zeros(*layout) if gradient is None and layout else gradient
            for gradient, layout in zip(gradients, self.layouts, strict=True)
        ]
        results = []
        for entry in self._rule.entries:
            asked = {n: self._given[n] for n in entry.inputs if n is not None and wanted >> n & 1}
            if asked:
                results += entry.run([*filled, *map(record.kept.get, entry.keeps)], asked, how)
        return results


class _RuleEntry:
    """Its operands are the outputs' gradients, and then the tokens that it `keeps`."""

    def __init__(self, rule: DeclaredRule, declared: DeclaredEntry) -> None:
        self._node, self._declared = rule.node, declared
        self._reads = {name: rule.numbers(name) for name in declared.reads}
        self.inputs = _flat([rule.numbers(port) for port in declared.ports])
        self.keeps = [number for number in _flat([*self._reads.values()]) if number is not None]
        self._uses_ops = False
        self._traced = functools.lru_cache(MOST_LAYOUTS)(self._trace)

    def run(self, operands: list[Any], asked: dict[int, Any], how: Manner) -> Any:
        if not (how.outer or self._uses_ops):
            if how.is_guarded:  # a rule that cannot be traced is guarded only as a whole
                with contextlib.suppress(GraphError):
                    return self._run_traced(operands, asked, how)
                if not any(map(np.any, operands[: len(self._node.outputs)])):
                    return [(number, np.zeros(*layout)) for number, layout in asked.items()]
            results = self._call([_read_only(each) for each in operands], asked)
            self._uses_ops = any(isinstance(each, Value) for each in results.values())
            if not self._uses_ops:
                return [(n, self._array(g, n, asked[n])) for n, g in results.items()]
        return self._run_traced(operands, asked, how)

    def _run_traced(self, operands: list[Any], asked: dict[int, Any], how: Manner) -> Any:
        kinds = tuple(layout_of(each) if _is_traced(each) else _Fixed(each) for each in operands)
        return self._traced(kinds, tuple(asked.items()))(how, operands)

    def _call(self, operands: list[Any], asked: dict[int, Any]) -> dict[int, Any]:
        width = len(self._node.outputs)
        tokens = dict(zip(self.keeps, operands[width:], strict=True))
        named = {name: self._argument(name, tokens) for name in self._reads}
        function, count = self._declared.function, len(self.inputs)
        defaults = signature_of(function).parameters if None in self._reads.values() else {}
        for name, parameter in defaults.items():
            if named.get(name, 0) is None and parameter.default is not parameter.empty:
                del named[name]
        try:
            returned = function(*operands[:width], **named)
        except Exception as error:
            raise GraphError(
                f"the gradient rule of {self._node} failed: {type(error).__name__}: {error}"
            ) from error
        if count == 1 and not isinstance(returned, tuple):
            returned = (returned,)
        if not isinstance(returned, tuple | list) or len(returned) != count:
            got = len(returned) if isinstance(returned, tuple | list) else type(returned).__name__
            raise GraphError(
                f"the gradient rule of {self._node} must return a tuple with a gradient for each "
                f"of {list(self._declared.ports)}, got {got}"
            )
        return {n: g for n, g in zip(self.inputs, returned, strict=True) if n in asked}

    def _argument(self, name: str, tokens: dict[int, Any]) -> Any:
        numbers = self._reads[name]
        if isinstance(numbers, tuple):
            return tuple(tokens[number] for number in numbers)
        if isinstance(numbers, dict):
            return {key: tokens[number] for key, number in numbers.items()}
        return self._node.attributes.get(name) if numbers is None else tokens[numbers]

    def _array(self, gradient: Any, number: int, layout: Layout) -> Any:
        array = np.asarray(gradient) if isinstance(gradient, int | float) else gradient
        self._check(type_of(array), number, layout, gradient)
        return np.array(array, layout[1])

    def _check(self, actual: TokenType, number: int, layout: Layout, gradient: Any) -> None:
        if actual.shape != layout[0] or actual.dtype.kind not in "iuf":
            got = actual if actual.is_array else type(gradient).__name__
            raise GraphError(
                f"the gradient rule of {self._node} must give floats of shape {layout[0]} for "
                f"input {number}, got {got}; sum over the axes that were broadcast, and write a "
                "zero gradient as zeros"
            )

    def _trace(self, kinds: tuple[Any, ...], asked: tuple[tuple[int, Layout], ...]) -> Runnable:
        def build(values: list[Any]) -> list[Value]:
            pairs = zip(kinds, values, strict=True)
            operands = [kind.token if value is None else value for kind, value in pairs]
            results = self._call(operands, dict(asked))
            made = [as_value(results[number]) for number, _ in asked]
            for value, (number, layout) in zip(made, asked, strict=True):
                self._check(value.type, number, layout, results[number])
            return [v.astype(layout[1]) for v, (_, layout) in zip(made, asked, strict=True)]

        try:
            formula = GradientFormula([None if isinstance(k, _Fixed) else k for k in kinds], build)
            results = zip(asked, formula.results, strict=True)
            part = formula.part({n: value for (n, _), value in results if value is not None})
        except GraphError as error:
            raise GraphError(
                f"the gradient rule of {self._node} cannot be traced: {error}. For second "
                "derivatives, write it with `ops`, operators and NumPy's functions alone"
            ) from error
        return Runnable(part, range(len(kinds)), range(len(self._node.outputs)), self._node)


class _Fixed:
    """A token that a traced rule gets as it is. Only that very object matches the trace."""

    def __init__(self, token: Any) -> None:
        self.token = token

    def __hash__(self) -> int:
        return id(self.token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and other.token is self.token


def _is_traced(token: Any) -> bool:
    return isinstance(token, float) or type_of(token).is_array


def _read_only(token: Any) -> Any:
    """One gradient may be on its way to several nodes."""
    if isinstance(token, np.ndarray):
        token = token.view()
        token.setflags(write=False)
    return token
