"""PCM against libsndfile."""

import io

import numpy as np
import pytest
import soundfile

import dataflow as df
from dataflow import signal
from dataflow.signal.pcm import WIDTHS
from tests.running import graph_of
from tests.signal.streaming import cuts, noise

SUBTYPES = {
    "u8": "PCM_U8", "s8": "PCM_S8", "s16": "PCM_16", "s24": "PCM_24", "s32": "PCM_32",
    "f32": "FLOAT", "f64": "DOUBLE", "mulaw": "ULAW", "alaw": "ALAW",
}  # fmt: skip
EVERY_16_BITS = np.arange(-32768, 32768, dtype=np.int16)


def layout(encoding):
    subtype = SUBTYPES[encoding.removesuffix("le").removesuffix("be")]
    endian = "BIG" if encoding.endswith("be") else "LITTLE"
    return {"samplerate": 8000, "format": "RAW", "subtype": subtype, "endian": endian}


def their_bytes(samples, encoding):
    soundfile.write(file := io.BytesIO(), samples, **layout(encoding))
    return file.getvalue()


def decoded(pieces, encoding, channels=1):
    graph = graph_of(lambda x: signal.decode_pcm(x, encoding, channels), None, bytes)
    return np.concatenate(df.compile(graph).run_static({"x": pieces})["y"])


def encoded(samples, encoding):
    graph = graph_of(lambda x: signal.encode_pcm(x, encoding), (None, *samples.shape[1:]))
    return b"".join(df.compile(graph).run_static({"x": [samples[:3], samples[3:]]})["y"])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("encoding", WIDTHS)
def test_bytes_split_anywhere_give_libsndfiles_samples(encoding, channels):
    every_byte = bytes(range(256)) * 3
    data = every_byte if WIDTHS[encoding] == 1 else their_bytes(2 * noise(90), encoding)
    expected, _ = soundfile.read(
        io.BytesIO(data), dtype="float32", channels=channels, **layout(encoding)
    )
    for pieces in cuts(data):
        np.testing.assert_array_equal(decoded(pieces, encoding, channels), expected, strict=True)
    again = decoded([encoded(expected, encoding)], encoding, channels)
    np.testing.assert_array_equal(again, expected)


@pytest.mark.parametrize("encoding", ["mulaw", "alaw"])
def test_the_laws_encode_as_libsndfile_does(encoding):
    # It takes a negative sample's size where G.711's A-law takes its complement.
    samples = EVERY_16_BITS[1:] if encoding == "mulaw" else EVERY_16_BITS[EVERY_16_BITS % 16 > 0]
    assert encoded(samples / 32768, encoding) == their_bytes(samples, encoding)


def test_integers_round_and_clip():
    samples = np.float32([-np.inf, -1.5, np.nan, 0.6 / 32768, 1, np.inf])
    assert list(np.frombuffer(encoded(samples, "s16le"), "<i2")) == [
        -32768, -32768, 0, 1, 32767, 32767,
    ]  # fmt: skip
    assert np.frombuffer(encoded(samples, "s32le"), "<i4")[-2] == 2**31 - 1


def test_half_a_sample_at_the_end_is_warned_of():
    with pytest.warns(df.LeftoverWarning, match="3 bytes into a sample of 4") as caught:
        assert decoded([bytes(7)], "s16le", 2).shape == (1, 2)
    assert [warning.filename for warning in caught] == [__file__]
