"""The graph. `Ports` has what it holds, and its queries and edits are functions of that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from dataflow.graph import alias, edit, join, nesting, query
from dataflow.graph.edit import Selection
from dataflow.graph.node import Node, Value
from dataflow.graph.order import sort_nodes
from dataflow.graph.ports import INPUT, LOOPS, PARAMETER, Ports
from dataflow.graph.query import Counts, NodeRef, Part
from dataflow.lazy import LazyModule

if TYPE_CHECKING:
    from dataflow.graph import drawing, pickling
else:
    drawing = LazyModule("dataflow.graph.drawing")
    pickling = LazyModule("dataflow.graph.pickling")

__all__ = ["INPUT", "LOOPS", "PARAMETER", "Graph"]


class Graph(Ports):
    """An editable description of a computation over streams of tokens.

    `loop="asyncio"` declares that its async nodes await asyncio libraries, and `"trio"` trio's.
    Where a node is wanted, one of its values or its path will do. An edit that would leave an
    illegal cycle, a dangling input or a type error is refused.
    """

    @property
    def values(self) -> tuple[Value, ...]:
        """The outputs of all its nodes."""
        return tuple(value for node in self.contents.members.nodes for value in node.outputs)

    @property
    def meta_operators(self) -> dict[str, Part]:
        """Each call of a meta-operator, at any depth, by path."""
        return {
            label.path: query.part_of(self, nodes) for label, nodes in query.scopes_of(self).items()
        }

    def node(self, path: str) -> Node:
        """The node at a path, which may lead into a body."""
        return query.node_at(self, path)

    def producer(self, value: Value) -> Node:
        """The node that makes a value."""
        return query.own_value(self, value).node

    def consumers(self, value: Value) -> tuple[Node, ...]:
        """The nodes that read a value, each once."""
        return tuple(self.contents.members.readers(query.own_value(self, value)))

    def predecessors(self, node: NodeRef, *, back_edges: bool = True) -> tuple[Node, ...]:
        """The nodes that it reads from. A back edge is one from a Memorize's `previous`."""
        values = query.edges(query.own_node(self, node).inputs, back_edges)
        return tuple(dict.fromkeys(value.node for value in values))

    def successors(self, node: NodeRef, *, back_edges: bool = True) -> tuple[Node, ...]:
        """The nodes that read from it."""
        return tuple(dict.fromkeys(query.successors(self, query.own_node(self, node), back_edges)))

    def roots(self) -> tuple[Node, ...]:
        """The nodes with no predecessor: inputs, parameters, constants and source nodes."""
        return tuple(node for node in self.contents.members.nodes if not node.inputs)

    def leaves(self) -> tuple[Node, ...]:
        """The nodes with no successor."""
        return tuple(node for node in self.contents.members.nodes if not self.successors(node))

    def sources(self) -> tuple[Value, ...]:
        """The values that are computed from no other."""
        return tuple(value for node in self.roots() for value in node.outputs)

    def sinks(self) -> tuple[Value, ...]:
        """The values that no node reads."""
        return tuple(value for value in self.values if not self.contents.members.readers(value))

    def has_path(self, source: NodeRef, target: NodeRef, *, back_edges: bool = True) -> bool:
        """Whether edges lead from one node or value to another. Each leads to itself."""
        goal = query.own_node(self, target)
        if not isinstance(source, Value):
            return goal in query.downstream(self, [query.own_node(self, source)], back_edges)
        values = query.edges([query.own_value(self, source)], back_edges)
        readers = [node for value in values for node in self.contents.members.readers(value)]
        return source is target or goal in query.downstream(self, readers, back_edges)

    def counts(self) -> Counts:
        """How many nodes, values and edges it has."""
        nodes = self.contents.members.nodes
        return Counts(
            nodes=len(nodes),
            values=sum(len(node.outputs) for node in nodes),
            edges=sum(len(node.inputs) for node in nodes),
            operators=dict(Counter(node.operator.name for node in nodes)),
        )

    def topological_order(self) -> tuple[Node, ...]:
        """Each node after those that it reads, back edges aside. Ties go to the older node."""
        return tuple(sort_nodes(self.nodes))

    def aliases(self, port: Value) -> frozenset[Value]:
        """The values that may share a buffer with `port`, itself included, in and out of bodies."""
        if not (isinstance(port, Value) and query.encloses(self, port.node.owner)):
            query.own_value(self, port)
        return alias.aliases(self.contents.members.nodes, port)

    def remove(self, nodes: Selection, *, bypass: bool = False) -> None:
        """Remove nodes that nothing else uses. With `bypass`, their users get their input."""
        edit.remove(self, nodes, bypass=bypass)

    def remove_value(self, value: Value) -> None:
        """Remove a value that no node reads, with the outputs and merge points that name it.

        Its node goes too, unless another of its values is in use.
        """
        edit.remove_value(self, value)

    def remove_output(self, name: str) -> None:
        """Stop delivering an output. Its value stays."""
        edit.remove_output(self, name)

    def replace(self, old: Selection, new: Any) -> Any:
        """Put other values in the place of some nodes' values, and remove those nodes.

        `new` is the values, or a function that makes them from the old inputs. They are returned.
        """
        return edit.replace(self, old, new)

    def insert(
        self, value: Value, build: Callable[[Value], Any], *, before: Selection | None = None
    ) -> Value:
        """Give the users of `value` `build(value)` instead: all of them, or the nodes `before`."""
        return edit.insert(self, value, build, before=before)

    def reconnect(self, node: NodeRef, port: int | str, value: Any) -> None:
        """Make one input of a node, given by number or name, read another value."""
        edit.reconnect(self, node, port, value)

    def prune(self) -> tuple[Node, ...]:
        """Remove and return the nodes that no output, merge point or Python node depends on."""
        return edit.prune(self)

    def wrap(self, nodes: Selection, name: str) -> Part:
        """Make some nodes and whole meta-operators, all of one level, into a meta-operator."""
        return nesting.wrap(self, nodes, name)

    def expand(self, path: str) -> tuple[Node, ...]:
        """Put a meta-operator's nodes in its place, and return them."""
        return nesting.expand(self, path)

    @property
    def merge_points(self) -> Mapping[str, Value]:
        """The value at each merge point, by name."""
        return MappingProxyType(self.contents.merge_points)

    def merge_point(self, name: str, value: Value) -> None:
        """Name a value, so that `join` connects another graph's input of that name to it."""
        join.merge_point(self, name, value)

    def move_merge_point(self, name: str, value: Value) -> None:
        """Point a merge point at another value. Graphs that are joined already stay as they are."""
        join.move_merge_point(self, name, value)

    def join(
        self,
        other: Graph,
        *,
        new_inputs: Iterable[str] = (),
        outputs: bool = True,
        name: str | None = None,
    ) -> dict[str, Value]:
        """Add a copy of another graph, and return the values of its outputs.

        Each of its inputs reads the merge point of that name, but for `new_inputs`, which become
        inputs here. A parameter of the same name and default is shared, and a merge point of the
        same name stays as it is here. With `name`, its nodes become a meta-operator.
        """
        return join.join(self, other, new_inputs=new_inputs, outputs=outputs, name=name)

    def draw(self, format: str = "svg", *, depth: int | None = None) -> str:
        """The text of an `"svg"`, `"mermaid"` or `"dot"` drawing.

        Meta-operators and bodies are boxes, down to `depth` levels. Deeper ones are single nodes.
        """
        return drawing.draw(self, format, depth)

    def __copy__(self) -> Self:
        return self.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        try:
            return pickling.loads, (pickling.dumps(self),)
        except Exception as error:
            raise TypeError(
                f"cannot pickle graph {self.name!r}: {error}; make locks, files and connections "
                "in a class node's `open`, or use df.save, and give df.load the Python nodes"
            ) from error

    def _repr_svg_(self) -> str | None:
        return drawing.for_notebook(self)
