"""Write a Llama-style checkpoint, such as SmolLM2's, as an ONNX decoder, with no need for PyTorch.

The ports have optimum's names, so `df.load_decoder` and a loop around onnxruntime both take it. It
is for one sequence at a time, and gives the logits of the last position alone.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

_START = """
x0 = Gather(model_embed_tokens, ids)
rows = Unsqueeze(positions, one)
earlier = Shape<start=2, end=3>("past_key_values.0.key")
count = Shape(ids)
length = Add(earlier, count)
total = Squeeze(length, zero)
columns = Range(origin, total, stride)
seen = LessOrEqual(columns, rows)
mask = Where(seen, nothing, never)
places = Cast<to=1>(rows)
angles = Mul(places, frequencies)
cos = Cos(angles)
sin = Sin(angles)
"""
_NORM = """
{y}_square = Mul({x}, {x})
{y}_mean = ReduceMean({y}_square, last)
{y}_safe = Add({y}_mean, epsilon)
{y}_root = Sqrt({y}_safe)
{y}_unit = Div({x}, {y}_root)
{y} = Mul({y}_unit, {weight})
"""
_HEADS = """
{y}_flat = Gemm<transB=1>({x}, {weight})
{y}_cut = Reshape({y}_flat, {shape})
{y} = Transpose<perm=[1, 2, 0, 3]>({y}_cut)
"""
_ROTATE = """
{x}_low, {x}_high = Split<axis=-1, num_outputs=2>({x})
{x}_minus = Neg({x}_high)
{x}_quarter = Concat<axis=-1>({x}_minus, {x}_low)
{x}_cos = Mul({x}, cos)
{x}_sin = Mul({x}_quarter, sin)
{x}_turned = Add({x}_cos, {x}_sin)
"""
# Queries are (key heads, queries for each, positions, size), so that no key or value is repeated.
_ATTEND = """
"present.{n}.key" = Concat<axis=2>("past_key_values.{n}.key", {at}_k_turned)
"present.{n}.value" = Concat<axis=2>("past_key_values.{n}.value", {at}_v)
{at}_keys = Transpose<perm=[1, 0, 3, 2]>("present.{n}.key")
{at}_values = Transpose<perm=[1, 0, 2, 3]>("present.{n}.value")
{at}_products = MatMul({at}_q_turned, {at}_keys)
{at}_scaled = Mul({at}_products, scale)
{at}_masked = Add({at}_scaled, mask)
{at}_shares = Softmax({at}_masked)
{at}_heads = MatMul({at}_shares, {at}_values)
{at}_rows = Transpose<perm=[2, 0, 1, 3]>({at}_heads)
{at}_joined = Flatten({at}_rows)
{at}_attended = Gemm<transB=1>({at}_joined, {at}_self_attn_o_proj)
{at}_middle = Add(x{n}, {at}_attended)
"""
_FEED_FORWARD = """
{at}_gate = Gemm<transB=1>({at}_b, {at}_mlp_gate_proj)
{at}_up = Gemm<transB=1>({at}_b, {at}_mlp_up_proj)
{at}_opening = Sigmoid({at}_gate)
{at}_silu = Mul({at}_gate, {at}_opening)
{at}_gated = Mul({at}_silu, {at}_up)
{at}_down = Gemm<transB=1>({at}_gated, {at}_mlp_down_proj)
{y} = Add({at}_middle, {at}_down)
"""


def _layer(n: int) -> str:
    at = f"model_layers_{n}"
    parts = [_NORM.format(x=f"x{n}", y=f"{at}_a", weight=f"{at}_input_layernorm")]
    for kind, shape in ("q", "query_heads"), ("k", "key_heads"), ("v", "key_heads"):
        weight = f"{at}_self_attn_{kind}_proj"
        parts.append(_HEADS.format(x=f"{at}_a", y=f"{at}_{kind}", weight=weight, shape=shape))
    parts += [_ROTATE.format(x=f"{at}_q"), _ROTATE.format(x=f"{at}_k"), _ATTEND.format(at=at, n=n)]
    parts.append(
        _NORM.format(x=f"{at}_middle", y=f"{at}_b", weight=f"{at}_post_attention_layernorm")
    )
    return "".join([*parts, _FEED_FORWARD.format(at=at, y=f"x{n + 1}")])


def to_onnx(config: Mapping[str, Any], weights: Mapping[str, Any]) -> onnx.ModelProto:
    """`config` and `weights` are those of the checkpoint's config.json and model.safetensors."""
    extras = [key for key in ("rope_scaling", "attention_bias", "mlp_bias") if config.get(key)]
    if config["model_type"] != "llama" or extras:
        raise ValueError(
            f"expected a plain Llama model, got {config['model_type']} with {extras}; "
            "export it with optimum"
        )
    layers, shared = config["num_hidden_layers"], config["num_key_value_heads"]
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    whole = {"origin": 0, "stride": 1, "zero": [0], "one": [1], "last": [-1]}
    whole |= {"query_heads": [0, shared, config["num_attention_heads"] // shared, size]}
    whole |= {"key_heads": [0, 1, shared, size]}
    real = {name.removesuffix(".weight").replace(".", "_"): each for name, each in weights.items()}
    real |= {"nothing": 0, "never": -np.inf, "epsilon": config["rms_norm_eps"], "scale": size**-0.5}
    real |= {"frequencies": np.tile(frequencies, 2)}

    def caches(prefix: str, length: str) -> str:
        names = (f'"{prefix}.{n}.{kind}"' for n in range(layers) for kind in ("key", "value"))
        return ", ".join(f"float[1, {shared}, {length}, {size}] {name}" for name in names)

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        llama (int64[1, n] input_ids, int64[1, n] position_ids, {caches("past_key_values", "past")})
            => (float[1, 1, {config["vocab_size"]}] logits, {caches("present", '"past + n"')}) {{
            ids = Squeeze(input_ids, zero)
            positions = Squeeze(position_ids, zero)
            {_START}
            {"".join(map(_layer, range(layers)))}
            final = Gather(x{layers}, last)
            {_NORM.format(x="final", y="normed", weight="model_norm")}
            row = Gemm<transB=1>(normed, {"lm_head" if "lm_head" in real else "model_embed_tokens"})
            logits = Unsqueeze(row, zero)
        }}""")
    for constants, dtype in (whole, np.int64), (real, np.float32):
        for name, each in constants.items():
            tensor = onnx.numpy_helper.from_array(np.asarray(each).astype(dtype), name)
            model.graph.initializer.append(tensor)
    return model
