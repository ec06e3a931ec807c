"""Small matrices and random numbers as machine code, beside NumPy on the whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import dataflow as df
from benchmarks.measure import compare, settle
from dataflow import flow

MATRICES, DRAWS, ROUNDS = 256, 65_536, 50


def matrices() -> None:
    rng = np.random.default_rng(0)
    functions: dict[str, Callable[[Any], Any]] = {
        "solve": lambda a: np.linalg.solve(a, a[..., :1]),
        "inv": np.linalg.inv,
        "cholesky": np.linalg.cholesky,
    }
    for order in 4, 16:
        roots = rng.normal(size=(MATRICES, order, order))
        stack = roots @ roots.mT + np.eye(order)
        for name, function in functions.items():
            _row(f"{name}, {order} by {order}; NumPy", function, function, stack, MATRICES)


def draws() -> None:
    like, generator = np.zeros(DRAWS, np.float32), np.random.Generator(np.random.Philox(0))
    pairs: dict[str, tuple[Any, Any]] = {
        "uniform": (flow.random_uniform, generator.random),
        "normal": (flow.random_normal, generator.standard_normal),
    }
    for name, (ours, theirs) in pairs.items():
        title = f"1,000 {name} float32; NumPy's Philox"
        _row(title, ours, lambda x, f=theirs: f(x.shape, x.dtype), like, DRAWS / 1000, exact=False)


def _row(title: str, build: Any, peer: Any, token: Any, units: float, exact: bool = True) -> None:
    graph = df.Graph()
    graph.output("y", build(graph.input("x", token.shape, token.dtype)))
    with df.compile(graph).open_static_stream() as stream:
        (found,), expected = stream.step({"x": token})["y"], peer(token)
        if not exact:
            found, expected = (np.quantile(y, [0.1, 0.5, 0.9]) for y in (found, expected))
        np.testing.assert_allclose(found, expected, atol=1e-9 if exact else 0.05)
        settle()
        times = compare(lambda: stream.step({"x": token}), lambda: peer(token), ROUNDS)
    print(times.line(title, round(units)), flush=True)
