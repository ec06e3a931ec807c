"""A shape rule's error gives the place, the expected, the actual and a remedy."""

import itertools
import math
import re

import numpy as np
import pytest

import dataflow as df
from dataflow import ops
from tests.ops.harness import on_values

REFUSED = {
    "f32(2, 3) + f32(4)": "broadcast together, got (2, 3) and (4,)",
    "f32(3) & f32(3)": "got float32 and float32; convert with ops.astype",
    "-b(3)": "got bool; convert with ops.astype",
    "f32(3) + 'one'": "expected a value, an array or numbers, got str",
    "i32(3) + 2**40": "expected numbers that fit int32",
    "f32(3).astype('text')": "expected a numeric dtype, got 'text'",
    "ops.zeros_like(f32(3), object)": "expected a numeric dtype",
    "ops.where(b(2), f32(3), 0)": "got (2,), (3,) and ()",
    "f32(2, 3).reshape(4, 2)": "with 6 elements for float32 of shape (2, 3), got (4, 2)",
    "f32(2, 3).reshape(-1, -1)": "at most one -1",
    "f32(2, 3).reshape(4, -1)": "with 6 elements",
    "f32(2, 3).reshape(1.5, 4)": "expected whole numbers",
    "ops.reshape(f32(2, 3), ops.shape(f32(6)))": "known when the graph is built",
    "f32(2, 3).squeeze(0)": "expected size 1 on axis 0",
    "ops.expand_dims(f32(2), 2)": "an axis from -2 to 1, got 2",
    "f32(2, 3).transpose(0, 0)": "expected distinct axes",
    "f32(2, 3, 4).transpose(0, 1)": "an order for all 3 axes",
    "ops.swapaxes(f32(2, 3), 0, 2)": "an axis from -2 to 1, got 2",
    "ops.broadcast_to(f32(2, 3), (3,))": "broadcasts to (3,), got float32 of shape (2, 3)",
    "ops.flip(f32(3), 1)": "an axis from -1 to 0, got 1",
    "f32().sum(0)": "a scalar has no axes",
    "f32(0, 3).max(0)": "expected elements to choose from",
    "ops.argmax(f32(2, 3), (0, 1))": "an axis from -2 to 1, got (0, 1)",
    "ops.softmax(f32(3), 1)": "an axis from -1 to 0, got 1",
    "f32(3)[3]": "an index from -3 to 2 on axis 0, which has size 3, got 3",
    "f32(2, 3)[:, [0, -4]]": "on axis 1, which has size 3, got -4",
    "f32(3)[0, 0]": "at most 1 indices, got 2",
    "f32(3)[b(3)]": "ops.where applies a mask",
    "f32(3)[[0.5]]": "expected integer indices",
    "f32(3)[0.5]": "got 0.5",
    "f32(3)[::0]": "step is not 0",
    "f32(3)[i32():]": "x[start + np.arange(length)]",
    "f32(3, 3)[..., 0, ...]": "at most one `...`",
    "ops.solve(f32(2, 3), f32(2))": "expected a square matrix",
    "ops.solve(f32(2, 2), f32(3))": "of 2 rows",
    "ops.inv(f32(2, 2).astype('float16'))": "expected float32 or float64",
    "ops.norm(f32(2, 2), 2)": "compute other norms in a @df.operator",
    "ops.einsum('ij,j->k', f32(2, 3), f32(3))": "does not fit operands of ranks [2, 1]",
    "ops.einsum('ij,j', f32(2, 3), f32(2))": "one size for each letter",
    "ops.take(f32(2, 3), [6])": "which has size 6, got 6",
    "ops.concatenate([f32(2, 3), f32(2, 4)])": "equal except on axis 0, got (2, 3) and (2, 4)",
    "ops.concatenate([])": "a list of one or more values",
    "ops.stack(f32(3))": "flow.stack",
    "ops.stack([f32(3), f32(3, 1)])": "got (3,) and (3, 1)",
    "ops.split(f32(7), 2)": "a multiple of 2 on axis 0",
    "ops.split(f32(7), 0)": "parts from 1 up",
    "ops.pad(f32(3), -1)": "whole numbers from 0 up for pad_width, got -1",
    "ops.pad(f32(3), [(1, 1), (1, 1)])": "for each of 1 axes",
    "ops.pad(f32(3), 1, 'mirror')": "choose from constant, reflect, edge and wrap",
    "ops.pad(f32(0), 1, 'edge')": "expected elements to repeat",
    "ops.pad(i32(3), 1, constant_values=np.nan)": "one number that fits int32",
    "ops.pad(i32(3), 1, constant_values=1.5)": "one number that fits int32",
    "ops.pad(f32(3), 1, constant_values=1e40)": "one number that fits float32",
    "f32(2, 3) @ f32(4, 5)": "expected 3 rows on the right of shape (2, 3), got 4",
    "f32() @ f32(3)": "scale with * instead",
    "f32(2, 1, 3) @ f32(4, 3, 1)": "broadcast together",
    "ops.conv(f32(3, 9), w(4, 3, 2))": "got shapes (3, 9) and (4, 3, 2)",
    "ops.conv(f32(1, 2, 9), w(4, 3, 2))": "expected 3 channels on axis 1",
    "ops.conv(f32(1, 3, 9), w(4, 1, 2), groups=3)": "divides the 4 filters, got 3",
    "ops.conv(f32(1, 3, 9), w(4, 3, 2), w(3))": "a bias of shape (4,)",
    "ops.conv(f32(1, 3, 9), w(4, 3, 4), dilations=[3])": "spans 1 to 9 elements",
    "ops.conv(f32(1, 3, 9), w(4, 3, 2), strides=2)": "write it like (1,)",
    "ops.conv(f32(1, 3, 9), w(4, 3, 2), strides=[0])": "from 1 up for strides",
    "ops.conv(f32(1, 3, 9), w(4, 3, 2), pads=[1])": "(before, after) for each axis",
}


