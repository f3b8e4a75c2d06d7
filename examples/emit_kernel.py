"""Declares a convolution with a custom activation, runs it, and exports it as a C library.

python examples/emit_kernel.py [OUTPUT_DIRECTORY]
"""

import sys

import numpy as np
from tvm import te

import stridec
from stridec import ops

x = te.placeholder((1, 32, 28, 28), name="x")
w = te.placeholder((64, 32, 3, 3), name="w")
features = ops.conv(x, w, padding=1)
y = te.compute(features.shape, lambda *indices: features[indices] / (1 + te.abs(features[indices])), name="softsign")

rng = np.random.default_rng(0)
kernel = stridec.build([x], y, constants={w: rng.standard_normal((64, 32, 3, 3), "float32")})
print(kernel.source("fused"))
print(kernel.explain())
print(kernel(rng.standard_normal((1, 32, 28, 28), "float32")).shape)
kernel.export(sys.argv[1] if len(sys.argv) > 1 else "out", name="softsign_conv")
