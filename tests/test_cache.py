import os
import stat
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

import dataflow as df
from dataflow import cache, flow, ops
from dataflow.cli import main
from dataflow.graph.generic import KERNELS
from dataflow.graph.operator import Operator
from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.target import host
from tests.native.harness import normal
from tests.onnx.models import node, port, save_model

X = normal(0, 5, 5)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    return tmp_path / "compiled"


@pytest.fixture
def builds(folder, monkeypatch):
    """The texts that have gone through LLVM."""
    texts, assemble = [], jit.assemble
    monkeypatch.setattr(jit, "assemble", lambda text, to: texts.append(text) or assemble(text, to))
    return texts


def check(build):
    """Three steps of the native back end against NumPy's."""
    graph = df.Graph()
    graph.output("y", build(graph.input("x", X.shape)))
    feeds = {"x": [X, 2 * X, -X]}
    native, plain = (df.compile(graph, each).run_static(feeds) for each in ("native", "numpy"))
    np.testing.assert_allclose(native["y"], plain["y"], rtol=1e-4, atol=1e-5)


def layer(seed=1, function="add", rounds=2, axis=0, swap=False, delay=1, gain=2.0, name="layer"):
    def build(x):
        def body(h, _):
            operands = h @ normal(seed, 5, 5), x * gain
            return ops.tanh(getattr(ops, function)(*operands) - operands[swap]), h

        last, _ = flow.scan(body, x, np.zeros((rounds, 1), np.float32), name=name)
        total = flow.memorize(np.zeros(5, np.float32), delay=delay)
        return total.feed(total.previous + last.sum(axis))

    check(build)


def test_a_second_start_compiles_nothing(builds):
    layer()
    layer(name="renamed")
    assert len(builds) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"function": "multiply"},
        {"rounds": 4},
        {"axis": 1},
        {"swap": True},
        {"delay": 2},
        {"gain": 3.0},
    ],
)
def test_any_change_to_the_work_is_compiled_afresh(builds, change):
    layer()
    layer(**change)
    assert len(builds) == 2


@pytest.mark.parametrize(
    "change", [("_version", lambda: "next"), ("host", lambda: attrs.evolve(host(), cpu="other"))]
)
def test_another_version_or_processor_is_compiled_afresh(builds, monkeypatch, change):
    layer()
    monkeypatch.setattr(cache, *change)
    layer()
    assert len(builds) == 2


def test_a_users_native_kernel_is_keyed_by_what_it_builds(builds, monkeypatch):
    scale = df.GenericOperator("Scale", ["x"], shape_rule=df.GenericOperator.same_as_inputs)
    for gain in 2.0, 3.0, 2.0:
        for backend in "native", "numpy":
            monkeypatch.setitem(KERNELS, (backend, "Scale"), lambda x, gain=gain: x * gain)
        check(scale)
    assert len(builds) == 2


def test_an_operator_that_is_not_built_in_is_never_taken_for_another(builds):
    for function in "negative", "absolute":

        def lower(builder, x, function=function):
            return builder.map(function, x)

        check(Operator("negative", ("x",), lambda x: x, kernel=getattr(np, function), lower=lower))
    assert len(builds) == 2


def test_a_fault_in_shared_code_names_its_own_node(builds):
    for name in "first", "second":
        graph = df.Graph()
        graph.output("y", ops.take(X, graph.input("i", (), "int64"), 0, name=name) + 1)
        with pytest.raises(df.NodeError, match="index 7 is out of bounds") as raised:
            df.compile(graph).run_static({"i": [7]})
        assert raised.value.node == name
    assert len(builds) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:900] + b"?!" + data[902:]],
)
def test_a_damaged_entry_is_rebuilt(folder, builds, damage):
    layer()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    layer()
    layer()
    assert len(builds) == 2


def test_an_entry_under_the_wrong_name_is_not_run(folder):
    cache.write("one", b"code")
    (folder / "one.entry").rename(folder / "two.entry")
    assert cache.read("two") is None


def test_only_its_owner_can_read_or_write_it(folder):
    layer()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


def test_what_others_can_write_is_not_run(folder, builds, caplog):
    layer()
    next(folder.iterdir()).chmod(0o666)
    layer()
    folder.chmod(0o777)
    layer()
    assert len(builds) == 3
    assert "another user owns it or can write to it" in caplog.text


def test_what_another_user_owns_is_not_run(builds, monkeypatch):
    layer()
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    layer()
    assert len(builds) == 2


