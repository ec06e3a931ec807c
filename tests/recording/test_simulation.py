"""`simulate` finds bugs that a plain run does not show, and passes once they are mended."""

import asyncio
import collections

import pytest
import trio

import dataflow as df
from dataflow import flow
from dataflow.testing import SimulationFailure, assert_schedule_invariant, simulate
from tests.running import graph_of, in_trio, objects

NUMBERS = {"x": range(1, 9)}


class Bank:
    def __init__(self):
        self.payments = []

    async def pay(self, order, key=None):
        await trio.sleep(0.1)
        if key is None or key not in self.payments:
            self.payments.append(order)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "found.mcap"


def found(program, check, file, feeds=NUMBERS, **options):
    """The failure, which a plain run must not show."""
    world = options.get("context", lambda: None)()
    outputs = in_trio(lambda: program.run(feeds, context=world))
    assert check is None or check(outputs, world) is not False
    with pytest.raises(SimulationFailure) as caught:
        simulate(program, feeds, check, record=file, **options)
    assert caught.value.recording == file
    return caught.value


def racing(mended):
    @df.operator
    async def create(x):
        await trio.sleep(0.01)
        return "created", x

    @df.operator
    async def update(x, *after):
        await trio.sleep(0.05)
        return "updated", x

    def build(x):
        created = create(x)
        return flow.merge(created, update(x, *[created] * mended))

    return objects(build)


def is_created_first(outputs, context):
    events = outputs["y"]
    return all(events.index(("created", x)) <= at for at, (_, x) in enumerate(events))


def test_a_race_at_a_merge(file):
    failure = found(racing(mended=False), is_created_first, file)
    ((order,),) = failure.feeds.values()
    assert f"where create({order}) is delayed by" in str(failure)
    assert ";" not in str(failure)
    report = df.replay(file, racing(mended=False))
    assert (report.matches, report.outputs["y"]) == (True, [("updated", order), ("created", order)])
    simulate(racing(mended=True), NUMBERS, is_created_first, runs=30)


def paying(mended, **policy):
    @df.operator(**{"retries": 2} | policy)
    async def pay(order, *, context):
        await context.pay(order, key=order if mended else None)
        return order

    return objects(pay)


def is_paid_once(outputs, bank):
    assert collections.Counter(bank.payments) == collections.Counter(outputs["y"])


@pytest.mark.parametrize(
    ("policy", "errors", "fate"),
    [({}, [ConnectionError], "raises ConnectionError()"), ({"timeout": 5}, [], "times out")],
)
def test_a_write_that_is_repeated_on_retry(policy, errors, fate, file):
    options = {"context": Bank, "errors": errors}
    failure = found(paying(False, **policy), is_paid_once, file, **options)
    ((order,),) = failure.feeds.values()
    assert f"where pay({order}) {fate} after its work.\n" in str(failure)
    assert isinstance(failure.__cause__, AssertionError)
    assert df.replay(file, paying(False, **policy)).matches
    assert "gives up after 1 of its 2" in str(df.replay(file, paying(False, **policy, retries=0)))
    simulate(paying(True, **policy), NUMBERS, is_paid_once, runs=30, **options)


def scoring(default):
    @df.operator(retries=2, fallback=lambda error, x: default)
    async def score(x):
        return {"score": x}

    return objects(lambda x: df.operator(lambda reply: reply["score"])(score(x), name="read"))


def test_a_fallback_of_the_wrong_type(file, replay):
    failure = found(scoring(0), None, file, errors=[OSError("down")])
    assert (len(failure.feeds["x"]), str(failure).count("raises OSError('down')")) == (1, 3)
    assert isinstance(replay(file, scoring(0), raises=TypeError).error, df.NodeError)
    assert replay(file, scoring({"score": 0})).outputs == {"y": [0]}
    simulate(scoring({"score": 0}), NUMBERS, errors=[OSError], runs=30)


