"""A model's bytes as they were when it was loaded: a small skeleton, and its large tensors apart.

Each large tensor goes to a blob of the cache, and leaves a placeholder with its digest in the
skeleton. The model's own files are never mapped, since whoever overwrote one would change the
weights of a running program. Nothing here needs the onnx package.

A second start need not read a large file at all, if its status shows that it has not changed. That
rests on the time of change, which no program can set, and only where that time can be trusted.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import attrs
import numpy as np

from dataflow import blobs, cache, envelope
from dataflow.errors import GraphError
from dataflow.graph.types import Array
from dataflow.onnx import limits
from dataflow.onnx.wire_format import without_weights

LFS_POINTER = b"version https://git-lfs"
FETCH = "is a Git LFS pointer, and not the data that it stands for; fetch that with `git lfs pull`"
_SETTLED_NS = 2 * 10**9
"""A file that changed more lately than this could change again within one tick of its clock."""

_Extract: TypeAlias = tuple[bytes, list[Array]]
"""What was taken from a file: some plain bytes, and some blobs."""


class ExternalData(NamedTuple):
    """Where a tensor's external data is."""

    location: str
    offset: int
    length: int


@attrs.frozen(eq=False)
class Content:
    name: str
    """What messages call the model."""
    path: Path | None
    skeleton: bytes
    tensors: dict[bytes, Array]
    """The bytes of each large tensor, by the placeholder that is now its `raw_data`."""
    external: dict[ExternalData, bytes] = attrs.Factory(dict)
    """The `raw_data` of each external tensor that has been read."""

    @property
    def files(self) -> tuple[Path, ...]:
        if (path := self.path) is None:
            return ()
        return path, *dict.fromkeys(path.parent / span.location for span in self.external)

    def digest(self) -> str:
        """Of all that has been read so far."""
        digest = hashlib.sha256(repr((len(self.skeleton), sorted(self.tensors))).encode())
        digest.update(self.skeleton)
        for span in sorted(self.external):
            digest.update(self.external[span])
        return digest.hexdigest()

    def read_external(self, spans: Mapping[ExternalData, str]) -> None:
        """Each span comes with what messages call it. One that has been read stays as it was."""
        by_file: dict[str, dict[ExternalData, str]] = {}
        for span in sorted(spans.keys() - self.external.keys()):
            by_file.setdefault(span.location, {})[span] = spans[span]
        for location, wanted in by_file.items():
            what = next(iter(wanted.values()))
            with _opened(self._beside(location, what), what) as (file, size):
                self._read_spans(file, size, wanted)

    def _beside(self, location: str, what: str) -> Path:
        if (model := self.path) is None:
            raise GraphError(
                "it has external data, which is found only beside a file; give the model's path, "
                "or load the data first, as onnx.load does"
            )
        file = model.parent / location
        # A download cache links each of a model's files into one other folder.
        folders = model.parent.resolve(), model.resolve().parent
        if Path(location).is_absolute() or not any(map(file.resolve().is_relative_to, folders)):
            raise GraphError(f"{what} lies outside the model's folder; keep it beside the model")
        return file

    def _read_spans(self, file: BinaryIO, size: int, spans: Mapping[ExternalData, str]) -> None:
        is_pointer = file.read(len(LFS_POINTER)) == LFS_POINTER
        for span, what in spans.items():
            if is_pointer:
                raise GraphError(f"{what} {FETCH}")
            if not 0 <= span.offset <= size - span.length:
                raise GraphError(
                    f"{what} should be {span.length:,} bytes from offset {span.offset:,}, but "
                    f"its file has {size:,}; export or download the model again"
                )

        def read(span: ExternalData) -> bytes:
            file.seek(span.offset)
            return _exactly(file, span.length)

        large = [span for span in spans if span.length >= blobs.LARGE_BYTES]
        if large:
            _, arrays = _remembered(file, large, lambda: (b"", [_blob(read(s)) for s in large]))
            self.external.update(zip(large, map(_placeholder, arrays), strict=True))
            self.tensors.update((_placeholder(array), array) for array in arrays)
        self.external.update((span, read(span)) for span in spans.keys() - large)


def read_content(source: Path | bytes, name: str) -> Content:
    """All but the external data, whose places only the parser can tell."""
    with _model_file(source) as (file, size):

        def split() -> _Extract:
            arrays: list[Array] = []

            def take(length: int) -> bytes:
                arrays.append(_blob(_exactly(file, length)))
                return _placeholder(arrays[-1])

            return without_weights(file, size, take), arrays

        path = source if isinstance(source, Path) else None
        skeleton, arrays = _remembered(file, "model", split) if path else split()
    return Content(name, path, skeleton, {_placeholder(array): array for array in arrays})


def read_file(path: Path, *, weights: bool = True) -> bytes:
    with _model_file(path) as (file, size):
        return file.read(size) if weights else without_weights(file, size, lambda _: b"")


@contextlib.contextmanager
def _model_file(source: Path | bytes) -> Iterator[tuple[BinaryIO, int]]:
    opened: contextlib.AbstractContextManager[tuple[BinaryIO, int]]
    if isinstance(source, Path):
        opened = _opened(source, "it")
    else:
        opened = contextlib.nullcontext((io.BytesIO(source), len(source)))
    with opened as (file, size):
        if size > limits.FILE_BYTES:
            raise GraphError(
                f"its {size:,} bytes are past the limit of {limits.FILE_BYTES:,} for one file; "
                "check the path, or export the model with external data"
            )
        yield file, size


@contextlib.contextmanager
def _opened(path: Path, what: str) -> Iterator[tuple[BinaryIO, int]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe could wait for ever
            raise OSError("it is not a regular file")
        with path.open("rb") as file:
            yield file, os.fstat(file.fileno()).st_size
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise GraphError(f"cannot read {what}: {reason}; check the path") from None


def _exactly(file: BinaryIO, length: int) -> bytes:
    if len(data := file.read(length)) != length:
        raise OSError("it was cut short as it was being read")
    return data


def _blob(data: bytes) -> Array:
    return cache.store(np.frombuffer(data, np.uint8))


def _placeholder(array: Array) -> bytes:
    return f"sha256:{blobs.digest_of(array)}".encode()


def _remembered(file: BinaryIO, question: object, extract: Callable[[], _Extract]) -> _Extract:
    """What `extract` takes from the file, which must follow from its content and `question`."""
    status = _trusted_status(file)
    key = status and cache.key_of("file", status, question)
    if key and (entry := cache.read(key)) is not None:
        digests, rest = envelope.unpack(entry)
        found = [array for array in map(cache.fetch, digests) if array is not None]
        if len(found) == len(digests):
            return bytes(rest), found
    if key:
        # A write through a mapping moves the file's times only if it is to a page that is clean.
        with contextlib.suppress(OSError):
            os.fsync(file.fileno())
    data, arrays = extract()
    if key and arrays and _trusted_status(file) == status:
        cache.write(key, envelope.pack([blobs.digest_of(array) for array in arrays], [data]))
    return data, arrays


def _trusted_status(file: BinaryIO) -> tuple[int, ...] | None:
    """What any write to the file changes, or None if one might not.

    Windows gives the time of creation instead. A time in whole seconds comes from an image or an
    object store, where different files may share it.
    """
    status = os.fstat(file.fileno())
    changed = status.st_ctime_ns
    if os.name != "posix" or not changed % 10**9 or time.time_ns() - changed < _SETTLED_NS:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed
