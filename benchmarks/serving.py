"""`python -m benchmarks.serving`: how many real-time Silero streams one core serves.

Each server is a process on the last core, and the clients are on the first. All is on loopback. A
stream sends 32 ms of 16-bit PCM in each WebSocket message, and gets a JSON message for each.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import resource
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection as Pipe
from typing import Any

import attrs
import click
import numpy as np
import psutil

from benchmarks.models import HOP, RATE, SIZE, silero
from benchmarks.serving_client import PERIOD, TEXT, Connection, Played, audio_frames, frame, play

LONGEST_DELAY = 0.1
MOST_STREAMS = 3000
TRIAL = audio_frames(round(3 / PERIOD))
_SEARCH_TRIALS = 8
_IDLE_SECONDS = 2
_CORES = sorted(os.sched_getaffinity(0))


@attrs.frozen
class Server:
    process: psutil.Process
    port: int

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def wait_until_quiet(self) -> None:
        for _ in range(40):
            before = self.cpu_seconds()
            time.sleep(0.15)
            if self.cpu_seconds() - before < 0.02:
                return

    def trial(self, streams: int) -> tuple[Played, float]:
        """Also its processor time for each message."""
        self.wait_until_quiet()
        started: list[float] = []
        played = play(self.port, streams, TRIAL, lambda: started.append(self.cpu_seconds()))
        return played, (self.cpu_seconds() - started[0]) / max(1, sum(map(len, played.heard)))


@contextlib.contextmanager
def started(*words: object) -> Iterator[Server]:
    environment = {name: value for name, value in os.environ.items() if name != "DATAFLOW_TOKEN"}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-m", *map(str, words)],
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            preexec_fn=lambda: os.sched_setaffinity(0, _CORES[-1:]),
        ) as process,
    ):
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                log.seek(0)
                sys.exit(log.read().decode())
            yield Server(psutil.Process(process.pid), int(line.rpartition(b":")[2]))
        finally:
            process.kill()


def ours(
    streams: int = MOST_STREAMS, idle: float = 60
) -> contextlib.AbstractContextManager[Server]:
    model = f"--frame {SIZE} --hop {HOP} --rate {RATE} --state stateN:state --set sr={RATE}"
    server = f"--port 0 --max-streams {streams} --idle {idle}"
    return started("dataflow", "serve", silero().path, *model.split(), *server.split())


class Search:
    """It doubles until a trial fails, and then bisects. One failure may be noise, so two count."""

    def __init__(self, name: str, server: Server) -> None:
        self.name, self._server = name, server
        self.held, self._failed, self._doubt = 0, MOST_STREAMS + 1, False
        self._next = 200
        self.p99 = self.cost = float("nan")

    def step(self) -> None:
        streams = self._next
        played, cost = self._server.trial(streams)
        print(f"  {self.name:<9}{streams:5} streams: {_delays(played)}", flush=True)
        if played.p99 < LONGEST_DELAY:
            self.held, self.p99, self.cost, self._doubt = streams, played.p99, cost, False
        elif streams * cost < 0.9 * PERIOD and not self._doubt:  # the core was not full
            self._doubt = True
            return
        else:
            self._failed, self._doubt = streams, False
        self._next = max(1, min(2 * streams, (self.held + self._failed) // 2))


def _delays(played: Played) -> str:
    if not np.isfinite(played.p99):
        return "falls behind"
    return f"median {1e3 * np.median(played.delays):.1f} ms, p99 {1e3 * played.p99:.1f} ms"


def _values(heard: list[bytes]) -> list[float]:
    return [json.loads(message)["data"][0][0] for message in heard]


def capacity() -> int:
    print(f"The most streams with a 99th-percentile delay under {1e3 * LONGEST_DELAY:.0f} ms:")
    with ours() as mine, started("benchmarks.serving_peer") as peer:
        answers = [_values(play(each.port, 1, TRIAL[:20]).heard[0]) for each in (mine, peer)]
        np.testing.assert_allclose(answers[0], answers[1], atol=1e-4)
        us, them = searches = Search("dataflow", mine), Search("FastAPI", peer)
        for _ in range(_SEARCH_TRIALS):
            for search in searches:
                search.step()
    for each in searches:
        print(
            f"{each.name}: {each.held} streams, p99 {1e3 * each.p99:.0f} ms, "
            f"{1e6 * each.cost:.0f} us of processor time for each message"
        )
    ratio = us.held / max(1, them.held)
    print(f"{ratio:.2f}x the streams")
    return us.held


def _misbehave(port: int, seconds: float, report: Pipe) -> None:
    """Clients that vanish, send garbage or never read, one after another."""
    reset, stalled, count = struct.pack("ii", 1, 0), [], 0
    garbage = [frame(TEXT, b'{"type": '), frame(TEXT, b"\xff\xfe"), b"\xff" * 64, TRIAL[0][:500]]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        connection, count = Connection(port, receive_buffer=1024), count + 1
        connection.socket.sendall(b"".join(TRIAL[:8]))
        if count % 3 == 0:
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
            connection.close()
        else:
            connection.socket.sendall(garbage[count % 4] if count % 3 == 1 else b"".join(TRIAL))
            stalled.append(connection)
        time.sleep(0.03)
    time.sleep(_IDLE_SECONDS + 1)
    report.send(count)


def _knock(port: int, seconds: float, report: Pipe) -> None:
    waits, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        with contextlib.closing(Connection(port)) as connection:
            waits.append((connection.answer().get("code"), time.perf_counter() - start))
        time.sleep(0.02)
    report.send(waits)


def _beside(server: Server, streams: int, work: Callable[..., None]) -> tuple[Played, Any]:
    """A trial, with another process at work for most of it."""
    mine, theirs = multiprocessing.Pipe()
    arguments = server.port, 0.8 * len(TRIAL) * PERIOD, theirs
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    played = play(server.port, streams, TRIAL, process.start)
    theirs.close()
    result = mine.recv()
    process.join()
    return played, result


def bad_clients(streams: int) -> None:
    print(f"{streams} streams beside clients that vanish, stop reading or send garbage:")
    with ours(idle=_IDLE_SECONDS) as server:
        calm, _ = server.trial(streams)
        server.wait_until_quiet()
        print(f"  alone: {_delays(calm)}; then {_footprint(server)}")
        for _ in range(4):
            played, count = _beside(server, streams, _misbehave)
            server.wait_until_quiet()
            same = "unchanged" if played.heard == calm.heard else "CHANGED"
            print(f"  {count} bad: results {same}, {_delays(played)}; then {_footprint(server)}")


def _footprint(server: Server) -> str:
    time.sleep(1.2)  # it gives memory back once a second
    return f"{server.process.memory_info().rss / 2**20:.1f} MiB, {server.process.num_fds()} files"


def over_the_limit(streams: int) -> None:
    with ours(streams) as server:
        played, waits = _beside(server, streams, _knock)
    refused = [seconds for code, seconds in waits if code == 1013]
    print(
        f"At a limit of {streams} streams: {len(refused)} of {len(waits)} more were refused, in a "
        f"median of {1e3 * statistics.median(refused):.1f} ms; the admitted had {_delays(played)}"
    )


@click.command(help=__doc__)
@click.option("--streams", type=click.IntRange(1, MOST_STREAMS), help="Skip the search.")
def main(streams: int | None) -> None:
    os.sched_setaffinity(0, _CORES[:1])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    load = streams or max(1, round(0.7 * capacity()))
    bad_clients(load)
    over_the_limit(load)


if __name__ == "__main__":
    main()
