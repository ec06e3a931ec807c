"""What a match promises, what the report says, and how today's policy meets recorded attempts."""

import dataclasses
import datetime as dt
import errno

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow, ops
from dataflow.recording import header
from dataflow.streams import snapshot
from tests.running import floats, graph_of, in_trio, objects, open_stream

pytestmark = pytest.mark.filterwarnings("ignore::dataflow.RecordingWarning")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.mcap"


def record(program, tokens, file, **options):
    try:
        return in_trio(lambda: program.run({"x": tokens}, record=file, **options))
    except df.NodeError as error:
        return error


class Handle:
    """It has no codec."""


def impure(function, **policy):
    return lambda *x: df.operator(pure=False, **policy)(function)(*x, name="ask")


@pytest.mark.parametrize(
    ("build", "token", "where"),
    [
        (lambda x: x, Handle(), "input:x"),
        (df.operator(lambda x: {"deep": [Handle()]}), 1, "lambda"),
        (lambda x: df.operator(lambda x: bool(x))(impure(lambda x: Handle())(x)), 1, "ask"),
        (lambda x: impure(lambda x: 1)(df.operator(lambda x: Handle())(x)), 1, "ask"),
    ],
    ids=["input", "output", "result", "request"],
)
def test_a_token_that_was_not_stored_is_no_match(build, token, where, file):
    record(objects(build), [token], file)
    report = df.replay(file, objects(build))
    assert (report.matches, report.divergence.node) == (False, where)
    assert "df.register_codec(Handle" in str(report)


@pytest.mark.parametrize("later", [False, True])
def test_a_parameter_that_was_not_stored_is_no_match(later, file):
    graph = df.Graph()
    token = graph.parameter("client", None, dtype=object)
    graph.output("y", df.operator(lambda x, client: x)(graph.input("x", dtype=object), token))
    program, given = df.compile(graph), {"client": Handle()}
    with program.open_static_stream(record=file, parameters={} if later else given) as stream:
        stream.set(**given if later else {})
        stream.step({"x": 1})
    assert df.replay(file, program).divergence.node == "parameter:client"


def test_a_class_that_is_not_defined_never_reaches_a_node(file):
    seen = []
    program = objects(df.operator(lambda x: seen.append(x) or 1))
    gone = dataclasses.make_dataclass("Gone", ["number"])
    record(program, [gone(1)], file)
    gone.__qualname__ = "Renamed"
    report = df.replay(file, program)
    assert (report.matches, len(seen), "Gone" in report.stale) == (False, 1, True)


def test_an_unstored_token_between_pure_nodes_is_named_and_judged_by_its_effects(file):
    program = objects(
        lambda x: df.operator(lambda x: bool(x))(df.operator(lambda x: Handle())(x, name="open"))
    )
    record(program, [1], file)
    report = df.replay(file, program)
    assert (report.matches, report.unchecked) == (True, ["open"])


def test_a_recording_with_nothing_in_it_is_no_match(file, tmp_path):
    program = objects(lambda x: flow.keep(x, df.operator(lambda x: bool(x))(x)))
    record(program, [], file)
    assert "nothing to compare" in df.replay(file, program).divergence.reason
    record(program, [0], tmp_path / "filtered")
    assert df.replay(tmp_path / "filtered", program).matches
    assert not df.replay(tmp_path / "filtered", objects(lambda x: x)).matches


def test_a_tolerance_loosens_the_floats_of_a_request_and_nothing_else(file):
    def program(gain=2.0, page=1, kind=float):
        request = df.operator(lambda x: {"level": kind(x * gain), "page": page})
        return objects(lambda x: impure(len)(request(x, name="request")))

    record(program(), [1.0], file)
    assert not df.replay(file, program(2.0 + 1e-9)).matches
    assert df.replay(file, program(2.0 + 1e-9), atol=1e-6).matches
    for other in program(300.0), program(page=2), program(kind=np.float32), program(kind=int):
        assert not df.replay(file, other, atol=1.5).matches
    found = df.replay(file, program(3.0), atol=1e-6).divergence
    assert (found.node, found.expected["level"], found.difference) == ("ask", 2.0, 1.0)


