"""`check_gradients`: a graph's gradients beside finite differences."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dataflow.autodiff.ends import differentiable
from dataflow.autodiff.tape import Names, Tape, listed
from dataflow.errors import InputError
from dataflow.graph.graph import Graph
from dataflow.graph.ports import check_parameters
from dataflow.graph.tokens import conform
from dataflow.graph.types import Array, declare_count
from dataflow.program import Program, compile, plan_of
from dataflow.testing.feeds import listed_feeds

_SINGLY = 16
"""Up to so many elements are nudged one at a time, so that a failure can name one."""
_TRIES = 3
"""Where a step is too long for a sharp bend, one a quarter as long is tried."""
_STEPS_AND_TOLERANCES = {8: (1e-6, 1e-6), 4: (4e-3, 2e-2), 2: (6e-2, 2e-1)}
"""By the bytes of the coarsest float."""


def check_gradients(
    graph: Graph | Program,
    feeds: Mapping[str, Iterable[Any]] | None = None,
    of: Names | None = None,
    wrt: Names | None = None,
    *,
    parameters: Mapping[str, Any] | None = None,
    context: Any = None,
    step: float | None = None,
    tolerance: float | None = None,
    directions: int = 4,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless the gradients agree with central differences.

    The outputs in `of`, by default all that give floats, are summed with random weights. Each
    `wrt` is moved by `step`: element by element if it is small, or else in random `directions`.
    The defaults suit the coarsest float among the ports; only float64 makes a sharp test.
    """
    program = compile(plan_of(graph).graph if isinstance(graph, Program) else graph, "numpy")
    trial = _PerturbedRun(program, feeds or {}, parameters or {}, context)
    names = list(
        differentiable(plan_of(program).graph, None if wrt is None else listed("wrt=", wrt))
    )
    rng, tape = np.random.default_rng(seed), Tape(names)
    weights = trial.weigh(trial.run(trial.point, tapes=[tape]), of, rng)
    found = tape.backward(list(weights), seed=weights)
    arrays = [token for name in names for token in trial.point[name]]
    coarsest = min([8, *trial.widths, *(array.itemsize for array in arrays)])
    usual, tolerable = _STEPS_AND_TOLERANCES[coarsest]
    steps = [step] if step else [usual / 4**n for n in range(_TRIES)]
    tolerance = tolerable if tolerance is None else tolerance
    rounding = 4 * float(np.finfo(f"f{coarsest}").eps) * trial.magnitude
    count = declare_count("check_gradients: directions=", directions)
    for name in names:
        gradient = _flat(found[name] if name in program.inputs else [found[name]])
        for where, direction in _directions(gradient.size, count, rng):
            ours, size = float(gradient @ direction), float(np.linalg.norm(gradient * direction))
            for tried in steps:
                theirs = trial.slope(name, direction, tried)
                if abs(ours - theirs) <= tolerance * max(abs(theirs), size) + rounding / tried:
                    break
            else:
                raise AssertionError(
                    f"the gradient for {name!r}, {where}, is {ours:.8g}, but finite differences "
                    f"with a step of {tried:g} give {theirs:.8g}; check the rules on its way to "
                    f"{list(weights)}, and that no token lies at a kink or a jump"
                )


class _PerturbedRun:
    """A stream that can be run again from a nearby point."""

    def __init__(
        self, program: Program, feeds: Mapping[str, Any], given: Mapping[str, Any], context: Any
    ) -> None:
        self._program, self._context, plan = program, context, plan_of(program)
        self.point = listed_feeds(feeds)
        for name in plan.inputs.keys() & feeds.keys():
            where, expected = f"input {name!r}", plan.inputs[name]
            self.point[name] = [conform(where, expected, token) for token in self.point[name]]
        self._fed = list(feeds)
        parameters = {**plan.defaults, **check_parameters(plan.graph, given)}
        self.point |= {name: [token] for name, token in parameters.items()}
        self._weights: dict[str, list[Array]] = {}
        self.widths: set[int] = set()
        self.magnitude = 0.0

    def run(self, point: Mapping[str, list[Any]], tapes: Iterable[Tape] = ()) -> dict[str, Any]:
        return self._program.run_static(
            {name: point[name] for name in self._fed},
            parameters={name: point[name][0] for name in self._program.parameters},
            context=self._context,
            tapes=list(tapes),
        )

    def weigh(
        self, outputs: Mapping[str, list[Any]], of: Names | None, rng: np.random.Generator
    ) -> dict[str, list[Array]]:
        floats = [name for name, tokens in outputs.items() if all(map(_is_floats, tokens))]
        for name in floats if of is None else listed("of=", of):
            tokens = outputs[name] if name in floats else []
            self._weights[name] = [rng.uniform(0.5, 1.5, np.shape(token)) for token in tokens]
            self.widths.update(np.asarray(token).itemsize for token in tokens)
            numbers = _flat(tokens)
            self.magnitude += float(np.linalg.norm(numbers) + abs(numbers).max(initial=0))
        if not self._weights:
            raise InputError("expected an output that gives floats, got none; add one")
        return self._weights

    def slope(self, name: str, direction: Array, step: float) -> float:
        ends = np.cumsum([token.size for token in self.point[name]])[:-1]
        pairs = list(zip(self.point[name], np.split(direction, ends), strict=True))
        sides = []
        for signed in (step, -step):
            moved = [(x + signed * d.reshape(x.shape)).astype(x.dtype) for x, d in pairs]
            outputs = self.run({**self.point, name: moved})
            sides.append(_flat([token for each in self._weights for token in outputs[each]]))
        weights = _flat([token for tokens in self._weights.values() for token in tokens])
        if not weights.size == sides[0].size == sides[1].size:
            raise AssertionError(
                f"a step of {step:g} in {name!r} changes how much output there is, so there is "
                "no gradient here; move the tokens away from the threshold"
            )
        return float(weights @ (sides[0] - sides[1])) / (2 * step)


def _is_floats(token: Any) -> bool:
    return isinstance(token, float | np.ndarray | np.generic) and np.result_type(token).kind == "f"


def _flat(tokens: Iterable[Any]) -> Array:
    return np.concatenate([np.zeros(0), *map(np.ravel, tokens)])


def _directions(size: int, count: int, rng: np.random.Generator) -> list[tuple[str, Array]]:
    if size <= _SINGLY:
        return [(f"at element {n}", row) for n, row in enumerate(np.eye(size))]
    return [("along a random direction", rng.uniform(-1, 1, size)) for _ in range(count)]
