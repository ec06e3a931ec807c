"""Models in memory, and weights that are large enough to be blobs of the cache."""

import io
import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import dataflow as df
from dataflow import blobs, cache
from dataflow.onnx import content, read, translate, wire_format
from dataflow.onnx.parse import with_weights
from dataflow.program import plan_of
from tests.onnx.models import graph_of, node, port, save_accumulator

SIZE = 256
X = np.linspace(-1, 1, SIZE, dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache" / "compiled"


@pytest.fixture
def work(monkeypatch):
    """The reading of weights, parsing and translating that has been done."""
    done = []
    for module, name in (content, "_blob"), (read, "read_model"), (translate, "translate_model"):

        def noting(*given, name=name, real=getattr(module, name)):  # noqa: B008
            done.append(name)
            return real(*given)

        monkeypatch.setattr(module, name, noting)
    return done


@pytest.fixture
def settled(monkeypatch):
    """Files count as old enough for their status to be trusted."""
    monkeypatch.setattr(content, "_SETTLED_NS", -(10**9))


def weights(seed):
    return np.random.default_rng(seed).normal(0, 0.1, (3, SIZE, SIZE)).astype(np.float32)


def expected(seed):
    first, second, third = weights(seed)
    return X @ first.T @ second @ third


def model_of(seed, *, as_input=False):
    """Its weights are an initializer, a Constant node, and an initializer in a branch."""
    first, second, third = map(numpy_helper.from_array, weights(seed), ("w", "", "v"))
    taken = helper.make_graph([node("MatMul", "bv", "t")], "a", [], [port("t", (SIZE,))], [third])
    other = helper.make_graph([node("Neg", "b", "e")], "b", [], [port("e", (SIZE,))])
    nodes = [
        node("Transpose", "w", "u"),
        node("MatMul", "xu", "a"),
        node("Constant", "", "k", value=second),
        node("MatMul", "ak", "b"),
        node("If", "c", "y", then_branch=taken, else_branch=other),
    ]
    inputs = [port("x", (SIZE,)), port("c", (), bool), *[port("w", (SIZE, SIZE))] * as_input]
    graph = helper.make_graph(nodes, "test", inputs, [port("y", (SIZE,))], [first])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def write(path, seed, external=False, **options):
    if external:
        path.with_name("data").unlink(missing_ok=True)
    storage = {"save_as_external_data": external, "location": "data", "convert_attribute": True}
    onnx.save(model_of(seed, **options), path, **storage)
    return path


def check(model, seed, backend="numpy"):
    program = df.compile(graph_of(model), backend)
    (y,) = program.run_static({"x": [X], "c": [True]})["y"]
    np.testing.assert_allclose(y, expected(seed), atol=1e-4)
    return program


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("form", ["proto", bytes, bytearray, memoryview])
def test_a_model_in_memory_is_loaded_and_left_alone(form, is_cached, monkeypatch):
    if not is_cached:
        monkeypatch.setenv(cache.VARIABLE, "")
    proto = model_of(1)
    model = df.load_onnx(proto if form == "proto" else form(proto.SerializeToString()))
    assert proto == model_of(1)
    proto.Clear()
    assert model.files == ()
    check(model, 1)


def test_a_model_in_memory_takes_the_options_of_a_file(tmp_path):
    proto = onnx.load(save_accumulator(tmp_path / "sum.onnx"))
    graph = graph_of(df.load_onnx(proto, state="auto", constants={"gain": 2}))
    assert graph.outputs["y"].path.startswith("model/")
    made = df.compile(graph, "numpy").run_static({"x": [[1, 2], [3, 4]]})["y"]
    assert np.array(made).tolist() == [[2, 4], [8, 12]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "model 'model': expected an ONNX model, got an empty file"),
        (onnx.ModelProto(), "expected an ONNX model"),
        (b"model.onnx", "10 bytes are truncated or in another format"),
        (onnx.GraphProto(), "expected a path, bytes or an onnx.ModelProto, got GraphProto"),
        (io.BytesIO(), "got BytesIO; for an open file, give file.read"),
    ],
)
def test_what_is_no_model_is_refused(given, message):
    with pytest.raises(df.GraphError, match=message):
        df.load_onnx(given)


def test_external_data_needs_a_path_or_to_be_loaded(tmp_path):
    path = write(tmp_path / "m.onnx", 1, external=True)
    check(df.load_onnx(path), 1)
    with pytest.raises(df.GraphError, match="give the model's path, or load the data first"):
        df.load_onnx(path.read_bytes())
    check(df.load_onnx(onnx.load(path)), 1)


def test_the_skeleton_is_small_and_loses_nothing():
    proto = model_of(1)
    found = content.read_content(proto.SerializeToString(), "")
    assert (len(found.skeleton) < 1000, len(found.tensors)) == (True, 3)
    assert with_weights(onnx.ModelProto.FromString(found.skeleton), found.tensors) == proto


