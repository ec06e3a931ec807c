"""A region's kernel: from the cache, which is keyed by the region's nodes, or else compiled."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dataflow import cache
from dataflow.compiler.lower import RegionSpec, lower
from dataflow.graph.serialize import hash_nodes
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
    key, paths = None, []
    results = [*cut.outputs, *(fed for _, fed, _ in cut.states)]
    if hashed := hash_nodes(cut.given, cut.nodes, results, cut.constants):
        ports = len(cut.inputs), len(cut.parameters), [delay for *_, delay in cut.states]
        key, paths = cache.key_of("region", hashed[0], ports), [node.path for node in hashed[1]]
    if key and (stored := cache.read(key)) is not None:
        return from_bytes(stored, host(), paths)
    image = generate.generate(lower(cut), host())
    if key:
        cache.write(key, to_bytes(image, paths))
    return image
