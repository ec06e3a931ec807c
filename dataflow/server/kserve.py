"""The routes of the KServe v2 HTTP protocol."""

from __future__ import annotations

import time

from prometheus_client import Histogram
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dataflow import version
from dataflow.server.bodies import json_response, length_header, read_body
from dataflow.server.inference import VERSION, ModelSignature
from dataflow.server.refusal import Refusal, known, optional, parse_object, shown
from dataflow.server.sequences import Sequences
from dataflow.server.service import Service

_JSON_LENGTH = "Inference-Header-Content-Length"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "sequence", "sequence(string_id)"]


class KServe:
    def __init__(self, service: Service, durations: Histogram) -> None:
        self._service, self._sequences = service, Sequences(service)
        self._signatures = {
            name: ModelSignature(name, model) for name, model in service.models.items()
        }
        self._durations = {name: durations.labels(name) for name in service.models}

    def routes(self) -> list[Route]:
        routes = []
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(model, self._metadata),
                Route(f"{model}/config", self._config),
                Route(f"{model}/ready", self._model_ready),
            ]
        return [
            *routes,
            Route("/v2", self._server),
            Route("/v2/", self._server),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/repository/index", self._index, methods=["POST"]),
        ]

    def _signature(self, request: Request) -> ModelSignature:
        name = known(request.path_params["model"], self._signatures, "model", 404)
        known(request.path_params.get("version", VERSION), [VERSION], "version", 404)
        return self._signatures[name]

    async def _live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request) -> Response:
        return self._readiness()

    async def _model_ready(self, request: Request) -> Response:
        if (name := request.path_params["model"]) not in self._signatures:
            # With no list of models, as this needs no token.
            raise Refusal(404, f"there is no model {shown(name)}")
        return self._readiness(name=self._signature(request).name)

    def _readiness(self, **fields: str) -> Response:
        """Triton's client reads the status, and KServe's the body."""
        is_ready = self._service.is_ready
        return json_response({**fields, "ready": is_ready}, 200 if is_ready else 400)

    async def _server(self, request: Request) -> Response:
        described = {"name": "dataflow", "version": version.VERSION, "extensions": _EXTENSIONS}
        return json_response(described)

    async def _index(self, request: Request) -> Response:
        service = self._service
        query = parse_object(await read_body(request, service.limits) or "{}", "the request")
        if service.is_ready:
            state = {"state": "READY", "reason": ""}
        elif optional(query, "ready", bool):
            return json_response([])
        else:
            reason = "shutting down" if service.draining else "not started"
            state = {"state": "UNAVAILABLE", "reason": reason}
        return json_response(
            [{"name": name, "version": VERSION, **state} for name in self._signatures]
        )

    async def _metadata(self, request: Request) -> Response:
        return json_response(self._signature(request).metadata())

    async def _config(self, request: Request) -> Response:
        return json_response(self._signature(request).config(self._service.limits))

    async def _infer(self, request: Request) -> Response:
        signature = self._signature(request)
        body = await read_body(request, self._service.limits)
        started = time.perf_counter()
        inference = signature.read(body, length_header(request, _JSON_LENGTH))
        outputs = await self._sequences.infer(signature.name, inference, request.scope)
        reply, json_length = signature.reply(inference, outputs)
        self._durations[signature.name].observe(time.perf_counter() - started)
        if json_length is None:
            return Response(reply, media_type="application/json")
        headers = {_JSON_LENGTH: str(json_length)}
        return Response(reply, headers=headers, media_type="application/octet-stream")
