"""What is refused before Ray starts."""

import socket
import subprocess
import sys
import threading

import pytest
import trio

import dataflow as df
from dataflow import cluster
from dataflow.cluster import connection
from tests.running import objects

WITHOUT_RAY = "import sys; sys.modules['ray'] = None; "


def start(program, *arguments, **options):
    async def main():
        async with cluster.open_supervisor(program, *arguments, **options):
            pass

    trio.run(main)


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_missing_extra_is_named():
    done = python(WITHOUT_RAY + "import dataflow.cluster")
    assert "pip install 'trio-dataflow[ray]'" in done.stderr.splitlines()[-1]
    run = "from dataflow.cli import main; sys.exit(main(sys.argv[1:]))"
    done = python(WITHOUT_RAY + run, "run", "model.onnx", "a.wav", "--ray", "local")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("error: running on a cluster needs Ray")


def test_the_command_imports_ray_only_when_asked():
    done = python("import sys, dataflow.cli.run; assert 'ray' not in sys.modules")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("listens", [False, True])
def test_a_cluster_that_does_not_answer(listens, monkeypatch):
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        reason = "nothing came within 0.2 s" if listens else "Connection refused"
        with pytest.raises(cluster.ClusterError, match=f"'{address}' does not answer: {reason}"):
            start(objects(lambda x: x), address)


def test_an_address_without_a_port():
    with pytest.raises(cluster.ClusterError, match="expected 'local', 'auto' or HOST:PORT"):
        start(objects(lambda x: x), "127.0.0.1")


@df.operator
class Secretive:
    def __call__(self, x):
        return x


@df.operator(streaming=True)
async def endless(x):
    async for token in x:
        yield token


@pytest.mark.parametrize(
    ("build", "text"),
    [(lambda x: Secretive()(x), "not declared its state"), (endless, "in a generator")],
)
def test_a_graph_that_cannot_be_snapshotted(build, text):
    with pytest.raises(df.GraphError, match=f"resume from snapshots.*{text}"):
        start(objects(build))


def test_a_node_that_cannot_travel():
    lock = threading.Lock()

    @df.operator
    def guarded(x):
        with lock:
            return x

    with pytest.raises(df.GraphError, match="cannot send node 'guarded'.*lock"):
        start(objects(guarded))


def test_bad_arguments():
    with pytest.raises(df.UsageError, match="workers= must be"):
        start(objects(lambda x: x), workers=0)
    with pytest.raises(df.UsageError, match="worker_timeout= must be"):
        start(objects(lambda x: x), worker_timeout=0)
    with pytest.raises(df.UsageError, match="takes a program"):
        start(df.Graph())
