"""Indices with several arrays or a mask, and the indexed update behind `x.at[index]`.

Both come down to one array of positions. The index's slices give a view, the axes that its arrays
pick from are moved to the front of that and merged, and the arrays are merged to match.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.graph.array_methods import as_indices, holds_values
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.sizes import Dim, at_most
from dataflow.ops import elementwise
from dataflow.ops.dispatch.implementing import (
    NoImplementation,
    array,
    cut,
    implements,
    length,
    promotable,
    setting,
    sizes,
)
from dataflow.ops.dispatch.layout import moveaxis
from dataflow.ops.indexing import take
from dataflow.ops.joining import concatenate
from dataflow.ops.scatter import scatter
from dataflow.ops.shape import along, broadcast_to
from dataflow.ops.varying import arange

_WHOLE = slice(None)
_DATA_DEPENDENT = "a mask that depends on the tokens, which numpy.where can apply,"


def _is_basic(entry: Any) -> bool:
    return entry is None or entry is ... or isinstance(entry, slice | int | np.integer)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Value | np.ndarray) and entry.dtype == bool


@attrs.frozen
class _Index:
    """An index of one array, taken apart."""

    source: Value
    """The array, with an axis for each None in the index."""
    box: tuple[slice, ...]
    """A slice for each axis. It is whole where an array picks."""
    arrays: dict[int, Any]
    """By the axis that each picks from."""
    place: int
    """Where NumPy puts the arrays' own axes in the result."""

    @classmethod
    def of(cls, indexed: Value, key: Any, *, is_advanced: bool = False) -> _Index:
        """In an advanced index, an integer counts as an array. Only then is its range checked."""
        x = indexed
        given = key if isinstance(key, tuple) else (key,)
        entries = [entry if _is_basic(entry) else as_indices(entry) for entry in given]
        is_advanced |= not all(map(_is_basic, entries))
        used = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
        if used > x.ndim or sum(entry is ... for entry in entries) > 1:
            raise IndexError(f"expected at most {x.ndim} indices and one `...`, got {key!r}")
        box: list[slice] = []
        arrays: dict[int, Any] = {}
        picking = []
        for number, entry in enumerate(entries):
            axis = len(box)
            if entry is ...:
                box += [_WHOLE] * (x.ndim - used)
            elif entry is None:
                x, used = x[(*[_WHOLE] * axis, None)], used + 1
                box.append(_WHOLE)
            elif isinstance(entry, slice):
                box.append(entry)
            elif not is_advanced:
                if x.shape[axis] is None:
                    return cls.of(indexed, key, is_advanced=True)
                box.append(slice(entry, entry + 1 or None))
            else:
                picked = _positions(entry, x.shape[axis:]) if _is_mask(entry) else [entry]
                arrays.update(enumerate(picked, axis))
                box += [_WHOLE] * len(picked)
                picking.append(number)
        are_adjacent = bool(picking) and picking[-1] - picking[0] < len(picking)
        box += [_WHOLE] * (x.ndim - len(box))
        return cls(x, tuple(box), arrays, min(arrays) if are_adjacent else 0)

    @property
    def view(self) -> Value:
        """The box, with the axes that arrays pick from in front."""
        return _moved(self.source[self.box], list(self.arrays), range(len(self.arrays)))

    def rows_and_positions(self, view: Value) -> tuple[Value, Value]:
        """Looking each coordinate up wraps a negative one, and refuses one that is out of range."""
        first, *others = self.arrays.values()
        if not others:
            return view, array(first)
        picked, rest = sizes(view)[: len(self.arrays)], sizes(view)[len(self.arrays) :]
        offsets = (np.arange(n) * math.prod(picked[axis + 1 :]) for axis, n in enumerate(picked))
        terms = [
            take(table, each, 0) for table, each in zip(offsets, [first, *others], strict=True)
        ]
        return view.reshape(math.prod(picked), *rest), sum(terms[1:], terms[0])


def _positions(mask: Any, shape: tuple[int | None, ...]) -> tuple[Any, ...]:
    if isinstance(mask, Value) and mask.known is None:
        raise NoImplementation(_DATA_DEPENDENT)
    if not mask.ndim or mask.shape != shape[: mask.ndim]:
        raise IndexError(f"expected a mask for axes of sizes {shape}, got shape {mask.shape}")
    return np.nonzero(setting("a mask", mask))


def _moved(x: Value, sources: Any, destinations: Any) -> Value:
    is_in_place = list(sources) == list(destinations)
    return x if is_in_place else moveaxis(x, sources, destinations)


@implements("index")
def _getitem(x: Value, key: Any) -> Value:
    index = _Index.of(x, key)
    rows, positions = index.rows_and_positions(index.view)
    own = range(positions.ndim)
    return _moved(take(rows, positions, 0), own, [index.place + axis for axis in own])


