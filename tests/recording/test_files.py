"""Recordings, snapshots and traces as users' files: old, torn, damaged or unwritable."""

import collections
import enum
import json
import os
import random
import signal
import struct
import subprocess
import sys
import time
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from mcap.reader import make_reader

import dataflow as df
from dataflow.recording import container
from dataflow.streams import codec
from tests.recording.graphs import Note, timing_graph
from tests.recording.test_snapshots import windows_graph
from tests.running import graph_of, listed
from tests.shared import ROOT
from tests.test_memorize_in_meta_operator import accumulate

DATA = Path(__file__).with_name("data")
RECORDING, SNAPSHOT = DATA / "version1.mcap", DATA / "version1.snapshot"


@pytest.fixture(scope="module")
def timing():
    return df.compile(timing_graph())


@pytest.fixture(scope="module")
def windows():
    return df.compile(windows_graph(), "numpy")


def test_a_recording_of_version_1_replays(timing):
    report = df.replay(RECORDING, timing)
    assert (report.matches, report.cut_short) == (True, False)
    assert report.compared > 50


def test_a_snapshot_of_version_1_restores(windows):
    outputs = windows.run_static({"x": [[1.0]]}, restore=SNAPSHOT.read_bytes())
    assert listed(outputs) == {"total": [[6, 6]], "seen": [3]}


def test_mcaps_own_reader_opens_a_recording():
    with RECORDING.open("rb") as file:
        topics = [channel.topic for _, channel, _ in make_reader(file, True).iter_messages()]
    assert topics[:2] == ["/header", "/events"]


def mutated(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            data[at] ^= 1 << rng.randrange(8)
        case 1:
            del data[at : at + rng.randint(1, 40)]
        case 2:
            data[at : at + 8] = struct.pack("<Q", rng.choice([2**31, 2**33, 2**63, 2**64 - 1]))
        case 3:
            data[at] = rng.choice(b'0123456789"[]{},-')
    return bytes(data)


def test_a_damaged_recording_is_refused_or_replays_truly(timing, tmp_path):
    data, file, refused = RECORDING.read_bytes(), tmp_path / "damaged.mcap", 0
    tracemalloc.start()
    try:
        for seed in range(150):
            rng = random.Random(seed)
            head = rng.choice([150, len(data)])  # the framing, or anywhere
            file.write_bytes(mutated(data[:head], rng) + data[head:])
            try:
                assert df.replay(file, timing).matches, seed
            except df.InputError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert refused > 120


def test_nonsense_under_a_good_checksum_is_an_error_or_a_divergence(timing, tmp_path):
    payloads, refused = [message.data for message in container.messages(RECORDING)], 0
    for seed in range(150):
        rng = random.Random(seed)
        victim, writer = rng.randrange(len(payloads)), container.create(tmp_path / str(seed))
        for number, payload in enumerate(payloads):
            writer.write(mutated(payload, rng) if number == victim else payload)
        writer.close()
        try:
            df.replay(tmp_path / str(seed), timing)
        except df.DataflowError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("with_checksum", [False, True])
def test_a_damaged_snapshot_is_refused(with_checksum, windows):
    data, refused = SNAPSHOT.read_bytes(), 0
    for seed in range(400):
        damaged = mutated(data, random.Random(seed))
        if with_checksum:
            damaged = damaged[:12] + struct.pack("<I", zlib.crc32(damaged[16:])) + damaged[16:]
        try:
            with windows.open_static_stream(restore=damaged):
                assert with_checksum or damaged == data
        except df.InputError:
            refused += 1
    assert refused > 300


def test_a_newer_version_is_named(timing, windows, tmp_path, monkeypatch):
    data = SNAPSHOT.read_bytes()
    with pytest.raises(df.InputError, match="format version 2.*reads up to 1; upgrade"):
        windows.open_static_stream(restore=data[:8] + b"\2" + data[9:])
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 2)
        windows.run_static({"x": []}, record=tmp_path / "new")
    with pytest.raises(df.InputError, match="format version 2.*reads up to 1; upgrade"):
        df.replay(tmp_path / "new", timing)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "an empty file"),
        (b"RIFF" * 9, "other data"),
        (40, "ends before"),
    ],
)
def test_a_file_that_is_no_recording(content, message, timing, tmp_path):
    if content is not None:
        (tmp_path / "x").write_bytes(RECORDING.read_bytes()[:40] if content == 40 else content)
    with pytest.raises(df.InputError, match=message):
        df.replay(tmp_path / "x", timing)


def test_a_recording_never_overwrites(windows, tmp_path):
    (tmp_path / "x").write_text("kept")
    with pytest.raises(df.InputError, match="it exists.*choose another name"):
        windows.run_static({"x": []}, record=tmp_path / "x")
    assert (tmp_path / "x").read_text() == "kept"


