"""Choose a file's reader by its content."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import attrs
import numpy as np

from dataflow.errors import InputError
from dataflow.files.audio import open_audio
from dataflow.files.columns import pick_columns
from dataflow.files.delimited import read_delimited
from dataflow.files.jsonl import read_jsonl
from dataflow.files.notes import warn
from dataflow.files.npy import open_npy, open_npz
from dataflow.files.raw import RawFormat, open_bytes, open_raw
from dataflow.files.source import STANDARD, File, NotAudio, Source
from dataflow.files.spool import Spool
from dataflow.files.table import Labels, TableOptions, read_table
from dataflow.files.text import open_text, without_lines
from dataflow.graph.types import TokenType

_JSON, _DELIMITED = {".jsonl", ".ndjson"}, {".csv", ".tsv"}
_ARRAYS, RAW_SUFFIXES = {".npy", ".npz"}, {".raw", ".pcm", ".ul", ".al"}
_AUDIO = {
    ".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au",
    ".snd", ".caf", ".w64", ".rf64", ".sph", ".nist", ".voc", ".bwf", ".mp2", ".aac", ".m4a",
    ".m4b", ".amr", ".awb", ".wma", ".ac3", ".wv", ".ape", ".spx", ".weba", ".mka", ".3ga",
    ".mp4", ".m4v", ".mov", ".3gp", ".3gpp", ".3g2", ".webm", ".mkv", ".ogv", ".avi", ".wmv",
    ".flv", ".mpg", ".mpeg", ".mpga", ".mts", ".m2ts",
}  # fmt: skip
_ZIP_STARTS = (b"PK\3\4", b"PK\5\6")
SUFFIXES = _JSON | _DELIMITED | _ARRAYS | _AUDIO
"""What is taken from a folder. A file that is named may have any suffix."""


@attrs.frozen
class Contents:
    sources: Mapping[str, Source]
    labels: Labels | None = None


@attrs.frozen
class FileOpener:
    """Opens files. What it must keep on disk for them lasts until `resources` closes."""

    raw: RawFormat | None
    track: int | None
    table: TableOptions
    spool: Spool
    resources: contextlib.ExitStack
    key_ports: Collection[str] = ()

    def open(self, name: str, ports: Mapping[str, TokenType]) -> Contents:
        file = File(name, Path(name))
        try:
            is_pipe = _is_pipe(file)
            suffix = file.path.suffix.lower()
            if suffix not in SUFFIXES and all(port.dtype is bytes for port in ports.values()):
                return Contents(dict.fromkeys(ports, open_bytes(file, is_pipe=is_pipe)))
            if self.raw and suffix not in _JSON | _DELIMITED | _ARRAYS:
                return Contents(dict.fromkeys(ports, open_raw(file, self.raw, is_pipe=is_pipe)))
            return self._by_content(self._copied(file) if is_pipe else file, ports)
        except OSError as error:
            raise InputError(f"{file}: cannot read it: {error.strerror}; check the path") from None

    def _copied(self, file: File) -> File:
        """Any format with a header may need to seek."""
        copy = Path(self.resources.enter_context(tempfile.TemporaryDirectory())) / "pipe"
        with copy.open("wb") as target, file.open() as pipe:
            shutil.copyfileobj(pipe, target)
        return File(file.name, copy)

    def _by_content(self, file: File, ports: Mapping[str, TokenType]) -> Contents:
        with file.path.open("rb") as stream:
            start, suffix = stream.read(64), Path(file.name).suffix.lower()
        if not start:
            raise InputError(f"{file}: expected audio, an array or a table, got an empty file")
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{file}: it is a Git LFS pointer; fetch it with `git lfs pull`")
        specs = {port: self.table.columns_for(port) for port in ports}
        is_npz = start.startswith(_ZIP_STARTS)
        is_npy = start.startswith(np.lib.format.MAGIC_PREFIX) or suffix in _ARRAYS
        if self.table.missing and (is_npz or is_npy):
            warn(f"{file}: --missing is for tables, so any NaN in this array stays")
        if is_npz:
            alone = len(ports) == 1
            return Contents({p: open_npz(file, p, specs[p], alone=alone) for p in ports})
        if is_npy:
            return Contents({port: _picked(open_npy(file), specs[port]) for port in ports})
        try:
            if suffix in _AUDIO | RAW_SUFFIXES or not _is_text(file):
                return Contents(dict.fromkeys(ports, open_audio(file, self.track)))
        except NotAudio:
            if suffix not in _JSON | _DELIMITED:
                raise
        return self._as_table(file, ports, suffix)

    def _as_table(self, file: File, ports: Mapping[str, TokenType], suffix: str) -> Contents:
        options = self.table
        with open_text(file.path) as text:
            opening = text.read(256).lstrip()
            text.seek(0)
            lines = without_lines(text, options.skip)
            if suffix in _JSON or (suffix not in _DELIMITED and opening.startswith(("{", "["))):
                grid = read_jsonl(file, lines, takes_all=not options.columns)
            else:
                grid = read_delimited(
                    file,
                    lines,
                    header=options.header,
                    delimiter=options.delimiter,
                    decimal=options.decimal,
                    wants_one=self._wants_one(ports),
                )
            if not grid.names:
                raise InputError(f"{file}: expected rows of numbers, got none; check its content")
            return Contents(*read_table(file, grid, ports, options, self.spool, self.key_ports))

    def _wants_one(self, ports: Mapping[str, TokenType]) -> bool:
        """Whether a table of two columns would not do."""
        options = self.table
        (port, *others) = ports.values()
        return not (others or options.keep or options.group_by) and port.size != 2


def _is_pipe(file: File) -> bool:
    if file.name == STANDARD:
        if sys.stdin.isatty():
            raise InputError("standard input is a terminal; pipe the data in, or name a file")
        return True
    mode = os.stat(file.path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
        raise InputError(f"{file}: expected a file or a pipe, got a folder or a device")
    return stat.S_ISFIFO(mode)


def _is_text(file: File) -> bool:
    with open_text(file.path) as text:
        return not any(character < "\t" for character in text.read(4096))


def _picked(source: Source, spec: str | None) -> Source:
    if spec is None:
        return source
    if len(source.row.dims) != 1:
        raise InputError(f"{source}: --columns needs a 2-d array, but its rows are {source.row}")
    columns = pick_columns(f"{source}, --columns", spec, [""] * source.row.sizes[0])
    return attrs.evolve(
        source,
        row=TokenType((len(columns),), source.row.dtype),
        blocks=lambda rows: (block[:, columns] for block in source.blocks(rows)),
    )
