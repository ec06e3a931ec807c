"""For each operator, a function from a `Draw` to a call that ONNX allows."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from tests.onnx.differential.drawing import DTYPES, case, code, ints

CASES = {}


def draws(operators):
    def register(function):
        CASES.update(dict.fromkeys(operators.split(), function))
        return function

    return register


@draws("""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Floor HardSwish
    Identity IsNaN Log Mish Neg NonZero Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Size
    Softplus Softsign Sqrt Tan Tanh Celu Elu HardSigmoid LeakyRelu Selu Shrink Swish ThresholdedRelu
    Gelu IsInf""")
def unary(d):
    numbers = {name: d.real() for name in ("alpha", "beta", "gamma", "lambd", "bias")}
    signs = {"detect_negative": d.flag(), "detect_positive": d.flag()}
    return case(d.data(d.shape()), approximate=d.maybe("tanh"), **numbers, **signs)


def broadcasting(d, count):
    shape = d.shape()
    return [d.data(d.choice([shape, d.within(shape)])) for _ in range(count)]


@draws("""Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual Mul
    Or Sub Xor SwiGLU""")
def binary(d):
    return case(*broadcasting(d, 2), alpha=d.real())


@draws("Max Min Sum Mean")
def variadic(d):
    return case(*broadcasting(d, d.randint(1, 3)))


@draws("Div Mod")
def division(d):
    a, b = broadcasting(d, 2)
    if d.dtype.kind != "f":  # the processor traps on these
        b = np.where((b == 0) | (b == -1), d.dtype.type(3), b)
    return case(a, b, fmod=1 if d.dtype.kind == "f" and d.opset < 28 else d.flag())


@draws("Pow")
def power(d):
    shape, dtype = d.shape(), d.dtype_for(1) if d.opset >= 12 else d.dtype
    if d.dtype.kind == "f":
        usual = np.array(d.choice([2, 3, 0.5, 1, 0, -1, -0.5])).astype(dtype)
        return case(d.data(shape), d.choice([usual, d.data(d.within(shape), dtype)]))
    x, exponent = d.plain(shape), d.plain(d.within(shape), dtype)
    if dtype.kind == "f":  # what no integer holds is not defined
        return case(abs(x) + 1, exponent)
    return case(np.where(x == 0, d.dtype.type(1), x), exponent)


@draws("BitShift")
def bit_shift(d):
    shape = d.shape()
    places = d.numbers.integers(8 * d.dtype.itemsize, size=d.within(shape)).astype(d.dtype)
    return case(d.data(shape), places, direction=d.choice(["LEFT", "RIGHT"]))


@draws("PRelu")
def prelu(d):
    return case(d.data(shape := d.shape()), d.data(d.within(shape)))


@draws("Where")
def where(d):
    shape, dtype = d.shape(), d.dtype_for(1)
    return case(d.data(d.within(shape)), d.data(shape, dtype), d.data(d.within(shape), dtype))


@draws("Clip")
def clip(d):
    if d.has("min"):
        return case(d.data(d.shape()), min=d.real(-2, 1), max=d.real(-1, 2))
    return case(d.data(d.shape()), d.maybe(d.plain(())), d.maybe(d.plain(())))


@draws("Cast CastLike")
def cast(d):
    to, x = d.choice(list(DTYPES.values())), d.data(d.shape())
    if x.dtype.kind == "f" and to.kind in "iu":  # what no integer holds is not defined
        x = np.nan_to_num(x).clip(-100 * (to.kind == "i"), 100)
    return case(x, to=code(to)) if d.has("to") else case(x, d.plain(d.shape(), to))


@draws("BitCast")
def bit_cast(d):
    alike = [t for t in DTYPES.values() if t.itemsize == d.dtype.itemsize and t.kind != "b"]
    return case(d.data(d.shape()), to=code(d.choice(alike)))


@draws("Dropout")
def dropout(d):
    rest = () if d.has("ratio") else (d.maybe(np.float32(0.3)),)
    return case(d.data(d.shape()), *rest, outputs=d.randint(1, 1 + (d.opset >= 12)), ratio=0.3)


@draws("Softmax LogSoftmax Hardmax LpNormalization")
def along_one_axis(d):
    shape = d.shape(2)
    return case(d.terms(shape), axis=d.maybe(d.axis(len(shape))), p=d.choice([None, 1, 2]))


@draws("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
def reduce(d):
    shape = d.shape(0, 2 if d.operator == "ReduceProd" else 4)
    x, axes = d.terms(shape), d.maybe(d.axes(len(shape), 0))
    if d.dtype.kind != "f" and ("Log" in d.operator or "Prod" in d.operator):
        x = np.asarray(x % 2 + 1, d.dtype)
    if d.has("axes"):
        return case(x, axes=axes or None, keepdims=d.flag())
    given = None if axes is None else ints(*axes)
    return case(x, given, keepdims=d.flag(), noop_with_empty_axes=d.flag())


@draws("ArgMax ArgMin")
def position(d):
    shape = d.shape(1)
    shape[axis := d.axis(len(shape))] = d.randint(1, 5)
    return case(d.data(shape), axis=axis, keepdims=d.flag(), select_last_index=d.flag())


@draws("CumSum CumProd")
def cumulative(d):
    shape = d.shape(1)
    axis = d.choice([np.int32, np.int64])(d.axis(len(shape)))
    return case(d.terms(shape), axis, exclusive=d.flag(), reverse=d.flag())


@draws("TopK")
def top_k(d):
    shape = d.shape(1)
    k = d.randint(0, shape[axis := d.axis(len(shape))])
    count = None if d.has("k") else ints(k)
    return case(d.data(shape), count, outputs=2, k=k, axis=axis, largest=d.flag())


@draws("Unique")
def unique(d):
    shape = d.shape(1, 3)
    x = (d.plain(shape, "i4") % 3).astype(d.dtype)
    return case(x, outputs=d.randint(1, 4), axis=d.maybe(d.axis(len(shape))), sorted=d.flag())


@draws("Compress")
def compress(d):
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    most = math.prod(shape) if axis is None else shape[axis]
    return case(d.data(shape), d.plain([d.choice([most, most // 2])], bool), axis=axis)


@draws("Constant")
def constant(d):
    array = d.data(d.shape(), d.choice(list(DTYPES.values())))
    forms = {"value": numpy_helper.from_array(array), "value_float": 1.5, "value_int": -3}
    forms |= {"value_floats": [0.1, 2.0], "value_ints": [2**40]}
    form = d.choice([name for name in forms if d.has(name)])
    return case(**{form: forms[form]})


@draws("ConstantOfShape")
def constant_of_shape(d):
    fill = numpy_helper.from_array(d.data([1], d.choice(list(DTYPES.values()))))
    return case(ints(*d.shape()), value=d.maybe(fill))


@draws("Range")
def range_(d):
    step = d.choice([1, 2, -1, -3] + [0.1, 0.3, -0.7] * (d.dtype.kind == "f"))
    start = d.plain(())
    end = d.choice([d.plain(()), start + step * d.randint(0, 9)])
    return case(start, np.array(end, d.dtype), np.array(step, d.dtype))


@draws("Shape")
def shape_(d):
    return case(d.data(d.shape()), start=d.maybe(d.randint(-5, 5)), end=d.maybe(d.randint(-5, 5)))


@draws("EyeLike")
def eye_like(d):
    dtype = d.maybe(code(d.choice(["f4", "i8", "f8"])))
    return case(d.data(d.shape(2, 2)), k=d.maybe(d.randint(-6, 6)), dtype=dtype)


@draws("Reshape")
def reshape(d):
    shape, allows = d.shape(), d.has("allowzero") and d.chance(0.3)
    cut = d.randint(0, len(shape))
    wanted = d.choice([[*shape[:cut], math.prod(shape[cut:])], d.sample(shape, len(shape))])
    if wanted and 0 not in shape and d.chance():
        wanted[d.randrange(len(wanted))] = -1
    if not allows:
        wanted = [0 if shape[a : a + 1] == [n] and d.chance() else n for a, n in enumerate(wanted)]
    return case(d.data(shape), ints(*wanted), allowzero=int(allows))


@draws("Flatten")
def flatten(d):
    shape = d.shape(1)
    return case(d.data(shape), axis=d.choice([None, len(shape), d.axis(len(shape))]))


@draws("Transpose")
def transpose(d):
    shape = d.shape()
    return case(d.data(shape), perm=d.maybe(d.sample(range(len(shape)), len(shape))) or None)


@draws("Squeeze Unsqueeze")
def unit_axes(d):
    shape = d.shape(1)
    axes = d.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    x = d.data(shape)
    if d.operator == "Unsqueeze":
        x = x.squeeze(tuple(axes))
    elif d.chance(0.3):
        return case(x)
    return case(x, axes=axes) if d.has("axes") else case(x, ints(*axes))


@draws("Expand")
def expand(d):
    shape = d.shape()
    return case(d.data(d.within(shape)), ints(*d.choice([shape, d.within(shape)])))


@draws("Tile")
def tile(d):
    shape = d.shape()
    return case(d.data(shape), ints(*(d.size(3) for _ in shape)))


@draws("Concat")
def concat(d):
    shape = d.shape(1)
    axis, parts = d.axis(len(shape)), []
    for _ in range(d.randint(1, 4)):
        shape[axis] = d.size()
        parts.append(d.data(shape))
    return case(*parts, axis=axis)


@draws("Split")
def split(d):
    shape, sizes = d.shape(1), [d.size() for _ in range(d.randint(1, 3))]
    axis, count = d.axis(len(shape)), len(sizes)
    if d.chance():
        shape[axis] = sum(sizes)
        given = None if d.has("split") else ints(*sizes)
        return case(d.data(shape), given, outputs=count, axis=axis, split=sizes)
    shape[axis] = sizes[0] * count + d.has("num_outputs") * d.randrange(count)
    return case(d.data(shape), outputs=count, axis=axis, num_outputs=count)


@draws("DepthToSpace SpaceToDepth")
def blocks(d):
    block, (n, c, h, w) = d.randint(1, 3), d.shape(4, 4)
    deep, wide = [n, c * block**2, h, w], [n, c, h * block, w * block]
    x = d.data(deep if d.operator == "DepthToSpace" else wide)
    return case(x, blocksize=block, mode=d.choice([None, "DCR", "CRD"]))


@draws("Slice")
def slice_(d):
    shape, dtype = d.shape(1), d.choice([np.int32, np.int64])
    axes, limits = d.axes(len(shape)), np.iinfo(dtype)
    bounds = [*range(-7, 8), limits.min, limits.max]
    starts, ends = (d.choices(bounds, k=len(axes)) for _ in range(2))
    if d.has("starts"):
        return case(d.data(shape), starts=starts, ends=ends, axes=d.maybe(axes))
    steps = d.choices([1, 1, 2, 3, -1, -2, 9], k=len(axes))
    given = [np.array(each, dtype) for each in (starts, ends, axes, steps)]
    return case(d.data(shape), *given[:2], *map(d.maybe, given[2:]))


@draws("Pad")
def pad(d):
    shape = d.shape(1)
    mode = d.choice([None, "constant", "edge", "reflect"] + ["wrap"] * (d.opset >= 19))
    axes = d.maybe(d.axes(len(shape))) if d.opset >= 18 else None
    sizes = [shape[axis] for axis in axes or range(len(shape))] * 2
    most = [3 if mode in (None, "constant") else min(n, 1) * 6 for n in sizes]
    pads = [d.randint(-(n > 2), m) for n, m in zip(sizes, most, strict=True)]
    if d.has("pads"):
        return case(d.data(shape), pads=pads, mode=mode, value=d.real())
    return case(d.data(shape), ints(*pads), d.maybe(d.data(())), axes and ints(*axes), mode=mode)


@draws("CenterCropPad")
def center_crop_pad(d):
    shape = d.shape(1)
    axes = d.maybe(d.axes(len(shape)))
    return case(d.data(shape), ints(*d.several(len(axes or shape), 1, 7)), axes=axes)


@draws("Trilu")
def trilu(d):
    return case(d.data(d.shape(2)), d.maybe(np.int64(d.randint(-6, 6))), upper=d.flag())


@draws("OneHot")
def one_hot(d):
    shape, depth = d.shape(1, 3), d.randint(1, 5)
    dtype, kind = d.choice([("i8", "i8"), ("f4", "f4"), ("i8", "f4"), ("i4", "f4")])
    places = d.indices(shape, depth + 2, dtype)
    return case(places, np.array(depth, dtype), d.data([2], kind), axis=d.axis(len(shape) + 1))


@draws("ReverseSequence")
def reverse_sequence(d):
    shape, time = d.shape(2), d.randint(0, 1)
    lengths = ints(*d.several(shape[1 - time], 0, shape[time]))
    return case(d.data(shape), lengths, time_axis=time, batch_axis=1 - time)


@draws("Gather")
def gather(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    places = d.indices(d.shape(0, 2) if shape[axis] else [0], shape[axis], d.dtype_for(1))
    return case(d.data(shape), places, axis=axis)


def _reduction(d):
    kinds = ["none", "add", "mul"] + ["max", "min"] * (d.opset >= 18)
    return d.choice(kinds) if d.has("reduction") else "none"


@draws("GatherElements Scatter ScatterElements")
def elements(d):
    shape, reduction = d.shape(1), _reduction(d)
    axis, part = d.axis(len(shape)), [d.randint(min(n, 1), n) for n in shape]
    places = d.indices(part, shape[axis], d.dtype_for(1))
    if d.operator == "GatherElements":
        return case(d.data(shape), places, axis=axis)
    if reduction == "none":  # no place may come twice
        places = d.numbers.random(part).argsort(axis).astype(places.dtype)
    return case(d.terms(shape), places, d.terms(part), axis=axis, reduction=reduction)


@draws("GatherND")
def gather_nd(d):
    shape = d.shape(1)
    batch = d.randrange(len(shape)) if d.has("batch_dims") else 0
    indexed = shape[batch : d.randint(batch + 1, len(shape))]
    outer = shape[:batch] + (d.shape(0, 2) if all(indexed) else [0])
    places = np.stack([d.indices(outer, n) for n in indexed], -1)
    return case(d.data(shape), places, batch_dims=batch)


@draws("ScatterND")
def scatter_nd(d):
    shape, reduction = d.shape(1), _reduction(d)
    depth = d.randint(1, len(shape))
    every = np.argwhere(np.ones(shape[:depth]))
    count = d.randint(0, min(len(every), 6))
    places = every[d.numbers.choice(len(every), count, replace=reduction != "none")]
    places -= d.numbers.integers(2, size=places.shape) * shape[:depth]
    return case(d.terms(shape), places, d.terms([count, *shape[depth:]]), reduction=reduction)


@draws("TensorScatter")
def tensor_scatter(d):
    shape, mode = d.shape(2), d.choice([None, "linear", "circular"])
    axis, part = d.randrange(1, len(shape)), list(shape)
    part[axis] = d.randint(0, shape[axis])
    starts = d.several(shape[0], 0, 9 if mode == "circular" else shape[axis] - part[axis])
    signed = d.signed(axis, len(shape))
    return case(d.data(shape), d.data(part), d.maybe(ints(*starts)), axis=signed, mode=mode)


@draws("MatMul MatMulInteger QLinearMatMul")
def matmul(d):
    batch, (rows, depth, columns) = d.shape(0, 2), (d.size(9) for _ in range(3))
    left = [depth] if d.chance(0.15) else [*d.within(batch), rows, depth]
    right = [depth] if d.chance(0.15) else [*d.within(batch), depth, columns]
    if d.operator == "MatMul":
        return case(d.terms(left), d.terms(right))
    each = [columns] if len(right) == 2 and d.chance() else []
    return case(*_quantised_pair(d, left, right, each))


def _scale(d, shape=(), dtype="f4"):
    return np.asarray(d.numbers.uniform(0.05, 0.5, shape), dtype)


def _quantised_pair(d, left, right, each):
    """The second operand is small, since onnxruntime's products saturate on some processors."""
    other = d.choice([d.dtype, np.dtype("i1")])
    a, a_zero, b, b_zero = d.data(left), d.plain(()), d.plain(right, other), d.plain(each, other)
    if "Integer" in d.operator:
        return a, b, d.maybe(a_zero), d.maybe(b_zero)
    return a, _scale(d), a_zero, b, _scale(d, each), b_zero, _scale(d), d.plain(())


