"""What a stream promises, whichever way it is run."""

import numpy as np
import pytest
import trio
import trio.testing

import dataflow as df
from dataflow import flow, signal
from tests.running import floats, graph_of, listed, open_stream
from tests.test_memorize_in_meta_operator import accumulate


def failing_at(bad):
    @df.operator(shape=(), dtype="float32")
    def picky(x):
        if x == bad:
            raise ValueError("not this one")
        return x

    return picky


async def test_interleaved_streams_share_no_state(backend):
    program = df.compile(graph_of(accumulate), backend)
    async with (
        df.open_supervisor(program) as supervisor,
        supervisor.open_stream() as ones,
        supervisor.open_stream() as tens,
    ):
        for count in (1, 2, 3):
            assert listed(await ones.step({"x": 1.0})) == {"y": [count]}
            assert listed(await tens.step({"x": 10.0})) == {"y": [10 * count]}


async def test_parameters_are_private_to_a_stream(backend):
    graph = df.Graph()
    graph.output("y", graph.input("x", ()) * (graph.parameter("gain", 2.0) + 1))
    program = df.compile(graph, backend)
    async with (
        df.open_supervisor(program) as supervisor,
        supervisor.open_stream(parameters={"gain": 9.0}) as loud,
        supervisor.open_stream() as plain,
    ):
        assert listed(await loud.step({"x": 1.0})) == {"y": [10]}
        assert listed(await plain.step({"x": 1.0})) == {"y": [3]}


async def test_a_tail_is_padded_and_delivered_by_finish(backend):
    program = df.compile(graph_of(lambda x: signal.frame(x, 4, 3) + 0, (None,)), backend)
    async with open_stream(program) as stream:
        assert listed(await stream.step({"x": [1, 2, 3, 4]})) == {"y": [[0, 1, 2, 3]]}
        assert listed(await stream.step({"x": []})) == {"y": []}
        assert listed(await stream.finish()) == {"y": [[3, 4, 0, 0]]}


def test_a_token_is_immutable_on_both_sides(backend):
    program = df.compile(graph_of(lambda x: {"y": flow.stack(x, 2), "z": x + 0}, (2,)), backend)
    reused = np.ones(2, np.float32)
    with program.open_static_stream() as stream:
        (first,) = stream.step({"x": reused})["z"]
        reused[:] = 7
        assert listed(stream.step({"x": reused}))["y"] == [[[1, 1], [7, 7]]]
    assert first.tolist() == [1, 1]
    assert not first.flags.writeable


async def test_a_sender_waits_for_a_reader(backend):
    program = df.compile(graph_of(lambda x: x + 1), backend, capacity=2)

    async def send():
        for token in floats(50):
            await stream.send({"x": token})
        await stream.end()

    async with open_stream(program) as stream, trio.open_nursery() as nursery:
        nursery.start_soon(send)
        await trio.testing.wait_all_tasks_blocked()
        assert stream.accepted == {"x": 4}
        assert [token async for _, token in stream] == floats(51)[1:]


async def test_a_send_to_two_full_inputs_goes_on_when_only_one_can_drain():
    graph = df.Graph()
    graph.output("z", signal.frame(graph.input("x", (None,)), 1) + graph.input("y", (1,)))
    async with open_stream(df.compile(graph, "numpy", capacity=1)) as stream:
        for _ in range(8):
            await stream.send({"x": [], "y": [1.0]})
        await stream.send({"x": floats(8)})
        assert len((await stream.finish())["z"]) == 8


@pytest.mark.parametrize("attempt", range(10))  # trio orders the tasks at random
async def test_two_tasks_may_send_to_one_input(attempt):
    program = df.compile(graph_of(lambda x: x + 0), "numpy", capacity=1)

    async def send(tokens):
        for token in tokens:
            await stream.send({"x": token})

    async with open_stream(program) as stream, trio.open_nursery() as nursery:
        nursery.start_soon(send, floats(40)[::2])
        nursery.start_soon(send, floats(40)[1::2])
        assert sorted([(await anext(stream))[1] for _ in range(40)]) == floats(40)


@pytest.mark.parametrize(
    ("build", "feeds", "expected"),
    [
        (lambda x, y: flow.stack(x + y, 2), {"x": floats(3), "y": floats(3)}, [[0, 2]]),
        (lambda x, y: x + y, {"x": floats(200), "y": floats(2)}, [0, 2]),
    ],
    ids=["half-filled stack", "longer input"],
)
def test_leftovers_are_warned_of(build, feeds, expected, backend, run):
    program = df.compile(graph_of(build, inputs="xy"), backend)
    with pytest.warns(df.LeftoverWarning, match=r"leftover tokens: (1|198) on"):
        assert listed(run(program, feeds)) == {"y": expected}


