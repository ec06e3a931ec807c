"""Prometheus metrics. They are read from the streams at each scrape, so a message pays nothing.

No label holds a client's text.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from dataflow.server.service import PROTOCOLS, Service

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_NODE_COUNTS = {
    "firings": (CounterMetricFamily, "Firings of a node or a region."),
    "seconds": (CounterMetricFamily, "Time spent in them."),
    "errors": (CounterMetricFamily, "Errors, also those that a retry or a fallback dealt with."),
    "dropped": (CounterMetricFamily, "Tokens given up on purpose."),
    "queued": (GaugeMetricFamily, "Tokens that wait on a node's inputs."),
    "limit_waits": (CounterMetricFamily, "Attempts that had to wait for a node's limit."),
    "limit_seconds": (CounterMetricFamily, "The time that they waited."),
}
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, math.inf)


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        self.durations = prometheus.Histogram(
            "dataflow_infer_seconds",
            "From an infer request's body to its reply.",
            ["model"],
            buckets=_BUCKETS,
            registry=self._registry,
        )

    async def scrape(self, request: Request) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    def collect(self) -> Iterator[Metric]:
        service = self._service
        gauges = {
            "ready": ("Whether new streams are admitted.", service.is_ready),
            "streams_limit": ("The most streams that may be open.", service.limits.streams),
            "loop_lag_seconds": ("How late the event loop ran a timer.", service.lag),
            "recording_bytes": (
                "Recordings on disk.",
                service.folder.size if service.folder else 0,
            ),
        }
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"dataflow_{name}", meaning, float(value))
        yield from self._streams()
        yield from self._nodes()

    def _streams(self) -> Iterator[Metric]:
        service, labels = self._service, ["model", "protocol"]
        counts = collections.Counter((each.model, each.protocol) for each in service.sessions)
        open_ = GaugeMetricFamily("dataflow_streams_open", "Open streams.", labels=labels)
        for model in service.models:
            for protocol in PROTOCOLS:
                open_.add_metric([model, protocol], counts[model, protocol])
        closed = CounterMetricFamily(
            "dataflow_streams_closed", "Closed streams.", labels=[*labels, "outcome"]
        )
        for key, count in service.closed.items():
            closed.add_metric(key, count)
        refused = CounterMetricFamily(
            "dataflow_refusals", "Requests and connections that got an error.", labels=["status"]
        )
        for status, count in service.refused.items():
            refused.add_metric([str(status)], count)
        yield from (open_, closed, refused)

    def _nodes(self) -> Iterator[Metric]:
        found = {name: each.statistics().nodes for name, each in self._service.supervisors.items()}
        for field, (kind, meaning) in _NODE_COUNTS.items():
            family = kind(f"dataflow_node_{field}", meaning, labels=["model", "node"])
            for model, nodes in found.items():
                for node, counts in nodes.items():
                    family.add_metric([model, node], getattr(counts, field))
            yield family
        sizes = HistogramMetricFamily(
            "dataflow_node_batch_size", "Calls of a node with batch=.", labels=["model", "node"]
        )
        for model, nodes in found.items():
            for node, counts in nodes.items():
                if tokens := counts.batch_sizes:
                    sizes.add_metric([model, node], _calls_up_to(tokens), sum(tokens.values()))
        yield sizes


def _calls_up_to(tokens: Mapping[int, int]) -> list[tuple[str, float]]:
    """A histogram's buckets, from the tokens that went into calls of each size."""
    return [
        (
            "+Inf" if most == math.inf else f"{most}.0",
            sum(n // size for size, n in tokens.items() if size <= most),
        )
        for most in _BATCH_BUCKETS
    ]
