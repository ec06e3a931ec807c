"""Node paths. A meta-operator's call is a scope, and a path lists the scopes around a node."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path

import attrs

from dataflow.errors import GraphError

_OUR_FILES = (
    str(Path(__file__).parent.parent) + os.sep,
    "<attrs generated methods dataflow.",
    contextlib.__file__,
)
_COMMAND_FILES = os.path.join(os.path.dirname(os.path.dirname(__file__)), "cli", "")


@attrs.define(eq=False)
class Namespace:
    """The names taken at one level of a graph."""

    taken: set[str] = attrs.Factory(set)
    suffixes: dict[str, int] = attrs.Factory(dict)

    def check(self, label: Label) -> None:
        if label.chosen and label.name in self.taken:
            raise GraphError(
                f"there is already a node named {label.name!r} here ({label.origin}); "
                "give each node its own name="
            )

    def admit(self, label: Label) -> None:
        """Take the label's name, numbering it if the user did not choose it."""
        self.check(label)
        stem = label.name
        while label.name in self.taken:
            self.suffixes[stem] = self.suffixes.get(stem, 0) + 1
            label.name = f"{stem}_{self.suffixes[stem]}"
        self.taken.add(label.name)

    def give_back_number(self, stem: str, label: Label) -> None:
        """A call that failed must not change the next one's name, since it may be tried again."""
        if label.name == f"{stem}_{self.suffixes.get(stem)}":
            self.suffixes[stem] -= 1

    def admit_all(self, labels: Iterable[Label]) -> None:
        for label in sorted(labels, key=lambda label: not label.chosen):
            self.admit(label)


@attrs.define(eq=False)
class Label:
    """The name of a node or of a meta-operator's call, and the user's line that made it."""

    name: str
    chosen: bool
    origin: str
    scope: NameScope | None

    @property
    def lineage(self) -> list[Label]:
        """The labels of the scopes around this one, outermost first, and then this one."""
        labels = [self]
        while (scope := labels[-1].scope) is not None:
            labels.append(scope.label)
        return labels[::-1]

    @property
    def outermost(self) -> Label:
        label = self
        while label.scope is not None:
            label = label.scope.label
        return label

    @property
    def path(self) -> str:
        path, scope = self.name, self.scope
        while scope is not None:
            path, scope = f"{scope.label.name}/{path}", scope.label.scope
        return path


@attrs.define(eq=False)
class NameScope:
    """One call of a meta-operator."""

    label: Label
    names: Namespace = attrs.Factory(Namespace)


CURRENT_SCOPE: ContextVar[NameScope | None] = ContextVar("scope", default=None)


def new_label(default: str, name: str | None) -> Label:
    """A label in the current scope. At the top level, its name is settled by the graph it joins."""
    if name is not None:
        check_name(default, name)
    label = Label(name or default, name is not None, user_line(), CURRENT_SCOPE.get())
    if label.scope is not None:
        label.scope.names.admit(label)
    return label


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise GraphError(
            f"{what}: name= must be a non-empty string without '/', got {name!r} ({user_line()})"
        )


def user_line() -> str:
    level = frames_to_user() - 1
    frame = sys._getframe(level)
    if level and sys._getframe(level - 1).f_code.co_filename.startswith(_COMMAND_FILES):
        return "the command line"
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def frames_to_user() -> int:
    """The `stacklevel` of the nearest caller outside this package, seen from the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OUR_FILES):
        frame, level = frame.f_back, level + 1
    return level


def printable(text: object) -> str:
    """A user's text for a terminal or a drawing: control characters are written as escapes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))
