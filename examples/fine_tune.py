"""Fine-tune Silero VAD for noise: python examples/fine_tune.py [TRAINING_AUDIO TEST_AUDIO]

The targets are model-labelled: they are what the original model says of the clean speech. With no
arguments, speech.wav is cut into two clips. The result is written to silero_tuned.onnx.
"""

import importlib.metadata
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

import dataflow as df
from dataflow import ops, signal

RATE = 16_000
WINDOW, HOP = 576, 512
LAST_LAYERS = ["16k/encoder.3.*", "16k/decoder.*"]
NOISE_DECIBELS = 10  # how much louder the noise is than the speech
TRUNCATION = 16  # frames between updates; no gradient goes further back
EPOCHS = 10
RESULT = "silero_tuned.onnx"

Samples = NDArray[np.float32]


def load(path: str, trainable: list[str]) -> Any:
    return df.load_onnx(
        path, state={"stateN": "state"}, constants={"sr": RATE}, trainable=trainable
    )


def build_graph(student: Any, teacher: Any) -> df.Graph:
    """The cross-entropy of the student on noisy audio, against the teacher on the clean audio."""
    graph = df.Graph("fine-tuning")
    clean, noise = graph.input("clean", shape=(None,)), graph.input("noise", shape=(None,))
    target = teacher(signal.frame(clean, WINDOW, HOP)[None], name="teacher")
    speech = student(signal.frame(clean + noise, WINDOW, HOP)[None], name="student")
    likelihood = target * ops.log(speech + 1e-6) + (1 - target) * ops.log(1 - speech + 1e-6)
    graph.output("loss", -likelihood.sum())
    return graph


def with_noise(clip: Samples, rng: np.random.Generator) -> dict[str, Samples]:
    """The clip after a random pause, so that time alone does not tell where speech is."""
    clean = np.pad(clip, (int(rng.integers(RATE)), RATE // 2))
    level = clip.std() * 10 ** (NOISE_DECIBELS / 20)
    return {"clean": clean, "noise": rng.normal(0, level, len(clean)).astype(np.float32)}


def mean_loss(program: df.Program, clip: Samples, weights: dict[str, Any]) -> float:
    rng = np.random.default_rng(0)  # the same noise each time
    feeds = [{name: [x] for name, x in with_noise(clip, rng).items()} for _ in range(8)]
    return float(
        np.mean([np.mean(program.run_static(f, parameters=weights)["loss"]) for f in feeds])
    )


def train_once(program: df.Program, audio: dict[str, Samples], optimizer: df.Adam) -> None:
    tape, length = df.Tape(wrt=optimizer.weights), TRUNCATION * HOP
    with program.open_static_stream(parameters=optimizer.weights, tapes=[tape]) as stream:
        for start in range(0, len(audio["clean"]) - length + 1, length):
            stream.step({name: x[start : start + length] for name, x in audio.items()})
            gradients = tape.backward("loss", seed=1 / TRUNCATION)
            tape.unchain()  # the LSTM keeps its state
            stream.set(**optimizer.step(df.clip_gradients(gradients, norm=1)))


def main(training: Samples, test: Samples) -> None:
    # Importing silero_vad needs torch, so only look up its model file.
    wheel = importlib.metadata.distribution("silero-vad")
    path = str(wheel.locate_file("silero_vad/data/silero_vad.onnx"))
    student = load(path, LAST_LAYERS)
    graph = build_graph(student, teacher=load(path, []))
    program, optimizer = df.compile(graph), df.Adam(graph.defaults, learning_rate=5e-4)
    rng = np.random.default_rng(1)
    print("Loss against model-labelled targets, on the clip that is not trained on:")
    for epoch in range(EPOCHS + 1):
        if epoch:
            train_once(program, with_noise(training, rng), optimizer)
        if epoch % 5 == 0:
            print(f"after {epoch:2} epochs: {mean_loss(program, test, optimizer.weights):.3f}")
    student.save(RESULT, optimizer.weights)
    print(f"Wrote {RESULT}")


def read(path: str | Path) -> Samples:
    try:
        with open(path, "rb") as file:
            samples, rate = soundfile.read(file, dtype="float32")
    except (OSError, soundfile.LibsndfileError) as error:
        sys.exit(f"{path}: cannot read it ({error}); give a WAV, FLAC or Ogg file")
    if rate != RATE or samples.ndim != 1 or len(samples) < RATE:
        sys.exit(
            f"{path}: expected a second or more of mono at {RATE} Hz, got shape {samples.shape} "
            f"at {rate} Hz; convert it with `sox IN -r {RATE} -c 1 OUT`"
        )
    return np.asarray(samples)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        main(read(sys.argv[1]), read(sys.argv[2]))
    elif len(sys.argv) == 1:
        whole = read(Path(__file__).with_name("speech.wav"))
        main(whole[: 4 * RATE], whole[4 * RATE :])
    else:
        sys.exit(__doc__)
