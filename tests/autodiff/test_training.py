"""Optimisers, trainable ONNX weights, and what becomes of the tuned ones."""

import re

import numpy as np
import onnx
import pytest
from autograd.misc.optimizers import adam

import dataflow as df
from dataflow import flow
from examples import fine_tune
from tests.autodiff.graphs import build, check, noise
from tests.onnx.models import session
from tests.shared import CLIP, packaged_silero

MODEL = """
    <ir_version: 9, opset_import: ["" : 18]>
    model (double[N, 2] x, bool flag) => (double[?, ?] y) <double[2, 2] w = {1, 2, 3, 4}> {
        bias = Constant <value = double[2] {0.5, -0.5}> ()
        product = MatMul(x, w)
        sum = Add(product, bias)
        size = Shape(x)
        repeated = Tile(sum, size)
        y = If(flag) <
            then_branch = a () => (double[?, ?] p) <double[1] k = {0.1}> { p = Mul(repeated, k) },
            else_branch = b () => (double[?, ?] q) <double[1] k = {0.2}> { q = Div(repeated, k) }
        >
    }
"""
FEEDS = {"x": [noise(1, 2), noise(3, 2)], "flag": [True, False]}


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def graph_of(model):
    graph = df.Graph()
    graph.output(
        "loss", model(graph.input("x", (None, 2), "float64"), graph.input("flag", (), bool))
    )
    return graph


def test_weights_of_every_kind_train_and_are_saved(path, tmp_path):
    model = df.load_onnx(path, trainable="*")
    graph = graph_of(model)
    assert set(graph.parameters) == set(model.weights) == {"w", "bias", "k", "k#2"}
    found = check(graph, FEEDS)
    assert all(found[name].all() for name in graph.parameters)
    tuned = df.SGD(graph.defaults, 1e-4).step({name: found[name] for name in graph.parameters})
    expected = df.compile(graph).run_static(FEEDS, parameters=tuned)["loss"]
    model.save(tmp_path / "tuned.onnx", tuned)
    graph.set_defaults(tuned)
    df.save(graph, tmp_path / "graph.onnx")
    for saved in (
        graph_of(df.load_onnx(tmp_path / "tuned.onnx")),
        df.load(tmp_path / "graph.onnx"),
    ):
        for ours, theirs in zip(df.compile(saved).run_static(FEEDS)["loss"], expected, strict=True):
            np.testing.assert_allclose(ours, theirs)
    assert model.weights["w"].tolist() == [[1, 2], [3, 4]]


def test_calls_share_their_parameters_even_in_a_body(path):
    model = df.load_onnx(path, trainable=["w"])
    graph = df.Graph()
    x, flag = graph.input("x", (2, 2), "float64"), graph.input("flag", (), bool)
    chosen = flow.cond(flag, lambda x: model(x, True).sum(), lambda x: x.sum(), x)
    graph.output("loss", chosen + model(x * x, flag).sum())
    assert list(graph.parameters) == ["w"]
    check(graph, {"x": list(noise(2, 2, 2)), "flag": [True, False]})


def test_bad_weights(path, tmp_path):
    with pytest.raises(df.GraphError, match="'bais', which fits none.*did you mean 'bias'"):
        df.load_onnx(path, trainable=["w", "bais"])
    with pytest.raises(df.GraphError, match="takes patterns"):
        df.load_onnx(path, trainable=True)
    model, graph = df.load_onnx(path, trainable=["w"]), df.Graph()
    with pytest.raises(df.GraphError, match="need a graph"):
        model(noise(1, 2), True)
    with pytest.raises(df.GraphError, match="'w' is already a parameter"):
        model(graph.parameter("w", np.ones((2, 2))), True)
    for weights, message in [({"v": 1}, "no weight 'v'"), ({"w": np.ones(2)}, r"\(2, 2\)")]:
        with pytest.raises(df.InputError, match=message):
            model.save(tmp_path / "tuned.onnx", weights)
    assert not (tmp_path / "tuned.onnx").exists()
    with pytest.raises(df.InputError, match="no parameter 'v'"):
        graph.set_defaults({"w": np.zeros((2, 2)), "v": 1})
    assert graph.defaults["w"].all()


