"""Every way to run a whole stream, behind one synchronous signature.

Each takes lists of tokens by input name, and returns lists of tokens by output name. If the stream
fails, the error's `outputs` holds all that the stream made, delivered or not.
"""

import contextlib
import warnings

import numpy as np
import trio
import trio.testing

import dataflow as df
from dataflow import aio
from dataflow.errors import StreamFailure
from tests.loops import On


def graph_of(build, shape=(), dtype="float32", inputs="x"):
    """A graph whose output "y" is `build` of its inputs. A dict from `build` names several."""
    graph = df.Graph()
    built = build(*(graph.input(name, shape, dtype) for name in inputs))
    named = {} if built is None else built if isinstance(built, dict) else {"y": built}
    for name, value in named.items():
        graph.output(name, value)
    return graph


def objects(build, inputs="x", backend="numpy", **options):
    """A program of inputs that take any object."""
    return df.compile(graph_of(build, None, object, inputs), backend, **options)


def floats(count):
    return [float(number) for number in range(count)]


def listed(outputs):
    """Outputs as plain lists, to compare with `==`."""
    return {name: [np.asarray(t).tolist() for t in tokens] for name, tokens in outputs.items()}


def bits(outputs):
    return {
        name: [(t.dtype.str, t.shape, t.tobytes()) for t in tokens]
        for name, tokens in outputs.items()
    }


def rounds(feeds):
    """The nth token of each input that has one, for each n."""
    longest = max(map(len, feeds.values()), default=0)
    return [{name: t[n] for name, t in feeds.items() if n < len(t)} for n in range(longest)]


def with_leftovers(run, *arguments):
    """What `run` returns, and whether it warned of leftovers."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", df.LeftoverWarning)
        result = run(*arguments)
    assert len(caught) <= 1
    return result, bool(caught)


def in_trio(function, *arguments):
    """Under virtual time, so that a stream that waits forever fails at once."""

    async def guarded():
        with trio.fail_after(1e6):
            return await function(*arguments)

    return trio.run(guarded, clock=trio.testing.MockClock(autojump_threshold=0))


@contextlib.asynccontextmanager
async def open_stream(program, **options):
    async with (
        df.open_supervisor(program) as supervisor,
        supervisor.open_stream(**options) as stream,
    ):
        yield stream


def run(program, feeds, parameters=None):
    return in_trio(lambda: program.run(feeds, parameters=parameters))


def run_async_feeds(program, feeds, parameters=None):
    async def trickle(tokens, pause):
        for token in tokens:
            await trio.sleep(pause)
            yield token

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            sources = {
                name: await stack.enter_async_context(contextlib.aclosing(trickle(tokens, pause)))
                for pause, (name, tokens) in enumerate(feeds.items())
            }
            return await program.run(sources, parameters=parameters)

    return in_trio(main)


def run_asyncio(program, feeds, parameters=None):
    return On("asyncio")(lambda: aio.run(program, feeds, parameters=parameters))


def run_static(program, feeds, parameters=None):
    return program.run_static(feeds, parameters=parameters)


def live_steps(program, feeds, parameters=None):
    """The result of each step, and then of `finish`."""

    async def main():
        async with open_stream(program, parameters=parameters) as stream:
            for tokens in rounds(feeds):
                results.append(await stream.step(tokens))
            results.append(await stream.finish())

    with _keeping_results(program) as results:
        in_trio(main)
    return results


def static_steps(program, feeds, parameters=None):
    """The result of each step, and then of `finish`."""
    with (
        _keeping_results(program) as results,
        program.open_static_stream(parameters=parameters) as stream,
    ):
        for tokens in rounds(feeds):
            results.append(stream.step(tokens))
        results.append(stream.finish())
    return results


def step_live(program, feeds, parameters=None):
    return joined(program, live_steps(program, feeds, parameters))


def step_static(program, feeds, parameters=None):
    return joined(program, static_steps(program, feeds, parameters))


def duplex(program, feeds, parameters=None):
    async def send(stream):
        with contextlib.suppress(StreamFailure):  # the reader reports it
            for tokens in rounds(feeds):
                await stream.send(tokens)
            await stream.end()

    async def main():
        async with open_stream(program, parameters=parameters) as stream:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(send, stream)
                with contextlib.suppress(StreamFailure):  # `finish` raises it again, ungrouped
                    async for name, token in stream:
                        results.append({name: [token]})
            results.append(await stream.finish())

    with _keeping_results(program) as results:
        in_trio(main)
    return joined(program, results)


def joined(program, results):
    return {name: [t for out in results for t in out.get(name, ())] for name in program.outputs}


@contextlib.contextmanager
def _keeping_results(program):
    results = []
    try:
        yield results
    except StreamFailure as failure:
        failure.outputs = joined(program, [*results, failure.outputs])
        raise


WAYS = {
    way.__name__: way
    for way in (run, run_async_feeds, run_asyncio, run_static, step_live, step_static, duplex)
}
