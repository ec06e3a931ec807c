"""Audio in and out of `dataflow run`: formats, damage, rates, channels, pipes and plots."""

import io
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile

import dataflow as df
from dataflow import signal
from dataflow.files import spool, write_audio
from tests.shared import SHARED, needs_shared
from tests.signal.streaming import noise, streamer

GRAPHS = """
import numpy as np
import dataflow as df
from dataflow import flow, signal

def one(build, shape=(None,), dtype="float32", rate=None):
    graph = df.Graph()
    x = graph.input("x", shape, dtype, sample_rate=rate)
    graph.output("y", build(x), sample_rate=rate)
    return graph

def running(x):
    total = flow.memorize(np.zeros(x.shape, x.dtype))
    return total.feed(total.previous + x)

same = lambda: one(lambda x: x)
wide = lambda: one(lambda x: x, rate=16000)
loud = lambda: one(lambda x: x * 100)
swapped = lambda: one(lambda x: x[:, ::-1], (None, 2))
sums = lambda: one(running, (2,))
blocks = lambda: one(lambda x: x, (1000,))
spectra = lambda: one(lambda x: signal.stft(x, 64, 32))
call = lambda: one(lambda x: signal.encode_pcm(signal.decode_pcm(x, "mulaw")), None, bytes)
"""
RAMP = np.arange(5, dtype=np.float32) / 8
STEREO = np.float32([[1, 8], [2, 16], [3, 24], [4, 32]]) / 64


@pytest.fixture(autouse=True)
def _files(dataflow):
    Path("g.py").write_text(GRAPHS)
    soundfile.write("ramp.wav", RAMP, 8000, "PCM_16")
    soundfile.write("stereo.wav", STEREO, 8000, "PCM_16")


@pytest.fixture
def samples(succeeds):
    def run(line, *more):
        succeeds(f"run -o out.npy g.py:{line}", *more)
        return np.load("out.npy")

    return run


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def read(path):
    return soundfile.read(path, dtype="float32")


def encoded(audio, kind, subtype="PCM_16", endian="FILE"):
    soundfile.write(file := io.BytesIO(), audio, 8000, subtype, endian, kind)
    return file.getvalue()


@needs_shared
def test_public_wav_files_are_read_exactly_or_refused(succeeds, fails):
    paths = sorted((SHARED / "audio" / "formats").glob("*.wav"))
    assert paths
    for path in paths:
        if "S-64bit" in path.name:  # which libsndfile cannot read
            assert succeeds("run g.py:same --channel 1", path).split()[1:4] == [
                "-1.0",
                "-0.5",
                "0.0",
            ]
            continue
        if re.search("S-(36|45|53)bit", path.name):
            assert "another format" in fails("run g.py:same --mono", path)
            continue
        succeeds("run g.py:same --channel each -o out.wav", path)
        np.testing.assert_equal(read("out.wav"), read(path))


@pytest.mark.parametrize("kind", ["FLAC", "OGG", "MP3", "AIFF", "AU", "CAF", "W64", "RF64", "NIST"])
def test_other_containers_under_any_name(samples, kind):
    Path("sound.dat").write_bytes(data := encoded(noise(5000), kind, None))
    gap = 1e-5 if kind == "MP3" else 0  # two decoders round differently
    np.testing.assert_allclose(samples("same sound.dat"), read(io.BytesIO(data))[0], 0, gap)


