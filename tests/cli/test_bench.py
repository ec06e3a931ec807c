"""`dataflow bench`. Only what it reports is checked, and never how fast the machine is."""

import json

import pytest

from tests.shared import packaged_silero

pytestmark = pytest.mark.usefixtures("graphs")
QUICK = "--seconds 0.02 --streams 3"

GRAPHS = """
import numpy as np
import dataflow as df
from dataflow import ops, signal

def audio():
    graph = df.Graph()
    frames = signal.frame(graph.input("audio", (None,), sample_rate=8000), 256, 256, name="framing")
    layer = ops.matmul(frames, np.eye(256, dtype="float32"), name="layer")
    scaled = layer * graph.parameter("gain", 1.0)
    graph.output("y", df.operator(lambda x: x.sum())(scaled, name="total"))
    return graph

def anything():
    graph = df.Graph()
    graph.output("y", graph.input("x", dtype=object))
    return graph

def broken():
    graph = df.Graph()
    graph.output("y", df.operator(lambda x: 1 / 0)(graph.input("x", dtype=bytes), name="bad"))
    return graph
"""


@pytest.fixture
def graphs(tmp_path):
    (tmp_path / "graphs.py").write_text(GRAPHS)


def test_it_reports_an_onnx_model(succeeds):
    line = f"bench --frame 576 --hop 512 --state stateN:state --set sr=16000 --top 3 {QUICK}"
    head, nodes = succeeds(line, packaged_silero()).split("costliest nodes")
    for expected in "float32 (1, 576)", "one stream", "3 at once", "at 31.25 steps a second":
        assert expected in head
    assert len(nodes.splitlines()) == 1 + 3


def test_it_points_out_state_that_is_not_wired(dataflow):
    result = dataflow(f"bench --frame 576 --set sr=16000 {QUICK}", packaged_silero())
    assert result.status == 0
    assert "try `--state stateN:state`" in result.err


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_every_kind_of_node_is_accounted_for(succeeds, backend):
    line = f"bench graphs.py:audio --frame 400 --set gain=2.0 --json --backend {backend} {QUICK}"
    figures = json.loads(succeeds(line))
    assert all(figures["nodes"][name] > 0 for name in ("framing", "layer", "total"))
    assert figures["steps_per_second"] == 8000 / 400
    least = min(figures["step_seconds"], figures["batched_step_seconds"])
    assert figures["streams_per_core"] == int(1 / (least * 20))


@pytest.mark.parametrize(
    ("flags", "pace"),
    [("", 8000 / 512), ("--frame 400 --hop 100 --rate 4000", 40), ("--steps-per-second 2.5", 2.5)],
)
def test_the_steps_in_a_second(succeeds, flags, pace):
    figures = json.loads(succeeds(f"bench graphs.py:audio {flags} --json --backend numpy {QUICK}"))
    assert figures["steps_per_second"] == pace


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("graphs.py:anything", "input 'x' takes any object"),
        ("graphs.py:broken", "ZeroDivisionError"),
        ("graphs.py:audio --frame 4 --hop 5", "--hop must be at most --frame, 4, got 5"),
        ("graphs.py:audio --steps-per-second nan", "expected a number above 0"),
        ("graphs.py:broken --rate 8000", "add --frame or --hop"),
        ("missing.onnx", "missing.onnx"),
    ],
)
def test_bad_input_gets_one_clear_line(dataflow, line, message):
    result = dataflow(f"bench {line} {QUICK}")
    assert result.status != 0
    (error,) = result.err.splitlines()
    assert message in error
