import asyncio
import copy
import gzip
import importlib.util
import json
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tritonclient.http as triton

import dataflow as df
from dataflow import flow, signal
from dataflow.server.output_rates import paced_outputs
from tests.server.serving import eventually, program, serving

X = {"x": np.array([1, 2], np.float32)}
TENSOR = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}
GAIN = {"name": "gain", "datatype": "FP32", "shape": [], "data": [3]}
INFER = "/v2/models/total/infer"


def floats(name, *values):
    return {name: np.array(values, np.float32)}


def output(reply):
    assert reply.status_code == 200, reply.text
    (tensor,) = reply.json()["outputs"]
    return np.array(tensor["data"]).reshape(tensor["shape"]).tolist()


def error(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def test_a_request_with_no_sequence_is_a_whole_stream(server):
    assert [output(server.infer("total", X)) for _ in range(2)] == [[1, 2], [1, 2]]
    assert output(server.infer("frames", floats("audio", 1, 2, 3, 4, 5))) == [4, 5]
    reply = server.http.post(INFER, json={"id": "r1", "inputs": [TENSOR]}).json()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("r1", "total", "1")


def test_a_client_may_seed_its_stream(server):
    first, second = np.array(program("noisy").run_static({"x": [X["x"]] * 2}, seed=7)["y"]).tolist()
    assert output(server.infer("noisy", X)) != first
    assert output(server.infer("noisy", X, seed=7, sequence_id=1, sequence_start=True)) == first
    assert "keeps its first seed" in error(server.infer("noisy", X, seed=8, sequence_id=1))
    assert output(server.infer("noisy", X, seed=7, sequence_id=1, sequence_end=True)) == second
    assert "whole number from 0" in error(server.infer("noisy", X, seed=-1))
    with server.stream("noisy", seed=7) as talk:
        talk.floats(0, 0)
        assert np.float32(talk.finish()).tolist() == [first]


def test_other_outputs_are_stacked_and_the_end_adds_the_tail(server):
    (described,) = server.http.get("/v2/models/frames").json()["outputs"]
    assert (described["shape"], described["parameters"]) == ([-1], {"stacked": True})
    with server.triton() as client:

        def peaks(*samples, **edges):
            tensor = triton.InferInput("audio", [len(samples)], "FP32")
            tensor.set_data_from_numpy(np.array(samples, np.float32))
            return (
                client.infer("frames", [tensor], sequence_id=5, **edges).as_numpy("peak").tolist()
            )

        assert peaks(1, 2, sequence_start=True) == []
        assert peaks(*range(3, 10)) == [4, 8]
        assert peaks(10, 11, 12, 13, sequence_end=True) == [12, 13]


def test_tokens_of_different_shapes_are_joined(server):
    reply = server.infer("ragged", floats("x", 1, 2, 3))
    assert output(reply) == [[1, 2, 3]]
    assert reply.json()["outputs"][0]["parameters"] == {"token_shapes": "[[1],[2]]"}


@pytest.mark.parametrize("binary", [True, False])
def test_bytes_and_objects(server, binary):
    tensor = triton.InferInput("data", [1], "BYTES")
    tensor.set_data_from_numpy(np.array([b"abc"], object), binary)
    wanted = [triton.InferRequestedOutput(name, binary) for name in ("described", "backwards")]
    with server.triton() as client:
        result = client.infer("words", [tensor], outputs=wanted, headers={"X-Tenant": "acme"})
    assert result.as_numpy("backwards").tolist() == [b"cba" if binary else "cba"]
    assert json.loads(result.as_numpy("described")[0]) == {"text": "abc", "tenant": "acme"}


def test_parameters_come_as_tensors_or_request_parameters(server):
    assert output(server.infer("total", X, sequence_id="p", sequence_start=True, gain=2)) == [2, 4]
    assert output(server.infer("total", X | floats("gain", 10), sequence_id="p")) == [12, 24]
    assert output(server.infer("total", X, sequence_id="p", sequence_end=True)) == [22, 44]


def test_the_life_of_a_sequence(server):
    assert "sequence 9 is not open: it is unknown" in error(server.infer("total", X, sequence_id=9))
    for _ in range(2):  # a second start begins again
        assert output(server.infer("total", X, sequence_id=9, sequence_start=True)) == [1, 2]
    assert "unknown" in error(server.infer("total", X, sequence_id="9"))
    assert server.infer("total", {}, sequence_id=9, sequence_end=True).json()["outputs"] == []
    assert "it has ended" in error(server.infer("total", X, sequence_id=9))


def test_requests_that_overlap_take_turns(server):
    server.infer("total", {}, sequence_id="busy", sequence_start=True)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: server.infer("total", X, sequence_id="busy"), range(32)))
    assert sorted(output(reply)[0] for reply in replies) == list(range(1, 33))


