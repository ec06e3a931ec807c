"""uvicorn's protocols, with bounds on what a connection holds before the application sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Sized

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

_MOST_HEADER_BYTES = 64 << 10
_MOST_UNREAD_PONGS = 1000
_MOST_FRAGMENTS = 1 << 16


class HttpProtocol(HttpToolsProtocol):
    """A connection with no request in hand has the idle limit to send the next one's headers.

    uvicorn's own timer starts only after a reply, and any byte stops it for good.
    """

    _deadline: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlow(transport, self.pipeline)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {_MOST_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._stop_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._start_deadline()
        super().on_response_complete()

    def _start_deadline(self) -> None:
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()


class _PipelineFlow(FlowControl):
    """Reads no more while requests wait their turn. Otherwise each reply lets in thousands."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class WebSocketProtocol(WebSocketsSansIOProtocol):
    """Drops a client whose pongs or fragments pile up, since backpressure sees only messages."""

    _unread_pongs = 0

    def handle_ping(self) -> None:
        self._unread_pongs = 0 if self.writable.is_set() else self._unread_pongs + 1
        if self._unread_pongs > _MOST_UNREAD_PONGS:
            self.transport.abort()
        else:
            super().handle_ping()

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames) >= _MOST_FRAGMENTS:
            self.transport.abort()
        else:
            super().handle_cont(event)
