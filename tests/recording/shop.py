"""A shop's service, which `build` changes in any of many ways, and the world that it calls."""

import collections
import contextlib
import dataclasses
import datetime as dt
import enum
import random
import types
import uuid
from decimal import ROUND_HALF_UP, Decimal

import pydantic
import trio

import dataflow as df
from dataflow import flow, ops
from tests.running import in_trio, open_stream

MONDAY = dt.datetime(2024, 3, 4, 9, tzinfo=dt.UTC)


class Handling(enum.Flag):
    FRAGILE = 1
    URGENT = 2


@dataclasses.dataclass(frozen=True)
class Order:
    id: uuid.UUID
    customer: str
    item: str
    count: int


class Invoice(pydantic.BaseModel):
    customer: str
    total: Decimal
    due: dt.datetime
    handling: Handling


class Refused(Exception):
    def __init__(self, item, *, status):
        super().__init__(f"no price for {item}")
        self.status = status


class World:
    """The same request gets the same answers, in the same time, however the service has changed."""

    def __init__(self):
        self.calls = collections.defaultdict(list)

    async def price(self, item):
        self.calls["price"].append(item)
        await trio.sleep({"slow": 3, "stuck": 60}.get(item, 0.5))
        if item == "gone" or (item == "flaky" and self.calls["price"].count(item) % 2):
            raise Refused(item, status=410 if item == "gone" else 503)
        return {"cents": 101 * len(item), "at": MONDAY + dt.timedelta(hours=len(item))}


def orders(seed):
    """Each kind of item is among them, and an order that is not valid."""
    rng = random.Random(seed)
    items = ["tea", "flaky", "slow", "gone", "stuck", "vase", "vase", "teapot", "tea"]
    counts = [2, 1, 4, 2, 1, 0, 9, 3, 1]
    made = [
        {"id": rng.getrandbits(128), "customer": name, "item": item, "count": count}
        for item, count, name in zip(items, counts, ["Ann", "Bo", "Ann"] * 3, strict=True)
    ]
    return rng.sample(made, len(made))


USUAL = {
    "least": 1, "most": 50, "case": str, "item": str, "tax": "1.19", "rounding": ROUND_HALF_UP,
    "places": "0.01", "days": 30, "zone": dt.UTC, "urgent_from": 4, "retries": 1, "timeout": 10,
    "backoff": 0.1, "concurrency": 1, "fallback": lambda error, item: 999, "weight": 0.5,
    "bonus": 3, "start": 0, "decay": 0.9, "currency": "EUR", "table": "invoices", "batch": 2,
    "stored": lambda invoice: invoice, "counter": collections.Counter, "flushes": True,
    "words": 2, "check": None, "inner": dict, "stores": 1, "names": {}, "backend": "numpy",
    "capacity": 64, "restarts": 0, "alarm_from": 99, "outputs": None, "extra": None,
    "pure_options": {}, "merged": list, "split": False, "key_order": list,
}  # fmt: skip


