"""`batch=`: the firings of many streams as one call."""

import contextvars
import functools
import pickle
import random
import threading

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, testing
from tests.cluster.simulation import simulated
from tests.running import graph_of, objects


def doubling(on, calls, seconds=0.002, **options):
    """Its calls fail on a negative token."""

    @df.operator(**{"batch": 8, "batch_wait": 0.01} | options)
    async def double(xs):
        calls.append((on.now(), list(xs)))
        await on.sleep(seconds)
        if min(xs) < 0:
            raise ValueError(f"cannot double {xs}")
        return [2 * x for x in xs]

    return objects(double)


def clients(on, program, tokens, *, after=lambda x: 0, patience=lambda x: None, **options):
    """One stream for each token. Gives each one's result or error, and the node's statistics."""
    results = {}

    async def main():
        async def client(x):
            await on.sleep(after(x))
            own = {name: option(x) for name, option in options.items()}
            try:
                with on.within(patience(x)):
                    async with supervisor.open_stream(**own) as stream:
                        (results[x],) = (await stream.step({"x": x}))["y"]
            except df.NodeError as error:
                results[x] = error

        async with on.open_supervisor(program) as supervisor:
            tasks = on.tasks()
            await on.gather(*(functools.partial(client, x) for x in tokens))
            await on.sleep(1e-6)
            assert on.tasks() == tasks
            return next(iter(supervisor.statistics().nodes.values()))

    return results, on(main)


def sizes(calls):
    return [len(xs) for _, xs in calls]


def test_full_batches_go_at_once_and_overlap_and_the_rest_waits_no_longer_than_told(on):
    calls = []
    results, counts = clients(on, doubling(on, calls, seconds=5), range(20))
    assert results == {x: 2 * x for x in range(20)}
    assert [(round(time - calls[0][0], 6), len(xs)) for time, xs in calls] == [
        (0, 8),
        (0, 8),
        (0.01, 4),
    ]
    assert (counts.firings, counts.batch_sizes) == (20, {8: 16, 4: 4})


def test_the_wait_counts_from_the_oldest_token(on):
    calls = []
    clients(on, doubling(on, calls), range(7), after=lambda x: x * 0.003)
    assert [xs for _, xs in calls] == [[0, 1, 2, 3], [4, 5, 6]]
    assert calls[1][0] - calls[0][0] == pytest.approx(0.012)


def test_with_no_wait_those_that_are_ready_still_share_a_call(on):
    calls = []
    clients(on, doubling(on, calls, batch_wait=0), range(8))
    assert len(calls) <= 2


@pytest.mark.parametrize("kind", ["plain", "blocking", "async"])
def test_every_kind_of_function_under_every_scheduler(run_in_real_time, kind):
    def scale(rows, factors, *, unit):
        return [
            (row | {"n": row["n"] * f}, df.NOTHING if row["n"] % 2 else u)
            for row, f, u in zip(rows, factors, unit, strict=True)
        ]

    async def awaited(rows, factors, *, unit):
        return scale(rows, factors, unit=unit)

    options = {"batch": 4, "batch_wait": 0, "blocking": kind == "blocking", "outputs": ("a", "b")}
    node = df.operator(awaited if kind == "async" else scale, **options)
    program = objects(lambda x: dict(zip("ab", node(x, 3, unit="m"), strict=True)))
    out = run_in_real_time(program, {"x": [{"n": n} for n in range(10)]})
    assert out == {"a": [{"n": 3 * n} for n in range(10)], "b": ["m"] * 5}


def test_one_streams_own_tokens_fill_batches(on):
    calls = []
    out = on(lambda: on.run(doubling(on, calls, batch=100), {"x": range(250)}))
    assert (out["y"], sizes(calls)) == (list(range(0, 500, 2)), [100, 100, 50])


@pytest.mark.parametrize("is_async", [False, True])
def test_the_static_scheduler_fills_batches_without_a_clock(is_async):
    calls = []

    def norms(xs):
        calls.append((threading.get_ident(), len(xs)))
        return np.stack(xs).sum(axis=1)

    async def awaited(xs):
        return norms(xs)

    node = df.operator(awaited if is_async else norms, batch=100, batch_wait=3600, shape=())
    program = df.compile(graph_of(lambda x: node(x) + 1, (2,)), "numpy")
    assert program.run_static({"x": [np.ones(2)] * 250})["y"] == [3] * 250
    assert [count for _, count in calls] == [100, 100, 50]
    assert is_async or {thread for thread, _ in calls} == {threading.get_ident()}


