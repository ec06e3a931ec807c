"""Each key's results have the bits of that key run alone, and come in the order of the tokens."""

import functools
import os
import random

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from tests.keys.functions import (
    FUNCTIONS,
    each_alone,
    exact,
    keyed_graph,
    plain_graph,
    random_feeds,
)
from tests.random_graphs import random_recipe
from tests.running import WAYS, in_trio, joined, open_stream, rounds

pytestmark = pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")
SEEDS = [
    seed
    for seed in range(int(os.environ.get("RANDOM_KEYED", 12)))
    if (feeds := random_recipe(seed).feeds()) and all(feeds.values())
]
"""Those whose graphs have tokens to give a key."""
IDLE = 9


@functools.cache
def alone(function, backend):
    return df.compile(plain_graph(function), backend)


@functools.cache
def keyed(function, backend, timed=False, capacity=64):
    options = {"idle": IDLE, "key_dtype": "int64"} if timed else {}
    return df.compile(keyed_graph(function, **options), backend, capacity=capacity)


def in_pieces(programs, feeds, seed, parameters=None):
    """Random runs of tokens, each sent to a new stream that starts from the last one's snapshot."""
    rng, tokens, results = random.Random(seed), rounds(feeds), []

    async def main():
        restore, is_last = None, False
        while not is_last:
            options = {"restore": restore} if restore else {"parameters": parameters}
            async with open_stream(rng.choice(programs), **options) as stream:
                for _ in range(rng.randint(0, min(len(tokens), 25))):
                    await stream.send(tokens.pop(0))
                if is_last := not tokens:
                    results.append(await stream.finish())
                else:
                    results.append(await stream.step(tokens.pop(0)))
                    restore = await stream.snapshot()

    in_trio(main)
    return joined(programs[0], results)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_way_to_run_gives_what_each_key_gives_alone(function, backend, timed):
    feeds = random_feeds(FUNCTIONS.index(function), 30, timed=timed)
    expected = exact(each_alone(alone(function, backend), feeds, IDLE if timed else None))
    assert len(set(expected["key"])) > 1
    program = keyed(function, backend, timed)
    for name, way in WAYS.items():
        assert exact(way(program, feeds)) == expected, name
    assert exact(keyed(function, backend, timed, capacity=2).run_static(feeds)) == expected
    assert exact(in_pieces([program], feeds, seed=1)) == expected


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_snapshot_moves_between_back_ends(function):
    feeds = random_feeds(5, timed=True)
    expected = each_alone(alone(function, "numpy"), feeds, IDLE)
    programs = [keyed(function, backend, True) for backend in ("numpy", "native")]
    outputs = in_pieces(programs, feeds, seed=3)
    assert exact(outputs)["key"] == expected["key"]
    np.testing.assert_allclose(outputs["y"], expected["y"], atol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_what_each_key_gives_alone(seed, backend):
    recipe, rng = random_recipe(seed), random.Random(seed)
    output, tokens = rng.choice(recipe.outputs), recipe.feeds()

    def build(is_keyed):
        graph = df.Graph()
        types = {name: value.type for name, value in recipe.graph().inputs.items()}
        inputs = {name: graph.input(name, each.shape) for name, each in types.items()}
        function = recipe.function(graph, output)
        if is_keyed:
            keys, y = flow.keyed(function, inputs, key=graph.input("key", (), "int64"))
            graph.output("key", keys)
        graph.output("y", y if is_keyed else function(inputs))
        return df.compile(graph, backend)

    feeds = {name: rng.choices(each, k=50) for name, each in tokens.items()}
    feeds["key"] = rng.choices(range(5), k=50)
    parameters, program = recipe.parameters(), build(True)
    expected = exact(each_alone(build(False), feeds, parameters=parameters))
    for way in ("run", "run_static", "step_live"):
        assert exact(WAYS[way](program, feeds, parameters)) == expected, way
    assert exact(in_pieces([program], feeds, seed, parameters)) == expected
