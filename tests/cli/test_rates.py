"""Audio reaches a model at its rate and in its type, and a WAV has the rate of its samples."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import soundfile

import dataflow as df
from dataflow import signal
from tests.signal.streaming import noise

GRAPHS = """
import numpy as np
import dataflow as df
from dataflow import flow, ops, signal

def one(build, shape=(None,), dtype="float32", rate=None):
    graph = df.Graph()
    graph.output("y", build(graph.input("x", shape, dtype)), sample_rate=rate)
    return graph

def two(build, shape=(None,), rate=None):
    graph = df.Graph()
    graph.output("y", build(graph.input("a", shape, sample_rate=rate), graph.input("b", shape)))
    return graph

def with_sr():
    graph = df.Graph()
    graph.output("y", graph.input("x", (None,)) + graph.parameter("sr", 8000.0) * 0)
    return graph

def lower(x):
    return signal.resample(x, 48000, 44100, attenuation=50, passband=0.5)

python = df.operator(lambda x: x)
down = lambda: one(lower)
down_then_python = lambda: one(lambda x: python(lower(x)))
halved = lambda: one(lambda x: x[::2])
declared = lambda: one(lambda x: x * 2, rate=8000)
tripled = lambda: one(lambda x: ops.concatenate([x, x, x]), (160,))
same = lambda: one(lambda x: x, (160,))
hidden = lambda: one(df.operator(lambda x: x[: len(x) * 11 // 12]))
call = lambda: one(lambda x: signal.decode_pcm(x, "mulaw"), None, bytes)
mixed = lambda: two(lambda a, b: a + b)
mixed_at_8k = lambda: two(lambda a, b: a + b, rate=8000)
rows = lambda: two(lambda a, b: a + b, ())
int16, int32, uint8, float32, float64 = (
    one(lambda x: x, dtype=name) for name in ("int16", "int32", "uint8", "float32", "float64")
)
"""


@pytest.fixture(autouse=True)
def _files(dataflow):
    Path("g.py").write_text(GRAPHS)
    for rate in (8000, 16_000, 48_000):
        soundfile.write(f"{rate // 1000}k.wav", noise(rate), rate, "FLOAT")


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("down 48k.wav", 44_100),
        ("down 16k.wav", 44_100),
        ("down_then_python 48k.wav", 44_100),
        ("halved 16k.wav", 8000),
        ("declared 48k.wav", 8000),
        ("with_sr 16k.wav", 8000),
        ("tripled 16k.wav --frame 160", 48_000),
        ("call call.ul", 8000),
        ("mixed_at_8k a=16k.wav b=48k.wav", 8000),
        ("mixed a=16k.wav b=48k.wav --rate 48000", 48_000),
    ],
)
def test_a_second_in_is_a_second_out(succeeds, line, rate):
    Path("call.ul").write_bytes(bytes(8000))
    succeeds(f"run g.py:{line} --backend numpy -o out.wav")
    info = soundfile.info("out.wav")
    assert (info.samplerate, info.frames) == (rate, rate)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hidden 48k.wav", "samples for 1.00 s of input, so its rate is unknown"),
        ("same 16k.wav --frame 160 --hop 80", "signal.overlap_add"),
        ("halved 16k.wav --frame 160 --hop 80", "leave out --hop"),
        ("down 48k.wav --rate 16000", "takes audio at 48000 Hz, but --rate is 16000"),
        ("mixed a=16k.wav b=48k.wav", "'48k.wav' is at 48000 Hz; add --rate"),
    ],
)
def test_rates_that_are_unclear_or_disagree_are_refused(fails, line, message):
    assert message in fails(f"run g.py:{line} --backend numpy -o out.wav")


@pytest.fixture
def _model():
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[1,160] x, int64 sr) => (float[1,160] y) { y = Identity(x) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")


@pytest.mark.usefixtures("_model")
def test_a_models_sr_is_a_rate(succeeds, fails):
    line = "run m.onnx 48k.wav --frame 160 --set sr=16000 --backend numpy"
    succeeds(f"{line} -o found.npy")
    succeeds(f"{line} --rate 16000 -o told.npy")
    assert np.load("found.npy").shape == (100, 1, 160)
    np.testing.assert_array_equal(np.load("found.npy"), np.load("told.npy"))
    assert "takes audio at 16000 Hz" in fails(f"{line} --rate 48000")


@pytest.mark.usefixtures("_model")
def test_it_is_one_in_a_graph_too_and_is_saved(succeeds):
    model = df.load_onnx("m.onnx", constants={"sr": 16_000})

    def build(rate):
        graph = df.Graph()
        graph.output(
            "y", model(signal.frame(graph.input("x", (None,), sample_rate=rate), 160)[None])
        )
        return graph

    with pytest.raises(df.GraphError, match="for audio at 16000 Hz, but gets audio at 8000 Hz"):
        build(8000)
    df.save(build(None), "saved.onnx")
    succeeds("run saved.onnx 48k.wav --backend numpy -o y.npy")
    assert len(np.load("y.npy")) == 100


@pytest.mark.parametrize(
    ("graph", "name", "subtype", "bits"),
    [
        ("int16", "a.wav", "PCM_16", 16),
        ("int16", "a.flac", "PCM_16", 16),
        ("int32", "a.wav", "PCM_16", 16),
        ("int32", "a.wav", "PCM_24", 24),
        ("int32", "a.flac", "PCM_24", 24),
        ("int32", "a.wav", "PCM_32", 32),
        ("uint8", "a.wav", "PCM_U8", 8),
    ],
)
def test_an_input_of_integers_gets_the_files_own_numbers(succeeds, graph, name, subtype, bits):
    full = 2 ** (bits - 1)
    own = np.array([-full, -1, 0, 1, full - 3, full - 1])
    soundfile.write(name, np.int32(own << (32 - bits)), 8000, subtype)
    succeeds(f"run g.py:{graph} {name} --backend numpy -o y.npy")
    assert np.load("y.npy").tolist() == list(own + (128 if graph == "uint8" else 0))


def test_any_audio_can_be_int16_and_int16_can_be_a_wav(succeeds, fails):
    soundfile.write("a.wav", [-2, -0.5, 0.25, 1], 8000, "FLOAT")
    succeeds("run g.py:int16 a.wav -o y.wav")
    assert soundfile.read("y.wav", dtype="int16")[0].tolist() == [-32768, -16384, 8192, 32767]
    assert "the file holds floats" in fails("run g.py:int32 a.wav")


def test_doubles_keep_their_value_or_are_refused(succeeds, fails):
    soundfile.write("a.wav", [0.1, 1e300], 8000, "DOUBLE")
    succeeds("run g.py:float64 a.wav -o y.npy")
    assert np.load("y.npy").tolist() == [0.1, 1e300]
    assert "numbers that float32 can hold" in fails("run g.py:float32 a.wav")


@pytest.mark.parametrize("scheduler", ["actors", "static"])
@pytest.mark.parametrize("lengths", [(300, 2), (64, 65), (257, 256), (0, 1)])
def test_the_excess_of_the_longer_file_is_not_left_out(dataflow, scheduler, lengths):
    for name, length in zip("ab", lengths, strict=True):
        np.save(f"{name}.npy", np.ones(length, np.float32))
    result = dataflow(
        f"run g.py:rows a=a.npy b=b.npy --scheduler {scheduler} --backend numpy -o y.npy"
    )
    assert (result.status, Path("y.npy").exists()) == (1, False)
    assert "'b' from file 'b.npy' do not end together" in result.err


@pytest.mark.parametrize("lengths", [(2**15, 2**16), (2**15 + 1, 2**15 + 9), (50, 70)])
def test_nor_is_that_of_the_longer_recording(dataflow, lengths):
    for name, length in zip("ab", lengths, strict=True):
        soundfile.write(f"{name}.wav", noise(length), 8000)
    assert dataflow("run g.py:mixed a=a.wav b=b.wav --backend numpy -o y.npy").status == 1
