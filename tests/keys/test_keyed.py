"""`keyed` as a user meets it: quiet keys, nodes that wait, control events and statistics."""

import contextlib
import contextvars
import datetime as dt
import gc
import weakref

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow, ops
from dataflow.compiler import fusion
from tests.keys.functions import exact, gru, keyed_graph, random_feeds, total
from tests.onnx.models import save_accumulator
from tests.running import in_trio, listed, open_stream


def numbers(function, backend="native", **options):
    return df.compile(keyed_graph(function, (), **options), backend)


def objects(function, **options):
    return df.compile(keyed_graph(function, None, object, **options))


def pairs(outputs):
    return list(zip(outputs["key"], listed(outputs)["y"], strict=True))


def feed(text, **more):
    return {"key": list(text), "x": [1.0] * len(text), **more}


@df.operator(state=("count",))
class Count:
    def __init__(self):
        self.count = 0

    def __call__(self, x):
        self.count += 1
        return self.count

    def flush(self):
        return -self.count


@df.operator(state=())
class Logged:
    def open(self, *, context):
        context.append("open")

    def __call__(self, x):
        return x

    def close(self, *, context):
        context.append("close")


@df.operator(state=())
class AsyncLogged:
    async def open(self, *, context):
        context.append("open")

    async def __call__(self, x):
        return x

    async def close(self, *, context):
        context.append("close")


def test_an_onnx_model_has_a_state_for_each_key(tmp_path, backend):
    path = save_accumulator(tmp_path / "sum.onnx", shape=())
    model = df.load_onnx(path, state="auto", constants={"gain": 10})
    assert pairs(numbers(model, backend).run_static(feed("aba"))) == [
        ("a", 10),
        ("b", 10),
        ("a", 20),
    ]


def test_any_plain_data_that_can_be_hashed_is_a_key(backend):
    keys = [("a", np.int64(1)), ("a", 1), None, None, 7, np.int32(7), dt.date(2026, 1, 1), b"a"]
    outputs = numbers(total, backend).run_static(feed(keys))
    assert listed({"y": outputs["y"]})["y"] == [1, 2, 1, 2, 1, 2, 1, 1]
    assert outputs["key"] == keys


def test_operands_and_results_may_nest_and_outer_values_may_be_used(backend):
    graph = df.Graph()
    key, x, y = graph.input("key", dtype=object), graph.input("x", ()), graph.input("y", ())
    keys, made = flow.keyed(lambda a, n: {"sum": total(a["x"] * n + y)}, {"x": x}, 2.0, key=key)
    graph.output("key", keys)
    graph.output("y", made["sum"])
    outputs = df.compile(graph, backend).run_static(feed("aba", y=[10.0, 20.0, 30.0]))
    assert pairs(outputs) == [("a", 12), ("b", 22), ("a", 44)]


def test_a_key_draws_the_random_numbers_that_it_would_alone(backend):
    program = numbers(lambda x: x + flow.random_normal(()), backend)
    alone = program.run_static(feed("aaa"), seed=3)["y"]
    together = program.run_static(feed("babbaa"), seed=3)
    assert len(set(map(float, alone))) == 3
    assert [y for key, y in pairs(together) if key == "a"] == alone


def test_keyed_nests(backend):
    def by_sign(x):
        return total(flow.keyed(total, x, key=x > 0)[1])

    outputs = numbers(by_sign, backend).run_static({"key": list("abaa"), "x": [1, 5, -2, 3]})
    assert pairs(outputs) == [("a", 1), ("b", 5), ("a", -1), ("a", 3)]


def test_keys_do_not_share_a_start_that_can_change():
    @df.operator
    def append(history, x):
        history.append(x)
        return history

    def remember(x):
        history = flow.memorize([])
        return history.feed(append(history.previous, x))

    outputs = objects(remember).run_static({"key": list("aba"), "x": [{"n": 1}, 2, 3]})
    assert outputs["y"] == [[{"n": 1}], [2], [{"n": 1}, 3]]


def test_keys_that_are_ready_share_one_call(monkeypatch):
    widths, execute = [], fusion.SharedRegion.execute
    monkeypatch.setattr(
        fusion.SharedRegion,
        "execute",
        lambda self, claims, *more: widths.append(len(claims)) or execute(self, claims, *more),
    )
    program = numbers(lambda x: total(flow.stack(x, 1)))
    in_trio(program.run, feed(range(40)))
    assert sum(widths) == 40
    assert len(widths) <= 2


