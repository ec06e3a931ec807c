"""A region's kernel: from the cache, which is keyed by the region's nodes, or else compiled."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import cache
from dataflow.compiler.lower import RegionSpec, lower
from dataflow.errors import GraphError
from dataflow.graph import attribute_json
from dataflow.graph.bodies import working_nodes
from dataflow.graph.generic import expansion_of
from dataflow.graph.graph import Graph
from dataflow.graph.node import Node
from dataflow.graph.registry import is_built_in
from dataflow.graph.value import Value
from dataflow.kernels.cpu.image import INSTRUMENTED, Image, from_bytes, to_bytes
from dataflow.kernels.cpu.kernel import Kernel
from dataflow.kernels.cpu.target import host
from dataflow.lazy import LazyModule

if TYPE_CHECKING:
    from dataflow.kernels.cpu import generate
else:
    generate = LazyModule("dataflow.kernels.cpu.generate")


def kernel_of(cut: RegionSpec) -> Kernel:
    instrumented = INSTRUMENTED.get()
    return Kernel(_image_of(cut) if instrumented is None else instrumented(lower(cut), host()))


def _image_of(cut: RegionSpec) -> Image:
    fingerprint = _Fingerprint(cut.constants)
    try:
        key = cache.key_of("region", fingerprint.of(cut))
    except GraphError:  # it holds something that has no lasting description
        key = None
    paths = [node.path for node in fingerprint.nodes]
    if key and (stored := cache.read(key)) is not None:
        return from_bytes(stored, host(), paths)
    image = generate.generate(lower(cut), host())
    if key:
        cache.write(key, to_bytes(image, paths))
    return image


class _Fingerprint:
    """A hash of all that lowering reads. Names are left out, so renamed nodes share their code."""

    def __init__(self, constants: Mapping[Value, Any]) -> None:
        self.nodes: list[Node] = []
        """Those that were hashed, at any depth."""
        self._constants = constants
        self._digest = hashlib.sha256()
        self._values: dict[Value, int] = {}
        self._arrays: dict[int, int] = {}

    def of(self, cut: RegionSpec) -> str:
        self._add("given", self._numbers(cut.inputs), self._numbers(cut.parameters))
        for node in cut.nodes:
            self._add_node(node)
        states = [(self._numbers(pair), delay) for *pair, delay in cut.states]
        self._add("made", self._numbers(cut.outputs), states)
        return self._digest.hexdigest()

    def _add_node(self, node: Node) -> None:
        self.nodes.append(node)
        operator, expansion = node.operator, expansion_of(node)
        if expansion is not None:
            what = "expansion"
        elif operator.lower is None:  # a Memorize, or a node in a branch that is never taken
            what = "not lowered"
        elif is_built_in(operator):
            stated = {name: each for name, each in node.attributes.items() if name != "bodies"}
            what = f"{operator.name} {attribute_json.to_text(stated) if stated else ''}"
        else:
            raise GraphError(f"{node} has a rule of its own")
        bodies = node.bodies if expansion is None else (expansion,)
        self._add(what, self._numbers(node.inputs), self._numbers(node.outputs), len(bodies))
        for body in bodies:
            self._add_body(body)

    def _add_body(self, body: Graph) -> None:
        self._add("body", self._numbers(body.inputs.values()))
        for node in working_nodes(body):
            self._add_node(node)
        self._add("end", self._numbers(body.outputs.values()))

    def _numbers(self, values: Iterable[Value]) -> list[int]:
        return [self._values[v] if v in self._values else self._add_value(v) for v in values]

    def _add_value(self, value: Value) -> int:
        known = self._constants.get(value, value.known)
        array = self._add_array(known) if known is not None and value.type.is_array else None
        self._add(value.type.shape, getattr(value.dtype, "str", value.dtype), array)
        return self._values.setdefault(value, len(self._values))

    def _add_array(self, array: Any) -> int:
        """Weights that several bodies capture are read once."""
        if id(array) not in self._arrays:
            self._add("array", array.nbytes)
            self._digest.update(np.ascontiguousarray(array).data)
        return self._arrays.setdefault(id(array), len(self._arrays))

    def _add(self, *parts: object) -> None:
        self._digest.update(repr(parts).encode())
