"""An input's queue grows while the graph waits for another input, but only so far."""

from __future__ import annotations

from typing import Any

from dataflow.actors.values import weigh
from dataflow.server.refusal import Refusal
from dataflow.streams.live import Stream
from dataflow.streams.local import local_endpoint_of

_TOKEN_OVERHEAD = 128


def check_lead(stream: Stream, name: str, token: Any, limit: int) -> None:
    endpoint = local_endpoint_of(stream)
    if len(endpoint.plan.inputs) == 1:
        return
    if endpoint.lead_of(name) * (weigh(token) + _TOKEN_OVERHEAD) > limit:
        raise Refusal(
            413, f"input {name!r} is too far ahead of the others; interleave the inputs' tokens"
        )
