"""One file's work, from reading it to writing its result.

A `Recipe`, a `FileJob` and a `JobOutcome` are plain data, so they can travel between processes. A
`JobRunner` stays where it was made, with the model and its compiled programs.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import dataflow as df
from dataflow.cli.driving import Deliver, Driver
from dataflow.cli.feeds import Cutter, Feed, plan_feeds
from dataflow.cli.messages import warnings_to
from dataflow.cli.models import open_model, stated_rate
from dataflow.cli.outputs import (
    check_labels,
    choose_outputs,
    empty_results,
    series_of,
)
from dataflow.cli.printing import LivePrinter, print_results
from dataflow.cli.progress import Bar
from dataflow.cli.rates import SampleRates
from dataflow.cli.recipe import EACH, Recipe
from dataflow.cli.splitting import (
    Piece,
    by_channel,
    by_group,
    channel_names,
    in_steps,
    one_channel,
    side_by_side,
)
from dataflow.errors import DataflowError, InputError
from dataflow.files.notes import note
from dataflow.files.plot import write_plot
from dataflow.files.read import Contents, FileOpener
from dataflow.files.results import JobResults
from dataflow.files.source import STANDARD, Source
from dataflow.files.spool import Spool, SpooledTokens
from dataflow.files.write import WRITERS, replacing
from dataflow.graph.types import Array
from dataflow.signal.fitting import Sizes


@attrs.frozen
class FileJob:
    files: Mapping[str, str]
    """Each input's file. The job is named after the first."""
    target: Path | None = None
    """None is standard output."""
    plot: Path | None = None
    record: Path | None = None
    is_one_of_many: bool = False

    @property
    def prefix(self) -> str:
        return f"{self.name}: " if self.is_one_of_many else ""

    @property
    def name(self) -> str:
        return next(iter(self.files.values()), "")


@attrs.frozen
class JobOutcome:
    error: str | None
    messages: tuple[str, ...] = ()
    """Notes and warnings, as lines for standard error."""


class JobRunner:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.model = open_model(recipe.model_name, recipe.model_options)
        self._compiled = functools.lru_cache(maxsize=8)(self._compile)
        self._noted_rates: set[int] = set()

    def run(
        self, job: FileJob, bar: Bar | None = None, say: Callable[[str], None] | None = None
    ) -> JobOutcome:
        """Never raises for a bad file. Messages go to `say` at once, or else into the outcome."""
        messages: list[str] = []
        error = None
        with warnings_to(say or messages.append):
            try:
                self._run(job, bar)
            except BrokenPipeError:
                raise
            except (DataflowError, OSError) as failure:
                is_placed = isinstance(failure, InputError) and repr(job.name) in str(failure)
                is_placed = is_placed or job.name in ("", STANDARD)
                error = str(failure) if is_placed else f"while running {job.name!r}: {failure}"
        return JobOutcome(error, tuple(messages))

    def _run(self, job: FileJob, bar: Bar | None) -> None:
        with contextlib.ExitStack() as resources:
            spool = resources.enter_context(contextlib.closing(Spool(_room_for(job.target))))
            audio = self.recipe.audio
            table, keys = self.recipe.table, self.model.key_ports
            reader = FileOpener(audio.raw, audio.track, table, spool, resources, keys)
            names = choose_outputs(self.model, self.recipe)
            contents = self._open(job, reader)
            feeds = plan_feeds(contents.sources, self.model, self.recipe.audio)
            self._note_rates(contents.sources)
            graph, program = self._compiled(self._shapes(feeds))
            rates = SampleRates.find(graph, feeds, audio)
            results = empty_results(self.model, self.recipe, program, names, rates, contents, spool)
            drawn = {p: SpooledTokens(spool) for p in feeds if job.plot and feeds[p].row.is_array}
            work = _Work(self.recipe, contents, feeds, bar, drawn)
            printer = self._live_printer(job, work, results)
            keeps = printer is None or job.plot is not None
            takers = [*([results.add] if keeps else []), *([printer.add] if printer else [])]
            work.drive(driver := self._driver(job, program, work, takers))
            if bar is not None and job.target is None:
                bar.close()
            work.check_excess(driver.leftovers)
            check_labels(results)
            if self.recipe.format == "wav":
                results.rate = rates.for_wav(results, work.rows_read)
            self._write(job, results, printer)
            if job.plot is not None:
                title = f"{self.model.path.name} on {Path(job.name).name}"
                write_plot(job.plot, title, series_of(results, rates, drawn))

    def _open(self, job: FileJob, reader: FileOpener) -> Contents:
        """A file that feeds several inputs is read once."""
        opened = [
            reader.open(name, {p: self.model.inputs[p] for p, n in job.files.items() if n == name})
            for name in dict.fromkeys(job.files.values())
        ]
        sources = {port: source for each in opened for port, source in each.sources.items()}
        table, channel = self.recipe.table, self.recipe.audio.channel
        labelled = [each.labels for each in opened if each.labels is not None]
        if (table.keep or table.group_by) and not labelled:
            raise InputError("--keep and --group-by need a CSV or JSON Lines file; leave them out")
        if table.group_by and len(opened) > 1:
            raise InputError("--group-by needs one table for all inputs; split it with --columns")
        if isinstance(channel, int):
            sources = {port: one_channel(source, channel) for port, source in sources.items()}
        return Contents(sources, labelled[0] if labelled else None)

    def _note_rates(self, sources: Mapping[str, Source]) -> None:
        """Once for each rate, unless the user has given it."""
        audio = self.recipe.audio
        for port, source in sources.items():
            if audio.rate or source.rate is None or source.rate in self._noted_rates:
                continue
            self._noted_rates.add(source.rate)
            stated, where = stated_rate(self.model, port), f"{source} is at {source.rate} Hz"
            if stated is None and not audio.raw:
                note(f"{where}; input {port!r} declares no rate, so add --rate HZ if it needs one")
            elif stated not in (None, source.rate):
                note(f"{where}; resampled it to the {stated} Hz that input {port!r} takes")

    def _shapes(self, feeds: Mapping[str, Feed]) -> tuple[tuple[str, Sizes | None], ...]:
        return () if self.model.takes_chunks else tuple((p, f.shape) for p, f in feeds.items())

    def _compile(self, shapes: tuple[tuple[str, Sizes | None], ...]) -> tuple[df.Graph, df.Program]:
        graph = self.model.graph(dict(shapes))
        return graph, df.compile(graph, backend=self.recipe.backend)

    def _live_printer(self, job: FileJob, work: _Work, results: JobResults) -> LivePrinter | None:
        format_ = self.recipe.format
        is_live = (work.reads_pipe or format_ == "raw") and results.labels is None
        if job.target is None and is_live and format_ in LivePrinter.FORMATS:
            return LivePrinter(results, format_, job.prefix, work.streams)
        return None

    def _driver(
        self, job: FileJob, program: df.Program, work: _Work, takers: Sequence[Deliver]
    ) -> Driver:
        settings: dict[str, Any] = {"parameters": self.model.parameters, "seed": self.recipe.seed}
        if job.record is not None:
            if len(work.streams) != 1:
                raise InputError("--record holds one stream; pick one channel, or one group's rows")
            job.record.unlink(missing_ok=True)  # the command has asked for --force
            settings["record"] = job.record

        def deliver(stream: str, outputs: dict[str, list[Any]]) -> None:
            for take in takers:
                take(stream, outputs)

        return Driver(program, self.recipe.scheduler, settings, deliver)

    def _write(self, job: FileJob, results: JobResults, printer: LivePrinter | None) -> None:
        if printer is not None:
            printer.finish()
        elif job.target is None:
            print_results(results, self.recipe.format, job.prefix)
        else:
            with replacing(job.target) as file:
                WRITERS[self.recipe.format or "npz"](file, results)


