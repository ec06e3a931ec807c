"""`dataflow replay`: describe a recording, export one of its inputs, or replay it."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

import dataflow as df
from dataflow.cli import options
from dataflow.cli.export import export_input
from dataflow.cli.models import Model, open_model
from dataflow.files.results import is_numeric
from dataflow.graph.names import printable
from dataflow.graph.types import Shape, TokenType
from dataflow.recording.reader import Recording
from dataflow.signal.fitting import Sizes

_GAP = click.FloatRange(min=0)


@click.command("replay")
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("model_name", metavar="[MODEL]", required=False)
@options.model
@options.frame
@options.ignored_hop
@options.ignored_seed
@click.option(
    "--backend",
    type=click.Choice(["native", "numpy"]),
    help="Replay on this back end.  [default: the recorded one]",
)
@click.option("--rtol", type=_GAP, metavar="X", help="Compare floats within this relative gap.")
@click.option("--atol", type=_GAP, metavar="X", help="Compare floats within this absolute gap.")
@click.option("--live", multiple=True, metavar="NODE", help="Call this impure node.")
@click.option("--trace", metavar="FILE", help="Write a trace of the replay, for Perfetto.")
@click.option("--input", "port", metavar="NAME", help="The input to export, if there are several.")
@click.option("--rate", type=options.COUNT, metavar="HZ", help="The exported audio's rate.")
@click.option("-o", "--output", metavar="FILE", help="Export an input, in a format of `run`.")
def command(
    file: Path,
    model_name: str | None,
    model_options: options.ModelOptions,
    frame: int | None,
    backend: str | None,
    rtol: float | None,
    atol: float | None,
    live: Sequence[str],
    trace: str | None,
    port: str | None,
    rate: int | None,
    output: str | None,
) -> None:
    """Replay a recording against MODEL, and exit with 1 if they differ.

    MODEL and its options are as for `dataflow run`. With no MODEL, describe the recording.
    """
    if model_name is None and (live or (rtol, atol, trace) != (None, None, None)):
        raise click.UsageError("--rtol, --atol, --live and --trace are for a replay; add MODEL")
    if output is None and port is not None:
        raise click.UsageError("--input is for an export; add -o FILE")
    if output is not None:
        export_input(file, port, Path(output), rate)
    if model_name is None:
        if output is None:
            _print(_description(file))
        return
    with Recording(file) as recording:
        model = open_model(model_name, model_options)
        shapes = {} if frame or model.takes_chunks else _recorded_shapes(recording, model)
        program = df.compile(model.graph(shapes, frame=frame), backend or recording.header.backend)
    report = df.replay(
        file, program, live=live, rtol=rtol, atol=atol, keep_outputs=False, trace=trace
    )
    _print(str(report).splitlines())
    if not report.matches:
        raise click.exceptions.Exit(1)


def _recorded_shapes(recording: Recording, model: Model) -> Mapping[str, Shape]:
    """Those that vary, if it was made with them, as a server's recording is."""
    varying = model.open_shapes()
    types = {name: str(TokenType(each, model.inputs[name].dtype)) for name, each in varying.items()}
    return varying if types == recording.header.inputs else _first_shapes(recording, model.inputs)


def _first_shapes(recording: Recording, ports: Mapping[str, TokenType]) -> dict[str, Sizes]:
    """The shape of each input's first token, which settles what the model leaves open."""
    firsts: dict[str, Any] = {}
    for event in (event for events in recording for event in events):
        if event.kind == "input" and event.tokens:
            firsts.setdefault(event.fields[0], event.tokens[0])
        if len(firsts) == len(recording.header.inputs):
            break
    shapes = {name: token.shape for name, token in firsts.items() if is_numeric(token)}
    return {n: shape for n, shape in shapes.items() if n in ports and ports[n].admits_shape(shape)}


def _print(lines: Iterable[str]) -> None:
    """A file's text must not drive the terminal."""
    for line in lines:
        click.echo(printable(line))


def _description(file: Path) -> Iterator[str]:
    counts: collections.Counter[tuple[str, Any]] = collections.Counter()
    ending = "it was cut short"
    with Recording(file) as recording, recording.checking():
        for event in (event for events in recording for event in events):
            if event.kind in ("input", "output"):
                counts[event.kind, event.fields[0]] += len(event.tokens)
            elif event.kind == "close":
                ended, error, _ = event.fields
                ending = "it ran to its end" if ended else "it was closed before its end"
                ending = f"it failed: {error[1]}" if error else ending
            else:
                counts[event.kind, None] += 1
        header, seconds = recording.header, (recording.end_ns - recording.start_ns) / 1e9
        started = datetime.fromtimestamp(recording.start_ns // 10**9, UTC)
        yield f"graph {header.graph!r} on {header.backend}, fingerprint {header.fingerprint}"
        yield f"written at {started:%Y-%m-%d %H:%M:%S} UTC, over {seconds:.1f} s"
        yield "with " + ", ".join(f"{name} {version}" for name, version in header.versions.items())
        if header.snapshot is not None:
            yield "it starts from a snapshot"
        for kind, ports in (("input", header.inputs), ("output", header.outputs)):
            for name, type_ in ports.items():
                yield f"{kind} {name!r}: {counts[kind, name]} tokens of {type_}"
        if recorded := [track.nodes[0] for track in header.tracks if track.recorded]:
            yield f"recorded results of {', '.join(map(repr, recorded))}"
        events = {"choice": "timing choices", "set": "parameter changes", "reset": "resets"}
        events["interrupt"] = "interrupts"
        yield ", ".join(f"{counts[kind, None]} {words}" for kind, words in events.items())
        yield ending
