"""Find a class by its name, among those that are defined already. Nothing is imported."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

Classes: TypeAlias = dict[str, list[type]]
"""Every class by its qualified name. It starts empty, and is filled when it is first needed."""


def classes_named(base: type, module: str, name: str, index: Classes | None = None) -> list[type]:
    """The subclasses of `base` that a stored name may mean, likeliest first.

    A class that its module still holds is the only one. Otherwise it was defined in a function, or
    in a script, whose module is `__main__` in one process and has a name in another.
    """
    held: Any = sys.modules.get(module)
    for part in name.split("."):
        held = getattr(held, "__dict__", {}).get(part)  # a module's __getattr__ may import
    if isinstance(held, type) and issubclass(held, base):
        return [held]
    index = {} if index is None else index
    if not index:
        _fill(index, base)
    found = [
        cls
        for cls in reversed(index.get(name, ()))
        if cls.__module__ in (module, "__main__") or module == "__main__"
    ]
    return sorted(found, key=lambda cls: cls.__module__ != module)


def _fill(index: Classes, base: type) -> None:
    frontier, seen = [base], {id(base)}
    for cls in frontier:
        index.setdefault(cls.__qualname__, []).append(cls)
        children: list[type] = type.__subclasses__(cls)
        fresh = [each for each in children if id(each) not in seen]
        seen.update(map(id, fresh))
        frontier += fresh
