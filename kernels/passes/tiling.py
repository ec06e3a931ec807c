"""Run a chain of steps tile by tile, so that a large value between them is never whole in memory.

Attention is the usual case. The scores of [heads, queries, keys] come from one product, pass
through a softmax, and go into another. Each of those steps treats the heads apart, and within a
head the queries:

    for each head:
        transpose its keys
        for each block of queries:
            scores; their maximum; exp; their sum; the product with the values

Steps can share an outer loop if, in each buffer that passes between them, it runs along the
outermost axis. Unless something else reads it, such a buffer then shrinks to one tile, and each
thread has its own. A loop's index is a symbol like any other, in the offsets of the views it moves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import attrs

from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import Buffer, Product, Tensor
from dataflow.kernels.ir.sizes import Dim, at_most
from dataflow.kernels.passes.steps import Loop, Step, Tiled, readers_of

WORKER, WORKERS = f"{sizes.INDEX}worker", "workers"
"""The symbols for a thread's number, and for how many there may be."""

_LARGE_BYTES = 192 << 10
_BLOCK_ROWS = 24
"""Products' tiles of any usual height divide it."""
_MOST_STEPS_APART = 64

_Member = Loop | Product


def tile(steps: Sequence[Step], leaving: Sequence[Tensor]) -> list[Step]:
    stored = {view.buffer for view in leaving}
    tiled = _tile(steps, stored, 0)
    used = stored | {view.buffer for step in tiled for view in step.operands}
    return [_for_each_thread(step, used) if isinstance(step, Tiled) else step for step in tiled]


def _tile(steps: Sequence[Step], stored: Collection[Buffer], level: int) -> list[Step]:
    ordered, readers = list(steps), readers_of(steps)
    writers = Counter(view.buffer for step in steps for view in step.results)
    for seed in filter(_is_seed, steps):
        assert isinstance(seed, Product)
        if seed not in ordered:
            continue
        first = ordered.index(seed)
        near = ordered[max(0, first - _MOST_STEPS_APART) : first + _MOST_STEPS_APART]
        chain = _Chain(seed, readers, writers, stored)
        if chain.gather(near):
            members = [step for step in near if step in chain.axes]
            ordered[ordered.index(members[-1])] = whole = chain.tiled(members, level)
            ordered = [step for step in ordered if step not in chain.axes]
            for view in whole.operands:
                readers.setdefault(view.buffer, []).append(whole)
    return ordered


def _is_seed(step: Step) -> bool:
    """A product with weights is left whole, since it takes the rows of all lanes."""
    if not isinstance(step, Product) or step.operands[1].is_constant:
        return False
    result = step.result
    rows = sizes.product(result.shape[:-1])
    is_large = not at_most(result.size * result.dtype.itemsize, _LARGE_BYTES)
    return is_large and not at_most(rows, _BLOCK_ROWS) and result.is_whole