def test_a_failure_ends_the_sequence(server):
    reply = server.infer("fragile", floats("x", 500), sequence_id=3, sequence_start=True)
    told = error(reply, 500)
    assert told.startswith("node 'check' failed in stream ")
    assert told in error(server.infer("fragile", floats("x", 1), sequence_id=3))


def test_an_expired_sequence_is_never_restarted_silently():
    with serving("total", "slow", limits={"idle_seconds": 0.3}) as server:
        server.infer("total", X, sequence_id=1, sequence_start=True)
        assert "took over 0.3 s" in error(server.infer("slow", floats("x", 0)), 504)
        eventually(lambda: server.status()["open"] == 0)
        assert "expired after 0.3 s" in error(server.infer("total", X, sequence_id=1))


def test_an_output_that_is_asked_for_is_in_the_reply(server):
    edge = {"sequence_id": "asked", "sequence_start": True, "sequence_end": True}
    request = {"inputs": [], "parameters": edge, "outputs": [{"name": "total"}]}
    (tensor,) = server.http.post(INFER, json=request).json()["outputs"]
    assert (tensor["name"], tensor["shape"], tensor["data"]) == ("total", [0, 2], [])


def test_tritons_hints_are_allowed(server):
    tensor = triton.InferInput("x", [2], "FP32").set_data_from_numpy(X["x"])
    with server.triton() as client:
        result = client.infer("total", [tensor], priority=1, timeout=10**6)
    assert result.as_numpy("total").tolist() == [1, 2]


def test_a_raw_binary_request(server):
    def post(model, body):
        headers = {"Inference-Header-Content-Length": "0"}
        return server.http.post(f"/v2/models/{model}/infer", content=body, headers=headers)

    def read(reply, name):
        length = int(reply.headers["Inference-Header-Content-Length"])
        parse = triton.InferenceServerClient.parse_response_body
        return parse(reply.content, header_length=length).as_numpy(name).tolist()

    assert read(post("louder", np.float32([1, 2, 3]).tobytes()), "loud") == [2, 4, 6]
    assert read(post("words", b"abc"), "backwards") == [b"cba"]
    assert "FP32 of shape [2], got 12 bytes" in error(post("total", bytes(12)))
    assert "got 5 bytes" in error(post("louder", bytes(5)))
    assert "a raw request feeds one input" in error(post("pair", bytes(8)))
    assert "do not tell its shape" in error(post("unusual", bytes(8)))


def test_complex_numbers_are_pairs_and_an_unknown_rank_is_told(server):
    (described,) = server.http.get("/v2/models/unusual").json()["inputs"]
    assert (described["shape"], described["parameters"]) == ([], {"unknown_rank": True})
    assert output(server.infer("unusual", {"x": np.ones((1, 2), np.float32)})) == [[1, 1]]
    metadata = server.http.get("/v2/models/spectral").json()
    for (port,) in (metadata["inputs"], metadata["outputs"]):
        assert (port["datatype"], port["shape"]) == ("FP32", [3, 2])
    pairs = np.float32([[1, 2], [3, 4], [5, 6]])
    assert output(server.infer("spectral", {"z": pairs})) == [[-2, 1], [-4, 3], [-6, 5]]
    assert "real and imaginary" in error(server.infer("spectral", {"z": pairs.T}))


def test_the_server_and_its_index(server):
    assert server.http.get("/v2/").json() == server.http.get("/v2").json()
    first, *_ = server.http.post("/v2/repository/index", json={"ready": True}).json()
    assert first == {"name": "total", "version": "1", "state": "READY", "reason": ""}


def kserve_modules():
    """The package's own `__init__` needs Kubernetes and a server, which its client does not."""
    if (spec := importlib.util.find_spec("kserve")) is None:
        pytest.skip("KServe's client is not installed; `make test` installs it")
    sys.modules["kserve"] = importlib.util.module_from_spec(spec)
    return (
        importlib.import_module(f"kserve.{m}") for m in ("inference_client", "protocol.infer_type")
    )


