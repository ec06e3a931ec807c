"""How a file's rows become a port's tokens.

A file is read in large blocks. A few nodes then cut each block into frames or rows and reshape
them, so that many tokens queue at once and run as one batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from dataflow import flow, ops, signal
from dataflow.errors import InputError
from dataflow.files.source import Source
from dataflow.graph.graph import Graph
from dataflow.graph.types import Array, TokenType
from dataflow.graph.value import Value
from dataflow.program import compile

_BLOCK_NUMBERS = 1 << 15


@attrs.frozen
class Framing:
    size: int
    hop: int


@attrs.frozen
class Feed:
    """The way from blocks of rows of the type `row` to tokens. Equal feeds can share a program."""

    row: TokenType
    framing: Framing | None
    shape: tuple[int, ...] | None
    """The shape of each token, or None if the blocks themselves are the tokens."""

    def attach(self, graph: Graph, port: str) -> Value:
        """Declare an input that takes blocks, and return the tokens cut from them."""
        blocks = graph.input(port, (None, *self.row.dims), self.row.dtype)
        if self.shape is None:
            return blocks
        if self.framing is None:
            return ops.reshape(flow.pop(blocks), self.shape)
        frames = signal.frame(blocks, size=self.framing.size, hop=self.framing.hop)
        return ops.reshape(frames, self.shape)

    def tokens(self, blocks: Iterator[Array]) -> Iterator[Any]:
        cutter = Graph("feed")
        cutter.output("tokens", self.attach(cutter, "blocks"))
        with compile(cutter, backend="numpy").open_static_stream() as stream:
            for block in blocks:
                yield from stream.step({"blocks": block})["tokens"]
            yield from stream.finish()["tokens"]

    def read(self, source: Source) -> Iterator[Array]:
        for block in source.blocks(max(1, _BLOCK_NUMBERS // (self.row.size or 1))):
            cast = block.astype(self.row.dtype, copy=False).reshape(len(block), *self.row.dims)
            if cast.dtype.kind in "iu" and not np.array_equal(cast.ravel(), block.ravel()):
                raise InputError(
                    f"{source}: expected numbers that {cast.dtype} can hold, got some from "
                    f"{block.min()} to {block.max()}; save it as {cast.dtype}"
                )
            yield cast


def plan_feeds(
    sources: Mapping[str, Source],
    ports: Mapping[str, TokenType],
    framing: Framing | None,
    *,
    takes_chunks: bool,
) -> dict[str, Feed]:
    """`takes_chunks` says that a port of shape (None,) expects audio in pieces of any length."""
    framed = [name for name, source in sources.items() if _holds_samples(source, ports[name])]
    if framing is not None and not framed and len(sources) == 1:
        framed = [name for name, source in sources.items() if source.row.size == 1]
    if framing is not None and not framed:
        found = "".join(f"{source} has rows of {source.row}; " for source in sources.values())
        raise InputError(f"--frame cuts audio or a 1-d array of samples; {found}leave it out")
    return {
        name: _plan(source, name, ports[name], framing if name in framed else None, takes_chunks)
        for name, source in sources.items()
    }


def _holds_samples(source: Source, port: TokenType) -> bool:
    return source.is_audio or (source.row.size == 1 and port.size != 1)


def _plan(
    source: Source, name: str, port: TokenType, framing: Framing | None, takes_chunks: bool
) -> Feed:
    where = f"{source}: input {name!r} takes {port}"
    dtype = _dtype(where, source, port)
    if framing is not None:
        shape = _fit(where, "a frame", (framing.size,), port)
        return Feed(TokenType((), dtype), framing, shape)
    row = TokenType(source.row.shape, dtype)
    if not source.is_audio:
        return Feed(row, None, _fit(where, "a row", row.sizes, port))
    if takes_chunks and port.admits_shape((None,)):
        return Feed(row, None, None)
    raise InputError(
        f"{where}, but got audio with no frame size; add --frame {port.size or 'N'}, "
        "and --hop if the frames overlap"
    )


def _dtype(where: str, source: Source, port: TokenType) -> Any:
    given = source.row.dtype
    if port.dtype is object:
        return given
    if not port.is_array:
        raise InputError(f"{where}, but the file gives {given}; declare the input as an array")
    if given.kind != port.dtype.kind and not {given.kind, port.dtype.kind} <= set("iu"):
        remedy = "use a float input" if source.is_audio else f"scale it and save it as {port.dtype}"
        raise InputError(f"{where}, but the file gives {given}; {remedy}")
    return port.dtype


def _fit(where: str, what: str, given: tuple[int, ...], port: TokenType) -> tuple[int, ...]:
    """The shape in which a frame or a row enters the port."""
    if port.shape is None:
        return given
    size = math.prod(given)
    least = tuple(1 if n is None else n for n in port.shape)
    with_leading_axes = (*least[: max(0, len(least) - len(given))], *given)
    for shape in (with_leading_axes, (*least[:-1], size), least):
        if port.admits_shape(shape) and math.prod(shape) == size:
            return shape
    remedy = (
        "set --frame to the input's size" if what == "a frame" else "save one token in each row"
    )
    if not given:
        remedy = "cut the samples with --frame"
    raise InputError(
        f"{where}, but {what} has shape {given}; {remedy}"
        + ("" if port.is_fixed else ", or settle the input's shape with --shape")
    )