@draws("Gemm")
def gemm(d):
    (rows, depth, columns), flips = (d.size(9) for _ in range(3)), (d.flag(), d.flag())
    a, b = d.terms([rows, depth]), d.terms([depth, columns])
    c = d.terms(d.within([rows, columns])) if d.opset < 11 or d.chance() else None
    scales = {n: d.choice([None, 0.0, 0.5, -2.0]) for n in ("alpha", "beta") if d.dtype.kind == "f"}
    a, b = (x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True))
    return case(a, b, c, transA=flips[0], transB=flips[1], **scales)


@draws("Det")
def det(d):
    return case(d.plain([*d.shape(0, 2), *[d.randint(1, 4)] * 2]))


@draws("Einsum")
def einsum(d):
    sizes, batch = {label: d.size(4) for label in "abcD"}, d.maybe(d.shape(0, 2))
    terms = ["".join(d.choices("abcD", k=d.randint(0, 3))) for _ in range(d.randint(1, 3))]
    used, dots = sorted(set("".join(terms))), "" if batch is None else "..."
    result = "->" + dots + "".join(d.sample(used, d.randint(0, len(used))))
    operands = [d.plain([*(batch or ()), *(sizes[label] for label in term)]) for term in terms]
    equation = ", ".join(dots + term for term in terms) + d.choice(["", result, result])
    return case(*operands, equation=equation or "->")


