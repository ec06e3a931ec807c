"""Decide which of today's nodes stands for which recorded one, and which of them are not called."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping

import attrs

from dataflow.compiler.plan import Plan
from dataflow.flow.definition import is_recorded
from dataflow.recording.header import Header, versions
from dataflow.recording.signatures import Signature, definition_of, signatures, single_nodes


@attrs.frozen
class Matching:
    scripted: Collection[str]
    """The nodes that give their recorded results."""
    renamed: Mapping[str, str] = {}
    """By today's path, the recorded one, where they differ."""
    then: Mapping[str, Signature] = {}
    """The recorded signatures, by today's path."""
    now: Mapping[str, Signature] = {}
    has_same_python: bool = True
    """Whether the digests of their code can be compared."""

    def recorded_path(self, path: str) -> str | None:
        """None for a new node that has the name which a renamed one had."""
        return self.renamed.get(path, None if path in self.renamed.values() else path)

    def present_path(self, path: str) -> str:
        return next((new for new, old in self.renamed.items() if old == path), path)

    def has_changed(self, path: str, part: str) -> bool:
        """Whether this digest of a node's code is known to differ."""
        is_known = self.has_same_python and path in self.then and path in self.now
        return is_known and getattr(self.then[path], part) != getattr(self.now[path], part)

    def changed_setting(self, path: str) -> str | None:
        """One that was given then and is now, and is no longer the same."""
        if path not in self.then or path not in self.now:
            return None
        old, new = self.then[path].arguments, self.now[path].arguments
        changed = (name for name in old if old[name] and new.get(name, 0) not in (0, old[name]))
        return next(changed, None)


def match(plan: Plan, header: Header, live: Collection[str]) -> Matching:
    nodes, now, then = single_nodes(plan), signatures(plan), header.signatures or {}
    has_results = {track.nodes[0] for track in header.tracks if track.recorded}
    ran = {path for track in header.tracks if not track.recorded for path in track.nodes}
    # Adding or removing retries changes how a node is called, and not whether its code is pure.
    still_pure = {path for path in now if now[path].only_supervised and path in ran}
    still_impure = {
        path
        for path in (has_results & then.keys() & nodes.keys()) - now.keys()
        if then[path].only_supervised
        and (definition := definition_of(nodes[path])) is not None
        and definition.pure is None
    }
    renamed = _renamed({path: each for path, each in then.items() if path not in still_impure}, now)
    still_pure -= renamed.keys()
    scripted = ({path for path in now if is_recorded(nodes[path])} - still_pure) | still_impure
    present = {old: new for new, old in renamed.items()}
    return Matching(
        scripted.difference(live),
        renamed,
        {present.get(path, path): each for path, each in then.items()},
        now,
        _minor(header.versions.get("python", "")) == _minor(versions()["python"]),
    )


def _renamed(then: Mapping[str, Signature], now: Mapping[str, Signature]) -> dict[str, str]:
    """Pair the nodes that only one side has, if they have the same code."""
    gone = [path for path in then if path not in now]
    renamed: dict[str, str] = {}
    likenesses: list[Callable[[Signature], Hashable]] = [
        lambda each: (each.code, tuple(each.reads)),
        lambda each: (each.code, len(each.reads)),
    ]
    for likeness in likenesses:
        for path in (path for path in now if path not in then and path not in renamed):
            if old := next((o for o in gone if likeness(then[o]) == likeness(now[path])), None):
                gone.remove(old)
                renamed[path] = old
    return renamed


def _minor(version: str) -> list[str]:
    return version.split(".")[:2]
