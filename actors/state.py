"""The declared state of one instance of a class: its own from the start, and copied whole."""

from __future__ import annotations

import copy
import functools
import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.actors.values import is_atom, is_other


class DeclaredState:
    """`given` is what the instance was handed to share: its settings and its stream's context."""

    def __init__(self, instance: Any, names: Sequence[str], given: Sequence[Any]) -> None:
        self._instance, self._names, self._given = instance, names, given

    def read(self) -> dict[str, Any]:
        """The attributes themselves, and no copies."""
        return {name: getattr(self._instance, name) for name in self._names}

    def write(self, state: Mapping[str, Any]) -> None:
        for name, value in self.copy(state).items():
            setattr(self._instance, name, value)

    def unshare(self) -> None:
        """Replace the state with a copy, if anything outside the instance can reach into it.

        It may have come from a setting, a class attribute, a default or a global. State that the
        instance made for itself is left alone, since its other attributes may be views of it.
        """
        if not self._names:
            return
        private = _private_to(self._instance)
        found = {n: getattr(self._instance, n) for n in self._names if hasattr(self._instance, n)}
        if any(id(p) not in private and not isinstance(p, tuple) for p in _parts(found.values())):
            self.write(found)

    def copy(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """One copy of all the attributes, so that what they share with each other stays shared.

        An object that is no plain data stays as it is if it cannot be copied, as a lock cannot, or
        if the instance was given it and keeps it inside an attribute.
        """
        memo: dict[int, Any] = {id(self._instance): self._instance}
        parts = list(_parts(state.values()))
        _copy_views(parts, memo)
        if others := [part for part in parts if is_other(part)]:
            lent = {id(part) for part in _parts(self._given, enter=self._given)}
            lent -= set(map(id, state.values()))
            memo |= {id(other): other for other in others if id(other) in lent}
            for other in others:
                _try_copy(other, memo)
        return copy.deepcopy(dict(state), memo)


def _try_copy(other: Any, memo: dict[int, Any]) -> None:
    trial = dict(memo)
    try:
        copy.deepcopy(other, trial)
    except (TypeError, RuntimeError, copy.Error):
        memo[id(other)] = other
    else:
        memo |= trial


def _copy_views(parts: Sequence[Any], memo: dict[int, Any]) -> None:
    """Arrays that look into one buffer get one copy of it."""
    families: dict[int, list[Any]] = {}
    for part in parts:
        if type(part) is np.ndarray and not part.dtype.hasobject:
            families.setdefault(id(_owner(part)), []).append(part)
    for family in families.values():
        owner = _owner(family[0])
        if len(family) > 1 and (owner.flags.c_contiguous or owner.flags.f_contiguous):
            twin = memo[id(owner)] = owner.copy(order="K")
            for view in (view for view in family if view is not owner and view.size):
                offset = view.ctypes.data - owner.ctypes.data
                flat = twin.ravel(order="K")
                memo[id(view)] = np.ndarray(view.shape, view.dtype, flat, offset, view.strides)


def _owner(view: Any) -> Any:
    return view.base if type(view.base) is np.ndarray else view


def _parts(values: Iterable[Any], enter: Sequence[Any] = ()) -> Iterator[Any]:
    """Each object that can change, in these values or in the plain data that they hold."""
    seen, frontier, entered = set(), list(values), set(map(id, enter))
    while frontier:
        part = frontier.pop()
        if not (is_atom(part) or id(part) in seen):
            seen.add(id(part))
            yield part
            if id(part) in entered or not is_other(part):
                frontier += gc.get_referents(part)


def _private_to(instance: Any) -> set[int]:
    """The ids of the objects that can be reached only through this one.

    An object is private once all the references that Python counts for it are found in private
    objects. So the search never enters what is shared, and costs no more than the instance holds.
    """
    found: Counter[int] = Counter()
    private, frontier = set(), [instance]
    while frontier:
        for child, outside in _children(frontier.pop(), found):
            if outside == _references_of_the_search():
                private.add(id(child))
                frontier.append(child)
    return private


def _children(parent: Any, found: Counter[int]) -> list[tuple[Any, int]]:
    """What `parent` refers to, each with its count of the references that are not yet found."""
    referents = [parent.base] if isinstance(parent, np.ndarray) else gc.get_referents(parent)
    found.update(map(id, referents))
    distinct = dict(zip(map(id, referents), referents, strict=True))
    del referents
    return [(child, sys.getrefcount(child) - found[key]) for key, child in distinct.items()]


@functools.cache
def _references_of_the_search() -> int:
    ((_, count),) = _children([[]], Counter())
    return count
