"""Windows, the STFT and what follows it, against SciPy."""

import numpy as np
import pytest
import scipy.signal

from dataflow import signal
from tests.signal.streaming import noise, streamer

both_backends = pytest.mark.parametrize("backend", ["native", "numpy"])


def as_complex(frames):
    return np.stack(frames).view(np.complex64)[..., 0]


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("kind", ["rectangular", "hann", "hamming", "blackman"])
def test_windows(kind, periodic):
    for size in (1, 2, 33):
        expected = scipy.signal.get_window(kind, size, periodic)
        np.testing.assert_allclose(
            signal.window(kind, size, periodic=periodic), expected, atol=1e-7
        )


@both_backends
@pytest.mark.parametrize(("size", "hop"), [(128, 64), (100, 20), (64, 48)])
def test_a_centred_stft_is_scipys(backend, size, hop):
    run = streamer(lambda x: signal.stft(x, size, hop, center=True), (), backend, as_complex)
    for length in (5 * hop, 5 * hop + 1, 6 * hop - 1):
        x = noise(length)
        *_, expected = scipy.signal.stft(x, nperseg=size, noverlap=size - hop, boundary="even")
        np.testing.assert_allclose(run(x), expected.T * size / 2, atol=1e-5)


def test_a_causal_stft_has_every_frame_that_holds_a_sample():
    x, window = noise(300, 2), scipy.signal.get_window("hamming", 64)
    spectra = streamer(lambda x: signal.stft(x, 64, 16, window=window), (2,), join=as_complex)(x)
    expected = scipy.signal.ShortTimeFFT(window, 16, 1, phase_shift=None).stft(x.T)
    np.testing.assert_allclose(spectra, np.moveaxis(expected, -1, 0), atol=1e-5)


@both_backends
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(
    ("size", "hop", "window", "channels"),
    [
        (128, 64, "sqrt_hann", ()),
        (64, 16, "hann", (2,)),
        (51, 20, "hann", ()),
        (32, 24, "hamming", ()),
    ],
)
def test_the_inverse_returns_every_sample(backend, center, size, hop, window, channels):
    def there_and_back(x):
        shape = {"size": size, "hop": hop, "window": window, "center": center}
        return signal.istft(signal.stft(x, **shape), like=x, **shape)

    run = streamer(there_and_back, channels, backend)
    for length in (1, 2, size // 2, size // 2 + 1, 4 * hop - 1, 4 * hop, 4 * hop + 1):
        x = noise(length, *channels)
        np.testing.assert_allclose(run(x), x, atol=1e-6, strict=True)


@pytest.mark.parametrize("center", [True, False])
def test_without_a_length_the_inverse_ends_with_the_last_hop(center):
    x = noise(100)
    y = streamer(
        lambda x: signal.istft(signal.stft(x, 64, 16, center=center), 64, 16, center=center)
    )(x)
    assert len(y) == 112
    np.testing.assert_allclose(y[:100], x, atol=1e-6)


@pytest.mark.parametrize("hop", [3, 8])
def test_overlap_add(hop):
    frames = noise(5, 8)
    expected = sum(np.pad(frame, (n * hop, (4 - n) * hop)) for n, frame in enumerate(frames))
    y = streamer(lambda x: signal.overlap_add(signal.frame(x, 8), hop))(frames.ravel())
    np.testing.assert_array_equal(y, expected)


def slaney(mel):
    return np.where(mel < 15, mel * 200 / 3, 1000 * 6.4 ** ((mel - 15) / 27))


@both_backends
@pytest.mark.parametrize("scale", ["slaney", "htk"])
def test_log_mel_and_magnitude(backend, scale):
    x = np.pad(noise(600), (0, 600))
    spectra = streamer(lambda x: signal.stft(x, 256, 128), (), backend, as_complex)(x)
    sizes = streamer(lambda x: signal.magnitude(signal.stft(x, 256, 128)), (), backend, np.stack)(x)
    np.testing.assert_allclose(sizes, abs(spectra), rtol=1e-6)
    if scale == "slaney":
        edges = slaney(np.linspace(1.5, 42, 22))
    else:
        mels = np.linspace(*2595 * np.log10(1 + np.array([100, 6400]) / 700), 22)
        edges = 700 * (10 ** (mels / 2595) - 1)
    hertz = np.fft.rfftfreq(256, 1 / 16000)
    filters = np.array([np.interp(hertz, edges[n : n + 3], [0, 1, 0]) for n in range(20)]).T
    filters *= 2 / (edges[2:] - edges[:-2]) if scale == "slaney" else 1

    def build(x):
        return signal.log_mel(signal.stft(x, 256, 128), 16000, 20, low=100, high=6400, scale=scale)

    expected = np.log(np.maximum(abs(spectra) ** 2 @ filters, 1e-10))
    np.testing.assert_allclose(streamer(build, (), backend, np.stack)(x), expected, atol=1e-5)
