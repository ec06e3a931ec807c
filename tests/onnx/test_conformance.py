"""ONNX's conformance suite, through `dataflow.onnx_backend`."""

import numpy as np
import onnx
import pytest

import dataflow as df
from dataflow import onnx_backend
from tests.onnx import conformance
from tests.onnx.models import node, save_accumulator

LISTS_APPLY = onnx.__version__.startswith(conformance.SUITE_VERSION + ".")


@pytest.fixture(scope="module")
def outcomes():
    """Each case's refusal, or None if it passes, or else the fault."""
    found = {}
    for name, case in conformance.cases().items():
        try:
            found[name] = conformance.refusal(case, "numpy")
        except (AssertionError, df.NodeError) as fault:
            found[name] = fault
    return found


def test_no_case_gets_a_wrong_answer(outcomes):
    faults = {name: str(each) for name, each in outcomes.items() if isinstance(each, Exception)}
    assert {n: m for n, m in faults.items() if not conformance.is_unattainable(n, "numpy")} == {}


@pytest.mark.skipif(not LISTS_APPLY, reason="the list is of another version's cases")
def test_the_refusals_are_those_listed(outcomes):
    refused = {name for name, each in outcomes.items() if isinstance(each, str)}
    assert refused == conformance.listed_refusals()
    assert list(outcomes.values()).count(None) >= 1700


@pytest.mark.skipif(not LISTS_APPLY, reason="the page is of another version's operators")
def test_native_code_passes_too_as_the_page_of_operators_says(outcomes):
    passing = [conformance.cases()[name] for name, each in outcomes.items() if each is None]
    page = conformance.operator_table(conformance.native_by_operator(passing))
    assert page == conformance.TABLE.read_text(), "run python -m tests.onnx.conformance"


@pytest.mark.skipif(not LISTS_APPLY, reason="it is another version's case")
@pytest.mark.parametrize("name", conformance.NOISY_DFTS)
def test_where_a_case_expects_rounding_noise_native_code_gives_the_true_value(name):
    case = conformance.cases()[name]
    x = conformance.arrays(case.data_sets[0][0])[0]
    exact = np.fft.ifft(x.astype(np.float64).view(np.complex128), axis=1).view(np.float64)
    (found,) = onnx_backend.run_model(conformance.with_weights(case), [x], backend="native")
    np.testing.assert_allclose(found, exact, case.rtol, case.atol)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_prepared_model_takes_any_shape_by_place_or_name(tmp_path, backend):
    model = onnx.load(save_accumulator(tmp_path / "m.onnx", ["n"]))
    prepared, gain = onnx_backend.prepare(model, backend=backend), np.float32(3)
    one, two = np.ones(1, np.float32), np.ones(2, np.float32)
    assert prepared.run([one, one, gain])["y"].tolist() == [6]
    assert prepared.run({"gain": gain, "x": two, "total": two})[1].tolist() == [2, 2]
    with pytest.raises(df.InputError, match="inputs are .*got 1 arrays"):
        prepared.run([one])


def test_one_node_and_devices():
    (y,) = onnx_backend.run_node(node("Neg", ["x"], ["y"]), [np.int64([1, -2])])
    assert y.tolist() == [-1, 2]
    subtract = node("Sub", ["a", "b"], ["y"])
    assert onnx_backend.run_node(subtract, {"b": y, "a": 3 * y})[0].tolist() == [-2, 4]
    with pytest.raises(df.InputError, match="inputs are .*got 1 arrays"):
        onnx_backend.run_node(subtract, [y])
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA")


def test_a_model_that_is_refused_is_not_compatible(tmp_path):
    model = onnx.load(save_accumulator(tmp_path / "m.onnx"))
    assert onnx_backend.is_compatible(model)
    assert not onnx_backend.is_compatible(model, "CUDA")
    model.opset_import[0].version = 6
    assert not onnx_backend.is_compatible(model)
