"""`load_onnx`: a model file as a meta-operator."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dataflow import flow, ops
from dataflow.collector import collector_paused
from dataflow.errors import DataflowWarning, GraphError, choices
from dataflow.graph.graph import PARAMETER
from dataflow.graph.meta import open_scope
from dataflow.graph.names import frames_to_user, user_line
from dataflow.graph.operator import CONSTANT, as_value
from dataflow.graph.types import Array, Shape, TokenType, type_of
from dataflow.graph.value import Value
from dataflow.onnx.model import Model
from dataflow.onnx.pairing import likely_state
from dataflow.onnx.ports import Wiring, wire
from dataflow.onnx.read import read_model
from dataflow.onnx.translate import node_name, translate_model
from dataflow.onnx.weights import Lifter, find_weights, matching, save_weights
from dataflow.ops.shape import along


def load_onnx(
    path: str | os.PathLike[str],
    *,
    state: Mapping[str, str] | Literal["auto"] | None = None,
    initial_state: Mapping[str, Any] | None = None,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Iterable[int | None]] | None = None,
    trainable: Iterable[str] | str | None = None,
) -> OnnxOperator:
    """Read an ONNX model as a meta-operator with the model's ports, less those bound here.

    `state` maps an output to the input that takes it on the next step; `"auto"` finds the pairs.
    A state starts as zeros, or as `initial_state` gives it by the input's name.
    `constants` fixes inputs to numbers or arrays. `shapes` settles dimensions that the file leaves
    open; in a state they are otherwise 1, or the size that the caller's values give their symbol.
    `trainable` has shell patterns for weights, which become parameters of the caller's graph.
    """
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f"load_onnx ({user_line()}): expected a path, got {type(path).__name__}")
    by_port = {"constants": constants, "shapes": shapes, "initial_state": initial_state}
    is_auto = isinstance(state, str) and state == "auto"
    for keyword, given in {"state": None if is_auto else state, **by_port}.items():
        if not isinstance(given, Mapping | None):
            forms = "a dict by port name" + (' or "auto"' if keyword == "state" else "")
            raise GraphError(f"load_onnx ({user_line()}): {keyword}= takes {forms}, got {given!r}")
    model = read_model(os.fspath(path))
    try:
        return OnnxOperator(
            model,
            wire(model, state or {}, **{k: v or {} for k, v in by_port.items()}),
            matching(model, trainable),
        )
    except GraphError as error:
        raise GraphError(f"model {model.path!r}: {error}") from None


class _Grows(Exception):
    """A state turned out to vary in size, so the model must be translated again."""


class OnnxOperator:
    """A loaded model. Each call translates it for the types given, with a state of its own."""

    def __init__(self, model: Model, wiring: Wiring, trainable: Mapping[str, Array] = {}) -> None:
        self._trainable = trainable
        self._model = model
        self._wiring = wiring

    @property
    def inputs(self) -> Mapping[str, TokenType]:
        """The ports that a call must give, in order, as the file declares them."""
        return dict(self._wiring.inputs)

    @property
    def outputs(self) -> Mapping[str, TokenType]:
        """The ports that a call returns, in order, as the file declares them."""
        return dict(self._wiring.outputs)

    @property
    def state(self) -> Mapping[str, str]:
        """The outputs that feed inputs on the next step."""
        return dict(self._wiring.state)

    @property
    def files(self) -> tuple[Path, ...]:
        """The model's file, and those of its external data."""
        return self._model.files

    @property
    def weights(self) -> Mapping[str, Array]:
        """Copies of the file's weights of floats, by the names that `trainable=` matches."""
        return {name: each.array.copy() for name, each in find_weights(self._model).items()}

    def save(self, path: str | os.PathLike[str], weights: Mapping[str, Any]) -> None:
        """Write the model as it was read, but for these weights, as one ONNX file."""
        save_weights(self._model, path, weights)

    def __call__(self, /, *operands: Any, name: str | None = None, **by_port: Any) -> Any:
        """Add the model's nodes. It returns one value, or a tuple in port order."""
        with self._blamed():
            given = _bind(self._wiring, operands, by_port)
        results = self.build(given, name)
        return results[0] if len(results) == 1 else results

    def build(self, given: Mapping[str, Any], name: str | None = None) -> tuple[Value, ...]:
        """As a call, from an operand for each input. A state that grows takes another try."""
        held: dict[str, Shape] = {}
        while True:
            stem = node_name(Path(self._model.path).stem)
            with (
                contextlib.suppress(_Grows),
                collector_paused(),
                self._blamed(),
                open_scope(stem, name, given.values()),
            ):
                return self._build(given, held)

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except GraphError as error:
            raise GraphError(f"model {self._model.path!r}: {error}") from error.__cause__

    def _build(self, given: Mapping[str, Any], held: dict[str, Shape]) -> tuple[Value, ...]:
        """`held` has the shapes of the states that are known to vary, and is added to."""
        wiring, body = self._wiring, self._model.body
        values = {name: _accept(name, given[name], port) for name, port in wiring.inputs.items()}
        types = {name: value.type for name, value in values.items()}
        types |= {name: type_of(array) for name, array in wiring.constants.items()}
        starts = wiring.initial_state(types)
        memories = {
            name: flow.memorize(start, shape=held.get(name), name=node_name(name))
            for name, start in starts.items()
        }
        previous = {name: _held(each.previous, values.values()) for name, each in memories.items()}
        made = translate_model(
            body,
            {**wiring.constants, **values, **previous},
            Lifter(self._trainable, values.values()),
        )
        results = {
            output: _once_per_step(value, list(values.values()))
            for output, value in zip(body.outputs, made, strict=True)
        }
        varying = {
            name: shape
            for output, name in wiring.state.items()
            if (
                shape := self._held_shape(
                    output, results[output].type, previous[name].type, starts[name]
                )
            )
            != previous[name].shape
        }
        if varying:
            held.update(varying)
            raise _Grows
        for output, name in wiring.state.items():
            memories[name].feed(results[output])
            _warn_of_a_guess(name, wiring, previous[name].shape)
        return tuple(results[output] for output in wiring.outputs)

    def _held_shape(self, output: str, fed: TokenType, held: TokenType, start: Array) -> Shape:
        """A size may vary if the file leaves it open, and the output's follows the input's."""
        name = self._wiring.state[output]
        declared = self._model.inputs[name].type.shape or (None,) * start.ndim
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

    def __repr__(self) -> str:
        return f"<ONNX model {self._model.path!r}: {list(self.inputs)} -> {list(self.outputs)}>"


