"""Random choices for a model of one node, and the model that they make."""

import random

import attrs
import numpy as np
import onnx
from onnx import helper, numpy_helper

DTYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(d)).lower()})": d
    for d in map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
}
NEWEST_OPSET = min(onnx.defs.onnx_opset_version(), 28)
"""The newest that onnxruntime reads."""
_NOT_FINITE = [np.nan, np.inf, -np.inf]
_AWKWARD = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 1e-7, -1e-20, 20, -20, 88, -104, 1e4, 3e9, -1e30]


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def ints(*numbers):
    return np.array(numbers, np.int64)


@attrs.frozen
class Case:
    """A call of the operator. An input that is None is left out, and so is such an attribute."""

    inputs: tuple
    outputs: int
    attributes: dict


def case(*inputs, outputs=1, **attributes):
    return Case(inputs, outputs, {k: v for k, v in attributes.items() if v is not None})


class Draw(random.Random):
    """The choices for one operator and seed. `dtype` is one that its first input may have."""

    def __init__(self, operator, seed, empties=0.15):
        super().__init__(f"{operator} {seed}")
        self.operator, self.numbers = operator, np.random.default_rng(self.getrandbits(64))
        opsets = [n for n in range(9, NEWEST_OPSET + 1) if onnx.defs.has(operator, n)]
        schemas = {n: onnx.defs.get_schema(operator, n) for n in opsets}
        versions = {max(s.since_version, 9) for s in schemas.values() if not s.deprecated}
        self.opset = self.choice(sorted(versions))
        self.schema = schemas[self.opset]
        self.dtype = self.dtype_for(0) if self.schema.inputs else np.dtype("f4")
        self.has_edges, self.has_empties = self.chance(0.35), self.chance(empties)

    def chance(self, p=0.5):
        return self.random() < p

    def maybe(self, choice):
        return choice if self.chance() else None

    def flag(self):
        return self.choice([None, 0, 1])

    def real(self, low=0.1, high=2.0):
        return self.maybe(self.uniform(low, high))

    def has(self, attribute):
        return attribute in self.schema.attributes

    def dtype_for(self, place):
        allowed = [d for name, d in DTYPES.items() if name in self.schema.inputs[place].types]
        is_usual = np.dtype("f4") in allowed and self.chance()
        return np.dtype("f4") if is_usual or not allowed else self.choice(allowed)

    def size(self, most=5):
        return 0 if self.has_empties and self.chance(0.3) else self.randint(1, most)

    def shape(self, least=0, most=4):
        return [self.size() for _ in range(self.randint(least, most))]

    def within(self, shape):
        """A shape that broadcasts to `shape`."""
        return [1 if self.chance(0.3) else n for n in shape[self.randint(0, len(shape)) :]]

    def signed(self, place, count):
        """The place, counted from either end. Opset 11 brought the second way."""
        return place - count if self.opset >= 11 and self.chance() else place

    def axis(self, rank):
        return self.signed(self.randrange(rank), rank)

    def axes(self, rank, least=1):
        return [self.signed(a, rank) for a in self.sample(range(rank), self.randint(least, rank))]

    def several(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def indices(self, shape, size, dtype=np.int64):
        low = -size if self.opset >= 11 else 0
        return self.numbers.integers(low, max(size, low + 1), shape).astype(dtype)

    def plain(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind == "f":
            return np.asarray(self.numbers.standard_normal(shape) * 2, dtype)
        low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[dtype.kind]
        return np.asarray(self.numbers.integers(low, high, shape), dtype)

    def terms(self, shape, dtype=None):
        """For sums, whose order would decide what huge terms give."""
        x = self.plain(shape, dtype)
        return self._sprinkled(x, _NOT_FINITE, 0.05) if x.dtype.kind == "f" else x

    def data(self, shape, dtype=None):
        x = self.plain(shape, dtype)
        if x.dtype.kind in "iu":
            limits = np.iinfo(x.dtype)
            return self._sprinkled(x, [limits.min, limits.max, limits.max - 1, 0, 1], 0.3)
        return self._sprinkled(x, _NOT_FINITE + _AWKWARD, 0.5) if x.dtype.kind == "f" else x

    def _sprinkled(self, x, edges, share):
        with np.errstate(over="ignore"):
            chosen = self.numbers.choice(np.array(edges, x.dtype), x.shape)
        return np.where(self.numbers.random(x.shape) < share * self.has_edges, chosen, x)

    def model(self, call, varying=False):
        """The model and its feeds. Each input is a weight or is fed, and a fed one may vary."""
        given = {f"x{n}": np.asarray(x) for n, x in enumerate(call.inputs) if x is not None}
        names = [f"x{n}" if f"x{n}" in given else "" for n in range(len(call.inputs))]
        while names and not names[-1]:
            names.pop()
        fed = 0.1 if varying else 0.3  # an axis or a shape that is fed hides the sizes from import
        feeds = {name: x for name, x in given.items() if self.chance(0.9 if name == "x0" else fed)}
        varies = 0.5 * self.chance(0.25) or 0.8 * varying
        ports = [
            helper.make_tensor_value_info(
                name, code(x.dtype), [None if self.chance(varies) else n for n in x.shape]
            )
            for name, x in feeds.items()
        ]
        node = helper.make_node(self.operator, names, [f"y{n}" for n in range(call.outputs)])
        node.attribute.extend(
            helper.make_attribute(name, each, attr_type=self.schema.attributes[name].type)
            for name, each in call.attributes.items()
            if self.has(name)
        )
        nodes = _around_sequences(self, node)
        graph = helper.make_graph(
            nodes,
            self.operator,
            ports,
            [onnx.ValueInfoProto(name=name) for name in nodes[-1].output],
            [numpy_helper.from_array(x, name) for name, x in given.items() if name not in feeds],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def _around_sequences(draw, node):
    """A port cannot be a sequence, so one is cut from a tensor and joined again."""
    nodes = [node]
    takes, gives = (
        bool(ports) and all(name.startswith("seq") for name in ports[0].types)
        for ports in (draw.schema.inputs, draw.schema.outputs)
    )
    if takes:
        nodes.insert(0, helper.make_node("SplitToSequence", ["x0"], ["parts"]))
        node.input[0] = "parts"
    if draw.operator == "SequenceEmpty":
        nodes.append(helper.make_node("SequenceLength", ["y0"], ["length"]))
    elif gives:
        axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
        keeps = all(each.i for each in node.attribute if each.name == "keepdims")
        joining = {"axis": axis} if keeps else {"axis": 0, "new_axis": 1}
        nodes.append(helper.make_node("ConcatFromSequence", ["y0"], ["joined"], **joining))
    return nodes
