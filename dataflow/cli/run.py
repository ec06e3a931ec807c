"""`dataflow run`: check the model and the destination, then run a job for each file."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from dataflow.cli.batch import Place, run_batch, run_here
from dataflow.cli.bindings import bind_files, names_several, read_list
from dataflow.cli.destination import check_parent, check_targets, find_destination, plan_targets
from dataflow.cli.jobs import FileJob, JobRunner
from dataflow.cli.ledger import CompletedJobs
from dataflow.cli.models import state_flags
from dataflow.cli.options import COUNT
from dataflow.cli.outputs import choose_outputs
from dataflow.cli.recipe import Recipe, recipe_options
from dataflow.errors import InputError
from dataflow.files.notes import note
from dataflow.files.plot import check_plot

_PATH = click.Path(path_type=Path)


@click.command("run")
@click.argument("model_name", metavar="MODEL")
@click.argument("files", nargs=-1, metavar="[NAME=]FILE...")
@recipe_options
@click.option(
    "-o",
    "--output",
    metavar="FILE|DIR|-",
    help="Write .npy, .npz, .csv, .jsonl, .wav or .raw; a result for each file in DIR; or raw PCM "
    "to standard output.  [default: print]",
)
@click.option("--list", "list_", type=_PATH, metavar="FILE", help="Also run the files listed here.")
@click.option(
    "--plot", type=_PATH, metavar="FILE", help="Draw inputs and outputs: .png, .svg, .pdf."
)
@click.option(
    "--record", type=_PATH, metavar="FILE", help="Record the stream, for `dataflow replay`."
)
@click.option("--force", is_flag=True, help="Redo finished results, and replace a recording.")
@click.option(
    "--ray",
    metavar="local|ADDRESS",
    help="Spread the files over the workers of a new local Ray, or of a cluster.",
)
@click.option(
    "--workers",
    type=COUNT,
    metavar="N",
    help="How many workers --ray starts.  [default: one for each free CPU]",
)
def command(
    files: Sequence[str],
    output: str | None,
    list_: Path | None,
    plot: Path | None,
    record: Path | None,
    force: bool,
    ray: str | None,
    workers: int | None,
    **options: Any,
) -> None:
    """Run a model on audio, array or table files.

    MODEL is an .onnx file, a saved graph, or file.py:name for a graph or a function that returns
    one.

    A FILE is audio, .npy, .npz, CSV or JSON Lines, a folder of those, or - for standard input.
    NAME=FILE feeds the input of that name. Several bare files are separate streams.

    \b
    dataflow run silero_vad.onnx speech.wav --frame 576 --hop 512 \\
        --state auto --set sr=16000 -o speech.csv
    dataflow run denoise.py:graph calls/ --rate 16000 --mono --format wav -o clean/
    dataflow run policy.onnx log.csv --state auto --columns 2-61 --keep time -o out.csv
    """
    recipe = Recipe.from_options(**options)
    place = _choose_place(ray, workers)
    listed = [] if list_ is None else read_list(list_)
    several = bool(listed) or names_several(files)
    destination = find_destination(output, recipe.format, several=several)
    runner = JobRunner(attrs.evolve(recipe, format=destination.format))
    ledger = None if destination.folder is None else CompletedJobs(destination.folder)
    bindings = bind_files(files, listed, runner.model, recipe, ledger.results if ledger else ())
    choose_outputs(runner.model, runner.recipe)  # so that a bad format is refused just once
    if recipe.model_options.state == "auto":
        note(f"--state auto found {state_flags(runner.model.state) or 'no state'}")
    targets = plan_targets(destination, bindings, ledger)
    extras = _check_extras(plot, record, len(bindings), force=force)
    inputs: list[str | Path] = [name for each in bindings for name in each.files.values()]
    inputs += [*runner.model.files, *([list_] if list_ else [])]
    check_targets([*(("-o", t) for t in targets if t), *extras], inputs)
    jobs = [
        FileJob(binding.files, target, plot=plot, record=record, is_one_of_many=len(bindings) > 1)
        for binding, target in zip(bindings, targets, strict=True)
    ]
    run_batch(runner, jobs, ledger, place, redo=force or bool(extras))


def _choose_place(address: str | None, workers: int | None) -> Place:
    if address is None:
        if workers is not None:
            raise click.UsageError("--workers needs --ray, as in --ray local")
        return run_here
    on_ray = importlib.import_module("dataflow.cli.on_ray")  # Ray is optional, and slow to import
    return functools.partial(on_ray.run_on_ray, address, workers)


def _check_extras(
    plot: Path | None, record: Path | None, jobs: int, *, force: bool
) -> list[tuple[str, Path]]:
    extras = [(option, path) for option, path in (("--plot", plot), ("--record", record)) if path]
    for option, path in extras:
        if jobs > 1:
            raise InputError(f"{option} is for one file at a time, but there are {jobs}")
        check_parent(option, path)
    if plot is not None:
        check_plot(plot)
    if record is not None and os.path.lexists(record) and not force:
        raise InputError(f"--record: {str(record)!r} exists; choose another name, or add --force")
    return extras
