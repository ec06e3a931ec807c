"""Timeouts, retries, fallbacks and restarts, and the supervisor's own limits."""

import itertools
import logging
import threading

import pytest

import dataflow as df
from dataflow import flow
from tests.running import objects


def test_retries_back_off_and_then_fall_back(on, caplog, capsys):
    times = []

    @df.operator(timeout=5, retries=2, backoff=1, fallback=lambda error, x: (type(error), x))
    async def stuck(x):
        times.append(on.now())
        await on.sleep(100 * x)
        return x

    async def main():
        async with on.stream(objects(stuck)) as stream:
            assert await stream.step({"x": 1}) == {"y": [(TimeoutError, 1)]}
            assert await stream.step({"x": 0}) == {"y": [0]}
            counts = stream.statistics().nodes["stuck"]
            assert (counts.firings, counts.errors, counts.seconds) == (
                2,
                3,
                pytest.approx(on.now() - times[0], abs=0.1),
            )

    on(main)
    first, second, last = (b - a - 5 for a, b in itertools.pairwise(times))
    assert (0.5 <= first <= 1, 1 <= second <= 2, last) == (True, True, pytest.approx(0))
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 3
    assert capsys.readouterr() == ("", "")


def test_a_synchronous_node_is_retried(run):
    attempts = []

    @df.operator(retries=1, backoff=0.001)
    def flaky(x):
        attempts.append(x)
        return 1 / (len(attempts) % 2 == 0) * x

    assert run(objects(flaky), {"x": [1, 2]}) == {"y": [1, 2]}
    assert attempts == [1, 1, 2, 2]


def test_a_generators_timeout_bounds_each_yield_and_ignores_backpressure(on):
    calls = []

    @df.operator(timeout=2, retries=3)
    async def words(waits):
        calls.append(waits)
        for wait in waits:
            await on.sleep(wait)
            yield wait

    async def main():
        async with on.stream(objects(words, capacity=1)) as stream:
            await stream.send({"x": [1, 1, 1, 3]})
            for _ in range(3):
                await on.sleep(50)
                assert await anext(stream) == ("y", 1)
            with pytest.raises(df.NodeError, match="TimeoutError: it took longer than 2 s"):
                await anext(stream)

    on(main)
    assert len(calls) == 1  # it had yielded


@pytest.mark.parametrize("is_async", [False, True])
def test_a_restart_gives_fresh_state_up_to_a_limit(is_async, run):
    lives = []

    class Counter:
        def open(self):
            self.count = 0
            lives.append("open")

        def __call__(self, x):
            self.count += 1 // x
            return self.count

        def close(self):
            lives.append("close")

    class AsyncCounter(Counter):
        async def __call__(self, x):
            return super().__call__(x)

    node = df.operator(restarts=2)(AsyncCounter if is_async else Counter)
    with pytest.raises(df.NodeError, match="firing 6.*used up its 2 restarts") as caught:
        run(objects(node()), {"x": [1, 1, 0, 1, 0, 1, 0]})
    assert caught.value.outputs == {"y": [1, 2, 1, 1]}
    assert lives == ["open", "close"] * 3


def test_a_streaming_node_restarts_on_the_rest_of_its_input(run):
    @df.operator(streaming=True, restarts=1)
    async def session(numbers):
        yield "connected"
        async for number in numbers:
            yield 6 // number

    assert run(objects(session), {"x": [1, 0, 2]}) == {"y": ["connected", 6, "connected", 3]}


def test_stuck_threads_are_abandoned_and_starve_no_other_node(on):
    release, started = threading.Event(), []

    @df.operator(blocking=True, threads=2, timeout=0.05, fallback=lambda error, x: "late")
    def stuck(x):
        started.append(x)
        release.wait()

    program = objects(lambda x: {"a": stuck(x), "b": df.operator(blocking=True)(repr)(x)})

    async def main():
        async with on.stream(program) as stream:
            for number in range(4):
                assert await stream.step({"x": number}) == {"a": ["late"], "b": [str(number)]}
            assert stream.statistics().nodes["stuck"].abandoned_threads == len(started) == 2

    try:
        on(main, virtual=False)
        assert program.run_static({"x": [9]})["a"] == ["late"]
    finally:
        release.set()


def test_a_failure_stops_an_endless_source(on):
    program = objects(
        lambda x: {"y": df.operator(lambda x: 1 / x)(x), "t": df.operator(lambda: 0)()}
    )
    with pytest.raises(df.NodeError, match="ZeroDivisionError"):
        on(lambda: on.run(program, {"x": [1, 0]}))


