"""The voice agent on small random models, with the real Silero, tokenisers and phonemiser."""

import json

import numpy as np
from onnx import TensorProto, helper
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP
from tokenizers import Tokenizer

import dataflow as df
from dataflow import flow, ops
from examples import llama_onnx, voice_agent
from tests.generation import decoders
from tests.onnx.models import node, port

SPECIAL = ["<unknown>", "<|im_start|>", "<|im_end|>"]
WORDS = [
    *("system", "user", "assistant", ".", "!", "?", "3", "14", "Mrs", "(coughs)"),
    *(start + end for start in "bdfhlmnpstvw" for end in ("at", "in", "op", "ug")),
]
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(SPECIAL + WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-5,
}
VOICE_CONFIG = {
    "audio": {"sample_rate": 22_050},
    "espeak": {"voice": "en"},
    "inference": {"noise_scale": 0.4, "length_scale": 1, "noise_w": 0.3},
    "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
}
SAMPLES_PER_PHONEME = 8


def tokenizer():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {word: n for n, word in enumerate(SPECIAL + WORDS)}
    described = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": text, "special": True, **flags} for n, text in enumerate(SPECIAL)
        ],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": SPECIAL[0]},
    }
    return Tokenizer.from_str(json.dumps(described)).compile()


def llama_weights():
    """It never stops of its own accord, and often ends a sentence."""
    random, width, vocabulary = np.random.default_rng(0), 16, CONFIG["vocab_size"]
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width)}
    shapes["model.norm"] = (width,)
    for n in range(CONFIG["num_hidden_layers"]):
        layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        layer |= {f"self_attn.{x}_proj": (width if x in "qo" else 8, width) for x in "qkvo"}
        layer |= {"mlp.gate_proj": (24, width), "mlp.up_proj": (24, width)}
        layer |= {"mlp.down_proj": (width, 24)}
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    weights = {f"{name}.weight": random.normal(0, 0.5, shape) for name, shape in shapes.items()}
    weights["lm_head.weight"][: len(SPECIAL)] = 0
    weights["lm_head.weight"][len(SPECIAL) + 3 :][:3] *= 2
    return weights


def transcriber(samples):
    """An encoder and a decoder, which hear four words in anything."""
    count = np.prod(decoders.ENCODED)
    tail = ops.concatenate([samples, np.zeros(4000 + count, np.float32)])[4000 : 4000 + count]
    heard = ops.tanh(20 * tail.reshape(decoders.ENCODED))
    decoder = df.load_decoder(decoders.decoder("merged", crossed=True))
    return flow.generate(decoder, [1], max_tokens=4, encoder_hidden_states=heard, name="whisper")


def voice():
    """It has Piper's ports, and gives each phoneme's id in hundredths, with some noise."""
    nodes = [
        node("Constant", [], ["zero"], value_ints=[0]),
        node("Constant", [], ["one"], value_ints=[1]),
        node("Constant", [], ["levels"], value_floats=[0.01] * SAMPLES_PER_PHONEME),
        node("Constant", [], ["shape"], value_ints=[1, 1, 1, -1]),
        node("Slice", ["input", "zero", "input_lengths", "one"], ["ids"]),
        node("Cast", ["ids"], ["row"], to=TensorProto.FLOAT),
        node("Transpose", ["row"], ["column"]),
        node("RandomUniformLike", ["column"], ["noise"]),
        node("Gather", ["scales", "zero"], ["scale"]),
        node("Mul", ["noise", "scale"], ["scaled"]),
        node("Add", ["column", "scaled"], ["noisy"]),
        node("Mul", ["noisy", "levels"], ["samples"]),
        node("Reshape", ["samples", "shape"], ["output"]),
    ]
    inputs = [port("input", [1, "n"], "int64"), port("input_lengths", [1], "int64")]
    graph = helper.make_graph(nodes, "voice", [*inputs, port("scales", [3])], [port("output")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def program(weights=None, context=voice_agent.CONTEXT):
    """Its channels are short, so a reply that is not read stays unfinished."""
    models = voice_agent.Models(
        transcriber,
        tokenizer(),
        df.load_decoder(llama_onnx.to_onnx(CONFIG, weights or llama_weights()), context=context),
        tokenizer(),
        df.load_onnx(voice()),
        VOICE_CONFIG,
    )
    return df.compile(voice_agent.build_graph(models, context), capacity=2)
