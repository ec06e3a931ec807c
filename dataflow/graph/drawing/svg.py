"""A picture as a self-contained SVG image."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from dataflow.graph.drawing.layout import LINE_HEIGHT, PADDING, TITLE_HEIGHT, Arrangement, Rectangle
from dataflow.graph.drawing.picture import FILLS, Arrow, Picture, Vertex

_BEND = 16
_MOST_DOTS = 3
_INK, _BACK_INK = "#555555", "#b25e00"

Point = tuple[float, float]


def to_svg(picture: Picture) -> str:
    layout = Arrangement(picture)
    page = layout.frames[picture.root]
    size = f'width="{page.width:.0f}" height="{page.height:.0f}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {page.width:.0f} '
        f'{page.height:.0f}" font-family="monospace" font-size="11">',
        f'<rect {size} fill="#ffffff"/>',
    ]
    for box in layout.boxes:
        frame = layout.frames[box]
        if box is not picture.root:
            parts.append(_rectangle(frame, 8, 'fill="#5b4b9b" fill-opacity="0.05" stroke="#999"'))
        parts.append(
            _text(box.title, frame.x + PADDING, frame.y + TITLE_HEIGHT, 'font-weight="bold"')
        )
    for arrow in picture.arrows:
        parts += _arrow(arrow, layout)
    for vertex in picture.vertices:
        parts += _vertex(vertex, layout.frames[vertex])
    return "\n".join([*parts, "</svg>", ""])


def _vertex(vertex: Vertex, frame: Rectangle) -> Iterator[str]:
    radius = 12 if vertex.kind == "port" else 3
    yield _rectangle(frame, radius, f'fill="{FILLS[vertex.kind]}" stroke="{_INK}"')
    for number, line in enumerate(vertex.lines):
        style = f'text-anchor="middle" fill="{"#666666" if number else "#111111"}"'
        yield _text(line, frame.middle, frame.y + LINE_HEIGHT * (number + 1) + 1, style)


def _arrow(arrow: Arrow, layout: Arrangement) -> Iterator[str]:
    source, target = layout.frames[arrow.source], layout.frames[arrow.target]
    gaps = layout.gaps[arrow]
    if source is target:
        gaps = [Rectangle(0, source.height, source.x + source.width + PADDING / 2, source.y)]
    rises = bool(gaps) and gaps[-1].y + gaps[-1].height > source.y >= target.y
    start, end = (source.middle, source.y + source.height), (target.middle, target.y - 6)
    route = f"M{_pair(start)}"
    here, heading = start, 1
    for gap in reversed(gaps) if rises else gaps:
        entry, leaving = (gap.y + gap.height, gap.y) if rises else (gap.y, gap.y + gap.height)
        route += _curve(here, heading, (gap.x, entry), -1 if rises else 1) + f" V{leaving:.0f}"
        here, heading = (gap.x, leaving), -1 if rises else 1
    route += _curve(here, heading, end, 1)
    ink = _BACK_INK if arrow.initial else _INK
    dashes = "5 3" if arrow.initial else "1 3" if arrow.is_dotted else "none"
    yield f'<path d="{route}" fill="none" stroke="{ink}" stroke-dasharray="{dashes}"/>'
    yield f'<path d="M{_pair(end)} h-3.5 l3.5,6 l3.5,-6 z" fill="{ink}"/>'
    if arrow.initial:
        halfway = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2
        yield from _tokens(arrow, (gaps[0].x, gaps[0].y + gaps[0].height / 2) if gaps else halfway)


def _curve(start: Point, leaving: int, end: Point, arriving: int) -> str:
    """Headings are 1 for down and -1 for up."""
    bend = max(_BEND, abs(end[1] - start[1]) / 2) if leaving == arriving else _BEND
    handles = (start[0], start[1] + leaving * bend), (end[0], end[1] - arriving * bend)
    return f" C{' '.join(map(_pair, (*handles, end)))}"


def _tokens(arrow: Arrow, place: Point) -> Iterator[str]:
    (x, y), dots = place, min(arrow.initial, _MOST_DOTS)
    for dot in range(dots):
        centre = y + 9 * (dot - (dots - 1) / 2)
        yield f'<circle cx="{x:.0f}" cy="{centre:.0f}" r="4" fill="{_BACK_INK}"/>'
    yield _text(arrow.caption, x + 7, y + 3, f'font-size="10" fill="{_BACK_INK}"')


def _rectangle(frame: Rectangle, radius: int, style: str) -> str:
    return (
        f'<rect x="{frame.x:.0f}" y="{frame.y:.0f}" width="{frame.width:.0f}" '
        f'height="{frame.height:.0f}" rx="{radius}" {style}/>'
    )


def _text(text: str, x: float, y: float, style: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _pair(point: Point) -> str:
    return f"{point[0]:.0f},{point[1]:.0f}"
