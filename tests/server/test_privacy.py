"""What a client is told, and what only the log is."""

import json
import re

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from dataflow.errors import DeadlockError
from dataflow.server import Application, Limits, Model
from dataflow.server.refusal import Refusal
from tests.server.serving import eventually, in_thread

SECRET = "made-up-secret"
ONE = {"x": np.float32([1])}


def leaky():
    @df.operator
    def call(x, key):
        if x[0] < 0:
            raise RuntimeError(f"401 for key {key}")
        return x

    graph = df.Graph("leaky")
    x = graph.input("x", (1,))
    picked = ops.take(graph.constant([1.0, 2.0]), graph.parameter("index", 0), name="pick")
    graph.output("y", call(x * picked, graph.parameter("key", "unset"), name="call"))
    graph.output("both", flow.buffer(x, 2, name="held") + x)
    return graph


def unopenable():
    @df.operator
    class Connects:
        def __init__(self):
            raise OSError(f"cannot read /etc/{SECRET}")

        def __call__(self, x):
            return x

    graph = df.Graph("unopenable")
    graph.output("y", Connects()(graph.input("x", (1,)), name="connect"))
    return graph


@pytest.fixture(scope="module")
def site():
    settings = {"parameters": {"key": SECRET}, "constants": {"voice": SECRET}}
    models = {
        "leaky": Model(df.compile(leaky(), "numpy"), **settings),
        "unopenable": df.compile(unopenable(), "numpy"),
    }
    with in_thread(Application(models, limits=Limits(drain_seconds=0.01))) as server:
        yield server


def private(text):
    return re.findall(rf"{SECRET}|\S+\.py\b|Error", text)


def last_words(talk):
    heard, _ = talk.rest()
    return heard[-1]["error"]


@pytest.mark.parametrize(("model", "node"), [("leaky", "call"), ("unopenable", "connect")])
def test_a_failure_names_the_node_and_the_stream_and_the_log_has_the_rest(
    site, caplog, model, node
):
    over_http = site.infer(model, {"x": np.float32([-1])}).json()["error"]
    with site.stream(model, encoding=None) as talk:
        if model == "leaky":
            talk.floats(-1)
        over_websocket = last_words(talk)
    for told in (over_http, over_websocket):
        assert private(told) == []
        stream = re.match(rf"node '{node}' failed in stream (\w+);", told)[1]
        eventually(lambda s=stream: any(s in line and SECRET in line for line in caplog.messages))


def test_values_that_break_a_node_are_refused_without_its_text(site, caplog):
    caplog.set_level("INFO", "dataflow.server")
    site.infer("leaky", ONE, sequence_id="open", sequence_start=True)
    replies = [site.infer("leaky", ONE, index=7, **more) for more in ({}, {"sequence_id": "open"})]
    with site.stream("leaky") as talk:
        talk.say("set", parameters={"index": 7})
        told = [last_words(talk), *(reply.json()["error"] for reply in replies)]
    assert all("does not work with the values given" in each for each in told)
    assert private(str(told)) == []
    assert "node 'pick'" in caplog.text


def test_a_refused_interrupt_is_explained_without_paths(site):
    with site.stream("leaky") as talk:
        talk.say("interrupt", node="held")
        told = last_words(talk)
    assert "would fall out of step" in told
    assert private(told) == []


def test_a_deadlock_names_its_nodes_alone():
    refusal = Refusal.of(DeadlockError(f"'a' (/{SECRET}.py:3) waits", ("a", "b")), "f00d")
    assert str(refusal).startswith("the nodes ['a', 'b'] are deadlocked in stream f00d")
    assert (private(str(refusal)), SECRET in refusal.reason) == ([], True)


def test_no_route_shows_a_text_setting_or_whose_stream_it_is(site):
    site.infer("leaky", ONE, sequence_id=SECRET, sequence_start=True)
    for path in ("/status", "/status/leaky", "/metrics", "/v2/models/leaky/config"):
        assert private(site.http.get(path).text.replace("Errors", "")) == []
    assert "127.0.0.1" not in json.dumps(site.status())
    assert site.http.get("/status/leaky").json()["values"] == {"index": 0}
    voice = {"name": "voice", "datatype": "BYTES", "shape": [1], "data": ["a guess"]}
    x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    reply = site.http.post("/v2/models/leaky/infer", json={"inputs": [x, voice]})
    assert reply.json()["error"] == "input 'voice' is fixed on this server; leave it out"
