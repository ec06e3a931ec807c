"""`gradients`: one whole stream, forwards and then backwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from dataflow.autodiff.grouping import grouped
from dataflow.autodiff.seeds import check_outputs
from dataflow.autodiff.tape import Gradients, Names, Tape, listed
from dataflow.compiler.pipeline import make_plan
from dataflow.compiler.plan import Plan
from dataflow.errors import UsageError
from dataflow.kernels.backend import NUMPY
from dataflow.program import Program, plan_of
from dataflow.streams.options import StreamOptions

_BLIND_TO_NODES = {"parameters", "context"}
"""The options that work the same whichever nodes are actors."""


def gradients(  # type: ignore[misc]  # `seed` is taken, so `random_seed` stands for that option
    program: Program,
    feeds: Mapping[str, Any] | None = None,
    of: Names = "loss",
    wrt: Names | None = None,
    *,
    seed: Any = None,
    random_seed: int | None = None,
    **options: Unpack[StreamOptions],
) -> Gradients:
    """Run a stream as `run_static` does, and differentiate the sum of output `of`'s tokens.

    For each name in `wrt`, the result has a list of tokens if it is an input, and an array if it
    is a parameter. By default that is all those of floats. `seed` weights the tokens, as in
    `Tape.backward`, and `random_seed` is the stream's own seed.
    """
    if not isinstance(program, Program):
        raise UsageError(
            f"gradients takes a program, got {type(program).__name__}; pass df.compile(graph)"
        )
    names, others = listed("of=", of), options.get("tapes") or ()
    check_outputs(names, program.outputs)
    if not isinstance(others, Sequence):
        raise UsageError(f"tapes= takes a list of df.Tape, got {others!r}")
    if options.keys() <= _BLIND_TO_NODES:
        program = Program(plan_of(program).derive(_with_groups))
    tape = Tape(wrt)
    options["tapes"] = [tape, *others]
    options["seed"] = random_seed
    program.run_static(feeds, **options)
    return tape.backward(names, seed=seed)


def _with_groups(plan: Plan) -> Plan:
    return make_plan(grouped(plan.graph), NUMPY, plan.wiring.bounds)
