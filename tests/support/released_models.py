"""The models behind the fixtures in tests/released/, which stridec 0.1.0 stored. Do not change them."""

import numpy as np
from tvm import te

import stridec
from stridec import ops
from support.graphs import parse_model, randn

IMAGES, LABELS = randn(2, 3, 6, 6), np.array([1, 3])


def declare_classifier():
    shapes = {"x": IMAGES.shape, "filters": (4, 3, 3, 3), "mean": (4,), "variance": (4,), "head": (5, 16)}
    x, filters, mean, variance, head = (te.placeholder(shape, name=name) for name, shape in shapes.items())
    y = ops.dense(ops.flatten(ops.max_pool(ops.relu(ops.batch_norm(ops.conv(x, filters), mean, variance)), 2)), head)
    constants = {filters: randn(4, 3, 3, 3) / 4, mean: randn(4), variance: np.ones(4, "f"), head: randn(5, 16) / 4}
    return x, y, constants


def build_classifier(**options):
    x, y, constants = declare_classifier()
    return stridec.build([x], y, constants=constants, **options)


def build_training_step(**options):
    x, y, constants = declare_classifier()
    optimizer = stridec.Adam(0.05)
    return stridec.train_step(y, inputs=[x], constants=constants, loss="cross_entropy", optimizer=optimizer, **options)


def build_inverted_bottleneck(**options):
    """Its first three layers are fused."""
    shapes = [(1, 16, 96, 96), (96, 16, 1, 1), (96, 1, 3, 3), (16, 96, 1, 1), (32, 16, 3, 3)]
    x, *weights = (te.placeholder(shape) for shape in shapes)
    y = ops.relu6(ops.conv(ops.relu6(ops.conv(x, weights[0])), weights[1], padding=1, groups=96))
    y = ops.conv(ops.conv(y, weights[2]), weights[3], stride=2)
    constants = {w: randn(*shape) for w, shape in zip(weights, shapes[1:], strict=True)}
    return stridec.build([x], y, constants=constants, **options)


def build_quantized_layers(**options):
    model = parse_model(
        """g (uint8[1, 16, 8, 8] x) => (uint8[1, 16, 6, 6] y) {
            t = QLinearConv(x, scale, zero, w, step, none, scale, zero)
            y = QLinearConv(t, scale, zero, v, step, none, scale, zero)
        }""",
        scale=np.float32(0.05),
        step=np.float32(0.002),
        zero=np.uint8(100),
        none=np.int8(0),
        w=(randn(16, 16, 3, 3) * 30).astype("int8"),
        v=(randn(16, 16, 1, 1) * 30).astype("int8"),
    )
    return stridec.compile(model, **options)


TUNED_MODELS = [build_classifier, build_training_step, build_inverted_bottleneck, build_quantized_layers]
