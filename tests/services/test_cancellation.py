"""Cancel at every checkpoint: no token is lost or repeated, and nothing is left behind."""

import itertools

import pytest

import dataflow as df
from dataflow import flow
from tests.running import objects

TOKENS = list(range(6))
EXPECTED = [n for n in TOKENS for _ in range(2)] + ["end"]


@pytest.fixture
def closes():
    return []


@pytest.fixture
def program(on, closes):
    @df.operator
    class Twice:
        async def open(self):
            await on.sleep(1)

        async def __call__(self, x, *, context):
            for _ in range(2):
                await on.sleep(context)
                yield x

        async def flush(self):
            await on.sleep(1)
            return "end"

        async def close(self):
            closes.append("async")
            await on.sleep(1)

    @df.operator
    class Relay:
        def __call__(self, x):
            return x

        def close(self):
            closes.append("sync")

    return objects(lambda x: Relay()(Twice()(x)), capacity=1)


async def by_steps(stream, attempt):
    got = []
    while (sent := stream.accepted["x"]) < len(TOKENS):
        returned, outputs = await attempt(stream.step({"x": TOKENS[sent]}))
        got += outputs["y"] if returned else []
    while not (result := await attempt(stream.finish()))[0]:
        pass
    return got + result[1]["y"]


async def by_duplex(stream, attempt, gather):
    got = []

    async def send():
        for token in TOKENS:
            while not (await attempt(stream.send({"x": token})))[0]:
                assert stream.accepted["x"] == token
        await stream.end()

    async def read():
        async def read_one():
            return await anext(stream, None)

        while (result := await attempt(read_one())) != (True, None):
            got.extend(result[1][1:] if result[0] else ())

    await gather(send, read)
    return got


@pytest.mark.parametrize("checkpoint", range(6))
@pytest.mark.parametrize("way", ["steps", "duplex"])
def test_a_cancelled_call_can_be_made_again(way, checkpoint, on, program, closes):
    cancelled, turns = [], {}

    async def attempt(call):
        # Every other call of each kind is cancelled, so that all make progress.
        turn = next(turns.setdefault(call.__name__, itertools.count()))
        result = await on.cancelled_at(None if turn % 2 else checkpoint, call)
        cancelled.append(not result[0])
        return result

    async def main():
        before = on.tasks()
        async with on.stream(program, context=1) as stream:
            if way == "steps":
                assert await by_steps(stream, attempt) == EXPECTED
            else:
                assert await by_duplex(stream, attempt, on.gather) == EXPECTED
        assert on.tasks() == before

    on(main)
    assert sorted(closes) == ["async", "sync"]
    assert any(cancelled) or checkpoint > 1


@pytest.mark.parametrize("wait", [1, 1e9], ids=["working", "stuck"])
@pytest.mark.parametrize("way", ["steps", "duplex", "run"])
def test_a_cancelled_block_closes_every_node_once(way, wait, on, program, closes):
    async def attempt(call):
        return True, await call

    async def whole():
        if way == "run":
            return await on.run(program, {"x": TOKENS}, context=wait)
        async with on.stream(program, context=wait) as stream:
            await (
                by_steps(stream, attempt)
                if way == "steps"
                else by_duplex(stream, attempt, on.gather)
            )

    async def main():
        before = on.tasks()
        for checkpoint in range(150):
            closes.clear()
            with on.within(100):
                if (await on.cancelled_at(checkpoint, whole()))[0]:
                    return
            assert (sorted(closes), on.tasks()) == (["async", "sync"], before), checkpoint

    on(main)


def test_a_node_that_sticks_in_its_cleanup_is_cancelled_again(on):
    @df.operator
    class Stubborn:
        async def __call__(self, x):
            try:
                await on.sleep(1e9)
            finally:
                await on.sleep(1e9)

        async def close(self):
            await on.sleep(1e9)

    async def main():
        with on.within(1):
            await on.run(objects(Stubborn()), {"x": [0]})
        assert on.now() < 10

    on(main)


@pytest.mark.parametrize("endless", ["source", "cycle"])
def test_endless_work_starves_no_other_task(endless, on):
    graph, ignore = df.Graph(), df.operator(outputs=())(lambda x: None)
    graph.output("y", graph.input("x", ()))
    if endless == "source":
        ignore(graph.include(df.operator(lambda: 1)()))
    else:
        count = flow.memorize(graph.constant(0.0), steps=10**15)
        ignore(count.feed(count.previous + 1))

    async def main():
        async with on.stream(df.compile(graph)) as stream:
            for number in range(20):
                await stream.send({"x": float(number)})
                assert await anext(stream) == ("y", number)
            assert stream.statistics().nodes["lambda"].firings > 20

    on(main)
