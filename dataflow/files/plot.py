"""A picture of a job's inputs and outputs over time, drawn from a bounded number of bins."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from dataflow.errors import InputError
from dataflow.files.notes import note
from dataflow.files.results import is_numeric
from dataflow.files.spool import SpooledTokens
from dataflow.files.write import replacing
from dataflow.graph.names import printable
from dataflow.graph.types import Array

_FORMATS = (".png", ".svg", ".pdf")
_BINS, _MOST_LINES, _MOST_COLUMNS, _MOST_STREAMS = 2000, 8, 512, 6


@attrs.frozen
class Series:
    title: str
    tracks: Mapping[str, SpooledTokens]
    """By stream."""
    is_chunked: bool
    """Whether a token holds many points along its axis 0, and not one."""
    rate: float | None
    """Points per second, if that is known."""


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--plot {str(path)!r}: expected {', '.join(_FORMATS)}; change the suffix")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib; run `pip install 'trio-dataflow[plot]'`")


def write_plot(path: Path, title: str, series: Sequence[Series]) -> None:
    panels = [
        (each, stream, envelope)
        for each in series
        for stream, track in itertools.islice(each.tracks.items(), _MOST_STREAMS)
        if (envelope := _envelope(track, each.is_chunked)) is not None
    ]
    if any(len(each.tracks) > _MOST_STREAMS for each in series):
        note(f"--plot draws the first {_MOST_STREAMS} streams")
    size = (10, 0.6 + 1.9 * max(1, len(panels)))
    figure = importlib.import_module("matplotlib.figure").Figure(size, layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    timed = None
    for place, (each, stream, envelope) in enumerate(panels, 1):
        axes = figure.add_subplot(len(panels), 1, place, sharex=timed if each.rate else None)
        timed = axes if each.rate else timed
        label = f"{each.title} ({stream})" if stream else each.title
        axes.set_title(printable(label), loc="left", fontsize=10, parse_math=False)
        axes.set_xlabel("seconds" if each.rate else "step")
        _draw(axes, *envelope, each.rate or 1)
    with replacing(path) as file, warnings.catch_warnings(action="ignore"):  # of missing glyphs
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


def _draw(axes: Any, edges: Array, least: Array, most: Array, rate: float) -> None:
    if least.shape[1] > _MOST_LINES:
        extent = (0, edges[-1] / rate, 0, least.shape[1])
        extreme = np.where(-least > most, least, most).T
        image = axes.imshow(
            extreme, aspect="auto", origin="lower", extent=extent, interpolation="nearest"
        )
        axes.figure.colorbar(image, ax=axes, pad=0.01)
        return
    times = np.repeat(edges / rate, 2)[1:-1]
    for column in range(least.shape[1]):
        low, high = np.repeat(least[:, column], 2), np.repeat(most[:, column], 2)
        axes.fill_between(times, low, high, color=f"C{column}", linewidth=0.8, label=f"[{column}]")
    if least.shape[1] > 1:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7, frameon=False)
    axes.margins(x=0)


def _envelope(track: SpooledTokens, is_chunked: bool) -> tuple[Array, Array, Array] | None:
    """The edges of the bins, and the least and the greatest of each column in each."""
    length = width = 0
    for points in _points(track, is_chunked):
        length, width = length + len(points), max(width, points.shape[1])
    if not length:
        return None
    bins = min(length, _BINS)
    least, most, start = np.full((bins, width), np.nan), np.full((bins, width), np.nan), 0
    for points in _points(track, is_chunked):
        places, firsts = np.unique(
            (start + np.arange(len(points))) * bins // length, return_index=True
        )
        for bound, pick in ((least, np.fmin), (most, np.fmax)):
            cells = (places, slice(points.shape[1]))
            bound[cells] = pick(bound[cells], pick.reduceat(points, firsts))
        start += len(points)
    return np.linspace(0, length, bins + 1), least, most


def _points(track: SpooledTokens, is_chunked: bool) -> Iterator[Array]:
    """Runs as [point, column]. Very wide tokens are thinned, and text is left out."""
    for run in track.runs():
        if is_numeric(run) and run.size:
            points = run.reshape(math.prod(run.shape[: 1 + is_chunked]), -1)
            points = points[:, :: -(-points.shape[1] // _MOST_COLUMNS)]
            real = (abs(points) if points.dtype.kind == "c" else points).astype(float)
            yield np.where(np.isfinite(real), real, np.nan)
