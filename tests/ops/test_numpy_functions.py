"""NumPy's own functions give on values what they give on arrays, in the same dtypes."""

import re
import warnings

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from dataflow.graph.array_methods import FUNCTIONS
from dataflow.graph.lowering import can_lower
from dataflow.program import plan_of
from tests.ops import harness
from tests.ops.cases import each, lines
from tests.shared import ROOT

UFUNCS = """tan arcsin arccos sinh cosh arcsinh arccosh arctanh cbrt fabs deg2rad radians rad2deg
    degrees log2 exp2 conj real imag isinf"""
STATISTICS = """sum prod mean max amin any all argmax ptp count_nonzero var std average median
    nansum nanmean nanvar nanstd nanmax nanmin cumsum cumprod sort"""
HOLED = "np.where(f32(3, 4) > 0.5, np.nan, f32(3, 4))"
IDIOMS = {
    "ufuncs": [
        *each("np.{f}(edges()), np.{f}(f32(19))", UFUNCS),
        *each("np.{f}(edges()[:, None], edges())", "logaddexp fmax fmin heaviside"),
        *lines("""
            np.copysign(f32(9), f32(9)), np.signbit(f32(9) * 0), np.fmod(i32(9), i32(9))
            *divmod(i32(5), 3), *np.divmod(f32(5), 0.5), *np.modf(f32(5) * 9), np.fix(f32(5) * 9)
            i32(5) << 2, 99 >> abs(i32(5)), i64(9) << i64(9) * 20, i32(9) >> i32(9) * 9
            np.add(i32(3), 1, dtype="float32"), np.subtract.outer(f32(2), f32(3))
            np.add.reduce(f32(2, 3)), np.logical_or.reduce(b(2, 3), 1), np.add.accumulate(i32(4))
            np.where(b(3), 1.0, 0), np.where(f32(3), i32(3), 0), np.where(b(3), f32(3), [0.5])
            np.select([b(5), b(5)], [f32(5), 2]), np.select([b(5)], [i32(5)], 0.5)
            np.clip(f32(9), -1, None), f32(9).clip(max=f32()), np.clip(i32(9), -2**40, 2)
            np.clip(i32(9), 0.5, 3), np.clip(w(9), f32(), 1), w(9).clip(f32(), 1)
            np.round(f64(9), 2), f32(9).round(), np.round(i32(9) * 9, -1), np.nan_to_num(edges())
            np.isclose(edges()[:, None], edges()), np.allclose(f32(3), 0, atol=1), np.sinc(f32(9))
            np.isposinf(edges()), np.isneginf(edges()), np.angle(f32(9), True)
            np.polyval([2, 0, 1], f32(5)), np.polyval(f32(3), 0.5), np.float_power(f32(3), 2)
            np.zeros_like(f32(2)), np.ones_like(f32(2), int, shape=3)
            np.full_like(i32(2), f32() * 9)
        """),
    ],
    "assembling": lines("""
        np.array([[np.cos(t := f32()), -np.sin(t)], [np.sin(t), np.cos(t)]]) @ f32(2)
        np.array([[1, f64()], [0, 1]]).T @ f64(2), f32(2) + np.array([f32(), f32()])
        np.array([f32(2), f32(2)], like=f32()), np.dot(f32(3), [f32(), 1, i32()])
        *f32(2, 3), sum(f32(3)), f32(3) / len(f32(4, 2)), f32(3) * np.size(f32(2, 3))
        np.concatenate([f32(2), [f32()]]), np.concatenate([f32(2), [1.0]]), np.append(f32(2, 2), 1)
        np.stack([f32(2), w(2)], -1), np.hstack([f32(2), f32(), 1]), np.vstack([f32(2), i32(3, 2)])
        np.dstack([f32(2), f32(2)]), np.column_stack([f32(2), f32(2, 2)])
        np.hstack([f32(2, 1)] * 2)
        np.block([[f32(2, 2), np.zeros((2, 1))], [f32(2), f32()]]), np.block([f32(), 1])
        np.insert(f32(4), [0, 2], f32()), np.insert(i32(2, 3), 1, [7, 8], 1), np.delete(f32(4), -1)
    """),
    "layout": lines("""
        np.reshape(f32(2, 3), -1), f32(2, 3).T.flatten(), np.ravel(f32()), f32(2, 3, 4).mT.copy()
        np.moveaxis(f32(2, 3, 4), [0, 1], [-1, 0]), f32(2, 3).swapaxes(0, 1)
        np.transpose(f32(2, 3))
        np.squeeze(f32(1, 2)), np.expand_dims(f32(2), 0), np.broadcast_to(f32(2), (3, 2))
        np.atleast_1d(f32()), *np.atleast_2d(f32(2), f32()), np.atleast_3d(f32(2))
        *np.broadcast_arrays(f32(2, 1), i32(3)), *np.unstack(f32(2, 2), axis=1)
        *np.split(f32(4), 2), *np.array_split(f32(5), 3), *np.hsplit(f32(2, 3), [1])
        np.flip(f32(2, 3)), np.fliplr(f32(2, 3)), np.flipud(f32(3)), np.rot90(f32(2, 3))
        np.roll(f32(5), 1), np.roll(f32(2, 3), -8), np.roll(f32(2, 3), (1, 2), (0, 1))
        np.roll(f32(2, 5), i32(), 1), np.tile(f32(2), (2, 2)), f32(2, 2).repeat([1, 2], 0)
        np.diag(f32(3)), np.diag(b(2), 1), np.diag(f32(3, 4), -1), f32(2, 3, 3).diagonal(0, 1, 2)
        np.tril(f32(3, 3)), np.triu(b(2, 3), 1), np.pad(f32(3), 2, "symmetric"), np.pad(f32(3), 1)
        np.lib.stride_tricks.sliding_window_view(f32(6), 3), np.resize(f32(3), 5)
    """),
    "indexing": lines("""
        f32(3, 4)[[0, 2], [1, -1]], f32(3, 4)[np.ix_([0, 2], [1, 3])], f32(3, 4)[np.triu_indices(3)]
        f32(3, 4)[i32() % 3, i32() % 4], f32(3, 4)[[i32() % 3, 0]], f32(3)[[True, False, True]]
        f32(2, 3, 4)[:, i64(5) % 3, i64(5) % 4], f32(2, 3, 4)[i64(5) % 2, None, ::2, i64(5) % 4]
        f32(2, 3, 4)[..., w(3, 4) > 0], f32(2, 3, 4)[1, :, w(4) > 0], np.compress([0, 1], f32(2))
        np.take(f32(5), i32(3), mode="wrap"), f32(2, 5).take(i32(3), 1, mode="clip")
        np.take_along_axis(f32(2, 5), i64(2, 3) % 5, 1), np.choose(i32(3) % 2, [f32(3), w()])
    """),
    "statistics": [
        *each("np.{f}({x}(3, 4), 1), np.{f}({x}(3, 4), None)", STATISTICS, "f32 i32"),
        *each(f"np.{{f}}({HOLED}, 0)", "median nanmedian sort nansum nanmean nanvar nanmax nanmin"),
        *lines("""
            f32(3, 4).std(0, ddof=1, keepdims=True), i32(5).sum(dtype="int32"), b(5).mean()
            f32(4).mean(dtype="float64"), np.argsort(i32(19), stable=True)
            np.median(f32(2, 3), (1, 0), keepdims=True)
            np.average(f32(3, 2), 0, [1, 2, 3]), np.average(i32(3), weights=abs(f32(3)))
            np.quantile(f32(7), 0.3), np.percentile(f32(2, 7), [0, 25, 100], 1, keepdims=True)
            np.corrcoef(f32(5), f32(5)), np.nanmedian(i32(2, 2), keepdims=True)
            f32(2).sum(0, float)
            np.linspace(0, f32(), 5), np.linspace(f64(2), 1, 3, False), *np.meshgrid(f32(2), i32(3))
            np.isin(i32(2, 3), [1, -2, 0]), round(f64(2)[0], 1)
            np.cov(f32(2, 5)), np.cov(f32(5), f32(5), bias=True), np.array_equal(b(1), b(1))
        """),
    ],
    "sequences": [
        *(
            f"np.{f}(f32({m}), f32({n}), {mode!r})"
            for f in ("convolve", "correlate")
            for m, n in ((6, 3), (6, 4), (4, 6), (4, 4))
            for mode in ("full", "same", "valid")
        ),
        *lines("""
            np.diff(f32(2, 5), 2), np.diff(b(4)), np.diff(f32(2, 3), 1, 0, f32(), f32(1, 3))
            np.gradient(f32(5), 0.1), *np.gradient(i32(2, 3)), np.unwrap(f64(19) * 9)
            np.trapezoid(f32(5), dx=0.1), np.trapezoid(f32(5, 2), f32(5), axis=0)
            np.interp(edges(), [-1, 0, 1, 9], [3, 1, 4, 1]), np.interp(0.3, [0, 1], f32(2), 7, 8)
            np.searchsorted([-1, 0, 1], edges()), np.sort(i32(9)).searchsorted(i32(3), "right")
            np.digitize(i32(9), [-2, 0, 3]), np.digitize(i32(9), [3, 0, -2], True)
        """),
    ],
    "products": lines("""
        np.dot(f32(3), f32(3)), f32(2, 3).dot(w(3)), np.dot(f32(2, 3), f32(4, 3, 2))
        np.dot(f32(2), 2)
        np.inner(f32(2, 3), f32(4, 3)), np.outer(f32(2), [1, 2]), np.vdot(f32(2, 2), f32(4))
        np.tensordot(f32(2, 3, 4), f32(3, 4)), np.tensordot(f32(2, 3), f32(2, 3), ([0], [0]))
        np.vecdot(f32(2, 3), f32(3)), np.matvec(f32(2, 3), f32(3)), np.vecmat(f32(2), f32(2, 3))
        np.cross(f32(2, 3), [0, 0, 1]), np.kron(np.eye(2), f32(2)), np.trace(i32(3, 3), 1)
        np.linalg.multi_dot([f32(2), f32(2, 3), f32(3)]), np.einsum("ij,kj", f32(2, 3), w(2, 3))
        *(np.linalg.matrix_power(f64(2, 2) + 4 * np.eye(2), n) for n in (-2, 0, 5)),
        np.linalg.solve(np.eye(2) * 2, f32(2))
        np.linalg.cholesky(f32(2, 2) + np.eye(2) * 9, upper=True)
        *(np.linalg.norm(f32(3, 2), order, 0) for order in (None, 0, 1, 2, 3, -1, np.inf, -np.inf)),
        *(np.linalg.norm(f32(3, 2), order) for order in ("fro", 1, -1, np.inf, -np.inf)),
        np.linalg.vector_norm(f32(2, 2), keepdims=True), np.linalg.matrix_norm(f32(3, 2, 2))
    """),
}
COMPLEX = lines("""
    np.abs(np.fft.rfft(f32(8))), np.fft.irfft(np.fft.rfft(f64(8, 2), axis=0) * w(5, 1), axis=0)
    np.angle(np.fft.fft(f32(4)) + 9j), np.fft.ifft(f32(4) * 1j, 6).conj().imag
""")
EVERY_IDIOM = [case for cases in IDIOMS.values() for case in cases]


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


