"""A prompt's logits have the same bits however it is cut, and whoever shares its calls."""

import functools

import numpy as np
import pytest

import dataflow as df
from dataflow.actors import batching
from dataflow.kernels.cpu.frames import FramedKernel
from tests.generation.decoders import greedy, logits_after, prompt_of
from tests.generation.programs import chat, ids_of, llm

PROMPT = prompt_of(70)


@functools.cache
def program():
    graph = df.Graph()
    ids, positions = (graph.input(name, (None,), "int64") for name in ("ids", "positions"))
    graph.output("logits", llm()(ids, positions))
    return df.compile(graph)


def steps(prompt, cuts):
    parts = zip(np.split(prompt, cuts), np.split(np.arange(len(prompt)), cuts), strict=True)
    return [{"ids": ids, "positions": positions} for ids, positions in parts]


def bits(outputs):
    return np.concatenate([row for each in outputs for row in each["logits"]]).tobytes()


@functools.cache
def whole():
    with program().open_static_stream() as stream:
        outputs = stream.step(*steps(PROMPT, []))
    np.testing.assert_allclose(outputs["logits"][0][-1], logits_after(PROMPT), atol=1e-4)
    return bits([outputs])


@pytest.fixture
def lanes(monkeypatch):
    """How many streams each shared call of a region has had."""
    counts, run = [], FramedKernel.run

    def counting(kernel, lanes, *rest):
        counts.append(len(lanes))
        return run(kernel, lanes, *rest)

    monkeypatch.setattr(FramedKernel, "run", counting)
    return counts


@pytest.mark.parametrize("cuts", [[1], [16, 32, 48, 64], [3, 4, 37, 69], range(1, 70)], ids=len)
def test_in_pieces_and_after_a_reset(cuts):
    with program().open_static_stream() as stream:
        stream.step(*steps(prompt_of(9), []))
        stream.reset()
        assert bits(map(stream.step, steps(PROMPT, list(cuts)))) == whole()


def test_across_a_snapshot_and_in_a_replay(tmp_path):
    first, *rest = steps(PROMPT, [33, 34])
    with program().open_static_stream() as stream:
        before, snapshot = stream.step(first), stream.snapshot()
        assert bits([before, *map(stream.step, rest)]) == whole()
    with program().open_static_stream(restore=snapshot, record=tmp_path / "rest.mcap") as stream:
        assert bits([before, *map(stream.step, rest)]) == whole()
    report = df.replay(tmp_path / "rest.mcap", program())
    assert report.matches
    assert bits([before, report.outputs]) == whole()


def test_beside_any_batch_mates(on, lanes):
    found = []

    async def one(supervisor, cuts):
        async with supervisor.open_stream() as stream:
            found.append(bits([await stream.step(each) for each in steps(PROMPT, cuts)]))

    async def main():
        async with on.open_supervisor(program()) as supervisor:
            every = (list(range(size, len(PROMPT), size)) for size in (1, 2, 5, 16, 23))
            await on.gather(*(functools.partial(one, supervisor, cuts) for cuts in every))

    on(main, virtual=False)
    assert found == [whole()] * 5
    assert max(lanes) > 1


@pytest.mark.parametrize("is_long", [False, True], ids=["on the loop", "on a thread"])
def test_streams_join_and_leave_between_tokens(on, lanes, is_long, monkeypatch):
    if is_long:
        monkeypatch.setattr(batching.Batcher, "_is_long", lambda self, estimate: True)
    prompts, found = [prompt_of(length) for length in (3, 200, 17, 40, 1)], {}

    async def one(supervisor, seed):
        async with supervisor.open_stream(
            parameters={"temperature": seed / 2}, seed=seed
        ) as stream:
            found[seed] = ids_of(await stream.step({"x": prompts[seed]}))

    async def main():
        async with on.open_supervisor(chat()) as supervisor:
            await on.gather(*(functools.partial(one, supervisor, n) for n in range(len(prompts))))

    on(main, virtual=False)
    assert max(lanes) > 1
    assert list(found)[-1] == 1  # the long prompt has held nobody up
    assert found[0] == greedy(prompts[0], 12)
    for seed, ids in found.items():
        options = {"parameters": {"temperature": seed / 2}, "seed": seed}
        assert ids == ids_of(chat().run_static({"x": [prompts[seed]]}, **options))
