"""These run in real time: a checkpoint is written in a thread, which virtual time would outrun."""

import contextlib
import errno
import functools
import logging
import math
import operator
import os
import random
import stat
import threading

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, testing
from dataflow.flow import sinks
from dataflow.recording.reader import Recording
from dataflow.streams import barrier, snapshot
from tests.cluster.simulation import at_random, simulated
from tests.events.job import KINDS, Crash, Numbers, Table, World, check_complete, job, pause, thrice
from tests.loops import On
from tests.running import graph_of, objects

OFTEN, NEVER = {"checkpoint_every": 0.001}, {"checkpoint_every": math.inf}
PlainTable = KINDS["plain"][1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.checkpoint"


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "job.db")


@pytest.fixture
def live(on):
    def run(main):
        async def bounded():
            with on.within(60):
                return await main()
            raise AssertionError("it hangs")

        return on(bounded, virtual=False)

    return run


@pytest.fixture(autouse=True)
def _no_log_of_the_crashes(caplog):
    caplog.set_level(logging.CRITICAL, "dataflow")


def run_whole(way, program, **options):
    if way == "static":
        return program.run_static(**options)
    on = On(way)
    return on(lambda: on.run(program, **options), virtual=False)


async def until(condition):
    while not condition():
        await pause(0.002)


def sums(**options):
    def build(x):
        return flow.time_window(x, time=x, **{"size": 10, "reduce": operator.add} | options)[0]

    return objects(build)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["trio", "asyncio", "static"])
def test_a_sink_ends_with_each_token_once_however_often_the_job_crashes(way, kind, tmp_path):
    program, rng, crashes = job(kind), random.Random(f"{way} {kind}"), []
    every = 0.01 if way == "static" else 0.001  # a static stream stands still as it writes
    while len(crashes) < 5:
        name = tmp_path / str(rng.random())
        world = World(f"{name}.db", length=30, risk=0.1, rng=rng)
        options = {"context": world, "checkpoint": name, "checkpoint_every": every}
        while True:
            try:
                run_whole(way, program, **options)
                break
            except df.NodeError as error:
                crashes.append(type(error.__cause__))
                assert crashes[-1] is Crash, error  # noqa: PT017
        check_complete(world)
    world.risk = 0
    run_whole(way, program, **options)  # it has ended, and stays so
    check_complete(world)


def test_a_job_may_be_cancelled_at_any_time(on, live, world, path):
    program, rng, cancelled = job(), random.Random(0), []

    async def main():
        while True:
            with on.within(rng.uniform(0, 0.004 * (1 + len(cancelled)))):
                return await on.run(program, context=world, checkpoint=path, **OFTEN)
            cancelled.append(True)

    live(main)
    assert cancelled
    check_complete(world)


@pytest.mark.parametrize("way", ["trio", "static"])
def test_with_no_checkpoint_a_sink_commits_as_tokens_come_and_adds_to_its_rows(way, world):
    run_whole(way, job(), context=world)
    check_complete(world)
    run_whole(way, job(), context=world)
    assert len(world.rows("sums")) == 12


def test_rows_are_committed_while_the_source_is_silent_and_leaving_flushes_nothing(
    on, live, world, path
):
    program, world.ends, world.length = job(), False, 35

    async def main():
        async with on.stream(program, context=world, checkpoint=path, **OFTEN) as stream:
            await until(lambda: len(world.rows()) == 6 * 35 and len(world.rows("sums")) == 3)
            assert await stream.snapshot()
            await stream.checkpoint()
            written = path.stat().st_ino, path.stat().st_mtime_ns
            await stream.checkpoint()
            assert (path.stat().st_ino, path.stat().st_mtime_ns) == written
        check_complete(world)
        world.ends, world.length = True, 60
        await on.run(program, context=world, checkpoint=path)

    live(main)
    check_complete(world)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("kind", KINDS)
def test_leaving_cleanly_repeats_nothing_even_for_a_plain_sink(kind, on, live, world, path):
    seen, world.length = [], 10**9
    graph = df.Graph()
    number = graph.include(KINDS[kind][0]()())
    df.operator(outputs=())(seen.append)(number)
    KINDS[kind][1]()(number)
    program = df.compile(graph)

    async def main():
        for least in (20, 40):
            async with on.stream(program, context=world, checkpoint=path, **NEVER):
                await until(lambda: len(seen) > least)  # noqa: B023
            assert world.rows() == seen == list(range(len(seen)))

    live(main)


