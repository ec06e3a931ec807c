"""What an operator's `lower` rule writes its instructions with.

A rule sees one token's tensors, in their logical shapes. Indexing, `transpose`, `moveaxis`,
`broadcast_to` and `windows` are methods of `Tensor`, and are free. Results are laid out in memory
like their operands, and neighbouring maps and copies run as one loop, so a rule need not think
about either. A convolution of x[n, c, t] with weight[o, c, k] is:

    windows = builder.pad(x, [(0, 0), (0, 0), (1, 1)]).windows(2, size=3)   # [n, c, t, k]
    rows = windows.moveaxis(1, 2)                                           # [n, t, c, k]
    builder.contract(rows, weight.moveaxis(0, -1), depth=2).moveaxis(-1, 1) # [n, o, t]

Groups are a batch axis of `contract`. Ask `supports(function, dtype)` in `lowerable`. Misuse is a
fault in the rule, and raises `ValueError`.

A size that varies is a `Size`. Where the tokens could make a view wrong, use the builder's
`broadcast`, `index` and `conform`, which add a bound. A rule that needs a fixed size lets `Varies`
be raised, and its node stays on NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

from dataflow.kernels.ir import products, quantized, sizes
from dataflow.kernels.ir.emitter import Emitter, broadcast_shapes, common_size, shared_dtype
from dataflow.kernels.ir.instructions import (
    INT8,
    INT64,
    UINT8,
    Array,
    Blocks,
    Growth,
    Routine,
    State,
    Tensor,
    Unsupported,
    supports,
)
from dataflow.kernels.ir.scanning import Scan
from dataflow.kernels.ir.sizes import Dim, Size

__all__ = ["Blocks", "Builder", "Tensor", "broadcast_shapes", "supports"]

Body: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""From the carried values and this round's slices, to the next carried values and the results."""