class _Chain:
    """The steps that share one loop, along the outermost axis of a product's result."""

    def __init__(
        self,
        seed: Product,
        readers: dict[Buffer, list[Step]],
        writers: Counter[Buffer],
        stored: Collection[Buffer],
    ) -> None:
        self._seed, self._readers, self._stored = seed, readers, stored
        self._writers = writers
        *outer, _ = (axis for axis, size in enumerate(seed.result.shape) if size != 1)
        self._length = seed.result.shape[outer[0]]
        self._block = _BLOCK_ROWS if len(outer) == 1 and outer[0] >= seed.batch else 1
        self.axes: dict[Step, int] = {seed: outer[0]}
        """Each member's own axis that the loop runs along."""
        self._private: set[Buffer] = set()

    def gather(self, near: Sequence[Step]) -> bool:
        """Take in what follows the product, up to the last reader of anything as large."""
        size, first = self._seed.result.size, near.index(self._seed)
        made, large = {self._seed.result.buffer}, {self._seed.result.buffer}
        later = iter(near[first + 1 :])
        while any(step not in self.axes for each in large for step in self._readers.get(each, ())):
            if (step := next(later, None)) is None:
                return False
            if views := [view for view in step.operands if view.buffer in made]:
                if not (isinstance(step, _Member) and self._join(step, views)):
                    return False
                self._private.update(view.buffer for view in views)
                made.add(step.result.buffer)
                if step.result.size == size and isinstance(step, Loop):
                    large.add(step.result.buffer)
        if not self._private:
            return False
        for step, axis in self.axes.items():
            (result,) = step.results
            if result.buffer in self._private and not self._fills(result, axis):
                return False
        self._private = set(filter(self._stays_inside, self._private))
        for step in [step for step in near if step not in self.axes]:
            self._take_in_packing(step)
        return True

    def tiled(self, members: Sequence[Step], level: int) -> Tiled:
        name = f"{sizes.INDEX}{level}"
        start = self._block * sizes.symbol(name)
        count = sizes.minimum(self._block, self._length - start) if self._block > 1 else 1
        smaller = {
            buffer: Buffer(buffer.dtype, buffer.size // self._length * self._block)
            for buffer in self._private
        }
        body = []
        for step in members:
            assert isinstance(step, _Member)
            axis = self.axes[step]
            each = step.result.shape[axis] // self._length

            def cut(view: Tensor, axis: int = axis, each: Dim = each) -> Tensor:
                if view.buffer not in smaller:
                    return view.part(axis, start * each, count * each)
                return attrs.evolve(view.part(axis, 0, count * each), buffer=smaller[view.buffer])

            body.append(_with_views(step, cut, axis))
        if self._block == 1:
            outside = {view.buffer for step in body for view in step.results}
            body = _tile(body, outside - set(smaller.values()), level + 1)
        rounds = (self._length + self._block - 1) // self._block
        return Tiled(self._seed.path, name, rounds, tuple(body))

    def _take_in_packing(self, step: Step) -> None:
        """A copy that lays out a product's right side is made for one tile at a time too."""
        if not isinstance(step, Loop) or not self._stays_inside(buffer := step.result.buffer):
            return
        for reader in self._readers[buffer]:
            axis = self.axes[reader]
            if not isinstance(reader, Product) or axis >= reader.batch:
                return
            views = [view for view in reader.operands if view.buffer is buffer]
            if not all(self._is_outermost(view, axis) for view in views):
                return
        if self._writers[buffer] == 1 and self._join(step, [step.result]):
            self._private.add(buffer)

    def _join(self, step: _Member, views: Sequence[Tensor]) -> bool:
        """Find the axis of a step along which these views of its own run outermost."""
        axes = range(step.result.ndim - isinstance(step, Product))
        if isinstance(step, Loop) and step.gathers:
            return False
        if isinstance(step, Product):
            right = step.operands[1]
            if right.is_constant:
                return False
            axes = range(step.batch) if right in views else axes
        for axis in axes:
            if all(self._is_outermost(view, axis) for view in views):
                self.axes[step] = axis
                return True
        return False

    def _is_outermost(self, view: Tensor, axis: int) -> bool:
        each, rest = sizes.divided(view.shape[axis], self._length)
        stride = view.strides[axis]
        if rest or view.shape[axis] * stride != view.buffer.size or not sizes.is_fixed(each):
            return False
        others = [n for n in range(view.ndim) if n != axis]
        reach = sizes.total((view.shape[n] - 1) * view.strides[n] for n in others)
        is_forward = all(at_most(0, view.strides[n]) for n in others)
        return is_forward and view.offset == 0 and at_most(reach, stride - 1)

    def _fills(self, result: Tensor, axis: int) -> bool:
        return result.size == result.buffer.size and self._is_outermost(result, axis)

    def _stays_inside(self, buffer: Buffer) -> bool:
        readers = self._readers.get(buffer)
        return buffer not in self._stored and bool(readers) and set(readers or ()) <= set(self.axes)


def _with_views(step: Step, change: Callable[[Tensor], Tensor], axis: int = -1) -> Step:
    """With `axis`, only the views that have that axis of the result."""
    if isinstance(step, Loop):
        return step.with_views(change)
    if isinstance(step, Tiled):
        return attrs.evolve(step, body=tuple(_with_views(each, change) for each in step.body))
    assert isinstance(step, Product)
    left, right = step.operands
    operands = change(left), change(right) if axis < step.batch else right
    return attrs.evolve(step, result=change(step.result), operands=operands)


def _for_each_thread(step: Tiled, used_outside: Collection[Buffer]) -> Step:
    own = {
        view.buffer: Buffer(view.dtype, _padded(view.size) * sizes.symbol(WORKERS))
        for view in step.results
        if view.buffer not in used_outside
    }

    def moved(view: Tensor) -> Tensor:
        if view.buffer not in own:
            return view
        offset = view.offset + _padded(view.buffer.size) * sizes.symbol(WORKER)
        return attrs.evolve(view, buffer=own[view.buffer], offset=offset)

    return _with_views(step, moved)


def _padded(size: Dim) -> Dim:
    """Two threads should not write to one cache line."""
    return (size + 15) // 16 * 16