def build(case):
    graph, numbers = df.Graph(), itertools.count()
    return on_values(
        case, lambda _, tokens: graph.input(f"x{next(numbers)}", tokens.shape[1:], tokens.dtype)
    )


@pytest.mark.parametrize("case", REFUSED)
def test_a_misfit_is_refused_as_the_node_is_added(case):
    with pytest.raises(df.GraphError, match=re.escape(REFUSED[case])):
        build(case)


def test_the_message_names_the_node_and_the_line():
    x = df.Graph().input("x", (2, 3))
    with pytest.raises(df.GraphError, match=r"'mix'.*test_errors\.py:\d+.*expected.*got.*; "):
        ops.matmul(x, x, name="mix")


@pytest.mark.parametrize(
    ("use", "remedy"),
    [
        (bool, "ops.where"),
        (lambda x: list(x[0]), "flow.pop"),
        (lambda x: list(np.tile(x, 300)), "flow.scan"),
        (np.linalg.svd, r"numpy.linalg.svd \(.*test_errors.py.* Python node.*@df.operator"),
        (np.spacing, "@df.operator"),
        (lambda x: np.arange(4.0)[x.argmax()], r"ops.take\(array, value\)"),
        (np.asarray, "np.stack"),
        (lambda x: np.array([x[0], 1], "float32"), "np.stack"),
        (lambda x: math.sin(x[0]), "in place of math's"),
        (lambda x: np.where(x > 0), "size depends on the data.*@df.operator"),
        (lambda x: np.sum(x, where=x > 0), "unexpected keyword argument 'where'.*@df.operator"),
        (lambda x: np.add(x, 1, out=np.zeros(4)), "use its result"),
        (lambda x: np.add.at(x, [0], 1), r"x.at\[index\].add"),
        (lambda x: np.tile(x, x.argmax()), "depends on the tokens"),
        (lambda x: x.astype("int32").at[0].set(0.5), "expected updates that fit int32"),
        (lambda x: x.at[4].set(0), "expected an index from -4 to 3"),
        (lambda x: x.at[:2].set(x), "broadcasts to"),
        (lambda x: x.node.owner.graph.constant([x[0], 1]), "expected data"),
        (lambda x: x.__setitem__(0, 1), "tokens never change"),
    ],
)
def test_a_value_is_not_data(use, remedy):
    with pytest.raises(df.GraphError, match=remedy):
        use(df.Graph().input("x", (4,)))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_an_index_out_of_range_at_run_time_fails_its_node(backend):
    graph = df.Graph()
    graph.output("y", ops.take(np.arange(3.0), graph.input("i", (), "int64"), name="lookup"))
    with pytest.raises(df.NodeError, match="out of bounds") as caught:
        df.compile(graph, backend).run_static({"i": [2, 3]})
    assert (caught.value.node, caught.value.outputs) == ("lookup", {"y": [2.0]})
