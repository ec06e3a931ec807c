"""Gradients through time, through the nodes that steer and regroup, and through bodies."""

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops, signal
from tests import random_graphs
from tests.autodiff.graphs import (
    XS,
    assert_same,
    build,
    check,
    check_second,
    noise,
    recurrence,
    scalar_loop,
)

BY_HAND = {"x": [190, 92, 38], "w": 770, "h0": 380}


@df.meta_operator
def nested(x, w, h0):
    return recurrence(x, w, h0) * 1.0


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("step", [recurrence, nested])
async def test_a_loop_by_hand_under_both_schedulers(step, backend):
    program, tape = scalar_loop(step, backend), df.Tape()
    assert df.gradients(program, XS, of="loss", wrt=["x", "w", "h0"]) == BY_HAND
    assert await program.run(XS, tapes=[tape]) == {"loss": [9, 64, 361]}
    assert tape.backward() == BY_HAND


def test_a_seed_weights_the_tokens():
    assert df.gradients(scalar_loop(), XS, wrt="x", seed=[0, 1, 0]) == {"x": [32, 16, 0]}
    assert df.gradients(scalar_loop(), XS, wrt="w", seed=0.5) == {"w": 385}


def memory(x, initial, **options):
    state = flow.memorize(initial, **options)
    return state.feed(ops.tanh(x * state.previous))


def growing(x, w):
    state = flow.memorize(w[None], shape=(None, 3))
    return state.feed(ops.concatenate([state.previous * 0.9, x[None]]))


def routed(x, w):
    index = x[0] > 0
    low, high = flow.route(x, index)
    return flow.select(index, low * w, ops.exp(high))


def looped(x, w):
    rounds = (x[0] > 0) * 3
    return flow.while_loop(lambda n, y: n < rounds, lambda n, y: (n + 1, ops.sin(y * w) + x), 0, x)[
        1
    ]


def scanned(x, w, **options):
    def step(held, row):
        return ops.tanh(held * row[0] + row[1]), held * w

    last, ys = flow.scan(step, w, (x, x * x), **options)
    return ys + last


STEERED = {
    "delay": lambda x, w: memory(x, w, delay=2),
    "initial from a token": lambda x, w: memory(x, x * w),
    "initial derived": lambda x, w: memory(x, ops.exp(w)),
    "reset": lambda x, w: memory(x, w, reset=x[0] > 0),
    "reset with a delay": lambda x, w: memory(x, w, reset=x[0] > 0, delay=2),
    "growing state": growing,
    "pop and stack": lambda x, w: flow.stack(ops.sin(flow.pop(x * w)), 2),
    "pop a parameter": lambda x, w: flow.take(x, 3) * flow.pop(w),
    "repeat": lambda x, w: flow.repeat(x * w, 2),
    "keep": lambda x, w: flow.buffer(flow.keep(x * w, x[1] > 0), 2),
    "route and select": routed,
    "window": lambda x, w: flow.window(x * w, 3, 1),
    "collect": lambda x, w: flow.collect(x * w, x[0] > 0),
    "tuples popped": lambda x, w: flow.pop(flow.window(signal.pad(x * w, after=1), 7)),
    "merge": lambda x, w: flow.merge(x * w, ops.sin(x)),
    "latest": lambda x, w: flow.latest(x * x, x, default=w) * w,
    "drop oldest": lambda x, w: flow.drop_oldest(x * w, 8),
    "cond": lambda x, w: flow.cond(x[0] > 0, lambda: x * w, lambda: ops.exp(w)),
    "cond on parameters": lambda x, w: x * flow.cond(w[0] > -9, lambda: w * w, lambda: w),
    "state in a branch": lambda x, w: flow.cond(x[0] > 0, lambda: memory(x, w), lambda: x),
    "while": looped,
    "scan": scanned,
    "scan in reverse": lambda x, w: scanned(x, w, reverse=True),
    "nested": lambda x, w: flow.cond(x[1] > 0, lambda: scanned(looped(x, w), w)[0], lambda: w),
    "lstm": lambda x, w: flow.lstm(x, noise(12, 3) * w, noise(12, 3), h0=w, c0=w * w)[0],
    "gru": lambda x, w: flow.gru(x, noise(9, 3), noise(9, 3) * w),
}


