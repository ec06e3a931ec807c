"""`dataflow run`: check the model, the files and the destination, then run a stream per file."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import click
import trio

import dataflow as df
from dataflow.cli import options
from dataflow.cli.bindings import bind_files
from dataflow.cli.destination import plan_targets, print_outputs
from dataflow.cli.feeds import Feed, Framing, plan_feeds
from dataflow.cli.models import Model, open_model
from dataflow.cli.progress import Bar
from dataflow.errors import InputError, StreamFailure
from dataflow.files.read import open_source
from dataflow.files.source import Source
from dataflow.files.write import Output, write_outputs
from dataflow.graph.types import Shape


@attrs.frozen
class _Job:
    """One stream, ready to run. It is named after its first file."""

    name: Path
    sources: Mapping[str, Source]
    feeds: Mapping[str, Feed]
    program: df.Program


@click.command("run")
@click.argument("model_name", metavar="MODEL")
@click.argument("files", nargs=-1, metavar="[NAME=]FILE...")
@click.option(
    "--frame", type=click.IntRange(min=1), metavar="N", help="Cut samples into frames of N."
)
@click.option(
    "--hop",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start a frame every N samples.  [default: the frame size]",
)
@options.state
@options.settings
@options.shapes
@options.backend
@click.option(
    "--scheduler",
    type=click.Choice(["actors", "static"]),
    default="actors",
    show_default=True,
    help="Fire nodes as their data arrives, or in a fixed order.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE|DIR",
    help="Write .npy, .npz or .csv, or DIR/STEM.npz for each file.  [default: print]",
)
def command(
    model_name: str,
    files: Sequence[str],
    frame: int | None,
    hop: int | None,
    state: Mapping[str, str],
    settings: Mapping[str, str],
    shapes: Mapping[str, Shape],
    backend: str,
    scheduler: str,
    output: str | None,
) -> None:
    """Run a model on audio or array files.

    MODEL is an .onnx file, or file.py:name for a graph or a function that returns one.

    A FILE is mono audio, or a .npy array with a token in each row. NAME=FILE feeds the input of
    that name. Several bare files are separate streams.

    \b
    dataflow run silero_vad.onnx speech.wav --frame 576 --hop 512 \\
        --state stateN:state --set sr=16000 -o speech.npy
    """
    framing = _framing(frame, hop)
    model = open_model(model_name, options.ModelOptions(state, settings, shapes))
    streams = bind_files(files, model)
    jobs = _prepare(model, streams, framing, backend)
    inputs = {model.path, *(path for stream in streams for path in stream.values())}
    names = [job.name for job in jobs]
    targets = None if output is None else plan_targets(output, names, model.outputs, inputs)
    bar = Bar(sum(source.length for job in jobs for source in job.sources.values()))
    for index, job in enumerate(jobs):
        with bar.showing(job.name.name):
            outputs = _execute(model, job, scheduler, bar)
        if targets is None:
            print_outputs(outputs, job.name if len(jobs) > 1 else None)
        else:
            write_outputs(targets[index], outputs)


def _framing(frame: int | None, hop: int | None) -> Framing | None:
    if hop is not None and frame is None:
        raise click.UsageError("--hop needs --frame")
    if hop is not None and frame is not None and hop > frame:
        raise click.UsageError(f"--hop must be at most --frame, {frame}, got {hop}")
    return None if frame is None else Framing(frame, hop or frame)


def _prepare(
    model: Model, streams: Sequence[Mapping[str, Path]], framing: Framing | None, backend: str
) -> list[_Job]:
    """Open every file before any stream runs, and compile once for each layout of rows."""
    opened = functools.cache(open_source)

    @functools.cache
    def compiled(*feeds: tuple[str, Feed]) -> df.Program:
        return df.compile(model.graph({port: feed.shape for port, feed in feeds}), backend=backend)

    jobs = []
    for stream in streams:
        sources = {port: opened(path) for port, path in stream.items()}
        feeds = plan_feeds(sources, model.inputs, framing, takes_chunks=model.takes_chunks)
        name = next(iter(stream.values()), model.path)
        jobs.append(_Job(name, sources, feeds, compiled(*feeds.items())))
    return jobs


def _execute(model: Model, job: _Job, scheduler: str, bar: Bar) -> list[Output]:
    inputs = {
        port: feed.tokens(bar.counted(feed.read(job.sources[port])))
        for port, feed in job.feeds.items()
    }
    try:
        if scheduler == "static":
            results = job.program.run_static(inputs, parameters=model.parameters)
        else:
            run = functools.partial(job.program.run, inputs, parameters=model.parameters)
            results = trio.run(run)
    except StreamFailure as error:
        raise InputError(f"while running {str(job.name)!r}: {error}") from error
    return [Output(name, type_, results[name]) for name, type_ in job.program.outputs.items()]
