"""Each array operator as standard ONNX nodes.

A rule takes a `GraphBuilder`, the node, its inputs as wires and its attributes by keyword. It may
give its result in a wider dtype than the node's, since runtimes lack many kernels for narrow ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from dataflow.errors import GraphError
from dataflow.graph.array_methods import INDICES
from dataflow.graph.node import Node
from dataflow.onnx.export.builder import LAST, OPSET, GraphBuilder, Wire
from dataflow.ops import fourier, indexing, joining
from dataflow.ops.einsum import parse
from dataflow.ops.elementwise import working_dtype
from dataflow.ops.rules import axes_in, is_integer

Rule = Callable[..., Wire]
RULES: dict[str, Rule] = {}


def emits(*operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _divisor(s: GraphBuilder, b: Wire) -> Wire:
    """The processor traps on an integer divided by 0, and on the least one divided by -1."""
    traps = s.test("Equal", b, 0)
    if b.dtype.kind == "i":
        traps = s.test("Or", traps, s.test("Equal", b, -1))
    return s.choose(s.test("Not", traps), b, 1)


def _remainder(s: GraphBuilder, a: Wire, b: Wire) -> Wire:
    if a.dtype.kind != "f":
        return s("Mod", a, _divisor(s, b))
    rest = s("Mod", a, b, fmod=1)
    return s.choose(s.test("Less", s("Mul", s("Sign", rest), b), 0), s("Add", rest, b), rest)


def floor_divide(s: GraphBuilder, a: Wire, b: Wire) -> Wire:
    if a.dtype.kind == "f":
        rest = s("Mod", a, b, fmod=1)
        cut = s("Round", s("Div", s("Sub", a, rest), b))
        is_over = s.test("Less", s("Mul", s("Sign", rest), b), 0)
        return s.choose(s.differs(b, 0), s("Sub", cut, s.cast(is_over, a.dtype)), s("Div", a, b))
    divisor = _divisor(s, b)
    cut = s("Div", a, divisor)
    is_negative = s.test("Xor", s.test("Less", a, 0), s.test("Less", b, 0))
    is_over = s.test("And", is_negative, s.differs(s("Mul", cut, divisor), a))
    floored = s("Sub", cut, s.cast(is_over, a.dtype))
    return s.choose(s.test("Equal", divisor, b), floored, s("Mul", a, b))


def _power(s: GraphBuilder, x: Wire, exponent: Wire) -> Wire:
    if x.dtype.kind == "i":  # as in NumPy
        exponent = s.unless(s.anywhere(s.test("Less", exponent, 0)), exponent)
    return s("Pow", x, exponent)


def _log1p(s: GraphBuilder, x: Wire) -> Wire:
    """The quotient undoes the rounding of 1 + x."""
    rounded = s("Add", x, 1)
    kept, plain = s("Sub", rounded, 1), s("Log", rounded)
    corrected = s.choose(s.test("Equal", kept, x), plain, s("Mul", plain, s("Div", x, kept)))
    return s.choose(s.test("Equal", kept, 0), x, corrected)


def _expm1(s: GraphBuilder, x: Wire) -> Wire:
    t = s("Tanh", s("Mul", x, 0.5))
    near = s("Div", s("Add", t, t), s("Add", s("Neg", t), 1))
    return s.choose(s.test("Less", s("Abs", x), 1), near, s("Sub", s("Exp", x), 1))


def _arctan(s: GraphBuilder, x: Wire) -> Wire:
    """Runtimes lack it for float64. What float32's angle lacks is as small as its own tangent."""
    angle = s.cast(s("Atan", s.cast(x, np.float32)), x.dtype)
    if x.dtype == np.float32:
        return angle
    finite, sine, cosine = s("Clip", x, -1e300, 1e300), s("Sin", angle), s("Cos", angle)
    rise, run = s("Sub", s("Mul", finite, cosine), sine), s("Add", s("Mul", finite, sine), cosine)
    return s("Add", angle, s("Div", rise, run))


