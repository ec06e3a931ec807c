"""Streams that stay open from round to round of a race, for models that are slow to prepare."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import trio

import dataflow as df
from dataflow.graph.types import Array

Feeds: TypeAlias = Mapping[str, Array]
_T = TypeVar("_T")


def program_of(
    path: Path,
    shapes: Mapping[str, tuple[int | None, ...]],
    then: Callable[[df.Value], df.Value] = lambda value: value,
    **options: Any,
) -> df.Program:
    """From the model's inputs to its first output, `y`."""
    model, graph = df.load_onnx(path, **options), df.Graph(path.stem)
    inputs: dict[str, Any] = {
        name: graph.input(name, dims, model.inputs[name].dtype) for name, dims in shapes.items()
    }
    outputs = model(**inputs)
    graph.output("y", then(outputs[0] if isinstance(outputs, tuple) else outputs))
    return df.compile(graph)


class Service:
    """Calls into a supervisor from the thread that runs the race."""

    def __init__(self, supervisor: Any) -> None:
        self._supervisor = supervisor

    @contextlib.contextmanager
    def streams(self, count: int) -> Iterator[list[Any]]:
        managers = [self._supervisor.open_stream() for _ in range(count)]
        try:
            yield [trio.from_thread.run(manager.__aenter__) for manager in managers]
        finally:
            for manager in managers:
                trio.from_thread.run(manager.__aexit__, None, None, None)

    def step(self, streams: Sequence[Any], feeds: Sequence[Sequence[Feeds]]) -> list[list[Array]]:
        """Each stream takes its own steps, in a task of its own."""
        results: list[list[Array]] = [[] for _ in streams]

        async def one(number: int) -> None:
            for each in feeds[number]:
                results[number] += (await streams[number].step(each))["y"]

        async def together() -> None:
            async with trio.open_nursery() as nursery:
                for number in range(len(streams)):
                    nursery.start_soon(one, number)

        trio.from_thread.run(together)
        return results


def with_service(program: df.Program, work: Callable[[Service], _T], threads: int = 1) -> _T:
    async def main() -> _T:
        async with df.open_supervisor(program, threads=threads) as supervisor:
            return await trio.to_thread.run_sync(work, Service(supervisor))

    return trio.run(main)
