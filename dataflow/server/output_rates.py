"""Which outputs give exactly one token for each request, going by the operators' rates.

A request gives each input one token. A node keeps pace if every input that it counts does, and
gives it a whole number of firings. So Pop(3) then Stack(3) keeps pace. Stack(3) then Pop(3) has
the same average but comes in bursts, and does not.
"""

from __future__ import annotations

from fractions import Fraction

import attrs

from dataflow.graph.graph import Graph
from dataflow.graph.node import Node, Value
from dataflow.graph.order import sort_nodes


@attrs.frozen
class _Pace:
    tokens: int | None
    """For each request, or None if a token is there whenever one is needed."""
    inputs: frozenset[str] = frozenset()


_AT_HAND = _Pace(None)


def paced_outputs(graph: Graph) -> dict[str, frozenset[str]]:
    """Each output that gives one token for each request, and the inputs that it needs for that."""
    nodes = sort_nodes(graph.nodes)
    loops = [node for node in nodes if node.operator.delayed_output is not None]
    while True:
        paces = _follow(graph, nodes, loops)
        # A loop's `previous` is at hand only if the loop is fed on time.
        sound = [n for n in loops if all(v in paces for v in n.outputs if not v.is_delayed)]
        if len(sound) == len(loops):
            break
        loops = sound
    found = {name: paces.get(value, _AT_HAND) for name, value in graph.outputs.items()}
    return {name: pace.inputs for name, pace in found.items() if pace.tokens == 1}


def _follow(graph: Graph, nodes: list[Node], loops: list[Node]) -> dict[Value, _Pace]:
    paces = {value: _Pace(1, frozenset([name])) for name, value in graph.inputs.items()}
    paces |= {value: _AT_HAND for node in loops for value in node.outputs if value.is_delayed}
    for node in nodes:
        if node.is_static:
            paces |= dict.fromkeys(node.outputs, _AT_HAND)
        elif node.inputs:
            paces |= _outputs(node, paces)
    return paces


def _outputs(node: Node, paces: dict[Value, _Pace]) -> dict[Value, _Pace]:
    rates = node.operator.rates(node)
    firings: set[Fraction] = set()
    inputs: frozenset[str] = frozenset()
    for port, (value, taken) in enumerate(zip(node.inputs, rates.consume, strict=True)):
        if (pace := paces.get(value)) is None:
            return {}
        inputs |= pace.inputs
        if port in rates.sampled:
            continue
        if taken is None or (pace.tokens is None and taken != 1):
            return {}
        if pace.tokens is not None:
            firings.add(Fraction(pace.tokens, taken))
    if rates.finite or len(firings) > 1 or any(each.denominator > 1 for each in firings):
        return {}
    made = {}
    for value, given in zip(node.outputs, rates.produce, strict=True):
        if given is not None and not value.is_delayed:
            tokens = given * sum(firings)
            if tokens.denominator == 1:
                made[value] = _Pace(int(tokens) or None, inputs)
    return made
