"""The server that one would write by hand: FastAPI, with an onnxruntime call for each message."""

from __future__ import annotations

import contextlib
import gc
import socket

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, WebSocket, WebSocketDisconnect

from benchmarks.models import HOP, RATE, SIZE, silero


def build() -> FastAPI:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(silero().path), options)
    rate, app = np.array(RATE), FastAPI()

    @app.websocket("/stream/silero_vad")
    async def stream(websocket: WebSocket) -> None:
        await websocket.accept()
        await websocket.receive_text()
        await websocket.send_text('{"type":"ready"}')
        window, state = np.zeros((1, SIZE), np.float32), np.zeros((2, 1, 128), np.float32)
        with contextlib.suppress(WebSocketDisconnect):
            while True:
                samples = np.frombuffer(await websocket.receive_bytes(), "<i2")
                window[0, :-HOP] = window[0, HOP:]
                window[0, -HOP:] = samples * np.float32(1 / 32768)
                speech, state = session.run(None, {"input": window, "state": state, "sr": rate})
                await websocket.send_text(f'{{"type":"output","data":[[{speech.item()}]]}}')

    return app


if __name__ == "__main__":
    config = uvicorn.Config(build(), log_level="error", ws_per_message_deflate=False)
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    gc.freeze()
    print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(config).run([listener])
