"""A folder's record of its results, so that a second run can skip what is done.

A line is appended once a result is in place. So after a crash, at worst one is made again.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs

import dataflow as df
from dataflow.cli.models import Model
from dataflow.cli.recipe import Recipe
from dataflow.files.source import STANDARD
from dataflow.program import plan_of
from dataflow.recording import header
from dataflow.version import VERSION

_NAME = ".dataflow-results.jsonl"
Stamp: TypeAlias = list[int] | None
"""A file's size and time of change. A pipe or a missing file has none."""


class CompletedJobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, dict[str, Any]] = {}
        with contextlib.suppress(FileNotFoundError), (folder / _NAME).open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError, KeyError):  # a line cut short
                    entry = json.loads(line)
                    if self._is_inside(entry["result"]) and isinstance(entry["source"], str):
                        self._entries[entry["result"]] = entry

    @property
    def results(self) -> set[Path]:
        return {(self.folder / name).resolve() for name in self._entries}

    def source_of(self, files: Mapping[str, str]) -> str:
        """A job's first file, by a path that holds when both it and the folder are moved."""
        name = next(iter(files.values()), STANDARD)
        return name if name == STANDARD else self._relative(name)

    def names_by_source(self, suffix: str) -> dict[str, str]:
        return {
            entry["source"]: name
            for name, entry in self._entries.items()
            if name.endswith(suffix) and (self.folder / name).exists()
        }

    def entry(self, files: Mapping[str, str], target: Path, fingerprint: str) -> dict[str, Any]:
        """What a result would be made from. Take it before the files are read."""
        return {
            "result": target.relative_to(self.folder).as_posix(),
            "source": self.source_of(files),
            "inputs": {port: [self._relative(name), _stamp(name)] for port, name in files.items()},
            "recipe": fingerprint,
        }

    def has(self, entry: Mapping[str, Any]) -> bool:
        is_stamped = all(stamp is not None for _, stamp in entry["inputs"].values())
        return is_stamped and self._entries.get(entry["result"]) == self._completed(entry)

    def add(self, entry: Mapping[str, Any]) -> None:
        with (self.folder / _NAME).open("a+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            start = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(start + json.dumps(self._completed(entry)).encode() + b"\n")

    def _completed(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        return {**entry, "stamp": _stamp(str(self.folder / entry["result"]))}

    def _relative(self, name: str) -> str:
        """A link keeps its own name: two links to one file are two inputs."""
        path = Path(name)
        return os.path.relpath(path.parent.resolve() / path.name, self.folder.resolve())

    def _is_inside(self, name: str) -> bool:
        return not Path(name).is_absolute() and ".." not in Path(name).parts


def _stamp(name: str) -> Stamp:
    with contextlib.suppress(OSError):
        if name != STANDARD and stat.S_ISREG((status := os.stat(name)).st_mode):
            return [status.st_size, status.st_mtime_ns]
    return None


def fingerprint(recipe: Recipe, model: Model) -> str:
    """Changes with all that could change a result, which the scheduler and a path cannot."""
    settings = attrs.asdict(attrs.evolve(recipe, model_name="", scheduler=""))
    digest = hashlib.sha256(VERSION.encode())
    digest.update(json.dumps(settings, sort_keys=True).encode())
    for path in model.files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    if model.path.suffix == ".py":  # it may hold several graphs, and load weights from anywhere
        digest.update(os.fsencode(recipe.model_name.rpartition(":")[2]))
        digest.update(header.fingerprint(plan_of(df.compile(model.graph(), "numpy"))).encode())
    return digest.hexdigest()
