"""The report, the drawings and `dataflow show`."""

import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from dataflow.graph.drawing.layout import Arrangement
from dataflow.graph.drawing.picture import picture_of
from tests.running import graph_of
from tests.shared import packaged_silero

SVG = "{http://www.w3.org/2000/svg}"


@df.meta_operator
def echo(x):
    memory = flow.memorize(np.zeros(x.shape, x.dtype), delay=2, name="memory")
    return memory.feed(x + memory.previous * 0.5)


def sample():
    def build(x):
        rows = echo(flow.pop(x, name="rows"))
        either = flow.cond(rows[0] > 0, echo, ops.negative, rows, name="either")
        return flow.stack(either, 2, name="pairs")

    return graph_of(build, (3, 2))


def test_the_report_has_the_schedule_the_bounds_and_the_regions():
    report = df.compile(sample()).report()
    assert [turn.repetitions for turn in report.schedule] == [2, 6, 6, 3]
    assert [buffer.bound for buffer in report.buffers] == [2, 6, 6, 6, 6]
    assert set(report.regions[0].nodes) >= {"echo/add", "echo/memory", "greater"}
    assert list(report.unfused) == ["rows", "either", "either/true/echo/memory", "pairs"]
    assert report.regions[0].stream_bytes >= 2 * 2 * 4
    assert re.search(r"rows -> \S+ +float32\[2\] +6", str(report))


def test_on_the_numpy_back_end_every_node_is_an_actor():
    report = df.compile(sample(), "numpy").report()
    assert (report.regions, len(report.schedule)) == ((), 8)
    assert {b.bound for b in report.buffers if b.source == "echo/memory.previous"} == {2}


def limited(x):
    memory = flow.memorize(np.zeros(2, np.float32), steps=3, name="it")
    return memory.feed(x + memory.previous)


def scanning(x, step):
    return flow.scan(lambda _, row: (None, step(row)), None, x, name="it")[1]


REASONS = {
    "runs Python code": lambda x: df.operator(lambda x: x)(x, name="it"),
    "uint64, which native code cannot hold": lambda x: ops.astype(x, "uint64", name="it"),
    "not an array of known rank": lambda x: ops.exp(df.operator(lambda x: x)(x), name="it"),
    "after steps=": limited,
    "number of iterations": lambda x: flow.while_loop(lambda y: y[0] > 0, abs, x, name="it")[0],
    "it holds 'it/body/lambda': it runs Python": lambda x: scanning(
        x, df.operator(lambda x: x, shape=())
    ),
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_report_says_why_a_node_stayed_out(reason):
    assert reason in df.compile(graph_of(REASONS[reason], (2,))).report().unfused["it"]


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_every_format_shows_boxes_and_initial_tokens():
    graph = sample()
    mermaid, dot = graph.draw("mermaid"), graph.draw("dot")
    boxes = ["echo", "either", "true", "echo", "false"]
    assert re.findall(r'subgraph \w+ \["(\w+)"\]', mermaid) == boxes
    assert re.findall(r'subgraph cluster\w+ \{\s+label="(\w+)"', dot) == boxes
    assert mermaid.count('-.->|"2 initial tokens"|') == dot.count('"2 initial tokens"') == 2
    assert texts(graph._repr_svg_()).count("2 initial tokens") == 2


def test_depth_collapses_boxes():
    shown = texts(sample().draw(depth=0))
    assert {"echo", "either: cond", "rows: pop"} <= set(shown)
    assert not {"true", "add", "2 initial tokens"} & set(shown)


def test_no_two_vertices_overlap_and_each_lies_in_its_box():
    picture = picture_of(sample(), None)
    layout = Arrangement(picture)
    for box in layout.boxes:
        outer, frames = layout.frames[box], [layout.frames[member] for member in box.members]
        for a in frames:
            assert outer.x < a.x < a.x + a.width < outer.x + outer.width
            assert outer.y < a.y < a.y + a.height < outer.y + outer.height
        for a, b in itertools.combinations(frames, 2):
            apart = abs(a.middle - b.middle) >= (a.width + b.width) / 2
            assert apart or a.y + a.height <= b.y or b.y + b.height <= a.y


def test_names_stay_text():
    name = '"]<b>&amp;`a`\\N\x1b\n'
    graph = df.Graph(name)
    graph.output(name, df.meta_operator(abs)(graph.input(name, ()), name=name))
    shown = name.replace("\x1b\n", "\\x1b\\n")
    assert texts(graph.draw()).count(shown) == 4
    assert not re.search(r"<b>|`|\x1b", graph.draw("mermaid"))
    assert graph.draw("dot").count(r'"\"]<b>&amp;amp;`a`\\N\\x1b\\n') == 4
    assert "\x1b" not in str(df.compile(graph).report())


def test_a_graph_that_cannot_compile_can_be_drawn():
    graph = graph_of(lambda x: df.GenericOperator("Odd", ["x"])(x + flow.memorize(0.0).previous))
    assert {"Odd", "memorize", "1 initial token"} <= set(texts(graph.draw()))
    assert texts(df.Graph("empty").draw()) == ["empty"]
    with pytest.raises(df.GraphError, match="no format 'png'"):
        graph.draw("png")


def test_show_finds_a_models_ports_and_likely_state(succeeds):
    out = succeeds("show", packaged_silero())
    assert re.search(r"state +float32\[2, \?, 128\]", out)
    assert "add --state stateN:state" in out


def test_show_reports_and_draws_a_wired_model(succeeds, tmp_path):
    options = "--frame 576 --state auto --set sr=16000 -o out/vad.svg"
    out = succeeds(f"show {options}", packaged_silero())
    assert re.search(r"stateN +state +wired", out)
    assert "Outside regions\n  none" in out
    assert "1 initial token" in texts((tmp_path / "out/vad.svg").read_text())


def test_show_takes_a_graph_from_python(succeeds, fails, tmp_path):
    (tmp_path / "model.py").write_text("from tests.graph.test_seeing import sample")
    assert succeeds("show model.py:sample --format dot") == sample().draw("dot")
    assert "Static schedule" in succeeds("show model.py:sample --backend numpy -o a.mmd --depth 0")
    assert (tmp_path / "a.mmd").read_text() == sample().draw("mermaid", depth=0)
    assert "ends in .svg" in fails("show model.py:sample -o a.png")
    assert "cannot write" in fails("show model.py:sample -o model.py/a.svg")
    assert "also an input" in fails("show model.py:sample -o model.py --format dot")
    assert "--depth is for drawings" in fails("show model.py:sample --depth 1")
