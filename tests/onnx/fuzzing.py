"""Saved graphs, damaged at random and without their checksums.

`python -m tests.onnx.fuzzing COUNT` tries that many, and raises at the first unclear error.
"""

import functools
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import dataflow as df
from dataflow import flow, ops, signal
from dataflow.flow.memory import MEMORIZE
from dataflow.onnx.parse import subgraphs

_TEXTS = [b"0", b"-1", b"1", b"7", b"0.5", b"null", b"true", b'"x"', b"[]", b"[1,[2]]", b"NaN"]


def _arrays(graph):
    x = graph.input("x", (4, 3))
    state = flow.memorize(np.zeros((4, 3), np.float32), delay=2, steps=9, reset=x.sum() > 0)
    y = ops.conv(ops.pad(state.feed(x + state.previous), 1)[None], np.ones((2, 6, 2), np.float32))
    y = ops.concatenate([ops.softmax(y[0].T, 0), ops.take(x, [0, 2], 0)[:, :2]]).max(1)
    y = flow.cond(y[0] > 0, lambda a: ops.split(a, 2)[0], lambda a: ops.flip(a[:3]), y)
    (y,) = flow.while_loop(lambda a: a.sum() < 9, lambda a: abs(a) + 1, y, max_iterations=20)
    return flow.scan(lambda h, row: (h + row, h * graph.parameter("gain", 2.0)), 0.0, y)[1]


def _tokens(graph):
    x = graph.input("x", (4, 3))
    y = flow.select(ops.argmax(x[0, :2]), *flow.route(x, ops.argmax(x[0, :2]), 2))
    y = flow.repeat(y, ops.identity(np.int8(2)))  # a wider count, damaged, would run for years
    y = flow.take(flow.buffer(flow.pop(flow.stack(y, 2)), 4), 5)
    return flow.window(flow.keep(y, y.sum() != 0), 2, 1)


def _audio(graph):
    audio = signal.decode_pcm(signal.encode_pcm(graph.input("x", (4, 3)).reshape(-1)))
    audio = signal.istft(signal.stft(audio, 8, 4, center=True), 8, 4, center=True, like=audio)
    return signal.frame(signal.resample(audio, 8000, 16000), 6, 3)


@functools.cache
def _saved(build):
    graph = df.Graph()
    graph.output("y", build(graph))
    with tempfile.TemporaryDirectory() as folder:
        df.save(graph, path := Path(folder, "graph.onnx"))
        model = onnx.load(path)
    model.ClearField("doc_string")
    return model.SerializeToString()


def _nodes(graph):
    return [*graph.node, *(n for node in graph.node for g in subgraphs(node) for n in _nodes(g))]


def nest(node, levels):
    """Put copies of a branch in its own body."""
    for _ in range(levels):
        inner = onnx.NodeProto.FromString(node.SerializeToString())
        del subgraphs(node)[0].node[:]
        subgraphs(node)[0].node.append(inner)


def _damaged(whole, rng):
    if rng.random() < 0.3:
        place = rng.randrange(len(whole))
        return whole[:place] + rng.randbytes(1) + whole[place + 1 :]
    model = onnx.ModelProto.FromString(whole)
    nodes = _nodes(model.graph)
    node, other = rng.choice(nodes), rng.choice(nodes)
    attributes = [each for node in nodes for each in node.attribute]
    attribute = rng.choice(attributes)
    harms = [
        lambda: setattr(attribute, "name", attribute.name + "s"),
        lambda: setattr(attribute, "s", rng.choice(_TEXTS)),
        lambda: setattr(attribute, "s", rng.choice(attributes).s),
        lambda: setattr(node, "op_type", other.op_type),
        lambda: setattr(node, "name", other.name),
        lambda: node.ClearField(rng.choice(["input", "output", "attribute", "metadata_props"])),
        lambda: node.input.extend(other.output),
        lambda: node.input.__setitem__(slice(1), other.output[:1]),
        lambda: node.CopyFrom(onnx.NodeProto.FromString(other.SerializeToString())),
    ]
    rng.choice(harms)()
    return model.SerializeToString()


def outcome(path, seed, backend="numpy"):
    """What became of one damaged file. Any error that is not one of ours is raised."""
    rng = random.Random(seed)
    path.write_bytes(_damaged(_saved(rng.choice([_arrays, _tokens, _audio])), rng))
    try:
        program = df.compile(graph := df.load(path), backend)
    except df.GraphError:
        return "refused"
    stateful = (node for node in graph.nodes if node.inputs and node.operator.behavior)
    if any(node.inputs[0].node.is_static for node in stateful if node.operator is not MEMORIZE):
        return "endless"  # a sound graph, in which a constant feeds a stream for ever
    try:
        with warnings.catch_warnings(action="ignore", category=df.DataflowWarning):
            program.run_static(dict.fromkeys(program.inputs, [np.ones((4, 3), np.float32)] * 3))
    except df.DataflowError:
        return "failed"
    return "ran"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "graph.onnx")
        sys.stdout.write(f"{Counter(outcome(file, n) for n in range(int(sys.argv[1])))}\n")