def test_damaged_bytes_mean_to_the_parser_what_they_meant_before(monkeypatch):
    def parsed(data):
        try:
            return onnx.ModelProto.FromString(data)
        except Exception:
            return None

    monkeypatch.setattr(wire_format, "LARGE_BYTES", 8)
    proto = model_of(1)
    for tensor in proto.graph.initializer[0], proto.graph.node[2].attribute[0].t:
        tensor.raw_data = bytes(range(200))
    del proto.graph.node[4]
    sound, rng, kinds = proto.SerializeToString(), np.random.default_rng(0), set()
    for _ in range(1500):
        damaged = bytearray(sound)
        damaged[rng.integers(len(sound))] = rng.integers(256)
        file = io.BytesIO(data := bytes(damaged[: rng.choice([None, None, rng.integers(600)])]))
        assert parsed(wire_format.without_weights(file, len(data), file.read)) == parsed(data)
        kinds.add(parsed(data) is None)
    assert kinds == {True, False}


def test_large_data_of_the_wrong_size_is_damage():
    proto = model_of(1)
    proto.graph.initializer[0].dims[0] += 1
    with pytest.raises(df.GraphError, match="it is damaged"):
        df.load_onnx(proto)


@pytest.mark.parametrize("options", [{}, {"external": True}, {"as_input": True}])
def test_a_second_start_reads_no_weight(options, tmp_path, work, settled):
    path = write(tmp_path / "m.onnx", 1, **options)
    first = df.load_onnx(path)
    check(first, 1)
    assert work.count("_blob") == 3
    work.clear()
    tracemalloc.start()
    try:
        program = df.compile(graph_of(second := df.load_onnx(path)), "numpy")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (work, second.files) == ([], first.files)
    assert peak < blobs.LARGE_BYTES
    large = [each for each in plan_of(program).statics.constants.values() if each.ndim == 2]
    assert [bool(blobs.blob_of(each)) for each in large] == [True, True]
    check(second, 1, "native")


def test_a_file_that_has_just_changed_is_read_but_not_parsed(tmp_path, work, monkeypatch):
    monkeypatch.setattr(content, "_SETTLED_NS", 3600 * 10**9)
    check(df.load_onnx(path := write(tmp_path / "m.onnx", 1)), 1)
    work.clear()
    check(df.load_onnx(path), 1)
    assert work == ["_blob"] * 3


@pytest.mark.parametrize("external", [False, True])
def test_weights_that_change_in_place_under_the_old_times_are_seen(external, tmp_path, settled):
    path = write(tmp_path / "m.onnx", 1, external)
    (tmp_path / "new").mkdir()
    name = "data" if external else "m.onnx"
    new = write(tmp_path / "new" / "m.onnx", 2, external).with_name(name).read_bytes()
    check(df.load_onnx(path), 1)
    loaded, before = df.load_onnx(path), (tmp_path / name).stat()
    with (tmp_path / name).open("r+b") as file:
        file.write(new)
    os.utime(tmp_path / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    check(df.load_onnx(path), 2)
    check(loaded, 1)
    np.testing.assert_array_equal(loaded.weights["w"], weights(1)[0])


def test_missing_external_data_is_not_hidden_by_the_cache(tmp_path, settled):
    check(df.load_onnx(path := write(tmp_path / "m.onnx", 1, external=True)), 1)
    path.with_name("data").unlink()
    with pytest.raises(df.GraphError, match="cannot read the external data 'data' of tensor"):
        df.load_onnx(path)


def test_any_file_of_the_cache_may_go(tmp_path, folder, settled):
    check(df.load_onnx(path := write(tmp_path / "m.onnx", 1, as_input=True)), 1)
    for file in (files := sorted(folder.iterdir())):
        file.unlink()
        check(df.load_onnx(path), 1)
        assert sorted(folder.iterdir()) == files


def test_large_weights_are_trained_saved_and_pickled(tmp_path):
    model = df.load_onnx(write(tmp_path / "m.onnx", 1, external=True), trainable="w")
    program = check(model, 1)
    assert df.gradients(program, {"x": [X], "c": [True]}, of="y", wrt="w")["w"].any()
    (y,) = pickle.loads(pickle.dumps(program)).run_static({"x": [X], "c": [True]})["y"]
    np.testing.assert_allclose(y, expected(1), atol=1e-4)
    model.save(tmp_path / "same.onnx", {})
    model.save(tmp_path / "new.onnx", dict(zip("wkv", weights(2), strict=True)))
    df.save(graph_of(df.load_onnx(tmp_path / "same.onnx")), tmp_path / "graph.onnx")
    (y,) = df.compile(df.load(tmp_path / "graph.onnx"), "numpy").run_static(
        {"x": [X], "c": [True]}
    )["y"]
    np.testing.assert_allclose(y, expected(1), atol=1e-4)
    check(df.load_onnx(tmp_path / "new.onnx"), 2)
