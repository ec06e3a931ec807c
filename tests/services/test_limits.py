"""`df.Limit`, and `concurrency=` behind a slow call. The clock is virtual where no thread runs."""

import copy
import functools
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dataflow as df
from dataflow import testing
from tests.cluster.simulation import simulated
from tests.running import objects


class Api:
    """Notes when each call began, and the most that were in flight."""

    def __init__(self, on, seconds=lambda x: 0.01):
        self.on, self.seconds, self.starts, self.open, self.most = on, seconds, [], 0, 0

    def node(self, **options):
        @df.operator(**options)
        async def call(x):
            self.starts.append((self.on.now(), x))
            self.open += 1
            self.most = max(self.most, self.open)
            try:
                await self.on.sleep(self.seconds(x))
            finally:
                self.open -= 1
            return x

        return call

    def most_in_a_second(self):
        times = np.array([time for time, _ in self.starts])
        return max(np.searchsorted(times, times + 1, "right") - np.arange(len(times)))


async def whole(supervisor, tokens):
    async with supervisor.open_stream() as stream:
        for token in tokens:
            await stream.send({"x": token})
        assert (await stream.finish())["y"] == list(tokens)


def streams(on, program, feeds):
    """Run them all at once. Gives the nodes' statistics."""

    async def main():
        async with on.open_supervisor(program) as supervisor:
            await on.gather(*(functools.partial(whole, supervisor, each) for each in feeds))
            return supervisor.statistics().nodes

    return on(main)


def is_idle(limit):
    return (limit.in_flight, limit.waiting) == (0, 0)


