"""`compile`, the program that it returns, and the supervisor that runs a program's streams."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from dataflow.actors.loop import TrioLoop
from dataflow.actors.supervisor import Dispatcher
from dataflow.compiler.plan import Plan, make_plan
from dataflow.errors import UsageError
from dataflow.graph.graph import Graph
from dataflow.graph.types import TokenType
from dataflow.streams.core import Outputs
from dataflow.streams.live import Stream
from dataflow.streams.static import StaticStream


def compile(
    graph: Graph, backend: str = "native", *, capacity: int = 64, max_capacity: int = 65_536
) -> Program:
    """Check a graph and freeze it into a program, for the `"native"` or the `"numpy"` back end.

    A channel holds `capacity` tokens. One that would cause a deadlock grows, up to `max_capacity`.
    """
    return Program(make_plan(graph, backend, capacity, max_capacity))


class Program:
    """A compiled graph. It holds no stream's state, so any number of streams can share it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def backend(self) -> str:
        return self._plan.backend

    @property
    def inputs(self) -> dict[str, TokenType]:
        """The `shape` and `dtype` of each input's tokens."""
        return dict(self._plan.inputs)

    @property
    def outputs(self) -> dict[str, TokenType]:
        return {name: value.type for name, value in self._plan.graph.outputs.items()}

    @property
    def parameters(self) -> dict[str, TokenType]:
        return {name: value.type for name, value in self._plan.graph.parameters.items()}

    async def run(
        self, feeds: Mapping[str, Any] | None = None, *, parameters: Mapping[str, Any] | None = None
    ) -> Outputs:
        """Run one whole stream, from an iterable or async iterable of tokens for each input."""
        async with (
            open_supervisor(self) as supervisor,
            supervisor.open_stream(parameters=parameters) as stream,
        ):
            return await stream._run(feeds)

    def run_static(
        self, feeds: Mapping[str, Any] | None = None, *, parameters: Mapping[str, Any] | None = None
    ) -> Outputs:
        """Run one whole stream under the static scheduler, from an iterable for each input."""
        with self.open_static_stream(parameters=parameters) as stream:
            return stream._run(feeds)

    def open_static_stream(self, *, parameters: Mapping[str, Any] | None = None) -> StaticStream:
        """A stream whose `step` and `finish` are synchronous."""
        return StaticStream(self._plan, parameters)

    def __repr__(self) -> str:
        return f"<Program of {self._plan.graph!r}, {self.backend}>"


class Supervisor:
    """Runs any number of one program's streams. It comes from `open_supervisor`."""

    def __init__(self, plan: Plan, dispatcher: Dispatcher) -> None:
        self._plan = plan
        self._dispatcher = dispatcher
        self._streams: dict[Stream, None] = {}
        self._closed = False

    @contextlib.asynccontextmanager
    async def open_stream(
        self, *, parameters: Mapping[str, Any] | None = None
    ) -> AsyncIterator[Stream]:
        """A stream with state of its own. Leaving the block drops whatever it has not finished."""
        if self._closed:
            raise UsageError(
                "cannot open a stream: the supervisor is closed; "
                "open streams inside its `async with` block"
            )
        stream = Stream(self._plan, self._dispatcher, parameters)
        self._streams[stream] = None
        cleanly = False
        try:
            yield stream
            cleanly = True
        finally:
            del self._streams[stream]
            stream._close(cleanly=cleanly)

    def _close(self) -> None:
        self._closed = True
        for stream in self._streams:
            stream._close(cleanly=False)


@contextlib.asynccontextmanager
async def open_supervisor(program: Program) -> AsyncIterator[Supervisor]:
    """Start a supervisor under trio. A service needs one for each program."""
    if not isinstance(program, Program):
        raise UsageError(
            f"open_supervisor takes a program, got {type(program).__name__}; pass df.compile(graph)"
        )
    dispatcher = Dispatcher(TrioLoop())
    supervisor = Supervisor(program._plan, dispatcher)
    async with dispatcher.loop.open_tasks() as spawn:
        spawn(dispatcher.serve)
        try:
            yield supervisor
        finally:
            supervisor._close()