def _window(d):
    """The attributes of a window, and spatial sizes that hold it."""
    rank = d.choice([1, 1, 2, 2, 3])
    kernel = d.several(rank, 1, 10 if rank == 1 and d.chance(0.3) else 3)
    auto_pad = d.choice([None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    is_stated = auto_pad in (None, "NOTSET")
    dilations = d.maybe(d.several(rank, 1, 3)) if d.has("dilations") else None
    spans = [(k - 1) * gap + 1 for k, gap in zip(kernel, dilations or [1] * rank, strict=True)]
    pads = d.maybe([d.randrange(k) for k in kernel * 2]) if is_stated else None
    stated = {"kernel_shape": kernel, "auto_pad": auto_pad, "dilations": dilations, "pads": pads}
    stated["strides"] = d.maybe(d.several(rank, 1, 3))
    return stated, [span + d.randint(0, 4) for span in spans]


@draws("Conv ConvInteger QLinearConv")
def conv(d):
    (window, space), (groups, depth, each) = _window(d), d.several(3, 1, 3)
    x, w = [d.size(2), groups * depth, *space], [groups * each, depth, *window["kernel_shape"]]
    if d.operator == "Conv":
        given = d.terms(x), d.plain(w), d.maybe(d.terms(w[:1]))
    else:
        given = _quantised_pair(d, x, w, [])
        given += (d.maybe(d.plain(w[:1], "i4")),) * (d.operator == "QLinearConv")
    return case(*given, group=groups, **window | {"kernel_shape": d.maybe(w[2:])})


@draws("ConvTranspose")
def conv_transpose(d):
    (window, space), (groups, depth, each) = _window(d), d.several(3, 1, 3)
    x = d.terms([d.size(2), groups * depth, *space])
    w = d.plain([groups * depth, each, *window["kernel_shape"]])
    strides, gaps = (window[name] or [1] * len(space) for name in ("strides", "dilations"))
    window["output_padding"] = d.maybe([d.randrange(stride) for stride in strides])
    if d.chance(0.25):
        axes = zip(space, strides, w.shape[2:], gaps, strict=True)
        full = [(n - 1) * stride + (k - 1) * gap + 1 for n, stride, k, gap in axes]
        window["output_shape"] = [max(n - d.randint(0, 3), 1) for n in full]
    return case(x, w, d.maybe(d.plain([groups * each])), group=groups, **window)


@draws("AveragePool LpPool MaxPool")
def pool(d):
    window, space = _window(d)
    options = {name: d.flag() for name in ("ceil_mode", "count_include_pad", "storage_order")}
    outputs = d.randint(1, len(d.schema.outputs))
    x = d.terms([d.size(2), d.randint(1, 3), *space])
    return case(x, outputs=outputs, p=d.choice([None, 1, 3]), **window, **options)


@draws("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(d):
    shape = [d.size(), *d.several(d.randint(2, 4), 1, 4)]
    return case(d.terms(shape), p=d.choice([None, 1, 3]))


@draws("MaxUnpool")
def max_unpool(d):
    rank = d.randint(1, 2)
    kernel, shape = d.several(rank, 2, 3), d.several(rank + 2, 1, 3)
    whole = [*shape[:2], *(n * k for n, k in zip(shape[2:], kernel, strict=True))]
    places = d.numbers.choice(math.prod(whole), shape, replace=False)
    wider = ints(*whole[:2], *(n + 1 for n in whole[2:]))
    return case(d.data(shape), places, d.maybe(wider), kernel_shape=kernel, strides=kernel)


@draws("Col2Im")
def col2im(d):
    window, space = _window(d)
    kernel, rank = window.pop("kernel_shape"), len(space)
    strides, gaps = (np.array(window[name] or [1] * rank) for name in ("strides", "dilations"))
    padded = space + np.reshape(window["pads"] or [0] * 2 * rank, (2, rank)).sum(0)
    count = np.prod((padded - gaps * (np.array(kernel) - 1) - 1) // strides + 1)
    x = d.terms([d.size(2), d.randint(1, 2) * math.prod(kernel), count])
    return case(x, ints(*space), ints(*kernel), **window)


@draws("Resize Upsample")
def resize(d):
    shape = [d.size(2), d.randint(1, 2), *d.several(2, 1, d.choice([6, 30]))]
    usual = [0.2, 1 / 3, 0.5, 0.6, 0.7, 0.8, 1, 1.2, 1.5, 2, 3, d.uniform(0.3, 3)]
    scales = np.float32([1, 1, *d.choices(usual, k=2)])
    mode = d.choice([None, "nearest", "linear"] + ["cubic"] * (d.opset >= 11))
    x = d.terms(shape) if mode in (None, "nearest") else d.plain(shape)
    if d.opset < 11:
        return case(x, scales.clip(1) if d.operator == "Upsample" else scales, mode=mode)
    places = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    places += ["tf_crop_and_resize"] + ["tf_half_pixel_for_nn"] * (
        d.opset < 13 and mode == "nearest"
    )
    places += ["half_pixel_symmetric"] * (d.opset >= 19)
    options = {
        "mode": mode,
        "coordinate_transformation_mode": d.choice([None, *places]),
        "nearest_mode": d.choice([None, "round_prefer_ceil", "floor", "ceil"]),
        "cubic_coeff_a": d.maybe(-0.5),
        "exclude_outside": d.flag() if mode == "cubic" else None,
        "extrapolation_value": d.maybe(7.0),
        "antialias": d.flag() if mode in ("linear", "cubic") else None,
    }
    axes = d.maybe(d.choice([[2, 3], [3, 2], [-1, 2]])) if d.has("axes") else None
    chosen, nothing = axes or slice(None), np.float32([]) if d.opset < 13 else None
    corners = np.float32([[0, 0, *d.numbers.uniform(-0.2, 0.4, 2)], [1, 1, d.uniform(0.6, 1.2), 1]])
    crops = options["coordinate_transformation_mode"] == "tf_crop_and_resize"
    roi = corners[:, chosen].ravel() if crops else nothing
    if d.chance():
        return case(x, roi, scales[chosen], axes=axes, **options)
    policy = axes and d.choice([None, "not_larger", "not_smaller"])
    sizes = ints(*shape[:2], *d.several(2, 1, 12))[chosen]
    return case(x, roi, nothing, sizes, axes=axes, keep_aspect_ratio_policy=policy, **options)


@draws("AffineGrid")
def affine_grid(d):
    rank, batch = d.randint(2, 3), d.randint(1, 2)
    size = ints(batch, 1, *d.several(rank, 1, 5))
    return case(d.plain([batch, rank, rank + 1]), size, align_corners=d.flag())


def _far(d, shape):
    """Far from zero, a careless variance cancels."""
    return d.terms(shape) + d.dtype.type(d.choice([0, 0, 30]) * (d.dtype != "f2"))


@draws("BatchNormalization InstanceNormalization GroupNormalization")
def by_channel(d):
    groups, shape = d.randint(1, 3), [d.size(), 0, *d.several(d.randint(1, 2), 2, 5)]
    shape[1] = groups * d.randint(1, 3)
    vectors = [d.plain(shape[1:2]) for _ in d.schema.inputs[1:]]
    vectors[-1] = abs(vectors[-1])
    return case(_far(d, shape), *vectors, epsilon=d.real(), num_groups=groups)


@draws("LayerNormalization RMSNormalization")
def layer_normalisation(d):
    shape = [*d.shape(0, 2), d.randint(3, 9)]
    axis = d.axis(len(shape))
    scale = d.plain(d.choice([shape[axis:], d.within(shape[axis:])]))
    bias = d.maybe(d.plain(scale.shape)) if d.operator == "LayerNormalization" else None
    outputs = d.randint(1, len(d.schema.outputs))
    return case(_far(d, shape), scale, bias, outputs=outputs, axis=axis, epsilon=d.real())


@draws("MeanVarianceNormalization")
def mean_variance(d):
    axes = d.maybe(sorted(d.sample(range(4), d.randint(2, 4))))
    return case(d.terms(d.several(4, 2, 4)), axes=axes)


@draws("LRN")
def lrn(d):
    numbers = {name: d.real() for name in ("alpha", "beta", "bias")}
    return case(d.plain([d.size(), *d.several(3, 1, 5)]), size=d.choice([1, 3, 5]), **numbers)


@draws("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d):
    batch, classes, *space = d.several(d.randint(2, 4), 1, 4)
    labels = d.numbers.integers(classes, size=[batch, *space]).astype(d.dtype_for(1))
    return case(
        d.plain([batch, classes, *space]),
        labels,
        d.maybe(abs(d.plain([classes]))),
        outputs=d.randint(1, len(d.schema.outputs)),
        reduction=d.choice([None, "none", "sum"]),
        ignore_index=d.maybe(d.randint(-1, classes)),
    )


@draws("RNN GRU LSTM")
def recurrent(d):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.operator]
    direction = d.choice([None, "forward", "reverse", "bidirectional"])
    passes, (steps, batch, width, hidden) = 1 + (direction == "bidirectional"), d.several(4, 1, 4)
    rows, state = gates * hidden, [passes, batch, hidden]
    x, w, r = map(d.plain, ([steps, batch, width], [passes, rows, width], [passes, rows, hidden]))
    rest = [d.plain([passes, 2 * rows]), np.int32(d.several(batch, 0, steps)), d.plain(state)]
    rest += [d.plain(state), d.plain([passes, 3 * hidden])] * (d.operator == "LSTM")
    curves = "Relu Tanh Sigmoid Affine LeakyRelu ScaledTanh HardSigmoid Elu Softsign Softplus"
    names = d.choices([*curves.split(), "ThresholdedRelu"], k=functions * passes)
    names = d.maybe(names) if d.dtype != "f2" else None  # unbounded gates would overflow
    numbers = {
        f"activation_{n}": names and [d.uniform(0.2, 1)] * len(names) for n in ("alpha", "beta")
    }
    return case(
        x,
        w / 4,
        r / 4,
        *map(d.maybe, rest),
        outputs=d.randint(1, len(d.schema.outputs)),
        direction=direction,
        hidden_size=hidden,
        activations=names,
        clip=d.uniform(0.5, 2) if names else d.real(),
        input_forget=d.flag(),
        linear_before_reset=d.flag(),
        **numbers,
    )


@draws("QuantizeLinear DequantizeLinear")
def quantise(d):
    shape = d.shape(1)
    axis, block = d.axis(len(shape)), d.maybe(d.randint(2, 3)) if d.has("block_size") else None
    each = [shape[axis]] if d.has("axis") and d.chance() else []
    if block:
        each = list(shape)
        each[axis] = -(-shape[axis] // block)
    if d.operator == "DequantizeLinear":
        zero = None if d.dtype == "i4" else d.maybe(d.data(each))
        return case(d.data(shape), _scale(d, each), zero, axis=axis, block_size=block)
    x = d.data(shape)
    scale = d.choice([_scale(d, each), np.ones(each)]).astype(x.dtype if d.opset >= 19 else "f4")
    zero = d.maybe(d.plain(each, d.dtype_for(2)))
    return case(np.where(x == x, x, 0), scale, zero, axis=axis, block_size=block)


@draws("DynamicQuantizeLinear")
def dynamic_quantise(d):
    x = d.plain(d.shape())
    return case(d.choice([x, x, abs(x), -abs(x), 0 * x]), outputs=3)


@draws("DFT")
def dft(d):
    shape = [*d.several(d.randint(2, 3), 1, 9), d.randint(1, 2)]
    axis, inverse = d.signed(d.randrange(1, len(shape) - 1), len(shape)), d.flag()
    onesided = d.flag() if shape[-1] == 1 + bool(inverse) else None
    length, given = d.maybe(np.int64(d.randint(1, 12))), None if d.has("axis") else np.int64(axis)
    return case(d.plain(shape), length, given, axis=axis, inverse=inverse, onesided=onesided)


@draws("STFT")
def stft(d):
    size, parts = d.randint(1, 9), d.randint(1, 2)
    x, window = d.plain([d.randint(1, 2), size + d.randint(0, 9), parts]), d.maybe(d.plain([size]))
    length = np.int64(size) if window is None or d.chance() else None
    return case(
        x, np.int64(d.randint(1, 4)), window, length, onesided=d.flag() if parts == 1 else 0
    )


@draws("BlackmanWindow HammingWindow HannWindow")
def taper(d):
    size = d.dtype.type(d.randint(2, 20))
    return case(size, periodic=d.flag(), output_datatype=d.maybe(code("f8")))


@draws("MelWeightMatrix")
def mel(d):
    counts = d.randint(1, 12), d.choice([16, 64, 400]), 16000
    return case(*map(d.dtype.type, counts), *np.float32([d.uniform(0, 300), d.uniform(2000, 7900)]))


@draws("RotaryEmbedding")
def rotary(d):
    (batch, heads, steps), half = d.several(3, 1, 3), d.randint(1, 3)
    turned = d.maybe(2 * d.randint(1, half))
    shape = d.choice([[batch, heads, steps, 2 * half], [batch, steps, heads * 2 * half]])
    places = d.maybe(d.numbers.integers(7, size=[batch, steps]))
    table = [*([batch, steps] if places is None else [7]), (turned or 2 * half) // 2]
    options = {"interleaved": d.flag(), "rotary_embedding_dim": turned, "num_heads": heads}
    return case(d.plain(shape), d.plain(table), d.plain(table), places, **options)


@draws("Attention")
def attention(d):
    batch, heads, steps, known, width, past = d.several(6, 1, 3)
    asking, past = heads * d.randint(1, 2), past * d.chance()
    given = [d.plain([batch, h, n, width]) for h, n in [(asking, steps), *[(heads, known)] * 2]]
    options = {"is_causal": d.flag(), "scale": d.real(), "softcap": d.real()}
    if d.chance():
        given = [x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in given]
        options |= {"q_num_heads": asking, "kv_num_heads": heads}
    given.append(d.maybe(d.plain([steps, past + known], d.choice([bool, d.dtype]))))
    given += [d.plain([batch, heads, past, width]) for _ in range(2 * bool(past))]
    return case(*given, outputs=3 if past else 1, **options)


@draws("CausalConvWithState")
def causal_conv(d):
    batch, channels, steps, taps = d.several(4, 1, 4)
    rest = map(d.maybe, (d.plain([channels]), d.plain([batch, channels, taps - 1])))
    given = d.plain([batch, channels, steps]), d.plain([channels, 1, taps]), *rest
    return case(*given, outputs=2, activation=d.maybe("silu"))


@draws("LinearAttention")
def linear_attention(d):
    batch, heads, steps, width = d.several(4, 1, 3)
    rule, packed = (
        d.choice(["linear", "gated", "delta", "gated_delta"]),
        [batch, steps, heads * width],
    )
    return case(
        *(d.plain(packed) / 4 for _ in range(3)),
        d.maybe(d.plain([batch, heads, width, width])),
        -abs(d.plain(packed)) if "gated" in rule else None,
        d.plain([batch, steps, heads]) if "delta" in rule else None,
        outputs=2,
        update_rule=rule,
        q_num_heads=heads,
        kv_num_heads=heads,
        scale=d.real(),
    )


def _graph(text):
    return onnx.parser.parse_graph(text)


@draws("If")
def if_(d):
    x = ",".join(map(str, d.several(count := d.randint(1, 4), -9, 9)))
    start = f"() => (float[?,?] y) <float[1,{count}] x = {{{x}}}>"
    branches = [_graph(f"g {start} {{ y = {call} }}") for call in ("Neg(x)", "Transpose(x)")]
    d.shuffle(branches)
    condition = np.full(d.choice([(), (1,)]), d.chance())
    return case(condition, then_branch=branches[0], else_branch=branches[1])


@draws("Loop")
def loop(d):
    unit, width = d.choice(["", "[1]"]), d.size()
    goes_on = d.choice(["Identity(c)", "Less(f, three)"])
    body = _graph(f"""g (int64{unit} i, bool{unit} c, float[{width}] s)
        => (bool{unit} d, float[{width}] t, float[{width}] row, int64{unit} n)
        <float three = {{3}}> {{
        f = Cast<to = 1>(i)  d = {goes_on}  t = Add(s, f)  row = Neg(t)  n = Identity(i) }}""")
    shape = (1,) * bool(unit)
    count = np.full(shape, d.choice([0, 1, 2, 5, 70, -1]))
    condition = d.maybe(np.full(shape, d.chance(0.8)))
    given = d.maybe(count) if "Less" in goes_on else count
    return case(given, condition, d.plain([width], "f4"), outputs=3, body=body)


@draws("Scan")
def scan(d):
    (steps, width), axes = d.several(2, 1, 4), [d.axis(2), d.axis(2)]
    body = _graph(f"""g (float[{width}] s, float[{width}] a, float[{width}] b)
        => (float[{width}] t, float[{width}] y) {{ p = Mul(s, a)  t = Add(p, b)  y = Neg(t) }}""")
    return case(
        d.plain([width], "f4"),
        *(np.moveaxis(d.plain([steps, width], "f4"), 0, axis).copy() for axis in axes),
        outputs=2,
        body=body,
        num_scan_inputs=2,
        scan_input_axes=axes,
        scan_input_directions=d.maybe(d.several(2, 0, 1)),
        scan_output_axes=d.maybe([d.axis(2)]),
        scan_output_directions=d.maybe([d.randint(0, 1)]),
    )


@draws("""ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength SequenceMap""")
def sequence(d):
    shape = [d.randint(2, 4), *d.shape(0, 2)]
    x, place = d.data(shape), np.int64(d.axis(shape[0]))
    rest = {
        "SequenceAt": [place],
        "SequenceConstruct": [d.data(shape)],
        "SequenceErase": [d.maybe(place)],
        "SequenceInsert": [d.data(shape), d.maybe(place)],
    }
    given = [x, *rest.get(d.operator, ())] if d.schema.inputs else []
    body = _graph("g (float[] a) => (float[] b) { b = Neg(a) }")
    return case(*given, axis=d.axis(len(shape)), new_axis=d.flag(), body=body)


@draws("SplitToSequence")
def split_to_sequence(d):
    shape = d.shape(1)
    cut = d.randint(0, shape[axis := d.axis(len(shape))])
    sizes = d.choice([None, np.int64(d.randint(1, 3)), ints(cut, shape[axis] - cut)])
    return case(d.data(shape), sizes, axis=axis, keepdims=d.flag() if sizes is None else None)
