"""`save` and `load`: a whole graph as an ONNX file, in a domain of our own.

Every node is written one way. Its operator's registered name is the op_type, its path is the name,
and each attribute is a tensor, a list of graphs, or JSON (see `plain`). Five more kinds of node
hold the rest, and keep the file free of cycles:

| op_type | Inputs | Holds |
| --- | --- | --- |
| Generic | the node's | its declaration |
| Python | the node's | its name, its output types and a class's settings |
| Feed | a Memorize's `previous`, and the value fed | nothing |
| Output | the value | the port's name and sample rate |
| MergePoint | the value | its name |

Nodes are listed after their inputs. Their metadata has `chosen`, a digit for each part of the path
that tells whether the user chose it. It may have `place`, their place in the graph's own order, and
`sample_rate`, the rate that they state for their audio.

The model's `doc_string`, if it has one, is the SHA-256 of the file with zeros in the digest's
place. It comes before the graph, so a truncated file cannot lose it.

The domain's version is the format's. A change to any built-in operator's name or attributes needs
a new version, a step here that reads the old one, and a sample file in tests/onnx/saved/.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import helper

import dataflow.onnx.translate
import dataflow.signal  # noqa: F401  (both register operators that a file may name)
from dataflow.actors.values import seal
from dataflow.errors import GraphError, InputError
from dataflow.flow.definition import PythonOperator
from dataflow.flow.memory import FED, MEMORIZE, PREVIOUS, Memorize
from dataflow.graph import attribute_json, generic
from dataflow.graph.bodies import BodySet
from dataflow.graph.graph import INPUT, PARAMETER, Graph
from dataflow.graph.names import CURRENT_SCOPE, NameScope, new_label, user_line
from dataflow.graph.node import Node, Value, unite
from dataflow.graph.operator import CONSTANT, constant
from dataflow.graph.order import sort_nodes, topological
from dataflow.graph.registry import OPERATORS
from dataflow.onnx import limits
from dataflow.onnx.content import read_file
from dataflow.onnx.model import DAMAGED, SAVED_DOMAIN, blaming
from dataflow.onnx.naming import PRODUCER
from dataflow.onnx.parse import check_extent, load_external_data, parse, subgraphs
from dataflow.onnx.python_nodes import Descriptions, Supplied
from dataflow.onnx.saved_attributes import check_attributes, check_bodies
from dataflow.onnx.storing import store, writing

FORMAT_VERSION = 1
_IR_VERSION = 10
_UNSIGNED = "sha256:" + "0" * 64


class SavedGraphError(GraphError, InputError):
    """A graph could not be loaded, and its file was refused. Either handler catches it."""


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write all of a graph to a file that `load` reads. Python nodes are saved by name."""
    with writing("save", graph, path):
        model = helper.make_model(
            _GraphSaver().graph(graph),
            opset_imports=[helper.make_opsetid(SAVED_DOMAIN, FORMAT_VERSION)],
            ir_version=_IR_VERSION,
            producer_name=PRODUCER,
            doc_string=_UNSIGNED,
        )
        helper.set_model_props(model, {"loop": graph.loop} if graph.loop else {})
        check_extent(model)  # a file that `load` would refuse must not replace one that it reads
        model.doc_string = _checksum(model.SerializeToString())
        store(model, path)


def _checksum(unsigned: bytes) -> str:
    return f"sha256:{hashlib.sha256(unsigned).hexdigest()}"


