"""How far the names of a file's sizes are believed.

No runtime checks them, and exporters give one name to axes that have nothing to do with each other.
So a name only says where to look, and the model itself has to bear it out:

- Two axes of inputs are taken as equal once the model broadcasts one against the other, or divides
  by one what is a multiple of the other. No other tokens make sense there. From then on they are
  checked at the ports, where an error can name both.
- Axes of states that start at one size are equal for as long as each step feeds them one size.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.sizes import Dim, Size, substitute
from dataflow.onnx.ports import ModelPort
from dataflow.onnx.state_sizes import Axis
from dataflow.ops.varying import check_size


def checked(name: str, values: Mapping[str, Value], leaders: Mapping[Axis, Axis]) -> Value:
    """A port's value, checked for the sizes that it shares with a leader."""
    value = values[name]
    for axis in range(value.ndim):
        other, its_axis = leaders.get((name, axis), (name, axis))
        subject, reason = (
            f"axis {axis} of input {name!r}",
            f"like axis {its_axis} of input {other!r}",
        )
        value = check_size(value, axis, dims_of(values[other])[its_axis], subject, reason)
    return value


def namesakes(ports: Mapping[str, ModelPort], values: Mapping[str, Value]) -> list[list[Axis]]:
    """The groups of axes that vary and share a name."""
    groups: dict[str, list[Axis]] = {}
    for name, value in values.items():
        for axis, title in ports[name].symbols.items():
            if value.shape[axis] is None:
                groups.setdefault(title, []).append((name, axis))
    return [group for group in groups.values() if group[1:]]


class Meetings:
    """Finds the axes of one name that a model combines, as its results are made."""

    def __init__(self, groups: list[list[Axis]], values: Mapping[str, Value]) -> None:
        self._pairs: dict[tuple[Axis, Axis], dict[str, Dim]] = {}
        for group in groups:
            firsts: dict[Dim, Axis] = {}
            for name, axis in group:
                firsts.setdefault(dims_of(values[name])[axis], (name, axis))
            for (size, leader), (other, axis_) in itertools.combinations(firsts.items(), 2):
                for a, b in ((other, size), (size, other)):
                    if isinstance(a, Size) and a.atom is not None and not a.atom.function:
                        self._pairs.setdefault((axis_, leader), {a.atom.text: b})

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def shown_by(self, result: Value) -> tuple[Axis, Axis] | None:
        """An axis, and an earlier one that it should equal."""
        for size in dims_of(result):
            for pair, as_one in self._pairs.items() if (doubts := _doubts(size)) else ():
                if _doubts(substitute(size, as_one)) < doubts:
                    return pair
        return None


def _doubts(size: Dim) -> int:
    """The operands of broadcasts, and the divisors that vary, in an expression."""
    count = 0
    for atom in itertools.chain.from_iterable(size.terms) if isinstance(size, Size) else ():
        count += len(atom.operands) * (atom.function == "broadcast")
        count += atom.function == "floordiv" and isinstance(atom.operands[1], Size)
        count += sum(map(_doubts, atom.operands))
    return count
