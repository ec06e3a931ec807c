"""Sequences of tokens that outgrow memory, kept in one temporary file."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dataflow import envelope

_HELD_BYTES = 4 << 20
_BYTES_PER_OBJECT = 160


class Spool:
    """Holds any number of tracks. When they have too much in memory together, all write it out."""

    def __init__(self, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._unwritten: set[SpooledTokens] = set()
        self._held = 0

    def close(self) -> None:
        self._file.close()

    def hold(self, track: SpooledTokens, size: int) -> None:
        self._unwritten.add(track)
        self._held += size
        if self._held > _HELD_BYTES:
            for each in self._unwritten:
                each.spill()
            self._unwritten.clear()
            self._held = 0

    def write(self, data: bytes) -> tuple[int, int]:
        start = self._file.seek(0, os.SEEK_END)
        return start, self._file.write(data)

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


class SpooledTokens:
    """Numeric arrays, bytes and JSON values, in order. It can be read any number of times."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._extents: list[tuple[int, int]] = []
        self._tokens: list[Any] = []
        self._length = 0

    def extend(self, tokens: list[Any]) -> None:
        self._tokens += tokens
        self._length += len(tokens)
        self._spool.hold(self, sum(map(_size, tokens)) + _BYTES_PER_OBJECT * len(tokens))

    def spill(self) -> None:
        self._extents.append(self._spool.write(_encode(self._tokens)))
        self._tokens = []

    def runs(self) -> Iterator[Any]:
        """Neighbours of one kind together: arrays of one type stacked, and others as a list."""
        for extent in self._extents:
            yield from _decode(self._spool.read(*extent))
        yield from _runs(self._tokens)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.runs())

    def __len__(self) -> int:
        return self._length


def _size(token: Any) -> int:
    if isinstance(token, np.ndarray):
        return token.nbytes
    return len(token if isinstance(token, bytes) else str(token))


def _kind(token: Any) -> object:
    return (token.dtype, token.shape) if isinstance(token, np.ndarray) else isinstance(token, bytes)


def _runs(tokens: Iterable[Any]) -> Iterator[Any]:
    for kind, run in itertools.groupby(tokens, _kind):
        alike = list(run)
        yield np.array(alike) if isinstance(kind, tuple) else alike


def _encode(tokens: list[Any]) -> bytes:
    """A header that describes the runs, and then their raw bytes."""
    headers: list[dict[str, Any]] = []
    bodies: list[bytes] = []
    for run in _runs(tokens):
        if isinstance(run, np.ndarray):
            headers.append({"dtype": run.dtype.str, "shape": run.shape, "size": run.nbytes})
            bodies.append(run.tobytes())
        elif isinstance(run[0], bytes):
            headers.append({"sizes": list(map(len, run))})
            bodies += run
        else:
            headers.append({"values": run})
    return envelope.pack(headers, bodies)


def _decode(data: bytes) -> Iterator[Any]:
    headers, payload = envelope.unpack(data)
    at = 0
    for header in headers:
        if "values" in header:
            yield header["values"]
            continue
        edges = list(itertools.accumulate(header.get("sizes") or [header["size"]], initial=at))
        pieces, at = [bytes(payload[a:b]) for a, b in itertools.pairwise(edges)], edges[-1]
        if "sizes" in header:
            yield pieces
        else:
            yield np.frombuffer(pieces[0], header["dtype"]).reshape(header["shape"])
