"""`export_onnx`, with onnxruntime as the judge."""

import re

import numpy as np
import pytest
import soundfile

import dataflow as df
from dataflow import flow, ops, signal
from dataflow.graph.registry import OPERATORS
from dataflow.onnx.export.rules import RULES
from dataflow.ops.decomposition import DECOMPOSITIONS
from tests.onnx.models import graph_of, session, silero_loop, windows
from tests.ops import harness
from tests.ops.cases import FALLBACK, NATIVE
from tests.shared import CLIP, packaged_silero

ROWS = list(np.random.default_rng(0).uniform(-1, 1, (6, 4, 3)).astype(np.float32))
# onnxruntime rounds sigmoid's far tail to 0, and lacks some kernels in float64. NumPy takes a root
# for a power of 0.5, which differs for -inf.
UNPORTABLE = r"sigmoid.*1e18|edges\(\) \*\* 0.5|(conv|erf)\((f64|i32|i64)"


def stepped(path, state, tokens, **fixed):
    """A plain loop around onnxruntime. A state with no default starts as zeros."""
    runtime = session(path)
    names = [output.name for output in runtime.get_outputs()]
    ports = [port for port in runtime.get_inputs() if port.name in state.values()]
    held = {port.name: np.zeros(port.shape, np.float32) for port in ports}
    found = {name: [] for name in names if name not in state}
    for row in zip(*tokens.values(), strict=True):
        results = runtime.run(None, {**dict(zip(tokens, row, strict=True)), **held, **fixed})
        for name, result in zip(names, results, strict=True):
            held.update({state[name]: result}) if name in state else found[name].append(result)
    return found


def assert_exports(graph, tokens, path, **parameters):
    state = df.export_onnx(graph, path)
    expected = df.compile(graph, "numpy").run_static(tokens, parameters=parameters)
    for name, found in stepped(path, state, tokens, **parameters).items():
        for got, wanted in zip(found, expected[name], strict=True):
            np.testing.assert_allclose(got, wanted, 1e-3, 1e-3, err_msg=name, strict=True)
    return state


def test_every_array_operator_has_a_rule():
    families = ("dataflow.ops", "numpy", "dataflow.kernels")
    kernels = {name: op.kernel for name, op in OPERATORS.items() if op.kernel}
    ours = {n for n, k in kernels.items() if getattr(k, "__module__", "numpy").startswith(families)}
    assert ours - set(RULES) - set(DECOMPOSITIONS) == set()


@pytest.mark.parametrize("family", NATIVE | FALLBACK)
def test_the_table_of_operators(family, tmp_path):
    cases = [c for c in (NATIVE | FALLBACK)[family] if not re.search(UNPORTABLE, c)]
    graph, feeds, _ = harness.build(cases, varying=False)
    assert_exports(graph, feeds, tmp_path / "m.onnx")


def test_state_parameters_and_delays(tmp_path):
    graph, path = df.Graph(), tmp_path / "m.onnx"
    x, gain = graph.input("x", (4, 3)), graph.parameter("gain", 0.5)
    total = flow.memorize(np.zeros((4, 3), np.float32), name="total")
    echo = flow.memorize(np.ones((4, 3), np.float32), delay=3, name="echo")
    cache = flow.memorize(np.zeros((0, 3), np.float32), shape=(None, 3), name="cache")
    graph.output("sum", total.feed(x + gain * total.previous))
    graph.output("echoed", echo.feed(x - echo.previous))
    graph.output("mean", cache.feed(ops.concatenate([cache.previous, x])).mean(0))
    assert_exports(graph, {"x": ROWS}, path, gain=np.array(2, np.float32))
    state = assert_exports(graph, {"x": ROWS}, path)
    assert state["total.state_out"] == "total.state_in"
    again = df.load_onnx(path, state="auto")
    assert again.state == state
    results = [df.compile(g).run_static({"x": ROWS}) for g in (graph, graph_of(again))]
    for name in graph.outputs:
        np.testing.assert_allclose(results[0][name], results[1][name], atol=1e-6)