def _of_floats(operator: str) -> Rule:
    return lambda s, x: s(operator, x) if x.dtype.kind == "f" else x


def _shift(s: GraphBuilder, x: Wire, places: Wire, direction: str) -> Wire:
    """BitShift takes unsigned integers, so a negative one goes right as its complement."""
    extends_sign = direction == "RIGHT" and x.dtype.kind == "i"
    signs = s("Neg", s.cast(s.test("Less", x, 0), x.dtype)) if extends_sign else 0
    unsigned = (s.cast(each, np.uint64) for each in (s("BitwiseXor", x, signs), places))
    return s("BitwiseXor", s.cast(s("BitShift", *unsigned, direction=direction), x.dtype), signs)


_SAME = {
    **{name.lower(): name for name in ("Add", "Sqrt", "Reciprocal", "Exp", "Log", "Tanh", "Sin")},
    **{name.lower(): name for name in ("Cos", "Erf", "Sign", "Sigmoid")},
    **{f"bitwise_{name.lower()}": f"Bitwise{name}" for name in ("And", "Or", "Xor")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max"},
    **{"minimum": "Min", "negative": "Neg", "absolute": "Abs", "positive": "Identity"},
}
_TESTS = {
    **{name.lower(): name for name in ("Equal", "Less", "Greater")},
    **{"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual"},
}
_FORMULAS: dict[str, Rule] = {
    "arctan": _arctan,
    "ceil": _of_floats("Ceil"),
    "clip": lambda s, x, low, high: s("Min", s("Max", x, low), high),
    "expm1": _expm1,
    "floor": _of_floats("Floor"),
    "floor_divide": floor_divide,
    "isfinite": lambda s, x: s.test("Less", s("Abs", s.cast(x, np.float64)), np.inf),
    "isnan": lambda s, x: s.test("IsNaN", s.cast(x, np.float32)),
    "left_shift": lambda s, x, places: _shift(s, x, places, "LEFT"),
    "log10": lambda s, x: s("Div", s("Log", x), math.log(10)),
    "log1p": _log1p,
    "not_equal": GraphBuilder.differs,
    "power": _power,
    "relu": lambda s, x: s("Max", x, 0),
    "remainder": _remainder,
    "right_shift": lambda s, x, places: _shift(s, x, places, "RIGHT"),
    "rint": _of_floats("Round"),
    "square": lambda s, x: s("Mul", x, x),
    "trunc": lambda s, x: s("Mul", s("Sign", x), _of_floats("Floor")(s, s("Abs", x))),
}


@emits(*_SAME, *_TESTS, *_FORMULAS)
def _elementwise(s: GraphBuilder, node: Node, *operands: Wire) -> Wire:
    assert node.operator.kernel is not None
    name, dtype = node.operator.name, working_dtype(node.operator.kernel, node.inputs)
    wide = [s.wide(x, dtype) for x in operands]
    if name in _FORMULAS:
        return _FORMULAS[name](s, *wide)
    return s.test(_TESTS[name], *wide) if name in _TESTS else s(_SAME[name], *wide)


@emits("logical_and", "logical_or", "logical_xor", "logical_not")
def _logic(s: GraphBuilder, node: Node, *operands: Wire) -> Wire:
    operator = node.operator.name.removeprefix("logical_").title()
    return s(operator, *(s.cast(x, bool) for x in operands))


@emits("invert")
def _invert(s: GraphBuilder, node: Node, x: Wire) -> Wire:
    return s("Not" if x.dtype == bool else "BitwiseNot", x)


def _promoted(s: GraphBuilder, node: Node, operands: Sequence[Wire]) -> list[Wire]:
    return [s.wide(x, node.outputs[0].dtype) for x in operands]


@emits("where")
def _where(s: GraphBuilder, node: Node, condition: Wire, *choices: Wire) -> Wire:
    return s.choose(s.cast(condition, bool), *_promoted(s, node, choices))


@emits("identity", "stop_gradient", "along", "astype")
def _unchanged(s: GraphBuilder, node: Node, x: Wire, *_: Wire, dtype: Any = None) -> Wire:
    return x


@emits("zeros_like", "ones_like")
def _filled(s: GraphBuilder, node: Node, x: Wire, *, dtype: Any) -> Wire:
    fill = s.constant(node.operator.name == "ones_like", node.outputs[0].dtype)
    return s("Expand", fill, s("Shape", x, gives=np.int64))


@emits("shape", "size")
def _measure(s: GraphBuilder, node: Node, x: Wire) -> Wire:
    return s(node.operator.name.title(), x, gives=np.int64)


@emits("reshape")
def _reshape(s: GraphBuilder, node: Node, x: Wire, *, shape: Any) -> Wire:
    result = node.outputs[0].type
    return s.reshaped(x, result.sizes if result.is_fixed else np.atleast_1d(shape).tolist())


@emits("squeeze", "expand_dims")
def _unit_axes(s: GraphBuilder, node: Node, x: Wire, *, axis: Any) -> Wire:
    before, after = node.inputs[0], node.outputs[0]
    if after.type.is_fixed:
        return s.reshaped(x, after.type.sizes)
    operator = "Squeeze" if before.ndim > after.ndim else "Unsqueeze"
    return s(operator, x, axes_in(max(before.ndim, after.ndim), axis))


def _transposed(s: GraphBuilder, x: Wire, order: Sequence[int]) -> Wire:
    return x if list(order) == sorted(order) else s("Transpose", x, perm=list(order))


@emits("transpose", "swapaxes")
def _permuted(s: GraphBuilder, node: Node, x: Wire, **stated: Any) -> Wire:
    """The kernel shows the order, on an empty array whose axis n has size n."""
    probe = np.empty(range(node.inputs[0].ndim))
    return _transposed(s, x, node.operator.evaluate([probe], stated)[0].shape)


@emits("broadcast_to")
def _broadcast(s: GraphBuilder, node: Node, x: Wire, *, shape: Any) -> Wire:
    result = node.outputs[0].type.sizes
    given = (1,) * (len(result) - node.inputs[0].ndim) + node.inputs[0].shape
    return s.conformed(s("Expand", x, result), given, result)  # Expand also broadcasts the shape


@emits("getitem")
def _getitem(
    s: GraphBuilder, node: Node, x: Wire, *indices: Wire, index: tuple[Any, ...], extremes: Any
) -> Wire:
    sizes = node.inputs[0].shape
    entries, axis, gathered = indexing.one_entry_per_axis(index, len(sizes)), 0, 0
    remaining = iter(sizes)
    for entry in entries:
        size = None if entry is None else next(remaining)
        if entry is None:
            x = s("Unsqueeze", x, [axis])
        elif is_integer(entry):
            x = s("Gather", x, s.constant(entry, np.int64), axis=axis)
        elif entry == INDICES:
            gathered = axis
        elif entry != (None, None, None):
            x = s.sliced(x, axis, size, slice(*entry))
        axis += not is_integer(entry)
    if indices and indexing.indices_lead(index):
        x, gathered = _transposed(s, x, sorted(range(axis), key=lambda a: a != gathered)), 0
    return _take(s, node, x, *indices, axis=gathered) if indices else x


@emits("take")
def _take(
    s: GraphBuilder, node: Node, x: Wire, indices: Wire, *, axis: int, extremes: Any = ()
) -> Wire:
    return s("Gather", x, s.cast(indices, np.int64), axis=axis)


@emits("flip")
def _flip(s: GraphBuilder, node: Node, x: Wire, *, axis: Any) -> Wire:
    sizes = node.inputs[0].shape
    for each in axes_in(len(sizes), axis):
        x = s.sliced(x, each, sizes[each], slice(None, None, -1))
    return x


@emits("scatter")
def _scatter(
    s: GraphBuilder, node: Node, x: Wire, rows: Wire, updates: Wire, *, combine: Any
) -> Wire:
    places = s("Unsqueeze", s.cast(rows, np.int64), [1])
    reduction = {None: "none", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
    return s("ScatterND", s.wide(x), places, s.wide(updates), reduction=reduction[combine])


@emits("concatenate", "stack")
def _joined(s: GraphBuilder, node: Node, *parts: Wire, axis: int) -> Wire:
    alike = [s.cast(part, node.outputs[0].dtype) for part in parts]
    if node.operator.name == "stack":
        alike = [s("Unsqueeze", part, [axis]) for part in alike]
    return s("Concat", *alike, axis=axis)


@emits("split")
def _split(s: GraphBuilder, node: Node, x: Wire, *, cuts: Any, axis: int, part: int) -> Wire:
    size = node.inputs[0].shape[axis]
    if size is not None or not is_integer(cuts):
        return s.sliced(x, axis, size, joining.piece(LAST if size is None else size, cuts, part))
    parts = [s.fresh(x.dtype) for _ in range(cuts)]
    x = s.unless(s.differs(s("Mod", s.size(x, axis), cuts), 0), x)  # Split allows a short last part
    s.add("Split", [x], parts, axis=axis, num_outputs=cuts)
    return parts[part]


@emits("pad")
def _pad(s: GraphBuilder, node: Node, x: Wire, *, pad_width: Any, mode: str, fill: Any) -> Wire:
    sizes = node.inputs[0].shape
    widths = joining.pad_widths(len(sizes), pad_width)
    if mode == "constant" or None in sizes:
        wide, amounts = s.wide(x), np.transpose(widths).ravel().tolist()
        return s("Pad", wide, amounts, s.constant(fill, wide.dtype), mode=mode) if sizes else x
    for axis, (size, width) in enumerate(zip(node.inputs[0].type.sizes, widths, strict=True)):
        if any(width):  # by table, since runtimes refuse to reflect more than an axis holds
            x = s("Gather", x, s.constant(np.pad(np.arange(size), width, mode)), axis=axis)  # type: ignore[call-overload]
    return x


@emits("matmul")
def _matmul(s: GraphBuilder, node: Node, *operands: Wire) -> Wire:
    return s("MatMul", *_promoted(s, node, operands))


@emits("einsum")
def _einsum(s: GraphBuilder, node: Node, *operands: Wire, equation: str) -> Wire:
    explicit = parse(equation, tuple(value.ndim for value in node.inputs))
    terms = list(zip(explicit.inputs, node.inputs, _promoted(s, node, operands), strict=True))
    sizes = {
        n: size
        for labels, x, _ in terms
        for n, size in zip(labels, x.shape, strict=True)
        if size != 1
    }
    wires = []
    for labels, x, wire in terms:  # ONNX's shape inference does not broadcast a named axis
        full = [sizes.get(n) or 1 for n in labels]
        is_stretched = any(own == 1 < size for own, size in zip(x.shape, full, strict=True))
        wires.append(s("Expand", wire, full) if is_stretched else wire)
    return s("Einsum", *wires, equation=str(explicit))


@emits("cumsum")
def _cumsum(s: GraphBuilder, node: Node, x: Wire, *, axis: int) -> Wire:
    return s("CumSum", *_promoted(s, node, [x]), s.constant(axis, np.int64))


@emits("cumprod", "cummax", "cummin")
def _running(s: GraphBuilder, node: Node, x: Wire, *, axis: int) -> Wire:
    """Each pass doubles how far back an element reaches, so n elements take log2(n) passes."""
    size, (rows,) = node.inputs[0].shape[axis], _promoted(s, node, [x])
    if size is None:
        raise GraphError(f"expected a fixed size on axis {axis}; declare the input's shape")
    combine = {"cumprod": "Mul", "cummax": "Max", "cummin": "Min"}[node.operator.name]
    for reach in (2**power for power in range(max(size - 1, 0).bit_length())):
        parts = slice(reach), slice(-reach), slice(reach, None)
        done, earlier, later = (s.sliced(rows, axis, size, part) for part in parts)
        rows = s("Concat", done, s(combine, earlier, later), axis=axis)
    return rows


@emits("philox_uniform")
def _uniform(s: GraphBuilder, node: Node, like: Wire, *, dtype: Any, path: str) -> Wire:
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return s("RandomUniformLike", like, gives=dtype, dtype=code)


@emits("require", "require_matrix")
def _require(s: GraphBuilder, node: Node, x: Wire, passed: Wire, *, message: str) -> Wire:
    return s.unless(s.anywhere(s.test("Not", passed)), x)


@emits("conv")
def _conv(
    s: GraphBuilder, node: Node, *operands: Wire, groups: int, pads: Any, **sweep: Any
) -> Wire:
    edges = pads and np.transpose(pads).ravel().tolist()
    if node.outputs[0].dtype.kind == "f":
        return s("Conv", *_promoted(s, node, operands), group=groups, pads=edges, **sweep)
    raise GraphError("ONNX has no convolution of wide integers; convert its inputs to floats")


@emits("conv_transpose")
def _conv_transpose(
    s: GraphBuilder, node: Node, *operands: Wire, groups: int, trims: Any, **sweep: Any
) -> Wire:
    """ONNX's own `output_padding` must be less than a stride, so what is added is a Pad."""
    x, weight, *bias = _promoted(s, node, operands)
    cuts = np.transpose([(0, 0), (0, 0), *trims])
    pads = np.maximum(cuts[:, 2:], 0).ravel().tolist()
    if cuts.min() == 0:
        return s("ConvTranspose", x, weight, *bias, group=groups, pads=pads, **sweep)
    y = s("Pad", s("ConvTranspose", x, weight, group=groups, **sweep), (-cuts).ravel().tolist())
    return s("Add", y, s.reshaped(bias[0], [-1, *[1] * len(trims)])) if bias else y


@emits("sum", "prod", "mean", "max", "min", "any", "all")
def _reduce(s: GraphBuilder, node: Node, x: Wire, *, axis: Any, keepdims: bool) -> Wire:
    name, axes = node.operator.name, axes_in(node.inputs[0].ndim, axis)
    operator = "Reduce" + {"any": "sum", "all": "prod"}.get(name, name).title()
    (wide,) = _promoted(s, node, [x])
    if not axes:
        return wide
    if name in ("max", "min"):
        wide = _nonempty(s, node, wide, axes)
    result = s(operator, wide, axes, keepdims=int(keepdims))
    if wide.dtype.kind != "f":
        return result
    if name == "mean" and not all(node.inputs[0].shape[each] for each in axes):
        count = s("ReduceProd", s("Gather", s("Shape", x, gives=np.int64), axes), keepdims=0)
        return s(
            "Div", s("ReduceSum", wide, axes, keepdims=int(keepdims)), s.cast(count, wide.dtype)
        )
    if name in ("max", "min"):  # whether a runtime keeps a NaN depends on its place
        only_nans = s.choose(s.test("IsNaN", wide), wide, 0)
        return s("Add", result, s("ReduceSum", only_nans, axes, keepdims=int(keepdims)))
    return result


def _nonempty(s: GraphBuilder, node: Node, x: Wire, axes: Sequence[int]) -> Wire:
    for axis in (each for each in axes if node.inputs[0].shape[each] is None):
        x = s.unless(s.test("Equal", s.size(x, axis), 0), x)
    return x


@emits("argmax", "argmin")
def _position(s: GraphBuilder, node: Node, x: Wire, *, axis: int | None, keepdims: bool) -> Wire:
    operator = "ArgMax" if node.operator.name == "argmax" else "ArgMin"
    x = _nonempty(s, node, s.wide(x), axes_in(node.inputs[0].ndim, axis))
    rows = s.reshaped(x, [-1]) if axis is None else x
    stated = {
        "gives": np.int64,
        "axis": (axis or 0) % max(node.inputs[0].ndim, 1),
        "keepdims": int(keepdims),
    }
    place = s(operator, rows, **stated)
    if rows.dtype.kind == "f":  # the first NaN wins, as in NumPy
        nans = s.cast(s.test("IsNaN", rows), np.int32)
        has_nan = s.cast(s("ReduceMax", nans, [axis or 0], keepdims=int(keepdims)), bool)
        place = s.choose(has_nan, s("ArgMax", nans, **stated), place)
    return s.reshaped(place, node.outputs[0].type.sizes) if axis is None else place


@emits("softmax")
def _softmax(s: GraphBuilder, node: Node, x: Wire, *, axis: Any) -> Wire:
    axes, (wide,) = axes_in(node.inputs[0].ndim, axis), _promoted(s, node, [x])
    if len(axes) == 1:
        return s("Softmax", wide, axis=axes[0])
    weights = s("Exp", s("Sub", wide, s("ReduceMax", wide, axes, noop_with_empty_axes=1)))
    return s("Div", weights, s("ReduceSum", weights, axes, noop_with_empty_axes=1))


@emits("rfft", "irfft", "fft", "ifft")
def _fourier(s: GraphBuilder, node: Node, x: Wire, *, n: int | None) -> Wire:
    """Under a new first axis, which DFT takes for the batch."""
    name, rank = node.operator.name, node.inputs[0].ndim
    x = s("Unsqueeze", s.wide(x), [0, -1] if name == "rfft" else [0])
    axis = rank if name == "rfft" else rank - 1
    if name == "irfft":
        bins, n = node.inputs[0].shape[-2], node.outputs[0].shape[-1]
        if bins is None or n is None:
            raise GraphError("expected a fixed number of bins; declare the input's shape")
        x = s("Mul", x, s.constant(fourier.mirror_counts(n, bins)[:, None], x.dtype))
    length = [] if n is None else [s.constant(n, np.int64)]
    y = s("DFT", x, *length, axis=axis, inverse=int(name[0] == "i"), onesided=int(name == "rfft"))
    y = s("Squeeze", y, [0])
    return s("Gather", y, s.constant(0, np.int64), axis=-1) if name == "irfft" else y


@emits("onnx_failure")
def _failure(s: GraphBuilder, node: Node, condition: Wire, *, reason: str, type: Any) -> Wire:
    """The flag is always true. A constant one could fail while the runtime loads the model."""
    always = s.anywhere(s.test("Or", condition, s.test("Not", condition)))
    sizes = [1 if size is None else size for size in type.shape or ()]
    return s("Expand", s.unless(always, s.constant(0, type.dtype)), sizes)


@emits("onnx_node")
def _deferred(
    s: GraphBuilder,
    source: Node,
    *operands: Wire,
    node: bytes,
    opset: int,
    part: int,
    type: Any,
    **_: Any,
) -> Wire:
    """The node that was imported, if this opset writes it the same way."""
    proto = onnx.NodeProto.FromString(node)
    means_another_axis = proto.op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13
    known = onnx.defs.has(proto.op_type, OPSET) and not means_another_axis
    old, new = (onnx.defs.get_schema(proto.op_type, v if known else opset) for v in (opset, OPSET))
    ports = [[port.name for port in schema.inputs][: len(proto.input)] for schema in (old, new)]
    if not known or ports[0] != ports[1] or {a.name for a in proto.attribute} - set(new.attributes):
        raise GraphError(
            f"its {proto.op_type} of opset {opset} has no like in opset {OPSET}; "
            "give the model inputs of fixed shape"
        )
    given, results = iter(operands), [s.fresh(type.dtype) for _ in proto.output]
    proto.input[:] = [name and next(given).name for name in proto.input]
    proto.output[:] = [name and wire.name for name, wire in zip(proto.output, results, strict=True)]
    proto.name = results[part].name
    s.nodes.append(proto)
    return results[part]
