"""One model as KServe sees it: its metadata, a checked request, and the reply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from dataflow.graph.tokens import conform
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType
from dataflow.program import plan_of
from dataflow.server import tensors
from dataflow.server.json_encoding import to_json
from dataflow.server.output_rates import paced_outputs
from dataflow.server.refusal import (
    LONGEST_NAME,
    Refusal,
    check_fields,
    expect,
    known,
    optional,
    parse_object,
    seed_in,
    shown,
    whole,
)
from dataflow.server.sample_rates import input_rates, output_timings
from dataflow.server.settings import Limits, Model

VERSION = "1"
_UNSUPPORTED = ("classification", "shared_memory_region")
_REQUEST_FIELDS = ("id", "model_name", "model_version", "parameters", "inputs", "outputs")
_TENSOR_FIELDS = ("name", "shape", "datatype", "parameters", "data")
_HINTS = ("priority", "timeout", "content_type")
"""Clients of Triton and MLServer may send these. None of them changes a result."""
_REQUEST_OPTIONS = (
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "binary_data_output",
    "seed",
    *_HINTS,
)
_TENSOR_OPTIONS = ("binary_data", "binary_data_size", *_HINTS)


@attrs.frozen
class Inference:
    """A request that has passed every check that needs no stream."""

    id: str | None
    sequence: int | str | None
    starts: bool
    ends: bool
    feeds: dict[str, Any]
    parameters: dict[str, Any]
    outputs: dict[str, bool]
    """Those that are wanted, and whether as binary."""
    names_outputs: bool = False
    """The client chose them, so each is in the reply even if it has no token."""
    seed: int | None = None

    @property
    def opens(self) -> bool:
        """Whether its stream begins with it. A request with no sequence is a whole stream."""
        return self.starts or self.sequence is None

    @property
    def closes(self) -> bool:
        return self.ends or self.sequence is None


class ModelSignature:
    def __init__(self, name: str, model: Model) -> None:
        program = model.program
        self.name, self._constants = name, model.constants
        self._inputs, self._outputs = program.inputs, program.outputs
        self._parameters = program.parameters
        self._tensor_names = [*self._inputs, *self._parameters, *self._constants]
        self._paced = paced_outputs(plan_of(program).graph)
        self._rates = input_rates(model)
        self._timings = output_timings(model, self._rates)
        self._needed = frozenset[str]().union(*self._paced.values())
        self._sources = [spec.name for spec in plan_of(program).wiring.actors if spec.is_source]

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "dataflow",
            "inputs": [
                _describe(name, type_, self._rates.get(name))
                for name, type_ in self._inputs.items()
            ],
            "outputs": [
                _describe(name, type_, self._timings[name].rate, stacked=name not in self._paced)
                for name, type_ in self._outputs.items()
            ],
        }

    def config(self, limits: Limits) -> dict[str, Any]:
        """The fields of Triton's model configuration that its clients read."""
        metadata = self.metadata()
        idle = round(limits.idle_seconds * 1e6)
        return {
            "name": self.name,
            "platform": "dataflow",
            "backend": "dataflow",
            "max_batch_size": 0,
            "input": [_configured(each) for each in metadata["inputs"]],
            "output": [_configured(each) for each in metadata["outputs"]],
            "sequence_batching": {"max_sequence_idle_microseconds": idle},
            "model_transaction_policy": {"decoupled": False},
        }

    def read(self, body: bytes, json_length: int | None) -> Inference:
        if self._sources:
            raise Refusal(
                400,
                f"model {self.name!r} has the source node {self._sources[0]!r}, whose output no "
                "request bounds; use the WebSocket protocol",
            )
        if json_length == 0:
            return self._read_raw(body)
        split = len(body) if json_length is None else json_length
        if split > len(body):
            raise Refusal(
                400,
                f"Inference-Header-Content-Length is {split}, but the body has {len(body)} bytes",
            )
        request = parse_object(body[:split], "the request")
        check_fields(request, _REQUEST_FIELDS, "request field")
        options = optional(request, "parameters", dict) or {}
        check_fields(options, [*self._parameters, *_REQUEST_OPTIONS], "parameter")
        sequence, starts, ends = _sequence(options)
        given = self._tensors(expect(request.get("inputs"), list, "'inputs'"), body, split)
        feeds = {n: _token(n, self._inputs[n], t) for n, t in given.items() if n in self._inputs}
        self._check_complete(feeds, is_whole=sequence is None, is_edge=starts or ends)
        parameters = {name: value for name, value in options.items() if name in self._parameters}
        for name, tensor in given.items():
            if name in self._constants:
                _check_constant(name, self._constants[name], tensor)
            elif name in parameters:
                raise Refusal(400, f"parameter {name!r} is given twice, once as an input")
            elif name not in feeds:
                parameters[name] = _token(name, self._parameters[name], tensor)
        outputs = self._wanted(request, bool(optional(options, "binary_data_output", bool)))
        identifier, is_named = optional(request, "id", str), bool(request.get("outputs"))
        seed = None if "seed" in self._parameters else seed_in(options)
        return Inference(
            identifier, sequence, starts, ends, feeds, parameters, outputs, is_named, seed
        )

    def reply(self, request: Inference, made: Mapping[str, list[Any]]) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if binary data follows that."""
        written = [
            tensors.write_tensor(
                name,
                self._outputs[name],
                made[name],
                stacked=name not in self._paced or len(made[name]) != 1,
                binary=binary,
            )
            for name, binary in request.outputs.items()
            if made[name] or request.names_outputs or name not in self._paced
        ]
        fields: dict[str, Any] = {"model_name": self.name, "model_version": VERSION}
        if request.id is not None:
            fields["id"] = request.id
        head = to_json(fields | {"outputs": [output.fields for output in written]}).encode()
        if not any(request.outputs.values()):
            return head, None
        return b"".join([head, *(output.data for output in written)]), len(head)

    def _read_raw(self, body: bytes) -> Inference:
        """Triton's raw binary request: the body is the one input, and every output is binary."""
        if len(self._inputs) != 1:
            raise Refusal(
                400,
                f"a raw request feeds one input, but model {self.name!r} has {list(self._inputs)}; "
                "put JSON before them, with its length in Inference-Header-Content-Length",
            )
        ((name, port),) = self._inputs.items()
        feeds = {name: _token(name, port, tensors.read_raw(f"input {name!r}", port, body))}
        return Inference(None, None, False, False, feeds, {}, dict.fromkeys(self._outputs, True))

    def _tensors(self, listed: list[Any], body: bytes, start: int) -> dict[str, Array | bytes]:
        found: dict[str, Array | bytes] = {}
        rest = memoryview(body)[start:]
        for tensor in listed:
            name = known(expect(tensor, dict, "an input").get("name"), self._tensor_names, "input")
            where, data = f"input {name!r}", None
            if name in found:
                raise Refusal(400, f"{where} is given twice")
            size = optional(_options(where, tensor), "binary_data_size", int)
            if size is not None and not 0 <= size <= len(rest):
                raise Refusal(
                    400,
                    f"{where}: 'binary_data_size' is {size}, but the body has {len(rest)} bytes "
                    "left after the JSON that Inference-Header-Content-Length measures",
                )
            if size is not None:
                data, rest = rest[:size], rest[size:]
            found[name] = tensors.read_tensor(where, tensor, data)
        if len(rest):
            raise Refusal(400, f"the body has {len(rest)} bytes that no 'binary_data_size' covers")
        return found

    def _check_complete(self, feeds: Mapping[str, Any], *, is_whole: bool, is_edge: bool) -> None:
        """A sequence may open or close with no input at all."""
        if is_whole or feeds or not is_edge:
            needed = self._inputs if is_whole or not feeds else self._needed
            if missing := [name for name in self._inputs if name in needed and name not in feeds]:
                raise Refusal(400, f"the request lacks the input {missing[0]!r}")

    def _wanted(self, request: dict[str, Any], binary: bool) -> dict[str, bool]:
        wanted = {}
        for output in optional(request, "outputs", list) or ():
            name = known(expect(output, dict, "an output").get("name"), self._outputs, "output")
            own = optional(_options(f"output {name!r}", output), "binary_data", bool)
            wanted[name] = binary if own is None else own
        return wanted or dict.fromkeys(self._outputs, binary)


