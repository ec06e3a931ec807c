"""A region that owns its front behaves as the separate actors do, which a static stream has."""

import functools

import numpy as np
import pytest
import trio
import trio.testing

import dataflow as df
from dataflow import flow, signal
from dataflow.compiler.front import wiring_with_fronts
from dataflow.program import plan_of
from tests.running import bits

RESAMPLE = functools.partial(signal.resample, passband=0.5, attenuation=60, name="resample")
FRONTS = {
    "frame": lambda x: signal.frame(x, 12, 8, name="frame"),
    "resample": lambda x: signal.frame(RESAMPLE(x, 800, 1200), 12, 8, name="frame"),
    "filter": lambda x: signal.frame(signal.fir(x, [1, 2], block=5), 12, 2, name="frame"),
    "biquad": lambda x: signal.frame(signal.biquad(x, [1, 0, 1, 2, 1, 0], block=3), 8),
    "stft": lambda x: signal.stft(x, 10, 4, center=True, name="frame"),
}
DATA = np.random.default_rng(0).bytes(3000)
PACKETS = [DATA[a:b] for a, b in [(0, 3), (3, 3), (3, 40), (40, 41), (41, 2900), (2900, 3000)]]


@functools.cache
def program_of(name, backend="native", capacity=64):
    graph = df.Graph()
    frames = FRONTS[name](signal.decode_pcm(graph.input("x", dtype=bytes), name="decode"))
    total = flow.memorize(np.zeros(frames.shape, "float32"), name="total")
    graph.output("y", total.feed(total.previous + frames * graph.parameter("gain", np.float32(1))))
    return df.compile(graph, backend, capacity=capacity)


def actors_of(program):
    return [actor.nodes for actor in wiring_with_fronts(plan_of(program)).actors]


def firings(stream):
    return {path: node.firings for path, node in stream.statistics().nodes.items()}


@pytest.mark.parametrize("name", FRONTS)
async def test_streams_alone_and_together_give_the_same_bits_and_counts(name):
    program = program_of(name)
    assert len(actors_of(program)) == 1

    async def compare(service, gain):
        packets = PACKETS[gain % 3 :] + PACKETS[: gain % 3]
        async with service.open_stream() as stream:
            with program.open_static_stream() as plain:
                for packet in packets:
                    assert bits(await stream.step({"x": packet})) == bits(plain.step({"x": packet}))
                    stream.set(gain=gain)
                    plain.set(gain=gain)
                assert bits(await stream.finish()) == bits(plain.finish())
                assert firings(stream) == firings(plain)

    async with df.open_supervisor(program) as service:
        await compare(service, 0)
        async with trio.open_nursery() as nursery:
            for gain in range(1, 6):
                nursery.start_soon(compare, service, gain)


@pytest.mark.parametrize("name", FRONTS)
async def test_a_snapshot_amid_a_long_packet_or_the_flush_loses_nothing(name):
    program, packets = program_of(name, capacity=2), [DATA[:7], DATA[7:160]]
    expected, snapshots, read = program.run_static({"x": packets})["y"], [], []
    async with df.open_supervisor(program) as service, service.open_stream() as stream:
        for packet in packets:
            await stream.send({"x": packet})
        await stream.end()
        snapshots.append(await stream.snapshot())
        async for _, token in stream:
            read.append(token)
            snapshots.append(await stream.snapshot())
    assert bits({"y": read}) == bits({"y": expected})
    for count, snapshot in enumerate(snapshots):
        with program.open_static_stream(restore=snapshot) as restored:
            assert bits(restored.finish()) == bits({"y": expected[count:]})


@pytest.mark.parametrize(
    ("action", "path"),
    [("reset", path) for path in (None, "decode", "resample", "frame", "total")]
    + [("interrupt", path) for path in ("decode", "resample", "frame")],
)
async def test_a_control_acts_on_the_nodes_that_it_names(action, path):
    program = program_of("resample")
    async with df.open_supervisor(program) as service, service.open_stream() as stream:
        with program.open_static_stream() as plain:
            for packet in DATA[:91], DATA[91:200], DATA[200:333]:
                assert bits(await stream.step({"x": packet})) == bits(plain.step({"x": packet}))
                getattr(stream, action)(path)
                getattr(plain, action)(path)


@pytest.mark.parametrize(("path", "spared"), [("decode", 0), ("frame", 2)])
async def test_an_interrupt_drops_a_backlog_and_spares_the_input_above_it(path, spared):
    program = program_of("frame", capacity=2)
    async with df.open_supervisor(program) as service, service.open_stream() as stream:
        await stream.send({"x": DATA})
        await trio.testing.wait_all_tasks_blocked()
        await stream.send({"x": DATA[:32]})
        stream.interrupt(path)
        assert len((await stream.finish())["y"]) == spared


async def test_half_a_sample_at_the_end_is_warned_of():
    with pytest.warns(df.LeftoverWarning, match="'decode'.*1 bytes into a sample"):
        await program_of("frame").run({"x": [DATA[:33]]})


def test_a_node_that_others_read_keeps_its_actor():
    graph = df.Graph()
    samples = signal.decode_pcm(graph.input("x", dtype=bytes), name="decode")
    graph.output("samples", samples)
    graph.output("y", -signal.frame(samples, 8, name="frame"))
    assert {("decode",), ("frame",)} < set(actors_of(df.compile(graph)))
