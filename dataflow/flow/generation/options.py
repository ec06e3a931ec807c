"""What one reply is asked for, and the checks of it. Constants meet them as the graph is built."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.graph.node import sealed
from dataflow.graph.types import Array, loose_array

UNLIMITED = 2**53
"""Stands for None, in `max_tokens` and `top_k`. A float64 holds it exactly."""


def _shown(token: Any) -> str:
    is_small = isinstance(token, np.ndarray) and token.size <= 8
    if isinstance(token, np.ndarray) and not is_small:
        return f"{token.dtype} of shape {token.shape}"
    return f"{token.tolist() if is_small else token!r:.60}"


def _number(name: str, kinds: str, wanted: str, fits: Callable[[Any], bool]) -> Callable[..., Any]:
    def check(token: Any) -> Any:
        array = loose_array(token)
        if array.shape != () or array.dtype.kind not in kinds or not fits(array.item()):
            raise ValueError(f"expected {name}= to be {wanted}, got {_shown(token)}")
        return array.item()

    return check


def _ids(subject: str, token: Any) -> Array:
    array = loose_array(token)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        remedy = "tokenise it first" if isinstance(token, str) else "give a flat list of them"
        raise ValueError(f"expected {subject} to be 1-d integer ids, got {_shown(token)}; {remedy}")
    return sealed(array.astype(np.int64))


def _check_stop(token: Any) -> Array:
    ids = sorted(token) if isinstance(token, set | frozenset) else token
    return _ids("stop=", [ids] if loose_array(ids).shape == () else ids)


CHECKS: dict[str, Callable[[Any], Any]] = {
    "remember": _number("remember", "b", "True or False", lambda flag: True),
    "stop": _check_stop,
    "max_tokens": _number("max_tokens", "iu", "an integer from 1 up", lambda n: n >= 1),
    "temperature": _number(
        "temperature", "iuf", "a finite number from 0 up", lambda t: 0 <= t < math.inf
    ),
    "top_k": _number("top_k", "iu", "an integer from 1 up", lambda k: k >= 1),
    "top_p": _number("top_p", "iuf", "a number above 0, and at most 1", lambda p: 0 < p <= 1),
}
"""From each option's token to its checked value, in the order of the node's ports."""


def check_prompt(token: Any, vocabulary: int | None) -> Array:
    prompt = _ids("the prompt", token)
    if not len(prompt):
        raise ValueError("the prompt is empty; give at least one id, such as the model's start id")
    outside = (prompt < 0) | (prompt >= (vocabulary or UNLIMITED))
    if outside.any():
        place, upper = int(outside.argmax()), f"to {vocabulary - 1:,}" if vocabulary else "up"
        raise ValueError(
            f"id {prompt[place]:,} at place {place} of the prompt is outside the vocabulary, "
            f"whose ids are from 0 {upper}; use the model's own tokeniser"
        )
    return prompt
