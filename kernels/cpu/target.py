"""The processor that code is made for. It decides the speed of a result, and never its bits."""

from __future__ import annotations

import functools

import attrs
import llvmlite.binding as llvm


@attrs.frozen
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    """The number of vector registers."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_aarch64(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @functools.cached_property
    def has_fma(self) -> bool:
        """Whether one instruction multiplies and adds with a single rounding."""
        return not self.is_x86 or not {"+fma", "+fma4"}.isdisjoint(self.features.split(","))

    @functools.cached_property
    def converts_halves(self) -> bool:
        return self.is_aarch64 or "+f16c" in self.features.split(",")

    @functools.cached_property
    def has_byte_dot_product(self) -> bool:
        """Whether one instruction sums four products of uint8 and int8, with no saturation."""
        features = set(self.features.split(","))
        is_short = self.vector_bytes < 64
        return {"+avx512vnni", "+avx512vl"} <= features or (is_short and "+avxvnni" in features)


@functools.cache
def host() -> Target:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems
        return Target(triple, "generic", "", 16, 16)
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    registers = 32 if vector_bytes == 64 or triple.startswith(("aarch64", "arm64")) else 16
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)
