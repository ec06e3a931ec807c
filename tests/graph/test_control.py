"""Branches and loops against plain Python, on both back ends and under every scheduler."""

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow, ops
from dataflow.program import plan_of
from tests.running import bits, graph_of, listed, open_stream


def outputs(build, backend, run, tokens, shape=(), dtype="float32"):
    return listed(run(df.compile(graph_of(build, shape, dtype), backend), {"x": tokens}))


def count(x, step=1.0):
    total = flow.memorize(np.float32(0), name="total")
    return total.feed(total.previous + step + 0 * x)


def test_only_the_chosen_branch_runs(backend, run):
    seen = []

    @df.operator(shape=())
    def noted(x):
        seen.append(float(x))
        return x

    def build(x):
        return flow.cond(x > 0, lambda: noted(x * 2), lambda: -x)

    assert outputs(build, backend, run, [1, -2, 3]) == {"y": [2, 2, 6]}
    assert seen == [2, 6]


def test_case_takes_operands_and_gives_nested_results(backend, run):
    def build(x):
        branches = [lambda a, n=n: {"sum": a + n, "pair": (a, x * n)} for n in range(3)]
        result = flow.case(x % 3, branches, x * 10)
        return {"sum": result["sum"], "product": result["pair"][1]}

    got = outputs(build, backend, run, [0, 1, 2, 4], dtype="int64")
    assert got == {"sum": [0, 11, 22, 41], "product": [0, 1, 4, 4]}


def test_a_branch_inside_a_loop_counts_collatz_steps(backend, run):
    def step(n, steps):
        return flow.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    def build(x):
        return flow.while_loop(lambda n, _: n != 1, step, x, 0)[1]

    assert outputs(build, backend, run, [1, 6, 27], dtype="int64") == {"y": [0, 8, 111]}


def test_captures_reach_through_many_levels(backend):
    def nest(x, depth):
        if not depth:
            return x + 1
        return flow.cond(x > -depth, lambda: nest(x, depth - 1), lambda: x * 0 - depth)

    program = df.compile(graph_of(lambda x: nest(x, 12)), backend)
    assert listed(program.run_static({"x": [2, -7]})) == {"y": [3, -7]}


def test_a_body_sees_each_streams_parameters(backend, run):
    graph = df.Graph()
    x, gain = graph.input("x", (2,)), graph.parameter("gain", [1.0, 1.0])
    _, y = flow.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * gain + x), 0, x)
    graph.output("y", y)
    program = df.compile(graph, backend)
    feeds = {"x": [[1, 1], [2, 0]]}
    assert listed(run(program, feeds)) == {"y": [[4, 4], [8, 0]]}
    assert listed(run(program, feeds, {"gain": [2.0, 0.0]})) == {"y": [[15, 1], [30, 0]]}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 5, 300])
@pytest.mark.parametrize("fixed", [False, True])
def test_scan_equals_a_python_loop(backend, reverse, length, fixed):
    def step(carry, row):
        a, b = carry
        return (b * 0.5 + row, a), a - row

    def build(x):
        zero = np.zeros(2, np.float32)
        (a, b), ys = flow.scan(step, (zero, zero + 1), x, reverse=reverse)
        return {"a": a, "b": b, "ys": ys}

    xs = np.random.default_rng(length).normal(size=(length, 2)).astype(np.float32)
    carry, ys = (np.zeros(2, np.float32), np.ones(2, np.float32)), np.empty_like(xs)
    for place in reversed(range(length)) if reverse else range(length):
        carry, ys[place] = step(carry, xs[place])
    program = df.compile(graph_of(build, (length if fixed else None, 2)), backend)
    expected = {"a": [carry[0]], "b": [carry[1]], "ys": [ys]}
    assert bits(program.run_static({"x": [xs]})) == bits(expected)


def test_a_scan_of_fixed_length_joins_the_region_around_it():
    def build(x):
        state = flow.memorize(np.float32(0))
        last, ys = flow.scan(lambda c, row: (c + row, c + row), state.previous, x * 2)
        state.feed(last)
        return ys + 1

    program = df.compile(graph_of(build, (3,)))
    (unit,) = plan_of(program).units
    assert unit.node is None
    assert listed(program.run_static({"x": [[1, 2, 3]] * 2})) == {"y": [[3, 7, 13], [15, 19, 25]]}


def test_a_branch_on_a_constant_is_resolved_into_the_region():
    program = df.compile(graph_of(lambda x: flow.cond(False, ops.exp, ops.square, x) + 1))
    assert [unit.node for unit in plan_of(program).units] == [None]
    assert listed(program.run_static({"x": [3]})) == {"y": [10]}


def test_scan_without_xs_makes_length_steps(backend, run):
    def build(x):
        return flow.scan(lambda c, _: (c * 2, c), x, length=4)[1]

    assert outputs(build, backend, run, [1, 3]) == {"y": [[1, 2, 4, 8], [3, 6, 12, 24]]}


