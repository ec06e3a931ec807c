"""Folders, lists, second runs and bad files among good ones."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from dataflow.cli.jobs import FileJob, JobRunner
from dataflow.cli.options import ModelOptions
from dataflow.cli.recipe import Recipe
from tests.onnx.models import save_accumulator

SUM = "run sum.onnx --state total_out:total --backend numpy --format npy"
TWICE = f"{SUM} --set gain=2"


@pytest.fixture(autouse=True)
def _model(dataflow):
    save_accumulator("sum.onnx")


def table(name, value):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(f"{value},0\n")


def results(folder="out"):
    paths = Path(folder).rglob("*.npy")
    return {path.relative_to(folder).as_posix(): np.load(path)[0, 0] for path in paths}


def rewritten(run):
    """The results that a run replaces or adds."""
    before = {path: path.stat().st_ino for path in Path("out").rglob("*.npy")}
    for number, path in enumerate(before):
        os.link(path, f"held{number}")  # so that no new file takes its number
    run()
    after = sorted(p.name for p in Path("out").rglob("*.npy") if before.get(p) != p.stat().st_ino)
    for number in range(len(before)):
        os.unlink(f"held{number}")
    return after


def test_a_folder_is_mirrored_and_a_list_adds_files(succeeds):
    for value, name in enumerate(["in/a.csv", "in/sub/a.CSV", "in/.b.csv", "in/c.md", "d e.txt"]):
        table(name, value)
    Path("list").write_text('# to do\r\n\r\n"d e.txt" \r\nin/a.csv\r\n', "utf-16")
    succeeds(f"{TWICE} in --list list -o out")
    assert results() == {"a.npy": 0, "sub/a.npy": 2, "d e.npy": 8}


def test_a_list_may_be_a_pipe(succeeds):
    table("a.csv", 1)
    reader, writer = os.pipe()
    os.write(writer, b"a.csv\n")
    os.close(writer)
    succeeds(f"{TWICE} --list /dev/fd/{reader} -o out")
    os.close(reader)
    assert results() == {"a.npy": 2}


def test_inputs_with_one_stem_never_share_a_result(succeeds):
    names = ["x/a.csv", "x/a.txt", "y/A.csv", "z/y/a.csv"]
    for value, name in enumerate(names):
        table(name, value)
    succeeds(f"{TWICE} -o out", *names)
    first = results()
    assert sorted(first.values()) == [0, 2, 4, 6]
    assert len({name.lower() for name in first}) == 4
    assert first["a.txt.npy"] == 2
    succeeds(f"{TWICE} -o out --force", names[2])
    assert results() == first


def test_nor_do_those_of_separate_runs(succeeds):
    for value, folder in enumerate("xyz"):
        table(f"{folder}/a.csv", value)
        succeeds(f"{TWICE} {folder} -o out")
    assert results() == {"a.npy": 0, "a.csv.npy": 2, "z/a.npy": 4}


def test_a_second_run_does_only_what_has_changed(dataflow, succeeds):
    for name in "abc":
        table(f"in/{name}.csv", 1)
    everything = ["a.npy", "b.npy", "c.npy"]

    def run(line=TWICE):
        return rewritten(lambda: succeeds(f"{line} in -o out"))

    assert run() == everything
    assert run() == run(f"{TWICE} --scheduler static") == []
    assert "skipped 3 of 3 files" in dataflow(f"{TWICE} in -o out").err
    table("in/a.csv", 10)
    Path("out/b.npy").write_bytes(b"cut")
    assert run() == ["a.npy", "b.npy"]
    with open("out/.dataflow-results.jsonl", "a") as ledger:
        ledger.write('{"result": "c.n')
    Path("out/c.npy").unlink()
    assert (run(), run()) == (["c.npy"], [])
    assert run(f"{TWICE} --force") == run(f"{SUM} --set gain=3") == run() == everything
    with open("sum.onnx", "ab") as model:
        model.write(b"\x32\x03new")  # the model's doc string
    assert run() == everything
    assert results() == {"a.npy": 20, "b.npy": 2, "c.npy": 2}


@pytest.mark.parametrize(
    "product",
    [
        "x * w",
        "flow.cond(x[0] > 0, lambda x: x * w, lambda x: x, x)",
        "Scale(float(w))(x)",
    ],
)
def test_weights_that_a_python_file_loads_count_as_the_model(succeeds, product):
    Path("g.py").write_text(
        "import numpy as np, dataflow as df\nfrom dataflow import flow\n"
        "@df.operator\nclass Scale:\n"
        "    def __init__(self, w): self.w = w\n    def __call__(self, x): return x * self.w\n"
        "graph, w = df.Graph(), np.load('w.npy')\n"
        f"x = graph.input('x', (2,))\ngraph.output('y', {product})"
    )
    table("a.csv", 1)
    for weight in (2, 3):
        np.save("w.npy", np.float32(weight))
        succeeds("run g.py:graph a.csv --format npy -o out")
        assert results() == {"a.npy": weight}
    assert rewritten(lambda: succeeds("run g.py:graph a.csv --format npy -o out")) == []


def test_results_inside_the_input_folder_are_not_inputs(succeeds):
    table("in/a.csv", 1)
    for _ in range(2):
        succeeds(f"{TWICE} in -o in/out")
    shutil.move("in", "moved")
    succeeds(f"{TWICE} moved -o moved/out")
    assert results("moved") == {"out/a.npy": 2}


def test_a_bad_file_is_reported_and_the_rest_go_on(dataflow):
    table("in/a.csv", 1)
    table("in/b.csv", "nan")
    table("in/d.csv", 4)
    Path("in/c.wav").write_text("not audio")
    result = dataflow(f"{TWICE} in gone.csv -o out")
    assert (result.status, results()) == (1, {"a.npy": 2, "d.npy": 8})
    expected = ["in/b.csv", "in/c.wav", "gone.csv", "3 of 5 files failed"]
    for part, line in zip(expected, result.problems, strict=True):
        assert part in line
    assert not list(Path("out").glob("*.part"))
    table("in/b.csv", 2)
    assert rewritten(lambda: dataflow(f"{TWICE} in -o out")) == ["b.npy"]


def test_a_job_travels_as_plain_data():
    table("a.csv", 1)
    table("b.csv", "nan")
    recipe = Recipe("sum.onnx", ModelOptions("auto", {"gain": "2"}, {}), format="npy")
    jobs = [FileJob({"x": f"{name}.csv"}, Path(f"out/{name}.npy")) for name in "ab"]
    recipe, jobs = pickle.loads(pickle.dumps((recipe, jobs)))
    good, bad = pickle.loads(pickle.dumps(list(map(JobRunner(recipe).run, jobs))))
    assert (good.error, results()) == (None, {"a.npy": 2})
    assert "line 1, column 1" in bad.error