def test_nans_of_any_bits_are_equal(file):
    def program(nan):
        make = df.operator(lambda x: [np.float32([nan, x]), nan])
        return objects(lambda x: {"y": make(x), "z": impure(len)(make(x))})

    record(program(np.nan), [1], file)
    report = df.replay(file, program(-np.nan))
    assert (report.matches, report.unchecked, report.notes) == (True, [], [])


def test_other_numerics_are_compared_within_a_stated_tolerance(file, monkeypatch):
    def program(gain):
        return df.compile(
            graph_of(lambda x: impure(lambda x: float(x))(ops.multiply(x, gain, name="m"))), "numpy"
        )

    with monkeypatch.context() as patch:
        patch.setattr(header, "NUMERICS", 0)
        record(program(3.0), [1.0], file)
    report = df.replay(file, program(3.000001))
    assert (report.matches, report.unchecked) == (True, ["m"])
    assert "within rtol=0.0001, atol=1e-05" in str(report)
    assert not df.replay(file, program(3.01)).matches


def test_the_report_names_what_was_not_run_and_counts_no_copies(file):
    def program(answer):
        def build(x):
            reply = impure(lambda x: answer / x, fallback=lambda error, x: 0)(x)
            df.operator(outputs=())(print)(reply, name="store")
            return {"copied": reply, "made": df.operator(lambda x: str(x))(reply)}

        return objects(build)

    record(program(1), [1, 0, 2], file)
    report = df.replay(file, program(2))
    assert (report.matches, report.compared, report.requests) == (True, 3 + 1, 6)
    assert sorted(report.not_run) == ["ask", "store"]
    assert "the code of 'ask' has changed, and was not run" in str(report)


def test_a_parameter_has_its_present_default_unless_it_was_set(file, tmp_path):
    def program(gain, name="gain"):
        graph = df.Graph()
        graph.output("y", graph.input("x", ()) * graph.parameter(name, gain))
        return df.compile(graph, "numpy")

    async def under_a_supervisor():
        async with df.open_supervisor(program(2.0)) as supervisor:
            supervisor.set(gain=2.0)
            async with supervisor.open_stream(record=tmp_path / "shared") as stream:
                await stream.step({"x": 1.0})

    record(program(2.0), [1.0], file)
    assert df.replay(file, program(3.0)).outputs == {"y": [3]}
    record(program(2.0), [1.0], tmp_path / "own", parameters={"gain": 2.0})
    in_trio(under_a_supervisor)
    for name in "own", "shared":
        assert df.replay(tmp_path / name, program(3.0)).matches
        assert df.replay(tmp_path / name, program(2.0, "level")).divergence.node == "parameter:gain"


def test_output_that_was_never_read_is_compared_too(file):
    async def main():
        async with open_stream(objects(df.operator(lambda x: x)), record=file) as stream:
            await stream.send({"x": 1})
            await trio.sleep(1)

    in_trio(main)
    assert df.replay(file, objects(df.operator(lambda x: x))).matches
    assert df.replay(file, objects(df.operator(lambda x: -x))).divergence.actual == -1


@pytest.mark.parametrize("reads", [False, True])
def test_a_stream_that_is_left_replays_with_what_its_sinks_got(reads, file):
    def program(size=2):
        @df.operator(outputs=())
        async def store(batch):
            await trio.sleep(1)

        @df.operator(state=())
        class Farewell:
            def __call__(self, x):
                return x

            def flush(self):
                return "never given"

        return objects(lambda x: store(flow.window(x, size)) or Farewell()(x))

    async def main():
        async with open_stream(program(), record=file) as stream:
            for number in range(5):
                await (stream.step if reads else stream.send)({"x": number})

    in_trio(main)
    report = df.replay(file, program())
    assert (report.matches, report.requests > 1) == (True, True), str(report)
    assert not df.replay(file, program(3)).matches


class Throttled(OSError):
    def __init__(self, wait):
        super().__init__(errno.EAGAIN, "slow down", "/orders")
        self.wait, self.connection = wait, Handle()


def throttle(x):
    raise ExceptionGroup("both", [Throttled(dt.timedelta(x))]) from KeyError(x)


def test_a_fallback_gets_the_recorded_error_whole(file):
    def read(error, x):
        (inner,) = error.exceptions
        assert type(inner) is Throttled
        return str(error), repr(error.__cause__), inner.errno, inner.filename, inner.wait

    live = objects(impure(throttle, fallback=read)).run_static({"x": [2]})
    record(objects(impure(throttle)), [2], file)
    report = df.replay(file, objects(impure(throttle, fallback=read)))
    assert (report.mended, report.outputs) == (True, live)


