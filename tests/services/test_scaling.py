"""The queue of a long backlog behaves as the list that it replaces."""

import random

import pytest

from dataflow.actors.channel import LongQueue


@pytest.mark.parametrize("seed", range(10))
def test_a_long_queue_is_sliced_as_a_list_is(seed):
    rng, plain, queue = random.Random(seed), list(range(30)), LongQueue(range(30))
    for _ in range(200):
        start, stop = sorted(rng.randrange(len(plain) + 3) for _ in range(2))
        part = slice(rng.choice([None, start]), rng.choice([None, stop, stop]))
        tokens = [rng.random() for _ in range(rng.randrange(12))]
        assert queue[part] == plain[part]
        if rng.random() < 0.3:
            del queue[part], plain[part]
        else:
            queue[part] = plain[part] = tokens
        queue += tokens
        plain += tokens
        assert list(queue) == plain