@pytest.mark.parametrize("family", IDIOMS)
def test_they_give_numpys_results_and_dtypes(family):
    harness.check(IDIOMS[family], "numpy")


def test_complex_numbers():
    harness.check(COMPLEX, "numpy")


def test_they_all_lower_to_machine_code():
    graph, _, _ = harness.build(EVERY_IDIOM, varying=False)
    working = [node for node in graph.nodes if node.inputs and node.outputs[0].known is None]
    assert [str(node) for node in working if not can_lower(node)] == []


def test_decompositions_in_machine_code():
    cases = [*each("np.{f}(edges())", UFUNCS), f"np.sort({HOLED}, 0)", "i64(9) << i64(9) * 20"]
    cases += each("np.{f}(edges('float64')), np.{f}(f64(9))", "tan arccos sinh arcsinh log2 exp2")
    harness.check(cases, "native", all_native=True)


def test_sizes_that_vary_run_as_machine_code():
    def results(x):
        return [
            np.einsum("ni,mi->nm", x, x[1:]) + np.einsum("ii", x @ x.T),
            np.einsum("ni,ni->i", x, x[:1]),
            np.arctan2(np.cumsum(x, 0), np.linalg.norm(x, axis=1, keepdims=True)),
            np.diff(x, axis=0) / (1 + x.var(1).sum()),
        ]

    graph = df.Graph()
    for number, value in enumerate(results(graph.input("x", (None, 3)))):
        graph.output(f"y{number}", value)
    program = df.compile(graph)
    assert len(plan_of(program).units) == len(program.report().regions)
    xs = [np.random.default_rng(n).normal(size=(n, 3)).astype(np.float32) for n in (0, 1, 2, 37)]
    for x, *found in zip(xs, *program.run_static({"x": xs}).values(), strict=True):
        for ours, theirs in zip(found, results(x), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)


