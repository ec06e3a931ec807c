"""Translated models and machine code on disk, so that a second start need not make them.

An entry may be code that will be run, so it is read only from a folder and a file that belong to
this user, and that no one else can write. It ends in a checksum, and appears by a rename, so a
reader never takes part of one. Whatever goes wrong, the work is simply done again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import llvmlite
import numpy as np
import platformdirs

from dataflow import kernels
from dataflow.errors import LOG
from dataflow.kernels.native.target import host

VARIABLE = "DATAFLOW_CACHE_DIR"
_MOST_BYTES = 1 << 30
_SUFFIXES = _ENTRY, _UNFINISHED = ".entry", ".part"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def key_of(*parts: object) -> str | None:
    """The name of what this software and processor make of `parts`, whose reprs must be whole.

    It is None if there is no cache.
    """
    if not _root() or (version := _version()) is None:
        return None
    return hashlib.sha256(repr((version, host(), parts)).encode()).hexdigest()


def read(key: str) -> bytes | None:
    if (folder := _folder()) is None:
        return None
    path = folder / (key + _ENTRY)
    try:
        with path.open("rb") as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    content = stored[:-_CHECKSUM_BYTES]
    if _checksum(key, content) != stored[-_CHECKSUM_BYTES:]:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that it is among the last to be dropped
    return content


def write(key: str, content: bytes) -> None:
    if (folder := _folder()) is None:
        return
    try:
        _make_room(folder)
        descriptor, name = tempfile.mkstemp(_UNFINISHED, dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([content, _checksum(key, content)])
            os.replace(name, folder / (key + _ENTRY))
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        _give_notice(folder, error.strerror)


@functools.cache
def _version() -> str | None:
    """The package's own source, which tells apart even two checkouts of one release."""
    digests = {*_digests(os.path.dirname(__file__)), *_digests(*kernels.__path__)}
    ours = hashlib.sha256(b"".join(sorted(digests))).hexdigest()
    return f"{ours} {np.__version__} {llvmlite.__version__}" if digests else None


def _digests(folder: str) -> Iterator[bytes]:
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - {"__pycache__"}
        for name in names:
            if name.endswith(".py"):
                with open(os.path.join(parent, name), "rb", buffering=0) as file:
                    yield hashlib.sha256(file.read()).digest()


def _root() -> str:
    return os.environ.get(VARIABLE, platformdirs.user_cache_dir("trio-dataflow", appauthor=False))


def _folder() -> Path | None:
    if not (root := _root()):
        return None
    folder = Path(root, "compiled")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder
        _give_notice(folder, "another user owns it or can write to it")
    except OSError as error:
        _give_notice(folder, error.strerror)
    return None


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows, where a user's own folders are private
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()


@functools.cache
def _make_room(folder: Path) -> None:
    """Drop the entries that were used longest ago. Once in a process is often enough."""
    entries = []
    for path in folder.iterdir():
        if path.suffix in _SUFFIXES:
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > _MOST_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def _give_notice(folder: Path, reason: str | None) -> None:
    LOG.warning(
        "compiled code is not kept in %s: %s; set %s to a folder of your own, "
        "or to nothing to turn the cache off",
        folder,
        reason,
        VARIABLE,
    )
