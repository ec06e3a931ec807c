"""Silero VAD beside onnxruntime: one step, a whole clip, and the time to start."""

from __future__ import annotations

import importlib.metadata
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import soundfile
import trio

import dataflow as df
from benchmarks.measure import compare, pin_to_one_core

MODEL = str(
    importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
)
CLIP = Path(__file__).parent.parent / "examples" / "speech.wav"
SIZE, HOP = 576, 512

_START = f"""
import time
start = time.perf_counter()
import dataflow as df
graph = df.Graph()
silero = df.load_onnx({MODEL!r}, state={{"stateN": "state"}}, constants={{"sr": 16000}})
graph.output("speech", silero(graph.input("audio", (1, {SIZE}))))
df.compile(graph)
print(time.perf_counter() - start)
"""


def speech(frames: int) -> Any:
    samples, _ = soundfile.read(CLIP, dtype="float32")
    return np.resize(samples, frames * HOP)


def windows(samples: Any) -> list[Any]:
    padded = np.pad(samples, (SIZE - HOP, 0))
    return [padded[None, at : at + SIZE].copy() for at in range(0, len(samples), HOP)]


def program(*, framed: bool) -> df.Program:
    graph = df.Graph("vad")
    audio = graph.input("audio", (1, SIZE) if framed else (None,))
    silero = df.load_onnx(MODEL, state={"stateN": "state"}, constants={"sr": 16000})
    graph.output("speech", silero(audio if framed else df.signal.frame(audio, SIZE, HOP)[None]))
    return df.compile(graph)


def session(path: str = MODEL) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def peer_loop(peer: Any, frames: list[Any]) -> list[Any]:
    state, rate, results = np.zeros((2, 1, 128), np.float32), np.array(16000), []
    for frame in frames:
        probability, state = peer.run(None, {"input": frame, "state": state, "sr": rate})
        results.append(probability)
    return results


async def step_through(compiled: df.Program, frames: list[Any]) -> list[Any]:
    results = []
    async with df.open_supervisor(compiled) as supervisor, supervisor.open_stream() as stream:
        for frame in frames:
            results += (await stream.step({"audio": frame}))["speech"]
    return results


def main() -> None:
    pin_to_one_core()
    samples, peer = speech(1000), session()
    frames, framed, chunked = windows(samples), program(framed=True), program(framed=False)
    works: dict[str, Callable[[], Any]] = {
        "one `await stream.step`": lambda: trio.run(step_through, framed, frames),
        "a whole clip through `program.run`": lambda: trio.run(chunked.run, {"audio": [samples]})[
            "speech"
        ],
    }
    for title, work in works.items():
        np.testing.assert_allclose(work(), peer_loop(peer, frames), atol=1e-4)
        print(compare(work, lambda: peer_loop(peer, frames)).line(title, len(frames)))
    starts = [float(subprocess.check_output([sys.executable, "-c", _START])) for _ in range(5)]
    print(f"import, load and compile, in a new process: {np.median(starts):.2f} s")


if __name__ == "__main__":
    main()
