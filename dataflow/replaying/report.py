"""What a replay found."""

from __future__ import annotations

from typing import Any

import attrs

from dataflow.errors import StreamFailure
from dataflow.streams.codec import brief

_MOST_NAMES = 12


@attrs.frozen(eq=False)
class Divergence:
    node: str
    """The first node that differs. For a native region, the node whose value leaves it."""
    firing: int
    """The node's first firing that differs, counted from 0."""
    reason: str
    """How it differs."""
    inputs: list[Any] | None = None
    """The tokens that this firing took in the replay, port by port, if it took place."""
    outputs: list[Any] | None = None
    """The tokens that it gave."""
    effects: tuple[str, ...] = ()
    """What the outside world would see of it, in words."""
    output: str | None = None
    """The first graph output that differs, if one does."""
    index: int | None = None
    """The number of the output's first token that differs."""
    expected: Any = None
    """That token as it was recorded. If no output differs, an impure node's input that does."""
    actual: Any = None
    """That token as it was replayed."""
    difference: float | None = None
    """The largest absolute difference, if the two tokens differ only in their numbers."""

    def __str__(self) -> str:
        lines = [f"node {self.node!r} differs at firing {self.firing}: {self.reason}"]
        for verb, tokens in (("took", self.inputs), ("gave", self.outputs)):
            if tokens is not None:
                lines.append(f"  it {verb} {_listed(list(map(brief, tokens))) or 'nothing'}")
        return "\n".join([*lines, *self.effects])


@attrs.frozen(eq=False)
class ReplayReport:
    outputs: dict[str, list[Any]]
    """All that the replay gave, unless `keep_outputs` was false."""
    error: StreamFailure | None
    """The replay's failure. One that was recorded happens again, and is no divergence."""
    divergence: Divergence | None
    """Where the replay first differs, if it does."""
    mended: bool
    """It gets past a recorded failure, and differs in nothing else."""
    stale: str | None
    """Why the recording cannot be rewritten for this program, if it cannot."""
    cut_short: bool
    """The file ends before its stream did, and was replayed up to its last whole record."""
    same_program: bool
    """Whether the graph, its constants and its nodes' source are those that were recorded."""
    compared: int
    """How many output tokens were compared. Copies of recorded results do not count."""
    requests: int
    """How many calls of impure nodes and sinks had their inputs compared."""
    not_run: list[str]
    """The nodes whose code was not run."""
    unchecked: list[str]
    """The values between nodes, and the nodes' inputs, whose digests could not be checked."""
    notes: list[str]
    """What else a reader should know, such as a tolerance that was not asked for."""

    @property
    def matches(self) -> bool:
        """Whether a live run would give the recorded outputs, make the same calls and end alike."""
        return self.divergence is None

    def __str__(self) -> str:
        extent = f"over {self.compared} output tokens"
        extent += f" and the inputs of {self.requests} calls" if self.requests else ""
        lines = [f"the replay matches, {extent}" if self.matches else str(self.divergence)]
        if self.mended:
            lines.append(f"all that came before is the same, {extent}")
        if self.error is not None:
            lines.append(f"it fails{' as recorded' if self.matches else ''}: {self.error}")
        if self.not_run:
            lines.append(f"not run: {_listed(list(map(repr, self.not_run)))}")
        if self.unchecked:
            lines.append(f"digests unchecked: {_listed(list(map(repr, self.unchecked)))}")
        lines += self.notes
        if self.cut_short:
            lines.append("the recording was cut short, and was replayed as far as it goes")
        if not self.same_program:
            lines.append("the program is not the one that was recorded")
        return "\n".join(lines)


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_NAMES
    return ", ".join(items[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
