"""A graph as SVG, Mermaid or DOT."""

from __future__ import annotations

from dataflow.errors import GraphError, choices
from dataflow.graph.drawing.picture import picture_of
from dataflow.graph.drawing.svg import to_svg
from dataflow.graph.drawing.text import to_dot, to_mermaid
from dataflow.graph.ports import Ports
from dataflow.graph.types import declare_count

FORMATS = {"svg": to_svg, "mermaid": to_mermaid, "dot": to_dot}
_NOTEBOOK_DEPTHS = (None, 3, 2, 1, 0)
_NOTEBOOK_VERTICES = 400


def draw(graph: Ports, format: str, depth: int | None) -> str:
    if format not in FORMATS:
        raise GraphError(f"draw: there is no format {format!r}; {choices(format, FORMATS)}")
    if depth is not None:
        declare_count("draw: depth=", depth, least=0)
    return FORMATS[format](picture_of(graph, depth))


def for_notebook(graph: Ports) -> str | None:
    """An SVG with the most detail that can still be read."""
    for depth in _NOTEBOOK_DEPTHS:
        if len((picture := picture_of(graph, depth)).vertices) <= _NOTEBOOK_VERTICES:
            return to_svg(picture)
    return None
