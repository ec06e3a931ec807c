"""OpenTelemetry, with its own SDK."""

import functools
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import dataflow as df
from dataflow import testing
from tests.cluster.simulation import simulated
from tests.running import objects

SECRET = "hunter2"


@pytest.fixture
def spans(monkeypatch):
    """`spans(name)` lists those that have ended. A process may set its provider only once."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    yield lambda name="": [s for s in exporter.get_finished_spans() if s.name.startswith(name)]
    assert not any(SECRET in span.to_json() for span in exporter.get_finished_spans())


def own_span(name):
    return trace.get_tracer("user").start_as_current_span(name, record_exception=False)


def parents(spans):
    """Each span's name, with its parent's."""
    names = {span.context.span_id: span.name.split()[0] for span in spans()}
    return sorted(
        (names[s.context.span_id], names.get(s.parent and s.parent.span_id, "")) for s in spans()
    )


def events(span):
    return [(event.name, event.attributes.get("error.type")) for event in span.events]


def test_a_stream_is_under_its_caller_and_each_waiting_firing_under_it(spans, run_in_real_time):
    def spanned(name, x):
        with own_span(name):
            return x

    @df.operator
    async def fetch(x):
        return spanned("http", x)

    @df.operator(blocking=True)
    class Store:
        def __call__(self, x):
            return spanned("sql", x)

    parse = df.operator(lambda x: spanned("json", x))
    program = objects(lambda x: Store()(fetch(parse(x)), name="store"))
    with own_span("request"):
        assert run_in_real_time(program, {"x": [SECRET] * 2}) == {"y": [SECRET] * 2}
    for_each = [
        ("fetch", "stream"),
        ("http", "fetch"),
        ("json", "stream"),
        ("sql", "store"),
        ("store", "stream"),
    ]
    assert parents(spans) == sorted([("request", ""), ("stream", "request"), *for_each * 2])


def test_a_firing_has_its_waits_attempts_and_errors(spans, on):
    @df.operator(
        limit=df.Limit(per_second=1),
        retries=1,
        retry_if=lambda error: 0.25,
        fallback=lambda error, x: 1 / len(x),
    )
    async def fetch(x):
        raise KeyError(x)

    with pytest.raises(df.NodeError):
        on(lambda: on.run(objects(fetch), {"x": [SECRET, ""]}))
    saved, failed = spans("fetch")
    tried = ("attempt", "KeyError")
    assert events(saved) == [
        tried,
        ("backoff", None),
        ("limit", None),
        tried,
        ("fallback", "KeyError"),
    ]
    assert dict(saved.attributes) == {
        "dataflow.node": "fetch",
        "dataflow.attempts": 2,
        "dataflow.backoff.seconds": 0.25,
        "dataflow.limit.seconds": pytest.approx(0.76),
    }
    (stream,) = spans("stream")
    assert [span.status.is_ok for span in (saved, failed, stream)] == [True, False, False]
    assert failed.attributes["error.type"] == "ZeroDivisionError"
    assert stream.attributes["dataflow.node"] == "fetch"


@pytest.mark.parametrize("batch", [None, 1, 2, 9])
def test_a_cancelled_firings_span_ends(spans, on, batch, caplog):
    @df.operator(batch=batch, batch_wait=batch and 50, concurrency=2)
    async def slow(x):
        await on.sleep(100)

    async def main():
        with on.within(1):
            await on.run(objects(slow), {"x": [1, 2]})

    on(main)
    assert [span.attributes["dataflow.cancelled"] for span in spans("slow")] == [True, True]
    assert (len(spans("stream")), caplog.records) == (1, [])


def test_a_batch_is_a_trace_of_its_own_with_links_to_its_firings(spans, on):
    @df.operator(batch=2, fallback=lambda error, x: None)
    async def embed(xs):
        with own_span("http"):
            pass
        if SECRET in xs:
            raise ValueError(xs)
        return xs

    async def main():
        async def client(x):
            async with supervisor.open_stream() as stream:
                await stream.step({"x": x})

        async with on.open_supervisor(objects(embed)) as supervisor:
            await on.gather(*(functools.partial(client, x) for x in ("a", SECRET)))

    on(main)
    (call,), firings = spans("batch embed"), spans("embed")
    assert {link.context.span_id for link in call.links} == {s.context.span_id for s in firings}
    assert [[link.context for link in span.links] for span in firings] == [[call.context]] * 2
    for span in firings:
        assert [event.attributes["dataflow.batch.size"] for event in span.events[:2]] == [2, 1]
    twice = [("embed", "stream"), ("http", "embed"), ("stream", "")] * 2
    assert parents(spans) == sorted([("batch", ""), ("http", "batch"), *twice])


def test_a_workers_firings_are_under_the_drivers_stream(spans, on):
    async def fetch(x):
        return x

    async def main():
        async with simulated(on._loop, objects(df.operator(fetch)), workers=1) as supervisor:
            async with supervisor.open_stream() as stream:
                await stream.step({"x": SECRET})
                supervisor.cluster.kill(0)
                await stream.step({"x": SECRET})

    on(main)
    assert parents(spans) == [("fetch", "stream")] * 2 + [("stream", "")]


def test_replay_and_simulation_make_no_spans(spans, tmp_path):
    program = objects(df.operator(abs, blocking=True))
    program.run_static({"x": [1]}, record=tmp_path / "a.mcap")
    assert df.replay(tmp_path / "a.mcap", program, live=["abs"]).matches
    testing.simulate(program, {"x": [1]}, runs=2)
    assert parents(spans) == [("abs", "stream"), ("stream", "")]


def test_nothing_is_imported_until_a_provider_is_set():
    script = """
import sys, dataflow as df
graph = df.Graph()
graph.output("y", df.operator(abs, blocking=True)(graph.input("x", dtype=object)))
program = df.compile(graph, "numpy")
program.run_static({"x": [1]})
assert "opentelemetry" not in sys.modules
import opentelemetry.trace
program.run_static({"x": [1]})
assert "dataflow.actors.spans" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