@implements("at")
def _updated(x: Value, key: Any, values: Any, combine: str | None) -> Value:
    """`x` after `x[key] = values`, or after `numpy.add.at` and its kin, named by `combine`."""
    new = _converted(values, x)
    if isinstance(key, Value) and key.dtype == bool and key.known is None:
        return _masked(x, key, new, combine)
    index, old = _Index.of(x, key), x[key]
    new = _spread(new, old)
    if not index.arrays:
        block = new if combine is None else getattr(elementwise, combine)(old, new)
        entries = key if isinstance(key, tuple) else (key,)
        if any(isinstance(entry, int | np.integer) for entry in entries):
            block = block.reshape([-1 if n is None else n for n in index.source[index.box].shape])
    else:
        view = index.view
        rows, positions = index.rows_and_positions(view)
        own = range(positions.ndim)
        new = _moved(new, [index.place + axis for axis in own], own)
        if positions.ndim != 1:
            count = math.prod(sizes(positions))
            new = new.reshape(count, *(-1 if n is None else n for n in rows.shape[1:]))
        block = scatter(rows, positions.reshape(-1), new, combine)
        if len(index.arrays) > 1:
            block = block.reshape(sizes(view))
        block = _moved(block, range(len(index.arrays)), list(index.arrays))
    result = with_block(index.source, index.box, block)
    if not index.arrays and old.size == x.size:  # none of `x` may be left to set the pace
        result = along(result, x)
    return result if result.ndim == x.ndim else result.reshape(sizes(x))


def _converted(values: Any, x: Value) -> Value:
    """Floats are rounded to the array's precision. They are never cut to integers in silence."""
    new = promotable(values)
    kind = np.result_type(new.dtype if isinstance(new, Value) else new)
    if not np.can_cast(kind, x.dtype, "same_kind") and (kind.kind, x.dtype.kind) != ("i", "u"):
        raise TypeError(f"expected updates that fit {x.dtype}, got {kind}; convert with .astype")
    return array(new if isinstance(new, Value) else np.array(new, x.dtype), x.dtype)


def _spread(new: Value, old: Value) -> Value:
    while new.ndim > old.ndim and new.shape[0] == 1:
        new = new[0]
    if old.type.is_fixed:
        return new if new.shape == old.shape else broadcast_to(new, sizes(old))
    return elementwise.where(True, new, old)


def _masked(x: Value, mask: Value, new: Value, combine: str | None) -> Value:
    if mask.ndim + new.ndim > x.ndim:
        raise NoImplementation(f"a list of updates for {_DATA_DEPENDENT}")
    if mask.shape != x.shape[: mask.ndim]:
        raise IndexError(f"expected a mask for axes of sizes {x.shape}, got shape {mask.shape}")
    combined = new if combine is None else getattr(elementwise, combine)(x, new)
    return elementwise.where(mask[(..., *[None] * (x.ndim - mask.ndim))], combined, x)


def with_block(x: Value, box: Sequence[slice], block: Value, axis: int = 0) -> Value:
    """`x` with `block` in place of `x[box]`."""
    if axis == len(box):
        return block
    span, size = box[axis], dims_of(x)[axis]
    if span in (_WHOLE, slice(0, size)):
        return with_block(x, box, block, axis + 1)
    inside = with_block(cut(x, axis, span), box, block, axis + 1)
    if run := _unbroken_run(span, size):
        parts = cut(x, axis, slice(run.start)), inside, cut(x, axis, slice(run.stop, None))
        return concatenate([part for part in parts if part.shape[axis] != 0], axis)
    if x.shape[axis] is None:
        rows, new = (_moved(each, [axis], [0]) for each in (x, inside))
        return _moved(scatter(rows, arange(size)[span], new), [0], [axis])
    sources = np.arange(count := length(x, axis))
    sources[span] = count + np.arange(len(sources[span]))
    return take(concatenate([x, inside], axis), sources, axis)


def _unbroken_run(span: slice, size: Dim) -> range | None:
    """The places that it takes, if they are neighbours and the same for every token."""
    if isinstance(size, int):
        places = range(size)[span]
    elif span.stop is not None and (span.start or 0) >= 0 and at_most(span.stop, size):
        places = range(span.stop)[span] if span.stop >= 0 else range(0)
    else:
        return None
    return places if places.step == 1 else None


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Value:
    x = array(a).reshape(-1) if axis is None else array(a)
    places = as_indices(indices)
    if mode != "raise":
        count = length(x, axis or 0)
        if mode not in ("wrap", "clip"):
            raise ValueError(f"expected 'raise', 'wrap' or 'clip' as mode=, got {mode!r}")
        places = places % count if mode == "wrap" else np.clip(places, 0, count - 1)
    return take(x, places, axis or 0)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Value:
    x = array(arr).reshape(-1) if axis is None else array(arr)
    if x.ndim != np.ndim(indices):
        raise ValueError(f"expected indices of rank {x.ndim}, got {np.ndim(indices)}")
    if x.ndim == 1:
        return take(x, indices, axis or 0)
    key: list[Any] = list(np.indices(sizes(x), sparse=True))
    key[axis or 0] = indices
    return _getitem(x, tuple(key))


@implements(np.choose)
def _choose(a: Any, choices: Any) -> Value:
    which, *options = np.broadcast_arrays(array(a), *choices)
    # A negative number is as far out of range as a large one.
    places = elementwise.where(which < 0, len(options), which)
    return take_along_axis(np.stack(options), places[None], 0)[0]


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Value:
    if holds_values(condition):
        raise NoImplementation(_DATA_DEPENDENT)
    return take(a, np.flatnonzero(condition), axis)
