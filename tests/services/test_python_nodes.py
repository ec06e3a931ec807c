"""Every kind of Python node, under every way to run."""

import asyncio
import contextlib
import contextvars
import itertools
import sys
import threading
import traceback

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import aio, flow
from tests.running import graph_of, objects


async def pause():
    await (trio if trio.lowlevel.in_trio_task() else asyncio).sleep(0)


def twice(x):
    yield x
    yield x


async def twice_async(x):
    for _ in range(2):
        await pause()
        yield x


async def odd_async(x):
    await pause()
    return x if x % 2 else df.NOTHING


async def pairs(numbers):
    async for first in numbers:
        yield first + await anext(numbers, 100)


class Sums:
    def __init__(self, start):
        self.total = start

    def __call__(self, x):
        self.total += x
        return self.total

    def flush(self):
        yield -self.total


class AsyncSums(Sums):
    async def open(self):
        await pause()
        self.total *= 2

    async def flush(self):
        await pause()
        return -self.total


KINDS = {
    "function": (df.operator(lambda x: x if x % 2 else df.NOTHING), [1, 3]),
    "generator": (df.operator(twice), [1, 1, 2, 2, 3, 3]),
    "async": (df.operator(odd_async), [1, 3]),
    "concurrent": (df.operator(concurrency=3)(twice_async), [1, 1, 2, 2, 3, 3]),
    "async generator": (df.operator(twice_async), [1, 1, 2, 2, 3, 3]),
    "streaming": (df.operator(streaming=True)(pairs), [3, 103]),
    "class": (df.operator(Sums)(10), [11, 13, 16, -16]),
    "async class": (df.operator(AsyncSums)(start=10), [21, 23, 26, -26]),
}


@pytest.mark.parametrize("capacity", [1, 64])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_its_tokens(kind, capacity, run):
    node, expected = KINDS[kind]
    program = objects(node, capacity=capacity)
    for _ in range(2):  # a second stream starts afresh
        assert run(program, {"x": [1, 2, 3]}) == {"y": expected}


def iter_ident(x):
    yield threading.get_ident()


@pytest.mark.parametrize("code", [lambda x: threading.get_ident(), iter_ident])
def test_a_blocking_node_runs_in_a_thread(code, on):
    program = objects(df.operator(blocking=True)(code))
    for outputs in (
        on(lambda: on.run(program, {"x": [0]}), virtual=False),
        program.run_static({"x": [0]}),
    ):
        (ident,) = outputs["y"]
        assert ident != threading.get_ident()


def test_several_outputs_and_their_types(run):
    @df.operator(outputs={"half": {"shape": (), "dtype": "float32"}, "word": None})
    def split(x):
        yield x / 2, df.NOTHING
        yield df.NOTHING, str(x)

    def build(x):
        half, word = split(x)
        return {"half": half + 1, "word": word}

    assert run(objects(build, backend="native"), {"x": [1, 2]}) == {
        "half": [1.5, 2],
        "word": ["1", "2"],
    }


def test_ports_by_name_defaults_and_plain_arguments():
    @df.operator
    def label(x, prefix="", *rest, scale=1, context):
        return f"{context}{prefix}{x * scale}{rest}"

    program = objects(lambda x: {"a": label(x), "b": label(scale=3, x=x), "c": label(x, "p", 2)})
    assert program.run_static({"x": [1]}, context=">") == {
        "a": [">1()"],
        "b": [">3()"],
        "c": [">p1(2,)"],
    }


def test_an_array_that_a_node_reuses_is_copied():
    buffer = np.zeros(1)

    @df.operator
    def fill(x):
        buffer[:] = x
        return buffer

    assert objects(fill).run_static({"x": [1, 2]}) == {"y": [1, 2]}


def test_sources_and_sinks(run):
    seen, closed = [], []

    @df.operator
    def numbers(start):
        try:
            yield from itertools.count(start)
        finally:
            closed.append(True)

    @df.operator
    async def three():
        for letter in "abc":
            yield letter

    @df.operator(outputs=())
    async def note(x, number):
        await pause()
        seen.append((x, number))

    program = objects(lambda x: note(x, numbers(5)) or {"y": three()})
    assert run(program, {"x": list("uv")}) == {"y": list("abc")}
    assert (seen, closed) == ([("u", 5), ("v", 6)], [True])


def test_a_yield_is_delivered_at_once_and_then_waits_for_room(on):
    made = []

    @df.operator
    async def slowly(x):
        for number in range(10):
            made.append(number)
            yield number
            await on.sleep(1)

    async def main():
        async with on.stream(objects(lambda x: flow.buffer(slowly(x), 3))) as stream:
            await stream.send({"x": None})
            start = on.now()
            assert (await anext(stream), on.now()) == (("y", 0), start)
            await on.sleep(100)
            assert made == [0, 1, 2, 3]

    on(main)


