"""No accepted token is lost as a block is left, and a run ends when its feeds cannot matter."""

import asyncio
import itertools

import pytest

import dataflow as df
from dataflow import aio, flow
from tests.running import WAYS, objects

whole_runs = pytest.mark.parametrize("run", [w for n, w in WAYS.items() if n.startswith("run")])


def slow_sink(on, seen, seconds=1):
    @df.operator(outputs=())
    async def store(x):
        await on.sleep(seconds(x) if callable(seconds) else seconds)
        seen.append(x)

    return store


@pytest.mark.parametrize("ends", [False, True])
def test_leaving_waits_for_sinks_for_as_long_as_they_make_progress(on, ends):
    seen = []

    async def main():
        async with on.stream(objects(slow_sink(on, seen))) as stream:
            for number in range(40):
                await stream.send({"x": number})
            if ends:
                await stream.end()

    on(main)
    assert seen == list(range(40))


def test_a_stuck_sink_raises_with_the_count_after_the_grace(on):
    seen = []
    program = objects(slow_sink(on, seen, lambda x: 1e9 if x == 3 else 1))

    async def send_and_leave():
        async with on.stream(program) as stream:
            for number in range(10):
                await stream.send({"x": number})

    async def main():
        with pytest.raises(df.UndeliveredError, match=r"7 token.*'store'.*5 s.*grace=") as caught:
            await send_and_leave()
        assert (caught.value.count, seen, on.now()) == (7, [0, 1, 2], pytest.approx(8))

    on(main)


def test_an_exception_leaves_at_once(on):
    seen = []

    async def fail():
        async with on.stream(objects(slow_sink(on, seen))) as stream:
            await stream.send({"x": 0})
            raise KeyError

    async def main():
        with pytest.raises(KeyError):
            await fail()
        assert (seen, on.now()) == ([], 0)

    on(main)


def test_unread_outputs_and_their_slow_nodes_hold_up_no_sink(on):
    seen = []

    @df.operator
    async def never(x):
        await on.sleep(1e9)

    def build(x):
        slow_sink(on, seen)(spread := flow.repeat(x, 100))
        return {"unread": spread, "stuck": never(spread)}

    async def main():
        async with on.stream(objects(build)) as stream:
            await stream.send({"x": 0})
            await stream.send({"x": 1})

    on(main)
    assert seen == [0] * 100 + [1] * 100


def test_a_source_stops_unless_accepted_tokens_need_it(on):
    pairs, ticks = [], []

    @df.operator
    async def count(given):
        for number in itertools.count():
            await on.sleep(0.1)
            given.append(number)
            yield number

    given = []

    def build(x):
        slow_sink(on, pairs)(df.operator(lambda a, b: (a, b))(x, count([])))
        slow_sink(on, ticks)(flow.merge(count(given), x))

    async def main():
        async with on.stream(objects(build)) as stream:
            await on.sleep(0.55)
            for letter in "abcdefgh":
                await stream.send({"x": letter})

    on(main)
    assert pairs == [(letter, number) for number, letter in enumerate("abcdefgh")]
    assert ticks == [*given, *"abcdefgh"] == [*range(5), *"abcdefgh"]


def batches(seen):
    store = df.operator(outputs=())(lambda batch: seen.append(batch))
    return objects(lambda x: store(flow.collect(x, df.operator(lambda x: x == ".")(x))))


def test_what_nodes_hold_is_flushed_to_the_sinks(on):
    seen = []

    async def main():
        async with on.stream(batches(seen)) as stream:
            await stream.step({"x": "a"})

    on(main)
    with batches(seen).open_static_stream() as stream:
        stream.step({"x": "b"})
    assert seen == [("a",), ("b",)]


def test_what_a_snapshot_holds_is_left_for_the_stream_that_restores_it(on):
    seen = []
    program = batches(seen)

    async def main():
        async with on.stream(program) as stream:
            await stream.step({"x": "a"})
            return await stream.snapshot()

    with program.open_static_stream(restore=on(main)) as stream:
        stream.step({"x": "b"})
        snapshot = stream.snapshot()
    program.run_static({"x": ["."]}, restore=snapshot)
    assert seen == [("a", "b", ".")]