@pytest.mark.parametrize("name", STEERED)
def test_steered_tokens(name):
    graph = build(lambda x, w: ops.sin(STEERED[name](x, w)))
    feeds = {"x": list(noise(6, 3))}
    found = check(graph, feeds)
    assert all(map(np.any, found.values()))
    check_second(graph, feeds)


def spectral(x, w, **options):
    spectra = signal.stft(x, 8, 2, **options) * w[:2]
    return signal.istft(spectra, 8, 2, like=x, **options)


SAMPLED = {
    "frame": lambda x, w: signal.frame(x, 3, 2) * w,
    "frame of untyped chunks": lambda x, w: signal.frame(halve(x), 3).astype("float64") * w,
    "fir": lambda x, w: signal.fir(x, w, block=4),
    "biquad": lambda x, w: signal.biquad(x, ops.concatenate([w, np.ones(1), w[:2] / 9]), block=4),
    "resample": lambda x, w: signal.resample(x * w[0], 3, 2, attenuation=50, passband=0.5),
    "stft and back": spectral,
    "centred stft and back": lambda x, w: spectral(x, w, center=True),
    "overlap_add": lambda x, w: signal.overlap_add(signal.frame(x, 3, 1) * w, 2),
    "log_mel": lambda x, w: signal.log_mel(signal.stft(x * w[0], 8, 4), 8000, 2),
    "magnitude": lambda x, w: signal.magnitude(signal.stft(x * w[0], 8, 4)),
    "pad and trim": lambda x, w: signal.trim(signal.pad(x * w[0], before=3), skip=4, like=x),
    "mono": lambda x, w: signal.mono(x[:, None] * w),
}


@df.operator(gradient=lambda g: g / 2)
def halve(x):
    return x / 2


@pytest.mark.parametrize("name", SAMPLED)
def test_signal_nodes_in_any_chunks(name):
    graph, samples = build(lambda x, w: ops.sin(SAMPLED[name](x, w)), (None,)), noise(15)
    feeds = {"x": np.split(samples, [2, 2, 3, 13])}
    whole = df.gradients(df.compile(graph, "numpy"), {"x": [samples]})
    if "untyped" in name:  # such chunks become float32, which is too coarse to check
        found = df.gradients(df.compile(graph, "numpy"), feeds)
        w = np.tile(noise(3), 5)
        np.testing.assert_allclose(whole["x"][0], np.cos(samples / 2 * w) * w / 2, 1e-5)
    else:
        found = check(graph, feeds)
        check_second(graph, feeds)
    assert_same({"x": [np.concatenate(found["x"])], "w": found["w"]}, whole)


def test_casts_of_untyped_tokens_in_loops_and_bodies():
    def function(x, w):
        outer = flow.memorize(w)

        def branch():
            inner = flow.memorize(w)
            return inner.feed(halve(inner.previous * x))

        last, _ = flow.scan(lambda held, row: (halve(held * row), row), w, x)
        return outer.feed(halve(outer.previous + last)) * flow.cond(x[0] > 0, branch, lambda: x)

    check(build(function), {"x": list(noise(6, 3))})


@pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")
@pytest.mark.parametrize("seed", range(40))
async def test_random_cyclic_graphs(seed, monkeypatch):
    make = random_graphs._Builder.make

    def in_float64(builder, number, step, values):
        match step.kind:
            case "input":
                return builder.graph.input(step.options["name"], step.shape, "float64")
            case "python":
                rule = df.operator(shape=step.shape, dtype="float64", gradient=lambda g: -g)
                return rule(random_graphs.negate)(values[step.operands[0]])
        return make(builder, number, step, values)

    monkeypatch.setattr(random_graphs._Builder, "make", in_float64)
    monkeypatch.setattr(random_graphs, "_noise", lambda rng, *shape: rng.uniform(-1, 1, shape))
    recipe = random_graphs.random_recipe(seed)
    graph, feeds, tape = recipe.graph(), recipe.feeds(), df.Tape()
    found = check(graph, feeds)
    await df.compile(graph, "numpy", capacity=1 + seed % 3).run(feeds, tapes=[tape])
    assert_same(tape.backward(list(graph.outputs)), found)
