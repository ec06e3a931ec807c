"""Resize, one axis at a time: each output is a weighted sum of a few gathered inputs.

Where they lie is worked out by one set of formulas. For fixed sizes they run on arrays, now. For
sizes that vary the same NumPy calls add nodes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import Array
from dataflow.kernels.ir.sizes import Dim, divided, is_fixed
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Undecided,
    along_axis,
    as_floats,
    axis_of,
    cast,
    counted,
    integers,
    known,
    number,
    regrouped,
    shape_from,
    size_of,
    translates,
    unsupported,
)
from dataflow.ops.shape import spread
from dataflow.ops.varying import as_data, size_from

_BEFORE_OPSET_11 = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": None}
_SIMPLE = 4096
"""The greatest denominator of a scale that is taken for a fraction."""
_NEAR_HALF = 1e-6
"""A place this near to a half is a tie, as in onnxruntime."""
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - _NEAR_HALF),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + _NEAR_HALF),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _real(size: Dim, dtype: type[np.floating[Any]]) -> Any:
    return size if isinstance(size, int) else cast(as_data(size), dtype)


@attrs.frozen
class _Stretch:
    """One axis: its size before and after, and the part of it that is cropped out."""

    axis: int
    size: Dim
    count: Dim
    scale: float | None
    """None if it is the ratio of the two sizes, and that varies."""
    crop: Sequence[float] = (0, 1)
    is_idle: Value | None = None
    """Whether all axes happen to keep their sizes, so that nothing moves."""

    def sources(self, mode: str, real: type[np.floating[Any]]) -> Any:
        """Where each output lies among the inputs, worked out in the precision of `real`."""
        limits.check_tensor("its output", [self.count])
        steps = counted(self.count).astype(real)
        if 0 in (self.count, self.size):
            return steps
        places = self._places(steps, mode, real).astype(real)
        return places if self.is_idle is None else ops.where(self.is_idle, steps, places)

    def _places(self, steps: Any, mode: str, real: type[np.floating[Any]]) -> Any:
        """Python's numbers take the precision of the array beside them."""
        size, count = (_real(n, real) for n in (self.size, self.count))
        scale = count / np.maximum(size, 1) if self.scale is None else self.scale
        last, (start, end) = size - 1, self.crop
        gaps = max(count - 1, 1) if isinstance(count, int) else ops.maximum(count - 1, 1)
        match mode:
            case "half_pixel":
                return (steps + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                exact = scale if self.scale is None else real(scale)
                offset = size / 2 * (1 - count / (size * exact))
                return offset + (steps + np.float64(0.5)) / exact - 0.5
            case "pytorch_half_pixel":
                return ((steps + 0.5) / scale - 0.5) * (count > 1)
            case "tf_half_pixel_for_nn":
                return (steps + 0.5) / scale
            case "asymmetric":
                return steps / scale
            case "align_corners":
                return steps * last / gaps
            case "tf_crop_and_resize":
                across = steps * (end - start) * last / gaps + start * last
                return np.where(count > 1, across, steps + (start + end) / 2 * last)
        raise unsupported(f"coordinate_transformation_mode={mode!r}")


@attrs.frozen
class _Filter:
    mode: str
    coordinate_transformation_mode: str
    nearest_mode: str | None
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0
    antialias: int = 0

    def apply(self, x: Value, stretch: _Stretch) -> Value:
        # A scale of 0.2 is stored a little high, so that exactly, 1 / 0.2 would fall short of 5.
        # Which element is nearest is therefore decided in float32, as it is in onnxruntime.
        how, axis = self.coordinate_transformation_mode, stretch.axis
        if self._repeats(stretch):
            dims, copies = dims_of(x), int(stretch.scale or 0)
            shape = (*dims[: axis + 1], copies, *dims[axis + 1 :])
            return regrouped(spread(ops.expand_dims(x, axis + 1), shape), axis, axis + 2, -1)
        places, last = stretch.sources(how, np.float32), number(stretch.size - 1)
        is_table = isinstance(places, np.ndarray) and is_fixed(stretch.size)
        if is_table and np.array_equal(places, counted(stretch.size)):
            return x
        if self.mode == "nearest":
            # Opset 10 states no rounding. onnxruntime rounds up when shrinking.
            rounding = self.nearest_mode or ("ceil" if (stretch.scale or 1) < 1 else "floor")
            nearest = _ROUNDINGS[rounding](places.astype(np.float64))
            y = ops.take(x, np.clip(nearest, 0, last).astype(np.int64), axis)
        else:
            terms = (
                ops.take(x, taps, axis) * along_axis(weights.astype(x.dtype), axis, x.ndim)
                for taps, weights in self._taps(stretch.sources(how, np.float64), stretch)
            )
            y = functools.reduce(ops.add, terms)
        if how != "tf_crop_and_resize":
            return y
        inside = along_axis((places >= 0) & (places <= last), axis, x.ndim)
        return ops.where(inside, y, x.dtype.type(self.extrapolation_value))

    def _repeats(self, stretch: _Stretch) -> bool:
        """Whether it gives each element a whole number of times, which needs no indices."""
        how = self.mode, self.coordinate_transformation_mode, self.nearest_mode or "floor"
        is_whole = stretch.scale is not None and stretch.count == stretch.size * int(stretch.scale)
        return how == ("nearest", "asymmetric", "floor") and is_whole and not is_fixed(stretch.size)

    def _taps(self, places: Any, stretch: _Stretch) -> list[tuple[Any, Any]]:
        """Against aliasing, the filter widens as the axis shrinks."""
        if self.antialias and stretch.scale is None:
            raise Undecided("the width of its filter depends on sizes that vary; fix them")
        narrowing = min(stretch.scale or 1, 1) if self.antialias else 1
        reach = math.ceil((2 if self.mode == "cubic" else 1) / narrowing)
        limits.check_nodes(8 * reach)
        taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._response(abs(taps - places) * narrowing)
        if self.exclude_outside:
            weights = weights * ((taps >= 0) & (taps < number(stretch.size)))
        total = weights.sum(0)
        weights = weights / np.where(total == 0, 1, total)
        taps = np.clip(taps, 0, number(stretch.size - 1))
        return [(taps[row], weights[row]) for row in range(2 * reach)]

    def _response(self, distance: Any) -> Any:
        if self.mode != "cubic":
            return np.where(distance < 1, 1 - distance, 0)
        a = self.cubic_coeff_a
        near = np.polyval([a + 2, -(a + 3), 0, 1], distance)
        far = a * np.polyval([1, -5, 8, -4], distance)
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _resized(x: Value, stretches: Sequence[_Stretch], filter_: _Filter) -> Value:
    if filter_.mode not in ("nearest", "linear", "cubic"):
        raise unsupported(f"mode={filter_.mode!r}")
    if filter_.nearest_mode not in (None, *_ROUNDINGS):
        raise unsupported(f"nearest_mode={filter_.nearest_mode!r}")
    if filter_.coordinate_transformation_mode != "tf_crop_and_resize":
        if all(each.count == each.size for each in stretches):
            return x  # as in onnxruntime, though a scale may be a little over 1
        stretches = [each for each in stretches if each.scale != 1]
        if all(1 < (each.scale or 0) < 2 for each in stretches):
            gained = sum(each.count - each.size for each in stretches)
            is_idle = None if is_fixed(gained) else as_data(gained) == 0
            stretches = [attrs.evolve(each, is_idle=is_idle) for each in stretches]
    y = x if filter_.mode == "nearest" else as_floats(x)
    for stretch in stretches:
        y = filter_.apply(y, stretch)
    if y.dtype.kind != x.dtype.kind:
        # ONNX does not say how to round. onnxruntime cuts off the fraction, unless it antialiases.
        whole = ops.rint(y) if filter_.antialias else ops.trunc(y + ops.sign(y) * 1e-6)
        y = ops.clip(whole, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return cast(y, x.dtype)


def _by_scales(x: Value, axes: Sequence[int], scales: Array) -> list[_Stretch]:
    if scales.shape != (len(axes),) or not (scales > 0).all():
        raise GraphError(f"expected {len(axes)} positive scales, got {scales}; export it again")
    sizes = [dims_of(x)[axis] for axis in axes]
    counts = map(_scaled, sizes, scales)
    return list(map(_Stretch, axes, sizes, counts, scales.tolist()))


def _scaled(size: Dim, scale: np.floating[Any]) -> Dim:
    """In the scale's own precision, in which 10 * 0.7 is 7.

    A scale that is a simple fraction, or a hair above one, gives what the fraction does. One that
    is a hair below may fall short of a whole number or not, so that is left to the arithmetic.
    """
    if isinstance(size, int):
        return int(scale * size)
    ratio = Fraction(float(scale)).limit_denominator(_SIMPLE)
    if type(scale)(ratio.numerator / ratio.denominator) == scale and ratio <= float(scale):
        return size * ratio.numerator // ratio.denominator
    return size_from(cast(_real(size, type(scale)) * scale, np.int64))


def _by_sizes(x: Value, axes: Sequence[int], given: Value, policy: str) -> list[_Stretch]:
    wanted, dims = shape_from("sizes", given), [dims_of(x)[axis] for axis in axes]
    if policy == "stretch" and not is_fixed(*wanted, *dims):
        return list(map(_stretch_to, axes, dims, wanted))
    counts = known("sizes", given)
    sizes = np.array([size_of(x, axis) for axis in axes])
    scales = counts / np.maximum(sizes, 1)
    if policy != "stretch":
        scales[:] = {"not_larger": scales.min(), "not_smaller": scales.max()}[policy]
        counts = (scales * sizes + 0.5).astype(np.int64)
    columns = axes, sizes.tolist(), counts.tolist(), scales.tolist()
    return [_Stretch(*row) for row in zip(*columns, strict=True)]


def _stretch_to(axis: int, size: Dim, count: Dim) -> _Stretch:
    if isinstance(size, int) and isinstance(count, int):
        return _Stretch(axis, size, count, count / max(size, 1))
    times, rest = divided(count, size or 1)
    return _Stretch(axis, size, count, times if rest == 0 and isinstance(times, int) else None)


@translates("AffineGrid")
def _affine_grid(node: OnnxNode, theta: Value, size: Value, *, align_corners: int) -> Value:
    """Its function body loses a batch of 1, and divides by zero for an axis of 1."""
    space = integers("size", size)[2:]
    limits.check_tensor("its output", (*space, len(space) + 1))
    # Counted down from 1, where onnxruntime puts the only point of an axis.
    axes = [
        np.linspace(1, -1, n)[::-1] * (1 if align_corners else 1 - 1 / max(n, 1)) for n in space
    ]
    grid = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(space)], -1)
    points = grid.reshape(-1, len(space) + 1).astype(theta.dtype)
    return regrouped(ops.matmul(points, ops.swapaxes(theta, 1, 2)), 1, 2, *space)


@translates("Resize", "Upsample")
def _resize(
    node: OnnxNode,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **options: Any,
) -> Value:
    if node.schema.since_version < 11:
        scales, options = roi, {**options, **_BEFORE_OPSET_11}
    chosen, filter_ = [axis_of(x, axis) for axis in axes or range(x.ndim)], _Filter(**options)
    if sizes is not None and sizes.size != 0:
        stretches = _by_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    else:
        stretches = _by_scales(x, chosen, known("scales", () if scales is None else scales))
    if filter_.coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        crops = dict(zip(chosen, known("roi", roi).reshape(2, -1).T.tolist(), strict=True))
        stretches = [attrs.evolve(each, crop=crops[each.axis]) for each in stretches]
    return _resized(x, stretches, filter_)
