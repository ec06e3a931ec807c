"""Where a picture's parts go, so that an SVG needs no other program.

Each box is laid out by itself, inner ones first, as rows from top to bottom. An arrow belongs to
the innermost box that holds both its ends. Where it skips a row there, it gets a gap in that row.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence

import attrs

from dataflow.graph.drawing.picture import Arrow, Box, Picture, Vertex

LINE_HEIGHT, PADDING, TITLE_HEIGHT = 14, 14, 16
_CHARACTER_WIDTH = 6.7
_ROW_GAP, _COLUMN_GAP = 34, 18
_CAPTION_WIDTH = 110
_SWEEPS = 3

Member = Vertex | Box


@attrs.define(eq=False)
class Rectangle:
    """A rectangle, given by its top left corner."""

    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0

    @property
    def middle(self) -> float:
        return self.x + self.width / 2


class Arrangement:
    def __init__(self, picture: Picture) -> None:
        self.frames: dict[Member, Rectangle] = {}
        self.gaps: dict[Arrow, list[Rectangle]] = {arrow: [] for arrow in picture.arrows}
        """The gaps that each arrow passes through, from the top down."""
        self._contents: dict[Box, list[Rectangle]] = {}
        self._crossing: dict[Box, list[tuple[Arrow, Member, Member]]] = {}
        boxes, trails = [picture.root], dict[Member, list[Member]]({picture.root: [picture.root]})
        for box in boxes:
            trails |= {member: [*trails[box], member] for member in box.members}
            boxes += (member for member in box.members if isinstance(member, Box))
        for arrow in picture.arrows:
            self._assign(arrow, trails[arrow.source], trails[arrow.target])
        self.frames |= {vertex: _measure(vertex) for vertex in picture.vertices}
        for box in reversed(boxes):
            self.frames[box] = self._arrange(box)
        for box in boxes:
            for frame in self._contents[box]:
                frame.x, frame.y = frame.x + self.frames[box].x, frame.y + self.frames[box].y
        self.boxes = boxes

    def _assign(self, arrow: Arrow, source: list[Member], target: list[Member]) -> None:
        for box, one, other in zip(source, source[1:], target[1:], strict=False):
            if one is not other:
                assert isinstance(box, Box)
                self._crossing.setdefault(box, []).append((arrow, one, other))
                return

    def _arrange(self, box: Box) -> Rectangle:
        crossing = self._crossing.get(box, [])
        ranks = _rank(box.members, [(a, b) for arrow, a, b in crossing if not arrow.initial])
        rows: list[list[Rectangle]] = [[] for _ in range(max(ranks.values(), default=0) + 1)]
        for member in box.members:
            rows[ranks[member]].append(self.frames[member])
        links: list[tuple[Rectangle, Rectangle]] = []
        for arrow, *ends in crossing:
            upper, lower = sorted(ends, key=ranks.__getitem__)
            # An arrow that goes up also needs a way round its own ends.
            rises = ranks[ends[0]] >= ranks[ends[1]]
            for row in rows[ranks[upper] + (not rises) : ranks[lower] + rises]:
                row.append(
                    Rectangle(_CAPTION_WIDTH if arrow.initial and not self.gaps[arrow] else 0)
                )
                self.gaps[arrow].append(row[-1])
            links += itertools.pairwise([self.frames[upper], *self.gaps[arrow], self.frames[lower]])
        self._contents[box] = [frame for row in rows for frame in row]
        width = _place_columns(rows, links)
        least = _CHARACTER_WIDTH * len(box.title)
        return Rectangle(max(width, least) + 2 * PADDING, _place_rows(rows) + PADDING)


def _measure(vertex: Vertex) -> Rectangle:
    width = _CHARACTER_WIDTH * max(map(len, vertex.lines), default=1) + PADDING
    return Rectangle(width, LINE_HEIGHT * len(vertex.lines) + 10)


def _rank(members: Sequence[Member], edges: Sequence[tuple[Member, Member]]) -> dict[Member, int]:
    """Rows such that edges point down. Where boxes feed each other, the earlier one is higher."""
    sources: dict[Member, list[Member]] = {member: [] for member in members}
    targets: dict[Member, list[Member]] = {member: [] for member in members}
    for source, target in edges:
        sources[target].append(source)
        targets[source].append(target)
    ranks: dict[Member, int] = {}
    for start in members:
        trail = {start: iter(sources[start])} if start not in ranks else {}
        while trail:
            member, rest = next(reversed(trail.items()))
            due = next((each for each in rest if each not in ranks and each not in trail), None)
            if due is None:
                ranks[member] = 1 + max((ranks.get(s, -1) for s in sources[member]), default=-1)
                trail.popitem()
            else:
                trail[due] = iter(sources[due])
    for member in members:
        if targets[member] and not sources[member]:
            ranks[member] = min(ranks[target] for target in targets[member]) - 1
    return ranks


def _place_columns(
    rows: list[list[Rectangle]], links: Sequence[tuple[Rectangle, Rectangle]]
) -> float:
    """Sweep down and up, moving each frame towards the frames that it is linked to."""
    above: dict[Rectangle, list[Rectangle]] = {}
    below: dict[Rectangle, list[Rectangle]] = {}
    for upper, lower in links:
        above.setdefault(lower, []).append(upper)
        below.setdefault(upper, []).append(lower)
    for row in rows:
        _pack(row, dict.fromkeys(row, 0.0))
    for ordered, linked in [(rows, above), (rows[::-1], below)] * _SWEEPS + [(rows, above)]:
        for row in ordered:
            _pack(row, {f: statistics.fmean(n.middle for n in linked.get(f, [f])) for f in row})
    frames = [frame for row in rows for frame in row]
    left = min((frame.x for frame in frames), default=0)
    for frame in frames:
        frame.x += PADDING - left
    return max((frame.x + frame.width - PADDING for frame in frames), default=0)


def _pack(row: list[Rectangle], wanted: dict[Rectangle, float]) -> None:
    """Put frames as near their wanted middles as they can be. Those that collide move as one."""
    row.sort(key=wanted.__getitem__)
    starts = [0.0, *itertools.accumulate(frame.width + _COLUMN_GAP for frame in row)]
    runs: list[tuple[float, int]] = []
    for frame, start in zip(row, starts, strict=False):
        shift, count = wanted[frame] - frame.width / 2 - start, 1
        while runs and runs[-1][0] > shift:
            other, more = runs.pop()
            shift, count = (shift * count + other * more) / (count + more), count + more
        runs.append((shift, count))
    shifts = (shift for shift, count in runs for _ in range(count))
    for frame, start, shift in zip(row, starts, shifts, strict=False):
        frame.x = start + shift


def _place_rows(rows: Sequence[Sequence[Rectangle]]) -> float:
    top = TITLE_HEIGHT + PADDING
    bottom = y = float(top)
    for row in rows:
        height = max((frame.height for frame in row), default=0)
        for frame in row:
            frame.height = frame.height or height
            frame.y = y + (height - frame.height) / 2
        bottom = y + height
        y = bottom + _ROW_GAP
    return bottom
