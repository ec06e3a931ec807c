"""The back ends. Users name one; everything else asks its record what it does."""

from __future__ import annotations

import attrs

from dataflow.errors import GraphError, choices


@attrs.frozen
class Backend:
    name: str
    makes_regions: bool
    """Whether it fuses array nodes into machine code. If not, each one runs its NumPy kernel."""
    expands_kernels: bool
    """Whether a kernel that is registered for it builds nodes, in place of computing tokens."""


NATIVE = Backend("native", makes_regions=True, expands_kernels=True)
NUMPY = Backend("numpy", makes_regions=False, expands_kernels=False)
"""The plain path: the others fall back on it, and are tested against it."""

_BY_NAME = {backend.name: backend for backend in (NATIVE, NUMPY)}


def backend_named(name: object, where: str) -> Backend:
    if not isinstance(name, str) or name not in _BY_NAME:
        raise GraphError(f"{where}: there is no back end {name!r}; {choices(name, _BY_NAME)}")
    return _BY_NAME[name]
