"""A stand-in for the APIs that the service calls: a scripted model, and the shop's tools."""

import asyncio
import itertools
import random
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

from examples.assistant.service import History

ORDERS = {"1001": "shipped", "1002": "lost"}


class Shop:
    """Each call takes about `seconds`. A share of them, `trouble`, fail or hang."""

    def __init__(self, seconds: float = 0.05, trouble: float = 0.25, seed: int = 0) -> None:
        self.seconds, self.trouble, self._random = seconds, trouble, random.Random(seed)
        self.calls = 0
        self._ids = itertools.count()  # with random ones, no two simulations would be the same
        self.refunds: list[str] = []
        self._replies: dict[str, dict[str, Any]] = {}
        self.app = FastAPI(dependencies=[Depends(self._take_time)])
        self.app.post("/model/next")(self.next_message)
        self.app.post("/model/answer")(self.answer)
        self.app.post("/tools")(self.use_tool)

    async def _take_time(self) -> None:
        self.calls += 1
        # All is drawn before any wait, so the seed alone says which calls fail.
        fails, pace = self._random.random() < self.trouble, self._random.uniform(0.5, 1.5)
        status = self._random.choice([429, 429, 503, 503, 504])
        await asyncio.sleep(self.seconds * pace)
        if fails:
            await asyncio.sleep(50 * self.seconds * (status == 504))
            raise HTTPException(status, headers={"Retry-After": f"{2 * self.seconds:g}"})

    async def next_message(self, history: History) -> dict[str, Any]:
        last = history[-1]["content"]
        if history[-1]["role"] == "user" and (order := re.search(r"\d+", last)):
            return self._calling("find_order", order[0])
        if history[-1]["role"] == "tool" and last.get("status") == "lost":
            return self._calling("refund", last["order"])
        return {"role": "assistant", "content": None}

    async def answer(self, history: History) -> StreamingResponse:
        found = [message["content"] for message in history if message["role"] == "tool"]
        text = history[0]["content"]
        if found and "error" in found[-1]:
            text = "I cannot find that order."
        elif found:
            text += f" Order {found[-1]['order']} was {found[-1]['status']}."

        async def words() -> AsyncIterator[str]:
            for word in text.split():
                await asyncio.sleep(self.seconds / 5)
                yield word + "\n"

        return StreamingResponse(words(), media_type="text/plain")

    async def use_tool(
        self, call: dict[str, str], idempotency_key: Annotated[str, Header()]
    ) -> dict[str, Any]:
        if (order := call["order"]) not in ORDERS:
            raise HTTPException(404)
        if call["tool"] == "find_order":
            return {"order": order, "status": ORDERS[order]}
        if idempotency_key not in self._replies:
            self.refunds.append(order)
            self._replies[idempotency_key] = {"order": order, "status": "refunded"}
        return self._replies[idempotency_key]

    def _calling(self, tool: str, order: str) -> dict[str, Any]:
        call = {"id": f"call-{next(self._ids)}", "tool": tool, "order": order}
        return {"role": "assistant", "content": None, "call": call}
