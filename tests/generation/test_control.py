"""Backpressure, interrupts, resets, snapshots and recordings, in mid-reply."""

import gc
import random
import threading

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from dataflow.cluster import log
from dataflow.kernels.cpu import appending
from dataflow.recording import container
from dataflow.server import Application
from tests.cluster.simulation import at_random, simulated
from tests.generation.decoders import decoder, greedy, prompt_of, random_weights
from tests.generation.programs import chat, graph_for, ids_of, llm, read
from tests.server.serving import in_thread

FIRST, SECOND = prompt_of(37), prompt_of(5)
WARM = {"parameters": {"temperature": 1.0}, "seed": 3}


def test_a_reader_that_is_behind_holds_generation_back(on):
    async def main():
        async with on.stream(chat(capacity=2, max_tokens=500)) as stream:
            await stream.send({"x": SECOND})
            ids, _ = await read(stream, 3)
            await on.sleep(1)
            return ids, stream.statistics().nodes["llm/sample"].firings

    assert on(main) == (greedy(SECOND, 3), 3 + 2 + 1)


@pytest.mark.parametrize("remember", [True, False])
def test_an_interrupt_keeps_the_ids_made(on, backend, remember, tmp_path):
    program = chat(backend, capacity=2, remember=remember)

    async def main():
        async with on.stream(program, record=tmp_path / "call.mcap") as stream:
            stream.interrupt("llm")  # before anything has fired
            await stream.send({"x": FIRST})
            heard = await read(stream, 3)
            await on.sleep(1)  # two more are made, and never read
            stream.interrupt("llm")
            await on.sleep(1)
            assert stream.statistics().unread == {"ids": 0, "last": 0}
            await stream.send({"x": SECOND})
            return heard, await read(stream, 12)

    heard, (ids, last) = on(main)
    assert heard == (greedy(FIRST, 3), [False] * 3)
    assert ids == greedy((FIRST + greedy(FIRST, 5)) * remember + SECOND, 12)
    assert last == [False] * 11 + [True]
    assert df.replay(tmp_path / "call.mcap", chat(capacity=2, remember=remember), rtol=1e-4).matches


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_an_interrupt_within_a_step_loses_nothing_of_the_prompt(on_trio, steps):
    """The prompt has three pieces. One state has been fed when it comes, and the others not."""
    on = on_trio

    @df.operator(shape=(None,), dtype="int64")
    async def slowly(ids):
        await on.sleep(1)
        return ids

    def model(ids, positions):
        count = flow.memorize(np.int64(0))
        count.feed(count.previous + df.ops.size(ids))
        return llm()(slowly(ids), count.previous + positions - positions[0])

    async def main():
        async with on.stream(
            df.compile(graph_for(model, max_tokens=4, remember=True, piece_size=16), "numpy")
        ) as s:
            await s.send({"x": FIRST})
            await on.sleep(steps - 0.5)
            s.interrupt("llm")
            return ids_of(await s.step({"x": SECOND}))

    assert on(main) == greedy(FIRST + greedy(FIRST, max(0, steps - 3)) + SECOND, 4)


def test_a_graph_interrupts_from_above_and_other_state_is_reset(on_trio):
    graph, on = df.Graph(), on_trio
    prompt = flow.buffer(graph.input("x", (None,), "int64"), 4) + 0
    ids, _ = flow.generate(llm(), prompt, max_tokens=12, remember=True)
    count = flow.memorize(np.int64(0))
    graph.output("ids", ids)
    graph.output("last", count.feed(count.previous + 1 + 0 * ids) > 1)
    flow.interrupt(prompt.node.path, when=graph.input("cut", (), bool))

    async def main():
        async with on.stream(df.compile(graph)) as stream:
            first = ids_of(await stream.step({"x": FIRST}))
            await stream.step({"cut": True})
            return first, await stream.step({"x": SECOND})

    first, second = on(main)
    assert ids_of(second) == greedy(FIRST + first + SECOND, 12)
    assert second["last"][:2] == [False, True]


def test_a_reset_waits_for_the_reply_and_then_forgets(on, backend):
    async def main():
        async with on.stream(chat(backend, capacity=2, remember=True), **WARM) as stream:
            replies = []
            for count in 3, 12, 12:
                await stream.send({"x": SECOND})
                ids, _ = await read(stream, count)
                stream.reset()
                replies.append(ids + (await read(stream, 12 - count))[0])
            with pytest.raises(df.GraphError, match="name the generate itself"):
                stream.reset("llm/model")
            return replies

    assert on(main) == [ids_of(chat().run_static({"x": [SECOND]}, **WARM))] * 3


@pytest.mark.parametrize(("here", "there"), [("native", "numpy"), ("numpy", "native")])
def test_a_snapshot_in_mid_reply_does_not_wait_for_its_end(on, here, there):
    options = {"capacity": 2, "remember": True, "max_tokens": 20}
    before, taken = [], []

    async def main():
        async with on.stream(chat(here, **options), **WARM) as stream:

            async def listen():
                while not taken:
                    with on.within(1):
                        before.append(await anext(stream))

            async def store():
                taken.extend([await stream.snapshot(), len(before)])

            await stream.send({"x": FIRST})
            before.extend([await anext(stream) for _ in range(6)])
            await on.gather(listen, store)
        async with on.stream(chat(there, **options), restore=taken[0]) as stream:
            return await stream.step({"x": SECOND})

    after = ids_of(on(main))
    ids = [int(token) for name, token in before[: taken[1]] if name == "ids"]
    assert len(ids) < 10
    assert ids + after == ids_of(chat(**options).run_static({"x": [FIRST, SECOND]}, **WARM))


