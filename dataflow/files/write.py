"""Choose the writer of a format. A file appears whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from dataflow.errors import InputError
from dataflow.files.results import Results
from dataflow.files.write_arrays import write_npy, write_npz
from dataflow.files.write_audio import write_raw, write_wav
from dataflow.files.write_tables import write_csv, write_jsonl

WRITERS: Mapping[str, Callable[[BinaryIO, Results], None]] = {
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
    target = path.resolve()
    draft = target.with_name(_draft_name(target, secrets.token_hex(8)))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"cannot write {str(path)!r}: {error.strerror or error}; choose another place"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def remove_drafts(path: Path) -> None:
    """Clear away what a process left, if it was killed as it wrote `path`."""
    target = path.resolve()
    for draft in target.parent.glob(_draft_name(target, "*")):
        draft.unlink(missing_ok=True)


def _draft_name(target: Path, mark: str) -> str:
    return f".dataflow-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-{mark}.part"
