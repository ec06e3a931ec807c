import ast
import asyncio
import re
import subprocess
import sys

import numpy as np
import pytest

from dataflow import testing
from examples.assistant import __main__ as assistant
from examples.assistant import service, test_service
from examples.assistant.shop import Shop
from tests.shared import ROOT
from tests.test_docs import program


def printed(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True, timeout=120)


def test_the_segmenter_finds_each_utterance_with_its_padding():
    found = np.array(re.findall(r"[\d.]+(?= s)", printed("examples/segmenter.py")), float)
    speech = np.array([0.54, 1.70, 2.53, 3.94, 4.90, 6.24])
    np.testing.assert_allclose(found, speech + np.tile([-0.2, 0.2], 3), atol=0.08)


def with_the_assistant(shop, use):
    async def main():
        async with assistant.serving(shop.app) as api:
            async with assistant.serving(app := service.make_app(api)) as client:
                return await use(client, app.state)

    return asyncio.run(main())


def test_the_assistant_answers_through_failures():
    async def use(client, state):
        asking = (assistant.ask(client, question) for question in assistant.QUESTIONS)
        return await asyncio.gather(*asking), state.supervisor.statistics().nodes

    shop = Shop(seconds=0.002, trouble=0.15)
    answers, nodes = with_the_assistant(shop, use)
    assert answers == [
        f"{service.PASSAGES[0]} Order 1001 was shipped.",
        f"{service.PASSAGES[1]} Order 1002 was refunded.",
        "I cannot find that order.",
        service.PASSAGES[2],
    ]
    assert shop.refunds == ["1002"]
    assert sum(node.errors for node in nodes.values()) > 1  # one is the 404, which is not retried


def test_the_assistant_tells_of_an_api_that_is_down():
    said = with_the_assistant(Shop(0.001, 1), lambda client, _: assistant.ask(client, "Hello"))
    assert said == "the answer is incomplete; ask again"


def test_the_assistant_stops_when_its_client_leaves_in_mid_loop():
    class Stuck(Shop):
        async def use_tool(self, call: dict[str, str]) -> None:
            reached.set()
            await released.wait()

    async def use(client, state):
        async with client.stream("POST", "/ask", json={"question": "Order 1002?"}):
            await reached.wait()
            assert service.API.in_flight == 1
        while state.supervisor.statistics().open_streams:
            await asyncio.sleep(0.01)
        released.set()
        return state.supervisor.statistics().nodes["agent/body/use_tool"].firings

    reached, released = asyncio.Event(), asyncio.Event()
    assert (with_the_assistant(Stuck(0, 0), use), service.API.in_flight) == (0, 0)


def test_the_assistants_simulation_finds_a_refund_that_is_made_twice(monkeypatch, tmp_path):
    class Forgetful(Shop):
        async def _take_time(self):
            self._replies.clear()

    monkeypatch.setattr(test_service, "Shop", Forgetful)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(testing.SimulationFailure, match=r"(?s)use_tool.*after its work"):
        test_service.test_a_lost_order_is_refunded_once_whatever_fails()


def test_the_manual_shows_the_assistants_own_code():
    def statements(source):
        kept = (s for s in ast.parse(source).body if not isinstance(s, ast.Expr))
        return set(map(ast.unparse, kept))

    page = statements(program((ROOT / "docs" / "assistant.md").read_text()))
    assert statements((ROOT / "examples" / "assistant" / "service.py").read_text()) <= page
