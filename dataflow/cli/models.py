"""The command's MODEL: an ONNX file, or a graph in a Python file."""

from __future__ import annotations

import ast
import inspect
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs

import dataflow as df
from dataflow.cli.feeds import Feed
from dataflow.cli.options import ModelOptions
from dataflow.errors import DataflowError, GraphError, InputError, choices
from dataflow.graph.types import Array, TokenType
from dataflow.onnx.ports import likely_state


class OnnxModel:
    """Its graph is built around the feeds, so the program takes their blocks."""

    takes_chunks = False

    def __init__(self, path: Path, options: ModelOptions) -> None:
        self.path = path
        self.parameters: dict[str, Any] = {}
        self._operator = df.load_onnx(
            path,
            state=options.state,
            constants={name: _literal(text) for name, text in options.settings.items()},
            shapes=options.shapes,
        )
        self.inputs = self._operator.inputs
        self.outputs = self._operator.outputs

    def graph(self, feeds: Mapping[str, Feed]) -> df.Graph:
        graph = df.Graph(self.path.stem)
        made = self._operator(*(feeds[port].attach(graph, port) for port in self.inputs))
        results = made if isinstance(made, tuple) else (made,)
        for name, value in zip(self.outputs, results, strict=True):
            graph.output(name, value)
        return graph

    def tokens(self, feed: Feed, blocks: Iterable[Array]) -> Iterable[Any]:
        return blocks

    def remedy(self, unfed: Mapping[str, TokenType]) -> str:
        state = {name: output for output, name in likely_state(self.outputs, unfed).items()}
        guess = (f"--state {state[n]}:{n}" if n in state else f"--set {n}=VALUE" for n in unfed)
        return f"try `{' '.join(guess)}`, or give an input a file with NAME=FILE"


class PythonModel:
    """Its graph has its own inputs, so each feed runs ahead of it as a small program."""

    takes_chunks = True

    def __init__(self, path: Path, name: str, options: ModelOptions) -> None:
        if options.state:
            raise InputError("--state is for ONNX models; a graph wires its own, so leave it out")
        self.path = path
        self._graph = graph = _load_graph(path, name)
        self.outputs = {port: value.type for port, value in graph.outputs.items()}
        self.inputs = {port: value.type for port, value in graph.inputs.items()}
        for port, shape in options.shapes.items():
            declared = _look_up("--shape", "input", port, graph.inputs).type
            if not declared.is_array or not declared.admits_shape(shape):
                raise InputError(f"--shape: input {port!r} takes {declared}, got {shape}")
            self.inputs[port] = attrs.evolve(declared, shape=shape)
        self.parameters = {
            key: _setting(text, _look_up("--set", "parameter", key, graph.parameters))
            for key, text in options.settings.items()
        }

    def graph(self, feeds: Mapping[str, Feed]) -> df.Graph:
        return self._graph

    def tokens(self, feed: Feed, blocks: Iterable[Array]) -> Iterator[Any]:
        cutter = df.Graph("feed")
        cutter.output("tokens", feed.attach(cutter, "blocks"))
        with df.compile(cutter, backend="numpy").open_static_stream() as stream:
            for block in blocks:
                yield from stream.step({"blocks": block})["tokens"]
            yield from stream.finish()["tokens"]

    def remedy(self, unfed: Mapping[str, TokenType]) -> str:
        return f"add `{' '.join(f'{port}=FILE' for port in unfed)}`"


Model: TypeAlias = OnnxModel | PythonModel


def open_model(argument: str, options: ModelOptions) -> Model:
    file, _, name = argument.rpartition(":")
    if file.endswith(".py"):
        return PythonModel(Path(file), name, options)
    if argument.endswith(".py"):
        raise InputError(f"model {argument!r}: name a graph in it, as in {argument}:graph")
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


def _load_graph(path: Path, name: str) -> df.Graph:
    where = f"model {f'{path}:{name}'!r}"
    if not path.is_file():
        raise GraphError(f"{where}: there is no file {str(path)!r}; check the path")
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` does
    try:
        names = runpy.run_path(str(path))
        if name not in names:
            public = [key for key, each in names.items() if _may_be_model(each)]
            raise GraphError(f"{where}: the file defines no {name!r}; {choices(name, public)}")
        graph = names[name]() if callable(names[name]) else names[name]
    except DataflowError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {each.lineno}" for each in frames if each.filename == str(path)]
        raise GraphError(
            f"{where}: building it raised {type(error).__name__}{''.join(lines[-1:])}: {error}"
        ) from error
    if not isinstance(graph, df.Graph):
        raise GraphError(
            f"{where}: expected a df.Graph or a function that returns one, "
            f"got {type(graph).__name__}"
        )
    return graph


def _may_be_model(candidate: object) -> bool:
    return isinstance(candidate, df.Graph) or inspect.isfunction(candidate)
