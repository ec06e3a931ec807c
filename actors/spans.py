"""Streams and firings as OpenTelemetry spans. This is imported only once a provider is set.

A span holds names, counts, times and the classes of errors. It holds no error's message or
traceback, since those often quote a token.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dataflow.actors.behavior import Row, Tally
from dataflow.actors.limits import Place
from dataflow.actors.loop import Waiter
from dataflow.actors.policy import Code, Firing, Runner
from dataflow.actors.threads import PinnedThread, Threads


class StreamSpans:
    """A stream's span, and what makes those of its firings."""

    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer, self._span = tracer, span
        self._parent = trace.set_span_in_context(span, context.Context())

    @classmethod
    def begin(cls, tracer: trace.Tracer, graph: str) -> StreamSpans:
        return cls(
            tracer, tracer.start_span(f"stream {graph}", attributes={"dataflow.graph": graph})
        )

    @classmethod
    def join(cls, tracer: trace.Tracer, headers: Mapping[str, str]) -> StreamSpans:
        """For a stream whose span is in another process."""
        return cls(tracer, trace.get_current_span(TraceContextTextMapPropagator().extract(headers)))

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers, self._parent)
        return headers

    def make_current(self) -> None:
        context.attach(trace.set_span_in_context(self._span))

    def end(self, failure: Exception | None) -> None:
        if self._span.is_recording():
            if node := getattr(failure, "node", None):
                self._span.set_attribute("dataflow.node", node)
            _end(self._span, failure)

    def begin_firing(self, node: str) -> FiringSpan:
        span = self._tracer.start_span(node, self._parent, attributes={"dataflow.node": node})
        return FiringSpan(self._tracer, span, node)

    def runner(
        self,
        code: Code,
        waiter: Waiter,
        threads: Threads | None,
        counts: Tally,
        shared: Sequence[int],
    ) -> Runner:
        return _RunnerWithSpans(self, code, waiter, threads, counts, shared)


class FiringSpan:
    def __init__(self, tracer: trace.Tracer, span: trace.Span, node: str) -> None:
        self._tracer, self.span, self._node = tracer, span, node
        self._attempts, self._waits = 0, dict[str, float]()

    def note_wait(self, kind: str, seconds: float) -> None:
        self._waits[kind] = self._waits.get(kind, 0.0) + seconds
        self.note(kind, {"dataflow.seconds": seconds})

    def note_attempt(self, seconds: float, error: BaseException | None, batch: int | None) -> None:
        self._attempts += 1
        attributes: dict[str, Any] = {
            "dataflow.attempt": self._attempts,
            "dataflow.seconds": seconds,
        }
        if isinstance(error, Exception):
            attributes["error.type"] = _class_name(error)
        if batch is not None:
            attributes["dataflow.batch.size"] = batch
        self.note("attempt", attributes)

    def note(self, name: str, attributes: Mapping[str, Any]) -> None:
        if self.span.is_recording():
            self.span.add_event(name, attributes)

    @contextlib.contextmanager
    def shared_call(self, members: Sequence[Any], size: int) -> Iterator[None]:
        """A call that belongs to no one stream is a trace of its own, with links both ways."""
        links = [trace.Link(member.span.get_span_context()) for member in members]
        attributes: dict[str, Any] = {"dataflow.node": self._node, "dataflow.batch.size": size}
        span = self._tracer.start_span(
            f"batch {self._node}", context.Context(), attributes=attributes, links=links
        )
        start, error = perf_counter(), None
        try:
            with _current(span):
                yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            for member in members:
                if member.span.is_recording():
                    member.span.add_link(span.get_span_context())
                    member.note_attempt(perf_counter() - start, error, size)
            _end(span, error)

    def end(self, error: BaseException | None, *, is_cancelled: bool = False) -> None:
        if self.span.is_recording():
            self.span.set_attribute("dataflow.attempts", self._attempts)
            for kind, seconds in self._waits.items():
                self.span.set_attribute(f"dataflow.{kind}.seconds", seconds)
            if is_cancelled:
                self.span.set_attribute("dataflow.cancelled", True)
            _end(self.span, error)


class _RunnerWithSpans(Runner):
    def __init__(self, spans: StreamSpans, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._spans, self._is_direct = spans, False

    async def fire(self, tokens: Sequence[Any], firing: Firing) -> Row | None:
        with self._span_of(firing):
            return await super().fire(tokens, firing)

    async def _flush(self, firing: Firing) -> Row | None:
        with self._span_of(firing) as span:
            span.span.set_attribute("dataflow.flush", True)
            return await super()._flush(firing)

    @contextlib.contextmanager
    def _span_of(self, firing: Firing) -> Iterator[FiringSpan]:
        span = firing.span = firing.span or self._spans.begin_firing(self._code.name)
        assert isinstance(span, FiringSpan)
        try:
            with _current(span.span):
                yield span
        except BaseException as raised:
            span.end(raised)
            raise
        finally:
            span.end(None)
            firing.span = None  # a job may go straight on to the next firing

    async def wait_for_place(self, firing: Firing) -> None:
        await super().wait_for_place(firing)
        if firing.span and firing.place and firing.place.waited is not None:
            firing.span.note_wait("limit", firing.place.waited)

    def retry_delay(self, error: Exception, attempt: int, firing: Firing) -> float | None:
        delay = super().retry_delay(error, attempt, firing)
        if firing.span and delay is not None:
            firing.span.note_wait("backoff", delay)
        return delay

    async def _recover(self, error: Exception, tokens: Sequence[Any], firing: Firing) -> Any:
        assert isinstance(firing.span, FiringSpan)
        remedy = "restart" if self._policy.restarts else "fallback"
        firing.span.note(remedy, {"error.type": _class_name(error)})
        return await super()._recover(error, tokens, firing)

    async def _attempt_in_time(self, call: Callable[[], Any], firing: Firing) -> Any:
        span, start, error = firing.span, firing.now(), None
        assert isinstance(span, FiringSpan)
        try:
            return await super()._attempt_in_time(call, firing)
        except BaseException as raised:
            error = raised
            raise
        finally:
            span.note_attempt(firing.now() - start, error, self._policy.batch and 1)

    def _call(  # type: ignore[override]
        self,
        call: Callable[[], Any],
        thread: PinnedThread | None = None,
        place: Place | None = None,
    ) -> Awaitable[Any]:
        if thread is not None:  # it has context variables of its own
            call = functools.partial(_call_under, trace.get_current_span(), call)
        return super()._call(call, thread, place)


def _current(span: trace.Span) -> contextlib.AbstractContextManager[object]:
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


def _call_under(span: trace.Span, call: Callable[[], Any]) -> Any:
    with _current(span):
        return call()


def _end(span: trace.Span, error: BaseException | None) -> None:
    if isinstance(error, Exception):
        span.set_attribute("error.type", _class_name(error))
        span.set_status(trace.StatusCode.ERROR)
    elif error is not None:
        span.set_attribute("dataflow.cancelled", True)
    span.end()


def _class_name(error: BaseException) -> str:
    kind = type(error)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