def test_a_torn_file_replays_up_to_its_last_whole_record(tmp_path):
    program, file = df.compile(graph_of(accumulate, (256,))), tmp_path / "whole"
    with program.open_static_stream(record=file) as stream:
        for _ in range(1000):
            stream.step({"x": np.ones(256)})
    data, counts = file.read_bytes(), []
    for length in range(2000, len(data) - 400, 200_001):
        file.write_bytes(data[:length])
        report = df.replay(file, program)
        assert (report.matches, report.cut_short, "cut short" in str(report)) == (True,) * 3
        counts.append(report.compared)
    assert counts == sorted(counts)
    assert counts[-1] > 500


IDLE = """
import sys, dataflow as df
from tests.recording.test_files import accumulate, graph_of
with df.compile(graph_of(accumulate), "numpy").open_static_stream(record=sys.argv[1]) as stream:
    for _ in range(7):
        stream.step({"x": 1.0})
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGKILL")
def test_a_process_that_is_killed_while_idle_has_written_everything(tmp_path):
    program, file = df.compile(graph_of(accumulate), "numpy"), tmp_path / "killed"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", IDLE, file], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        for _ in range(600):  # only another process's real clock can flush it
            if df.replay(file, program).compared == 7:
                break
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    report = df.replay(file, program)
    assert (report.matches, report.cut_short, report.compared) == (True, True, 7)


FULL = """
import resource, signal, sys, warnings, dataflow as df
from tests.recording.test_files import accumulate, graph_of
program = df.compile(graph_of(accumulate), "numpy")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
with warnings.catch_warnings(record=True) as caught:
    with program.open_static_stream(record=sys.argv[1]) as stream:
        print([stream.step({"x": 1.0}) for _ in range(9000)][-1]["y"][0])
print(*(f"{each.category.__name__}: {each.message}" for each in caught))
"""


@pytest.mark.skipif(os.name != "posix", reason="it limits the size of files")
def test_a_full_disk_ends_the_recording_and_not_the_stream(tmp_path):
    command = [sys.executable, "-c", FULL, tmp_path / "full"]
    last, warned = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert last == "9000.0"
    assert warned.count("RecordingWarning") == warned.count("the stream goes on") == 1
    report = df.replay(tmp_path / "full", df.compile(graph_of(accumulate), "numpy"))
    assert (report.matches, report.cut_short, report.compared > 0) == (True, True, True)


class Mood(enum.Enum):
    GLAD = 1


Pair = collections.namedtuple("Pair", "left right")
VALUES = [
    [None, True, 2**80, -0.0, float("inf"), "ünï\ud800", b"\0", bytearray(b"a"), 1 + 2j],
    {"a": (1, [2]), 3: {4}, (5,): frozenset([Mood.GLAD])},
    collections.deque([Pair(1, Note(0.5, frozenset()))], maxlen=3),
    [np.float32(1.5), np.zeros((0, 2), ">i2"), np.array("text")],
    [np.ones((), bool), np.zeros((), bool)],
    [np.arange(6.0).reshape(2, 3).T] * 2,
]


@pytest.mark.parametrize("value", VALUES)
def test_values_come_back_with_their_types(value):
    restored = codec.decode(codec.encode(value))
    assert repr(restored) == repr(value)
    assert codec.digest(restored) == codec.digest(value) != codec.NO_DIGEST


def test_reading_imports_nothing_and_constructs_nothing():
    data = codec.encode(Note(1.0, frozenset())).replace(
        b"tests.recording.graphs", b"antigravity.so.special"
    )
    restored = codec.decode(data)
    assert (type(restored), restored.level) == (codec.Record, 1.0)
    assert "antigravity" not in sys.modules


def test_a_trace_has_a_track_for_each_actor_and_queue_depths(timing, tmp_path, on):
    @df.operator
    async def wait(x):
        return x

    program = df.compile(graph_of(lambda x: wait(accumulate(x), name='a "quoted" name')))
    on(lambda: on.run(program, {"x": [1.0] * 5}, trace=tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert sorted(tracks.values()) == ['a "quoted" name', "accumulate/memorize"]
    firings = collections.Counter()
    for event in events:
        firings[tracks.get(event.get("tid"))] += {
            "X": event.get("args", {}).get("firings"),
            "e": 1,
        }.get(event["ph"], 0)
    assert [firings[name] for name in tracks.values()] == [5, 5]
    depths = [
        e["args"]["tokens"] for e in events if e["ph"] == "C" and e["name"].startswith("input:x")
    ]
    assert depths == [5, 0]
