"""Watch a feed of devices' readings, and keep the results in SQLite, each exactly once.

    python examples/anomalies.py simulate redis://127.0.0.1:6379
    python examples/anomalies.py run redis://127.0.0.1:6379 results.db

readings -> parse -> a recurrent model for each device -> anomalies, and a summary of each minute

With no broker, name a file of JSON Lines in place of the address. Stop it in any way and run it
again: it goes on from results.db.checkpoint. Redis needs `pip install redis`.
"""

import contextlib
import importlib
import json
import math
import random
import signal
import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import trio

import dataflow as df
from dataflow import flow

STREAM, BATCH, THRESHOLD = "readings", 500, 6.0
TABLES = {
    "minutes": "device, start, count, mean, worst_score",
    "anomalies": "device, time, value, score",
    "late": "device, time, value, score",
    "rejected": "entry, reason",
}


class Job(NamedTuple):
    """A stream's context."""

    source: str
    database: Path
    until_empty: bool = False


def connect_to_redis(address: str) -> Any:
    return importlib.import_module("redis").Redis.from_url(address)


@df.operator(blocking=True, retries=8)
class RedisEntries:
    """Its position is the id of the last entry."""

    def open(self, *, context: Job) -> None:
        self.redis = connect_to_redis(context.source)

    def read(self, position: bytes | None, *, context: Job) -> tuple[list[str], Any] | None:
        found = self.redis.xread({STREAM: position or "0"}, count=BATCH, block=200)
        if not found:
            return None if context.until_empty else ([], position)
        ((_, entries),) = found
        texts = [fields.get(b"json", b"").decode(errors="replace") for _, fields in entries]
        return texts, entries[-1][0]

    def close(self) -> None:
        self.redis.close()


@df.operator(blocking=True)
class FileLines:
    """Its position is an offset in bytes."""

    def read(self, position: int | None, *, context: Job) -> tuple[list[str], int] | None:
        with open(context.source, "rb") as file:
            file.seek(position or 0)
            lines = file.readlines(64 * BATCH)
            texts = [line.decode("utf-8-sig", errors="replace").strip() for line in lines]
            return (list(filter(None, texts)), file.tell()) if lines else None


@df.operator(blocking=True)
class Table:
    """The rows and their count go in one transaction, so no crash can part them."""

    def __init__(self, table: str) -> None:
        self.table = table

    def open(self, *, context: Job) -> None:
        self.db = sqlite3.connect(context.database, timeout=60)

    def committed(self) -> int:
        found = self.db.execute("select count from progress where sink = ?", [self.table])
        return int((found.fetchone() or [0])[0])

    def commit(self, rows: list[tuple[Any, ...]], count: int) -> None:
        with self.db:
            places = ", ".join("?" * len(rows[0]))
            self.db.executemany(f"insert into {self.table} values ({places})", rows)
            self.db.execute("replace into progress values (?, ?)", [self.table, count])

    def close(self) -> None:
        self.db.close()


@df.operator(
    outputs={"device": None, "time": None, "value": {"shape": (), "dtype": "float64"}, "bad": None}
)
def parse(entry: str) -> tuple[Any, ...]:
    """A bad entry is set aside. If it failed the stream, it would do so again at each start."""
    try:
        fields = json.loads(entry)
        device, time = fields["device"], datetime.fromisoformat(fields["time"])
        value = fields["value"]
        if not (isinstance(device, str) and device.encode()):  # SQLite takes no lone surrogate
            raise ValueError("the device has no name")
        if time.tzinfo is None or not 1970 <= time.year < 9999:
            raise ValueError("the time has no zone, or no likely year")
        if type(value) not in (int, float) or not abs(value) < 1e100:
            raise ValueError("the value is no finite number")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        return df.NOTHING, df.NOTHING, df.NOTHING, (entry, f"{type(error).__name__}: {error}")
    return device, time.astimezone(UTC), float(value), df.NOTHING


def surprise(value: df.Value) -> Any:
    """How far a reading is from its forecast, in units of that device's usual error.

    The state is a level, a trend and that error, which all adapt quickly at first. The first ten
    readings score 0. Any function of values would do here, such as a GRU from `df.load_onnx`.
    """
    level, trend, usual, seen = (flow.memorize(np.float64(0)) for _ in range(4))
    count = seen.feed(seen.previous + 1)
    forecast = np.where(count > 1, level.previous + trend.previous, value)
    error = value - forecast
    score = np.where(count > 10, np.abs(error) / np.maximum(usual.previous, 1e-9), 0)
    # A spike must not drag the forecast along, or the next good reading would be an anomaly too.
    trusted = error * THRESHOLD / np.maximum(score, THRESHOLD)
    level.feed(forecast + np.maximum(1 / count, 0.3) * trusted)
    trend.feed(trend.previous + 0.03 * trusted)
    usual.feed(usual.previous + np.maximum(1 / count, 0.02) * (np.abs(error) - usual.previous))
    return score


