"""`python -m benchmarks [ROW...]`: us and our peers, on the same inputs and the same core."""

from __future__ import annotations

import importlib
import importlib.metadata
import platform

import click

from benchmarks.hub import Unavailable
from benchmarks.measure import on_cores
from dataflow.kernels.cpu.target import host

# Each is imported when it is run, so that a missing peer costs only the rows that need it.
ROWS = {
    "step": ("steps", "silero_step"),
    "models": ("steps", "every_model"),
    "clip": ("steps", "clip"),
    "packets": ("runtime", "packets"),
    "telephone": ("runtime", "telephone_packets"),
    "async": ("runtime", "async_nodes"),
    "requests": ("runtime", "requests"),
    "agent": ("agents", "plain"),
    "agent-recorded": ("agents", "recorded"),
    "long": ("runtime", "beside_a_long_call"),
    "batcher": ("shared_calls", "batches"),
    "limit": ("shared_calls", "limit"),
    "churn": ("shared_calls", "churn"),
    "live": ("live", "under_trio"),
    "batch": ("live", "against_one_batch"),
    "aio": ("live", "under_asyncio"),
    "calls": ("calls", "whole_calls"),
    "threads": ("live", "two_threads"),
    "lstm": ("sequences", "lstm"),
    "accumulate": ("sequences", "accumulate"),
    "latency": ("live", "latency"),
    "hold": ("live", "longest_hold"),
    "floor": ("floor", "every_model"),
    "start": ("start", "every_model"),
    "length": ("growth", "clips"),
    "streams": ("growth", "streams"),
    "windows": ("windows", "sliding_sums"),
    "checkpoint": ("windows", "checkpoint_hold"),
    "gru": ("keys", "gru"),
    "kalman": ("keys", "kalman"),
    "keys": ("keys", "growth"),
    "token": ("decoders", "one_stream"),
    "tokens": ("decoders", "eight_streams"),
    "context": ("decoders", "long_context"),
    "prefill": ("decoders", "prefill"),
    "cache": ("decoders", "growth"),
    "start-large": ("decoders", "start_up"),
    "transcript": ("decoders", "transcript"),
    "reply": ("generation", "reply"),
    "reply-int8": ("generation", "reply_in_int8"),
    "apart": ("generation", "eight_streams_apart"),
    "gap": ("generation", "longest_gap"),
    "whisper": ("generation", "whisper"),
    "minilm": ("large", "minilm"),
    "piper": ("large", "piper"),
    "kokoro": ("large", "kokoro"),
    "encoder": ("large", "encoder"),
    "encoder-threads": ("large", "encoder_on_two_threads"),
    "voice": ("voice", "first_sound"),
    "callers": ("voice", "callers"),
    "stack": ("large", "stack"),
    "int8": ("narrow", "int8_tokens"),
    "int4": ("narrow", "four_bit_tokens"),
    "int8-minilm": ("narrow", "minilm"),
    "int8-encoder": ("narrow", "encoder"),
    "int8-kokoro": ("narrow", "kokoro"),
    "smart-turn": ("narrow", "smart_turn"),
    "int8-weights": ("narrow", "int8_weights"),
    "float16": ("narrow", "halves"),
    "narrow-memory": ("narrow", "memory"),
    "narrow-error": ("narrow", "accuracy"),
    "perplexity": ("narrow", "decoder_accuracy"),
    "snapshot": ("snapshots", "small_dicts"),
    "matrices": ("operators", "matrices"),
    "draws": ("operators", "draws"),
}
_CORES = {"threads": 2, "long": 2, "encoder-threads": 2, "voice": 2, "callers": 2}


@click.command(help=f"Time some rows, or all: {', '.join(ROWS)}.")
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
def main(rows: tuple[str, ...]) -> None:
    versions = (
        f"{each.name} {each.version}"
        for name in ("onnxruntime", "tract", "aidge_core", "langgraph")
        for each in importlib.metadata.distributions(name=name)
    )
    machine = f"{host().cpu}, {8 * host().vector_bytes}-bit vectors"
    print(", ".join([machine, f"Python {platform.python_version()}", *versions]))
    print("Median times, ours against the fastest peer's, and the median ratio with its quartiles.")
    for row in rows or ROWS:
        module, function = ROWS[row]
        try:
            with on_cores(_CORES.get(row, 1)) as enough:
                if not enough:
                    raise Unavailable("it needs more cores")
                getattr(importlib.import_module(f"benchmarks.{module}"), function)()
        except Unavailable as reason:
            print(f"{row}: skipped, as {reason}")
        except ModuleNotFoundError as error:
            print(f"{row}: skipped, as {error.name} is missing; pip install -e '.[dev,bench]'")


if __name__ == "__main__":
    main()