def test_a_supervisor_that_shuts_down_suspends_its_streams(on, live, world, path):
    program, world.ends, world.length = job(), False, 35

    async def main():
        async with contextlib.AsyncExitStack() as outlasting:
            async with on.open_supervisor(program, grace=0.3) as supervisor:
                opening = supervisor.open_stream(context=world, checkpoint=path, **NEVER)
                stream = await outlasting.enter_async_context(opening)
                await until(lambda: stream.statistics().nodes["stamped"].firings == 3 * 35)

    live(main)
    check_complete(world)


def test_an_owner_goes_on_from_the_accepted_counts(on, live, path):
    program, got = sums(), []

    async def main():
        with contextlib.suppress(Crash):
            async with on.stream(program, checkpoint=path, **NEVER) as stream:
                for number in range(17):
                    got.extend((await stream.step({"x": number}))["y"])
                    if number == 14:
                        await stream.checkpoint()
                raise Crash
        async with on.stream(program, checkpoint=path) as stream:
            assert stream.accepted == {"x": 15}
            await stream.send({"x": 15})
        with program.open_static_stream(checkpoint=path) as stream:
            assert stream.accepted == {"x": 16}
            stream.step({"x": 16})
            stream.checkpoint()
        with program.open_static_stream(checkpoint=path) as stream:
            got.extend(stream.finish()["y"])

    live(main)
    assert [window.value for window in got] == [45, sum(range(10, 17))]


def test_a_step_returns_all_its_output_though_checkpoints_hold_its_nodes(on, live, path):
    @df.operator
    async def slowly(x):
        await pause(0.001)
        return x

    program = objects(lambda x: slowly(slowly(x)))

    async def main():
        async with on.stream(program, checkpoint=path, checkpoint_every=1e-4) as stream:
            assert [await stream.step({"x": n}) for n in range(20)] == [
                {"y": [n]} for n in range(20)
            ]

    live(main)


def running_total(x):
    total = flow.memorize(np.int64(0))
    return total.feed(total.previous + x)


@df.operator(state=("seen",))
class Seen:
    def __init__(self):
        self.seen = []

    def __call__(self, x):
        self.seen.append(int(x))
        return sum(self.seen)


@pytest.mark.parametrize("event", ["send", "reset", "interrupt", "cancel"])
@pytest.mark.parametrize(
    "large",
    [
        lambda x: flow.time_window(x, time=x, key=x % 3, size=99, name="large")[0],
        lambda x: flow.keyed(running_total, x, key=x % 3, name="large")[1],
        lambda x: flow.keyed(Seen(), x, key=x % 3, name="large")[1],
    ],
    ids=["windows", "lanes", "networks"],
)
def test_a_large_state_is_encoded_off_the_loop_as_it_was_at_the_cut(
    large, event, on, live, path, monkeypatch
):
    program = df.compile(graph_of(large, (), "int64"))
    reading, may_read, states_of = threading.Event(), threading.Event(), snapshot.states_of
    loop_thread = threading.get_ident()

    def slowly(*arguments):
        if threading.get_ident() != loop_thread:
            reading.set()
            assert may_read.wait(60)
        return states_of(*arguments)

    monkeypatch.setattr(barrier, "MOST_ON_LOOP", 2)
    monkeypatch.setattr(snapshot, "states_of", slowly)

    async def main():
        with on.scope() as crash:
            async with on.stream(program, checkpoint=path, **NEVER) as stream:

                async def meanwhile():
                    await until(reading.is_set)
                    if event == "send":
                        await stream.send({"x": 6})
                    elif event == "cancel":
                        crash.cancel()
                    else:
                        getattr(stream, event)("large")
                    try:
                        await pause(0.01)
                    finally:
                        may_read.set()

                for x in range(6):
                    await stream.step({"x": x})
                await on.gather(stream.checkpoint, meanwhile)
                crash.cancel()
                await pause(60)

    live(main)
    if event == "cancel":
        assert not path.exists()
        return
    with program.open_static_stream() as plain:
        for x in range(6 if event == "send" else 0):
            plain.step({"x": x})
        expected = plain.step({"x": 6}), plain.finish()
    with program.open_static_stream(checkpoint=path) as resumed:
        assert resumed.accepted == {"x": 6}
        assert (resumed.step({"x": 6}), resumed.finish()) == expected


def test_the_file_is_written_off_the_loop(on, live, path, monkeypatch):
    threads, sync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (threads.add(threading.get_ident()), sync(fd)))

    async def main():
        async with on.stream(sums(), checkpoint=path):
            pass

    live(main)
    assert threads
    assert threading.get_ident() not in threads