@pytest.mark.parametrize("length", [0, 0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_of_unknown_length_is_read_whole(samples, pipe, length):
    wav, field = Path("ramp.wav").read_bytes(), length.to_bytes(4, "little")
    Path("piped.wav").write_bytes(data := wav[:4] + field + wav[8:40] + field + wav[44:])
    np.testing.assert_array_equal(samples("same piped.wav"), RAMP)
    pipe(data)
    np.testing.assert_array_equal(samples("same -"), RAMP)


def test_the_tags_of_an_empty_wav_are_not_samples(samples):
    Path("none.wav").write_bytes(encoded([], "WAV") + b"LIST\x04\0\0\0INFO")
    assert samples("same none.wav").shape == (0,)


@pytest.mark.parametrize(
    ("kind", "endian"),
    [("WAV", "BIG"), *((k, "FILE") for k in ("WAV", "AIFF", "RF64", "AU", "W64", "FLAC"))],
)
def test_truncated_audio_is_read_with_a_warning(dataflow, kind, endian):
    whole = encoded(noise(20_000), kind, endian=endian)
    Path("cut").write_bytes(whole[:-2000])
    result = dataflow("run g.py:same cut -o out.npy")
    (warning,) = result.problems
    assert (result.status, warning.startswith("warning: file 'cut' is truncated")) == (0, True)
    length = 16_384 if kind == "FLAC" else 19_000  # its whole blocks
    np.testing.assert_array_equal(np.load("out.npy"), read(io.BytesIO(whole))[0][:length])


@pytest.mark.parametrize("kind", ["OGG", "MP3"])
def test_truncated_lossy_audio_too(dataflow, kind):
    whole = encoded(noise(40_000), kind, None)
    Path("cut").write_bytes(whole[: len(whole) * 2 // 3])
    (warning,) = dataflow("run g.py:same cut -o out.npy").problems
    assert f"read the {len(np.load('out.npy')):,} samples" in warning


def test_rates(dataflow, succeeds, fails):
    assert re.match("note: file 'ramp.wav' is at 8000 Hz", dataflow("run g.py:same ramp.wav").err)
    assert "--rate is 8000" in fails("run g.py:wide ramp.wav --rate 8000")
    expected = streamer(lambda x: signal.resample(x, 8000, 16000))(RAMP)
    for graph in ("wide", "same"):
        assert dataflow(f"run g.py:{graph} ramp.wav --rate 16000 -o out.wav").err == ""
        np.testing.assert_equal(read("out.wav"), (expected, 16000))
    assert "resampled it to the 16000 Hz" in dataflow("run g.py:wide ramp.wav -o wide.wav").err
    np.testing.assert_equal(read("wide.wav"), (expected, 16000))


def test_a_saved_graph_keeps_its_signal_nodes_rates_and_parameters(succeeds, fails):
    graph = df.Graph()
    x = graph.input("x", (None,), sample_rate=8000)
    wide = signal.biquad(signal.resample(x, 8000, 16000), [1, 1, 0, 2, 1, 0])
    spectrum = signal.stft(wide, 64, 16, center=True) * graph.parameter("gain", 1.0)
    graph.output("y", signal.istft(spectrum, 64, 16, center=True, like=wide), sample_rate=16000)
    df.save(graph, "saved.onnx")
    expected = df.compile(graph).run_static({"x": [RAMP]}, parameters={"gain": 2.0})["y"]
    succeeds("run saved.onnx ramp.wav --set gain=2 -o out.wav")
    np.testing.assert_equal(read("out.wav"), (np.concatenate(expected), 16000))
    assert "takes audio at 8000 Hz" in fails("run saved.onnx ramp.wav --rate 16000")


def test_channels(samples, succeeds):
    np.testing.assert_array_equal(samples("same stereo.wav --mono"), STEREO.mean(axis=1))
    np.testing.assert_array_equal(samples("same stereo.wav --channel 2"), STEREO[:, 1])
    np.testing.assert_array_equal(samples("same ramp.wav --mono"), RAMP)
    succeeds("run g.py:swapped stereo.wav -o out.wav")
    np.testing.assert_array_equal(read("out.wav")[0], STEREO[:, ::-1])


@pytest.mark.parametrize("scheduler", ["actors", "static"])
def test_a_stream_for_each_channel(succeeds, scheduler):
    line = f"run g.py:sums stereo.wav --frame 2 --channel each --scheduler {scheduler}"
    expected = STEREO.reshape(2, 2, 2).cumsum(axis=0)
    succeeds(f"{line} -o out.wav")
    np.testing.assert_array_equal(read("out.wav")[0], expected.reshape(4, 2))
    succeeds(f"{line} -o out.npz")
    with np.load("out.npz") as archive:
        np.testing.assert_array_equal(archive["2/y"], expected[..., 1])
    assert succeeds(line).splitlines()[2] == "channel 2: y[0] 0.125 0.25"
    assert succeeds(f"{line} --format csv").splitlines()[::3] == [
        "channel,y[0],y[1]",
        "2,0.125,0.25",
    ]


@pytest.mark.parametrize("encoding", write_audio.WAV_ENCODINGS)
def test_each_encoding_of_a_wav(succeeds, encoding):
    succeeds(f"run g.py:same ramp.wav --encoding {encoding} -o out.wav")
    np.testing.assert_allclose(read("out.wav")[0], RAMP, atol=0.02 if "law" in encoding else 0)


def test_a_wav_too_long_for_its_header_is_rf64(succeeds, monkeypatch):
    monkeypatch.setattr(write_audio, "_MOST_IN_A_WAV", 10)
    succeeds("run g.py:same ramp.wav -o out.wav")
    assert soundfile.info("out.wav").format == "RF64"
    np.testing.assert_equal(read("out.wav"), (RAMP, 8000))


@pytest.mark.parametrize(("channels", "length"), [(1, 0), (1, 5), (3, 5), (11, 2), (70, 2)])
def test_a_wav_of_any_shape_is_the_same_in_a_pipe(succeeds, monkeypatch, channels, length):
    soundfile.write("in.wav", audio := noise(length, channels), 96_000, "FLOAT")
    line = "run g.py:same in.wav --channel each --backend numpy"
    succeeds(f"{line} -o out.wav")
    np.testing.assert_equal(
        soundfile.read("out.wav", dtype="float32", always_2d=True), (audio, 96_000)
    )
    reading, writing = os.pipe()
    with open(reading, "rb") as piped:
        with open(writing, "w") as stdout, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stdout)
            succeeds(f"{line} --format wav")
        assert piped.read() == Path("out.wav").read_bytes()


def test_clipping_is_warned_of(dataflow):
    (warning,) = dataflow("run g.py:loud ramp.wav --encoding s16le -o out.wav").problems
    assert "4 samples were beyond full scale" in warning


def test_raw_files(samples, succeeds, dataflow):
    Path("in.raw").write_bytes(data := encoded(STEREO, "RAW", "PCM_24", "BIG"))
    succeeds("run g.py:same in.raw --raw s24be:8000:2 --channel each -o out.raw")
    assert Path("out.raw").read_bytes() == data
    assert (
        "ends 4 bytes into a sample of 10"
        in dataflow("run g.py:same in.raw --raw s16le:8000:5 --mono").err
    )
    Path("call.ul").write_bytes(b"\xff\x80")
    succeeds("run g.py:call call.ul -o out.raw")
    assert np.fromfile("out.raw", "<i2").tolist() == [0, 32124]


def test_bytes_become_a_wav_only_with_their_encoding(succeeds, fails):
    Path("call.ul").write_bytes(b"\xff\x80")
    line = "run g.py:call call.ul --rate 8000 -o out.wav"
    assert "--encoding" in fails(line)
    succeeds(f"{line} --encoding s16le --record call.mcap")
    assert soundfile.read("out.wav", dtype="int16")[0].tolist() == [0, 32124]
    assert "write .raw" in fails("replay call.mcap --rate 8000 -o in.wav")
    succeeds("replay call.mcap -o in.pcm")
    assert Path("in.pcm").read_bytes() == b"\xff\x80"


@pytest.mark.parametrize("kind", ["FLAC", "OGG", "AIFF", "AU", "CAF", "W64", "RF64", "NIST"])
def test_a_container_is_not_taken_for_raw_samples(fails, kind):
    Path("sound").write_bytes(encoded(RAMP, kind, None))
    assert "expected raw PCM" in fails("run g.py:same sound --raw s16le:8000:1")


def test_a_pipe_is_answered_before_it_ends():
    command = "-m dataflow run g.py:sums - --raw s16le:8000:1 --frame 2 -o -"
    streams = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *command.split()], bufsize=0, **streams) as process:
        for sent, expected in ((b"\1\0\2\0\3", b"\1\0\2\0"), (b"\0\4\0\5\0", b"\4\0\6\0")):
            process.stdin.write(sent)
            assert process.stdout.read(4) == expected
        assert process.communicate()[0] == b"\x09\0\6\0"
    assert process.returncode == 0


def test_a_table_on_standard_input(samples, pipe):
    pipe(b"a;b\n1;2\n3;4\n")
    assert samples("sums -").tolist() == [[1, 2], [4, 6]]


@pytest.mark.parametrize(("scheduler", "name"), [("actors", "out.wav"), ("static", "out.npz")])
def test_memory_does_not_grow_with_the_file(succeeds, monkeypatch, scheduler, name):
    monkeypatch.setattr(spool, "_HELD_BYTES", 100_000)
    peaks = []
    for length in (1000, 1_000_000, 4_000_000):  # the first run pays for the imports
        soundfile.write("long.wav", audio := noise(length), 8000, "FLOAT")
        tracemalloc.start()
        try:
            succeeds(f"run g.py:blocks long.wav --frame 1000 --scheduler {scheduler} -o {name}")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] - peaks[1] < audio.nbytes / 10
    if name == "out.wav":
        np.testing.assert_array_equal(read(name)[0], audio)


