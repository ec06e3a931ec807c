import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from dataflow.actors import dispatcher
from tests.running import floats, graph_of, listed, objects


def routed(x):
    small, large = flow.route(x, x > 1)
    return flow.select(x > 1, -small, large * 10)


def restarting(x, **options):
    total = flow.memorize(0.0, reset=x == 3, **options)
    return total.feed(x + total.previous)


CASES = {
    "keep": (lambda x: flow.keep(x, x % 2 == 1), [1, 3]),
    "drop": (lambda x: flow.drop(x, x % 2 == 1), [0, 2, 4]),
    "route and select": (routed, [0, -1, 20, 30, 40]),
    "repeat": (lambda x: flow.repeat(flow.take(x, 2), 2), [0, 0, 1, 1]),
    "repeat by a value": (lambda x: flow.repeat(x, (x % 3).astype("int64")), [1, 2, 2, 4]),
    "repeat a constant": (lambda x: flow.repeat(7.0, 3), [7, 7, 7]),
    "take none": (lambda x: flow.take(x, 0), []),
    "window": (lambda x: flow.window(x, 3), [[0, 1, 2], [1, 2, 3], [2, 3, 4]]),
    "window with a hop": (lambda x: flow.window(x, 3, 2), [[0, 1, 2], [2, 3, 4]]),
    "collect": (lambda x: flow.collect(x, until=x == 2), [[0, 1, 2], [3, 4]]),
    "collect with a limit": (lambda x: flow.collect(x, x == 2, limit=2), [[0, 1], [2], [3, 4]]),
    "buffer": (lambda x: flow.buffer(x + 1, 1) * 2, [2, 4, 6, 8, 10]),
    "reset signal": (restarting, [0, 1, 3, 3, 7]),
    "reset signal with a delay": (lambda x: restarting(x, delay=2), [0, 1, 2, 3, 4]),
}


@pytest.mark.parametrize("case", CASES)
def test_tokens(case, backend, run):
    build, expected = CASES[case]
    program = df.compile(graph_of(build), backend, capacity=2)
    assert listed(run(program, {"x": floats(5)})) == {"y": expected}


def test_a_reset_signal_keeps_a_loop_in_one_region():
    assert len(df.compile(graph_of(restarting)).report().regions) == 1


def test_tokens_in_no_window_are_leftovers():
    with pytest.warns(df.LeftoverWarning, match="1 on"):
        df.compile(graph_of(lambda x: flow.window(x, 2, 2))).run_static({"x": floats(5)})


@pytest.mark.parametrize("build", [lambda x: flow.route(x, x)[0], lambda x: flow.select(x, x, x)])
def test_an_index_out_of_range_fails_the_node(build):
    with pytest.raises(df.NodeError, match="an index from 0 to 1, got 2"):
        objects(build).run_static({"x": [2]})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: flow.keep(x, x.sum()), "one bool for each token, got float32.*compare"),
        (lambda x: flow.keep(x, x > 0), r"one bool for each token, got bool of shape \(None, 2\)"),
        (lambda x: flow.merge(), "one or more values"),
        (lambda x: flow.merge([x, x]), "got a list; unpack it"),
        (lambda x: flow.merge(x, 1.0), "got a constant or parameter"),
    ],
)
def test_a_bad_operand_is_refused(build, message):
    with pytest.raises(df.GraphError, match=message):
        graph_of(build, (None, 2))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: flow.stack(x, 2), r"one shape to stack, got \[\(\), \(2,\)\].*flow.window"),
        (flow.pop, r"an array with an axis, got shape \(\)"),
    ],
)
def test_a_token_that_cannot_be_regrouped_names_the_remedy(build, message):
    with pytest.raises(df.NodeError, match=message):
        objects(build).run_static({"x": [np.ones(()), np.ones(2)]})


def test_merge_keeps_the_order_of_arrival_under_backpressure(on):
    program = objects(lambda a, b: flow.buffer(flow.merge(a, b), 1), inputs="ab")

    async def main():
        async with on.stream(program) as stream:
            for number, name in enumerate("bbabaab"):
                await stream.send({name: number})
            await stream.end("a")
            await stream.send({"b": 7})
            await stream.end()
            assert [token async for _, token in stream] == list(range(8))

    on(main)


def test_a_cycle_through_a_merge_ends_when_it_runs_dry(run):
    def countdown(x):
        again = flow.memorize(np.float32(0))
        merged = flow.merge(x, flow.keep(again.previous, again.previous > 0))
        again.feed(merged - 1)
        return merged

    assert listed(run(df.compile(graph_of(countdown)), {"x": [3.0]})) == {"y": [3, 2, 1]}


