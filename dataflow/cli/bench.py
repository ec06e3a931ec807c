"""`dataflow bench`: a model's time per step, its streams per core, and its costliest nodes."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import click
import numpy as np
import trio

import dataflow as df
from dataflow.cli import options
from dataflow.cli.models import Model, fit_shape, open_model
from dataflow.errors import DataflowWarning, InputError
from dataflow.graph.names import printable
from dataflow.graph.types import TokenType
from dataflow.kernels.native.profile import profiling
from dataflow.kernels.native.target import host
from dataflow.onnx.pairing import likely_state

Feeds: TypeAlias = Sequence[Mapping[str, Any]]
"""The tokens of some steps, which are sent round and round."""

_DISTINCT_STEPS = 16
_CHUNK = 512
_USUAL_RATE = 100.0
_STATE_COPIES, _AROUND = "(loading and storing state)", "(checking, copying and scheduling tokens)"


@attrs.frozen
class _Figures:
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


def _finite(_: click.Context, __: click.Option, number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise click.BadParameter(f"expected a number above 0, got {number:g}")
    return number


@click.command("bench")
@click.argument("model_name", metavar="MODEL")
@options.model
@options.backend
@click.option("--frame", type=click.IntRange(min=1), metavar="N", help="Send N samples in a step.")
@click.option(
    "--hop",
    type=click.IntRange(min=1),
    metavar="N",
    help="Of those, N are new.  [default: all of them]",
)
@click.option(
    "--sample-rate",
    type=click.IntRange(min=1),
    metavar="HZ",
    help="Of the samples.  [default: what the graph declares, or 16000]",
)
@click.option(
    "--rate",
    type=float,
    callback=_finite,
    metavar="N",
    help="The steps that a stream takes in a second.  [default: from the samples, or 100]",
)
@click.option(
    "--streams",
    type=click.IntRange(1, 100_000),
    default=64,
    show_default=True,
    metavar="N",
    help="Also time N streams at once.",
)
@click.option(
    "--seconds",
    type=float,
    callback=_finite,
    default=1.0,
    show_default=True,
    metavar="S",
    help="The length of each of the three timings.",
)
@click.option(
    "--top",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    metavar="N",
    help="List the N costliest nodes.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON, with every node.")
def command(
    model_name: str,
    model_options: options.ModelOptions,
    backend: str,
    frame: int | None,
    hop: int | None,
    sample_rate: int | None,
    rate: float | None,
    streams: int,
    seconds: float,
    top: int,
    as_json: bool,
) -> None:
    """Time a model on this machine, on one core, with noise as its input.

    MODEL is an .onnx file, or file.py:name for a graph or a function that returns one. Its Python
    nodes are really called.
    """
    model = open_model(model_name, model_options)
    graph = model.graph(frame=frame)
    _warn_of_loose_state(model)
    feeds = _noise(model, graph, frame)
    rate = rate or _rate(model, feeds[0], frame, hop, sample_rate)
    figures = _measure(model, graph, backend, feeds, rate, streams, seconds)
    click.echo(json.dumps(attrs.asdict(figures), indent=2) if as_json else _text(figures, top))


def _warn_of_loose_state(model: Model) -> None:
    if not model.takes_chunks and len(model.inputs) > 1:
        found = likely_state(model.outputs, dict(list(model.inputs.items())[1:]))
        if pairs := " ".join(f"--state {output}:{name}" for output, name in found.items()):
            message = f"what looks like state is timed as an input and an output; try `{pairs}`"
            warnings.warn(message, DataflowWarning, stacklevel=1)


def _noise(model: Model, graph: df.Graph, frame: int | None) -> Feeds:
    if not graph.inputs:
        raise InputError("the graph has no input, so it has no step to time; add graph.input(...)")
    declared = model.inputs if model.takes_chunks else {n: v.type for n, v in graph.inputs.items()}
    random = np.random.default_rng(0)
    feeds = [
        {name: _token(name, type_, frame, random) for name, type_ in declared.items()}
        for _ in range(_DISTINCT_STEPS)
    ]
    if frame and not any(
        _samples(token) == frame or np.size(token) == frame for token in feeds[0].values()
    ):
        takes = ", ".join(f"{name!r} takes {type_}" for name, type_ in model.inputs.items())
        raise InputError(f"--frame {frame} fits no input: {takes}; correct it, or leave it out")
    return feeds


def _token(name: str, type_: TokenType, frame: int | None, random: np.random.Generator) -> Any:
    if type_.dtype is bytes:
        return random.bytes(frame or _CHUNK)
    if not type_.is_array:
        raise InputError(
            f"input {name!r} takes any object, so none can be made up; "
            "declare its shape and dtype in graph.input"
        )
    dims = (None,) if type_.shape is None else type_.shape
    if dims[:1] == (None,):
        dims = (frame or _CHUNK, *dims[1:])
    fitted = fit_shape((frame,), type_) if frame and None in dims else None
    shape = fitted or tuple(1 if size is None else size for size in dims)
    if type_.dtype.kind != "f":
        return np.zeros(shape, type_.dtype)  # the only value that is likely to be a valid index
    return np.asarray(random.uniform(0, 0.2, shape), type_.dtype)


def _samples(token: Any) -> int:
    return len(token) if isinstance(token, bytes) or token.ndim else 1


def _rate(
    model: Model, feed: Mapping[str, Any], frame: int | None, hop: int | None, given: int | None
) -> float:
    if hop and frame and hop > frame:
        raise InputError(f"--hop {hop} is more than --frame {frame}; lower it")
    for name, declared in model.input_rates.items():
        if not isinstance(feed[name], bytes):
            return (given or declared) / (hop or max(1, _samples(feed[name])))
    if new := hop or frame:
        return (given or 16_000) / new
    if given:
        raise InputError("--sample-rate needs the samples in a step; add --frame or --hop")
    return _USUAL_RATE


def _measure(
    model: Model,
    graph: df.Graph,
    backend: str,
    feeds: Feeds,
    rate: float,
    streams: int,
    seconds: float,
) -> _Figures:
    start = time.perf_counter()
    program = df.compile(graph, backend)
    compiling = time.perf_counter() - start
    alone = trio.run(_step, program, model, feeds, 1, seconds)
    together = trio.run(_step, program, model, feeds, streams, seconds)
    least = min(alone.mean, together.mean)
    return _Figures(
        processor=f"{host().cpu}, {8 * host().vector_bytes}-bit vectors",
        inputs={name: _describe(token) for name, token in feeds[0].items()},
        compile_seconds=compiling,
        step_seconds=alone.mean,
        step_seconds_p99=float(np.percentile(alone.steps, 99)),
        streams=streams,
        batched_step_seconds=together.mean,
        steps_per_second=rate,
        streams_per_core=int(1 / (least * rate)),
        nodes=_node_costs(model, graph, backend, feeds, seconds, alone),
    )


def _describe(token: Any) -> str:
    return f"{len(token)} bytes" if isinstance(token, bytes) else f"{token.dtype} {token.shape}"


@attrs.frozen
class _Timing:
    mean: float
    steps: Sequence[float]
    actors: Mapping[str, float]
    """Each actor's seconds for a step."""