@attrs.define
class _GraphSaver:
    _names: dict[Value, str] = attrs.Factory(dict)
    _python: Descriptions = attrs.Factory(Descriptions)

    def graph(self, graph: Graph, depth: int = 0) -> onnx.GraphProto:
        limits.check_nesting(depth)
        ports = [value.node for value in (*graph.inputs.values(), *graph.parameters.values())]
        nodes = _feeding_order([*dict.fromkeys([*ports, *graph.nodes])])
        places = {node: place for place, node in enumerate(graph.nodes)}
        written = [self._node(node, graph, depth) for node in nodes]
        for node, proto in zip(nodes, written, strict=True):
            proto.metadata_props.add(key="place", value=str(places[node]))
        for node in nodes:
            if node.operator is MEMORIZE and len(node.inputs) > FED:
                written.append(self._proto("Feed", [node.outputs[PREVIOUS], node.inputs[FED]], {}))
        for port, value in graph.outputs.items():
            stated = {"port": port, "sample_rate": graph.output_rates.get(port)}
            written.append(self._proto("Output", [value], stated))
        for point, value in graph.merge_points.items():
            written.append(self._proto("MergePoint", [value], {"port": point}))
        return helper.make_graph(written, str(graph.name), [], [])

    def _node(self, node: Node, graph: Graph, depth: int) -> onnx.NodeProto:
        _check_sizes(node)
        operator, stated = node.operator.name, dict(node.attributes)
        if (declaration := generic.declaration_of(node)) is not None:
            operator, stated = "Generic", declaration
        elif isinstance(node.operator, PythonOperator):
            operator, stated = "Python", self._python.describe(node)
        elif node.operator is INPUT:
            stated["sample_rate"] = graph.input_rates.get(stated["port"])
        if node.bodies:
            stated["bodies"] = [self.graph(body, depth + 1) for body in node.bodies]
        try:
            proto = self._proto(operator, _given_at_first(node), stated)
        except GraphError as error:
            raise GraphError(f"{node}: {error}") from None
        proto.name = node.label.path
        chosen = "".join(str(int(label.chosen)) for label in node.label.lineage)
        proto.metadata_props.add(key="chosen", value=chosen)
        if node.sample_rate is not None:
            proto.metadata_props.add(key="sample_rate", value=repr(float(node.sample_rate)))
        for value in node.outputs:
            proto.output.append(self._names.setdefault(value, f"v{len(self._names)}"))
        return proto

    def _proto(
        self, operator: str, inputs: Sequence[Value], stated: Mapping[str, Any]
    ) -> onnx.NodeProto:
        proto = helper.make_node(
            operator, [self._names[v] for v in inputs], [], domain=SAVED_DOMAIN
        )
        proto.attribute.extend(helper.make_attribute(n, _written(n, a)) for n, a in stated.items())
        return proto


def _given_at_first(node: Node) -> tuple[Value, ...]:
    return node.inputs[:FED] if node.operator is MEMORIZE else node.inputs


def _feeding_order(nodes: Sequence[Node]) -> list[Node]:
    """Each node after those that it is made from. A Memorize is fed later."""
    sort_nodes(nodes)  # refuses a cycle with no Memorize
    return topological(nodes, lambda node: [value.node for value in _given_at_first(node)])


def _check_sizes(node: Node) -> None:
    for value in node.outputs if node.operator is not INPUT else ():
        if value.type.shape is not None:
            limits.check_tensor(str(node), value.shape, value.dtype.itemsize)


def _written(name: str, attribute: Any) -> Any:
    if name == "bodies":
        return attribute
    is_tensor = isinstance(attribute, np.ndarray) and attribute.dtype.char in "?bBhHiIlLqQefdFD"
    return (
        onnx.numpy_helper.from_array(attribute) if is_tensor else attribute_json.to_text(attribute)
    )


def is_saved_graph(path: str | os.PathLike[str]) -> bool:
    """False for a plain model, and for a file that cannot be read as either."""
    try:
        return _format_version(parse(read_file(Path(path), weights=False))) is not None
    except GraphError:
        return False


def _format_version(model: onnx.ModelProto) -> int | None:
    return next((each.version for each in model.opset_import if each.domain == SAVED_DOMAIN), None)


def load(
    path: str | os.PathLike[str],
    operators: Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any]] = (),
) -> Graph:
    """Read a graph that `save` wrote.

    `operators` supplies its Python nodes: a list of what `df.operator` made, or a dict of those by
    operator name or by node path. A class gets the settings that were saved, unless it has some.
    """
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f"load ({user_line()}): expected a path, got {type(path).__name__}")
    with blaming(f"saved graph {os.fspath(path)!r}", SavedGraphError):
        model = _checked(read_file(Path(path)))
        supplied = Supplied.checked(operators, _python_nodes(model.graph, ""))
        properties = {each.key: each.value for each in model.metadata_props}
        graph = Graph(model.graph.name, loop=properties.get("loop"))
        _GraphLoader(supplied, "", graph).read(model.graph)
        _restore_order(graph, model.graph)
    return graph