def test_a_long_call_leaves_the_loop_and_changes_no_bit(monkeypatch):
    feeds = random_feeds(0)
    expected = exact(df.compile(keyed_graph(gru)).run_static(feeds))
    monkeypatch.setattr(fusion, "step_seconds", lambda cost: 1e6)
    assert exact(trio.run(df.compile(keyed_graph(gru)).run, feeds)) == expected


# Quiet keys.


def test_a_quiet_key_is_flushed_before_the_token_that_makes_it_so(run):
    outputs = run(objects(Count(), idle=10), feed("abbaa", time=[0, 5, 9, 15, 16]))
    assert pairs(outputs) == [
        *[("a", 1), ("b", 1), ("b", 2)],
        *[("a", -1), ("a", 1), ("a", 2)],
        *[("b", -2), ("a", -2)],
    ]


def test_a_key_whose_clock_is_behind_keeps_its_state_while_it_sends(backend):
    outputs = numbers(total, backend, idle=10).run_static(feed("abab", time=[100, 0, 101, 1]))
    assert pairs(outputs) == [("a", 1), ("b", 1), ("a", 2), ("b", 2)]


def test_times_may_be_datetimes(backend):
    start = dt.datetime(2026, 3, 1, tzinfo=dt.UTC)
    times = [start + dt.timedelta(minutes=n) for n in (0, 59, 119)]
    program = numbers(total, backend, idle=dt.timedelta(hours=1))
    assert pairs(program.run_static(feed("aaa", time=times))) == [("a", 1), ("a", 2), ("a", 1)]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([0, 1, 9e9, 2, 3, 20], [1, 1, 2, 2, 3, 1]),  # a wild time forgets no key
        ([9e9, 0, 1, 2, 3, 20], [1, 1, 2, 2, 3, 1]),  # nor does it stop the forgetting
        ([0, 1, 500, 501, 502, 503], [1, 1, 2, 1, 3, 2]),  # the next token confirms a real jump
    ],
)
def test_max_jump_keeps_a_lone_time_from_moving_the_watermark(backend, times, expected):
    program = numbers(total, backend, idle=10, max_jump=100)
    assert listed(program.run_static(feed("ababab", time=times)))["y"] == expected


@pytest.mark.parametrize("function", [total, Count()])
def test_forgotten_keys_leave_nothing_behind(function):
    class Key:
        pass

    program, alive = numbers(function, idle=5, max_keys=6), weakref.WeakSet()
    with program.open_static_stream() as stream:
        for time in range(100):
            alive.add(key := Key())
            stream.step({"key": key, "x": 1.0, "time": time})
        gc.collect()
        assert stream.statistics().nodes["each"].keys == len(alive) == 5


@pytest.mark.parametrize("node", [Logged(), AsyncLogged()])
@pytest.mark.parametrize("ending", ["finish", "reset", "interrupt", "error"])
def test_each_keys_instance_is_closed_once(on, node, ending):
    program, log = objects(node, idle=10), []

    async def main():
        before = on.tasks()
        with contextlib.suppress(KeyError):
            async with on.stream(program, context=log) as stream:
                for key, time in ("a", 0), ("b", 5), ("c", 6), ("a", 10):
                    await stream.step({"key": key, "x": 0, "time": time})
                assert log == ["open"] * 3 + ["close", "open"]
                if ending == "finish":
                    await stream.finish()
                elif ending != "error":
                    stream.reset() if ending == "reset" else stream.interrupt("each")
                    await on.sleep(1)
                assert log.count("close") == (1 if ending == "error" else 4)
                raise KeyError
        assert on.tasks() == before

    on(main)
    assert log.count("open") == log.count("close") == 4


# Nodes that wait.


def test_keys_wait_side_by_side_and_results_keep_their_order(on):
    @df.operator
    async def nap(seconds):
        await on.sleep(seconds)
        return on.now() - start

    async def main():
        nonlocal start
        start = on.now()
        return await on.run(objects(nap), {"key": list("abcab"), "x": [5, 1, 2, 1, 1]})

    start = None
    assert pairs(on(main)) == [("a", 5), ("b", 1), ("c", 2), ("a", 6), ("b", 2)]


