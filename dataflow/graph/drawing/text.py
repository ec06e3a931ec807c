"""A picture as Mermaid or DOT. Names are escaped, so that they stay text in both."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from dataflow.graph.drawing.picture import FILLS, Arrow, Box, Picture, Vertex


def to_mermaid(picture: Picture) -> str:
    styles = (f"classDef {kind}_kind fill:{fill},color:#111" for kind, fill in FILLS.items())
    lines = [*_mermaid_members(picture.root), *map(_mermaid_arrow, picture.arrows), *styles]
    return "\n".join(["flowchart TD", *_indented(lines), ""])


def _mermaid_members(box: Box) -> Iterator[str]:
    for member in box.members:
        if isinstance(member, Vertex):
            text = _mermaid_text(*member.lines)
            shape = f"([{text}])" if member.kind == "port" else f"[{text}]"
            yield f"{member.key}{shape}:::{member.kind}_kind"
        else:
            yield f"subgraph box_{member.key} [{_mermaid_text(member.title)}]"
            yield from _indented(_mermaid_members(member))
            yield "end"


def _mermaid_arrow(arrow: Arrow) -> str:
    link = "-.->" if arrow.initial or arrow.is_dotted else "-->"
    caption = f"|{_mermaid_text(arrow.caption)}|" if arrow.initial else ""
    return f"{arrow.source.key} {link}{caption} {arrow.target.key}"


def _mermaid_text(*lines: str) -> str:
    def escaped(line: str) -> str:
        return re.sub(r"[^\w ,.?\[\]-]|\b_|_\b", lambda found: f"#{ord(found[0])};", line)

    return '"' + "<br/>".join(map(escaped, lines)) + '"'


def to_dot(picture: Picture) -> str:
    defaults = [
        'graph [fontname="Helvetica", fontsize=11, labeljust=l, style=rounded, color="#888888"]',
        'node [fontname="Helvetica", fontsize=10, shape=box, style=filled]',
        'edge [fontname="Helvetica", fontsize=9]',
    ]
    lines = [*defaults, *_dot_members(picture.root), *map(_dot_arrow, picture.arrows)]
    return "\n".join([f"digraph {_dot_text(picture.root.title)} {{", *_indented(lines), "}", ""])


def _dot_members(box: Box) -> Iterator[str]:
    for member in box.members:
        if isinstance(member, Vertex):
            style = ', style="filled,rounded"' if member.kind == "port" else ""
            label = _dot_text(*member.lines)
            yield f'{member.key} [label={label}, fillcolor="{FILLS[member.kind]}"{style}]'
        else:
            yield f"subgraph cluster_{member.key} {{"
            yield from _indented([f"label={_dot_text(member.title)}", *_dot_members(member)])
            yield "}"


def _dot_arrow(arrow: Arrow) -> str:
    edge = f"{arrow.source.key} -> {arrow.target.key}"
    if arrow.initial:
        return f"{edge} [label={_dot_text(arrow.caption)}, style=dashed, constraint=false]"
    return f"{edge} [style=dotted]" if arrow.is_dotted else edge


def _dot_text(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