def test_nodes_and_streams_share_a_limit_and_its_waits_are_no_part_of_a_timeout(on):
    api, limit = Api(on, lambda x: 1), df.Limit(concurrency=5)
    call = api.node(limit=limit, concurrency=4, timeout=1.5)
    nodes = streams(on, objects(lambda x: call(call(x, name="a"), name="b")), [range(4)] * 20)
    assert (api.most, len(api.starts), is_idle(limit)) == (5, 160, True)
    assert api.starts[-1][0] - api.starts[0][0] == pytest.approx(31)
    assert (nodes["a"].errors, nodes["a"].limit_waits) == (0, 75)
    assert nodes["a"].limit_seconds == pytest.approx(nodes["a"].seconds - 80, abs=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_a_rate_is_reached_and_never_exceeded(on, seed):
    rng = random.Random(seed)
    api, limit = Api(on, lambda x: rng.random() * 0.2), df.Limit(per_second=40, concurrency=9)
    streams(on, objects(api.node(limit=limit, concurrency=3)), [range(16)] * 25)
    assert (api.most_in_a_second(), api.most) == (40, 9)
    assert api.starts[-1][0] - api.starts[0][0] < 400 / 40


@pytest.mark.parametrize(("rate", "seconds"), [(0.25, 12), (2.9, 1)])
def test_a_rate_need_not_be_whole(on, rate, seconds):
    api = Api(on)
    streams(on, objects(api.node(limit=df.Limit(per_second=rate))), [range(4)])
    assert seconds <= api.starts[-1][0] - api.starts[0][0] <= seconds * 1.03


@pytest.mark.parametrize("bound", [{"concurrency": 1}, {"per_second": 1}])
def test_a_busy_stream_starves_no_other(on, bound):
    api = Api(on, lambda x: 1)
    program = objects(api.node(limit=df.Limit(**bound), concurrency=50))

    async def main():
        async def late():
            await on.sleep(2.5)
            await whole(supervisor, "ab")

        async with on.open_supervisor(program) as supervisor:
            await on.gather(lambda: whole(supervisor, range(50)), late)

    on(main)
    first, *others = (x for _, x in api.starts)  # trio starts tasks in an order of its own
    assert (others.pop(5), others.pop(3)) == ("b", "a")
    assert others == [x for x in range(50) if x != first]


def test_every_attempt_counts_and_a_backoff_holds_no_place(on):
    starts, limit = [], df.Limit(concurrency=1, per_second=2)

    @df.operator(limit=limit, concurrency=2, retries=3, retry_if=lambda error: 0.25)
    async def flaky(x):
        starts.append((on.now(), x))
        if x == 0 and len(starts) < 5:
            raise ConnectionError
        return x

    streams(on, objects(flaky), [[0, 1]])
    times = [time - starts[0][0] for time, _ in starts]
    assert times == pytest.approx([0, 0, 1.01, 1.26, 2.02])


@pytest.mark.parametrize("bound", [{"concurrency": 1}, {"per_second": 1}])
def test_a_cancelled_wait_gives_its_place_back(on, bound):
    api, limit = Api(on, lambda x: 1), df.Limit(**bound)

    async def main():
        async def client(x, after, patience):
            await on.sleep(after)
            with on.within(patience):
                await whole(supervisor, [x])

        clients = [("first", 0, 9), ("gone", 0.1, 0.5), ("too", 0.2, 0.1), ("last", 0.25, 9)]
        async with on.open_supervisor(objects(api.node(limit=limit))) as supervisor:
            await on.gather(*(functools.partial(client, *each) for each in clients))

    on(main)
    assert [x for _, x in api.starts] == ["first", "last"]
    assert api.starts[1][0] - api.starts[0][0] == pytest.approx(1, abs=0.02)
    assert is_idle(limit)


def test_clients_that_leave_at_any_moment_leave_nothing_behind(on):
    rng, limit = random.Random(0), df.Limit(concurrency=3, per_second=20)
    api = Api(on, lambda x: rng.choice([0, 0.1]))

    async def main():
        async def client():
            with on.within(rng.choice([0, 0.1, 0.2, 1.01, 2.02, 100])):
                await whole(supervisor, range(3))

        async with on.open_supervisor(objects(api.node(limit=limit, concurrency=2))) as supervisor:
            tasks = on.tasks()
            await on.gather(*[client] * 100)
            assert (on.tasks(), is_idle(limit)) == (tasks, True)

    on(main)
    assert (api.most, api.most_in_a_second()) == (3, 20)


def test_a_sink_that_waits_its_turn_is_not_stuck(on):
    written = []

    @df.operator(outputs=(), limit=df.Limit(per_second=0.1))
    async def write(x):
        written.append(x)

    async def main():
        async with on.stream(objects(write)) as stream:
            for x in range(3):
                await stream.send({"x": x})

    on(main)
    assert written == [0, 1, 2]


@pytest.mark.parametrize("overlap", [1, 3])
def test_a_generator_cannot_deadlock_with_its_reader_over_the_last_place(run, overlap):
    limit, calls = df.Limit(concurrency=1), []

    @df.operator(limit=limit, concurrency=overlap, fallback=lambda error, x: "cut")
    async def words(x):
        calls.append(x)
        try:
            for number in range(20):
                yield x, number
            raise ConnectionError
        finally:
            calls.remove(x)

    @df.operator(limit=limit)
    def spell(word):
        assert not calls
        return word

    out = run(objects(lambda x: spell(words(x)), capacity=2), {"x": list("abc")})
    assert out["y"] == [word for x in "abc" for word in (*((x, n) for n in range(20)), "cut")]
    assert is_idle(limit)


def test_a_generator_that_read_ahead_replays(on, tmp_path):
    limit = df.Limit(concurrency=1)

    @df.operator(limit=limit, fallback=lambda error, x: -1)
    async def count(x):
        for number in range(x):
            yield number
        raise ConnectionError

    program = objects(lambda x: df.operator(abs, limit=limit)(count(x)), capacity=2)
    out = on(lambda: on.run(program, {"x": [9, 7]}, record=tmp_path / "a.mcap"))
    report = df.replay(tmp_path / "a.mcap", program)
    assert (report.matches, report.outputs, len(out["y"])) == (True, out, 18)


def test_a_limited_generator_still_waits_for_a_slow_reader(on):
    made = []

    @df.operator(limit=df.Limit(concurrency=1))
    async def endless(x):
        while True:
            made.append(x)
            yield x

    async def main():
        async with on.stream(objects(endless, capacity=4)) as stream:
            await stream.send({"x": 1})
            await on.sleep(10)

    on(main)
    assert len(made) <= 5


def test_threads_and_loops_share_a_limit_in_real_time():
    limit, lock, counts = df.Limit(concurrency=2), threading.Lock(), [0]

    def work(x):
        with lock:
            counts.append(counts[-1] + 1)
        time.sleep(0.002)
        with lock:
            counts.append(counts[-1] - 1)
        return x

    async def awaited(x):
        return work(x)

    nodes = [
        df.operator(work, limit=limit),
        df.operator(work, limit=limit, blocking=True),
        df.operator(work, limit=limit, blocking=True, concurrency=3),
        df.operator(awaited, limit=limit),
    ]
    programs = [objects(node) for node in nodes]
    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(lambda program: program.run_static({"x": range(10)}), programs):
            assert out == {"y": list(range(10))}
    assert (max(counts), is_idle(limit)) == (2, True)


def test_a_rate_outlasts_the_run_and_its_loop():
    @df.operator(limit=df.Limit(per_second=2))
    async def stamp(x):
        return time.monotonic()

    first, _, third = (objects(stamp).run_static({"x": [0]})["y"][0] for _ in range(3))
    assert third - first >= 1


def test_an_abandoned_thread_keeps_its_place_until_it_returns():
    limit, may_return = df.Limit(concurrency=2), threading.Event()
    options = {"limit": limit, "blocking": True, "timeout": 0.05, "fallback": lambda error, x: None}
    program = objects(df.operator(lambda x: may_return.wait(), **options))
    assert (program.run_static({"x": [1]}), limit.in_flight) == ({"y": [None]}, 1)
    may_return.set()
    while limit.in_flight:
        time.sleep(0.001)


def test_a_limit_is_one_limit_however_it_is_copied(on):
    api, limit = Api(on), df.Limit(per_second=1)
    assert pickle.loads(pickle.dumps(limit)) is copy.deepcopy(limit) is limit
    data = pickle.dumps(df.Limit(concurrency=3))
    assert pickle.loads(data) is pickle.loads(data) is not limit
    assert repr(pickle.loads(data)) == "df.Limit(concurrency=3)"
    streams(on, objects(api.node(limit=limit)), [range(2)])
    streams(on, objects(api.node(limit=limit)), [range(1)])  # another virtual clock starts afresh
    assert api.starts[2][0] == api.starts[0][0]


def test_replay_and_simulation_do_not_wait_for_a_limit(on, tmp_path):
    calls = []
    program = objects(df.operator(lambda x: calls.append(x), limit=df.Limit(per_second=0.001)))
    on(lambda: on.run(program, {"x": range(3)}, record=tmp_path / "a.mcap"))
    assert (df.replay(tmp_path / "a.mcap", program).matches, calls) == (True, [0, 1, 2])
    testing.simulate(program, {"x": range(3)}, lambda out: len(out["y"]) == 3, runs=3)


def test_a_workers_waits_are_in_the_statistics(on):
    program = objects(df.operator(lambda x: x, limit=df.Limit(per_second=1)))

    async def main():
        async with simulated(on._loop, program, workers=1) as supervisor:
            await whole(supervisor, range(3))
            (counts,) = supervisor.statistics().nodes.values()
            assert (counts.limit_waits, counts.limit_seconds) == (2, pytest.approx(2.02, 0.01))

    on(main)


@pytest.mark.parametrize(
    "bounds",
    [
        {},
        *({"concurrency": n} for n in (0, 1.5, True, "2")),
        *({"per_second": n} for n in (0, -1, np.nan, np.inf, "2")),
    ],
)
def test_a_limit_out_of_range_is_refused(bounds):
    with pytest.raises(df.GraphError, match=next(iter(bounds), "neither")):
        df.Limit(**bounds)


def test_a_limit_that_cannot_apply_is_refused():
    async def relay(xs):
        yield xs

    with pytest.raises(df.GraphError, match="takes a df.Limit, got 5"):
        df.operator(abs, limit=5)
    with pytest.raises(df.GraphError, match="streaming node .* limit="):
        df.operator(relay, streaming=True, limit=df.Limit(concurrency=1))


def test_concurrency_is_kept_up_behind_a_slow_call(on):
    api = Api(on, lambda x: 0.3 if x % 20 == 0 else 0.01)
    program = objects(api.node(concurrency=8), capacity=1024)
    assert on(lambda: on.run(program, {"x": range(200)})) == {"y": list(range(200))}
    assert (api.most, api.starts[-1][0] - api.starts[0][0] < 0.6) == (8, True)


@pytest.mark.parametrize(("size", "most"), [(1, 16), (1 << 20, 4)])
def test_results_that_wait_for_their_turn_are_bounded_like_a_channel(on, size, most):
    started = []

    @df.operator(concurrency=3)
    async def call(x):
        started.append(on.now())
        await on.sleep(100 if x == 0 else 0.01 + x / 1e4)
        return bytes(size)

    program = objects(call, capacity=16, capacity_bytes=4 << 20)
    assert len(on(lambda: on.run(program, {"x": range(40)}))["y"]) == 40
    assert sum(time < started[0] + 100 for time in started) == most + 2


def test_no_call_starts_after_one_that_has_failed(on):
    started = []

    @df.operator(concurrency=2)
    async def call(x):
        started.append(x)
        await on.sleep(100 if x == 0 else 1)
        return 1 / (x - 3)

    with pytest.raises(df.NodeError) as caught:
        on(lambda: on.run(objects(call), {"x": range(40)}))
    assert (sorted(started), len(caught.value.outputs["y"])) == ([0, 1, 2, 3], 3)
