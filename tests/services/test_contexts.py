"""A node runs in its own stream's context variables, and a blocking one keeps to its thread."""

import asyncio
import contextvars
import functools
import sqlite3
import threading

import anyio
import pytest

import dataflow as df
from dataflow import aio, flow
from tests.running import objects

tenant = contextvars.ContextVar("tenant", default=None)


def test_every_kind_of_node_and_hook_sees_its_own_tenant(on):
    def look(x):
        return tenant.get()

    async def wait(x):
        return tenant.get()

    def give(x):
        yield tenant.get()

    def fail(x):
        raise ConnectionError

    class Hooks:
        def __init__(self, *, context):
            context.append(tenant.get())

        def open(self, *, context):
            context.append(tenant.get())

        def __call__(self, x):
            return tenant.get()

        close = flush = open

    def build(x):
        nodes = [df.operator(code) for code in (look, wait, give)]
        nodes += [df.operator(code, blocking=True) for code in (look, give)]
        nodes += [df.operator(Hooks)(), df.operator(Hooks, blocking=True)()]
        nodes += [df.operator(fail, fallback=lambda error, x: tenant.get())]
        nodes += [lambda x: flow.cond(df.operator(lambda x: bool(x))(x), nodes[0], nodes[0], x)]
        return {f"y{number}": node(x) for number, node in enumerate(nodes)}

    async def client(supervisor, name):
        tenant.set(name)
        seen = []
        async with supervisor.open_stream(context=seen) as stream:
            for number in range(5):
                seen += (token for (token,) in (await stream.step({"x": number})).values())
            await stream.finish()
        assert seen == [name] * (5 * 9 + 2 * 4)

    async def main():
        async with on.open_supervisor(objects(build)) as supervisor:
            await on.gather(*(functools.partial(client, supervisor, name) for name in "abc"))

    on(main, virtual=False)


def test_what_a_node_sets_reaches_neither_its_caller_nor_another_node(run):
    first, second = df.operator(lambda x: tenant.set(x) and x), df.operator(lambda x: tenant.get())
    assert run(objects(lambda x: second(first(x))), {"x": ["a"]}) == {"y": [None]}
    assert tenant.get() is None


@pytest.mark.parametrize("is_static", [False, True])
def test_a_blocking_generator_keeps_its_thread_and_context_to_its_end(on, is_static):
    ends = []

    @df.operator(blocking=True)
    def rows(who):
        mark, database = tenant.set(who), sqlite3.connect(":memory:")
        try:
            while True:
                yield database.execute("select ?", (tenant.get(),)).fetchone()[0]
        finally:
            database.close()
            tenant.reset(mark)
            ends.append(who)

    graph = df.Graph()
    graph.output("y", flow.take(graph.include(rows("a")), 3))
    program = df.compile(graph, capacity=1)
    out = program.run_static() if is_static else on(lambda: on.run(program), virtual=False)
    assert out == {"y": ["a"] * 3}
    for _ in range(500):  # one that was cancelled in mid-call is closed when the call returns
        if not ends:
            threading.Event().wait(0.01)
    assert ends == ["a"]


def test_more_streams_than_threads_each_keep_their_connection(on):
    busy, most, lock = [0], [0], threading.Lock()

    @df.operator(blocking=True, threads=2)
    class Lookup:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def __call__(self, key):
            with lock:
                busy[0] += 1
                most[0] = max(most[0], busy[0])
            (answer,) = self.database.execute("select ? + 1", (key,)).fetchone()
            with lock:
                busy[0] -= 1
            return answer

        def close(self):
            self.database.close()

    async def client(supervisor):
        async with supervisor.open_stream() as stream:
            for key in range(10):
                assert await stream.step({"x": key}) == {"y": [key + 1]}

    async def main():
        async with on.open_supervisor(objects(Lookup())) as supervisor:
            await on.gather(*[functools.partial(client, supervisor)] * 6)

    on(main, virtual=False)
    assert 1 <= most[0] <= 2


def test_a_stuck_instance_holds_one_place_however_often_it_is_tried(on):
    release = threading.Event()

    @df.operator(blocking=True, threads=2, timeout=0.05, retries=3, backoff=0)
    class Call:
        def __call__(self, x):
            return release.wait() if x == "stuck" else x

    async def main():
        async with on.open_supervisor(objects(Call())) as supervisor:
            with pytest.raises(df.NodeError, match="longer than"):
                async with supervisor.open_stream() as stream:
                    await stream.step({"x": "stuck"})
            assert supervisor.statistics().nodes["Call"].abandoned_threads == 1

    try:
        on(main, virtual=False)
    finally:
        release.set()


@pytest.mark.parametrize("caller", ["trio", "asyncio"])
def test_a_node_may_use_anyio_on_another_loop_than_its_callers(caller):
    async def wait(x):
        await anyio.sleep(0)
        return x

    graph = df.Graph(loop="asyncio" if caller == "trio" else "trio")
    in_thread = df.operator(lambda x: asyncio.run(wait(x)), blocking=True)
    graph.output("y", in_thread(df.operator(wait)(graph.input("x", dtype=object))))
    program = df.compile(graph)
    start = program.run if caller == "trio" else functools.partial(aio.run, program)
    assert anyio.run(start, {"x": [1]}, backend=caller) == {"y": [1]}


@pytest.mark.parametrize("block", ["stream", "supervisor"])
def test_a_block_that_anyio_cancels_has_closed_its_nodes(on, block):
    seen = []

    @df.operator
    class Slow:
        async def __call__(self, x):
            await anyio.sleep(9)

        async def close(self):
            await anyio.sleep(3)
            seen.append("closed")

    async def main():
        if block == "supervisor":
            with anyio.move_on_after(1):
                await on.run(objects(Slow()), {"x": [1]})
            seen.append("left")
            return
        async with on.open_supervisor(objects(Slow())) as supervisor:
            with anyio.move_on_after(1):
                async with supervisor.open_stream() as stream:
                    await stream.step({"x": 1})
            seen.append("left")

    on(main)
    assert seen == ["closed", "left"]


def test_each_firing_of_an_async_function_starts_from_its_streams_context(on):
    @df.operator
    async def swap(x):
        before = tenant.get()
        if x % 3 == 0:
            tenant.set(x)
        await on.sleep(0)
        return before

    assert on(lambda: on.run(objects(swap), {"x": range(10)})) == {"y": [None] * 10}
