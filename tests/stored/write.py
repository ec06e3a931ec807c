"""Writes each scenario's files into a new folder: `python -m tests.stored.write FOLDER`.

Run it with the release whose formats are to be kept. version1/ is from commit e6ab7da.
"""

import json
import sys
from pathlib import Path

import numpy as np

import dataflow as df
from tests.onnx.models import node, port, save_model
from tests.stored.scenarios import SCENARIOS, SMALL_MODEL, crash, hold_up, packets, play, wave


def write_small_model():
    nodes = [
        node("Conv", ["x", "kernel"], ["features"], pads=[1, 1]),
        node("MaxPool", ["features"], ["pooled"], kernel_shape=[3], strides=[3]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Gemm", ["flat", "weights", "h"], ["sum"]),
        node("Tanh", ["sum"], ["h_out"]),
        node("Softmax", ["h_out"], ["scores"]),
        node("TopK", ["scores", "k"], ["top", "best"]),
    ]
    weights = {
        "kernel": wave(6, 5).reshape(2, 1, 3) * 4,
        "weights": wave(32, 9).reshape(8, 4),
        "k": np.int64([2]),
    }
    inputs = [port("x", (1, 1, 12)), port("h", (1, 4))]
    outputs = [port("scores", (1, 4)), port("best", (1, 2), "int64"), port("h_out", (1, 4))]
    save_model(SMALL_MODEL, nodes, inputs, outputs, weights)


def write(folder):
    folder.mkdir()
    for name, scenario in SCENARIOS.items():
        if scenario.operators is not None:
            df.save(scenario.build(), folder / f"{name}.onnx")
        for backend in ("numpy", "native"):
            program, stem = df.compile(scenario.build(), backend), f"{folder / name}.{backend}"
            (before, after), (snapshot,) = play(
                program, scenario.before, scenario.after, record=f"{stem}.mcap"
            )
            Path(f"{stem}.snapshot").write_bytes(snapshot)
            Path(f"{stem}.json").write_text(json.dumps({"before": before, "after": after}) + "\n")
            resumed, _ = play(
                program, scenario.after, restore=snapshot, record=f"{stem}.resumed.mcap"
            )
            assert resumed == [after]
    for backend in ("numpy", "native"):
        phone, stem = (
            df.compile(SCENARIOS["phone"].build(), backend, capacity=1),
            folder / "held_up",
        )
        Path(f"{stem}.{backend}.snapshot").write_bytes(hold_up(phone))
    (whole,), _ = play(phone, packets(0, 560))
    Path(f"{stem}.json").write_text(json.dumps(whole) + "\n")
    service = df.compile(SCENARIOS["service"].build())
    crash(service, folder / "crash.mcap")
    crash(service, df.FlightRecorder(folder / "crash.flight.mcap", seconds=0.5))


if __name__ == "__main__":
    if not SMALL_MODEL.exists():
        write_small_model()
    write(Path(sys.argv[1]))
