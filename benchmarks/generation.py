"""`flow.generate` on SmolLM2 and Whisper, beside loops around onnxruntime, and CTranslate2."""

from __future__ import annotations

import functools
import importlib
import json
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import trio

import dataflow as df
from benchmarks import hub, peers
from benchmarks.measure import Side, Stopwatch, race, report, settle
from benchmarks.models import LISTING
from benchmarks.narrowing import narrowed
from benchmarks.whisper_peer import whisper_by_hand
from dataflow import flow
from dataflow.graph.types import Array


class Request(NamedTuple):
    arrives: float
    """In seconds from the start."""
    prompt: Array
    tokens: int


def _request(arrives: float, length: int, count: int) -> Request:
    return Request(arrives, np.random.default_rng(length).integers(10, 9000, length), count)


_ONE = [_request(0, 32, 64)]
_EIGHT = [
    _request(0.1 * number, *sizes)
    for number, sizes in enumerate(
        [(24, 64), (48, 32), (12, 48), (64, 24), (32, 56), (16, 40), (40, 16), (20, 64)]
    )
]


def _int8_file() -> Path:
    return narrowed(hub.path_of("smollm2"), "smollm2", "_quantized")


@functools.cache
def _program(path: Path) -> df.Program:
    graph = df.Graph("reply")
    prompt, count = graph.input("prompt", (None,), "int64"), graph.parameter("count", 1)
    graph.output("ids", flow.generate(df.load_decoder(path), prompt, max_tokens=count)[0])
    return df.compile(graph)


def _serve(path: Path, requests: Sequence[Request]) -> list[list[tuple[int, float]]]:
    """Each request's ids, with the times at which they were read."""
    replies: list[list[tuple[int, float]]] = [[] for _ in requests]

    async def one(supervisor: df.Supervisor, number: int) -> None:
        arrives, prompt, count = requests[number]
        await trio.sleep(arrives)
        async with supervisor.open_stream(parameters={"count": count}) as stream:
            await stream.send({"prompt": prompt})
            await stream.end()
            async for _, token in stream:
                replies[number].append((int(token), time.perf_counter()))

    async def main() -> None:
        async with df.open_supervisor(_program(path)) as supervisor, trio.open_nursery() as nursery:
            for number in range(len(requests)):
                nursery.start_soon(one, supervisor, number)

    trio.run(main)
    return replies


def _ours(path: Path, requests: Sequence[Request]) -> list[list[int]]:
    return [[token for token, _ in reply] for reply in _serve(path, requests)]


def _continuous(path: Path, requests: Sequence[Request]) -> list[list[int]]:
    """onnxruntime's best: a newcomer is prefilled alone, and then joins the batch, padded."""
    session, start = peers.session(path), time.perf_counter()
    ports = [port for port in session.get_inputs() if port.name.startswith("past")]
    names = [port.name for port in ports]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in names)]
    empty = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in ports]

    def step(ids: Array, mask: Array, caches: Sequence[Array]) -> tuple[Array, list[Array]]:
        positions = mask.cumsum(1)[:, -ids.shape[1] :] - 1
        feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        logits, *presents = session.run(wanted, feeds | dict(zip(names, caches, strict=True)))
        return logits[:, -1].argmax(-1), presents

    def stacked(parts: Sequence[Array], axis: int) -> Array:
        longest = max(part.shape[axis] for part in parts)
        whole = [(0, 0)] * parts[0].ndim
        pads = ([*whole[:axis], (longest - x.shape[axis], 0), *whole[axis + 1 :]] for x in parts)
        return np.concatenate(list(map(np.pad, parts, pads)))

    replies: list[list[int]] = [[] for _ in requests]
    waiting, active, caches = deque(range(len(requests))), list[int](), empty
    mask = np.ones((0, 0), np.int64)
    while waiting or active:
        if waiting and (not active or requests[waiting[0]].arrives <= time.perf_counter() - start):
            arrives, prompt, _ = requests[number := waiting.popleft()]
            time.sleep(max(0, start + arrives - time.perf_counter()))
            ids, own = step(prompt[None], ones := np.ones((1, len(prompt)), np.int64), empty)
            caches = [stacked(x, 2) for x in zip(caches, own, strict=True)] if active else own
            mask = stacked([mask, ones], 1) if active else ones
            active.append(number)
            replies[number].append(int(ids[0]))
        else:
            mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
            ids, caches = step(np.array([replies[n][-1:] for n in active]), mask, caches)
            for number, token in zip(active, ids.tolist(), strict=True):
                replies[number].append(token)
        rows = [row for row, n in enumerate(active) if len(replies[n]) < requests[n].tokens]
        if len(rows) < len(active):
            first = int(mask[rows].any(0).argmax())
            active, mask = [active[row] for row in rows], mask[rows, first:]
            caches = [cache[rows, :, first:] for cache in caches]
    return replies


