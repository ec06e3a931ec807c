"""The standard `onnx.backend` interface, through which ONNX's conformance suite runs.

A model is compiled when it first runs, and again for each new set of input shapes. The back end is
NumPy, which compiles at once, unless `prepare(model, backend="native")` asks for machine code.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from dataflow.errors import GraphError, InputError, UsageError
from dataflow.graph.graph import Graph
from dataflow.graph.node import Value
from dataflow.graph.types import Array, TokenType, type_of
from dataflow.kernels.backend import backend_named
from dataflow.onnx.instantiate import add_step
from dataflow.onnx.limits import Unsupported
from dataflow.onnx.model import type_proto
from dataflow.onnx.ports import Interface, wire
from dataflow.onnx.read import read_model
from dataflow.onnx.translate import translate_model
from dataflow.onnx.translate.registry import Undecided
from dataflow.onnx.translation_cache import ModelSource
from dataflow.ops.shape import along
from dataflow.program import Program, compile

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_KEPT_PROGRAMS = 16


def _by_name(inputs: Any, needed: Sequence[str], allowed: Iterable[str]) -> dict[str, Array]:
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, Sequence) else [inputs]
        if len(listed) != len(needed):
            raise InputError(f"the model's inputs are {needed}, got {len(listed)} arrays")
        inputs = dict(zip(needed, listed, strict=True))
    if not set(needed) <= set(inputs) <= set(allowed):
        raise InputError(f"the model's inputs are {needed}, got {list(inputs)}")
    return {name: np.asarray(given) for name, given in inputs.items()}


def _inputs(graph: Graph, types: Mapping[str, TokenType]) -> list[Value]:
    return [
        graph.input(f"{n}:{port}", t.shape, t.dtype) for n, (port, t) in enumerate(types.items())
    ]


def _least(type_: TokenType) -> TokenType:
    return TokenType(tuple(1 if n is None else n for n in type_.shape or (None,)), type_.dtype)


class PreparedModel(BackendRep):
    def __init__(self, model: onnx.ModelProto, backend: str) -> None:
        self._model, self._backend = read_model(model), backend
        self._program = functools.lru_cache(_KEPT_PROGRAMS)(self._compile)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take arrays in port order or by name. The results can be indexed either way.

        Each run is a stream of its own, so random numbers repeat unless `seed=` differs.
        """
        ports, weights = self._model.inputs, self._model.body.weights
        arrays = _by_name(inputs, [name for name in ports if name not in weights], ports)
        program = self._program(tuple((name, type_of(array)) for name, array in arrays.items()))
        tokens = zip(program.inputs, [*arrays.values(), True], strict=False)
        made = program.run_static(
            {port: [token] for port, token in tokens}, seed=kwargs.get("seed")
        )
        names = self._model.body.outputs
        return namedtupledict("Outputs", names)(*(made[name][0].copy() for name in names))

    def check(self) -> None:
        """Raise a `GraphError` if it could run on no inputs."""
        ports, weights = self._model.inputs, self._model.body.weights
        declared = {name: port.type for name, port in ports.items() if name not in weights}
        try:
            graph = self._unpaced(declared)
        except Undecided:  # it needs fixed sizes, and any that fit will show what else it needs
            try:
                graph = self._unpaced({name: _least(type_) for name, type_ in declared.items()})
            except Unsupported:
                raise
            except GraphError:
                return
        compile(graph, self._backend)

    def _unpaced(self, types: Mapping[str, TokenType]) -> Graph:
        """The model's nodes alone. Unlike a call, this takes inputs whose rank varies."""
        graph, body = Graph(self._model.path), self._model.body
        made = translate_model(body, dict(zip(types, _inputs(graph, types), strict=True)))
        for place, value in enumerate(made):
            graph.output(f"output{place}", value)
        return graph

    def _compile(self, types: tuple[tuple[str, TokenType], ...]) -> Program:
        return compile(self._graph(dict(types)), self._backend)

    def _graph(self, types: Mapping[str, TokenType]) -> Graph:
        """One run of the model for each token. Without inputs, a clock sets that pace."""
        graph = Graph(self._model.path)
        values = _inputs(graph, types)
        clock = [] if values else [graph.input("clock", (), bool)]
        model = self._model
        defaults = {n: each for n, each in model.interface.defaults.items() if n not in types}
        given = dict(zip(types, values, strict=True))
        stateless = Interface(model.inputs, model.outputs, defaults={}, state=None)
        made = add_step(ModelSource.of(model), wire(stateless, constants=defaults), given)
        for port, value in zip(model.outputs, made, strict=True):
            graph.output(port, along(value, *clock) if clock else value)
        return graph


def supports_device(device: str) -> bool:
    """Whether it is "CPU"."""
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model translates and compiles for that device and back end.

    `run` may still refuse a size that the file leaves open, if an operator does not fit it.
    """
    try:
        prepare(model, device, **kwargs).check()
    except (GraphError, UsageError):
        return False
    return True


def prepare(
    model: onnx.ModelProto, device: str = "CPU", *, backend: str = "numpy", **kwargs: Any
) -> PreparedModel:
    """A model whose `run` takes arrays, in port order or by name."""
    if not supports_device(device):
        raise UsageError(f"there is no device {device!r}; use 'CPU'")
    backend_named(backend, "prepare")
    return PreparedModel(model, backend)


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    """`prepare` a model, and run it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, of the newest opset or of `opset_version=`."""
    ports = [name for name in node.input if name]
    arrays = _by_name(inputs, ports, ports)
    graph = onnx.helper.make_graph(
        [node],
        node.op_type,
        [onnx.helper.make_value_info(n, type_proto(type_of(a))) for n, a in arrays.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", version)])
    return run_model(model, arrays, device, **kwargs)