def test_concurrent_firings_overlap_and_keep_their_order(on):
    @df.operator(concurrency=3)
    async def wait(x):
        await on.sleep(x)
        return x

    async def main():
        start = on.now()
        assert await on.run(objects(wait), {"x": [3, 2, 1, 3, 2, 1]}) == {"y": [3, 2, 1, 3, 2, 1]}
        assert on.now() - start == pytest.approx(4)

    on(main)


async def test_a_streaming_node_reads_and_yields_at_any_time(autojump_clock):
    @df.operator(streaming=True)
    async def echo_later(words, delay):
        send, receive = trio.open_memory_channel(100)

        async def read():
            async with send:
                async for word in words:
                    await send.send(word)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            yield "hello"
            async for word in receive:
                await trio.sleep(delay)
                yield word

    async with df.open_supervisor(objects(lambda x: echo_later(x, 5))) as supervisor:
        async with supervisor.open_stream() as stream:
            assert await anext(stream) == ("y", "hello")
            await stream.send({"x": "a"})
            await stream.send({"x": "b"})
            assert (await anext(stream), trio.current_time()) == (("y", "a"), 5)
        async with supervisor.open_stream() as stream:
            await stream.send({"x": "c"})
            assert await stream.finish() == {"y": ["hello", "c"]}


async def test_open_may_enter_a_nursery_that_close_leaves(autojump_clock):
    @df.operator(timeout=1)
    class Ticker:
        ticks = 0

        async def open(self):
            self.stack = contextlib.AsyncExitStack()
            self.nursery = await self.stack.enter_async_context(trio.open_nursery())
            self.nursery.start_soon(self.tick)

        async def tick(self):
            while True:
                await trio.sleep(1)
                self.ticks += 1

        async def __call__(self, x):
            return self.ticks

        async def close(self):
            self.nursery.cancel_scope.cancel()
            await self.stack.aclose()

    async with df.open_supervisor(objects(Ticker())) as supervisor:
        async with supervisor.open_stream() as stream:
            await trio.sleep(3.5)
            assert await stream.step({"x": 0}) == {"y": [3]}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("fails_in", [None, "open", "call", "flush", "close"])
def test_close_runs_once_however_a_node_ends(fails_in, is_async, run):
    calls = []

    def step(name):
        def method(self, *x):
            calls.append(name)
            if name == fails_in:
                raise KeyError(name)

        async def async_method(self, *x):
            await pause()
            method(self, *x)

        return async_method if is_async else method

    hooks = {name: step(name) for name in ("open", "flush", "close")}
    node = df.operator(type("Node", (), {**hooks, "__call__": step("call")}))
    with pytest.raises(df.NodeError, match=fails_in) if fails_in else contextlib.nullcontext():
        run(objects(node()), {"x": [0]})
    assert calls.count("close") == 1
    assert calls[-1] == "close"


def test_a_node_sees_its_own_streams_context_variables(on):
    who = contextvars.ContextVar("who")

    @df.operator
    async def ask(x):
        return who.get()

    async def main():
        async def client(name):
            who.set(name)
            async with supervisor.open_stream() as stream:
                for _ in range(3):
                    assert await stream.step({"x": 0}) == {"y": [name]}

        async with on.open_supervisor(objects(ask)) as supervisor:
            await on.gather(lambda: client("a"), lambda: client("b"))

    on(main)


@pytest.mark.parametrize("library", [asyncio, trio])
def test_every_way_to_run_honours_the_graphs_loop(library, on):
    @df.operator(streaming=True)
    async def relay(x):
        async for token in x:
            await library.sleep(0.001)
            yield token

    graph = df.Graph(loop=library.__name__)
    graph.output("y", relay(graph.input("x", dtype=object)))
    program, threads = df.compile(graph), set(threading.enumerate())
    assert on(lambda: on.run(program, {"x": [1, 2]}), virtual=False) == {"y": [1, 2]}
    assert program.run_static({"x": [1, 2]}) == {"y": [1, 2]}
    assert not [t for t in set(threading.enumerate()) - threads if library.__name__ in t.name]


def test_a_node_under_the_wrong_loop_is_told_what_to_declare(on):
    library = asyncio if on.name == "trio" else trio

    @df.operator
    async def wait(x):
        await library.sleep(0.001)

    with pytest.raises(df.NodeError, match=rf"df\.Graph\(loop='{library.__name__}'\)"):
        on(lambda: on.run(objects(wait), {"x": [1]}))


def test_the_static_scheduler_starts_no_loop_for_synchronous_nodes():
    names = df.operator(retries=1)(lambda x: {thread.name for thread in threading.enumerate()})
    assert "dataflow trio" not in objects(names).run_static({"x": [0]})["y"][0]


