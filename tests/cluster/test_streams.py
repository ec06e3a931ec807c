"""A cluster's streams behave as local ones do. The workers are simulated."""

import contextlib
import inspect
import threading

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import cluster, flow, ops
from dataflow.cluster.shipping import pack_program, unpack_program
from dataflow.flow.memory import MEMORIZE
from dataflow.program import plan_of
from tests.cluster.simulation import simulated
from tests.running import bits, graph_of, listed, objects
from tests.test_memorize_in_meta_operator import accumulate


@contextlib.asynccontextmanager
async def one_stream(on, program, **options):
    async with simulated(on, program) as supervisor, supervisor.open_stream(**options) as stream:
        yield stream


def running_total():
    graph = df.Graph()
    scaled = graph.input("x", ()) * graph.parameter("gain", 1.0)
    graph.output("y", accumulate(scaled, name="total"))
    return df.compile(graph, "numpy")


@pytest.mark.parametrize("kind", ["Stream", "Supervisor"])
def test_every_local_method_is_there(kind):
    local, remote = getattr(df, kind), getattr(cluster, kind)
    for name, member in inspect.getmembers(local):
        if not name.startswith("_") and callable(member):
            ours, theirs = map(inspect.signature, (getattr(remote, name), member))
            assert ours.parameters == theirs.parameters
        elif not name.startswith("_"):
            assert isinstance(getattr(remote, name), property)


def test_parameters_resets_and_snapshots(on):
    async def converse(supervisor):
        async with supervisor.open_stream() as plain:
            async with supervisor.open_stream(parameters={"gain": 2.0}) as own:
                got = [await each.step({"x": 1.0}) for each in (plain, own)]
                supervisor.set(gain=10.0)
                got += [await each.step({"x": 1.0}) for each in (plain, own)]
                saved = await own.snapshot()
                own.set(gain=3.0)
                own.reset("total")
                got.append(await own.step({"x": 1.0}))
        async with supervisor.open_stream(restore=saved) as restored:
            got += [await restored.step({"x": 1.0}), await restored.finish()]
        counts = supervisor.statistics()
        firings = {name: node.firings for name, node in counts.nodes.items()}
        return list(map(listed, got)), restored.accepted, counts.opened, firings

    async def main():
        async with on.open_supervisor(program) as here, simulated(on, program) as there:
            return await converse(here), await converse(there)

    program = running_total()
    expected, actual = on(main)
    assert actual == expected
    assert [each["y"] for each in actual[0]] == [[1], [2], [11], [4], [3], [6], []]


def test_defaults_that_do_not_work_for_one_stream_change_none(on):
    graph = df.Graph()
    place = graph.parameter("place", 0) + graph.parameter("shift", 0)
    graph.output("y", graph.input("x", ()) + ops.take(np.float32([4, 5]), place))

    async def main():
        async with simulated(on, df.compile(graph, "numpy")) as supervisor:
            async with supervisor.open_stream() as plain:
                async with supervisor.open_stream(parameters={"shift": 1}) as shifted:
                    with pytest.raises(df.InputError, match="do not work"):
                        supervisor.set(place=1)
                    return [listed(await each.step({"x": 0.0})) for each in (plain, shifted)]

    assert on(main) == [{"y": [4]}, {"y": [5]}]


def test_finish_does_not_take_a_readers_output(on):
    async def main():
        async with one_stream(on, objects(lambda x: x)) as stream:

            async def read():
                got.append(await anext(stream))

            async def finish():
                await on.sleep(1)
                await stream.send({"x": 1})
                with pytest.raises(df.UsageError, match="another task is reading"):
                    await stream.finish()

            await on.gather(read, finish)

    got = []
    on(main)
    assert got == [("y", 1)]


def test_many_streams_share_a_call(on):
    async def main():
        async with simulated(on, running_total()) as supervisor:

            async def converse():
                async with supervisor.open_stream() as stream:
                    for _ in range(10):
                        await stream.step({"x": 1.0})
                    spread.append([worker.streams for worker in supervisor.workers])

            await on.gather(*[converse] * 60)
            return sum(worker.calls for worker in supervisor.workers)

    spread = []
    assert on(main) < 50  # for 600 steps
    assert spread[0] == [30, 30]


def test_misuse_is_refused_and_the_stream_goes_on(on):
    async def main():
        async with simulated(on, running_total(), most=1) as supervisor:
            for options, error, text in [
                ({"tapes": [df.Tape()]}, df.UsageError, "tapes= needs a stream that stays"),
                ({"context": threading.Lock()}, df.UsageError, "context= cannot be sent"),
                ({"parameters": {"gian": 1.0}}, df.InputError, "did you mean 'gain'"),
                ({"restore": b"junk"}, df.InputError, "no snapshot"),
                ({"restore": foreign}, df.InputError, "does not fit"),
            ]:
                with pytest.raises(error, match=text):
                    await supervisor.open_stream(**options).__aenter__()
            async with supervisor.open_stream() as stream:
                with pytest.raises(df.OverloadError):
                    await supervisor.open_stream().__aenter__()
                with pytest.raises(df.InputError, match="takes float32"):
                    await stream.step({"x": "one"})
                with pytest.raises(df.GraphError, match="no node 'nowhere'"):
                    stream.reset("nowhere")
                assert listed(await stream.step({"x": 1.0})) == {"y": [1.0]}
                with pytest.raises(df.UsageError, match="cannot be mixed"):
                    await anext(stream)
                await stream.finish()
                with pytest.raises(df.UsageError, match="it has ended"):
                    await stream.step({"x": 1.0})
            with pytest.raises(df.UsageError, match="closed"):
                await stream.send({"x": 1.0})
            assert supervisor.statistics().failed == 0

    with objects(lambda x: x).open_static_stream() as other:
        foreign = other.snapshot()
    on(main)


