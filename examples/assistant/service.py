"""The service: retrieve a passage, let a model call tools until it has enough, stream its answer.

docs/assistant.md builds this file step by step.
"""

import contextlib
import json
import re
import uuid
import zlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import httpx
import numpy as np
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse

import dataflow as df
from dataflow import aio, flow, ops

History = list[dict[str, Any]]

PASSAGES = (
    "A parcel is shipped within two days of its order.",
    "We refund any order that is lost or arrives broken.",
    "Support is open from nine to five on weekdays.",
)
WIDTH = 512


def word_counts(texts: list[str]) -> np.ndarray[Any, Any]:
    """Stands in for an embedding model, which is much cheaper for many texts at once."""
    vectors = np.zeros((len(texts), WIDTH), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        for word in re.findall(r"\w+", text.lower()):
            vector[zlib.crc32(word.encode()) % WIDTH] += 1
    return vectors


@df.operator(batch=32, batch_wait=0.005, blocking=True, shape=(WIDTH,))
def embed(questions: list[str]) -> list[Any]:
    return list(word_counts(questions))


@df.operator
def open_conversation(question: str, passage: int) -> History:
    return [
        {"role": "system", "content": PASSAGES[passage]},
        {"role": "user", "content": question},
    ]


API = df.Limit(concurrency=20, per_second=200)


def is_transient(error: Exception) -> bool | float:
    """Whether to try again, or how many seconds the API asks us to wait first."""
    if not isinstance(error, httpx.HTTPStatusError):
        return isinstance(error, httpx.TransportError | TimeoutError)
    if error.response.status_code == 429:
        return float(error.response.headers.get("Retry-After", 1))
    return error.response.is_server_error


@df.operator(limit=API, timeout=2, retries=5, retry_if=is_transient)
async def think(history: History, *, context: httpx.AsyncClient) -> History:
    response = await context.post("/model/next", json=history)
    return [*history, response.raise_for_status().json()]


def tell_the_model(error: Exception, history: History) -> History:
    return [*history, {"role": "tool", "content": {"error": type(error).__name__}}]


@df.operator(limit=API, timeout=2, retries=5, retry_if=is_transient, fallback=tell_the_model)
async def use_tool(history: History, *, context: httpx.AsyncClient) -> History:
    call = history[-1]["call"]
    # A reply may be lost after the work is done. With the call's id, a retry is not done twice.
    response = await context.post("/tools", json=call, headers={"Idempotency-Key": call["id"]})
    return [*history, {"role": "tool", "content": response.raise_for_status().json()}]


@df.operator
def wants_a_tool(history: History) -> bool:
    return "call" in history[-1]


@df.operator(limit=API, timeout=10, retries=5, retry_if=is_transient)
async def answer(history: History, *, context: httpx.AsyncClient) -> AsyncIterator[str]:
    async with context.stream("POST", "/model/answer", json=history) as response:
        async for word in response.raise_for_status().aiter_lines():
            yield word


def build_graph() -> df.Graph:
    graph = df.Graph("assistant", loop="asyncio")
    question = graph.input("question", dtype=object)
    nearest = ops.argmax(word_counts(list(PASSAGES)) @ embed(question))
    (history,) = flow.while_loop(
        wants_a_tool,
        lambda history: think(use_tool(history)),
        think(open_conversation(question, nearest)),
        max_iterations=8,
        name="agent",
    )
    graph.output("words", answer(history))
    return graph


def make_app(api: httpx.AsyncClient, recordings: Path | None = None) -> FastAPI:
    """With a folder for `recordings`, each request leaves one there."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with aio.open_supervisor(df.compile(build_graph()), max_streams=500) as supervisor:
            app.state.supervisor = supervisor
            yield

    app = FastAPI(lifespan=lifespan)

    async def open_stream() -> AsyncIterator[df.Stream]:
        """The block ends with the response, or when the client leaves, and so does the work."""
        record = recordings and recordings / f"{uuid.uuid4()}.mcap"
        try:
            async with app.state.supervisor.open_stream(context=api, record=record) as stream:
                yield stream
        except df.OverloadError:
            raise HTTPException(503, headers={"Retry-After": "1"}) from None

    @app.post("/ask")
    async def ask(
        question: Annotated[str, Body(embed=True, max_length=1000)],
        stream: Annotated[df.Stream, Depends(open_stream)],
    ) -> StreamingResponse:
        async def lines() -> AsyncIterator[str]:
            try:
                async for word in stream.read("words"):
                    yield json.dumps({"word": word}) + "\n"
            except df.NodeError:  # its cause is in the log, and is no business of the client's
                yield json.dumps({"error": "the answer is incomplete; ask again"}) + "\n"

        await stream.send({"question": question})
        await stream.end()
        return StreamingResponse(lines(), media_type="application/x-ndjson")

    return app
