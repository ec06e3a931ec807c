"""CSV and JSON Lines, as people and their tools save them."""

import csv
import dataclasses
import datetime
import json
import re
from pathlib import Path

import numpy as np
import pytest

from dataflow.files import numbers as number_reader
from dataflow.files import spool, table
from dataflow.files.results import plain
from dataflow.server.json_encoding import to_json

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

@df.operator
def repeated(x):
    yield from [x] * int(x)

def joined():
    graph = df.Graph()
    graph.output("y", graph.input("a", (2,)) * graph.input("b", ()))
    return graph

def by_device(build=lambda x, key: flow.keyed(running, x, key=key)):
    graph = df.Graph()
    results = build(graph.input("x", ()), graph.input("device", dtype=object))
    graph.output("key", results[0])
    graph.output("y", results[1])
    return graph

windows = lambda: by_device(lambda x, key: flow.time_window(x, time=x, key=key, size=9, reduce=max))
single = lambda: one(lambda x: x, ())
pair = lambda: one(lambda x: x, (2,))
whole = lambda: one(lambda x: x, (2,), "int32")
sums = lambda: one(running, ())
frames = lambda: one(lambda x: x.sum(), (2,))
halved = lambda: one(lambda x: flow.stack(x, 2), ())
filtered = lambda: one(lambda x: flow.keep(x, x > 0), ())
uneven = lambda: one(repeated, ())
smoothed = lambda: one(lambda x: signal.fir(x, [0.5, 0.5], block=3), (None,))
failing = lambda: one(df.operator(lambda x: 1 // int(x - 2)), ())
events = lambda: one(df.operator(lambda x: {"at": x, "kind": "=start"}), ())
"""
ROWS = [[0.5, -1250.25], [2, 3], [1e-3, 4.75]]
PLAIN = "0.5,-1250.25\n2,3\n1e-3,4.75\n"
NAMED = "a,b\n" + PLAIN
EUROPEAN = NAMED.replace(",", ";").replace(".", ",")
TOTALLED = "n,a\nx,1\ny,2\nTotal,3\n"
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


def test_a_skipped_title_and_skipped_totals_are_told_of(dataflow):
    saved("My log\nn,a\nx,1\nSubtotal,1\ny,2\nTotal:,3\nMEAN,1.5\n")
    title, totals = dataflow("run g.py:single t.csv --columns a --totals skip").err.splitlines()
    assert "line 2 is the header" in title
    assert "skipped 3 row(s) of totals, the first at line 4" in totals


def test_totals_are_refused_until_an_option_says_what_they_are(numbers, fails):
    line = f"single {saved(TOTALLED)} --columns a"
    assert re.search("line 4: a row named 'Total'.*--totals skip", fails(f"run g.py:{line}"))
    assert numbers(f"{line} --totals skip").tolist() == [1, 2]
    assert numbers(f"{line} --totals data").tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "heading", ["Time,Speed\ns,m/s", "Time stamp,Speed\n[s],[m/s]", "t,Speed\n,1/s"]
)
def test_a_row_of_units_is_skipped_and_the_names_stay(numbers, heading):
    saved(f"{heading}\n0,5\n1,6\n9,9\n9,9\n")
    assert numbers("single t.csv --columns speed --skip 2,5-6").tolist() == [5, 6]


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.csv", "a;b;c\n1;2;3\n5;6\n7;8;9\n"), ("t.jsonl", "[1,2,3]\n[5,6]\n[7,8,9]\n")],
)
def test_no_number_of_a_short_row_is_placed(dataflow, name, content):
    result = dataflow(f"run g.py:pair {saved(content, name)} --columns 1-2 --missing hold -o y.npy")
    assert "filled 2 missing cells" in result.err
    assert np.load("y.npy").tolist() == [[1, 2], [1, 2], [7, 8]]


def test_a_header_that_starts_like_a_zip_file(numbers):
    assert numbers(f"pair {saved('PKT_LEN,RTT' + NAMED[3:])}").shape == (3, 2)


def test_a_kept_name_that_is_not_utf8_is_escaped(succeeds):
    saved(b"T\xb0,a\n21,1\n")
    succeeds("run g.py:single t.csv --keep 1 -o out.npz")
    with np.load("out.npz") as archive:
        assert archive["T%5Cudcb0"].tolist() == ["21"]


def test_the_work_of_finding_a_layout_does_not_grow_with_the_width(fails, monkeypatch):
    calls = []
    monkeypatch.setattr(number_reader, "read_number", lambda cell, mark: calls.append(cell) or 1.0)
    assert "(50000,)" in fails(f"run g.py:pair {saved('1,' * 49_999 + '1')}")
    assert len(calls) < 5000


def test_a_result_keeps_the_mode_of_the_file_that_it_replaces(succeeds):
    Path("out.csv").touch(0o600)
    succeeds(f"run g.py:pair {saved(NAMED)} -o out.csv")
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600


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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("halved t.csv --columns x", "2 results for 4 steps"),
        ("filtered t.csv --columns x", "3 results for 4 steps"),
        ("uneven t.csv --group-by g", "1 results for 2 steps of g 'p'"),  # though 4 for 4 in all
    ],
)
def test_kept_text_that_cannot_line_up_is_refused(fails, line, message):
    saved("t,g,x\na,p,0\nb,p,1\nc,q,1\nd,q,2\n")
    assert message in fails(f"run g.py:{line} --keep t -o out.csv")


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


def test_files_and_the_server_differ_only_in_nan_and_bytes():
    record = dataclasses.make_dataclass("Record", ["when", "parts"])
    token = {(1, 2): record(datetime.date(2024, 2, 3), [np.float32([0.5, np.nan]), {1j}, b"\xff"])}

    def expected(nan, data):
        return {"(1, 2)": {"when": "2024-02-03", "parts": [[0.5, nan], [[0, 1]], data]}}

    assert plain(token) == expected(None, "ff")
    assert json.loads(to_json(token)) == expected("NaN", "/w==")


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
        ("a,b\n-,-\n1,2\n", "--missing zero", "line 2, column 1.*--skip 2"),
        ("a,b\ns,m\n1,2\n", "--missing zero", "line 2, column 1.*--skip 2"),
        ("a,b\n1,2\na,b\n3,4\n", "--missing hold", "line 3, column 1.*--skip 3"),
        ("a,n,b\n1,x,2\n3,4\n", "--missing hold --keep n", "line 3.*a row of 2.*--skip 3"),
        (NAMED, "--skip 0", "numbers from 1"),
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


BY_DEVICE = "--columns device=device --columns x=value"


@pytest.mark.parametrize("scheduler", ["actors", "static"])
def test_a_key_is_the_text_of_its_column(succeeds, scheduler):
    saved(LOG + "09:05,007,5\n09:06,7,6\n")
    succeeds(f"run g.py:by_device t.csv {BY_DEVICE} --scheduler {scheduler} -o y.csv --plot y.svg")
    keys, totals = zip(*cells(Path("y.csv").read_text())[1:], strict=True)
    assert keys == ("x", "'=y", "x", "'=y", "x", "007", "7")
    assert list(map(float, totals)) == [1, 10, 3, 30, 6, 5, 6]


def test_windows_take_their_keys_from_json_lines(succeeds):
    rows = [json.dumps({"device": key, "value": n}) for n, key in enumerate("aba")]
    name = saved("\n".join(rows), "t.jsonl")
    out = succeeds(f"run g.py:windows {name} {BY_DEVICE} --only key --format jsonl")
    assert [json.loads(line)["key"] for line in out.splitlines()] == [
        ["a", 0, 9, 2],
        ["b", 0, 9, 1],
    ]


def test_a_gap_is_held_from_its_own_key(dataflow):
    saved("device,value\na,1\nb,10\na,\n")
    out = dataflow(f"run g.py:by_device t.csv {BY_DEVICE} --missing hold --format csv").out
    assert cells(out)[-1] == ["a", "2.0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (BY_DEVICE, "line 3, column 1 ('device'): expected a key"),
        ("--columns device=1-2 --columns x=value", "takes one column as a key, got 2"),
        ("", "--columns NAME=COLUMNS"),
    ],
)
def test_a_key_that_is_missing_or_unclear_is_refused(fails, options, message):
    assert message in fails(
        "run g.py:by_device", saved("device,value\na,1\n,2\n"), *options.split()
    )
