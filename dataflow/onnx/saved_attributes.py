"""What a saved graph may say of the nodes that keep state or own bodies.

An array operator's type rule checks its attributes. These are checked by the functions that add
them, which a file goes round, and are not read again until a stream runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from dataflow.errors import GraphError
from dataflow.graph.types import TokenType
from dataflow.onnx.model import DAMAGED

Check: TypeAlias = Callable[[Any], bool]


def _of(kind: type) -> Check:
    return lambda given: isinstance(given, kind)


def _from(least: int) -> Check:
    return lambda given: type(given) is int and given >= least


def _or_none(check: Check) -> Check:
    return lambda given: given is None or check(given)


def _is_duration(given: Any) -> bool:
    return type(given) in (int, float) and 0 < given < math.inf


def _types(given: Any) -> bool:
    return isinstance(given, tuple) and all(isinstance(each, TokenType) for each in given)


_WHOLE, _POSITIVE, _FLAG, _TYPE = _from(0), _from(1), _of(bool), _of(TokenType)
_ATTRIBUTES: dict[str, dict[str, Check]] = {
    "branch": {"branch": _WHOLE, "branches": _from(2)},
    "buffer": {"capacity": _POSITIVE},
    "case": {"types": _types},
    "collect": {"limit": _or_none(_POSITIVE)},
    "cond": {"types": _types},
    "cut_blocks": {"hop": _POSITIVE},
    "decode_pcm": {"encoding": _of(str), "channels": _POSITIVE},
    "drop_oldest": {"keep": _POSITIVE},
    "frame": {"size": _POSITIVE, "hop": _POSITIVE},
    "further_input": {"place": _WHOLE, "type": _TYPE},
    "hops": {"hop": _POSITIVE, "skip": _WHOLE, "tail": _WHOLE},
    "interrupt": {"node": _of(str)},
    "keep": {"when": _FLAG},
    "keyed": {
        **dict.fromkeys(("idle", "max_jump"), _or_none(_is_duration)),
        "max_keys": _POSITIVE,
        "dated": _FLAG,
    },
    "memorize": {"steps": _or_none(_WHOLE), "delay": _POSITIVE, "type": _TYPE},
    "onnx_failure": {"reason": _of(str), "type": _TYPE},
    "onnx_node": {"node": _of(bytes), "opset": _WHOLE, "part": _WHOLE, "type": _TYPE},
    "pad_samples": {"before": _WHOLE, "after": _WHOLE},
    "replies": {
        **dict.fromkeys(("context", "vocabulary"), _or_none(_POSITIVE)),
        "piece": _POSITIVE,
        "may_remember": _FLAG,
    },
    "restart": {"delay": _POSITIVE},
    "scan": {"carried": _WHOLE, "scanned": _WHOLE, "length": _or_none(_WHOLE), "reverse": _FLAG},
    "stack_tokens": {"n": _POSITIVE},
    "take_tokens": {"n": _WHOLE},
    "time_window": {
        **dict.fromkeys(("size", "hop", "gap", "max_jump"), _or_none(_is_duration)),
        "lateness": lambda given: _WHOLE(given) or _is_duration(given),
        "max_windows": _POSITIVE,
        "dated": _FLAG,
        "reduces": _FLAG,
    },
    "trim_samples": {"skip": _WHOLE},
    "unbatch": {"type": _TYPE},
    "while_loop": {"carried": _WHOLE, "max_iterations": _WHOLE},
    "window_tokens": {"size": _POSITIVE, "hop": _POSITIVE},
    "windows": {
        "size": _POSITIVE,
        "hop": _POSITIVE,
        "lead": _WHOLE,
        "extra": _WHOLE,
        "reflect": _of(int),
    },
}


def check_bodies(path: str, operator: str, stated: Mapping[str, Any], results: list[int]) -> None:
    """`results` counts those of each body."""
    if operator == "while_loop":
        expected = [1, stated["carried"]]
    elif operator == "keyed":
        expected = results[:1]
    elif operator == "scan":
        expected = [max(results[0], stated["carried"])]
    else:
        expected = [len(stated["types"])] * (2 if operator == "cond" else len(results))
    if results != expected:
        raise GraphError(
            f"the bodies of node {path!r} should give {expected} results, got {results}; {DAMAGED}"
        )


def check_attributes(path: str, operator: str, stated: Mapping[str, Any]) -> None:
    for name, check in _ATTRIBUTES.get(operator, {}).items():
        if name not in stated:
            raise GraphError(f"node {path!r} lacks {name}=, and has {list(stated)}; {DAMAGED}")
        if not check(stated[name]):
            raise GraphError(f"node {path!r} cannot have {name}={stated[name]!r:.60}; {DAMAGED}")