@df.operator(outputs=("all", "anomalies"))
def scored(device: str, time: datetime, value: Any, score: Any) -> tuple[Any, Any]:
    row = device, time.isoformat(), float(value), float(score)
    return row, row if score > THRESHOLD else df.NOTHING


@df.operator
def summary(window: flow.Window) -> tuple[Any, ...]:
    *_, values, scores = zip(*window.value, strict=True)
    mean = math.fsum(values) / len(values)
    return window.key, window.start.isoformat(), len(values), mean, max(scores)


def build(*, from_redis: bool) -> df.Program:
    graph = df.Graph("anomalies")
    source: Any = RedisEntries() if from_redis else FileLines()
    entries = graph.include(source())
    device, time, value, bad = parse(entries)
    _, score = flow.keyed(surprise, value, key=device)
    rows, anomalies = scored(device, time, value, score)
    minutes, late = flow.time_window(
        rows,
        time=time,
        key=device,
        size=timedelta(minutes=1),
        lateness=timedelta(seconds=20),
        max_jump=timedelta(hours=1),
    )
    for table, tokens in zip(TABLES, (summary(minutes), anomalies, late, bad), strict=True):
        sink: Any = Table(table)
        sink(tokens, name=table)
    return df.compile(graph)


async def watch(program: df.Program, job: Job, checkpoint_every: float | None = None) -> None:
    """Until the feed ends, or Ctrl-C. Leaving the stream cleanly writes a last checkpoint."""
    with contextlib.closing(sqlite3.connect(job.database)) as db:
        db.execute("pragma journal_mode = wal")
        for table, columns in (TABLES | {"progress": "sink primary key, count"}).items():
            db.execute(f"create table if not exists {table} ({columns})")
    async with (
        df.open_supervisor(program) as supervisor,
        supervisor.open_stream(
            context=job, checkpoint=f"{job.database}.checkpoint", checkpoint_every=checkpoint_every
        ) as stream,
    ):
        with trio.CancelScope() as scope, on_signals(scope):
            await stream.finish()


@contextlib.contextmanager
def on_signals(scope: trio.CancelScope) -> Iterator[None]:
    token = trio.lowlevel.current_trio_token()
    earlier = {
        number: signal.signal(number, lambda *_: token.run_sync_soon(scope.cancel))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def simulated(devices: int, minutes: int) -> list[str]:
    """A reading every 5 s. Each device's link has its own delay, and a few things go wrong."""
    rng, start, arrivals = random.Random(0), datetime(2026, 1, 1, tzinfo=UTC), []
    for number in range(devices):
        usual, delay = rng.uniform(20, 80), rng.uniform(0, 15)
        for second in range(number % 5, 60 * minutes, 5):
            spike = 15 if rng.random() < 0.002 else 0
            value = usual + 3 * math.sin(second / 200 + number) + rng.uniform(-0.5, 0.5) + spike
            clock_error = 86_400 if rng.random() < 0.0005 else 0
            entry = {
                "device": f"pump {number}",
                "time": (start + timedelta(seconds=second + clock_error)).isoformat(),
                "value": None if rng.random() < 0.003 else round(value, 2),
            }
            arrivals.append((second + delay + (60 if rng.random() < 0.001 else 0), entry))
    return [json.dumps(entry) for _, entry in sorted(arrivals, key=lambda arrival: arrival[0])]


def publish(address: str, entries: list[str]) -> None:
    with connect_to_redis(address) as redis, redis.pipeline(transaction=False) as pipeline:
        for entry in entries:
            pipeline.xadd(STREAM, {"json": entry})
        pipeline.execute()


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("source")
@click.option("--devices", default=200)
@click.option("--minutes", default=10)
def simulate(source: str, devices: int, minutes: int) -> None:
    """Put made-up readings in Redis, or in a new file."""
    entries = simulated(devices, minutes)
    if "://" in source:
        publish(source, entries)
    else:
        with open(source, "x") as file:
            file.writelines(f"{entry}\n" for entry in entries)
    print(f"{len(entries)} readings")


@main.command()
@click.argument("source")
@click.argument("database", type=Path)
@click.option("--until-empty", is_flag=True, help="End the job for good once Redis has no more.")
def run(source: str, database: Path, until_empty: bool) -> None:
    """Work through the readings, from wherever the last run stopped."""
    try:
        trio.run(watch, build(from_redis="://" in source), Job(source, database, until_empty))
    except df.DataflowError as error:
        raise click.ClickException(str(error)) from None
    with contextlib.closing(sqlite3.connect(database)) as db:
        for table in TABLES:
            print(table, *db.execute(f"select count(*) from {table}").fetchone())
        for entry, reason in db.execute("select * from rejected limit 1"):
            click.echo(f"The first entry in `rejected` is {entry!a:.200}: {reason!a}", err=True)


if __name__ == "__main__":
    main()
