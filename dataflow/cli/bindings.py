"""Which file feeds which input, in which stream."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from dataflow.cli.models import Model
from dataflow.errors import InputError, choices
from dataflow.graph.types import TokenType


def bind_files(arguments: Sequence[str], model: Model) -> list[dict[str, Path]]:
    """Each stream's files by input. A bare file makes a stream, and comes first in its dict."""
    named, bare = _sort_arguments(arguments, model.inputs)
    unbound = [port for port in model.inputs if port not in named]
    if bare and not unbound:
        raise InputError(
            f"file {str(bare[0])!r} has no input left to feed; the model's free inputs are "
            f"{list(model.inputs)}, and each takes one file"
        )
    if missing := {port: model.inputs[port] for port in unbound[1 if bare else 0 :]}:
        listed = ", ".join(f"{port!r} ({type_})" for port, type_ in missing.items())
        fed = f"the file feeds input {unbound[0]!r}, but " if bare else ""
        raise InputError(
            f"model {str(model.path)!r}: {fed}nothing feeds {listed}; {model.remedy(missing)}"
        )
    return [{unbound[0]: path, **named} for path in bare] or [named]


def _sort_arguments(
    arguments: Sequence[str], ports: Mapping[str, TokenType]
) -> tuple[dict[str, Path], list[Path]]:
    named: dict[str, Path] = {}
    bare: list[Path] = []
    for argument in arguments:
        port, equals, file = argument.partition("=")
        if equals and port in named:
            raise InputError(
                f"{argument!r}: input {port!r} has a file already; "
                f"for a stream for each file, leave out `{port}=`"
            )
        if equals and port in ports:
            named[port] = Path(file)
        elif equals and os.path.exists(file) and not os.path.exists(argument):
            raise InputError(
                f"{argument!r}: no free input is named {port!r}; {choices(port, ports)}"
            )
        else:
            bare.append(Path(argument))
    return named, bare