def test_a_seed_gives_the_same_runs():
    def seen(seed):
        runs = []
        simulate(racing(False), NUMBERS, lambda outputs: runs.append(outputs), runs=12, seed=seed)
        return runs

    assert seen(1) == seen(1) != seen(2)
    assert len(set(map(repr, seen(1)))) > 6


@pytest.mark.parametrize("node", ["ask", "store"])
def test_an_error_that_no_policy_meets_is_found_unless_its_node_is_spared(node, file):
    ask, store = df.operator(lambda x, context: x), df.operator(outputs=())(lambda x: None)
    program = objects(lambda x: store(ask(x, name="ask"), name="store"))
    failure = found(program, None, file, errors={node: [OSError]})
    assert (failure.__cause__.node, len(failure.feeds["x"])) == (node, 1)
    simulate(program, NUMBERS, errors={"ask": []}, runs=10)


def test_a_check_of_the_whole_input_keeps_it_whole(file):
    def check(outputs, context):
        return outputs["y"] == list(range(1, 9))

    dropping = df.operator(pure=False, fallback=lambda error, x: df.NOTHING)(lambda x: x)
    failure = found(objects(dropping), check, file, errors=[OSError])
    assert (failure.feeds, str(failure).count("raises")) == ({"x": list(range(1, 9))}, 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_fails_after_it_has_yielded(is_async, file):
    def twice(x, context):
        yield from (x, x)

    async def twice_later(x):
        yield x
        yield x

    node = df.operator(fallback=lambda error, x: df.NOTHING)(twice_later if is_async else twice)
    failure = found(objects(node), lambda got, _: len(got["y"]) % 2 == 0, file, errors=[OSError])
    assert df.replay(file, objects(node)).outputs["y"] == failure.feeds["x"]


def test_a_lock_that_an_error_leaves_held_is_found(file):
    @df.operator(retries=1)
    async def take(x, *, context):
        await context.acquire()
        return x

    release = df.operator(lambda x, context: context.release())
    options = {"context": lambda: trio.Semaphore(1), "errors": {"take": [OSError]}}
    with pytest.raises(SimulationFailure, match=r"the calls of \['take'\] never end"):
        simulate(objects(lambda x: release(take(x))), NUMBERS, record=file, **options)


def test_it_runs_asyncio_nodes_in_virtual_time_and_from_within_a_loop(file):
    @df.operator(timeout=7200, fallback=lambda error, x: -x)
    async def wait(x):
        await asyncio.sleep(3000)
        return x

    graph = df.Graph(loop="asyncio")
    graph.output("y", wait(graph.input("x", dtype=object)))

    async def main():
        simulate(graph, NUMBERS, lambda outputs: min(outputs["y"], default=1) > 0, record=file)

    with pytest.raises(SimulationFailure, match="times out"):
        trio.run(main)


def test_a_plain_run_that_fails_is_said_to(file):
    file.write_text("someone's")
    with pytest.raises(SimulationFailure, match="ZeroDivisionError.*\n.*in a plain run") as caught:
        simulate(objects(df.operator(lambda x: 1 / (x - 3))), NUMBERS, record=file)
    assert (caught.value.recording.name, file.read_text()) == ("found-2.mcap", "someone's")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": Bank()}, "a function that makes one for each run, got Bank"),
        ({"errors": ConnectionError}, "errors= takes a list"),
        ({"errors": [UnicodeDecodeError]}, "with no arguments"),
        ({"errors": {"pai": [OSError]}}, "did you mean 'pay'"),
        ({"check": lambda: None}, r"function of \(outputs\)"),
        ({"runs": 0}, "runs="),
        ({"feeds": {"z": [1]}}, "tokens for each input"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(df.DataflowError, match=message):
        simulate(paying(True), **{"feeds": NUMBERS} | options)


def test_schedule_invariance_sees_a_race_of_async_nodes_and_compares_any_object():
    with pytest.raises(AssertionError, match="depend on the schedule.*where create.* is delayed"):
        assert_schedule_invariant(racing(mended=False), NUMBERS)
    shared = object()
    assert_schedule_invariant(graph_of(df.operator(lambda x: [shared])), NUMBERS, trials=2)
