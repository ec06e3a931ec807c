"""The page: its static files, and the JSON that it draws."""

from __future__ import annotations

import functools
import importlib.resources
import itertools
import secrets
import time
from collections import Counter
from typing import Any

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dataflow.compiler.plan import Plan, Unit
from dataflow.graph.drawing.layout import LINE_HEIGHT, Arrangement
from dataflow.graph.drawing.picture import Arrow, Box, Kind, Picture, Vertex
from dataflow.graph.drawing.svg import to_svg
from dataflow.graph.names import printable
from dataflow.graph.node import Value
from dataflow.program import plan_of
from dataflow.server.bodies import json_response
from dataflow.server.messages import describe_ports
from dataflow.server.refusal import known
from dataflow.server.sample_rates import input_rates
from dataflow.server.service import Service, Session
from dataflow.streams.node_scopes import interrupt_targets, interrupted_outputs

_LISTED_STREAMS = 50
_ROOM_FOR_COUNTS = " " * 24
_LONGEST_LINE = 40
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class Page:
    def __init__(self, service: Service) -> None:
        self._service = service
        folder = importlib.resources.files("dataflow.server") / "static"
        self._files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self._drawing = functools.cache(_drawing)
        self._instance = secrets.token_hex(6)
        """A page that stays open tells by this that the server has restarted."""

    def routes(self) -> list[Route]:
        return [
            Route("/", self._file),
            Route("/static/{file}", self._file),
            Route("/status", self._status),
            Route("/status/{model}", self._model),
        ]

    async def _file(self, request: Request) -> Response:
        name = known(request.path_params.get("file", "index.html"), self._files, "file", 404)
        media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
        return Response(self._files[name], headers=_HEADERS, media_type=media_type)

    async def _status(self, request: Request) -> Response:
        service, now = self._service, time.monotonic()
        nodes = {
            name: {node: attrs.asdict(counts) for node, counts in each.statistics().nodes.items()}
            for name, each in service.supervisors.items()
        }
        newest = itertools.islice(reversed(service.sessions), _LISTED_STREAMS)
        return json_response(
            {
                "instance": self._instance,
                "time": now,
                "ready": service.is_ready,
                "open": len(service.sessions),
                "limit": service.limits.streams,
                "nodes": nodes,
                "streams": [_describe(session, now) for session in newest],
            }
        )

    async def _model(self, request: Request) -> Response:
        model = self._service.find(request.path_params["model"])
        plan = plan_of(model.program)
        values = {**plan.defaults, **model.parameters}
        numbers = {  # any other setting may be a secret
            name: values[name]
            for name, port in model.program.parameters.items()
            if port.is_array and port.shape == () and port.dtype.kind != "c"
        }
        ports = describe_ports(model, input_rates(model))
        settings = {"values": numbers, "message_bytes": self._service.limits.message_bytes}
        parts = {path: interrupted_outputs(plan, path) for path in interrupt_targets(plan)}
        return json_response(ports | self._drawing(plan) | settings | {"interrupts": parts})


def _describe(session: Session, now: float) -> dict[str, Any]:
    """Every client can read this, so it holds nothing that tells whose stream it is."""
    counts = session.stream.statistics()
    return {
        "stream": session.client.stream,
        "model": session.model,
        "protocol": session.protocol,
        "seconds": now - session.opened,
        "accepted": sum(session.stream.accepted.values()),
        "queued": sum(node.queued for node in counts.nodes.values()) + sum(counts.unread.values()),
    }


def _drawing(plan: Plan) -> dict[str, Any]:
    """The actors, since a region's nodes fire as one, and where each one's counts are written."""
    picture = Picture(Box("graph", _line(plan.graph.name)))

    def add(kind: Kind, *lines: str) -> Vertex:
        vertex = Vertex(f"n{len(picture.vertices)}", kind, tuple(map(_line, lines)))
        picture.vertices.append(vertex)
        picture.root.members.append(vertex)
        return vertex

    def connect(value: Value, target: Vertex) -> None:
        if value in sources:
            node = value.node
            initial = node.operator.rates(node).initial[value.index] if value.is_delayed else 0
            picture.arrows[Arrow(sources[value], target, initial)] = None

    sources = {v: add("port", name, v.type.brief) for name, v in plan.graph.inputs.items()}
    actors = {
        unit: add("node" if unit.node else "meta", *_caption(unit), _ROOM_FOR_COUNTS)
        for unit in plan.units
    }
    sources |= {value: vertex for unit, vertex in actors.items() for value in unit.outputs}
    for unit, vertex in actors.items():
        for value in unit.inputs:
            connect(value, vertex)
    for name, value in plan.graph.outputs.items():
        connect(value, add("port", name, value.type.brief))
    frames = Arrangement(picture).frames
    places = {
        unit.name: [frames[vertex].middle, frames[vertex].y + 3 * LINE_HEIGHT + 1]
        for unit, vertex in actors.items()
    }
    return {"svg": to_svg(picture), "places": places}


def _caption(unit: Unit) -> list[str]:
    """A region goes by the meta-operator that most of it came from."""
    if unit.node is not None:
        return [unit.name, ", ".join(dict.fromkeys(value.type.brief for value in unit.outputs))]
    count = len(unit.nodes)
    ((title, _),) = Counter(node.path.partition("/")[0] for node in unit.nodes).most_common(1)
    return [title, f"region of {count} node{'s' * (count > 1)}"]


def _line(text: str) -> str:
    line = printable(text)
    return line if len(line) <= _LONGEST_LINE else f"...{line[3 - _LONGEST_LINE :]}"
