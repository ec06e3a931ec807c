"""Operands and results may be nested in tuples and dicts. A node sees them as one flat list."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from dataflow.graph.node import Value


class _Placeholder:
    def __repr__(self) -> str:
        return "value"


LEAF = _Placeholder()


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and an outline that has `LEAF` in their places. None holds no leaf."""
    leaves: list[Any] = []
    return leaves, _outline(tree, leaves)


def _outline(tree: Any, leaves: list[Any]) -> Any:
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: _outline(tree[key], leaves) for key in sorted(tree, key=str)}
    if isinstance(tree, tuple) or (isinstance(tree, list) and _holds_values(tree)):
        return _tuple_like(tree, [_outline(branch, leaves) for branch in tree])
    leaves.append(tree)
    return LEAF


def _holds_values(items: Iterable[Any]) -> bool:
    """A list of plain numbers is one constant."""
    return not items or any(
        isinstance(item, Value | dict) or (isinstance(item, list | tuple) and _holds_values(item))
        for item in items
    )


def unflatten(outline: Any, leaves: Iterable[Any]) -> Any:
    return _fill(outline, iter(leaves))


def _fill(outline: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(outline, dict):
        return {key: _fill(branch, leaves) for key, branch in outline.items()}
    if isinstance(outline, tuple):
        return _tuple_like(outline, [_fill(branch, leaves) for branch in outline])
    return None if outline is None else next(leaves)


def _tuple_like(model: Any, items: list[Any]) -> Any:
    return model._make(items) if hasattr(model, "_make") else tuple(items)
