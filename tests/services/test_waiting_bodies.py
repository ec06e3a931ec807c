"""Branches and loops whose bodies wait, on virtual clocks."""

import collections
import itertools
import os
import pickle
import random
import threading

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow, testing
from dataflow.cluster import log
from dataflow.streams import snapshot
from dataflow.streams.local import local_endpoint_of
from tests.cluster.simulation import at_random, simulated
from tests.loops import On
from tests.random_control import random_case
from tests.running import bits, graph_of, joined, listed, objects, rounds

SEEDS = sorted({*range(int(os.environ.get("RANDOM_GRAPHS", 4))), 349})
"""In 349, a loop with a sink has no operand but a state."""


class World:
    """What the nodes call. Each call takes a second, or with a seed a random part of one."""

    def __init__(self, on=None, seed=None, failing=()):
        self._on, self._random = on, None if seed is None else random.Random(seed)
        self.calls, self.visits, self.cancelled = [], collections.Counter(), 0
        self.failing = list(failing)

    async def pause(self):
        try:
            if self._on is not None:
                await self._on.sleep(1 if self._random is None else self._random.random())
        except BaseException:
            self.cancelled += 1
            raise

    async def call(self, *request):
        self.calls.append(request)
        await self.pause()
        if request in self.failing:
            self.failing.remove(request)
            raise ConnectionError(f"no answer to {request}")


@df.operator
def wants_a_tool(history):
    return len(history) <= history[0]["rounds"]


@df.operator
async def think(history, *, context):
    await context.call("think", len(history))
    return {"tool": len(history)}


async def use_tool(history, action, *, context):
    await context.call("act", action["tool"])
    history.append({"result": action["tool"] * 10})
    return history


def agent(backend="numpy", max_iterations=100, **options):
    act = df.operator(use_tool, **options)

    def build(x):
        def step(history):
            return act(history, think(history), name="act")

        limit = {"max_iterations": max_iterations}
        return flow.while_loop(wants_a_tool, step, x, name="agent", **limit)[0]

    return objects(build, backend=backend)


def ask(count):
    return [{"rounds": count}]


def answer(count):
    return ask(count) + [{"result": n * 10} for n in range(1, count + 1)]


def calls(first, last):
    return [(name, n) for n in range(first, last + 1) for name in ("think", "act")]


@df.operator
async def echo(x):
    return x


def test_an_agents_loop_runs_in_every_way(run):
    @df.operator
    async def grow(history):
        return [*history, {"result": len(history) * 10}]

    program = objects(lambda x: flow.while_loop(wants_a_tool, grow, x)[0])
    assert run(program, {"x": [ask(3), ask(0), ask(2)]}) == {"y": [answer(3), answer(0), answer(2)]}


def test_an_operator_with_a_context_is_a_body_by_itself(on):
    @df.operator
    async def again(history, *, context):
        await context.call("again")
        return [*history, 0]

    program, world = objects(lambda x: flow.while_loop(wants_a_tool, again, x)[0]), World(on)
    assert on(lambda: on.run(program, {"x": [ask(2)]}, context=world)) == {"y": [[*ask(2), 0, 0]]}
    assert world.calls == [("again",)] * 2


def test_a_blocking_node_in_a_body_runs_in_a_thread(on):
    @df.operator(blocking=True, shape=(), dtype="int64")
    def halve(n):
        assert threading.current_thread() is not threading.main_thread()
        return n // 2

    def build(x):
        return flow.while_loop(lambda n, _: n > 0, lambda n, i: (halve(n), i + 1), x, 0)[1]

    program, feeds = df.compile(graph_of(build, dtype="int64")), {"x": [8, 0, 5]}
    assert listed(on(lambda: on.run(program, feeds), virtual=False)) == {"y": [4, 0, 3]}
    assert listed(program.run_static(feeds)) == {"y": [4, 0, 3]}


def test_a_branch_overlaps_its_tokens_and_keeps_their_order(on):
    @df.operator(concurrency=4)
    async def fetch(x):
        await on.sleep(10 - x)
        return f"fetched {x}"

    is_odd, cached = df.operator(lambda x: x % 2 == 1), df.operator(lambda x: f"cached {x}")
    program = objects(lambda x: flow.cond(is_odd(x), fetch, cached, x))

    async def main():
        start = on.now()
        return await on.run(program, {"x": range(6)}), on.now() - start

    out, seconds = on(main)
    assert out == {"y": [f"{'fetched' if x % 2 else 'cached'} {x}" for x in range(6)]}
    assert seconds == pytest.approx(9)


