"""`python -m benchmarks.simulation`: 200 runs of a service of ten nodes."""

from __future__ import annotations

import collections
from typing import Any

import trio

import dataflow as df
from benchmarks.measure import seconds
from dataflow import flow, testing

RUNS, ORDERS = 200, 10


@df.operator
def parse(number: int) -> dict[str, Any]:
    return {"id": number, "customer": number % 3, "item": f"item {number}"}


@df.operator(retries=2, timeout=5, concurrency=4, fallback=lambda error, order: 0)
async def price(order: dict[str, Any]) -> int:
    await trio.sleep(0.2)
    return len(order["item"])


@df.operator(retries=1, timeout=2, fallback=lambda error, order: "guest")
async def customer(order: dict[str, Any]) -> str:
    await trio.sleep(0.1)
    return f"customer {order['customer']}"


@df.operator
def bill(order: dict[str, Any], cents: int, who: str) -> dict[str, Any]:
    return {"id": order["id"], "name": who, "cents": cents}


@df.operator(state=("totals",))
class Totals:
    def __init__(self) -> None:
        self.totals = collections.Counter[str]()

    def __call__(self, invoice: dict[str, Any]) -> int:
        self.totals[invoice["name"]] += invoice["cents"]
        return self.totals[invoice["name"]]


@df.operator(retries=3)
async def charge(invoice: dict[str, Any], *, context: dict[int, int]) -> int:
    await trio.sleep(0.3)
    return context.setdefault(invoice["id"], invoice["cents"])


@df.operator(outputs=(), retries=2)
async def store(batch: list[Any]) -> None:
    await trio.sleep(0.1)


def service() -> df.Graph:
    graph = df.Graph("orders")
    order = parse(graph.input("orders", dtype=object))
    invoice = bill(order, price(order), customer(order))
    events = flow.merge(Totals()(invoice), charge(invoice))
    store(flow.window(events, 4))
    graph.output("events", df.operator(repr)(events))
    return graph


def check(outputs: dict[str, list[Any]], charged: dict[int, int]) -> None:
    assert len(outputs["events"]) == 2 * len(charged) == 2 * ORDERS


def main() -> None:
    program, feeds = df.compile(service()), {"orders": range(ORDERS)}
    options: dict[str, Any] = {"context": dict, "errors": [ConnectionError], "runs": RUNS}
    took = seconds(lambda: testing.simulate(program, feeds, check, **options))
    print(f"{RUNS} simulated runs of {ORDERS} orders through ten nodes take {took:.1f} s")


if __name__ == "__main__":
    main()