def test_the_static_order_does_not_depend_on_how_long_async_nodes_take():
    @df.operator
    async def wait(x, label, *, context):
        await trio.sleep(context[label])
        return label

    program = objects(lambda x: flow.merge(wait(x, "a"), wait(x, "b")))
    delays = {"a": 0.02, "b": 0}, {"a": 0, "b": 0.02}
    first, second = (program.run_static({"x": [0, 0]}, context=each) for each in delays)
    assert first == second


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (df.operator(outputs=("a", "b"))(lambda x: (x,)), r"its 2 outputs \('a', 'b'\), got 1 val"),
        (df.operator(outputs=("a", "b"))(lambda x: x), "got int; put df.NOTHING"),
        (df.operator(shape=(2,))(lambda x: "a"), r"takes float32 of shape \(2,\), got str"),
        (df.operator(dtype=bytes, fallback=print)(lambda x: "a"), r"use \.encode\(\)"),
        (df.operator(lambda x: pause()), "write the node itself with `async def`"),
    ],
)
def test_wrong_outputs_name_the_remedy(node, message):
    program = objects(lambda x: y[0] if isinstance(y := node(x), tuple) else y)
    with pytest.raises(df.NodeError, match=message):
        program.run_static({"x": [1]})


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ({"timeout": 1}, twice, "`async def`, or add blocking=True"),
        ({"concurrency": 2}, twice, "`async def`, or add blocking=True"),
        ({"concurrency": 2, "blocking": True}, Sums, r"state=\(\)"),
        ({"concurrency": 2, "restarts": 1}, odd_async, "with concurrency=, use fallback="),
        ({}, lambda context, x: x, r"put it last, as in \(x, \*, context\)"),
        ({}, type("Greeter", (Sums,), {"open": twice}), "`open` and `close` cannot yield"),
        ({"streaming": True}, type("Pairs", (Sums,), {"__call__": pairs}), "never flushed"),
        ({"blocking": True}, odd_async, "leave it out"),
        ({"streaming": True}, twice, "needs an async generator"),
        ({"streaming": True, "retries": 1}, pairs, "use restarts="),
        ({"state": ("a",)}, twice, "attributes of a class"),
        ({"state": "total"}, Sums, "tuple of distinct names"),
        ({"timeout": -1}, odd_async, "positive number of seconds"),
        ({"outputs": ("a", "b"), "shape": ()}, twice, "describe one output"),
        ({}, type("Empty", (), {}), "needs a __call__"),
        ({}, "text", "takes a function or a class"),
    ],
)
def test_a_bad_declaration_is_refused(options, code, message):
    with pytest.raises(df.GraphError, match=message):
        df.operator(**options)(code)


def test_a_fallback_must_take_the_error_and_the_inputs():
    node = df.operator(fallback=lambda error: None)(twice)
    with pytest.raises(df.GraphError, match=r"the node's 1 input\(s\), but takes \(error\)"):
        graph_of(node)


def test_a_class_may_fire_through_a_static_method():
    node = df.operator(type("Twice", (), {"__call__": staticmethod(twice)}))
    assert objects(node()).run_static({"x": [1]}) == {"y": [1, 1]}


def test_a_class_takes_its_settings_first():
    with pytest.raises(df.GraphError, match=r"settings first.*Sums\(start\)\(x\)"):
        graph_of(df.operator(Sums))


def test_a_node_error_chains_the_cause_and_its_traceback(run):
    @df.operator
    async def broken(x):
        return {}[x]

    with pytest.raises(df.NodeError) as caught:
        run(objects(broken), {"x": [7]})
    assert caught.value.__cause__.args == (7,)
    assert "return {}[x]" in "".join(traceback.format_exception(caught.value))


def test_each_api_names_the_other_under_the_wrong_loop():
    program = objects(df.operator(twice))
    with pytest.raises(df.UsageError, match=r"dataflow\.aio\.run"):
        asyncio.run(program.run({"x": []}))
    with pytest.raises(df.UsageError, match=r"df\.open_supervisor"):
        trio.run(aio.run, program, {"x": []})


def test_annotations_may_name_what_is_imported_only_for_type_checking():
    """Python 3.14 evaluates them when asked. Earlier ones need the future import for that."""
    source = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    source += """
@df.operator(fallback=lambda error, x: x, shape=())
def double(x: Missing) -> Missing: return 2 * x

@df.operator(state=())
class Add:
    def __init__(self, amount: Missing): self.amount = amount
    async def __call__(self, x: Missing, *, context: Missing) -> Missing: return x + self.amount

@df.meta_operator
def both(x: Missing) -> Missing:
    def same(y: Missing) -> Missing: return y
    return Add(1)(flow.cond(x > 0, double, same, x))
"""
    exec(source, names := {"df": df, "flow": flow})
    graph = df.Graph()
    graph.output("y", names["both"](graph.input("x", ())))
    assert df.compile(graph, "numpy").run_static({"x": [3.0]}) == {"y": [7]}