@pytest.mark.parametrize("way", ["trio", "static"])
def test_a_gate_that_fills_calls_for_a_checkpoint(way, world, path, monkeypatch):
    monkeypatch.setattr(sinks, "MOST_HELD", 8)
    sizes = []

    class Measured(Table):
        def commit(self, tokens, count, *, context):
            sizes.append(len(tokens))
            super().commit(tokens, count, context=context)

    graph = df.Graph()
    df.operator(Measured)()(graph.include(df.operator(Numbers)()()))
    run_whole(way, df.compile(graph, capacity=2), context=world, checkpoint=path, **NEVER)
    assert world.rows() == list(range(60))
    assert max(sizes) < 12


def test_a_resumed_run_returns_all_its_outputs(world, path):
    graph = df.Graph()
    graph.output("y", df.operator(Numbers)()())
    program, world.risk = df.compile(graph), 0.2
    world.rng.seed(0)
    for _ in range(100):
        with contextlib.suppress(df.NodeError):
            outputs = run_whole(
                "trio", program, context=world, checkpoint=path, checkpoint_every=1e-6
            )
            break
    assert outputs == {"y": list(range(60))}


def test_a_reset_loses_no_row_and_rewinds_no_source(world, path):
    program = objects(lambda x: PlainTable()(x, x))
    with program.open_static_stream(context=world, checkpoint=path, **NEVER) as stream:
        stream.step({"x": 1})
        stream.reset()
        stream.step({"x": 2})
        assert world.rows() == []
    assert world.rows() == [[1, 1], [2, 2]]


def test_a_source_gives_declared_types_on_several_outputs():
    @df.operator(outputs={"name": None, "pair": {"shape": (2,), "dtype": "float32"}}, retries=1)
    class Pairs:
        failures = [OSError()]  # noqa: RUF012

        def read(self, position):
            if position is None:
                return [("a", [1, 2]), (df.NOTHING, [3, 4])], {"offset": 2}
            position["offset"] += 1
            if self.failures:
                raise self.failures.pop()
            return ([("b", [5, 6])], position) if position["offset"] == 3 else None

    graph = df.Graph()
    name, pair = Pairs()()
    graph.output("name", name)
    graph.output("sum", pair.sum())
    assert df.compile(graph).run_static() == {"name": ["a", "b"], "sum": [3, 7, 11]}


def test_a_commit_that_is_tried_again_repeats_nothing(world, path):
    program = objects(lambda x: df.operator(retries=50, backoff=0)(Table)()(x))
    world.risk = 0.5
    with program.open_static_stream(context=world, checkpoint=path) as stream:
        for number in range(20):
            stream.step({"x": number})
            stream.checkpoint()
        assert stream.statistics().nodes["Table/commit"].errors
    assert world.rows() == list(range(20))


@pytest.mark.parametrize("way", ["trio", "static"])
def test_each_run_of_a_job_replays_with_no_source_or_sink(way, world, path, tmp_path):
    program, world.risk, world.length = job(), 0.05, 30
    world.rng.seed(1)
    for number in range(200):
        record = tmp_path / f"{number}.mcap"
        with contextlib.suppress(df.NodeError):
            run_whole(way, program, context=world, checkpoint=path, record=record, **OFTEN)
            break
        assert (report := df.replay(record, program)).matches, report
    assert (report := df.replay(record, program)).matches, report
    check_complete(world)


def test_a_flight_recorder_keeps_the_end_of_a_job(on, live, world, path, tmp_path):
    program, flight = job(), df.FlightRecorder(tmp_path / "flight.mcap", seconds=0.01)

    async def main():
        async with on.stream(
            program, context=world, checkpoint=path, record=flight, **OFTEN
        ) as stream:
            await until(lambda: len(world.rows()) > 200)
            world.risk = 1
            await stream.finish()

    world.length = 10**9
    with pytest.raises(df.NodeError):
        live(main)
    assert (report := df.replay(tmp_path / "flight.mcap", program)).matches, report
    with Recording(tmp_path / "flight.mcap") as recording:
        assert recording.header.snapshot is not None, "the job's start was never dropped"


def test_unread_outputs_are_given_after_a_resume(on, live, path):
    async def main():
        async with on.stream(objects(lambda x: x), checkpoint=path) as stream:
            for number in range(3):
                await stream.send({"x": number})
            assert await anext(stream) == ("y", 0)
        async with on.stream(objects(lambda x: x), checkpoint=path) as stream:
            assert await stream.finish() == {"y": [1, 2]}

    live(main)


