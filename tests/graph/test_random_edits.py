"""Seeded edits, mirrored on a plain model whose queries networkx answers."""

import random

import networkx as nx
import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops


def fingerprint(graph):
    """Everything that a user could tell a graph by."""
    nodes = [
        (
            id(node),
            node.path,
            node.is_static,
            [id(value) for value in node.inputs],
            [(v.type, id(v.known), [id(n) for n in graph.consumers(v)]) for v in node.outputs],
        )
        for node in graph.nodes
    ]
    tables = graph.inputs, graph.parameters, graph.outputs, graph.merge_points
    ports = [[(name, id(value)) for name, value in table.items()] for table in tables]
    return nodes, ports, dict(graph.input_rates), dict(graph.output_rates), graph.loop


class Mirror:
    """What each node reads, and which values are outputs, kept without the graph's help."""

    def __init__(self, seed):
        self.rng, self.graph = random.Random(seed), df.Graph()
        self.reads, self.outputs = {}, {}
        for name, size in (("a", 2), ("b", 2), ("c", 3)):
            self.note(self.graph.input(name, (size,)))

    def note(self, value, *operands):
        self.reads[value.node] = list(operands)
        return value

    def values(self):
        return [value for node in self.reads for value in node.outputs]

    def value(self):
        return self.rng.choice(self.values())

    def node(self):
        return self.rng.choice([node for node in self.reads if node.inputs] or list(self.reads))

    def move(self, old, new, readers):
        for node in readers:
            self.reads[node] = [new if value is old else value for value in self.reads[node]]

    def move_all(self, old, new):
        self.move(old, new, list(self.reads))
        self.outputs = {name: new if v is old else v for name, v in self.outputs.items()}

    def add(self):
        a, b = self.value(), self.value()
        self.note(a + b, a, b)

    def loop(self):
        x = self.value()
        memory = flow.memorize(x)
        total = self.note(memory.previous * x, memory.previous, x)
        self.note(memory.feed(total), x, total)
        self.reads = {node: self.reads[node] for node in self.graph.nodes}

    def output(self):
        name, value = f"y{self.rng.randrange(3)}", self.value()
        self.graph.output(name, value)
        self.outputs[name] = value

    def reconnect(self):
        node, port, value = self.node(), self.rng.randrange(2), self.value()
        self.graph.reconnect(node, port, value)
        self.reads[node][port] = value

    def insert(self):
        value, other = self.value(), self.value()
        new = self.graph.insert(value, lambda v: ops.tanh(v) - other)
        self.move_all(value, new)
        self.note(new, self.note(new.node.inputs[0], value), other)

    def replace(self):
        node, other = self.node(), self.value()
        new = self.graph.replace(node, lambda *operands: ops.maximum(other, other))
        del self.reads[node]
        self.move_all(node.outputs[0], new)
        self.note(new, other, other)

    def remove(self):
        node = self.node()
        if node.inputs:
            self.graph.remove(node)
            del self.reads[node]

    def bypass(self):
        node = self.node()
        if node.inputs:
            self.graph.remove(node, bypass=True)
            source = next((v for v in self.reads.pop(node) if v.node is not node), None)
            for value in node.outputs:
                self.move_all(value, source)

    def remove_value(self):
        (value, *others) = self.node().outputs
        if value.node.inputs and not others:
            self.graph.remove_value(value)
            del self.reads[value.node]
            self.outputs = {name: v for name, v in self.outputs.items() if v is not value}

    def wrap(self):
        self.graph.wrap([self.node(), self.node()], f"m{self.rng.randrange(6)}")

    def expand(self):
        self.graph.expand(self.rng.choice([*self.graph.meta_operators, "m0"]))

    def digraph(self, back_edges):
        digraph = nx.DiGraph()
        digraph.add_nodes_from(self.reads)
        for node, values in self.reads.items():
            digraph.add_edges_from((v.node, node) for v in values if back_edges or not v.is_delayed)
        return digraph


EDITS = (
    "add add loop output reconnect reconnect insert replace remove bypass remove_value wrap expand"
)


def check_queries(mirror):
    graph, nodes = mirror.graph, list(mirror.reads)
    assert list(graph.nodes) == nodes
    assert len({node.path for node in nodes}) == len(nodes)
    assert {n: id(v) for n, v in graph.outputs.items()} == {
        n: id(v) for n, v in mirror.outputs.items()
    }
    readers = {v: [n for n in nodes if v in set(mirror.reads[n])] for v in mirror.values()}
    for value, expected in readers.items():
        assert (list(graph.consumers(value)), graph.producer(value)) == (expected, value.node)
    for back_edges in (False, True):
        digraph, options = mirror.digraph(back_edges), {"back_edges": back_edges}
        for node in nodes:
            assert list(map(id, node.inputs)) == list(map(id, mirror.reads[node]))
            assert set(graph.predecessors(node, **options)) == set(digraph.predecessors(node))
            assert set(graph.successors(node, **options)) == set(digraph.successors(node))
        for _ in range(5):
            a, b, value = mirror.node(), mirror.node(), mirror.value()
            assert graph.has_path(a, b, **options) == nx.has_path(digraph, a, b)
            starts = readers[value] if back_edges or not value.is_delayed else []
            assert graph.has_path(value, b, **options) == any(
                nx.has_path(digraph, start, b) for start in starts
            )
    assert list(graph.roots()) == [node for node in nodes if not digraph.in_degree(node)]
    assert list(graph.leaves()) == [node for node in nodes if not digraph.out_degree(node)]
    assert set(graph.sources()) == {v for v in readers if not digraph.in_degree(v.node)}
    assert set(graph.sinks()) == {value for value in readers if not readers[value]}
    counts, edges = graph.counts(), sum(map(len, mirror.reads.values()))
    assert (counts.nodes, counts.values, counts.edges) == (len(nodes), len(readers), edges)
    stable = nx.lexicographical_topological_sort(mirror.digraph(False), key=nodes.index)
    assert list(graph.topological_order()) == list(stable)


def check_types(mirror):
    for node, operands in mirror.reads.items():
        if operands:
            shape = np.broadcast_shapes(*(value.shape for value in operands))
            assert all(value.shape == shape for value in node.outputs)


@pytest.mark.parametrize("seed", range(20))
def test_random_edits_agree_with_networkx(seed):
    mirror, refused = Mirror(seed), 0
    for _ in range(70):
        before = fingerprint(mirror.graph)
        try:
            getattr(mirror, mirror.rng.choice(EDITS.split()))()
        except df.GraphError:
            refused += 1
            assert fingerprint(mirror.graph) == before
        check_queries(mirror)
        check_types(mirror)
    assert 5 < refused < 60
    assert [n.path for n in mirror.graph.copy().nodes] == [n.path for n in mirror.graph.nodes]
