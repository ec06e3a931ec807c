"""`dataflow run` on small models: inputs, outputs, and everything that can be wrong."""

import csv
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import dataflow as df
from dataflow.cli import progress
from dataflow.cli.models import open_model
from dataflow.cli.options import ModelOptions
from dataflow.files import write
from tests.onnx.models import node, port, save_accumulator, save_model, save_text

SUM = "run sum.onnx --state total_out:total --set gain=10"
ROWS = np.float32([[1, 2], [3, 4], [5, 6]])
SUMS = [[10, 20], [40, 60], [90, 120]]
GRAPHS = """
import signal as os_signal
import dataflow as df
from dataflow import flow

def one(build, shape=(2,), dtype="float32"):
    graph = df.Graph()
    graph.output("y", build(graph.input("x", shape, dtype)))
    return graph

scaled = df.Graph()
scaled.output("y", scaled.input("x", (2,)) * scaled.parameter("gain", 1.0))
scaled.output("pairs", flow.stack(scaled.inputs["x"], 2))

def added():
    graph = df.Graph()
    graph.output("y", graph.input("a", (2,)) + graph.input("b", ()))
    return graph

def texts():
    graph = df.Graph()
    label = df.operator(lambda x, prefix: f"{prefix}{x[0]:.0f}")
    graph.output("=text", label(graph.input("x", (2,)), graph.parameter("prefix", "")))
    return graph

chunks = lambda: one(flow.pop, (None,))
small = lambda: one(lambda x: x + 1, dtype="int8")
ragged = lambda: one(df.operator(lambda x: list(range(int(x[0])))))
failing = lambda: one(df.operator(lambda x: 1 // int(x[0] - 5)))
interrupted = lambda: one(df.operator(lambda x: os_signal.raise_signal(os_signal.SIGINT)))
shouting = lambda: one(df.operator(lambda x: getattr(x, "\\x1b[2J")))
number = 3

def broken():
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def _files(dataflow):
    save_accumulator("sum.onnx")
    Path("graphs.py").write_text(GRAPHS)
    np.save("rows.npy", ROWS)
    np.save("even.npy", ROWS[:2])
    soundfile.write("mono.wav", np.arange(5) / 8, 8000, "PCM_16")


def save_identity(shape):
    save_model("same.onnx", [node("Identity", ["x"], ["y"])], [port("x", shape)], [port("y")])


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def test_each_kind_of_output(succeeds):
    assert succeeds(f"{SUM} rows.npy") == "y[0] 10.0 20.0\ny[1] 40.0 60.0\ny[2] 90.0 120.0\n"
    for name in ("out.npy", "out.NPZ", "out.csv", "new/folder"):
        assert succeeds(f"{SUM} rows.npy -o {name}") == ""
    np.testing.assert_array_equal(np.load("out.npy"), np.float32(SUMS), strict=True)
    for name in ("out.NPZ", "new/folder/rows.npz"):
        with np.load(name) as archive:
            assert {key: each.tolist() for key, each in archive.items()} == {"y": SUMS}
    assert read_csv("out.csv") == [["y[0]", "y[1]"], *np.float32(SUMS).astype(str).tolist()]


def test_bare_files_are_separate_streams(succeeds):
    assert succeeds(f"{SUM} rows.npy even.npy").splitlines()[2:4] == [
        "rows.npy: y[2] 90.0 120.0",
        "even.npy: y[0] 10.0 20.0",
    ]


@pytest.mark.parametrize("scheduler", ["actors", "static"])
def test_a_graph_with_a_parameter_and_two_outputs(succeeds, scheduler):
    succeeds(f"run graphs.py:scaled even.npy --set gain=0.5 --scheduler {scheduler} -o out.csv")
    assert read_csv("out.csv")[1:] == [
        ["0.5", "1.0", "1.0", "2.0", "3.0", "4.0"],
        ["1.5", "2.0", "", "", "", ""],
    ]


def test_named_files_and_frames_beside_rows(succeeds):
    np.save("offsets.npy", [10.0, 20.0, 30.0])
    out = succeeds("run graphs.py:added b=offsets.npy mono.wav --frame 2")
    assert out == "y[0] 10.0 10.125\ny[1] 20.25 20.375\ny[2] 30.5 30.0\n"


def test_two_named_files_are_one_stream_with_one_result(succeeds):
    np.save("offsets.npy", [10.0, 20.0, 30.0])
    succeeds("run graphs.py:added a=rows.npy b=offsets.npy --format csv -o out.txt")
    assert read_csv("out.txt")[1] == ["11.0", "12.0"]


def test_a_graph_that_takes_chunks_needs_no_frames(succeeds):
    succeeds("run graphs.py:chunks mono.wav -o out.npy")
    assert np.load("out.npy").tolist() == [0, 0.125, 0.25, 0.375, 0.5]


@pytest.mark.parametrize(
    ("declared", "row", "option", "expected"),
    [
        ([1, 3, 2], (6,), "", (1, 3, 2)),
        ([6], (2, 3), "", (6,)),
        ([None, None], (6,), "", (1, 6)),
        ([None, None, None], (2, 3), "", (1, 2, 3)),
        ([None, 3, 2], (6,), "", (1, 3, 2)),
        ([None, None], (6,), "--shape x=2,3", (2, 3)),
        ([1, 1], (), "", (1, 1)),
        (None, (2, 3), "", (2, 3)),
    ],
)
def test_a_row_is_shaped_for_its_port(succeeds, declared, row, option, expected):
    save_identity(declared)
    rows = np.random.default_rng(0).random((4, *row), np.float32)
    np.save("x.npy", rows)
    succeeds(f"run same.onnx x.npy {option} -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), rows.reshape(4, *expected), strict=True)


@pytest.mark.parametrize(
    "rows", [np.asfortranarray(ROWS), ROWS.astype(">f4"), ROWS.astype("f8"), ROWS.astype("f2")]
)
def test_any_layout_of_floats(succeeds, rows):
    np.save("a=b.npy", rows)
    succeeds(f"{SUM} a=b.npy -o out.npy")
    assert np.load("out.npy").tolist() == SUMS


@pytest.mark.parametrize("scheduler", ["actors", "static"])
def test_a_file_of_several_blocks(succeeds, scheduler):
    save_identity([700])
    rows = np.random.default_rng(0).random((300, 700), np.float32)
    np.save("x.npy", rows)
    succeeds(f"run same.onnx x.npy --scheduler {scheduler} -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), rows)


def test_no_samples_give_no_tokens(succeeds):
    soundfile.write("none.wav", [], 8000)
    np.save("none.npy", ROWS[:0])
    for file in ("none.wav --frame 2", "none.npy"):
        succeeds(f"{SUM} {file} -o out.npy")
        assert np.load("out.npy").shape == (0, 2)


def test_state_names_with_colons(succeeds):
    save_accumulator("tf.onnx", state="h:0", next_state="Identity_1:0")
    succeeds("run tf.onnx rows.npy --state Identity_1:0:h:0 --set gain=10 -o out.npy")
    assert np.load("out.npy").tolist() == SUMS


def test_state_is_found_and_may_start_from_a_file(succeeds):
    np.save("start.npy", np.float32([1, 2]))
    for start in ("start.npy", "[1,2]"):
        succeeds(
            f"run sum.onnx rows.npy --state auto --set gain=10 --initial total={start} -o y.npy"
        )
        assert np.load("y.npy").tolist() == (10 * (ROWS.cumsum(axis=0) + np.array([1, 2]))).tolist()


def test_weights_are_narrowed_on_request(succeeds, fails):
    weights = np.random.default_rng(0).standard_normal((2, 600), np.float32)
    product = [node("MatMul", ["x", "w"], ["y"])]
    save_model("wide.onnx", product, [port("x", [2])], [port("y", [600])], {"w": weights})
    succeeds("run wide.onnx rows.npy --weights float16 -o y.npy")
    rounded = weights.astype(np.float16).astype(np.float32)
    np.testing.assert_allclose(np.load("y.npy"), ROWS @ rounded, atol=1e-5)
    assert "--weights is for ONNX models" in fails("run graphs.py:added rows.npy --weights int8")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_feeds_inputs_by_name(succeeds, fails, save):
    save("both.npz", b=[10.0, 20.0, 30.0], a=np.asfortranarray(ROWS))
    save("one.npz", ROWS)
    assert succeeds("run graphs.py:added both.npz").splitlines()[2] == "y[2] 35.0 36.0"
    assert succeeds(f"{SUM} one.npz") == succeeds(f"{SUM} both.npz --columns a")
    assert "--columns x=NAME" in fails(f"{SUM} both.npz")
    Path("cut.npz").write_bytes(Path("one.npz").read_bytes()[:-30])
    assert "truncated" in fails(f"{SUM} cut.npz")


@pytest.mark.parametrize("scheduler", ["actors", "static"])
def test_a_recording_replays_and_is_not_overwritten_unasked(succeeds, fails, scheduler):
    line = f"{SUM} --scheduler {scheduler} --record r.mcap"
    succeeds(f"{line} rows.npy")
    assert "add --force" in fails(f"{line} even.npy")
    assert "No such file" in fails(f"{line} gone.npy --force")
    succeeds(f"{line} even.npy --force")
    model = open_model("sum.onnx", ModelOptions({"total_out": "total"}, {"gain": "10"}, {}))
    report = df.replay("r.mcap", df.compile(model.graph()))
    assert (report.matches, np.array(report.outputs["y"]).tolist()) == (True, SUMS[:2])


def test_a_replay_takes_open_dimensions_from_the_recording(succeeds, fails):
    save_identity([None, None])
    succeeds("run same.onnx rows.npy --record r.mcap")
    assert "matches, over 3 output tokens" in succeeds("replay r.mcap same.onnx")
    assert "add MODEL" in fails("replay r.mcap --atol 0")
    assert "add -o FILE" in fails("replay r.mcap --input x")


def test_a_recording_names_a_files_classes_as_an_import_would(succeeds):
    Path("turning.py").write_text(
        "from __future__ import annotations\nimport dataclasses, dataflow as df\n"
        "def build():\n"
        "    @dataclasses.dataclass\n    class Turn:\n        at: float\n"
        "    graph, turn = df.Graph(), df.operator(lambda x: Turn(float(x[0])))\n"
        "    graph.output('y', turn(graph.input('x', (2,))))\n    return graph\n"
    )
    assert succeeds("run turning.py:build even.npy --record r.mcap").startswith('y[0] {"at": 1.0}')
    assert b'"turning:build.' in Path("r.mcap").read_bytes()


def test_text_stays_text(succeeds):
    succeeds("run graphs.py:texts even.npy --set prefix=-1+ -o out.csv")
    assert read_csv("out.csv") == [["'=text"], ["'-1+1"], ["'-1+3"]]
    out = succeeds("run graphs.py:texts even.npy --set", "prefix=\x1b\n")
    assert out.splitlines() == [r"=text[0] \x1b\n1", r"=text[1] \x1b\n3"]


def test_a_nodes_error_cannot_drive_the_terminal(fails):
    assert r"\x1b[2J" in fails("run graphs.py:shouting rows.npy")


def test_text_that_the_locale_lacks_is_escaped():
    Path("list").write_text("Zoë.npy\neven.npy\n", "utf-8")
    os.rename("rows.npy", "Zoë.npy".encode())
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    Path("t.csv").write_text("who,a,b\nZoë,1,2\n", "utf-8")
    for files, expected in (("--list list", b"y[2] 90.0"), ("t.csv --keep who", rb"Zo\xeb")):
        command = [sys.executable, "-m", "dataflow", *f"{SUM} {files} --backend numpy".split()]
        assert expected in subprocess.check_output(command, env=os.environ | locale)


def test_a_leftover_is_one_plain_line(dataflow):
    result = dataflow("run graphs.py:scaled rows.npy -o out.npz")
    assert result.status == 0
    assert re.fullmatch(r"warning: .*stack.*\n", result.err)


@pytest.fixture
def _bad_files():
    wav = Path("mono.wav").read_bytes()
    contents = {
        "empty.wav": b"",
        "notes.txt": b"not audio\n",
        "notes.raw": b"not audio\n",
        "text.npy": b"1,2\n3,4\n",
        "header.wav": wav[:30],
        "cut.npy": Path("rows.npy").read_bytes()[:-4],
        "cut.onnx": Path("sum.onnx").read_bytes()[:50],
        "syntax.py": b"graph = (\n",
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
    soundfile.write("stereo.wav", np.zeros((4, 2)), 8000)
    np.save("pickled.npy", np.array([{}, {}]))
    np.save("scalar.npy", 1.0)
    np.save("ints.npy", np.array([[1, 300]], np.int16))
    np.save("wide.npy", np.zeros((2, 3)))
    np.save("samples.npy", np.zeros(8))
    Path("bare").mkdir()
    os.link("rows.npy", "alias.npy")
    Path("link.npz").symlink_to("sum.onnx")


@pytest.mark.usefixtures("_bad_files")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.onnx rows.npy", "'missing.onnx'.*No such file"),
        ("run cut.onnx rows.npy", "'cut.onnx'.*truncated"),
        ("run sum.onnx rows.npy --set gain=1", "nothing feeds 'total'.*--state total_out:total"),
        ("run sum.onnx rows.npy --state total_out", "expected OUT:IN"),
        ("run sum.onnx rows.npy --state total:total_out", "the output comes first"),
        ("run sum.onnx rows.npy --set gain=loud", "'loud'; give a number"),
        (f"{SUM} rows.npy --set gain=2", "'gain' is given twice"),
        (f"{SUM} rows.npy --shape x=two", "expected PORT=N,N"),
        (f"{SUM} rows.npy --backend gpu", "'native', 'numpy'"),
        (SUM, "nothing feeds 'x'"),
        (f"{SUM} z=rows.npy", "no free input is named 'z'; choose from 'x'"),
        (f"{SUM} x=rows.npy x=even.npy", "has a file already"),
        (f"{SUM} x=rows.npy even.npy", "no input left"),
        (f"{SUM} missing.npy -o out", "'missing.npy'.*No such file"),
        (f"{SUM} bare", "folder 'bare' has no audio"),
        (f"{SUM} empty.wav", "an empty file"),
        (f"{SUM} notes.txt", "expected rows of numbers"),
        (f"{SUM} notes.raw", "another format"),
        (f"{SUM} header.wav", "truncated"),
        (f"{SUM} stereo.wav --frame 2", "expected mono audio, got 2 channels"),
        (f"{SUM} text.npy", "expected a .npy array"),
        (f"{SUM} cut.npy", "truncated"),
        (f"{SUM} pickled.npy", "pickled"),
        (f"{SUM} scalar.npy", "expected rows"),
        (f"{SUM} ints.npy", "takes float32 .*gives int16"),
        (f"{SUM} wide.npy", r"takes float32 of shape \(2,\), but a row has shape \(3,\)"),
        (f"{SUM} samples.npy", "cut the samples with --frame"),
        (f"{SUM} mono.wav", "add --frame 2"),
        (f"{SUM} mono.wav --frame 3", r"a frame has shape \(3,\)"),
        (f"{SUM} mono.wav --frame 0", "--frame"),
        (f"{SUM} mono.wav --hop 2", "--hop needs --frame"),
        (f"{SUM} mono.wav --frame 2 --hop 3", "--hop must be at most"),
        (f"{SUM} rows.npy --frame 2", "--frame cuts audio or a 1-d array"),
        (f"{SUM} rows.npy -o rows.npy", "is also an input"),
        (f"{SUM} rows.npy -o alias.npy", "is also an input"),
        (f"{SUM} rows.npy -o link.npz", "is also an input"),
        (f"{SUM} rows.npy -o out.txt", "expected .npy, .npz, .csv, .* or a folder"),
        (f"{SUM} rows.npy -o nowhere/out.npy", "no folder 'nowhere'"),
        (f"{SUM} rows.npy -o ''", "got an empty name"),
        (f"{SUM} rows.npy --rate 5000000000 -o out.wav", "a WAV cannot hold"),
        (f"{SUM} rows.npy -o even.npy/", "expected a folder"),
        (f"{SUM} rows.npy even.npy -o out.npy", "holds one stream"),
        ("run graphs.py:scaled even.npy -o out.npy", r"one output.*\['y', 'pairs'\]"),
        ("run graphs.py:scaled even.npy --set gian=2", "did you mean 'gain'"),
        ("run graphs.py:scaled even.npy --set gain=loud", "'gain'"),
        ("run graphs.py:scaled even.npy --state a:b", "--state is for ONNX"),
        ("run graphs.py:scaled even.npy --shape x=3", r"takes float32 of shape \(2,\), got \(3,\)"),
        ("run graphs.py:added rows.npy", "nothing feeds 'b'.*b=FILE"),
        ("run graphs.py:small ints.npy", "that int8 can hold"),
        ("run graphs.py:ragged rows.npy -o even.npy", r"token 1 is of shape \(3,\)"),
        ("run graphs.py:failing rows.npy -o out.npy", "'rows.npy'.*by zero"),
        ("run graphs.py:failing rows.npy --scheduler static", "'rows.npy'.*by zero"),
        ("run graphs.py rows.npy", "graphs.py:graph"),
        ("run graphs.py:scales rows.npy", "did you mean 'scaled'"),
        ("run graphs.py:number rows.npy", "expected a df.Graph.*got int"),
        ("run graphs.py:broken rows.npy", r"ZeroDivisionError at line \d+"),
        ("run syntax.py:graph rows.npy", "SyntaxError.*line 1"),
        ("run missing.py:graph rows.npy", "no file 'missing.py'"),
        ("walk", "No such command"),
    ],
)
def test_bad_input_gives_one_message_and_changes_nothing(fails, line, message):
    assert re.match(f"error: .*{message}", fails(line))


@pytest.mark.parametrize("scheduler", ["actors", "static"])
def test_ctrl_c_while_running(fails, scheduler):
    line = f"run graphs.py:interrupted rows.npy --scheduler {scheduler} -o out.csv"
    assert fails(line) == "interrupted"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_write_that_stops_leaves_the_old_file(fails, monkeypatch, error):
    def half(file, results):
        file.write(b"half")
        raise error

    monkeypatch.setitem(write.WRITERS, "npy", half)
    assert re.search("interrupted|'even.npy': No space", fails(f"{SUM} rows.npy -o even.npy"))


def test_the_bar_is_drawn_on_a_terminal_for_long_work(dataflow, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    for patience, drawn in ((3600, False), (0, True)):
        with monkeypatch.context() as patch:
            patch.setattr(progress, "_PATIENCE_SECONDS", patience)
            patch.setattr(sys, "stderr", terminal := Terminal())
            assert dataflow(f"{SUM} rows.npy").out.startswith("y[0] 10.0 20.0\n")
        assert ("100%" in terminal.getvalue()) == drawn


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "dataflow", *SUM.split(), "rows.npy"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_help_imports_neither_llvm_nor_onnx():
    command = [sys.executable, "-X", "importtime", "-m", "dataflow", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search("run +Run a model", result.stdout)
    assert "click" in result.stderr
    assert not re.search(r"\| +(llvmlite|onnx|numpy)\b", result.stderr)


def test_arrays_that_were_appended_to_one_file_all_run(succeeds, fails):
    def saved(*parts, save=np.save, name="log.npy"):
        with open(name, "wb") as file:
            for part in parts:
                file.write(part) if isinstance(part, bytes) else save(file, part)
        return f"{SUM} {name} --backend numpy -o out.npy"

    rows = np.arange(14, dtype=np.float32).reshape(7, 2)
    succeeds(saved(rows))
    expected = np.load("out.npy")
    succeeds(saved(rows[:2], rows[:0], np.asfortranarray(rows[2:5]), rows[5:].astype(">f4")))
    np.testing.assert_array_equal(np.load("out.npy"), expected)
    assert "array 2 has rows of float32 of shape (1,)" in fails(saved(rows, rows[:, :1]))
    assert "56 bytes follow" in fails(saved(rows, rows.tobytes()))
    assert "more than once" in fails(saved(rows, rows, save=np.savez, name="log.npz"))


def test_the_seed_decides_a_models_noise(succeeds, tmp_path):
    save_text(tmp_path / "m.onnx", "m (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
    np.save("x.npy", ROWS)
    default, zero, one = (
        succeeds(f"run m.onnx x.npy {flag}") for flag in ("", "--seed 0", "--seed 1")
    )
    assert default == zero != one


def test_replay_and_show_take_the_options_that_a_seeded_run_had(succeeds, tmp_path):
    save_text(tmp_path / "m.onnx", "m (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
    np.save("x.npy", ROWS)
    succeeds("run m.onnx x.npy --seed 1 --record run.mcap")
    for flag in "--seed 1", "":
        assert "the replay matches" in succeeds(f"replay run.mcap m.onnx {flag}")
    assert succeeds("show m.onnx --seed 1") == succeeds("show m.onnx")
