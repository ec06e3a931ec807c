"""The voice agent of examples/voice_agent.py, beside its models chained by hand."""

from __future__ import annotations

import functools
import itertools
import json
import statistics
from time import process_time
from typing import Any

import numpy as np
import soxr
import trio
from piper.phoneme_ids import phonemes_to_ids
from tokenizers import Tokenizer

import dataflow as df
from benchmarks import peers
from benchmarks.decoders import Loop
from benchmarks.measure import Stopwatch, race, report, resident
from benchmarks.whisper_peer import whisper_by_hand
from dataflow.graph.types import Array
from examples import pretrained, transcribe, voice_agent
from examples.voice_agent import END_OF_TURN, HOP, PADDING, RATE, WINDOW

_QUESTION = "What is the capital of France?"
_THREADS = 2
_QUIET = np.array([0, 1, 0], np.float32)
"""Piper's scales with no noise, so that both sides make the same sound."""
_PLAIN = {"temperature": 0.0, "scales": _QUIET}
_PERIOD, _PATIENCE = 12.0, 3.0
"""Each caller asks once in so many seconds, and should hear the answer begin within so many."""


class _Chain:
    """One caller's first turn, around onnxruntime with a pool of so many threads for each model."""

    def __init__(self, threads: int) -> None:
        self._threads, self._espeak = threads, voice_agent.espeak()
        voice, config = pretrained.piper()
        self._voice, self._config = (
            peers.session(voice, threads=threads),
            json.loads(config.read_bytes()),
        )
        self._chat = pretrained.smollm2() / "model.onnx"
        files = transcribe.fetch("tokenizer.json"), str(self._chat.with_name("tokenizer.json"))
        self._heard, self._said = (Tokenizer.from_file(file).compile() for file in files)
        self._template = voice_agent.ChatMl(self._said)
        self._ends = voice_agent.ids_matching(voice_agent.SENTENCE_END, self._said)

    def speak(self, text: str) -> Array:
        (phonemes,) = self._espeak.phonemize(self._config["espeak"]["voice"], text)
        ids = phonemes_to_ids(phonemes, self._config["phoneme_id_map"])
        feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": _QUIET}
        return np.ravel(self._voice.run(None, feeds)[0])

    def first_sound(self, utterance: Array) -> Array:
        words = self._heard.decode(whisper_by_hand(utterance, self._threads)).strip()
        ids = self._template.prompt(self._template.encode(words), is_first=True)
        loop, position, sentence = Loop(self._chat, threads=self._threads), 0, list[int]()
        while not (sentence and self._ends[sentence[-1]]):
            positions = np.arange(position, position := position + len(ids))
            logits = loop.step({"input_ids": np.array([ids]), "position_ids": positions[None]})
            sentence += (ids := [int(logits.argmax())])
        return self.speak(self._said.decode(sentence).strip())


