"""Each operator's state survives a snapshot at any cut, and a reset forgets it."""

import numpy as np
import pytest

import dataflow as df
from dataflow import signal
from tests.running import graph_of
from tests.signal.streaming import noise


def through_bytes(x):
    pieces = df.operator(lambda data: data + b"\0\0", dtype=bytes)(signal.encode_pcm(x))
    return signal.decode_pcm(pieces, "s24le")


def there_and_back(x, like=None):
    return signal.istft(signal.stft(x, 16, 4, center=True), 16, 4, center=True, like=like)


PIECES = {
    "pcm": through_bytes,
    "resample": lambda x: signal.resample(x, 800, 1200, passband=0.5, attenuation=60),
    "filters": lambda x: signal.biquad(signal.fir(x, [1, 2], block=5), [1, 0, 1, 2, 1, 0], block=3),
    "stft": there_and_back,
    "overlap_add": lambda x: signal.overlap_add(signal.frame(x, 8, 2), 2),
    "lengths": lambda x: signal.trim(signal.pad(x, before=3, after=2), skip=9),
}
CHUNKS = np.split(noise(61), [3, 4, 4, 11, 30, 31, 50])


def stepped(stream, chunks):
    return [token for chunk in chunks for token in stream.step({"x": chunk})["y"]]


def finished(stream, chunks):
    return stepped(stream, chunks) + stream.finish()["y"]


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("name", [*PIECES, "like"])
def test_a_restored_stream_goes_on_with_the_same_bits(name, backend):
    build = PIECES.get(name, lambda x: there_and_back(x, like=x))
    program = df.compile(graph_of(build, (None,)), backend)
    expected = np.concatenate(program.run_static({"x": CHUNKS})["y"])
    for cut in range(len(CHUNKS) + 1):
        with program.open_static_stream() as stream:
            before, snapshot = stepped(stream, CHUNKS[:cut]), stream.snapshot()
        with program.open_static_stream(restore=snapshot) as stream:
            np.testing.assert_array_equal(
                np.concatenate(before + finished(stream, CHUNKS[cut:])), expected
            )


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("name", [*PIECES, "like"])
def test_a_reset_stream_starts_afresh(name, backend):
    build = PIECES.get(name, lambda x: there_and_back(x, like=x))
    program = df.compile(graph_of(build, (None,)), backend)
    expected = np.concatenate(program.run_static({"x": CHUNKS})["y"])
    with program.open_static_stream() as stream:
        stepped(stream, CHUNKS[:6])
        stream.reset()
        np.testing.assert_array_equal(np.concatenate(finished(stream, CHUNKS)), expected)
