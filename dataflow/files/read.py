"""Choose a file's reader by its content."""

from __future__ import annotations

import stat
from pathlib import Path

import numpy as np

from dataflow.errors import InputError
from dataflow.files.audio import open_audio
from dataflow.files.npy import open_npy
from dataflow.files.source import Source


def open_source(path: Path) -> Source:
    where, magic = f"file {str(path)!r}", np.lib.format.MAGIC_PREFIX
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{where}: expected a file, got a folder or a pipe; name a file")
        with path.open("rb") as file:
            start = file.read(len(magic))
    except OSError as error:
        raise InputError(f"{where}: cannot read it: {error.strerror}; check the path") from None
    if not start:
        raise InputError(f"{where}: expected audio or .npy, got an empty file; save it again")
    return open_npy(path) if start == magic or path.suffix.lower() == ".npy" else open_audio(path)
