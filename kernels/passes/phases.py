"""Part the steps that must take tokens one at a time from those that need not.

Only the steps between a state's previous value and its next one are recurrent. Those before and
after take all the rows of a block at once, whichever lane and step they are of.
"""

from __future__ import annotations

from collections.abc import Sequence

from dataflow.kernels.ir.instructions import Tensor
from dataflow.kernels.passes.steps import Step


def phases(
    steps: Sequence[Step], previous: Sequence[Tensor], fed: Sequence[Tensor]
) -> tuple[list[Step], list[Step], list[Step]]:
    """The steps before, within and after the recurrence."""
    stateful = {view.buffer for view in previous}
    before, rest = [], []
    for step in steps:
        if any(view.buffer in stateful for view in step.operands):
            stateful.update(view.buffer for view in step.results)
            rest.append(step)
        else:
            before.append(step)
    needed = {view.buffer for view in fed}
    recurrent, after = [], []
    for step in reversed(rest):
        if any(view.buffer in needed for view in step.results):
            needed.update(view.buffer for view in step.operands)
            recurrent.append(step)
        else:
            after.append(step)
    return before, recurrent[::-1], after[::-1]
