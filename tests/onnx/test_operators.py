"""Translators against onnxruntime, on models of one node, where the conformance suite is thin."""

import itertools

import attrs
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import dataflow as df
from dataflow.onnx.translate import TRANSLATORS
from tests.onnx.models import graph_of, node, port, save_model, session

RNG = np.random.default_rng(0)
BIGGEST = 2**63 - 1


def f(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


@attrs.frozen
class Fixed:
    """An operand that is a weight of the model, not an input."""

    array: np.ndarray = attrs.field(converter=np.asarray)


def ints(*numbers):
    return Fixed(np.array(numbers, np.int64))


class Case:
    def __init__(self, operator, *operands, opset=18, outputs=1, varying=(), **attributes):
        self.operator, self.opset, self.varying = operator, opset, varying
        names = ["" if each is None else f"x{i}" for i, each in enumerate(operands)]
        named = dict(zip(names, operands, strict=True))
        self.feeds = {n: np.asarray(a) for n, a in named.items() if n and not isinstance(a, Fixed)}
        self.weights = {n: a.array for n, a in named.items() if isinstance(a, Fixed)}
        self.feeds = self.feeds or {"clock": f(1)}
        self.node = node(operator, names, [f"y{i}" for i in range(outputs)], **attributes)

    def save(self, path):
        """The first input has its `varying` axes left open."""
        inputs = []
        for name, array in self.feeds.items():
            varying = () if inputs else self.varying
            shape = [None if axis in varying else n for axis, n in enumerate(array.shape)]
            inputs.append(port(name, shape, array.dtype))
        outputs = [port(name) for name in self.node.output]
        save_model(path, [self.node], inputs, outputs, self.weights, self.opset)
        model = onnx.load(path)
        for output in model.graph.output:
            output.ClearField("type")
        onnx.save(model, untyped := path.with_name("untyped.onnx"))
        return untyped

    def __str__(self):
        return f"{self.operator}-{self.opset}"


X = f(2, 3, 4)
POSITIVE = np.abs(X) + 0.1
WIDE = np.array([-200, -20, -2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 20, 200], np.float32)
ODD = np.array([np.nan, np.inf, -np.inf, 0, 1], np.float32)
WHOLE = np.array([[-7, 7, -7, 7], [6, -6, 0, 1]], np.int32)
DIVISORS = np.array([2, 2, -2, -3], np.int32)
FLAGS = X > 0


def elementwise():
    for name in ("Abs", "Neg", "Exp", "Sin", "Cos", "Identity", "Dropout"):
        yield Case(name, X)
    for name in ("Log", "Sqrt", "Reciprocal"):
        yield Case(name, POSITIVE)
    for name in ("Floor", "Ceil", "Sign", "Tanh", "Sigmoid", "Relu"):
        yield Case(name, WIDE)
    for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum"):
        yield Case(name, X, f(3, 1))
    for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Mod", "Equal", "Less", "Greater"):
        yield Case(name, WHOLE, DIVISORS)
    for name in ("LessOrEqual", "GreaterOrEqual"):
        yield Case(name, WHOLE, WHOLE[0])
    for name in ("And", "Or", "Xor"):
        yield Case(name, FLAGS, FLAGS[0])
    for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        yield Case(name, WHOLE, DIVISORS)
    for name in ("Min", "Max", "Sum", "Mean"):
        yield Case(name, X)
        yield Case(name, X, f(4), f(3, 1))
    yield Case("Not", FLAGS)
    yield Case("BitwiseNot", WHOLE)
    yield Case("Div", WHOLE.astype(np.int64) * (2**59 + 1), DIVISORS.astype(np.int64))
    yield Case("Mod", WHOLE, DIVISORS, fmod=1)
    yield Case("Mod", X * 5, f(4), fmod=1)
    yield Case("Pow", POSITIVE, f(4))
    yield Case("Pow", X, Fixed(np.float32(2)))
    yield Case("Pow", X, ints(3))
    yield Case("Pow", np.abs(WHOLE), Fixed(np.float32(1.5)))
    yield Case("Pow", WHOLE, ints(2))
    yield Case("IsNaN", ODD)
    for negative, positive in itertools.product((0, 1), repeat=2):
        yield Case("IsInf", ODD, detect_negative=negative, detect_positive=positive)
    yield Case("Where", FLAGS, X, f(4))
    yield Case("Clip", X, opset=9, min=-0.5, max=0.3)
    yield Case("Clip", X, opset=9, max=0.3)
    yield Case("Clip", X.astype(np.float16), opset=9, min=0.0)
    yield Case("Clip", X)
    yield Case("Clip", X, None, Fixed(np.float32(0.3)))
    yield Case("Clip", X, np.float32(1), np.float32(-1))
    yield Case("Clip", WHOLE, Fixed(np.int32(0)))
    for to in (TensorProto.INT32, TensorProto.BOOL, TensorProto.DOUBLE, TensorProto.FLOAT16):
        yield Case("Cast", WIDE, to=to)
    yield Case("Cast", FLAGS, to=TensorProto.FLOAT, opset=19)
    yield Case("CastLike", WIDE, WHOLE)
    yield Case("Dropout", X, opset=10, ratio=0.2)
    yield Case("Dropout", X, Fixed(np.float32(0.2)), Fixed(False), outputs=2, seed=1)


def activations():
    for name in ("LeakyRelu", "Elu", "Selu", "HardSigmoid", "ThresholdedRelu", "Celu"):
        yield Case(name, WIDE)
        yield Case(name, WIDE, alpha=1.5)
    for name in ("HardSwish", "Softplus", "Softsign"):
        yield Case(name, WIDE)
    yield Case("Selu", WIDE, gamma=2.0)
    yield Case("HardSigmoid", WIDE, beta=0.1)
    yield from (Case("Celu", WIDE, alpha=-20.0), Case("LogSoftmax", f(3, 0)))
    yield Case("PRelu", X, Fixed(f(3, 1)))
    for name, opset in itertools.product(("Softmax", "LogSoftmax"), (11, 13)):
        yield Case(name, X * 100, opset=opset)
        yield Case(name, X, opset=opset, varying=[0])
        yield from (Case(name, X, opset=opset, axis=axis) for axis in (0, 1, -1))


def shapes():
    yield Case("Constant", value=numpy_helper.from_array(X))
    yield from (Case("Constant", value_float=1.5), Case("Constant", value_floats=[1.5, 2.0]))
    yield from (Case("Constant", value_int=0), Case("Constant", value_ints=[1, 2]))
    yield from (Case("ConstantOfShape", ints(2, 3)), Case("ConstantOfShape", ints()))
    yield Case("ConstantOfShape", ints(2, 0), value=numpy_helper.from_array(np.array([7])))
    for bounds in ((3, 10, 3), (10, 3, -2), (3, 1, 1), np.float32([0.5, 2, 0.25])):
        yield Case("Range", *map(Fixed, bounds))
    for varying in ([], [0]):
        yield Case("Shape", X, varying=varying)
        yield Case("Shape", X, start=1, end=9, varying=varying)
        yield Case("Shape", X, start=-9, end=-1, varying=varying)
        yield Case("Size", X, varying=varying)
        for wanted in ((-1,), (0, -1), (0, 0, 2, 2), (-1, 0, 2), (4, 6)):
            yield Case("Reshape", X, ints(*wanted), varying=varying)
        yield from (Case("Flatten", X, axis=axis, varying=varying) for axis in (0, 1, 3, -1))
        yield Case("Expand", f(3, 1), ints(2, 1, 4), varying=varying)
        yield Case("Expand", X, ints(1), varying=varying)
        yield Case("Concat", X, f(2, 1, 4), X, axis=-2, varying=varying)
    yield Case("Shape", f())
    yield Case("Reshape", f(0, 3), ints(3, 0), allowzero=1)
    yield Case("Reshape", f(1, 1), ints())
    yield from (Case("Transpose", X), Case("Transpose", X, perm=[1, 2, 0]))
    yield from (Case("Squeeze", f(1, 3, 1)), Case("Squeeze", f(1, 3, 1), ints(-1)))
    yield Case("Squeeze", f(1, 3, 1), axes=[0], opset=11)
    yield Case("Squeeze", f(1, 3, 1), ints(0), varying=[0])
    yield from (Case("Unsqueeze", X, ints(-1, 0)), Case("Unsqueeze", X, axes=[3, 1], opset=11))
    yield Case("Split", X, axis=2, outputs=2, opset=13)
    yield Case("Split", X, axis=-1, split=[1, 3], outputs=2, opset=11)
    yield Case("Split", X, ints(1, 0, 2), axis=1, outputs=3)
    yield Case("Split", X, ints(2), outputs=1)
    yield Case("Split", f(7), num_outputs=3, outputs=3)


def indexing():
    yield Case("Gather", X, Fixed(-1), axis=1)
    yield Case("Gather", X, np.array([[0, -1], [2, 2]], np.int32), axis=-1)
    yield Case("Gather", Fixed(X), np.array([1, 0]))
    yield Case("Slice", X, starts=[1, -2], ends=[9, -1], opset=9)
    yield Case("Slice", X, starts=[1], ends=[3], axes=[2], opset=9)
    yield Case("Slice", X, ints(1), ints(BIGGEST), ints(0), varying=[0])
    yield Case("Slice", X, ints(-1), ints(-BIGGEST), ints(0), ints(-1), varying=[0])
    for start, end, step in itertools.product((-9, -2, 1, 9), (-BIGGEST - 1, -1, 2, 9), (-2, 1)):
        yield Case("Slice", X, ints(start), ints(end), ints(-1), ints(step))
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield Case("Pad", X, ints(0, 1, 2, 1, 0, 3), mode=mode, opset=19)
        yield Case("Pad", X, ints(0, 0, -1, 0, 1, 2), mode=mode, opset=19)
    yield Case("Pad", X, pads=[0, 1, 0, 0, 0, 2], value=1.5, opset=10)
    yield Case("Pad", X, pads=[0, 1, 0, 0, 0, 2], mode="edge", opset=10)
    yield Case("Pad", WHOLE, ints(1, -2), Fixed(np.int32(9)), ints(-1))


def reductions():
    for name in sorted(name for name in TRANSLATORS if name.startswith("Reduce")):
        name_x = (name, POSITIVE if name == "ReduceLogSum" else X)
        yield Case(*name_x, opset=11)
        yield Case(*name_x, opset=11, axes=[-1, 0], keepdims=0)
        yield Case(*name_x, ints(1), varying=[1])
        yield Case(*name_x, ints(), keepdims=0)
        yield Case(*name_x, ints(), noop_with_empty_axes=1)
        if "Log" not in name:
            yield Case(name, WHOLE * 3 - 1, ints(1))
    yield from (Case(name, f(0, 3), ints(0), varying=[0]) for name in ("ReduceMax", "ReduceMin"))
    yield Case("ReduceLogSumExp", WIDE * 100)
    yield Case("ReduceLogSumExp", np.float32([[-np.inf, -np.inf], [0, -np.inf]]), ints(1))
    for name, last, keepdims in itertools.product(("ArgMax", "ArgMin"), (0, 1), (0, 1)):
        yield Case(name, WHOLE, axis=-1, select_last_index=last, keepdims=keepdims)
    yield from (Case("GlobalAveragePool", X), Case("GlobalMaxPool", f(2, 3, 4, 5)))


def linear():
    for a, b in (((2, 3), (3, 4)), ((3,), (2, 3, 4)), ((5, 1, 2, 3), (2, 3, 4)), ((2, 3), (3,))):
        yield Case("MatMul", f(*a), Fixed(f(*b)))
    yield Case("Gemm", f(2, 3), f(3, 4))
    yield Case("Gemm", f(3, 2), Fixed(f(4, 3)), f(4), transA=1, transB=1, alpha=0.5, beta=2.0)
    yield Case("Gemm", f(2, 3), f(3, 4), f(2, 1), beta=0.0, opset=9)
    x, w = f(2, 4, 9), Fixed(f(6, 4, 4))
    yield Case("Conv", x, w)
    yield Case("Conv", x, w, Fixed(f(6)), pads=[2, 1], strides=[2], dilations=[2], kernel_shape=[4])
    yield Case("Conv", x, Fixed(f(6, 2, 3)), group=2, varying=[0, 2])
    yield Case("Conv", f(1, 2, 6, 7), f(3, 2, 2, 3), pads=[0, 1, 2, 3], strides=[2, 1])
    for auto_pad, stride in itertools.product(("SAME_UPPER", "SAME_LOWER", "VALID"), (1, 2, 3, 5)):
        yield Case("Conv", x, w, auto_pad=auto_pad, strides=[stride])
    statistics = [Fixed(each) for each in (f(3), f(3), f(3), np.abs(f(3)))]
    yield Case("BatchNormalization", X, *statistics, opset=9, momentum=0.5)
    yield Case("BatchNormalization", f(2, 3), *statistics, epsilon=0.1)


def lstm(passes=1, *more, **options):
    weights = [Fixed(f(passes, 8, 3)), Fixed(f(passes, 8, 2))]
    return Case("LSTM", f(5, 4, 3), *weights, *more, hidden_size=2, outputs=3, **options)


def recurrent():
    for passes, direction in ((1, "forward"), (1, "reverse"), (2, "bidirectional")):
        state = (f(passes, 4, 2), f(passes, 4, 2))
        yield lstm(passes, direction=direction, varying=[0])
        yield lstm(passes, Fixed(f(passes, 16)), None, *state, direction=direction)
    yield lstm(1, None, Fixed(np.int32([5] * 4)), activations=["Sigmoid", "Tanh", "Tanh"])


def other_cells():
    lengths = np.int32([5, 1, 3, 2])
    yield lstm(2, f(2, 16), lengths, f(2, 4, 2), f(2, 4, 2), f(2, 6), direction="bidirectional")
    yield from (lstm(input_forget=1), lstm(clip=0.5))
    yield lstm(
        activations=["HardSigmoid", "ScaledTanh", "Softsign"],
        activation_alpha=[0.3, 2.0],
        activation_beta=[0.4, 0.5],
    )
    for name, gates, options in (
        ("RNN", 1, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
    ):
        for steps, direction in ((1, "forward"), (5, "reverse"), (5, "bidirectional")):
            passes, rows = 1 + (direction == "bidirectional"), 2 * gates
            weights = map(Fixed, (f(passes, rows, 3), f(passes, rows, 2), f(passes, 2 * rows)))
            operands = f(steps, 4, 3), *weights, lengths.clip(0, steps), f(passes, 4, 2)
            yield Case(name, *operands, hidden_size=2, outputs=2, direction=direction, **options)


def transposed_convolutions():
    x, w = f(2, 4, 5), Fixed(f(4, 3, 3))
    for stride, dilation, pads in itertools.product((1, 2, 4), (1, 2), ([0, 0], [1, 0], [3, 2])):
        yield Case("ConvTranspose", x, w, strides=[stride], dilations=[dilation], pads=pads)
    for auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        yield Case("ConvTranspose", x, w, strides=[2], auto_pad=auto_pad)
    yield Case("ConvTranspose", x, w, strides=[3], output_padding=[2], pads=[0, 1], varying=[2])
    yield Case("ConvTranspose", x, w, strides=[2], output_shape=[8], varying=[0])
    yield Case(
        "ConvTranspose",
        f(1, 4, 3, 5),
        f(4, 3, 2, 5),
        f(6),
        group=2,
        strides=[3, 2],
        pads=[0, 2, 1, 2],
    )


def pools():
    x = f(2, 3, 23)
    for name, taps, ceil_mode in itertools.product(
        ("AveragePool", "MaxPool", "LpPool"), (3, 11), (0, 1)
    ):
        window = {"kernel_shape": [taps], "strides": [4], "pads": [1, 0], "ceil_mode": ceil_mode}
        if name != "LpPool" or not ceil_mode:
            yield Case(name, x, **window, varying=[2] * ceil_mode)
    yield Case("AveragePool", x, kernel_shape=[4], strides=[3], ceil_mode=1, count_include_pad=1)
    yield Case("MaxPool", f(2, 2, 5, 6), kernel_shape=[2, 3], pads=[1, 1, 0, 1], outputs=2)


def others():
    for equation, *shapes in (
        ("bhtd,bhsd->bhts", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
        ("iij,k->kj", (3, 3, 2), (4,)),
        ("bi,bi->b", (3, 4), (3, 4)),
    ):
        yield Case("Einsum", *(f(*shape) for shape in shapes), equation=equation)
    for mode in ("nearest", "linear"):
        yield Case("Resize", X, Fixed(np.float32([1, 1, 2])), mode=mode, opset=10)
        yield Case(
            "Resize", f(1, 1, 4, 9), Fixed(np.float32([1, 1, 1.7, 0.6])), mode=mode, opset=10
        )
        yield Case("Upsample", X, Fixed(np.float32([1, 1, 3])), mode=mode, opset=9)
        yield Case("Resize", X, None, Fixed(np.float32([1, 1, 2.5])), mode=mode, varying=[0])
    for name in ("Sinh", "Cosh", "Asinh", "Atan", "Erf", "Tan", "Round"):
        yield Case(name, np.float32([-89, -20, -1.5, -1e-6, 0, 0.5, 2.5, 89]))
    yield Case("Acosh", np.float32([1, 1.0001, 7, 1e30]))
    yield Case("CumSum", X, Fixed(-1), exclusive=1, reverse=1)
    yield Case("LayerNormalization", X + 100, f(4), f(4))
    yield Case("Tile", X, ints(2, 1, 3), varying=[0])
    yield Case("ScatterND", X, Fixed([[1, 1], [1, 2]]), f(2, 4))
    yield Case("ScatterND", X, np.array([[1, -1], [0, 2], [1, 2]]), f(3, 4), reduction="add")
    yield Case("ReverseSequence", X, ints(2, 1, 2), varying=[0])
    yield Case("Reshape", X, np.array([4, -1]))
    yield Case("Squeeze", f(1, 3), varying=[0])
    yield Case("Slice", X, np.array([1]), np.array([3]), ints(2))


def branch(operator):
    nodes = [node(operator, ["x0"], [operator])]
    return helper.make_graph(nodes, operator, [], [port(operator, None, bool)])


def control():
    for condition in (Fixed(True), Fixed(False), True, False):
        yield Case("If", condition, then_branch=branch("Not"), else_branch=branch("Identity"))


FAMILIES = (
    elementwise,
    activations,
    shapes,
    indexing,
    reductions,
    linear,
    recurrent,
    other_cells,
    transposed_convolutions,
    pools,
    others,
    control,
)
CASES = [case for family in FAMILIES for case in family()]


def run(path, feeds, backend):
    program = df.compile(graph_of(df.load_onnx(path)), backend=backend)
    results = program.run_static({name: [array] for name, array in feeds.items()})
    for name, (token,) in results.items():
        assert program.outputs[name].admits_shape(token.shape)
        assert program.outputs[name].dtype == token.dtype
    return [token for (token,) in results.values()]


def assert_agree(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_onnxruntime(case, backend, tmp_path):
    expected = session(case.save(tmp_path / "model.onnx")).run(None, case.feeds)
    assert_agree(run(tmp_path / "model.onnx", case.feeds, backend), expected)


def test_batch_first_lstm_is_the_transposed_one(tmp_path):
    """onnxruntime has no layout=1, so it runs the time-first twin."""
    x, h, c = f(5, 4, 3), f(2, 4, 2), f(2, 4, 2)
    weights = [Fixed(f(2, 8, 3)), Fixed(f(2, 8, 2)), Fixed(f(2, 16)), None]
    options = {"hidden_size": 2, "outputs": 3, "direction": "bidirectional"}
    twin = Case("LSTM", x, *weights, h, c, **options)
    y, *last = session(twin.save(tmp_path / "twin.onnx")).run(None, twin.feeds)
    x, h, c = (each.swapaxes(0, 1) for each in (x, h, c))
    case = Case("LSTM", x, *weights, h, c, layout=1, **options)
    case.save(tmp_path / "model.onnx")
    expected = [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in last)]
    assert_agree(run(tmp_path / "model.onnx", case.feeds, "numpy"), expected)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("LogSoftmax", np.float32([0, -20])), [-np.exp(-20), -20]),
        (Case("LogSoftmax", np.float32([3, 3])), [-np.log(2)] * 2),
        (Case("ReduceLogSumExp", np.zeros(70_000, np.float16)), [np.log(70_000)]),
        (Case("Gemm", X, X[0], transB=1, opset=29), X @ X[0].T),
        (Case("Gemm", X, X[0], transA=1, opset=29), X.mT @ X[0]),
    ],
)
def test_beyond_onnxruntime(case, expected, tmp_path):
    """Results that it rounds away, or an opset that it does not have."""
    if case.opset > onnx.defs.onnx_opset_version():
        pytest.skip("the installed onnx does not know this opset")
    case.save(tmp_path / "model.onnx")
    (actual,) = run(tmp_path / "model.onnx", case.feeds, "numpy")
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


