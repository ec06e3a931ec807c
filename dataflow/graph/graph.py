"""The graph. Its bases hold its ports, answer queries and make edits, in that order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from dataflow.graph.join import Joins
from dataflow.graph.ports import INPUT, LOOPS, PARAMETER
from dataflow.lazy import LazyModule

if TYPE_CHECKING:
    from dataflow.graph import drawing, pickling
else:
    drawing = LazyModule("dataflow.graph.drawing")
    pickling = LazyModule("dataflow.graph.pickling")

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

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        try:
            return pickling.loads, (pickling.dumps(self),)
        except Exception as error:
            raise TypeError(
                f"cannot pickle graph {self.name!r}: {error}; make locks, files and connections "
                "in a class node's `open`, or use df.save, and give df.load the Python nodes"
            ) from error

    def _repr_svg_(self) -> str | None:
        return drawing.for_notebook(self)
