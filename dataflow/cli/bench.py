"""`dataflow bench`: a model's time per step, its streams per core, and its costliest nodes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import Any

import attrs
import click

from dataflow.cli import options
from dataflow.cli.models import Model, OnnxModel, open_model, state_flags
from dataflow.cli.noise import noise_for, samples_in
from dataflow.cli.timing import Benchmark, Figures
from dataflow.errors import InputError
from dataflow.files.notes import warn
from dataflow.graph.names import printable

_USUAL_RATE, _USUAL_PACE = 16_000, 100.0


@click.command("bench")
@click.argument("model_name", metavar="MODEL")
@options.model
@options.backend
@options.seed
@click.option("--frame", type=options.COUNT, metavar="N", help="Send N samples in a step.")
@click.option(
    "--hop", type=options.COUNT, metavar="N", help="Of those, N are new.  [default: all of them]"
)
@click.option(
    "--rate",
    type=options.COUNT,
    metavar="HZ",
    help="Of the samples.  [default: what the graph declares, or 16000]",
)
@click.option(
    "--steps-per-second",
    type=options.AMOUNT,
    metavar="N",
    help="Of a real-time stream.  [default: from the samples, or 100]",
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
    type=options.AMOUNT,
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
    seed: int | None,
    frame: int | None,
    hop: int | None,
    rate: int | None,
    steps_per_second: float | None,
    streams: int,
    seconds: float,
    top: int,
    as_json: bool,
) -> None:
    """Time a model on this machine, on one core, with noise as its input.

    MODEL is as for `dataflow run`. Its Python nodes are really called.
    """
    options.check_hop(frame, hop)
    model = open_model(model_name, model_options)
    growing = model.growing_shapes()
    graph = model.graph(growing, frame=frame)
    _warn_of_loose_state(model)
    steps = noise_for(model, graph, frame, growing)
    pace = steps_per_second or _pace(model, steps[0], hop or frame, rate)
    benchmark = Benchmark(graph, backend, model.parameters, steps, seconds, seed, bool(growing))
    figures = benchmark.measure(streams, pace)
    click.echo(json.dumps(attrs.asdict(figures), indent=2) if as_json else _text(figures, top))


def _warn_of_loose_state(model: Model) -> None:
    if isinstance(model, OnnxModel) and (flags := state_flags(model.likely_state())):
        warn(f"what looks like state is timed as an input and an output; try `{flags}`")


def _pace(model: Model, tokens: Mapping[str, Any], hop: int | None, rate: int | None) -> float:
    """The steps that a real-time stream takes in a second."""
    for name, declared in model.input_rates.items():
        if not isinstance(tokens[name], bytes):
            return (rate or declared) / (hop or max(1, samples_in(tokens[name])))
    if hop:
        return (rate or model.sample_rate or _USUAL_RATE) / hop
    if rate:
        raise InputError("--rate needs the samples in a step; add --frame or --hop")
    return _USUAL_PACE


def _text(figures: Figures, top: int) -> str:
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
