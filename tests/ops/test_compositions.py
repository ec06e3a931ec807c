"""Seeded chains of views and maths, which meet layouts that no table would list."""

import random

import pytest

from tests.ops.harness import check, on_arrays

SIZES = (1, 2, 3, 5, 8, 17)
MOST_ELEMENTS = 1500


def random_step(rng, shape):
    """An expression of `x`. Each keeps numbers near 1, so that rounding cannot build up."""
    rank, spread = len(shape), [rng.choice([size, 1]) for size in shape[rng.randint(0, 1) :]]
    other = f"{rng.choice(['w', 'f32'])}(*{spread})"
    anywhere = [
        f"x {rng.choice('+-')} {other}",
        f"x * ops.tanh({other})",
        f"ops.maximum(x, {other})",
        f"ops.where(b(*{spread}), x, -x)",
        f"ops.{rng.choice(['tanh', 'sigmoid', 'relu', 'abs'])}(x)",
        "x.astype('float64').astype('float32')",
        f"ops.stack([x, x * 0.5], {rng.randint(0, rank)})",
        f"ops.broadcast_to(x, {(2, *shape)})",
        f"x.reshape({rng.sample(shape, rank)})",
    ]
    if not rank:
        return rng.choice(anywhere)
    axis, columns = rng.randrange(rank), rng.choice(SIZES)
    size, before, weights = shape[axis], ":, " * axis, rng.choice(["w", "f32"])
    widths = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in shape]
    along_an_axis = [
        f"x.transpose({rng.sample(range(rank), rank)})",
        f"x[{before}{rng.randrange(size)}::{rng.choice([-2, -1, 1, 2, 3])}]",
        f"x[{before}{rng.randrange(size)}]",
        f"x[{before}{rng.choices(range(size), k=columns)}]",
        f"ops.flip(x, {axis})",
        f"x.reshape(-1, {size})",
        f"ops.concatenate([x, ops.flip(x) * 0.5], {axis})",
        f"ops.pad(x, {widths}, {rng.choice(['constant', 'reflect', 'edge'])!r})",
        f"x.{rng.choice(['mean', 'max', 'min'])}({axis}, keepdims={rng.random() < 0.5})",
        f"x - x.mean({axis}, keepdims=True)",
        f"ops.softmax(x, {axis})",
        f"x @ {weights}({shape[-1]}, {columns}) / {shape[-1]}",
        f"{weights}({columns}, {shape[-2:][0]}) @ x / {shape[-2:][0]}",
        f"ops.conv(x.reshape(1, {size}, -1), {weights}({columns}, {size}, 3), pads=[(1, 1)], "
        f"strides=[{rng.randint(1, 2)}]) / {size}",
    ]
    return rng.choice(anywhere + along_an_axis * 2)


def random_case(rng):
    """Steps that each rebind `x`. The result is the last, and one on the way."""
    shape = rng.choices(SIZES, k=rng.randint(1, 3))
    steps = [f"x := f32(*{shape})"]
    while len(steps) < 7:
        longer = [*steps, f"x := {random_step(rng, shape)}"]
        *_, result = on_arrays(f"[{', '.join(longer)}]", lambda _, tokens: tokens[0, ...])
        if result.size <= MOST_ELEMENTS or rng.random() < 0.05:
            steps, shape = longer, list(result.shape)
    return f"[{', '.join(steps)}][::-{rng.randint(4, 6)}]"


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("seed", range(12))
def test_random_compositions(seed, backend):
    rng = random.Random(seed)
    check([random_case(rng) for _ in range(8)], backend, all_native=True)
