"""The calls for which onnxruntime is no oracle. docs/onnx.md says what we give for each."""

import numpy as np

_ORDERING = """ArgMax ArgMin GlobalMaxPool Hardmax LogSoftmax MaxPool ReduceLogSumExp ReduceMax
    ReduceMin TopK"""


def departure(draw, call):
    """Why onnxruntime's result for the call need not be ours, or None."""
    operator, stated, given = draw.operator, call.attributes, call.inputs
    x = np.asarray(given[0]) if given and given[0] is not None else np.zeros(())
    if operator in _ORDERING.split() and np.isnan(x).any():
        return "whether it keeps a NaN depends on the NaN's place"
    if operator.endswith("Pool") and stated.get("auto_pad", "").startswith("SAME"):
        steps = zip(stated.get("strides", ()), stated["kernel_shape"], strict=False)
        if max(stated.get("dilations", [1])) > 1 or any(step > taps for step, taps in steps):
            return "its automatic padding ignores dilations, and may be negative"
    match operator:
        case "AffineGrid" if x.dtype == "f2" and 1 in given[1]:
            return "it falls back on the function body, which fails on a size of 1"
        case "Attention" if stated.get("is_causal") and x.shape[-2] == 1 < given[1].shape[-2]:
            return "it does not mask a single query"
        case "Col2Im" if len(given[1]) != 2 and x.shape[1] > given[2].prod():
            return "it mixes up the channels of an image that has not two axes"
        case "DFT" if stated.get("inverse") and stated.get("onesided") and given[1] is not None:
            bins = x.shape[stated["axis"] if draw.has("axis") else given[2]]
            return "it reads more bins than the length has" if bins > given[1] // 2 + 1 else None
        case "LayerNormalization" if call.outputs > 1 and np.isinf(x).any():
            return "its running mean of an infinity is NaN"
        case "QuantizeLinear" if x.dtype == "f2" and (abs(x) > 50).any():
            return "it divides in float32, where ONNX says in the scale's dtype"
        case "Shrink" if x.dtype.kind in "iu" and (abs(x.astype(float)) > 2**24).any():
            return "it rounds integers to float32"
        case "MatMulInteger" | "QLinearMatMul" if x.shape[-1] == 0:
            return "it leaves a sum of no terms unwritten"
        case "NonZero" if x.ndim == 0:
            return "it gives a scalar one row, where ONNX says none"
        case "ReduceLogSumExp" if x.dtype.kind != "f":
            return "it rounds each exponential to an integer"
        case "Resize" if "keep_aspect_ratio_policy" in stated and min(stated["axes"]) < 0:
            return "it leaves a negative axis out of the aspect ratio"
        case "Resize" if stated.get("antialias") and x.dtype == "i1":
            return "it clips int8 as if it had no sign"
        case "Resize" if "crop" in stated.get("coordinate_transformation_mode", ""):
            before = np.array(x.shape)[stated.get("axes", slice(None))]
            scales = given[2] if given[2:] and np.size(given[2]) > 1 else given[3] / before.clip(1)
            if 1 in scales[-2:] or {"keep_aspect_ratio_policy", "antialias"} & set(stated):
                return "it does not crop an axis that keeps its size"
    return None
