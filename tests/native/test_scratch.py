import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dataflow as df
from dataflow.kernels.cpu.memory import ScratchPool


def test_a_block_is_lent_to_one_call_at_a_time_and_the_smallest_that_fits_goes_first():
    pool = ScratchPool()
    large, small = pool.take(1000), pool.take(10)
    pool.give_back(large)
    pool.give_back(small)
    assert pool.take(5) is small
    assert pool.take(5) is large
    assert not any(np.shares_memory(pool.take(5), each) for each in (small, large))


def test_threads_that_take_turns_share_the_scratch_of_sizes_that_vary():
    graph = df.Graph()
    x = graph.input("x", (None, 4))
    graph.output("y", (square := df.ops.softmax(x @ x.T)) @ square @ x)
    program, rows, count = df.compile(graph), np.ones((800, 4), np.float32), 6
    turn, all_started = threading.Lock(), threading.Barrier(count)

    def call(_):
        all_started.wait()
        with turn:
            return program.run_static({"x": [rows]})["y"][0]

    tracemalloc.start()
    try:
        with ThreadPoolExecutor(count) as threads:
            np.testing.assert_allclose(list(threads.map(call, range(count))), 1, 1e-4)
            held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 4 * rows.itemsize * len(rows) ** 2
