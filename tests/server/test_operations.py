import contextlib
import signal
from pathlib import Path

import numpy as np
import pytest
from fastapi import FastAPI

import dataflow as df
from dataflow.server import Application
from tests.server.serving import MODELS, command, data_of, in_thread, program, serving

X = {"x": np.ones(2, np.float32)}


def test_it_mounts_in_fastapi():
    models = Application({"total": program("total")}, token="made-up")

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with models.lifespan():
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/models", models)
    with in_thread(app, prefix="/models") as server:
        assert server.http.get("/").status_code == 200
        assert server.http.get("/v2/health/ready").status_code == 200
        assert server.infer("total", X).status_code == 401
        server.http.headers["Authorization"] = "Bearer made-up"
        assert server.infer("total", X).json()["outputs"][0]["data"] == [1, 1]
        with server.stream("total", token="made-up") as talk:
            talk.floats(1, 2, 3, 4)
            assert talk.finish() == [[1, 2], [4, 6]]


def test_a_lifespan_that_was_not_entered_is_named():
    app = FastAPI()
    app.mount("/models", Application({"total": program("total")}))
    with in_thread(app, prefix="/models") as server:
        assert server.http.get("/v2/health/ready").status_code == 400
        assert server.http.post("/v2/repository/index").json()[0]["reason"] == "not started"
        assert "enter its lifespan" in server.infer("total", X).json()["error"]


def test_counters_start_at_0():
    with serving("total") as server:
        lines = server.http.get("/metrics").text.splitlines()
    for start in (
        'streams_closed_total{model="total",outcome="failed",protocol="http"}',
        'streams_closed_total{model="total",outcome="drained",protocol="websocket"}',
        'refusals_total{status="503"}',
        'node_errors_total{model="total",',
    ):
        assert {line[-4:] for line in lines if line.startswith(f"dataflow_{start}")} == {" 0.0"}


def test_metrics_count_and_hold_no_clients_text():
    with serving("total") as server:
        server.infer("total", X, sequence_id="their-own-words", sequence_start=True)
        server.infer("total", X)
        server.infer("their-own-words", X)
        assert server.metric("dataflow_streams_open", model="total", protocol="http") == 1
        assert server.metric("dataflow_streams_closed_total", outcome="ended") == 1
        assert server.metric("dataflow_node_firings_total", model="total") == 2
        assert server.metric("dataflow_infer_seconds_count", model="total") == 2
        assert server.metric("dataflow_refusals_total", status="404") == 1
        assert "their-own-words" not in server.http.get("/metrics").text


def test_clients_share_batches_and_the_metrics_show_their_sizes():
    with serving("batched") as server, contextlib.ExitStack() as stack:
        talks = [stack.enter_context(server.stream("batched")) for _ in range(3)]
        for talk in talks:
            talk.floats(1, 2)
        assert [talk.finish() for talk in talks] == [[3]] * 3
        sizes = [server.metric("dataflow_node_batch_size_bucket", le=le) for le in ("2.0", "4.0")]
        assert (sizes, server.metric("dataflow_node_batch_size_sum", node="size")) == ([0, 1], 3)
        assert (
            'dataflow_node_limit_seconds_total{model="batched"' in server.http.get("/metrics").text
        )


def test_two_threads_give_two_models_the_results_of_one_thread(tmp_path):
    def results(server):
        with contextlib.ExitStack() as stack:
            talks = [stack.enter_context(server.stream(name)) for name in names * 4]
            for number, talk in enumerate(talks):
                talk.floats(*np.random.default_rng(number).random(2 * 12))
            return [np.array(talk.finish()) for talk in talks]

    names = ["heavy", "total"]
    with serving(*names, limits={"threads": 1}) as server:
        expected = results(server)
    assert [len(tokens) for tokens in expected] == [12] * 8
    with command(tmp_path, *(f"{n}={MODELS}:{n}" for n in names), "--threads", 2) as server:
        np.testing.assert_equal(results(server), expected)


def test_sigterm_stops_admitting_drains_and_exits_0(tmp_path):
    words = [
        f"total={MODELS}:total",
        "--set",
        "gain=3",
        f"frames={MODELS}:frames",
        "--drain",
        "600",
    ]
    name = 'a\n{"event": "forged"}\x1b[2J'
    with command(tmp_path, *words) as server, server.stream("frames") as lingering:
        lingering.floats(1, 2, 3, 4, 5)
        assert lingering.hear()["data"] == 4
        server.infer("total", X, sequence_id=name, sequence_start=True)
        server.process.send_signal(signal.SIGTERM)
        while server.http.get("/v2/health/ready").status_code == 200:
            pass
        assert server.infer("total", X).status_code == 503
        with server.stream("total") as late:
            assert late.rest()[1] == 1013
        last = server.infer("total", X, sequence_id=name, sequence_end=True)
        assert last.json()["outputs"][0]["data"] == [6, 6]
        server.process.send_signal(signal.SIGTERM)  # a second one ends the wait
        heard, code = lingering.rest()
        assert (data_of(heard), code) == ([5], 1001)
        assert server.process.wait(30) == 0
        events = server.events()
    closed = [(e.get("sequence"), e["outcome"]) for e in events if e["event"] == "stream closed"]
    assert closed == [(name, "ended"), (None, "drained")]
    assert {event["event"] for event in events} == {
        "draining",
        "refused",
        "stream closed",
        "stopped",
    }


def test_a_failed_stream_leaves_a_recording_that_replays(tmp_path, succeeds):
    model, folder = f"{MODELS}:fragile", tmp_path / "failed"
    with command(tmp_path, model, "--record-failures", folder) as server:
        with server.stream("models") as talk:
            talk.floats(1, 2)
            talk.finish()
        with server.stream("models") as talk:
            talk.floats(60, 30, 20)
            assert talk.rest()[1] == 1011
        server.process.terminate()
        assert server.process.wait(30) == 0
        (failed,) = [event for event in server.events() if event.get("outcome") == "failed"]
    assert list(folder.iterdir()) == [Path(failed["recording"])]
    assert "110.0 is too much" in succeeds("replay", failed["recording"], model)


def test_a_graph_with_no_snapshot_is_recorded_whole(tmp_path):
    with serving("undeclared", record_failures=tmp_path) as server:
        for count in (1, 2):
            with server.stream("undeclared") as talk:
                talk.floats(*[0] * count)
                if count == 1:
                    talk.say("end")
                talk.rest()
    (file,) = tmp_path.iterdir()
    assert isinstance(df.replay(file, program("undeclared")).error, df.NodeError)


@pytest.mark.filterwarnings("ignore::dataflow.RecordingWarning")
def test_recordings_stay_under_the_cap(tmp_path):
    cap, chunk = 1 << 20, np.ones(25_000, np.float32)
    (others := tmp_path / "mine.mcap").write_bytes(bytes(cap))

    def recordings():
        return [file for file in tmp_path.iterdir() if file != others]

    with serving("frames", "louder", record=tmp_path, limits={"recording_bytes": cap}) as server:
        for _ in range(15):
            assert server.infer("louder", {"audio": chunk}).status_code == 200
        assert cap / 2 < sum(file.stat().st_size for file in recordings()) <= cap
        with server.stream("louder", outputs="binary") as talk:
            for _ in range(30):  # one stream that is longer than the cap goes on unrecorded
                talk.send(chunk.tobytes())
                assert talk.hear()["data"][0] == 2
                assert server.metric("dataflow_recording_bytes") <= cap
            talk.finish()
    assert 0 < sum(file.stat().st_size for file in recordings()) <= cap
    assert others.exists()