def _bind(wiring: Wiring, operands: Sequence[Any], by_port: Mapping[str, Any]) -> dict[str, Any]:
    if len(operands) > len(wiring.inputs):
        raise GraphError(
            f"its inputs are {list(wiring.inputs)}, but it got {len(operands)} ({user_line()}); "
            "leave out those bound by state= and constants="
        )
    given = dict(zip(wiring.inputs, operands, strict=False))
    for port, operand in by_port.items():
        if port in given or (port in wiring.ports and port not in wiring.inputs):
            raise GraphError(f"input {port!r} is bound twice ({user_line()}); give it one source")
        if port not in wiring.inputs:
            raise GraphError(
                f"it has no input {port!r} ({user_line()}); {choices(port, wiring.inputs)}"
            )
        given[port] = operand
    if missing := {port: type_ for port, type_ in wiring.inputs.items() if port not in given}:
        listed = ", ".join(f"{port!r} ({type_})" for port, type_ in missing.items())
        likely = likely_state(wiring.outputs, missing)
        guess = f"state={ {**wiring.state, **likely} }" if likely else "state={output: input}"
        raise GraphError(
            f"nothing feeds {listed} ({user_line()}); pass a value for each, or bind it in "
            f"load_onnx, with {guess} or constants={{input: value}}"
        )
    return given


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
