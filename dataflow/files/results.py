"""What the streams of one job gave, kept in a spool until it is written."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.files.json_encoding import JsonEncoding
from dataflow.files.spool import Spool, SpooledTokens
from dataflow.files.table import Labels
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType, loose_array

ABSENT: Any = object()
"""In a row, the token of an output that has ended."""
for_json = JsonEncoding(non_finite=lambda _: None, binary=bytes.hex)


@attrs.define
class JobResults:
    """Tokens by stream and output. A job's only stream is named ''."""

    outputs: Mapping[str, TokenType]
    spool: Spool
    rate: int | None = None
    """The sample rate of its one output, for a WAV."""
    chunked: Collection[str] = ()
    """The outputs whose tokens are chunks of samples, which a file joins along axis 0."""
    encoding: str | None = None
    """How audio is to be stored."""
    split_by: str | None = None
    """What tells the streams apart: a column's name, or "channel"."""
    labels: Labels | None = None
    rows_per_token: int = 1
    streams: dict[str, dict[str, SpooledTokens]] = attrs.Factory(dict)

    def add(self, stream: str, outputs: Mapping[str, Sequence[Any]]) -> None:
        if stream not in self.streams:
            self.streams[stream] = {name: SpooledTokens(self.spool) for name in self.outputs}
        for name, track in self.streams[stream].items():
            if tokens := outputs.get(name):
                track.extend(list(map(plain, tokens)))

    def runs(self, stream: str, name: str) -> Iterator[Any]:
        """An output's items, many at a time. An item is a token, or a sample of a chunk."""
        for run in self.streams[stream][name].runs():
            if name not in self.chunked:
                yield run
            elif run.shape[1]:
                yield np.concatenate(run)

    def item_shape(self, name: str) -> tuple[int, ...]:
        """As declared, with 0 for what is open."""
        return tuple(size or 0 for size in (self.outputs[name].shape or ())[name in self.chunked :])

    @property
    def label_names(self) -> list[str]:
        split = [] if self.split_by is None or self._is_grouped else [self.split_by]
        return [*split, *(self.labels.names if self.labels else ())]

    def rows(self) -> Iterator[tuple[list[str], list[Any]]]:
        """Labels, and each output's next item: in the table's order, then stream by stream."""
        unread = {
            stream: [itertools.chain.from_iterable(self.runs(stream, n)) for n in self.outputs]
            for stream in self.streams
        }
        for stream, labels in self.labelled():
            yield labels, [next(tokens, ABSENT) for tokens in unread[stream]]
        for stream, outputs in unread.items():
            labels = ([stream] + [""] * len(self.label_names))[: len(self.label_names)]
            while True:
                row = [next(tokens, ABSENT) for tokens in outputs]
                if all(token is ABSENT for token in row):
                    break
                yield labels, row

    def labelled(self) -> Iterator[tuple[str, list[str]]]:
        """The stream and the labels of each token that went in. A frame has its last row's."""
        if self.labels is None:
            return
        if self.split_by is not None and not self._is_grouped:
            for stream in self.streams:
                yield from ((stream, [stream, *labels]) for labels in self.labels.rows)
            return
        unfinished: dict[str, tuple[int, list[str]]] = {}
        for labels in self.labels.rows:
            stream = labels[0] if self._is_grouped else ""
            count = unfinished.pop(stream, (0, labels))[0] + 1
            if count == self.rows_per_token:
                yield stream, labels
            else:
                unfinished[stream] = count, labels
        yield from ((stream, labels) for stream, (_, labels) in unfinished.items())

    @property
    def _is_grouped(self) -> bool:
        return self.labels is not None and self.labels.grouped


def plain(token: Any) -> Any:
    """A token as a numeric array, bytes, or a value that JSON can hold."""
    if isinstance(token, str | bytes):
        return token
    array = loose_array(token)
    if array.dtype.kind in NUMERIC_KINDS:
        return array
    try:
        return for_json(token)
    except RecursionError:  # it holds itself
        return str(token)


def is_numeric(token: Any) -> bool:
    return isinstance(token, np.ndarray | np.generic)


def numerals(token: Array) -> list[str]:
    """The shortest text that reads back as each number."""
    return [str(number) for number in token.flat]


def as_text(token: Any) -> str:
    if isinstance(token, bytes):
        return token.hex()
    return token if isinstance(token, str) else json.dumps(token, ensure_ascii=False)
