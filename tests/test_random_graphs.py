"""The clever paths against the plain ones, on seeded random graphs."""

import functools
import os

import numpy as np
import pytest

import dataflow as df
from tests.oracle import expected_outputs
from tests.random_graphs import random_recipe
from tests.running import (
    WAYS,
    bits,
    joined,
    live_steps,
    run,
    run_static,
    static_steps,
    with_leftovers,
)

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 40)))
each_seed = pytest.mark.parametrize("seed", SEEDS)


@functools.cache
def compiled(seed, backend):
    return df.compile(random_recipe(seed).graph(), backend)


def outcome(way, program, recipe, feeds=None):
    outputs, warned = with_leftovers(way, program, feeds or recipe.feeds(), recipe.parameters())
    return bits(outputs), warned


def counts(outputs, ignored=()):
    return {name: len(tokens) for name, tokens in outputs.items() if name not in ignored}


def assert_close(actual, expected):
    assert counts(actual) == counts(expected)
    for name, tokens in expected.items():
        np.testing.assert_allclose(actual[name], tokens, atol=1e-5, rtol=1e-4, strict=True)


@each_seed
def test_outputs_are_what_the_semantics_say(seed, backend):
    recipe = random_recipe(seed)
    outputs, _ = with_leftovers(run_static, compiled(seed, backend), recipe.feeds())
    assert_close(outputs, expected_outputs(recipe, recipe.feeds()))


@each_seed
def test_schedule_nesting_and_capacity_change_no_bit(seed, backend):
    recipe = random_recipe(seed)
    programs = [
        compiled(seed, backend),
        df.compile(recipe.graph(nested=False), backend, capacity=1),
    ]
    expected = outcome(run_static, programs[0], recipe)
    for program in programs:
        for name, way in WAYS.items():
            assert outcome(way, program, recipe) == expected, name


@each_seed
def test_each_step_gives_as_many_tokens_whatever_the_schedule(seed, backend):
    recipe = random_recipe(seed)
    tight = df.compile(recipe.graph(), backend, capacity=1)
    seen = [
        [counts(out, recipe.sourced()) for out in with_leftovers(steps, program, recipe.feeds())[0]]
        for program in (compiled(seed, backend), tight)
        for steps in (static_steps, live_steps)
    ]
    assert seen[1:] == seen[:-1]


@each_seed
def test_native_is_numpy_within_rounding_step_by_step(seed):
    recipe = random_recipe(seed)
    (plain, plain_warned), (native, native_warned) = (
        with_leftovers(static_steps, compiled(seed, backend), recipe.feeds(), recipe.parameters())
        for backend in ("numpy", "native")
    )
    assert native_warned == plain_warned
    assert list(map(counts, native)) == list(map(counts, plain))
    program = compiled(seed, "numpy")
    assert_close(joined(program, native), joined(program, plain))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_chunking_changes_no_bit(seed, backend):
    recipe = random_recipe(seed, audio=True)
    program = df.compile(recipe.graph(), backend)
    whole = outcome(run_static, program, recipe, recipe.feeds([1000]))
    for sizes in ([1], [0, 1, 0, 0, 2], [3], [7, 2]):
        for way in (run, WAYS["step_static"]):
            assert outcome(way, program, recipe, recipe.feeds(sizes)) == whole, sizes