def test_a_source_that_never_waits_is_checkpointed_and_paused(on, live, path):
    @df.operator(state=("count",))
    class Counter:
        count = 0

        def __call__(self):
            self.count += 1
            return self.count

    seen, graph = [], df.Graph()
    df.operator(outputs=())(seen.append)(thrice(graph.include(Counter()())))
    program = df.compile(graph)

    async def main():
        for least in (50, 100):
            async with on.stream(program, checkpoint=path, **OFTEN) as stream:
                await until(lambda: len(seen) > least)  # noqa: B023
                await stream.checkpoint()

    live(main)
    assert seen == [(count + 1, part) for count in range(len(seen) // 3) for part in range(3)]


def test_a_job_can_be_simulated_and_saved(world, tmp_path):
    source, _ = KINDS["plain"]
    graph = df.Graph()
    graph.output("y", source()())
    df.save(graph, tmp_path / "job.onnx")
    program = df.compile(df.load(tmp_path / "job.onnx", operators=[source]))

    def check(outputs):
        assert outputs == {"y": list(range(60))}

    testing.simulate(program, {}, check, context=lambda: world, runs=3)


# Bad input


def test_a_failure_leaves_the_last_good_checkpoint(on, live, path):
    async def main():
        async with on.stream(sums(), checkpoint=path) as stream:
            await stream.step({"x": 5})
        good = path.read_bytes()
        for bad in (math.nan, 1, "text"):
            with pytest.raises(df.NodeError):
                async with on.stream(sums(), checkpoint=path) as stream:
                    await stream.send({"x": bad})
            assert path.read_bytes() == good

    live(main)


def test_a_write_that_ends_after_a_failure_confirms_no_later_token(world, path, monkeypatch):
    writing, may_end, sync = threading.Event(), threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (writing.set(), may_end.wait(), sync(fd)))

    @df.operator
    async def delayed(x):
        if x == "in flight":
            await until(may_end.is_set)
            await until(path.exists)
            await pause(0.05)
        return x

    def build(x, y):
        PlainTable()(delayed(x))
        return df.operator(lambda y: 1 / y)(y)

    async def main():
        with contextlib.suppress(df.NodeError):
            async with on.stream(objects(build, "xy"), context=world, checkpoint=path) as stream:
                await stream.step({"x": "stored"})

                async def fail():
                    await until(writing.is_set)
                    await stream.send({"x": "in flight", "y": 0})
                    await until(lambda: stream.statistics().nodes["lambda"].errors)
                    may_end.set()

                with contextlib.suppress(ExceptionGroup):
                    await on.gather(stream.checkpoint, fail)
                may_end.set()
                await stream.finish()

    (on := On("trio"))(main, virtual=False)
    assert world.rows() == []


@pytest.mark.parametrize(
    "other",
    [
        lambda: sums(size=20),
        lambda: sums(reduce=max),
        lambda: objects(lambda x: x),
        lambda: df.compile(graph_of(lambda x: x * 2)),
    ],
)
def test_a_checkpoint_of_another_graph_is_refused_and_survives(other, path):
    with sums().open_static_stream(checkpoint=path) as stream:
        stream.step({"x": 5})
    good = path.read_bytes()
    with pytest.raises(df.InputError, match="job.checkpoint is of another graph.*'time_window'"):
        other().open_static_stream(checkpoint=path)
    assert path.read_bytes() == good
    with sums(lateness=3, max_jump=50).open_static_stream(checkpoint=path) as stream:
        assert stream.finish() == {"y": [(None, 0, 10, 5)]}


def test_the_state_of_another_graph_is_carried_over_by_restore(path, tmp_path):
    with sums().open_static_stream(checkpoint=path) as stream:
        stream.step({"x": 5})

    def build(x):
        x = flow.keep(x, df.operator(math.isfinite)(x))
        return flow.time_window(x, time=x, size=10, reduce=operator.add)[0]

    options = {"checkpoint": tmp_path / "new.checkpoint", "restore": path.read_bytes()}
    for number in (math.nan, 6):
        with objects(build).open_static_stream(**options) as stream:
            stream.step({"x": number})
    with objects(build).open_static_stream(**options) as stream:
        assert (stream.accepted, stream.finish()) == ({"x": 3}, {"y": [(None, 0, 10, 11)]})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "damaged or cut short"),
        (lambda data: b"", "no snapshot"),
        (lambda data: b"device,value\n", "no snapshot"),
    ],
)
def test_a_file_that_is_no_whole_checkpoint_is_left_alone(damage, message, path):
    with sums().open_static_stream(checkpoint=path):
        pass
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(df.InputError, match=f"job.checkpoint.*{message}"):
        sums().open_static_stream(checkpoint=path)
    assert path.read_bytes() == damaged


