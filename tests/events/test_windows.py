import functools
import math
import operator
import random
from datetime import UTC, datetime, timedelta, timezone
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from tests.running import WAYS, graph_of, objects

MINUTE = timedelta(minutes=1)


def windowed(*, keyed=True, reads_late=True, capacity=64, **options):
    def build(x, t, k):
        windows, late = flow.time_window(x, time=t, key=k if keyed else None, **options)
        return {"windows": windows} | ({"late": late} if reads_late else {})

    return objects(build, "xtk", capacity=capacity)


def feeds(events):
    return {name: [event[n] for event in events] for n, name in enumerate("xtk")}


def at(*times):
    """Events whose tokens are their own times."""
    return feeds([(time, time, None) for time in times])


def brute_force(events, *, size=None, hop=None, gap=None, lateness=0, reduce=None, max_jump=None):
    """Each window, after the number of the event that closes it; and the late tokens."""
    greatest, kept, late, levels = -math.inf, [], [], []
    for number, (x, time, key) in enumerate(events):
        is_wild = False
        if max_jump is not None and time - greatest > max_jump:
            following = [time - each[1] for each in events[number + 1 : number + 2]]
            if greatest == -math.inf:
                is_wild = any(lead > max_jump for lead in following)
            else:
                is_wild = not any(abs(lead) <= max_jump for lead in following)
        if is_wild or time < greatest - lateness:
            late.append(x)
        else:
            kept.append((x, time, key))
            greatest = max(greatest, time)
        levels.append(greatest - lateness)
    spans = set()
    for _, time, key in kept:
        if gap is None:
            near = range(int((time - size) // hop) - 1, int(time // hop) + 2)
            spans |= {(key, n * hop, n * hop + size) for n in near}
        elif not any(k == key and time - gap < t < time for _, t, k in kept):
            end = time + gap
            for later in sorted(t for _, t, k in kept if k == key and t > time):
                end = later + gap if later < end else end
            spans.add((key, time, end))
    windows = []
    for key, start, end in spans:
        inside = [n for n, (_, t, k) in enumerate(kept) if k == key and start <= t < end]
        if tokens := [kept[n][0] for n in inside]:
            value = tokens if reduce is None else functools.reduce(reduce, tokens)
            due = next((n for n, level in enumerate(levels) if level >= end), len(events))
            windows.append(((end, inside[0]), due, (key, start, end, value)))
    return [(due, window) for _, due, window in sorted(windows)], late


def decay(so_far, x):
    """Neither associative nor commutative, so any other order or grouping shows."""
    return 0.9 * so_far + x


def random_case(seed):
    rng = random.Random(seed)
    unit, size = rng.choice([1, 1, 0.25]), rng.randint(1, 12)
    options = rng.choice(
        [{"size": size, "hop": size}, {"size": size, "hop": rng.randint(1, size)}, {"gap": size}]
    )
    options |= {"lateness": rng.choice([0, 3, 10, 40])}
    options |= {"max_jump": 25} if rng.random() < 0.3 else {}
    options = {name: unit * each for name, each in options.items()}
    now, spread, keys, events = rng.randint(-50, 50), rng.choice([0, 4, 30]), rng.randint(1, 4), []
    for _ in range(rng.randint(0, 70)):
        now += rng.choice([0, 1, 1, 2, 5]) + (60 if rng.random() < 0.03 else 0)
        wild = rng.choice([-999, 999, 9999]) if "max_jump" in options and rng.random() < 0.1 else 0
        time = now - rng.randint(0, spread) + wild
        events.append((rng.random(), unit * time, rng.randrange(keys)))
    return rng, events, options | {"reduce": rng.choice([None, operator.add, decay])}


@pytest.mark.parametrize("first", range(0, 240, 80))
def test_windows_equal_a_brute_force_count_for_any_chunking_and_across_snapshots(first):
    for seed in range(first, first + 80):
        rng, events, options = random_case(seed)
        due, late = brute_force(events, **options)
        expected = {"windows": [window for _, window in due], "late": late}
        program = windowed(capacity=rng.choice([1, 3, 64]), **options)
        way = rng.choice(list(WAYS))
        assert WAYS[way](program, feeds(events)) == expected, (seed, way)

        found, state, cuts = [], None, sorted(rng.choices(range(len(events) + 1), k=3))
        for start, stop in zip([0, *cuts], cuts, strict=False):
            with program.open_static_stream(restore=state) as stream:
                for number in range(start, stop):
                    found.append(stream.step(dict(zip("xtk", events[number], strict=True))))
                    if "max_jump" not in options:  # which gives some a token later
                        assert found[-1]["windows"] == [w for n, w in due if n == number], seed
                state = stream.snapshot()
        found.append(program.run_static(feeds(events[cuts[-1] :]), restore=state))
        assert {name: [t for out in found for t in out[name]] for name in expected} == expected, (
            seed
        )


def test_a_window_is_a_named_tuple_and_needs_no_key():
    (window,) = windowed(keyed=False, size=10).run_static(at(12, 15))["windows"]
    assert isinstance(window, flow.Window)
    assert window._asdict() == {"key": None, "start": 10, "end": 20, "value": [12, 15]}


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_arrays_give_the_tokens_times_and_keys(backend):
    graph = df.Graph()
    x, time = graph.input("x", (2,)), graph.input("t", (), "float64")
    key = graph.input("k", (), "int64")
    windows, late = flow.time_window(x * 2, time=time / 1000, key=key, size=1, reduce=np.maximum)
    graph.output("windows", windows)
    graph.output("late", late + 1)
    events = [([1, 5], 1100.0, 7), ([3, 2], 1900.0, 7), ([9, 9], 1200.0, 8)]
    out = df.compile(graph, backend).run_static(feeds(events))
    ((key, start, end, value),) = out["windows"]
    assert (type(key), key, start, end, value.tolist()) == (int, 7, 1, 2, [6, 10])
    assert [token.tolist() for token in out["late"]] == [[19, 19]]


def test_a_constant_counts_the_events():
    program = objects(lambda x: flow.time_window(1, time=x, size=5, reduce=operator.add)[0])
    assert [w.value for w in program.run_static({"x": [0, 1, 4, 5]})["y"]] == [3, 1]


@pytest.mark.parametrize(("size", "hop"), [(0.1, 0.1), (0.3, 0.1), (0.25, 0.1), (1 / 3, 1 / 3)])
def test_a_fraction_places_each_token_by_the_bounds_that_are_given(size, hop):
    times = sorted({each for n in range(-30, 200) for each in (n / 10, n * 0.1, n / 3, n * hop)})
    windows = windowed(size=size, hop=hop).run_static(at(*times))["windows"]
    for window in windows:
        assert window.value == [time for time in times if window.start <= time < window.end]
    assert {time for window in windows for time in window.value} == set(times)
    assert float(3 * Fraction(str(hop))) in [window.start for window in windows]


def test_nanoseconds_since_1970_stay_exact():
    start = 1_800_000_000_000_000_000
    out = windowed(size=1e9, lateness=1e3).run_static(at(start, start - 1, start - 1001))
    assert [w.value for w in out["windows"]] == [[start - 1], [start]]
    assert out["late"] == [start - 1001]


def test_datetimes_give_datetimes():
    noon = datetime(2026, 3, 1, 12)
    times = noon, noon + 4 * MINUTE, np.datetime64("2026-03-01T12:09:00.000000000")
    windows = windowed(gap=5 * MINUTE).run_static(at(*times))["windows"]
    spans = [(noon, noon + 9 * MINUTE), (noon + 9 * MINUTE, noon + 14 * MINUTE)]
    assert [(window.start, window.end) for window in windows] == spans


def test_an_hour_that_the_clocks_repeat_is_two_windows_in_utc():
    twice = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    india = datetime(2026, 10, 25, 7, 15, tzinfo=timezone(timedelta(hours=5.5)))
    program = windowed(size=60 * MINUTE)
    with program.open_static_stream() as stream:
        stream.step({"x": "a", "t": twice, "k": None})
        state = stream.snapshot()
    rest = feeds([("b", twice.replace(fold=1), None), ("c", india, None)])
    assert [(w.start, w.value) for w in program.run_static(rest, restore=state)["windows"]] == [
        (datetime(2026, 10, 25, 0, tzinfo=UTC), ["a"]),
        (datetime(2026, 10, 25, 1, tzinfo=UTC), ["b", "c"]),
    ]


@pytest.mark.parametrize("options", [{"size": 4, "hop": 2}, {"gap": 5}])
def test_a_reduction_in_place_changes_no_other_window_or_reader(options):
    def build(x, t):
        windows, _ = flow.time_window(x, time=t, reduce=operator.iadd, **options)
        return {"windows": windows, "x": x}

    out = objects(build, "xt").run_static({"x": [["a"], ["b"]], "t": [2, 3]})
    assert {tuple(window.value) for window in out["windows"]} == {("a", "b")}
    assert out["x"] == [["a"], ["b"]]


@pytest.mark.parametrize("options", [{"size": 10**6}, {"gap": 5, "lateness": 10**6}])
def test_with_reduce_a_window_holds_one_value(options):
    sizes = []
    with windowed(reduce=operator.add, **options).open_static_stream() as stream:
        for time in range(1000, 1600):
            stream.step({"x": 1, "t": time, "k": "a"})
            sizes += [len(stream.snapshot())] if time % 300 == 299 else []
    assert sizes[1] - sizes[0] < 8


def test_a_session_beside_others_that_never_all_close_holds_few_tokens():
    sizes = []
    with windowed(gap=3, lateness=20, reduce=operator.add).open_static_stream() as stream:
        for time in range(1000, 1600):
            stream.step({"x": 1, "t": time, "k": "a"})
            stream.step({"x": 1, "t": time // 5 * 5 + 15, "k": "a"})
            sizes += [len(stream.snapshot())] if time % 300 == 299 else []
    assert sizes[1] < 1.2 * sizes[0]


def test_an_unread_late_token_names_the_time_that_moved_the_watermark():
    times = 1, 12, 9999, 13, 14
    message = "token at 13 is late.*token at 9999 moved the watermark to 9997.*lateness= to 9986"
    with pytest.raises(df.NodeError, match=f"{message}.*max_jump=") as failure:
        windowed(reads_late=False, size=10, lateness=2).run_static(at(*times))
    assert [window.value for window in failure.value.outputs["windows"]] == [[1], [12]]
    assert windowed(size=10, lateness=2).run_static(at(*times))["late"] == [13, 14]
    assert windowed(reads_late=False, size=10, lateness=9986).run_static(at(*times))["windows"]
    assert windowed(size=10, max_jump=100).run_static(at(*times))["late"] == [9999]


@pytest.mark.parametrize(
    ("times", "late"),
    [
        ((9999, 1, 2), [9999]),
        ((1, 9999, 2), [9999]),
        ((1, 2, 9999), [9999]),
        ((1, 2, 9999, 99999, 3), [9999, 99999]),
        ((1, 2, 500, 501, 502), []),
        ((9999,), []),
    ],
)
def test_a_lone_wild_time_is_late_and_a_feed_that_moves_on_is_followed(times, late):
    out = windowed(size=10, max_jump=50).run_static(at(*times))
    assert out["late"] == late
    assert [t for window in out["windows"] for t in window.value] == [
        time for time in times if time not in late
    ]


def test_an_unread_wild_token_fails_the_stream():
    with pytest.raises(df.NodeError, match="at 9999 is more than max_jump=50.*nothing reads"):
        windowed(reads_late=False, size=10, max_jump=50).run_static(at(1, 2, 9999, 3))


NAIVE = datetime(2026, 1, 1)


@pytest.mark.parametrize(
    ("size", "time", "key", "message"),
    [
        (10, math.nan, "a", "a finite time, got nan"),
        (10, -math.inf, "a", "a finite time, got -inf"),
        (10, np.array(math.nan), "a", "a finite time"),
        (10, "12", "a", "a number or a datetime, got the str '12'"),
        (10, None, "a", "a number or a datetime, got the NoneType"),
        (10, True, "a", "a number or a datetime, got the bool"),
        (10, NAIVE, "a", "that is a number.*give the durations as timedeltas"),
        (10, np.float32(1.8e9), "a", "as float32.*use int64 or float64"),
        (0.1, 1e300, "a", "a float can tell 0.1 apart"),
        (10, 1, ["a"], r"a key that can be hashed, got the list \['a'\]"),
        (10, 1, np.zeros(2), r"an array of shape \(2,\)"),
        (10, 1, ("a", math.nan), "a key that equals itself"),
        (MINUTE, 1, "a", "that is a datetime.*give the durations as numbers"),
        (MINUTE, np.datetime64("NaT", "s"), "a", "a finite time"),
        (MINUTE, NAIVE.replace(tzinfo=UTC), "a", r"no zone, like those before it, got 2026.*\+00"),
    ],
)
def test_a_bad_time_or_key_is_named(size, time, key, message):
    events = [(0, NAIVE if size is MINUTE else 0, "a"), (1, time, key)]
    with pytest.raises(df.NodeError, match=f"'time_window'.*firing 1.*{message}"):
        windowed(size=size).run_static(feeds(events))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either size="),
        ({"size": 5, "gap": 5}, "either size="),
        ({"hop": 5, "gap": 5}, "either size="),
        ({"size": 0}, "size= to be more than 0"),
        ({"gap": timedelta(0)}, "gap= to be more than 0"),
        ({"size": 5, "max_jump": 0}, "max_jump= to be more than 0"),
        ({"size": 5, "lateness": -1}, "lateness= to be a finite number"),
        ({"size": math.nan}, "size= to be a finite number"),
        ({"size": "5s"}, "size= to be a finite number"),
        ({"size": 5, "hop": 6}, "hop <= size"),
        ({"size": MINUTE, "lateness": 5}, "a timedelta for size= and a number for lateness="),
        ({"size": 10**9, "hop": 1}, "1,000,000,000 windows, and at most 1,000,000"),
        ({"size": 5, "max_windows": 0}, "max_windows="),
        ({"size": 5, "reduce": sum}, "such as operator.add"),
        ({"size": 5, "reduce": len}, "such as operator.add"),
        ({"size": 5, "reduce": "sum"}, "such as operator.add"),
        ({"size": 5, "time": lambda event: event["t"]}, "time= takes a value of the graph"),
        ({"size": 5, "key": "device"}, "key= takes a value of the graph"),
    ],
)
def test_bad_options_are_refused_as_the_node_is_made(options, message):
    with pytest.raises(df.GraphError, match=message):
        objects(lambda x: flow.time_window(x, **{"time": x} | options)[0])


def test_types_that_cannot_be_times_or_keys_are_refused():
    with pytest.raises(df.GraphError, match="time= must be one number"):
        graph_of(lambda x: flow.time_window(x, time=x, size=5)[0], (3,))
    with pytest.raises(df.GraphError, match="time= must be a datetime"):
        graph_of(lambda x: flow.time_window(x, time=x, size=MINUTE)[0])
    with pytest.raises(df.GraphError, match="key= must be one value"):
        graph_of(lambda x: flow.time_window(x, time=x[0], key=x, size=5)[0], (3,))


@pytest.mark.parametrize("options", [{"size": 10}, {"gap": 10}])
def test_open_windows_have_a_limit_and_closed_ones_do_not_count(options):
    program = windowed(max_windows=3, **options)
    passing = feeds([(1, 20 * (n // 3), n) for n in range(30)])
    assert len(program.run_static(passing)["windows"]) == 30
    with pytest.raises(df.NodeError, match="firing 3.*at most 3 open windows.*max_windows="):
        program.run_static(feeds([(1, 0, n) for n in range(4)]))


def test_a_state_goes_on_under_other_limits_and_opens_no_window_again():
    with windowed(size=10, max_jump=50).open_static_stream() as stream:
        given = [stream.step({"x": t, "t": t, "k": None})["windows"] for t in (1, 12, 100)]
        state = stream.snapshot()
    assert given == [[], [(None, 0, 10, [1])], []]
    out = windowed(size=10, lateness=500, max_windows=9).run_static(at(2, 13), restore=state)
    assert ([w.value for w in out["windows"]], out["late"]) == ([[12, 13], [100]], [2])


@pytest.mark.parametrize("other", [{"size": 0.25}, {"gap": 0.5}, {"size": 0.5, "reduce": max}])
def test_a_state_fits_no_other_windows(other):
    with windowed(size=0.5).open_static_stream() as stream:
        state = stream.snapshot()
    with pytest.raises(df.InputError, match="does not fit"):
        windowed(**other).open_static_stream(restore=state)


def test_a_reset_forgets_the_windows_and_the_watermark():
    with windowed(size=10).open_static_stream() as stream:
        stream.step({"x": "old", "t": 500, "k": 1})
        stream.reset()
        stream.step({"x": "new", "t": 1, "k": 1})
        assert stream.finish() == {"windows": [(1, 0, 10, ["new"])], "late": []}


def test_a_recording_replays_and_tells_other_windows(tmp_path):
    events = feeds([(n, NAIVE + (n - n % 3 * 2) * MINUTE, n % 2) for n in range(30)])
    options = {"lateness": 2 * MINUTE, "reduce": operator.add}
    windowed(size=5 * MINUTE, **options).run_static(events, record=tmp_path / "run.mcap")
    assert df.replay(tmp_path / "run.mcap", windowed(size=5 * MINUTE, **options)).matches
    assert not df.replay(tmp_path / "run.mcap", windowed(size=6 * MINUTE, **options)).matches


@pytest.mark.parametrize(("reduce", "value"), [(None, [NAIVE]), (max, NAIVE)])
def test_a_saved_graph_keeps_its_windows(reduce, value, tmp_path):
    graph = graph_of(
        lambda x: flow.time_window(x, time=x, gap=MINUTE, reduce=reduce)[0], None, object
    )
    df.save(graph, tmp_path / "graph.onnx")
    out = df.compile(df.load(tmp_path / "graph.onnx")).run_static({"x": [NAIVE]})
    assert out == {"y": [(None, NAIVE, NAIVE + MINUTE, value)]}
