"""Write one input of a recording as a file that `dataflow run` reads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from dataflow.cli.destination import check_targets
from dataflow.errors import InputError, choices
from dataflow.files.results import JobResults
from dataflow.files.spool import Spool
from dataflow.files.write import FORMATS_BY_SUFFIX, WRITERS, replacing
from dataflow.graph.types import ANY, BYTES, TokenType, type_of
from dataflow.recording.reader import Recording


def export_input(file: Path, port: str | None, target: Path, rate: int | None) -> None:
    if (kind := FORMATS_BY_SUFFIX.get(target.suffix.lower())) is None:
        raise InputError(
            f"-o {str(target)!r}: there is no format {target.suffix!r}; "
            + choices(target.suffix, FORMATS_BY_SUFFIX)
        )
    check_targets([("-o", target)], [file])
    with Recording(file) as recording, contextlib.closing(Spool()) as spool:
        header = recording.header
        if port is None and len(header.inputs) == 1:
            (port,) = header.inputs
        if port is None or port not in header.inputs:
            raise InputError(f"{file}: name an input with --input; {choices(port, header.inputs)}")
        if rate and header.rates.get(port, rate) != rate:
            raise InputError(
                f"{file}: input {port!r} was recorded at {header.rates[port]} Hz, but --rate is "
                f"{rate}; leave it out"
            )
        rate = rate or header.rates.get(port)
        if kind == "wav" and rate is None:
            raise InputError(f"{file}: input {port!r} declares no sample rate; give it with --rate")
        results = JobResults({port: ANY}, spool, rate)
        results.add("", {})
        for tokens in _batches(recording, port):
            results.outputs = {port: _type(header.inputs[port], tokens[0])}
            results.add("", {port: tokens})
        if kind == "wav" and results.outputs[port].dtype is bytes:
            raise InputError(f"{file}: input {port!r} took bytes of no known encoding; write .raw")
        is_chunked = (results.outputs[port].shape or (0,))[0] is None
        with replacing(target) as written:
            WRITERS[kind](written, attrs.evolve(results, chunked=[port] if is_chunked else []))


def _batches(recording: Recording, port: str) -> Iterator[list[Any]]:
    for events in recording:
        mine = [event for event in events if event.kind == "input" and event.fields[0] == port]
        for opaque in filter(None, (event.opaque for event in mine)):
            raise InputError(f"{recording.path}: input {port!r} is not whole: {opaque.reason}")
        if tokens := [token for event in mine for token in event.tokens]:
            yield tokens


def _type(declared: str, token: Any) -> TokenType:
    if not isinstance(token, np.ndarray):
        return BYTES if isinstance(token, bytes) else ANY
    return (
        TokenType((None, *token.shape[1:]), token.dtype) if "(None," in declared else type_of(token)
    )