def test_chunks_of_any_length():
    cases = lines("""
        np.roll(f32(5), 7), np.roll(f32(2, 3), [i32(), 1], (0, 1)), np.sort(f32(5)), np.diff(f32(5))
        np.median(f32(6)), np.percentile(f32(2, 7), [10, 50]), f32(5).std(ddof=1), np.unwrap(f32(5))
        np.convolve(f32(2), w(3)), np.interp(f32(5), [0, 1], [3, 4]), np.append(f32(5), f32(2))
    """)
    harness.check(cases, "numpy", varying=True)
    graph = df.Graph()
    graph.output("y", graph.input("x", (None,)).at[1].set(9).at[::-2].add(1))
    with pytest.raises(df.NodeError, match="out of bounds") as caught:
        df.compile(graph).run_static({"x": [[0, 0], [0, 0, 0], [0]]})
    np.testing.assert_equal(caught.value.outputs["y"], [[0, 10], [1, 9, 1]])


def test_a_saved_graph_keeps_them(tmp_path):
    graph, feeds, _ = harness.build(IDIOMS["products"] + IDIOMS["sequences"][-6:], varying=False)
    df.save(graph, tmp_path / "g.onnx")
    graphs = graph, df.load(tmp_path / "g.onnx")
    np.testing.assert_equal(*(df.compile(g, "numpy").run_static(feeds) for g in graphs))


