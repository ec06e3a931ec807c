"""A routine's machine code with all that is needed to call it, as compiled or as read from disk."""

from __future__ import annotations

import functools
import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import llvmlite
import numpy as np

from dataflow.kernels.instructions import Array, Buffer, Repeat, Routine, Tensor, Work
from dataflow.kernels.native import cache, jit
from dataflow.kernels.native.emit import emit
from dataflow.kernels.native.layout import CallLayout, LaneLayout, Layout, RingLayout, schedule
from dataflow.kernels.native.memory import aligned_bytes
from dataflow.kernels.native.target import Target


@attrs.frozen(eq=False)
class Image:
    code: bytes
    """An object file."""
    constants: Array
    layout: Layout


def image_of(routine: Routine, target: Target) -> Image:
    if (compiler := _compiler_version()) is None:
        return _compile(routine, target)
    key = _Fingerprint(compiler, target).of(routine)
    if (stored := cache.read(key)) is not None:
        return _from_bytes(stored)
    image = _compile(routine, target)
    cache.write(key, _to_bytes(image))
    return image


def _compile(routine: Routine, target: Target) -> Image:
    planned = schedule(routine)
    text, constants = emit(planned, target)
    return Image(jit.assemble(text, target), constants, planned.layout)


@functools.cache
def _compiler_version() -> str | None:
    """The code generator's own source, which tells apart even two checkouts of one release."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return f"{digest.hexdigest()} {llvmlite.__version__}" if sources else None


class _Fingerprint:
    """A hash of all that decides an image. Names do not, so a renamed node finds the same one."""

    def __init__(self, compiler: str, target: Target) -> None:
        self._digest = hashlib.sha256(f"{compiler} {target}".encode())
        self._numbers: dict[Buffer, int] = {}

    def of(self, routine: Routine) -> str:
        for views in routine.inputs, routine.parameters, routine.outputs:
            self._add("ports", views)
        for state in routine.states:
            self._add(("state", state.delay), [state.previous, state.fed])
        self._add_work(routine.instructions)
        return self._digest.hexdigest()

    def _add_work(self, instructions: Sequence[Work]) -> None:
        for each in instructions:
            if isinstance(each, Repeat):
                cursors = [
                    (self._number(buffer), self._number(at.home), at.step, at.period, at.ahead)
                    for buffer, at in each.cursors.items()
                ]
                self._add(("repeat", each.count, len(each.body), cursors), [])
                self._add_work(each.body)
            else:
                _path, _result, _operands, *settings = attrs.astuple(each, recurse=False)
                self._add((type(each).__name__, settings), [each.result, *each.operands])

    def _add(self, what: object, views: Sequence[Tensor]) -> None:
        places = [(self._number(v.buffer), v.offset, v.shape, v.strides) for v in views]
        self._digest.update(repr((what, places)).encode())

    def _number(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            self._numbers[buffer] = len(self._numbers)
            self._digest.update(repr((buffer.dtype.str, buffer.size, buffer.data is None)).encode())
            if buffer.data is not None:
                self._digest.update(np.ascontiguousarray(buffer.data).data)
        return self._numbers[buffer]


def _to_bytes(image: Image) -> bytes:
    header = {"layout": attrs.asdict(image.layout), "code": len(image.code)}
    return b"".join([json.dumps(header).encode(), b"\n", image.code, image.constants.data])


def _from_bytes(stored: bytes) -> Image:
    file = io.BytesIO(stored)
    header: dict[str, Any] = json.loads(file.readline())
    code, fields = file.read(header["code"]), header["layout"]
    constants = aligned_bytes(len(stored) - file.tell())
    file.readinto(constants.data)
    rings = [RingLayout(**ring) for ring in fields["lane"].pop("rings")]
    layout = Layout(
        LaneLayout(**fields["lane"], rings=rings), CallLayout(**fields["call"]), fields["cost"]
    )
    return Image(code, constants, layout)
