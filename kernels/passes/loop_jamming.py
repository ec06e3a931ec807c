"""Run small, independent loops as one.

A round of a small recurrence is one chain of instructions, each waiting for the last. The two
directions of a recurrent layer, or its groups, fill each other's waits if their rounds alternate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dataflow.kernels.ir.instructions import Buffer, Repeat
from dataflow.kernels.passes.steps import Step

_MOST_STEPS_APART = 64
_MOST_BODY_STEPS = 16


def pair_loops(steps: Sequence[Step], is_small: Callable[[Repeat[Step]], bool]) -> list[Step]:
    """A loop, and all that waits for it, is held back while another may yet join it."""
    done: list[Step] = []
    held: Repeat[Step] | None = None
    waiting: list[Step] = []
    unmade: set[Buffer] = set()
    since = 0
    for number, step in enumerate(steps):
        is_free = unmade.isdisjoint(view.buffer for view in (*step.operands, *step.results))
        loop = step if isinstance(step, Repeat) and is_small(step) else None
        if held and loop and is_free and (paired := _paired(held, loop)):
            held = paired
        elif loop or (held and number - since > _MOST_STEPS_APART):
            done += [held, *waiting] if held else []
            done += [] if loop else [step]
            held, waiting, unmade, since = loop, [], set(), number
        elif is_free:
            done.append(step)
            continue
        else:
            waiting.append(step)
        unmade.update(view.buffer for view in step.results if held)
    return [*done, held, *waiting] if held else done


def _paired(first: Repeat[Step], second: Repeat[Step]) -> Repeat[Step] | None:
    body = (*first.body, *second.body)
    if first.count != second.count or len(body) > _MOST_BODY_STEPS:
        return None
    return Repeat(first.path, first.count, body, {**first.cursors, **second.cursors})