@pytest.mark.parametrize("checkpoint", range(3))
def test_a_cancelled_step_loses_no_output(on, checkpoint):
    async def main():
        async with one_stream(on, running_total()) as stream:
            _, first = await on.cancelled_at(checkpoint, stream.step({"x": 1.0}))
            if not stream.accepted["x"]:
                await stream.send({"x": 1.0})
            rest = await stream.step({"x": 2.0})
            return listed(first or {"y": []})["y"] + listed(rest)["y"]

    assert on(main) == [1.0, 3.0]


def test_a_sender_waits_for_a_reader_and_a_cancelled_send_accepts_nothing(on):
    async def main():
        async with one_stream(on, objects(lambda x: x, capacity=4)) as stream:
            with on.within(10):
                for number in range(100):
                    await stream.send({"x": number})
            return stream.accepted, await stream.finish()

    assert on(main) == ({"x": 4}, {"y": [0, 1, 2, 3]})


def test_one_input_may_run_far_ahead_of_another(on):
    program = df.compile(graph_of(lambda a, b: a + b, inputs="ab"), "numpy", capacity=2)

    async def main():
        async with one_stream(on, program) as stream:
            for number in range(20):
                await stream.send({"a": float(number)})
            return [listed(await stream.step({"b": 1.0})) for _ in range(20)]

    assert on(main) == [{"y": [number + 1.0]} for number in range(20)]


@df.operator
async def speak(x):
    for number in range(1000):
        yield x, number
        await trio.sleep(0.0001)


def test_an_interrupt_drops_the_tokens_that_are_on_their_way(on_trio):
    async def main():
        async with one_stream(on_trio, objects(speak)) as stream:
            tokens = stream.read("y")
            await stream.send({"x": "old"})
            first = await anext(tokens)
            await on_trio.sleep(0.003)
            stream.interrupt("speak")
            await stream.send({"x": "new"})
            return first, await anext(tokens)

    assert on_trio(main) == (("old", 0), ("new", 0))


def test_a_slow_reader_gets_the_newest_token(on):
    async def main():
        async with one_stream(on, objects(flow.drop_oldest)) as stream:
            got = []
            for start in (0, 10):
                for number in range(start, start + 10):
                    await stream.send({"x": number})
                await on.sleep(1)
                got.append(await anext(stream))
            return got

    assert on(main) == [("y", 9), ("y", 19)]


HEARD = []


def hear(token):
    HEARD.append(token)


@df.operator(outputs=(), state=())
class Sink:
    async def __call__(self, x):
        await trio.sleep(0.1)
        hear(x)

    async def close(self):
        await trio.sleep(0.1)
        hear("closed")


def test_leaving_lets_sinks_end_and_nodes_close(on_trio):
    async def main():
        async with one_stream(on_trio, objects(lambda x: Sink()(x))) as stream:
            await stream.send({"x": 1})
            await stream.end()
        with on_trio.within(5):
            async with one_stream(on_trio, objects(lambda x: Sink()(x))):
                await trio.sleep_forever()

    HEARD.clear()
    on_trio(main)
    assert HEARD == [1, "closed", "closed"]


def test_an_output_that_cannot_travel_fails_its_stream_alone(on):
    program = objects(df.operator(lambda x: threading.Lock() if x else x))

    async def main():
        async with simulated(on, program, workers=1) as supervisor:
            async with supervisor.open_stream() as good, supervisor.open_stream() as bad:
                with pytest.raises(df.GraphError, match="output 'y' cannot leave its worker"):
                    await bad.step({"x": 1})
                return await good.step({"x": 0})

    assert on(main) == {"y": [0]}


def test_a_deep_graph_travels_with_its_operators_and_kernels(backend, monkeypatch):
    monkeypatch.setattr("dataflow.graph.generic.KERNELS", kernels := {})
    monkeypatch.setattr("dataflow.compiler.binding.KERNELS", kernels)
    monkeypatch.setattr("dataflow.graph.pickling.KERNELS", kernels)
    df.register_kernel("numpy", "Halve", lambda x: x / 2)
    halve = df.GenericOperator("Halve", ["x"], shape_rule=df.GenericOperator.same_as_inputs)

    def build(x):
        memory = flow.memorize(np.float32(0))
        total = memory.previous + x
        for _ in range(400 if backend == "numpy" else 2):
            total = ops.tanh(total)
        return flow.cond(x > 1, lambda: halve(x), lambda: x) + memory.feed(total)

    program = df.compile(graph_of(build), backend)
    packed = pack_program(plan_of(program))
    kernels.clear()
    plan = unpack_program(packed)
    assert sum(node.operator is MEMORIZE for node in plan.graph.nodes) == 1
    feeds = {"x": [1.0, 2.0, 3.0]}
    assert bits(df.Program(plan).run_static(feeds)) == bits(program.run_static(feeds))
