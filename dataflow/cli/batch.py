"""Many jobs: skip those that are done, and report each bad file while the rest go on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TypeAlias

from dataflow.cli.jobs import FileJob, JobOutcome, JobRunner
from dataflow.cli.ledger import CompletedJobs, fingerprint
from dataflow.cli.messages import say
from dataflow.cli.progress import Bar
from dataflow.errors import InputError
from dataflow.files.notes import note

Outcomes: TypeAlias = Generator[tuple[FileJob, JobOutcome], None, None]
Place: TypeAlias = Callable[[JobRunner, Sequence[FileJob]], Outcomes]
"""Runs the jobs, and gives each one's outcome as it ends."""


def run_batch(
    runner: JobRunner,
    jobs: Sequence[FileJob],
    ledger: CompletedJobs | None,
    place: Place,
    *,
    redo: bool,
) -> None:
    entries = {}
    if ledger is not None:
        made_with = fingerprint(runner.recipe, runner.model)
        entries = {j.target: ledger.entry(j.files, j.target, made_with) for j in jobs if j.target}
        jobs = list({job.target: job for job in jobs}.values())  # a file that is named twice
    due = [j for j in jobs if redo or not (ledger and j.target and ledger.has(entries[j.target]))]
    if skipped := len(jobs) - len(due):
        note(
            f"skipped {skipped:,} of {len(jobs):,} files, which are done with this model and "
            "these options; --force runs them again"
        )
    failures = 0
    with contextlib.closing(place(runner, due)) as outcomes:
        for job, outcome in outcomes:
            for message in outcome.messages:
                say(message)
            if outcome.error is not None and len(jobs) == 1:
                raise InputError(outcome.error)
            if outcome.error is not None:
                failures += 1
                say(f"error: {outcome.error}")
            elif ledger is not None and job.target is not None:
                ledger.add(entries[job.target])
    if failures:
        raise InputError(f"{failures:,} of {len(jobs):,} files failed, as listed above")


def run_here(runner: JobRunner, jobs: Sequence[FileJob]) -> Outcomes:
    bar = Bar(len(jobs))
    with contextlib.closing(bar):
        for job in jobs:
            bar.begin(Path(job.name).name)
            yield job, runner.run(job, bar, say)
