"""No accepted token is lost as a block is left. The workers are simulated."""

import itertools
import random
import threading

import pytest
import trio

import dataflow as df
from dataflow import flow
from tests.cluster.simulation import at_random, simulated
from tests.cluster.test_streams import one_stream
from tests.running import objects

STORED = []


def keep(token):
    """Nodes are pickled with what they refer to, but this travels by name."""
    STORED.append(token)


@pytest.fixture(autouse=True)
def _empty_store():
    STORED.clear()


@df.operator(outputs=())
async def store(x):
    await trio.sleep(1e9 if x == "stuck" else 1)
    keep(x)


async def send_all(stream, tokens):
    for token in tokens:
        await stream.send({"x": token})


def send_and_leave(on, program, tokens, *, ends=False, **options):
    async def main():
        async with one_stream(on, program, **options) as stream:
            await send_all(stream, tokens)
            if ends:
                await stream.end()

    on(main)


@pytest.mark.parametrize("ends", [False, True])
def test_leaving_waits_for_sinks_for_as_long_as_they_make_progress(on_trio, ends):
    send_and_leave(on_trio, objects(store), range(40), ends=ends)
    assert list(range(40)) == STORED


def test_a_stuck_sink_raises_with_the_count(on_trio):
    with pytest.raises(df.UndeliveredError, match=r"3 token.*'store'.*5 s") as raised:
        send_and_leave(on_trio, objects(store), [0, 1, "stuck", 3, 4])
    assert (raised.value.count, STORED) == (3, [0, 1])


def test_a_sink_that_fails_as_the_block_is_left_raises(on):
    with pytest.raises(df.NodeError, match="ZeroDivisionError"):
        send_and_leave(on, objects(df.operator(outputs=())(lambda x: keep(1 / x))), [1, 0])
    assert STORED == [1]


def test_an_exception_leaves_at_once(on_trio):
    with pytest.raises(ZeroDivisionError):
        send_and_leave(on_trio, objects(store), (1 / x for x in (1, 0)))
    assert STORED == []


@df.operator(state=("count",))
class Ticks:
    count = 0

    async def __call__(self):
        await trio.sleep(0.1)
        self.count += 1
        return self.count


def busy(x):
    """Beside the way to its sink are a source, unread output, and a node that is stuck."""
    spread = flow.repeat(x, 3)
    store(df.operator(lambda x, tick: (x, tick))(spread, Ticks()()))

    @df.operator
    async def never(x):
        await trio.sleep_forever()

    return {"unread": spread, "stuck": never(spread)}


@pytest.mark.parametrize("seed", range(4))
def test_the_tokens_reach_the_sink_though_workers_die_meanwhile(seed, on_trio, tmp_path):
    program, deaths = objects(busy), at_random(random.Random(seed), 0.3 * bool(seed), spared=10)

    async def main():
        async with simulated(on_trio, program, loses_answer=deaths) as supervisor:
            async with supervisor.open_stream(record=tmp_path / "run.mcap") as stream:
                await send_all(stream, "abcdefgh")
            return len(supervisor.cluster.actors)

    assert (on_trio(main) > 2) == bool(seed)
    expected = list(zip("".join(3 * letter for letter in "abcdefgh"), itertools.count(1)))
    assert list(dict.fromkeys(STORED)) == expected  # a dead worker's last writes are made again
    assert df.replay(tmp_path / "run.mcap", program).matches


def test_what_nodes_hold_is_flushed_unless_a_snapshot_has_it(on):
    sink = df.operator(outputs=())(lambda batch: keep(batch))
    program = objects(lambda x: sink(flow.collect(x, df.operator(lambda x: x == ".")(x))))

    async def main():
        async with one_stream(on, program) as stream:
            await stream.send({"x": "a"})
            return await stream.snapshot()

    send_and_leave(on, program, "b", restore=on(main))
    assert STORED == [("a", "b")]


@pytest.mark.parametrize(
    ("last", "error", "stored", "counts"),
    [
        ("b", None, ["a"] * 8 + ["b"], []),
        ("stuck", None, ["a"] * 8, [1, 1]),
        ("b", KeyError, [], [9]),
    ],
)
def test_a_supervisor_that_closes_a_stream_delivers_or_raises(on_trio, last, error, stored, counts):
    on, supervisors, heard = on_trio, [], []

    async def owner():
        await on.sleep(0.2)
        try:
            async with supervisors[0].open_stream() as stream:
                await send_all(stream, ["a"] * 8 + [last])
                await on.sleep(100)
        except df.UndeliveredError as undelivered:
            heard.append(undelivered.count)

    async def service():
        try:
            async with simulated(on, objects(store)) as supervisor:
                supervisors.append(supervisor)
                await on.sleep(0.5)
                if error:
                    raise error
        except df.UndeliveredError as undelivered:
            heard.append(undelivered.count)
        except KeyError:
            pass

    on(lambda: on.gather(service, owner))
    assert (STORED, heard) == (stored, counts)


def test_another_thread_is_refused(on):
    refused = []

    def call(function):
        with pytest.raises(df.UsageError, match="from this thread") as raised:
            function()
        refused.append(raised)

    async def main():
        async with simulated(on, objects(lambda x: x)) as supervisor:
            async with supervisor.open_stream() as stream:
                for function in stream.reset, stream.set, supervisor.set:
                    (thread := threading.Thread(target=call, args=(function,))).start()
                    thread.join()

    on(main)
    assert len(refused) == 3