def test_max_streams_refuses_at_once(on):
    async def main():
        async with on.open_supervisor(objects(lambda x: x), max_streams=1) as supervisor:
            async with supervisor.open_stream():
                with pytest.raises(df.OverloadError, match="1 are open.*max_streams="):
                    await supervisor.open_stream().__aenter__()
            async with supervisor.open_stream():
                counts = supervisor.statistics()
        assert (counts.open_streams, counts.opened, counts.refused) == (1, 2, 1)

    on(main)


def test_leaving_the_supervisor_drains_and_then_cancels(on):
    closed, results, supervisors = [], {}, []

    @df.operator
    class Wait:
        async def __call__(self, x):
            await on.sleep(x)
            return x

        def close(self):
            closed.append(on.now())

    async def client(seconds):
        await on.sleep(1)
        try:
            async with supervisors[0].open_stream() as stream:
                results[seconds] = await stream.step({"x": seconds})
        except df.UsageError as error:
            results[seconds] = str(error)

    async def latecomer():
        await on.sleep(3)
        with pytest.raises(df.OverloadError, match="shutting down"):
            await supervisors[0].open_stream().__aenter__()

    async def service():
        async with on.open_supervisor(objects(Wait()), grace=10) as supervisor:
            supervisors.append(supervisor)
            await on.sleep(2)
        assert closed == pytest.approx([6, 12])

    on(lambda: on.gather(service, latecomer, lambda: client(5), lambda: client(1000)))
    assert results[5] == {"y": [5]}
    assert "the stream is closed" in results[1000]


def test_leaving_a_stream_after_end_lets_its_sinks_finish(on):
    seen = []

    @df.operator(outputs=())
    async def store(x):
        await on.sleep(0.1)
        seen.append(x)

    async def main():
        async with on.stream(objects(store)) as stream:
            for number in range(3):
                await stream.send({"x": number})
            await stream.end()

    on(main)
    assert seen == [0, 1, 2]


def test_statistics_count_each_node_and_add_up_over_streams(on):
    check = df.operator(lambda x: 1 / x)
    program = objects(lambda x: flow.stack(check(x, name="check"), 3, name="three"))

    async def main():
        async with on.open_supervisor(program) as supervisor:
            with pytest.raises(df.NodeError):
                async with supervisor.open_stream() as stream:
                    await stream.step({"x": 0})
            async with supervisor.open_stream() as stream:
                for _ in range(5):
                    await stream.send({"x": 1})
                await on.sleep(1)
                mine, total = stream.statistics(), supervisor.statistics()
        assert (mine.nodes["three"].firings, mine.nodes["three"].queued) == (1, 2)
        assert mine.unread == {"y": 1}
        checks = total.nodes["check"]
        assert (checks.firings, checks.errors, total.failed) == (5, 1, 1)
        assert checks.seconds > 0

    on(main)


def test_finish_does_not_take_the_output_of_a_waiting_reader(on):
    async def main():
        async def send():
            await on.sleep(1)
            await stream.send({"x": 1})
            with pytest.raises(df.UsageError, match="another task is reading.*call `end`"):
                await stream.finish()
            await stream.end()

        async def read():
            assert [pair async for pair in stream] == [("y", 1)]

        async with on.stream(objects(lambda x: x)) as stream:
            await on.gather(send, read)

    on(main)


def test_misuse_names_the_remedy(on):
    @df.operator
    async def slow(x):
        await on.sleep(5)

    async def second(stream):
        await on.sleep(1)
        with pytest.raises(df.UsageError, match="another task.*a stream for each task"):
            await stream.step({"x": 0})

    async def main():
        async with on.stream(objects(slow)) as stream:
            await on.gather(lambda: stream.step({"x": 0}), lambda: second(stream))
            await stream.end()
            with pytest.raises(df.UsageError, match="it has ended; send everything before"):
                await stream.send({"x": 0})
        for use in (stream.finish, stream.snapshot, lambda: stream.send({}), stream.reset):
            with pytest.raises(df.UsageError, match="the stream is closed; use it inside"):
                await use()
        with pytest.raises(df.UsageError, match="no option 'parameter'; did you mean"):
            await on.run(objects(slow), {"x": []}, parameter={})
        with pytest.raises(df.UsageError, match="max_streams= must be"):
            on.open_supervisor(objects(slow), max_streams=0)

    on(main)
