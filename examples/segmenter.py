"""Cut 16-bit PCM at 16 kHz into utterances as it arrives: python examples/segmenter.py [WAV]

bytes -> frames -> Silero -> speech segments with padding
"""

import importlib.metadata
import sys
import wave
from pathlib import Path

import trio

import dataflow as df
from dataflow import signal

RATE = 16_000
WINDOW, HOP = 576, 512
PACKET = 641  # bytes; a packet may even end inside a sample


def build_graph() -> df.Graph:
    # Importing silero_vad needs torch, so only look up its model file.
    model = importlib.metadata.distribution("silero-vad").locate_file(
        "silero_vad/data/silero_vad.onnx"
    )
    silero = df.load_onnx(str(model), state={"stateN": "state"}, constants={"sr": RATE})
    graph = df.Graph("segmenter")
    audio = signal.decode_pcm(graph.input("pcm", dtype=bytes))
    speech = silero(signal.frame(audio, WINDOW, HOP)[None])
    threshold = graph.parameter("threshold", 0.5)
    _, segments = signal.speech_segments(
        audio, speech, RATE, threshold=threshold, min_silence=0.4, padding=0.2
    )
    graph.output("segments", segments)
    return graph


async def main(path: Path) -> None:
    with wave.open(str(path)) as clip:
        if (clip.getframerate(), clip.getnchannels(), clip.getsampwidth()) != (RATE, 1, 2):
            sys.exit(f"{path}: expected 16-bit mono at {RATE} Hz; convert it first")
        pcm = clip.readframes(clip.getnframes())

    async def send() -> None:
        for start in range(0, len(pcm), PACKET):
            await stream.send({"pcm": pcm[start : start + PACKET]})
        await stream.end()

    async with (
        df.open_supervisor(df.compile(build_graph())) as supervisor,
        supervisor.open_stream() as stream,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(send)
        async for segment in stream.read("segments"):
            print(f"{segment.start:.2f} s to {segment.end:.2f} s")


if __name__ == "__main__":
    audio = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("speech.wav")
    try:
        trio.run(main, audio)
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"{audio}: cannot read it ({error}); give a 16-bit WAV file")
