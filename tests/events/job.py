"""A small job from a source class to SQLite, whose parts can be made to fail."""

import asyncio
import contextlib
import json
import operator
import random
import sqlite3

import attrs
import trio

import dataflow as df
from dataflow import flow


class Crash(Exception):
    pass


@attrs.define
class World:
    """A stream's context. Its feed is the numbers up to `length`, and then its end or a silence."""

    database: str = attrs.field(converter=str)
    length: int = 60
    ends: bool = True
    risk: float = 0.0
    rng: random.Random = attrs.Factory(random.Random)

    def may_crash(self):
        if self.rng.random() < self.risk:
            raise Crash

    def connect(self):
        connection = sqlite3.connect(self.database, check_same_thread=False)
        connection.executescript(
            "pragma synchronous = off; create table if not exists rows (sink, token);"
            "create table if not exists counts (sink primary key, count)"
        )
        return connection

    def rows(self, sink="rows"):
        with contextlib.closing(self.connect()) as connection:
            found = connection.execute("select token from rows where sink = ?", [sink])
            return [json.loads(token) for (token,) in found]


async def pause(seconds):
    if trio.lowlevel.in_trio_task():
        await trio.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


class Numbers:
    def read(self, position, *, context):
        context.may_crash()
        start = position or 0
        stop = min(start + context.rng.randint(0, 7), context.length)
        if start == context.length and context.ends:
            return None
        return list(range(start, stop)), stop


class AsyncNumbers(Numbers):
    async def read(self, position, *, context):
        await pause(3600 if position == context.length and not context.ends else 0.0005)
        return Numbers.read(self, position, context=context)


class Table:
    def __init__(self, sink="rows"):
        self.sink = sink

    def open(self, *, context):
        self.connection = context.connect()

    def committed(self):
        query = "select count from counts where sink = ?"
        return (self.connection.execute(query, [self.sink]).fetchone() or [0])[0]

    def commit(self, tokens, count, *, context):
        with self.connection:
            rows = [(self.sink, json.dumps(token)) for token in tokens]
            self.connection.executemany("insert into rows values (?, ?)", rows)
            context.may_crash()
            self.connection.execute("replace into counts values (?, ?)", [self.sink, count])
        context.may_crash()

    def close(self):
        self.connection.close()


class AsyncTable(Table):
    async def commit(self, tokens, count, *, context):
        await pause(0.0005)
        Table.commit(self, tokens, count, context=context)


KINDS = {
    "plain": (df.operator(Numbers), df.operator(Table)),
    "blocking": (df.operator(blocking=True)(Numbers), df.operator(blocking=True)(Table)),
    "async": (df.operator(AsyncNumbers), df.operator(AsyncTable)),
}


@df.operator
def thrice(number):
    for part in range(3):
        yield number, part


@df.operator
async def stamped(pair, *, context):
    """It gives another token each time that it is run."""
    await pause(0)
    return *pair, context.rng.random()


def job(kind="async", *, size=10, **options):
    source, sink = KINDS[kind]
    graph = df.Graph("job")
    number = graph.include(source()(name="numbers"))
    windows, _ = flow.time_window(number, time=number, size=size, reduce=operator.add)
    sink("sums")(windows, name="sums")
    sink("rows")(flow.merge(stamped(thrice(number)), thrice(number)), name="rows")
    return df.compile(graph, "numpy", **{"capacity": 2} | options)


def check_complete(world):
    length = world.length
    sums = [[None, n, n + 10, sum(range(n, min(n + 10, length)))] for n in range(0, length, 10)]
    assert world.rows("sums") == (sums if world.ends else sums[:-1])
    pairs = [[number, part] for number in range(length) for part in range(3)]
    assert [row for row in world.rows() if len(row) == 2] == pairs
    assert [row[:2] for row in world.rows() if len(row) == 3] == pairs
