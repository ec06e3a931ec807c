"""A model whose ports and translations come from the cache if they can.

A second start then neither parses the file nor imports the onnx package.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import attrs
import numpy as np

from dataflow import blobs, cache
from dataflow.errors import GraphError
from dataflow.graph import attribute_json
from dataflow.graph.folding import fold
from dataflow.graph.node import Value, unite
from dataflow.graph.serialize import add_outline, outline_of
from dataflow.lazy import LazyModule
from dataflow.onnx.content import Content, ExternalData
from dataflow.onnx.ports import Interface, ModelPort

if TYPE_CHECKING:
    from dataflow.onnx import read
    from dataflow.onnx.model import ModelFile
else:
    read = LazyModule("dataflow.onnx.read")

_T = TypeVar("_T")


@attrs.frozen(eq=False)
class ModelSource:
    path: str
    interface: Interface
    model: Callable[[], ModelFile]
    """It parses the content when first called."""
    files: tuple[Path, ...] = ()
    digest: str | None = None
    """Of the whole model, the onnx package that reads it, and what its weights are narrowed to."""

    @classmethod
    def of(cls, model: ModelFile) -> ModelSource:
        """One that uses no cache."""
        return cls(model.path, model.interface, lambda: model)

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
        key = cache.key_of("translation", self.digest, place, _as_key((types, settings)))
        stored = cache.read(key) if key else None
        if stored and (results := add_outline(stored, given, owner)) is not None:
            return results
        before = len(owner.nodes)
        results = translate()
        added = itertools.islice(owner.nodes, before, None)
        if key and (outline := outline_of(given, added, results)):
            cache.write(key, outline)
        return results

    def remembered(self, question: object, answer: Callable[[], _T]) -> _T:
        """What `answer` gives, which must follow from the model and `question`. Both are plain."""
        key = self.digest and cache.key_of("answer", self.digest, _as_key(question))
        if key and (stored := cache.read(key)):
            return cast(_T, attribute_json.from_text(bytes(stored)))
        found = answer()
        if key:
            cache.write(key, attribute_json.to_text(found).encode())
        return found


def open_source(content: Content, weights: str | None = None) -> ModelSource:
    parse = functools.cache(lambda: read.read_model(content, weights))
    _read_external_data(content, parse)
    digest = f"{content.digest()} {_onnx_version()} {weights}"
    key = cache.key_of("interface", digest)
    stored = cache.read(key) if key else None
    if not (interface := stored and _from_text(bytes(stored))):
        interface = parse().interface
        if key:
            cache.write(key, _to_text(interface).encode())
    return ModelSource(content.name, interface, parse, content.files, key and digest)


def _read_external_data(content: Content, parse: Callable[[], ModelFile]) -> None:
    """Parsing reads it, but the cache may know where it is."""
    key = cache.key_of("external data", content.digest(), _onnx_version())
    if key and (stored := cache.read(key)) is not None:
        with contextlib.suppress(GraphError):  # the parser will name the tensor
            content.read_external({ExternalData(*span): "" for span in json.loads(bytes(stored))})
            return
    parse()
    if key:
        cache.write(key, json.dumps(list(content.external)).encode())


def _to_text(interface: Interface) -> str:
    def listed(ports: Mapping[str, ModelPort]) -> dict[str, object]:
        return {name: (port.type, dict(port.symbols)) for name, port in ports.items()}

    defaults = {
        name: cache.reference_to(array) if array.nbytes >= blobs.LARGE_BYTES else array
        for name, array in interface.defaults.items()
    }
    sides = listed(interface.inputs), listed(interface.outputs)
    return attribute_json.to_text((*sides, defaults, interface.state))


def _from_text(text: bytes) -> Interface | None:
    """None if a large default has been evicted."""
    *sides, stated, state = attribute_json.from_text(text)
    inputs, outputs = ({name: ModelPort(*port) for name, port in side.items()} for side in sides)
    defaults = {}
    for name, each in stated.items():
        if (array := cache.referred_to(each) if type(each) is tuple else each) is None:
            return None
        defaults[name] = array
    return Interface(inputs, outputs, defaults, state)


def _as_key(data: object) -> str:
    """Plain data as text, with each array as its digest."""

    def brief(part: object) -> object:
        if isinstance(part, np.ndarray):
            return "array", part.dtype, part.shape, blobs.digest_of(part)
        if isinstance(part, dict):
            return {name: brief(each) for name, each in part.items()}
        return tuple(map(brief, part)) if type(part) is tuple else part

    return attribute_json.to_text(brief(data))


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