def test_kserves_own_client(server):
    clients, types = kserve_modules()

    async def infer(client, model, name, array, binary, **parameters):
        tensor = types.InferInput(name, list(array.shape), "FP32")
        tensor.set_data_from_numpy(array, binary_data=binary)
        options = {"binary_data_output": binary, **parameters}
        request = types.InferRequest(model, [tensor], parameters=options)
        (result,) = (await client.infer(server.url, request, model)).outputs
        return result.as_numpy().tolist()

    async def talk():
        config = clients.RESTConfig(httpx.AsyncHTTPTransport(verify=False), "v2", verify=False)
        async with clients.InferenceRESTClient(config) as client:
            assert await client.is_server_live(server.url) is True
            assert await client.is_server_ready(server.url) is True
            assert await client.is_model_ready(server.url, "total")
            assert not await client.is_model_ready(server.url, "other")
            for binary in (True, False):
                assert await infer(client, "louder", "audio", np.float32([]), binary) == []
                edges = {"sequence_id": "theirs", "sequence_start": True, "gain": 2.5}
                assert await infer(client, "total", "x", X["x"], binary, **edges) == [2.5, 5]
                edges = {"sequence_id": "theirs", "sequence_end": True}
                assert await infer(client, "total", "x", X["x"], binary, **edges) == [5, 10]
            with pytest.raises(httpx.HTTPStatusError, match="did you mean 'gain'"):
                await infer(client, "total", "x", X["x"], True, gian=2)

    asyncio.run(talk())


def changed(**fields):
    return {"inputs": [{k: v for k, v in (TENSOR | fields).items() if v is not None}]}


def binary(size):
    return changed(data=None, parameters={"binary_data_size": size})


BAD = [
    (changed(shape=[1, 2]), b"", "has the shape [2], got [1, 2]"),
    (changed(shape=[3]), b"", "has 3 elements, but 'data' has 2"),
    (changed(shape=[-2]), b"", "must list sizes from 0 up"),
    (changed(shape=[0, *[2**30] * 4], data=[]), b"", "is too large"),
    (changed(datatype="FP64"), b"", "has the datatype FP32, got FP64"),
    (changed(datatype="float"), b"", "no datatype 'float'"),
    (changed(datatype="INT8", data=[1, 300]), b"", "outside INT8's range"),
    (changed(data=[1, 1e39]), b"", "outside FP32's range"),
    (changed(data=[1, 10**400]), b"", "outside FP32's range"),
    (changed(datatype="FP16", data=[1, 70_000]), b"", "outside FP16's range"),
    (changed(datatype="INT8", data=[1.0, 1.5]), b"", "holds 1.5, which is not INT8"),
    (changed(data=[1, "2"]), b"", "holds '2', which is not FP32"),
    (changed(data=[1, [2]]), b"", "holds [2]"),
    (changed(data=[1, None]), b"", "holds None"),
    (changed(data=None), b"", "'data' must be an array, got nothing"),
    (changed(name="y"), b"", "no input 'y'"),
    (changed(parameters={"shared_memory_region": "a"}), b"", "no extension"),
    (binary(8), bytes(7), "is 8, but the body has 7 bytes left"),
    (binary(8), bytes(9), "1 bytes that no 'binary_data_size' covers"),
    (binary(4), bytes(4), "takes 8 bytes, but 'binary_data_size' is 4"),
    ({"inputs": [TENSOR, TENSOR]}, b"", "given twice"),
    ({"inputs": []}, b"", "lacks the input 'x'"),
    ({"inputs": 1}, b"", "'inputs' must be an array"),
    ({"inputs": [TENSOR], "outputs": [{"name": "z"}]}, b"", "no output 'z'"),
    ({"inputs": [TENSOR], "parameters": {"gain": "loud"}}, b"", "parameter 'gain'"),
    ({"inputs": [TENSOR], "parameters": {"gain": 1e39}}, b"", "outside float32's range"),
    ({"inputs": [TENSOR], "parameters": {"gian": 5}}, b"", "did you mean 'gain'"),
    ({"inputs": [TENSOR], "parameters": {"sequence_ends": True}}, b"", "mean 'sequence_end'"),
    ({"inputs": [TENSOR], "paramters": {"gain": 5}}, b"", "did you mean 'parameters'"),
    ({"inputs": [TENSOR, GAIN], "parameters": {"gain": 5}}, b"", "'gain' is given twice"),
    (changed(parameters={"binary_size": 8}), b"", "did you mean 'binary_data_size'"),
    (changed(shape=[3]) | {"parameters": {"gain": 5, "sequence_start": True}}, b"", "elements"),
    (changed(shape=[3]) | {"parameters": {"sequence_end": True}}, b"", "elements"),
]


