"""CSV and JSON Lines, as people and their tools save them."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

from dataflow.files import spool, table

GRAPHS = """
import numpy as np
import dataflow as df
from dataflow import flow, signal

def one(build, shape, dtype="float32"):
    graph = df.Graph()
    graph.output("y", build(graph.input("x", shape, dtype)))
    return graph

def running(x):
    total = flow.memorize(np.zeros(x.shape, x.dtype))
    return total.feed(total.previous + x)

def joined():
    graph = df.Graph()
    graph.output("y", graph.input("a", (2,)) * graph.input("b", ()))
    return graph

single = lambda: one(lambda x: x, ())
pair = lambda: one(lambda x: x, (2,))
whole = lambda: one(lambda x: x, (2,), "int32")
sums = lambda: one(running, ())
frames = lambda: one(lambda x: x.sum(), (2,))
halved = lambda: one(lambda x: flow.stack(x, 2), ())
smoothed = lambda: one(lambda x: signal.fir(x, [0.5, 0.5], block=3), (None,))
failing = lambda: one(df.operator(lambda x: 1 // int(x - 2)), ())
events = lambda: one(df.operator(lambda x: {"at": x, "kind": "=start"}), ())
"""
ROWS = [[0.5, -1250.25], [2, 3], [1e-3, 4.75]]
PLAIN = "0.5,-1250.25\n2,3\n1e-3,4.75\n"
NAMED = "a,b\n" + PLAIN
EUROPEAN = NAMED.replace(",", ";").replace(".", ",")
LOG = "Time,Device,Value\n09:00,x,1\n09:01,=y,10\n09:02,x,2\n09:03,=y,20\n09:04,x,3\n"


@pytest.fixture(autouse=True)
def _graphs(dataflow):
    Path("g.py").write_text(GRAPHS)


def saved(content, name="t.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def cells(text):
    return list(csv.reader(text.splitlines()))


@pytest.fixture
def numbers(succeeds):
    def run(line):
        succeeds(f"run g.py:{line} --backend numpy -o out.npy")
        return np.load("out.npy")

    return run


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        NAMED,
        PLAIN.encode("utf-8-sig"),
        NAMED.encode("utf-16"),
        NAMED.encode("utf-16-be"),
        ("°C,µV\n" + PLAIN).encode("cp1252"),
        NAMED.replace("\n", "\r\n"),
        NAMED.replace("\n", "\r"),
        NAMED.replace(",", "\t"),
        NAMED.replace(",", "|"),
        NAMED.replace(",", "   "),
        NAMED.replace(",", " , "),
        NAMED.replace("\n", ",\n"),
        NAMED.replace("\n", "\n\n,\n"),
        NAMED.replace("-", "\u2212"),
        NAMED.replace("-1250.25", '"-1,250.25" '),
        EUROPEAN,
        EUROPEAN.removeprefix("a;b\n"),
        EUROPEAN.replace(";", "\t"),
        EUROPEAN.replace("1250", "1.250"),
        "sep=;\n" + EUROPEAN,
        'a,b\n"0,5","-1250,25"\n2,3\n"0,001","4,75"\n',
        "Export of 2024\n\n" + NAMED,
        "Export of 2024\n" + PLAIN,
        "Export,\n,\n" + NAMED,
        "Recording 7, left arm\n" + NAMED,
        EUROPEAN.replace(";", "\t; "),
        "Rate:,50\n" + NAMED,
        "Messung 7, links\n" + EUROPEAN,
        "# made by hand, today\n# a,b\n" + PLAIN + "# the end\n",
        "# a b\n" + PLAIN.replace(",", " "),
    ],
)
def test_every_dialect_gives_the_same_numbers(numbers, content):
    for name in ("t.csv", "t.txt"):
        np.testing.assert_array_equal(numbers(f"pair {saved(content, name)}"), np.float32(ROWS))


@pytest.mark.parametrize(
    ("content", "option"),
    [
        ("0.5\n2\n", ""),
        ("My log\nx\n0.5\n\n2\n", ""),
        ("x\n0,5\n2\n", ""),
        ("0,5\n2\n", "--decimal ,"),
    ],
)
def test_one_column(numbers, content, option):
    assert numbers(f"single {saved(content)} {option}").tolist() == [0.5, 2]


def test_a_skipped_title_and_a_summary_are_told_of(dataflow):
    saved("My log\nn,a\nx,1\ny,2\nTotal,3\n")
    note, warning = dataflow("run g.py:single t.csv --columns a").err.splitlines()
    assert "line 2 is the header" in note
    assert "line 5: it looks like a summary" in warning


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("3,2", [3, 2]),
        ("2-3", [2, 3]),
        ("4-", [4, 5]),
        ("3-2", [3, 2]),
        ("'X-AXIS, my_name'", [3, 2]),
        ("'my name:x-axis'", [2, 3]),
        ("v", [4, 5]),
        ("v*", [4, 5]),
    ],
)
def test_columns(numbers, spec, expected):
    saved("when,My Name,x-axis,v[0],v[1]\nnoon,2,3,4,5\n")
    assert numbers(f"pair t.csv --columns {spec}").tolist() == [expected]


def test_one_table_feeds_several_inputs(numbers):
    saved("k,p,q\n10,1,2\n")
    assert numbers("joined t.csv --columns a=q,p --columns b=K").tolist() == [[20, 10]]
    np.save("t.npy", [[10.0, 1, 2]])
    assert numbers("joined t.npy --columns a=3,2 --columns b=1").tolist() == [[20, 10]]


def test_columns_that_are_named_by_numbers(numbers):
    saved("t,100,200\n0,1.5,2\n")
    assert numbers("pair t.csv --columns 2-3 --header 1").tolist() == [[1.5, 2]]


def test_an_arrays_gaps_are_not_left_unfilled_in_silence(dataflow):
    np.save("t.npy", [[1, np.nan]])
    assert "--missing is for tables" in dataflow("run g.py:pair t.npy --missing zero").err


def test_what_pandas_writes(numbers):
    saved(",0,1\n0,0.5,2.0\n")
    assert numbers("pair t.csv --columns 2-3").tolist() == [[0.5, 2]]
    saved("0,1\n0.5,2.0\n")
    assert numbers("pair t.csv --header 1").tolist() == [[0.5, 2]]
    assert numbers("pair t.csv --header none").tolist() == [[0, 1], [0.5, 2]]


@pytest.mark.parametrize("scheduler", ["actors", "static"])
def test_groups_keep_their_own_state_and_the_tables_order(succeeds, monkeypatch, scheduler):
    monkeypatch.setattr(spool, "_HELD_BYTES", 400)
    monkeypatch.setattr(table, "_BLOCK_CELLS", 6)
    line = f"run g.py:sums {saved(LOG)} --group-by device --keep time --scheduler {scheduler}"
    assert cells(succeeds(f"{line} --format csv")) == [
        ["Device", "Time", "y"],
        ["x", "09:00", "1.0"],
        ["'=y", "09:01", "10.0"],
        ["x", "09:02", "3.0"],
        ["'=y", "09:03", "30.0"],
        ["x", "09:04", "6.0"],
    ]
    second = json.loads(succeeds(f"{line} --format jsonl").splitlines()[1])
    assert second == {"Device": "=y", "Time": "09:01", "y": 10}
    assert succeeds(line).splitlines()[2] == "Device: x  Time: 09:02  y: 3.0"
    succeeds(f"{line} -o out.npz")
    with np.load("out.npz") as archive:
        assert archive["x/y"].tolist() == [1, 3, 6]
        assert archive["=y/Time"].tolist() == ["09:01", "09:03"]


@pytest.mark.parametrize("scheduler", ["actors", "static"])
def test_a_node_that_fails_in_one_group_fails_the_file(fails, scheduler):
    line = f"run g.py:failing {saved(LOG)} --group-by device --columns value -o out.csv"
    assert re.search("'t.csv'.*by zero", fails(f"{line} --scheduler {scheduler}"))


def test_a_frame_keeps_its_last_row_and_a_chunk_is_a_row_for_each_sample(succeeds):
    options = f"{saved(LOG)} --columns value --keep time --format csv"
    framed = cells(succeeds(f"run g.py:frames {options} --frame 2"))
    assert framed[1:] == [["09:01", "11.0"], ["09:03", "22.0"], ["09:04", "3.0"]]
    assert cells(succeeds(f"run g.py:smoothed {options}"))[4:] == [
        ["09:03", "11.0"],
        ["09:04", "11.5"],
    ]


def test_kept_text_that_cannot_line_up_is_warned_of(dataflow):
    saved("t,x\na,1\nb,2\n")
    result = dataflow("run g.py:halved t.csv --keep t")
    assert "1 results for 2 steps" in result.err


def test_kept_text_is_copied_exactly(succeeds):
    saved('id;x\n007;1\n1700000000123456789;2\n-3;3\n"a;=b ""c""";4\n@x;5\n')
    out = succeeds("run g.py:single t.csv --keep id --format csv")
    assert [row[0] for row in cells(out)[1:]] == [
        "007",
        "1700000000123456789",
        "-3",
        'a;=b "c"',
        "'@x",
    ]
    assert '"a;=b' in out


@pytest.mark.parametrize(
    ("how", "expected"), [("hold", [0, 7, 1, 7, 1]), ("zero", [0, 7, 1, 0, 0])]
)
def test_gaps_are_filled_within_their_group_and_counted(dataflow, how, expected):
    saved("g,v\na,\nb,7\na,1\nb,nan\na\n")
    result = dataflow(f"run g.py:single t.csv --group-by g --missing {how} --format csv")
    assert [float(row[1]) for row in cells(result.out)[1:]] == expected
    assert re.match(r"warning: .*filled 3 missing cells.*line 2, column 2 \('v'\)", result.err)


@pytest.mark.parametrize(
    ("content", "option"),
    [
        ("[0.5, -1250.25]\n\n[2, 3]\r\n[1e-3, 4.75]", ""),
        ('{"a": 0.5, "b": -1250.25}\n{"b": 3, "a": 2}\n{"a": "1e-3", "b": 4.75}', ""),
        (
            "".join(json.dumps({"t": "x", "imu": {"v": row}}) + "\n" for row in ROWS),
            "--columns IMU",
        ),
    ],
)
def test_json_lines(numbers, content, option):
    name = saved(content.encode("utf-8-sig"), "t.jsonl")
    np.testing.assert_array_equal(numbers(f"pair {name} {option}"), np.float32(ROWS))


@pytest.mark.parametrize(
    ("spec", "is_noted"), [("imu", True), ("imu.x,imu.y", False), ("v", False)]
)
def test_an_order_that_only_the_first_line_gives_is_told_of(dataflow, spec, is_noted):
    saved('{"imu": {"y": 1, "x": 2}, "v": [3, 4]}', "t.jsonl")
    result = dataflow(f"run g.py:pair t.jsonl --columns {spec}")
    assert (result.status, "takes 'imu.y', 'imu.x', in the order" in result.err) == (0, is_noted)


def test_results_read_back_with_the_same_bits(succeeds, numbers):
    np.save("x.npy", rows := np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32))
    for name in ("y.csv", "y.jsonl", "y.npz"):
        succeeds(f"run g.py:pair x.npy -o {name}")
        np.testing.assert_array_equal(numbers(f"pair {name} --columns y"), rows, strict=True)


def test_objects_are_written_as_json(succeeds):
    out = succeeds(f"run g.py:events {saved('1.5')} --format jsonl")
    assert json.loads(out) == {"y": {"at": 1.5, "kind": "=start"}}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        *((f"a,b\n1,2\n3,{bad}\n5,6\n", "", rf"line 3, column 2 \('b'\).*{bad or 'empty'}")
          for bad in ("", "nan", "-inf", "oops", "1_0", "1e40")),
        ("1,\n3,4\n5,6\n", "", "line 1, column 2"),
        ("oops,2\n3,4\n5,6\n", "", "line 1, column 1"),
        ("nan,nan\n3,4\n5,6\n", "", "line 1, column 1"),
        ("1\n3,4\n5,6\n", "", "line 1, column 2.*a row of 1"),
        ("a,b\nx,y\n3,4\n", "", "line 2, column 1"),
        ("a,b\n\n1,2\n3\n5,6\n", "", "line 4, column 2.*a row of 1"),
        ("a,b\n1,2\n3,4,5\n5,6\n", "--missing zero", "line 3, column 3"),
        ('a,b,c\n1,2,"x\n3,4,y\n', "--columns a,b", "line 2: it is not valid CSV"),
        ("1,234\t5\n2,500\t6\n", "", "line 1, column 1.*--decimal"),
        ("1,5;2,5\n3.5;4,5\n", "--missing zero", "line 2, column 1.*one mark throughout"),
        ("0,1\n0.5,2.0\n", "", "--header 1"),
        ("t,100,200\n0,1.5,2\n1,3,4\n", "--columns 2-3", "line 1, column 1.*`--header 1`"),
        ("a,b\n", "", "found none"),
        ("a,b,c\n1,2,3\n", "", r"\(3,\); pick the columns with --columns, from 'a'"),
        (NAMED, "--columns a,bb", "did you mean 'b'"),
        (NAMED, "--columns 0-1", "count from 1"),
        (PLAIN, "--columns a,b", "no names"),
        ("a,A,b\n1,2,3\n", "--columns 'a ,B' --keep z", "no column 'z'"),
        ("a,a\n1,2\n", "--columns a", "both named"),
        ("y,a,b\n1,2,3\n", "--keep y", "two columns named 'y'"),
        ("g,a,b\nx,1,2\n,3,4\n", "--group-by g", "line 3, column 1.*name of a group"),
        ("n,a,b\nZoë,1,2\n".encode("cp1252"), "--keep n", "line 2, column 1.*UTF-8"),
        (NAMED, "--keep a -o out.npy", "no place for --keep"),
    ],
)  # fmt: skip
def test_bad_csv(fails, content, options, message):
    assert re.search(message, fails(f"run g.py:pair {saved(content)} {options}"))


@pytest.mark.parametrize(
    ("graph", "name", "content", "message"),
    [
        ("single", "t.csv", "0,5\n1,5\n", "`--decimal ,` or `--delimiter ,`"),
        ("single", "t.csv", 'x\n1\n""\n2\n', "line 3, column 1"),
        ("single", "t.csv", "x\noops\n1\n", "line 2, column 1.*--header 2"),
        ("single", "t.csv", "my x\nabout 1\n1\n", "line 2, column 1"),
        ("whole", "t.csv", "1,2\n3,4.5\n", "line 2, column 2.*int32 holds exactly"),
        ("pair", "t.jsonl", "[1, 2]\n[3, 4\n", "line 2, column 6.*not valid JSON"),
        ("pair", "t.jsonl", "[1, 2]\n[3, null]\n", "line 2, column 2"),
        ("pair", "t.jsonl", "[1, 2]\n[3, NaN]\n", "line 2, column 2"),
        ("pair", "t.jsonl", "[1, 2]\n" * 100 + "[1, 2, 3]\n", "line 101.*same fields"),
        ("pair", "t.jsonl", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_other_bad_tables(fails, graph, name, content, message):
    assert re.search(message, fails(f"run g.py:{graph} {saved(content, name)}"))
