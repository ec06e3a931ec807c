"""Resize, one axis at a time: each output is a weighted sum of a few gathered inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.types import Array
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    along_axis,
    as_floats,
    axis_of,
    cast,
    integers,
    known,
    regrouped,
    size_of,
    sizes_of,
    translates,
    unsupported,
)

_BEFORE_OPSET_11 = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": None}
_NEAR_HALF = 1e-6
"""A place this near to a half is a tie, as in onnxruntime."""
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - _NEAR_HALF),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + _NEAR_HALF),
    "floor": np.floor,
    "ceil": np.ceil,
}


@attrs.frozen
class _Stretch:
    """One axis: its size before and after, and the part of it that is cropped out."""

    axis: int
    size: int
    count: int
    scale: float
    crop: Sequence[float] = (0, 1)

    def sources(self, mode: str, real: type[np.floating[Any]]) -> Array:
        """Where each output lies among the inputs, worked out in the precision of `real`."""
        limits.check_tensor("its output", [self.count])
        steps: Array = np.arange(self.count, dtype=real)
        if not self.count:
            return steps
        last, scale, (start, end) = self.size - 1, self.scale, self.crop
        centred: Array = (steps + 0.5) / scale - 0.5  # Python's floats take the array's precision
        match mode:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                offset = self.size / 2 * (1 - self.count / (self.size * real(scale)))
                return np.asarray(offset + (steps + np.float64(0.5)) / real(scale) - 0.5, real)
            case "pytorch_half_pixel":
                return centred * (self.count > 1)
            case "tf_half_pixel_for_nn":
                return (steps + 0.5) / scale
            case "asymmetric":
                return steps / scale
            case "align_corners":
                return np.asarray(steps * last / max(self.count - 1, 1))
            case "tf_crop_and_resize" if self.count > 1:
                return steps * (end - start) * last / (self.count - 1) + start * last
            case "tf_crop_and_resize":
                return steps + (start + end) / 2 * last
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
        places = stretch.sources(how, np.float32)
        if np.array_equal(places, np.arange(stretch.size)):
            return x
        if self.mode == "nearest":
            # Opset 10 states no rounding. onnxruntime rounds up when shrinking.
            rounding = self.nearest_mode or ("ceil" if stretch.scale < 1 else "floor")
            nearest = _ROUNDINGS[rounding](places.astype(np.float64))
            y = ops.take(x, nearest.clip(0, stretch.size - 1).astype(np.int64), axis)
        else:
            terms = (
                ops.take(x, taps, axis) * along_axis(weights.astype(x.dtype), axis, x.ndim)
                for taps, weights in self._taps(stretch.sources(how, np.float64), stretch)
            )
            y = functools.reduce(ops.add, terms)
        if how != "tf_crop_and_resize":
            return y
        inside = along_axis((places >= 0) & (places <= stretch.size - 1), axis, x.ndim)
        return ops.where(inside, y, x.dtype.type(self.extrapolation_value))

    def _taps(self, places: Array, stretch: _Stretch) -> list[tuple[Array, Array]]:
        """Against aliasing, the filter widens as the axis shrinks."""
        narrowing = min(stretch.scale, 1) if self.antialias else 1
        reach = math.ceil((2 if self.mode == "cubic" else 1) / narrowing)
        limits.check_nodes(8 * reach)
        taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._response(abs(taps - places) * narrowing)
        if self.exclude_outside:
            weights *= (taps >= 0) & (taps < stretch.size)
        total = weights.sum(0)
        weights /= np.where(total == 0, 1, total)
        return list(zip(taps.clip(0, stretch.size - 1), weights, strict=True))

    def _response(self, distance: Array) -> Array:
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
    stretches = []
    for axis, scale in zip(axes, scales, strict=True):
        if scale != 1 or x.shape[axis] is not None:
            size = size_of(x, axis)
            # In the scale's own precision, in which 10 * 0.7 is 7.
            stretches.append(_Stretch(axis, size, int(scale * size), float(scale)))
    return stretches


def _by_sizes(x: Value, axes: Sequence[int], counts: Array, policy: str) -> list[_Stretch]:
    sizes = np.array([size_of(x, axis) for axis in axes])
    scales = counts / np.maximum(sizes, 1)
    if policy != "stretch":
        scales[:] = {"not_larger": scales.min(), "not_smaller": scales.max()}[policy]
        counts = (scales * sizes + 0.5).astype(np.int64)
    columns = axes, sizes.tolist(), counts.tolist(), scales.tolist()
    return [_Stretch(*row) for row in zip(*columns, strict=True)]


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
        stretches = _by_sizes(x, chosen, known("sizes", sizes), keep_aspect_ratio_policy)
    else:
        stretches = _by_scales(x, chosen, known("scales", () if scales is None else scales))
    if filter_.coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        crops = dict(zip(chosen, known("roi", roi).reshape(2, -1).T.tolist(), strict=True))
        sizes_of(x, chosen)  # defers the node, since an axis that varies has no stretch to crop
        stretches = [attrs.evolve(each, crop=crops[each.axis]) for each in stretches]
    return _resized(x, stretches, filter_)
