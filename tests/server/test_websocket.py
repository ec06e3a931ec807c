import contextlib
import json
import select
import socket

import numpy as np
import pytest
import uvicorn
from websockets.exceptions import ConnectionClosed

from dataflow.server import Application
from tests.server.serving import Talk, data_of, eventually, in_thread, program, serving


def test_outputs_come_before_the_end(server):
    with server.socket("total") as opened:
        opened.send('{"type": "start", "parameters": {"gain": 2}}')
        ready, talk = json.loads(opened.recv()), Talk(opened)
        assert ready["inputs"]["x"]["shape"] == [2]
        talk.floats(1, 2, 3)
        assert talk.hear() == {"type": "output", "name": "total", "data": [2, 4]}
        talk.floats(4)
        assert talk.hear()["data"] == [8, 12]
        assert talk.finish() == []


def test_the_end_flushes_the_tail(server):
    with server.stream("frames", encoding="f32le") as talk:
        talk.floats(1, 2, 3, 4, 5)
        assert talk.finish() == [4, 5]


def test_set_and_reset_apply_where_they_were_sent(server):
    """The first message holds far more tokens than the stream's queues."""
    with server.stream("total") as talk:
        talk.floats(*[1] * 2000)
        talk.say("set", parameters={"gain": 10})
        talk.floats(1, 1)
        talk.say("reset")
        talk.floats(1, 1)
        talk.say("end")
        heard, _ = talk.rest()
    told = [each["data"][0] if each["type"] == "output" else each["type"] for each in heard]
    assert told == [*range(1, 1001), "set", 1010, "reset", 10, "end"]


def test_interrupt_cancels_the_work_in_flight(server):
    with server.stream("slow") as talk:
        talk.floats(0, 1)
        talk.say("interrupt", node="answer")
        assert talk.hear() == {"type": "interrupt"}
        talk.floats(2)
        assert talk.finish() == [2]


def test_tokens_that_are_ready_together_come_in_the_order_of_the_outputs():
    """Otherwise a caller's words could be shown in the middle of the answer to them."""
    with serving("parrot") as server, server.stream("parrot", interrupts=True) as talk:
        talk.say("set", parameters={"times": 0.01})
        assert talk.hear() == {"type": "set"}
        for _ in range(12):
            talk.send(np.ones(8000, "<f4").tobytes())
            assert talk.hear()["type"] == "interrupted"
            talk.send(bytes(16_000))
            names = [talk.hear()["name"] for _ in range(5)]
            assert names[:2] == ["caller", "agent"]


def test_a_client_may_ask_to_be_told_of_the_graphs_own_interrupts():
    loud, quiet = np.ones(8000, "<f4").tobytes(), bytes(16_000)
    notice = {"type": "interrupted", "node": "answer", "outputs": ["agent", "speech"]}
    with serving("parrot") as server:
        with server.stream("parrot", interrupts=True, outputs="binary") as talk:
            for _ in range(2):
                talk.send(loud)
                assert talk.hear() == notice  # though no output follows it
                talk.send(quiet)
                names = sorted(talk.hear()["name"] for _ in range(5))
                assert names == ["agent", "agent", "caller", "speech", "speech"]
            talk.say("interrupt", node="answer")
            assert [talk.hear(), talk.hear()] == [notice, {"type": "interrupt"}]
        with server.stream("parrot", outputs="binary") as talk:
            talk.send(loud)
            talk.say("end")
            assert {each["type"] for each in talk.rest()[0]} == {"output", "end"}
        with server.stream("parrot", interrupts="yes") as talk:
            assert "'interrupts' must be" in talk.hear()["error"]


def test_bytes_and_objects_and_the_context(server):
    with server.stream("words", {"additional_headers": {"X-Tenant": "acme"}}) as talk:
        talk.send(b"abc")
        heard = {each["name"]: each["data"] for each in (talk.hear(), talk.hear())}
    assert heard == {"backwards": b"cba", "described": {"text": "abc", "tenant": "acme"}}


def test_json_stays_strict(server):
    with server.stream("louder") as talk:
        talk.floats(np.nan, -np.inf, 1)
        assert talk.finish() == [["NaN", "-Infinity", 2]]


def test_json_may_spell_what_it_cannot_hold(server):
    with server.stream("louder") as talk:
        talk.say("send", inputs={"audio": ["-Infinity", float("inf"), 1]})
        assert talk.finish() == [["-Infinity", "Infinity", 2]]