def test_a_loop_of_constants_is_a_constant(backend, run):
    def build(x):
        (power,) = flow.while_loop(lambda n: n < 100, lambda n: n * 2, 1.0)
        assert power.known == 128
        return x + power

    assert outputs(build, backend, run, [1, 2]) == {"y": [129, 130]}


def test_a_memorize_advances_once_for_each_run_of_its_body(backend, run):
    def build(x):
        chosen = flow.cond(x > 1, count, lambda x: count(x, 10.0), x)
        _, last = flow.while_loop(lambda i, _: i < x, lambda i, _: (i + 1, count(i)), 0.0, 0.0)
        return {"chosen": chosen, "last": last}

    got = outputs(build, backend, run, [2, 0, 3, 1])
    assert got == {"chosen": [1, 10, 2, 20], "last": [2, 0, 5, 6]}


def test_a_memorize_in_a_body_takes_its_first_token_and_its_delay(backend, run):
    def delayed(_, row):
        memory = flow.memorize(row, delay=2)
        memory.feed(row)
        return None, memory.previous

    got = outputs(lambda x: flow.scan(delayed, None, x)[1], backend, run, [[5, 6, 7]] * 2, (3,))
    assert got == {"y": [[5, 5, 5], [6, 7, 5]]}


def test_shapes_may_vary_when_asked(backend, run):
    def build(x):
        grown = flow.while_loop(
            lambda y: y.sum() < 4, lambda y: ops.concatenate([y, x]), x, varying_shapes=True
        )[0]
        either = flow.cond(x[0] > 1, lambda: x, lambda: grown[:2], varying_shapes=True)
        return {"grown": grown, "either": either}

    got = outputs(build, backend, run, [[1], [2]], (1,))
    assert got == {"grown": [[1, 1, 1, 1], [2, 2]], "either": [[1, 1], [2]]}


def test_python_objects_can_be_carried(backend, run):
    is_short = df.operator(lambda text: len(text) < 4)
    doubled = df.operator(lambda text: text * 2)
    graph = graph_of(lambda x: flow.while_loop(is_short, doubled, x)[0], None, object)
    assert run(df.compile(graph, backend), {"x": ["a", "abc"]}) == {"y": ["aaaa", "abcabc"]}


def test_work_that_only_gives_a_shape_is_harmless(backend, run):
    def build(x):
        return flow.cond(x[0] > 0, lambda: ops.shape(x * 2)[0], lambda: 7)

    assert outputs(build, backend, run, [[1, 1], [0, 0]], (2,)) == {"y": [2, 7]}


def counting_to(limit, backend, **options):
    def build(x):
        return flow.while_loop(lambda i: i < limit, lambda i: i + 1, x, name="up", **options)[0]

    return df.compile(graph_of(build, dtype="int64"), backend)


def test_a_loop_stops_at_its_limit(backend, run):
    program = counting_to(10, backend, max_iterations=5)
    with pytest.raises(df.NodeError, match="'up'.*after 5 iterations.*max_iterations") as caught:
        run(program, {"x": [5, 4]})
    assert (caught.value.firing, listed(caught.value.outputs)) == (1, {"y": [10]})


async def test_a_long_loop_can_be_cancelled_and_goes_on_afterwards(backend):
    async with open_stream(counting_to(5_000, backend)) as stream:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream.step, {"x": 0})
            for _ in range(4):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert nursery.cancel_scope.cancelled_caught
        assert listed(await stream.finish()) == {"y": [5_000]}


def test_an_index_out_of_range_names_the_node_and_the_line(backend, run):
    graph = graph_of(lambda x: flow.case(x, [lambda: 1, lambda: 2], name="pick"), (), "int32")
    for index in (2, -1):
        with pytest.raises(df.NodeError, match=r"'pick' \(.*test_control.py:\d+.*expected 0 to 1"):
            run(df.compile(graph, backend), {"x": [index]})


def test_a_failure_inside_a_body_keeps_its_cause_and_names_the_inner_node(backend):
    failing = df.operator(lambda x: 1 / 0)
    graph = graph_of(lambda x: flow.cond(x > 0, lambda: failing(x, name="bad"), lambda: x))
    with pytest.raises(df.NodeError) as caught:
        df.compile(graph, backend).run_static({"x": [1]})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert caught.value.node == "cond/true/bad"


@pytest.mark.parametrize("length", [2, None])
def test_a_bad_index_in_a_body_names_the_same_node_on_both_back_ends(backend, length):
    def build(x):
        table = np.arange(3, dtype=np.float32)
        return flow.scan(lambda _, i: (None, ops.take(table, i, name="look")), None, x)[1]

    with pytest.raises(df.NodeError) as caught:
        df.compile(graph_of(build, (length,), "int64"), backend).run_static({"x": [[0, 1], [1, 3]]})
    assert (caught.value.node, listed(caught.value.outputs)) == ("scan/body/look", {"y": [[0, 1]]})


