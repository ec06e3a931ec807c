"""Denoise speech from WAV to WAV, with GTCRN or with the two stages of DTLN.

    python examples/denoise.py noisy.wav clean.wav gtcrn.onnx
    python examples/denoise.py noisy.wav clean.wav model_1.onnx model_2.onnx

From a folder that holds the models, the command runs the same graphs on any audio:

    dataflow run examples/denoise.py:gtcrn noisy.flac --mono -o clean.wav

The models are in github.com/Xiaobin-Rong/gtcrn (stream/onnx_models) and github.com/breizhn/DTLN
(pretrained_model).
"""

import argparse
import sys
from pathlib import Path

import soundfile

import dataflow as df
from dataflow import ops, signal

RATE = 16_000
CHUNK = RATE // 10  # any size gives the same result


def gtcrn(path: str = "gtcrn.onnx") -> df.Graph:
    """The model cleans one frame of a centred STFT at a time."""
    model = df.load_onnx(path, state="auto")
    graph = df.Graph("gtcrn")
    noisy = graph.input("noisy", shape=(None,), sample_rate=RATE)
    spectrum = signal.stft(noisy, 512, 256, window="sqrt_hann", center=True)
    enhanced = model(spectrum[None, :, None])[0, :, 0]
    clean = signal.istft(enhanced, 512, 256, window="sqrt_hann", center=True, like=noisy)
    graph.output("clean", clean, sample_rate=RATE)
    return graph


def dtln(first: str = "model_1.onnx", second: str = "model_2.onnx") -> df.Graph:
    """The first stage masks a block's spectrum, and the second works on the masked samples."""
    masker, refiner = (df.load_onnx(path, state="auto") for path in (first, second))
    graph = df.Graph("dtln")
    noisy = graph.input("noisy", shape=(None,), sample_rate=RATE)
    spectrum = signal.stft(noisy, 512, 128, window="rectangular")
    mask = masker(signal.magnitude(spectrum)[None, None])[0, 0]
    block = refiner(ops.irfft(spectrum * mask[:, None])[None, None])[0, 0]
    # The first block starts 384 samples before the audio does.
    clean = signal.trim(signal.overlap_add(block, 128), skip=512 - 128, like=noisy)
    graph.output("clean", clean, sample_rate=RATE)
    return graph


def denoise(program: df.Program, noisy_path: Path, clean_path: Path) -> None:
    with noisy_path.open("rb") as file, soundfile.SoundFile(file) as noisy:
        if (noisy.samplerate, noisy.channels) != (RATE, 1):
            sys.exit(f"{noisy_path}: expected mono at {RATE} Hz; `dataflow run` converts others")
        with (
            soundfile.SoundFile(clean_path, "x", RATE, 1, "FLOAT", format="WAV") as clean,
            program.open_static_stream() as stream,
        ):
            for chunk in noisy.blocks(CHUNK, dtype="float32"):
                for samples in stream.step({"noisy": chunk})["clean"]:
                    clean.write(samples)
            for samples in stream.finish()["clean"]:
                clean.write(samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Denoise 16 kHz mono speech.")
    parser.add_argument("noisy", type=Path)
    parser.add_argument("clean", type=Path, help="a new WAV file")
    parser.add_argument("model", help="GTCRN, or the first stage of DTLN")
    parser.add_argument("second", nargs="?", help="the second stage of DTLN")
    given = parser.parse_args()
    try:
        built = dtln(given.model, given.second) if given.second else gtcrn(given.model)
        denoise(df.compile(built), given.noisy, given.clean)
    except (df.DataflowError, OSError, soundfile.LibsndfileError) as error:
        sys.exit(str(error))