def test_a_sink_that_fails_as_the_block_is_left_raises(on):
    async def send_and_leave():
        async with on.stream(objects(slow_sink(on, None))) as stream:
            await stream.send({"x": 0})

    with pytest.raises(df.NodeError, match="store"):
        on(send_and_leave)


@pytest.mark.parametrize("stuck", [False, True])
def test_a_supervisor_that_closes_a_stream_delivers_or_raises_too(on, stuck):
    seen, heard = [], []
    program = objects(slow_sink(on, seen, lambda x: 1e9 if stuck and x == 8 else 1))
    supervisors = []

    async def owner():
        await on.sleep(0.1)
        try:
            async with supervisors[0].open_stream() as stream:
                for number in range(10):
                    await stream.send({"x": number})
                await on.sleep(100)
        except df.UndeliveredError as error:
            heard.append(error.count)

    async def service():
        try:
            async with on.open_supervisor(program) as supervisor:
                supervisors.append(supervisor)
                await on.sleep(0.5)
        except df.UndeliveredError as error:
            heard.append(error.count)

    on(lambda: on.gather(service, owner))
    assert (seen, heard) == (([*range(8)], [2, 2]) if stuck else ([*range(10)], []))


@pytest.mark.parametrize(
    "error", [df.NodeError("inner"), df.UsageError(), KeyError(), SystemExit(3), GeneratorExit()]
)
def test_whatever_a_feed_raises_the_run_raises(on, error):
    class Feed:
        def __aiter__(self):
            return self

        async def __anext__(self):
            await on.sleep(1)
            raise error

    async def main():
        try:
            await on.run(objects(lambda x: x), {"x": Feed()})
        except BaseException as raised:
            return raised

    assert on(main) is error


def test_a_feed_that_awaits_a_cancelled_task_ends_the_run():
    async def feed():
        yield 1
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="something else cancelled"):
        asyncio.run(aio.run(objects(lambda x: x), {"x": feed()}))


@whole_runs
@pytest.mark.parametrize("before", [lambda x: x, df.operator(lambda x: x)])
def test_a_run_stops_reading_a_feed_that_nothing_needs(run, before):
    program = objects(lambda x: flow.take(before(x), 3))
    assert run(program, {"x": itertools.count()}) == {"y": [0, 1, 2]}


def test_a_run_stops_waiting_for_a_feed_that_nothing_needs(on):
    async def feed():
        for number in range(3):
            yield number
        await on.sleep(1e9)

    async def main():
        return await on.run(objects(lambda x: flow.take(x, 3)), {"x": feed()}), on.now()

    assert on(main) == ({"y": [0, 1, 2]}, 0)


def test_a_sink_keeps_a_feed_going_beside_a_take(run):
    seen = []
    store = df.operator(outputs=())(lambda x: seen.append(x))
    program = objects(lambda x: store(x) or flow.take(x, 1))
    assert run(program, {"x": range(500)}) == {"y": [0]}
    assert seen == list(range(500))


@whole_runs
@pytest.mark.parametrize("length", [1, 64, 128])
def test_an_endless_feed_that_is_joined_to_a_short_one_ends_with_a_warning(run, length):
    graph = df.Graph()
    a, b = (graph.input(name, dtype=object) for name in "ab")
    graph.output("y", df.operator(lambda a, b: a + b)(a, b))
    with pytest.warns(df.LeftoverWarning):
        out = run(df.compile(graph), {"a": [1] * length, "b": itertools.count()})
    assert out == {"y": list(range(1, length + 1))}


def test_a_sink_in_a_branch_gets_its_tokens_though_the_result_is_unread(on):
    seen = []
    store = df.operator(outputs=())(lambda x: seen.append(x))

    def build(x):
        spread = flow.repeat(x, 200)
        return flow.cond(
            df.operator(lambda x: True)(spread), lambda y: store(y) or y, lambda y: y, spread
        )

    async def main():
        async with on.stream(objects(build)) as stream:
            await stream.send({"x": "a"})

    on(main)
    assert seen == ["a"] * 200
