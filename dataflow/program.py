"""`compile`, the program that it returns, and the ways to run one."""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, Unpack

import attrs
import trio

from dataflow.actors.loop import Loop, TrioLoop
from dataflow.actors.observer import Observer
from dataflow.actors.wiring import Bounds
from dataflow.actors.workers import Workers
from dataflow.compiler.pipeline import make_plan
from dataflow.compiler.plan import Plan
from dataflow.compiler.report import Report, describe
from dataflow.errors import GraphError, UsageError, choices
from dataflow.graph.graph import Graph
from dataflow.graph.ports import SEED_PARAMETER
from dataflow.graph.types import TokenType, declare_count
from dataflow.kernels.backend import Backend, backend_named
from dataflow.recording.recorder import Recorder
from dataflow.recording.trace import TraceWriter
from dataflow.streams import checkpoint_file, feeding, static
from dataflow.streams.core import StreamCore
from dataflow.streams.endpoint import Options, Outputs
from dataflow.streams.node_scopes import check_interrupts
from dataflow.streams.options import StreamOptions
from dataflow.streams.static import StaticStream
from dataflow.streams.supervisor import StreamLimits, Supervisor, supervise
from dataflow.streams.usage_errors import check_count, check_seed


def compile(
    graph: Graph,
    backend: str = "native",
    *,
    capacity: int = 64,
    max_capacity: int = 65_536,
    capacity_bytes: int = 16 << 20,
    max_capacity_bytes: int = 1 << 30,
) -> Program:
    """Check a graph and freeze it into a program, for the `"native"` or the `"numpy"` back end.

    A channel holds `capacity` tokens, or fewer if they come to `capacity_bytes`. One that would
    cause a deadlock grows, up to `max_capacity` and `max_capacity_bytes`.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes a df.Graph, got {type(graph).__name__}")
    chosen = backend_named(backend, "compile")
    bounds = Bounds(capacity, max_capacity, capacity_bytes, max_capacity_bytes)
    for name, count in attrs.asdict(bounds).items():
        declare_count(f"compile: {name}=", count)
    return _compile(graph, chosen, bounds)


def _compile(graph: Graph, backend: Backend, bounds: Bounds) -> Program:
    plan = make_plan(graph, backend, bounds)
    check_interrupts(plan)
    return Program(plan)


def _from_pickle(graph: bytes, backend: Backend, bounds: Bounds) -> Program:
    return _compile(pickle.loads(graph), backend, bounds)


def plan_of(program: Program) -> Plan:
    """The way in for the rest of the package, which keeps the plan off the public class."""
    return program._plan


class Program:
    """A compiled graph. It holds no stream's state, so any number of streams can share it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        """The other process compiles the graph for its own processor, or finds it in the cache."""
        plan = self._plan
        settings = plan.backend, plan.wiring.bounds
        return _from_pickle, (pickle.dumps(plan.graph), *settings)

    def __copy__(self) -> Self:
        return self  # nothing in it changes

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def backend(self) -> str:
        """The back end that it was compiled for."""
        return self._plan.backend.name

    @property
    def inputs(self) -> dict[str, TokenType]:
        """The `shape` and `dtype` of each input's tokens."""
        return dict(self._plan.inputs)

    @property
    def outputs(self) -> dict[str, TokenType]:
        """The `shape` and `dtype` of each output's tokens."""
        return {name: value.type for name, value in self._plan.graph.outputs.items()}

    @property
    def parameters(self) -> dict[str, TokenType]:
        """The `shape` and `dtype` of each parameter."""
        declared = self._plan.graph.parameters.items()
        return {name: value.type for name, value in declared if name != SEED_PARAMETER}

    async def run(
        self, feeds: Mapping[str, Any] | None = None, **options: Unpack[StreamOptions]
    ) -> Outputs:
        """Run one whole stream, from an iterable or async iterable of tokens for each input."""
        async with open_supervisor(self) as supervisor, supervisor.open_stream(**options) as stream:
            return await feeding.run_whole(stream, feeds)

    def run_static(
        self, feeds: Mapping[str, Any] | None = None, **options: Unpack[StreamOptions]
    ) -> Outputs:
        """Run one whole stream under the static scheduler, from an iterable for each input."""
        with self.open_static_stream(**options) as stream:
            return static.run_whole(stream, feeds)

    def open_static_stream(self, **options: Unpack[StreamOptions]) -> StaticStream:
        """A stream whose `step` and `finish` are synchronous."""
        with checkpoint_file.opened(self._plan, options) as (file, resuming):
            return StaticStream(self._plan, interpret_options(resuming, {}), checkpoint=file)

    def report(self) -> Report:
        """The static schedule, the regions and the memory plan. Print it to read it."""
        return describe(self._plan)

    def __repr__(self) -> str:
        return f"<Program of {self._plan.graph!r}, {self.backend}>"