def test_a_plot_shows_each_port_and_leaves_text_alone(succeeds):
    soundfile.write("$a$.wav", noise(9000, 2), 8000)
    succeeds("run g.py:spectra $a$.wav --channel each --plot p.svg -o out.npz")
    drawn = Path("p.svg").read_text()
    for text in ("g.py on $a$.wav", "input 'x'", "seconds", "output 'y' (channel 2)"):
        assert f"<!-- {text} -->" in drawn


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("same stereo.wav", "2 channels; add --mono.*--channel N.*--channel each"),
        ("blocks stereo.wav --frame 1000", "2 channels"),
        ("same stereo.wav --channel 3", "no channel 3"),
        ("same stereo.wav --channel 0", "numbers from 1"),
        ("same stereo.wav --channel 1 --mono", "not both"),
        ("same stereo.wav --channel each -o out.npy", "holds one stream"),
        ("same ramp.wav --raw s16le:8000:1", "got a WAV header"),
        ("same ramp.wav --raw s16:8000:1", "did you mean 's16..'"),
        ("same ramp.wav --raw s16le", "ENCODING:RATE:CHANNELS"),
        ("same ramp.wav --keep time", "need a CSV"),
        ("same ramp.wav -o ramp.wav", "also an input"),
        ("same ramp.wav -o . --format wav", "also an input"),
        ("same ramp.wav -o out.wav --format csv", "drop one"),
        ("same ramp.wav -o out.wav --encoding s16be", "cannot hold s16be"),
        ("same ramp.wav --only z", "no output 'z'"),
        ("same ramp.wav --plot p.txt", "expected .png"),
        ("same ramp.wav stereo.wav --plot p.png", "one file at a time"),
        ("spectra ramp.wav -o out.wav", r"audio needs floats.*\(33, 2\)"),
        ("call ramp.wav", "takes bytes.*raw PCM"),
    ],
)
def test_refusals(fails, line, message):
    assert re.search(message, fails(f"run g.py:{line}"))