def build(**changes):
    o = types.SimpleNamespace(**USUAL | changes)

    def named(name):
        return {"name": o.names.get(name, name)}

    @df.operator(**o.pure_options)
    def parse(raw):
        if o.check:
            o.check(raw)
        if not o.least <= raw["count"] <= o.most:
            return df.NOTHING
        return Order(uuid.UUID(int=raw["id"]), o.case(raw["customer"]), raw["item"], raw["count"])

    def fall_back(error, item):
        return {"cents": o.fallback(error, item), "at": MONDAY}

    @df.operator(
        retries=o.retries,
        timeout=o.timeout,
        backoff=o.backoff,
        concurrency=o.concurrency,
        restarts=o.restarts,
        fallback=o.fallback and fall_back,
    )
    async def price(item, *, context):
        return await context.price(item)

    @df.operator
    def cost(order, quote):
        return o.inner(net=Decimal(quote["cents"] * order.count) / 100, at=quote["at"])

    @df.operator
    def bill(order, costs):
        costs = costs if isinstance(costs, dict) else vars(costs)
        handling = Handling.FRAGILE | (
            Handling.URGENT if order.count >= o.urgent_from else Handling(0)
        )
        total = (costs["net"] * Decimal(o.tax)).quantize(Decimal(o.places), o.rounding)
        due = (costs["at"] + dt.timedelta(o.days)).astimezone(o.zone)
        return Invoice(customer=order.customer, total=total, due=due, handling=handling)

    @df.operator(state=("points",))
    class Loyalty:
        def __init__(self):
            self.points = o.counter({"Ann": o.start})

        def __call__(self, invoice, bonus):
            name = invoice.customer
            self.points[name] = self.points.get(name, 0) + int(invoice.total) + int(bonus)
            return dict(o.key_order([("customer", name), ("points", self.points[name])]))

        def flush(self):
            return self.points if o.flushes else None

    @df.operator
    class Announce:
        def __init__(self, currency):
            self.currency = currency

        async def __call__(self, invoice, *, context):
            context.calls["announce"].append((invoice.total, self.currency))
            for word in ("pay", invoice.total, self.currency):
                await trio.sleep(0.01)
                yield word

    @df.operator(outputs=())
    async def store(batch, table, *, context):
        context.calls["store"].append((table, batch))

    graph = df.Graph("shop")
    order = parse(graph.input("orders", dtype=object), **named("parse"))
    if o.split:
        order = df.operator(lambda order: order)(order)
    item = df.operator(lambda order: o.item(order.item))(order)
    invoice = bill(order, cost(order, price(item, **named("price"))), **named("bill"))
    amount = df.operator(shape=(), dtype="float32")(lambda each: float(each.total))(invoice)
    mean = flow.memorize(0.0, name="mean")
    level = amount * graph.parameter("weight", o.weight)
    level = ops.multiply(level, 1.0) if o.split else level
    large, small = flow.keep(amount, amount > 8), flow.drop(amount, amount > 8)
    kept = flow.window(df.operator(lambda each: o.stored(each))(invoice), o.batch)
    for number in range(o.stores):
        store(kept, o.table, **named(f"store{number}"))
    words = Announce(o.currency)(invoice, **named("announce"))
    flow.interrupt(named("announce")["name"], when=amount > o.alarm_from)
    outputs = {
        "invoices": invoice,
        "points": Loyalty()(invoice, graph.parameter("bonus", float(o.bonus)), name="loyalty"),
        "mean": mean.feed(mean.previous * o.decay + level),
        "amounts": flow.merge(*o.merged([large, -small]), **named("merge")),
        "words": flow.window(words, o.words),
    }
    if o.extra:
        o.extra(order)
    for name, value in (o.outputs or dict)(outputs).items():
        graph.output(name, value)
    return df.compile(graph, o.backend, capacity=o.capacity)


def live(program, seed, *, finishes=True, record=None):
    """All that the outside sees of a run, as text: its outputs, its calls and its failure."""
    world, given, ending = World(), collections.defaultdict(list), []

    def keep(outputs):
        for name, tokens in outputs.items():
            given[name] += [dict(sorted(t.items())) if type(t) is dict else t for t in tokens]

    async def main():
        with contextlib.suppress(InterruptedError):
            async with open_stream(program, context=world, record=record) as stream:
                try:
                    for number, order in enumerate(orders(seed)):
                        keep(await stream.step({"orders": order}))
                        if number == 4:
                            stream.set(bonus=7.0)
                            stream.reset("mean")
                    if finishes:
                        keep(await stream.finish())
                        return
                except df.NodeError as error:
                    ending.append(repr(error.__cause__))
                    return
                raise InterruptedError  # as when a client goes away

    in_trio(main)
    return repr((sorted(given.items()), sorted(world.calls.items()), ending))
