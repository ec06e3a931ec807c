"""Recordings, snapshots and traces as users' files: old, torn, damaged or unwritable."""

import collections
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
from mcap.writer import CompressionType, Writer

import dataflow as df
from dataflow.recording import container
from tests.recording import shop
from tests.recording.graphs import timing_graph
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


def rewritten(source, target, *, is_numbered=True, **options):
    """As another MCAP tool would leave it, with a channel of that tool's own."""
    with source.open("rb") as old, target.open("wb") as new:
        writer, channels = Writer(new, **options), {}
        writer.start(library="a tool")
        writer.add_message(writer.register_channel("/notes", "json", 0), 0, b"{}", 0)
        for _, channel, message in make_reader(old).iter_messages():
            if channel.id not in channels:
                channels[channel.id] = writer.register_channel(
                    channel.topic, channel.message_encoding, 0, channel.metadata
                )
            time, sequence = message.log_time, message.sequence * is_numbered
            writer.add_message(channels[channel.id], time, message.data, time, sequence)
        writer.finish()
    return target


@pytest.mark.parametrize(
    "options",
    [
        {"compression": CompressionType.ZSTD},
        {"compression": CompressionType.LZ4, "chunk_size": 100},
        {"use_chunking": False, "is_numbered": False},
    ],
)
def test_a_recording_that_another_tool_has_rewritten_replays(options, timing, tmp_path):
    report = df.replay(rewritten(RECORDING, tmp_path / "new", **options), timing)
    assert str(report) == str(df.replay(RECORDING, timing))


@pytest.mark.parametrize("size", [None, 10, 40 << 20], ids=["empty", "small", "a bomb"])
def test_another_programs_file_is_named_as_such(size, timing, tmp_path):
    with (tmp_path / "robot").open("wb") as file:
        writer = Writer(file)
        writer.start(library="a robot")
        if size:
            writer.add_message(writer.register_channel("/imu", "cdr", 0), 0, bytes(size), 0)
        writer.finish()
    message = "hold at most" if (size or 0) > 10 else "another program's, written by 'a robot'"
    with pytest.raises(df.InputError, match=message):
        df.replay(tmp_path / "robot", timing)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_writes_nothing_to_its_parents_files(tmp_path):
    program, file, trace = df.compile(graph_of(accumulate), "numpy"), tmp_path / "a", tmp_path / "b"
    with program.open_static_stream(record=file, trace=trace) as stream:
        stream.step({"x": 1.0})
        if not (child := os.fork()):
            try:
                with stream:
                    stream.step({"x": 5.0})
                program.run_static({"x": [7.0]}, record=tmp_path / "own")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        stream.step({"x": 2.0})
    assert listed(df.replay(file, program).outputs) == {"y": [1, 3]}
    assert listed(df.replay(tmp_path / "own", program).outputs) == {"y": [7]}
    assert json.loads(trace.read_text())


@pytest.fixture(scope="module", params=["version 1", "version 2"])
def sample(request, timing, tmp_path_factory):
    """A recording and its program."""
    if request.param == "version 1":
        return RECORDING, timing
    file = tmp_path_factory.mktemp("sample") / "shop.mcap"
    shop.live(program := shop.build(), 0, record=file)
    return file, program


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


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_damaged_recording_is_refused_or_replays_truly(is_compressed, timing, tmp_path):
    source = rewritten(RECORDING, tmp_path / "small") if is_compressed else RECORDING
    data, file, refused = source.read_bytes(), tmp_path / "damaged.mcap", 0
    tracemalloc.start()
    try:
        for seed in range(40):
            rng = random.Random(seed)
            head = rng.choice([150, len(data)])  # the framing, or anywhere
            file.write_bytes(mutated(data[:head], rng) + data[head:])
            try:
                report = df.replay(file, timing)
                assert report.matches or (report.cut_short and not report.compared), seed
            except df.InputError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert refused > 25


def test_nonsense_under_a_good_checksum_is_an_error_or_a_divergence(sample, tmp_path, monkeypatch):
    messages, refused = list(container.messages(sample[0])), 0
    payloads = [message.data for message in messages]
    monkeypatch.setattr(container, "VERSION", messages[0].version)
    for seed in range(60):
        rng = random.Random(seed)
        victim, writer = rng.randrange(len(payloads)), container.create(tmp_path / str(seed))
        for number, payload in enumerate(payloads):
            writer.write(mutated(payload, rng) if number == victim else payload)
        writer.close()
        try:
            df.replay(tmp_path / str(seed), sample[1])
        except df.DataflowError:
            refused += 1
    assert refused > 20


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
    with pytest.raises(df.InputError, match="format version 3.*reads up to 2; upgrade"):
        windows.open_static_stream(restore=data[:8] + b"\3" + data[9:])
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 3)
        windows.run_static({"x": []}, record=tmp_path / "new")
    with pytest.raises(df.InputError, match="format version 3.*reads up to 2; upgrade"):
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
        assert (report.cut_short, "cut short" in str(report)) == (True, True)
        assert report.matches == bool(report.compared)
        file.write_bytes(data[:length] + bytes(len(data) - length))  # as a power cut leaves it
        assert str(df.replay(file, program)) == str(report)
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