class Builder(Emitter):
    """Adds products, loops and states to what an `Emitter` has, and makes the routine."""

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """As `numpy.matmul`, for one dtype. A constant on either side is packed once."""
        if right.ndim == 1 or right.ndim == 2:
            return self.contract(left, right)
        if left.ndim == 1:
            return self.contract(left, right.moveaxis(-2, 0))
        if left.ndim == 2:
            return self.contract(left, right.moveaxis(-2, 0)).moveaxis(0, -2)
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (self.broadcast(x, (*batch, *x.shape[-2:])) for x in (left, right))
        return self.contract(left, right, batch=len(batch))

    def contract(self, left: Tensor, right: Tensor, *, batch: int = 0, depth: int = 1) -> Tensor:
        """left[*batch, *rows, *depth] times right[*batch, *depth, *columns], summed over depth.

        It gives [*batch, *rows, *columns]. `batch` and `depth` count axes; rows and columns are
        the axes left over, if any. Operands may have any strides, so windows are never copied.
        """
        shared_dtype("matmul", [left, right])
        return products.contract(self, *self._agreed(left, right, batch, depth), batch, depth)

    def contract_integers(
        self,
        left: Tensor,
        left_zero: Tensor,
        right: Tensor,
        right_zero: Tensor,
        *,
        batch: int = 0,
        depth: int = 1,
    ) -> Tensor:
        """`contract(left - left_zero, right - right_zero)`, of int8 or uint8, exactly in int32.

        `left_zero` broadcasts to [*batch, *rows], and `right_zero` to [*batch, *columns].
        """
        if not {left.dtype, right.dtype} <= {INT8, UINT8}:
            raise Unsupported(f"expected int8 or uint8, got {left.dtype} and {right.dtype}")
        left, right = self._agreed(left, right, batch, depth)
        return quantized.contract_integers(self, left, left_zero, right, right_zero, batch, depth)

    def matmul_blocks(self, x: Tensor, codes: Array, blocks: Blocks) -> Tensor:
        """x[..., depth] times the transpose of the weights that `blocks` makes of `codes`.

        The last block may reach past the depth.
        """
        return quantized.matmul_blocks(self, x, codes, blocks)

    def _agreed(self, left: Tensor, right: Tensor, batch: int, depth: int) -> tuple[Tensor, Tensor]:
        outer, count = left.ndim - depth, batch + depth
        if outer < batch or right.ndim < count:
            raise ValueError(f"{left.shape} and {right.shape} lack batch or depth axes")
        shared = list(map(common_size, (*left.shape[:batch], *left.shape[outer:]), right.shape))
        left = self.conform(left, (*shared[:batch], *left.shape[batch:outer], *shared[batch:]))
        return left, self.conform(right, (*shared, *right.shape[count:]))

    def scan(
        self,
        body: Body,
        carried: Sequence[Tensor],
        sliced: Sequence[Tensor] = (),
        count: Dim | None = None,
        reverse: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Loop over axis 0 of `sliced`. Give the last carried values, and each result's stack.

        `body` is called once, writes with this builder, and may read any tensor from outside. With
        `reverse` the last slice comes first, and each result stays at its slice's position.
        """
        rounds = common_size(*(x.shape[0] for x in sliced), *([] if count is None else [count]))
        sliced = [self.conform(x, (rounds, *x.shape[1:])) for x in sliced]
        order = slice(None, None, -1 if reverse else 1)
        if rounds == 1:
            fed, results = self._round(body, list(carried), [x[0] for x in sliced])
            return fed, [x[None] for x in results]
        loop, evidence = Scan(self.path, rounds), self._evidence
        # A body cannot tell a constant's slices from any other data, so they are copied.
        sources = [
            self.copy(Tensor.new(x.shape, x.dtype), x) if x.is_constant else x for x in sliced
        ]
        first, self._evidence = len(self._instructions), []
        fed, results = self._round(
            body, [loop.carry(x) for x in carried], [loop.slice(x[order]) for x in sources]
        )
        inside, kept = self._instructions[first:], [*results, *self._evidence]
        del self._instructions[first:]
        if rounds:
            instructions, finals, stacks = loop.close(inside, fed, kept)
            self._instructions += instructions
            self._evidence = evidence + stacks[len(results) :]
            return finals, [x[order] for x in stacks[: len(results)]]
        self._evidence = evidence
        del self._checks[len(evidence) // 2 :]
        empty = [self.constant(0, x.dtype).broadcast_to((0, *x.shape)) for x in results]
        return list(carried), empty

    def growing(self, shape: Sequence[Dim], dtype: DTypeLike, growth: Growth) -> Tensor:
        """The previous value of a state that `append` will feed."""
        roomy = list(shape)
        roomy[growth.axis] = growth.capacity
        return self.placeholder(roomy, dtype).part(growth.axis, 0, shape[growth.axis])

    def append(self, previous: Tensor, parts: Sequence[Tensor], growth: Growth) -> Tensor:
        """`concatenate([previous, *parts])`, for which only the parts are copied."""
        shared_dtype("cast", [previous, *parts])
        axis, length = growth.axis, previous.shape[growth.axis]
        previous, *parts = self._agreeing([previous, *parts], axis)
        fed = attrs.evolve(previous, buffer=attrs.evolve(previous.buffer))
        longer = fed.part(axis, 0, sizes.total([length, *(part.shape[axis] for part in parts)]))
        return self._fill(longer, parts, axis, length)

    def finish(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        parameters: Sequence[Tensor] = (),
        states: Sequence[State] = (),
    ) -> Routine:
        states = tuple(state if state.growth else self._fitted(state) for state in states)
        outputs = tuple(map(self.contiguous, [*outputs, *self._verdict()]))
        work, checks, bounds = self._instructions, self._checks, self._bounds.values()
        ports = tuple(inputs), tuple(parameters), states, outputs
        return Routine(*ports, tuple(work), tuple(checks), tuple(bounds))

    def _fitted(self, state: State) -> State:
        """A size that varies may change from step to step, but no other."""
        previous, fed = state.previous, state.fed
        if (fed.ndim, fed.dtype) != (previous.ndim, previous.dtype):
            raise ValueError(f"a state that holds {previous} is fed {fed}")
        pairs = zip(previous.shape, fed.shape, strict=True)
        fed = self.conform(fed, [new if isinstance(old, Size) else old for old, new in pairs])
        return State(previous, self.contiguous(fed), state.delay)

    def _round(
        self, body: Body, carried: list[Tensor], slices: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        fed, results = body(list(carried), slices)
        for old, new in zip(carried, fed, strict=True):
            if (old.ndim, old.dtype) != (new.ndim, new.dtype):
                raise ValueError(f"a loop that carries {old} is fed {new}")
            if old.shape != new.shape and not sizes.is_fixed(*old.shape, *new.shape):
                raise sizes.Varies(f"a loop that carries shape {old.shape} is fed {new.shape}")
        pairs = zip(carried, fed, strict=True)
        return [self.conform(new, old.shape) for old, new in pairs], list(results)

    def _verdict(self) -> list[Tensor]:
        verdict = self.constant([0, 0], INT64)
        for number in reversed(range(len(self._checks))):
            passed, actual = self._evidence[2 * number : 2 * number + 2]
            axes = range(passed.ndim)
            offenders = self.map("select", passed, np.iinfo(INT64).min, self.cast(actual, INT64))
            worst = self.reduce("max", offenders, axes, may_be_empty=True)[None]
            failure = self.concatenate([self.constant([number + 1], INT64), worst])
            all_passed = self.reduce("min", passed, axes, may_be_empty=True)
            verdict = self.map("select", all_passed, verdict, failure)
        return [verdict] if self._checks else []
