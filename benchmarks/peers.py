"""onnxruntime and tract at their best settings, each as a function from a token to an output."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime
import tract

from benchmarks.models import Model
from dataflow.graph.types import Array

Step: TypeAlias = Callable[[Array], Array]
"""One stream's next step. It keeps that stream's state."""
Peer: TypeAlias = Callable[[Model], Step]


@functools.cache
def session(path: Path, *, exact: bool = False, threads: int = 1) -> Any:
    """With `exact` its int8 products do not saturate on AVX2, and are slower."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    # Or one model's pool would go on spinning, on a core that the next model needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def first_feeds(model: Model) -> dict[str, Array]:
    """Every input, in the model's order, at the start of a stream. Open sizes follow the batch."""
    feeds = {}
    for port in session(model.path).get_inputs():
        sizes = [size if isinstance(size, int) else model.shape[0] for size in port.shape]
        feeds[port.name] = np.zeros(model.shape if port.name == model.input else sizes, np.float32)
    return feeds | {name: np.array(value) for name, value in model.constants.items()}


def plain(model: Model) -> Step:
    run, feeds = session(model.path).run, first_feeds(model)
    wanted, states = [model.output, *model.state], list(model.state.values())

    def step(token: Array) -> Any:
        feeds[model.input] = token
        result, *following = run(wanted, feeds)
        feeds.update(zip(states, following, strict=True))
        return result

    return step


def bound(model: Model) -> Step:
    """With I/O binding: two sets of fixed arrays take turns, so no state is copied."""
    peer, sets = session(model.path), [first_feeds(model), first_feeds(model)]
    staged = sets[1][model.input] = sets[0][model.input]
    (result,) = peer.run([model.output], sets[0])
    bindings = []
    for now, following in sets, sets[::-1]:
        binding = peer.io_binding()
        outputs = {model.output: result, **{out: following[to] for out, to in model.state.items()}}
        for bind, arrays in (binding.bind_input, now), (binding.bind_output, outputs):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        bindings.append((binding, now))  # a binding does not keep its arrays alive
    turns, run = itertools.cycle(bindings), peer.run_with_iobinding

    def step(token: Array) -> Any:
        staged[...] = token
        run(next(turns)[0])
        return result.copy()

    return step


ONNXRUNTIME: dict[str, Peer] = {"onnxruntime": plain, "onnxruntime, bound": bound}


@functools.cache
def _runnable(model: Model) -> tuple[Any, list[str]] | None:
    feeds = first_feeds(model)
    try:
        loaded = tract.onnx().load(str(model.path))
        names = [loaded.input_name(number) for number in range(loaded.input_count())]
        for number, name in enumerate(names):
            kind = f"{feeds[name].dtype.kind}{8 * feeds[name].itemsize}"
            loaded.set_input_fact(number, ",".join([*map(str, feeds[name].shape), kind]))
        for number in range(loaded.output_count()):
            loaded.set_output_fact(number, None)
        runnable = loaded.into_model().into_runnable()
        runnable.run([feeds[name] for name in names])
    except tract.TractError:
        return None
    return runnable, names


def _with_tract(model: Model, *, one_state: bool = False) -> Step:
    """States stay tract's own tensors. `one_state` keeps an execution state between steps."""
    runnable, inputs = _runnable(model) or (None, [])
    assert runnable is not None
    outputs = [port.name for port in session(model.path).get_outputs()]
    feeds, run = first_feeds(model), (runnable.spawn_state() if one_state else runnable).run
    tensors = [tract.Tensor.from_numpy(feeds[name]) for name in inputs]
    links = [(outputs.index(out), inputs.index(to)) for out, to in model.state.items()]
    entering, leaving = inputs.index(model.input), outputs.index(model.output)

    def step(token: Array) -> Any:
        tensors[entering] = token
        results = run(tensors)
        for out, to in links:
            tensors[to] = results[out]
        return results[leaving].to_numpy()

    return step


def all_for(model: Model) -> dict[str, Peer]:
    """The peers that can run a model."""
    if _runnable(model) is None:
        return ONNXRUNTIME
    # One execution state is quicker, but it also keeps the hidden values of some recurrent layers.
    quicker, tokens = functools.partial(_with_tract, one_state=True), model.tokens(20)
    found, right = (list(map(peer(model), tokens)) for peer in (quicker, _with_tract))
    return ONNXRUNTIME | {"tract": quicker if np.array_equal(found, right) else _with_tract}
