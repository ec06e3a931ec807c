"""Small generated models, and onnxruntime as the oracle."""

import functools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import dataflow as df

node = helper.make_node


def port(name, shape=None, dtype="float32"):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def save_model(path, nodes, inputs, outputs, weights=None, opset=18):
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def save_accumulator(path, shape=(2,), state="total", next_state="total_out"):
    """y = gain * (x + total), with the new total as a second output."""
    return save_model(
        path,
        [node("Add", ["x", state], [next_state]), node("Mul", [next_state, "gain"], ["y"])],
        [port("x", shape), port(state, shape), port("gain", ())],
        [port("y", shape), port(next_state, shape)],
    )


def session(model):
    """Of a path, or of a model's bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def windows(audio, size, hop):
    padded = np.pad(audio, (size - hop, -len(audio) % hop))
    return np.lib.stride_tricks.sliding_window_view(padded, size)[::hop].copy()


cached_session = functools.cache(session)


def silero_loop(path, audio, rate=16000):
    """One probability for each window, of shape (windows, 1, 1)."""
    state, found = np.zeros((2, 1, 128), np.float32), []
    for window in windows(audio, 576 * rate // 16000, 512 * rate // 16000):
        feeds = {"input": window[None], "state": state, "sr": np.array(rate)}
        speech, state = cached_session(path).run(None, feeds)
        found.append(speech)
    return np.stack(found)


def graph_of(model, **shapes):
    """A graph with the model's ports. An input has the shape given here, or else the file's."""
    graph = df.Graph()
    results = model(
        *(graph.input(n, shapes.get(n, t.shape), t.dtype) for n, t in model.inputs.items())
    )
    results = results if isinstance(results, tuple) else (results,)
    for name, value in zip(model.outputs, results, strict=True):
        graph.output(name, value)
    return graph


def save_text(path, text, opset=18):
    """A model in ONNX's own syntax. Its functions are in the domain `local`."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]>'
    onnx.save(onnx.parser.parse_model(header + text), path)
    return path
