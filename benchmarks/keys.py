"""One feed of many keys: python -m benchmarks gru kalman keys"""

from __future__ import annotations

import gc
import itertools
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import trio
from onnx import helper, numpy_helper

import dataflow as df
from benchmarks.measure import Side, Stopwatch, race, report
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
    rng = np.random.default_rng(0)
    w, r = (
        rng.uniform(-0.3, 0.3, (3 * CELLS, size)).astype(np.float32) for size in (FEATURES, CELLS)
    )
    functions: dict[str, Callable[[Any], Any]] = {
        "a GRU": lambda x: flow.gru(x, w, r),
        "a frame and a GRU": lambda x: flow.gru(signal.frame(x, FEATURES), w, r),
    }
    for title, function in functions.items():
        program = _keyed(function, (FEATURES,), "float32")
        for keys in 10_000, 100_000:
            micros, size = trio.run(_hold, program, keys)
            print(f"{keys:,} keys of {title}: {micros:.2f} us an event, {size:.0f} bytes a key")
        idle = _keyed(function, (FEATURES,), "float32", idle=1_000)
        sizes = ", ".join(f"{size / 1e3:,.0f}" for size in _ever_new_keys(idle))
        print(f"ever new keys of {title}, with idle=: {sizes} kB after each 5,000", flush=True)


async def _hold(program: df.Program, keys: int) -> tuple[float, float]:
    """The time of an event once all the keys are known, and the memory of a key."""
    names, x = [f"device-{number}" for number in range(keys)], np.ones(FEATURES, np.float32)
    picked = [names[number] for number in np.random.default_rng(0).integers(0, keys, EVENTS)]
    marks: list[float] = []

    def feed() -> Iterator[str]:
        before = _allocated()
        yield from names
        marks.append(_allocated() - before)
        tracemalloc.stop()
        for _ in range(3):
            start = time.process_time()
            yield from picked
            marks.append(time.process_time() - start)
        raise _Enough

    tracemalloc.start()
    await _until_enough(program, {"key": feed(), "x": itertools.repeat(x)})
    return 1e6 * statistics.median(marks[1:]) / EVENTS, marks[0] / keys


def _ever_new_keys(program: df.Program) -> list[int]:
    sizes, x = [], np.ones(FEATURES, np.float32)

    def feed() -> Iterator[int]:
        for start in range(0, 20_000, 5_000):
            yield from range(start, start + 5_000)
            sizes.append(_allocated())
        raise _Enough

    tracemalloc.start()
    feeds = {"key": feed(), "time": itertools.count(), "x": itertools.repeat(x)}
    trio.run(_until_enough, program, feeds)
    tracemalloc.stop()
    return sizes


class _Enough(Exception):
    """Ends a run with no flush, which is not what is being measured."""


async def _until_enough(program: df.Program, feeds: dict[str, Any]) -> None:
    try:
        await program.run(feeds)
    except _Enough:
        return


def _allocated() -> int:
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def _keyed(function: Any, shape: tuple[int, ...], dtype: str, **options: Any) -> df.Program:
    graph = df.Graph()
    key, x = graph.input("key", dtype=object), graph.input("x", shape, dtype)
    if options:
        options["time"] = graph.input("time", dtype=object)
    keys, y = flow.keyed(function, x, key=key, **options)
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
