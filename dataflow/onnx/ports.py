"""A model's ports: which are bound to state or constants, and what the others accept."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from dataflow.errors import GraphError, choices
from dataflow.graph.conversion import converted
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType, declare_type, loose_array
from dataflow.onnx.state_detection import find_state, named_pairs

Pairs: TypeAlias = Mapping[str, str] | Literal["auto"] | None

_NONE: Mapping[str, Any] = MappingProxyType({})


@attrs.frozen
class ModelPort:
    """A model's input or output, and the symbolic name of each axis that has one."""

    type: TokenType
    symbols: Mapping[int, str]


@attrs.frozen(eq=False)
class Interface:
    """A model's ports, and the weight that an input takes if nothing feeds it."""

    inputs: Mapping[str, ModelPort]
    outputs: Mapping[str, ModelPort]
    defaults: Mapping[str, Array]
    state: Mapping[str, str] | None
    """The pairs of a model that `export_onnx` wrote. Any other file does not say."""


@attrs.frozen(eq=False)
class PortBindings:
    """The checked arguments of `load_onnx`, and the ports that they leave to the caller."""

    ports: Mapping[str, ModelPort]
    """Every input of the file, narrowed by `shapes`."""
    state: Mapping[str, str]
    constants: Mapping[str, Array]
    starts: Mapping[str, Array]
    """The states that do not start as zeros: an array, or one number for all of it."""
    inputs: Mapping[str, TokenType]
    outputs: Mapping[str, TokenType]


def wire(
    model: Interface,
    stated: Pairs = None,
    constants: Mapping[str, Any] = _NONE,
    shapes: Mapping[str, Any] = _NONE,
    initial_state: Mapping[str, Any] = _NONE,
) -> PortBindings:
    for what, names in (("constant", constants), ("shape", shapes), ("state", initial_state)):
        for name in names:
            if name not in model.inputs:
                raise GraphError(
                    f"{what} {name!r}: there is no such input; {choices(name, model.inputs)}"
                )
    ports = {**model.inputs}
    ports.update({name: _narrowed(name, ports[name], shape) for name, shape in shapes.items()})
    state = _state_pairs(model, stated, {n: p.type for n, p in ports.items() if n not in constants})
    for name in initial_state:
        if name not in state.values():
            raise GraphError(
                f"initial_state {name!r}: that input is not a state; "
                f"{choices(name, state.values())}, or bind it with constants="
            )
    defaults = {n: model.defaults[n] for n in state.values() if n in model.defaults}
    starts = defaults | {n: _start(n, data, ports[n].type) for n, data in initial_state.items()}
    for name, start in starts.items():
        if start.ndim or not ports[name].type.shape:
            ports[name] = _narrowed(name, ports[name], start.shape)
    _check_state(state, ports, model.outputs, constants)
    arrays = {n: _array(f"constant {n!r}", data, ports[n].type) for n, data in constants.items()}
    bound = {*state.values(), *constants, *model.defaults}
    inputs = {name: port.type for name, port in ports.items() if name not in bound}
    outputs = {name: port.type for name, port in model.outputs.items() if name not in state}
    if not outputs:
        raise GraphError(
            f"state binds every output, {list(state)}, so it would give nothing; leave one out, "
            "or close its loop with flow.memorize"
        )
    return PortBindings(ports, dict(state), arrays, starts, inputs, outputs)


def _state_pairs(model: Interface, stated: Pairs, free: dict[str, TokenType]) -> Mapping[str, str]:
    """No call can feed an input that has a default, so such a state is never left unwired."""
    with_defaults = {name: free.pop(name) for name in model.defaults if name in free}
    made = {name: port.type for name, port in model.outputs.items()}
    if model.state is not None:
        wanted = {*with_defaults, *(() if isinstance(stated, Mapping) else free)}
        given = stated if isinstance(stated, Mapping) else {}
        own = {o: n for o, n in model.state.items() if n in wanted and n not in given.values()}
        return {**own, **given}
    if isinstance(stated, str):
        return find_state(made, free, with_defaults)
    given = stated or {}
    spare = {name: type_ for name, type_ in made.items() if name not in given}
    unfed = {name: type_ for name, type_ in with_defaults.items() if name not in given.values()}
    if likely := named_pairs(spare, unfed):
        raise GraphError(
            f"its inputs {list(likely.values())} look like state, but would take their defaults "
            f"at every step; wire them with state={ {**given, **likely} } or --state auto, or "
            "fix them with constants= or --set"
        )
    return given


def _narrowed(name: str, port: ModelPort, shape: Any) -> ModelPort:
    wanted = declare_type(f"shape of {name!r}", shape, port.type.dtype)
    if wanted.shape is None or not port.type.overlaps(wanted):
        raise GraphError(
            f"input {name!r} is {port.type}, but is given the shape {shape}; "
            "only the dimensions shown as None can be chosen"
        )
    declared = port.type.shape or wanted.shape
    dims = tuple(a if b is None else b for a, b in zip(declared, wanted.shape, strict=True))
    return attrs.evolve(port, type=TokenType(dims, port.type.dtype))


def _check_state(
    state: Mapping[str, str],
    inputs: Mapping[str, ModelPort],
    outputs: Mapping[str, ModelPort],
    constants: Iterable[str],
) -> None:
    bound = set(constants)
    for output, name in state.items():
        where = f"state {output!r} -> {name!r}"
        if not isinstance(name, str):
            raise GraphError(f"{where}: expected an input's name; {choices(name, inputs)}")
        if output not in outputs and output in inputs and name in outputs:
            raise GraphError(f"{where}: the output comes first, then the input; swap them")
        if output not in outputs:
            raise GraphError(f"{where}: there is no output {output!r}; {choices(output, outputs)}")
        if name not in inputs:
            raise GraphError(f"{where}: there is no input {name!r}; {choices(name, inputs)}")
        if name in bound:
            raise GraphError(f"{where}: input {name!r} is bound twice; give it one source")
        if inputs[name].type.shape is None:
            raise GraphError(f"{where}: the model gives {name!r} no shape; give it one in shapes=")
        bound.add(name)


def _start(name: str, data: Any, port: TokenType) -> Array:
    """One number stays one, since it says nothing of the state's open sizes."""
    is_number = loose_array(data).ndim == 0
    return _array(f"initial_state {name!r}", data, TokenType((), port.dtype) if is_number else port)


def _array(where: str, data: Any, port: TokenType) -> Array:
    """One number fills the port's shape, in which an open size is 1."""
    refusal = f"{where}: the input takes {port}, got"
    given = loose_array(data)
    if given.dtype.kind not in NUMERIC_KINDS:
        raise GraphError(f"{refusal} {data!r:.60}; give a number or an array of numbers")
    if given.ndim == 0:
        given = np.broadcast_to(given, [1 if size is None else size for size in port.shape or ()])
    if not port.admits_shape(given.shape):
        raise GraphError(f"{refusal} shape {given.shape}; give an array of the input's shape")
    try:
        return converted(given, port.dtype)
    except ValueError:
        raise GraphError(
            f"{refusal} {data!r:.60}; give numbers that {port.dtype} can hold"
        ) from None