@pytest.mark.parametrize(("bad", "data", "cause"), BAD, ids=range(len(BAD)))
def test_a_refused_request_leaves_its_stream_as_it_was(server, bad, data, cause):
    server.infer("total", X, sequence_id="kept", sequence_start=True)
    request = copy.deepcopy(bad)
    request.setdefault("parameters", {})["sequence_id"] = "kept"
    head = json.dumps(request).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    assert cause in error(server.http.post(INFER, content=head + data, headers=headers))
    assert output(server.infer("total", X, sequence_id="kept", sequence_end=True)) == [2, 4]


def test_bad_envelopes(server):
    def post(body, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return server.http.post(INFER, content=body, headers=named)

    good = json.dumps({"inputs": [TENSOR]}).encode()
    assert "malformed JSON" in error(post(good[:-1]))
    assert "malformed JSON" in error(post(b"\xff\xfe\xfd"))
    assert "but the body has" in error(post(good, Inference_Header_Content_Length="999"))
    assert "a number of bytes" in error(post(good, Inference_Header_Content_Length="-1"))
    assert output(post(zlib.compress(good), Content_Encoding="deflate")) == [1, 2]
    assert "not valid gzip" in error(post(good, Content_Encoding="gzip"))
    assert "one whole gzip" in error(post(gzip.compress(good)[:-4], Content_Encoding="gzip"))
    assert "gzip or deflate" in error(post(good, Content_Encoding="br"), 415)
    large = good + b" " * (1 << 20)
    assert "the body is over" in error(post(large), 413)
    assert "the body is over" in error(post(iter([large])), 413)
    assert "decompressed body" in error(post(gzip.compress(large), Content_Encoding="gzip"), 413)
    for key in (-1, 2**64, 1.5, True, "s" * 257):
        assert "'sequence_id' must be" in error(server.infer("total", X, sequence_id=key))
    assert "need a 'sequence_id'" in error(server.infer("total", X, sequence_start=True))
    assert "lacks the input 'b'" in error(server.infer("pair", floats("a", 1)))
    assert "use the WebSocket" in error(server.infer("endless", {}))
    assert "no model 'other'" in error(server.infer("other", X), 404)
    assert "no version '2'" in error(server.http.get("/v2/models/total/versions/2"), 404)
    assert "Method Not Allowed" in error(server.http.get(INFER), 405)
    assert server.http.get(INFER).headers["Allow"] == "POST"
    assert "Not Found" in error(server.http.get("/v1"), 404)


def test_the_rates_tell_which_outputs_keep_pace():
    graph = df.Graph("paces")
    x, y = graph.input("x", (6,)), graph.input("y", (None,))
    held, late = flow.memorize(np.zeros(6, np.float32)), flow.memorize(np.zeros(6, np.float32))
    bursts = flow.pop(flow.stack(x, 3))
    late.feed(bursts)
    outputs = {
        "same": x,
        "scaled": x * graph.parameter("gain", 2.0),
        "loop": held.feed(held.previous * 2 + x),
        "regrouped": flow.stack(flow.pop(x), 6),
        "framed": signal.frame(x, 8, 6),
        "previous": held.previous,
        "popped": flow.pop(x),
        "stacked": flow.stack(x, 2),
        "bursts": bursts,
        "waits": late.previous + x,
        "chunks": signal.frame(y, 4),
    }
    for name, value in outputs.items():
        graph.output(name, value)
    assert paced_outputs(graph) == {name: {"x"} for name in list(outputs)[:5]}
    with df.compile(graph, "numpy").open_static_stream() as stream:
        steps = [stream.step({"x": np.ones(6), "y": np.ones(3)}) for _ in range(6)]
    steady = [name for name in outputs if all(len(step[name]) == 1 for step in steps)]
    assert steady == list(outputs)[:5]
