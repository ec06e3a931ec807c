"""Among many streams, the troubled ones harm no other."""

import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest
import soundfile

import dataflow as df
from tests.running import bits, objects
from tests.shared import CLIP, packaged_silero

FRAMES = 12


@df.operator(shape=(1, 1), dtype="float32")
def checked(probability, *, context):
    if context == "raises" and probability > 0.5:
        raise ValueError("too loud")
    return probability


@pytest.fixture(scope="module")
def vad():
    graph = df.Graph()
    silero = df.load_onnx(packaged_silero(), state={"stateN": "state"}, constants={"sr": 16000})
    speech = silero(df.signal.frame(graph.input("audio", (None,)), 576, 512)[None])
    graph.output("speech", speech)
    graph.output("checked", checked(speech))
    return df.compile(graph, capacity=4)


def chunks(number):
    start = 6000 + 97 * number
    samples, _ = soundfile.read(CLIP, dtype="float32", start=start, frames=FRAMES * 500)
    return np.split(samples, FRAMES)


@pytest.mark.filterwarnings("ignore::dataflow.NaNWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_five_bad_streams_leave_the_other_195_their_bits(vad, threads, on):
    roles = dict(enumerate(["raises", "nan", "deaf", "floods", "leaves"]))
    results = {}

    async def client(supervisor, number):
        role, got = roles.get(number), {name: [] for name in vad.outputs}
        with on.within(1 if role == "deaf" else None), contextlib.suppress(ConnectionError):
            async with supervisor.open_stream(context=role) as stream:
                try:
                    await converse(stream, role, chunks(number), got)
                except df.NodeError as error:
                    got = {name: tokens + error.outputs[name] for name, tokens in got.items()}
                    results["accepted"] = error.accepted["audio"]
        results[number] = got

    async def converse(stream, role, audio, got):
        if role == "nan":
            audio[2] = audio[2] * np.nan
        while role == "deaf":
            await stream.send({"audio": audio[0]})
        for index, chunk in enumerate([*audio, None]):
            if role == "leaves" and index == 5:
                raise ConnectionError
            chunk = np.tile(chunk, 30) if role == "floods" and chunk is not None else chunk
            outputs = await (stream.finish() if chunk is None else stream.step({"audio": chunk}))
            for name, tokens in outputs.items():
                got[name] += tokens

    async def main():
        async with on.open_supervisor(vad, threads=threads) as supervisor:
            await on.gather(*(functools.partial(client, supervisor, n) for n in range(200)))
            assert supervisor.statistics().failed == 1

    on(main, virtual=threads == 1)  # threads need real time
    for number in range(5, 200):
        assert bits(results[number]) == bits(vad.run_static({"audio": chunks(number)}))
    with pytest.raises(df.NodeError) as alone:
        vad.run_static({"audio": chunks(0)[: results["accepted"]]}, context="raises")
    assert bits(results[0]) == bits(alone.value.outputs)


def test_a_closed_stream_and_its_context_are_let_go(on):
    class Client:
        pass

    @df.operator
    async def relay(x, *, context):
        return x

    async def main():
        async with on.open_supervisor(objects(relay)) as supervisor:
            async with supervisor.open_stream(context=(client := Client())) as stream:
                await stream.step({"x": 1})
            watched = weakref.ref(client)
            del client, stream
            await on.sleep(1)
            gc.collect()
            assert watched() is None

    on(main)


SPINNING = """
import asyncio, sys, trio, dataflow as df
from dataflow import aio
@df.operator
def ticks():
    print("started", flush=True)
    while True:
        yield 1
graph = df.Graph()
df.operator(outputs=())(lambda x: None)(graph.include(ticks()))
program = df.compile(graph, "numpy")
ways = {"trio": lambda: trio.run(program.run), "asyncio": lambda: asyncio.run(aio.run(program))}
try:
    ways.get(sys.argv[1], program.run_static)()
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
@pytest.mark.parametrize("way", ["trio", "asyncio", "static"])
def test_ctrl_c_stops_an_endless_source(way):
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-c", SPINNING, way]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=restore) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
