"""What a replay found."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from dataflow.errors import StreamFailure


@attrs.frozen(eq=False)
class Divergence:
    node: str
    """The first node that differs. For a native region, the node whose value leaves it."""
    firing: int
    """The node's first firing that differs, counted from 0."""
    reason: str
    """How it differs."""
    output: str | None = None
    """The first graph output that differs, if one does."""
    index: int | None = None
    """The number of the output's first token that differs."""
    expected: Any = None
    """That token as it was recorded."""
    actual: Any = None
    """That token as it was replayed."""
    difference: float | None = None
    """The largest absolute difference, if the two tokens differ only in their numbers."""

    def __str__(self) -> str:
        lines = [f"node {self.node!r} differs at firing {self.firing}: {self.reason}"]
        if self.output is not None:
            by = "" if self.difference is None else f", by up to {self.difference:.3g}"
            lines.append(f"output {self.output!r} first differs at token {self.index}{by}")
            lines += (f"  expected {brief(self.expected)}", f"  actual   {brief(self.actual)}")
        return "\n".join(lines)


@attrs.frozen(eq=False)
class Report:
    outputs: dict[str, list[Any]]
    """All that the replay gave, unless `keep_outputs` was false."""
    error: StreamFailure | None
    """The replay's failure. One that was recorded happens again, and is no divergence."""
    divergence: Divergence | None
    """Where the replay first differs, if it does."""
    cut_short: bool
    """The file ends before its stream did, and was replayed up to its last whole record."""
    same_program: bool
    """Whether the graph, its constants and its nodes' source are those that were recorded."""
    compared: int
    """How many output tokens were compared."""
    _lost: str | None = attrs.field(repr=False)
    """Why a recording of this replay would lack some of the recorded results, if it would."""

    @property
    def matches(self) -> bool:
        """Whether the replay did all that was recorded, and nothing else."""
        return self.divergence is None

    def __str__(self) -> str:
        lines = [
            f"the replay matches, over {self.compared} output tokens"
            if self.divergence is None
            else str(self.divergence)
        ]
        if self.error is not None:
            lines.append(f"it fails{' as recorded' if self.matches else ''}: {self.error}")
        if self.cut_short:
            lines.append("the recording was cut short, and was replayed as far as it goes")
        if not self.same_program:
            lines.append("the program is not the one that was recorded")
        return "\n".join(lines)


def brief(token: Any) -> str:
    with np.printoptions(threshold=8, edgeitems=3):
        text = " ".join(repr(token).split())
    return text if len(text) <= 200 else f"{text[:200]}..."