def test_nodes_that_read_no_operand_fire_once_for_each_run_and_are_awaited(on):
    @df.operator
    async def is_pending(*, context):
        await context.call("poll")
        return len(context.calls) < 5

    @df.operator(outputs=(), timeout=0.5, fallback=lambda error, word: None)
    async def rest(word, *, context):
        await context.call(word)

    def wait_for_it(x):
        flow.while_loop(lambda: is_pending(), lambda: rest("rest"))
        return x

    program = objects(lambda x: flow.cond(echo(x), wait_for_it, lambda x: x, x))

    async def main():
        async with on.stream(program, context=world) as stream:
            assert await stream.step({"x": False}) == {"y": [False]}
            start = on.now()
            assert (await stream.step({"x": True}), on.now() - start) == ({"y": [True]}, 4)

    world = World(on)
    on(main)
    assert world.calls == [("poll",), ("rest",)] * 2 + [("poll",)]


def test_a_class_in_a_body_is_opened_once_and_closed(on):
    @df.operator(state=("count",))
    class Numbering:
        async def open(self, *, context):
            self.count = 0
            await context.call("open")

        async def __call__(self, history):
            self.count += 1
            return [*history, self.count]

        async def close(self, *, context):
            await context.call("close")

    program, world = objects(lambda x: flow.while_loop(wants_a_tool, Numbering(), x)[0]), World(on)
    out = on(lambda: on.run(program, {"x": [ask(2), ask(1)]}, context=world))
    assert out == {"y": [[*ask(2), 1, 2], [*ask(1), 3]]}
    assert world.calls == [("open",), ("close",)]


def test_a_node_in_a_loop_is_retried_and_falls_back(on):
    program = agent(retries=1, fallback=lambda error, history, action: [*history, str(error)])
    world = World(on, failing=[("act", 1), ("act", 2), ("act", 2)])

    async def main():
        async with on.stream(program, context=world) as stream:
            return await stream.step({"x": ask(2)}), stream.statistics().nodes

    out, nodes = on(main)
    assert out == {"y": [[*answer(2)[:2], "no answer to ('act', 2)"]]}
    assert (nodes["agent/body/act"].errors, nodes["agent/body/act"].firings) == (3, 2)
    assert nodes["agent"].firings == 1


def test_a_failure_names_the_inner_node_and_keeps_the_earlier_results(on):
    world = World(on, failing=[("act", 3)])
    with pytest.raises(df.NodeError, match="no answer") as caught:
        on(lambda: on.run(agent(), {"x": [ask(2), ask(4), ask(1)]}, context=world))
    assert (caught.value.node, caught.value.outputs) == ("agent/body/act", {"y": [answer(2)]})
    assert world.calls == calls(1, 2) + calls(1, 3)


def giving(token, **options):
    async def give(x):
        return token

    return df.operator(give, **options)


