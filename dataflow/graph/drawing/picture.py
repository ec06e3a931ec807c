"""What a drawing shows, in any format: vertices in nested boxes, and arrows between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, TypeAlias

import attrs

from dataflow.graph.names import Label, printable
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import CONSTANT
from dataflow.graph.order import sort_nodes
from dataflow.graph.ports import INPUT, PARAMETER, Ports

Kind: TypeAlias = Literal["port", "static", "node", "memorize", "meta"]
FILLS: dict[Kind, str] = {
    "port": "#dcecfb",
    "static": "#eeeeee",
    "node": "#ffffff",
    "memorize": "#fdeec2",
    "meta": "#e6e0f5",
}
_LONGEST_LINE = 48


@attrs.frozen(eq=False)
class Vertex:
    key: str
    kind: Kind
    lines: tuple[str, ...]


@attrs.frozen(eq=False)
class Box:
    key: str
    title: str
    members: list[Vertex | Box] = attrs.Factory(list)


@attrs.frozen
class Arrow:
    source: Vertex
    target: Vertex
    initial: int = 0
    """The tokens that a back edge starts with."""
    is_dotted: bool = False
    """Whether it crosses the boundary of a body."""

    @property
    def caption(self) -> str:
        return f"{self.initial} initial token{'s' * (self.initial > 1)}" if self.initial else ""


@attrs.frozen(eq=False)
class Picture:
    root: Box
    vertices: list[Vertex] = attrs.Factory(list)
    arrows: dict[Arrow, None] = attrs.Factory(dict)


def picture_of(graph: Ports, depth: int | None) -> Picture:
    picture = Picture(Box("graph", _line(graph.name)))
    _Painter(picture, graph, picture.root, depth).paint()
    return picture


class _Painter:
    """Adds one graph or body to a picture."""

    def __init__(self, picture: Picture, graph: Ports, box: Box, depth: int | None) -> None:
        self._picture, self._graph, self._box, self._depth = picture, graph, box, depth
        self._boxes: dict[Label, Box] = {}
        self._collapsed: dict[Label, Vertex] = {}
        self._vertices: dict[Node, Vertex] = {}
        """Where each node's values leave from."""
        self._nodes = sort_nodes(graph.nodes)
        self._hidden = self._find_hidden()

    def paint(self) -> tuple[list[Vertex], list[Vertex]]:
        """Return the vertices of the graph's inputs, and those of its outputs."""
        shown = [node for node in self._nodes if node not in self._hidden]
        entries = {node: self._place(node) for node in shown}
        self._vertices = entries | self._vertices
        for node in shown:
            for value in node.inputs:
                self._connect(value, entries[node])
        outputs = []
        for name, value in self._graph.outputs.items():
            outputs.append(self._vertex(self._box, "port", name, value.type.brief))
            self._connect(value, outputs[-1])
        inputs = (value.node for value in self._graph.inputs.values())
        return [entries[node] for node in inputs if node in entries], outputs

    def _find_hidden(self) -> set[Node]:
        """Unnamed constants are written on their readers, and a body's unread inputs left out."""
        read = {value for node in self._nodes for value in node.inputs}
        given = set(self._graph.outputs.values())
        hidden: set[Node] = set()
        for node in self._nodes:
            record = node.operator
            if given.intersection(node.outputs):
                continue
            if record is INPUT and node.owner.is_body and read.isdisjoint(node.outputs):
                hidden.add(node)
            elif node.is_static and not (node.label.chosen or record.binds_late or node.bodies):
                is_literal = all(value.node in hidden for value in node.inputs)
                hidden.update([node] if is_literal else [])
        return hidden

    def _place(self, node: Node) -> Vertex:
        box, scopes = self._box, node.label.lineage[:-1]
        for level, label in enumerate(scopes):
            if level == self._depth:
                if label not in self._collapsed:
                    self._collapsed[label] = self._vertex(box, "meta", label.name)
                return self._collapsed[label]
            if label not in self._boxes:
                self._boxes[label] = self._open(box, label.name)
            box = self._boxes[label]
        left = None if self._depth is None else self._depth - len(scopes)
        if not node.bodies or left == 0:
            return self._vertex(box, _kind(node), *self._describe(node))
        return self._place_bodies(node, self._open(box, node.label.name), left and left - 1)

    def _place_bodies(self, node: Node, box: Box, depth: int | None) -> Vertex:
        """The node's inputs enter above its bodies, and its results leave below them."""
        title, types, *literals = self._describe(node)
        top = self._vertex(box, "node", title, *literals)
        ports = [
            _Painter(self._picture, body, self._open(box, body.name), depth).paint()
            for body in node.bodies
        ]
        bottom = self._vertices[node] = self._vertex(box, "node", "results", types)
        for inputs, outputs in ports:
            links = [*((top, each) for each in inputs), *((each, bottom) for each in outputs)]
            self._picture.arrows.update({Arrow(*link, is_dotted=True): None for link in links})
        return top

    def _describe(self, node: Node) -> Iterator[str]:
        name, kind = node.label.name, node.operator.name
        if node.operator is INPUT or node.operator is PARAMETER:
            yield node.attributes["port"]
        else:
            yield name if name.startswith(kind) else f"{name}: {kind}"
        yield ", ".join(dict.fromkeys(value.type.brief for value in node.outputs))
        literals = [_literal(value) for value in node.inputs if value.node in self._hidden]
        if literals:
            yield ("from " if _kind(node) == "memorize" else "with ") + ", ".join(literals)

    def _connect(self, value: Value, target: Vertex) -> None:
        source, initial = self._vertices.get(value.node), 0
        if source is None or (source is target and source.kind == "meta"):
            return
        if value.is_delayed:
            initial = value.node.operator.rates(value.node).initial[value.index]
        self._picture.arrows[Arrow(source, target, initial)] = None

    def _vertex(self, box: Box, kind: Kind, *lines: str) -> Vertex:
        vertices = self._picture.vertices
        vertices.append(Vertex(f"n{len(vertices)}", kind, tuple(map(_line, filter(None, lines)))))
        box.members.append(vertices[-1])
        return vertices[-1]

    def _open(self, parent: Box, title: str) -> Box:
        box = Box(f"{parent.key}_{len(parent.members)}", _line(title))
        parent.members.append(box)
        return box


def _kind(node: Node) -> Kind:
    if node.operator is INPUT:
        return "port"
    if node.operator is PARAMETER or node.operator is CONSTANT:
        return "static"
    return "node" if node.operator.delayed_output is None else "memorize"


def _literal(value: Value) -> str:
    return (
        str(value.known) if value.known is not None and not value.known.ndim else value.type.brief
    )


def _line(text: object) -> str:
    line = printable(text)
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."
