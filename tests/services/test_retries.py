"""Which errors are tried again, and when."""

import datetime
import itertools
import re
import threading

import pytest

import dataflow as df
from dataflow import testing
from tests.running import objects


class Response:
    def __init__(self, status):
        self.status, self.connection = status, threading.Lock()


class HttpError(Exception):
    """Like a client's, it holds something that no recording can."""

    def __init__(self, status):
        super().__init__(f"status {status}")
        self.response, self.status = Response(status), status


def service(statuses, calls=None, **policy):
    """Each token's calls get these statuses in turn."""
    calls = [] if calls is None else calls

    @df.operator(**{"retries": 3, "backoff": 0.001} | policy)
    async def get(x):
        calls.append(x)
        if (status := statuses[x][calls.count(x) - 1]) != 200:
            raise HttpError(status)
        return "ok"

    return objects(get)


STATUSES = {"flaky": [503, 429, 200], "missing": [404], "down": [500] * 4}


def status_of(error, x):
    return error.status


def test_only_the_errors_that_it_picks_are_tried_again(run):
    calls = []
    program = service(STATUSES, calls, retry_if=lambda e: e.status != 404, fallback=status_of)
    assert run(program, {"x": list(STATUSES)}) == {"y": ["ok", 404, 500]}
    assert [calls.count(x) for x in STATUSES] == [3, 1, 4]


def gaps(on, **policy):
    times = []

    @df.operator(**{"retries": 2} | policy, fallback=lambda error, x: None)
    async def failing(x):
        times.append(on.now())
        raise ConnectionResetError("busy")

    on(lambda: on.run(objects(failing), {"x": [1]}))
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (120, [120] * 2),
        (datetime.timedelta(seconds=7), [7, 7]),
        (0, [0, 0]),
        (-3.0, [0, 0]),
        (None, []),
    ],
)
def test_it_may_give_the_delay(on, answer, expected):
    assert gaps(on, retry_if=lambda error: answer) == pytest.approx(expected)


def test_it_may_be_classes_or_give_anything_true(on):
    tests = ConnectionError, (KeyError, OSError), KeyError, lambda e: re.match("busy", str(e))
    assert [len(gaps(on, retry_if=each)) for each in tests] == [2, 2, 0, 2]


def test_a_plain_function_waits_the_delay_without_holding_the_loop(on):
    answers = iter([0, 1])
    node = df.operator(lambda x: x / next(answers), retries=1, backoff=0, retry_if=lambda e: 1000)
    assert on(lambda: on.run(objects(node), {"x": [3]})) == {"y": [3]}


def test_backoff_doubles_to_its_bound_and_repeats_on_a_virtual_clock(on):
    delays = gaps(on, retries=8, backoff=1)
    bounds = [1, 2, 4, 8, 16, 30, 30, 30]
    assert all(most / 2 <= each <= most for each, most in zip(delays, bounds, strict=True))
    assert gaps(on, retries=8, backoff=1) == delays


def test_streams_that_fail_together_do_not_retry_together(on):
    times = []

    @df.operator(retries=1, backoff=1, fallback=lambda error, x: None)
    async def failing(x):
        times.append(on.now())
        raise ConnectionError

    program = objects(failing)
    on(lambda: on.gather(*[lambda: on.run(program, {"x": [1]})] * 50))
    assert (len(set(times[:50])), len(set(times[50:]))) == (1, 50)
    assert times[-1] - times[50] > 0.4


@pytest.mark.parametrize(
    ("retry_if", "message"),
    [
        (lambda e: e.code, "raised AttributeError.* given HttpError"),
        (lambda e: "3", "returned '3'"),
        (lambda e: float("nan"), "returned nan"),
        (lambda e: e.response.code, "raised AttributeError"),
    ],
)
def test_a_fault_in_it_is_not_hidden(retry_if, message, tmp_path):
    program = service(STATUSES, retry_if=retry_if, fallback=status_of)
    with pytest.raises(df.NodeError, match=message):
        program.run_static({"x": ["flaky"]}, record=tmp_path / "a.mcap")
    report = df.replay(tmp_path / "a.mcap", program)
    assert report.matches
    assert re.search(message, str(report.error))


def test_what_cannot_pick_errors_is_refused():
    async def awaited(error):
        return True

    for wrong in 503, (), (KeyError, 1), KeyboardInterrupt, awaited, lambda: True:
        with pytest.raises(df.GraphError, match="retry_if= takes a plain function"):
            df.operator(abs, retries=1, retry_if=wrong)
    with pytest.raises(df.GraphError, match="give retries="):
        df.operator(abs, retry_if=KeyError)


TRANSIENT = {429, 500, 503}


def test_replay_asks_todays_function(tmp_path, monkeypatch):
    file = tmp_path / "a.mcap"
    program = service(STATUSES, retry_if=lambda e: e.status in TRANSIENT, fallback=status_of)
    program.run_static({"x": list(STATUSES)}, record=file)
    assert df.replay(file, program).matches
    monkeypatch.setitem(globals(), "TRANSIENT", {503, 500})
    assert "gives up after 2 of its 3" in str(df.replay(file, program))
    monkeypatch.setitem(globals(), "TRANSIENT", {404, 429, 500, 503})
    assert "would make attempt 2" in str(df.replay(file, program))


@pytest.mark.parametrize(
    "retry_if",
    [lambda e: e.response.status != 404, lambda e: getattr(e.response, "status", 404) != 404],
)
def test_its_recorded_answer_stands_where_it_reads_what_was_not_stored(retry_if, tmp_path):
    file, copy = tmp_path / "a.mcap", tmp_path / "b.mcap"
    program = service(STATUSES, retry_if=retry_if, fallback=status_of)
    out = program.run_static({"x": list(STATUSES)}, record=file)
    report = df.replay(file, program, redact=lambda part: part, record=copy)
    assert (report.matches, report.outputs) == (True, out)
    more = service(STATUSES, retry_if=retry_if, fallback=status_of, retries=4)
    assert "would make attempt 5" in str(df.replay(file, more))
    other = service(STATUSES, retry_if=lambda e: e.response.status > 499, fallback=status_of)
    assert "retry_if= has changed" in df.replay(file, other).stale


def test_simulation_finds_an_error_that_is_not_retried(tmp_path):
    program = objects(df.operator(abs, retries=2, retry_if=ConnectionError))
    testing.simulate(program, {"x": [1, 2]}, errors=[ConnectionError], runs=20)
    with pytest.raises(AssertionError, match="raises KeyError"):
        testing.simulate(program, {"x": [1, 2]}, errors=[KeyError], record=tmp_path / "a.mcap")
