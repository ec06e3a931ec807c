"""Small graphs to serve. The command loads them too, as `models.py:name`."""

import asyncio
import itertools

import numpy as np

import dataflow as df
from dataflow import flow, ops, signal


def total():
    """The running sum of pairs, times a gain."""
    graph = df.Graph("total")
    x = graph.input("x", (2,))
    held = flow.memorize(np.zeros(2, np.float32))
    graph.output("total", held.feed(held.previous + x * graph.parameter("gain", 1.0)))
    return graph


def heavy():
    """Enough work in a step that a batch of two streams is shared among threads."""
    graph = df.Graph("heavy")
    weights = np.random.default_rng(0).uniform(-0.1, 0.1, (512, 512)).astype(np.float32)
    held = flow.memorize(np.zeros((64, 512), np.float32))
    mixed = held.feed(ops.tanh(ops.matmul(held.previous + graph.input("x", (2,))[0], weights)))
    graph.output("y", mixed[-1])
    return graph


def batched():
    """Each request is answered with the size of its batch."""
    graph = df.Graph("batched")
    options = {"batch": 3, "batch_wait": 60, "limit": df.Limit(concurrency=1), "shape": ()}
    size = df.operator(lambda xs: [len(xs)] * len(xs), **options)
    graph.output("size", size(graph.input("x", (2,)), name="size"))
    return graph


def pair():
    graph = df.Graph("pair")
    graph.output("sum", graph.input("a", ()) + graph.input("b", ()))
    return graph


def frames():
    """The peak of each 4 samples."""
    graph = df.Graph("frames")
    audio = graph.input("audio", (None,), sample_rate=16000)
    graph.output("peak", ops.max(signal.frame(audio, 4), axis=0))
    return graph


def louder():
    graph = df.Graph("louder")
    audio = graph.input("audio", (None,), sample_rate=16000)
    graph.output("loud", audio * graph.parameter("gain", 2.0), sample_rate=16000)
    return graph


def ragged():
    @df.operator(shape=(None,), dtype="float32")
    def halves(x):
        yield x[:1]
        yield x[1:]

    graph = df.Graph("ragged")
    graph.output("parts", halves(graph.input("x", (None,))))
    return graph


def unusual():
    graph = df.Graph("unusual")
    graph.output("y", graph.input("x"))
    return graph


def spectral():
    graph = df.Graph("spectral")
    graph.output("turned", graph.input("z", (3,), "complex64") * np.complex64(1j))
    return graph


def words():
    @df.operator
    def describe(data, *, context):
        return {"text": data.decode(errors="replace"), "tenant": context.headers.get("x-tenant")}

    @df.operator(dtype=bytes)
    def backwards(data):
        return data[::-1]

    graph = df.Graph("words")
    data = graph.input("data", dtype=bytes)
    graph.output("described", describe(data))
    graph.output("backwards", backwards(data))
    return graph


def fragile():
    @df.operator(shape=(), dtype="float32")
    def check(x):
        if x > 100:
            raise ValueError(f"{x} is too much")
        return x

    graph = df.Graph("fragile")
    held = flow.memorize(np.float32(0))
    graph.output("y", check(held.feed(held.previous + graph.input("x", ())), name="check"))
    return graph


def undeclared():
    """A class with no declared state cannot be snapshot."""

    @df.operator
    class Countdown:
        def __init__(self):
            self.left = 2

        def __call__(self, x):
            self.left -= 1
            return 1 // self.left

    graph = df.Graph("undeclared")
    graph.output("y", Countdown()(graph.input("x", ())))
    return graph


def slow():
    """Zero never gets an answer."""

    @df.operator
    async def answer(x):
        if x == 0:
            await asyncio.Event().wait()
        return float(x)

    graph = df.Graph("slow", loop="asyncio")
    graph.output("y", answer(graph.input("x", ()), name="answer"))
    return graph


def endless():
    @df.operator
    def count():
        yield from itertools.count()

    graph = df.Graph("endless")
    graph.output("n", count())
    return graph


def noisy():
    graph = df.Graph("noisy")
    graph.output("y", flow.random_uniform(graph.input("x", (2,))))
    return graph


def parrot():
    """It answers any loud sound, at `times` its length, and a caller can talk over that."""

    @df.operator(outputs={"words": None, "sound": {"shape": (None,), "dtype": "float32"}})
    def answer(segment, heard, times):
        for words in "You spoke.", "<b>Go on.</b>":
            yield words, np.full(round(len(segment.samples) * times / 4), 0.25, np.float32)

    graph = df.Graph("parrot")
    audio = graph.input("audio", (None,), sample_rate=16000)
    events, segments = signal.speech_segments(
        audio, signal.frame(audio, 160).max(), 16000, padding=0
    )
    heard = df.operator(lambda each: f"{each.end - each.start:.1f} s")(segments)
    graph.output("caller", heard)
    words, sound = answer(segments, heard, graph.parameter("times", 100.0), name="answer")
    graph.output("agent", words)
    graph.output("speech", sound, sample_rate=8000)
    flow.interrupt("answer", when=events)
    return graph
