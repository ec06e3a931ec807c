"""Results on standard output: printed for a person, or in a file's format for a pipe."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.files.results import ABSENT, JobResults, as_text, is_numeric, numerals, plain
from dataflow.files.write import WRITERS
from dataflow.files.write_audio import interleaver_for
from dataflow.files.write_tables import json_line
from dataflow.graph.names import printable


def print_results(results: JobResults, format_: str | None, prefix: str) -> None:
    """`prefix` tells this job's lines from those of others."""
    if format_ is not None:
        WRITERS[format_](sys.stdout.buffer, results)
    elif results.labels is not None:
        for labels, tokens in results.rows():
            fields = zip((*results.label_names, *results.outputs), (*labels, *tokens), strict=True)
            shown = (
                f"{printable(n)}: {_shown(token)}" for n, token in fields if token is not ABSENT
            )
            sys.stdout.write(f"{printable(prefix)}{'  '.join(shown)}\n")
    else:
        printer = LivePrinter(results, None, prefix, results.streams)
        for stream, tracks in results.streams.items():
            for name, track in tracks.items():
                printer.print_lines(stream, name, track)


class LivePrinter:
    """Writes each token as soon as it comes, which plain text, JSON Lines and raw PCM allow."""

    FORMATS = (None, "jsonl", "raw")

    def __init__(
        self, results: JobResults, format_: str | None, prefix: str, streams: Iterable[str]
    ) -> None:
        self._results, self._format, self._prefix = results, format_, prefix
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._audio = interleaver_for(results, streams) if format_ == "raw" else None

    def add(self, stream: str, outputs: Mapping[str, Sequence[Any]]) -> None:
        split_by = self._results.split_by
        for name in self._results.outputs:
            tokens = list(map(plain, outputs[name]))
            if self._audio is not None:
                runs = (np.asarray(t)[None] if is_numeric(t) else [t] for t in tokens)
                sys.stdout.buffer.writelines(self._audio.add(stream, run) for run in runs)
            elif self._format is not None:
                labels = [] if split_by is None else [(split_by, stream)]
                sys.stdout.buffer.writelines(json_line([*labels, (name, t)]) for t in tokens)
            else:
                self.print_lines(stream, name, tokens)
        sys.stdout.flush()

    def finish(self) -> None:
        if self._audio is not None:
            sys.stdout.buffer.write(self._audio.finish())

    def print_lines(self, stream: str, name: str, tokens: Iterable[Any]) -> None:
        split_by = self._results.split_by
        label = printable(
            self._prefix + ("" if split_by is None else f"{split_by} {stream}: ") + name
        )
        for token in tokens:
            sys.stdout.write(f"{label}[{self._counts[stream, name]}] {_shown(token)}\n")
            self._counts[stream, name] += 1


def _shown(token: Any) -> str:
    return " ".join(numerals(token)) if is_numeric(token) else printable(as_text(token))
