"""One call of a model: its nodes, with a Memorize that closes the loop of each state."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from dataflow import flow, ops
from dataflow.errors import GraphError
from dataflow.gc_pause import gc_paused
from dataflow.graph.graph import PARAMETER, Graph
from dataflow.graph.meta import open_scope
from dataflow.graph.names import user_line
from dataflow.graph.operator import CONSTANT, as_value
from dataflow.graph.sample_rates import expect_rate, rate_among
from dataflow.graph.types import Array, Shape, TokenType, type_of
from dataflow.graph.value import Value
from dataflow.lazy import LazyModule
from dataflow.onnx import limits, state_sizes
from dataflow.onnx.naming import node_name
from dataflow.onnx.ports import PortBindings
from dataflow.onnx.translation_cache import ModelSource
from dataflow.ops.shape import along
from dataflow.reach import reachable

if TYPE_CHECKING:
    from dataflow.onnx import translate, weights
else:
    translate = LazyModule("dataflow.onnx.translate")
    weights = LazyModule("dataflow.onnx.weights")


class _Grows(Exception):
    """A state turned out to vary in size, so the model must be translated again."""


def add_step(
    source: ModelSource,
    wiring: PortBindings,
    given: Mapping[str, Any],
    trainable: Mapping[str, Array] = {},
    name: str | None = None,
) -> tuple[Value, ...]:
    """Add the nodes, from an operand for each input, and return the outputs that are no state."""
    step, stem = _Instantiation(source, wiring, trainable), node_name(Path(source.path).stem)
    while True:
        with (
            contextlib.suppress(_Grows),
            gc_paused(),
            open_scope(stem, name, given.values()),
        ):
            return step.add(given)


@attrs.frozen
class _Instantiation:
    _source: ModelSource
    _wiring: PortBindings
    _trainable: Mapping[str, Array]
    _varying: dict[str, Shape] = attrs.Factory(dict)
    """The shapes of the states that earlier tries found to vary."""
    _grown: set[state_sizes.Axis] = attrs.Factory(set)
    """The axes that they found to grow, whatever their symbolic names say."""

    def add(self, given: Mapping[str, Any]) -> tuple[Value, ...]:
        wiring = self._wiring
        values = {name: _accept(name, given[name], port) for name, port in wiring.inputs.items()}
        _expect_rate(values, wiring.constants)
        starts = self._starts(values)
        memories = {
            name: flow.memorize(start, shape=self._varying.get(name), name=node_name(name))
            for name, start in starts.items()
        }
        previous = {name: each.previous for name, each in memories.items()}
        made = self._run(values, previous)
        results = dict(zip(self._source.interface.outputs, made, strict=True))
        shapes = {
            name: self._held_shape(output, results[output].type, previous[name].type, starts[name])
            for output, name in wiring.state.items()
        }
        if changed := {name: new for name, new in shapes.items() if new != previous[name].shape}:
            self._varying.update(changed)
            self._grown.update(
                (name, axis)
                for output, name in wiring.state.items()
                for axis, size in enumerate(results[output].type.shape or ())
                if size is not None and size > starts[name].shape[axis]
            )
            raise _Grows
        for output, name in wiring.state.items():
            memories[name].feed(results[output])
        return tuple(results[output] for output in wiring.outputs)

    def _starts(self, values: Mapping[str, Value]) -> dict[str, Array]:
        wiring, given = self._wiring, {name: value.type for name, value in values.items()}
        states = {name: wiring.ports[name].type for name in wiring.state.values()}
        known = {name: type_of(each) for name, each in wiring.constants.items()} | states | given
        steady = set(state_sizes.open_axes(states)) - self._grown
        states = state_sizes.sized(states, state_sizes.by_symbol(wiring.ports, known, steady))
        if state_sizes.open_axes(states):
            states = state_sizes.sized(states, self._sizes_by_trial(values, states))
        for name, type_ in states.items():
            limits.check_tensor(f"state {name!r}", type_.dims, type_.dtype.itemsize)
        return {n: np.full(t.sizes, wiring.starts.get(n, 0), t.dtype) for n, t in states.items()}

    def _sizes_by_trial(
        self, values: Mapping[str, Value], states: dict[str, TokenType]
    ) -> state_sizes.Sizes:
        wiring, given = self._wiring, {name: value.type for name, value in values.items()}
        declared = self._source.interface.inputs  # before shapes= narrowed them
        known = {name: value.known for name, value in values.items() if value.known is not None}
        fixed = {**wiring.constants, **known}

        def step(types: state_sizes.Types) -> state_sizes.Types:
            scratch, body = Graph(), self._source.model().body
            ports = {
                name: scratch.input(f"input{n}", type_.shape, type_.dtype)
                for n, (name, type_) in enumerate(types.items())
            }
            made = translate.translate_model(body, {**ports, **fixed})
            by_name = dict(zip(body.outputs, made, strict=True))
            return {name: by_name[output].type for output, name in wiring.state.items()}

        def by_trial() -> state_sizes.Sizes:  # outside any scope or body that is being built
            return contextvars.Context().run(state_sizes.by_trial, declared, given, states, step)

        question = "state sizes", given, states, fixed, dict(wiring.state)
        return self._source.remembered(question, by_trial)

    def _run(self, values: Mapping[str, Value], previous: Mapping[str, Value]) -> list[Value]:
        """A value for each of the file's outputs."""
        constants, inputs = dict(self._wiring.constants), list(values.values())

        def translated() -> list[Value]:
            held = {name: _held(each, inputs) for name, each in previous.items()}
            body, lift = self._source.model().body, weights.Lifter(self._trainable, inputs)
            made = translate.translate_model(body, {**constants, **values, **held}, lift)
            by_name = dict(zip(body.outputs, made, strict=True))
            return [_once_per_step(value, inputs) for value in by_name.values()]

        if self._trainable:  # they are parameters of the caller's graph
            return translated()
        settings = list(values), list(previous), constants
        return self._source.translated([*inputs, *previous.values()], settings, translated)

    def _held_shape(self, output: str, fed: TokenType, held: TokenType, start: Array) -> Shape:
        """A size may vary if the file leaves it open, and the output's follows the input's."""
        name = self._wiring.state[output]
        declared = self._source.interface.inputs[name].type.shape or (None,) * start.ndim
        sizes = declared if fed.shape is None else fed.shape
        shape = tuple(
            None if stated is None and now != then else now
            for stated, now, then in zip(declared, held.dims, sizes, strict=False)
        )
        is_settled = shape == held.shape
        if (
            len(sizes) != start.ndim
            or not fed.overlaps(TokenType(shape, held.dtype))
            or (is_settled and fed.is_fixed and fed.shape != start.shape)
        ):
            raise GraphError(
                f"state {output!r} -> {name!r}: the input starts as {type_of(start)}, but the "
                f"output is {fed}; check the pair, or give the shape of {name!r} with shapes= or "
                "--shape"
            )
        return shape


