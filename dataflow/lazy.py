"""Modules that only some runs need, such as the code generator when the cache has the code.

The importer also names the module under `TYPE_CHECKING`, for mypy and import-linter.
"""

import importlib
from typing import Any

from dataflow.gc_pause import gc_paused


class LazyModule:
    """Stands for a module, and imports it when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Any:
        with gc_paused():
            return getattr(importlib.import_module(self.__name), name)
