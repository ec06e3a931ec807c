"""Small random decoders, shaped as optimum exports them, and onnxruntime's loop as the oracle.

They have grouped heads, rotary positions, and a causal mask that is built from shapes and from
`attention_mask`. With `crossed`, each layer also attends to an encoder's output.
"""

import functools
import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.onnx.models import port, session

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD, LAYERS = 61, 32, 4, 2, 8, 2
ENCODED = (1, 5, WIDTH)
_NAMES = itertools.count()


class _Nodes:
    """`nodes.Add(a, b)` adds a node. Operands that are not names become constants."""

    def __init__(self):
        self.made = []

    def __getattr__(self, operator):
        def add(*operands, output=None, **attributes):
            inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
            output = output or f"{operator}_{next(_NAMES)}"
            self.made.append(helper.make_node(operator, inputs, [output], **attributes))
            return output

        return add

    def constant(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        return self.Constant(value=numpy_helper.from_array(array))

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def shape(self, *sizes):
        parts = (self.Unsqueeze(n, [0]) if isinstance(n, str) else [n] for n in sizes)
        return self.Concat(*parts, axis=0)


def random_weights(seed=0):
    random, shapes = np.random.default_rng(seed), {}
    for n in range(LAYERS):
        shapes |= {f"{n}.{name}": (WIDTH, WIDTH) for name in ("q", "o", "cross_q", "cross_o")}
        shapes |= {f"{n}.{x}": (WIDTH, KV_HEADS * HEAD) for x in ("k", "v", "cross_k", "cross_v")}
        shapes |= {f"{n}.gate": (WIDTH, 48), f"{n}.up": (WIDTH, 48), f"{n}.down": (48, WIDTH)}
    shapes |= {"embedding": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY)}
    return {
        name: (random.standard_normal(shape) * 1.5 / shape[0] ** 0.5).astype(np.float32)
        for name, shape in shapes.items()
    }


def _caches(prefix, crossed, kinds=("decoder", "encoder")):
    middles = [f"{kind}." for kind in kinds] if crossed else [""]
    return [
        f"{prefix}.{n}.{m}{x}" for n in range(LAYERS) for m in middles for x in ("key", "value")
    ]


def _layers(cached, crossed, causal=True):
    """The nodes, and what each output is among them."""
    g, results = _Nodes(), {}
    batch, length = g.size("input_ids", 0), g.size("input_ids", 1)
    own = "decoder." if crossed else ""
    past = g.size(f"past_key_values.0.{own}key", 2) if cached else g.constant(0)
    total = g.Add(past, length)
    is_ahead = g.Greater(g.Range(0, total, 1), g.Reshape(g.Range(past, total, 1), [-1, 1]))
    is_padding = g.Equal(g.Unsqueeze("attention_mask", [1, 2]), 0)
    hidden = g.Or(g.Expand(is_ahead, g.shape(batch, 1, length, total)), is_padding)
    mask = g.Where(hidden if causal else is_padding, np.finfo(np.float32).min, 0.0)
    turns = g.Cast(g.Unsqueeze("position_ids", [1, 3]), to=TensorProto.FLOAT)
    angles = g.Mul(turns, np.tile(100.0 ** -np.linspace(0, 1, HEAD // 2), 2))
    cos, sin = g.Cos(angles), g.Sin(angles)

    def normalised(x):
        return g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 1e-5)))

    def heads(x, weight, count):
        split = g.Reshape(g.MatMul(x, weight), g.shape(g.size(x, 0), g.size(x, 1), count, HEAD))
        return g.Transpose(split, perm=[0, 2, 1, 3])

    def rotated(x):
        low, high = (g.Slice(x, [n], [n + HEAD // 2], [-1]) for n in (0, HEAD // 2))
        return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=-1), sin))

    def repeated(x):
        rows = g.size(x, 2)
        wide = g.Expand(g.Unsqueeze(x, [2]), g.shape(batch, KV_HEADS, 2, rows, HEAD))
        return g.Reshape(wide, g.shape(batch, HEADS, rows, HEAD))

    def attended(query, key, value, mask, weight):
        scores = g.Mul(g.MatMul(query, g.Transpose(repeated(key), perm=[0, 1, 3, 2])), HEAD**-0.5)
        mixed = g.MatMul(g.Softmax(g.Add(scores, mask), axis=-1), repeated(value))
        rows = g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), g.shape(batch, length, WIDTH))
        return g.MatMul(rows, weight)

    x = g.Gather("embedding", "input_ids")
    for n in range(LAYERS):
        y = normalised(x)
        new = {"key": rotated(heads(y, f"{n}.k", KV_HEADS)), "value": heads(y, f"{n}.v", KV_HEADS)}
        for kind, rows in new.items():
            name = f"{n}.{own}{kind}"
            new[kind] = g.Concat(f"past_key_values.{name}", rows, axis=-2) if cached else rows
            results[f"present.{name}"] = new[kind]
        x = g.Add(x, attended(rotated(heads(y, f"{n}.q", HEADS)), *new.values(), mask, f"{n}.o"))
        if crossed:
            for kind in new:
                name = f"{n}.encoder.{kind}"
                if cached:
                    new[kind] = f"past_key_values.{name}"
                    results[f"present.{name}"] = g.constant(np.zeros((0, KV_HEADS, 1, HEAD)))
                else:
                    made = heads("encoder_hidden_states", f"{n}.cross_{kind[0]}", KV_HEADS)
                    new[kind] = results[f"present.{name}"] = made
            query = heads(normalised(x), f"{n}.cross_q", HEADS)
            x = g.Add(x, attended(query, *new.values(), 0.0, f"{n}.cross_o"))
        y = normalised(x)
        gate = g.MatMul(y, f"{n}.gate")
        inner = g.Mul(g.Mul(gate, g.Sigmoid(gate)), g.MatMul(y, f"{n}.up"))
        x = g.Add(x, g.MatMul(inner, f"{n}.down"))
    return g, results | {"logits": g.MatMul(normalised(x), "head")}