@pytest.mark.parametrize(("options", "first"), [({}, []), ({"default": "none"}, ["none"])])
def test_latest_samples_a_value_and_never_holds_it_up(options, first, on):
    program = objects(lambda x, t: flow.latest(x, at=t, **options), inputs="xt", capacity=1)

    async def main():
        async with on.stream(program) as stream:
            assert await stream.step({"t": 0}) == {"y": first}
            assert await stream.step({"x": "a"}) == {"y": [] if first else ["a"]}
            for token in "bcd":
                await stream.send({"x": token})
            await stream.end("x")
            assert [await stream.step({"t": 0}) for _ in range(2)] == [{"y": ["d"]}] * 2
            await stream.finish()

    on(main)


def test_a_slow_branch_that_drops_never_holds_up_a_fast_one(on):
    @df.operator
    async def slow(x):
        await on.sleep(100)
        return x

    def build(x):
        return {"fast": x, "slow": slow(flow.drop_oldest(x, keep=2, name="behind"))}

    async def main():
        async with on.stream(objects(build, capacity=2)) as stream:
            fast, start = stream.read("fast"), on.now()
            for number in range(500):
                await stream.send({"x": number})
                assert await anext(fast) == number
            assert on.now() == start
            await stream.end()
            assert [token async for token in stream.read("slow")] == [0, 498, 499]
            assert stream.statistics().nodes["behind"].dropped == 497

    on(main)


def test_drop_oldest_ends_after_its_consumer_has(run):
    program = objects(lambda x: flow.take(flow.drop_oldest(x), 1))
    assert len(run(program, {"x": [1, 1, 1]})["y"]) == 1


@pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")
def test_a_join_that_has_met_its_end_does_not_wait_for_drop_oldest(on):
    @df.operator(streaming=True)
    async def count_first(first, second):
        yield len([token async for token in first])

    def build(x, other):
        newest = flow.drop_oldest(x)
        return count_first(df.operator(min)(newest, other), newest)

    async def main():
        async with on.stream(objects(build, inputs="xo")) as stream:
            await stream.send({"x": 1})
            assert await stream.finish() == {"y": [0]}

    on(main)


def test_drop_oldest_waits_for_the_slower_of_two_readers(on):
    def build(x):
        newest = flow.drop_oldest(x)
        return {"slow": newest, "y": flow.stack(newest, 1)}

    async def main():
        async with on.stream(objects(build, capacity=1)) as stream:
            for number in range(3):
                await stream.send({"x": number})
                await on.sleep(1)
            await stream.end()
            await on.sleep(1)
            assert await stream.finish() == {"slow": [0, 2], "y": [(0,), (2,)]}

    on(main)


def test_an_output_that_drops_gives_a_late_reader_the_newest(on):
    async def main():
        async with on.stream(objects(flow.drop_oldest)) as stream:
            for number in range(200):
                await stream.send({"x": number})
            await on.sleep(1)
            assert await anext(stream) == ("y", 199)

    on(main)


def test_each_output_may_have_its_own_task(on):
    program = objects(lambda x: {"all": x, "two": flow.take(x, 2), "rest": x}, capacity=1)
    got = {}

    async def main():
        async def send():
            for number in range(9):
                await stream.send({"x": number})
            await stream.end()

        async def read(name, tokens):
            got[name] = [token async for token in tokens]

        async with on.stream(program) as stream:
            readers = {"all": stream.read("all"), "two": stream.read("two"), "others": stream}
            await on.gather(send, *(lambda pair=pair: read(*pair) for pair in readers.items()))
            with pytest.raises(df.UsageError, match="did you mean 'two'"):
                stream.read("too")

    on(main)
    assert got == {"all": [*range(9)], "two": [0, 1], "others": [("rest", n) for n in range(9)]}


def test_nothing_is_dropped_for_a_consumer_that_keeps_up(backend, run, monkeypatch):
    """trio orders a sender and a reader at random. The clock stands still: a stall may drop one."""
    monkeypatch.setattr(dispatcher, "perf_counter", lambda: 0.0)
    program = df.compile(graph_of(lambda x: flow.drop_oldest(x) + 0), backend, capacity=2)
    for _ in range(20):
        assert listed(run(program, {"x": floats(5)})) == {"y": floats(5)}
