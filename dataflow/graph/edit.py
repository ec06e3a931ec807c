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
from dataflow.graph.node import Node, NodeSet, Value
from dataflow.graph.operator import as_value
from dataflow.graph.order import needed_nodes, sort_nodes
from dataflow.graph.ports import INPUT, PARAMETER, Ports
from dataflow.graph.query import (
    NodeRef,
    Part,
    downstream,
    own_node,
    own_value,
    part_of,
    scopes_of,
    successors,
    unknown,
)
from dataflow.graph.symbols import forget_sizes
from dataflow.graph.tracing import traced_by

Selection = NodeRef | Iterable[NodeRef]
"""One or more nodes. The path of a meta-operator stands for all of its nodes."""


def remove(graph: Ports, nodes: Selection, *, bypass: bool = False) -> None:
    with editing(graph, "remove"):
        part = part_of(graph, select(graph, nodes))
        moves = dict.fromkeys(part.outputs, _through(part)) if bypass and part.outputs else {}
        _discard(graph, part.nodes)
        settle(graph, _redirect(graph, moves))
        _check_unused_now(graph, part.nodes)


def remove_value(graph: Ports, value: Value) -> None:
    with editing(graph, "remove_value"):
        node = own_value(graph, value).node
        if readers := [each for each in _consumers(graph, value) if each is not node]:
            raise _dangling(value, str(readers[0]))
        named = False
        for ports in (graph.contents.outputs, graph.contents.merge_points):
            for name in [name for name, each in ports.items() if each is value]:
                del ports[name]
                named = True
        for name in graph.contents.output_rates.keys() - graph.contents.outputs.keys():
            del graph.contents.output_rates[name]
        if not (named and part_of(graph, [node]).outputs):
            _discard(graph, [node])
            _check_unused_now(graph, [node])


def remove_output(graph: Ports, name: str) -> None:
    with editing(graph, "remove_output"):
        if name not in graph.contents.outputs:
            raise unknown(graph, "output", name, graph.contents.outputs)
        del graph.contents.outputs[name]
        graph.contents.output_rates.pop(name, None)


def replace(graph: Ports, old: Selection, new: Any) -> Any:
    with editing(graph, "replace"):
        nodes = select(graph, old)
        part = Part((*nodes,), nodes[0].inputs, nodes[0].outputs)
        if nodes[1:] or (isinstance(old, str) and old != nodes[0].path):
            part = part_of(graph, nodes)
        _discard(graph, part.nodes)
        made = new(*part.inputs) if callable(new) else new
        settle(graph, _redirect(graph, _pair(graph, part.outputs, made)))
        _check_unused_now(graph, part.nodes)
    return made


def insert(
    graph: Ports, value: Value, build: Callable[[Value], Any], *, before: Selection | None = None
) -> Value:
    with editing(graph, "insert"):
        readers = _consumers(graph, value)
        chosen = readers if before is None else [n for n in select(graph, before) if n in readers]
        if before is not None and not chosen:
            paths = [reader.path for reader in readers]
            raise GraphError(f"before= has no reader of {value.path!r}; {choices('', paths)}")
        if not callable(build):
            raise GraphError(f"expected a function of one value, got {build!r}")
        moves = _pair(graph, [value], build(value))
        if before is None:
            _rename_values(graph, moves)
        settle(graph, _rewire(chosen, moves))
    return moves.get(value, value)


def reconnect(graph: Ports, node: NodeRef, port: int | str, value: Any) -> None:
    with editing(graph, "reconnect"):
        target = own_node(graph, node)
        ports = target.input_ports
        if isinstance(port, str) and port in ports:
            port = ports.index(port)
        elif type(port) is not int or not 0 <= port < len(target.inputs):
            raise GraphError(f"{target} has no input {port!r}; {choices(port, ports)}")
        inputs = list(target.inputs)
        inputs[port] = adopt(graph, value)
        target.rewire(inputs)
        settle(graph, [target])


def prune(graph: Ports) -> tuple[Node, ...]:
    with editing(graph, "prune"):
        named = (*graph.contents.outputs.values(), *graph.contents.merge_points.values())
        used = needed_nodes(graph.nodes, named)
        unused = [n for n in graph.nodes if n not in used and not is_port(n)]
        _discard(graph, unused)
    return tuple(unused)


@contextlib.contextmanager
def editing(graph: Ports, action: str) -> Iterator[None]:
    members, where = graph.contents.members, f"{action} on graph {graph.name!r} ({user_line()})"
    if members.is_body:
        raise GraphError(f"{where}: a body cannot be edited; replace the node that holds it")
    outer, journal = members.journal, _start_journal(graph)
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


