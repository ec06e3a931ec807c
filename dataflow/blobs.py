"""Blobs: runs of bytes that never change, and that know their own SHA-256.

Large constants live in blobs. An array over one needs no private copy, and no hashing to be part of
a key. A blob is either a mapped file of the cache or ordinary memory, and starts on a cache line.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import mmap
import os
import weakref
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

LARGE_BYTES = 256 << 10
"""A smaller array is not worth a file of its own."""

_LINE = 64
_DIGESTS: dict[int, str] = {}
"""By the id of a large array that is alive, and lies in no blob."""


class Blob:
    """`np.asarray` gives its bytes, read-only for good, and keeps it alive."""

    def __init__(self, digest: str, address: int, size: int, memory: object = None) -> None:
        self.digest, self.address, self.size = digest, address, size
        self._memory = memory
        """What owns the bytes, or None if they are a mapping."""
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, True)}

    @classmethod
    def copied(cls, digest: str, content: npt.NDArray[np.uint8]) -> Blob:
        memory = np.empty(content.size + _LINE, np.uint8)
        start = -memory.ctypes.data % _LINE
        memory[start : start + content.size] = content
        return cls(digest, memory.ctypes.data + start, content.size, memory)

    @classmethod
    def mapped(cls, digest: str, file: BinaryIO, size: int) -> Blob:
        """Python's own `mmap` would hold a descriptor open for each of a model's many weights."""
        if os.name != "posix" or not size:  # Windows could not evict a file that is mapped
            return cls.copied(digest, np.fromfile(file, np.uint8))
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        blob = cls(digest, address, size)
        weakref.finalize(blob, _libc().munmap, address, size).atexit = False
        return blob

    def page_out(self) -> None:
        """Stop counting a mapping's pages as this process's. Reading them brings them back."""
        if self._memory is None:
            _libc().madvise(self.address, self.size, mmap.MADV_DONTNEED)


def blob_of(array: object) -> Blob | None:
    """The blob that holds just this array's bytes, in their order."""
    if not isinstance(base := array, np.ndarray):
        return None
    is_contiguous, size = base.flags.c_contiguous, base.nbytes
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, Blob) and is_contiguous and size == base.size else None


def page_out(array: object) -> None:
    """For an array that has been read once, and will not be needed soon."""
    if (blob := blob_of(array)) is not None:
        blob.page_out()


def trim_heap() -> None:
    """glibc keeps freed memory for reuse, which after packing is as much again as the weights."""
    if os.name == "posix" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(ctypes.c_size_t(0))


def bytes_of(array: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_of(constant: npt.NDArray[Any]) -> str:
    """The SHA-256 of its bytes in row-major order, which says nothing of its shape or dtype.

    A large read-only array is hashed once, so nothing may write to its memory afterwards.
    """
    if (blob := blob_of(constant)) is not None:
        return blob.digest
    if (digest := _DIGESTS.get(id(constant))) is None:
        digest = hashlib.sha256(bytes_of(constant).data).hexdigest()
        if constant.nbytes >= LARGE_BYTES and not constant.flags.writeable:
            _DIGESTS[id(constant)] = digest
            weakref.finalize(constant, _DIGESTS.pop, id(constant), None)
    return digest


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*span, number, number, number, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes, libc.madvise.argtypes = span, [*span, number]
    return libc