def decoder(form="cached", crossed=False, weights=None):
    """A `ModelProto`. The form is "cached", "plain" (which takes no cache) or "merged".

    As in older exports, the cached form of a pair or of a merged file has no causal mask.
    """
    is_second = form == "merged" or (crossed and form == "cached")
    inputs = [
        port("input_ids", ["batch_size", "sequence_length"], "int64"),
        port("attention_mask", ["batch_size", "past_sequence_length + sequence_length"], "int64"),
        port("position_ids", ["batch_size", "sequence_length"], "int64"),
    ]
    if crossed and form != "cached":
        inputs.append(port("encoder_hidden_states", ["batch_size", "encoder_length", WIDTH]))

    def cache(name, length):
        length = "encoder_length_out" if "encoder" in name else length
        return port(name, ["batch_size", KV_HEADS, length, HEAD])

    if form != "plain":
        inputs += [cache(x, "past_sequence_length") for x in _caches("past_key_values", crossed)]
    kinds = ("decoder",) if form == "cached" else ("decoder", "encoder")
    grown = f"past_sequence_length + {1 if is_second else 'sequence_length'}"
    outputs = [port("logits", ["batch_size", "sequence_length", VOCABULARY])]
    outputs += [cache(name, grown) for name in _caches("present", crossed, kinds)]
    names = [each.name for each in outputs]
    if form == "merged":
        inputs.append(port("use_cache_branch", [1], "bool"))
        branches = {}
        for title, cached in ("then_branch", True), ("else_branch", False):
            g, results = _layers(cached, crossed, causal=not cached)
            ends = [port(g.Identity(results[name])) for name in names]
            branches[title] = helper.make_graph(g.made, title, [], ends)
        nodes = [helper.make_node("If", ["use_cache_branch"], names, **branches)]
    else:
        g, results = _layers(form == "cached", crossed, causal=not is_second)
        for name in names:
            g.Identity(results[name], output=name)
        nodes = g.made
    tensors = [numpy_helper.from_array(a, n) for n, a in (weights or random_weights()).items()]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@functools.cache
def _whole(crossed):
    return session(decoder("plain", crossed).SerializeToString())


def logits_after(ids, encoded=None):
    """By onnxruntime, from all the ids at once and with no cache."""
    row = np.array([ids], np.int64)
    feeds = {"input_ids": row, "attention_mask": row * 0 + 1}
    feeds["position_ids"] = np.arange(len(ids))[None]
    feeds |= {} if encoded is None else {"encoder_hidden_states": encoded}
    return _whole(encoded is not None).run(["logits"], feeds)[0][0, -1]


def greedy(prompt, count, stop=(), encoded=None):
    ids = []
    while len(ids) < count and not (ids and ids[-1] in stop):
        ids.append(int(logits_after([*prompt, *ids], encoded).argmax()))
    return ids


def prompt_of(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, VOCABULARY, length).tolist()