def test_a_whole_number_may_be_written_as_a_float(server):
    with server.stream("louder", encoding="s16le", rate=48000.0, channels=2.0) as talk:
        talk.send(bytes(4 * 4800))
        assert sum(map(len, talk.finish())) == 1600
    with server.stream("ragged", shape=[2.0]) as talk:
        talk.floats(1, 2)
        assert talk.finish() == [[1], [2]]


def test_one_input_may_run_far_ahead_of_another(server):
    with server.stream("pair", input="a") as talk:
        talk.floats(*range(500))
        talk.say("end", input="a")
        talk.say("send", inputs={"b": 0.5})
        talk.say("select", input="b")
        talk.floats(*[1] * 499)
        assert talk.finish() == [0.5, *range(2, 501)]


def test_data_for_an_input_that_has_ended_is_told_so(server):
    with server.stream("pair", input="a") as talk:
        talk.say("end", input="a")
        talk.floats(1)
        (error,), code = talk.rest()
    assert (code, "input 'a' has ended" in error["error"]) == (4400, True)


def test_one_input_may_not_run_ahead_without_limit(server):
    with server.stream("pair", input="a") as talk:
        talk.floats(*range(20_000))
        (error,), code = talk.rest()
    assert (code, "too far ahead" in error["error"]) == (1009, True)


@pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")
def test_the_end_tells_of_leftovers(server):
    with server.stream("pair") as talk:
        talk.say("send", inputs={"a": 1})
        talk.say("end")
        (end,), code = talk.rest()
    assert (code, sum(end["leftovers"].values())) == (1000, 1)


def test_a_source_runs_as_fast_as_it_is_read(server):
    with server.stream("endless") as talk:
        assert [talk.hear()["data"] for _ in range(200)] == list(range(200))


def test_a_failure_comes_after_the_outputs_before_it(server):
    with server.stream("fragile") as talk:
        talk.floats(1, 2, 500, 3)
        heard, code = talk.rest()
    assert (data_of(heard), code) == ([1, 3], 1011)
    assert heard[-1]["error"].startswith("node 'check' failed in stream ")


@pytest.mark.parametrize(
    ("model", "start", "code", "cause"),
    [
        ("totl", {}, 4404, "no model 'totl'; did you mean 'total'"),
        ("total", {"parameters": {"gian": 1}}, 4400, "did you mean 'gain'"),
        ("total", {"parameters": {"gain": "loud"}}, 4400, "parameter 'gain' takes float32"),
        ("total", {"parameters": [1]}, 4400, "'parameters' must be an object"),
        ("total", {"record": "x.mcap"}, 4400, "no 'start' field 'record'"),
        ("total", {"shape": [3]}, 4400, "but 'shape' is [3]"),
        ("ragged", {"shape": [2**30]}, 1009, "a token of shape [1073741824] is over the limit"),
        ("total", {"outputs": "xml"}, 4400, "no output format 'xml'"),
        ("frames", {"encoding": "mp3"}, 4400, "no encoding 'mp3'"),
        ("frames", {"encoding": "s16le", "rate": 12345}, 4400, "cannot resample from 12345"),
        ("frames", {"encoding": "s16le", "channels": 0}, 4400, "'channels' must be from 1"),
        ("frames", {"encoding": "s16le", "rate": 8000.5}, 4400, "must be a whole number"),
        ("frames", {"rate": 8000}, 4400, "add its 'encoding'"),
        ("words", {"encoding": "s16le"}, 4400, "takes bytes"),
    ],
)
def test_a_bad_start(server, model, start, code, cause):
    with server.stream(model, **start) as talk:
        (error,), closed = talk.rest()
    assert (closed, error["code"]) == (code, code)
    assert cause in error["error"]


@pytest.mark.parametrize("first", [b"\0\0", '{"type": "end"}'])
def test_the_start_comes_first(server, first):
    with server.socket("total") as opened:
        opened.send(first)
        (error,), code = Talk(opened).rest()
    assert (code, "first message" in error["error"]) == (4400, True)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (['{"type": '], "malformed JSON"),
        (["[" * 100_000], "malformed JSON"),
        (["[1]"], "must be an object"),
        (['{"type": "\\ud800' + "é" * 300 + '"}'], "no message type"),
        (['{"type": "send", "inputs": {"x": [1, 2, 3]}}'], "shape (3,)"),
        (['{"type": "send", "inputs": {"y": 1}}'], "no input 'y'"),
        (['{"type": "send", "inputs": {"x": [1, 1e39]}}'], "outside float32's range"),
        (['{"type": "send", "inputs": {"x": [[1], 2]}}'], "lists of different lengths"),
        (['{"type": "set", "parameters": {"gain": -1e999}}'], "outside every type's range"),
        (['{"type": "set", "parameters": {"x": 1}}'], "no parameter 'x'"),
        (['{"type": "reset", "node": "nowhere"}'], "no node 'nowhere'"),
        (['{"type": "interrupt"}'], "'node' must be a string"),
        ([b"\0\0\0", '{"type": "end"}'], "ended 3 byte(s) into"),
    ],
    ids=range(13),
)
def test_a_bad_message_ends_the_stream_after_its_answers(server, bad, cause):
    with server.stream("total") as talk:
        talk.floats(1, 2)
        for message in bad:
            talk.send(message)
        heard, code = talk.rest()
    assert (data_of(heard), code) == ([[1, 2]], 4400)
    assert cause in heard[-1]["error"]


