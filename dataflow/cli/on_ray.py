"""`dataflow run --ray`: workers read the model and the files, and write the results."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from dataflow.atomic import remove_drafts
from dataflow.cli.batch import Outcomes
from dataflow.cli.jobs import FileJob, JobOutcome, JobRunner
from dataflow.cli.progress import Bar
from dataflow.cli.recipe import Recipe
from dataflow.cluster.connection import Connection
from dataflow.cluster.pool import JobFailure, WorkerPool
from dataflow.errors import InputError
from dataflow.files.source import STANDARD


def run_on_ray(
    address: str, workers: int | None, runner: JobRunner, jobs: Sequence[FileJob]
) -> Outcomes:
    if not jobs:
        return
    for job in jobs:
        _check_shared(job)
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(contextlib.closing(Connection(address)))
        count = min(workers or connection.free_processors(), len(jobs))
        pool = stack.enter_context(contextlib.closing(open_pool(connection, runner.recipe, count)))
        bar = stack.enter_context(contextlib.closing(Bar(len(jobs))))
        for job, result in pool.run(jobs, on_loss=_tidy):
            bar.begin(Path(job.name).name)
            bar.show(1)
            if isinstance(result, JobFailure):
                yield job, JobOutcome(f"while running {job.name!r}: {result.reason}")
            else:
                yield job, result


def open_pool(
    connection: Connection, recipe: Recipe, workers: int
) -> WorkerPool[FileJob, JobOutcome]:
    return WorkerPool(connection, functools.partial(_prepare, os.getcwd(), recipe), workers)


def _prepare(folder: str, recipe: Recipe) -> Callable[[FileJob], JobOutcome]:
    """On a worker. Paths are as the user typed them, so it needs the same current folder."""
    if not os.path.isdir(folder):
        raise InputError(
            f"its machine has no folder {folder!r}; run the command in one that all machines share"
        )
    os.chdir(folder)
    return JobRunner(recipe).run


def _check_shared(job: FileJob) -> None:
    if job.target is None:
        raise InputError("--ray: workers cannot print results; name a folder with -o")
    for name in job.files.values():
        is_pipe = os.path.exists(name) and not os.path.isfile(name)
        if name == STANDARD or is_pipe or name.startswith(("/dev/fd/", "/dev/stdin")):
            raise InputError(f"--ray: workers cannot read the pipe {name!r}; save it as a file")


def _tidy(job: FileJob) -> None:
    for path in filter(None, (job.target, job.plot)):
        remove_drafts(path)
