"""Whether a stream has spans: only if its process has set an OpenTelemetry tracer provider."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dataflow.compiler.plan import Plan
from dataflow.version import VERSION

if TYPE_CHECKING:
    from dataflow.actors.spans import StreamSpans


def spans_for(plan: Plan, traced: bool | Mapping[str, str]) -> StreamSpans | None:
    """If `traced` is a parent's headers, the stream's own span is in another process."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not traced:
        return None
    provider = trace.get_tracer_provider()
    if type(provider) in (trace.ProxyTracerProvider, trace.NoOpTracerProvider):
        return None
    from dataflow.actors.spans import StreamSpans  # noqa: PLC0415 - it needs the extra

    tracer = provider.get_tracer("dataflow", VERSION)
    if isinstance(traced, Mapping):
        return StreamSpans.join(tracer, traced)
    return StreamSpans.begin(tracer, str(plan.graph.name))
