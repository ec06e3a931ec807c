"""`set`, `reset` and `interrupt`."""

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops, signal
from tests.random_graphs import random_recipe
from tests.running import bits, floats, graph_of, listed, objects, rounds, with_leftovers
from tests.test_memorize_in_meta_operator import accumulate


def gain_program(backend):
    graph = df.Graph()
    graph.output("y", graph.input("x", ()) * (graph.parameter("gain", 1.0) + 0))
    return df.compile(graph, backend, capacity=2)


def test_set_falls_between_the_tokens_sent_around_it(backend, on):
    async def main():
        async with on.stream(gain_program(backend)) as stream:
            await stream.send({"x": 1.0})
            stream.set(gain=2.0)
            await stream.send({"x": 1.0})
            with pytest.raises(df.InputError, match="did you mean 'gain'"):
                stream.set(gian=3.0)
            with pytest.raises(df.InputError, match="takes float32 of shape"):
                stream.set(gain=[1.0, 2.0])
            assert listed(await stream.finish()) == {"y": [1, 2]}

    on(main)


def test_a_reader_may_set_and_reply_while_the_sender_is_held_up(backend, on):
    async def main():
        async def send():
            for _ in range(30):
                await stream.send({"x": 1.0})
            await stream.end()

        async def read():
            async for _, token in stream:
                got.append(float(token))
                stream.set(gain=float(len(got)))

        got = []
        async with on.stream(gain_program(backend)) as stream:
            await on.gather(send, read)
        assert (len(got), got[-1] > 20) == (30, True)
        assert got == sorted(got)

    on(main)


def test_the_supervisor_sets_what_streams_have_not(backend, on):
    async def main():
        async with on.open_supervisor(gain_program(backend)) as supervisor:
            async with supervisor.open_stream() as a, supervisor.open_stream() as b:
                b.set(gain=5.0)
                supervisor.set(gain=3.0)
                async with supervisor.open_stream() as c:
                    assert [(await s.step({"x": 1.0}))["y"] for s in (a, b, c)] == [[3], [5], [3]]

    on(main)


def test_parameters_that_one_stream_refuses_change_no_stream(on):
    graph = df.Graph()
    table, index = graph.parameter("table", [1.0, 2.0]), graph.parameter("index", 0)
    offset = ops.take(table, index + graph.parameter("shift", 0))
    graph.output("y", graph.input("x", ()) + offset)

    async def main():
        async with (
            on.open_supervisor(df.compile(graph, "numpy")) as supervisor,
            supervisor.open_stream() as plain,
            supervisor.open_stream(parameters={"shift": 1}),
        ):
            with pytest.raises(df.InputError, match="these parameter values do not work"):
                supervisor.set(index=1)
            async with supervisor.open_stream() as later:
                assert [await s.step({"x": 0.0}) for s in (plain, later)] == [{"y": [1]}] * 2

    on(main)


def test_a_node_may_control_its_own_stream():
    @df.operator
    def watch(total, *, context):
        if total >= 3:
            context[0].reset("sum")
        return total

    holder = []
    program = df.compile(graph_of(lambda x: watch(accumulate(x, name="sum"))))
    with program.open_static_stream(context=holder) as stream:
        holder.append(stream)
        assert [stream.step({"x": 1.0})["y"][0] for _ in range(5)] == [1, 2, 3, 1, 2]


def can_start_over(recipe):
    """What has ended stays so, and a source goes on."""
    return not any(s.kind == "table" or s.options.get("steps") is not None for s in recipe.steps)


def starts_from_data(recipe):
    return any(step.kind == "previous" and step.operands for step in recipe.steps)


RECIPES = [
    recipe
    for recipe in map(random_recipe, range(100))
    if can_start_over(recipe) and not starts_from_data(recipe)
]


