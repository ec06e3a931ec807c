"""Edits. Each one is a transaction: it is applied, then checked, and undone if it is refused.

Values keep their identity through an edit, and their types follow it. The checks cover only what
lies downstream of the change.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from dataflow.errors import GraphError, choices
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, NodeSet
from dataflow.graph.operator import as_value
from dataflow.graph.order import needed_nodes, sort_nodes
from dataflow.graph.ports import INPUT, PARAMETER
from dataflow.graph.query import NodeRef, Part, Queries
from dataflow.graph.tracing import traced_by
from dataflow.graph.value import Value

Selection = NodeRef | Iterable[NodeRef]
"""One or more nodes. The path of a meta-operator stands for all of its nodes."""


class Edits(Queries):
    """An edit that would leave an illegal cycle, a dangling input or a type error is refused."""

    def remove(self, nodes: Selection, *, bypass: bool = False) -> None:
        """Remove nodes that nothing else uses. With `bypass`, their users get their input."""
        with self._editing("remove"):
            part = self._part(self._select(nodes))
            moves = dict.fromkeys(part.outputs, _through(part)) if bypass and part.outputs else {}
            self._discard(part.nodes)
            self._settle(self._redirect(moves))
            self._check_unused_now(part.nodes)

    def remove_value(self, value: Value) -> None:
        """Remove a value that no node reads, with the outputs and merge points that name it.

        Its node goes too, unless another of its values is in use.
        """
        with self._editing("remove_value"):
            node = self.producer(value)
            if readers := [each for each in self.consumers(value) if each is not node]:
                raise _dangling(value, str(readers[0]))
            named = False
            for ports in (self._outputs, self._merge_points):
                for name in [name for name, each in ports.items() if each is value]:
                    del ports[name]
                    named = True
            for name in self._output_rates.keys() - self._outputs.keys():
                del self._output_rates[name]
            if not (named and self._part([node]).outputs):
                self._discard([node])
                self._check_unused_now([node])

    def remove_output(self, name: str) -> None:
        """Stop delivering an output. Its value stays."""
        with self._editing("remove_output"):
            if name not in self._outputs:
                raise self._unknown("output", name, self._outputs)
            del self._outputs[name]
            self._output_rates.pop(name, None)

    def replace(self, old: Selection, new: Any) -> Any:
        """Put other values in the place of some nodes' values, and remove those nodes.

        `new` is the values, or a function that makes them from the old inputs. They are returned.
        """
        with self._editing("replace"):
            nodes = self._select(old)
            part = Part((*nodes,), nodes[0].inputs, nodes[0].outputs)
            if nodes[1:] or (isinstance(old, str) and old != nodes[0].path):
                part = self._part(nodes)
            self._discard(part.nodes)
            made = new(*part.inputs) if callable(new) else new
            self._settle(self._redirect(self._pair(part.outputs, made)))
            self._check_unused_now(part.nodes)
        return made

    def insert(
        self, value: Value, build: Callable[[Value], Any], *, before: Selection | None = None
    ) -> Value:
        """Give the users of `value` `build(value)` instead: all of them, or the nodes `before`."""
        with self._editing("insert"):
            readers = self.consumers(value)
            chosen = (
                readers if before is None else [n for n in self._select(before) if n in readers]
            )
            if before is not None and not chosen:
                paths = [reader.path for reader in readers]
                raise GraphError(f"before= has no reader of {value.path!r}; {choices('', paths)}")
            if not callable(build):
                raise GraphError(f"expected a function of one value, got {build!r}")
            moves = self._pair([value], build(value))
            if before is None:
                self._rename_values(moves)
            self._settle(_rewire(chosen, moves))
        return moves.get(value, value)

    def reconnect(self, node: NodeRef, port: int | str, value: Any) -> None:
        """Make one input of a node, given by number or name, read another value."""
        with self._editing("reconnect"):
            target = self._own_node(node)
            ports = target.input_ports
            if isinstance(port, str) and port in ports:
                port = ports.index(port)
            elif type(port) is not int or not 0 <= port < len(target.inputs):
                raise GraphError(f"{target} has no input {port!r}; {choices(port, ports)}")
            inputs = list(target.inputs)
            inputs[port] = self._adopt(value)
            target.rewire(inputs)
            self._settle([target])

    def prune(self) -> tuple[Node, ...]:
        """Remove and return the nodes that no output, merge point or Python node depends on."""
        with self._editing("prune"):
            named = (*self._outputs.values(), *self._merge_points.values())
            used = needed_nodes(self.nodes, named)
            unused = [n for n in self.nodes if n not in used and not is_port(n)]
            self._discard(unused)
        return tuple(unused)

    @contextlib.contextmanager
    def _editing(self, action: str) -> Iterator[None]:
        members, where = self._members, f"{action} on graph {self.name!r} ({user_line()})"
        if members.is_body:
            raise GraphError(f"{where}: a body cannot be edited; replace the node that holds it")
        outer, journal = members.journal, self._start_journal()
        members.journal = journal
        try:
            with traced_by(None):
                yield
        except BaseException as error:
            _undo(members, journal)
            if isinstance(error, GraphError):
                raise GraphError(f"{where} is refused: {error}") from error.__cause__
            raise
        else:
            if outer is not None:
                outer += journal
        finally:
            members.journal = outer

    def _start_journal(self) -> list[Callable[[], object]]:
        """The ports and names are few, so they are saved whole. Nodes are journaled one by one."""
        tables = [each for each in vars(self).values() if isinstance(each, dict)]
        journal: list[Callable[[], object]] = [functools.partial(setattr, self, "loop", self.loop)]
        for table in (*tables, self._members.names.suffixes):
            journal += [functools.partial(table.update, dict(table)), table.clear]
        return journal

    def _select(self, selection: Selection) -> list[Node]:
        one = isinstance(selection, Node | Value | str) or not isinstance(selection, Iterable)
        items: list[Any] = [selection] if one else [*selection]  # type: ignore[misc]
        scopes = {}
        if any(isinstance(item, str) for item in items):
            scopes = {label.path: nodes for label, nodes in self._scopes().items()}
        nodes: list[Node] = []
        for item in items:
            nodes += (
                scopes[item] if isinstance(item, str) and item in scopes else [self._own_node(item)]
            )
        if not nodes:
            raise GraphError("expected one or more nodes, got none")
        return list(dict.fromkeys(nodes))

    def _adopt(self, value: Any) -> Value:
        if value is None or isinstance(value, Node | tuple):
            raise GraphError(f"expected one value, got {value!r}; a node's values are its .outputs")
        return self.include(as_value(value))

    def _pair(self, old: Sequence[Value], made: Any) -> dict[Value, Value]:
        """None stands for a value that nothing uses."""
        new = made if isinstance(made, tuple) else () if made is None else (made,)
        if len(new) != len(old):
            paths = [value.path for value in old]
            raise GraphError(f"expected one value for each of {paths}, got {len(new)}")
        return {a: self._adopt(b) for a, b in zip(old, new, strict=True) if b is not None}

    def _discard(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._members.discard(node)
            if is_port(node):
                for ports in (self._inputs, self._parameters, self._input_rates):
                    ports.pop(node.attributes["port"], None)

    def _redirect(self, moves: Mapping[Value, Value]) -> list[Node]:
        self._rename_values(moves)
        return _rewire([node for value in moves for node in self._members.readers(value)], moves)

    def _rename_values(self, moves: Mapping[Value, Value]) -> None:
        for ports in (self._outputs, self._merge_points):
            ports.update({name: moves[value] for name, value in ports.items() if value in moves})

    def _check_unused_now(self, removed: Iterable[Node]) -> None:
        names = {value: f"merge point {name!r}" for name, value in self._merge_points.items()}
        names |= {value: f"output {name!r}" for name, value in self._outputs.items()}
        for value in (value for node in removed for value in node.outputs):
            if users := [
                *map(str, self._members.readers(value)),
                *filter(None, [names.get(value)]),
            ]:
                raise _dangling(value, users[0])

    def _settle(self, rewired: Collection[Node]) -> None:
        """Refuse a cycle through the rewired nodes, and derive again whatever they change."""
        stale = set(rewired)
        for node in sort_nodes(list(self._downstream(rewired, back_edges=False))):
            if node in stale and self._derive(node):
                stale.update(self.successors(node))

    def _derive(self, node: Node) -> bool:
        """Whether anything about the node's values has changed."""
        trial = _trial(node)
        changes: list[tuple[object, str, object]] = []
        if trial.is_static != node.is_static:
            changes.append((node, "is_static", trial.is_static))
        for value, derived in zip(node.outputs, trial.outputs, strict=True):
            if derived.type != value.type or derived.known is not value.known:
                changes += [(value, "type", derived.type), (value, "known", derived.known)]
        assert self._members.journal is not None
        for holder, field, new in changes:
            undo = functools.partial(setattr, holder, field, getattr(holder, field))
            self._members.journal.append(undo)
            setattr(holder, field, new)
        return bool(changes)