async def _step(
    program: df.Program, model: Model, feeds: Feeds, streams: int, seconds: float
) -> _Timing:
    """Step so many streams, a task each, as fast as they go. Each one's first step is not timed."""
    steps: list[float] = []

    async def serve(stream: Any, deadline: float) -> None:
        for feed in itertools.cycle(feeds):
            before = time.perf_counter()
            await stream.step(feed)
            steps.append((now := time.perf_counter()) - before)
            if now > deadline:
                return

    async with df.open_supervisor(program) as supervisor, contextlib.AsyncExitStack() as stack:
        opened = [
            await stack.enter_async_context(supervisor.open_stream(parameters=model.parameters))
            for _ in range(streams)
        ]
        for stream in opened:
            await stream.step(feeds[-1])
        first, start = supervisor.statistics().nodes, time.perf_counter()
        async with trio.open_nursery() as nursery:
            for stream in opened:
                nursery.start_soon(serve, stream, start + seconds)
        mean, last = (time.perf_counter() - start) / len(steps), supervisor.statistics().nodes
    actors = {name: (last[name].seconds - first[name].seconds) / len(steps) for name in last}
    return _Timing(mean, steps, actors)


def _node_costs(
    model: Model, graph: df.Graph, backend: str, feeds: Feeds, seconds: float, alone: _Timing
) -> dict[str, float]:
    """An actor's own time, and within a region the times from a build that reads the clock."""
    with profiling() as profile:
        program = df.compile(graph, backend)
    count = 1 + len(trio.run(_step, program, model, feeds, 1, seconds).steps)
    native = {node.path for unit in program._plan.units if unit.kernel for node in unit.nodes}
    costs: dict[str, float] = defaultdict(float)
    for lap, total in profile.take():
        costs[lap.path or _STATE_COPIES] += total / count
    for name in alone.actors.keys() - native:  # a branch or a loop may run regions of its own
        inside = sum(each for path, each in costs.items() if path.startswith(f"{name}/"))
        costs[name] = max(0, alone.actors[name] - inside)
    costs[_AROUND] = max(0, alone.mean - sum(costs.values()))
    return dict(sorted(costs.items(), key=lambda entry: -entry[1]))


def _text(figures: _Figures, top: int) -> str:
    slowest = f"99 in 100 within {_time(figures.step_seconds_p99)}"
    rows = [
        ("processor", figures.processor),
        *((f"input {name}", token) for name, token in figures.inputs.items()),
        ("compiling", _time(figures.compile_seconds)),
        ("one stream", f"{_time(figures.step_seconds)} a step; {slowest}"),
        (f"{figures.streams} at once", f"{_time(figures.batched_step_seconds)} a step"),
        (
            "streams per core",
            f"{figures.streams_per_core:,} at {figures.steps_per_second:g} steps a second",
        ),
    ]
    width, total = max(len(label) for label, _ in rows), sum(figures.nodes.values())
    lines = [f"{label:<{width}}  {value}" for label, value in rows]
    if top:
        lines += ["", "costliest nodes, for a step of one stream"]
    for path, seconds in itertools.islice(figures.nodes.items(), top):
        lines.append(f"{_time(seconds):>10}  {seconds / total:4.0%}  {path}")
    return "\n".join(map(printable, lines))


def _time(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.1f} {unit}"
