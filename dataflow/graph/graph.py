"""The graph. Its bases hold its ports, answer queries and make edits, in that order."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn, Self, SupportsIndex

from dataflow.graph.join import Joins
from dataflow.graph.ports import INPUT, LOOPS, PARAMETER
from dataflow.lazy import LazyModule

if TYPE_CHECKING:
    from dataflow.graph import drawing
else:
    drawing = LazyModule("dataflow.graph.drawing")

__all__ = ["INPUT", "LOOPS", "PARAMETER", "Graph"]


class Graph(Joins):
    """An editable description of a computation over streams of tokens.

    `loop="asyncio"` declares that its async nodes await asyncio libraries, and `"trio"` trio's.
    """

    def draw(self, format: str = "svg", *, depth: int | None = None) -> str:
        """The text of an `"svg"`, `"mermaid"` or `"dot"` drawing.

        Meta-operators and bodies are boxes, down to `depth` levels. Deeper ones are single nodes.
        """
        return drawing.draw(self, format, depth)

    def __copy__(self) -> Self:
        return self.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise TypeError(
            f"cannot pickle graph {self.name!r}, or a program of it; write the graph with "
            "df.save(graph, path), and in the other process use df.compile(df.load(path))"
        )

    def _repr_svg_(self) -> str | None:
        return drawing.for_notebook(self)
