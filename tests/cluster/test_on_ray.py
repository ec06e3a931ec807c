"""On a real local Ray, whose workers are killed with SIGKILL."""

import contextlib
import dataclasses
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import ray
import soundfile

import dataflow as df
from dataflow import cluster
from dataflow.cluster.pool import WorkerPool
from tests.cli.conftest import dataflow  # noqa: F401 - a fixture
from tests.events.job import World, check_complete, job
from tests.generation.programs import chat, ids_of, read
from tests.loops import On
from tests.running import bits, graph_of, joined, objects
from tests.server.serving import eventually
from tests.shared import CLIP, packaged_silero
from tests.test_memorize_in_meta_operator import accumulate

pytestmark = pytest.mark.usefixtures("local_ray")
SPEECH = soundfile.read(CLIP, dtype="float32")[0]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def speech_graph():
    @dataclasses.dataclass(frozen=True)
    class Turn:
        frame: int
        talking: bool

    @df.operator(state=("frame", "talking"))
    class Turns:
        frame, talking = 0, False

        def __call__(self, speech, *, context):
            self.frame += 1
            if self.frame == context:
                die()
            if self.talking != (speech.item() > 0.5):
                self.talking = not self.talking
                yield Turn(self.frame, self.talking)

    graph = df.Graph("vad")
    silero = df.load_onnx(packaged_silero(), state={"stateN": "state"}, constants={"sr": 16000})
    speech = silero(df.signal.frame(graph.input("audio", (None,)), 576, 512)[None])
    graph.output("speech", speech)
    graph.output("turns", Turns()(speech))
    return graph


def test_live_streams_keep_their_bits_through_a_kill_a_drain_and_a_killer():
    on, program, results = On("trio"), df.compile(speech_graph()), {}
    clips = {n: np.array_split(SPEECH[n * 4000 :][:80_000], 60) for n in range(8)}

    async def by_steps(supervisor, n, context=None):
        async with supervisor.open_stream(context=context) as stream:
            steps = []
            for count, chunk in enumerate(clips[n]):
                steps.append(await stream.step({"audio": chunk}))
                if (n, count) == (0, 20):
                    (pid,) = (w.pid for w in supervisor.workers if w.number == stream.worker)
                    os.kill(pid, signal.SIGKILL)
                elif (n, count) == (0, 40):
                    await supervisor.drain(stream.worker)
            results[n] = joined(program, [*steps, await stream.finish()])

    async def duplex(supervisor, n):
        async def send():
            for chunk in clips[n]:
                await stream.send({"audio": chunk})
                await on.sleep(0.002)
            await stream.end()

        async def read(name):
            results.setdefault(n, {})[name] = [token async for token in stream.read(name)]

        async with supervisor.open_stream() as stream:
            await on.gather(send, *(functools.partial(read, name) for name in program.outputs))

    async def killer(supervisor):
        with pytest.raises(cluster.WorkerError, match="has killed 2 workers"):
            await by_steps(supervisor, 7, context=30)

    async def main():
        async with cluster.open_supervisor(program, workers=2) as supervisor:
            assert len({worker.pid for worker in supervisor.workers} - {os.getpid()}) == 2
            ways = [functools.partial([by_steps, duplex][n % 2], supervisor, n) for n in range(5)]
            await on.gather(*ways)
            await on.gather(
                functools.partial(killer, supervisor),
                *(functools.partial(by_steps, supervisor, n) for n in (5, 6)),
            )

    on(main, virtual=False)
    assert sorted(results) == list(range(7))
    for n, outputs in results.items():
        expected = program.run_static({"audio": clips[n]})
        assert outputs.pop("turns") == expected.pop("turns") != []
        assert bits(outputs) == bits(expected)


def test_a_stopped_worker_is_killed_and_its_stream_goes_on_in_one_recording(tmp_path):
    program = df.compile(graph_of(accumulate), "numpy")

    async def main():
        async with cluster.open_supervisor(program, workers=1, worker_timeout=4) as supervisor:
            async with supervisor.open_stream(record=tmp_path / "run.mcap") as stream:
                await stream.step({"x": 1.0})
                (worker,) = supervisor.workers
                os.kill(worker.pid, signal.SIGSTOP)
                assert await stream.step({"x": 2.0}) == {"y": [3]}
                return worker.pid

    assert eventually(functools.partial(has_ended, On("trio")(main, virtual=False)))
    report = df.replay(tmp_path / "run.mcap", program)
    assert (report.matches, report.cut_short, report.outputs) == (True, False, {"y": [1, 3]})


