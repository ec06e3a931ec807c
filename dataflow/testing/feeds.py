"""A graph and its feeds, in a form that a check can run many times."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dataflow.errors import InputError
from dataflow.graph.graph import Graph
from dataflow.program import Program, compile


def compiled(graph: Program | Graph) -> Program:
    return graph if isinstance(graph, Program) else compile(graph)


def listed_feeds(feeds: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    if not isinstance(feeds, Mapping):
        raise InputError(f"expected a dict of tokens by input name, got {type(feeds).__name__}")
    for name, tokens in feeds.items():
        if isinstance(tokens, np.ndarray | bytes) or not isinstance(tokens, Iterable):
            raise InputError(
                f"input {name!r} takes a list of tokens, got {type(tokens).__name__}; "
                "write [x] or list(x)"
            )
    return {name: list(tokens) for name, tokens in feeds.items()}
