import socket

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

import dataflow as df
from dataflow.server import Application, Limits, Model
from tests.server.serving import MODELS, program, serving

TOKEN = "made-up-for-this-test"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
TOTAL = f"{MODELS}:total"


@pytest.fixture(scope="module")
def guarded():
    options = {"allowed_hosts": ["vad.test"], "allowed_origins": ["https://app.test"]}
    with serving("total", token=TOKEN, **options) as server:
        yield server


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/static/page.js",
        "/v2/health/live",
        "/v2/health/ready",
        "/v2/models/total/versions/1/ready",
    ],
)
def test_health_and_static_files_need_no_token(guarded, path):
    assert guarded.http.get(path).status_code == 200


@pytest.mark.parametrize(
    "path",
    ["/v2", "/v2/models/total", "/v2/models/total/config", "/metrics", "/status", "/status/total"],
)
def test_all_else_does(guarded, path):
    assert guarded.http.get(path).headers["WWW-Authenticate"] == "Bearer"
    assert guarded.http.get(path, params={"token": TOKEN}).status_code == 401
    assert guarded.http.get(path, headers={"Authorization": "Bearer é".encode()}).status_code == 401
    assert guarded.http.get(path, headers=BEARER).status_code == 200


def test_inference_needs_it_and_no_model_is_named_without_it(guarded):
    assert guarded.infer("total", {"x": np.ones(2, np.float32)}).status_code == 401
    assert "total" not in guarded.http.get("/v2/models/totl/ready").text
    for start in ({}, {"token": "wrong"}):
        with guarded.stream("totl", **start) as talk:
            (error,), code = talk.rest()
        assert (code, "total" in error["error"]) == (4401, False)


@pytest.mark.parametrize("how", [{"token": TOKEN}, {"options": {"additional_headers": BEARER}}])
def test_a_websocket_gives_the_token_either_way(guarded, how):
    with guarded.stream("total", **how) as talk:
        talk.floats(1, 2)
        assert talk.finish() == [[1, 2]]


def test_another_sites_page_is_refused(server):
    def status(**headers):
        return server.http.get("/status", headers=headers).status_code

    assert status(Origin=server.url) == status(Host="localhost:1") == status(Host="[::1]:1") == 200
    assert status(Origin="http://other.test") == status(Origin="null") == 403
    assert status(Origin="http://127.0.0.1:1") == 403
    assert status(Host="other.test") == status(Host="other.test", Origin="http://other.test") == 403
    with (
        pytest.raises(InvalidStatus) as refused,
        server.socket("total", origin="http://other.test"),
    ):
        pass
    assert refused.value.response.status_code == 403
    assert b"--allow-origin" in refused.value.response.body


def test_hosts_and_origins_can_be_allowed(guarded):
    def get(**headers):
        return guarded.http.get("/status", headers=BEARER | headers)

    assert get(Host="vad.test", Origin="https://vad.test").status_code == 200
    assert get(Host="service.test").status_code == 200  # no browser, and it has the token
    assert get(Host="service.test", Origin="http://service.test").status_code == 403
    allowed = get(Origin="https://app.test")
    assert allowed.headers["Access-Control-Allow-Origin"] == "https://app.test"
    assert allowed.status_code == 200


def test_only_the_pages_own_files_are_served(server):
    for name in ("..%2Fpage.py", "%2e%2e", "page.py"):
        assert server.http.get(f"/static/{name}").status_code == 404


def test_a_wider_bind_needs_a_token_or_a_flag(fails, monkeypatch):
    def never(self, address):
        raise OSError(0, "the test stops here")

    monkeypatch.setattr(socket.socket, "bind", never)
    monkeypatch.delenv("DATAFLOW_TOKEN", raising=False)
    for host in ("0.0.0.0", "::", "''"):
        assert "set DATAFLOW_TOKEN, or add --no-token" in fails(f"serve {TOTAL} --host {host}")
    assert "the test stops here" in fails(f"serve {TOTAL} --host 0.0.0.0 --no-token")
    monkeypatch.setenv("DATAFLOW_TOKEN", TOKEN)
    assert "the test stops here" in fails(f"serve {TOTAL} --host 0.0.0.0")
    monkeypatch.setenv("DATAFLOW_TOKEN", "")
    assert "DATAFLOW_TOKEN is empty" in fails(f"serve {TOTAL} --host 0.0.0.0")


def test_a_port_in_use(fails):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = fails(f"serve {TOTAL} --port {port}")
    assert line.startswith(f"error: cannot listen on 127.0.0.1:{port}: ")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Missing argument 'MODEL'"),
        (f"--frame 4 {TOTAL}", "--frame is for the model before it"),
        (f"{TOTAL} --frame", "requires an argument"),
        (f"{TOTAL} --fram 4", "No such option"),
        (f"{TOTAL} --idle nan", "--idle"),
        (f"{TOTAL} {MODELS}:pair", "two models are named 'models'"),
        (f"'a b={TOTAL}'", "goes in URLs"),
        (f"{TOTAL} --frame 3", "no input holds a frame of 3 samples"),
        (f"{TOTAL} --frame 2 --hop 3", "needs a frame at least as long"),
        (f"{MODELS}:frames --rate 8000", "takes audio at 16000 Hz"),
        (f"{TOTAL} --allow-origin '*'", "expected an origin"),
        (f"{TOTAL} --record a --record-failures b", "not both"),
        ("missing.onnx", "missing.onnx"),
    ],
    ids=range(13),
)
def test_bad_command_lines(fails, words, cause):
    assert cause in fails(f"serve --port 0 {words}")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Application({}),
        lambda: Application({"a": df.Graph("uncompiled")}),
        lambda: Application({"a": program("total")}, token=""),
        lambda: Application({"a": program("total")}, allowed_hosts="vad.test"),
        lambda: Application({"a": program("total")}, token=b"bytes"),
        lambda: Application({"a": program("total")}, limits={"streams": 1}),
        lambda: Model(program("total"), frame=0),
        lambda: Limits(streams=0),
    ],
)
def test_bad_settings(make):
    with pytest.raises(df.UsageError):
        make()
