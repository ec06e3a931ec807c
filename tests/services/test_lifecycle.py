"""However a node's life goes wrong, its `close` runs and only its own stream ends."""

import asyncio
import contextlib
import math
import threading

import numpy as np
import pytest
import trio

import dataflow as df
from tests.running import graph_of, listed, objects


def connection(on, closes):
    """A node with a background task. Its stream's context says what goes wrong."""

    @df.operator(timeout=10)
    class Connection:
        async def open(self, *, context):
            self.stack = contextlib.AsyncExitStack()
            self.stop = on.event()
            if on.name == "trio":
                nursery = await self.stack.enter_async_context(trio.open_nursery())
                nursery.start_soon(self.listen, context)
            else:
                group = await self.stack.enter_async_context(asyncio.TaskGroup())
                group.create_task(self.listen(context))
            await on.sleep(100 if context == "open sticks" else 2)
            if context == "open raises":
                raise PermissionError("refused")

        async def listen(self, trouble):
            if trouble in DROPS:
                await on.sleep(DROPS[trouble])
                raise ConnectionError("dropped")
            await self.stop.wait()

        async def __call__(self, x):
            await on.sleep(2)
            return x

        async def close(self, *, context):
            closes.append(context)
            self.stop.set()
            await self.stack.aclose()

    return Connection()


DROPS = {"drops in open": 1, "drops when idle": 2.5, "drops in a firing": 4}


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        *((trouble, "its background task: ConnectionError: dropped") for trouble in DROPS),
        ("open raises", "its open: PermissionError: refused"),
        ("open sticks", "its open: TimeoutError: it took longer than 10 s"),
    ],
)
def test_trouble_in_a_task_group_that_open_entered_ends_one_stream(trouble, message, on):
    closes = []

    async def main():
        before = on.tasks()
        async with on.open_supervisor(objects(connection(on, closes))) as supervisor:
            async with supervisor.open_stream(context="healthy") as healthy:
                async with supervisor.open_stream(context=trouble) as stream:
                    await on.sleep(3)
                    with pytest.raises(df.NodeError, match=message):
                        await stream.step({"x": 1})
                assert await healthy.step({"x": 2}) == {"y": [2]}
        assert on.tasks() == before

    on(main)
    assert closes == [trouble, "healthy"]


def test_a_stream_may_be_left_while_open_is_inside_a_task_group(on):
    closes = []

    async def main():
        async with on.stream(objects(connection(on, closes)), context="left"):
            await on.sleep(1)
        assert on.now() == pytest.approx(1)

    on(main)
    assert closes == ["left"]


async def test_a_close_that_forgets_its_nursery_ends_one_stream(autojump_clock):
    managers = []

    @df.operator
    class Forgetful:
        async def open(self):
            managers.append(trio.open_nursery())
            await managers[-1].__aenter__()

        def __call__(self, x):
            return x

    async with df.open_supervisor(objects(Forgetful())) as supervisor:
        for _ in range(2):
            async with supervisor.open_stream() as stream:
                assert await stream.step({"x": 1}) == {"y": [1]}
                with pytest.raises(df.NodeError, match="its close: RuntimeError"):
                    await stream.finish()


@pytest.mark.parametrize("where", ["function", "__init__", "open", "__call__", "close"])
def test_plain_code_that_reads_a_cancelled_future_fails_its_stream(where, on):
    def read(*_):
        raise asyncio.CancelledError

    kind = type("Reader", (), {"__call__": lambda self, x: x} | {where: read})
    program = objects(df.operator(read) if where == "function" else df.operator(kind)())
    for tokens in ([1], [1, 2]):
        with pytest.raises(df.NodeError, match="it raised CancelledError"):
            on(lambda tokens=tokens: on.run(program, {"x": tokens}))


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_a_node_that_exits_on_a_private_loop_is_closed_and_reported(loop):
    closes = []

    @df.operator
    class Quitter:
        async def __call__(self, x):
            raise SystemExit(3)

        def close(self):
            closes.append(self)

    graph = df.Graph(loop=loop)
    graph.output("y", Quitter()(graph.input("x", ())))
    with pytest.raises(df.NodeError, match=r"it raised SystemExit\(3\)"):
        df.compile(graph).run_static({"x": [1.0]})
    assert len(closes) == 1


@pytest.mark.parametrize("static", [False, True])
def test_close_does_not_queue_behind_the_stuck_call_that_it_releases(static, on):
    released = threading.Event()

    @df.operator(blocking=True, threads=1, timeout=0.05, fallback=lambda error, x: "late")
    class Socket:
        def __call__(self, x):
            released.wait()

        def close(self):
            released.set()

    program, feeds = objects(Socket()), {"x": [1]}
    run = program.run_static if static else lambda f: on(lambda: on.run(program, f), virtual=False)
    assert (run(feeds), released.is_set()) == ({"y": ["late"]}, True)


def test_the_static_scheduler_bounds_a_blocking_open():
    released = threading.Event()

    @df.operator(blocking=True, timeout=0.01)
    class Socket:
        def open(self):
            released.wait()

        def __call__(self, x):
            return x

        def close(self):
            released.set()

    with pytest.raises(df.NodeError, match="its open: TimeoutError"):
        objects(Socket()).run_static({"x": [1]})
    assert released.is_set()


def test_a_timeout_may_be_infinite():
    wait = df.operator(blocking=True, timeout=math.inf)(lambda x: threading.Event().wait(x))
    assert objects(wait).run_static({"x": [0.01]}) == {"y": [False]}


def test_declared_state_is_private_though_it_starts_as_a_setting_or_on_the_class():
    @df.operator(state=("total", "seen"))
    class Sum:
        seen = []  # noqa: RUF012

        def __init__(self, start):
            self.total = start

        def __call__(self, x):
            self.total += x
            self.seen.append(x)
            return self.total * len(self.seen)

    program = df.compile(graph_of(Sum(np.zeros(()))))
    for _ in range(2):
        assert listed(program.run_static({"x": [1.0, 2.0]})) == {"y": [1, 6]}


def test_state_that_is_never_set_is_named():
    kind = type("Lazy", (), {"__call__": lambda self, x: x})
    with pytest.raises(df.NodeError, match="no attribute 'buffer'.*state= must be set"):
        objects(df.operator(state=("buffer",))(kind)()).run_static({"x": [1]})
