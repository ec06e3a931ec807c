"""Sizes that vary: what a graph knows of them, and that machine code agrees with NumPy."""

import itertools
import pickle
import random

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from dataflow.graph.symbols import describe, dims_of
from dataflow.kernels.ir.sizes import maximum, substitute
from dataflow.ops.indexing import cut
from dataflow.ops.joining import VARYING_PAD
from dataflow.ops.pooling import POOL
from dataflow.ops.scatter import scatter
from dataflow.ops.shape import reshaped, spread
from dataflow.ops.varying import arange, as_data, size_from


def shown(value):
    return tuple(map(describe, dims_of(value)))


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7 - 2


def named_pair():
    graph = df.Graph()
    a, b = graph.input("a", (1, "n")), graph.input("b", ("n",))
    graph.output("y", a + b)
    return graph


def test_a_name_shows_as_none_and_makes_sizes_equal():
    graph = named_pair()
    assert [value.shape for value in graph.inputs.values()] == [(1, None), (None,)]
    assert shown(graph.outputs["y"]) == ("1", "n")
    other = graph.input("c", (None,))
    assert shown(other + graph.inputs["b"]) == ("broadcast(n, c[0])",)


def reloaded(graph, path):
    df.save(graph, path)
    return df.load(path)


COPIES = {
    "itself": lambda graph, path: graph,
    "saved": reloaded,
    "pickled": lambda graph, path: pickle.loads(pickle.dumps(graph)),
}


@pytest.mark.parametrize("how", COPIES)
def test_tokens_that_disagree_fail_their_stream(backend, how, tmp_path):
    program = df.compile(COPIES[how](named_pair(), tmp_path / "g.onnx"), backend)
    assert program.run_static({"a": [ramp(1, 3)], "b": [ramp(3)]})["y"][0].tolist() == [[-4, -2, 0]]
    message = "axis 0 of input 'b' has size 1, but must have size 3, like axis 1 of input 'a'.*'n'"
    with pytest.raises(df.NodeError, match=message):  # which NumPy would have broadcast
        program.run_static({"a": [ramp(1, 3)], "b": [ramp(1)]})


def test_one_input_may_use_a_name_twice(backend):
    graph = df.Graph()
    x = graph.input("x", ("n", "n"))
    graph.output("y", x + x.T)
    program = df.compile(graph, backend)
    assert program.run_static({"x": [np.eye(2)]})["y"][0].tolist() == [[2, 0], [0, 2]]
    with pytest.raises(df.NodeError, match="has size 3, but must have size 1"):
        program.run_static({"x": [ramp(1, 3)]})


def test_joined_graphs_keep_their_names_apart():
    graph, guest = df.Graph(), named_pair()
    graph.output("twice", 2 * graph.input("x", ("n",)))
    graph.join(guest, new_inputs=["a", "b"])
    program, feeds = df.compile(graph, "numpy"), {"x": [ramp(5)], "a": [ramp(1, 2)]}
    assert program.run_static(feeds | {"b": [ramp(2)]})["y"][0].shape == (1, 2)
    with pytest.raises(df.NodeError, match="input 'b' has size 1"):
        program.run_static(feeds | {"b": [ramp(1)]})


def test_only_array_nodes_pass_a_symbol_on():
    graph = df.Graph()
    x = graph.input("x", ("n",))
    assert shown(x) == ("n",)
    past = flow.memorize(np.zeros(0, np.float32), shape=(None,), name="past")
    assert shown(ops.concatenate([past.previous, x, x])) == ("2*n + past.previous[0]",)
    assert dims_of(flow.take(x, 3)) != dims_of(x)
    grown, kept = flow.cond(
        x.sum() > 0, lambda: (ops.pad(x, 1), -x), lambda: (x, x), varying_shapes=True
    )
    assert (dims_of(grown) != dims_of(x), shown(kept)) == (True, ("n",))


def test_an_edit_changes_the_sizes_downstream_and_a_refused_one_does_not(backend):
    graph = df.Graph()
    x = graph.input("x", ("n",))
    doubled = 2 * x
    graph.output("y", y := doubled + arange(dims_of(x)[0], np.float32))
    with pytest.raises(df.GraphError, match="refused"):
        graph.insert(x, lambda x: ops.pad(x, 1).sum())
    assert shown(y) == ("n",)
    graph.insert(x, lambda x: ops.pad(x, 1))
    assert shown(y) == ("n + 2",)
    assert df.compile(graph, backend).run_static({"x": [[5]]})["y"][0].tolist() == [0, 11, 2]


