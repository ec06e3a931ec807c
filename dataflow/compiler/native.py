"""A region's kernel: from the cache, which is keyed by the region's nodes, or else compiled."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dataflow import cache
from dataflow.compiler.lower import RegionSpec, lower
from dataflow.graph.serialize import hash_nodes
from dataflow.kernels.cpu.frames import load
from dataflow.kernels.cpu.image import INSTRUMENTED, Image, from_bytes, to_bytes
from dataflow.kernels.cpu.kernel import Kernel
from dataflow.kernels.cpu.target import host
from dataflow.lazy import LazyModule

if TYPE_CHECKING:
    from dataflow.kernels.cpu import generate
else:
    generate = LazyModule("dataflow.kernels.cpu.generate")


def kernel_of(spec: RegionSpec) -> Kernel:
    instrumented = INSTRUMENTED.get()
    kernel = load(_image_of(spec) if instrumented is None else instrumented(lower(spec), host()))
    kernel.port_names = [repr(value.path) for value in spec.given]
    return kernel


def _image_of(spec: RegionSpec) -> Image:
    key, paths = None, []
    results = [*spec.outputs, *(fed for _, fed, _ in spec.states)]
    if hashed := hash_nodes(spec.given, spec.nodes, results, spec.constants):
        ports = (
            len(spec.inputs),
            len(spec.parameters),
            [delay for *_, delay in spec.states],
            spec.shapes,
        )
        key, paths = cache.key_of("region", hashed[0], ports), [node.path for node in hashed[1]]
    stored = cache.read(key) if key else None
    if stored is not None and (image := from_bytes(stored, host(), paths, cache.fetch)):
        return image
    image = generate.generate(lower(spec), host(), cache.store)
    if key:
        cache.write(key, to_bytes(image, paths))
    return image
