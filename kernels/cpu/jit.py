"""From LLVM's text to machine code, and from machine code to a function that Python can call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from dataflow.kernels.cpu.target import Target, host

ENTRY, SHARED_ENTRY, TEAM_ENTRY = "run", "share", "team"
_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_CALL = _ADDRESS, _ADDRESS, _WORD, _WORD
_SIGNATURE = ctypes.CFUNCTYPE(_WORD, *_CALL)
_SHARED_SIGNATURE = ctypes.CFUNCTYPE(_WORD, *_CALL, _ADDRESS, ctypes.POINTER(_WORD), _WORD)

_TEAM_SIGNATURE = ctypes.CFUNCTYPE(_WORD, *_CALL, _ADDRESS, _WORD)


def assemble(text: str, target: Target) -> bytes:
    """An object file. The text is vectorised already, so only LLVM's code generator runs."""
    with (
        _machine(target) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


class Code:
    """An object file, loaded for as long as this lives. Calling into it releases the GIL."""

    def __init__(self, object_file: bytes, target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        self._engine.finalize_object()
        address = self._engine.get_function_address(ENTRY)
        self.entry: Callable[[int, int, int, int], int] = _SIGNATURE(address)
        self.unchecked_entry: Any = ctypes.CFUNCTYPE(_WORD)(address)
        """The same, for arguments that are ctypes objects already."""
        address = self._engine.get_function_address(SHARED_ENTRY)
        self.shared_entry: Callable[..., int] = _SHARED_SIGNATURE(address)
        address = self._engine.get_function_address(TEAM_ENTRY)
        self.team_entry: Callable[..., int] = _TEAM_SIGNATURE(address)


def small_function(body: str) -> Code:
    """Code for this processor whose `entry(0, 0, argument, 0)` runs `body`, on `%argument`."""
    text = f"define i64 @{ENTRY}(ptr %a, ptr %b, i64 %argument, i64 %c) {{\n{body}\n}}"
    return Code(assemble(text, host()), host())


def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
