"""From a path that a user names to the nodes that a reset or an interrupt acts on."""

from __future__ import annotations

from collections.abc import Iterable

from dataflow.compiler.plan import Plan
from dataflow.errors import GraphError, choices
from dataflow.flow.generation.replies import step_paths
from dataflow.flow.timing import INTERRUPT
from dataflow.graph.bodies import live_nodes
from dataflow.graph.graph import INPUT
from dataflow.graph.node import Node, Value, nested_nodes
from dataflow.reach import reachable


def named_paths(plan: Plan, path: str | None) -> set[str]:
    """The node at `path`, or all those within the meta-operator there. None names every node."""
    paths = [node.path for node in nested_nodes(_nodes(plan))]
    found = {each for each in paths if path is None or _is_within(each, path)}
    if path is not None and not found:
        outermost = dict.fromkeys(each.split("/")[0] for each in paths)
        raise GraphError(
            f"graph {plan.graph.name!r} has no node {path!r} that fires; "
            + choices(path, list(outermost)[:30])
        )
    return found


def controlled_paths(plan: Plan, path: str | None) -> set[str]:
    """As `named_paths`, less the nodes of a step of `generate`, which sees to those itself."""
    if not (found := named_paths(plan, path) - plan.derive(_step_paths)) and path is not None:
        raise GraphError(f"{path!r} is a part of a step of generate; name the generate itself")
    return found


def _step_paths(plan: Plan) -> frozenset[str]:
    return step_paths(_nodes(plan))


def has_node(plan: Plan, path: str | None) -> bool:
    return path is None or any(_is_within(node.path, path) for node in nested_nodes(_nodes(plan)))


def interrupted_paths(plan: Plan, path: str) -> frozenset[str]:
    """The nodes at `path` and all below them, if these can be interrupted alone."""
    if not isinstance(path, str):
        raise GraphError(f"cannot interrupt {path!r}: expected the path of a node, as text")
    return plan.derive(_find_part, path)  # a graph may interrupt at every token


def target_of(plan: Plan, interrupter: str) -> str:
    """The full path that an interrupt node names, sought from its own meta-operator outwards."""
    return plan.derive(_find_target, interrupter)


def _find_target(plan: Plan, interrupter: str) -> str:
    (named,) = (node.attributes["node"] for node in _nodes(plan) if node.path == interrupter)
    scopes = interrupter.split("/")[:-1]
    nearby = ("/".join([*scopes[:depth], named]) for depth in range(len(scopes), 0, -1))
    return next((path for path in nearby if has_node(plan, path)), str(named))


def interrupted_outputs(plan: Plan, path: str) -> list[str]:
    paths = interrupted_paths(plan, path)
    return [name for name, value in plan.graph.outputs.items() if value.node.path in paths]


def interrupt_targets(plan: Plan) -> list[str]:
    """The paths that the graph's own nodes interrupt."""
    targets = (target_of(plan, node.path) for node in _nodes(plan) if node.operator is INTERRUPT)
    return list(dict.fromkeys(targets))


def check_interrupts(plan: Plan) -> None:
    for node in _nodes(plan):
        if node.operator is INTERRUPT:
            try:
                interrupted_paths(plan, target_of(plan, node.path))
            except GraphError as error:
                raise GraphError(f"{node}: {error}") from None


def _find_part(plan: Plan, path: str) -> frozenset[str]:
    """It is sought in the graph as written, where a branch or a loop is one node."""
    wanted, spared = controlled_paths(plan, path), plan.derive(_step_paths)
    nodes = [n for n in live_nodes(plan.graph) if not (n.is_static or n.operator is INPUT)]
    nodes = [node for node in nodes if node.path not in spared]
    named = [node for node in nodes if node.path in wanted]
    if not named:
        raise GraphError(f"cannot interrupt {path!r}: it is in a body; name its branch or loop")
    part = _descendants(named, nodes)
    entries = [(node, v) for node in nodes if node in part for v in _counted(node, part)]
    for node, value in entries:
        if node.path not in wanted or (node is not entries[0][0] and value is not entries[0][1]):
            raise GraphError(
                f"cannot interrupt {path!r}: {node} is below it and also counts tokens of "
                f"{value.path!r}, so the two would fall out of step; interrupt a node above both"
            )
    for unit in (unit for unit in plan.units if unit.node is None):
        outside = [node for node in unit.nodes if node not in part]
        if outside and len(outside) < len(unit.nodes):
            raise GraphError(
                f"cannot interrupt {path!r}: that would split the native region {unit.name!r}, "
                f"which also holds {outside[0]}; start there, or part them with flow.buffer"
            )
    holders = tuple(f"{node.path}/" for node in part if node.bodies)
    inlined = (node for node in _nodes(plan) if node.path.startswith(holders))
    return frozenset(node.path for node in nested_nodes([*part, *inlined]))


def _nodes(plan: Plan) -> list[Node]:
    return [node for unit in plan.units for node in unit.nodes]


def _is_within(path: str, outer: object) -> bool:
    return path == outer or path.startswith(f"{outer}/")


def _descendants(starts: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    readers: dict[Node, list[Node]] = {}
    for node in nodes:
        for value in node.inputs:
            readers.setdefault(value.node, []).append(node)
    return set(reachable(starts, lambda node: readers.get(node, ())))


def _counted(node: Node, part: set[Node]) -> list[Value]:
    """The values from outside the part that set the node's pace."""
    rates = node.operator.rates(node)
    return [
        value
        for port, value in enumerate(node.inputs)
        if not (value.node in part or value.node.is_static or port in rates.sampled)
    ]