def _checked(content: bytes) -> onnx.ModelProto:
    model = parse(content)
    if (version := _format_version(model)) is None:
        raise GraphError("it is a plain ONNX model; open it with df.load_onnx")
    if not 1 <= version <= FORMAT_VERSION:
        raise GraphError(
            f"expected a format version up to {FORMAT_VERSION}, got {version}; "
            "upgrade trio-dataflow"
        )
    check_extent(model)
    if (stated := model.doc_string) and stated != _checksum(
        content.replace(stated.encode(), _UNSIGNED.encode(), 1)
    ):
        raise GraphError(
            "it is damaged, or was changed after it was saved: its checksum does not match; "
            "save the graph again"
        )
    load_external_data(model, None)
    return model


def _restore_order(graph: Graph, saved: onnx.GraphProto) -> None:
    """An edit leaves nodes out of order, and the schedule and the regions depend on that order."""
    stated = {node.name: _metadata(node) for node in saved.node}
    places = {path: int(each["place"]) for path, each in stated.items() if "place" in each}
    if places:
        ordered = sorted(graph.nodes, key=lambda node: places.get(node.label.path, len(places)))
        ordered[0].owner.reorder(ordered)


def _metadata(proto: onnx.NodeProto) -> dict[str, str]:
    return {each.key: each.value for each in proto.metadata_props}