async def test_new_weights_reach_a_running_supervisor():
    graph = df.Graph()
    error = graph.input("x", 2) @ graph.parameter("w", [0.0, 0.0]) - graph.input("y", ())
    graph.output("loss", error * error)
    tape, optimizer = df.Tape("w"), df.SGD(graph.defaults, 0.1)
    async with (
        df.open_supervisor(df.compile(graph)) as supervisor,
        supervisor.open_stream(tapes=[tape]) as learner,
        supervisor.open_stream() as served,
    ):
        assert await served.step({"x": [1, 1], "y": 5}) == {"loss": [25]}
        for x in noise(80, 2):
            await learner.step({"x": x, "y": x @ [2, 3]})
            supervisor.set(**optimizer.step(tape.backward()))
            tape.unchain()
        assert (await served.step({"x": [1, 1], "y": 5}))["loss"][0] < 1e-6


def test_adam_agrees_with_autograds():
    optimizer = df.Adam({"w": noise(3)}, 0.1)
    for _ in range(20):
        optimizer.step({"w": np.sin(optimizer.weights["w"])})
    expected = adam(lambda w, step: np.sin(w), noise(3), num_iters=20, step_size=0.1)
    np.testing.assert_allclose(optimizer.weights["w"], expected, 1e-12)


def test_sgd_with_momentum_and_decay():
    weights = {"w": np.float32(8), "other": np.ones(1)}
    optimizer = df.SGD(weights, 0.5, momentum=0.5, weight_decay=0.25)
    assert optimizer.step({"w": 2.0}) == {"w": 6, "other": 1}
    np.testing.assert_array_equal(optimizer.step({"w": 1.0})["w"], np.float32(4.25), strict=True)
    optimizer.learning_rate = 0
    assert optimizer.step({"w": 1.0})["w"] == 4.25


def test_adam_goes_on_after_a_gradient_whose_square_overflows():
    optimizer = df.Adam({"w": np.float32(0)}, 0.5)
    assert [optimizer.step({"w": np.float32(1e25)})["w"] for _ in range(2)] == [-0.5, -1]


def test_a_step_that_overflows_changes_nothing():
    optimizer = df.SGD({"a": 1.0, "b": np.float32(1)}, 100, momentum=0.5)
    with pytest.raises(df.InputError, match="'b' overflows float32.*clip_gradients"):
        optimizer.step({"a": 1.0, "b": 1e38})
    assert optimizer.step({"a": 0.0, "b": 0.0}) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        ({"b": np.ones(3)}, r"'b' takes float64 of shape \(2,\)"),
        ({"b": [np.nan, 0]}, "NaN or infinity for 'b'"),
        ({"c": 1.0}, "'c', which is not among"),
    ],
)
def test_a_refused_step_changes_nothing(gradient, message):
    optimizer = df.Adam({"a": 1.0, "b": np.ones(2)})
    with pytest.raises(df.InputError, match=message):
        optimizer.step({"a": 1.0, **gradient})
    assert optimizer.weights["a"] == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: df.SGD({}, 0.1),
        lambda: df.SGD(build(lambda x, w: x * w), 0.1),
        lambda: df.SGD({"w": np.arange(2)}, 0.1),
        lambda: df.SGD({"w": 1.0}, -1),
        lambda: df.SGD({"w": 1.0}, 0.1, momentum=1),
        lambda: df.Adam({"w": 1.0}, betas=0.9),
        lambda: df.clip_gradients({"w": 1.0}),
        lambda: df.clip_gradients({"w": np.inf}, 1),
    ],
)
def test_bad_settings(make):
    with pytest.raises(df.InputError):
        make()


def test_clipping():
    gradients = {"w": np.float32([3e30, 0]), "x": [np.float32(-4e30)]}
    clipped = df.clip_gradients(gradients, norm=10)
    np.testing.assert_allclose(clipped["w"], np.float32([6, 0]), 1e-6, strict=True)
    np.testing.assert_allclose(clipped["x"], [-8], 1e-6)
    assert df.clip_gradients(gradients, 10, value=2)["w"].tolist() == [2, 0]
    narrow = df.clip_gradients({"w": np.float16(6e4)}, 2**-10, value=1e6)["w"]
    np.testing.assert_array_equal(narrow, np.float16(2**-10), strict=True)


def test_the_example_lowers_the_loss_on_another_clip(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fine_tune, "EPOCHS", 5)
    fine_tune.main(*np.split(fine_tune.read(CLIP), [4 * fine_tune.RATE]))
    first, *_, last = map(float, re.findall(r"epochs: (\S+)", capsys.readouterr().out))
    assert last < 0.8 * first
    feeds = {"input": noise(1, 576).astype("f4"), "state": np.zeros((2, 1, 128), "f4")}
    before, after = (
        session(model).run(None, feeds | {"sr": np.array(16000)})[0]
        for model in (packaged_silero(), tmp_path / "silero_tuned.onnx")
    )
    assert 0 < after.item() != before.item()