def test_a_token_starts_while_another_key_waits_and_yields_come_as_they_are_made():
    @df.operator
    async def talk(word):
        for letter in word:
            await trio.sleep(10)
            yield letter

    async def main():
        async with open_stream(objects(talk)) as stream:
            await stream.send({"key": 1, "x": "ab"})
            await trio.sleep(3)
            await stream.send({"key": 2, "x": "cd"})
            await stream.end()
            return [(t, trio.current_time()) async for name, t in stream if name == "y"]

    assert in_trio(main) == [("a", 10), ("b", 20), ("c", 20), ("d", 23)]


def test_a_limit_holds_over_all_keys():
    @df.operator(limit=df.Limit(concurrency=3))
    async def call(x):
        await trio.sleep(1)
        return trio.current_time()

    assert sorted(in_trio(objects(call).run, feed(range(7)))["y"]) == [1, 1, 1, 2, 2, 2, 3]


def test_a_slow_reader_holds_the_keys_back():
    calls = []

    @df.operator
    async def call(x):
        calls.append(x)
        return x

    async def main():
        async with open_stream(df.compile(keyed_graph(call, ()), capacity=4)) as stream:
            with trio.move_on_after(10):
                for key in range(100):
                    await stream.send({"key": key, "x": 1.0})

    in_trio(main)
    assert 4 <= len(calls) <= 12


def test_a_sink_gets_all_that_was_accepted_as_the_owner_leaves(on):
    got = []

    @df.operator(outputs=())
    async def store(count):
        await on.sleep(1)
        got.append(count)

    async def main():
        async with on.stream(objects(lambda x: store(Count()(x)))) as stream:
            for key in "aab":
                await stream.send({"key": key, "x": None})

    on(main)
    assert sorted(got) == [-2, -1, 1, 1, 2]


def test_a_streaming_node_and_a_blocking_one_work_for_each_key():
    @df.operator(streaming=True)
    async def running_sum(xs):
        so_far = 0
        async for x in xs:
            yield (so_far := so_far + x)
        yield 0

    double = df.operator(blocking=True)(lambda x: 2 * x)
    program = objects(lambda x: running_sum(double(x)))
    expected = [("a", 2), ("b", 2), ("a", 4), ("a", 0), ("b", 0)]
    assert pairs(program.run_static(feed("aba"))) == expected
    assert pairs(trio.run(program.run, feed("aba"))) == expected


# Control events and statistics.


def controlled(backend, wrap):
    graph = df.Graph()
    gain, start = graph.parameter("gain", 1.0), graph.parameter("start", 0.0)

    def function(x):
        first, second = flow.memorize(start * 1, name="first"), flow.memorize(0.0, name="second")
        return first.feed(first.previous + wrap(x) * (gain * 1)) + 100 * second.feed(
            second.previous + 1
        )

    keys, y = flow.keyed(
        function, graph.input("x", ()), key=graph.input("key", dtype=object), name="each"
    )
    graph.output("key", keys)
    graph.output("y", y)
    return df.compile(graph, backend)


@pytest.mark.parametrize("wrap", [lambda x: x, df.operator(shape=())(lambda x: x)])
@pytest.mark.parametrize(
    ("control", "after"),
    [
        (lambda stream: stream.set(gain=10.0), [312, 211, 110]),
        (lambda stream: stream.set(start=50.0), [303, 202, 151]),
        (lambda stream: stream.reset(), [101, 101, 101]),
        (lambda stream: stream.reset("each"), [101, 101, 101]),
        (lambda stream: stream.reset("each/body/first"), [301, 201, 101]),
        (lambda stream: [stream.set(start=5.0), stream.reset("each/body")], [106, 106, 106]),
    ],
)
def test_a_control_event_reaches_every_key_after_the_tokens_sent(
    tmp_path, backend, wrap, control, after
):
    program = controlled(backend, wrap)

    async def main():
        async with open_stream(program, record=tmp_path / "run.mcap") as stream:
            for number, key in enumerate("abaabc"):
                if number == 3:
                    control(stream)
                await stream.send({"key": key, "x": 1.0})
            return await stream.finish()

    assert listed(in_trio(main))["y"] == [101, 101, 202, *after]
    with program.open_static_stream() as stream:
        for key in "aba":
            stream.step({"key": key, "x": 1.0})
        control(stream)
        assert [stream.step({"key": key, "x": 1.0})["y"][0] for key in "abc"] == after
    for other in "numpy", "native":
        assert df.replay(tmp_path / "run.mcap", controlled(other, wrap)).matches


