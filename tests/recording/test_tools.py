"""The command, the pytest plugin and the invariance checks."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile

import dataflow as df
from dataflow import flow, signal
from dataflow.cli import main
from dataflow.testing import assert_chunk_invariant, assert_schedule_invariant
from tests.running import graph_of, objects

MODEL = """
import dataflow as df
def graph(gain=GAIN):
    graph = df.Graph("level")
    audio = graph.input("audio", (None,), sample_rate=8000)
    ask = df.operator(lambda x, context: context + 1)
    graph.output("level", df.signal.frame(audio, 4).sum() * gain)
    graph.output("answer", ask(audio, name="ask"))
    return graph
"""
SAMPLES = np.linspace(-0.5, 0.5, 10, dtype=np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, gain in (("old", "1.0"), ("new", "1.001")):
        (tmp_path / f"{name}.py").write_text(MODEL.replace("GAIN", gain))
    scope = {}
    exec(MODEL.replace("GAIN", "1.0"), scope)
    feeds = {"audio": np.split(SAMPLES, [3])}
    df.compile(scope["graph"]()).run_static(feeds, context=41, record="call.mcap")
    return tmp_path


def test_the_command_reports_and_sets_its_status(folder, capsys):
    assert main(["replay", "call.mcap", "old.py:graph"]) == 0
    assert (
        "matches, over 3 output tokens and the inputs of 2 calls\nnot run: 'ask'"
        in capsys.readouterr().out
    )
    assert main(["replay", "call.mcap", "new.py:graph"]) == 1
    assert "output 'level' first differs at token 0, by up to 0.00133" in capsys.readouterr().out
    assert (
        main(["replay", "call.mcap", "new.py:graph", "--rtol", "0.01", "--backend", "numpy"]) == 0
    )
    assert main(["replay", "old.py", "old.py:graph"]) == 1
    assert "expected an MCAP recording" in capsys.readouterr().err


def test_the_command_describes_and_exports(folder, capsys):
    assert main(["replay", "call.mcap"]) == 0
    printed = capsys.readouterr().out
    for line in (
        "graph 'level' on native",
        "input 'audio': 2 tokens",
        "of 'ask'",
        "ran to its end",
    ):
        assert line in printed
    assert (
        main(["replay", "call.mcap", "-o", "a.npy"])
        == main(["replay", "call.mcap", "-o", "a.wav"])
        == 0
    )
    np.testing.assert_array_equal(np.load("a.npy"), SAMPLES)
    samples, rate = soundfile.read("a.wav")
    assert rate == 8000
    np.testing.assert_allclose(samples, SAMPLES, atol=1e-4)
    assert main(["replay", "call.mcap", "--input", "adio", "-o", "b.npy"]) == 1
    assert "did you mean 'audio'" in capsys.readouterr().err


def test_the_command_exports_no_stand_in(folder, capsys):
    with pytest.warns(df.RecordingWarning):
        objects(lambda x: x).run_static({"x": [object()]}, record="lacking.mcap")
    assert main(["replay", "lacking.mcap", "-o", "x.csv"]) == 1
    assert "register_codec" in capsys.readouterr().err


USERS_TEST = """
import dataflow as df
from new import graph
def test_call(replay):
    assert replay("call.mcap", df.compile(graph())).outputs["answer"] == [42, 42]
"""


def test_the_fixture_fails_until_the_flag_rewrites_the_expected_outputs(folder):
    (folder / "test_call.py").write_text(USERS_TEST)

    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-q", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    failed = run()
    assert failed.returncode == 1
    assert "differs at firing 0" in failed.stdout
    updated = run("--update-recordings")
    assert (updated.returncode, "recordings rewritten: 1" in updated.stdout) == (0, True)
    assert "call.mcap: node " in updated.stdout
    assert main(["replay", "call.mcap", "new.py:graph"]) == 0
    assert main(["replay", "call.mcap", "old.py:graph"]) == 1


def test_chunk_invariance_reports_the_smallest_case():
    audio = np.arange(1, 500, dtype=np.float32)
    assert_chunk_invariant(
        graph_of(lambda x: {"a": signal.frame(x, 7, 3), "b": x * 2}, (None,)), {"x": audio}
    )
    forgetful = df.operator(shape=(None,), dtype="float32")(lambda x: np.cumsum(x))
    with pytest.raises(
        AssertionError, match=r"first 2 samples in chunks of \[1, 1\].*token 0 of 'y'"
    ):
        assert_chunk_invariant(graph_of(forgetful, (None,)), {"x": audio})


def test_a_check_that_would_show_nothing_does_not_pass():
    broken = graph_of(df.operator(lambda x, context: context.send(x)), (None,))
    with pytest.raises(df.NodeError, match="no attribute 'send'"):
        assert_chunk_invariant(broken, {"x": SAMPLES})
    with pytest.raises(df.NodeError, match="no attribute 'send'"):
        assert_schedule_invariant(broken, {"x": [SAMPLES]})
    with pytest.raises(df.InputError, match=r"write \[x\] or list\(x\)"):
        assert_schedule_invariant(broken, {"x": SAMPLES})
    with pytest.raises(df.DataflowError, match="trials="):
        assert_schedule_invariant(broken, {"x": [SAMPLES]}, trials=0)


def test_schedule_invariance_reports_the_smallest_case():
    double = df.operator(lambda x: 2 * x)
    assert_schedule_invariant(objects(lambda x: flow.stack(double(x), 3)), {"x": range(30)})
    racing = objects(lambda x: flow.merge(double(x, name="a"), df.operator(repr)(x, name="b")))
    with pytest.raises(AssertionError, match=r"first 1 tokens, fired in the order \['[ab]'"):
        assert_schedule_invariant(racing, {"x": range(30)})
