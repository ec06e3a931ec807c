"""The real clients against the started command give the bits of `dataflow run`."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import tritonclient.http as triton

from dataflow.cli import main
from dataflow.signal.pcm import to_bytes
from tests.server.serving import command, documented, eventually
from tests.shared import CLIP, packaged_silero

LOADING = ["--state", "stateN:state", "--set", "sr=16000"]
FRAMING = ["--frame", "576", "--hop", "512", "--rate", "16000"]
LENGTH = 24_100


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("silero")


@pytest.fixture(scope="module")
def silero(folder):
    plain = [packaged_silero(), "--shape", "input=1,576", *LOADING]
    framed = [f"pcm={packaged_silero()}", *FRAMING[:4], *LOADING]  # `sr` gives the rate
    with command(folder, *plain, *framed, "--record", folder / "kept") as server:
        yield server


@pytest.fixture(scope="module")
def clips(folder):
    """Three stretches of speech, each with what `dataflow run` makes of it."""
    speech = soundfile.read(CLIP, dtype="float32")[0]
    cuts = [speech[start : start + LENGTH] for start in (0, 20_000, 40_000)]
    return [(cut, run(folder, cut, 16000)) for cut in cuts]


def run(folder, samples, rate):
    soundfile.write(audio := folder / "clip.wav", samples, rate, "FLOAT")
    words = [packaged_silero(), audio, *FRAMING, "--mono", *LOADING, "-o", folder / "out.npy"]
    assert main(["run", *map(str, words)]) == 0
    result = np.load(folder / "out.npy")
    (folder / "out.npy").unlink()
    return result.astype(np.float32).ravel()


def windows(samples):
    padded = np.pad(samples, (64, -len(samples) % 512))
    return np.lib.stride_tricks.sliding_window_view(padded, 576)[::512, None]


def tensor(name, array, datatype, binary=True):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def test_tritonclient_runs_interleaved_sequences(silero, clips):
    rows = [windows(samples) for samples, _ in clips]
    heard = [[], [], []]
    ways = [
        (7, True, {}),
        ("call-7", False, {"outputs": [triton.InferRequestedOutput("output", False)]}),
        (2**64 - 1, True, {"model_version": "1", "request_compression_algorithm": "gzip"}),
    ]
    with silero.triton() as client:
        for step in range(len(rows[0])):
            for number, (sequence, binary, options) in enumerate(ways):
                inputs = [tensor("input", rows[number][step], "FP32", binary)]
                inputs += [tensor("sr", np.array([16000]), "INT64", binary)] * (number > 0)
                result = client.infer(
                    "silero_vad",
                    inputs,
                    sequence_id=sequence,
                    sequence_start=step == 0,
                    sequence_end=step == len(rows[0]) - 1,
                    **options,
                )
                assert result.as_numpy("output").shape == (1, 1)
                heard[number].append(result.as_numpy("output"))
    assert [np.array(each).tobytes() for each in heard] == [run.tobytes() for _, run in clips]


def test_tritonclient_reads_health_and_metadata(silero):
    with silero.triton() as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("silero_vad", "1")
        assert not client.is_model_ready("silero_vad", "2")
        assert not client.is_model_ready("other")
        assert "sequence" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("silero_vad", "1")
        window = {"name": "input", "datatype": "FP32", "shape": [1, 576]}
        assert metadata["inputs"] == [window | {"parameters": {"sample_rate": 16000}}]
        assert [(each["name"], each["shape"]) for each in metadata["outputs"]] == [
            ("output", [1, 1])
        ]
        config = client.get_model_config("silero_vad")
        assert config["input"] == [{"name": "input", "data_type": "TYPE_FP32", "dims": [1, 576]}]
        assert [each["name"] for each in client.get_model_repository_index()] == [
            "silero_vad",
            "pcm",
        ]


def test_a_fixed_input_must_keep_its_value(silero):
    inputs = {"input": np.zeros((1, 576), np.float32), "sr": np.array(8000)}
    reply = silero.infer("silero_vad", inputs)
    assert reply.status_code == 400
    assert "'sr' is fixed at 16000 on this server, got 8000" in reply.json()["error"]


def test_websockets_run_interleaved_streams_cut_anywhere(silero, clips):
    starts = [
        ("pcm", {"encoding": "s16le", "rate": 16000}, to_bytes(clips[0][0], "s16le")),
        ("pcm", {"encoding": "f32be", "outputs": "binary"}, to_bytes(clips[1][0], "f32be")),
        ("silero_vad", {}, windows(clips[2][0]).tobytes()),
    ]
    random = np.random.default_rng(0)
    with contextlib.ExitStack() as stack:
        talks = [stack.enter_context(silero.stream(name, **start)) for name, start, _ in starts]
        left = [data for *_, data in starts]
        while any(left):
            number, size = random.integers(3), random.choice([0, 1, 333, 1024, 20_001])
            talks[number].send(left[number][:size])
            left[number] = left[number][size:]
        heard = [np.array(talk.finish(), np.float32).tobytes() for talk in talks]
    assert heard == [run.tobytes() for _, run in clips]


def test_other_rates_and_channels_are_converted_as_run_does(silero, clips, folder):
    stereo = np.stack([clips[0][0], clips[1][0]], axis=1)
    with silero.stream("pcm", encoding="f32le", rate=8000, channels=2) as talk:
        talk.send(stereo.tobytes())
        heard = np.array(talk.finish(), np.float32)
    assert heard.tobytes() == run(folder, stereo, 8000).tobytes()


def test_pcm_needs_a_frame_size(silero):
    with silero.stream("silero_vad", encoding="s16le") as talk:
        (error,), code = talk.rest()
    assert code == 4400
    assert "--frame 576" in error["error"]


def test_a_recording_replays_with_the_same_options(silero, clips, succeeds):
    before = len(silero.events())
    with silero.stream("pcm", encoding="s16le", rate=8000) as talk:
        talk.send(to_bytes(clips[0][0], "s16le"))
        talk.finish()
    (event,) = eventually(lambda: silero.events()[before:])
    assert (event["event"], event["outcome"]) == ("stream closed", "ended")
    assert "match" in succeeds("replay", event["recording"], packaged_silero(), *FRAMING, *LOADING)


def test_the_websocket_client_in_the_docs_gets_the_bits_of_run(silero, clips):
    sample, _ = documented("python")
    code = sample.replace("127.0.0.1:8000", silero.address).replace("silero_vad", "pcm")
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=CLIP.parent, timeout=60)
    ready, first, *_, end = map(json.loads, printed.splitlines())
    assert (ready["type"], first["data"], end["type"]) == ("ready", [[clips[0][1][0]]], "end")
