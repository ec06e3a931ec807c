"""The command's MODEL: an ONNX file, a saved graph, or a graph in a Python file."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

import dataflow as df
from dataflow.cli.options import ModelOptions
from dataflow.cli.python_file import load_graph, modules_beside
from dataflow.errors import GraphError, InputError, choices
from dataflow.flow.keys.building import KEY, KeyedOperator
from dataflow.flow.time_windows import TIME_WINDOW
from dataflow.graph.node import Value, nested_nodes
from dataflow.graph.ports import declare_inferred_rates
from dataflow.graph.sample_rates import rate_among
from dataflow.graph.types import Shape, TokenType
from dataflow.onnx.saved import is_saved_graph, load
from dataflow.onnx.state_detection import find_state, likely_state
from dataflow.signal.fitting import fit_frame, least_shape

_COUNTS_THE_PAST = re.compile("past|total", re.IGNORECASE)


class OnnxModel:
    """Its graph is built for the shapes of the tokens that it will get."""

    takes_chunks = False
    key_ports: Collection[str] = ()

    def __init__(self, path: Path, options: ModelOptions) -> None:
        self.path = path
        self.parameters: dict[str, Any] = {}
        self.input_rates: Mapping[str, int] = {}
        self.output_rates: Mapping[str, int] = {}
        self.constants = {name: _literal(text) for name, text in options.settings.items()}
        self._operator = df.load_onnx(
            path,
            state=options.state or None,  # an exported graph then wires its own
            initial_state={name: _array(text) for name, text in options.initial.items()},
            constants=self.constants,
            shapes=options.shapes,
            weights=options.weights,
        )
        self.sample_rate = rate_among(self.constants)
        """What its `sr` states, for audio on any input that has no rate of its own."""
        self.inputs = self._operator.inputs
        self._stated = options.shapes
        self.outputs = self._operator.outputs
        self.state = self._operator.state
        self.files: Sequence[Path] = [
            *self._operator.files,
            *map(Path, filter(_is_npy, options.initial.values())),
        ]
        """What it was read from."""

    def open_shapes(self) -> dict[str, Shape]:
        """For inputs whose tokens may be of any length: a batch of one, and the rest varies.

        None of them, if some look like state, or if some node would have to be deferred.
        """
        shapes = {name: self._least(name, lambda title: True) for name in self.inputs}
        if self.likely_state() or not any(None in shape for shape in shapes.values()):
            return {}
        try:
            operators = {node.operator.name for node in nested_nodes(self.graph(shapes).nodes)}
        except GraphError:
            return {}
        return {} if "onnx_node" in operators else shapes

    def growing_shapes(self) -> dict[str, Shape]:
        """For inputs such as a decoder's mask, which are as long as its cache and its new rows."""
        shapes = {name: self._least(name, _COUNTS_THE_PAST.search) for name in self.inputs}
        return {name: shape for name, shape in shapes.items() if None in shape and self.state}

    def _least(self, name: str, varies: Callable[[str], object]) -> Shape:
        """With 1 for the batch, and for each other open axis unless its title says it `varies`."""
        port, titles = self.inputs[name], self._operator.dimensions[name]
        if name in self._stated:
            return port.dims
        batch = [axis for axis, title in titles.items() if "batch" in title.lower()] or [0]
        return tuple(
            None if size is None and axis not in batch and varies(titles.get(axis, "")) else least
            for axis, (size, least) in enumerate(
                zip(port.shape or (), least_shape(port), strict=True)
            )
        )

    def graph(
        self, shapes: Mapping[str, Shape | None] | None = None, *, frame: int | None = None
    ) -> df.Graph:
        """One token for each step. An input not in `shapes` holds a frame, or is least in size."""
        graph = df.Graph(self.path.stem)
        given = shapes or {}
        first = next(iter(self.inputs.values()), None)  # its audio, as are any others like it
        tokens = [
            graph.input(
                name,
                given.get(name, fit_frame(frame, port) or self._least(name, lambda title: False)),
                port.dtype,
                sample_rate=self.sample_rate if port == first else None,
            )
            for name, port in self.inputs.items()
        ]
        try:
            made = self._operator(*tokens)
        except GraphError as error:
            if given or all(port.is_fixed for port in self.inputs.values()):
                raise
            raise GraphError(
                f"{error}. Open dimensions are taken as 1: settle them with --frame or --shape, "
                "and fix inputs that choose a branch with --set"
            ) from error
        results = made if isinstance(made, tuple) else (made,)
        for name, value in zip(self.outputs, results, strict=True):
            graph.output(name, value)
        return graph

    def likely_state(self) -> dict[str, str]:
        """The pairs that look like state, and are not wired."""
        try:
            return find_state(self.outputs, self.inputs, with_defaults={})
        except GraphError:  # there is a choice, so guess
            return likely_state(self.outputs, dict(list(self.inputs.items())[1:]))

    def flags_for(self, unfed: Mapping[str, TokenType]) -> str:
        """The likeliest way to bind those inputs."""
        state = likely_state(self.outputs, unfed)
        fixed = (f"--set {shlex.quote(name)}=VALUE" for name in unfed if name not in state.values())
        return " ".join([state_flags(state), *fixed]).strip()

    def remedy(self, unfed: Mapping[str, TokenType]) -> str:
        return f"try `{self.flags_for(unfed)}`, or give an input a file with NAME=FILE"