def test_branches_and_loops(tmp_path):
    graph = df.Graph()
    x = graph.input("x", (4, 3))
    graph.output("cond", flow.cond(x.sum() > 0, lambda a: a * x, lambda a: a, x + 1))
    graph.output("case", flow.case(ops.argmax(x[0]), [ops.tanh, ops.exp, lambda a: a - x], x))
    graph.output("while", *flow.while_loop(lambda a: a.max() < 9, lambda a: a + abs(x), x))
    last, ys = flow.scan(lambda h, row: (h * row + x[0], h), x[1], x, reverse=True)
    graph.output("scan", ys + last)
    graph.output("count", flow.scan(lambda h, _: (h * x, None), x, length=3)[0])
    assert_exports(graph, {"x": ROWS}, tmp_path / "m.onnx")


def narrowing(x):
    return flow.while_loop(lambda a: a.sum() < 5, lambda a: a + x, np.zeros(1, np.float32))[0]


def remembering(x):
    return flow.memorize(np.zeros(2, np.float32)).feed(x)


@pytest.mark.parametrize(
    ("build", "good", "bad"),
    [
        (lambda i: flow.case(i, [lambda: i + 1, lambda: i * 10]), 1, 2),
        (lambda i: flow.case(i, [lambda: i + 1, lambda: i * 10]), 0, -1),
        (lambda i: flow.case(i, [lambda: i + 1]), 0, 1),
        (lambda i: flow.while_loop(lambda n: n < 9, lambda n: n + 1, i, max_iterations=4)[0], 5, 4),
        (lambda i: flow.while_loop(lambda n: n < 9, lambda n: n + 1, i, max_iterations=0)[0], 9, 8),
        (lambda i: 2**i, 3, -1),
        (lambda i: ops.take(np.arange(3), i), -3, 3),
        (lambda x: flow.scan(lambda h, row: (h + row, None), 0.0, x, length=2)[0], [1, 2], [1]),
        (lambda x: ops.broadcast_to(x, (2, 1)), [1], [1, 2]),
        (lambda x: ops.split(x, 2)[0], [1, 2], [1, 2, 3]),
        (ops.max, [1], []),
        (ops.argmin, [1], []),
        (narrowing, [2], [2, 2]),
        (remembering, [1, 2], [1]),
    ],
)
def test_the_model_fails_where_the_graph_does(build, good, bad, tmp_path):
    graph, path = df.Graph(), tmp_path / "m.onnx"
    shape, dtype = ((None,), np.float32) if isinstance(good, list) else ((), np.int64)
    graph.output("y", build(graph.input("x", shape, dtype)))
    state = assert_exports(graph, {"x": [np.array(good, dtype)]}, path)
    tokens = {"x": [np.array(bad, dtype)]}
    for each in (graph, graph_of(df.load_onnx(path))):
        with pytest.raises(df.NodeError):
            df.compile(each, "numpy").run_static(tokens)
    with pytest.raises(Exception, match="ONNXRuntimeError.*out of data bounds"):
        stepped(path, state, tokens)


def test_an_imported_model_comes_out_again(tmp_path):
    model = df.load_onnx(packaged_silero(), state="auto", constants={"sr": 16000})
    state = df.export_onnx(graph_of(model, input=(1, 576)), tmp_path / "m.onnx")
    audio = soundfile.read(CLIP, dtype="float32", frames=20_000)[0]
    found = stepped(tmp_path / "m.onnx", state, {"input": windows(audio, 576, 512)[:, None]})
    np.testing.assert_allclose(found["output"], silero_loop(packaged_silero(), audio), atol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: signal.frame(x, 2), "is frame, which is not array maths.*df.save"),
        (df.operator(abs), "is abs, which is not array maths"),
        (lambda x: flow.memorize(x).feed(x), "must start from a constant"),
        (lambda x: flow.memorize(np.zeros(4, "f4"), steps=2).feed(x), "must have no steps="),
        (lambda x: x * 1j, "real numbers"),
    ],
)
def test_what_is_not_one_step_of_array_maths_is_refused(build, message, tmp_path):
    graph = df.Graph()
    graph.output("y", build(graph.input("x", (4,))))
    with pytest.raises(df.GraphError, match=message):
        df.export_onnx(graph, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
