"""Run a piece of `signal` on one array, cut into chunks in several ways."""

import numpy as np

import dataflow as df
from tests.running import graph_of


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, shape).astype(np.float32)


def cuts(x):
    """Whole; at random places, with empty chunks; and starting an item at a time."""
    places = sorted(np.random.default_rng(len(x)).integers(0, len(x) + 1, 12))
    for edges in ([], [0, *places], range(1, min(len(x), 150))):
        yield [x[a:b] for a, b in zip([0, *edges], [*edges, len(x)], strict=True)]


def streamer(build, channels=(), backend="native", join=np.concatenate):
    """A function from an array to the joined output, which checks that no cut changes a bit."""
    program = df.compile(graph_of(build, (None, *channels)), backend)

    def run(x):
        first, *others = (join(program.run_static({"x": chunks})["y"]) for chunks in cuts(x))
        for other in others:
            np.testing.assert_array_equal(other, first, strict=True)
        return first

    return run
