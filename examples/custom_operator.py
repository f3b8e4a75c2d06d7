"""Writes a convolution that no library has, derives its gradient, and trains its filters.

python examples/custom_operator.py
"""

import numpy as np
from tvm import te

import stridec

BATCH, SIZE, CHANNELS, FILTERS = 8, 16, 4, 8


def circular_conv(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    """A 3x3 convolution with circular padding: indices wrap around at the image's edges."""
    wrapped = te.compute(
        (BATCH, SIZE + 2, SIZE + 2, CHANNELS), lambda n, i, j, c: x[n, (i - 1) % SIZE, (j - 1) % SIZE, c], "wrapped"
    )
    r, s, c = te.reduce_axis((0, 3), "r"), te.reduce_axis((0, 3), "s"), te.reduce_axis((0, CHANNELS), "c")
    return te.compute(
        (BATCH, SIZE, SIZE, FILTERS),
        lambda n, i, j, f: te.sum(wrapped[n, i + r, j + s, c] * w[r, s, c, f], axis=[r, s, c]),
        "y",
    )


x = te.placeholder((BATCH, SIZE, SIZE, CHANNELS), name="x")
w = te.placeholder((3, 3, CHANNELS, FILTERS), name="w")
y = circular_conv(x, w)

# Its gradient is a tensor expression like any other.
dy = te.placeholder(y.shape, name="dy")
print(stridec.build([x, dy], stridec.grad(y, [w], dy)).source("fused"))

# A student recovers a teacher's filters from its outputs.
rng = np.random.default_rng(0)
teacher_weights = rng.standard_normal((3, 3, CHANNELS, FILTERS), "float32")
teacher = stridec.build([x], y, constants={w: teacher_weights})
step = stridec.train_step(
    y, inputs=[x], constants={w: np.zeros_like(teacher_weights)}, loss="mse", optimizer=stridec.SGD(learning_rate=2)
)
for _ in range(30):
    images = rng.standard_normal((BATCH, SIZE, SIZE, CHANNELS), "float32")
    loss = step(images, teacher(images))
error = np.abs(step.parameters["w"] - teacher_weights).max()
print(f"loss {loss:.1e}, largest error in a filter {error:.1e}")