def test_a_bad_token_fails_its_own_stream_alone(on):
    calls = []
    results, counts = clients(on, doubling(on, calls), [*range(7), -1])
    assert str(results.pop(-1).__cause__) == "cannot double [-1]"
    assert results == {x: 2 * x for x in range(7)}
    assert (sorted(sizes(calls)), counts.errors) == ([1, 1, 2, 2, 4, 4, 8], 1)


def test_a_stream_gives_the_results_before_its_bad_token(run):
    def invert(xs):
        return [1 / xs.pop(0)["n"] for _ in range(len(xs))]

    def spoil(xs):
        return [1 / x.pop("n") for x in xs]

    for function in invert, spoil:
        with pytest.raises(df.NodeError, match="firing 2: ZeroDivisionError") as caught:
            run(
                objects(df.operator(function, batch=8, batch_wait=0)),
                {"x": [{"n": n} for n in (1, 2, 0, 4)]},
            )
        assert caught.value.outputs == {"y": [1, 0.5]}


def test_a_token_that_hangs_the_call_falls_back_alone(on):
    @df.operator(batch=8, timeout=1, retries=1, fallback=lambda error, x: type(error))
    async def echo(xs):
        await on.sleep(100 if 3 in xs else 0.1)
        return xs

    results, _ = clients(on, objects(echo), range(8))
    assert results == {x: x for x in range(8)} | {3: TimeoutError}


def test_an_outage_is_waited_out_by_the_whole_batch(on):
    calls = []

    @df.operator(batch=8, retries=2, retry_if=lambda error: 5)
    async def echo(xs):
        calls.append((on.now(), xs))
        if len(calls) < 3:
            raise ConnectionError
        return xs

    results, _ = clients(on, objects(echo), range(8), patience=lambda x: 7 if x == 2 else None)
    assert results == {x: x for x in range(8) if x != 2}
    assert [(time - calls[0][0], len(xs)) for time, xs in calls] == [(0, 8), (5, 8), (10, 7)]


@pytest.mark.parametrize(
    ("function", "outputs", "message"),
    [
        (lambda xs: xs[1:], "y", r"expected 3 result\(s\) for a batch of 3, got 2"),
        (lambda xs: "abc", "y", "got str"),
        (lambda xs: dict.fromkeys(xs), "y", "got dict"),
        (lambda xs: None, "y", "got NoneType"),
        (lambda xs: (xs, xs, xs), "yzw", r"list\(zip"),
    ],
)
def test_the_wrong_count_fails_the_batchs_streams_whatever_the_options(
    on, function, outputs, message
):
    node = df.operator(function, batch=3, outputs=tuple(outputs), retries=1, fallback=lambda *_: 0)
    program = objects(lambda x: node(x) if outputs == "y" else node(x)[0])
    results, _ = clients(on, program, range(3))
    assert len({id(error.__cause__) for error in results.values()}) == 3
    for error in results.values():
        with pytest.raises(df.NodeError, match=message):
            raise error


def test_one_result_of_the_wrong_type_fails_one_stream(on):
    node = df.operator(lambda xs: [np.zeros(1 + (x == 1)) for x in xs], batch=3, shape=(1,))
    results, _ = clients(on, objects(node), range(3))
    assert [isinstance(results[x], df.NodeError) for x in range(3)] == [False, True, False]


def test_streams_share_no_result_and_no_context(on):
    user, seen = contextvars.ContextVar("user", default="nobody"), []

    @df.operator(batch=2)
    async def same(xs):
        seen.append(user.get())
        return [{"tags": []}] * len(xs)

    def after(x):
        user.set(x)
        return 0

    results, _ = clients(on, objects(same), range(3), after=after)
    assert seen == ["nobody"] * 2
    assert len({id(each["tags"]) for each in results.values()}) == 3


def test_the_function_may_reuse_its_buffer(on):
    buffer = np.zeros((2, 1))

    @df.operator(batch=2, limit=df.Limit(concurrency=1))
    async def copy(xs):
        buffer[:, 0] = xs
        await on.sleep(1)
        return buffer

    results, _ = clients(on, objects(copy), range(20))
    assert {x: row.item() for x, row in results.items()} == {x: x for x in range(20)}


