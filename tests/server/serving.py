"""Servers on loopback, in a thread or as the command, and clients for them."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import numpy as np
import tritonclient.http as triton
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import dataflow as df
from dataflow.server import Application, Limits
from dataflow.server.running import configure
from tests.server import models
from tests.shared import ROOT

MODELS = Path(models.__file__)
PATIENCE = 30


@functools.cache
def program(name):
    return df.compile(getattr(models, name)())


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, address, stack):
        self.address, self.url = address, f"http://{address}"
        self.http = stack.enter_context(
            httpx.Client(base_url=self.url, trust_env=False, timeout=PATIENCE, verify=False)
        )

    def triton(self):
        return triton.InferenceServerClient(self.address)

    def socket(self, model, **options):
        url = f"ws://{self.address}/stream/{model}"
        return connect(url, proxy=None, max_size=None, close_timeout=0.2, **options)

    @contextlib.contextmanager
    def stream(self, model, options=None, **start):
        with self.socket(model, **(options or {})) as opened:
            talk = Talk(opened)
            talk.say("start", **start)
            yield talk

    def infer(self, model, inputs, **parameters):
        tensors = [
            {
                "name": name,
                "datatype": np_to_triton_dtype(x.dtype),
                "shape": x.shape,
                "data": x.ravel().tolist(),
            }
            for name, x in inputs.items()
        ]
        request = {"inputs": tensors, "parameters": parameters}
        return self.http.post(f"/v2/models/{model}/infer", json=request)

    def status(self):
        return self.http.get("/status").json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


class Talk:
    """The client's side of a WebSocket stream."""

    def __init__(self, opened):
        self.socket = opened
        self.send = opened.send

    def say(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def floats(self, *values):
        self.socket.send(np.array(values, "<f4").tobytes())

    def hear(self):
        """The next message after 'ready'."""
        message = self.socket.recv(PATIENCE)
        if isinstance(message, str):
            parsed = json.loads(message)
            return self.hear() if parsed["type"] == "ready" else parsed
        start = 4 + int.from_bytes(message[:4], "little")
        header, data = json.loads(message[4:start]), message[start:]
        assert start % 8 == 0
        if header["dtype"] != "bytes":
            data = np.frombuffer(data, header["dtype"]).reshape(header["shape"])
        return header | {"data": data}

    def rest(self):
        """All messages until the close, and its code."""
        heard = []
        try:
            while True:
                heard.append(self.hear())
        except ConnectionClosed as closed:
            return heard, closed.rcvd.code

    def finish(self):
        self.say("end")
        heard, code = self.rest()
        assert (heard[-1]["type"], code) == ("end", 1000), heard[-1]
        return data_of(heard)


def data_of(heard):
    return [message["data"] for message in heard if message["type"] == "output"]


@contextlib.contextmanager
def in_thread(application, limits=None, *, prefix="", config=None, port=0):
    server = uvicorn.Server(config or configure(application, limits or Limits()))
    with socket.create_server(("127.0.0.1", port)) as listener, contextlib.ExitStack() as stack:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive())
            yield Server(f"127.0.0.1:{listener.getsockname()[1]}{prefix}", stack)
        finally:
            server.should_exit = True
            thread.join()


def serving(*names, limits=None, **options):
    limits = Limits(**{"drain_seconds": 0.01, **(limits or {})})
    programs = {name: program(name) for name in names}
    return in_thread(Application(programs, limits=limits, **options), limits)


@contextlib.contextmanager
def command(folder, *words, **environment):
    """`dataflow serve`, with its log in a file."""
    log = folder / "log.jsonl"
    arguments = [sys.executable, "-m", "dataflow", "serve", *map(str, words), "--port", "0"]
    inherited = {name: value for name, value in os.environ.items() if name != "DATAFLOW_TOKEN"}
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(log.open("w"))
        process = stack.enter_context(
            subprocess.Popen(
                arguments, stdout=subprocess.PIPE, stderr=errors, env=inherited | environment
            )
        )
        stack.callback(process.kill)
        line = process.stdout.readline().decode()
        assert line.startswith("Serving "), log.read_text()
        server = Server(line.split("http://")[1].strip(), stack)
        server.process = process
        server.events = lambda: list(map(json.loads, log.read_text().splitlines()))
        yield server


def documented(language):
    """The clients in the docs, which need a server to run."""
    page = (ROOT / "docs" / "serving-protocols.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