def random_key(rng, shape):
    def entry(size):
        bound = [None, *range(-size - 1, size + 2)]
        return [
            int(rng.integers(-size, size)),
            slice(rng.choice(bound), rng.choice(bound), rng.choice([None, 1, 2, -1])),
            slice(None),
            rng.integers(-size, size, [(), (2,), (3, 1)][rng.integers(3)]),
            np.arange(size) == rng.integers(size),
        ][rng.integers(5)]

    count = rng.integers(len(shape) + 1)
    if rng.random() < 0.3:
        key = [..., *map(entry, shape[len(shape) - count :])]
    else:
        key = list(map(entry, shape[:count]))
    if rng.random() < 0.3:
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


def test_random_indices_and_updates_equal_numpys():
    rng, graph, expected = np.random.default_rng(0), df.Graph(), {}
    array = rng.normal(size=(3, 4, 2))
    x, zero = graph.input("x", array.shape, "float64"), graph.input("zero", (), "int64")
    for number in range(120):
        key = random_key(rng, array.shape)
        moving = tuple(
            k + zero if number % 2 and isinstance(k, np.ndarray) and k.dtype != bool else k
            for k in key
        )
        new = rng.normal(size=array[key].shape[rng.integers(2) :])
        method, ufunc = [("set", None), ("add", np.add), ("max", np.maximum)][number % 3]
        updated = array.copy()
        if ufunc is None:
            updated[key] = new
        else:
            ufunc.at(updated, key, np.broadcast_to(new, array[key].shape).copy())
        graph.output(f"{number} get {key}", x[moving])
        graph.output(f"{number} {method} {key}", getattr(x.at[moving], method)(new))
        expected |= {f"{number} get {key}": [array[key]], f"{number} {method} {key}": [updated]}
    graph.output("masked", x.at[x > 0].multiply(2))
    expected["masked"] = [np.where(array > 0, array * 2, array)]
    found = df.compile(graph, "numpy").run_static({"x": [array], "zero": [0]})
    for name, tokens in expected.items():
        np.testing.assert_array_equal(found[name], tokens, name, strict=True)


def test_an_operand_that_is_not_typed_is_worked_on_as_it_comes():
    graph = df.Graph()
    x = df.operator(lambda x: x * 2)(graph.input("x", (3,)))
    graph.output("y", np.cumsum(np.where(x > 2, x, 0)))
    (y,) = df.compile(graph).run_static({"x": [[1, 2, 3]]})["y"]
    np.testing.assert_array_equal(y, np.float32([0, 4, 10]), strict=True)
    with pytest.raises(df.GraphError, match="declare"):
        np.var(x)


F = np.eye(4) + 0.1 * np.eye(4, k=2)
H = np.eye(2, 4)


def kalman_step(x, p, z):
    x, p = F @ x, F @ p @ F.T + 0.01 * np.eye(4)
    gain = np.linalg.solve(H @ p @ H.T + np.diag([0.5, 0.25]), H @ p).T
    return x + gain @ (z - H @ x), (np.eye(4) - gain @ H) @ p


def test_a_kalman_filter_is_one_region_and_equals_the_same_function_on_arrays():
    graph, (x, p) = df.Graph(), (np.zeros(4), np.eye(4))
    mean, covariance = flow.memorize(x), flow.memorize(p)
    new = kalman_step(mean.previous, covariance.previous, graph.input("z", (2,), "float64"))
    covariance.feed(new[1])
    graph.output("x", mean.feed(new[0]))
    program, readings = df.compile(graph), np.random.default_rng(0).normal(size=(50, 2))
    (region,) = program.report().regions
    assert "solve" in region.nodes
    for z, found in zip(readings, program.run_static({"z": list(readings)})["x"], strict=True):
        x, p = kalman_step(x, p, z)
        np.testing.assert_allclose(found, x, atol=1e-12)


def test_the_manual_lists_the_functions_that_there_are():
    table = (ROOT / "docs" / "numpy.md").read_text().partition("## Functions")[2].split("\n\n")[1]
    names = (name.split(".") for name in FUNCTIONS if name.startswith("numpy."))
    expected = {name[-1] for name in names} - {"reduce", "accumulate"}
    assert set(re.findall(r"`(\w+)`", table)) == expected
