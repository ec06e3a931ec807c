"""Models with narrow tensors, and a way to run them with their first axes left to vary."""

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper

import dataflow as df
from tests.onnx.models import graph_of, port, session

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4
MICROSOFT = "com.microsoft"
_RANDOM = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return _RANDOM.standard_normal(shape).astype(dtype)


def scales(*shape, dtype="float32"):
    return _RANDOM.uniform(0.01, 0.03, shape).astype(dtype)


def codes(dtype, *shape):
    """int8 has 7 bits, so that onnxruntime cannot saturate on AVX2."""
    info = ml_dtypes.iinfo(dtype)
    return _RANDOM.integers(
        max(info.min, -64), info.max // (1 + (info.max == 127)) + 1, shape
    ).astype(dtype)


class Fed:
    """An input of the model. The sizes of the `varying` axes are left open."""

    def __init__(self, array, *varying):
        self.array = np.asarray(array)
        self.shape = [None if a in varying else n for a, n in enumerate(self.array.shape)]


class Model:
    """`model.Add(x, array)` adds a node, and gives its output's name. Arrays become weights."""

    def __init__(self, opset=21):
        self.opset, self.nodes, self.weights, self.fed = opset, [], [], {}

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, domain="", **stated):
            made = [f"{operator}{len(self.nodes)}.{n}" for n in range(outputs)]
            names = list(map(self.name, inputs))
            self.nodes.append(
                helper.make_node(operator, names, made, made[0], domain=domain, **stated)
            )
            return made[0] if outputs == 1 else made

        return add

    def name(self, x):
        if x is None or isinstance(x, str):
            return x or ""
        if isinstance(x, Fed):
            self.fed[name := f"x{len(self.fed)}"] = x
        else:
            self.weights.append(
                numpy_helper.from_array(np.asarray(x), name := f"w{len(self.weights)}")
            )
        return name

    @property
    def feeds(self):
        return {name: x.array for name, x in self.fed.items()}

    def bytes(self, *outputs):
        inputs = [port(name, x.shape, x.array.dtype) for name, x in self.fed.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def compiled(model, backend="native", **options):
    return df.compile(graph_of(df.load_onnx(model, **options)), backend)


def run(program, feeds):
    made = program.run_static({name: [x] for name, x in feeds.items()})
    return [made[name][0] for name in program.outputs]


def assert_agree(found, expected, tolerance=1e-5):
    """Codes may differ by one, where a float lands on either side of a half."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, 0, tolerance * abs(theirs).max())
        else:
            gaps = abs(ours.astype(int) - theirs)
            assert gaps.max() <= (ours.itemsize == 1)
            assert gaps.mean() < 0.1


def check(model, feeds, tolerance=1e-5, natively=True):
    """Against onnxruntime. It gives the report, of a program that is all machine code."""
    expected = session(model).run(None, feeds)
    for backend in ["numpy", "native"][: 1 + natively]:
        assert_agree(run(program := compiled(model, backend), feeds), expected, tolerance)
    assert not natively or program.report().unfused == {}
    return program.report()
