"""A new process, from its first import to its exit, that takes one step of a model."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks import models
from benchmarks.measure import seconds
from dataflow import cache

_LATER_STARTS = 7
_AIM = 1.0
_SCRIPT = """
import numpy as np
import trio
import dataflow as df
graph = df.Graph()
model = df.load_onnx({path!r}, state={model.state}, constants={model.constants})
graph.output("y", model(graph.input("x", {model.shape})))
assert trio.run(df.compile(graph).run, {{"x": [np.zeros({model.shape})]}})["y"]
"""
_FLOOR = "import attrs, llvmlite.binding, numpy, trio"


def every_model() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, model in models.public().items():
            if name != models.SEQUENCE:
                _report(name, _SCRIPT.format(path=str(model.path), model=model), folder)


def _report(name: str, script: str, folder: str) -> None:
    def start(text: str, cache_folder: str = folder) -> float:
        # An installed package has its bytecode, which a checkout may have been told not to keep.
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        variables = {**os.environ, **bytecode, cache.VARIABLE: cache_folder}
        command = [sys.executable, "-c", text]
        return seconds(lambda: subprocess.run(command, env=variables, check=True))

    start(script, cache_folder="")
    first = start(script)
    pairs = [(start(script), start(_FLOOR)) for _ in range(_LATER_STARTS)]
    later, floors = zip(*pairs, strict=True)
    second = statistics.median(later)
    print(
        f"starting {name:<16} {first:.2f} s, then {second:.2f} s ({min(later):.2f} to "
        f"{max(later):.2f})  {'meets' if second < _AIM else 'MISSES'} {_AIM:g} s; "
        f"the dependencies alone {statistics.median(floors):.2f} s",
        flush=True,
    )
