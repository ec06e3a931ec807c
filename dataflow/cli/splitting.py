"""One job's files as several streams: one for each channel, or for each group of a table's rows."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs

from dataflow.cli.feeds import Cutter
from dataflow.errors import InputError
from dataflow.files.source import Source
from dataflow.files.table import Labels
from dataflow.graph.types import Array

Piece: TypeAlias = tuple[str, Mapping[str, Array] | None]
"""A stream's name, and the next rows for some of its inputs, or None at its end."""
Step: TypeAlias = tuple[str, dict[str, Any] | None]
"""A stream's name, and the next token of some of its inputs, or None at its end."""


def one_channel(source: Source, channel: int) -> Source:
    """`channel` counts from 1."""
    if source.rate is not None and channel > source.channels:
        raise InputError(
            f"{source}: there is no channel {channel}; they count from 1, "
            f"and it has {source.channels}"
        )
    if source.channels == 1:
        return source
    return attrs.evolve(
        source,
        row=attrs.evolve(source.row, shape=()),
        blocks=lambda rows: (block[:, channel - 1] for block in source.blocks(rows)),
    )


def channel_names(sources: Iterable[Source]) -> list[str]:
    several = {source.channels: source for source in sources if source.channels > 1}
    if len(several) > 1:
        found = ", ".join(f"{source} has {count}" for count, source in several.items())
        raise InputError(f"--channel each needs files with equal numbers of channels, but {found}")
    return [str(number + 1) for number in range(max(several, default=1))]


def side_by_side(blocks: Mapping[str, Iterator[Array]]) -> Iterator[dict[str, Array]]:
    for parts in itertools.zip_longest(*blocks.values()):
        yield {port: part for port, part in zip(blocks, parts, strict=True) if part is not None}


def by_channel(
    rounds: Iterable[Mapping[str, Array]], sources: Mapping[str, Source]
) -> Iterator[Piece]:
    """Every stream gets the whole of a file that has no channels."""
    names = channel_names(sources.values())
    for parts in rounds:
        for column, name in enumerate(names):
            yield (
                name,
                {p: x[:, column] if sources[p].channels > 1 else x for p, x in parts.items()},
            )


def by_group(rounds: Iterable[Mapping[str, Array]], labels: Labels) -> Iterator[Piece]:
    """A group's stream ends with its last row, so that a log of episodes holds one at a time."""
    unread = Counter(row[0] for row in labels.rows)
    groups = (row[0] for row in labels.rows)
    for parts in rounds:
        start, length = 0, len(next(iter(parts.values())))
        for group, run in itertools.groupby(itertools.islice(groups, length)):
            stop = start + len(list(run))
            yield group, {port: rows[start:stop] for port, rows in parts.items()}
            unread[group] -= stop - start
            if not unread[group]:
                yield group, None
            start = stop


def in_steps(
    pieces: Iterable[Piece], names: Iterable[str], make_cutters: Callable[[], Mapping[str, Cutter]]
) -> Iterator[Step]:
    """`names` are the streams that are known beforehand. All have ended when this does."""
    streams = {name: _Queues(make_cutters()) for name in names}
    for name, parts in pieces:
        if name not in streams:
            streams[name] = _Queues(make_cutters())
        steps = streams.pop(name).rest() if parts is None else streams[name].after(parts)
        yield from ((name, tokens) for tokens in steps)
    for name, queues in streams.items():
        yield from ((name, tokens) for tokens in queues.rest())


class _Queues:
    """One stream's tokens, which wait until every input has one."""

    def __init__(self, cutters: Mapping[str, Cutter]) -> None:
        self._cutters = cutters
        self._tokens: dict[str, deque[Any]] = {port: deque() for port in cutters}

    def after(self, parts: Mapping[str, Array]) -> Iterator[dict[str, Any]]:
        for port, rows in parts.items():
            self._tokens[port] += self._cutters[port].cut(rows)
        return self._take(all)

    def rest(self) -> Iterator[dict[str, Any] | None]:
        for port, cutter in self._cutters.items():
            self._tokens[port] += cutter.finish()
        yield from self._take(any)
        yield None

    def _take(self, enough: Callable[[Iterable[Any]], bool]) -> Iterator[dict[str, Any]]:
        while enough(self._tokens.values()):
            yield {port: tokens.popleft() for port, tokens in self._tokens.items() if tokens}
