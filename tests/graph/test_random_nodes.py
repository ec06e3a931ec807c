"""Random nodes: their numbers are a function of the seed, the path, the count and the position."""

import functools
import hashlib
import pickle

import numpy as np
import pytest
import scipy.stats
import trio

import dataflow as df
from dataflow import flow
from dataflow.program import plan_of
from tests.onnx.models import graph_of, save_text, session

BACKENDS = pytest.mark.parametrize("backend", ["numpy", "native"])
ZEROS = [np.zeros(3, np.float32)] * 6


def philox(seed, path, count, shape, dtype):
    hashed = int.from_bytes(hashlib.sha256(path.encode()).digest()[:8], "little")
    bits = np.random.Philox(key=seed + (hashed << 64), counter=count << 64)
    return np.random.Generator(bits).random(shape, dtype)


@BACKENDS
def test_the_uniform_bits_are_those_of_numpys_philox(backend):
    graph = df.Graph()
    x = graph.input("x", ())
    forms = {"a": ((), "f4"), "b": ((3, 37), "f4"), "c": ((2, 3), "f8"), "d": ((0, 2), "f4")}
    for name, (shape, dtype) in forms.items():
        graph.output(name, flow.random_uniform(np.zeros(shape) + x, dtype=dtype, name=name))
    program = df.compile(graph, backend)
    assert program.parameters == {}
    for seed in (0, 7, 2**64 - 1):
        found = program.run_static({"x": [0] * 3}, seed=seed or None)
        for name, form in forms.items():
            expected = [philox(seed, f"{name}/philox_uniform", n, *form) for n in range(3)]
            np.testing.assert_array_equal(found[name], expected, strict=True)


def test_machine_code_draws_any_number():
    graph = df.Graph()
    graph.output("y", flow.random_uniform(graph.input("x", (None, 3, None)), name="u"))
    program, shapes = df.compile(graph), [(1, 3, 1), (0, 3, 2), (2, 3, 4), (7, 3, 0), (5, 3, 211)]
    assert len(plan_of(program).units) == len(program.report().regions) == 1
    found = program.run_static({"x": [np.zeros(shape) for shape in shapes]}, seed=3)["y"]
    expected = [philox(3, "u/philox_uniform", n, shape, "f4") for n, shape in enumerate(shapes)]
    np.testing.assert_equal(found, expected)


@BACKENDS
def test_the_distributions(backend):
    graph, chances = df.Graph(), np.float32([0.1, 0, 0.6, 0.3, 0])
    x = graph.input("x", (4000,))
    graph.output("uniform", flow.random_uniform(x, -1, 3))
    graph.output("half", flow.random_uniform(x, dtype="float16"))
    graph.output("normal", flow.random_normal(x, 2, 3))
    graph.output("bernoulli", flow.random_bernoulli(x[:, None] + chances))
    graph.output("categorical", flow.random_categorical(np.log(x[:5] + chances) + 90, 4000))
    found = df.compile(graph, backend).run_static({"x": [np.zeros(4000)] * 3})
    found = {name: np.concatenate(tokens) for name, tokens in found.items()}
    assert scipy.stats.kstest(found["uniform"], scipy.stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert scipy.stats.kstest(found["normal"], scipy.stats.norm(2, 3).cdf).pvalue > 0.001
    assert found["half"].dtype == np.float16
    assert 0.99 < found["half"].max() < 1
    assert abs(np.corrcoef(found["uniform"], found["normal"])[0, 1]) < 0.04
    counted = np.bincount(found["categorical"], minlength=5) / 12000
    for shares in (found["bernoulli"].mean(0), counted):
        np.testing.assert_allclose(shares, chances, rtol=0.1)


def walk(x):
    place = flow.memorize(np.zeros(3, np.float32), name="place")
    return place.feed(place.previous + x + flow.random_uniform(3, -1, 1, name="step"))


@functools.cache
def walker(backend="native"):
    graph = df.Graph()
    graph.output("y", walk(graph.input("x", (3,))))
    return df.compile(graph, backend)


def walked(seed, program=None):
    return np.array((program or walker()).run_static({"x": ZEROS}, seed=seed)["y"])


def test_a_draw_is_part_of_its_region():
    (region,) = walker().report().regions
    assert {"step/count", "step/philox_uniform", "place"} <= set(region.nodes)
    assert (walked(1) != walked(2)).all()
    for same in (walker("numpy"), pickle.loads(pickle.dumps(walker()))):
        np.testing.assert_array_equal(walked(1, same), walked(1))


def test_streams_that_share_a_call_each_draw_their_own():
    found = {}

    async def client(supervisor, seed):
        async with supervisor.open_stream(seed=seed) as stream:
            found[seed] = [(await stream.step({"x": x}))["y"][0] for x in ZEROS]

    async def main():
        async with df.open_supervisor(walker()) as supervisor, trio.open_nursery() as nursery:
            for seed in range(5):
                nursery.start_soon(client, supervisor, seed)

    trio.run(main)
    np.testing.assert_equal(found, {seed: list(walked(seed)) for seed in range(5)})


@pytest.mark.parametrize(("first", "second"), [("numpy", "native"), ("native", "numpy")])
def test_snapshots_and_recordings_hold_the_seed_and_the_counts(first, second, tmp_path):
    with walker(first).open_static_stream(seed=5) as stream:
        for x in ZEROS[:2]:
            stream.step({"x": x})
        snapshot = stream.snapshot()
    rest = walker(second).run_static({"x": ZEROS[2:]}, restore=snapshot, record=tmp_path / "r.mcap")
    np.testing.assert_array_equal(rest["y"], walked(5)[2:])
    assert df.replay(tmp_path / "r.mcap", walker(first)).matches
    walker(first).run_static({"x": ZEROS}, seed=9, record=tmp_path / "whole.mcap")
    assert df.replay(tmp_path / "whole.mcap", walker(second)).matches


def test_a_reset_starts_the_numbers_again():
    with walker().open_static_stream(seed=5) as stream:
        stream.step({"x": ZEROS[0]})
        stream.reset()
        np.testing.assert_array_equal(stream.step({"x": ZEROS[0]})["y"][0], walked(5)[0])


@BACKENDS
def test_a_branch_counts_its_own_draws_and_so_does_each_key(backend, tmp_path):
    graph = df.Graph()
    x = graph.input("x", (), "int64")
    draw = functools.partial(flow.random_uniform, (), name="u")
    graph.output("if", flow.cond(x > 0, draw, lambda: np.float32(-1), name="if"))
    graph.output("keyed", flow.keyed(lambda x: draw() + x * 0, x, key=x, name="k")[1])
    df.save(graph, tmp_path / "g.onnx")
    for each in (graph, df.load(tmp_path / "g.onnx")):
        found = df.compile(each, backend).run_static({"x": [1, 0, 1, 2]}, seed=3)
        a, b, c = (philox(3, "if/true/u/philox_uniform", n, (), "f4") for n in range(3))
        assert found["if"] == [a, -1, b, c]
        first, other_key, second, third_key = found["keyed"]
        assert first == other_key == third_key != second


def test_gradients_see_the_numbers_of_that_seed():
    graph = df.Graph()
    noise = flow.random_normal(graph.input("x", (3,)), scale=graph.parameter("scale", 1.0))
    graph.output("loss", noise.sum())
    program = df.compile(graph, "numpy")
    total = sum(program.run_static({"x": ZEROS}, seed=4)["loss"])
    found = df.gradients(program, {"x": ZEROS}, wrt="scale", random_seed=4)
    np.testing.assert_allclose(found["scale"], total, rtol=1e-5)


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "7", True])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(df.UsageError, match="a seed must be a whole number"):
        walker().open_static_stream(seed=seed)