def _accept(name: str, operand: Any, port: TokenType) -> Value:
    value = as_value(operand)
    if value.type.is_array and value.dtype == np.float64 and port.dtype == np.float32:
        value = ops.astype(value, np.float32)
    if value.type.shape is None:
        remedy = "declare shape= and dtype= on the input or the operator that makes it"
    elif value.dtype != port.dtype:
        remedy = "convert it with ops.astype, and scale it as the model expects"
    elif not port.admits_shape(value.shape):
        remedy = "give it that shape with signal.frame, ops.reshape or an index such as [None]"
    else:
        return value
    raise GraphError(f"input {name!r} takes {port}, got {value.type} ({user_line()}); {remedy}")


def _expect_rate(values: Mapping[str, Value], constants: Mapping[str, Array]) -> None:
    """An input such as `sr` states the rate of the model's audio."""
    known = {name: value.known for name, value in values.items() if value.known is not None}
    audio = next((value for value in values.values() if not value.node.is_static), None)
    if audio is not None and (rate := rate_among({**constants, **known})):
        expect_rate(audio, rate)


def _held(previous: Value, inputs: Iterable[Value]) -> Value:
    """A counter reads no input. Tied to them, it fuses into one region with all that it steers."""
    return previous if previous.dtype.kind == "f" else _once_per_step(previous, list(inputs))


def _once_per_step(result: Value, inputs: Sequence[Value]) -> Value:
    """Tie a result to the inputs that it does not read, so that all ports keep in step."""
    boundary = set(inputs)
    reached = set(
        reachable([result], lambda v: () if v in boundary or v.is_delayed else v.node.inputs)
    )
    unread = [
        value
        for value in inputs
        if value not in reached and value.node.operator not in (CONSTANT, PARAMETER)
    ]
    return along(result, *unread) if unread else result
