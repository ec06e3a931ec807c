import os
import stat
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

from dataflow.kernels.native import cache, image, jit
from dataflow.kernels.native.target import host
from tests.native.harness import evaluate, normal

X = normal(0, 3, 5)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def builds(folder, monkeypatch):
    """The texts that have gone through LLVM."""
    texts, assemble = [], jit.assemble
    monkeypatch.setattr(jit, "assemble", lambda text, to: texts.append(text) or assemble(text, to))
    return texts


def layer(seed=1, function="add", rounds=2, path="layer", target=None):
    weights = normal(seed, 5, 5)

    def write(b, x):
        b.path = path

        def body(carried, _):
            return [b.map(function, b.matmul(carried[0], b.constant(weights)), x)], []

        return b.scan(body, [x], count=rounds)[0]

    expected = X
    for _ in range(rounds):
        expected = getattr(np, function)(expected @ weights, X)
    np.testing.assert_allclose(evaluate(write, X, target=target)[0], expected, atol=1e-5)


def test_a_second_start_compiles_nothing(builds):
    layer()
    layer(path="renamed")
    assert len(builds) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"function": "subtract"},
        {"rounds": 4},
        {"target": attrs.evolve(host(), vector_bytes=8)},
    ],
)
def test_other_weights_work_or_processor_are_compiled_afresh(builds, change):
    layer()
    layer(**change)
    assert len(builds) == 2


def test_another_version_is_compiled_afresh(builds, monkeypatch):
    layer()
    monkeypatch.setattr(image, "_compiler_version", lambda: "next")
    layer()
    assert len(builds) == 2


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
    (folder / "one.kernel").rename(folder / "two.kernel")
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


def test_it_can_be_turned_off(builds, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, "")
    layer()
    layer()
    assert len(builds) == 2


def test_readers_among_writers_see_only_whole_entries(folder):
    contents = [bytes([number]) * 200_000 for number in range(4)]

    def write_and_read(content):
        cache.write("key", content)
        return cache.read("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 25)) <= set(contents)
    assert [path.name for path in folder.iterdir()] == ["key.kernel"]


def test_the_entries_that_were_used_longest_ago_are_dropped(folder, monkeypatch):
    for age, key in enumerate(["new", "old", "used"]):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (0, 1000 - age))
    cache.read("used")
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    cache._make_room.cache_clear()
    cache.write("next", b"")
    assert sorted(path.stem for path in folder.iterdir()) == ["new", "next", "used"]
