"""`simulate`: look for a run that goes wrong, among those that the outside world could cause."""

from __future__ import annotations

import copy
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dataflow.compiler.plan import Plan
from dataflow.errors import UsageError
from dataflow.flow import inspection
from dataflow.graph.graph import Graph
from dataflow.graph.types import declare_count
from dataflow.program import Program, plan_of
from dataflow.recording.container import free_name
from dataflow.streams.node_scopes import named_paths
from dataflow.testing.chance import MakeError
from dataflow.testing.feeds import compiled
from dataflow.testing.search import Problem, Result, Search

Errors: TypeAlias = Sequence[Exception | Callable[[], Exception]]

_PATIENCE_SECONDS = 1e7
"""Of virtual time. A stream in which nothing happens for so long is stuck."""


class SimulationFailure(AssertionError):
    """`simulate` found a run that fails, or that the check refuses."""

    def __init__(self, message: str, feeds: dict[str, list[Any]], recording: Path | None) -> None:
        super().__init__(message)
        self.feeds = feeds
        """The fewest tokens with which it went wrong."""
        self.recording = recording
        """That run, for the `replay` fixture. None if it did not go wrong when it was repeated."""


def simulate(
    graph: Program | Graph,
    feeds: Mapping[str, Iterable[Any]],
    check: Callable[..., Any] | None = None,
    *,
    context: Callable[[], Any] | None = None,
    errors: Errors | Mapping[str, Errors] = (),
    runs: int = 200,
    seed: int = 0,
    parameters: Mapping[str, Any] | None = None,
    record: str | os.PathLike[str] | None = None,
) -> None:
    """Run a graph many times in virtual time, with seeded delays, orders, timeouts and errors.

    `context` makes a new one for each run. `check` gets each run's outputs, and its context too if
    it takes a second argument. `errors` are raised in impure nodes, before or after their work, and
    may be a dict by node. The first run that fails, or whose check raises or returns False, is
    shrunk, recorded to `record` or a temporary folder, and raised as a `SimulationFailure`.
    """
    __tracebackhide__ = True
    plan, runs = plan_of(compiled(graph)), declare_count("simulate: runs=", runs)
    if not (context is None or callable(context)):
        raise UsageError(
            f"simulate: context= takes a function that makes one for each run, got "
            f"{type(context).__name__}; pass the class, or a lambda"
        )
    problem_of = functools.partial(_problem, _with_context(check))
    search = Search(
        plan,
        feeds,
        parameters,
        context or (lambda: None),
        _by_node(plan, errors),
        _PATIENCE_SECONDS,
    )
    plain = search.plain(search.whole)
    problem = problem_of(plain)
    if (found := (plain, problem) if problem else search.find(problem_of, runs, seed)) is None:
        return
    result, problem = found
    folder = None if record else tempfile.mkdtemp(prefix="dataflow-")
    file = free_name(Path(folder, "simulation.mcap") if folder else Path(record or ""))
    again = problem_of(search.run(result.case, record=file))
    is_repeated = again is not None and again.kind == problem.kind
    if not is_repeated:
        file.unlink()
    lines = [
        problem.text,
        "It happens in a plain run."
        if result is plain
        else f"The smallest case found is {search.describe(result)}.",
        f"It is recorded in {file}"
        if is_repeated
        else "It did not happen again, so there is no recording; keep all chance in context=.",
    ]
    feeds = search.feeds_of(result.case)
    raise SimulationFailure(
        "\n".join(lines), feeds, file if is_repeated else None
    ) from problem.error


def _with_context(check: Callable[..., Any] | None) -> Callable[[Any, Any], Any]:
    """The check, as a function of the outputs and the context."""
    if check is None:
        return lambda outputs, context: None
    if callable(check) and inspection.has_context(check):
        return lambda outputs, context: check(outputs, context=context)
    if callable(check) and inspection.takes(check, 2):
        return check
    if callable(check) and inspection.takes(check, 1):
        return lambda outputs, context: check(outputs)
    raise UsageError(
        f"simulate: check must be a function of (outputs) or (outputs, context), got {check!r}"
    )


def _problem(check: Callable[[Any, Any], Any], result: Result) -> Problem | None:
    if (failure := result.outcome.failure) is not None:
        kind = type(failure), getattr(failure, "node", None), type(failure.__cause__)
        return Problem(kind, f"a run fails: {failure}", failure)
    try:
        verdict = check(result.outcome.outputs, result.context)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # pytest.fail raises no Exception
        return Problem(type(error), f"the check fails: {type(error).__name__}: {error}", error)
    is_refused = isinstance(verdict, bool | np.bool_) and not verdict
    return Problem(False, "the check returns False") if is_refused else None


def _by_node(plan: Plan, errors: Errors | Mapping[str, Errors]) -> Callable[[str], list[MakeError]]:
    given: Mapping[Any, Errors] = errors if isinstance(errors, Mapping) else {None: errors}
    makers = [(named_paths(plan, name), _makers(each)) for name, each in given.items()]
    return lambda path: [maker for paths, each in makers if path in paths for maker in each]


def _makers(errors: Errors) -> list[MakeError]:
    try:
        makers = [
            functools.partial(copy.copy, e) if isinstance(e, Exception) else e for e in errors
        ]
        if all(isinstance(maker(), Exception) for maker in makers):
            return makers
    except TypeError:
        pass
    raise UsageError(
        f"simulate: errors= takes a list of exceptions, or of classes or functions that make one "
        f"with no arguments, got {errors!r}"
    )
