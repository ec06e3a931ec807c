"""What a snapshot holds, and its bytes. It speaks of nodes and ports, and knows no runtime."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Callable
from typing import Any

import attrs
from attrs.validators import deep_iterable, deep_mapping, instance_of, optional

from dataflow.errors import GraphError, InputError
from dataflow.flow.definition import PythonOperator
from dataflow.graph.node import Node
from dataflow.streams import codec

VERSION = 2
_MAGIC = b"\x89DFSNAP\n"
_HEAD = struct.Struct("<8sII")
_PYTHON = "python"
_TUNING = frozenset({"lateness", "max_jump", "max_keys", "max_windows"})
"""Settings that give a state no other meaning. An error may advise changing one, and going on."""
_BOOKKEEPING = frozenset({"arrivals", "finished", "layout"})
"""Entries of a state that hold nothing of the user's."""


def _by_name(kind: Any) -> Any:
    return deep_mapping(instance_of(str), instance_of(kind), instance_of(dict))


def _listed(kind: Any) -> Any:
    return deep_iterable(instance_of(kind), instance_of(list))


@attrs.frozen
class Kind:
    """What gives a node's state its meaning."""

    operator: str = attrs.field(validator=instance_of(str))
    settings: dict[str, Any] = attrs.field(validator=_by_name(int | float | str | None))
    dtype: str | None = attrs.field(default=None, validator=optional(instance_of(str)))
    """Of its first output, as `shape` is, if that is an array."""
    shape: list[int | None] | None = attrs.field(
        default=None, validator=optional(_listed(int | None))
    )

    @classmethod
    def of(cls, node: Node) -> Kind:
        if isinstance(node.operator, PythonOperator):
            return cls(_PYTHON, {"state": " ".join(sorted(node.operator.definition.state or ()))})
        if node.bodies:  # any state of its own is no array, and outlasts a change of its limits
            return cls(node.operator.name, {})
        settings = {
            name: given
            for name, given in node.attributes.items()
            if isinstance(given, int | float | str | None) and name not in _TUNING
        }
        if not (node.outputs and (given := node.outputs[0].type).is_array):
            return cls(node.operator.name, settings)
        shape = None if given.shape is None else list(given.shape)
        return cls(node.operator.name, settings, given.dtype.name, shape)

    def agrees_with(self, other: Kind) -> bool:
        """Only what both know counts, so a release may add a setting, or infer one more size."""
        pairs: list[tuple[Any, Any]] = [(self.dtype, other.dtype)]
        if self.shape is not None and other.shape is not None:
            if len(self.shape) != len(other.shape):
                return False
            pairs += zip(self.shape, other.shape, strict=True)
        return (
            self.operator == other.operator
            and all(other.settings.get(key, mine) == mine for key, mine in self.settings.items())
            and all(None in pair or pair[0] == pair[1] for pair in pairs)
        )

    def __str__(self) -> str:
        if self.operator == _PYTHON:
            return f"a Python node with the state {str(self.settings.get('state')).split()}"
        settings = ", ".join(f"{k}={v}" for k, v in sorted(self.settings.items()) if v is not None)
        shape = "" if self.shape is None else f" of shape {tuple(self.shape)}"
        return f"{self.operator}({settings}) of {self.dtype or 'objects'}{shape}"


@attrs.frozen
class Snapshot:
    parameters: dict[str, Any] = attrs.field(validator=_by_name(object))
    states: dict[str, dict[str, Any]] = attrs.field(validator=_by_name(dict))
    kinds: dict[str, Kind] = attrs.field(validator=_by_name(Kind))
    queues: dict[str, list[Any]] = attrs.field(validator=_by_name(list))
    """The tokens that wait at each port, such as `add[0]` or `output:y`."""
    firings: dict[str, list[Any]] = attrs.field(validator=_by_name(list))
    """The tokens that unfinished firings have still to give."""
    flushed: list[str] = attrs.field(validator=_listed(str))
    finished: dict[str, bool] = attrs.field(validator=_by_name(bool))
    """The nodes that have ended, and whether by a failure."""
    accepted: dict[str, int] = attrs.field(validator=_by_name(int))
    ended: list[str] = attrs.field(validator=_listed(str))
    nodes: dict[str, int] = attrs.field(factory=dict, kw_only=True, validator=_by_name(int))
    """In a checkpoint, a digest of each node of its graph."""