REFUSALS = [
    (lstm(activations=["Cube", "Tanh", "Tanh"]), "the activation 'Cube'"),
    (lstm(direction="sideways"), "direction='sideways'"),
    (lstm(direction="bidirectional"), "but R is"),
    (Case("Reshape", X, ints(5, 5)), "Reshape node"),
    (Case("Reshape", X, ints(5, -1)), "Reshape node"),
    (Case("Split", X, ints(1, 1), axis=1, outputs=2), "cannot cut axis 1"),
    (Case("Slice", X, ints(0), ints(1), ints(3)), "axis 3 is out of range"),
    (Case("Slice", X, ints(0, 0), ints(1, 1), ints(0, -3)), "distinct axes"),
    (Case("Range", *map(Fixed, (0, 2**55, 1))), "Range node"),
    (Case("Pad", X, ints(1, 1)), "do not fit together"),
    (Case("Pad", X, ints(*[0] * 6), mode="mirror"), "mode='mirror'"),
    (Case("Dropout", X, None, Fixed(True)), "training"),
    (Case("BatchNormalization", X, *[f(3)] * 4, training_mode=1), "training_mode=1"),
    (Case("Cast", X, to=TensorProto.BFLOAT16), "BFLOAT16 tensors are not supported"),
    (Case("Cast", X, to=TensorProto.FLOAT8E5M2, opset=19), "FLOAT8E5M2"),
    (Case("Constant", value_string="text"), "value_string='text'"),
    (Case("Conv", X, f(2, 3, 2), kernel_shape=[3]), "kernel_shape"),
    (Case("Add", X, np.int64(1)), "B must be float32 like those before it, got int64"),
    (Case("Sqrt", WHOLE), "cannot be int32"),
    (Case("Relu", X, slope=1), "no attribute 'slope'"),
    (Case("Softmax", X, axis=1.5), "'axis' must be INT"),
    (Case("Concat", X, X), r"lacks the attributes \['axis'\]"),
    (Case("Add", X), r"expected the ports \['A', 'B'\]"),
    (Case("HardSwish", X, opset=9), "opset 9 has no such operator"),
    (Case("Add", X, X, opset=6), "expected an opset from 9 to"),
]


@pytest.mark.parametrize(("case", "message"), REFUSALS, ids=str)
def test_what_is_not_covered_is_refused_by_name(case, message, tmp_path):
    case.save(tmp_path / "model.onnx")
    with pytest.raises(df.GraphError, match=message):
        graph_of(df.load_onnx(tmp_path / "model.onnx"))