def has_ended(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def test_async_nodes_under_asyncio_on_a_cluster_that_is_joined(tmp_path):
    (tmp_path / "service.py").write_text(
        """
import asyncio, sys
import dataflow as df
from dataflow import cluster

@df.operator
async def later(x):
    await asyncio.sleep(0.05)
    return x + 1

async def main():
    graph = df.Graph()
    graph.output("y", later(graph.input("x", dtype=object)))
    async with cluster.open_supervisor(df.compile(graph), sys.argv[1], workers=1) as supervisor:
        async with supervisor.open_stream() as stream:
            print(await stream.step({"x": 1}))

asyncio.run(main())
"""
    )
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-W", "error", tmp_path / "service.py", address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "{'y': [2]}\n"), done.stderr


def test_a_module_that_workers_lack_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    exec("def same(x): return x", vars(module))

    async def main():
        async with cluster.open_supervisor(objects(df.operator(module.same)), workers=1):
            pass

    with pytest.raises(cluster.ClusterError, match="could not start.*'only_here'"):
        On("trio")(main, virtual=False)


def meet(folder):
    """Wait for another worker to do the same."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < 2:
        time.sleep(0.01)
    return os.getpid()


def test_workers_run_their_jobs_at_the_same_time(local_ray, tmp_path):
    with contextlib.closing(WorkerPool(local_ray, lambda: meet, workers=2)) as pool:
        pids = {pid for _, pid in pool.run([tmp_path] * 2, on_loss=print)}
    assert pids == {int(path.name) for path in tmp_path.iterdir()}


def stop_once(job):
    """The first worker stops itself, and the next takes longer than one may be silent."""
    path, seconds = job
    if not path.exists():
        path.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(seconds)
    return os.getpid()


def test_a_job_runs_again_if_its_worker_hangs_but_may_take_its_time(
    local_ray, tmp_path, monkeypatch
):
    monkeypatch.setattr("dataflow.cluster.pool.SILENCE_SECONDS", 3)
    job, lost = (tmp_path / "pid", 3.5), []
    with contextlib.closing(WorkerPool(local_ray, lambda: stop_once, workers=1)) as pool:
        ((_, pid),) = pool.run([job], on_loss=lost.append)
    stopped = int(job[0].read_text())
    assert (lost, type(pid)) == ([job], int)
    assert eventually(lambda: has_ended(stopped))


MODEL = """
import os, signal
import dataflow as df

@df.operator(shape=(1, 1))
def fragile(speech, audio):
    is_first = audio[0, -1] == 0.25 and not os.path.exists("killed")
    if os.getpid() != {driver} and (is_first or audio[0, -1] == 0.5):
        open("killed", "a").close() if is_first else None
        os.kill(os.getpid(), signal.SIGKILL)
    return speech

graph = df.Graph()
silero = df.load_onnx("silero.onnx", state={{"stateN": "state"}}, constants={{"sr": 16000}})
frames = df.signal.frame(graph.input("audio", (None,), sample_rate=16000), 576, 512)[None]
graph.output("speech", fragile(silero(frames), frames))
"""


def test_many_files_survive_a_kill_and_a_bad_file_fails_alone(dataflow):  # noqa: F811
    shutil.copy(packaged_silero(), "silero.onnx")
    Path("model.py").write_text(MODEL.format(driver=os.getpid()))
    Path("in").mkdir()
    for n in range(5):
        soundfile.write(f"in/{n}.wav", SPEECH[n * 999 :][:40_000] / 8, 16000)
    for name, level in (("kills_once", 0.25), ("kills_always", 0.5)):
        soundfile.write(f"in/{name}.wav", np.r_[SPEECH[:9999] / 8, [level] * 999], 16000)
    Path("in/broken.wav").write_bytes(b"no audio")
    command = "run model.py:graph in --format npy"

    spread = dataflow(f"{command} -o there --ray local --workers 2")
    errors = sorted(line for line in spread.problems if line.startswith("error: "))
    assert (spread.status, len(errors), Path("killed").exists()) == (1, 3, True)
    assert sum("broken.wav" in line for line in errors) == 1
    assert "'in/kills_always.wav': it has killed 2 workers" in errors[-1]

    dataflow(f"{command} -o here")
    results = {path.name for path in Path("there").iterdir()} - {".dataflow-results.jsonl"}
    assert results == {"kills_once.npy", *(f"{n}.npy" for n in range(5))}
    for name in results:
        assert Path("there", name).read_bytes() == Path("here", name).read_bytes()
    assert "skipped 6 of 8 files" in dataflow(f"{command} -o there").err

    assert "name a folder with -o" in dataflow("run model.py:graph in --ray local").err
    assert "--workers needs --ray" in dataflow(f"{command} -o there --workers 2").err


def test_a_local_ray_listens_on_loopback_alone_and_runs_no_api_server():
    psutil = pytest.importorskip("psutil")  # Ray carries it
    processes = psutil.Process().children(recursive=True)
    sockets, commands = [], []
    for process in processes:
        try:
            sockets += process.net_connections("inet")
            commands.append(" ".join(process.cmdline()))
        except psutil.Error:
            continue  # a worker that has just ended
    addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert {"127.0.0.1"} == {ip.removeprefix("::ffff:") for ip in addresses} - {"::1"}
    assert [command for command in commands if "dashboard/dashboard.py" in command] == []


def test_a_loop_that_waits_goes_on_when_its_worker_is_killed(tmp_path):
    marker = tmp_path / "killed"

    @df.operator
    async def step(history):
        if len(history) == 3 and not marker.exists():
            marker.touch()
            die()
        return [*history, {"round": len(history)}]

    is_short = df.operator(lambda history: len(history) < 6)
    program = objects(lambda x: df.flow.while_loop(is_short, step, x)[0])

    async def main():
        async with cluster.open_supervisor(program, workers=1) as supervisor:
            async with supervisor.open_stream(record=tmp_path / "run.mcap") as stream:
                return await stream.step({"x": []})

    assert On("trio")(main, virtual=False) == {"y": [[{"round": n} for n in range(6)]]}
    assert marker.exists()
    assert df.replay(tmp_path / "run.mcap", program).matches


def test_each_partition_ends_with_its_rows_once_after_a_cancellation_and_a_kill(tmp_path):
    on, program = On("trio"), job()
    worlds = [World(tmp_path / f"{number}.db", length=25, ends=False) for number in range(2)]

    async def partition(supervisor, world):
        options = {"checkpoint": f"{world.database}.checkpoint", "checkpoint_every": 0.02}
        async with supervisor.open_stream(context=world, **options) as stream:
            while len(world.rows()) <= 6 * 25:  # in the first round, until it is cancelled
                await on.sleep(0.01)
            if world is worlds[0]:
                (worker,) = supervisor.workers
                os.kill(worker.pid, signal.SIGKILL)
            await stream.finish()

    async def main():
        async with cluster.open_supervisor(program, workers=1) as supervisor:
            runs = [functools.partial(partition, supervisor, world) for world in worlds]
            with on.scope() as scope:

                async def cancel():
                    while not all(world.rows() for world in worlds):
                        await on.sleep(0.01)
                    scope.cancel()

                await on.gather(*runs, cancel)
            for world in worlds:
                world.ends, world.length = True, 100
            await on.gather(*runs)

    on(main, virtual=False)
    for world in worlds:
        check_complete(world)


def test_a_reply_goes_on_after_a_kill_and_can_be_interrupted():
    on, program = On("trio"), chat("numpy", capacity=2, max_tokens=40)
    options = {"parameters": {"temperature": 1.0}, "seed": 5}

    async def main():
        async with cluster.open_supervisor(program, workers=1) as supervisor:
            async with supervisor.open_stream(**options) as stream:
                await stream.send({"x": [1, 2, 3]})
                before, _ = await read(stream, 3)
                os.kill(supervisor.workers[0].pid, signal.SIGKILL)
                after, _ = await read(stream, 20)
                stream.interrupt("llm")
                stream.set(temperature=0.0)
                await stream.send({"x": [4]})
                return before + after, (await read(stream, 40))[0]

    first, second = on(main, virtual=False)
    assert first == ids_of(program.run_static({"x": [[1, 2, 3]]}, **options))[:23]
    assert second == ids_of(program.run_static({"x": [[4]]}))
