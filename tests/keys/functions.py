"""Functions to run for each key, and the plain way to do that: a stream for each."""

import warnings

import numpy as np

import dataflow as df
from dataflow import flow, ops, signal

RNG = np.random.default_rng(0)
W, R = (RNG.uniform(-1, 1, (12, size)).astype(np.float32) for size in (3, 4))


def total(x):
    state = flow.memorize(np.zeros(x.shape, x.dtype), name="total")
    return state.feed(state.previous + x)


def gru(x):
    return flow.gru(x, W, R)


def echo(x):
    """Its state is a ring, and it passes its operand through."""
    state = flow.memorize(np.ones(3, np.float32), delay=3)
    return state.feed(ops.tanh(state.previous + x)), x


def smooth(x):
    """It starts from its key's first token."""
    state = flow.memorize(x)
    return state.feed(0.75 * state.previous + 0.25 * x)


def framed(x):
    return total(signal.frame(x, 4, 2))


def first_few(x):
    return flow.take(total(x), 3)


@df.operator(state=("seen",), shape=(3,))
class Lagging:
    def __init__(self):
        self.seen = []

    def __call__(self, x):
        self.seen.append(x)
        return self.seen.pop(0) if len(self.seen) > 2 else df.NOTHING

    def flush(self):
        yield from self.seen


def lagging(x):
    return total(Lagging()(gru(x)[:3]))


@df.operator(shape=(3,))
async def halve(x):
    return x / 2


def awaited(x):
    """A loop through a node that waits."""
    state = flow.memorize(np.zeros(3, np.float32))
    return state.feed(halve(state.previous + x))


def looping(x):
    (y,) = flow.while_loop(lambda y: abs(y).max() > 0.5, halve, total(x))
    return y


FUNCTIONS = [total, gru, echo, smooth, framed, first_few, lagging, awaited, looping]


def keyed_graph(function, shape=(3,), dtype="float32", key_dtype=object, **options):
    """With the inputs "key", "x" and, for `idle=`, "time"."""
    graph = df.Graph()
    key = graph.input("key", None if key_dtype is object else (), key_dtype)
    time = graph.input("time", None, object) if "idle" in options else None
    x = graph.input("x", shape, dtype)
    given = flow.keyed(function, x, key=key, time=time, name="each", **options)
    if given is not None:
        graph.output("key", given[0])
        add_results(graph, given[1])
    return graph


def plain_graph(function):
    graph = df.Graph()
    add_results(graph, function(graph.input("x", (3,))))
    return graph


def add_results(graph, results):
    for number, value in enumerate(results if isinstance(results, tuple) else (results,)):
        graph.output("yz"[number], value)


def each_alone(program, feeds, idle=None, **options):
    """What `keyed` must give, from a stream of the plain program for each key."""
    outputs, streams, seen, now = {"key": [], **{name: [] for name in program.outputs}}, {}, {}, 0

    def note(key, given):
        outputs["key"] += [key] * len(given["y"])
        for name, tokens in given.items():
            outputs[name] += tokens

    def end(key):
        with streams.pop(key) as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore", df.LeftoverWarning)
            note(key, stream.finish())

    for number, key in enumerate(feeds["key"]):
        if idle is not None:
            now = max(now, feeds["time"][number])
            for quiet in [each for each, at in seen.items() if at + idle <= now]:
                del seen[quiet]
                end(quiet)
            seen.pop(key, None)
            seen[key] = now
        if key not in streams:
            streams[key] = program.open_static_stream(**options)
        note(key, streams[key].step({name: feeds[name][number] for name in program.inputs}))
    for key in list(seen or streams):
        end(key)
    return outputs


def exact(outputs):
    """Outputs in a form that `==` compares bit for bit."""
    return {
        name: [
            np.asarray(t).tolist() if name == "key" else (t.dtype.str, t.shape, t.tobytes())
            for t in tokens
        ]
        for name, tokens in outputs.items()
    }


def random_feeds(seed, count=60, keys=7, *, timed=False):
    """Some keys are far commoner than others, and the times are out of order."""
    rng = np.random.default_rng(seed)
    feeds = {
        "key": (rng.zipf(1.5, count) % keys).tolist(),
        "x": list(rng.uniform(-1, 1, (count, 3)).astype(np.float32)),
    }
    if timed:
        feeds["time"] = (np.arange(count) + rng.integers(0, 6, count)).tolist()
    return feeds
