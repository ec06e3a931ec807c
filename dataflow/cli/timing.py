"""Time a model: alone, as many streams at once, and node by node."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import trio

import dataflow as df
from dataflow.cli.noise import Steps
from dataflow.kernels.cpu.profile import profiling
from dataflow.kernels.cpu.target import host

_STATE_COPIES, _AROUND = "(loading and storing state)", "(checking, copying and scheduling tokens)"


@attrs.frozen
class Figures:
    """Its fields are the keys of `dataflow bench --json`."""

    processor: str
    inputs: Mapping[str, str]
    compile_seconds: float
    step_seconds: float
    step_seconds_p99: float
    streams: int
    batched_step_seconds: float
    steps_per_second: float
    streams_per_core: int
    nodes: Mapping[str, float]
    """Seconds for each step of one stream, most first."""


@attrs.frozen
class _Measurement:
    mean: float
    steps: Sequence[float]
    actors: Mapping[str, float]
    """Each actor's seconds for a step."""


@attrs.frozen
class Benchmark:
    graph: df.Graph
    backend: str
    parameters: Mapping[str, Any]
    steps: Steps
    seconds: float
    """The length of each timing."""
    seed: int | None = None
    restarts: bool = False
    """Whether the steps are one sequence, before which a stream's caches must be empty."""

    def measure(self, streams: int, steps_per_second: float) -> Figures:
        start = time.perf_counter()
        program = df.compile(self.graph, self.backend)
        compiling = time.perf_counter() - start
        alone, together = (trio.run(self._time, program, count) for count in (1, streams))
        return Figures(
            processor=f"{host().cpu}, {8 * host().vector_bytes}-bit vectors",
            inputs={name: _describe(token) for name, token in self.steps[0].items()},
            compile_seconds=compiling,
            step_seconds=alone.mean,
            step_seconds_p99=float(np.percentile(alone.steps, 99)),
            streams=streams,
            batched_step_seconds=together.mean,
            steps_per_second=steps_per_second,
            streams_per_core=int(1 / (min(alone.mean, together.mean) * steps_per_second)),
            nodes=self._node_costs(alone),
        )

    async def _time(
        self, program: df.Program, streams: int, trace: Path | None = None
    ) -> _Measurement:
        """Step so many streams, a task each, as fast as they go. No first step is timed."""
        times: list[float] = []

        async def serve(stream: df.Stream, deadline: float) -> None:
            for number, tokens in itertools.cycle(enumerate(self.steps)):
                if self.restarts and not number:
                    stream.reset()
                before = time.perf_counter()
                await stream.step(tokens)
                times.append((now := time.perf_counter()) - before)
                if now > deadline:
                    return

        async with df.open_supervisor(program) as supervisor, contextlib.AsyncExitStack() as stack:
            opened = [
                await stack.enter_async_context(
                    supervisor.open_stream(parameters=self.parameters, seed=self.seed, trace=trace)
                )
                for _ in range(streams)
            ]
            for stream in opened:
                await stream.step(self.steps[0 if self.restarts else -1])
            first, start = supervisor.statistics().nodes, time.perf_counter()
            async with trio.open_nursery() as nursery:
                for stream in opened:
                    nursery.start_soon(serve, stream, start + self.seconds)
            mean, last = (time.perf_counter() - start) / len(times), supervisor.statistics().nodes
        actors = {name: (last[name].seconds - first[name].seconds) / len(times) for name in last}
        return _Measurement(mean, times, actors)

    def _node_costs(self, alone: _Measurement) -> dict[str, float]:
        """An actor's own time, and within a region the times from a build that reads the clock."""
        with profiling() as profile:
            program = df.compile(self.graph, self.backend)
        with tempfile.TemporaryDirectory() as folder:  # a traced stream has an actor for each node
            traced = trio.run(self._time, program, 1, Path(folder, "trace.json"))
        count = 1 + len(traced.steps)
        costs: dict[str, float] = defaultdict(float)
        for lap, total in profile.take():
            costs[lap.path or _STATE_COPIES] += total / count
        regions = {region.name for region in program.report().regions}
        for name in traced.actors.keys() - regions:  # a branch or a loop may run regions of its own
            inside = sum(each for path, each in costs.items() if path.startswith(f"{name}/"))
            costs[name] = max(0, traced.actors[name] - inside)
        costs[_AROUND] = max(0, alone.mean - sum(costs.values()))
        return dict(sorted(costs.items(), key=lambda entry: -entry[1]))


def _describe(token: Any) -> str:
    return f"{len(token)} bytes" if isinstance(token, bytes) else f"{token.dtype} {token.shape}"
