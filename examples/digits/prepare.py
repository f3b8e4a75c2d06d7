"""Exports a training step and a classifier for scikit-learn's digits, and the images, for train.c.

python prepare.py out
cc -O2 -Iout train.c out/libdigits.a out/libclassify.a -lm -pthread -o train
./train out/digits.bin
"""

import math
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from tvm import te

import stridec
from stridec import ops

BATCH = 32
OPTIMIZER = stridec.SGD(learning_rate=0.05, momentum=0.9, weight_decay=5e-4)


def apply_network(x, params):
    x = ops.conv(x, params["conv1"], padding=1)
    x = ops.relu(ops.batch_norm(x, params["mean"], params["variance"], params["scale"], params["shift"]))
    x = ops.relu(ops.conv(x, params["conv2"], params["bias2"], padding=1))
    return ops.dense(ops.flatten(ops.max_pool(x, 2)), params["dense"], params["bias3"])


def initial_parameters():
    rng = np.random.default_rng(0)
    filters = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense": (10, 32 * 4 * 4)}
    values = {name: rng.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[1:])) for name, shape in filters.items()}
    values |= {"mean": np.zeros(16), "variance": np.ones(16), "scale": np.ones(16), "shift": np.zeros(16)}
    values |= {"bias2": np.zeros(32), "bias3": np.zeros(10)}
    return {name: value.astype(np.float32) for name, value in values.items()}


def digits():
    """Return the shuffled images and labels. train.c trains on the first 1,440, and holds out the rest."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return (images[order] / 16).astype(np.float32).reshape(-1, 1, 8, 8), labels[order].astype(np.int64)


def build_training_step():
    x, values = te.placeholder((BATCH, 1, 8, 8), name="images"), initial_parameters()
    params = {name: te.placeholder(value.shape, name=name) for name, value in values.items()}
    constants = {params[name]: value for name, value in values.items()}
    return stridec.train_step(
        apply_network(x, params), inputs=[x], constants=constants, loss="cross_entropy", optimizer=OPTIMIZER
    )


def build_classifier(layout):
    """Build a classifier that reads its parameters from the training step's state, whose layout is `layout`."""
    x, state = te.placeholder((1, 1, 8, 8), name="image"), te.placeholder((layout.bytes // 4,), name="state")

    def view_parameter(spec, offset):
        return ops.reshape(te.compute((spec.elements,), lambda i: state[offset // 4 + i]), spec.shape)

    return stridec.build(
        [state, x], apply_network(x, {spec.name: view_parameter(spec, offset) for spec, offset in layout.tensors})
    )


def main(output_directory):
    step = build_training_step()
    step.export(output_directory, name="digits")
    build_classifier(step.manifest.state).export(output_directory, name="classify")
    images, labels = digits()
    (output_directory / "digits.bin").write_bytes(images.tobytes() + labels.tobytes())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
