"""Exits, Ctrl-C, a process with no threads or descriptors to spare, and misuse."""

import asyncio
import contextlib
import os
import resource
import signal
import sys
import threading

import pytest
import trio

import dataflow as df
from dataflow import aio, flow
from tests.running import objects
from tests.shared import ROOT


def raisers(error):
    def plain(x):
        raise error

    def generator(x):
        yield x
        raise error

    async def waiting(x):
        raise error

    async def streaming(xs):
        async for x in xs:
            yield x
            raise error

    def failing(hook, *, waits=False):
        async def call(self, x):
            return x

        def fail(self):
            raise error

        return df.operator(type("Node", (), {"__call__": call if waits else print, hook: fail}))()

    yield from map(df.operator, (plain, generator, waiting))
    yield from (df.operator(code, blocking=True) for code in (plain, generator))
    yield df.operator(streaming, streaming=True)
    yield df.operator(lambda x: 1 / 0, fallback=lambda _, x: plain(x))
    yield lambda x: flow.cond(
        df.operator(lambda x: bool(x))(x), df.operator(plain), df.operator(plain), x
    )
    for hook in ("__init__", "open", "flush", "close"):
        yield from (failing(hook), failing(hook, waits=True))


class Abort(BaseException):
    pass


@pytest.mark.parametrize("error", [SystemExit, GeneratorExit, Abort])
def test_an_exit_in_a_node_ends_that_stream_alone(on, error):
    async def use(supervisor):
        async with supervisor.open_stream() as stream:
            await stream.step({"x": 1})
            await stream.finish()

    async def main():
        for node in raisers(error):
            async with on.open_supervisor(objects(node)) as supervisor:
                for _ in range(2):
                    with pytest.raises(df.NodeError, match=error.__name__):
                        await use(supervisor)

    on(main, virtual=False)


@pytest.mark.parametrize("error", [SystemExit, GeneratorExit])
def test_an_exit_in_a_node_fails_a_static_stream(error):
    for node in raisers(error):
        with pytest.raises(df.NodeError, match=error.__name__):
            objects(node).run_static({"x": [1]})


