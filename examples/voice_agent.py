"""A voice agent under FastAPI, which a caller can talk over: python -m examples.voice_agent

A caller sends PCM to /call. Each utterance goes to a WebSocket service, whose reply is played back
in real time. The service here is a local stand-in that returns what it was sent. This script starts
both on loopback, and calls once with a clip.
"""

import asyncio
import contextlib
import socket
import wave
from collections.abc import AsyncIterator
from pathlib import Path

import uvicorn
import websockets
from fastapi import FastAPI, WebSocket, WebSocketDisconnect

import dataflow as df
from dataflow import aio, flow, signal
from examples.segmenter import RATE, utterances

PACKET = RATE // 50  # samples in 20 ms


@df.operator(dtype=bytes, timeout=10)
async def ask(segment: signal.Segment, *, context: str) -> AsyncIterator[bytes]:
    """One request for each utterance. An interrupt closes its socket."""
    async with websockets.connect(context, proxy=None) as service:
        await service.send((segment.samples * 32767).astype("<i2").tobytes())
        async for chunk in service:
            if isinstance(chunk, bytes):
                yield chunk


def build_graph() -> df.Graph:
    graph = df.Graph("voice agent", loop="asyncio")
    starts, segments = utterances(graph)
    packets = signal.frame(signal.decode_pcm(ask(segments, name="ask")), PACKET)
    graph.output("reply", signal.encode_pcm(packets))
    flow.interrupt("ask", when=starts)
    return graph


def make_app(service_url: str, speed: float = 1.0) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with aio.open_supervisor(df.compile(build_graph()), max_streams=100) as supervisor:
            app.state.supervisor = supervisor
            yield

    app = FastAPI(lifespan=lifespan)

    @app.websocket("/call")
    async def call(caller: WebSocket) -> None:
        async def listen() -> None:
            while pcm := await caller.receive_bytes():  # an empty message ends the call
                await stream.send({"pcm": pcm})
            await stream.end()

        await caller.accept()
        try:
            async with (
                app.state.supervisor.open_stream(context=service_url) as stream,
                asyncio.TaskGroup() as tasks,
            ):
                tasks.create_task(listen())
                # What is not yet due stays in the stream, where an interrupt can drop it.
                async for packet in stream.read("reply"):
                    await caller.send_bytes(packet)
                    await asyncio.sleep(PACKET / RATE / speed)
            await caller.close()
        except* WebSocketDisconnect:
            pass  # leaving the block has cancelled the request, and closed the nodes

    return app


async def parrot(connection: websockets.ServerConnection) -> None:
    await connection.send(await connection.recv())


@contextlib.asynccontextmanager
async def serving(app: FastAPI) -> AsyncIterator[str]:
    """Run the app under uvicorn on a free loopback port, and give the URL of a call."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"ws://127.0.0.1:{listener.getsockname()[1]}/call"
        finally:
            server.should_exit = True
            await running


async def main(speed: float = 4.0) -> None:
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as clip:
        pcm = clip.readframes(clip.getnframes())
    async with websockets.serve(parrot, "127.0.0.1", 0) as service:
        app = make_app(f"ws://127.0.0.1:{next(iter(service.sockets)).getsockname()[1]}", speed)
        async with (
            serving(app) as url,
            websockets.connect(url, proxy=None, open_timeout=60, max_queue=None) as call,
        ):
            for start in range(0, len(pcm), 2 * PACKET):
                await call.send(pcm[start : start + 2 * PACKET])
                await asyncio.sleep(PACKET / RATE / speed)
            await call.send(b"")
            heard = sum([len(packet) async for packet in call])
    print(f"Said {len(pcm) / 2 / RATE:.1f} s, and heard {heard / 2 / RATE:.1f} s of replies.")


if __name__ == "__main__":
    asyncio.run(main())