def _start_journal(graph: Ports) -> list[Callable[[], object]]:
    """The ports and names are few, so they are saved whole. Nodes are journaled one by one."""
    tables = [each for each in attrs.astuple(graph.contents, recurse=False) if type(each) is dict]
    journal: list[Callable[[], object]] = [functools.partial(setattr, graph, "loop", graph.loop)]
    for table in (*tables, graph.contents.members.names.suffixes):
        journal += [functools.partial(table.update, dict(table)), table.clear]
    return journal


def select(graph: Ports, selection: Selection) -> list[Node]:
    one = isinstance(selection, Node | Value | str) or not isinstance(selection, Iterable)
    items: list[Any] = [selection] if one else [*selection]  # type: ignore[misc]
    scopes = {}
    if any(isinstance(item, str) for item in items):
        scopes = {label.path: nodes for label, nodes in scopes_of(graph).items()}
    nodes: list[Node] = []
    for item in items:
        nodes += (
            scopes[item] if isinstance(item, str) and item in scopes else [own_node(graph, item)]
        )
    if not nodes:
        raise GraphError("expected one or more nodes, got none")
    return list(dict.fromkeys(nodes))


def adopt(graph: Ports, value: Any) -> Value:
    if value is None or isinstance(value, Node | tuple):
        raise GraphError(f"expected one value, got {value!r}; a node's values are its .outputs")
    return graph.include(as_value(value))


def _pair(graph: Ports, old: Sequence[Value], made: Any) -> dict[Value, Value]:
    """None stands for a value that nothing uses."""
    new = made if isinstance(made, tuple) else () if made is None else (made,)
    if len(new) != len(old):
        paths = [value.path for value in old]
        raise GraphError(f"expected one value for each of {paths}, got {len(new)}")
    return {a: adopt(graph, b) for a, b in zip(old, new, strict=True) if b is not None}


def _discard(graph: Ports, nodes: Iterable[Node]) -> None:
    for node in nodes:
        graph.contents.members.discard(node)
        if is_port(node):
            forget_sizes(graph.nodes if "names" in node.attributes else ())
            for ports in (
                graph.contents.inputs,
                graph.contents.parameters,
                graph.contents.input_rates,
            ):
                ports.pop(node.attributes["port"], None)


def _redirect(graph: Ports, moves: Mapping[Value, Value]) -> list[Node]:
    _rename_values(graph, moves)
    return _rewire(
        [node for value in moves for node in graph.contents.members.readers(value)], moves
    )


def _rename_values(graph: Ports, moves: Mapping[Value, Value]) -> None:
    for ports in (graph.contents.outputs, graph.contents.merge_points):
        ports.update({name: moves[value] for name, value in ports.items() if value in moves})


def _check_unused_now(graph: Ports, removed: Iterable[Node]) -> None:
    names = {value: f"merge point {name!r}" for name, value in graph.contents.merge_points.items()}
    names |= {value: f"output {name!r}" for name, value in graph.contents.outputs.items()}
    for value in (value for node in removed for value in node.outputs):
        if users := [
            *map(str, graph.contents.members.readers(value)),
            *filter(None, [names.get(value)]),
        ]:
            raise _dangling(value, users[0])


def settle(graph: Ports, rewired: Collection[Node]) -> None:
    """Refuse a cycle through the rewired nodes, and derive again whatever they change."""
    stale = set(rewired)
    for node in sort_nodes(list(downstream(graph, rewired, back_edges=False))):
        forget_sizes([node])
        varies = any(None in (value.type.shape or ()) for value in node.inputs)
        if (node in stale or (varies and node.operator.has_plain_rule)) and _derive(graph, node):
            stale.update(successors(graph, node))


def _derive(graph: Ports, node: Node) -> bool:
    """Whether anything about the node's values has changed."""
    trial = _trial(node)
    changes: list[tuple[object, str, object]] = []
    if trial.is_static != node.is_static:
        changes.append((node, "is_static", trial.is_static))
    for value, derived in zip(node.outputs, trial.outputs, strict=True):
        if derived.type != value.type or derived.known is not value.known:
            changes += [(value, "type", derived.type), (value, "known", derived.known)]
    assert graph.contents.members.journal is not None
    for holder, field, new in changes:
        undo = functools.partial(setattr, holder, field, getattr(holder, field))
        graph.contents.members.journal.append(undo)
        setattr(holder, field, new)
    return bool(changes)


def _consumers(graph: Ports, value: Value) -> list[Node]:
    return graph.contents.members.readers(own_value(graph, value))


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
    forget_sizes(members.nodes)