BAD = {
    "'while_loop'.*after 3 iterations": lambda x: flow.while_loop(
        giving(True), echo, x, max_iterations=3
    )[0],
    "'while_loop'.*one bool as the condition": lambda x: flow.while_loop(giving([]), echo, x)[0],
    "'case/route'.*index 2 is out of range": lambda x: flow.case(giving(2)(x), [echo, echo], x),
    r"'case/branch0/give'.*one token.*\[0\]": lambda x: flow.case(0, [giving(df.NOTHING)], x),
    r"'case/branch0/give'.*one token.*\[1, 0\]": lambda x: flow.case(
        0, [giving((1, df.NOTHING), outputs=("a", "b"))], x
    )[0],
    r"'case/branch0/lambda'.*one token": lambda x: flow.case(
        0, [lambda x: df.operator(lambda x: df.NOTHING)(echo(x))], x
    ),
    r"'case/branch0/lambda'.*one token.*\[0, 1\]": lambda x: flow.case(
        0, [lambda x: df.operator(lambda x: (df.NOTHING, 1), outputs=("a", "b"))(echo(x))], x
    )[0],
    "'while_loop/body_0'.*carried value 0 takes float32": lambda x: flow.while_loop(
        lambda x: True, giving("text"), x
    )[0],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_token_in_a_body_fails_the_stream(message):
    with pytest.raises(df.NodeError, match=message) as caught:
        df.compile(graph_of(BAD[message]), "numpy").run_static({"x": [1.0, 2.0]})
    assert "test_waiting_bodies.py:" in str(caught.value)
    assert caught.value.outputs == {"y": []}


def test_leaving_in_mid_loop_cancels_the_call_and_leaves_no_task(on):
    async def main():
        async with on.open_supervisor(agent()) as supervisor:
            tasks = on.tasks()
            with on.within(3.5):
                async with supervisor.open_stream(context=world) as stream:
                    await stream.step({"x": ask(50)})
            assert on.tasks() == tasks
            await on.sleep(10)

    world = World(on)
    on(main)
    assert (world.calls, world.cancelled) == (calls(1, 2), 1)


def test_leaving_cleanly_finishes_a_loop_that_holds_a_sink(on):
    @df.operator(outputs=())
    async def save(history, *, context):
        await context.call("save", len(history))

    def step(history):
        save(history)
        return df.operator(lambda history: [*history, 0])(history)

    async def main():
        async with on.stream(program, context=world) as stream:
            await stream.send({"x": ask(9)})

    program, world = objects(lambda x: flow.while_loop(wants_a_tool, step, x)[0]), World(on)
    on(main)
    assert world.calls == [("save", n) for n in range(1, 10)]


def test_a_loop_on_a_state_alone_waits_for_the_token_that_it_is_joined_with(on, backend):
    @df.operator(shape=())
    async def double(x, *, context):
        await context.call(float(x))
        return x * 2

    def build(x):
        state = flow.memorize(np.float32(1))
        (large,) = flow.while_loop(lambda v: v < 4, double, state.previous)
        return state.feed(large - x)

    async def main():
        async with on.stream(df.compile(graph_of(build), backend), context=world) as stream:
            assert listed(await stream.step({"x": 1.0})) == {"y": [3]}
            await on.sleep(10)
            assert world.calls == [(1,), (2,)]
            assert listed(await stream.step({"x": 5.0})) == {"y": [1]}

    world = World(on)
    on(main)


@pytest.mark.parametrize("blocking", [False, True])
def test_such_a_loop_ends_with_its_reader_though_it_holds_a_sink(blocking):
    def double(v):
        df.operator(lambda v: seen.append(float(v)), outputs=(), blocking=blocking)(v)
        return v * 2

    def build(x):
        state = flow.memorize(np.float32(1))
        return state.feed(flow.while_loop(lambda v: v < 4, double, state.previous)[0] - x)

    seen = []
    out = df.compile(graph_of(build), "numpy").run_static({"x": [1.0, 5.0]})
    assert (listed(out), seen) == ({"y": [3, 1]}, [1, 2, 3])


def test_an_interrupt_drops_the_loop_and_the_recording_replays(on, tmp_path):
    async def main():
        async with on.stream(program, context=world, record=tmp_path / "a.mcap") as stream:
            with pytest.raises(df.GraphError, match="name its branch or loop"):
                stream.interrupt("agent/body/act")
            await stream.send({"x": ask(50)})
            await stream.send({"x": ask(60)})
            await on.sleep(3.5)
            stream.interrupt("agent")
            assert await stream.step({"x": ask(1)}) == {"y": [answer(1)]}

    program, world = agent(), World(on)
    on(main)
    assert (world.calls, world.cancelled) == (calls(1, 2) + calls(1, 1), 1)
    report = df.replay(tmp_path / "a.mcap", program)
    assert (report.matches, report.outputs) == (True, {"y": [answer(1)]})


def test_set_and_reset_leave_a_running_loop_alone(on):
    def build(x):
        @df.operator
        async def add(history, word, *, context):
            await context.pause()
            return [*history, word]

        word = x.node.owner.graph.parameter("word", "old")
        return flow.while_loop(wants_a_tool, lambda history: add(history, word), x)[0]

    async def main():
        async with on.stream(objects(build), context=World(on)) as stream:
            await stream.send({"x": ask(3)})
            await on.sleep(1.5)
            stream.set(word="new")
            stream.reset()
            return await stream.step({"x": ask(1)})

    assert on(main) == {"y": [[*ask(3), "old", "old", "old"], [*ask(1), "new"]]}


async def snapshot_after(on, program, feeds, seconds, world):
    async with on.stream(program, context=world) as stream:
        for tokens in rounds(feeds):
            await stream.send(tokens)
        await on.sleep(seconds)
        stored = await stream.snapshot()
        raise Left(stored)


class Left(Exception):
    """Leaves a stream at once, with its snapshot."""


def stopped(on, *arguments):
    with pytest.raises(Left) as caught:
        on(lambda: snapshot_after(on, *arguments))
    return caught.value.args[0]


def test_a_snapshot_in_mid_loop_resumes_there(on):
    before, after = World(on), World()
    stored = stopped(on, agent(), {"x": [ask(4), ask(1)]}, 4.5, before)
    assert before.calls == [*calls(1, 2), ("think", 3)]
    out = agent("native").run_static({"x": []}, restore=stored, context=after)
    assert out == {"y": [answer(4), answer(1)]}
    assert after.calls == [("act", 3), *calls(4, 4), *calls(1, 1)]
    with pytest.raises(df.NodeError, match="after 3 iterations"):
        agent(max_iterations=3).run_static({"x": []}, restore=stored, context=World())


@pytest.mark.parametrize(
    "damage", [{"running": 2}, {"iterations": "1"}, {"operands": []}, {"stacked": [1]}]
)
def test_a_snapshot_of_another_loop_is_refused(damage):
    on = On("trio")
    parsed = snapshot.parse(stopped(on, agent(), {"x": [ask(4)]}, 2.5, World(on)))
    parsed.states["agent"] |= damage
    with pytest.raises(df.InputError, match="does not fit"):
        agent().open_static_stream(restore=snapshot.dump(parsed))


def test_a_replay_calls_nothing_and_finds_a_change_inside_the_loop(tmp_path):
    path, world = tmp_path / "a.mcap", World(failing=[("act", 2)])
    agent(retries=1, backoff=0).run_static({"x": [ask(3)]}, context=world, record=path)
    seen = {}
    report = df.replay(path, agent(retries=1), watch=lambda node, *rest: seen.update({node: rest}))
    assert seen["agent"] == (0, [ask(3)], [answer(3)])
    assert (report.matches, report.outputs) == (True, {"y": [answer(3)]})
    assert sorted(report.not_run) == ["agent/body/act", "agent/body/think"]
    changed = df.replay(path, agent())
    assert (changed.matches, changed.divergence.node) == (False, "agent/body/act")
    assert not df.replay(path, agent(retries=1, max_iterations=2)).matches


def test_simulation_reaches_the_nodes_of_a_loop(tmp_path):
    def each_tool_is_used_once(outputs, world):
        used = [request for request in world.calls if request[0] == "act"]
        assert len(used) == len(set(used))

    options = {"context": World, "errors": {"agent/body/act": [ConnectionError]}, "runs": 30}
    program, feeds = agent(retries=2), {"x": [ask(3)]}
    testing.simulate(program, feeds, lambda out: out == {"y": [answer(3)]}, **options)
    with pytest.raises(testing.SimulationFailure, match="agent/body/act.*after its work"):
        testing.simulate(program, feeds, each_tool_is_used_once, record=tmp_path / "a", **options)


def test_a_gradient_passes_through_a_loop_and_a_scan_that_wait():
    @df.operator(gradient=lambda gradient, x: 2 * x * gradient)
    async def square(x):
        return x * x

    def build(x):
        _, powers = flow.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, square(v)), 0, x)
        total, ys = flow.scan(lambda c, row: (square(row) + c, c), np.float32(0), powers)
        return total + ys.sum()

    program, tape = df.compile(graph_of(build, (2,))), df.Tape(wrt=["x"])
    assert listed(program.run_static({"x": [[1.0, 2.0]]}, tapes=[tape])) == {"y": [258]}
    assert listed(tape.backward("y")) == {"x": [[16, 1024]]}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_nests_run_replay_and_resume_as_plain_python_does(seed, tmp_path):
    graph, feeds, expected, visits = random_case(seed, waits=True)
    on, backends = On(["trio", "asyncio"][seed % 2]), ["numpy", "native"][:: seed // 2 % 2 * 2 - 1]
    program, other = (df.compile(graph, backend, capacity=5) for backend in backends)
    world, path = World(on, seed), tmp_path / "a.mcap"

    async def main():
        start = on.now()
        return await on.run(program, feeds, context=world, record=path), on.now() - start

    out, seconds = on(main)
    assert (bits(out), world.visits) == (expected, visits)
    report = df.replay(path, other)
    assert (report.matches, bits(report.outputs)) == (True, expected)

    before, after = World(on, seed), World()
    stored = stopped(on, program, feeds, seconds * random.Random(seed).random(), before)
    assert bits(other.run_static({"x": []}, restore=stored, context=after)) == expected
    assert before.visits + after.visits == visits


@df.operator
async def slowly_grow(history):
    await trio.sleep(0.002)
    return [*history, {"result": len(history) * 10}]


@pytest.mark.parametrize("keyframe_bytes", [1, 1 << 16])
def test_a_loop_goes_on_when_its_worker_dies(keyframe_bytes, monkeypatch):
    monkeypatch.setattr(log, "KEYFRAME_BYTES", keyframe_bytes)

    def step(history):
        return flow.cond(wants_a_tool(history), slowly_grow, lambda history: history, history)

    on, program = On("trio"), objects(lambda x: flow.while_loop(wants_a_tool, step, x)[0])

    async def main():
        deaths = at_random(random.Random(0), 0.7, spared=3)
        async with simulated(on, program, workers=1, loses_answer=deaths) as supervisor:
            async with supervisor.open_stream() as stream:
                steps = [await stream.step({"x": ask(count)}) for count in (9, 0, 14, 7)]
                return joined(program, [*steps, await stream.finish()]), supervisor.cluster.actors

    out, workers = on(main)
    assert out == {"y": [answer(9), answer(0), answer(14), answer(7)]}
    assert len(workers) > 2


def test_a_flight_recorder_starts_in_mid_loop(on, tmp_path):
    program, world = agent(), World(on, failing=[("act", 30)])
    flight = df.FlightRecorder(tmp_path / "a.mcap", seconds=9)
    with pytest.raises(df.NodeError):
        on(lambda: on.run(program, {"x": [ask(40)]}, context=world, record=flight))
    report = df.replay(flight.saved[0], program)
    assert (report.matches, report.error.node) == (True, "agent/body/act")
    assert 0 < report.requests < 20


def test_a_conversation_is_remembered_around_a_loop(run):
    @df.operator
    async def reply(history):
        return [*history, len(history)]

    def build(x):
        memory = flow.memorize([])
        asked = df.operator(lambda history, x: [*history, x])(memory.previous, x)
        is_short = df.operator(lambda history: len(history) % 3 > 0)
        return memory.feed(flow.while_loop(is_short, reply, asked)[0])

    assert run(objects(build), {"x": ["a", "b"]}) == {"y": [["a", 1, 2], ["a", 1, 2, "b", 4, 5]]}


def test_a_loop_below_an_endless_source_ends_with_its_reader(on):
    @df.operator
    def counting():
        yield from itertools.count()

    @df.operator
    async def halve(n):
        return n // 2

    graph, is_even = df.Graph(), df.operator(lambda n: n > 0 and n % 2 == 0)
    graph.output("y", flow.take(flow.while_loop(is_even, halve, counting())[0], 7))
    assert on(lambda: on.run(df.compile(graph))) == {"y": [0, 1, 1, 3, 1, 5, 3]}


def test_each_key_has_its_own_loop_and_its_own_state_inside(on):
    @df.operator(shape=(), dtype="int64")
    async def less(n):
        await on.sleep(1)
        return n - 1

    def total_steps(n):
        def step(n, _):
            steps = flow.memorize(0)
            return less(n), steps.feed(steps.previous + 1)

        return flow.while_loop(lambda n, _: n > 0, step, n, 0)[1]

    graph = graph_of(lambda x: flow.keyed(total_steps, x, key=x % 2)[1], dtype="int64")
    assert listed(on(lambda: on.run(df.compile(graph), {"x": [3, 2, 1, 4]}))) == {"y": [3, 2, 4, 6]}


def test_a_program_that_waits_is_pickled_as_it_was_written():
    twin = pickle.loads(pickle.dumps(agent()))
    assert twin.run_static({"x": [ask(2)]}, context=World()) == {"y": [answer(2)]}


def test_a_reset_during_a_snapshot_loses_no_loop(on):
    async def main():
        async with on.stream(agent(), context=World(on)) as stream:
            await stream.send({"x": ask(3)})
            await on.sleep(0.5)
            endpoint = local_endpoint_of(stream)
            ticket = endpoint.request_snapshot()
            await on.sleep(1)
            stream.reset()
            endpoint.end_snapshot(ticket)
            return await stream.finish()

    assert on(main) == {"y": [answer(3)]}