def test_a_folder_that_cannot_be_made_costs_only_time(folder, caplog):
    folder.write_text("in the way")
    layer()
    assert f"set {cache.VARIABLE} to a folder of your own" in caplog.text


def test_the_command_says_once_that_it_will_not_use_a_folder(folder, tmp_path, capsys):
    folder.mkdir()
    folder.chmod(0o770)
    model, data = tmp_path / "double.py", tmp_path / "x.npy"
    model.write_text("import dataflow as df; g = df.Graph(); g.output('y', g.input('x', (5,)) * 2)")
    np.save(data, X)
    assert main(["run", f"{model}:g", str(data), "-o", str(tmp_path / "y.npy")]) == 0
    assert capsys.readouterr().err.count(f"warning: compiled code is not kept in {folder}") == 1


def test_it_can_be_turned_off(builds, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, "")
    layer()
    layer()
    assert len(builds) == 2


def test_readers_among_writers_see_only_whole_entries(folder):
    contents = [bytes([number]) * 200_000 for number in range(4)]

    def write_and_read(content):
        cache.write("key", content)
        return bytes(cache.read("key"))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 25)) <= set(contents)
    assert [path.name for path in folder.iterdir()] == ["key.entry"]


def test_the_entries_that_were_used_longest_ago_are_dropped(folder, monkeypatch):
    for age, key in enumerate(["new", "old", "used"]):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.entry", (0, 1000 - age))
    cache.read("used")
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    monkeypatch.setattr(cache, "_allowances", {})
    cache.write("next", b"")
    assert sorted(path.stem for path in folder.iterdir()) == ["new", "next", "used"]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("processes", [1, 16])
def test_the_limit_holds_however_long_processes_go_on_writing(folder, monkeypatch, processes):
    monkeypatch.setattr(cache, "_MOST_BYTES", most := 200_000)
    rng, allowances = np.random.default_rng(0), [{} for _ in range(processes)]
    for number in range(200):
        monkeypatch.setattr(cache, "_allowances", allowances[number % processes])
        cache.write(str(number), bytes(rng.choice([300, 700, 30_000], p=[0.45, 0.45, 0.1])))
        assert size_of(folder) <= most
    assert size_of(folder) > most / 2


def test_an_entry_past_the_limit_pushes_no_other_out(folder, monkeypatch, caplog):
    monkeypatch.setattr(cache, "_MOST_BYTES", 2000)
    cache.write("small", b"code")
    cache.write("large", [bytes(1000)] * 2)
    assert [path.stem for path in folder.iterdir()] == ["small"]
    assert "too large for the cache" in caplog.text


def test_an_entry_that_is_not_private_gives_way_to_one_that_is(folder, tmp_path):
    cache.write("open", b"old")
    (folder / "open.entry").chmod(0o666)
    (folder / "link.entry").symlink_to(tmp_path / "elsewhere")
    for key in "open", "link":
        cache.write(key, b"new")
        assert cache.read(key) == b"new"
    assert not (tmp_path / "elsewhere").exists()


def test_weights_are_read_from_the_cache_once_and_used_in_place(builds):
    weights, graph = normal(0, 1000, 1000), df.Graph()
    graph.output("y", graph.input("x", (1000,)) @ weights)
    first = df.compile(graph)
    tracemalloc.start()
    try:
        second = df.compile(graph)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(builds) == 1
    assert peak < 1.5 * weights.nbytes
    feeds = {"x": [weights[0]]}
    np.testing.assert_array_equal(first.run_static(feeds)["y"], second.run_static(feeds)["y"])


@pytest.mark.parametrize("nested", [False, True])
def test_nodes_have_the_same_paths_on_a_first_start_as_on_a_second(folder, tmp_path, nested):
    """The sizes of a state that grows are found by trial, which the cache then spares."""
    path = save_model(
        tmp_path / "grows.onnx",
        [
            node("Concat", ["seen", "x"], ["seen_out"], axis=0),
            node("ReduceSum", ["seen_out"], ["y"]),
        ],
        [port("x", ["m"]), port("seen", ["n"])],
        [port("y"), port("seen_out")],
    )

    def thrice(x):
        model = df.load_onnx(path, state={"seen_out": "seen"}, shapes={"seen": (1,)})
        return model(x) + model(np.tile(x, 2)) + model(np.tile(x, 3))

    def paths():
        graph = df.Graph()
        graph.output("y", (df.meta_operator(thrice) if nested else thrice)(graph.input("x", (1,))))
        return [each.path for each in graph.nodes]

    assert paths() == paths()
