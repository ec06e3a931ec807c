"""Translated models and machine code on disk, so that a second start need not make them.

An entry may be code that will be run, so it is read only from a folder and a file that belong to
this user, and that no one else can write. It ends in a checksum, and appears by a rename, so a
reader never takes part of one. Whatever goes wrong, the work is simply done again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import llvmlite
import numpy as np
import platformdirs

from dataflow import atomic, kernels
from dataflow.envelope import Bytes
from dataflow.kernels.cpu.memory import aligned_bytes
from dataflow.kernels.cpu.target import host

VARIABLE = "DATAFLOW_CACHE_DIR"
_LOG = logging.getLogger(__name__)
_MOST_BYTES = 1 << 30
_WRITERS = 16
"""The limit holds while this many processes write to one folder. See `_make_room`."""
_ENTRY = ".entry"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_allowances: dict[Path, int] = {}
"""The bytes that this process may add to each folder before it must look at the rest again."""


def key_of(*parts: object) -> str | None:
    """The name of what this software and processor make of `parts`, whose reprs must be whole.

    It is None if there is no cache.
    """
    if not _root():
        return None
    if (version := _version()) is None:
        _give_notice(Path(_root()), "the package is installed without its source")
        return None
    return hashlib.sha256(repr((version, host(), parts)).encode()).hexdigest()


def read(key: str) -> memoryview | None:
    """The entry starts on a cache line, so that weights can be used where they were read."""
    if (folder := _folder()) is None:
        return None
    path = folder / (key + _ENTRY)
    try:
        with path.open("rb") as file:
            if not _is_private(status := os.fstat(file.fileno())):
                return None
            stored = aligned_bytes(status.st_size).data
            file.readinto(stored)
    except OSError:
        return None
    content = stored[:-_CHECKSUM_BYTES].toreadonly()
    if _checksum(key, [content]) != stored[-_CHECKSUM_BYTES:]:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that it is among the last to be dropped
    return content


def write(key: str, content: bytes | list[Bytes]) -> None:
    """Large content can come in pieces, which are never joined in memory."""
    if (folder := _folder()) is None:
        return
    pieces = content if isinstance(content, list) else [content]
    size = sum(memoryview(piece).nbytes for piece in pieces) + _CHECKSUM_BYTES
    if size > _kept_bytes():
        _LOG.warning(
            "compiled code is not kept in %s: an entry of %d MB is too large for the cache",
            folder,
            size >> 20,
        )
        return
    path = folder / (key + _ENTRY)
    try:
        with contextlib.suppress(FileNotFoundError):
            if not _is_private(path.lstat()):  # neither keep its mode, nor follow it if a link
                path.unlink()
        with atomic.replacing(path, private=True, sync=False) as file:
            file.writelines([*pieces, _checksum(key, pieces)])
        _make_room(folder, size)
    except OSError as error:
        _give_notice(folder, error.strerror or str(error))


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


def _checksum(key: str, pieces: Iterable[Bytes]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _kept_bytes() -> int:
    return _MOST_BYTES - _MOST_BYTES // 16


def _make_room(folder: Path, added: int) -> None:
    """Drop the entries that were used longest ago.

    Looking at thousands of entries can take longer than compiling a small region. So each look
    leaves some room under the limit, and a process looks again once it has filled its share.
    """
    _allowances[folder] = _allowances.get(folder, 0) - added
    if _allowances[folder] >= 0:
        return
    _allowances[folder] = (_MOST_BYTES - _kept_bytes()) // _WRITERS
    entries = []
    for path in folder.iterdir():
        if path.suffix in (_ENTRY, atomic.DRAFT_SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > _kept_bytes():
            path.unlink(missing_ok=True)


@functools.cache
def _give_notice(folder: Path, reason: str | None) -> None:
    _LOG.warning(
        "compiled code is not kept in %s: %s; set %s to a folder of your own, "
        "or to nothing to turn the cache off",
        folder,
        reason,
        VARIABLE,
    )