def test_a_cancelled_stream_harms_no_other_and_the_last_to_leave_cancels_the_call(on):
    calls, patience = [], {0: 0.005, 1: 0.5}
    program = doubling(on, calls, seconds=1)
    results, _ = clients(on, program, range(4), patience=patience.get)
    assert (results, sorted(calls[0][1])) == ({2: 4, 3: 6}, [1, 2, 3])
    for seconds in 0.005, 0.5:  # `clients` checks that no task is left
        assert clients(on, program, range(4), patience=lambda x, s=seconds: s)[0] == {}
    assert len(calls) == 2


def test_a_batch_takes_one_place_at_a_limit_and_fills_while_it_waits(on):
    calls, limit = [], df.Limit(concurrency=1)
    program = doubling(on, calls, seconds=1, limit=limit, timeout=1.5)
    results, counts = clients(on, program, range(12), after=lambda x: x * 0.05)
    assert (len(results), sizes(calls), limit.in_flight) == (12, [1, 8, 3], 0)
    assert (counts.limit_waits, counts.errors) == (11, 0)
    assert counts.limit_seconds == pytest.approx(counts.seconds - 12, abs=0.1)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_bad_tokens_and_leavers_gives_each_stream_its_own_result(on, seed):
    rng, calls, limit = random.Random(seed), [], df.Limit(concurrency=2, per_second=50)
    options = {"limit": rng.choice([limit, None]), "retries": rng.choice([0, 1])}
    program = doubling(on, calls, batch=rng.choice([1, 3, 16]), **options)
    tokens = [x if rng.random() < 0.85 else -x for x in range(1, 60)]
    patience = {x: rng.choice([0, 0.002, 0.01, 0.012, 0.3]) for x in rng.sample(tokens, 25)}
    results, _ = clients(
        on, program, tokens, after=lambda x: rng.randrange(20) / 500, patience=patience.get
    )
    assert results.keys() >= set(tokens) - patience.keys()
    for x, result in results.items():
        assert result == 2 * x if x > 0 else str(result.__cause__) == f"cannot double [{x}]"
    assert (limit.in_flight, limit.waiting) == (0, 0)


def test_each_recording_holds_its_own_tokens_and_replays_alone(on, tmp_path):
    calls, tokens = [], [123_457, 765_431, -333_333, 908_071]
    program = doubling(on, calls, retries=1, fallback=lambda error, x: str(error))
    results, _ = clients(on, program, tokens, record=lambda x: tmp_path / f"{x}.mcap")
    made = len(calls)
    for x in tokens:
        parts = []
        report = df.replay(
            tmp_path / f"{x}.mcap",
            program,
            redact=lambda part, parts=parts: parts.append(part) or part,
            record=tmp_path / f"copy{x}.mcap",
        )
        assert (report.matches, report.outputs) == (True, {"y": [results[x]]})
        assert [y for y in tokens if str(y) in str(parts)] == [x]
    assert (len(calls), results[-333_333]) == (made, "cannot double [-333333]")


def test_a_plain_function_is_not_called_in_a_replay_unless_it_is_live(tmp_path):
    program = objects(df.operator(lambda xs: [len(xs)] * len(xs), batch=4), capacity=2)
    out = program.run_static({"x": range(6)}, record=tmp_path / "a.mcap")
    assert out == {"y": [4, 4, 4, 4, 2, 2]}
    assert df.replay(tmp_path / "a.mcap", program).outputs == out
    program = objects(lambda x: df.operator(sorted_copy, batch=4)(x, name="copy"))
    program.run_static({"x": range(6)}, record=tmp_path / "b.mcap")
    assert df.replay(tmp_path / "b.mcap", program, live=["copy"]).matches


def sorted_copy(xs):
    return sorted(xs)


def test_a_snapshot_waits_for_the_batch_and_an_interrupt_drops_its_tokens(on):
    calls = []
    program = doubling(on, calls, seconds=1)

    async def main():
        async with on.stream(program) as stream:
            await stream.send({"x": 1})
            await on.sleep(0.5)
            stream.interrupt("double")
            await stream.send({"x": 2})
            await on.sleep(0.001)
            snapshot = await stream.snapshot()
        async with on.stream(program, restore=snapshot) as stream:
            assert await stream.step({"x": 3}) == {"y": [4, 6]}

    on(main)