def _room_for(target: Path | None) -> Path | None:
    """Beside the result, since the system's temporary folder may be in memory."""
    folders = () if target is None else target.absolute().parents
    return next((each for each in folders if os.access(each, os.W_OK)), None)


@attrs.frozen
class _Work:
    """A job's open files, and the way from their rows to its streams."""

    recipe: Recipe
    contents: Contents
    feeds: Mapping[str, Feed]
    bar: Bar | None
    drawn: Mapping[str, SpooledTokens]
    """Where each input's rows are kept for a plot."""
    rows_read: collections.Counter[str] = attrs.Factory(collections.Counter)

    @property
    def reads_pipe(self) -> bool:
        return any(source.length is None for source in self.contents.sources.values())

    @property
    def streams(self) -> list[str]:
        """Their names, as far as they are known before the rows are read."""
        if self.recipe.table.group_by:
            return []
        is_split = self.recipe.audio.channel == EACH
        return channel_names(self.contents.sources.values()) if is_split else [""]

    def drive(self, driver: Driver) -> None:
        if self.streams == [""] and not self.reads_pipe:
            cutters = self._cutters()
            driver.run_whole({port: cutters[port].cut_all(self._blocks(port)) for port in cutters})
            return
        rounds = side_by_side({port: self._blocks(port) for port in self.feeds})
        pieces: Iterator[Piece]
        if self.recipe.table.group_by and self.contents.labels:
            pieces = by_group(rounds, self.contents.labels)
        elif self.recipe.audio.channel == EACH:
            pieces = by_channel(rounds, self.contents.sources)
        else:
            pieces = (("", parts) for parts in rounds)
        driver.run_steps(in_steps(pieces, self.streams, self._cutters))

    def check_excess(self, leftovers: int) -> None:
        """Unused tokens are only warned of, unless they are the end of the longer file."""
        tokens = {feed.tokens_from(self.rows_read[port]) for port, feed in self.feeds.items()}
        if leftovers and len(tokens) > 1:
            fed = (f"{port!r} from {source}" for port, source in self.contents.sources.items())
            raise InputError(
                f"inputs {' and '.join(fed)} do not end together, so the rest of the longer would "
                "be left out; cut it or pad the shorter, or end it with flow.take"
            )

    def _cutters(self) -> dict[str, Cutter]:
        sources, backend = self.contents.sources, self.recipe.backend
        return {port: Cutter(feed, sources[port], backend) for port, feed in self.feeds.items()}

    def _blocks(self, port: str) -> Iterator[Array]:
        """Every input's blocks hold equally many tokens, so that none runs far ahead."""
        source = self.contents.sources[port]
        tokens = min(feed.tokens_per_block for feed in self.feeds.values())
        for block in source.blocks(self.feeds[port].rows_for(tokens)):
            if port in self.drawn:
                self.drawn[port].extend([block])
            self.rows_read[port] += len(block)
            yield block
            if self.bar and source.length and port == next(iter(self.feeds)):
                self.bar.show(min(1, self.rows_read[port] / source.length))
