"""`dataflow show`: a model's ports and what the compiler makes of it, or a drawing."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

import dataflow as df
from dataflow.cli import options
from dataflow.cli.models import Model, OnnxModel, open_model
from dataflow.compiler.report import section, table
from dataflow.errors import GraphError, InputError
from dataflow.graph.drawing import FORMATS
from dataflow.graph.types import TokenType
from dataflow.onnx.pairing import find_state, likely_state

_SUFFIXES = {".svg": "svg", ".mmd": "mermaid", ".mermaid": "mermaid", ".dot": "dot", ".gv": "dot"}


@click.command("show")
@click.argument("model_name", metavar="MODEL")
@options.frame
@options.backend
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write a drawing: .svg, .mmd or .dot.",
)
@click.option(
    "--format",
    "format_",
    type=click.Choice(list(FORMATS)),
    help="The drawing's format. Without -o, print the drawing alone.",
)
@click.option(
    "--depth",
    type=click.IntRange(min=0),
    metavar="N",
    help="Draw meta-operators and bodies below N levels as single nodes.",
)
@options.model
def command(
    model_name: str,
    model_options: options.ModelOptions,
    frame: int | None,
    backend: str,
    output: Path | None,
    format_: str | None,
    depth: int | None,
) -> None:
    """Print a model's ports, likely state, schedule, regions and memory plan, or draw it.

    MODEL is an .onnx file, a saved graph, or file.py:name for a graph in a Python file.
    """
    format_ = format_ or _format_of(output)
    if depth is not None and format_ is None:
        raise InputError("--depth is for drawings; add -o FILE or --format")
    model = open_model(model_name, model_options)
    if format_ is not None:
        drawing = _build(model, frame).draw(format_, depth=depth)
        if output is None:
            click.echo(drawing, nl=False)
            return
        _write(output, drawing, model)
    click.echo("\n\n".join(_describe(model, frame, backend)))


def _format_of(output: Path | None) -> str | None:
    if output is not None and output.suffix.lower() not in _SUFFIXES:
        raise InputError(
            f"-o {str(output)!r}: expected a name that ends in {', '.join(_SUFFIXES)}; "
            "rename it, or add --format"
        )
    return None if output is None else _SUFFIXES[output.suffix.lower()]


def _write(path: Path, drawing: str, model: Model) -> None:
    if path.exists() and any(map(path.samefile, model.files)):
        raise InputError(f"-o {str(path)!r} would overwrite the model; choose another name")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(drawing, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"cannot write the drawing to {str(path)!r}: {error.strerror}; choose another place"
        ) from None


def _build(model: Model, frame: int | None) -> df.Graph:
    try:
        return model.graph(frame=frame)
    except GraphError as error:
        raise GraphError(
            f"{error}. Open dimensions are taken as 1: settle them with --frame or --shape, "
            "and fix inputs that choose a branch with --set"
        ) from error


def _describe(model: Model, frame: int | None, backend: str) -> Iterator[str]:
    yield section("Inputs", _port_table(model.inputs, model.input_rates))
    yield section("Outputs", _port_table(model.outputs, model.output_rates))
    if isinstance(model, OnnxModel):
        yield section("State", _state_table(model))
    else:
        parameters = {name: value.type for name, value in model.graph().parameters.items()}
        yield section("Parameters", _port_table(parameters, {}))
    # The ports are what a user needs in order to mend the options, so they print in any case.
    try:
        yield str(df.compile(_build(model, frame), backend).report())
    except GraphError as error:
        yield section("No report, since it does not compile as it stands", str(error).splitlines())


def _port_table(ports: Mapping[str, TokenType], rates: Mapping[str, int]) -> list[str]:
    rows = [
        (name, type_.brief + (f" at {rates[name]} Hz" if name in rates else ""))
        for name, type_ in ports.items()
    ]
    return table(("port", "token"), rows)


def _state_table(model: OnnxModel) -> list[str]:
    try:
        likely = find_state(model.outputs, model.inputs, with_defaults={})
    except GraphError:  # there is a choice, so guess
        likely = likely_state(model.outputs, dict(list(model.inputs.items())[1:]))
    rows = [(output, name, "wired") for output, name in model.state.items()]
    rows += (
        (output, name, f"likely: add --state {shlex.quote(f'{output}:{name}')}")
        for output, name in likely.items()
    )
    return table(("output", "input", "pair"), rows)
