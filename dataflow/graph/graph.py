"""The graph. Its bases hold its ports, answer queries and make edits, in that order."""

from __future__ import annotations

from dataflow.errors import GraphError, choices
from dataflow.graph.draw_svg import to_svg
from dataflow.graph.draw_text import to_dot, to_mermaid
from dataflow.graph.join import Joins
from dataflow.graph.picture import picture_of
from dataflow.graph.ports import INPUT, LOOPS, PARAMETER
from dataflow.graph.types import declare_count

__all__ = ["FORMATS", "INPUT", "LOOPS", "PARAMETER", "Graph"]

FORMATS = {"svg": to_svg, "mermaid": to_mermaid, "dot": to_dot}
_NOTEBOOK_DEPTHS = (None, 3, 2, 1, 0)
_NOTEBOOK_VERTICES = 400


class Graph(Joins):
    """An editable description of a computation over streams of tokens.

    `loop="asyncio"` declares that its async nodes await asyncio libraries, and `"trio"` trio's.
    """

    def draw(self, format: str = "svg", *, depth: int | None = None) -> str:
        """The text of an `"svg"`, `"mermaid"` or `"dot"` drawing.

        Meta-operators and bodies are boxes, down to `depth` levels. Deeper ones are single nodes.
        """
        if format not in FORMATS:
            raise GraphError(f"draw: there is no format {format!r}; {choices(format, FORMATS)}")
        if depth is not None:
            declare_count("draw: depth=", depth, least=0)
        return FORMATS[format](picture_of(self, depth))

    def _repr_svg_(self) -> str | None:
        """For notebooks: the most detail that can still be read."""
        for depth in _NOTEBOOK_DEPTHS:
            if len((picture := picture_of(self, depth)).vertices) <= _NOTEBOOK_VERTICES:
                return to_svg(picture)
        return None
