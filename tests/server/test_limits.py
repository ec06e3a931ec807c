"""What a connection, or an unread log, may hold of the server."""

import contextlib
import json
import logging
import os
import socket

import pytest

from dataflow.server.logs import LineWriter
from tests.server.serving import PATIENCE, serving

GET = b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n"
UPGRADE = (
    b"GET /stream/total HTTP/1.1\r\nHost: localhost\r\n"
    b"Upgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


def connected(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", int(server.address.split(":")[1])))
    return connection


def until_closed(connection):
    heard = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(1 << 16):
            heard += data
    return heard


def frame(first, data):
    return bytes([first, 0x80 | len(data), 0, 0, 0, 0]) + data


def test_a_connection_with_no_request_in_hand_is_closed():
    unsent_body = GET + b"Content-Length: 100\r\n\r\n"
    with serving("total", limits={"idle_seconds": 1}) as server, contextlib.ExitStack() as stack:
        mute, halfway, second, late = (stack.enter_context(connected(server)) for _ in range(4))
        halfway.sendall(GET)
        for connection, request in ((second, GET + b"\r\n"), (late, unsent_body)):
            connection.sendall(request)
            assert connection.recv(12) == b"HTTP/1.1 200"
            connection.sendall(GET)
        assert until_closed(mute) == until_closed(halfway) == b""
        assert until_closed(second).endswith(b"}")
        assert until_closed(late).endswith(b"}")


def test_headers_have_a_limit(server):
    with connected(server) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(GET + b"X-Long: " + b"a" * (1 << 17))
        assert b"headers are over the limit" in until_closed(connection)


def test_pipelined_requests_are_all_answered(server):
    body = json.dumps({"ready": True}).encode().ljust(100_000)
    head = f"POST /v2/repository/index HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with connected(server) as connection:
        post = f"{head}\r\n\r\n".encode() + body
        connection.sendall((GET + b"\r\n" + post) * 5 + GET + b"Connection: close\r\n\r\n")
        assert until_closed(connection).count(b"HTTP/1.1 200") == 11


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [(b"", frame(0x89, bytes(125))), (frame(0x02, b""), frame(0x00, b""))],
    ids=["pings whose pongs are never read", "fragments of a message with no end"],
)
def test_frames_that_pile_up_cost_the_client_its_connection(server, opening, repeated):
    with connected(server) as connection:
        connection.sendall(UPGRADE)
        assert connection.recv(12) == b"HTTP/1.1 101"
        connection.sendall(frame(0x81, b'{"type": "start"}') + opening)
        with pytest.raises(ConnectionError):
            connection.sendall(repeated * ((32 << 20) // len(repeated)))


def test_a_log_that_nobody_reads_drops_lines_and_says_so():
    reading, writing = os.pipe()
    writer, count = LineWriter(writing, most_waiting=10), 1000
    for _ in range(count):  # far more than a pipe holds
        writer.handle(logging.makeLogRecord({"msg": "x" * 1000, "levelname": "INFO"}))
    with open(reading) as pipe:
        lines = [json.loads(pipe.readline()) for _ in range(10)]
        writer.finish()
        while (
            lines[-1]["event"] != "lines dropped" or sum(e.get("count", 1) for e in lines) < count
        ):
            lines.append(json.loads(pipe.readline()))
    os.close(writing)
    assert sum(each.get("count", 1) for each in lines) == count
