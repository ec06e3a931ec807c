"""A model whose ports and translations come from the cache if they can.

A second start then neither parses the file nor imports the onnx package.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import attrs

from dataflow import cache
from dataflow.graph import attribute_json
from dataflow.graph.folding import fold
from dataflow.graph.node import unite
from dataflow.graph.serialize import add_outline, outline_of
from dataflow.graph.value import Value
from dataflow.lazy import LazyModule
from dataflow.onnx.ports import Interface, ModelPort

if TYPE_CHECKING:
    from dataflow.onnx import read
    from dataflow.onnx.model import ModelFile
else:
    read = LazyModule("dataflow.onnx.read")

_T = TypeVar("_T")

_MOST_BYTES = 256 << 20
"""A larger model would push too much else out of the cache."""


@attrs.frozen(eq=False)
class ModelSource:
    path: str
    interface: Interface
    files: tuple[Path, ...]
    model: Callable[[], ModelFile]
    """It parses the file's content when first called."""
    digest: str | None = None
    """Of that content, if it is the whole model."""

    @classmethod
    def of(cls, model: ModelFile, digest: str | None = None) -> ModelSource:
        return cls(model.path, model.interface, model.files, lambda: model, digest)

    def translated(
        self, given: Sequence[Value], settings: object, translate: Callable[[], list[Value]]
    ) -> list[Value]:
        """Add the nodes that `translate` adds, which must follow from `given` and `settings`."""
        if self.digest is None or not _only_types_matter(given):
            return translate()
        # Joined now, so that the nodes that join later are those of the translation alone.
        owner = unite((value.node.owner for value in given), "its inputs")
        types = [value.type for value in given]
        place = owner.graph is None, owner.is_body
        key = cache.key_of(
            "translation", self.digest, place, attribute_json.to_text((types, settings))
        )
        stored = cache.read(key) if key else None
        if stored and (results := add_outline(stored, given, owner)) is not None:
            return results
        before = len(owner.nodes)
        results = translate()
        added = itertools.islice(owner.nodes, before, None)
        if key and not stored and (outline := outline_of(given, added, results)):
            cache.write(key, outline)
        return results

    def remembered(self, question: object, answer: Callable[[], _T]) -> _T:
        """What `answer` gives, which must follow from the model and `question`. Both are plain."""
        key = self.digest and cache.key_of("answer", self.digest, attribute_json.to_text(question))
        if key and (stored := cache.read(key)):
            return cast(_T, attribute_json.from_text(bytes(stored)))
        found = answer()
        if key:
            cache.write(key, attribute_json.to_text(found).encode())
        return found


def open_source(path: str) -> ModelSource:
    content = _content(Path(path))
    digest = f"{hashlib.sha256(content).hexdigest()} {_onnx_version()}" if content else None
    key = cache.key_of("interface", digest) if digest else None
    parse = functools.cache(lambda: read.read_model(path, content))
    if key and (stored := cache.read(key)):
        return ModelSource(path, _from_text(bytes(stored)), (Path(path),), parse, digest)
    model = parse()
    if not key or model.files[1:]:  # the digest does not cover external data
        return ModelSource.of(model)
    cache.write(key, _to_text(model.interface).encode())
    return ModelSource.of(model, digest)


def _content(path: Path) -> bytes | None:
    """What cannot be read is left for the parser to explain."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _MOST_BYTES:
            return path.read_bytes()
    return None


@functools.cache
def _onnx_version() -> str:
    """Where and when it was installed. Asking for its number takes as long as importing it."""
    spec = importlib.util.find_spec("onnx")
    origin = spec and spec.origin
    return f"{origin} {int(os.stat(origin).st_mtime)}" if origin else ""


def _only_types_matter(given: Sequence[Value]) -> bool:
    """Translators look upstream for constants, and for how integers such as shapes were made."""
    return 0 < len(given) == len(set(given)) and not any(
        value.node.is_static
        or fold(value) is not None
        or (value.dtype.kind in "iu" and value.node.operator.kernel is not None)
        for value in given
    )


def _to_text(interface: Interface) -> str:
    def listed(ports: Mapping[str, ModelPort]) -> dict[str, object]:
        return {name: (port.type, dict(port.symbols)) for name, port in ports.items()}

    defaults, state = dict(interface.defaults), interface.state
    return attribute_json.to_text(
        (listed(interface.inputs), listed(interface.outputs), defaults, state)
    )


def _from_text(text: bytes) -> Interface:
    *sides, defaults, state = attribute_json.from_text(text)
    inputs, outputs = ({name: ModelPort(*port) for name, port in side.items()} for side in sides)
    return Interface(inputs, outputs, defaults, state)
