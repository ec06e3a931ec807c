"""One call of a model: its nodes, with a Memorize that closes the loop of each state."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import numpy as np

from dataflow import flow, ops
from dataflow.errors import GraphError
from dataflow.gc_pause import gc_paused
from dataflow.graph.graph import PARAMETER, Graph
from dataflow.graph.meta import open_scope
from dataflow.graph.names import user_line
from dataflow.graph.node import Value
from dataflow.graph.operator import CONSTANT, as_value
from dataflow.graph.sample_rates import expect_rate, rate_among
from dataflow.graph.symbols import dims_of, numbered
from dataflow.graph.types import Array, Shape, TokenType, type_of
from dataflow.kernels.ir.sizes import Dim, substitute, symbols_in
from dataflow.lazy import LazyModule
from dataflow.onnx import limits, named_sizes, state_sizes
from dataflow.onnx.naming import node_name
from dataflow.onnx.ports import PortBindings
from dataflow.onnx.state_sizes import Axis
from dataflow.onnx.translation_cache import ModelSource
from dataflow.ops.shape import along
from dataflow.ops.varying import check_size
from dataflow.reach import reachable

if TYPE_CHECKING:
    from dataflow.onnx import translate, weights
else:
    translate = LazyModule("dataflow.onnx.translate")
    weights = LazyModule("dataflow.onnx.weights")


class _Again(Exception):
    """The sizes are not as was assumed, and the lessons now say so."""


@attrs.define
class _Lessons:
    """What the tries at a translation have shown of its sizes. It is plain data, for the cache."""

    varying: dict[str, Shape] = attrs.Factory(dict)
    """The shapes of the states that vary."""
    grown: list[Axis] = attrs.Factory(list)
    """The axes that grow, whatever their symbolic names say."""
    are_caches: bool = True
    """Whether the axes that nothing else settles may all be those of caches that start empty."""
    equal: dict[Axis, Axis] = attrs.Factory(dict)
    """For an axis of an input, an earlier one whose size it must have."""
    kinds: dict[Axis, int] = attrs.Factory(dict)
    """Tells apart axes of states that have one name and one start, but are fed other sizes."""


def add_step(
    source: ModelSource,
    wiring: PortBindings,
    given: Mapping[str, Any],
    trainable: Mapping[str, Array] = {},
    name: str | None = None,
) -> tuple[Value, ...]:
    """Add the nodes, from an operand for each input, and return the outputs that are no state."""
    stem = node_name(Path(source.path).stem)
    made: list[Value] = []

    def add(lessons: _Lessons) -> tuple[Any, ...]:
        while not made:
            with contextlib.suppress(_Again), gc_paused(), open_scope(stem, name, given.values()):
                made.extend(_Instantiation(source, wiring, trainable, lessons).add(given))
        return attrs.astuple(lessons, recurse=False)

    question = _sizes_question(wiring, given)
    learnt = source.remembered(question, lambda: add(_Lessons())) if question else ()
    add(_Lessons(*learnt))
    return tuple(made)


def _sizes_question(wiring: PortBindings, given: Mapping[str, Any]) -> object:
    """All that the lessons follow from. None if there are none to learn, or it is not plain."""
    values = [each for each in given.values() if isinstance(each, Value)]
    types = {name: wiring.ports[name].type for name in wiring.state.values()}
    is_plain = len(values) == len(given) and all(each.type.shape is not None for each in values)
    if not is_plain or (not types and all(each.type.is_fixed for each in values)):
        return None
    inputs = list(given), numbered(values), [each.known for each in values]
    return "lessons", inputs, types, dict(wiring.constants), dict(wiring.state)


@attrs.frozen
class _Instantiation:
    """One try."""

    _source: ModelSource
    _wiring: PortBindings
    _trainable: Mapping[str, Array]
    _lessons: _Lessons
    _supposed: list[Axis] = attrs.Factory(list)
    """The axes that it takes for those of caches, until the translation shows if they are."""

    def add(self, given: Mapping[str, Any]) -> tuple[Value, ...]:
        wiring = self._wiring
        values = {name: _accept(name, given[name], port) for name, port in wiring.inputs.items()}
        _expect_rate(values, wiring.constants)
        starts = self._starts(values)
        memories = {
            name: flow.memorize(start, shape=self._shape(name, start), name=node_name(name))
            for name, start in starts.items()
        }
        previous = {name: each.previous for name, each in memories.items()}
        leaders = self._leaders(previous, starts)
        try:
            made = self._run(values, previous, leaders)
            results = dict(zip(self._source.interface.outputs, made, strict=True))
            fed = {name: results[output] for output, name in wiring.state.items()}
            self._check_shapes(fed, previous, starts)
        except GraphError:
            if not self._supposed:
                raise
            self._doubt_caches()
        self._check_symbols(fed, previous, leaders)
        for name, value in fed.items():
            memories[name].feed(value)
        return tuple(results[output] for output in wiring.outputs)

    def _shape(self, name: str, start: Array) -> Shape:
        shape = self._lessons.varying.get(name, start.shape)
        return tuple(None if (name, a) in self._supposed else n for a, n in enumerate(shape))

    def _leaders(
        self, previous: Mapping[str, Value], starts: Mapping[str, Array]
    ) -> dict[Axis, Axis]:
        """For an axis of a state, an earlier one that is supposed to keep the same size."""
        leaders = {}
        for group in named_sizes.namesakes(self._wiring.ports, previous):
            firsts: dict[object, Axis] = {}
            for name, axis in group:
                kind = starts[name].shape[axis], self._lessons.kinds.get((name, axis))
                leaders[name, axis] = firsts.setdefault(kind, (name, axis))
        return {axis: leader for axis, leader in leaders.items() if axis != leader}

    def _check_shapes(
        self, fed: Mapping[str, Value], previous: Mapping[str, Value], starts: Mapping[str, Array]
    ) -> None:
        lessons = self._lessons
        shapes = {
            name: self._held_shape(output, fed[name].type, previous[name].type, starts[name])
            for output, name in self._wiring.state.items()
        }
        changed = {name: new for name, new in shapes.items() if new != previous[name].shape}
        for name, shape in changed.items():
            lessons.varying[name] = shape
            lessons.grown += [
                (name, axis)
                for axis, size in enumerate(
                    () if fed[name].type.shape is None else dims_of(fed[name])
                )
                if state_sizes.grows(starts[name].shape[axis], size)
            ]
        if changed:
            raise _Again

    def _check_symbols(
        self, fed: Mapping[str, Value], previous: Mapping[str, Value], leaders: Mapping[Axis, Axis]
    ) -> None:
        """A step keeps sizes equal if it does so given that they were equal before it."""

        def held(at: Axis) -> Dim:
            return dims_of(previous[at[0]])[at[1]]

        def after(at: Axis) -> object:
            if fed[at[0]].type.shape is None:
                return at
            return tuple(substitute(n, same) for n in state_sizes.fed_sizes(fed[at[0]], at[1]))

        same = {name: held(b) for a, b in leaders.items() for name in symbols_in([held(a)])}
        if any(after(axis) != after(leader) for axis, leader in leaders.items()):
            kinds: dict[object, int] = {}
            for axis in dict.fromkeys([*leaders.values(), *leaders, *self._lessons.kinds]):
                kind = leaders.get(axis, axis), after(axis)
                self._lessons.kinds[axis] = kinds.setdefault(kind, len(kinds))
            raise _Again
        for name, number in self._supposed:
            size, is_ranked = substitute(held((name, number)), same), fed[name].type.shape
            if not (is_ranked and state_sizes.may_start_empty(size, fed[name], number, same)):
                self._doubt_caches()

    def _doubt_caches(self) -> NoReturn:
        self._lessons.are_caches = False
        self._lessons.varying.clear()
        raise _Again from None

    def _open_batches(self, values: Mapping[str, Value]) -> list[Axis]:
        """A state has one size to start with, so a batch that it shares and that is open is 1."""
        ports = self._wiring.ports
        shared = {
            title
            for name in self._wiring.state.values()
            for axis, title in ports[name].symbols.items()
            if "batch" in title.lower() and ports[name].type.dims[axis] is None
        }
        return [
            (name, axis)
            for name, value in values.items()
            for axis, title in ports[name].symbols.items()
            if title in shared and value.shape[axis] is None
        ]

    def _types(self, values: Mapping[str, Value]) -> dict[str, TokenType]:
        given = {name: value.type for name, value in values.items()}
        return state_sizes.sized(given, dict.fromkeys(self._open_batches(values), 1))

    def _starts(self, values: Mapping[str, Value]) -> dict[str, Array]:
        wiring, given = self._wiring, self._types(values)
        states = {name: wiring.ports[name].type for name in wiring.state.values()}
        known = {name: type_of(each) for name, each in wiring.constants.items()} | states | given
        steady = set(state_sizes.open_axes(states)) - set(self._lessons.grown)
        states = state_sizes.sized(states, state_sizes.by_symbol(wiring.ports, known, steady))
        if axes := state_sizes.open_axes(states):
            fed = {n: self._source.interface.outputs[o] for o, n in wiring.state.items()}
            if self._lessons.are_caches and state_sizes.look_like_caches(axes, wiring.ports, fed):
                self._supposed.extend(axes)
                states = state_sizes.sized(states, dict.fromkeys(axes, 0))
            else:
                states = state_sizes.sized(states, self._sizes_by_trial(values, states))
        for name, type_ in states.items():
            limits.check_tensor(f"state {name!r}", type_.dims, type_.dtype.itemsize)
        return {n: np.full(t.sizes, wiring.starts.get(n, 0), t.dtype) for n, t in states.items()}

    def _sizes_by_trial(
        self, values: Mapping[str, Value], states: dict[str, TokenType]
    ) -> state_sizes.Sizes:
        wiring, given = self._wiring, self._types(values)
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

    def _run(
        self,
        values: Mapping[str, Value],
        previous: Mapping[str, Value],
        leaders: Mapping[Axis, Axis],
    ) -> list[Value]:
        """A value for each of the file's outputs."""
        wiring, inputs, equal = self._wiring, list(values.values()), self._lessons.equal
        constants, state = dict(wiring.constants), dict(wiring.state)
        batches = self._open_batches(values)

        def translated() -> list[Value]:
            single = dict(values)
            for name, axis in batches:
                subject, reason = f"the batch of input {name!r}", "or else be fixed in its shape"
                single[name] = check_size(single[name], axis, 1, subject, reason)
            checked = {name: named_sizes.checked(name, single, equal) for name in values}
            meetings = named_sizes.Meetings(named_sizes.namesakes(wiring.ports, single), checked)

            def watch(result: Value) -> None:
                if pair := meetings.shown_by(result):
                    axis, leader = pair
                    equal.update({a: leader for a in (axis, *equal) if equal.get(a, a) == axis})
                    raise _Again

            def held(name: str) -> Value:
                return _held(named_sizes.checked(name, previous, leaders), inputs)

            ports: dict[str, Any] = {**constants, **checked}
            for name in previous:
                ports[name] = functools.partial(held, name)
            for name, value in checked.items() if previous else ():
                ports[name] = functools.partial(_in_step, value, list(checked.values()))
            body, lift = self._source.model().body, weights.Lifter(self._trainable, inputs)
            before = {output: previous[name] for output, name in state.items()}
            made = translate.translate_model(body, ports, lift, before, watch if meetings else None)
            by_name = dict(zip(body.outputs, made, strict=True))
            return [_once_per_step(value, inputs) for value in by_name.values()]

        if self._trainable:  # they are parameters of the caller's graph
            return translated()
        given = [*inputs, *previous.values()]
        sizes = numbered(given), dict(equal), dict(leaders), batches
        settings = list(values), list(previous), constants, state, sizes
        return self._source.translated(given, settings, translated)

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


def _in_step(value: Value, inputs: Sequence[Value]) -> Value:
    """Tied to the others, so that a state that only some of them feed is in the one region."""
    others = [each for each in inputs if each is not value and not each.node.is_static]
    is_stream = not value.node.is_static and value.known is None
    return along(value, *others) if others and is_stream else value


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
