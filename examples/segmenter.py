"""Cut 16-bit PCM at 16 kHz into utterances as it arrives: python examples/segmenter.py [WAV]

bytes -> frames -> Silero -> speech segments with pre-roll
"""

import importlib.metadata
import sys
import wave
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import trio

import dataflow as df
from dataflow import signal

RATE = 16_000
WINDOW, HOP = 576, 512
PACKET = 641  # bytes; a packet may even end inside a sample


@attrs.frozen(eq=False)
class Segment:
    start: float
    samples: Any


@df.operator(outputs=("starts", "segments"), state=("hops", "silent", "speaking", "seen"))
class Segmenter:
    """Gives True as speech starts, and the whole utterance once it has ended."""

    def __init__(self, pre_roll: float = 0.2, min_silence: float = 0.3) -> None:
        self.pre_roll, self.min_silence = (round(s * RATE / HOP) for s in (pre_roll, min_silence))
        self.hops: deque[Any] = deque()
        self.speaking = False
        self.silent = self.seen = 0

    def __call__(self, hop: Any, speech: Any) -> Iterator[tuple[Any, Any]]:
        self.hops.append(hop)
        self.seen += 1
        self.silent = 0 if speech else self.silent + 1
        if speech and not self.speaking:
            self.speaking = True
            yield True, df.NOTHING
        elif self.speaking and self.silent >= self.min_silence:
            yield from self.flush()
        elif not self.speaking and len(self.hops) > self.pre_roll:
            self.hops.popleft()

    def flush(self) -> Iterator[tuple[Any, Any]]:
        if self.speaking:
            segment = Segment((self.seen - len(self.hops)) * HOP / RATE, np.concatenate(self.hops))
            self.hops, self.speaking = deque(), False
            yield df.NOTHING, segment


def utterances(graph: df.Graph) -> tuple[df.Value, df.Value]:
    """Give the graph the input `pcm`, and return its starts of speech and its segments."""
    # Importing silero_vad needs torch, so only look up its model file.
    model = importlib.metadata.distribution("silero-vad").locate_file(
        "silero_vad/data/silero_vad.onnx"
    )
    silero = df.load_onnx(str(model), state={"stateN": "state"}, constants={"sr": RATE})
    frames = signal.frame(signal.decode_pcm(graph.input("pcm", dtype=bytes)), WINDOW, HOP)
    speech = silero(frames[None])[0, 0] > graph.parameter("threshold", 0.5)
    segmenter: Any = Segmenter()  # type checkers ignore what a decorator makes of a class
    starts, segments = segmenter(frames[-HOP:], speech, name="segmenter")
    return starts, segments


async def main(path: Path) -> None:
    with wave.open(str(path)) as clip:
        if (clip.getframerate(), clip.getnchannels(), clip.getsampwidth()) != (RATE, 1, 2):
            sys.exit(f"{path}: expected 16-bit mono at {RATE} Hz; convert it first")
        pcm = clip.readframes(clip.getnframes())
    graph = df.Graph("segmenter")
    graph.output("segments", utterances(graph)[1])

    async def send() -> None:
        for start in range(0, len(pcm), PACKET):
            await stream.send({"pcm": pcm[start : start + PACKET]})
        await stream.end()

    async with (
        df.open_supervisor(df.compile(graph)) as supervisor,
        supervisor.open_stream() as stream,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(send)
        async for segment in stream.read("segments"):
            print(f"{segment.start:.2f} s to {segment.start + len(segment.samples) / RATE:.2f} s")


if __name__ == "__main__":
    audio = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("speech.wav")
    try:
        trio.run(main, audio)
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"{audio}: cannot read it ({error}); give a 16-bit WAV file")