def test_an_error_whose_text_cannot_be_had_does_not_fail_the_stream(file):
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    def ask(x):
        raise Mute

    program = objects(impure(ask, fallback=lambda error, x: isinstance(error, Mute)))
    assert record(program, [1], file) == {"y": [True]}
    assert df.replay(file, program).matches


def test_an_attempt_that_was_never_made_is_asked_for(file):
    record(objects(impure(lambda x: 1 / x)), [1, 0], file)
    retrying = objects(impure(lambda x: 1 / (x or 1), retries=1))
    report = df.replay(file, retrying)
    assert (report.matches, report.mended, report.divergence.inputs) == (False, False, [0])
    assert "attempt 2, whose result is not in the recording; name it in live=" in report.stale
    assert df.replay(file, retrying, live="ask").mended


def test_retries_that_are_removed_do_not_make_a_node_pure(file):
    answers = iter([None, 5])
    ask = lambda x: next(answers) + x  # noqa: E731
    record(objects(df.operator(retries=1, backoff=0)(ask)), [1], file)
    assert isinstance(df.replay(file, objects(df.operator(ask))).error.__cause__, TypeError)


def test_results_after_a_restart_that_differs_are_another_instances(file):
    class Session:
        def __call__(self, x):
            return 1 / x

    def program(restarts):
        options = {"pure": False, "restarts": restarts, "fallback": lambda error, x: 0}
        return objects(df.operator(**options)(Session)())

    record(program(2), [0, 1, 0, 2], file)
    assert [df.replay(file, program(count)).matches for count in (2, 3)] == [True, True]
    assert "another instance" in df.replay(file, program(0)).stale
    assert "used up its 1 restarts" in str(df.replay(file, program(1)).error)


def test_a_fallback_that_waits_is_run_only_if_it_has_changed(file):
    calls = []

    def program(default):
        async def ask_elsewhere(error, x):
            calls.append(await trio.sleep(0))
            return default

        return objects(impure(lambda x: 1 / x, fallback=ask_elsewhere))

    record(program(7), [0], file)
    assert (df.replay(file, program(7)).matches, len(calls)) == (True, 1)
    assert df.replay(file, program(8)).divergence.actual == 8


def test_a_generators_yields_meet_todays_policy(file):
    def program(**policy):
        failures = iter([True])

        @df.operator(**policy, concurrency=2, fallback=lambda error, x: "sorry")
        async def spell(word):
            if word == "ab" and next(failures, False):
                raise OSError
            for letter in word:
                await trio.sleep(5 if letter == "!" else 1)
                yield letter

        return objects(spell)

    record(program(retries=1), ["ab", "c!d", "e"], file)
    for policy in {"retries": 0}, {"retries": 1, "timeout": 3}, {"retries": 1, "timeout": 6}:
        live = in_trio(program(**policy).run, {"x": ["ab", "c!d", "e"]})
        report = df.replay(file, program(**policy))
        assert (report.outputs, report.matches) == (live, policy.get("timeout") == 6)


def test_a_streaming_node_and_a_flush_replay_and_count_their_input(file):
    @df.operator(streaming=True, restarts=1)
    async def invert(x):
        async for token in x:
            yield 1 / token

    @df.operator(pure=False)
    class Closing:
        def __call__(self, x):
            return x

        def flush(self):
            yield "end"

    def program(count):
        return objects(lambda x: Closing()(invert(flow.take(x, count))))

    live = record(program(3), [1, 0, 2, 4], file)
    assert df.replay(file, program(3)).outputs == live == {"y": [1, 0.5, "end"]}
    assert [df.replay(file, program(count)).matches for count in (2, 3, 4)] == [False, True, False]


def test_a_flight_recording_holds_the_tokens_of_a_call_that_began_before_it(file):
    def program(sign):
        @df.operator(fallback=lambda error, x, unit: (sign * x, unit))
        async def slow(x, unit):
            await trio.sleep(50)
            raise OSError

        return objects(
            lambda x, tick: {"y": slow(x, "EUR"), "z": df.operator(abs)(tick)}, ["x", "tick"]
        )

    async def main():
        async with open_stream(program(1), record=flight) as stream:
            await stream.send({"x": 7})
            for second in range(51):
                await stream.send({"tick": second})
                await trio.sleep(1)

    flight = df.FlightRecorder(file, seconds=10)
    in_trio(main)
    assert ((report := df.replay(flight.save(), program(1))).matches, report.requests) == (True, 0)
    assert df.replay(file, program(-1)).divergence.actual == (-7, "EUR")