def test_an_exit_from_a_signals_handler_is_no_failure_of_the_node_that_it_strikes():
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit):
            objects(df.operator(lambda x: signal.raise_signal(signal.SIGUSR1))).run_static(
                {"x": [1]}
            )
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.fixture
def _ctrl_c_is_heard():
    """A shell has the commands that it puts in the background ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def ctrl_c_at(line):
    """Deliver the signal as the package comes to its nth line. It yields whether it has."""
    struck, counter = [], iter(range(line + 1))

    def trace(frame, event, argument):
        if event == "line" and next(counter, None) == line:
            struck.append(frame.f_code.co_name)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace if frame.f_code.co_filename.startswith(str(ROOT / "dataflow")) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield struck
    finally:
        sys.settrace(before)


def waiting_program():
    @df.operator
    class Waits:
        async def __call__(self, x):
            return x

    blocking = df.operator(lambda x: x, blocking=True)
    return objects(lambda x: blocking(Waits()(df.operator(lambda x: x)(x))))


@pytest.mark.usefixtures("_ctrl_c_is_heard")
def test_ctrl_c_at_any_line_ends_a_static_stream():
    program = waiting_program()

    def use(line):
        with program.open_static_stream() as stream:
            stream.step({"x": 0})
            with ctrl_c_at(line):
                while True:
                    stream.step({"x": 1})

    for line in range(0, 700, 11):
        with pytest.raises(KeyboardInterrupt):
            use(line)
    assert not any(t.name == "dataflow trio" for t in threading.enumerate())


@pytest.mark.usefixtures("_ctrl_c_is_heard")
def test_ctrl_c_at_any_line_ends_a_program_under_trio():
    program = waiting_program()

    async def client(supervisor):
        async with supervisor.open_stream() as stream:
            while True:
                await stream.step({"x": 1})

    async def main(line):
        with ctrl_c_at(line):
            async with df.open_supervisor(program) as supervisor, trio.open_nursery() as nursery:
                for _ in range(2):
                    nursery.start_soon(client, supervisor)

    for line in range(0, 2500, 61):
        with pytest.raises((KeyboardInterrupt, BaseExceptionGroup)) as caught:
            trio.run(main, line)
        raised = BaseExceptionGroup("", [caught.value])
        assert raised.split(KeyboardInterrupt)[1] is None, line


def test_a_static_stream_that_ctrl_c_struck_gives_no_more_answers():
    def strike(x):
        raise KeyboardInterrupt

    with objects(df.operator(strike)).open_static_stream() as stream:
        with pytest.raises(KeyboardInterrupt):
            stream.step({"x": 1})
        with pytest.raises(df.UsageError, match="closed"):
            stream.step({"x": 1})


@contextlib.contextmanager
def no_threads():
    trio._core._thread_cache.THREAD_CACHE._idle_workers.clear()
    threading.stack_size(1 << 50)
    try:
        yield
    finally:
        threading.stack_size(0)


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("shortage", "node"),
    [
        (no_threads, "function"),
        (no_threads, "class"),
        (no_threads, "async"),
        (no_descriptors, "async"),
    ],
)
def test_a_shortage_fails_the_stream_and_all_works_again_afterwards(shortage, node):
    async def waits(x):
        return x

    nodes = {
        "function": df.operator(lambda x: x, blocking=True, threads=1),
        "class": df.operator(type("Node", (), {"__call__": lambda _, x: x}), blocking=True)(),
        "async": df.operator(waits),
    }
    graph = df.Graph(loop="trio")
    graph.output("y", nodes[node](graph.input("x", dtype=object)))
    program = df.compile(graph)

    async def step(supervisor):
        async with supervisor.open_stream() as stream:
            return await stream.step({"x": 1})

    async def main():
        async with aio.open_supervisor(program) as supervisor:
            with shortage():
                for _ in range(3):
                    with pytest.raises(df.NodeError, match="could start|can't start"):
                        await step(supervisor)
                with pytest.raises(df.NodeError):
                    program.run_static({"x": [1]})
            assert await step(supervisor) == program.run_static({"x": [1]}) == {"y": [1]}

    asyncio.run(main())


def in_a_thread(function):
    raised = []

    def call():
        try:
            function()
        except df.UsageError as error:
            raised.append(str(error))

    (thread := threading.Thread(target=call)).start()
    thread.join()
    return raised


def test_a_static_stream_refuses_a_second_caller():
    @df.operator
    def meddle(x):
        with pytest.raises(df.UsageError, match="another call"):
            stream.step({"x": 2})
        return in_a_thread(stream.reset) + in_a_thread(lambda: stream.step({"x": 2}))

    with objects(meddle).open_static_stream() as stream:
        (refusals,) = stream.step({"x": 1})["y"]
        assert ["a stream for each thread" in each for each in refusals] == [True, True]
        assert in_a_thread(stream.reset) == []  # at rest, any thread may have it
        assert stream.accepted == {"x": 1}


def test_a_live_stream_refuses_other_threads(on):
    async def main():
        async with on.open_supervisor(objects(lambda x: x)) as supervisor:
            async with supervisor.open_stream() as stream:
                calls = [stream.reset, supervisor.set, lambda: trio.run(stream.step, {"x": 1})]
                calls += [lambda: trio.run(supervisor.open_stream().__aenter__)]
                for call in calls:
                    assert "from this thread" in in_a_thread(call)[0]
                assert await stream.step({"x": 1}) == {"y": [1]}

    on(main, virtual=False)


def test_a_static_stream_that_is_dropped_closes_its_nodes_and_says_so():
    closed = threading.Event()

    @df.operator
    class Holder:
        async def __call__(self, x):
            return threading.current_thread()

        def close(self):
            closed.set()

    with pytest.warns(ResourceWarning, match="never closed"):
        (thread,) = objects(Holder()).open_static_stream().step({"x": 1})["y"]
    thread.join(10)
    assert closed.is_set()
    assert not thread.is_alive()


@pytest.mark.parametrize("wrap", ["cond", "while_loop", "scan"])
def test_nesting_past_the_limit_is_refused_by_name(wrap):
    def nest(x, depth):
        def inner(y):
            return nest(y, depth - 1) if depth > 1 else y + 1

        if wrap == "cond":
            return flow.cond(x > 0, inner, lambda y: y, x)
        if wrap == "scan":
            return flow.scan(lambda carry, _: (inner(carry), None), x, length=1)[0]
        return flow.while_loop(lambda y: y < 2, inner, x)[0]

    graph = df.Graph()
    graph.output("y", nest(graph.input("x", ()), 100))
    assert df.compile(graph, "numpy").run_static({"x": [1.0]}) == {"y": [2]}
    with pytest.raises(
        df.GraphError, match=r"\.py:\d+\) is nested 101 deep, past the limit of 100"
    ):
        nest(graph.inputs["x"], 160)
