"""Small graphs that several of these tests use."""

import numpy as np

import dataflow as df
from dataflow import flow
from dataflow.testing import check_gradients

XS = {"x": [1.0, 2.0, 3.0]}


def recurrence(x, w, h0):
    state = flow.memorize(h0)
    return state.feed(w * state.previous + x)


def scalar_loop(step=recurrence, backend="numpy"):
    """h = w * previous + x from h0, and the loss h * h."""
    graph = df.Graph("loop")
    x = graph.input("x", (), "float64")
    h = step(x, graph.parameter("w", 2, "float64"), graph.parameter("h0", 1, "float64"))
    graph.output("loss", h * h)
    return df.compile(graph, backend)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def build(function, shape=(3,)):
    """The graph of `function(x, w)`, for an input x and a parameter w of three numbers."""
    graph = df.Graph()
    results = function(graph.input("x", shape, "float64"), graph.parameter("w", noise(3)))
    for number, value in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output("loss" + "'" * number, value)
    return graph


def check(graph, feeds, **options):
    """Against finite differences, and with nodes grouped against one record for each."""
    check_gradients(graph, feeds, **options)
    program, tape = df.compile(graph, "numpy"), df.Tape()
    of = [name for name, type_ in program.outputs.items() if type_.dtype not in (bool, int)]
    program.run_static(feeds, tapes=[tape], **options)
    found = df.gradients(program, feeds, of, **options)
    assert_same(found, tape.backward(of))
    return found


def assert_same(found, expected, tolerance=1e-10):
    assert list(found) == list(expected)
    for name in found:
        sides = (g if isinstance(g, list) else [g] for g in (found[name], expected[name]))
        for ours, theirs in zip(*sides, strict=True):
            np.testing.assert_allclose(
                ours, theirs, tolerance, tolerance, err_msg=name, strict=True
            )


def check_second(graph, feeds, tolerance=1e-5):
    """The Hessian times a random vector, against central differences of the gradient."""
    program, inner, outer = df.compile(graph, "numpy"), df.Tape(), df.Tape()
    program.run_static(feeds, tapes=[inner, outer])
    first = inner.backward(tapes=[outer])
    point = {**feeds, **{name: [value] for name, value in graph.defaults.items()}}
    rng = np.random.default_rng(1)
    vector = {name: [rng.normal(size=np.shape(t)) for t in point[name]] for name in first}
    seeds = {f"dloss/d{name}": tokens for name, tokens in vector.items()}
    product = outer.backward(list(seeds), seed=seeds)

    def gradient_at(step):
        moved = point | {
            name: [t + step * v for t, v in zip(point[name], vector[name], strict=True)]
            for name in vector
        }
        parameters = {name: moved.pop(name)[0] for name in graph.parameters}
        return df.gradients(program, moved, parameters=parameters)

    above, below = gradient_at(1e-6), gradient_at(-1e-6)
    for name in first:
        expected = (_flat(above[name]) - _flat(below[name])) / 2e-6
        allowed = tolerance * max(1, abs(expected).max(initial=0))
        np.testing.assert_allclose(_flat(product[name]), expected, 0, allowed, err_msg=name)


def _flat(gradient):
    return np.concatenate([[], *map(np.ravel, gradient if type(gradient) is list else [gradient])])