def test_a_state_larger_than_a_flight_recorder_is_encoded_only_if_it_is_saved(file, monkeypatch):
    def build(x):
        total = flow.memorize(np.zeros(20_000, np.float32))
        return total.feed(total.previous + x)[0]

    dumps, dump = [], snapshot.dump
    monkeypatch.setattr(snapshot, "dump", lambda *given: dumps.append(1) or dump(*given))
    program, flight = df.compile(graph_of(build)), df.FlightRecorder(file, max_bytes=10_000)
    with program.open_static_stream(record=flight) as stream:
        for _ in range(500):
            stream.step({"x": 1.0})
    assert not dumps
    report = df.replay(flight.save(), program)
    assert (report.matches, report.outputs["y"][-1], len(dumps)) == (True, 500, 1)
    assert 30 < report.compared < 500


def test_a_change_beside_an_impure_node_in_a_body_is_no_match(file):
    def program(gain):
        def branch(x):
            return df.operator(shape=(), dtype="float32", pure=False)(lambda x: x)(x) * gain

        return df.compile(graph_of(lambda x: flow.cond(x > 0, branch, ops.negative, x)), "numpy")

    record(program(2.0), [1.0, -1.0], file)
    assert df.replay(file, program(2.0)).matches
    assert "its bodies have changed" in df.replay(file, program(3.0)).stale


def test_a_list_that_a_sink_fills_is_no_setting(file):
    def program(written):
        return objects(lambda x: df.operator(outputs=())(lambda x, to: to.append(x))(x, written))

    record(program(written := []), [1, 2], file)
    assert (df.replay(file, program(written)).matches, written) == (True, [1, 2])


def test_a_divergence_shows_the_firing_that_began_it(file):
    def program(factor):
        scale = df.operator(lambda x, unit: {"cents": x * (factor if x > 1 else 1)})
        return objects(lambda x: df.operator(lambda x: str(x))(scale(x, "EUR", name="scale")))

    record(program(1), [1, 2, 3], file)
    found = (report := df.replay(file, program(100))).divergence
    assert (found.node, found.firing) == ("scale", 1)
    assert (found.inputs, found.outputs) == ([2, "EUR"], [{"cents": 200}])
    assert "  it took 2, 'EUR'\n  it gave {'cents': 200}\noutput 'y' first" in str(report)


def test_a_difference_that_alters_nothing_is_noted_unless_its_node_is_there_for_an_effect(file):
    def program(note, peeks):
        def build(x):
            tagged = df.operator(lambda x: (x, note))(x, name="tag")
            df.operator(print)(tagged) if peeks else None
            return df.operator(lambda pair: pair[0])(tagged)

        return objects(build)

    record(program("a", peeks=True), [1], file)
    report = df.replay(file, program("b", peeks=False))
    assert (report.matches, "'tag' differs at firing 0" in report.notes[0]) == (True, True)
    assert df.replay(file, program("b", peeks=True)).divergence.node == "tag"


def test_watch_sees_each_firing(file, backend):
    def twice(x):
        yield from (x, x)

    def build(x):
        doubled = df.operator(shape=(), dtype="float32")(twice)(ops.negative(x, name="minus"))
        return impure(lambda pair: pair.sum())(flow.stack(doubled, 2, name="stack"))

    program, seen = df.compile(graph_of(build), backend), {}
    record(program, floats(3), file)

    def watch(node, number, inputs, outputs):
        seen[node, number] = [np.asarray(each).tolist() for each in (inputs, outputs)]

    df.replay(file, program, watch=watch)
    assert len(seen) == 4 * 3
    assert [seen[node, 2] for node in ("minus", "twice", "stack", "ask")] == [
        [[2], [-2]],
        [[-2], [-2, -2]],
        [[-2, -2], [[-2, -2]]],
        [[[-2, -2]], [-4]],
    ]
    with pytest.raises(KeyError, match="mine"):
        df.replay(file, program, watch=lambda *firing: {}["mine"])
