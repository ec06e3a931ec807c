"""A model's weights by name: as parameters of a graph, and written back to a file."""

from __future__ import annotations

import fnmatch
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import onnx

from dataflow.errors import GraphError, InputError, choices
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.ports import Ports
from dataflow.graph.tokens import conform
from dataflow.graph.tracing import TRACER
from dataflow.graph.types import Array, type_of
from dataflow.onnx.model import ModelBody, ModelFile
from dataflow.onnx.parse import with_weights
from dataflow.onnx.read import read_model
from dataflow.onnx.storing import store

_MOST_LISTED = 40


@attrs.frozen(eq=False)
class Weight:
    array: Array
    tensor: onnx.TensorProto


def find_weights(model: ModelFile) -> dict[str, Weight]:
    """The floats among initializers, and Constant nodes of several. A repeated name gets `#2`."""
    found: dict[str, Weight] = {}
    for name, weight in _weights_in(model.body, model.proto.graph):
        if weight.array.dtype.kind == "f":
            names = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
            found[next(each for each in names if each not in found)] = weight
    return found


def _weights_in(body: ModelBody, graph: onnx.GraphProto) -> Iterator[tuple[str, Weight]]:
    for tensor in graph.initializer:
        if tensor.name in body.weights:
            yield tensor.name, Weight(body.weights[tensor.name], tensor)
    for node in body.nodes:
        for attribute in node.proto.attribute:
            held = node.attributes[attribute.name]
            if isinstance(held, ModelBody):
                yield from _weights_in(held, attribute.g)
            elif node.operator == "Constant" and isinstance(held, np.ndarray) and held.size > 1:
                yield node.outputs[0], Weight(held, attribute.t)


def matching(model: ModelFile, patterns: Iterable[str] | str) -> dict[str, Array]:
    """The weights that any of the shell patterns fits. A fragile one needs its exact name."""
    is_list = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed = list(patterns) if is_list else [patterns]
    if not all(isinstance(pattern, str) for pattern in listed):
        raise GraphError(f"trainable= takes patterns such as ['decoder.*'], got {patterns!r}")
    weights, fragile = find_weights(model), _fragile(model.body, {})
    chosen: dict[str, Array] = {}
    for pattern in map(str, listed):
        fitting = [n for n in weights if n == pattern or fnmatch.fnmatchcase(n, pattern)]
        if not fitting:
            raise GraphError(
                f"trainable= has {pattern!r}, which fits none of its {len(weights)} weights of "
                f"floats; write * for any text, and {_among(pattern, weights)}"
            )
        chosen |= {
            name: weights[name].array
            for name in fitting
            if name == pattern or id(weights[name].array) not in fragile
        }
    return chosen


def _fragile(body: ModelBody, outer: Mapping[str, Any]) -> set[int]:
    """The ids of the arrays that one step of training may make the model give NaN for.

    A whole exponent that turns fractional has no power of a negative base. The variance of a batch
    normalisation may turn negative, and so may the epsilon under a root or a logarithm.
    """
    arrays, found = {**outer, **body.weights}, set()
    rooted = {node.inputs[0] for node in body.nodes if node.operator in ("Sqrt", "Log", "Pow")}
    for node in body.nodes:
        read = [arrays.get(name) for name in node.inputs]
        if node.operator == "Constant":
            arrays[node.outputs[0]] = node.attributes.get("value")
        elif node.operator in ("Identity", "Cast", "CastLike"):
            arrays[node.outputs[0]] = read[0]
        elif node.operator == "Pow" and read[1] is not None and (read[1] == read[1].round()).all():
            found.add(id(read[1]))
        elif node.operator == "BatchNormalization":
            found.add(id(read[4]))
        elif node.operator in ("Add", "Max", "Clip") and node.outputs[0] in rooted:
            found.update(id(each) for each in read if each is not None and each.size == 1)
        for inner in node.bodies:
            found |= _fragile(inner, arrays)
    return found


def _among(wrong: object, names: Iterable[str]) -> str:
    first = list(itertools.islice(names, _MOST_LISTED + 1))
    more = ", or the rest of the model's .weights" if first[_MOST_LISTED:] else ""
    return choices(wrong, first[:_MOST_LISTED]) + more


class Lifter:
    """Makes a value of a weight when a node first reads it: a parameter if it is trainable."""

    def __init__(self, trainable: Mapping[str, Array], operands: Iterable[Value]) -> None:
        self._names = {id(array): name for name, array in trainable.items()}
        self._operands = list(operands)

    def __call__(self, array: Array) -> Value:
        name = self._names.get(id(array))
        if name is None:
            return constant(array)
        graph = self._graph()
        if name not in graph.parameters:
            return graph.parameter(name, array)
        held = graph.defaults[name]
        if type_of(held) != type_of(array) or not np.array_equal(held, array, equal_nan=True):
            raise GraphError(
                f"its trainable weight {name!r} is already a parameter of graph {graph.name!r}, "
                "with another value; leave it out of trainable=, or rename that parameter"
            )
        return graph.parameters[name]

    def _graph(self) -> Ports:
        values, tracer = list(self._operands), TRACER.get()
        while tracer is not None:
            values += [*tracer.captures, *tracer.operands]
            tracer = tracer.parent
        for owner in (value.node.owner for value in values):
            if isinstance(owner.graph, Ports) and not owner.is_body:
                return owner.graph
        raise GraphError(
            "its trainable weights need a graph to be parameters of, and none of its inputs "
            "belongs to one; give it a value that comes from graph.input or graph.constant"
        )


def save_weights(model: ModelFile, path: str | os.PathLike[str], given: Mapping[str, Any]) -> None:
    if not isinstance(path, str | os.PathLike) or not isinstance(given, Mapping):
        raise InputError(
            "save takes a path and then weights in a dict by name, got "
            f"{type(path).__name__} and {type(given).__name__}"
        )
    copy = with_weights(model.proto, model.large)
    weights = find_weights(read_model(copy))
    for name, array in given.items():
        if name not in weights:
            raise InputError(
                f"model {model.path!r} has no weight {name!r}; {_among(name, weights)}"
            )
        old = weights[name]
        new = conform(f"weight {name!r}", type_of(old.array), array)
        old.tensor.CopyFrom(onnx.numpy_helper.from_array(new, old.tensor.name))
    store(copy, path)