def test_a_function_in_a_body_gets_the_context_and_its_fallback(backend):
    @df.operator(shape=(), fallback=lambda error, x: -1)
    def look_up(x, *, context):
        return context[int(x)]

    graph = graph_of(lambda x: flow.scan(lambda _, i: (None, look_up(i)), None, x)[1], (2,))
    with df.compile(graph, backend).open_static_stream(context={1: 5}) as stream:
        assert listed(stream.step({"x": [1, 2]})) == {"y": [[5, -1]]}


def test_a_function_in_a_body_must_give_a_token():
    graph = graph_of(lambda x: flow.case(0, [df.operator(lambda x: df.NOTHING)], x))
    with pytest.raises(df.NodeError, match="one token for each output inside a body"):
        df.compile(graph).run_static({"x": [1]})


def test_a_carried_value_from_python_is_checked(backend):
    wrong = df.operator(lambda x: np.zeros(3))
    graph = graph_of(lambda x: flow.while_loop(lambda y: y > 0, wrong, x)[0])
    with pytest.raises(df.NodeError, match=r"carried value 0 takes float32 of shape \(\)"):
        df.compile(graph, backend).run_static({"x": [1]})


def escaping(x):
    inner = []
    flow.cond(x[0] > 0, lambda: inner.append(x + 1), lambda: None)
    return inner[0] * 2


def from_a_sibling(x):
    inner = []
    return flow.cond(x[0] > 0, lambda: inner.append(x + 1) or x, lambda: inner[0])


def feeding_from_inside(x):
    memory = flow.memorize(np.zeros(2, np.float32))
    return flow.cond(x[0] > 0, lambda: memory.feed(x), lambda: x)


def from_another_graph(x):
    other = df.Graph("other").input("z", (2,))
    return flow.cond(x[0] > 0, lambda: other, lambda: x)


@df.operator
class Flushing:
    def __call__(self, x):
        return x

    def flush(self):
        return 0


@df.operator
def yielding(x):
    yield x


def forever(*_):
    return True


BAD = {
    "disagree on result 0.*varying_shapes": lambda x: flow.cond(x[0] > 0, lambda: x, x.sum),
    "disagree.*one dtype": lambda x: flow.cond(x[0] > 0, lambda: x, lambda: x > 0),
    r"to return value, got \(value, value\)": lambda x: flow.cond(True, x.sum, lambda: (x, x)),
    "one bool as the condition": lambda x: flow.cond(x > 0, x.sum, x.sum),
    "one integer as the index": lambda x: flow.case(x[0], [x.sum]),
    "index 2 is out of range": lambda x: flow.case(2, [x.sum, x.sum]),
    "one or more functions": lambda x: flow.case(0, []),
    "expected a function": lambda x: flow.cond(True, x, x),
    "called with 1 argument": lambda x: flow.cond(True, lambda: x, lambda: x, x),
    "changes the type of carried value 0": lambda x: flow.while_loop(forever, ops.sum, x),
    r"return \(value, value\)": lambda x: flow.while_loop(forever, lambda a, b: (a,), x, x),
    r"expected \(carry, y\)": lambda x: flow.scan(lambda c, row: c, 0.0, x),
    "one length": lambda x: flow.scan(lambda c, row: (c, c), 0.0, (x, x[:1])),
    "axis to scan along": lambda x: flow.scan(lambda c, row: (c, c), 0.0, x[0]),
    "takes one token and gives one.*'pop'": lambda x: flow.cond(True, flow.pop, ops.sum, x),
    "one token.*'stack_tokens'": lambda x: flow.case(0, [lambda: flow.stack(x, 2)]),
    "'pop'.*regroups": lambda x: flow.case(0, [flow.pop], x[:1]),
    "'frame'.*regroups": lambda x: flow.case(0, [lambda: df.signal.frame(x, 2)]),
    "'Flushing'.*flush": lambda x: flow.case(0, [Flushing()], x),
    "'yielding'.*generator": lambda x: flow.case(0, [yielding], x),
    "escapes the body": escaping,
    "'add'.*escapes": from_a_sibling,
    "inside of a branch or loop body with the outside": feeding_from_inside,
    "another graph, 'other'": from_another_graph,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_control_flow_names_a_node_and_the_users_line(message):
    with pytest.raises(df.GraphError, match=message) as caught:
        graph_of(BAD[message], (2,))
    assert "node '" in str(caught.value)
    assert "test_control.py:" in str(caught.value)


def test_a_memorize_in_a_body_must_be_fed():
    graph = graph_of(lambda x: flow.case(0, [lambda: x + flow.memorize(0.0).previous]))
    with pytest.raises(df.GraphError, match="'case/branch0/memorize'.*never fed"):
        df.compile(graph)
