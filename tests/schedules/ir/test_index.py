"""Index arithmetic against Python's own integers."""

import itertools
import random

import pytest

from stridec.schedules.ir import TRUE, Axis, as_index, index_max, index_min, ravel, substitute, unravel, within


def make_random_index(rng, axes, depth):
    """Return a random index, and the same formula as a function of the axes' values."""
    if depth == 0:
        position = rng.randrange(len(axes))
        return axes[position].index, lambda point: point[position]
    (a, f), (b, g) = (make_random_index(rng, axes, rng.randrange(depth)) for _ in range(2))
    scale, shift, divisor = (rng.choice([-3, -1, 1, 2, 4, 6, 12]), rng.randint(-9, 9), rng.choice([1, 2, 3, 4, 8, 12]))
    return rng.choice(
        [
            (a * scale + b + shift, lambda point: f(point) * scale + g(point) + shift),
            ((a * scale + b) // divisor, lambda point: (f(point) * scale + g(point)) // divisor),
            ((a + shift) % divisor, lambda point: (f(point) + shift) % divisor),
            (a // divisor * divisor + a % divisor + b, lambda point: f(point) + g(point)),
            (index_min(a, b + shift), lambda point: min(f(point), g(point) + shift)),
            (index_max(a, shift), lambda point: max(f(point), shift)),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_values_bounds_and_conditions(seed):
    rng = random.Random(seed)
    for _ in range(100):
        axes = [Axis("i", rng.choice([1, 2, 4, 7])), Axis("j", rng.choice([3, 12]))]
        (index, function), low = make_random_index(rng, axes, 4), rng.randint(-5, 8)
        condition = within(index, low, low + 4)
        for point in itertools.product(*(range(axis.extent) for axis in axes)):
            values, expected = dict(zip(axes, map(as_index, point), strict=True)), function(point)
            assert substitute(index, values) is as_index(expected)
            assert index.bounds[0] <= expected <= index.bounds[1]
            assert (substitute(condition, values) is TRUE) == (low <= expected < low + 4)


def test_a_reshape_and_its_inverse_cancel():
    flat, axes = Axis("i", 3 * 5 * 8), [Axis("a", 3), Axis("b", 5), Axis("c", 8)]
    indices = unravel(flat, axes)
    assert ravel([indices[axis] for axis in axes], (3, 5, 8)) is flat.index
    assert unravel(ravel(axes, (3, 5, 8)), axes) == {axis: axis.index for axis in axes}