def _token(name: str, port: TokenType, tensor: Array | bytes) -> Any:
    where = f"input {name!r}"
    return conform(where, port, tensors.as_token(where, port, tensor))


def _options(where: str, tensor: dict[str, Any]) -> dict[str, Any]:
    check_fields(tensor, _TENSOR_FIELDS, "tensor field")
    options = optional(tensor, "parameters", dict) or {}
    for name in _UNSUPPORTED:
        if name in options:
            raise Refusal(400, f"{where}: this server has no extension for {name!r}")
    check_fields(options, _TENSOR_OPTIONS, "tensor parameter")
    return options


def _sequence(options: dict[str, Any]) -> tuple[int | str | None, bool, bool]:
    key = whole(options.get("sequence_id", 0))
    is_number = type(key) is int and 0 <= key < 1 << 64
    if not (is_number or (type(key) is str and len(key) <= LONGEST_NAME)):
        raise Refusal(
            400,
            "'sequence_id' must be an unsigned 64-bit integer or a string of up to "
            f"{LONGEST_NAME} characters, got {shown(key)}",
        )
    starts, ends = (bool(optional(options, f"sequence_{e}", bool)) for e in ("start", "end"))
    if (starts or ends) and not key:
        raise Refusal(400, "'sequence_start' and 'sequence_end' need a 'sequence_id' other than 0")
    return key or None, starts, ends


def _check_constant(name: str, fixed: Any, tensor: Array | bytes) -> None:
    given, value = np.ravel(np.asarray(tensor)), np.ravel(fixed)
    if value.dtype.kind not in NUMERIC_KINDS:  # text may be a secret, and is not to be guessed at
        raise Refusal(400, f"input {name!r} is fixed on this server; leave it out")
    if given.dtype.kind == value.dtype.kind == "f":
        value = value.astype(given.dtype)
    if given.tolist() != value.tolist():
        raise Refusal(
            400,
            f"input {name!r} is fixed at {shown(np.asarray(fixed).tolist())} on this server, got "
            f"{shown(np.asarray(tensor).tolist())}; send that value, or leave the input out",
        )


def _describe(
    name: str, type_: TokenType, rate: int | None, *, stacked: bool | None = None
) -> dict[str, Any]:
    """`stacked` is None for an input."""
    shape = tensors.shape_of(type_, stacked=bool(stacked))
    described = {"name": name, "datatype": tensors.datatype_of(type_), "shape": shape or []}
    facts = {"stacked": stacked, "sample_rate": rate, "unknown_rank": shape is None or None}
    parameters = {key: value for key, value in facts.items() if value is not None}
    return described | ({"parameters": parameters} if parameters else {})


def _configured(tensor: dict[str, Any]) -> dict[str, Any]:
    datatype = "STRING" if tensor["datatype"] == tensors.BYTES else tensor["datatype"]
    return {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": tensor["shape"]}
