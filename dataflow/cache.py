"""Translated models, machine code and weights on disk, so that a second start need not make them.

A file may be code that will be run, so it is read only from a folder and a file that belong to this
user, and that no one else can write. It appears by a rename, so a reader never takes part of one.
Whatever goes wrong, the work is simply done again. There are two kinds of file:

An *entry* is found by a key. It ends in a checksum, which every read verifies.

A *blob* is a large array's bytes, named by their SHA-256. It is mapped and not read, so processes
share its pages, and only those in use are loaded. Hashing it at each start would undo that. So it
is flushed to disk before its rename, and then *sealed*: its time of modification is set to a date
that follows from its name and size. Any write breaks the seal, as does a copy that drops times.
A blob with a broken seal is hashed, and then sealed again or ignored.

Both kinds are evicted by their last use. Whoever has mapped a blob keeps it until they let it go.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import stat
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite
import numpy as np
import numpy.typing as npt
import platformdirs

from dataflow import atomic, kernels
from dataflow.blobs import Blob, bytes_of, digest_of
from dataflow.envelope import Bytes
from dataflow.kernels.cpu.memory import aligned_bytes
from dataflow.kernels.cpu.target import host

Reference: TypeAlias = tuple[str, str, tuple[int, ...]]
"""A blob's digest, and the dtype and shape of an array over it."""

VARIABLE = "DATAFLOW_CACHE_DIR"
_LOG = logging.getLogger(__name__)
_MOST_BYTES = 8 << 30
_WRITERS = 16
"""The limit holds while this many processes write to one folder. See `_make_room`."""
_ENTRY, _BLOB = ".entry", ".blob"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_allowances: dict[Path, int] = {}
"""The bytes that this process may add to each folder before it must look at the rest again."""
_in_use: weakref.WeakValueDictionary[object, Blob] = weakref.WeakValueDictionary()
"""So that a process holds equal weights once."""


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
    _write(folder / (key + _ENTRY), [*pieces, _checksum(key, pieces)], sync=False)


def store(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """An equal array in a blob: mapped from the cache or, failing that, in ordinary memory.

    It is read-only, starts on a cache line, and `fetch` finds it again by its `digest_of`.
    """
    digest = digest_of(array)
    stored = fetch(digest)
    if stored is None and (folder := _folder()) is not None:
        path = folder / (digest + _BLOB)
        if _write(path, [bytes_of(array).data], sync=True):
            with contextlib.suppress(OSError):
                _seal(path, array.nbytes)
            stored = fetch(digest)
    if stored is None:
        blob = _in_use.get(digest) or Blob.copied(digest, bytes_of(array))
        stored = np.asarray(_in_use.setdefault(digest, blob))
    return stored.view(array.dtype).reshape(array.shape)


def fetch(digest: str) -> npt.NDArray[np.uint8] | None:
    """The mapped bytes that `store` was given, unless they have been evicted or damaged."""
    if (folder := _folder()) is None:
        return None
    path = folder / (digest + _BLOB)
    try:
        with path.open("rb") as file:
            if not _is_private(status := os.fstat(file.fileno())):
                return None
            if status.st_mtime != _seal_date(path, status.st_size):
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    return None
                os.fsync(file.fileno())
                file.seek(0)
            identity = digest, status.st_dev, status.st_ino
            blob = _in_use.get(identity) or Blob.mapped(digest, file, status.st_size)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        _seal(path, status.st_size)
    return np.asarray(_in_use.setdefault(identity, blob))


def reference_to(array: npt.NDArray[Any]) -> Reference:
    """Store the array, and return plain data by which an entry can refer to it."""
    return digest_of(store(array)), array.dtype.str, array.shape


def referred_to(reference: Reference) -> npt.NDArray[Any] | None:
    digest, dtype, shape = reference
    return (
        None if (stored := fetch(digest)) is None else stored.view(np.dtype(dtype)).reshape(shape)
    )


def mapped(key: str | None, build: Callable[[], npt.NDArray[Any]]) -> npt.NDArray[Any]:
    """The array that `build` makes, as `store` gives it. It is built only if `key` finds none."""
    entry = read(key) if key else None
    if entry is None or (array := referred_to(json.loads(bytes(entry)))) is None:
        array = store(build())
        if key:
            write(key, json.dumps(reference_to(array)).encode())
    return array


def _write(path: Path, pieces: list[Bytes], *, sync: bool) -> bool:
    size = sum(memoryview(piece).nbytes for piece in pieces)
    if size > _kept_bytes():
        _LOG.warning(
            "compiled code is not kept in %s: an entry of %d MB is too large for the cache",
            path.parent,
            size >> 20,
        )
        return False
    try:
        with contextlib.suppress(FileNotFoundError):
            if not _is_private(path.lstat()):  # neither keep its mode, nor follow it if a link
                path.unlink()
        with atomic.replacing(path, private=True, sync=sync) as file:
            file.writelines(pieces)
        _make_room(path.parent, size)
    except OSError as error:
        _give_notice(path.parent, error.strerror or str(error))
        return False
    return True


def _seal(path: Path, size: int) -> None:
    """Its time of access says when it was last used."""
    os.utime(path, (time.time(), _seal_date(path, size)))


def _seal_date(path: Path, size: int) -> int:
    """An even second between 1982 and 1999, which any file system can hold."""
    digest = hashlib.sha256(f"{path.name} {size}".encode()).digest()
    return 400_000_000 + 2 * (int.from_bytes(digest) % (1 << 28))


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
        if path.suffix in (_ENTRY, _BLOB, atomic.DRAFT_SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                used = status.st_atime_ns if path.suffix == _BLOB else status.st_mtime_ns
                entries.append((used, status.st_size, path))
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