def open_supervisor(
    program: Program, *, max_streams: int | None = None, grace: float = 5.0, threads: int = 1
) -> AbstractAsyncContextManager[Supervisor]:
    """Start a supervisor under trio. A service needs one for each program.

    It refuses streams beyond `max_streams`. Leaving its block gives the open ones `grace` seconds
    to end, and then closes them. With more `threads`, they share the work of each native call.
    """
    if not trio.lowlevel.in_trio_task():
        raise UsageError(
            "this is the trio API, and no trio task is running; under asyncio, use "
            "dataflow.aio.open_supervisor(program) or await dataflow.aio.run(program, feeds)"
        )
    return supervise_on(TrioLoop(), program, StreamLimits(max_streams, grace), workers_for(threads))


def workers_for(threads: int) -> Workers:
    check_count("threads", threads)
    return Workers(threads)


def supervise_on(
    loop: Loop, program: Program, limits: StreamLimits, workers: Workers
) -> AbstractAsyncContextManager[Supervisor]:
    if not isinstance(program, Program):
        raise UsageError(
            f"open_supervisor takes a program, got {type(program).__name__}; pass df.compile(graph)"
        )
    return supervise(plan_of(program), loop, limits, workers, interpret_options)


def interpret_options(options: StreamOptions, defaults: Mapping[str, Any]) -> Options:
    if not options:
        return Options(defaults=defaults, traced=True)
    for name in options.keys() - StreamOptions.__optional_keys__:
        known = sorted(StreamOptions.__optional_keys__)
        raise UsageError(f"a stream has no option {name!r}; {choices(name, known)}")
    given = options.get("parameters"), options.get("context"), options.get("restore")
    watchers = watchers_for(options.get("record"), options.get("trace"))
    tapes = options.get("tapes") or ()
    if not isinstance(tapes, Sequence) or not all(
        hasattr(tape, "__watch_stream__") for tape in tapes
    ):
        raise UsageError(f"tapes= takes a list of df.Tape, got {tapes!r}")
    watchers += (tape.__watch_stream__ for tape in tapes)
    seed, checkpointed = check_seed(options.get("seed")), options.get("checkpoint") is not None
    return Options(
        *given, watchers, bool(tapes), defaults, traced=True, seed=seed, checkpointed=checkpointed
    )


def watchers_for(record: Any, trace: Any) -> list[Callable[[StreamCore], Observer]]:
    watchers: list[Callable[[StreamCore], Observer]] = []
    for name, given, observer in (("record", record, Recorder), ("trace", trace, TraceWriter)):
        if isinstance(given, str | os.PathLike):
            watchers.append(functools.partial(observer, given))
        elif name == "record" and hasattr(given, "__watch_stream__"):
            watchers.append(given.__watch_stream__)
        elif given is not None:
            raise UsageError(f"{name}= takes the path of a new file, got {type(given).__name__}")
    return watchers
