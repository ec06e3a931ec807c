"""`python -m benchmarks.gradients`: an LSTM beside autograd, long streams, and truncation."""

from __future__ import annotations

import functools
import gc
import tracemalloc
from typing import Any

import autograd
import autograd.numpy as anp
import numpy as np

import dataflow as df
from benchmarks.measure import compare, on_cores, seconds
from dataflow import flow, ops

STEPS = 100
WINDOW = 50


class Lstm:
    """One float64 LSTM over a sequence, and the sum of its squared outputs, in both packages."""

    def __init__(self, inputs: int, hidden: int) -> None:
        rng = np.random.default_rng(0)
        shapes = {"w": (4 * hidden, inputs), "r": (4 * hidden, hidden), "bias": (4 * hidden,)}
        self.weights = {n: rng.normal(0, hidden**-0.5, shape) for n, shape in shapes.items()}
        self.feeds = {"x": list(rng.normal(size=(STEPS, inputs)))}
        self._hidden = hidden
        graph = df.Graph("lstm")
        parameters = [graph.parameter(name, weight) for name, weight in self.weights.items()]
        h, _ = flow.lstm(graph.input("x", inputs, "float64"), *parameters)
        graph.output("loss", ops.sum(h * h))
        self.program = df.compile(graph)

    def ours(self) -> dict[str, Any]:
        return df.gradients(self.program, self.feeds, wrt=list(self.weights))

    def ours_on_a_tape(self) -> dict[str, Any]:
        tape = df.Tape(list(self.weights))
        self.program.run_static(self.feeds, tapes=[tape])
        return tape.backward()

    def theirs(self) -> Any:
        return autograd.grad(self._loss)(self.weights)

    def their_product(self, vector: dict[str, Any]) -> Any:
        """The Hessian times a vector."""
        return autograd.make_hvp(self._loss)(self.weights)[0](vector)

    def _loss(self, weights: dict[str, Any]) -> Any:
        w, r, bias, size = weights["w"], weights["r"], weights["bias"], self._hidden
        h, c, loss = np.zeros(size), np.zeros(size), 0.0
        for x in self.feeds["x"]:
            z = anp.dot(w, x) + anp.dot(r, h) + bias
            gates = 1 / (1 + anp.exp(-z[: 3 * size]))
            c = gates[2 * size :] * c + gates[:size] * anp.tanh(z[3 * size :])
            h = gates[size : 2 * size] * anp.tanh(c)
            loss = loss + anp.sum(h * h)
        return loss


def beside_autograd() -> None:
    print(f"Forward and backward through {STEPS} steps of an LSTM, for each step, against autograd")
    for inputs, hidden in [(8, 16), (32, 64), (128, 128)]:
        lstm = Lstm(inputs, hidden)
        for name, ours in [("df.gradients", lstm.ours), ("df.Tape", lstm.ours_on_a_tape)]:
            gradients = ours()
            for weight, expected in lstm.theirs().items():
                np.testing.assert_allclose(gradients[weight], expected, 1e-6, 1e-9)
            found = compare(ours, lstm.theirs, rounds=11)
            line = found.line(f"{inputs} inputs, {hidden} units, {name}", STEPS)
            print(line, flush=True)


def recurrence() -> df.Program:
    graph = df.Graph("recurrence")
    state, w = flow.memorize(np.zeros(4)), graph.parameter("w", np.full(4, 0.5))
    h = state.feed(ops.tanh(w * state.previous + graph.input("x", 4, "float64")))
    graph.output("loss", ops.sum(h * h))
    return df.compile(graph, "numpy")


def long_streams() -> None:
    program = recurrence()
    for steps in (1_000, 10_000, 100_000):
        tape, feeds = df.Tape("w"), {"x": [np.ones(4)] * steps}
        forward = seconds(functools.partial(program.run_static, feeds, tapes=[tape]))
        backward = seconds(tape.backward)
        print(
            f"{steps:>7,} steps: {1e6 * forward / steps:5.1f} us forward and "
            f"{1e6 * backward / steps:5.1f} us backward for each",
            flush=True,
        )


def truncation() -> None:
    tape, optimizer = df.Tape("w"), df.Adam({"w": np.full(4, 0.5)})
    tracemalloc.start()
    with recurrence().open_static_stream(tapes=[tape]) as stream:
        for step in range(1, 10_001):
            stream.step({"x": np.ones(4)})
            if step % WINDOW == 0:
                stream.set(**optimizer.step(tape.backward()))
                tape.unchain()
            if step in (500, 2_000, 10_000):
                gc.collect()
                held, peak = (size / 1024 for size in tracemalloc.get_traced_memory())
                print(
                    f"{step:>7,} steps, unchained every {WINDOW}: {held:.0f} KiB, peak {peak:.0f}"
                )
    tracemalloc.stop()


if __name__ == "__main__":
    with on_cores(1):
        beside_autograd()
        long_streams()
        truncation()
