"""The thread's floating-point mode, which any library in the process may have changed.

A processor can be told to flush subnormal numbers to zero, or to round another way. onnxruntime and
PyTorch do so on request, and code built with -ffast-math does so as it loads. The setting stays on
that thread, and on those that it starts. So our arithmetic sets IEEE 754's default mode, and puts
the caller's back when it ends.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.llvm_text import Function, Integer
from dataflow.kernels.cpu.target import Target, host

_DEFAULT_MXCSR = 0x1F80
"""Every exception masked, rounding to nearest, and no flushing. On AArch64 that is an FPCR of 0."""


def default_mode(target: Target) -> int:
    return _DEFAULT_MXCSR if target.is_x86 else 0


def swap_mode(code: Function, target: Target, mode: Integer) -> Integer:
    """Write the instructions that set the mode, and return the one that it replaces."""
    if target.is_x86:
        place = code.let("alloca i32")
        code.do(f"call void @llvm.x86.sse.stmxcsr(ptr {place})")
        former = code.let(f"zext i32 {code.let(f'load i32, ptr {place}')} to i64")
        code.do(f"store i32 {code.let(f'trunc i64 {mode} to i32')}, ptr {place}")
        code.do(f"call void @llvm.x86.sse.ldmxcsr(ptr {place})")
        return former
    if target.is_aarch64:
        former = code.let("call i64 @llvm.aarch64.get.fpcr()")
        code.do(f"call void @llvm.aarch64.set.fpcr(i64 {mode})")
        return former
    return mode


@contextlib.contextmanager
def in_default_mode() -> Iterator[None]:
    """The same for Python, which has no way of its own to reach the register."""
    swap = _swapper().entry
    former = swap(0, 0, default_mode(host()), 0)
    try:
        yield
    finally:
        swap(0, 0, former, 0)


@functools.cache
def _swapper() -> jit.Code:
    code = Function()
    code.do(f"ret i64 {swap_mode(code, host(), '%argument')}")
    return jit.small_function(code.body)
