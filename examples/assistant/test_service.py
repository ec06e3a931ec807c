"""The service's own tests, which need no server: pytest examples/assistant"""

from collections.abc import Callable
from typing import Any

import httpx

import dataflow as df
from dataflow import testing
from examples.assistant.service import build_graph
from examples.assistant.shop import Shop


def test_a_recorded_refund(replay: Callable[..., Any]) -> None:
    """In that request, calls failed and were retried. Now none is made."""
    report = replay("refund.mcap", df.compile(build_graph()))
    assert " ".join(report.outputs["words"]).endswith("Order 1002 was refunded.")


class FakeApi(httpx.AsyncClient):
    """Calls a healthy shop in this process, and so in virtual time."""

    def __init__(self) -> None:
        self.shop = Shop(trouble=0)
        super().__init__(transport=httpx.ASGITransport(self.shop.app), base_url="http://shop")


def test_a_lost_order_is_refunded_once_whatever_fails() -> None:
    def check(outputs: dict[str, list[str]], api: FakeApi) -> None:
        assert api.shop.refunds in ([], ["1002"])
        assert api.shop.refunds or "refunded." not in outputs["words"]

    testing.simulate(
        build_graph(),
        {"question": ["Where is order 1002?"]},
        check,
        context=FakeApi,
        errors={"agent": [httpx.ReadError("the connection was reset")]},
        runs=25,
    )