def map_tokens(snapshot: Snapshot, function: Callable[[Any], Any]) -> Snapshot:
    """With `function` of each of the user's values. A class's attributes are one, as a dict."""

    def each(lists: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return {key: list(map(function, tokens)) for key, tokens in lists.items()}

    return attrs.evolve(
        snapshot,
        parameters={name: function(value) for name, value in snapshot.parameters.items()},
        states={path: map_state(state, function) for path, state in snapshot.states.items()},
        queues=each(snapshot.queues),
        firings=each(snapshot.firings),
    )


def map_state(state: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """Each entry of a state is a count, bookkeeping, tokens, one value, or each key's state."""
    mapped = dict(state)
    for key, held in state.items():
        if key == "by_key":
            mapped[key] = [each and map_state(each, function) for each in held]
        elif not (key in _BOOKKEEPING or isinstance(held, int | None)):
            mapped[key] = list(map(function, held)) if isinstance(held, list) else function(held)
    return mapped


def dump(snapshot: Snapshot, on_opaque: Callable[[codec.Unstorable], None] | None = None) -> bytes:
    return begin_dump(snapshot, on_opaque)({}, {})


def begin_dump(
    snapshot: Snapshot, on_opaque: Callable[[codec.Unstorable], None] | None = None
) -> Callable[[dict[str, Any], dict[str, Kind]], bytes]:
    """Encode its values now. Any thread may then add the states and kinds of further nodes.

    Each node and port is packed apart, so that no two come back with one object.
    """

    def packed(what: str, values: dict[str, Any]) -> dict[str, codec.Packed]:
        done = {}
        for name, value in values.items():
            try:
                done[name] = codec.Packed(codec.encode(value, on_opaque=on_opaque))
            except codec.Unstorable as error:
                raise GraphError(f"cannot take a snapshot of {what} {name!r}: {error}") from None
        return done

    fields = attrs.asdict(snapshot, recurse=False) | {
        "parameters": packed("parameter", snapshot.parameters),
        "states": packed("node", snapshot.states),
        "queues": packed("the tokens at", snapshot.queues),
        "firings": packed("node", snapshot.firings),
    }

    def finish(states: dict[str, Any], kinds: dict[str, Kind]) -> bytes:
        plain = {path: attrs.asdict(kind) for path, kind in (snapshot.kinds | kinds).items()}
        every = fields["states"] | packed("node", states)
        body = codec.encode(fields | {"states": every, "kinds": codec.Plain(plain)})
        head = _HEAD.pack(_MAGIC, VERSION, zlib.crc32(body))
        return b"".join([head, body])  # with no GIL, unlike +

    return finish


def parse(data: object) -> Snapshot:
    """What cannot come back whole is an `Opaque` here, and is refused where a node needs it."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(
            f"restore= takes the bytes that `snapshot` gave, got {type(data).__name__}; "
            "read a file with Path(name).read_bytes()"
        )
    view = memoryview(data)
    magic, version, crc = _HEAD.unpack_from(view) if len(view) >= _HEAD.size else (b"", 0, 0)
    if magic != _MAGIC:
        raise InputError("restore= got data that is no snapshot; pass what `snapshot` gave, whole")
    if not 1 <= version <= VERSION:
        raise InputError(
            f"the snapshot has format version {version}, and this release reads up to {VERSION}; "
            "upgrade trio-dataflow"
        )
    if zlib.crc32(view[_HEAD.size :]) != crc:
        raise InputError(
            "the snapshot is damaged or cut short: its checksum differs; use a whole copy"
        )
    try:
        fields = codec.decode(view[_HEAD.size :])
        fields = _from_version_1(fields) if version == 1 else fields
        kinds = {path: Kind(**kind) for path, kind in fields["kinds"].items()}
        snapshot = Snapshot(**fields | {"kinds": kinds})
        most = (1 << 18) + 16 * len(view)  # a list for an array's parameter is made an array
        if codec.count_parts(list(snapshot.parameters.values()), most) > most:
            raise ValueError("its parameters share so many parts that they cannot be checked")
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        reason = error.args[0] if error.args else error
        raise InputError(f"the snapshot cannot be read: {reason!s:.300}") from None
    return snapshot


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It had kinds as sentences, and one queue for all the ports that read a channel."""
    return fields | {
        "kinds": {path: _kind_from_text(text) for path, text in fields["kinds"].items()},
        "queues": {port: tokens for ports, tokens in fields["queues"] for port in ports},
    }


def _kind_from_text(text: str) -> dict[str, Any]:
    """From such as `frame(hop=2, size=4) of float32 of shape (4, None)`."""
    if text.startswith("a Python node"):
        return {"operator": _PYTHON, "settings": {"state": " ".join(re.findall("'(.*?)'", text))}}
    operator, _, rest = text.partition("(")
    settings, _, given = rest.partition(") of ")
    pairs = (each.split("=") for each in settings.split(", ") if each)
    kind: dict[str, Any] = {"operator": operator, "settings": {k: int(v) for k, v in pairs}}
    dtype, is_array, shape = given.partition(" of ")
    if is_array:
        kind["dtype"] = dtype
    if shape.startswith("shape"):
        kind["shape"] = [None if x == "None" else int(x) for x in re.findall(r"None|\d+", shape)]
    return kind