def test_a_counter_stops_with_what_it_is_joined_to(backend, run):
    def numbered(x):
        count = flow.memorize(0.0)
        return x + count.feed(count.previous + 1)

    assert listed(run(df.compile(graph_of(numbered), backend), {"x": [10.0, 20.0]})) == {
        "y": [11, 22]
    }


def test_previous_carries_the_initial_tokens_and_then_every_fed_one(backend, run):
    def delayed(x):
        memory = flow.memorize(-1.0, delay=2)
        return {"current": memory.feed(x), "previous": memory.previous}

    assert listed(run(df.compile(graph_of(delayed), backend), {"x": floats(2)})) == {
        "current": [0, 1],
        "previous": [-1, -1, 0, 1],
    }


def test_on_an_error_descendants_do_not_flush_and_the_rest_work_on(backend, run):
    def build(x):
        return {
            "below": signal.frame(failing_at(3)(x, name="picky")[None], 2),
            "beside": signal.frame(x[None], 3),
        }

    with pytest.raises(df.NodeError, match=r"'picky'.*firing 3: ValueError") as caught:
        run(df.compile(graph_of(build), backend), {"x": floats(4)})
    error = caught.value
    assert (error.node, error.firing, error.accepted) == ("picky", 3, {"x": 4})
    assert listed(error.outputs) == {"below": [[0, 1]], "beside": [[0, 1, 2], [3, 0, 0]]}
    assert isinstance(error.__cause__, ValueError)


async def test_a_failure_ends_one_stream_and_refuses_its_input(backend):
    program = df.compile(graph_of(failing_at(1)), backend)
    async with df.open_supervisor(program) as supervisor, supervisor.open_stream() as healthy:
        async with supervisor.open_stream() as stream:
            for token in (1.0, 2.0):
                with pytest.raises(df.NodeError):
                    await stream.step({"x": token})
            assert stream.accepted == {"x": 1}
        assert listed(await healthy.step({"x": 2.0})) == {"y": [2]}


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (
            {"x": np.zeros((160, 2), np.int16)},
            r"'x' takes float32 of shape \(None,\), got int16 of",
        ),
        ({"x": np.zeros(4, np.int16)}, "divide by 32768"),
        ({"x": np.zeros((4, 2))}, "mix to mono"),
        ({"x": b"1234"}, "np.frombuffer"),
        ({"x": ["a"]}, "lists of numbers"),
        ({"xx": [1.0]}, "did you mean 'x'"),
        ({"x": [1.0], "gain": 1.0}, "it is a parameter"),
        ([1.0], "expected a dict by input name"),
    ],
)
async def test_a_refused_token_leaves_the_stream_usable(feeds, message, backend):
    graph = df.Graph()
    graph.output(
        "y", accumulate(flow.pop(graph.input("x", (None,))) * graph.parameter("gain", 1.0))
    )
    async with open_stream(df.compile(graph, backend)) as stream:
        await stream.step({"x": np.ones(1)})
        with pytest.raises(df.InputError, match=message):
            await stream.step(feeds)
        assert listed(await stream.step({"x": [1.0]})) == {"y": [2]}
        assert stream.accepted == {"x": 2}


def test_strides_and_byte_order_do_not_reach_native_code():
    program = df.compile(graph_of(lambda x: x * 2, (2, 2)))
    plain = np.arange(4, dtype=np.float32).reshape(2, 2)
    tokens = [np.asfortranarray(plain), plain.astype(">f4"), plain[::-1, ::-1].copy()[::-1, ::-1]]
    assert listed(program.run_static({"x": tokens})) == {"y": [[[0, 2], [4, 6]]] * 3}


@pytest.mark.parametrize("bare", [np.zeros(3), b"abc"])
async def test_run_refuses_a_bare_token(bare):
    program = df.compile(graph_of(lambda x: x + 1), "numpy")
    with pytest.raises(df.InputError, match=r"\[x\].*list\(x\)"):
        await program.run({"x": bare})
    with pytest.raises(df.InputError, match=r"\[x\].*list\(x\)"):
        program.run_static({"x": bare})


async def test_step_and_iteration_cannot_be_mixed():
    async with open_stream(df.compile(graph_of(lambda x: x + 1), "numpy")) as stream:
        await stream.step({"x": 1.0})
        with pytest.raises(df.UsageError, match="cannot be mixed"):
            await anext(stream)


def test_an_empty_numpy_string_survives_a_snapshot():
    program = df.compile(graph_of(lambda x: flow.stack(x, 2), None, object))
    with program.open_static_stream() as stream:
        stream.step({"x": np.str_("")})
        snapshot = stream.snapshot()
    assert listed(program.run_static({"x": [np.str_("a")]}, restore=snapshot)) == {"y": [["", "a"]]}


def test_a_program_never_sees_later_edits():
    graph = graph_of(lambda x: x + 1)
    program = df.compile(graph, "numpy")
    graph.output("later", graph.inputs["x"] * 2)
    assert listed(program.run_static({"x": [1.0]})) == {"y": [2]}
