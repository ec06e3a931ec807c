"""`Tape`: it watches one stream, and takes gradients back through what it saw."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dataflow.actors.observer import Observer
from dataflow.autodiff.backward import Pass
from dataflow.autodiff.ends import Ends, Variable
from dataflow.autodiff.records import Manner, check_way_back
from dataflow.autodiff.seeds import seeds_for
from dataflow.autodiff.watching import Watch
from dataflow.autodiff.zeros import has_nan
from dataflow.errors import InputError, UsageError, choices
from dataflow.kernels.subnormals import keeps_subnormals
from dataflow.streams.core import StreamCore

Names: TypeAlias = str | Iterable[str]
Gradients: TypeAlias = dict[str, Any]
"""By name: a list of tokens for an input, and an array for a parameter."""


class Tape:
    """Records a stream that is opened with `tapes=[tape]`.

    `wrt` names the inputs and parameters that gradients may be asked for. By default it is all
    those of floats. Work that depends on none of them leaves no record.
    """

    def __init__(self, wrt: Names | None = None) -> None:
        self._wrt = None if wrt is None else listed("wrt=", wrt)
        self._stream: Watch | None = None
        self._ends = Ends()

    @keeps_subnormals
    def backward(
        self,
        of: Names = "loss",
        wrt: Names | None = None,
        *,
        seed: Any = None,
        keep: bool = False,
        tapes: Sequence[Tape] = (),
    ) -> Gradients:
        """The gradients of the sum of the tokens that output `of` has delivered since `unchain`.

        `seed` weights them: one number, or a number or an array for each token. With several
        outputs it is a dict by name. The records that it used are freed, unless `keep` is set.

        Other `tapes` on the stream record this pass. Each gradient becomes an output of theirs,
        named like `"dloss/dw"`, so that their own `backward` gives second derivatives.
        """
        if self._stream is None:
            raise UsageError("this tape has watched nothing; open a stream with tapes=[tape]")
        names, variables = listed("of=", of), self._chosen(wrt)
        outer = self._outer(tapes)
        seeds = seeds_for(self._ends.outputs, names, seed)
        goals = sum(variable.bit for variable in variables.values())
        if self._ends.history.has_barriers:
            check_way_back((link[0] for link, _ in seeds), goals)
        for is_guarded in False, True:
            backward = Pass(goals, Manner([ends.history for ends in outer], is_guarded))
            backward.run(seeds)
            found = {name: variable.gradients(backward) for name, variable in variables.items()}
            if not any(map(has_nan, found.values())):
                break
        if not keep:
            backward.free()
        results: Gradients = {}
        for name, tokens in found.items():
            for ends in outer:
                ends.note_gradient(f"d{'+'.join(names)}/d{name}", tokens)
            copies = [np.array(token) for token in tokens]
            results[name] = copies[0] if variables[name].is_parameter else copies
        return results

    def unchain(self) -> None:
        """Forget all that has happened. The stream keeps its state, which now counts as given."""
        if self._stream is not None:
            self._stream.forget(self._ends)

    def __repr__(self) -> str:
        return f"<Tape for {list(self._ends.variables) or self._wrt or 'all that is floats'}>"

    def __watch_stream__(self, core: StreamCore) -> Observer:
        if self._stream is not None:
            raise UsageError("a tape watches one stream, once; make a new df.Tape for each")
        self._ends = Ends.of(core.plan.graph, self._wrt)
        shared = next((each for each in core.network.observers if isinstance(each, Watch)), None)
        self._stream = shared or Watch(core)
        self._stream.join(self._ends)
        return Observer() if shared else self._stream

    def _chosen(self, wrt: Names | None) -> dict[str, Variable]:
        followed = self._ends.variables
        names = list(followed) if wrt is None else listed("wrt=", wrt)
        for name in names:
            if name not in followed:
                raise InputError(
                    f"wrt= names {name!r}, which this tape does not follow; add it to "
                    f"df.Tape(wrt=...), or {choices(name, followed)}"
                )
        return {name: followed[name] for name in names}

    def _outer(self, tapes: Sequence[Tape]) -> list[Ends]:
        if not isinstance(tapes, Sequence) or not all(isinstance(each, Tape) for each in tapes):
            raise UsageError(f"tapes= takes a list of df.Tape, got {tapes!r}")
        if any(tape is self or tape._stream is not self._stream for tape in tapes):
            raise UsageError(
                "a backward pass can be recorded only by other tapes on the same stream; "
                "open it with tapes=[inner, outer], and call inner.backward(tapes=[outer])"
            )
        return [tape._ends for tape in dict.fromkeys(tapes)]


def listed(keyword: str, names: Names) -> list[str]:
    given = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not given or not all(isinstance(name, str) for name in given):
        raise InputError(f"{keyword} takes a name or a list of names, got {names!r}")
    return list(dict.fromkeys(map(str, given)))