def test_one_stream_at_a_time_has_a_checkpoint(on, live, path):
    async def main():
        async with on.open_supervisor(sums()) as supervisor:
            with pytest.raises(df.InputError, match="no parameter"):
                await supervisor.open_stream(checkpoint=path, parameters={"a": 1}).__aenter__()
            async with supervisor.open_stream(checkpoint=path):
                with pytest.raises(df.UsageError, match="another stream has the checkpoint"):
                    await supervisor.open_stream(checkpoint=path).__aenter__()
            async with supervisor.open_stream(checkpoint=path):
                pass

    live(main)


@pytest.mark.parametrize("way", ["trio", "static"])
def test_a_full_disk_fails_the_stream_and_loses_nothing(way, world, path, monkeypatch):
    sync, calls = os.fsync, iter(range(10**6))

    def failing(descriptor):
        if next(calls) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        with pytest.raises(df.CheckpointError, match="job.checkpoint: No space left"):
            run_whole(way, job(), context=world, checkpoint=path, **OFTEN)
    assert not list(path.parent.glob("*.part"))
    run_whole(way, job(), context=world, checkpoint=path)
    check_complete(world)


def test_a_token_that_cannot_be_stored_fails_the_stream(on, live, path):
    async def main():
        with pytest.raises(df.CheckpointError, match="'time_window'.*lock"):  # noqa: PT012
            program = objects(lambda x: flow.time_window(threading.Lock(), time=x, size=5)[0])
            async with on.stream(program, checkpoint=path) as stream:
                await stream.step({"x": 1})
                await stream.checkpoint()

    live(main)


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize("lost", ["checkpoint", "database"])
def test_a_sink_and_a_checkpoint_that_disagree_are_refused(lost, kind, on, live, world, path):
    program = objects(lambda x: KINDS[kind][1]()(x))

    async def run(*numbers):
        async with on.stream(program, context=world, checkpoint=path, **NEVER) as stream:
            for number in numbers:
                await stream.step({"x": number})
            await stream.checkpoint()
            await stream.step({})

    async def main():
        await run(1, 2)
        await run(3)
        os.remove(path if lost == "checkpoint" else world.database)
        before = world.rows()
        for _ in range(2):
            with pytest.raises(df.NodeError, match="has committed [30] tokens.*(lost|repeated)"):
                await run(4, 5, 6, 7)
        assert world.rows() == before

    live(main)


def test_a_sink_that_stores_no_count_is_refused(world, path):
    class Forgetful(Table):
        def committed(self):
            return 0

    program = objects(lambda x: df.operator(Forgetful)()(x))
    with pytest.raises(df.NodeError, match="`committed` to return 1, got 0"):  # noqa: PT012
        with program.open_static_stream(context=world, checkpoint=path) as stream:
            for number in range(2):
                stream.step({"x": number})
                stream.checkpoint()


def test_a_node_that_hangs_cannot_keep_its_owner_from_leaving(on, live, path):
    program = objects(lambda x: df.operator(outputs=())(pause)(x))

    async def main():
        async with on.open_supervisor(program, grace=0.05) as supervisor:
            with pytest.raises(df.CheckpointError, match="no progress for 0.05 s"):
                async with supervisor.open_stream(checkpoint=path) as stream:
                    await stream.send({"x": 3600})

    live(main)
    assert not path.exists()


