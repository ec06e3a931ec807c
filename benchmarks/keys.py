"""One feed of many keys: python -m benchmarks gru kalman keys"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import trio
from onnx import helper, numpy_helper

import dataflow as df
from benchmarks.measure import Side, Stopwatch, race, report, resident
from dataflow import flow, signal

KEYS, EVENTS, ROUNDS = 2_000, 40_000, 9
FEATURES, CELLS = 8, 32

# A position and a velocity in the plane, of which the position is measured.
F = np.eye(4) + 0.1 * np.eye(4, k=2)
H, Q, R = np.eye(2, 4), 0.01 * np.eye(4), 0.25 * np.eye(2)


def kalman_step(z: Any, x: Any, p: Any) -> tuple[Any, Any]:
    """For arrays and for a graph's values alike."""
    x, p = F @ x, F @ p @ F.T + Q
    gain = np.linalg.solve(H @ p @ H.T + R, H @ p).T
    return x + gain @ (z - H @ x), p - gain @ H @ p


def gru() -> None:
    feeds = _feeds(KEYS, EVENTS, (1, 1, FEATURES), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = _save_gru(Path(folder) / "gru.onnx")
        program = _keyed(df.load_onnx(path, state={"next": "h"}), (1, 1, FEATURES), "float32")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        run = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run
    start = np.zeros((1, 1, CELLS), np.float32)

    def with_a_dict(stopwatch: Stopwatch) -> Any:
        states: dict[str, Any] = {}
        results = []
        with stopwatch:
            for key, x in zip(feeds["key"], feeds["x"], strict=True):
                (h,) = (states[key],) = run(["next"], {"x": x, "h": states.get(key, start)})
                results.append((key, h))
        return [h for _, h in results]

    found = race(_whole(program, feeds), {"onnxruntime": with_a_dict}, ROUNDS)
    report(f"A GRU of {CELLS} cells for each of {KEYS:,} keys", found, EVENTS)


def kalman() -> None:
    feeds, start = _feeds(KEYS, EVENTS, (2,), np.float64), (np.zeros(4), np.eye(4))

    def track(z: Any) -> Any:
        state, covariance = map(flow.memorize, start)
        x, p = kalman_step(z, state.previous, covariance.previous)
        covariance.feed(p)
        return state.feed(x)

    def with_a_dict(stopwatch: Stopwatch) -> Any:
        states: dict[str, Any] = {}
        results = []
        with stopwatch:
            for key, z in zip(feeds["key"], feeds["x"], strict=True):
                x, _ = states[key] = kalman_step(z, *states.get(key, start))
                results.append((key, x))
        return [x for _, x in results]

    ours = _whole(_keyed(track, (2,), "float64"), feeds)
    found = race(ours, {"NumPy": with_a_dict}, 5, tolerance=1e-9)
    report(f"A 4-state Kalman filter for each of {KEYS:,} keys", found, EVENTS)


def growth() -> None:
    """Each figure is from a new process, since Python keeps the memory that it has freed."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for title, count in ("a GRU", 100_000), ("a frame and a GRU", 10_000):
            for keys in 10_000, 100_000:
                micros, size = pool.submit(_hold, title, keys).result()
                print(f"{keys:,} keys of {title}: {micros:.1f} us an event, {size:.0f} bytes a key")
            sizes = pool.submit(_ever_new_keys, title, count).result()
            listed = ", ".join(f"{size / 1e6:.1f}" for size in sizes)
            print(f"the same with idle=: {listed} MB after each {count:,} new keys", flush=True)


def _hold(title: str, keys: int) -> tuple[float, float]:
    """The time of an event once all the keys are known, and the memory of a key."""
    names = [f"device-{number}" for number in range(keys)]
    picked = [names[number] for number in np.random.default_rng(0).integers(0, keys, 10_000)]
    marks: list[float] = []

    def feed() -> Iterator[str]:
        yield from names[:1_000]
        before = resident()
        yield from names[1_000:]
        marks.append(resident() - before)
        for _ in range(5):
            start = time.process_time()
            yield from picked
            marks.append(time.process_time() - start)

    _feed_all(title, {"key": feed()})
    return 1e6 * statistics.median(marks[1:]) / len(picked), marks[0] / (keys - 1_000)


def _ever_new_keys(title: str, count: int) -> list[int]:
    sizes = []

    def feed() -> Iterator[int]:
        for start in range(0, 5 * count, count):
            yield from range(start, start + count)
            sizes.append(resident())

    _feed_all(title, {"key": feed(), "time": itertools.count()}, idle=1_000)
    return sizes


class _Enough(Exception):
    """Ends a run with no flush, which is not what is being measured."""


def _feed_all(title: str, feeds: dict[str, Iterator[Any]], **options: Any) -> None:
    """The results go to a sink, since a run would keep those of an output."""
    rng = np.random.default_rng(0)
    w, r = (rng.uniform(-0.3, 0.3, (3 * CELLS, n)).astype(np.float32) for n in (FEATURES, CELLS))

    def function(x: Any) -> Any:
        return flow.gru(signal.frame(x, FEATURES) if "frame" in title else x, w, r)

    def then_stop(keys: Iterator[Any]) -> Iterator[Any]:
        yield from keys
        raise _Enough

    _, y = _add_keyed(graph := df.Graph(), function, (FEATURES,), "float32", **options)
    df.operator(lambda y: None, outputs=())(y)
    feeds |= {"key": then_stop(feeds["key"]), "x": itertools.repeat(np.ones(FEATURES, np.float32))}
    with contextlib.suppress(_Enough):
        trio.run(df.compile(graph).run, feeds)


def _add_keyed(
    graph: df.Graph, function: Any, shape: tuple[int, ...], dtype: str, **options: Any
) -> Any:
    key, x = graph.input("key", dtype=object), graph.input("x", shape, dtype)
    if options:
        options["time"] = graph.input("time", dtype=object)
    return flow.keyed(function, x, key=key, **options)


def _keyed(function: Any, shape: tuple[int, ...], dtype: str) -> df.Program:
    keys, y = _add_keyed(graph := df.Graph(), function, shape, dtype)
    graph.output("key", keys)
    graph.output("y", y)
    return df.compile(graph)


def _whole(program: df.Program, feeds: dict[str, list[Any]]) -> Side:
    def run(stopwatch: Stopwatch) -> Any:
        with stopwatch:
            outputs = trio.run(program.run, feeds)
        assert outputs["key"] == feeds["key"]
        return outputs["y"]

    return run


def _feeds(keys: int, events: int, shape: tuple[int, ...], dtype: Any) -> dict[str, list[Any]]:
    rng = np.random.default_rng(0)
    return {
        "key": [f"device-{number}" for number in rng.integers(0, keys, events)],
        "x": list(rng.standard_normal((events, *shape)).astype(dtype)),
    }


def _save_gru(path: Path) -> Path:
    """As PyTorch exports one."""
    rng = np.random.default_rng(0)
    shapes = {"w": (1, 3 * CELLS, FEATURES), "r": (1, 3 * CELLS, CELLS), "b": (1, 6 * CELLS)}
    weights = [
        numpy_helper.from_array(rng.uniform(-0.3, 0.3, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    node = helper.make_node(
        "GRU",
        ["x", "w", "r", "b", "", "h"],
        ["y", "next"],
        hidden_size=CELLS,
        linear_before_reset=1,
    )
    sizes = {
        "x": (1, 1, FEATURES),
        "h": (1, 1, CELLS),
        "y": (1, 1, 1, CELLS),
        "next": (1, 1, CELLS),
    }
    ports = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in sizes.items()]
    graph = helper.make_graph([node], "gru", ports[:2], ports[2:], weights)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path
