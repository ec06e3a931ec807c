"""`replay`: decide how a recording and a program are to be compared, run them, and report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs

from dataflow.compiler.plan import Plan
from dataflow.errors import InputError, UsageError
from dataflow.graph.node import nested_nodes
from dataflow.graph.operator import CONSTANT
from dataflow.graph.ports import INPUT
from dataflow.kernels.backend import NUMPY
from dataflow.program import Program, plan_of, watchers_for
from dataflow.recording.header import Header, fingerprint
from dataflow.recording.reader import Recording
from dataflow.recording.signatures import definition_of, single_nodes
from dataflow.replaying import findings, regrouping
from dataflow.replaying.judge import Judge, Standard, Watch
from dataflow.replaying.matching import match
from dataflow.replaying.redaction import Redactor
from dataflow.replaying.report import ReplayReport
from dataflow.replaying.run import ReplayRun
from dataflow.replaying.tokens import Tolerance
from dataflow.streams import node_scopes
from dataflow.streams.endpoint import Options
from dataflow.version import NUMERICS

ROUNDING = Tolerance(rtol=1e-4, atol=1e-5)
"""For a recording whose floats were rounded in another way than this release's are."""


def replay(
    path: str | os.PathLike[str],
    program: Program,
    *,
    live: Iterable[str] = (),
    context: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    keep_outputs: bool = True,
    watch: Watch | None = None,
    redact: Callable[[Any], Any] | None = None,
    record: str | os.PathLike[str] | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> ReplayReport:
    """Run a recording through a program, with no event loop, network or waiting.

    Impure nodes and sinks are not called, unless they are named in `live`: their recorded attempts
    go through the program's retries, fallbacks and restarts. Their inputs and the graph's outputs
    are compared bit for bit, or with floats within `rtol` and `atol`.

    `watch` is called with each firing's node, number, inputs and outputs. `record` writes the
    replay as a new recording. With `redact`, that holds only what this function makes of each part
    of the inputs, results, parameters, state and errors, and the report is of the new recording.
    """
    if not isinstance(program, Program):
        raise UsageError(f"replay takes a path and a program, got {type(program).__name__} second")
    for name, given in (("watch", watch), ("redact", redact)):
        if given is not None and not callable(given):
            raise UsageError(f"{name}= takes a function, got {type(given).__name__}")
    plan, named = plan_of(program), [live] if isinstance(live, str) else live
    called = {path for name in named for path in node_scopes.named_paths(plan, name)}
    settings = _Settings(plan, called, context, Tolerance.of(rtol, atol), keep_outputs)
    if redact is None:
        return _replay(Path(path), settings, watch=watch, record=record, trace=trace)
    if not isinstance(record, str | os.PathLike) or called:
        raise UsageError(
            "redact= makes a copy from recorded results alone; give record= a path, and no live="
        )
    _redact(Path(path), Path(record), attrs.evolve(settings, keep=False), Redactor(redact))
    return _replay(Path(record), settings, watch=watch, trace=trace)


@attrs.frozen
class _Settings:
    plan: Plan
    live: set[str]
    context: Any
    tolerance: Tolerance | None
    keep: bool


class _WatchError(Exception):
    """Carries a user's error past the handlers that would blame the file for it."""


def _redact(source: Path, target: Path, settings: _Settings, redactor: Redactor) -> None:
    """The copy is kept only if it shows what the original does."""
    original = _replay(source, settings)
    if not (original.matches or original.mended):
        raise InputError(f"{source}: redact it with the program that it replays on; {original}")
    with contextlib.ExitStack() as on_error:
        if not os.path.lexists(target):
            on_error.callback(target.unlink, missing_ok=True)
        copy = _replay(source, settings, record=target, redactor=redactor)
        problem = copy.stale
        if problem is None and original.error is not None and copy.error is None:
            problem = "the stream no longer fails"
        if problem is None and not (again := _replay(target, settings)).matches:
            problem = f"its replays differ from each other: {again.divergence}"
        if problem is not None:
            raise InputError(
                f"{source}: once it is scrubbed, {problem}. Have redact= keep whatever the "
                "program's decisions rest on, such as a value's type, length or equality to others"
            )
        on_error.pop_all()


def _replay(
    path: Path,
    settings: _Settings,
    *,
    watch: Watch | None = None,
    record: Any = None,
    trace: Any = None,
    redactor: Redactor | None = None,
) -> ReplayReport:
    plan = settings.plan
    with Recording(path) as recording, contextlib.ExitStack() as running:
        with recording.checking():
            header = recording.header if redactor is None else redactor.header(recording.header)
            _check_inputs(path, header, plan)
            is_same = header.fingerprint == fingerprint(plan, recording.digest)
            matching = match(plan, header, settings.live)
            is_regrouped = regrouping.is_regrouped(plan, header, is_same_program=is_same)
            unfused = is_regrouped and regrouping.splits_a_region(path, plan, matching)
            standard, notes = _standard(recording, settings, is_same=is_same, unfused=unfused)
            watchers = watchers_for(record, trace)
            options = Options(context=settings.context, watchers=watchers, unfused=unfused)
            run = ReplayRun(path, plan, header, options, matching, is_regrouped=is_regrouped)
        running.callback(run.shut)
        try:
            with recording.checking():
                standard = attrs.evolve(standard, ignores_content=redactor is not None)
                judge = Judge(run, standard, keep=settings.keep, watch=watch and _carried(watch))
                batches = (e if redactor is None else map(redactor.event, e) for e in recording)
                run.play(judge, batches, is_same=is_same)
                return _report(run, judge, notes, is_same=is_same)
        except _WatchError as carrier:
            error = carrier.args[0]
    raise error


def _carried(watch: Watch) -> Watch:
    def call(*firing: Any) -> None:
        try:
            watch(*firing)
        except Exception as error:
            raise _WatchError(error) from None

    return call


def _check_inputs(path: Path, header: Header, plan: Plan) -> None:
    for name in sorted(header.inputs.keys() ^ plan.inputs.keys()):
        has = "the program" if name in plan.inputs else "the recording"
        raise InputError(
            f"{path}: only {has} has the input {name!r}; replay needs a program with "
            f"the recorded inputs, {list(header.inputs)}"
        )


def _standard(
    recording: Recording, settings: _Settings, *, is_same: bool, unfused: bool
) -> tuple[Standard, list[str]]:
    """How to compare, and what the report must say of that."""
    header, plan, tolerance = recording.header, settings.plan, settings.tolerance
    notes = list(recording.caveats)
    if unfused:
        notes.append(
            "it ran on the numpy back end, since the recorded stream had tokens between nodes "
            "that this program fuses"
        )
    has_moved = header.backend != (NUMPY if unfused else plan.backend).name
    is_forced = (header.numerics != NUMERICS or (unfused and has_moved)) and _rounds(plan)
    if is_forced and tolerance is None:
        tolerance = ROUNDING
        notes.append(
            f"floats were rounded otherwise when it was recorded (numerics {header.numerics}, now "
            f"{NUMERICS}), so they are compared within rtol={ROUNDING.rtol}, atol={ROUNDING.atol}"
        )
    elif has_moved and tolerance is None:
        notes.append(f"it was recorded on {header.backend}; for floats, give rtol= and atol=")
    return Standard(recording.digest, tolerance, is_forced or has_moved or is_same), notes


def _rounds(plan: Plan) -> bool:
    """Whether any float is of the release's own making."""
    return any(
        value.type.is_array and value.type.dtype.kind in "fc"
        for unit in plan.units
        for node in nested_nodes(unit.nodes)
        if definition_of(node) is None
        for value in node.outputs
    )


def _report(run: ReplayRun, judge: Judge, notes: list[str], *, is_same: bool) -> ReplayReport:
    matching, failure, nodes = run.matching, run.network.failure, single_nodes(run.plan)
    if failure is not None:
        failure.accepted = run.accepted
    scripted = [
        nodes[actor.name] for actor in run.network.actors if actor.name in matching.scripted
    ]
    notes += (
        f"the code of {node.path!r} has changed, and was not run; name it in live= to test that"
        for node in scripted
        if matching.has_changed(node.path, "code")
    )
    if not judge.findings:
        notes += (f"{each}, which alters no output or call" for each in judge.inner[:1])
    stale = [each for each in judge.findings if each.is_stale]
    return ReplayReport(
        outputs=judge.outputs,
        error=failure,
        divergence=findings.divergence(judge.findings, judge.inner),
        mended=judge.mended,
        stale=str(min(stale, key=lambda each: each.order)) if stale else None,
        cut_short=run.closing is None and not run.is_stuck,
        same_program=is_same,
        compared=judge.compared,
        requests=judge.requests,
        not_run=[n.path for n in nested_nodes(scripted) if n.operator not in (INPUT, CONSTANT)],
        unchecked=list(judge.unchecked),
        notes=notes,
    )