def test_each_token_has_its_own_streams_parameter_as_it_was_sent(on):
    graph, calls = df.Graph(), []

    @df.operator(batch=4)
    def scale(xs, gains):
        calls.append(len(xs))
        return [x * int(gain) for x, gain in zip(xs, gains, strict=True)]

    graph.output("y", scale(graph.input("x", dtype=object), graph.parameter("gain", 1)))

    async def main():
        async def client(gain):
            async with supervisor.open_stream() as stream:
                await stream.send({"x": 1})
                stream.set(gain=gain)
                assert await stream.step({"x": 2}) == {"y": [1, 2 * gain]}

        async with on.open_supervisor(df.compile(graph, "numpy")) as supervisor:
            await on.gather(lambda: client(10), lambda: client(100))

    on(main)
    assert calls == [4]


def test_a_sink_and_a_loops_body_may_batch(on):
    written, calls = [], []

    @df.operator(batch=8)
    async def halve(xs):
        calls.append(len(xs))
        return [x // 2 for x in xs]

    def build(x):
        df.operator(lambda rows: written.append(sorted(rows)), batch=8, outputs=())(x)
        return flow.while_loop(df.operator(lambda x: x > 1, shape=(), dtype=bool), halve, x)[0]

    results, _ = clients(on, objects(build), [4, 8, 16])
    assert (results, calls, written) == ({4: 1, 8: 1, 16: 1}, [3, 3, 2, 1], [[4, 8, 16]])


def test_simulation_finds_a_write_that_a_split_repeats(tmp_path):
    written = []

    def world():
        written.clear()

    program = objects(
        df.operator(lambda rows: written.extend(rows), batch=4, retries=2, outputs=())
    )
    options = {"context": world, "errors": [ConnectionError], "record": tmp_path / "a.mcap"}
    testing.simulate(
        program, {"x": range(6)}, lambda out: set(written) == set(range(6)), runs=30, **options
    )
    with pytest.raises(AssertionError, match="after its work"):
        testing.simulate(program, {"x": range(6)}, lambda out: len(written) == 6, **options)
    assert df.replay(tmp_path / "a.mcap", program).matches


def test_saved_pickled_and_remote_graphs_batch_too(on, tmp_path):
    @df.operator(batch=4, limit=df.Limit(concurrency=1))
    def counted(xs):
        return [len(xs)] * len(xs)

    df.save(graph_of(counted, None, object), tmp_path / "graph.onnx")
    loaded = df.compile(df.load(tmp_path / "graph.onnx", operators=[counted]), "numpy")
    program = pickle.loads(pickle.dumps(loaded))
    assert program.run_static({"x": range(5)}) == {"y": [4, 4, 4, 4, 1]}

    async def main():
        async def client():
            async with supervisor.open_stream() as stream:
                assert await stream.step({"x": 0}) == {"y": [3]}

        async with simulated(on._loop, program, workers=1) as supervisor:
            await on.gather(*[client] * 3)
            assert supervisor.statistics().nodes["counted"].batch_sizes == {3: 3}

    on(main)


def test_what_cannot_batch_is_refused():
    class Counter:
        def __call__(self, xs): ...

    def yielding(xs):
        yield xs

    wrong = [
        (Counter, {"batch": 2}, "cannot be a class"),
        (yielding, {"batch": 2}, "cannot yield"),
        (lambda xs, *, context: xs, {"batch": 2}, "takes no `context`"),
        (lambda: [], {"batch": 2}, "has none"),
        (sorted_copy, {"batch": 2, "restarts": 1}, "nothing to restart"),
        (sorted_copy, {"batch_wait": 1}, "give batch= too"),
        *((sorted_copy, {"batch": n}, "whole number") for n in (0, 1.5, True)),
        *(
            (sorted_copy, {"batch": 2, "batch_wait": s}, "0 or more")
            for s in (-1, np.inf, np.nan, "1")
        ),
    ]
    for code, options, message in wrong:
        with pytest.raises(df.GraphError, match=message):
            df.operator(code, **options)
