"""Which outputs a job writes, and what its writers must know of them."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

import dataflow as df
from dataflow.cli.models import Model
from dataflow.cli.rates import SampleRates
from dataflow.cli.recipe import EACH, Recipe
from dataflow.errors import InputError, choices
from dataflow.files.plot import Series
from dataflow.files.read import Contents
from dataflow.files.results import JobResults
from dataflow.files.spool import Spool, SpooledTokens
from dataflow.files.write_audio import WAV_ENCODINGS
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
    if format_ == "wav" and recipe.encoding not in (None, *WAV_ENCODINGS):
        raise InputError(
            f"a WAV cannot hold {recipe.encoding}; choose from {', '.join(WAV_ENCODINGS)}"
        )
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
    rates: SampleRates,
    contents: Contents,
    spool: Spool,
) -> JobResults:
    outputs = {name: program.outputs[name] for name in names}
    if recipe.format == "wav":
        rates.check_wav(names[0])
    raw, labels = recipe.audio.raw, contents.labels
    by_channel = "channel" if recipe.audio.channel == EACH else None
    results = JobResults(
        outputs,
        spool,
        chunked=[n for n, type_ in outputs.items() if model.takes_chunks and _is_chunk(type_)],
        encoding=recipe.encoding or (raw.encoding if raw and recipe.format == "raw" else None),
        split_by=labels.names[0] if labels and labels.grouped else by_channel,
        labels=labels,
        rows_per_token=max((f.hop for f in rates.feeds.values() if f.rates is None), default=1),
    )
    columns = [*results.label_names, *names]
    for name in (name for name in results.label_names if columns.count(name) > 1):
        raise InputError(
            f"the result would have two columns named {name!r}; rename one, or leave one out"
        )
    return results


def _is_chunk(type_: TokenType) -> bool:
    return type_.shape is not None and type_.shape[:1] == (None,) and None not in type_.shape[1:]


def check_labels(results: JobResults) -> None:
    """Kept text goes beside the result of the same number, so each row must have one."""
    if results.labels is None or len(results.labels.names) == results.labels.grouped:
        return
    steps = collections.Counter(stream for stream, _ in results.labelled())
    for stream in results.streams:
        for name in results.outputs:
            if (count := sum(map(len, results.runs(stream, name)))) != steps[stream]:
                where = f" of {results.split_by} {stream!r}" if stream else ""
                raise InputError(
                    f"--keep: output {name!r} has {count:,} results for {steps[stream]:,} "
                    f"steps{where}, so they cannot stand beside their own rows; leave it out with "
                    "--only, or make it give one result for each step"
                )


def series_of(
    results: JobResults, rates: SampleRates, inputs: Mapping[str, SpooledTokens]
) -> list[Series]:
    """An output is drawn against time if the rate of its samples or of its tokens is known."""
    series = [
        Series(f"input {port!r}", {"": inputs[port]}, True, feed.rates and feed.rates[0])
        for port, feed in rates.feeds.items()
        if port in inputs
    ]
    for name, type_ in results.outputs.items():
        tracks = {
            stream and f"{results.split_by} {stream}": each[name]
            for stream, each in results.streams.items()
        }
        is_declared = name in rates.graph.output_rates
        is_chunked = name in results.chunked or bool(is_declared and type_.shape)
        rate = rates.of_samples(name) if is_chunked or is_declared else rates.of_tokens(name)
        series.append(Series(f"output {name!r}", tracks, is_chunked, rate))
    return series
