import contextlib
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
import trio
from click.testing import CliRunner

from examples import anomalies
from tests.events import killing
from tests.shared import ROOT


@pytest.fixture
def redis_address(tmp_path):
    search = os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv/redis/bin")])
    if (server := shutil.which("redis-server", path=search)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    command = [server, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept connections" in line for line in process.stdout)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


def tables(database):
    with contextlib.closing(sqlite3.connect(database, timeout=60)) as db:
        return {name: db.execute(f"select * from {name}").fetchall() for name in anomalies.TABLES}


def command(*arguments):
    result = CliRunner().invoke(anomalies.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The tables of one whole run, from a file."""
    folder = tmp_path_factory.mktemp("unbroken")
    source, database = folder / "readings.jsonl", folder / "results.db"
    command("simulate", source, "--devices", killing.DEVICES, "--minutes", killing.MINUTES)
    assert "minutes 240\n" in command("run", source, database)
    return tables(database)


def test_each_reading_is_accounted_for_and_the_spikes_are_found(unbroken):
    entries = list(map(json.loads, anomalies.simulated(killing.DEVICES, killing.MINUTES)))
    assert all(unbroken.values())
    counted = sum(count for _, _, count, _, _ in unbroken["minutes"])
    assert counted + len(unbroken["late"]) + len(unbroken["rejected"]) == len(entries)
    seen, spikes = {}, []
    for entry in (each for each in entries if each["value"] is not None):
        values = seen.setdefault(entry["device"], [])
        if len(values) >= 10 and entry["value"] > min(values[-10:]) + 10:
            spikes.append((entry["device"], entry["time"]))
        values.append(entry["value"])
    assert [row[:2] for row in unbroken["anomalies"]] == spikes


def test_killed_at_20_random_moments_it_ends_with_the_tables_of_an_unbroken_run(
    unbroken, redis_address, tmp_path
):
    arguments = "-m", "tests.events.killing", redis_address, tmp_path / "results.db"
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    rows_at_the_kills = json.loads(done.stdout)
    assert len(rows_at_the_kills) == 20
    assert len(set(rows_at_the_kills)) > 3
    assert tables(tmp_path / "results.db") == unbroken
    assert not list(tmp_path.glob(".*.part"))


def test_sigterm_suspends_it_with_its_windows_open(unbroken, redis_address, tmp_path):
    entries, database = anomalies.simulated(killing.DEVICES, killing.MINUTES), tmp_path / "r.db"
    anomalies.publish(redis_address, entries[:1000])

    def terminate():
        while not (tmp_path / "r.db.checkpoint").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate, daemon=True).start()
    job = anomalies.Job(redis_address, database)
    trio.run(anomalies.watch, anomalies.build(from_redis=True), job, 0.05)
    anomalies.publish(redis_address, entries[1000:])
    command("run", redis_address, database, "--until-empty")
    assert tables(database) == unbroken


def test_a_file_as_windows_saves_it_is_read_and_bad_lines_are_set_aside(tmp_path):
    good = {"device": "é\xa0'); drop table late", "time": "2026-01-01T01:00:30+01:00", "value": 2}
    changes = {"time": "2026-01-01 00:00:30"}, {"value": "2"}, {"value": 1e999}, {"device": ["a"]}
    bad = [
        "[1]",
        "{",
        "{}",
        json.dumps(good | {"device": "\ud800"}),
        *(json.dumps(good | change) for change in changes),
    ]
    lines = [json.dumps(good, ensure_ascii=False), "", *bad, json.dumps(good | {"value": 3.0})]
    (tmp_path / "r.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    command("run", tmp_path / "r.jsonl", tmp_path / "r.db")
    found = tables(tmp_path / "r.db")
    assert found["minutes"] == [(good["device"], "2026-01-01T00:00:00+00:00", 2, 2.5, 0)]
    assert [entry for entry, _ in found["rejected"]] == bad
