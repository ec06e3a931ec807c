"""The ASGI application: it guards each request, and routes it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route as HttpRoute
from starlette.routing import Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from dataflow.errors import DataflowError, UsageError
from dataflow.program import Program
from dataflow.server.bodies import refusal_response
from dataflow.server.guard import Guard
from dataflow.server.kserve import KServe
from dataflow.server.metrics import Metrics
from dataflow.server.page import Page
from dataflow.server.recordings import Folder
from dataflow.server.refusal import Refusal, shown
from dataflow.server.service import Service
from dataflow.server.settings import Limits, Model
from dataflow.server.websocket import StreamSocket

_MODEL_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
_HEALTH = re.compile(r"/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready")
_STATIC = re.compile(r"/|/static/[^/]+")


class Application:
    """Serves programs, by name, under any asyncio ASGI server or mounted in another application.

    With a `token`, everything but health and the page's own files needs it. `record` is a folder
    for a recording of each stream; `record_failures` is one for the last seconds of failed streams.
    """

    def __init__(
        self,
        models: Mapping[str, Program | Model],
        *,
        token: str | None = None,
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
        limits: Limits | None = None,
        record: str | os.PathLike[str] | None = None,
        record_failures: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(limits, Limits | None):
            raise UsageError(f"limits= takes a dataflow.server.Limits, got {limits!r}")
        limits = limits or Limits()
        self._guard = Guard(token, allowed_hosts, allowed_origins)
        self._service = Service(_models(models), limits, _folder(record, record_failures, limits))
        metrics = Metrics(self._service)
        routes = [
            WebSocketRoute("/stream/{model}", StreamSocket(self._service, self._guard)),
            *KServe(self._service, metrics.durations).routes(),
            HttpRoute("/metrics", metrics.scrape),
            *Page(self._service).routes(),
        ]
        self._router = Router(routes, redirect_slashes=False, lifespan=self.lifespan)
        self._entry: ASGIApp = self._guarded
        if self._guard.origins:
            self._entry = CORSMiddleware(
                self._guarded,
                allow_origins=self._guard.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Inference-Header-Content-Length"],
            )

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run the supervisors. An application that mounts this one must enter it from its own."""
        if self._service.supervisors:
            raise UsageError("this application is running already; enter its lifespan once")
        async with self._service.running():
            yield

    async def drain(self, seconds: float | None = None) -> None:
        """Refuse new streams, give the open ones `seconds` to end, and then close them.

        Leaving the lifespan does this too, but by then most ASGI servers have cut the connections.
        """
        await self._service.drain(seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._router if scope["type"] == "lifespan" else self._entry)(scope, receive, send)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, is_http = _own_path(scope), scope["type"] == "http"
        scope.setdefault("app", self)  # so that the router raises its 404 and 405 for us to word
        try:
            if not (is_http and _HEALTH.fullmatch(path)):
                headers = Headers(scope=scope)
                self._guard.check_source(headers)
                if is_http and not _STATIC.fullmatch(path):
                    self._guard.check_token(headers)
            await self._router(scope, receive, send)
        except HTTPException as error:
            cause = f"{error.detail}: {scope['method']} {shown(path)}"
            refusal = Refusal(error.status_code, cause)
            await self._refuse(refusal, scope, receive, send, error.headers)
        except (Refusal, DataflowError) as error:
            await self._refuse(Refusal.of(error), scope, receive, send)

    async def _refuse(
        self,
        refusal: Refusal,
        scope: Scope,
        receive: Receive,
        send: Send,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._service.note_refusal(refusal, scope)
        if scope["type"] == "http" or "websocket.http.response" in scope.get("extensions", {}):
            await refusal_response(refusal, headers)(scope, receive, send)
        else:
            await send({"type": "websocket.close", "code": refusal.close_code})


def _own_path(scope: Scope) -> str:
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def _check_model_name(name: object) -> None:
    if not isinstance(name, str) or not _MODEL_NAME.fullmatch(name):
        raise UsageError(
            f"a model's name goes in URLs, so it takes letters, digits and _ . + -, got {name!r}; "
            "give it another, as in NAME=MODEL"
        )


def _models(given: Mapping[str, Program | Model]) -> dict[str, Model]:
    if not isinstance(given, Mapping) or not given:
        raise UsageError(f"expected programs by name, as in {{'vad': program}}, got {given!r}")
    for name in given:
        _check_model_name(name)
    return {name: each if isinstance(each, Model) else Model(each) for name, each in given.items()}


def _folder(
    every: str | os.PathLike[str] | None, failures: str | os.PathLike[str] | None, limits: Limits
) -> Folder | None:
    if every is not None and failures is not None:
        raise UsageError("record all streams or the failed ones, not both; the first holds both")
    path = failures if every is None else every
    if path is None:
        return None
    return Folder(Path(path), limits.recording_bytes, failures_only=every is None)


def service_of(application: Application) -> Service:
    return application._service
