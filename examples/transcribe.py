"""Transcribe English speech with Whisper: python examples/transcribe.py [AUDIO]

It needs the `models` extra, and downloads 150 MB on its first run.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import soundfile
import trio
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import dataflow as df
from dataflow import flow, ops, signal

REPOSITORY = "Xenova/whisper-tiny.en"
RATE = 16_000
CLIP = 30 * RATE  # Whisper always hears this many samples
WINDOW, HOP = 400, 160


def fetch(name: str) -> str:
    return hf_hub_download(REPOSITORY, name)


@df.meta_operator
def log_mel(samples: df.Value) -> df.Value:
    """Whisper's features, of shape (1, 80, 3000), for the first 30 s of each token."""
    clip = ops.concatenate([samples, np.zeros(CLIP, np.float32)])[:CLIP].reshape(CLIP)
    # Every window is a run of blocks, so a few strided slices give all of them at once.
    block = math.gcd(WINDOW, HOP)
    blocks = np.pad(clip, WINDOW // 2, mode="reflect").reshape(-1, block)
    parts = [blocks[n :: HOP // block][: CLIP // HOP] for n in range(WINDOW // block)]
    frames = ops.concatenate(parts, 1) * signal.window("hann", WINDOW).astype(np.float32)
    bels = signal.log_mel(ops.rfft(frames), RATE, 80) / math.log(10)
    return ((ops.maximum(bels, bels.max() - 8) + 4) / 4).T[None]


@df.meta_operator
def whisper(samples: df.Value) -> tuple[df.Value, df.Value]:
    """For each token of samples at 16 kHz, the ids of its words, and which one is the last."""
    config = json.loads(Path(fetch("generation_config.json")).read_text())
    start = [config["decoder_start_token_id"], config["no_timestamps_token_id"]]
    encoder = df.load_onnx(fetch("onnx/encoder_model.onnx"))
    decoder = df.load_decoder(fetch("onnx/decoder_model_merged.onnx"), context=config["max_length"])

    def words_only(ids: df.Value, positions: df.Value, heard: df.Value) -> df.Value:
        """Whisper's makers rule out the ids that stand for noises and symbols."""
        logits = decoder(ids, positions, encoder_hidden_states=heard)
        is_allowed = ~np.isin(np.arange(logits.shape[-1] or 0), config["suppress_tokens"])
        return ops.where(is_allowed, logits, -np.inf)

    heard = encoder(log_mel(samples))[0]
    stop, most = config["eos_token_id"], config["max_length"] // 2
    return flow.generate(words_only, start, stop=[stop], max_tokens=most, heard=heard)


def build_graph(rate: int = RATE) -> df.Graph:
    graph = df.Graph("transcribe")
    audio = signal.resample(graph.input("audio", shape=(None,), dtype="float32"), rate, RATE)
    ids, last = whisper(signal.frame(audio, size=CLIP, hop=CLIP))
    graph.output("ids", flow.collect(ids, until=last))
    return graph


async def transcribe(clip: soundfile.SoundFile) -> None:
    """Print a line for each 30 s, as soon as it is made."""
    tokenizer = Tokenizer.from_file(fetch("tokenizer.json")).compile()
    program = df.compile(build_graph(clip.samplerate))

    def show(outputs: dict[str, list[np.ndarray]]) -> None:
        for ids in outputs["ids"]:
            print(tokenizer.decode([int(each) for each in ids]).strip())

    async with df.open_supervisor(program) as supervisor, supervisor.open_stream() as stream:
        while len(chunk := clip.read(clip.samplerate, dtype="float32", always_2d=True)):
            show(await stream.step({"audio": chunk.mean(axis=1)}))
        show(await stream.finish())


if __name__ == "__main__":
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("speech.wav")
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            trio.run(transcribe, sound)
    except soundfile.LibsndfileError as error:
        sys.exit(f"{path}: {error.error_string} Give a whole WAV, FLAC or Ogg file.")
    except (OSError, df.DataflowError) as error:
        sys.exit(f"{path}: {error}")
