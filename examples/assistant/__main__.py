"""Start the service and its APIs on loopback, and ask some questions at once.

python -m examples.assistant [FOLDER]      also records each request there
"""

import asyncio
import contextlib
import json
import logging
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import httpx
import uvicorn
from fastapi import FastAPI

from examples.assistant.service import make_app
from examples.assistant.shop import Shop

QUESTIONS = (
    "When is my parcel shipped? It is order 1001.",
    "Order 1002 is lost or broken. Can I have a refund?",
    "What became of order 7?",
    "When is support open?",
)


@contextlib.asynccontextmanager
async def serving(app: FastAPI) -> AsyncIterator[httpx.AsyncClient]:
    """Run the app under uvicorn on a free loopback port, and give a client of it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        running = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            await running


async def ask(client: httpx.AsyncClient, question: str) -> str:
    async with client.stream("POST", "/ask", json={"question": question}) as response:
        lines = [json.loads(line) async for line in response.raise_for_status().aiter_lines()]
    return " ".join(line.get("word") or line["error"] for line in lines)


async def main(recordings: Path | None) -> None:
    logging.getLogger("dataflow").setLevel(logging.ERROR)  # or it would tell of every retry
    shop = Shop()
    async with serving(shop.app) as api, serving(app := make_app(api, recordings)) as client:
        answers = await asyncio.gather(*(ask(client, question) for question in QUESTIONS))
        nodes = app.state.supervisor.statistics().nodes
    for question, answer in zip(QUESTIONS, answers, strict=True):
        print(f"{question}\n    {answer}")
    failed = sum(node.errors for node in nodes.values())
    print(f"{failed} of {shop.calls} calls failed. Refunded: {shop.refunds}")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]) if sys.argv[1:] else None))
