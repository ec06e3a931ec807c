"""Streams whose workers die give what they give in one process. The workers are simulated."""

import functools
import os
import random
import threading
import warnings

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow
from dataflow.cluster import WorkerError, log, remote_state
from tests.cluster.simulation import at_random, crash, simulated
from tests.random_graphs import random_recipe
from tests.running import bits, joined, objects, rounds, with_leftovers

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 12)))


@pytest.fixture(params=[1 << 16, 1], ids=["long log", "many keyframes"])
def keyframes(request, monkeypatch):
    monkeypatch.setattr(log, "KEYFRAME_BYTES", request.param)


async def read_all(on, stream, tokens, between=lambda: None, pause=0):
    """Send and read at once, and return each output's tokens."""
    got = {name: [] for name in stream.statistics().unread}

    async def send():
        for feeds in tokens:
            await stream.send(feeds)
            between()
        await stream.end()

    async def read():
        async for name, token in stream:
            got[name].append(token)
            between()
            await on.sleep(pause)

    await on.gather(send, read)
    return got


def fed(values):
    return [{"x": value} for value in values]


@pytest.mark.parametrize("duplex", [False, True], ids=["step", "duplex"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_keep_their_bits(seed, duplex, backend, on_trio, monkeypatch):
    monkeypatch.setattr(log, "KEYFRAME_BYTES", 1 << 16 if seed % 2 else 1)
    recipe, on = random_recipe(seed), on_trio
    program = df.compile(recipe.graph(), backend, capacity=2)
    deaths = at_random(random.Random(seed), 0.7, spared=3)

    async def main():
        async with simulated(on, program, workers=1, loses_answer=deaths) as supervisor:
            async with supervisor.open_stream(parameters=recipe.parameters()) as stream:
                if duplex:
                    return await read_all(on, stream, rounds(recipe.feeds()))
                steps = [await stream.step(feeds) for feeds in rounds(recipe.feeds())]
                return joined(program, [*steps, await stream.finish()])

    here = functools.partial(program.run_static, parameters=recipe.parameters())
    expected, warned = with_leftovers(here, recipe.feeds())
    actual, warned_there = with_leftovers(on, main)
    assert (bits(actual), warned_there) == (bits(expected), warned)


def test_random_numbers_go_on_where_they_were(keyframes, on_trio):
    graph, on = df.Graph(), on_trio
    graph.output("y", flow.random_uniform(graph.input("x", ())))
    program, deaths = df.compile(graph), at_random(random.Random(0), 0.7, spared=3)

    async def main():
        async with simulated(on, program, workers=1, loses_answer=deaths) as supervisor:
            async with supervisor.open_stream(seed=2**63) as stream:
                return joined(program, [await stream.step({"x": 0}) for _ in range(9)])

    assert on(main) == program.run_static({"x": [0] * 9}, seed=2**63)


def test_a_retry_on_a_worker_is_jittered_by_its_streams_seed(on_trio):
    @df.operator(retries=1, fallback=lambda error, x: trio.current_time())
    async def refused(x):
        raise ConnectionError

    def second_attempt(seed):
        async def main():
            async with simulated(on_trio, objects(refused), workers=1) as supervisor:
                async with supervisor.open_stream(seed=seed) as stream:
                    return await stream.step({"x": 0})

        return on_trio(main)

    assert second_attempt(1) == second_attempt(1) != second_attempt(2)


@df.operator(state=("total",))
class SlowSum:
    """Impure, changes its state as it goes, and gives several tokens in each firing."""

    total = 0

    async def __call__(self, x, gain):
        for _ in range(3):
            self.total += x * gain
            await trio.sleep(0.003)
            yield self.total

    async def flush(self):
        for _ in range(6):
            self.total += 1
            await trio.sleep(0.003)
            yield -self.total


@df.operator(state=("total",))
class Spread:
    """Pure, and often stopped within a firing for want of room."""

    total = 0

    def __call__(self, x):
        for _ in range(5):
            self.total += x
            yield self.total

    def flush(self):
        for _ in range(7):
            self.total -= 1
            yield self.total


@df.operator(concurrency=3)
async def overlapping(x):
    await trio.sleep(0.001 * (x % 7))
    yield x
    yield x + 1


@df.operator(state=("seen",))
class WithContext:
    seen = 0

    def __call__(self, x, *, context):
        self.seen += 1
        return x + self.seen * context


def python_graph():
    graph = df.Graph("python")
    x, gain = graph.input("x", dtype=object), graph.parameter("gain", 1, dtype=object)
    graph.output("slow", slow := SlowSum()(x, gain, name="slow"))
    graph.output("spread", overlapping(Spread()(WithContext()(slow), name="spread")))
    memory = flow.memorize(np.int64(0))
    graph.output("cycle", memory.feed(delayed_sum(x, memory.previous)))
    return graph


@df.operator(shape=(), dtype="int64")
async def delayed_sum(x, previous):
    await trio.sleep(0.005)
    return x + previous


@pytest.mark.parametrize("seed", range(3))
def test_firings_in_flight_run_again_and_repeat_no_token(seed, keyframes, on_trio):
    program, on = df.compile(python_graph(), capacity=2), on_trio
    deaths = at_random(random.Random(seed), 0.3)

    async def main():
        async with simulated(on, program, loses_answer=deaths) as supervisor:
            results = []

            async def converse():
                async with supervisor.open_stream(context=10) as stream:
                    results.append(await read_all(on, stream, fed(range(3))))

            await on.gather(converse, converse)
            return results, len(supervisor.cluster.actors)

    results, workers = on(main)
    assert workers > 5
    assert results == [program.run_static({"x": range(3)}, context=10)] * 2


@pytest.mark.parametrize("moment", [0.001, 0.004, 0.007])
def test_a_firing_run_again_keeps_its_parameters_and_a_reset_follows_it(moment, on_trio):
    on, graph = on_trio, df.Graph()
    gain = graph.parameter("gain", 1, dtype=object)
    graph.output("y", SlowSum()(graph.input("x", dtype=object), gain))

    async def main():
        async with simulated(on, df.compile(graph)) as supervisor:
            async with supervisor.open_stream() as stream:
                await stream.send({"x": 1})
                stream.set(gain=100)
                stream.reset()
                await stream.send({"x": 1})
                await on.sleep(0.003 + moment)
                supervisor.cluster.kill(stream.worker)
                return (await stream.finish())["y"][:6]

    assert on(main) == [1, 2, 3, 100, 200, 300]


@pytest.mark.parametrize("node", [Spread(), lambda x: SlowSum()(x, 1)], ids=["pure", "async"])
def test_a_reset_waits_for_a_firing_that_has_no_room_to_run_again(node, on_trio):
    on, program = on_trio, objects(node, capacity=2)

    async def converse(supervisor, kill):
        async with supervisor.open_stream() as stream:
            await stream.step({"x": 100})
            await stream.send({"x": 1})
            await on.sleep(1)
            kill(stream)
            await on.sleep(1)
            stream.reset()
            await on.sleep(1)
            return await stream.finish()

    async def main():
        async with on.open_supervisor(program) as here, simulated(on, program) as there:
            expected = await converse(here, lambda stream: None)
            return expected, await converse(there, lambda s: there.cluster.kill(s.worker))

    expected, actual = on(main)
    assert actual == expected


@df.operator
async def jittered(x):
    await trio.sleep(random.random() * 0.01)
    return x + 1000


@df.operator(state=("seen",))
class History:
    seen = ()

    def __call__(self, x):
        self.seen += (x,)
        return self.seen


@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_a_merge_survives(seed, keyframes, on_trio):
    program, on = objects(lambda x: History()(flow.merge(x, jittered(x))), capacity=3), on_trio
    deaths = at_random(random.Random(seed), 0.4, spared=12)

    async def main():
        async with simulated(on, program, loses_answer=deaths) as supervisor:
            async with supervisor.open_stream() as stream:
                (tokens,) = (await read_all(on, stream, fed(range(30)))).values()
                return tokens, len(supervisor.cluster.actors)

    tokens, workers = on(main)
    assert workers > 3
    assert tokens == [tokens[-1][: n + 1] for n in range(60)]
    assert sorted(tokens[-1]) == [*range(30), *range(1000, 1030)]


@df.operator
def poisoned(x):
    return crash() if x == "poison" else x


@df.operator
async def slowly_poisoned(x):
    await trio.sleep(0.05)
    return crash() if x == "poison" else x


@pytest.mark.parametrize(("node", "crashes"), [(poisoned, 2), (slowly_poisoned, 3)])
def test_a_stream_that_kills_workers_fails_alone(node, crashes, on_trio):
    on, program, results = on_trio, objects(lambda x: History()(node(x))), {}

    async def converse(supervisor, name):
        async with supervisor.open_stream() as stream:
            try:
                for token in (1, 2, name, *range(20)):
                    (results[name],) = (await stream.step({"x": token})).values()
            except WorkerError as error:
                results[name] = error

    async def main():
        async with simulated(on, program) as supervisor:
            names = ["a", "b", "poison", "c", "d", "e"]
            await on.gather(*(functools.partial(converse, supervisor, name) for name in names))
            await on.sleep(1)
            return supervisor.cluster.crashes, len(supervisor.workers), supervisor.statistics()

    crashed, workers, statistics = on(main)
    error = results.pop("poison")
    assert f"has killed {crashes} workers" in str(error)
    assert (crashed, workers, statistics.failed, error.accepted) == (crashes, 2, 1, {"x": 3})
    assert results == {name: [(1, 2, name, *range(20))] for name in "abcde"}


def test_workers_that_die_together_or_in_turn_blame_no_stream(on):
    program = objects(lambda x: History()(x))

    async def main():
        async with simulated(on, program) as supervisor, supervisor.open_stream() as stream:
            for token in range(5):
                for actor in supervisor.cluster.actors:
                    actor.is_dead = True  # unnoticed until its next call
                (got,) = (await stream.step({"x": token})).values()
                await on.sleep(1)
            return got, stream.statistics().nodes["History"].firings

    assert on(main) == ([(0, 1, 2, 3, 4)], 5)


def test_streams_fail_clearly_when_no_worker_can_start(on):
    async def main():
        async with simulated(on, objects(lambda x: x), workers=1) as supervisor:
            async with supervisor.open_stream() as stream:
                supervisor.cluster.refuses_workers = True
                supervisor.cluster.kill(0)
                with pytest.raises(WorkerError, match="no worker is left.*could not start"):
                    await stream.step({"x": 1})

    on(main)


CALLS = []


def note_call(x):
    CALLS.append(x)


@df.operator
async def with_effect(x):
    note_call(x)
    await trio.sleep(1)
    return x


@pytest.mark.parametrize(("grace", "calls"), [(5, [1, 2]), (0.1, [1, 1, 2])])
def test_draining_repeats_only_a_firing_that_outlasts_the_grace(grace, calls, on_trio):
    on = on_trio
    CALLS.clear()

    async def main():
        async with simulated(on, objects(with_effect), grace=grace) as supervisor:
            async with supervisor.open_stream() as stream:
                await stream.send({"x": 1})
                await stream.send({"x": 2})
                await on.sleep(0.2)
                await supervisor.drain(stream.worker)
                assert [(w.number, w.streams) for w in supervisor.workers] == [(1, 1)]
                with pytest.raises(df.UsageError, match="it is the last"):
                    await supervisor.drain(1)
                return await stream.finish()

    assert (list(on(main).values()), CALLS) == ([[1, 2]], calls)


@pytest.mark.parametrize("delay", [0, 0.5], ids=["in a call", "between calls"])
def test_a_worker_that_hangs_is_replaced(delay, on_trio):
    on = on_trio

    async def main():
        async with simulated(on, objects(lambda x: History()(with_effect(x)))) as supervisor:
            async with supervisor.open_stream() as stream:
                await stream.step({"x": 1})
                await on.sleep(1000)  # silence is no fault in a worker that has nothing to say
                assert stream.worker == 0
                await stream.send({"x": 2})
                await on.sleep(delay)
                supervisor.cluster.actors[0].hangs, since = True, on.now()
                outputs = await stream.finish()
                return outputs, on.now() - since, [w.number for w in supervisor.workers]

    outputs, seconds, workers = on(main)
    assert (outputs, workers) == ({"y": [(1, 2)]}, [1, 2])
    assert 60 < seconds < 77


@pytest.mark.parametrize("moment", [0, 0.0005, 0.0015, 0.0025, 0.0035])
def test_a_stream_may_close_as_it_moves(moment, on):
    async def main():
        async with simulated(on, objects(lambda x: x)) as supervisor:

            async def converse():
                async with supervisor.open_stream():
                    opened.set()
                    await on.sleep(moment)

            async def drain():
                await opened.wait()
                await supervisor.drain(0)

            opened = on.event()
            await on.gather(converse, drain)
            await on.sleep(1)
            return [worker.streams for worker in supervisor.workers], supervisor.statistics().failed

    assert on(main) == ([0], 0)


@df.operator
def picky(x):
    return 1 / x


def test_a_failure_survives_its_worker(on_trio):
    on, graph = on_trio, df.Graph()
    x = graph.input("x", dtype=object)
    graph.output("slow", with_effect(x))
    graph.output("picky", picky(x))

    async def main():
        async with simulated(on, df.compile(graph)) as supervisor:
            async with supervisor.open_stream() as stream:
                for token in (1, 0):
                    await stream.send({"x": token})
                await on.sleep(0.5)
                supervisor.cluster.kill(stream.worker)
                with pytest.raises(df.NodeError) as caught:
                    await stream.finish()
                return caught.value

    error = on(main)
    assert (error.node, error.firing, error.accepted) == ("picky", 1, {"x": 2})
    assert error.outputs == {"slow": [1, 0], "picky": [1.0]}
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert "in picky" in error.__cause__.__notes__[-1]


@df.operator(state=("held",))
class Hoarder:
    held = None

    def __call__(self, x, *, context):
        self.held = new_lock() if x == "lock" else x
        return x


def new_lock():
    return threading.Lock()


def test_state_that_cannot_travel_is_warned_of_and_fails_only_on_a_death(on):
    async def main():
        async with simulated(on, objects(lambda x: Hoarder()(x))) as supervisor:
            async with supervisor.open_stream() as stream:
                with pytest.warns(df.RecordingWarning, match="may not survive.*'Hoarder'"):
                    await stream.step({"x": "lock"})
                await stream.step({"x": 1})
                supervisor.cluster.kill(stream.worker)
                with warnings.catch_warnings(action="ignore"):
                    await stream.step({"x": "lock"})
                supervisor.cluster.kill(stream.worker)
                with pytest.raises(WorkerError, match="cannot resume"):
                    await stream.step({"x": 2})

    on(main)


def test_the_log_stays_short(on):
    graph = df.Graph()
    graph.output("y", graph.input("x", (1000,)) * 2)

    async def main():
        async with simulated(on, df.compile(graph, "numpy")) as supervisor:
            async with supervisor.open_stream() as stream:
                for _ in range(100):
                    await stream.step({"x": np.ones(1000, np.float32)})
                    assert sum(map(len, stream._endpoint.state._log[1:])) <= log.KEYFRAME_BYTES

    on(main)


def test_the_log_is_given_up_while_no_keyframe_can_be_taken(on_trio, monkeypatch):
    monkeypatch.setattr(remote_state, "_MOST_LOG_BYTES", most := 100_000)

    def hold(x):
        memory = flow.memorize(None)
        return {"y": memory.feed(df.operator(lambda x, _: object())(x, memory.previous))}

    async def main():
        async with simulated(on_trio, objects(hold)) as supervisor:
            async with supervisor.open_stream() as stream:
                for _ in range(30):
                    await stream.step({"x": bytes(10_000)})
                    assert sum(map(len, stream._endpoint.state._log[1:])) <= 2 * most
                supervisor.cluster.kill(stream.worker)
                with pytest.raises(WorkerError, match="cannot resume.*impossible to store"):
                    await stream.step({"x": b""})

    with pytest.warns(df.RecordingWarning, match="may not survive"):
        on_trio(main)


ANSWERS = []


def next_answer():
    return ANSWERS.pop(0).split()


@df.operator
async def chat(x):
    for word in next_answer():
        await trio.sleep(1)
        yield {"word": word}


@df.operator(state=())
class ChatAtTheEnd:
    async def __call__(self, x):
        return df.NOTHING

    async def flush(self):
        for word in next_answer():
            await trio.sleep(1)
            yield {"word": word}


@pytest.mark.parametrize("node", [chat, ChatAtTheEnd()], ids=["firing", "flush"])
@pytest.mark.parametrize(
    ("second", "expected"),
    [("it is green", "it is green"), ("roses are red", None), ("so is red", None), ("it", None)],
)
def test_two_answers_are_never_spliced(node, second, expected, on_trio, tmp_path):
    on, program, ANSWERS[:] = on_trio, objects(node), ["it is blue", second]

    async def main():
        async with simulated(on, program) as supervisor:
            async with supervisor.open_stream(record=tmp_path / "run.mcap") as stream:
                await stream.send({"x": "what colour?"})
                await stream.end()
                reader = stream.read("y")
                words = [await anext(reader), await anext(reader)]
                for pause in 10, 1:  # the second time, the outcome must survive
                    supervisor.cluster.kill(stream.worker)
                    await on.sleep(pause)
                assert stream.worker is not None
                return words + (await stream.finish())["y"]

    if expected:
        assert " ".join(token["word"] for token in on(main)) == expected
    else:
        with pytest.raises(df.NodeError, match="gave other tokens when it ran again") as raised:
            on(main)
        assert raised.value.outputs == {"y": []}
    report = df.replay(tmp_path / "run.mcap", program)
    assert report.matches


@df.operator(state=("heard",))
class Diary:
    def __init__(self):
        self.heard = []

    async def __call__(self, x):
        self.heard.append(x)
        yield len(self.heard)
        await trio.sleep(1)
        yield self.heard


def test_a_firing_runs_again_from_the_state_before_its_changes_in_place(keyframes, on_trio):
    async def main():
        async with simulated(on_trio, objects(lambda x: Diary()(x)), grace=0.1) as supervisor:
            async with supervisor.open_stream() as stream:
                await stream.step({"x": "a"})
                await stream.send({"x": "b"})
                await on_trio.sleep(0.5)
                await supervisor.drain(stream.worker)
                return await stream.finish()

    assert on_trio(main) == {"y": [2, ["a", "b"]]}
