"""Results as .npy or .npz: each output's tokens, stacked along a new axis 0."""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO

import numpy as np

from dataflow.errors import InputError
from dataflow.files.results import JobResults, as_text, is_numeric
from dataflow.files.spool import SpooledTokens
from dataflow.graph.types import Array


def write_npy(file: BinaryIO, results: JobResults) -> None:
    (name,) = results.outputs
    _write_output(file, results, "", name)


def write_npz(file: BinaryIO, results: JobResults) -> None:
    """With several streams, an array is named `STREAM/OUTPUT`."""
    kept = _kept_columns(results)
    with zipfile.ZipFile(file, "w") as archive:
        for stream in results.streams:
            prefix = "" if results.split_by is None else f"{_path_safe(stream)}/"
            for name, track in kept[stream].items():
                with _member(archive, prefix + _path_safe(name)) as member:
                    _write_array(member, name, track.runs, np.empty(0, str))
            for name in results.outputs:
                with _member(archive, prefix + name) as member:
                    _write_output(member, results, stream, name)


def _member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """A ZipInfo has a fixed date, so that equal results are equal files."""
    return archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)


def _path_safe(stream: str) -> str:
    """Text from a table must not steer where the archive unpacks."""
    escaped = "".join(f"%{ord(c):02X}" if c in "%/\\\0" else c for c in stream)
    return escaped if escaped.strip(".") else escaped.replace(".", "%2E") or "%"


def _kept_columns(results: JobResults) -> dict[str, dict[str, SpooledTokens]]:
    first = int(results.split_by is not None)
    names = results.label_names[first:]
    kept = {
        stream: {name: SpooledTokens(results.spool) for name in names} for stream in results.streams
    }
    for stream, labels in results.labelled() if names else ():
        for name, text in zip(names, labels[first:], strict=True):
            kept[stream][name].extend([text])
    return kept


def _write_output(file: IO[bytes], results: JobResults, stream: str, name: str) -> None:
    type_ = results.outputs[name]
    empty = np.empty((0, *results.item_shape(name)), type_.dtype if type_.is_array else np.float32)
    _write_array(file, name, functools.partial(results.runs, stream, name), empty)


def _write_array(
    file: IO[bytes], name: str, runs: Callable[[], Iterator[Any]], empty: Array
) -> None:
    """The header comes first, so one pass finds the shape and another writes."""
    length, row, dtype = 0, empty.shape[1:], empty.dtype
    for run in runs():
        is_text = all(isinstance(token, str) for token in run)
        array = np.asarray(run if is_numeric(run) or is_text else [None])
        alike = array.shape[1:] == row and is_text == (dtype.kind == "U")
        if array.dtype == object or (length and not alike):
            got = f"of shape {run.shape[1:]}" if is_numeric(run) else repr(as_text(run[0])[:40])
            raise InputError(
                f"output {name!r}: an array file needs numbers of one shape, or text, but token "
                f"{length} is {got}; write .jsonl or .csv, or leave out -o to print the tokens"
            )
        dtype = np.result_type(dtype, array.dtype) if length else array.dtype
        length, row = length + len(array), array.shape[1:]
    header = {"descr": dtype.str, "fortran_order": False, "shape": (length, *row)}
    np.lib.format.write_array_header_1_0(file, header)
    for run in runs():
        file.write(np.asarray(run, dtype).tobytes())
