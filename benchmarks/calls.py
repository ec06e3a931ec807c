"""Whole telephone calls: mu-law packets, resampled, denoised, and searched for speech."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import soxr

import dataflow as df
from benchmarks import live, models, peers
from benchmarks.measure import Side, Stopwatch, race, report
from benchmarks.models import HOP, RATE, ROOT_HANN, SIZE
from dataflow import signal
from dataflow.graph.types import Array

_CALLS, _PACKETS = 16, 100
LINE_RATE, _PACKET_BYTES = 8000, 160
_WINDOW, _STRIDE = 512, 256
_COMPARED = 50
"""The two resamplers hold back different amounts, so the last few results are not compared."""


def _mu_law() -> Array:
    """The sample that each byte stands for."""
    code = 255 - np.arange(256)
    size = ((code % 16 * 8 + 132) << (code // 16 % 8)) - 132
    return (np.where(code >= 128, -size, size) / 32768).astype(np.float32)


MU_LAW = _mu_law()


def _judge(probability: Array) -> tuple[float, bool]:
    return float(probability[0, 0]), bool(probability[0, 0] > 0.5)


def _program() -> df.Program:
    graph, denoiser = df.Graph("call"), models.public()["gtcrn"]
    narrow = signal.decode_pcm(graph.input("x", dtype=bytes), "mulaw")
    spectra = signal.stft(
        signal.resample(narrow, LINE_RATE, RATE), _WINDOW, _STRIDE, window=ROOT_HANN
    )
    clean = denoiser(spectra[None, :, None])[0, :, 0]
    audio = signal.istft(clean, _WINDOW, _STRIDE, window=ROOT_HANN)
    graph.output("y", df.operator(_judge)(models.silero()(signal.frame(audio, SIZE, HOP)[None])))
    return df.compile(graph)


class _Call:
    """The same, as one writes it around onnxruntime."""

    def __init__(self, peer: peers.Peer) -> None:
        self._resample = soxr.ResampleStream(LINE_RATE, RATE, 1, "float32").resample_chunk
        self._denoise, self._detect = peer(models.public()["gtcrn"]), peer(models.silero())
        self._noisy = np.zeros(_WINDOW - _STRIDE, np.float32)
        self._clean = np.zeros(SIZE - HOP, np.float32)
        self._overlap: Array | None = None

    def __call__(self, packet: bytes) -> list[tuple[float, bool]]:
        wide = self._resample(MU_LAW[np.frombuffer(packet, np.uint8)])
        self._noisy = np.concatenate([self._noisy, wide])
        while len(self._noisy) >= _WINDOW:
            self._add_frame(self._noisy[:_WINDOW])
            self._noisy = self._noisy[_STRIDE:]
        results = []
        while len(self._clean) >= SIZE:
            results.append(_judge(self._detect(self._clean[None, :SIZE])))
            self._clean = self._clean[HOP:]
        return results

    def _add_frame(self, frame: Array) -> None:
        spectrum = np.fft.rfft(frame * ROOT_HANN).view(np.float32).reshape(1, -1, 1, 2)
        clean = np.fft.irfft(self._denoise(spectrum).reshape(-1).view(np.complex64)) * ROOT_HANN
        if self._overlap is not None:
            self._clean = np.concatenate([self._clean, self._overlap + clean[:_STRIDE]])
        self._overlap = clean[_STRIDE:]


def _packets() -> list[list[bytes]]:
    count = _CALLS * 10 + _PACKETS
    narrow = soxr.resample(models.speech(2 * count * _PACKET_BYTES), RATE, LINE_RATE)
    codes = abs(narrow[:, None] - MU_LAW).argmin(axis=1).astype(np.uint8)
    packets = [row.tobytes() for row in codes.reshape(count, _PACKET_BYTES)]
    return [packets[10 * call : 10 * call + _PACKETS] for call in range(_CALLS)]


def whole_calls() -> None:
    loop, packets = live.ASYNCIO, _packets()
    served = live.tasks(loop, live.our_streams(loop, _program()), packets)

    def probabilities(results: Any) -> list[float]:
        return [probability for probability, _ in itertools.islice(results, _COMPARED)]

    def ours(stopwatch: Stopwatch) -> object:
        return list(map(probabilities, served(stopwatch)))

    def theirs(peer: peers.Peer) -> Side:
        side = live.tasks(
            loop, live.peer_streams(loop.checkpoint, functools.partial(_Call, peer)), packets
        )
        return lambda stopwatch: [probabilities(itertools.chain(*call)) for call in side(stopwatch)]

    # The two resamplers' filters differ near 4 kHz, which moves a doubtful frame's probability.
    found = race(ours, {"soxr, NumPy and onnxruntime": theirs(peers.bound)}, 3, tolerance=0.1)
    report("16 whole calls through aio, for each packet", found, _CALLS * _PACKETS)
