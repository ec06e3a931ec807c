"""Which outputs a job writes, and what its writers must know of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

import dataflow as df
from dataflow.cli.feeds import Feed
from dataflow.cli.models import Model
from dataflow.cli.recipe import EACH, Recipe
from dataflow.errors import InputError, choices
from dataflow.files.notes import warn
from dataflow.files.plot import Series
from dataflow.files.read import Contents
from dataflow.files.results import Results
from dataflow.files.source import Source
from dataflow.files.spool import Spool, Track
from dataflow.files.write_audio import WAV_TAGS
from dataflow.graph.types import TokenType

_AUDIO = ("wav", "raw")


def choose_outputs(model: Model, recipe: Recipe) -> list[str]:
    """The outputs to write. It refuses a format that could not hold them."""
    for name in recipe.only:
        if name not in model.outputs:
            raise InputError(f"--only: there is no output {name!r}; {choices(name, model.outputs)}")
    names = list(dict.fromkeys(recipe.only or model.outputs))
    format_, table = recipe.format, recipe.table
    if format_ in ("npy", *_AUDIO) and len(names) != 1:
        raise InputError(
            f"a .{format_} file holds one output, but the model has {names}; "
            "pick one with --only, or write .npz, .csv or .jsonl"
        )
    if format_ in ("npy", *_AUDIO) and (table.keep or table.group_by):
        option = "--group-by" if table.group_by else "--keep"
        raise InputError(f"a .{format_} file has no place for {option}; write .csv, .jsonl or .npz")
    if format_ == "npy" and recipe.audio.channel == EACH:
        raise InputError(
            "a .npy file holds one stream; for --channel each, write .npz, .csv or .wav"
        )
    if recipe.encoding and format_ not in _AUDIO:
        raise InputError("--encoding is for .wav and raw output; leave it out")
    if format_ == "wav" and recipe.encoding not in (None, *WAV_TAGS):
        raise InputError(f"a WAV cannot hold {recipe.encoding}; choose from {', '.join(WAV_TAGS)}")
    if format_ == "wav" and recipe.encoding is None and model.outputs[names[0]].dtype is bytes:
        raise InputError(
            f"output {names[0]!r} gives bytes, and a WAV must say what they hold; "
            "name their encoding with --encoding, or write .raw"
        )
    return names


def empty_results(
    model: Model,
    recipe: Recipe,
    program: df.Program,
    names: Sequence[str],
    feeds: Mapping[str, Feed],
    contents: Contents,
    spool: Spool,
) -> Results:
    outputs = {name: program.outputs[name] for name in names}
    heard = (*(feed.rates[1] for feed in feeds.values() if feed.rates), *model.input_rates.values())
    rates = {n: model.output_rates.get(n, next(iter(heard), recipe.audio.rate)) for n in names}
    if recipe.format == "wav" and None in rates.values():
        raise InputError(
            f"output {names[0]!r} has no sample rate, and no input is audio; add --rate HZ"
        )
    raw, labels = recipe.audio.raw, contents.labels
    by_channel = "channel" if recipe.audio.channel == EACH else None
    results = Results(
        outputs,
        spool,
        rates,
        chunked=[n for n, type_ in outputs.items() if model.takes_chunks and _is_chunk(type_)],
        encoding=recipe.encoding or (raw.encoding if raw and recipe.format == "raw" else None),
        split_by=labels.names[0] if labels and labels.grouped else by_channel,
        labels=labels,
        rows_per_token=max((f.hop for f in feeds.values() if f.rates is None), default=1),
    )
    columns = [*results.label_names, *names]
    for name in (name for name in results.label_names if columns.count(name) > 1):
        raise InputError(
            f"the result would have two columns named {name!r}; rename one, or leave one out"
        )
    return results


def _is_chunk(type_: TokenType) -> bool:
    return type_.shape is not None and type_.shape[:1] == (None,) and None not in type_.shape[1:]


def check_labels(results: Results) -> None:
    """Kept text goes beside the result of the same number, so each row must have one."""
    if results.labels is None or len(results.labels.names) == results.labels.grouped:
        return
    rows = sum(1 for _ in results.labelled())
    for name in results.outputs:
        count = sum(len(run) for stream in results.streams for run in results.runs(stream, name))
        if count != rows:
            warn(
                f"--keep: output {name!r} has {count:,} results for {rows:,} steps, so they may "
                "not belong to the text beside them; leave it out with --only"
            )


def check_duration(model: Model, results: Results, sources: Iterable[Source]) -> None:
    """An output that declares no rate is written at its input's, which may not be its own."""
    ((name, rate),) = results.rates.items()
    heard = [source.length / source.rate for source in sources if source.length and source.rate]
    if name in model.output_rates or not (heard and rate) or results.outputs[name].dtype is bytes:
        return
    runs = results.runs(next(iter(results.streams)), name)
    samples = sum(len(run) if name in results.chunked else np.size(run) for run in runs)
    if abs(samples / rate - heard[0]) > max(heard[0] / 4, 1):
        warn(
            f"output {name!r} lasts {samples / rate:.1f} s at {rate} Hz, but its input lasts "
            f"{heard[0]:.1f} s; if it is audio, declare its sample_rate, or overlap-add its frames"
        )


def series_of(
    model: Model, results: Results, feeds: Mapping[str, Feed], inputs: Mapping[str, Track]
) -> list[Series]:
    """An output is drawn against time if it declares a rate, or has a token for each frame."""
    series = [
        Series(f"input {port!r}", {"": inputs[port]}, True, feed.rates and feed.rates[0])
        for port, feed in feeds.items()
    ]
    framed = next((feed for feed in feeds.values() if feed.rates and feed.frame), None)
    for name, type_ in results.outputs.items():
        tracks = {
            stream and f"{results.split_by} {stream}": each[name]
            for stream, each in results.streams.items()
        }
        rate: float | None = model.output_rates.get(name)
        is_chunked = name in results.chunked or bool(rate and type_.shape)
        if rate is None and framed and framed.rates and not model.takes_chunks:
            rate = framed.rates[1] / framed.hop
        series.append(Series(f"output {name!r}", tracks, is_chunked, rate))
    return series
