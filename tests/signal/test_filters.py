"""Mixing, filters, resampling and lengths, against SciPy and soxr."""

import math

import numpy as np
import pytest
import scipy.signal
import soxr

import dataflow as df
from benchmarks.resampler import measure, ours
from dataflow import signal
from dataflow.program import plan_of
from dataflow.signal.design import kaiser_low_pass, kaiser_reach
from tests.running import graph_of
from tests.signal.streaming import noise, streamer

both_backends = pytest.mark.parametrize("backend", ["native", "numpy"])
SECTIONS = scipy.signal.butter(4, 60, "highpass", fs=16000, output="sos")


def test_mono_is_the_mean():
    x = noise(50, 3)
    np.testing.assert_allclose(streamer(signal.mono, (3,))(x), x.mean(axis=1), atol=1e-7)
    np.testing.assert_array_equal(streamer(signal.mono)(x[:, 0]), x[:, 0])


@both_backends
@pytest.mark.parametrize(("count", "block", "channels"), [(1, 1, ()), (5, 50, (2,)), (101, 64, ())])
def test_fir_is_lfilter(backend, count, block, channels):
    taps, x = noise(count, seed=1), noise(333, *channels)
    y = streamer(lambda x: signal.fir(x, taps, block=block), channels, backend)(x)
    np.testing.assert_allclose(y, scipy.signal.lfilter(taps, 1, x, axis=0), atol=2e-6)


@both_backends
@pytest.mark.parametrize(("sections", "channels"), [(SECTIONS, ()), (3 * SECTIONS[0], (2,))])
def test_biquad_is_sosfilt(backend, sections, channels):
    x = noise(150, *channels)
    y = streamer(lambda x: signal.biquad(x, sections), channels, backend)(x)
    expected = scipy.signal.sosfilt(sections / sections[..., 3:4], x.astype(float), axis=0)
    np.testing.assert_allclose(y, expected, atol=1e-7)


@pytest.mark.parametrize(("filter_", "given"), [(signal.fir, noise(40)), (signal.biquad, SECTIONS)])
def test_fixed_chunks_fuse_and_take_a_parameter(filter_, given):
    graph, x = df.Graph(), noise(30, 7)
    graph.output("y", filter_(graph.input("x", (7,)), graph.parameter("h", np.ones_like(given))))
    program = df.compile(graph)
    assert len(plan_of(program).wiring.actors) == 1
    y = program.run_static({"x": list(x)}, parameters={"h": given})["y"]
    np.testing.assert_array_equal(np.ravel(y), streamer(lambda x: filter_(x, given))(x.ravel()))


