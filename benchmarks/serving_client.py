"""A WebSocket client for hundreds of real-time streams, cheap enough not to be the limit."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import selectors
import socket
import time
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from benchmarks.models import HOP, RATE, speech
from dataflow.graph.types import Array
from dataflow.signal.pcm import to_bytes

PERIOD = HOP / RATE
TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
_GIVE_UP_SECONDS = 1.0


def frame(opcode: int, payload: bytes) -> bytes:
    size, mask = len(payload), os.urandom(4)
    length = bytes([128 | size]) if size < 126 else b"\xfe" + size.to_bytes(2, "big")
    masked = np.frombuffer(payload, np.uint8) ^ np.resize(np.frombuffer(mask, np.uint8), size)
    return bytes([128 | opcode]) + length + mask + masked.tobytes()


def audio_frames(count: int) -> list[bytes]:
    return [frame(BINARY, to_bytes(hop, "s16le")) for hop in speech(count * HOP).reshape(-1, HOP)]


class Connection:
    """It has sent its start message. `answer` waits for the reply to that."""

    def __init__(self, port: int, receive_buffer: int | None = None) -> None:
        self.socket = socket.socket()
        self.socket.settimeout(30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer is not None:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.connect(("127.0.0.1", port))
        self.socket.sendall(
            b"GET /stream/silero_vad HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\n"
            b"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            b"Sec-WebSocket-Key: %b\r\n\r\n" % base64.b64encode(os.urandom(16))
        )
        head = b""
        while b"\r\n\r\n" not in head:
            head += self._receive()
        self._held = head.partition(b"\r\n\r\n")[2]
        start = {"type": "start", "encoding": "s16le", "rate": RATE}
        self.socket.sendall(frame(TEXT, json.dumps(start).encode()))
        self.heard: list[bytes] = []
        self.times: list[float] = []

    def answer(self) -> dict[str, object]:
        while not self.heard:
            self.read()
        first: dict[str, object] = json.loads(self.heard[0])
        self.heard, self.times = [], []
        return first

    def read(self) -> int:
        """Note each whole text message, and when it came. Return how many."""
        data, at, now, before = (
            self._held + self._receive(),
            0,
            time.perf_counter(),
            len(self.heard),
        )
        while len(data) >= at + 2:
            size, start = data[at + 1], at + 2
            if size == 126:
                size, start = int.from_bytes(data[start : start + 2], "big"), start + 2
            if len(data) < start + size:
                break
            if data[at] & 15 == TEXT:
                self.heard.append(data[start : start + size])
                self.times.append(now)
            elif data[at] & 15 == PING:
                self.socket.sendall(frame(PONG, data[start : start + size]))
            at = start + size
        self._held = data[at:]
        return len(self.heard) - before

    def close(self) -> None:
        self.socket.close()

    def _receive(self) -> bytes:
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError("the server closed a stream")
        return data


@attrs.frozen
class Played:
    delays: Array
    """From when each message was due to be sent, so a late client counts against the server."""
    heard: list[list[bytes]]

    @property
    def p99(self) -> float:
        return float(np.quantile(self.delays, 0.99, method="higher"))


def play(
    port: int, streams: int, frames: Sequence[bytes], on_start: Callable[[], object] = lambda: None
) -> Played:
    """Each stream sends a frame every period. Their phases are spread evenly."""
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        opened = [stack.enter_context(contextlib.closing(Connection(port))) for _ in range(streams)]
        for connection in opened:
            if (answer := connection.answer())["type"] != "ready":
                raise ConnectionError(answer)
            connection.socket.settimeout(None)
            selector.register(connection.socket, selectors.EVENT_READ, connection)
        on_start()
        start = _exchange(selector, opened, frames)
    due = start + PERIOD * (np.arange(len(frames)) + np.arange(streams)[:, None] / streams)
    came = np.full(due.shape, np.inf)
    for row, connection in zip(came, opened, strict=True):
        row[: len(connection.times)] = connection.times
    return Played(came - due, [connection.heard for connection in opened])


def _exchange(
    selector: selectors.BaseSelector, opened: list[Connection], frames: Sequence[bytes]
) -> float:
    streams, sent, heard = len(opened), 0, 0
    total, gap, start = streams * len(frames), PERIOD / streams, time.perf_counter()
    while heard < total and (now := time.perf_counter()) < start + heard * gap + _GIVE_UP_SECONDS:
        for _ in range(min(total, int((now - start) / gap) + 1, sent + streams) - sent):
            step, number = divmod(sent, streams)
            opened[number].socket.send(frames[step])
            sent += 1
        for key, _ in selector.select(0.001):
            heard += key.data.read()
    return start
