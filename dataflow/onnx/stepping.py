"""One call of a model: its nodes, with a Memorize that closes the loop of each state."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from dataflow import flow, ops
from dataflow.collector import collector_paused
from dataflow.errors import DataflowWarning, GraphError
from dataflow.graph.graph import PARAMETER
from dataflow.graph.meta import open_scope
from dataflow.graph.names import frames_to_user, user_line
from dataflow.graph.operator import CONSTANT, as_value
from dataflow.graph.types import Array, Shape, TokenType, type_of
from dataflow.graph.value import Value
from dataflow.lazy import LazyModule
from dataflow.onnx.naming import node_name
from dataflow.onnx.ports import Wiring
from dataflow.onnx.source import Source
from dataflow.ops.shape import along

if TYPE_CHECKING:
    from dataflow.onnx import translate, weights
else:
    translate = LazyModule("dataflow.onnx.translate")
    weights = LazyModule("dataflow.onnx.weights")


class _Grows(Exception):
    """A state turned out to vary in size, so the model must be translated again."""


def add_step(
    source: Source,
    wiring: Wiring,
    given: Mapping[str, Any],
    trainable: Mapping[str, Array] = {},
    name: str | None = None,
) -> tuple[Value, ...]:
    """Add the nodes, from an operand for each input, and return the outputs that are no state."""
    step, stem = _Step(source, wiring, trainable), node_name(Path(source.path).stem)
    while True:
        with (
            contextlib.suppress(_Grows),
            collector_paused(),
            open_scope(stem, name, given.values()),
        ):
            return step.add(given)


@attrs.frozen
class _Step:
    _source: Source
    _wiring: Wiring
    _trainable: Mapping[str, Array]
    _varying: dict[str, Shape] = attrs.Factory(dict)
    """The shapes of the states that earlier tries found to vary."""

    def add(self, given: Mapping[str, Any]) -> tuple[Value, ...]:
        wiring = self._wiring
        values = {name: _accept(name, given[name], port) for name, port in wiring.inputs.items()}
        types = {name: value.type for name, value in values.items()}
        types |= {name: type_of(array) for name, array in wiring.constants.items()}
        starts = wiring.initial_state(types)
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
            raise _Grows
        for output, name in wiring.state.items():
            memories[name].feed(results[output])
            _warn_of_a_guess(name, wiring, previous[name].shape)
        return tuple(results[output] for output in wiring.outputs)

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


def _held(previous: Value, inputs: Iterable[Value]) -> Value:
    """A counter reads no input. Tied to them, it fuses into one region with all that it steers."""
    return previous if previous.dtype.kind == "f" else _once_per_step(previous, list(inputs))


def _once_per_step(result: Value, inputs: Sequence[Value]) -> Value:
    """Tie a result to the inputs that it does not read, so that all ports keep in step."""
    reached, pending, boundary = {result}, [result], set(inputs)
    while pending:
        value = pending.pop()
        if value not in boundary and not value.is_delayed:
            fresh = set(value.node.inputs) - reached
            reached |= fresh
            pending += fresh
    unread = [
        value
        for value in inputs
        if value not in reached and value.node.operator not in (CONSTANT, PARAMETER)
    ]
    return along(result, *unread) if unread else result


def _warn_of_a_guess(name: str, wiring: Wiring, held: Shape) -> None:
    """A cache that starts with one row of zeros would give wrong results without a sign."""
    pairs = list(zip(wiring.ports[name].type.dims, held, strict=True))
    if (None, None) in pairs:
        empty = tuple(0 if size is None else size for size in held)
        warnings.warn(
            f"state {name!r} changes size from step to step, and nothing says where it starts, "
            f"so it starts with 1 along each such axis; to start it empty, give it the shape "
            f"{empty} with shapes= or --shape",
            DataflowWarning,
            stacklevel=frames_to_user(),
        )
