"""`load_onnx`: a model file as a meta-operator."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from dataflow.errors import GraphError, choices
from dataflow.graph.names import user_line
from dataflow.graph.types import Array, TokenType
from dataflow.lazy import LazyModule
from dataflow.onnx.content import read_content
from dataflow.onnx.instantiate import add_step
from dataflow.onnx.ports import PortBindings, wire
from dataflow.onnx.state_detection import likely_state
from dataflow.onnx.translation_cache import ModelSource, open_source

if TYPE_CHECKING:
    import onnx

    from dataflow.onnx import storing
    from dataflow.onnx import weights as stored
else:
    storing = LazyModule("dataflow.onnx.storing")
    stored = LazyModule("dataflow.onnx.weights")

_IN_MEMORY = "model"
"""What messages and node paths call a model that has no file."""


def load_onnx(
    path: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    state: Mapping[str, str] | Literal["auto"] | None = None,
    initial_state: Mapping[str, Any] | None = None,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Iterable[int | None]] | None = None,
    trainable: Iterable[str] | str | None = None,
    weights: Literal["int8", "float16"] | None = None,
) -> OnnxOperator:
    """Read an ONNX model as a meta-operator with the model's ports, less those bound here.

    `path` may also be the bytes of a file, or an `onnx.ModelProto`.
    `state` maps an output to the input that takes it on the next step; `"auto"` finds the pairs.
    A model that `export_onnx` wrote needs neither.
    A state starts as zeros, or as `initial_state` gives it by the input's name.
    `constants` fixes inputs to numbers or arrays. `shapes` settles dimensions that the file leaves
    open; a state needs it unless the call's inputs settle the size, or it grows from empty.
    `trainable` has shell patterns for weights, which become parameters of the caller's graph.
    `weights` narrows the weights of products and look-ups. The arithmetic stays in float32.
    """
    by_port = {"constants": constants, "shapes": shapes, "initial_state": initial_state}
    is_auto = isinstance(state, str) and state == "auto"
    for keyword, given in {"state": None if is_auto else state, **by_port}.items():
        if not isinstance(given, Mapping | None):
            forms = "a dict by port name" + (' or "auto"' if keyword == "state" else "")
            raise GraphError(f"load_onnx ({user_line()}): {keyword}= takes {forms}, got {given!r}")
    source = open_model(path, weights)
    with _naming(source.path):
        wiring = wire(source.interface, state, **{k: v or {} for k, v in by_port.items()})
        chosen = {} if trainable is None else stored.matching(source.model(), trainable)
    return OnnxOperator(source, wiring, chosen)


class OnnxOperator:
    """A loaded model. Each call translates it for the types given, with a state of its own."""

    def __init__(
        self, source: ModelSource, wiring: PortBindings, trainable: Mapping[str, Array]
    ) -> None:
        self._source, self._wiring, self._trainable = source, wiring, trainable

    @property
    def inputs(self) -> Mapping[str, TokenType]:
        """The ports that a call must give, in order, as the file declares them."""
        return dict(self._wiring.inputs)

    @property
    def outputs(self) -> Mapping[str, TokenType]:
        """The ports that a call returns, in order, as the file declares them."""
        return dict(self._wiring.outputs)

    @property
    def dimensions(self) -> Mapping[str, Mapping[int, str]]:
        """The file's names for the open dimensions of each of `inputs`, by axis."""
        return {name: dict(self._wiring.ports[name].symbols) for name in self._wiring.inputs}

    @property
    def state(self) -> Mapping[str, str]:
        """The outputs that feed inputs on the next step."""
        return dict(self._wiring.state)

    @property
    def files(self) -> tuple[Path, ...]:
        """The model's file, and those of its external data. A model in memory has none."""
        return self._source.files

    @property
    def weights(self) -> Mapping[str, Array]:
        """Copies of the file's weights of floats, by the names that `trainable=` matches."""
        found = stored.find_weights(self._source.model())
        return {name: each.array.copy() for name, each in found.items()}

    def save(self, path: str | os.PathLike[str], weights: Mapping[str, Any]) -> None:
        """Write the model as it was read, but for these weights, as one ONNX file."""
        stored.save_weights(self._source.model(), path, weights)

    def __call__(self, /, *operands: Any, name: str | None = None, **by_port: Any) -> Any:
        """Add the model's nodes. It returns one value, or a tuple in port order."""
        with _naming(self._source.path):
            given = _bind(self._wiring, operands, by_port)
            results = add_step(self._source, self._wiring, given, self._trainable, name)
        return results[0] if len(results) == 1 else results

    def __repr__(self) -> str:
        return f"<ONNX model {self._source.path!r}: {list(self.inputs)} -> {list(self.outputs)}>"


def open_model(model: Any, weights: str | None = None, caller: str = "load_onnx") -> ModelSource:
    if not (weights is None or (isinstance(weights, str) and weights in ("int8", "float16"))):
        raise GraphError(
            f'{caller} ({user_line()}): weights= takes "int8" or "float16", got {weights!r:.60}; '
            "leave it out to keep the file's own"
        )
    is_proto = getattr(getattr(model, "DESCRIPTOR", None), "full_name", "") == "onnx.ModelProto"
    if not (is_proto or isinstance(model, str | os.PathLike | bytes | bytearray | memoryview)):
        raise GraphError(
            f"{caller} ({user_line()}): expected a path, bytes or an onnx.ModelProto, "
            f"got {type(model).__name__}; for an open file, give file.read()"
        )
    is_path = isinstance(model, str | os.PathLike)
    name = os.fsdecode(model) if is_path else _IN_MEMORY
    with _naming(name):
        source = Path(name) if is_path else storing.serialised(model) if is_proto else bytes(model)
        content = read_content(source, name)
    return open_source(content, weights)


@contextlib.contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except GraphError as error:
        raise GraphError(f"model {model!r}: {error}") from error.__cause__


def _bind(
    wiring: PortBindings, operands: Sequence[Any], by_port: Mapping[str, Any]
) -> dict[str, Any]:
    if len(operands) > len(wiring.inputs):
        raise GraphError(
            f"its inputs are {list(wiring.inputs)}, but it got {len(operands)} ({user_line()}); "
            "leave out those bound by state= and constants="
        )
    given = dict(zip(wiring.inputs, operands, strict=False))
    for port, operand in by_port.items():
        if port in given or (port in wiring.ports and port not in wiring.inputs):
            raise GraphError(f"input {port!r} is bound twice ({user_line()}); give it one source")
        if port not in wiring.inputs:
            raise GraphError(
                f"it has no input {port!r} ({user_line()}); {choices(port, wiring.inputs)}"
            )
        given[port] = operand
    if missing := {port: type_ for port, type_ in wiring.inputs.items() if port not in given}:
        listed = ", ".join(f"{port!r} ({type_})" for port, type_ in missing.items())
        likely = likely_state(wiring.outputs, missing)
        guess = f"state={ {**wiring.state, **likely} }" if likely else "state={output: input}"
        raise GraphError(
            f"nothing feeds {listed} ({user_line()}); pass a value for each, or bind it in "
            f"load_onnx, with {guess} or constants={{input: value}}"
        )
    return given