def test_a_message_over_the_limit(server):
    with server.stream("louder") as talk:
        with contextlib.suppress(ConnectionClosed):  # the close may come before the send is done
            talk.send(bytes((1 << 20) + 4))
        assert talk.rest() == ([], 1009)


def test_the_protocol_needs_only_asgi():
    application = Application({"total": program("total")})
    config = uvicorn.Config(application, log_config=None, loop="asyncio")
    with in_thread(application, config=config) as plain, plain.stream("total") as talk:
        talk.floats(1, 2, 3, 4)
        assert talk.finish() == [[1, 2], [4, 6]]


def test_backpressure_reaches_the_socket_and_loses_nothing(server):
    """A client that does not read is held up, with no more accepted than the buffers hold."""
    raw = socket.create_connection(("127.0.0.1", int(server.address.split(":")[1])))
    chunk, sent = np.ones(4096, "<f4").tobytes(), 0
    with server.stream("louder", {"sock": raw, "max_queue": 1}, outputs="binary") as talk:
        frame = b"\x82\xfe" + len(chunk).to_bytes(2, "big") + bytes(4) + chunk
        pending = b""
        with raw.dup() as writer:
            while sent < 10_000 and writable(writer):
                pending, sent = (pending, sent) if pending else (frame, sent + 1)
                pending = pending[writer.send(pending, socket.MSG_DONTWAIT) :]
            assert sent < 10_000
            with server.stream("total") as other:
                other.floats(1, 2)
                assert other.finish() == [[1, 2]]
            assert all((talk.hear()["data"] == 2).all() for _ in range(sent - 1))
            writer.sendall(pending)
        assert len(talk.finish()) == 1


def writable(connection):
    return bool(select.select([], [connection], [], 0.5)[1])


def test_clients_that_vanish_or_stall_leave_nothing_behind():
    with serving("total", limits={"idle_seconds": 0.5}) as server:
        with server.stream("total") as vanishing:
            vanishing.floats(1, 2)
            vanishing.hear()
            vanishing.socket.socket.shutdown(socket.SHUT_RDWR)
        with server.socket("total") as mute, server.stream("total") as idle:
            assert Talk(mute).rest()[1] == 4408
            (error,), code = idle.rest()
            assert (code, error["error"]) == (4408, "the stream expired after 0.5 s idle")
        eventually(lambda: server.status()["open"] == 0)
        assert server.metric("dataflow_streams_closed_total", outcome="abandoned") == 1
        assert server.metric("dataflow_streams_closed_total", outcome="expired") == 1


def test_the_stream_limit_spans_models_and_protocols():
    x = {"x": np.ones(2, np.float32)}
    with serving("total", "pair", limits={"streams": 2}) as server:
        assert server.infer("total", x, sequence_id=1, sequence_start=True).status_code == 200
        with server.stream("total") as admitted:
            admitted.floats(1, 2)
            admitted.hear()
            with server.stream("pair") as late:
                (error,), code = late.rest()
            assert (code, "limit of 2 streams" in error["error"]) == (1013, True)
            assert server.infer("total", x).status_code == 503
            admitted.floats(1, 2)
            assert admitted.finish() == [[2, 4]]
        assert server.infer("total", x).status_code == 200
        assert server.infer("total", x, sequence_id=1).json()["outputs"][0]["data"] == [2, 2]


def test_a_client_that_stops_reading_loses_its_place():
    with serving("louder", limits={"idle_seconds": 0.5}) as server:
        with server.stream("louder", {"max_queue": 1}, outputs="binary") as stalled:
            for _ in range(12):
                stalled.send(bytes(1 << 20))
            eventually(lambda: server.metric("dataflow_streams_closed_total", outcome="expired"))
            assert server.status()["open"] == 0
            stalled.socket.socket.shutdown(socket.SHUT_RDWR)
