"""Cases are expressions, evaluated once on a graph's values and once on NumPy's arrays.

In an expression, `f32(3, 5)` is an input of that shape, and likewise `b`, `i32`, `i64` and `f64`.
`edges(dtype)` is an input of awkward numbers, and `w(3, 5)` is a constant. All the cases of a list
go into one graph, since compiling costs far more than running.
"""

import functools
import itertools
import zlib
from unittest import mock

import numpy as np

import dataflow as df
from dataflow import ops
from dataflow.graph.operator import Operator
from dataflow.ops.scatter import scatter
from dataflow.ops.shape import along
from tests.ops import reference

DTYPES = {"b": "bool", "i32": "int32", "i64": "int64", "f32": "float32", "f64": "float64"}
TOKENS = 5
"""Queued together, they fill one tile of rows and start another."""

_TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
_FLOAT_EDGES = [0, 1e-30, 1e-8, 0.5, 1, 1.5, 2.5, 9, 20, 87, 89, 104, 1e10, 3e38, np.inf]


@functools.cache
def _random(dtype, shape, ordinal):
    rng = np.random.default_rng(zlib.crc32(repr((dtype, shape, ordinal)).encode()))
    normal = rng.standard_normal((TOKENS, *shape))
    return normal > 0 if dtype == "bool" else (normal * (4 if "int" in dtype else 1)).astype(dtype)


def _edges(dtype):
    if "int" in dtype:
        limits = np.iinfo(dtype)
        row = [limits.min, limits.min + 1, -46341, -1, 0, 1, 2, 2**24 + 1, limits.max]
    else:
        row = [*_FLOAT_EDGES, *(-float(x) for x in _FLOAT_EDGES), np.nan]
    return np.array([np.roll(row, 7 * token) for token in range(TOKENS)], dtype)


def evaluate(case, supply, **functions):
    """The results of a case, in which `supply(name, tokens)` stands for each input."""
    ordinals = itertools.count()

    def random(dtype, *shape):
        ordinal = next(ordinals)
        return supply(f"{dtype}{shape}{ordinal}", _random(dtype, shape, ordinal))

    names = {
        **{name: functools.partial(random, dtype) for name, dtype in DTYPES.items()},
        "edges": lambda dtype="float32": supply(f"edges of {dtype}", _edges(dtype)),
        "w": lambda *shape, dtype="float32": _random(dtype, shape, -1 - next(ordinals))[0, ...],
        "np": np,
        **functions,
    }
    results = eval(f"({case})", names)
    return list(results) if isinstance(results, tuple | list) else [results]


def on_values(case, supply):
    return evaluate(case, supply, ops=ops, scatter=scatter)


def on_arrays(case, supply):
    with np.errstate(all="ignore"):
        return evaluate(case, supply, ops=reference.OPS, scatter=reference.scatter)


def build(cases, varying):
    graph, feeds, expected = df.Graph(), {}, {}
    for case in cases:
        tokens = [on_arrays(case, _token(feeds, number)) for number in range(TOKENS)]
        expected[case] = list(zip(*tokens, strict=True))
    for name, tokens in feeds.items():
        shape = [None if varying else size for size in tokens[0].shape]
        graph.input(name, shape, tokens[0].dtype)
    # Tying every input to the others makes the whole graph one region.
    tie = along(*graph.inputs.values())
    tied = {name: along(value, tie) for name, value in graph.inputs.items()}
    outputs = {}
    for case, wanted in expected.items():
        values = on_values(case, lambda name, _: tied[name])
        for index, (value, tokens) in enumerate(zip(values, wanted, strict=True)):
            graph.output(f"{case} #{index}", value)
            outputs[f"{case} #{index}"] = tokens
    return graph, feeds, outputs


def _token(feeds, number):
    def supply(name, tokens):
        return feeds.setdefault(name, [tokens[n, ...] for n in range(TOKENS)])[number]

    return supply


def _fault(value, tokens, expected):
    got, wanted = np.stack(tokens), np.stack(expected)
    if value.dtype != got.dtype or not value.type.admits_shape(got.shape[1:]):
        return f"inferred {value.type}, but gave {got.dtype} of shape {got.shape[1:]}"
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"gave {got.dtype}{got.shape[1:]}, not {wanted.dtype}{wanted.shape[1:]}"
    if tolerance := _TOLERANCES.get(got.dtype.name):
        with np.errstate(all="ignore"):
            agree = np.isclose(got, wanted, tolerance, tolerance, equal_nan=True)
    else:
        agree = got == wanted
    if not agree.all():
        where = tuple(np.argwhere(~agree)[0].tolist())
        return f"gave {got[where]}, not {wanted[where]}, at (token, *index) {where}"
    return None


def check(cases, backend, *, all_native=False, varying=False):
    """Each case has its inferred type and NumPy's values, whether tokens queue or come singly."""
    graph, feeds, expected = build(cases, varying)
    program = df.compile(graph, backend)
    spy = mock.patch.object(Operator, "evaluate", autospec=True, side_effect=Operator.evaluate)
    with spy as kernels:
        queued = program.run_static(feeds)
    faults = [
        f"{name}: {fault}"
        for name, value in graph.outputs.items()
        if (fault := _fault(value, queued[name], expected[name]))
    ]
    assert not faults, "\n".join(faults)
    assert varying or all(value.type.is_fixed for value in graph.outputs.values())
    if backend == "native":
        if all_native:
            assert {call.args[0].name for call in kernels.call_args_list} == set()
        _check_single_steps(program, feeds, queued)


def _check_single_steps(program, feeds, queued):
    with program.open_static_stream() as stream:
        for number in range(TOKENS):
            results = stream.step({name: tokens[number] for name, tokens in feeds.items()})
            for name, (token,) in results.items():
                assert np.array_equal(token, queued[name][number], equal_nan=True), name
