"""`save` and `load`. The file of each format version in saved/ must never change."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import dataflow as df
from dataflow import flow, ops, signal
from dataflow.graph.generic import KERNELS
from dataflow.graph.node import nested_nodes
from dataflow.onnx import limits
from dataflow.onnx.saved import FORMAT_VERSION, is_saved_graph
from dataflow.program import plan_of
from dataflow.recording.header import fingerprint
from tests.onnx import fuzzing
from tests.onnx.models import graph_of
from tests.random_graphs import negate, random_recipe
from tests.running import bits, listed, run_static, with_leftovers
from tests.shared import packaged_silero

SAMPLES = Path(__file__).with_name("saved")
ROWS = list(np.float32([[1, 2], [-3, 1], [5, 6], [0, -2]]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.onnx"


@pytest.fixture(autouse=True)
def shift_kernel(monkeypatch):
    monkeypatch.setitem(KERNELS, ("numpy", "Shift"), lambda x, by: x + by["amounts"])


@df.operator(shape=(2,), state=("total",))
class Accumulate:
    def __init__(self, gain):
        self.gain, self.total = gain, 0

    def __call__(self, x):
        self.total = self.total + self.gain * x
        return self.total


def outline(graph):
    nodes = nested_nodes(graph.nodes)
    ports = graph.inputs, graph.parameters, graph.outputs, graph.merge_points
    return (
        [
            (n.path, n.operator.name, [(v.path, v.type, v.known is None) for v in n.inputs])
            for n in nodes
        ],
        [[(name, value.path, value.type) for name, value in each.items()] for each in ports],
        (graph.name, graph.loop, dict(graph.input_rates), dict(graph.output_rates)),
    )


def assert_survives(graph, path, feeds, backend, operators=(), parameters=None):
    df.save(graph, path)
    loaded = df.load(path, operators)
    assert outline(loaded) == outline(graph)
    programs = [df.compile(each, backend) for each in (graph, loaded)]
    assert fingerprint(plan_of(programs[0])) == fingerprint(plan_of(programs[1]))
    before, after = (with_leftovers(run_static, p, feeds, parameters) for p in programs)
    assert (bits(before[0]), before[1]) == (bits(after[0]), after[1])


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_give_the_same_bits(seed, backend, path):
    recipe = random_recipe(seed)
    graph = recipe.graph()
    python = {
        n.path: df.operator(shape=n.outputs[0].shape)(negate)
        for n in graph.nodes
        if n.operator.name == "negate"
    }
    assert_survives(graph, path, recipe.feeds(), backend, python, recipe.parameters())


def sample_graph():
    """Some of everything, with results that are exact in float32."""
    graph = df.Graph("sample", loop="trio")
    x, gain = graph.input("x", (2,), sample_rate=8000), graph.parameter("gain", 2.0)

    @df.meta_operator
    def smooth(x):
        state = flow.memorize(np.float32([1, 0]), delay=2, name="state")
        return state.feed(gain * x + state.previous)

    def row(total, item):
        held = flow.memorize(np.float32(0))
        return total + held.feed(held.previous + item), total * gain

    shift = df.GenericOperator(
        "Shift",
        ["x"],
        attributes={"by": {"amounts": np.float32([1, -1])}},
        shape_rule=df.GenericOperator.same_as_inputs,
    )
    graph.output("smooth", smooth(x)[::-1], sample_rate=8000)
    graph.output("cond", flow.cond(x[0] > 0, lambda a: shift(a) * x, ops.negative, x))
    graph.output("python", Accumulate(3)(x))
    graph.output("while", *flow.while_loop(lambda a: a.sum() < 9, lambda a: a + gain, x))
    graph.output("scan", flow.scan(row, np.float32(1), x, reverse=True)[1])
    graph.output("frames", flow.stack(signal.frame(x, 3, 2), 2).max(0))
    graph.output("kept", flow.keep(ops.pad(x, (1, 0), constant_values=-1), x[1] > 1))
    graph.merge_point("features", graph.outputs["smooth"])
    return graph


SAMPLE_RESULTS = {
    "smooth": [[4, 3], [2, -5], [16, 13], [-2, -5]],
    "cond": [[2, 2], [3, -1], [30, 30], [0, 2]],
    "python": [[3, 6], [-6, 9], [9, 27], [9, 21]],
    "while": [[5, 6], [3, 7], [5, 6], [6, 4]],
    "scan": [[6, 2], [10, 2], [16, 2], [22, 2]],
    "frames": [[2, 1, 2], [6, 5, 6]],
    "kept": [[-1, 1, 2], [-1, 5, 6]],
}


def test_every_kind_of_node_survives(path, backend):
    assert_survives(sample_graph(), path, {"x": ROWS}, backend, [Accumulate], {"gain": 3})
    onnx.checker.check_model(path)
    first = path.read_bytes()
    df.save(df.load(path, [Accumulate]), path)
    assert path.read_bytes() == first


def test_an_edited_graph_keeps_its_order(path, backend):
    graph = sample_graph()
    graph.insert(graph.inputs["x"], ops.absolute)
    assert_survives(graph, path, {"x": ROWS}, backend, [Accumulate])


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_still_opens(version, backend):
    graph = df.load(SAMPLES / f"version{version}.onnx", [Accumulate])
    assert listed(df.compile(graph, backend).run_static({"x": ROWS})) == SAMPLE_RESULTS


def test_a_model_among_signal_nodes(path, backend):
    graph = df.Graph()
    audio = signal.resample(signal.decode_pcm(graph.input("pcm", dtype=bytes)), 8000, 16000)
    audio = signal.istft(signal.stft(audio, 64, 16, center=True), 64, 16, center=True, like=audio)
    silero = df.load_onnx(packaged_silero(), state="auto", constants={"sr": 16000})
    graph.output("speech", silero(signal.frame(audio, 576, 512)[None]))
    assert_survives(graph, path, {"pcm": [np.random.default_rng(0).bytes(2000)]}, backend)


def test_a_model_of_varying_shape(path, backend):
    model = df.load_onnx(packaged_silero().with_name("silero_vad_16k_sequence.onnx"), state="auto")
    feeds = {"input": [np.ones((length, 576), np.float32) for length in (1, 3)]}
    assert_survives(graph_of(model), path, feeds, backend)


@pytest.mark.parametrize(
    "data",
    [None, "=1\udc80", b"\0", -0.0, float("inf"), 2**70, 1j, (1, [2, {3: ()}]), np.float16(2)],
    ids=ascii,
)
def test_plain_data_keeps_its_type(data, path):
    graph = df.Graph()
    graph.parameter("p", data, object)
    df.save(graph, path)
    assert repr(df.load(path).parameters["p"].node.attributes["default"]) == repr(data)


def test_an_object_is_refused_and_the_old_file_stays(path):
    path.write_text("old")
    graph = df.Graph()
    graph.parameter("client", object(), object)
    with pytest.raises(df.GraphError, match="parameter:client.*holds a object"):
        df.save(graph, path)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]
    with pytest.raises(df.GraphError, match="cannot write .*No such file"):
        df.save(df.Graph(), path.parent / "missing" / "graph.onnx")


def test_what_could_not_be_loaded_is_not_saved(path, monkeypatch):
    huge = df.Graph()
    huge.output("y", ops.broadcast_to(huge.input("x", ()), (2**20, 2**20))[0, 0])
    monkeypatch.setattr(limits, "NODES", 20)
    for graph, message in [
        (huge, "past the limit"),
        (sample_graph(), "limit of 20 nodes"),
        (df.Graph("caf\udce9"), "is not UTF-8"),
    ]:
        with pytest.raises(df.GraphError, match=message):
            df.save(graph, path)
    assert not path.exists()


def test_a_replaced_file_keeps_its_permissions_and_may_have_a_long_name(tmp_path):
    path = tmp_path / ("g" * 250 + ".onnx")
    path.touch(0o600)
    df.save(sample_graph(), path)
    assert (is_saved_graph(path), path.stat().st_mode & 0o777) == (True, 0o600)


def test_a_loaded_graph_takes_the_originals_snapshot_and_recording(path, backend):
    df.save(sample_graph(), path)
    original, loaded = (
        df.compile(graph, backend) for graph in (sample_graph(), df.load(path, [Accumulate]))
    )
    with original.open_static_stream(record=path.with_name("run.mcap")) as stream:
        for row in ROWS[:3]:
            stream.step({"x": row})
        snapshot, rest = stream.snapshot(), stream.step({"x": ROWS[3]})
    assert df.replay(path.with_name("run.mcap"), loaded).matches
    assert bits(loaded.run_static({"x": ROWS[3:]}, restore=snapshot)) == bits(rest)


def test_python_nodes_must_be_supplied_and_fit(path):
    graph = df.Graph()
    x = graph.input("x", (2,))
    graph.output("y", Accumulate(2)(Accumulate(3)(x, name="first"), name="second"))
    df.save(graph, path)

    def first_result(operators):
        return df.compile(df.load(path, operators)).run_static({"x": ROWS})["y"][0].tolist()

    assert first_result([Accumulate]) == [6, 12]
    assert first_result({"Accumulate": Accumulate, "second": Accumulate(10)}) == [30, 60]
    for operators, message in [
        ((), r"\['Accumulate'\], whose code is not in the file"),
        ([Accumulate(1)], "differed in code or settings; supply each under its path"),
        ({"first": abs, "second": abs}, "expected what df.operator returns"),
        (dict.fromkeys(["first", "second"], df.operator(abs)), "saved with the outputs"),
        (dict.fromkeys(["first", "second"], df.operator(divmod)), "cannot take"),
    ]:
        with pytest.raises(df.GraphError, match=message):
            df.load(path, operators)


def test_the_two_kinds_of_file_are_told_apart(path):
    df.save(sample_graph(), path)
    assert [is_saved_graph(p) for p in (path, packaged_silero(), path.parent)] == [1, 0, 0]
    with pytest.raises(df.GraphError, match="open it with df.load$"):
        df.load_onnx(path)
    with pytest.raises(df.GraphError, match="open it with df.load_onnx"):
        df.load(packaged_silero())
    model = onnx.load(path)
    model.opset_import[0].version += 1
    onnx.save(model, path)
    with pytest.raises(df.GraphError, match="format version .*upgrade"):
        df.load(path, [Accumulate])


def test_any_change_to_a_saved_file_is_refused(path):
    df.save(sample_graph(), path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in [*range(0, 100, 5), *rng.integers(100, len(whole), size=150)]:
        changed = bytes([whole[place] ^ rng.integers(1, 256)])
        for content in (whole[:place] + changed + whole[place + 1 :], whole[:place]):
            path.write_bytes(content)
            with pytest.raises(df.InputError, match="saved graph"):
                df.load(path, [Accumulate])


@pytest.mark.parametrize("seed", range(4))
def test_damage_with_no_checksum_to_show_it_is_still_a_clear_error(seed, path):
    outcomes = [fuzzing.outcome(path, 25 * seed + n) for n in range(25)]
    assert outcomes.count("refused") > 12


@pytest.mark.parametrize(
    ("operator", "damage", "message"),
    [
        ("memorize", lambda node: setattr(node.attribute[1], "name", "dmlay"), "lacks delay="),
        ("memorize", lambda node: setattr(node.attribute[1], "s", b"0"), "cannot have delay=0"),
        ("add", lambda node: node.input.__setitem__(0, node.output[0]), "form a cycle"),
        ("add", lambda node: node.input.append(node.input[0]), "too many inputs"),
        ("getitem", lambda node: node.input.append(node.input[0]), "does not take 1 arrays"),
        ("Feed", lambda node: node.input.reverse(), "is no Memorize"),
        ("cond", lambda node: fuzzing.nest(node, 25), "nest deeper than the limit of 24"),
        ("keep", lambda node: setattr(node.attribute[0], "s", b"[" * 10**5), "damaged"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(operator, damage, message, path):
    model = onnx.load(SAMPLES / "version1.onnx")
    damage(next(node for node in model.graph.node if node.op_type == operator))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(df.GraphError, match=message):
        df.load(path, [Accumulate])
