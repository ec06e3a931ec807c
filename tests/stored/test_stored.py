"""What earlier releases wrote opens whole. The files in version*/ must never change."""

import functools
import json

import numpy as np
import pytest

import dataflow as df
from tests.stored.scenarios import HERE, SCENARIOS, plain, play

BACKENDS = ["numpy", "native"]
FOLDER = HERE / "version1"
RTOL, ATOL = 1e-4, 2e-5
"""NumPy's rounding varies with the processor, and machine code's may with the release."""

every_scenario = pytest.mark.parametrize("name", SCENARIOS)
every_writer = pytest.mark.parametrize("writer", BACKENDS)


@functools.cache
def compiled(name, backend):
    return df.compile(SCENARIOS[name].build(), backend)


def expected(name, writer, *parts):
    stored = json.loads((FOLDER / f"{name}.{writer}.json").read_text())
    return {port: [t for part in parts for t in stored[part][port]] for port in stored["after"]}


def assert_close(actual, wanted):
    assert {port: len(tokens) for port, tokens in actual.items()} == {
        port: len(tokens) for port, tokens in wanted.items()
    }
    for port, tokens in wanted.items():
        for got, token in zip(actual[port], tokens, strict=True):
            if isinstance(token, str):
                assert got == token
            else:
                assert (got["dtype"], got["shape"]) == (token["dtype"], token["shape"])
                np.testing.assert_allclose(got["data"], token["data"], RTOL, ATOL, err_msg=port)


@every_scenario
@every_writer
@pytest.mark.parametrize("resumed", [False, True], ids=["whole", "resumed"])
@pytest.mark.parametrize("reader", BACKENDS)
def test_a_recording_replays(name, writer, resumed, reader):
    path = FOLDER / f"{name}.{writer}{'.resumed' * resumed}.mcap"
    report = df.replay(path, compiled(name, reader), rtol=RTOL, atol=ATOL)
    assert (report.matches, report.cut_short, report.error) == (True, False, None), str(report)
    outputs = {port: list(map(plain, tokens)) for port, tokens in report.outputs.items()}
    assert_close(outputs, expected(name, writer, *["before", "after"][resumed:]))


@every_scenario
@every_writer
def test_a_snapshot_restores(name, writer):
    data = (FOLDER / f"{name}.{writer}.snapshot").read_bytes()
    (outputs,), _ = play(compiled(name, writer), SCENARIOS[name].after, restore=data)
    assert_close(outputs, expected(name, writer, "after"))


@pytest.mark.parametrize("name", [n for n, each in SCENARIOS.items() if each.operators is not None])
def test_a_saved_graph_runs_and_takes_its_originals_files(name):
    # Its `set` comes while tokens wait at a join. A region waits with all its work, and the release
    # had no region for sizes that vary, so its results are those of one actor for each node.
    scenario, backend = SCENARIOS[name], "numpy" if name == "varying_joins" else "native"
    program = df.compile(df.load(FOLDER / f"{name}.onnx", list(scenario.operators)), backend)
    (outputs,), _ = play(program, scenario.before + scenario.after)
    assert_close(outputs, expected(name, backend, "before", "after"))
    data = (FOLDER / f"{name}.{backend}.snapshot").read_bytes()
    (outputs,), _ = play(program, scenario.after, restore=data)
    assert_close(outputs, expected(name, backend, "after"))
    assert df.replay(FOLDER / f"{name}.{backend}.mcap", program, rtol=RTOL, atol=ATOL).matches


@pytest.mark.parametrize("file", ["crash.mcap", "crash.flight.mcap"])
def test_a_recorded_failure_happens_again(file):
    report = df.replay(FOLDER / file, compiled("service", "native"))
    assert (report.divergence, report.error.node) == (None, "sentences")
    assert "'int' object is not subscriptable" in str(report.error)


@pytest.mark.parametrize("name", ["phone", "model", "service"])
def test_an_older_rounding_gets_a_tolerance_unasked(name):
    report = df.replay(FOLDER / f"{name}.native.mcap", compiled(name, "native"))
    assert (report.matches, "format version 1" in str(report)) == (True, True), str(report)
    assert ("within rtol=" in str(report)) == (name != "service")
