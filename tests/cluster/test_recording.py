"""A stream that moves from worker to worker leaves one recording. The workers are simulated."""

import functools
import json
import random

import pytest

import dataflow as df
from dataflow.cluster import WorkerError, log
from tests.cluster.simulation import at_random, simulated
from tests.cluster.test_resuming import (
    SEEDS,
    History,
    fed,
    picky,
    poisoned,
    python_graph,
    read_all,
)
from tests.random_graphs import random_recipe
from tests.recording.graphs import is_faithful, meddle_at_random
from tests.running import bits, objects, rounds

pytestmark = pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.mcap"


def is_subsequence(some, every):
    """An interrupt drops the tokens that wait on the driver, which the recording still has."""
    rest = iter(every)
    return all(token in rest for token in some)


def run_through_deaths(on, program, tokens, meddle, deaths, **options):
    """What was read, and how many workers it took."""

    async def main():
        async with simulated(on, program, workers=1, loses_answer=deaths) as supervisor:
            async with supervisor.open_stream(**options) as stream:
                read = await read_all(on, stream, tokens, lambda: meddle(stream), pause=0.002)
            return read, len(supervisor.cluster.actors)

    return on(main)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_graphs_replay(seed, backend, file, on_trio):
    recipe, rng = random_recipe(seed), random.Random(seed)
    program = df.compile(recipe.graph(), backend, capacity=2)
    paths = [node.path for node in recipe.graph().nodes]
    meddle = functools.partial(meddle_at_random, rng, recipe, paths)
    deaths = at_random(rng, 0.7, spared=3)
    read, _ = run_through_deaths(
        on_trio, program, rounds(recipe.feeds()), meddle, deaths, record=file
    )
    report = df.replay(file, program)
    assert (is_faithful(report, recipe), report.cut_short, report.same_program) == (
        True,
        False,
        True,
    )
    assert all(
        is_subsequence(bits(read)[name], each) for name, each in bits(report.outputs).items()
    )


@pytest.mark.parametrize("whole", [True, False], ids=["file", "flight"])
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_firings_that_run_again_are_recorded_once(seed, whole, file, on_trio, monkeypatch):
    monkeypatch.setattr(log, "KEYFRAME_BYTES", 1 << 16 if seed % 2 else 1)
    program, rng = df.compile(python_graph(), capacity=2), random.Random(seed)
    record = file if whole else df.FlightRecorder(file, seconds=0.2)

    def meddle(stream):
        match rng.randrange(40):
            case 0:
                stream.set(gain=rng.randrange(9))
            case 1 | 2:
                stream.reset(rng.choice(["slow", "spread"]))
            case 3:
                stream.interrupt("spread")

    deaths, options = at_random(rng, 0.3), {"record": record, "context": 10}
    _, workers = run_through_deaths(on_trio, program, fed(range(3)), meddle, deaths, **options)
    report = df.replay(file if whole else record.save(), program)
    assert (report.matches, report.cut_short, workers > 3) == (True, False, True), str(report)


@pytest.mark.parametrize(
    ("node", "bad", "error"), [(picky, 0, df.NodeError), (poisoned, "poison", WorkerError)]
)
def test_a_flight_recorder_writes_when_its_stream_fails(node, bad, error, file, on):
    program, flight = objects(lambda x: History()(node(x))), df.FlightRecorder(file)

    async def main():
        async with simulated(on, program) as supervisor:
            async with supervisor.open_stream(record=flight) as stream:
                await stream.step({"x": 1})
                with pytest.raises(error):
                    await stream.step({"x": bad})
                assert flight.saved == [file]

    on(main)
    report = df.replay(file, program)
    assert (report.matches, report.outputs, flight.saved) == (True, {"y": [(1,)]}, [file])
    assert (report.cut_short, report.error is None) == (error is WorkerError,) * 2


def test_a_trace_goes_on_across_workers(tmp_path, on):
    async def main():
        async with simulated(on, objects(lambda x: History()(x))) as supervisor:
            async with supervisor.open_stream(trace=tmp_path / "trace.json") as stream:
                for token in range(3):
                    await stream.step({"x": token})
                    supervisor.cluster.kill(stream.worker)

    on(main)
    spans = [e for e in json.loads((tmp_path / "trace.json").read_text()) if e["ph"] == "X"]
    assert [span["args"]["firing"] for span in spans] == [0, 1, 2]


def test_a_stream_that_does_not_open_leaves_no_recording(file, tmp_path, on):
    with objects(lambda x: History()(x)).open_static_stream() as other:
        foreign = other.snapshot()

    async def main():
        async with simulated(on, objects(lambda x: x)) as supervisor:
            for options in ({"restore": foreign}, {"trace": tmp_path}):
                with pytest.raises(df.InputError, match="does not fit|trace to a new file"):
                    await supervisor.open_stream(record=file, **options).__aenter__()

    on(main)
    assert list(tmp_path.iterdir()) == []