def test_an_interrupt_cancels_every_key_and_forgets_them():
    cancelled = []

    @df.operator(shape=())
    async def nap(seconds):
        try:
            await trio.sleep(float(seconds))
        except trio.Cancelled:
            cancelled.append(seconds)
            raise
        return seconds

    async def main():
        async with open_stream(numbers(lambda x: nap(total(x)))) as stream:
            for key in "aba":
                await stream.send({"key": key, "x": 100.0})
            await trio.sleep(1)
            stream.interrupt("each")
            assert pairs(await stream.step({"key": "a", "x": 2.0})) == [("a", 2)]
            return trio.current_time()

    assert in_trio(main) == 3
    assert cancelled == [100, 100]


def test_statistics_sum_over_the_keys():
    @df.operator(retries=1, backoff=0, fallback=lambda error, count: 0)
    def flaky(count):
        return 1 // (count - 2)

    async def main():
        program = objects(lambda x: flaky(Count()(x, name="count"), name="flaky"))
        async with df.open_supervisor(program) as supervisor:
            async with supervisor.open_stream() as stream:
                for key in "abcab":
                    await stream.step({"key": key, "x": None})
                nodes = stream.statistics().nodes
                assert (nodes["each"].firings, nodes["each"].keys) == (5, 3)
                assert nodes["each/body/count"].firings == 5
                assert nodes["each/body/flaky"].errors == 4
                assert supervisor.statistics().nodes["each"].keys == 3
            nodes = supervisor.statistics().nodes
            assert (nodes["each"].keys, nodes["each/body/count"].firings) == (0, 5)

    in_trio(main)


def test_a_state_that_turns_nan_warns_and_harms_no_other_key(backend):
    with pytest.warns(df.NaNWarning, match="each/body/total"):
        outputs = numbers(total, backend).run_static({"key": list("abb"), "x": [np.nan, 1, 1]})
    assert listed(outputs)["y"][1:] == [1, 2]


def test_leftovers_are_counted_over_the_keys():
    with pytest.warns(df.LeftoverWarning, match="2 on each/body/input:operand0 -> each/body/pairs"):
        numbers(lambda x: flow.stack(x, 2, name="pairs")).run_static(feed("abacc"[:4]))


def test_the_report_shows_the_functions_regions():
    report = numbers(lambda x: ops.tanh(total(x), name="out")).report()
    assert [region.name for region in report.regions] == ["each/body/out"]
    assert report.unfused == {"each": "it gives each key a state of its own"}


def test_a_batch_node_gathers_the_keys(run):
    sizes = []

    @df.operator(batch=8)
    async def double(xs):
        sizes.append(len(xs))
        return [2 * x for x in xs]

    outputs = run(objects(lambda x: double(Count()(x))), feed("abcab"))
    assert pairs(outputs)[:5] == [("a", 2), ("b", 2), ("c", 2), ("a", 4), ("b", 4)]
    assert max(sizes) > 1 or "static" in run.__name__


def test_a_node_may_control_its_own_stream():
    @df.operator(pure=False)
    def restart_at_two(count, *, context):
        if count == 2:
            context[0].reset()
        return count

    async def main():
        holder = []
        program = objects(lambda x: restart_at_two(Count()(x)))
        async with open_stream(program, context=holder) as stream:
            holder.append(stream)
            return [(await stream.step({"key": "a", "x": 0}))["y"] for _ in range(4)]

    assert in_trio(main) == [[1], [2], [1], [2]]


_USER = contextvars.ContextVar("user", default=None)


def _swap_user(x):
    earlier = _USER.get()
    _USER.set(x)
    return earlier


@df.operator(state=())
class SwapUser:
    def __call__(self, x):
        return _swap_user(x)


@pytest.mark.parametrize("node", [df.operator(_swap_user), SwapUser()])
def test_a_key_sees_the_context_variables_that_it_set_and_no_others(node):
    with objects(node).open_static_stream() as stream:
        seen = [stream.step({"key": key, "x": n})["y"] for n, key in enumerate("abacb")]
    assert seen == [[None], [None], [0], [None], [1]]
