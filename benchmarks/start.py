"""A new process that loads a model, compiles it and takes a step, with and without the cache."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import models
from dataflow import cache

_LATER_STARTS = 7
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
_STAMP = "import time; print(time.time())"


def every_model() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, model in models.public().items():
            if name != models.SEQUENCE:
                _report(name, _SCRIPT.format(path=str(model.path), model=model), folder)


def _start(script: str, bytecode_folder: str, cache_folder: str) -> tuple[float, float]:
    """The seconds from the launch to the script's last line, and to the process's exit."""
    # An installed package has its bytecode, which a checkout may have been told not to keep.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode_folder}
    variables = {**os.environ, **bytecode, cache.VARIABLE: cache_folder}
    launched = time.time()
    done = subprocess.check_output([sys.executable, "-c", f"{script}\n{_STAMP}"], env=variables)
    return float(done) - launched, time.time() - launched


def _report(name: str, script: str, folder: str) -> None:
    _start(script, folder, cache_folder="")
    first, _ = _start(script, folder, folder)
    rounds = [
        (*_start(script, folder, folder), _start(_FLOOR, folder, folder)[0])
        for _ in range(_LATER_STARTS)
    ]
    ready, exited, floor = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name:<16} first result after {first:.2f} s, then {ready:.2f} s "
        f"({min(rounds)[0]:.2f} to {max(rounds)[0]:.2f}); "
        f"exit after {exited:.2f} s; "
        f"the dependencies alone {floor:.2f} s",
        flush=True,
    )
