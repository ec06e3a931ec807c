"""Run the example and SIGKILL it again and again: python -m tests.events.killing ADDRESS DATABASE

The program is compiled once, and each run is a fork, which spares it a second of starting up. The
feed grows before each run, so that none is killed with nothing to do. Prints the rows at each kill.
"""

import contextlib
import json
import os
import random
import signal
import sqlite3
import sys
import time
from pathlib import Path

import trio

from examples import anomalies

KILLS, DEVICES, MINUTES = 20, 12, 20


def start(program, job):
    if child := os.fork():
        return child
    try:
        trio.run(anomalies.watch, program, job, 0.002)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def rows(database):
    with contextlib.closing(sqlite3.connect(database, timeout=60)) as db:
        with contextlib.suppress(sqlite3.OperationalError):  # it has no tables yet
            return db.execute("select total(count) from progress").fetchone()[0]
    return 0


def wait_for_a_checkpoint(path, child):
    def version():
        return path.exists() and path.stat().st_mtime_ns

    earlier = version()
    while version() == earlier:
        assert os.waitpid(child, os.WNOHANG) == (0, 0), "it ended by itself"
        time.sleep(0.001)


def main(address, database):
    program, rng = anomalies.build(from_redis=True), random.Random(0)
    entries, found = anomalies.simulated(DEVICES, MINUTES), []
    share = len(entries) // (KILLS + 1)
    for number in range(KILLS):
        anomalies.publish(address, entries[number * share : (number + 1) * share])
        child = start(program, anomalies.Job(address, database))
        try:
            if rng.random() < 0.8:  # however slow the machine, most runs get somewhere
                wait_for_a_checkpoint(Path(f"{database}.checkpoint"), child)
            time.sleep(rng.uniform(0, 0.2) * rng.random())
        finally:
            os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        found.append(rows(database))
    anomalies.publish(address, entries[KILLS * share :])
    child = start(program, anomalies.Job(address, database, until_empty=True))
    assert os.waitpid(child, 0)[1] == 0
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
