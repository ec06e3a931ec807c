"""Sample rates and files' headers, over a WebSocket."""

import io
import itertools
import json

import numpy as np
import pytest
import soundfile

import dataflow as df
from dataflow import signal
from dataflow.files.raw import RawFormat
from dataflow.server import Application, Limits, Model
from dataflow.server.containers import Unwrapper
from dataflow.server.refusal import Refusal
from tests.server.serving import in_thread, program

SAMPLES = np.arange(-800, 800, dtype="<i2")
STATED = RawFormat("s16le", 16000, 1)


def compiled(build):
    graph = df.Graph("audio")
    graph.output("y", build(graph))
    return df.compile(graph, "numpy")


@pytest.fixture(scope="module")
def site():
    same = compiled(lambda g: g.input("x", (None,)) * 1)
    models = {
        "louder": program("louder"),
        "frames": program("frames"),
        "words": program("words"),
        "unrated": same,
        "fixed": Model(same, constants={"sr": 16000}),
        "settable": compiled(lambda g: g.input("x", (None,)) * g.parameter("sr", 16000.0)),
        "mixed": compiled(lambda g: g.input("a", (None,)) + g.input("b", (None,))),
        "decoding": compiled(lambda g: signal.decode_pcm(g.input("x", dtype=bytes))),
    }
    with in_thread(Application(models, limits=Limits(drain_seconds=0.01))) as server:
        yield server


def count(talk):
    return sum(map(len, talk.finish()))


def refusal(talk):
    heard, code = talk.rest()
    assert code == 4400
    return heard[-1]["error"]


@pytest.mark.parametrize(
    ("model", "start", "expected"),
    [
        ("louder", {"encoding": "mulaw"}, 1600),
        ("louder", {"encoding": "alaw"}, 1600),
        ("louder", {"encoding": "mulaw", "rate": 16000}, 800),
        ("louder", {"encoding": "u8"}, 800),
        ("fixed", {"encoding": "u8", "rate": 8000}, 1600),
        ("settable", {"encoding": "u8", "rate": 8000}, 1600),
        ("settable", {"encoding": "u8", "rate": 8000, "parameters": {"sr": 8000}}, 800),
        ("unrated", {"encoding": "u8", "rate": 12345}, 800),
    ],
)
def test_pcm_reaches_the_model_at_its_rate(site, model, start, expected):
    with site.stream(model, **start) as talk:
        talk.send(bytes(800))
        assert count(talk) == expected


def test_an_input_keeps_its_first_rate(site):
    with site.stream("unrated", encoding="u8", rate=16000) as talk:
        talk.send(bytes(800))
        talk.say("select", input="x", rate=8000)
        talk.send(bytes(400))
        assert count(talk) == 1600


def test_rates_that_disagree_are_refused(site):
    with site.stream("mixed", input="a", encoding="u8", rate=16000) as talk:
        talk.say("select", input="b", rate=8000)
        assert "joins audio at 16000 Hz with audio at 8000 Hz" in refusal(talk)
    with site.stream("settable", encoding="u8") as talk:
        talk.say("set", parameters={"sr": 8000})
        assert "cannot change to 8000 Hz" in refusal(talk)
    with pytest.raises(df.UsageError, match="at 16000 Hz, but PCM is to be resampled to 8000 Hz"):
        Model(program("ragged"), rate=8000, constants={"sr": 16000})


def test_clients_are_told_the_rates(site):
    def ports(model, **start):
        with site.stream(model, **start) as talk:
            ready = json.loads(talk.socket.recv())
        (given,), (made,) = ready["inputs"].values(), ready["outputs"].values()
        return given["rate"], made["rate"], made["step_rate"]

    assert ports("unrated", encoding="mulaw") == (8000, 8000, 8000)
    assert ports("unrated") == (None, None, None)
    assert ports("frames") == (16000, None, 4000)
    metadata = site.http.get("/v2/models/fixed").json()
    for (port,) in (metadata["inputs"], metadata["outputs"]):
        assert port["parameters"]["sample_rate"] == 16000


def encoded(rate=16000, *, title=None, **options):
    """A title that is set late is stored after the samples."""
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", rate, 1, **{"format": "WAV", **options}) as written:
        written.write(SAMPLES)
        if title:
            written.title = title
    return file.getvalue()


def test_each_message_may_be_a_wav(site):
    with site.stream("unrated", encoding="s16le") as talk:
        for _ in range(3):
            talk.send(encoded())
        assert np.array_equal(np.concatenate(talk.finish()) * 32768, np.tile(SAMPLES, 3))


def with_length(wav, length):
    return wav[:4] + length + wav[8:40] + length + wav[44:]


@pytest.mark.parametrize(
    "wav",
    [
        encoded(title="after the samples"),
        encoded(format="WAVEX"),
        *(with_length(encoded(), length) for length in (bytes(4), b"\xff" * 4, b"\x10\0\0\0")),
        encoded()[:40] + b"\x10\0\0\0" + encoded()[44:],
    ],
    ids=[
        "trailer",
        "extensible",
        "length 0",
        "length unknown",
        "lengths stale",
        "one length stale",
    ],
)
def test_a_wav_cut_anywhere_after_its_header_gives_its_samples_alone(wav):
    random, unwrapper = np.random.default_rng(0), Unwrapper("x", STATED)
    header = wav.index(b"data") + 8
    for first in (header, len(wav) - 5, *random.integers(header, len(wav), 20)):
        cuts = [0, first, *sorted(random.integers(first, len(wav), 3)), len(wav)]
        pieces = (unwrapper.unwrap(wav[start:end]) for start, end in itertools.pairwise(cuts))
        assert b"".join(pieces) == SAMPLES.tobytes()


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([encoded(48000)], "'encoding': 's16le', 'rate': 48000 and 'channels': 1"),
        ([encoded(subtype="FLOAT")], "'encoding': 'f32le'"),
        ([encoded(subtype="IMA_ADPCM")], "compressed"),
        ([encoded(endian="BIG")], "big-endian"),
        ([encoded()[:5], encoded()[5:]], "not all in one message"),
        ([encoded()[:42]], "not all in one message"),
        ([encoded()[:100], encoded()[100:] + encoded()], "within a message"),
        ([bytes(100), encoded(format="OGG")], "Ogg.; decode it first"),
        ([encoded(format="FLAC")], "FLAC"),
        ([b"\x1aE", b"\xdf\xa3\x9fB\x86"], "WebM"),
    ],
    ids=range(10),
)
def test_any_other_file_is_refused(messages, cause):
    unwrapper = Unwrapper("x", STATED)
    with pytest.raises(Refusal, match=cause):
        list(map(unwrapper.unwrap, messages))


def test_a_file_is_no_array_but_it_is_bytes(site):
    for model in ("louder", "decoding"):
        with site.stream(model) as talk:
            talk.send(encoded())
            assert "takes raw samples, got the header of a file (WAV)" in refusal(talk)
    with site.stream("words") as talk:
        talk.send(encoded())
        assert encoded()[::-1] in talk.finish()