@functools.cache
def _question() -> tuple[Array, Array]:
    """The audio up to the hop that settles the end of speech, and the utterance in it."""
    said = soxr.resample(_Chain(1).speak(_QUESTION), 22_050, RATE)
    audio, scores = np.pad(said, RATE), list[float]()
    state, padded = np.zeros((2, 1, 128), np.float32), np.pad(audio, (WINDOW - HOP, 0))
    for start in range(0, len(audio) - HOP, HOP):
        feeds = {
            "input": padded[None, start : start + WINDOW],
            "state": state,
            "sr": np.array(RATE),
        }
        score, state = peers.session(pretrained.silero()).run(None, feeds)
        scores.append(score.item())
    start = HOP * int(np.flatnonzero(np.array(scores) >= 0.5)[0])
    end = HOP * int(np.flatnonzero(np.array(scores) >= 0.35)[-1] + 1)
    settled = end + HOP * (1 + -(-round(END_OF_TURN * RATE) // HOP))
    return audio[:settled], audio[start - round(PADDING * RATE) : end + round(PADDING * RATE)]


@functools.cache
def _program() -> df.Program:
    return df.compile(voice_agent.build_graph())


def first_sound(threads: int = _THREADS) -> None:
    audio, utterance = _question()

    async def call(supervisor: df.Supervisor, stopwatch: Stopwatch) -> Any:
        async with supervisor.open_stream(parameters=_PLAIN) as stream:
            await stream.send({"audio": audio[:-HOP]})
            await trio.sleep(0.1)  # for Silero, which a live call has kept up with
            with stopwatch:
                await stream.send({"audio": audio[-HOP:]})
                sound = await anext(stream.read("speech"))
            stream.interrupt("reply")
        await trio.sleep(0.1)  # the step in hand is not to run on in the peer's time
        return sound

    def by_hand(chain: _Chain, stopwatch: Stopwatch) -> Array:
        with stopwatch:
            return chain.first_sound(utterance)

    def work(supervisor: df.Supervisor) -> None:
        theirs = {"onnxruntime": functools.partial(by_hand, _Chain(threads))}
        found = race(lambda watch: trio.from_thread.run(call, supervisor, watch), theirs, 7, 0.02)
        report("The voice agent, end of speech to first sound", found, 1)

    async def main() -> None:
        async with df.open_supervisor(_program(), threads=threads) as supervisor:
            await trio.to_thread.run_sync(work, supervisor)

    trio.run(main)


async def _crowd(supervisor: df.Supervisor, count: int) -> list[float]:
    """Callers ask in real time, evenly out of step. Gives each one's wait for the first sound."""
    (audio, _), began, waits = _question(), trio.current_time(), list[float]()
    answered = trio.Event()

    async def talk(stream: df.Stream, start: float) -> None:
        hops = itertools.chain(audio.reshape(-1, HOP), itertools.repeat(np.zeros_like(audio[:HOP])))
        for number, hop in enumerate(hops, 1):
            await trio.sleep_until(start + number * HOP / RATE)
            await stream.send({"audio": hop})

    async def caller(start: float) -> None:
        async with supervisor.open_stream() as stream, trio.open_nursery() as nursery:
            nursery.start_soon(talk, stream, start)
            await anext(stream.read("speech"))
            waits.append(trio.current_time() - start - len(audio) / RATE)
            if len(waits) == count:
                answered.set()
            async for _ in stream:
                pass

    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(caller, began + number * _PERIOD / count)
        await answered.wait()
        nursery.cancel_scope.cancel()
    return waits


async def _cost_of_a_caller(supervisor: df.Supervisor) -> float:
    """The processor's time for one period: listening all through it, and one whole answer."""
    audio, seconds = np.zeros(round(_PERIOD * RATE / HOP) * HOP, np.float32), []
    audio[: len(_question()[0])] = _question()[0]
    for _ in range(5):
        async with supervisor.open_stream() as stream:
            began = process_time()
            steps = [await stream.step({"audio": hop}) for hop in audio.reshape(-1, HOP)]
            seconds.append(process_time() - began)
            assert any(step["speech"] for step in steps)
            held = len(await stream.snapshot())
    print(
        f"A caller who asks every {_PERIOD:g} s takes {(cost := statistics.median(seconds)):.2f} s "
        f"of a core for that, and then holds {held / 2**20:.1f} MiB, in {resident() >> 20} MiB"
    )
    return cost


def callers() -> None:
    async def main() -> None:
        async with df.open_supervisor(_program()) as supervisor:  # a helper thread would spin
            most = _THREADS * _PERIOD / await _cost_of_a_caller(supervisor)
        async with df.open_supervisor(_program(), threads=_THREADS) as supervisor:
            for count in (max(1, round(share * most)) for share in (0.5, 0.75, 1)):
                waits = await _crowd(supervisor, count)
                print(
                    f"{count:>2} callers hear the first sound after {statistics.median(waits):.2f} "
                    f"s, and at worst {max(waits):.2f} s, in {resident() >> 20} MiB",
                    flush=True,
                )
                if max(waits) > _PATIENCE:
                    return

    trio.run(main)