@both_backends
@pytest.mark.parametrize(
    ("rate", "new_rate", "channels"),
    [
        (8000, 16000, ()),
        (48000, 16000, (2,)),
        (44100, 16000, ()),
        (16000, 22050, (2,)),
        (50, 30, ()),
    ],
)
def test_resample_is_resample_poly(backend, rate, new_rate, channels):
    run = streamer(lambda x: signal.resample(x, rate, new_rate), channels, backend)
    up, down = (each // math.gcd(rate, new_rate) for each in (new_rate, rate))
    stretch = max(up, down)
    taps = scipy.signal.firwin(
        2 * kaiser_reach(0.9, 120) * stretch + 1,
        0.95 / stretch,
        window=("kaiser", scipy.signal.kaiser_beta(120)),
    )
    np.testing.assert_allclose(kaiser_low_pass(stretch, 0.9, 120), taps, atol=1e-13)
    for length in (1, 441, 1999):
        x = noise(length, *channels)
        expected = scipy.signal.resample_poly(x.astype(float), up, down, window=taps)
        np.testing.assert_allclose(run(x), expected, atol=2e-6)
        assert len(run(x)) == math.ceil(length * new_rate / rate)


@pytest.mark.parametrize(("rate", "new_rate"), [(8000, 16000), (44100, 16000)])
def test_the_bands_beside_soxrs(rate, new_rate):
    mine = measure(ours(rate, new_rate), rate, new_rate)
    theirs = measure(lambda x: soxr.resample(x, rate, new_rate, "HQ"), rate, new_rate)
    assert mine.ripple < 2e-5  # a Kaiser window of 120 dB ripples by about 1e-5 dB
    assert mine.edge == pytest.approx(theirs.edge, abs=0.01)
    assert max(mine.leak, theirs.leak) < -118


def test_the_resamplers_block_changes_no_bit():
    x, usual = noise(1000), streamer(lambda x: signal.resample(x, 8000, 16000))
    for block in (1, 160):
        other = streamer(lambda x, block=block: signal.resample(x, 8000, 16000, block=block))
        np.testing.assert_array_equal(other(x), usual(x))


def test_resample_waits_no_longer_than_documented():
    program = df.compile(graph_of(lambda x: signal.resample(x, 8000, 16000), (None,)))
    with program.open_static_stream() as stream:
        given = np.cumsum([sum(map(len, stream.step({"x": [0.0]})["y"])) for _ in range(400)])
    assert (np.arange(1, 401) - given / 2).max() < 80 + 80


def test_pad_and_trim():
    x = noise(300)
    padded = streamer(lambda x: signal.pad(x, before=2, after=3))(x)
    np.testing.assert_array_equal(padded, np.pad(x, (2, 3)))
    np.testing.assert_array_equal(streamer(lambda x: signal.trim(x, skip=200))(x), x[200:])

    def undelayed(x):
        late = signal.frame(signal.pad(x, before=128, after=500), 128)
        return signal.trim(late, skip=128, like=x)

    np.testing.assert_array_equal(streamer(undelayed)(x), x)
    shorter = streamer(lambda x: signal.trim(x, skip=290, like=x))(x)
    np.testing.assert_array_equal(shorter, x[290:])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: signal.resample(x, 44100.5, 16000), r"signal.resample \(.*py:\d+\).*whole"),
        (lambda x: signal.resample(x, 192000, 191999), "larger common factor"),
        (lambda x: signal.resample(x, 1, 2, passband=1), "passband between 0 and 1"),
        (lambda x: signal.resample(x.astype("int16"), 1, 2), "expected float samples"),
        (lambda x: signal.resample(x, 1, 2, attenuation=None), "attenuation= must be a finite"),
        (lambda x: signal.fir(x, np.array([1j])), "taps as an array of finite real numbers"),
        (lambda x: signal.biquad(x, [np.nan, 0, 0, 1, 0, 0]), "finite real numbers"),
        (lambda x: signal.fir(x, []), "1-d array of taps"),
        (lambda x: signal.fir(x[0], [1]), "samples along axis 0"),
        (lambda x: signal.biquad(x, [1, 2, 3]), "output='sos'"),
        (lambda x: signal.biquad(x, [1, 0, 0, 0, 0, 0]), "a0"),
        (lambda x: signal.decode_pcm(x), "dtype=bytes"),
        (lambda x: signal.encode_pcm(x, "ulaw"), "did you mean 'mulaw'"),
        (lambda x: signal.stft(x, 8, 9), "hop of at most"),
        (lambda x: signal.stft(x, 8, 4, window="han"), "did you mean 'hann'"),
        (lambda x: signal.istft(signal.stft(x, 8, 8), 8, 8), "cannot be restored"),
        (lambda x: signal.istft(signal.stft(x, 8, 4), 16, 4), "expected 9 bins"),
        (lambda x: signal.log_mel(x, 16000), r"shape \(bins, 2\)"),
        (lambda x: signal.log_mel(signal.stft(x, 8, 4), 8000, high=8000), "<= 4000 Hz"),
        (lambda x: signal.log_mel(signal.stft(x, 8, 4), "8k"), "rate must be a finite number"),
        (lambda x: signal.log_mel(signal.stft(x, 8, 4), 8000, floor=-80), "a floor from 0 up"),
        (lambda x: signal.log_mel(signal.stft(x, 8, 4), 8000, size=11), "expected 6 bins"),
        (lambda x: signal.log_mel(signal.stft(x, 8, 4).astype(int), 8000), "spectrum of floats"),
        (lambda x: signal.stft(x, 8, 4, window=("kaiser", 5)), "a name, or a window as an array"),
        (lambda x: signal.overlap_add(x, 4), "frames of one length"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(df.GraphError, match=message):
        graph_of(build, (None,))
