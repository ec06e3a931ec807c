"""Run an application under uvicorn until a signal, and then drain it."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import errno
import gc
import ipaddress
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from dataflow.errors import InputError
from dataflow.server.application import Application, service_of
from dataflow.server.connections import HttpProtocol, WebSocketProtocol
from dataflow.server.logs import log
from dataflow.server.service import LAST_WORDS_SECONDS, Service
from dataflow.server.settings import Limits

if sys.platform != "win32":
    import resource

_BACKLOG = 2048
_TICKS_A_SECOND = 10


def reserve_port(host: str, port: int, *, may_be_wide: bool) -> socket.socket:
    """Bound, but not yet listening: a port in use is found before any time goes into compiling."""
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host!r}: {error}; give an address of this machine") from None
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not (may_be_wide or ipaddress.ip_address(address[0]).is_loopback):
        raise InputError(
            f"--host {host!r} lets other machines in, and there is no token; set DATAFLOW_TOKEN, "
            "or add --no-token if the network itself keeps strangers out"
        )
    listener = socket.socket(family, kind, protocol)
    try:
        if sys.platform != "win32":  # where it would let two servers share a port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        remedy = "choose another --port" if error.errno != errno.EADDRNOTAVAIL else "check --host"
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}; {remedy}") from None
    return listener


def serve(
    application: Application,
    listener: socket.socket,
    limits: Limits,
    on_ready: Callable[[str], None],
) -> None:
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing waits for unsent data, which a client that never reads would hold forever.
        patience = min(2**31 - 1, int(2000 * (limits.idle_seconds + LAST_WORDS_SECONDS)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
    _allow_many_sockets()
    server = _Server(configure(application, limits), application, lambda: on_ready(_url(listener)))
    server.run([listener])


def configure(application: ASGIApp, limits: Limits) -> uvicorn.Config:
    return uvicorn.Config(
        application,
        interface="asgi3",
        http=HttpProtocol,
        ws=WebSocketProtocol,
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        ws_max_size=limits.message_bytes,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # a pong waits behind the input that backpressure holds up
        timeout_keep_alive=max(1, round(limits.idle_seconds)),
        timeout_graceful_shutdown=round(LAST_WORDS_SECONDS),
    )


class _Server(uvicorn.Server):
    """It keeps listening while it drains, as an HTTP sequence may need a new connection."""

    def __init__(
        self, config: uvicorn.Config, application: Application, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._application, self._on_ready = application, on_ready
        self._signals = 0
        self._reclaimer = _Reclaimer(service_of(application))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals += 1
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SECOND == 0:
            self._reclaimer.check(len(self.server_state.connections))
        return await super().on_tick(counter)

    async def main_loop(self) -> None:
        gc.collect()
        gc.freeze()  # or each full collection would walk the compiler's objects, and stall streams
        self._on_ready()
        await super().main_loop()
        draining = asyncio.create_task(self._application.drain())
        while not draining.done() and self._signals < 2:
            await asyncio.wait([draining], timeout=0.05)
        draining.cancel()
        await self._application.drain(0)
        log("stopped")


class _Reclaimer:
    """Gives back the memory of clients that have left.

    Their streams and connections are cycles that may hold large tokens, and Python collects by
    count, not by size. A collection's time grows with the open streams, so it waits for enough.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._closed = self._connections = self._departures = 0
        library = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._trim = getattr(library, "malloc_trim", None)  # glibc keeps what is freed otherwise

    def check(self, connections: int) -> None:
        closed = self._service.closed.total()
        self._departures += max(closed - self._closed, self._connections - connections)
        self._closed, self._connections = closed, connections
        if self._departures > len(self._service.sessions) // 4:
            self._departures = 0
            gc.collect()
            if self._trim is not None:
                self._trim(0)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _allow_many_sockets() -> None:
    if sys.platform != "win32":
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
