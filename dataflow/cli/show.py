"""`dataflow show`: a model's ports and what the compiler makes of it, or a drawing."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

import dataflow as df
from dataflow.cli import options
from dataflow.cli.destination import check_targets
from dataflow.cli.models import Model, OnnxModel, open_model, state_flags
from dataflow.compiler.report import section, table
from dataflow.errors import GraphError, InputError
from dataflow.files.write import replacing
from dataflow.graph.drawing import FORMATS
from dataflow.graph.types import TokenType

_SUFFIXES = {".svg": "svg", ".mmd": "mermaid", ".mermaid": "mermaid", ".dot": "dot", ".gv": "dot"}


@click.command("show")
@click.argument("model_name", metavar="MODEL")
@options.model
@options.frame
@options.ignored_hop
@options.ignored_seed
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
        drawing = model.graph(None if frame else model.open_shapes(), frame=frame).draw(
            format_, depth=depth
        )
        if output is None:
            click.echo(drawing, nl=False)
            return
        check_targets([("-o", output)], model.files)
        with replacing(output) as file:
            file.write(drawing.encode())
    click.echo("\n\n".join(_describe(model, frame, backend)))


def _format_of(output: Path | None) -> str | None:
    if output is not None and output.suffix.lower() not in _SUFFIXES:
        raise InputError(
            f"-o {str(output)!r}: expected a name that ends in {', '.join(_SUFFIXES)}; "
            "rename it, or add --format"
        )
    return None if output is None else _SUFFIXES[output.suffix.lower()]


def _describe(model: Model, frame: int | None, backend: str) -> Iterator[str]:
    yield section("Inputs", _port_table(model.inputs, model.input_rates))
    yield section("Outputs", _port_table(model.outputs, model.output_rates))
    if isinstance(model, OnnxModel):
        yield section("State", _state_table(model))
    else:
        parameters = {name: value.type for name, value in model.graph().parameters.items()}
        yield section("Parameters", _port_table(parameters, {}))
    yield _report(model, frame, backend)


def _report(model: Model, frame: int | None, backend: str) -> str:
    """The ports are what a user needs in order to mend the options, so a failure is no error."""
    graph = None
    try:
        graph = model.graph(None if frame else model.open_shapes(), frame=frame)
        return str(df.compile(graph, backend).report())
    except GraphError as error:
        is_guess = graph is None and frame is None
        if isinstance(model, OnnxModel) and is_guess and (hint := _hint(model)):
            return section("No report yet", hint)
        return section("No report, since it does not compile as it stands", str(error).splitlines())


def _hint(model: OnnxModel) -> list[str]:
    """For a model that fails with its open dimensions at 1, the failure itself says little."""
    state = model.likely_state().values()
    data = [name for name, port in model.inputs.items() if not port.is_fixed and name not in state]
    if not data:
        return []
    bound = {name: port for name, port in model.inputs.items() if name in state or port.size == 1}
    return [
        f"input {data[0]!r} has open dimensions: add --frame N for N samples, "
        f"or --shape {shlex.quote(data[0])}=N,N...",
        *([f"for the other inputs, try {model.flags_for(bound)}"] if bound else []),
    ]


def _port_table(ports: Mapping[str, TokenType], rates: Mapping[str, int]) -> list[str]:
    rows = [
        (name, type_.brief + (f" at {rates[name]} Hz" if name in rates else ""))
        for name, type_ in ports.items()
    ]
    return table(("port", "token"), rows)


def _state_table(model: OnnxModel) -> list[str]:
    rows = [(output, name, "wired") for output, name in model.state.items()]
    rows += (
        (output, name, f"likely: add {state_flags({output: name})}")
        for output, name in model.likely_state().items()
    )
    return table(("output", "input", "pair"), rows)