def _python_nodes(graph: onnx.GraphProto, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for node in graph.node:
        if node.op_type == "Python":
            yield prefix + node.name, _attributes(node)
        for body in subgraphs(node):
            yield from _python_nodes(body, f"{prefix}{node.name}/{body.name}/")


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    def read(attribute: onnx.AttributeProto) -> Any:
        if attribute.HasField("t"):
            return seal(onnx.numpy_helper.to_array(attribute.t))
        return attribute.graphs or attribute_json.from_text(attribute.s)

    return {attribute.name: read(attribute) for attribute in node.attribute}


@attrs.define
class _GraphLoader:
    """Reads the main graph into `_graph`, or a body whose inputs are `_operands`."""

    _supplied: Supplied
    _prefix: str
    _graph: Graph | None = None
    _operands: list[Value] = attrs.Factory(list)
    _values: dict[str, Value] = attrs.Factory(dict)
    _scopes: dict[tuple[NameScope | None, str], NameScope] = attrs.Factory(dict)

    def read(self, graph: onnx.GraphProto) -> list[Value]:
        results = []
        for proto in graph.node:
            inputs, stated = self._inputs(proto), _attributes(proto)
            check_attributes(proto.name, proto.op_type, stated)
            if proto.op_type == "Feed":
                if inputs[0].node.operator is not MEMORIZE:
                    raise GraphError(f"it feeds {inputs[0].node}, which is no Memorize; {DAMAGED}")
                Memorize(inputs[0].node, inputs[0]).feed(inputs[1])
            elif proto.op_type == "Output":
                results += inputs
                if self._graph is not None:
                    self._graph.output(stated["port"], *inputs, sample_rate=stated["sample_rate"])
            elif proto.op_type == "MergePoint" and self._graph is not None:
                self._graph.merge_point(stated["port"], *inputs)
            elif proto.op_type in (INPUT.name, PARAMETER.name):
                self._values[proto.output[0]] = self._port(proto.op_type, stated)
            else:
                self._values.update(
                    zip(proto.output, self._node(proto, inputs, stated), strict=True)
                )
            if rate := _metadata(proto).get("sample_rate"):
                if not 0 < float(rate) < math.inf:
                    raise GraphError(f"node {proto.name!r} has the sample rate {rate}; {DAMAGED}")
                self._values[proto.output[0]].node.sample_rate = float(rate)
        return results

    def _inputs(self, proto: onnx.NodeProto) -> list[Value]:
        if unmade := [name for name in proto.input if name not in self._values]:
            raise GraphError(
                f"node {proto.name or proto.op_type!r} reads {unmade[0]!r}, which no node before "
                f"it makes, so a node is missing or some form a cycle; {DAMAGED}"
            )
        return [self._values[name] for name in proto.input]

    def _port(self, kind: str, stated: Mapping[str, Any]) -> Value:
        name, type_ = stated["port"], stated["type"]
        if self._graph is None:
            return self._operands.pop(0)
        if kind == PARAMETER.name:
            return self._graph.parameter(name, stated["default"], type_.dtype)
        names = stated.get("names")
        shape = names and [a or b for a, b in zip(names, type_.shape, strict=True)]
        return self._graph.input(
            name, shape or type_.shape, type_.dtype, sample_rate=stated["sample_rate"]
        )

    def _node(
        self, proto: onnx.NodeProto, inputs: list[Value], stated: dict[str, Any]
    ) -> tuple[Value, ...]:
        *outer, name = proto.name.split("/")
        if "bodies" in stated:
            stated["bodies"] = self._bodies(proto, inputs, stated)
        with self._inside(outer):
            if proto.op_type == "Generic":
                node = generic.restore(stated, inputs, name)
            elif proto.op_type == "Python":
                node = self._supplied.add(self._prefix + proto.name, stated, inputs, name)
            elif proto.op_type == CONSTANT.name:
                node = constant(stated["token"], object, name=name).node
            elif proto.op_type in OPERATORS:
                node = OPERATORS[proto.op_type].apply(inputs, stated, name)
                if len(node.input_ports) < len(inputs):  # NumPy would take one for its output
                    raise GraphError(f"{node} has too many inputs, {len(inputs)}; {DAMAGED}")
            else:
                raise GraphError(
                    f"node {proto.name!r} is of an unknown operator, {proto.op_type!r}; "
                    f"upgrade trio-dataflow, or {DAMAGED}"
                )
        if self._graph is not None:
            unite([self._graph.contents.members, node.owner], node)
        for label, chosen in zip(node.label.lineage, _metadata(proto)["chosen"], strict=True):
            label.chosen = chosen == "1"
        _check_sizes(node)
        return node.outputs

    def _bodies(
        self, proto: onnx.NodeProto, inputs: list[Value], stated: Mapping[str, Any]
    ) -> tuple[Graph, ...]:
        """Inputs that change with each iteration have the saved types. Others are the values."""
        ports = [node for node in stated["bodies"][0].node if node.op_type == INPUT.name]
        varying = stated.get("carried", 0) + stated.get("scanned", 0)
        steady = inputs[len(inputs) - len(ports) + varying :]
        traced = BodySet([*(_attributes(port)["type"] for port in ports[:varying]), *steady])
        for body in stated["bodies"]:
            prefix = f"{self._prefix}{proto.name}/{body.name}/"
            traced.trace(body.name, functools.partial(self._body, body, prefix))
        bodies = traced.close()[0]
        check_bodies(proto.name, proto.op_type, stated, [len(body.outputs) for body in bodies])
        for body, saved in zip(bodies, stated["bodies"], strict=True):
            _restore_order(body, saved)
        return bodies

    def _body(self, body: onnx.GraphProto, prefix: str, operands: list[Value]) -> list[Value]:
        return _GraphLoader(self._supplied, prefix, None, list(operands)).read(body)

    @contextlib.contextmanager
    def _inside(self, path: Iterable[str]) -> Iterator[None]:
        """In the call of the meta-operator at `path`."""
        entered = CURRENT_SCOPE.set(None)
        try:
            for name in path:
                if (key := (CURRENT_SCOPE.get(), name)) not in self._scopes:
                    self._scopes[key] = NameScope(new_label(name, name))
                CURRENT_SCOPE.set(self._scopes[key])
            yield
        finally:
            CURRENT_SCOPE.reset(entered)