@functools.cache
def _generator() -> tuple[Any, list[str]]:
    if not hub.CTRANSLATE2.exists():
        raise hub.Unavailable("SmolLM2 is not converted; benchmarks/hub.py says how")
    make = importlib.import_module("ctranslate2").Generator
    words = json.loads((hub.CTRANSLATE2 / "vocabulary.json").read_text())
    return make(str(hub.CTRANSLATE2), compute_type="int8", intra_threads=1), words


def _in_batches(requests: Sequence[Request], *, waits_for_all: bool) -> list[list[int]]:
    """CTranslate2 lets a finished reply leave its batch, but lets nobody join."""
    (generator, words), start = _generator(), time.perf_counter()
    replies: list[list[int]] = []
    while rest := requests[len(replies) :]:
        time.sleep(max(0, start + rest[-waits_for_all].arrives - time.perf_counter()))
        batch = [each for each in rest if each.arrives <= time.perf_counter() - start]
        made: list[list[int]] = [[] for _ in batch]

        def is_done(step: Any, made: Any = made, batch: Any = batch) -> bool:
            made[step.batch_id].append(step.token_id)
            return bool(len(made[step.batch_id]) >= batch[step.batch_id].tokens)

        prompts = [[words[token] for token in each.prompt] for each in batch]
        generator.generate_batch(
            prompts, max_length=1024, end_token=[], include_prompt_in_result=False, callback=is_done
        )
        replies += made
    return replies


def _side(work: Callable[[], list[list[int]]], *, same_ids: bool) -> Side:
    """In int8, each runtime rounds in its own way, so only the lengths can agree."""

    def side(stopwatch: Stopwatch) -> list[int]:
        with stopwatch:
            replies = work()
        return [x for ids in replies for x in ids] if same_ids else list(map(len, replies))

    return side


def _race(
    title: str, path: Path, requests: Sequence[Request], **others: Callable[..., Any]
) -> None:
    def side(work: Callable[..., list[list[int]]], *first: Path) -> Side:
        return _side(lambda: work(*first, requests), same_ids=path == hub.path_of("smollm2"))

    theirs = {"onnxruntime": side(_continuous, path)} | {n: side(f) for n, f in others.items()}
    found = race(side(_ours, path), theirs, 2 if others else 5, 0)
    report(title, found, sum(each.tokens for each in requests))


def reply() -> None:
    _race("SmolLM2, 64 ids after 32, for each", hub.path_of("smollm2"), _ONE)


def reply_in_int8() -> None:
    _race("SmolLM2 in int8, 64 ids after 32, for each", _int8_file(), _ONE)


def eight_streams_apart() -> None:
    others: dict[str, Callable[..., Any]] = {
        "CTranslate2": functools.partial(_in_batches, waits_for_all=False),
        "CTranslate2 in one batch": functools.partial(_in_batches, waits_for_all=True),
    }
    _race("SmolLM2 in int8, 8 streams apart, for each id", _int8_file(), _EIGHT, **others)
    _generator.cache_clear()  # its thread would abort the process, if it were left until exit


def longest_gap() -> None:
    for title, path in ("float32", hub.path_of("smollm2")), ("int8", _int8_file()):
        _serve(path, [_request(0, 32, 2)])
        settle()
        (alone,) = _serve(path, [_request(0, 32, 32)])
        usual, gaps = statistics.median(np.diff([at for _, at in alone])), []
        for _round in range(3):
            requests = [_request(0, 32, 100), _request(10 * usual, 1000, 1)]
            talker, [(_, answered)] = _serve(path, requests)
            assert answered < talker[-1][1]
            gaps.append(np.diff([at for _, at in talker]).max())
        longest = statistics.median(gaps)
        print(
            f"SmolLM2 in {title}, beside a prompt of 1,000: the longest gap is "
            f"{1e3 * longest:.1f} ms, or {longest / usual:.1f} times the usual {1e3 * usual:.1f} ms"
        )


def whisper() -> None:
    """The example's graph, from samples to ids."""
    example = importlib.import_module("examples.transcribe")
    folder = LISTING.parent.parent / "audio"
    clips = [soundfile.read(path, dtype="float32")[0] for path in sorted(folder.glob("*.wav"))]
    if not clips:
        raise hub.Unavailable(f"there are no clips in {folder}")
    graph = df.Graph("whisper")
    graph.output("ids", example.whisper(graph.input("samples", (None,), "float32"))[0])
    program = df.compile(graph)

    ours = _side(lambda: [trio.run(program.run, {"samples": clips})["ids"]], same_ids=True)
    theirs = _side(lambda: list(map(whisper_by_hand, clips)), same_ids=True)
    report("Whisper-tiny, a clip to its ids", race(ours, {"onnxruntime": theirs}, 5, 0), len(clips))
