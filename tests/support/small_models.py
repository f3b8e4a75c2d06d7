"""ONNX files for the tests of the command line and the examples."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def save_classifier(path, scale=1.0):
    """Save a model from `x`, a batch of 16 x 16 images, to `y`, in which the dominant color scores highest."""
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        colours (float[batch, 3, 16, 16] x) => (float[batch, 3] y) {
            blurred = Conv <pads = [1, 1, 1, 1]> (x, w)
            bright = Relu (blurred)
            pooled = GlobalAveragePool (bright)
            y = Flatten (pooled)
        }""")
    weights = np.eye(3)[:, :, None, None] + np.random.default_rng(0).normal(0, 0.05, (3, 3, 3, 3))
    model.graph.initializer.append(numpy_helper.from_array((scale * weights).astype("float32"), "w"))
    onnx.save(model, path)
    return path
