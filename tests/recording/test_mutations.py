"""A replay fails for each change that alters a live run, and passes for each that does not.

No change is marked as one or the other. The changed service is run live to find out.
"""

import collections
import datetime as dt
import functools
import logging
import random
import types
from decimal import ROUND_DOWN

import pytest

import dataflow as df
from tests.recording.shop import build, live

pytestmark = pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")


def refuse(item):
    def check(raw):
        if raw["item"] == item:
            raise ValueError(item)

    return check


def audit(order):
    df.operator(outputs=())(lambda order, context: context.calls["audit"].append(order))(order)


def audit_nothing(order):
    audit(df.operator(lambda order: order if order.count > 1000 else df.NOTHING)(order))


CHANGES = {
    "nothing": {},
    "a filter passes more": {"least": 0},
    "a filter passes less": {"most": 5},
    "a filter's bound moves past no order": {"most": 20},
    "a text's case": {"case": str.upper},
    "a text is stripped of nothing": {"case": str.strip},
    "a request": {"item": str.title},
    "a request is made in another way": {"item": str.lower},
    "a Decimal's factor": {"tax": "1.20"},
    "a Decimal's factor is spelt otherwise": {"tax": "1.190"},
    "a Decimal's rounding": {"rounding": ROUND_DOWN},
    "a Decimal's places": {"places": "0.001"},
    "a date": {"days": 31},
    "a date's zone": {"zone": dt.timezone(dt.timedelta(hours=1))},
    "a flag": {"urgent_from": 3},
    "fewer retries": {"retries": 0},
    "more retries": {"retries": 2},
    "a timeout that a call outlasts": {"timeout": 2},
    "a timeout that no further call outlasts": {"timeout": 5},
    "no timeout": {"timeout": None},
    "the backoff": {"backoff": 2},
    "the concurrency": {"concurrency": 3},
    "no fallback": {"fallback": None},
    "a restart for the fallback": {"fallback": None, "restarts": 5},
    "restarts beside the fallback": {"restarts": 5},
    "too few restarts beside the fallback": {"restarts": 1},
    "the fallback's value": {"fallback": lambda error, item: 998},
    "the fallback reads the error": {"fallback": lambda e, item: getattr(e, "status", 999)},
    "the fallback reads the error, to no effect": {
        "fallback": lambda e, item: 999 * (isinstance(e, TimeoutError) or e.status == 410)
    },
    "the fallback raises": {"fallback": lambda error, item: error.status},
    "a default that the stream never set": {"weight": 0.25},
    "a default that the stream set later": {"bonus": 4},
    "a default, by less than is used": {"bonus": 3.5},
    "a class's first state": {"start": 1},
    "a state's class": {"counter": collections.OrderedDict},
    "no flush": {"flushes": False},
    "a loop's factor, by one bit": {"decay": 0.9000001},
    "an impure class's setting": {"currency": "USD"},
    "a sink's constant": {"table": "bills"},
    "a sink's batches": {"batch": 3},
    "a sink's field": {"stored": lambda each: each.model_copy(update={"customer": "?"})},
    "a sink gets a copy": {"stored": lambda each: each.model_copy()},
    "a sink gets less": {"stored": lambda each: each if each.customer == "Ann" else df.NOTHING},
    "no sink": {"stores": 0},
    "a second sink": {"stores": 2},
    "a new sink": {"extra": audit},
    "a new sink that is never called": {"extra": audit_nothing},
    "a window of a generator's tokens": {"words": 3},
    "a new crash": {"check": refuse("teapot")},
    "a new check that passes": {"check": refuse("kettle")},
    "an interrupt": {"alarm_from": 5},
    "an interrupt's bound moves past no order": {"alarm_from": 500},
    "no output": {"outputs": lambda named: {n: v for n, v in named.items() if n != "words"}},
    "a new output": {"outputs": lambda named: named | {"again": named["mean"]}},
    "two outputs change places": {
        "outputs": lambda named: named | {"mean": named["amounts"], "amounts": named["mean"]}
    },
    "the outputs' order": {"outputs": lambda named: dict(reversed(named.items()))},
    "the order of a dict's keys": {"key_order": reversed},
    "the order of a merge's inputs": {"merged": reversed},
    "the class of a token between nodes": {"inner": types.SimpleNamespace},
    "a further key in a token between nodes": {"inner": functools.partial(dict, note="")},
    "further nodes, which shift the others' names": {"split": True},
    "pure nodes' names": {"names": {"parse": "read", "bill": "charge", "merge": "both"}},
    "impure nodes' names": {"names": {"price": "ask", "store0": "save", "announce": "say"}},
    "retries on a pure node": {"pure_options": {"retries": 2}},
    "a fallback on a pure node": {"pure_options": {"fallback": lambda error, raw: df.NOTHING}},
    "the back end": {"backend": "native"},
    "the channels' capacity": {"capacity": 2},
}


def test_the_verdict_is_that_of_a_live_run(tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "dataflow")
    runs = {}
    for seed, finishes in enumerate([True, False]):
        run, file = functools.partial(live, seed=seed, finishes=finishes), tmp_path / str(seed)
        runs[run] = file, run(build(), record=file)
    wrong, verdicts, rng = {}, collections.Counter(), random.Random(0)
    for title, changes in CHANGES.items():
        program, (run, (file, usual)) = build(**changes), rng.choice(list(runs.items()))
        is_same = run(program) == usual
        verdicts[is_same] += 1
        if (report := df.replay(file, program)).matches != is_same:
            wrong[title] = str(report)
    assert not wrong, "\n\n".join(f"{title}: {report}" for title, report in wrong.items())
    assert verdicts[False] >= 30
    assert verdicts[True] >= 20
