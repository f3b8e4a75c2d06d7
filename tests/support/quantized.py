"""Quantized layers as ONNX models, and their sums in NumPy."""

import numpy as np
import onnx

from support import windows
from support.graphs import parse_model

BYTE_DTYPES = ("uint8", "int8")


def random_integers(rng, dtype, *shape, extreme=False):
    limits = np.iinfo(dtype)
    if extreme:
        return rng.choice([limits.min, limits.max], shape).astype(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def make_quantized_model(nodes, x, outputs="y", opset=21, **weights):
    """Return a model of `nodes`, in ONNX's text syntax, whose input has the shape and dtype of `x`."""
    element = "float" if x.dtype == "float32" else x.dtype.name
    model = parse_model(f"g ({element}{list(x.shape)} x) => () {{ {nodes} }}", opset, **weights)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return model


def format_conv_attributes(stride=1, padding=0, dilation=1, groups=1, rank=2):
    steps = f"strides={[stride] * rank}, dilations={[dilation] * rank}"
    return f"<{steps}, pads={[padding] * 2 * rank}, group={groups}>"


def compute_conv_sums(x, x_zero, w, w_zero, stride=1, padding=0, dilation=1, groups=1):
    """Return the int32 convolution. It is exact, since float64 represents every int32."""
    rank = x.ndim - 2
    x, w = x.astype("float64") - x_zero, w.astype("float64") - np.reshape(w_zero, (-1, *[1] * (rank + 1)))
    window = {"stride": [stride] * rank, "padding": [(padding,) * 2] * rank, "dilation": [dilation] * rank}
    return windows.conv(x, w, groups=groups, **window).astype("int32")