@pytest.mark.parametrize("recipe", RECIPES[:25], ids=lambda recipe: recipe.seed)
def test_after_a_reset_a_stream_is_as_new(recipe, backend):
    program, steps = df.compile(recipe.graph(), backend), rounds(recipe.feeds())

    def outputs(before):
        with program.open_static_stream() as stream:
            for tokens in before:
                stream.step(tokens)
            if before:
                stream.reset()
            results = [*map(stream.step, steps), stream.finish()]
        return list(map(bits, results))

    assert (
        with_leftovers(outputs, [{}, *steps[: len(steps) // 2 + 1]])[0]
        == with_leftovers(outputs, [])[0]
    )


def test_one_node_resets_alone(backend):
    graph = graph_of(lambda x: accumulate(x, name="a") * 100 + accumulate(x, name="b"))
    with df.compile(graph, backend).open_static_stream() as stream:
        stream.step({"x": 1.0})
        stream.reset("b")
        assert listed(stream.step({"x": 1.0})) == {"y": [201]}
        with pytest.raises(df.GraphError, match="no node 'c'"):
            stream.reset("c")


@pytest.mark.parametrize(("state", "opened"), [(("seen",), 1), (None, 2)])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_class_resets_its_declared_state_or_else_is_remade(state, opened, blocking, on):
    opens = []

    @df.operator(state=state, blocking=blocking)
    class Seen:
        def open(self):
            opens.append(self)
            self.seen = []

        def __call__(self, x):
            self.seen.append(x)
            return tuple(self.seen)

    async def main():
        async with on.stream(objects(Seen())) as stream:
            await stream.step({"x": 1})
            stream.reset()
            await stream.step({"x": 2})
            assert await stream.step({"x": 3}) == {"y": [(2, 3)]}

    on(main, virtual=False)
    assert len(opens) == opened


def test_a_loop_reset_in_mid_round_starts_afresh_on_the_next(on):
    @df.operator(shape=(), dtype="float32")
    async def slow(x):
        await on.sleep(2)
        return x

    def build(x):
        total = flow.memorize(0.0)
        return total.feed(slow(x + total.previous))

    async def main():
        async with on.stream(df.compile(graph_of(build))) as stream:
            for _ in range(4):
                await stream.send({"x": 1.0})
            await on.sleep(3)
            stream.reset()
            assert listed(await stream.finish()) == {"y": [1, 2, 1, 2]}

    on(main)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("in_a_body", [False, True])
def test_a_state_that_turns_nan_warns_once_by_name(dtype, in_a_body, backend, caplog):
    def total(x):
        return accumulate(x, name="sum")

    build = (lambda x: flow.case(0, [total], x)) if in_a_body else total
    program = df.compile(graph_of(build, dtype=dtype), backend)
    with program.open_static_stream() as stream:
        for _ in range(2):
            stream.step({"x": 1.0})
            with pytest.warns(df.NaNWarning, match="sum/memorize'.*reset"):
                stream.step({"x": np.nan})
            assert np.isnan(stream.step({"x": 1.0})["y"])
            stream.reset()
    assert len(caplog.records) == 2


@pytest.mark.parametrize("from_graph", [False, True])
def test_a_caller_talks_over_a_reply(from_graph, backend, on):
    requests = []

    @df.operator(shape=(None,), dtype="float32", state=("count",))
    class Speak:
        count = 0

        async def __call__(self, seconds):
            self.count += 1
            try:
                for _ in range(seconds * 10):
                    await on.sleep(0.01)
                    yield np.full(7, float(self.count))
            except BaseException:
                requests.append("cancelled")
                raise
            requests.append("whole")

    graph = df.Graph()
    reply = signal.frame(Speak()(graph.input("say", dtype=object), name="speak"), 10)
    graph.output("audio", reply * 1)
    graph.output("frames", accumulate(ops.ones_like(reply[0])))
    flow.interrupt("speak", when=graph.input("talking", (), bool))

    async def main():
        async with on.stream(df.compile(graph, backend)) as stream:
            audio = stream.read("audio")
            await stream.send({"say": 30, "talking": False})
            await stream.send({"say": 30})
            for _ in range(20):
                assert set(await anext(audio)) == {1}
                await on.sleep(0.1)
            if from_graph:
                await stream.send({"talking": True})
                await on.sleep(0.001)
            else:
                stream.interrupt("speak")
            await stream.send({"say": 1})
            outputs = await stream.finish()
            assert stream.statistics().nodes["speak"].dropped == 1
        assert np.concatenate(outputs["audio"]).tolist() == [2] * 70
        assert outputs["frames"] == floats(8)[1:]

    on(main)
    assert requests == ["cancelled", "whole"]


def test_an_interrupt_closes_generators_and_empties_a_stack():
    closed = []

    @df.operator
    def count(n):
        try:
            yield from range(n)
        finally:
            closed.append(n)

    with objects(lambda x: flow.stack(count(x), 2)).open_static_stream() as stream:
        assert stream.step({"x": 3}) == {"y": [(0, 1)]}
        stream.interrupt("count")
        assert stream.step({"x": 2}) == {"y": [(0, 1)]}
        assert stream.finish() == {"y": []}
    assert closed == [3, 2]


def test_an_interrupt_in_a_meta_operator_names_its_own_node_first():
    @df.meta_operator
    def pairs(x, stop):
        flow.interrupt("held", when=stop)
        return flow.stack(x, 2, name="held")

    def build(x, a, b):
        return {"a": pairs(x, a), "b": pairs(x, b), "outer": flow.stack(x, 2, name="held")}

    with objects(build, inputs="xab").open_static_stream() as stream:
        stream.step({"x": 1})
        stream.step({"a": False, "b": True})
        assert stream.step({"x": 2}) == {"a": [(1, 2)], "b": [], "outer": [(1, 2)]}


def test_an_interrupt_takes_a_path():
    with pytest.raises(df.GraphError, match="expected a node's path.*give that node a name="):
        graph_of(lambda x: flow.interrupt(x + 1, when=x > 0))
    stream = objects(lambda x: flow.stack(x, 2)).open_static_stream()
    with stream, pytest.raises(df.GraphError, match="expected the path of a node"):
        stream.interrupt(None)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.add(ops.tanh(x, name="a"), x, name="b"), "'b'.*also counts tokens of"),
        (lambda x: ops.tanh(ops.exp(x, name="b"), name="a"), "split the native region.*'b'"),
        (lambda x: ops.tanh(x, name="b"), "no node 'a'"),
    ],
)
def test_an_interrupt_that_would_do_harm_is_refused_by_name(build, message):
    graph = graph_of(build)
    with df.compile(graph).open_static_stream() as stream:
        with pytest.raises(df.GraphError, match=message):
            stream.interrupt("a")
        assert len(stream.step({"x": 1.0})["y"]) == 1
    flow.interrupt("a", when=graph.input("stop", (), bool))
    with pytest.raises(df.GraphError, match=message):
        df.compile(graph)


def test_a_firing_that_outlives_its_interrupt_gives_nothing(on):
    @df.operator
    async def stubborn(x):
        try:
            await on.sleep(1)
        except on.cancellation:
            with on.scope(shield=True):
                await on.sleep(0.5)
        return x

    async def main():
        async with on.stream(objects(lambda x: stubborn(x, name="node"))) as stream:
            await stream.send({"x": "old"})
            await on.sleep(0.1)
            stream.interrupt("node")
            for token in "abc":
                await stream.send({"x": token})
            return await stream.finish()

    assert on(main) == {"y": list("abc")}