class GraphModel:
    """A graph that declares its own inputs and wires its own state."""

    takes_chunks = True

    def __init__(self, path: Path, graph: df.Graph, options: ModelOptions) -> None:
        if options.state or options.initial:
            option = "--state" if options.state else "--initial"
            raise InputError(f"{option} is for ONNX models; a graph wires its own, so leave it out")
        if options.weights:
            raise InputError("--weights is for ONNX models; give weights= to the graph's load_onnx")
        self.path = path
        self.files: Sequence[Path] = [path, *(modules_beside(path) if path.suffix == ".py" else ())]
        self._graph = graph
        self.state: Mapping[str, str] = {}
        self.constants: dict[str, Any] = {}
        declare_inferred_rates(rated := graph.copy())
        self.input_rates, self.output_rates = rated.input_rates, rated.output_rates
        self.outputs = {port: value.type for port, value in graph.outputs.items()}
        self.inputs = {port: value.type for port, value in graph.inputs.items()}
        keys = _keys(graph)
        self.key_ports = [p for p, v in graph.inputs.items() if v in keys and v.dtype is object]
        """The inputs that are keys, which a table gives as text."""
        for port, shape in options.shapes.items():
            declared = _look_up("--shape", "input", port, graph.inputs).type
            if not declared.is_array or not declared.admits_shape(shape):
                raise InputError(f"--shape: input {port!r} takes {declared}, got {shape}")
            self.inputs[port] = attrs.evolve(declared, shape=shape)
        self.parameters = {
            key: _setting(text, _look_up("--set", "parameter", key, graph.parameters))
            for key, text in options.settings.items()
        }
        self.sample_rate = rate_among(graph.defaults | self.parameters)

    def open_shapes(self) -> dict[str, Shape]:
        return {}

    growing_shapes = open_shapes

    def graph(
        self, shapes: Mapping[str, Shape | None] | None = None, *, frame: int | None = None
    ) -> df.Graph:
        return self._graph

    def remedy(self, unfed: Mapping[str, TokenType]) -> str:
        files = " ".join(f"{port}=FILE" for port in unfed)
        return (
            f"add `{files}`, or give each input its part of one table with --columns NAME=COLUMNS"
        )


def _keys(graph: df.Graph) -> set[Value]:
    keyed = (node.inputs[KEY] for node in graph.nodes if isinstance(node.operator, KeyedOperator))
    return {*keyed, *(v for n in graph.nodes if n.operator is TIME_WINDOW for v in n.inputs[2:])}


Model: TypeAlias = OnnxModel | GraphModel


def stated_rate(model: Model, port: str) -> int | None:
    """The rate at which an input must have its audio."""
    return model.input_rates.get(port, model.sample_rate)


def state_flags(pairs: Mapping[str, str]) -> str:
    return " ".join(f"--state {shlex.quote(f'{output}:{name}')}" for output, name in pairs.items())


def open_model(argument: str, options: ModelOptions) -> Model:
    file, _, name = argument.rpartition(":")
    if file.endswith(".py"):
        return GraphModel(Path(file), load_graph(Path(file), name), options)
    if argument.endswith(".py"):
        raise InputError(f"model {argument!r}: name a graph in it, as in {argument}:graph")
    if is_saved_graph(argument):
        return GraphModel(Path(argument), load(argument), options)
    return OnnxModel(Path(argument), options)


def _look_up(option: str, kind: str, name: str, values: Mapping[str, df.Value]) -> df.Value:
    if name not in values:
        raise InputError(f"{option}: the graph has no {kind} {name!r}; {choices(name, values)}")
    return values[name]


def _setting(text: str, parameter: df.Value) -> Any:
    return text if isinstance(parameter.node.attributes["default"], str) else _literal(text)


def _literal(text: str) -> Any:
    """A number, truth value or list as Python writes it, and otherwise the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, TypeError, SyntaxError):
        return text


def _is_npy(text: str) -> bool:
    return text.lower().endswith(".npy")


def _array(text: str) -> Any:
    if not _is_npy(text):
        return _literal(text)
    try:
        return np.load(text, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"--initial: cannot read {text!r} as an array: {error}") from None