def test_a_size_from_data_ends_a_region_and_is_checked(backend):
    graph = df.Graph()
    durations = graph.input("durations", ("n",), "int64")
    frames = arange(size_from(durations.sum()))
    graph.output("y", (frames[:, None] >= ops.cumsum(durations)).sum(1))
    program = df.compile(graph, backend)
    found = program.run_static({"durations": [[2, 0, 1], [], [1]]})["y"]
    assert [each.tolist() for each in found] == [[0, 0, 2], [], [0]]
    assert program.report().sizes == {
        "input durations": "(n)",
        "node size_from": "(size_from[0], 0)",
        "output y": "(size_from[0])",
    }
    assert "Sizes that vary" in str(program.report())
    for total, message in [(-1, "gives -1"), (2**40, "a size from 0 to"), (2**30, "bytes")]:
        with pytest.raises(df.NodeError, match=message):
            program.run_static({"durations": [[total]]})


def test_a_length_past_the_memory_limit_is_refused(backend):
    graph = df.Graph()
    x = graph.input("x", (None, 1))
    graph.output("y", x @ x.T)
    with pytest.raises(df.NodeError, match=r"MemoryError.*40,000,"):
        df.compile(graph, backend).run_static({"x": [np.zeros((100_000, 1))]})


def _end(draw, sizes):
    size = draw.choice(sizes)
    return draw.choice([None, None, 0, 1, 2, -1, -3, size, size - 1, 1 - size, size // 2])


def _step(draw, x, other, sizes):
    """One operator on arrays of shape (some size, 3)."""
    n, width = dims_of(x)[0], maximum(draw.choice([1, 2, *sizes, sizes[0] - 2]), 0)
    mode = draw.choice(["constant", "edge", "reflect", "wrap"])
    window = {"window": (draw.choice([2, 9]),), "strides": (2,), "dilations": (1,)}
    return draw.choice(
        [
            lambda: cut(x, [slice(_end(draw, sizes), _end(draw, sizes), draw.choice([1, 2, -1]))]),
            lambda: x[draw.choice([0, -1, 1])][None] * other,
            lambda: ops.concatenate([x, other]),
            lambda: ops.concatenate([other, x, np.ones((1, 3), np.float32)])[:1] + x,
            lambda: VARYING_PAD.add(x, pad_width=((width, 1), (0, 0)), mode=mode, fill=3),
            lambda: x + other,
            lambda: ops.softmax(x @ other.T) @ other,
            lambda: reshaped(spread(x[:, None], (n, width, 3)), (n * width, 3)),
            lambda: reshaped(x.T, (n, -1)),
            lambda: x * arange(n, np.float32)[:, None] + as_data(width).astype("f4"),
            lambda: ops.split(x, 2)[1],
            lambda: ops.split(x, [1, 3])[1],
            lambda: ops.take(x, arange(width), 0),
            lambda: other - draw.choice([ops.sum, ops.max, ops.prod])(x, 0),
            lambda: other + ops.argmax(x, 0).astype("f4") + ops.any(x > 3, 0),
            lambda: ops.cumsum(x[::-1], 0),
            lambda: scatter(x, arange(dims_of(other)[0]) // 2, other, "add"),
            lambda: POOL(x.T[None], combine="max", pads=((4, 3),), **window)[0].T,
        ]
    )()


def _outcome(program, feeds):
    try:
        return program.run_static({name: [token] for name, token in feeds.items()})["y"][0]
    except df.NodeError:
        return None


def compare_random_graph(seed):
    """Machine code gives NumPy's result, or fails where it does; and it has the stated shape."""
    draw, graph = random.Random(seed), df.Graph()
    values = [graph.input("a", ("n", 3)), graph.input("b", ("m", 3))]
    sizes = [dims_of(value)[0] for value in values]
    while len(values) < 5:
        try:
            values.append(_step(draw, values[-1], draw.choice(values), sizes))
        except df.GraphError:  # a size that turned out to be fixed does not fit
            continue
    graph.output("y", values[-1])
    plain, native = (df.compile(graph, backend) for backend in ("numpy", "native"))
    assert not native.report().unfused
    for n, m in itertools.product([0, 1, 2, 6], [0, 1, 6]):
        feeds = {"a": ramp(n, 3), "b": 1 - ramp(m, 3) / 2}
        expected, found = _outcome(plain, feeds), _outcome(native, feeds)
        assert (found is None) == (expected is None), (n, m)
        if expected is not None:
            np.testing.assert_allclose(found, expected, 1e-5, 1e-5, strict=True)
            given = dict(zip(map(str, sizes), (n, m), strict=True))
            assert expected.shape == tuple(substitute(size, given) for size in dims_of(values[-1]))


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_at_sizes_from_zero_up(seed):
    compare_random_graph(seed)
