"""Choose the writer of a format. A file appears whole or not at all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from dataflow import atomic
from dataflow.errors import InputError
from dataflow.files.results import JobResults
from dataflow.files.write_arrays import write_npy, write_npz
from dataflow.files.write_audio import write_raw, write_wav
from dataflow.files.write_tables import write_csv, write_jsonl

WRITERS: Mapping[str, Callable[[BinaryIO, JobResults], None]] = {
    "npy": write_npy,
    "npz": write_npz,
    "csv": write_csv,
    "jsonl": write_jsonl,
    "wav": write_wav,
    "raw": write_raw,
}
FORMATS_BY_SUFFIX = {f".{name}": name for name in WRITERS} | {".pcm": "raw", ".ndjson": "jsonl"}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block ends well."""
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path) as file:
            yield file
    except OSError as error:
        raise InputError(
            f"cannot write {str(path)!r}: {error.strerror or error}; choose another place"
        ) from None