def is_port(node: Node) -> bool:
    return node.operator is INPUT or node.operator is PARAMETER


def _trial(node: Node) -> Node:
    """A stand-in for the node, derived from its present inputs."""
    # A Memorize's rule sees only its initial value, since it is fed later.
    seen = len(node.inputs) if node.operator.delayed_output is None else 1
    trial = attrs.evolve(node, inputs=node.inputs[:seen])
    try:
        node.operator.derive(trial)
    except GraphError as error:
        raise GraphError(f"{node}: {error}") from None
    for fed in node.inputs[seen:]:
        if not fed.type.overlaps(held := node.outputs[0].type):
            raise GraphError(f"{node}: it holds {held}, but would be fed {fed.type}")
    return trial


def _rewire(readers: Iterable[Node], moves: Mapping[Value, Value]) -> list[Node]:
    nodes = list(dict.fromkeys(readers))
    for node in nodes:
        node.rewire(moves.get(value, value) for value in node.inputs)
    return nodes


def _through(part: Part) -> Value:
    """The input that a bypass leads from: the one stream among constants and parameters."""
    streams = [value for value in part.inputs if not value.node.is_static] or part.inputs
    if len(streams) != 1 or len(part.outputs) != 1:
        raise GraphError(
            f"a bypass needs one value in and one out, but {part.nodes[0]} has "
            f"{[v.path for v in streams]} and {[v.path for v in part.outputs]}; use replace"
        )
    return streams[0]


def _dangling(value: Value, user: str) -> GraphError:
    return GraphError(
        f"{user} would be left without {value.path!r}, from {value.node}; "
        "remove or reconnect that first, or use replace"
    )


def _undo(members: NodeSet, journal: Sequence[Callable[[], object]]) -> None:
    members.journal = None
    for undo in reversed(journal):
        undo()
    members.nodes = dict(sorted(members.nodes.items(), key=lambda item: item[1]))
