"""Print where Silero VAD hears speech in a clip: python examples/speech_segments.py [AUDIO]"""

import importlib.metadata
import sys
from pathlib import Path

import soundfile
import trio

import dataflow as df
from dataflow import signal

RATE = 16_000
WINDOW, HOP = 576, 512
SHORTEST_PAUSE = 0.25  # seconds
CHUNK = 1600  # samples, as audio might arrive from a microphone; any size gives the same result


def build_graph(rate: int = RATE) -> df.Graph:
    # Importing silero_vad needs torch, so only look up its model file.
    wheel = importlib.metadata.distribution("silero-vad")
    silero = df.load_onnx(
        str(wheel.locate_file("silero_vad/data/silero_vad.onnx")),
        state={"stateN": "state"},
        constants={"sr": RATE},
    )
    graph = df.Graph("speech segments")
    audio = graph.input("audio", shape=(None,), dtype="float32")
    audio = signal.resample(audio, rate, RATE)
    speech = silero(signal.frame(audio, size=WINDOW, hop=HOP)[None])[0, 0]
    _, segments = signal.speech_segments(audio, speech, RATE, min_silence=SHORTEST_PAUSE)
    graph.output("segments", segments)
    return graph


async def detect(program: df.Program, clip: soundfile.SoundFile) -> list[signal.Segment]:
    found = []
    async with df.open_supervisor(program) as supervisor, supervisor.open_stream() as stream:
        while len(chunk := clip.read(CHUNK, dtype="float32", always_2d=True)):
            found += (await stream.step({"audio": chunk.mean(axis=1)}))["segments"]
        found += (await stream.finish())["segments"]
    return found


def main(path: Path) -> None:
    with path.open("rb") as file, soundfile.SoundFile(file) as clip:
        found = trio.run(detect, df.compile(build_graph(clip.samplerate)), clip)
        seconds = clip.frames / clip.samplerate
    print(f"Speech in {path.name} ({seconds:.2f} s):" + ("" if found else " none"))
    for segment in found:
        print(f"{segment.start:7.2f} s to {segment.end:6.2f} s")


if __name__ == "__main__":
    audio = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("speech.wav")
    try:
        main(audio)
    except OSError as error:
        sys.exit(f"{audio}: {error.strerror}; give the path of an audio file")
    except df.DataflowError as error:
        sys.exit(f"{audio}: {error}")
    except soundfile.LibsndfileError as error:
        sys.exit(f"{audio}: {error.error_string} Give a whole WAV, FLAC or Ogg file.")