def test_a_firing_that_no_channel_can_hold_is_named(on, live, path):
    @df.operator
    def endless(x):
        while True:
            yield x

    async def main():
        with pytest.raises(df.CheckpointError, match="'endless' has more to give"):  # noqa: PT012
            async with on.stream(objects(endless, max_capacity=256), checkpoint=path) as stream:
                await stream.send({"x": 1})
                await pause(0.01)
                await stream.checkpoint()

    live(main)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"checkpoint": 3}, df.UsageError, "path of a file"),
        ({"checkpoint": ""}, df.UsageError, "path of a file"),
        ({"checkpoint": "."}, df.InputError, "cannot keep a checkpoint.*directory"),
        ({"checkpoint_every": 1}, df.UsageError, "give checkpoint= too"),
        ({"checkpoint": "a", "checkpoint_every": 0}, df.UsageError, "positive number"),
        ({"checkpoint": "a", "checkpoint_every": math.nan}, df.UsageError, "positive number"),
        ({"checkpoint": "a"}, df.UsageError, "cannot tell where its feeds should go on"),
    ],
)
def test_bad_options_are_refused(options, error, message, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(error, match=message):
        sums().run_static({"x": [1]}, **options)


def test_a_graph_whose_state_is_unknown_is_refused_at_once(path):
    graph = df.Graph()
    graph.output("y", df.operator(lambda: (yield 1))())
    with pytest.raises(df.GraphError, match="generator.*a class with `read`"):
        df.compile(graph).run_static(checkpoint=path)
    with sums().open_static_stream() as stream, pytest.raises(df.UsageError, match="has none"):
        stream.checkpoint()


@pytest.mark.parametrize(
    ("base", "members", "options", "message"),
    [
        (object, {"read": lambda self: None}, {}, r"`read\(self, position\)`"),
        (object, {"read": lambda self, position: (yield)}, {}, "does not yield"),
        (object, {"commit": lambda self, tokens, count: None}, {}, r"`committed\(self\)`"),
        (Numbers, {"commit": Table.commit}, {}, "make two classes"),
        (Numbers, {}, {"state": ("offset",)}, "no state but its position"),
        (Numbers, {}, {"outputs": ()}, "gives tokens"),
        (Numbers, {}, {"fallback": print}, "no fallback="),
        (Table, {"flush": lambda self: None}, {}, "never flushed"),
        (Table, {}, {"restarts": 1}, "would lose a batch"),
        (Table, {}, {"shape": ()}, "gives no tokens"),
    ],
)
def test_a_class_that_breaks_the_protocol_is_refused(base, members, options, message):
    with pytest.raises(df.GraphError, match=message):
        df.operator(**options)(type("Broken", (base,), members))


def test_a_sink_belongs_outside_a_keyed_function():
    with pytest.raises(df.GraphError, match="belongs to the whole stream"):
        objects(lambda x: flow.keyed(lambda y: (PlainTable()(y), y)[1], x, key=x)[1])


@pytest.mark.parametrize("result", [[1, 2], ("text", 1), (iter([1]), 1), np.zeros(2)])
def test_a_read_that_gives_no_tokens_and_position_is_named(result):
    graph = df.Graph()
    graph.output("y", df.operator(type("Bad", (), {"read": lambda self, position: result}))()())
    with pytest.raises(df.NodeError, match="a list of tokens and the position after them"):
        df.compile(graph).run_static()


# On a cluster, whose workers are simulated


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_partitions_outlive_their_workers_and_their_driver(kind, on, live, tmp_path):
    program, rng, ended = job(kind), random.Random(kind), set()
    worlds = [World(tmp_path / f"{number}.db", 10 + 10 * number) for number in range(2)]

    async def partition(supervisor, world):
        options = {"context": world, "checkpoint": f"{world.database}.checkpoint"}
        async with supervisor.open_stream(**options, **OFTEN) as stream:
            await stream.finish()
        ended.add(world.database)

    async def main():
        seconds = 0.01
        while len(ended) < len(worlds):
            async with simulated(on, program, loses_answer=at_random(rng, 0.15)) as supervisor:
                with on.within(seconds := 2 * seconds):
                    await on.gather(*(functools.partial(partition, supervisor, w) for w in worlds))

    live(main)
    for world in worlds:
        check_complete(world)


def test_a_stream_on_a_cluster_is_suspended_and_goes_on_in_one_process(on, live, world, path):
    program, world.ends, world.length = job(), False, 35

    async def main():
        async with simulated(on, program) as supervisor:
            async with supervisor.open_stream(context=world, checkpoint=path, **NEVER) as stream:
                await until(lambda: stream.statistics().nodes["stamped"].firings == 3 * 35)
                await supervisor.drain(stream.worker)
                assert world.rows() == []

    live(main)
    check_complete(world)
    program.run_static(context=World(world.database), checkpoint=path)
    check_complete(World(world.database))


def test_a_driver_that_cannot_write_fails_the_stream(on, live, world, path):
    async def main():
        async with simulated(on, job()) as supervisor:
            with pytest.raises(df.CheckpointError, match="not a regular file"):  # noqa: PT012
                async with supervisor.open_stream(context=world, checkpoint=path) as stream:
                    path.mkdir()
                    await stream.finish()

    live(main)
    assert world.rows() == []