@BACKENDS
@pytest.mark.parametrize(
    ("draw", "bad"), [(flow.random_bernoulli, 1.5), (flow.random_categorical, np.nan)]
)
def test_chances_that_are_none_fail_the_stream(draw, bad, backend):
    graph = df.Graph()
    graph.output("y", draw(graph.input("x", (2,)), name="draw"))
    with pytest.raises(df.NodeError, match="draw/require.*expected"):
        df.compile(graph, backend).run_static({"x": [[0.5, 0.5], [0.5, bad]]})


MODEL = """m (float[2,N] x) => (float[2,N] a, double[2,N] b, float[3] c, float[3] d, float[2,N] e,
                                int32[2,4] f) {
    a = RandomNormalLike<mean = 9.0, scale = 0.01>(x)
    b = RandomUniformLike<dtype = 11, low = 4.0, high = 5.0, seed = 1.0>(x)
    c = RandomNormal<shape = [3]>()
    d = RandomUniform<shape = [3]>()
    e = Bernoulli(x)
    f = Multinomial<sample_size = 4>(x) }"""


def test_onnx_operators_over_sizes_that_vary(tmp_path):
    path = save_text(tmp_path / "m.onnx", MODEL)
    xs = [np.float32(np.indices((2, n)).sum(0) % 2) for n in (1, 5, 20)]
    runs = []
    for backend in ("numpy", "native"):  # the second translation comes from the cache
        graph = df.Graph()
        made = df.load_onnx(path)(graph.input("x", (2, None)))
        for name, value in zip("abcdef", made, strict=True):
            graph.output(name, value)
        runs.append(df.compile(graph, backend).run_static({"x": xs}, seed=1))
    for x, *ours in zip(xs, *runs[0].values(), strict=True):
        theirs = session(path).run(None, {"x": x})
        assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in theirs]
        np.testing.assert_allclose(ours[0], 9, atol=0.06)
        np.testing.assert_allclose(ours[1], 4.5, atol=0.5)
        np.testing.assert_array_equal(ours[4], x)
    np.testing.assert_equal(*({name: run[name] for name in "bdef"} for run in runs))


def test_an_export_draws_with_the_runtimes_own_generator(tmp_path):
    graph = df.Graph()
    graph.output("y", flow.random_normal(graph.input("x", (3000,)), 2, 3))
    assert df.export_onnx(graph, tmp_path / "m.onnx") == {}
    feeds = {"x": np.zeros(3000, np.float32)}
    again = df.compile(graph_of(df.load_onnx(tmp_path / "m.onnx")), "numpy")
    for y in (
        *session(tmp_path / "m.onnx").run(None, feeds),
        *again.run_static({"x": [feeds["x"]]})["y"],
    ):
        np.testing.assert_allclose([y.mean(), y.std()], [2, 3], atol=0.4)
