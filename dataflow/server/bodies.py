"""HTTP bodies: read within the limits, and written as JSON."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from dataflow.server.json_encoding import to_json
from dataflow.server.refusal import Refusal, shown, too_large
from dataflow.server.settings import Limits

_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def refusal_response(refusal: Refusal, headers: Mapping[str, str] | None) -> Response:
    response = json_response({"error": str(refusal)}, refusal.status)
    response.headers.update(headers or {})
    if refusal.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def length_header(request: Request, name: str) -> int | None:
    if (text := request.headers.get(name)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise Refusal(400, f"the header {name} must be a number of bytes, got {shown(text)}")
    return int(text)


async def read_body(request: Request, limits: Limits) -> bytes:
    limit, body = limits.message_bytes, bytearray()
    if (length_header(request, "Content-Length") or 0) > limit:
        raise too_large("the body", limit)
    try:
        async with asyncio.timeout(limits.idle_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large("the body", limit)
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive in {limits.idle_seconds:g} s") from None
    except ClientDisconnect:
        raise Refusal(400, f"the client left after {len(body)} bytes of the body") from None
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    return bytes(body) if encoding == "identity" else _decompressed(body, encoding, limit)


def _decompressed(body: bytearray, encoding: str, limit: int) -> bytes:
    if encoding not in _WINDOWS:
        raise Refusal(415, f"the Content-Encoding must be gzip or deflate, got {shown(encoding)}")
    inflater = zlib.decompressobj(_WINDOWS[encoding])
    try:
        data = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(400, f"the body is not valid {encoding}: {error}") from None
    if len(data) > limit:
        raise too_large("the decompressed body", limit)
    if not inflater.eof or inflater.unused_data:
        raise Refusal(400, f"the body must be one whole {encoding} stream")
    return data