def test_a_replay_names_the_model_whose_weight_has_changed(on_trio, tmp_path):
    on = on_trio

    async def main():
        async with on.open_supervisor(chat(remember=True)) as supervisor:

            async def call(prompt=SECOND, **options):
                async with supervisor.open_stream(**WARM, **options) as stream:
                    await stream.step({"x": prompt})
                    await stream.step({"x": SECOND})

            await on.gather(call, lambda: call(FIRST, record=tmp_path / "call.mcap"), call)

    on(main)
    assert df.replay(tmp_path / "call.mcap", chat(remember=True)).matches
    weights = random_weights()
    weights["1.up"][3, 5] += 10
    model = df.load_decoder(decoder(weights=weights))
    changed = df.compile(graph_for(model, max_tokens=12, temperature=[0.0], remember=True))
    assert df.replay(tmp_path / "call.mcap", changed).divergence.node == "llm/logits"


def test_a_flight_recording_starts_in_mid_reply(on, tmp_path):
    flight, program = df.FlightRecorder(tmp_path / "last.mcap", 4), chat(capacity=2, remember=True)

    async def main():
        async with on.stream(program, record=flight, **WARM) as stream:
            await stream.send({"x": FIRST})
            await stream.send({"x": SECOND})
            for _ in range(24):
                await read(stream, 1)
                await on.sleep(1)

    on(main)
    report = df.replay(flight.save(), program)
    assert report.matches
    assert 0 < len(report.outputs["ids"]) < 12


def test_a_large_cache_is_written_off_the_loop(on, tmp_path, monkeypatch):
    def model(ids, positions):
        cache = flow.memorize(np.zeros((0, 1 << 16), np.float32), shape=(None, 1 << 16))
        rows = ids.astype("float32")[:, None] + np.zeros(1 << 16, np.float32)
        return cache.feed(df.ops.concatenate([cache.previous, rows]))[-1, :8]

    threads, write = set(), container.ContainerWriter.write

    def noting(writer, payload):
        threads.add(threading.get_ident())
        write(writer, payload)

    monkeypatch.setattr(container.ContainerWriter, "write", noting)
    flight = df.FlightRecorder(tmp_path / "failure.mcap", max_bytes=2000)
    program = df.compile(graph_for(model, max_tokens=30, remember=True))

    with pytest.raises(df.NodeError, match="empty"):
        on(lambda: on.run(program, {"x": [[1], []]}, record=flight), virtual=False)
    assert len(threads - {threading.get_ident()}) == len(threads) == 1
    assert flight.saved[0].stat().st_size > 1 << 20
    report = df.replay(flight.saved[0], program)
    assert report.matches
    assert "empty" in str(report.error)


def live_caches():
    return sum(type(each) is appending.Storage for each in gc.get_objects())


def test_the_cache_is_freed_by_a_replys_end_and_by_leaving(on_trio):
    on = on_trio

    def storages():
        return sum(type(each) is appending.Storage for each in gc.get_objects())

    async def main():
        async with on.stream(chat(capacity=2)) as stream:
            await stream.send({"x": FIRST})
            await read(stream, 12)
            counts = [live_caches()]
            await stream.send({"x": FIRST})
            await read(stream, 2)
            counts.append(live_caches())
        return [*counts, live_caches()]

    gc.collect()
    gc.disable()
    try:
        others = live_caches()
        assert [count - others for count in on(main)] == [0, 5, 0]
    finally:
        gc.enable()


@pytest.mark.parametrize("keyframe_bytes", [1 << 16, 1])
def test_a_reply_outlives_its_workers(on_trio, keyframe_bytes, monkeypatch):
    monkeypatch.setattr(log, "KEYFRAME_BYTES", keyframe_bytes)
    on, deaths = on_trio, at_random(random.Random(0), 0.7, spared=3)
    program, feeds = chat(capacity=2), {"x": [FIRST, SECOND]}

    async def main():
        async with simulated(on, program, workers=1, loses_answer=deaths) as supervisor:
            async with supervisor.open_stream(**WARM) as stream:
                for prompt in feeds["x"]:
                    await stream.send({"x": prompt})
                return await read(stream, 24)

    assert on(main)[0] == ids_of(program.run_static(feeds, **WARM))


def test_a_client_reads_and_interrupts():
    application = Application({"chat": chat(max_tokens=10**6)})
    with in_thread(application) as server, server.stream("chat") as talk:

        def ids(count):
            heard = (each for each in iter(talk.hear, None) if each["name"] == "ids")
            return [next(heard)["data"] for _ in range(count)]

        for prompt in FIRST, SECOND:
            talk.say("send", inputs={"x": prompt})
            assert ids(5) == greedy(prompt, 5)
            talk.say("interrupt", node="llm")
            while talk.hear()["type"] != "interrupt":
                pass
        assert talk.finish() == []
